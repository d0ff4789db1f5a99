"""tools.fetch_data against a local server with a small copy of the official layout."""

import pytest
from local_hub import check_resume_message, serve_hub

import kernel_lib as kl
from tools import fetch_data, make_split


@pytest.fixture
def hub(tmp_path, sample_dialogues):
    root = tmp_path / "repository"
    for name, parent in fetch_data.SPLIT_PARENTS.items():
        split = root / parent / name
        make_split.write_split(sample_dialogues[:1], split, lambda text, _, path: path.write_text(text))
        (split / "answers.json").rename(split.with_name(f"{name}_answers.json"))
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.glob("**/*.*")}
    with serve_hub({f"datasets/{fetch_data.REPOSITORY}": files}, tmp_path / "home") as server:
        yield server


def test_only_requested_splits_are_downloaded_and_the_library_reads_them(hub, tmp_path):
    result = hub.run_tool("fetch_data", "train", "test_leaderboard_a", "--into", tmp_path / "official")
    assert result.returncode == 0, result.stderr
    names = sorted(path.name for path in tmp_path.glob("official/p*/*"))
    assert names == ["test_leaderboard_a", "test_leaderboard_a_answers.json", "train", "train_answers.json"]
    train, test = (tmp_path / line for line in result.stdout.splitlines())
    assert len(kl.read_labeled_dialogues(train, test)) == 1
    (dialogue,) = kl.read_split(test)
    assert dialogue.has_audio
    assert not dialogue.problems

    check_resume_message(hub.run_tool("fetch_data", "pretest", "--into", tmp_path / "official", offline=True))


def test_dropped_download_prints_the_resume_message_and_resumes(hub, tmp_path):
    arguments = ("fetch_data", "train", "--into", tmp_path / "official")
    hub.dropped_path = "chunk_3.wav"
    check_resume_message(hub.run_tool(*arguments))
    check_resume_message(hub.run_tool(*arguments, offline=True))  # The incomplete split is not reported as complete.
    hub.dropped_path = None
    assert hub.run_tool(*arguments).returncode == 0
    assert not kl.read_split(tmp_path / "official/public/train")[0].problems

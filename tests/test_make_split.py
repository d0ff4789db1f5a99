import json
import sys

import numpy as np
import pytest
import soundfile
from conftest import read_json

import kernel_lib as kl
from tools import make_demo, make_split

TURNS = ["Hello.", "Café?", "Yes.", "Here.", "Thanks."]


@pytest.fixture
def run_make_split(monkeypatch, tmp_path):
    """Return a function that runs the tool on a source, and returns the directory of the split."""

    def run(source, *options):
        monkeypatch.setattr(sys, "argv", ["make_split", str(source), str(tmp_path / "split"), *options])
        make_split.main()
        return tmp_path / "split"

    return run


def write_recording(path, seconds=0.1):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.full(round(16_000 * seconds), 0.1), 16_000)


def test_recordings_are_shuffled_with_their_numeric_order_as_the_truth(tmp_path, run_make_split):
    for position in range(12):  # A turn's duration identifies it. In text order, 10 would precede 2.
        suffix = ".flac" if position % 2 else ".WAV"
        write_recording(tmp_path / f"source/_talk/{position + 1}{suffix}", seconds=(position + 1) / 10)
    (tmp_path / "source/_talk/notes.txt").write_text("Not a turn.")
    (tmp_path / "source/_talk/._1.wav").write_text("macOS metadata")
    split = run_make_split(tmp_path / "source")

    (dialogue,) = kl.read_split(split)
    infos = [soundfile.info(path) for path in dialogue.audio]
    positions = [round(10 * info.duration) - 1 for info in infos]
    assert positions != sorted(positions)
    assert read_json(split / "answers.json") == {"_talk": positions}
    assert [positions[chunk] for chunk in dialogue.prefix] == [0, 1]
    assert {(info.format, info.samplerate) for info in infos} == {("WAV", 44_100)}


@pytest.mark.parametrize(
    ("file_name", "expected_message"),
    [("intro.wav", "distinct turn number"), ("00.flac", "distinct turn number"), ("1.m4a", r"Cannot read .*1\.m4a")],
)
def test_unusable_recording_is_refused(tmp_path, run_make_split, file_name, expected_message):
    write_recording(tmp_path / "source/7/0.wav")
    (tmp_path / "source/7" / file_name).write_text("not audio")
    with pytest.raises(SystemExit, match=expected_message):
        run_make_split(tmp_path / "source")


def test_directory_without_dialogue_directories_is_refused(tmp_path, run_make_split):
    write_recording(tmp_path / "source/0.wav")
    with pytest.raises(SystemExit, match="contains no recordings"):
        run_make_split(tmp_path / "source")


@pytest.mark.parametrize(
    ("content", "options", "encoding"),
    [
        ([{"id": 0, "turns": TURNS}], [], "utf-8"),
        ([{"id": 0.0, "turns": TURNS}], [], "utf-8-sig"),
        ([TURNS, TURNS], ["--first", "1"], "utf-16"),
        ({"dev": [{"id": "0", "turns": TURNS}]}, ["--key", "dev"], "utf-8"),
    ],
)
def test_text_split_has_the_true_order_and_alternating_speakers(tmp_path, run_make_split, content, options, encoding):
    (tmp_path / "source.json").write_text(json.dumps(content, ensure_ascii=False), encoding)
    ((dialogue, true_order),) = kl.read_labeled_dialogues(
        run_make_split(tmp_path / "source.json", "--text", *options), None
    )
    assert dialogue.id == "0"
    assert [dialogue.transcript.texts[chunk] for chunk in true_order] == TURNS
    assert "".join(dialogue.transcript.speakers[chunk] for chunk in true_order) == "ABABA"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ([], r"it contains \[\]"),
        ({"dev": [TURNS]}, r"--key must name .*'dev'"),
        ([TURNS, {"turns": TURNS}], 'entry 1 has no "id"'),
        ([{"id": 1, "turns": "Hello."}], 'entry 0 has no "turns"'),
        ([{"id": 1, "turns": ["Hello.", None]}], 'entry 0 has no "turns"'),
        ([{"id": 1, "turns": TURNS}, {"id": "1", "turns": TURNS}], "2 dialogues have the id '1'"),
        ([{"id": "../1", "turns": TURNS}], r"id '\.\./1' cannot be"),
    ],
)
def test_invalid_dialogue_list_is_refused_before_any_write(tmp_path, run_make_split, content, expected_message):
    (tmp_path / "source.json").write_text(json.dumps(content))
    with pytest.raises(SystemExit, match=expected_message):
        run_make_split(tmp_path / "source.json", "--text")
    assert not (tmp_path / "split").exists()


def test_existing_split_is_not_overwritten(text_split):
    with pytest.raises(SystemExit, match="not empty"):
        make_split.write_split([{"id": 1, "turns": TURNS}], text_split, None)


def test_make_demo_help_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["make_demo", "--help"])
    with pytest.raises(SystemExit):
        make_demo.main()
    assert "usage:" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())

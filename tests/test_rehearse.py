import shutil
import socket
import sys

import nbformat
import numpy as np
import pytest
from conftest import read_json
from grading_helpers import read_csv_rows, write_notebook

import kernel_lib as kl
from tools import ROOT, contest_image, pack, rehearse

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

# Tests below require these to be absent from a notebook's output.
SCORE_MESSAGE = "Score:"
PLOT_SKIPPED_MESSAGE = "No picture"
PLOT_ERROR_MESSAGE = "No picture ("


def rehearse_file(task, notebook_path, inputs, **options):
    """Return the verdict, and the warnings that apply to every notebook."""
    output_directory = notebook_path.parent / "results"
    with rehearse.prepare_grader(task, inputs, output_directory, **options) as grader:
        return rehearse.rehearse_notebook(grader, notebook_path, output_directory / "1"), grader.warnings


def write_packed_notebook(task, directory, **overrides):
    text = pack.pack_notebook(ROOT / f"{task}.ipynb", ROOT / "kernel_lib.py", overrides)
    (directory / "packed.ipynb").write_text(text, "utf-8")
    return directory / "packed.ipynb"


def rehearse_code(code, split, **options):
    notebook_path = write_notebook(split.parent / "cell.ipynb", code)
    inputs = rehearse.Inputs(split, split.parent / "absent", models=split.parent / "models")
    return rehearse_file("find_the_order", notebook_path, inputs, **options)[0]


def write_model(directory, config="{}"):
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(config)


@pytest.fixture
def run_rehearse(tmp_path, text_split, monkeypatch):
    """Return a function that runs the tool in tmp_path on text_split."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MODELS_DIR", raising=False)

    def run(*arguments):
        options = ["find_the_order", "--test", text_split, "--into", "results", *arguments]
        monkeypatch.setattr(sys, "argv", ["rehearse", *map(str, options)])
        rehearse.main()

    return run


def test_library_prints_the_messages_that_must_be_absent(text_split, byte_lm, capsys):
    run = kl.OrderRun(text_split, lm_model=byte_lm, output=None)
    run.report()
    assert SCORE_MESSAGE in capsys.readouterr().out
    run.show(print, None)
    assert PLOT_SKIPPED_MESSAGE in capsys.readouterr().out
    run.show(lambda _: 1 / 0, run)
    assert PLOT_ERROR_MESSAGE in capsys.readouterr().out


def test_find_the_order_passes_and_renamed_models_are_reported(tmp_path, spoken_split, whisper_tiny, byte_lm):
    rehearse.create_symlink(whisper_tiny, tmp_path / "models/whisper-small")
    rehearse.create_symlink(byte_lm, tmp_path / "models/qwen2.5-0.5b")
    inputs = rehearse.Inputs(spoken_split, tmp_path / "absent", models=tmp_path / "models")
    verdict, warnings = rehearse_file("find_the_order", write_packed_notebook("find_the_order", tmp_path), inputs)
    assert not verdict.failure_reason, verdict.failure_details
    assert verdict.score > 50
    assert "prefix 0, pairs 0" in verdict.stdout
    assert SCORE_MESSAGE not in verdict.stdout
    assert PLOT_ERROR_MESSAGE not in verdict.stdout
    assert verdict.warnings == []
    assert [warning.split()[3] for warning in warnings] == ["whisper-small,", "qwen2.5-0.5b,"]


def test_video_shazam_passes(tmp_path, embeddings):
    inputs = rehearse.Inputs(embeddings / "test.pkl", embeddings / "train.pkl", embeddings / "truth.npz")
    config = "hidden_dim=64, batch_size=128, max_steps=100"
    verdict, _ = rehearse_file("video_shazam", write_packed_notebook("video_shazam", tmp_path, CONFIG=config), inputs)
    assert not verdict.failure_reason, verdict.failure_details
    assert verdict.warnings == []
    assert verdict.score > 35  # Chance is 5.
    assert "is from: self-training" in verdict.stdout
    assert PLOT_SKIPPED_MESSAGE not in verdict.stdout


def test_video_shazam_answer_of_the_wrong_size_is_reported(tmp_path, embeddings):
    matches = [np.arange(19 if sample_id == 7 else 20) for sample_id in range(100)]
    (tmp_path / "out.csv").write_text(kl.format_submission(range(100), matches))
    answer_sizes = rehearse.read_answer_sizes("video_shazam", embeddings / "test.pkl")
    warnings = rehearse.check_answers(answer_sizes, tmp_path / "out.csv")
    assert warnings == ["1 answers are missing or not permutations, first 7."]


def test_sandbox_has_the_graders_restrictions_packages_and_models(text_split, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("HF_TOKEN", "placeholder")
    for name in ("whisper-small", "whisper-tiny"):
        write_model(tmp_path / "models" / name)
    hidden_paths = [text_split / "answers.json", tmp_path / "models/whisper-tiny", ROOT / "kernel_lib.py"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"""
import importlib.util, json, os, socket
assert (os.getuid(), os.environ["HF_HUB_OFFLINE"]) == (1000, "1")
assert "HF_TOKEN" not in os.environ
assert sorted(name for name in os.listdir() if not name.startswith("tmp")) == ["dataset", "models", "solution.ipynb"]
assert socket.socket().connect_ex({server.getsockname()!r})
assert sorted(os.listdir("dataset/test_public")) == ["prefix.json", "transcripts.json"]
assert os.listdir(os.environ["MODELS_DIR"]) == ["whisper-small"]
for path in {list(map(str, hidden_paths))!r}:
    assert not os.path.exists(path), path
for path in ("dataset", "dataset/test_public/prefix.json", "/tmp", os.environ["HOME"], os.path.dirname(os.__file__)):
    assert not os.access(path, os.W_OK), path
for name in ("kernel_lib", "tools", "piper_tts", "papermill", "pytest"):
    assert not importlib.util.find_spec(name), name
for name in ("peft", "accelerate", "torch", "transformers", "sklearn", "librosa"):
    assert importlib.util.find_spec(name), name
with open("answers.json", "w") as file:
    json.dump({{name: [0] for name in json.load(open("dataset/test_public/prefix.json"))}}, file)
"""
        verdict = rehearse_code(code, text_split)
    assert not verdict.failure_reason, verdict.failure_details
    assert verdict.score == 0
    assert "4 answers are missing or not permutations" in verdict.warnings[0]


def test_unpacked_notebook_fails_even_without_the_sandbox(text_split):
    verdict = rehearse_code("open('dataset/test_public/prefix.json'); import kernel_lib", text_split, use_sandbox=False)
    assert "No module named 'kernel_lib'" in verdict.failure_reason
    assert "tools.pack" in verdict.warnings[0]


def test_timeout_gives_zero(text_split):
    assert "past 2 s" in rehearse_code("while True: pass", text_split, timeout_seconds=2).failure_reason


def test_link_to_the_true_answers_is_not_an_output(text_split):
    verdict = rehearse_code(f"import os; os.symlink({str(text_split / 'answers.json')!r}, 'answers.json')", text_split)
    assert "wrote no answers.json" in verdict.failure_reason


@pytest.mark.parametrize(
    ("content", "expected_reason"),
    [
        (b" " * (pack.MAX_NOTEBOOK_BYTES + 1), "over 1,048,576 bytes"),
        (b"\xef\xbb\xbf{}", "byte order mark"),
        (b"[]", "not a readable"),
        ("{}".encode("utf-16"), "UnicodeDecodeError"),
    ],
    ids=["too large", "byte order mark", "other JSON", "UTF-16"],
)
def test_file_that_the_grader_refuses_is_explained(tmp_path, content, expected_reason):
    (tmp_path / "a.ipynb").write_bytes(content)
    assert expected_reason in rehearse.check_notebook_file(tmp_path / "a.ipynb")


def test_class_is_ranked_and_each_result_is_kept(tmp_path, text_split, run_rehearse, capsys):
    true_answers = read_json(text_split / "answers.json")
    write_code = f"import json, pathlib; pathlib.Path('answers.json').write_text(json.dumps({true_answers}))"
    write_notebook(tmp_path / "=class/Zoë M/solution.ipynb", write_code)
    failing_path = write_notebook(tmp_path / "=class/ana/solution.ipynb", "print('first')", write_code, "1 / 0", "2")
    notebook = nbformat.read(failing_path, 4)
    notebook.cells[-1].outputs = [nbformat.v4.new_output("stream", text="from an earlier run")]
    nbformat.write(notebook, failing_path)
    write_notebook(tmp_path / "=class/ana/.ipynb_checkpoints/solution-checkpoint.ipynb", "pass")
    (tmp_path / "=class/A.ipynb").write_text('{"cells": [')

    with pytest.raises(SystemExit, match="1"):
        run_rehearse("--notebook", "=class")
    rows = read_csv_rows(tmp_path / "results/results.csv")
    assert [(row["rank"], row["file"], row["verdict"], float(row["points"])) for row in rows] == [
        ("1", "'=class/Zoë M/solution.ipynb", "PASS", 100),
        ("2", "'=class/A.ipynb", "ZERO", 0),
        ("2", "'=class/ana/solution.ipynb", "ZERO", 0),
    ]
    assert "NotJSONError" in rows[1]["notes"]
    assert "ZeroDivisionError" in rows[2]["notes"]
    for row in (rows[0], rows[2]):
        assert read_json(tmp_path / "results" / row["directory"] / "answers.json") == true_answers
    assert nbformat.read(tmp_path / "results" / rows[0]["directory"] / "executed.ipynb", 4).cells[0].execution_count
    cells = nbformat.read(tmp_path / "results" / rows[2]["directory"] / "executed.ipynb", 4).cells
    assert (cells[0].outputs[0].text, cells[2].outputs[0].ename, cells[3].outputs) == (
        "first\n",
        "ZeroDivisionError",
        [],
    )
    stdout = capsys.readouterr().out
    assert "Cell 3:\n    1 / 0\n  Traceback:" in stdout
    assert "\x1b" not in stdout


def test_truth_of_another_split_is_refused_before_any_notebook_runs(tmp_path, run_rehearse):
    write_notebook(tmp_path / "a.ipynb", "pass")
    (tmp_path / "other.json").write_text('{"other": [0]}')
    with pytest.raises(SystemExit, match="has no true answer for"):
        run_rehearse("--notebook", "a.ipynb", "--truth", "other.json")


def test_earlier_results_are_not_overwritten(tmp_path, run_rehearse, capsys):
    write_notebook(tmp_path / "results/a.ipynb", "pass")
    with pytest.raises(SystemExit):
        run_rehearse("--notebook", "results/a.ipynb")
    assert "must be a new or empty directory" in capsys.readouterr().err


def test_fallback_model_has_the_contest_models_name_and_a_warning(tmp_path):
    write_model(tmp_path / "models/SmolLM2-360M", '{"model_type": "llama"}')
    write_model(tmp_path / "models/Whisper-Small", '{"model_type": "whisper", "d_model": 768, "vocab_size": 51865}')
    (warning,) = contest_image.stage_models(tmp_path / "models", tmp_path / "staged")
    assert "SmolLM2-360M ran as qwen2.5-0.5b" in warning
    assert sorted(path.name for path in (tmp_path / "staged").iterdir()) == ["qwen2.5-0.5b", "whisper-small"]


def test_public_layout_is_staged_in_the_contests_layout(text_split, tmp_path):
    (text_split / "answers.json").rename(tmp_path / "text_answers.json")
    rehearse.stage_inputs("find_the_order", rehearse.Inputs(text_split, text_split), tmp_path / "work")
    assert [path.parent.name for path in tmp_path.glob("work/dataset/*/answers.json")] == ["train"]

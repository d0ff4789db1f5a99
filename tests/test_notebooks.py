import ast
import base64
import io
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jupyter_client.manager
import nbformat
import numpy as np
import papermill
import pytest
import soundfile
from conftest import read_doc_examples, read_json, write_json

import kernel_lib as kl
from tools import make_examples, make_split, rehearse
from tools.score import score_items

ROOT = Path(kl.__file__).parent


def run_papermill(notebook, directory, **parameters):
    """Run the command in `directory` with the hub switched off. Return its exit status and its output."""
    bin_directory = Path(sys.executable).parent
    options = [argument for name, value in parameters.items() for argument in ("-p", name, str(value))]
    path = f"{bin_directory}{os.pathsep}{os.environ['PATH']}"
    imports = os.pathsep.join([str(ROOT), *sys.path[1:]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": imports, "HF_HUB_OFFLINE": "1", "MODELS_DIR": ""}
    command = [bin_directory / "papermill", ROOT / notebook, "out.ipynb", "--log-output", *options]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize("path", sorted(ROOT.glob("[fv]*.ipynb")), ids=lambda path: path.name)
def test_notebook_has_no_outputs_and_uses_standard_kernel(path):
    notebook = nbformat.read(path, 4)
    assert notebook.metadata.kernelspec.name == "python3"
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    # papermill warns about a parameter whose line it cannot parse.
    assert len(papermill.inspect_notebook(path)) == len(ast.parse(parameters.source).body)
    # papermill's values come in a later cell, so one derived here would go stale.
    assert all(isinstance(line.value, ast.Constant) for line in ast.parse(parameters.source).body)


def get_prefix_first_answers(split):
    return {d.id: kl.invert_permutation(kl.predict_prefix_first(d).order) for d in kl.read_split(split)}


def list_outputs(directory, mime_type):
    cells = nbformat.read(directory / "out.ipynb", 4).cells
    return [
        out.data[mime_type] for cell in cells for out in cell.get("outputs", []) if mime_type in out.get("data", {})
    ]


def test_find_the_order_beats_prefix_first_with_default_parameters(tmp_path, spoken_split, whisper_tiny, smol_lm):
    links = {"dataset/test_public": spoken_split, "models/whisper-tiny": whisper_tiny, "models/SmolLM2-135M": smol_lm}
    links["dataset/train"] = shutil.copytree(spoken_split, tmp_path / "train")
    for name, target in links.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(target)
    status, stdout = run_papermill("find_the_order.ipynb", tmp_path)
    assert status == 0, stdout
    truth = read_json(spoken_split / "answers.json")
    score = kl.score_answers(read_json(tmp_path / "answers.json"), truth)
    assert score > 5 + kl.score_answers(get_prefix_first_answers(spoken_split), truth)
    for expected in (f"Score: {score:.2f}", "models/SmolLM2-135M", "without training data", "start-up"):
        assert expected in stdout
    assert re.search(rf"Score after the search +{score:.2f}", stdout)
    assert "No picture (" not in stdout
    assert len(list_outputs(tmp_path, "image/png")) == 4
    turns_table, *tables, worst_table = list_outputs(tmp_path, "text/html")
    assert ["<audio" in table for table in tables] == [False] * 4
    assert "<audio" in turns_table
    answers = read_json(tmp_path / "answers.json")
    worst_score = min(kl.score_dialogue(answers[key], truth[key]) for key in truth)
    assert re.search(r"scores (\d+)", worst_table)[1] == f"{100 * worst_score:.0f}"
    assert "<audio" in worst_table


def test_transcripts_and_ids_stay_text_in_html(tmp_path, byte_lm):
    turns = [f"<script>{k}</script> & $1" for k in range(6)]
    dialogue = {"id": "<b>$^$", "turns": turns}
    default_example = {"id": "other", "turns": [f"Turn {k}." for k in range(kl.EXAMPLE_TURN_COUNT)]}
    make_split.write_split([dialogue], tmp_path / "test", None)
    make_split.write_split([default_example, dialogue], tmp_path / "train", None)
    options = {"TEST_DIR": "test", "TRAIN_DIR": "train", "LM_MODEL": byte_lm, "EXAMPLE_ID": dialogue["id"]}
    status, stdout = run_papermill("find_the_order.ipynb", tmp_path, **options)
    assert status == 0, stdout
    tables = list_outputs(tmp_path, "text/html")
    assert "No picture (" not in stdout
    assert ["&lt;script&gt;" in table for table in tables] == [True] * 6
    assert not any(tag in table for table in tables for tag in ("<script", "<b>"))


def test_one_second_budget_writes_valid_answer(tmp_path, text_split, random_qwen):
    options = {"TEST_DIR": text_split, "LM_MODEL": random_qwen, "TRAIN_DIR": None, "BUDGET_S": 1}
    status, stdout = run_papermill("find_the_order.ipynb", tmp_path, **options)
    assert status == 0, stdout
    assert read_json(tmp_path / "answers.json") == get_prefix_first_answers(text_split)
    assert list_outputs(tmp_path, "image/png") == list_outputs(tmp_path, "text/html") == []


def test_video_shazam_runs_with_default_paths_and_parses_false(tmp_path, embeddings):
    config = "hidden_dim=64, embedding_dim=32, member_count=2, max_steps=60, max_rounds=0"
    options = {"LEARN_FROM_TEST": "false", "VALIDATE": True, "EXAMPLE_ID": 42, "CONFIG": config}
    status, stdout = run_papermill("video_shazam.ipynb", tmp_path, **options)
    assert status == 0, stdout
    assert score_items(embeddings / "truth.npz", tmp_path / "submission.csv").mean() > 35  # chance is 5
    assert "is from: ensemble + neighbours" in stdout
    assert len(list_outputs(tmp_path, "image/png")) == 4
    _, example_table, mistakes_table = list_outputs(tmp_path, "text/html")
    assert "sample 42" in example_table
    assert mistakes_table.count("seen</td>") == 5

    executed = nbformat.read(tmp_path / "out.ipynb", 4)
    copy = make_examples.build_copy(executed, "video_shazam", tmp_path)
    assert make_examples.list_defects(executed, [tmp_path]) == [f"it contains the local path {tmp_path}"]
    assert make_examples.list_defects(copy, [ROOT, tmp_path]) == []


def execute_cell(notebook, is_selected, **namespace):
    """Run the one cell whose metadata `is_selected` accepts, and return its globals."""
    (cell,) = (cell for cell in nbformat.read(ROOT / notebook, 4).cells if is_selected(cell.metadata))
    exec(cell.source, namespace)
    return namespace


def load_scratch_solution(notebook, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernel_lib", None)  # Importing it now raises ImportError.
    return execute_cell(notebook, lambda metadata: "from-scratch" in metadata.get("tags", []))["solve_from_scratch"]


def test_scratch_order_solution_beats_prefix_first(tmp_path, spoken_split, whisper_tiny, smol_lm, monkeypatch):
    """One dialogue only, because Whisper's full window takes a second per turn."""
    truth = {"1": read_json(spoken_split / "answers.json")["1"]}
    rehearse.create_symlink(spoken_split / "1", tmp_path / "split/1")
    write_json(tmp_path / "split/prefix.json", {"1": read_json(spoken_split / "prefix.json")["1"]})
    solve = load_scratch_solution("find_the_order.ipynb", monkeypatch)
    solve(tmp_path / "split", whisper_tiny, smol_lm, tmp_path / "answers.json")
    score = kl.score_answers(read_json(tmp_path / "answers.json"), truth)
    assert score > 15 + kl.score_answers(get_prefix_first_answers(spoken_split), truth)


def test_scratch_shazam_solution_beats_chance(tmp_path, embeddings, monkeypatch):
    solve = load_scratch_solution("video_shazam.ipynb", monkeypatch)
    solve(embeddings / "train.pkl", embeddings / "test.pkl", tmp_path / "submission.csv")
    assert score_items(embeddings / "truth.npz", tmp_path / "submission.csv").mean() > 35  # chance is 5


def test_player_is_bounded_and_tolerates_an_unreadable_file(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.random.default_rng(0).uniform(-1, 1, (60 * 8_000, 2)), 8_000)
    (tmp_path / "damaged.wav").write_text("not audio")
    dialogue = kl.Dialogue("1", (tmp_path / "long.wav", tmp_path / "damaged.wav", *[None] * 18))
    result = kl.DialogueResult(dialogue, kl.predict_prefix_first(dialogue))
    plotting = execute_cell("find_the_order.ipynb", lambda metadata: "jupyter" in metadata, kl=kl)
    table = plotting["format_comparison"](result, result.order, "", has_players=True)
    (encoded,) = re.findall(r"data:audio/mpeg;base64,([^\"]+)", table)
    assert len(encoded) < 800_000 / 20
    assert soundfile.info(io.BytesIO(base64.b64decode(encoded))).duration == pytest.approx(9, abs=0.3)
    assert "unreadable" in table


@pytest.mark.parametrize(
    ("tables", "expected_defect"),
    [([], "1 missing picture"), (["="], "has no mistake"), (["≠" * make_examples.MAX_EXAMPLE_BYTES], "the limit is")],
)
def test_defective_example_is_reported(tables, expected_defect):
    cells = nbformat.read(ROOT / "find_the_order.ipynb", 4).cells
    (cell,) = (cell for cell in cells if "run.show(show_conversation" in cell.source)
    cell.outputs = [nbformat.v4.new_output("display_data", {"text/html": table}) for table in tables]
    (defect,) = make_examples.list_defects(nbformat.v4.new_notebook(cells=[cell]), [])
    assert expected_defect in defect


@pytest.mark.parametrize("notebook", ["find_the_order.ipynb", "video_shazam.ipynb"])
def test_misspelt_parameter_is_refused(tmp_path, notebook):
    status, stdout = run_papermill(notebook, tmp_path, BUDGET=60)
    assert status != 0
    assert "Unknown parameter BUDGET." in stdout


def test_misspelt_config_field_is_refused(tmp_path):
    status, stdout = run_papermill("find_the_order.ipynb", tmp_path, CONFIG="pair_temperature=1, lora_rnak=8")
    assert status != 0
    assert "no field 'lora_rnak'. Use one of lora_rank" in stdout


def test_kernel_is_unattended_under_execute_notebook(tmp_path):
    """Kaggle starts a notebook through this function, so no command line names papermill."""
    source = "import kernel_lib as kl\nbudget = kl.Budget.for_notebook(600)\nprint(budget.startup_seconds)"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), tmp_path / "in.ipynb")
    executed = papermill.execute_notebook(
        tmp_path / "in.ipynb", None, kernel_name="python3", language="python", cwd=ROOT
    )
    assert float(executed.cells[0].outputs[0].text) > 0


def test_kernel_is_attended_under_interactive_client():
    manager, client = jupyter_client.manager.start_new_kernel(cwd=ROOT)
    try:
        source = "import kernel_lib as kl\nassert not kl.Budget.for_notebook(600).uses_wall_clock"
        assert client.execute_interactive(source, allow_stdin=True)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_documented_examples_run(tmp_path, text_split, byte_lm, monkeypatch, capsys):
    # The examples use the default towers, so only a few pairs, in samples of 3, keep their training short.
    audio = np.random.default_rng(0).normal(size=(70, 32))
    samples = [{"sample_id": 0, "audio_embeddings": audio[:3], "video_embeddings": audio[:3]}]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.pkl").write_bytes(pickle.dumps({"audio_embeddings": audio, "video_embeddings": audio}))
    (tmp_path / "data/test.pkl").write_bytes(pickle.dumps(samples))
    for name, target in {"dataset/test_public": text_split, "models/qwen2.5-0.5b": byte_lm}.items():
        rehearse.create_symlink(target, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MODELS_DIR", raising=False)
    exec(read_doc_examples("docs/usage.md"), {})
    stdout = capsys.readouterr().out
    assert all(expected in stdout for expected in ("Score: ", " search 0.", "unseen, Hungarian"))

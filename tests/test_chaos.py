"""Runs each notebook under the grader's command, with a seeded fault at a random call of a random stage.

CHAOS_RUNS=120 runs that many seeds, and also checks that each run ends inside its budget.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import numpy as np
import pytest
from conftest import read_json
from fault_injection import FAULTS

import kernel_lib as kl
from tools import make_split, score

ROOT = Path(kl.__file__).parent
RUN_COUNT = int(os.environ.get("CHAOS_RUNS", 0))
SEEDS = range(RUN_COUNT) if RUN_COUNT else [4, 9, 12]
BUDGET_SECONDS = 30 if RUN_COUNT else 45  # A slow CI machine must still reach the faulty stage.
STAGE_CALL = re.compile(r"kl\.\w+Run\(|run\.(order_by_pairs|fine_tune|search|train|self_train)\(\)\n")


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    directory = tmp_path_factory.mktemp("chaos")
    turns = ["Hello there.", "Good morning.", "How are you?", "Fine, thank you.", "See you later.", "Goodbye."]
    test_dialogues = [{"id": k, "turns": turns} for k in range(2)]
    make_split.write_split(test_dialogues, directory / "test", make_split.create_piper_recorder())
    make_split.write_split([{"id": k, "turns": [f"Game {k}.", *turns]} for k in range(8)], directory / "train", None)
    return directory


def write_faulty_notebook(task, parameters, seed, path):
    """Even seeds are for one task and odd seeds for the other. Each twelve seeds cover every fault in both."""
    rng = np.random.default_rng(seed)
    notebook = nbformat.read(ROOT / f"{task}.ipynb", 4)
    cells = notebook.cells
    stage_cells = [cell for cell in cells if cell.cell_type == "code" and STAGE_CALL.search(cell.source + "\n")]
    fault = FAULTS[seed // 2 % len(FAULTS)]
    persistent = seed // 12 % 3 == 1 and fault != "pause"
    # A fault that never ends, in the constructor, is a model or a disk that does not work: a set-up error.
    cell = stage_cells[rng.integers(int(persistent), len(stage_cells))]
    call_index = 0 if fault == "failed write" else int(rng.integers(100))
    arguments = f"{fault!r}, {call_index}, {persistent}"
    cell.source = f"import fault_injection\nfault_injection.arm_fault({arguments})\n{cell.source}"
    parameters_cell = next(cell for cell in cells if "parameters" in cell.metadata.get("tags", []))
    parameters_cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    nbformat.write(notebook, path)


@pytest.mark.parametrize("seed", SEEDS)
def test_notebook_exits_with_valid_output(splits, whisper_tiny, byte_lm, embeddings, tmp_path, seed):
    task = "video_shazam" if seed % 2 else "find_the_order"
    parameters = {"BUDGET_S": BUDGET_SECONDS}
    if task == "find_the_order":
        parameters |= {"TEST_DIR": str(splits / "test"), "TRAIN_DIR": str(splits / "train")}
        parameters |= {"ASR_MODEL": str(whisper_tiny), "LM_MODEL": str(byte_lm)}
        parameters["CONFIG"] = "min_stall_seconds=4, read_timeout_seconds=3, validation_size=2"
    else:
        parameters["CONFIG"] = "min_stall_seconds=4, hidden_dim=64, embedding_dim=16, batch_size=128, max_steps=40"
    write_faulty_notebook(task, parameters, seed, tmp_path / "solution.ipynb")
    command = [sys.executable, "-m", "nbconvert", "--to", "notebook", "--execute", "--output", "executed.ipynb"]
    command += ["--ExecutePreprocessor.timeout=-1", "--ExecutePreprocessor.kernel_name=python3", "solution.ipynb"]
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
        "HF_HUB_OFFLINE": "1",
    }
    start_time = time.monotonic()
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=180)
    elapsed_seconds = time.monotonic() - start_time

    assert process.returncode == 0, process.stderr
    assert (tmp_path / "injected").exists()
    if RUN_COUNT:
        assert elapsed_seconds < BUDGET_SECONDS
    if task == "find_the_order":
        answers = read_json(tmp_path / "answers.json")
        assert [kl.is_permutation(answer, 6) for answer in answers.values()] == [True] * 2
    else:
        matches = score.read_answers(tmp_path / "submission.csv")
        assert [kl.is_permutation(match, 20) for match in matches.values()] == [True] * 100

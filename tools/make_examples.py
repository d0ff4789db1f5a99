"""Execute both notebooks on the demo data with small models, and write copies with their pictures to docs/examples/.

A copy is not written if it lacks a picture, if its worked example has no mistake, or if it contains a local path.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import nbformat
from nbformat import NotebookNode

from tools import ROOT, fetch_models
from tools.hub import DownloadError
from tools.make_demo import write_demo_data

ASR_MODEL = "whisper-tiny"
LM_MODEL = "SmolLM2-135M"
MAX_EXAMPLE_BYTES = 2_000_000
MISTAKE_MARK = "≠"  # In a table of our order beside the true one.


class ExampleSettings(NamedTuple):
    parameters: Mapping[str, object]
    description: str


# The budgets never bind, so the speed of the machine changes only the timings.
SETTINGS_BY_TASK = {
    "find_the_order": ExampleSettings(
        {
            "ASR_MODEL": f"models/{ASR_MODEL}",
            "LM_MODEL": f"models/{LM_MODEL}",
            "BUDGET_S": 3600,
            "EXAMPLE_ID": 105,
            "CONFIG": "min_train_size=6, validation_size=4, epoch_count=2, adapter_count=1, dialogues_per_step=2, "
            "max_beam_width=4",
        },
        f"The dialogues are model-written and spoken by synthetic voices. {ASR_MODEL} and {LM_MODEL} stand in for the "
        "contest's models, the beam is narrow, and fine-tuning is forced on too few dialogues to expect a gain.",
    ),
    "video_shazam": ExampleSettings(
        {"BUDGET_S": 3600, "VALIDATE": True, "CONFIG": "member_count=3, hidden_dim=256, max_steps=100, max_rounds=1"},
        "The embeddings are simulated, at an eighth of the contest's size, and the towers are smaller than by default.",
    ),
}


def link_models(models_directory: Path) -> None:
    models_directory.mkdir(exist_ok=True)
    for name in (ASR_MODEL, LM_MODEL):
        (models_directory / name).unlink(missing_ok=True)
        (models_directory / name).symlink_to(fetch_models.download(name))


def execute_notebook(task: str, parameters: Mapping[str, object], working_directory: Path) -> NotebookNode:
    command = [sys.executable, "-m", "papermill", str(ROOT / f"{task}.ipynb"), f"{task}.ipynb"]
    command += ["--log-output", "--no-progress-bar"]
    for name, value in parameters.items():
        command += ["-p", name, str(value)]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    if subprocess.run(command, cwd=working_directory, env=environment).returncode:
        raise SystemExit(f"{task}.ipynb failed. Its traceback is in {working_directory / task}.ipynb.")
    return nbformat.read(working_directory / f"{task}.ipynb", 4)


def normalize_streams(outputs: list[NotebookNode], working_directory: Path) -> list[NotebookNode]:
    """Join consecutive outputs of one stream, and make their paths relative to `working_directory`."""
    normalized: list[NotebookNode] = []
    for output in outputs:
        if output.output_type != "stream":
            normalized.append(output)
            continue
        earlier_text = normalized.pop().text if normalized and normalized[-1].get("name") == output.name else ""
        text = (earlier_text + output.text).replace(f"{working_directory.resolve()}{os.sep}", "")
        normalized.append(nbformat.v4.new_output("stream", name=output.name, text=text))
    return normalized


def build_copy(executed: NotebookNode, task: str, working_directory: Path) -> NotebookNode:
    """Return `executed` under a note on its data, without papermill's metadata and without the plotting code."""
    source_link = f"[{task}.ipynb](../../{task}.ipynb)"
    note = f"> An executed copy of {source_link}, written by `make examples`. "
    note += f"{SETTINGS_BY_TASK[task].description} Its scores say nothing about the contest's data."
    cells = [nbformat.v4.new_markdown_cell(note, id="note")]
    for index, cell in enumerate(executed.cells):
        copy = nbformat.from_dict({**cell, "id": f"cell-{index}", "metadata": {}})
        if cell.metadata.get("jupyter", {}).get("source_hidden"):  # Static viewers do not collapse a cell.
            copy.source = f"# The plotting code is omitted from this copy. It is in {task}.ipynb."
        if cell.cell_type == "code":
            copy.outputs = normalize_streams(cell.outputs, working_directory)
        cells.append(copy)
    metadata = {key: executed.metadata[key] for key in ("kernelspec", "language_info")}
    return nbformat.v4.new_notebook(cells=cells, metadata=metadata)


def list_defects(notebook: NotebookNode, local_paths: list[Path]) -> list[str]:
    """Return why `notebook` is unfit to publish. Each call of run.show must have displayed one picture or table."""
    defects = []
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        calls = [line.strip() for line in cell.source.splitlines() if line.lstrip().startswith("run.show(")]
        displays = [output.data for output in cell.outputs if output.output_type == "display_data"]
        if len(displays) < len(calls):
            defects.append(f"{len(calls) - len(displays)} missing picture(s) of {', '.join(calls)}")
        elif "run.show(show_conversation, example)" in calls and MISTAKE_MARK not in displays[-1]["text/html"]:
            defects.append("the worked example has no mistake; choose another with --example-id")
        elif "run.show(show_worst_dialogues, analysis)" in calls and MISTAKE_MARK not in displays[-1]["text/html"]:
            defects.append("the error analysis has no wrong dialogue to show")
    text = nbformat.writes(notebook)
    defects += [f"it contains the local path {path}" for path in local_paths if f"{path}{os.sep}" in text]
    if len(text.encode()) > MAX_EXAMPLE_BYTES:
        defects.append(f"it has {len(text.encode()):,} bytes, and the limit is {MAX_EXAMPLE_BYTES:,}")
    return defects


def write_example(task: str, overrides: Mapping[str, object], working_directory: Path, output_directory: Path) -> None:
    executed = execute_notebook(task, {**SETTINGS_BY_TASK[task].parameters, **overrides}, working_directory)
    copy = build_copy(executed, task, working_directory)
    if defects := list_defects(copy, [ROOT, working_directory.resolve(), Path.home(), Path(sys.prefix)]):
        raise SystemExit("\n  ".join([f"{working_directory / task}.ipynb is not copied:", *defects]))
    output_path = output_directory / f"{task}.ipynb"
    output_directory.mkdir(parents=True, exist_ok=True)
    nbformat.write(copy, output_path)
    print(f"{output_path}: {output_path.stat().st_size:,} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=list(SETTINGS_BY_TASK), help="default: both")
    parser.add_argument("--example-id", help="the EXAMPLE_ID of --task")
    parser.add_argument("--into", type=Path, default=Path("docs/examples"))
    # It is not the checkout, whose dataset/ and data/ may hold data that must not be published.
    parser.add_argument(
        "--working-directory", type=Path, default=Path("build/examples"), help="keeps the demo data between runs"
    )
    args = parser.parse_args()
    if args.example_id and not args.task:
        parser.error("--example-id requires --task")
    overrides = {"EXAMPLE_ID": args.example_id} if args.example_id else {}
    write_demo_data(args.working_directory)
    try:
        link_models(args.working_directory / "models")
    except DownloadError as error:
        raise SystemExit(str(error)) from None
    for task in [args.task] if args.task else SETTINGS_BY_TASK:
        write_example(task, overrides, args.working_directory, args.into)


if __name__ == "__main__":
    main()

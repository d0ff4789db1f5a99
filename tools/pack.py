"""Pack notebooks into the one file that the grader takes: dist/<name>/solution.ipynb, with kernel_lib.py in a cell.

Beside it goes the kernel-metadata.json with which `kaggle kernels push` runs it on a GPU with the internet off.
"""

import argparse
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from tools import ROOT
from tools.notebook_parameters import find_practice_settings, is_parameters_cell, parse_value, set_parameters

TASKS = ("find_the_order", "video_shazam")
MAX_NOTEBOOK_BYTES = 1_048_576  # The grader's limit.
MAX_SLUG_STEM_LENGTH = 40  # Kaggle allows 50 characters.
LIBRARY_CELL_IDS = ("library-introduction", "library-import-path", "library-source")
LIBRARY_IMPORT_PATTERN = re.compile(r"\b(?:import|from) [^#\n]*\bkernel_lib\b")
INTRODUCTION = """## The library

The grader takes one file, so the next cells write out `kernel_lib.py`, which the rest of the notebook imports. It goes
in a directory of its own, so that it cannot replace a copy that you are editing."""
IMPORT_PATH_CODE = """import os
import sys

os.makedirs("packed", exist_ok=True)
sys.path.insert(0, os.path.abspath("packed"))"""


def read_source_notebook(path: Path) -> NotebookNode:
    """Return the notebook's source, without outputs, attachments or the library cells of an earlier packing."""
    notebook = nbformat.v4.new_notebook()
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    try:
        for index, original in enumerate(nbformat.reads(path.read_text("utf-8-sig"), 4).cells):
            if original.get("id") in LIBRARY_CELL_IDS:
                continue
            create_cell = getattr(nbformat.v4, f"new_{original.cell_type}_cell")
            # Tags such as skip-execution change what nbconvert runs, and "jupyter" collapses a cell.
            metadata = {key: original.metadata[key] for key in ("tags", "jupyter") if original.metadata.get(key)}
            source = original.source.replace("\r\n", "\n")
            notebook.cells.append(create_cell(source, id=original.get("id", f"cell-{index}"), metadata=metadata))
    except Exception as error:  # For JSON of another structure, nbformat raises almost any exception.
        first_line = str(error).partition("\n")[0]
        raise SystemExit(f"Cannot read {path} as a UTF-8 notebook ({type(error).__name__}: {first_line}).") from None
    return notebook


def insert_library(notebook: NotebookNode, library_path: Path) -> None:
    """If a cell imports kernel_lib, insert the library: after the parameters, unless the import precedes them."""
    cells = notebook.cells
    importing_indices = [
        index
        for index, cell in enumerate(cells)
        if cell.cell_type == "code" and LIBRARY_IMPORT_PATTERN.search(cell.source)
    ]
    if not importing_indices:
        return
    parameter_indices = [index for index in range(importing_indices[0]) if is_parameters_cell(cells[index])]
    insertion_index = max(parameter_indices, default=-1) + 1
    introduction_id, import_path_id, source_id = LIBRARY_CELL_IDS
    cells[insertion_index:insertion_index] = [
        nbformat.v4.new_markdown_cell(INTRODUCTION, id=introduction_id),
        nbformat.v4.new_code_cell(IMPORT_PATH_CODE, id=import_path_id),
        nbformat.v4.new_code_cell(f"%%writefile packed/kernel_lib.py\n{library_path.read_text('utf-8')}", id=source_id),
    ]


def pack_notebook(
    notebook_path: Path,
    library_path: Path,
    overrides: Mapping[str, object] | None = None,
    allow_practice_settings: bool = False,
) -> str:
    """Return the JSON of the packed notebook."""
    overrides = overrides or {}
    notebook = read_source_notebook(notebook_path)
    parameter_names = set_parameters(notebook, overrides)
    if unknown_names := [name for name in overrides if name not in parameter_names]:
        known = ", ".join(parameter_names) or "none"
        raise SystemExit(f"{notebook_path} has no parameter {', '.join(unknown_names)}. It has {known}.")
    if not allow_practice_settings and (settings := find_practice_settings(notebook)):
        hint = "Change them with -p NAME VALUE, or pass --allow-practice-settings."
        raise SystemExit("\n  ".join([f"{notebook_path} has practice settings. {hint}", *settings]))
    insert_library(notebook, library_path)
    text = nbformat.writes(notebook)
    byte_count = len(text.encode())
    if byte_count > MAX_NOTEBOOK_BYTES:
        raise SystemExit(
            f"{notebook_path} packs to {byte_count:,} bytes, and the limit is {MAX_NOTEBOOK_BYTES:,}. Remove any data."
        )
    return text


def build_kaggle_metadata(name: str, user: str, datasets: Sequence[str], models: Sequence[str]) -> dict[str, object]:
    words = [*re.findall(r"[a-z\d]+", name.lower()[:MAX_SLUG_STEM_LENGTH], re.ASCII), "solution"]
    kernel_id = f"{user}/{'-'.join(words)}"
    if kernel_id.lower() in map(str.lower, datasets):
        raise SystemExit(f"Kaggle refuses a kernel with the slug of a data set, {kernel_id}. Rename one of them.")
    return {
        "id": kernel_id,
        "title": " ".join(words).title(),  # Kaggle requires the title's slug to equal the id's.
        "code_file": "solution.ipynb",
        "language": "python",
        "kernel_type": "notebook",
        "is_private": True,
        "enable_gpu": True,
        "machine_shape": "NvidiaTeslaT4",  # Kaggle's torch has no kernels for its P100.
        "enable_internet": False,
        "dataset_sources": datasets,
        "model_sources": [] if name == "video_shazam" else models,
    }


def format_kaggle_metadata(path: Path, args: argparse.Namespace) -> str:
    """Return the new content of `path`. An option that is not in `args` keeps the value that the file has."""
    previous = json.loads(path.read_bytes()) if path.exists() else {}
    user = args.user or previous.get("id", "your-kaggle-name").partition("/")[0]
    datasets = args.datasets or previous.get("dataset_sources", [])
    models = args.models or previous.get("model_sources", [])
    return json.dumps(build_kaggle_metadata(path.parent.name, user, datasets, models), indent=2)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", type=Path, nargs="*", help="default: the notebooks of both tasks")
    parser.add_argument(
        "-p", "--parameter", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="set a parameter"
    )
    parser.add_argument(
        "--allow-practice-settings",
        action="store_true",
        help="accept a budget over the limit, an absolute path, saved weights or a cache",
    )
    parser.add_argument("--into", type=Path, default=Path("dist"))
    parser.add_argument("--user", default=os.environ.get("KAGGLE_USERNAME"))
    parser.add_argument("--datasets", nargs="*", default=[], help="to attach on Kaggle, as owner/name")
    parser.add_argument("--models", nargs="*", default=[], help="likewise, as owner/model/framework/variation/version")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    overrides = {name: parse_value(text) for name, text in args.parameter}
    contents = {}  # Nothing is written unless every notebook packs.
    for path in args.notebooks or [ROOT / f"{task}.ipynb" for task in TASKS]:
        output = args.into / path.stem / "solution.ipynb"
        if output in contents or output.resolve() == path.resolve():
            raise SystemExit(f"Packing {path} would overwrite {output}. Pack it alone, with another --into.")
        contents[output] = pack_notebook(path, ROOT / "kernel_lib.py", overrides, args.allow_practice_settings)
        metadata_path = output.with_name("kernel-metadata.json")
        contents[metadata_path] = format_kaggle_metadata(metadata_path, args)
    for path, text in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        byte_count = path.write_bytes(text.encode())
        if path.suffix == ".ipynb":
            print(f"{path}: {byte_count:,} bytes")


if __name__ == "__main__":
    main()

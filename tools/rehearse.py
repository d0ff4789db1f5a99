"""Run notebooks as the grader does, one at a time, and rank them by score.

Each has only the contest's packages and models. The sandbox is bubblewrap: no network, user 1000, none of your files,
and nothing writable but the working directory. The exit status is 1 if the grader would give any notebook zero.
"""

import argparse
import codecs
import os
import re
import shutil
import tempfile
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import nbformat
import numpy as np
from nbformat import NotebookNode

import kernel_lib as kl
from tools import checkpoint_config, contest_image, leaderboard, sandbox
from tools.leaderboard import Entry, remove_control_characters
from tools.notebook_parameters import MAX_BUDGET_SECONDS
from tools.pack import MAX_NOTEBOOK_BYTES, TASKS
from tools.score import read_answers, read_truth, score_items

GRADER_ARGUMENTS = (
    "-m nbconvert --to notebook --execute --output executed.ipynb --ExecutePreprocessor.timeout=-1 "
    "--ExecutePreprocessor.kernel_name=python3 solution.ipynb"
)
OUTPUT_NAMES = {"find_the_order": "answers.json", "video_shazam": "submission.csv"}
EXECUTED_NAME = "executed.ipynb"
LOG_NAME = "nbconvert.log"
ANSI_COLOR_PATTERN = re.compile(r"\x1b\[[\d;]*m")
MAX_REASON_LENGTH = 300
MAX_EXCERPT_LINES = 40  # Of a failing cell, and of its traceback.


@dataclass
class Inputs:
    test: Path
    train: Path
    truth: Path | None = None  # By default, the true answers of the split `test`.
    models: Path = Path("models")


@dataclass
class Verdict(Entry):
    stdout: str = ""  # Of the notebook.
    failure_details: str = ""  # The failing cell and its traceback.


@dataclass
class Grader:
    """What all notebooks of one rehearsal share."""

    task: str
    truth: Path | None
    answer_sizes: dict[str, int]
    input_directory: Path  # Its entries appear in each working directory.
    environment_directory: Path
    timeout_seconds: float
    use_sandbox: bool
    warnings: list[str]  # The differences from the contest that affect every notebook.


def create_symlink(source: Path, link_path: Path) -> None:
    """Link `link_path` to `source`, if that exists."""
    if source.exists():
        link_path.parent.mkdir(parents=True, exist_ok=True)
        link_path.symlink_to(source.resolve())


def stage_split(split: Path, destination: Path, labels_path: Path | None) -> None:
    """Link a split of either layout into the contest's layout, with `labels_path` as its answers.json or with none."""
    contest_image.link_directory(split, destination)
    (destination / "answers.json").unlink(missing_ok=True)
    if labels_path:
        contest_image.link_file(labels_path, destination / "answers.json")


def stage_inputs(task: str, inputs: Inputs, input_directory: Path) -> list[str]:
    """Return a warning for each model that is not the contest's."""
    if task == "video_shazam":
        contest_image.link_file(inputs.train, input_directory / "data/train.pkl")
        contest_image.link_file(inputs.test, input_directory / "data/test.pkl")
        return []
    stage_split(inputs.test, input_directory / "dataset/test_public", None)
    stage_split(inputs.train, input_directory / "dataset/train", kl.find_labels_path(inputs.train))
    return contest_image.stage_models(inputs.models, input_directory / "models")


def read_answer_sizes(task: str, test: Path) -> dict[str, int]:
    """Return the length that each dialogue's or sample's answer must have, by its id."""
    if task == "find_the_order":
        return {dialogue.id: dialogue.turn_count for dialogue in kl.read_split(test)}
    records = kl.read_pickle(test)
    if not isinstance(records, list | tuple | np.ndarray):
        raise kl.SetupError(f"{test} must contain a list of samples, not a {type(records).__name__}.")
    records = list(records)
    sizes = {}
    for sample_id, record in zip(kl.parse_sample_ids(records, warn=lambda _: None), records, strict=True):
        with suppress(ValueError):  # The notebook reports a record that is unusable.
            sizes[str(sample_id)] = len(kl.parse_record(record).audio)
    return sizes


@contextmanager
def prepare_grader(
    task: str,
    inputs: Inputs,
    output_directory: Path,
    timeout_seconds: float = MAX_BUDGET_SECONDS,
    use_sandbox: bool = True,
) -> Iterator[Grader]:
    """Check and stage the inputs. A fault in them raises SetupError here, so that no notebook gets a zero for it."""
    answer_sizes = read_answer_sizes(task, inputs.test)
    truth = inputs.truth or kl.find_labels_path(inputs.test)
    if truth:
        is_order_truth, true_answers = read_truth(truth)
        if is_order_truth != (task == "find_the_order") or not true_answers.keys() & answer_sizes.keys():
            raise kl.SetupError(f"{truth} has no true answer for {inputs.test}. Check --truth and --test.")
    output_directory.mkdir(parents=True, exist_ok=True)
    # Hard links need the inputs' file system, which output_directory is likelier to be on than the system's /tmp.
    with tempfile.TemporaryDirectory(dir=output_directory) as staging_name, tempfile.TemporaryDirectory() as name:
        input_directory = Path(staging_name).resolve()
        environment_directory = Path(name).resolve()
        warnings = stage_inputs(task, inputs, input_directory)
        if not use_sandbox:
            warnings.append("The rehearsal ran without the sandbox.")
        contest_image.create_environment(environment_directory)
        yield Grader(
            task, truth, answer_sizes, input_directory, environment_directory, timeout_seconds, use_sandbox, warnings
        )


def check_notebook_file(path: Path) -> str:
    """Return why the grader would refuse the file before any cell runs, or an empty string."""
    try:
        if path.stat().st_size > MAX_NOTEBOOK_BYTES:
            return f"it is over {MAX_NOTEBOOK_BYTES:,} bytes; tools.pack removes its outputs"
        content = path.read_bytes()
        if content.startswith(codecs.BOM_UTF8):
            return "it starts with a byte order mark, which nbconvert refuses; tools.pack removes it"
        nbformat.reads(content.decode(), 4)
    except Exception as error:  # For JSON of another structure, nbformat raises almost any exception.
        return f"it is not a readable UTF-8 notebook ({kl.format_error(error)})"
    return ""


def build_command(grader: Grader, working_directory: Path, config_directory: Path) -> list[str]:
    """Return the grader's command. The inputs are mounted in `working_directory`, or linked without the sandbox."""
    command = [str(grader.environment_directory / "bin/python"), *GRADER_ARGUMENTS.split()]
    mounts = {working_directory / path.name: path for path in grader.input_directory.iterdir()}
    if not grader.use_sandbox:
        for link_path, source in mounts.items():
            create_symlink(source, link_path)
        return command
    site_directories = {path.parent for path in contest_image.find_packages().paths.values()}
    readable_paths = [grader.environment_directory, *site_directories]
    return [*sandbox.build_sandbox_command(readable_paths, [working_directory, config_directory], mounts), *command]


def copy_result(directory: Path, name: str, destination: Path) -> None:
    """Copy a file that the notebook wrote, unless it is a link to a file outside `directory`, such as the truth."""
    source = Path(os.path.realpath(directory / name))
    if source.is_relative_to(directory) and source.is_file():
        shutil.copyfile(source, destination)


def execute_notebook(grader: Grader, notebook: Path, result_directory: Path) -> tuple[int | None, float]:
    """Return the exit status, None after a timeout, and the seconds. Copy the results to `result_directory`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        working_directory = Path(name).resolve() / "work"
        config_directory = working_directory.with_name("jupyter")
        working_directory.mkdir()
        config_directory.mkdir()
        shutil.copyfile(notebook, working_directory / "solution.ipynb")
        shutil.copyfile(checkpoint_config.__file__, config_directory / "jupyter_nbconvert_config.py")
        command = build_command(grader, working_directory, config_directory)
        variables = sandbox.build_variables(grader.environment_directory, working_directory)
        variables["JUPYTER_CONFIG_DIR"] = str(config_directory)

        start_time = time.monotonic()
        log_path = result_directory / LOG_NAME
        status = sandbox.run_command(command, working_directory, variables, log_path, grader.timeout_seconds)
        seconds = time.monotonic() - start_time

        output_name = OUTPUT_NAMES[grader.task]
        copy_result(working_directory, output_name, result_directory / output_name)
        if status == 0:
            copy_result(working_directory, EXECUTED_NAME, result_directory / EXECUTED_NAME)
        else:
            copy_result(config_directory, checkpoint_config.CHECKPOINT_NAME, result_directory / EXECUTED_NAME)
    return status, seconds


def read_executed_notebook(path: Path) -> NotebookNode:
    """Return the notebook up to its last started cell, or an empty one if no cell started."""
    if not path.exists():
        return nbformat.v4.new_notebook()
    notebook = nbformat.read(path, 4)
    last_index = notebook.metadata.get(checkpoint_config.CELL_INDEX_KEY, len(notebook.cells))
    del notebook.cells[last_index + 1 :]
    return notebook


def format_excerpt(text: str) -> str:
    """Indent `text`, without its terminal escape sequences and without the middle of a long one."""
    lines = [remove_control_characters(line) for line in ANSI_COLOR_PATTERN.sub("", text).strip().splitlines()]
    if len(lines) > MAX_EXCERPT_LINES:
        kept_count = MAX_EXCERPT_LINES // 2
        lines[kept_count:-kept_count] = [f"[{len(lines) - 2 * kept_count} lines omitted]"]
    return textwrap.indent("\n".join(lines), "    ")


def explain_failure(notebook: NotebookNode, log: str, status: int | None, timeout_seconds: float) -> tuple[str, str]:
    """Return the reason in one line, and the last cell of `notebook` with its traceback."""
    last_log_line = ANSI_COLOR_PATTERN.sub("", log).strip().rpartition("\n")[2]
    reason = f"it failed with {last_log_line or f'status {status}'}"
    if status is None:
        reason = f"it ran past {timeout_seconds:g} s"
    if not notebook.cells:
        return reason, format_excerpt(log)
    cell = notebook.cells[-1]
    details = f"  Cell {len(notebook.cells)}:\n{format_excerpt(cell.source)}"
    for output in cell.get("outputs", []):
        if output.output_type == "error":
            reason = f"it failed with {output.ename}: {output.evalue}"
            traceback = format_excerpt("\n".join(output.traceback))
            details += f"\n  Traceback:\n{traceback}"
    return reason, details


def list_failure_hints(grader: Grader, notebook: NotebookNode, reason: str) -> list[str]:
    """Return advice for a failure that comes from a package or a model that is absent."""
    hints = []
    if "No module named 'kernel_lib'" in reason:
        hints.append("The grader has no kernel_lib.py. Pack the notebook with tools.pack.")
    elif "ModuleNotFoundError" in reason:
        hints.append(f"Only the packages in tools/{contest_image.PACKAGE_LIST_PATH.name} can be imported.")
        if missing_names := contest_image.find_packages().missing_names:
            hints.append(f"The contest has {', '.join(missing_names)}, but this Python does not. Run `make install`.")
    if grader.task == "find_the_order":
        failure_text = reason + "".join(cell.source for cell in notebook.cells[-1:])
        if "OSError" in reason and re.search(r"from_pretrained|pipeline|huggingface", failure_text):
            hints.append(f"The contest has only these models, in models/: {', '.join(contest_image.CONTEST_MODELS)}.")
        for name in contest_image.CONTEST_MODELS:
            if name in failure_text and not (grader.input_directory / "models" / name).exists():
                hints.append(f"The contest has {name}, but the --models directory does not.")
    return hints


def check_answers(answer_sizes: dict[str, int], output: Path) -> list[str]:
    """Return a warning if an answer is missing or invalid."""
    answers = read_answers(output)
    invalid_ids = [item for item, size in answer_sizes.items() if not kl.is_permutation(answers.get(item), size)]
    if not invalid_ids:
        return []
    return [f"{len(invalid_ids)} answers are missing or not permutations, first {invalid_ids[0]}."]


def rehearse_notebook(grader: Grader, notebook_path: Path, result_directory: Path) -> Verdict:
    if failure_reason := check_notebook_file(notebook_path):
        return Verdict(notebook_path, failure_reason)
    result_directory.mkdir()
    status, seconds = execute_notebook(grader, notebook_path, result_directory)
    verdict = Verdict(notebook_path, seconds=seconds, directory=result_directory)
    notebook = read_executed_notebook(result_directory / EXECUTED_NAME)
    verdict.stdout = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    output = result_directory / OUTPUT_NAMES[grader.task]
    if status != 0:
        log = (result_directory / LOG_NAME).read_text("utf-8", errors="replace")
        reason, verdict.failure_details = explain_failure(notebook, log, status, grader.timeout_seconds)
        verdict.failure_reason = ANSI_COLOR_PATTERN.sub("", reason)[:MAX_REASON_LENGTH]
        verdict.warnings = list_failure_hints(grader, notebook, reason)
    elif not output.exists():
        verdict.failure_reason = f"it wrote no {output.name} in its working directory"
    else:
        try:
            verdict.warnings = check_answers(grader.answer_sizes, output)
            verdict.score = float(score_items(grader.truth, output).mean()) if grader.truth else None
        except kl.SetupError as error:
            verdict.failure_reason = f"its output is unusable: {error}"
    return verdict


def format_verdict(verdict: Verdict, timeout_seconds: float) -> str:
    if verdict.failure_reason:
        summary = f"ZERO, because {verdict.failure_reason}"
    else:
        score = "no true answers to score against" if verdict.score is None else f"score {verdict.score:.2f}"
        summary = f"PASS, {score}, {timeout_seconds - (verdict.seconds or 0):.0f} s to spare"
    lines = [remove_control_characters(f"{verdict.path}: {summary}"), verdict.failure_details]
    lines += [f"WARNING: {warning}" for warning in verdict.warnings]
    return "\n".join(filter(None, lines))


def find_notebooks(paths: Sequence[Path]) -> list[Path]:
    """Replace each directory by the notebooks under it, without hidden ones such as Jupyter's checkpoints."""
    notebooks = []
    for path in paths:
        if not path.is_dir():
            notebooks.append(path)
            continue
        for match in sorted(path.rglob("*.ipynb", case_sensitive=False)):
            if not match.is_dir() and not any(part.startswith(".") for part in match.relative_to(path).parts):
                notebooks.append(match)
    return list(dict.fromkeys(notebooks))


def format_directory_name(number: int, notebook: Path) -> str:
    """Return a name that is unique through `number`, even if every student's file is called solution.ipynb."""
    words = re.findall(r"\w+", f"{notebook.parent.name} {notebook.stem}")
    return "-".join([f"{number:02}", *words])[:60]  # At 4 bytes a character, this is within the limit of 255.


def grade_notebooks(grader: Grader, notebooks: Sequence[Path], scale: leaderboard.PointScale, directory: Path) -> bool:
    """Print each verdict and then the ranking, and write the results in `directory`. Return whether all passed."""
    verdicts = []
    for number, notebook in enumerate(notebooks, 1):
        try:
            verdict = rehearse_notebook(grader, notebook, directory / format_directory_name(number, notebook))
        except Exception as error:  # A notebook can leave any file in any state, and the others must still run.
            verdict = Verdict(notebook, f"its results cannot be read ({kl.format_error(error)})")
        if len(notebooks) == 1:
            kl.print_text(verdict.stdout)
        kl.print_text(format_verdict(verdict, grader.timeout_seconds))
        verdict.warnings += grader.warnings
        verdicts.append(verdict)
        rows = leaderboard.rank_entries(verdicts, scale)
        leaderboard.write_leaderboard(rows, directory / "results.csv")  # An interrupted run keeps its finished rows.
    for warning in grader.warnings:
        kl.print_text(f"WARNING: {warning}")
    kl.print_text(f"\n{leaderboard.format_leaderboard(rows)}")
    kl.print_text(f"\nresults.csv, the executed notebooks and their outputs are in {directory}")
    return not any(verdict.failure_reason for verdict in verdicts)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument(
        "--notebook", type=Path, nargs="+", action="extend", help="files or directories; dist/<task>/solution.ipynb"
    )
    parser.add_argument("--test", type=Path, help="default: dataset/test_public, or data/test.pkl")
    parser.add_argument("--train", type=Path, help="default: dataset/train, or data/train.pkl")
    parser.add_argument("--truth", type=Path, help="default: the split's answers, or truth.npz beside test.pkl")
    parser.add_argument("--models", type=Path, default=Path(os.environ.get("MODELS_DIR") or "models"))
    parser.add_argument("--seconds", type=float, default=MAX_BUDGET_SECONDS, help="the timeout of each notebook")
    parser.add_argument("--into", type=Path, help="an empty directory; default: build/rehearse/<task>-<time>")
    parser.add_argument("--no-sandbox", action="store_true", help="give the notebooks your network and your files")
    leaderboard.add_scale_arguments(parser)
    args = parser.parse_args()

    is_order_task = args.task == "find_the_order"
    args.test = args.test or Path("dataset/test_public" if is_order_task else "data/test.pkl")
    paths = args.notebook or [Path("dist", args.task, "solution.ipynb")]
    for path in (*paths, args.test, args.train, args.truth):
        if path and not os.path.lexists(path):
            parser.error(f"there is no {path}; `make submission` writes the notebooks and `make demo` some data")
    args.notebook = find_notebooks(paths)
    if not args.notebook:
        parser.error(f"there is no .ipynb file in {', '.join(map(str, paths))}")
    args.train = args.train or Path("dataset/train" if is_order_task else "data/train.pkl")
    args.truth = args.truth or (None if is_order_task else next(args.test.parent.glob("truth.npz"), None))
    args.into = args.into or Path("build/rehearse", f"{args.task}-{time.strftime('%Y%m%d-%H%M%S')}")
    if args.into.is_file() or any(args.into.glob("*")):
        parser.error(f"--into {args.into} must be a new or empty directory")
    return args


def main() -> None:
    args = parse_arguments()
    scale = leaderboard.select_scale(args.task == "find_the_order", args)
    inputs = Inputs(args.test, args.train, args.truth, args.models)
    try:
        with prepare_grader(args.task, inputs, args.into, args.seconds, use_sandbox=not args.no_sandbox) as grader:
            have_all_passed = grade_notebooks(grader, args.notebook, scale, args.into)
    except (kl.SetupError, OSError) as error:
        raise SystemExit(str(error)) from None
    if not have_all_passed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()

"""Time the notebooks beside the published recipes, one whole process at a time, and write a report of the results.

Finished measurements are kept in build/bench, so a stopped benchmark resumes. Each --label adds its own rows.
"""

import argparse
import hashlib
import json
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import kernel_lib as kl
from tools import ROOT
from tools.bench_report import BASELINES, RECIPE, write_report
from tools.pack import TASKS, pack_notebook
from tools.recognisers import RECOGNIZER_LOADERS, convert_to_int8
from tools.rehearse import create_symlink
from tools.score import score_items

# A process inherits its parent's peak memory, so each job is started, and timed, by a small process of its own.
TIMER_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
status = subprocess.call([sys.executable, *sys.argv[1:]], stdout=sys.stderr)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""
MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
STAGE_ROW_PATTERN = re.compile(r"^([a-z][a-z -]+?) +(\d+\.\d) s$", re.MULTILINE)  # Of Budget.format_table.
RESULT_SUFFIX = ".measurement"
ONE_SAMPLE_BUDGET_SECONDS = 60  # Training dominates Video Shazam, however few samples there are.


@dataclass
class Job:
    method: str
    arguments: list[object]  # For Python. OUT stands for the file that the job writes.
    output_suffix: str = ".json"
    truth: Path | None = None
    metadata: dict[str, Any] = field(default_factory=dict)  # For the report.


def build_papermill_arguments(notebook_path: Path, parameters: Mapping[str, object]) -> list[object]:
    arguments: list[object] = ["-m", "papermill", notebook_path, "OUT.ipynb"]
    for name, value in {"OUTPUT": "OUT", **parameters}.items():
        arguments += ["-p", name, value]
    return [*arguments, "--log-output", "--no-progress-bar"]


def link_first_dialogues(split: Path, count: int | None, destination: Path) -> Path:
    """Return `destination`, made a split of links to the first `count` dialogues. Without `count`, return `split`."""
    if not count:
        return split
    dialogue_ids = [dialogue.id for dialogue in kl.read_split(split)[:count]]
    shutil.rmtree(destination, ignore_errors=True)
    destination.mkdir(parents=True)
    for dialogue_id in dialogue_ids:
        create_symlink(split / dialogue_id, destination / dialogue_id)
    for name in kl.SPLIT_FILES:
        source = kl.find_labels_path(split) if name == "answers.json" else split / name
        if entries := source and kl.read_json_object(source):
            selected = {dialogue_id: entries[dialogue_id] for dialogue_id in dialogue_ids if dialogue_id in entries}
            (destination / name).write_text(json.dumps(selected))
    return destination


def iter_order_jobs(args: argparse.Namespace) -> Iterator[Job]:
    split = link_first_dialogues(args.test, args.first, args.work_directory / "split")
    truth = kl.find_labels_path(split)
    yield Job(RECIPE, ["-m", "tools.order_recipe", split, "OUT", "--asr", args.asr, "--lm", args.lm], truth=truth)
    inputs = {"TEST_DIR": split, "TRAIN_DIR": args.train, "ASR_MODEL": args.asr, "LM_MODEL": args.lm}
    for budget in args.order_budgets:
        arguments = build_papermill_arguments(ROOT / "find_the_order.ipynb", inputs | {"BUDGET_S": budget})
        yield Job(f"`BUDGET_S={budget}`", arguments, truth=truth, metadata={"budget": budget})


def iter_shazam_jobs(args: argparse.Namespace) -> Iterator[Job]:
    truth = next(args.data.glob("truth.*"), None)
    yield Job(RECIPE, ["-m", "tools.shazam_recipe", args.data, "OUT"], ".csv", truth)
    inputs = {"TRAIN_PKL": args.data / "train.pkl", "TEST_PKL": args.data / "test.pkl"}
    for budget in args.shazam_budgets:
        arguments = build_papermill_arguments(ROOT / "video_shazam.ipynb", inputs | {"BUDGET_S": budget})
        yield Job(f"`BUDGET_S={budget}`", arguments, ".csv", truth, {"budget": budget})


def iter_speech_jobs(args: argparse.Namespace) -> Iterator[Job]:
    if not args.recordings:
        return
    for method in args.recognisers:
        options = ["--asr", args.asr, "--method", method, "--json", "OUT"]
        if args.first:
            options += ["--first", args.first]
        if method.startswith("faster-whisper"):
            convert_to_int8(args.asr)  # A one-time cost, which is not timed.
        yield Job(method, ["-m", "tools.bench_speech", args.recordings, *options])


def iter_model_jobs(args: argparse.Namespace) -> Iterator[Job]:
    split = link_first_dialogues(args.test, args.first or 16, args.work_directory / "model_split")
    yield Job("language model", ["-m", "tools.bench_model", split, "--asr", args.asr, "--lm", args.lm, "--json", "OUT"])


def iter_notebook_jobs(
    title: str, task: str, parameters: Mapping[str, object], output_suffix: str, directory: Path
) -> Iterator[Job]:
    """Yield a job for the notebook of `task`, and one for a packed copy, which is written to `directory`."""
    source_path = ROOT / f"{task}.ipynb"
    packed_path = directory / f"packed_{task}.ipynb"
    packed_path.write_text(pack_notebook(source_path, ROOT / "kernel_lib.py"), "utf-8")
    for interface, path in (("notebook", source_path), ("packed notebook", packed_path)):
        yield Job(f"{title}, {interface}", build_papermill_arguments(path, parameters), output_suffix)


def iter_small_jobs(args: argparse.Namespace) -> Iterator[Job]:
    yield Job("`import torch`", ["-c", "import torch"])
    yield Job("`import kernel_lib`", ["-c", "import kernel_lib"])

    split = link_first_dialogues(args.test, 1, args.work_directory / "one_dialogue")
    constructor = f"kl.OrderRun({str(split)!r}, asr_model={str(args.asr)!r}, lm_model={str(args.lm)!r}, output='OUT')"
    code = f"import kernel_lib as kl; run = {constructor}; run.order_by_pairs(); run.search(); run.report()"
    yield Job("One dialogue, library", ["-c", code])
    parameters = {"TEST_DIR": split, "TRAIN_DIR": None, "ASR_MODEL": args.asr, "LM_MODEL": args.lm}
    yield from iter_notebook_jobs("One dialogue", "find_the_order", parameters, ".json", args.work_directory)

    train = str(args.data / "train.pkl")
    test = args.work_directory / "one_sample.pkl"
    weights = str(args.work_directory / "towers.safetensors")
    test.write_bytes(pickle.dumps(kl.read_pickle(args.data / "test.pkl")[:1]))
    for description, keyword in (("training its towers", "save_weights"), ("with saved towers", "load_weights")):
        options = f"output='OUT', budget={ONE_SAMPLE_BUDGET_SECONDS}, learn_from_test=False, {keyword}={weights!r}"
        constructor = f"kl.ShazamRun({train!r}, {str(test)!r}, {options})"
        code = f"import kernel_lib as kl; run = {constructor}; run.train(); run.report()"
        yield Job(f"One sample, library, {description}", ["-c", code], ".csv")
    parameters = {"TRAIN_PKL": train, "TEST_PKL": test, "LEARN_FROM_TEST": False, "LOAD_WEIGHTS": weights}
    title = "One sample with saved towers"
    yield from iter_notebook_jobs(title, "video_shazam", parameters, ".csv", args.work_directory)


PARTS: dict[str, Callable[[argparse.Namespace], Iterator[Job]]] = {
    "order": iter_order_jobs,
    "shazam": iter_shazam_jobs,
    "speech": iter_speech_jobs,
    "model": iter_model_jobs,
    "small": iter_small_jobs,
}


def measure_process(arguments: list[str], log_path: Path) -> dict[str, Any]:
    """Run Python. Return its wall time, the peak memory of its largest process, and the stages that it printed."""
    environment = dict(os.environ)
    for name, directory in {"PATH": Path(sys.executable).parent, "PYTHONPATH": ROOT}.items():
        environment[name] = f"{directory}{os.pathsep}{environment.get(name, '')}"
    with log_path.open("w") as log_file:
        command = [sys.executable, "-c", TIMER_SCRIPT, *arguments]
        process = subprocess.run(command, stdout=subprocess.PIPE, stderr=log_file, env=environment)
    log = log_path.read_text()
    if process.returncode:
        raise SystemExit(f"{log[-2000:]}\nThe job failed; {log_path} has all that it printed.")
    seconds, max_rss = map(float, process.stdout.split())
    return {
        "seconds": seconds,
        "peak_gb": max_rss * MAXRSS_UNIT_BYTES / 1e9,
        "stages": {name: float(stage_seconds) for name, stage_seconds in STAGE_ROW_PATTERN.findall(log)},
    }


def slugify(text: str) -> str:
    return re.sub(r"\W+", "-", text).strip("-")


def compute_cache_key(part: str, job: Job, args: argparse.Namespace) -> str:
    """Hash the job's arguments and its source files. A baseline's key does not depend on our solution's."""
    source_paths = []
    if part == "speech":
        source_paths.append(ROOT / "tools/recognisers.py")
    module_name = str(job.arguments[1])
    if module_name.startswith("tools."):
        source_paths.append(ROOT / f"{module_name.replace('.', '/')}.py")
    if job.method not in BASELINES:
        source_paths += [ROOT / "kernel_lib.py", *(ROOT / f"{task}.ipynb" for task in TASKS)]
    digest = hashlib.sha256(repr((job.arguments, args.test, args.first, args.float32)).encode())
    for path in source_paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def run_job(part: str, job: Job, args: argparse.Namespace) -> Path:
    """Return the path of the job's result, after measuring it unless that result is current."""
    stem = args.work_directory / slugify(f"{part} {job.method}")
    result_path = stem.with_suffix(RESULT_SUFFIX)
    output = stem.with_suffix(job.output_suffix)
    cache_key = compute_cache_key(part, job, args)
    is_skipped = args.skip_recipes and job.method == RECIPE
    if is_skipped or kl.read_json_object(result_path).get("cache_key") == cache_key:
        return result_path

    print(f"{args.label}: {part}, {job.method}", flush=True)
    arguments = [re.sub(r"\bOUT\b", lambda _: str(output), str(argument)) for argument in job.arguments]
    result = {
        "cache_key": cache_key,
        "part": part,
        "label": args.label,
        "method": job.method,
        "command_line": args.command_line,
        "asr": args.asr.name,
        "lm": args.lm.name,
        "dtype": str(kl.select_dtype(kl.select_device())).removeprefix("torch."),
        **job.metadata,
        **measure_process(arguments, stem.with_suffix(".log")),
        "end_time": time.time(),
    }
    if job.truth:
        result["scores"] = score_items(job.truth, output).tolist()
    if "--json" in arguments:
        result["metrics"] = kl.read_json_object(output)
    kl.write_atomic(result_path, json.dumps(result))
    return result_path


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--label", default="Demo data", help="what the inputs are, for the tables")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS), help="none only writes the report")
    parser.add_argument("--test", type=Path, default=Path("dataset/test_public"))
    parser.add_argument("--train", type=Path, default=Path("dataset/train"))
    parser.add_argument("--asr", help="a Whisper directory, found as in the notebook by default")
    parser.add_argument("--lm", help="a language model's directory, likewise")
    parser.add_argument("--data", type=Path, default=Path("data"), help="train.pkl, test.pkl, and truth.npz or .csv")
    parser.add_argument("--recordings", type=Path, help="for the speech part; see tools.bench_speech")
    parser.add_argument("--recognisers", nargs="+", choices=RECOGNIZER_LOADERS, default=list(RECOGNIZER_LOADERS))
    parser.add_argument("--order-budgets", nargs="*", type=int, default=[120, 300, 600])
    parser.add_argument("--shazam-budgets", nargs="*", type=int, default=[20, 30, 60, 600])
    parser.add_argument("--first", type=int, help="use only this many dialogues and recordings")
    parser.add_argument("--skip-recipes", action="store_true", help="on a CPU, they take most of the time")
    parser.add_argument("--float32", action="store_true", help="as on a CPU without bf16")
    parser.add_argument("--quick", action="store_true", help="two dialogues, one budget, and results kept apart")
    parser.add_argument("--into", type=Path, default=Path("build/bench"))
    parser.add_argument("--report", type=Path, help="the Markdown file to update; default: <into>/timing_report.md")
    args = parser.parse_args()
    args.command_line = shlex.join(sys.argv[1:])
    if args.quick:
        args.first = args.first or 2
        args.order_budgets = [60]
        args.shazam_budgets = [20]
        args.into = args.into.with_name(f"{args.into.name}-quick")
    args.report_path = args.report or args.into / "timing_report.md"
    args.work_directory = args.into / slugify(f"{args.label} float32" if args.float32 else args.label)
    return args


def main() -> None:
    args = parse_arguments()
    if args.float32:
        os.environ["KERNEL_FLOAT32"] = "1"
    args.work_directory.mkdir(parents=True, exist_ok=True)
    needs_models = bool(set(args.parts) - {"shazam"})
    try:
        args.asr = kl.find_model(kl.ASR_KIND, args.asr) if needs_models else Path()
        args.lm = kl.find_model(kl.LM_KIND, args.lm) if needs_models else Path()
        for part in args.parts:
            current_paths = {run_job(part, job, args) for job in PARTS[part](args)}
            for stale_path in set(args.work_directory.glob(f"{part}-*{RESULT_SUFFIX}")) - current_paths:
                stale_path.unlink()
    except kl.SetupError as error:
        message = str(error).replace(kl.ASR_KIND.parameter, "--asr").replace(kl.LM_KIND.parameter, "--lm")
        raise SystemExit(message) from None
    write_report([kl.read_json_object(path) for path in args.into.glob(f"*/*{RESULT_SUFFIX}")], args.report_path)
    print(f"The tables are in {args.report_path}.")


if __name__ == "__main__":
    main()

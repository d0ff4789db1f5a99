"""Run the GPU tests, then time both tasks beside their recipes, in 16 GB and with no downloads.

Each stage is appended to stages.jsonl as it ends. Jobs share one worker process; if one fails or times out, a new
worker runs the rest. Find the Order's weights are random, so it gets no score. Video Shazam's data is simulated.
"""

import argparse
import faulthandler
import importlib
import json
import math
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from tools import ROOT
from tools.tables import Row, format_table

# torch, kernel_lib and the tools that use them are imported inside functions, so that their imports can be timed.

type Record = dict[str, Any]

MEMORY_LIMIT_BYTES = 16e9  # As in the contest.
UTILIZATION_INTERVAL_SECONDS = 0.1
JOB_TITLES = {
    "order": "Find the Order",
    "shazam": "Video Shazam",
    "shazam-recipe": "Video Shazam, recipe",
    "order-recipe": "Find the Order, recipe",
}
ORDER_IMPORTS = (
    "transformers.models.qwen2.modeling_qwen2",
    "transformers.models.whisper.modeling_whisper",
    "tools.random_contest",
)
SHAZAM_IMPORTS = ("scipy.optimize", "torch._dynamo")  # torch imports the second when an optimizer is first created.
JOB_IMPORTS = {
    "order": (*ORDER_IMPORTS, "scipy.sparse.linalg"),
    "shazam": SHAZAM_IMPORTS,
    "shazam-recipe": SHAZAM_IMPORTS,
    "order-recipe": (*ORDER_IMPORTS, "librosa.core.audio"),
}
# Each size option's default, its default with --small, and its help.
SIZE_OPTIONS = {
    "test_dialogues": (100, 2, "for order; the contest has 100"),
    "train_dialogues": (240, 0, "for order: 0, or at least 2 * validation_size; the contest has 1,288"),
    "recipe_dialogues": (12, 1, "for order-recipe; the contest has 100"),
    "pairs": (29_994, 512, "Video Shazam's training pairs"),
    "samples": (1_184, 5, "Video Shazam's test samples"),
    "recipe_epochs": (10, 2, "for shazam-recipe; the recipe has 40"),
}


def append_record(path: Path, record: Record) -> None:
    line = json.dumps(record)
    with path.open("a") as file:
        file.write(f"{line}\n")
    print(line, flush=True)


class StageRecorder:
    """Appends each stage's seconds, peak GPU memory and mean GPU utilization to a file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.job = "start-up"
        self.cuda: Any = None  # torch.cuda, once a GPU is in use.
        self.extrapolations: dict[str, tuple[float, str]] = {}  # By stage: a factor, and the size that it scales to.
        self._utilizations: list[int] = []

    def monitor_gpu(self, cuda: Any) -> None:
        self.cuda = cuda
        threading.Thread(target=self._poll_utilization, daemon=True).start()

    def append(self, stage: str, **values: object) -> None:
        append_record(self.path, {"job": self.job, "stage": stage, **values})

    def extrapolate_stage(self, stage: str, size: int, contest_size: int, unit: str) -> None:
        """Have the records of `stage` also give its seconds at `contest_size`, in proportion to `size`."""
        if 0 < size != contest_size:
            self.extrapolations[stage] = (contest_size / size, f"extrapolated from {size} to {contest_size} {unit}")

    @contextmanager
    def record_stage(self, stage: str) -> Iterator[None]:
        if self.cuda:
            self.cuda.synchronize()
            self.cuda.reset_peak_memory_stats()
        first_sample = len(self._utilizations)
        start_time = time.perf_counter()
        try:
            yield
        finally:
            if self.cuda:
                self.cuda.synchronize()
            seconds = time.perf_counter() - start_time
            values: Record = {"seconds": round(seconds, 3)}
            if self.cuda:
                values["peak_allocated_gb"] = round(self.cuda.max_memory_allocated() / 1e9, 2)
                values["peak_reserved_gb"] = round(self.cuda.max_memory_reserved() / 1e9, 2)
            if utilizations := self._utilizations[first_sample:]:
                values["gpu_utilization"] = round(statistics.mean(utilizations))
            if stage in self.extrapolations:
                factor, values["note"] = self.extrapolations[stage]
                values["extrapolated_seconds"] = round(factor * seconds, 3)
            self.append(stage, **values)

    def _poll_utilization(self) -> None:
        with suppress(Exception):  # nvidia-ml-py is optional, and a MIG slice reports no utilization.
            while True:
                self._utilizations.append(self.cuda.utilization(0))
                time.sleep(UTILIZATION_INTERVAL_SECONDS)


def create_budget(seconds: float, recorder: StageRecorder) -> Any:
    """Return a kernel_lib.Budget whose spans are also stages of `recorder`."""
    import kernel_lib as kl

    class RecordingBudget(kl.Budget):
        @contextmanager
        def record_span(self, name: str) -> Iterator[None]:
            with super().record_span(name), recorder.record_stage(name):
                yield

    return RecordingBudget(seconds)


def import_modules(names: tuple[str, ...], recorder: StageRecorder) -> None:
    for name in names:
        if name not in sys.modules:
            with recorder.record_stage(f"import {name}"):
                importlib.import_module(name)


def record_matmul_rate(stage: str, recorder: StageRecorder) -> None:
    """Record the rate of float16 matrix products in a forward pass and in a backward pass."""
    import torch

    size = 4_096
    layer_count = 20
    inputs = torch.randn(size, size, device="cuda", dtype=torch.float16, requires_grad=True)
    weight = torch.randn_like(inputs) / size**0.5
    for _ in range(2):  # The first round is a warm-up.
        torch.cuda.synchronize()
        start_time = time.perf_counter()
        outputs = inputs
        for _ in range(layer_count):
            outputs = outputs @ weight
        torch.cuda.synchronize()
        forward_end_time = time.perf_counter()
        outputs.backward(weight)
        torch.cuda.synchronize()
        backward_end_time = time.perf_counter()
    teraflop = 2 * size**3 * layer_count / 1e12  # The same in both passes, because `weight` needs no gradient.
    forward_rate = teraflop / (forward_end_time - start_time)
    backward_rate = teraflop / (backward_end_time - forward_end_time)
    recorder.append(stage, note=f"{forward_rate:.0f} TFLOP/s forward, {backward_rate:.0f} backward")


@contextmanager
def limit_gpu(multiprocessor_count: int | None, recorder: StageRecorder) -> Iterator[None]:
    """Limit this process to MEMORY_LIMIT_BYTES, and this thread to `multiprocessor_count`, if that is set."""
    import torch

    with recorder.record_stage("CUDA initialization"):
        total_bytes = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, MEMORY_LIMIT_BYTES / total_bytes))
    recorder.monitor_gpu(torch.cuda)
    # A green context is current in one thread only, and autograd would run each backward pass in a thread of its own.
    with torch.autograd.set_multithreading_enabled(not multiprocessor_count):
        if not multiprocessor_count:
            record_matmul_rate("matrix products, whole GPU", recorder)
            yield
            return
        from torch.cuda.green_contexts import GreenContext

        context: Any = GreenContext.create(num_sms=multiprocessor_count, device_id=0)
        context.set_context()
        record_matmul_rate(f"matrix products, {multiprocessor_count} multiprocessors", recorder)
        yield
        torch.cuda.synchronize()
        context.pop_context()
        recorder.job = "shutdown"
        record_matmul_rate("matrix products, whole GPU", recorder)


def run_order_job(args: argparse.Namespace, directory: Path, recorder: StageRecorder) -> None:
    import kernel_lib as kl
    from tools import random_contest

    config = kl.OrderConfig.parse(args.order_config)
    if math.isinf(args.budget):  # Otherwise the planner decides how many dialogues each stage processes.
        config = config.override({"adapter_count": 1})  # Each further one takes the same time.
        sizes = random_contest.count_stage_dialogues(args.test_dialogues, args.train_dialogues, config.validation_size)
        contest_sizes = random_contest.count_stage_dialogues(
            random_contest.TEST_DIALOGUE_COUNT, random_contest.TRAIN_DIALOGUE_COUNT, config.validation_size
        )
        for stage, size in sizes.items():
            recorder.extrapolate_stage(stage, size, contest_sizes[stage], "dialogues")
    models = random_contest.RandomModels(args.small, dtype=args.dtype)
    budget = create_budget(args.budget, recorder)
    run = random_contest.run_order_stages(
        directory / "order", args.test_dialogues, args.train_dialogues, models, budget, config
    )
    searched_count = sum(result.stage == "search" for result in run.dialogues)
    summary = f"{searched_count} of {len(run.dialogues)} dialogues searched in {models.dtype}."
    recorder.append("result", note=" ".join([summary, *run.recovery.warnings]))


def run_order_recipe_job(args: argparse.Namespace, directory: Path, recorder: StageRecorder) -> None:
    import kernel_lib as kl
    from tools import random_contest

    for stage in ("speech recognition", "ordering"):
        recorder.extrapolate_stage(stage, args.recipe_dialogues, random_contest.TEST_DIALOGUE_COUNT, "dialogues")
    with recorder.record_stage("building inputs"):
        random_contest.write_random_split(directory / "recipe_test", args.recipe_dialogues, seed=0)
    dialogues = kl.read_split(directory / "recipe_test")
    models = random_contest.RandomModels(args.small, dtype=args.dtype)
    orders = random_contest.run_order_recipe(dialogues, models, create_budget(math.inf, recorder))
    ordered_count = sum(
        kl.is_permutation(order, dialogue.turn_count) for order, dialogue in zip(orders, dialogues, strict=True)
    )
    recorder.append("result", note=f"{ordered_count} of {len(dialogues)} dialogues ordered in {models.dtype}.")


def prepare_shazam_data(args: argparse.Namespace, directory: Path, recorder: StageRecorder) -> Path:
    """Return the directory of the simulated data, which both Video Shazam jobs use."""
    from tools.make_shazam_data import write_simulated_data

    data_directory = directory / "shazam"
    if not data_directory.exists():
        with recorder.record_stage("building inputs"):
            write_simulated_data(data_directory, args.pairs, args.samples, seed=1)  # The defaults are tuned on seed 0.
    return data_directory


def format_shazam_score(output: Path) -> str:
    from tools.score import format_mean, score_items

    scores = score_items(output.with_name("truth.npz"), output)
    return f"Accuracy {format_mean(scores)} on {len(scores)} samples"


def run_shazam_job(args: argparse.Namespace, directory: Path, recorder: StageRecorder) -> None:
    import kernel_lib as kl

    data_directory = prepare_shazam_data(args, directory, recorder)
    output = data_directory / "submission.csv"
    run = kl.ShazamRun(
        data_directory / "train.pkl",
        data_directory / "test.pkl",
        output=output,
        budget=create_budget(args.budget, recorder),
        config=args.shazam_config,
        dtype=args.dtype,
    )
    run.train()
    run.self_train()
    run.report()
    summary = f"{format_shazam_score(output)}, from {run.history[-1].method}."
    recorder.append("result", note=" ".join([summary, *run.recovery.warnings]))


def run_shazam_recipe_job(args: argparse.Namespace, directory: Path, recorder: StageRecorder) -> None:
    from tools import shazam_recipe

    data_directory = prepare_shazam_data(args, directory, recorder)
    output = data_directory / "recipe.csv"
    recorder.extrapolate_stage("towers", args.recipe_epochs, shazam_recipe.EPOCH_COUNT, "epochs")
    shazam_recipe.solve_samples(data_directory, output, args.recipe_epochs, recorder.record_stage)
    recorder.append("result", note=f"{format_shazam_score(output)}, after {args.recipe_epochs} epochs.")


JOBS: dict[str, Callable[[argparse.Namespace, Path, StageRecorder], None]] = {
    "order": run_order_job,
    "shazam": run_shazam_job,
    "shazam-recipe": run_shazam_recipe_job,
    "order-recipe": run_order_recipe_job,
}


def run_worker(args: argparse.Namespace) -> None:
    """Run `args.jobs` in this process, until one fails. Each job that ends has a record with the stage "result"."""
    recorder = StageRecorder(args.records_path)
    import_modules(("torch", "kernel_lib"), recorder)
    import torch

    import kernel_lib as kl
    from tools.bench_report import describe_machine

    recorder.append("machine", note=describe_machine())
    has_gpu = torch.cuda.is_available()
    if not has_gpu and (args.multiprocessors or not args.small):
        recorder.append("no GPU", note="Only --small, without --multiprocessors, runs on a CPU.")
        raise SystemExit(1)
    with limit_gpu(args.multiprocessors, recorder) if has_gpu else nullcontext():
        for job in args.jobs:
            recorder.job = job
            recorder.extrapolations.clear()
            recorder.append("start")
            import_modules(JOB_IMPORTS[job], recorder)
            # This also ends a call that is blocked outside Python, and prints where it was.
            faulthandler.dump_traceback_later(args.timeout, exit=True)
            JOBS[job](args, args.worker_directory, recorder)
            kl.release_memory()
            if args.multiprocessors:
                record_matmul_rate("matrix products after the job", recorder)
            faulthandler.cancel_dump_traceback_later()


def read_records(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_tests(args: argparse.Namespace) -> None:
    start_time = time.perf_counter()
    try:
        command = [sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py"]
        status = subprocess.call(command, cwd=ROOT, timeout=args.timeout)
        note = f"pytest exited with status {status}."
    except subprocess.TimeoutExpired:
        status = 1
        note = f"pytest exceeded --timeout {args.timeout:g}."
    seconds = round(time.perf_counter() - start_time, 3)
    stage = "failure" if status else "result"
    append_record(args.records_path, {"job": "tests", "stage": stage, "seconds": seconds, "note": note})


def run_jobs(args: argparse.Namespace, arguments: list[str]) -> None:
    """Start workers until each job has either ended or failed. `arguments` is this program's command line."""
    pending = [job for job in args.jobs if job != "tests"]
    while pending:
        first_record = len(read_records(args.records_path))
        with tempfile.TemporaryDirectory() as directory:
            worker_arguments = ["--into", args.into, "--worker-directory", directory, "--jobs", *pending]
            status = subprocess.call([sys.executable, "-m", "tools.bench_gpu", *arguments, *worker_arguments], cwd=ROOT)
        records = read_records(args.records_path)[first_record:]
        started = [record["job"] for record in records if record["stage"] == "start"]
        ended = [record["job"] for record in records if record["stage"] == "result"]
        attempted = started or pending  # A worker that fails before its first job would do so again.
        note = f"The worker exited with status {status}, after an error or --timeout {args.timeout:g}."
        for job in attempted:
            if job not in ended:
                append_record(args.records_path, {"job": job, "stage": "failure", "note": note})
        pending = pending[len(attempted) :]


def summarize_stage(records: list[Record]) -> Row:
    """Return the table cells for all records of one stage of one job."""

    def format_aggregate(key: str, aggregate: Callable[[list[float]], float]) -> str:
        values = [record[key] for record in records if key in record]
        return f"{aggregate(values):.1f}" if values else ""

    sampled = [record for record in records if "gpu_utilization" in record]
    utilization = ""
    if sampled:
        weights = [record["seconds"] + 1e-9 for record in sampled]
        utilization = f"{statistics.fmean([record['gpu_utilization'] for record in sampled], weights):.0f}"
    return (
        format_aggregate("seconds", sum),
        format_aggregate("extrapolated_seconds", sum),
        format_aggregate("peak_allocated_gb", max),
        utilization,
        records[-1].get("note", ""),
    )


def format_summary(records: list[Record]) -> str:
    records_by_stage: defaultdict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in records:
        if record["stage"] != "start":
            records_by_stage[record["job"], record["stage"]].append(record)
    rows = [
        (JOB_TITLES.get(job, job), stage, *summarize_stage(stage_records))
        for (job, stage), stage_records in records_by_stage.items()
    ]
    return format_table(("Job", "Stage", "Seconds", "Extrapolated s", "Peak GPU GB", "GPU busy, %", "Note"), rows)


def parse_job_name(text: str) -> str:
    """Accept a job's name or its title."""
    return next((name for name, title in JOB_TITLES.items() if title == text), text)


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    job_names = ["tests", *JOBS]
    parser.add_argument("--jobs", nargs="+", type=parse_job_name, choices=job_names, default=job_names)
    parser.add_argument("--into", type=Path, default=Path("build/bench-gpu"), help="the directory of stages.jsonl")
    parser.add_argument("--small", action="store_true", help="narrow models and a few items; also runs on a CPU")
    parser.add_argument("--multiprocessors", type=int, help="use only this many; the contest's GPU slice has 16")
    parser.add_argument("--float16", dest="dtype", action="store_const", const="float16", help="as on a T4")
    parser.add_argument("--budget", type=float, default=math.inf, help="BUDGET_S of our jobs; no limit by default")
    parser.add_argument("--timeout", type=float, default=150, help="seconds for each job, after its imports")
    parser.add_argument("--order-config", help="fields of OrderConfig, as 'name=value, name=value'")
    parser.add_argument("--shazam-config", help="fields of ShazamConfig, likewise")
    for name, (default, _, description) in SIZE_OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help=f"{description} (default: {default})")
    parser.add_argument("--worker-directory", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args(arguments)
    for name, (default, small_default, _) in SIZE_OPTIONS.items():
        if getattr(args, name) is None:
            setattr(args, name, small_default if args.small else default)
    args.jobs = list(dict.fromkeys(args.jobs))
    args.into = args.into.resolve()
    args.records_path = args.into / "stages.jsonl"
    return args


def main() -> None:
    arguments = sys.argv[1:]
    args = parse_arguments(arguments)
    if args.worker_directory:
        run_worker(args)
        return
    args.into.mkdir(parents=True, exist_ok=True)
    append_record(args.records_path, {"job": "start-up", "stage": "arguments", "note": " ".join(arguments)})
    first_record = len(read_records(args.records_path)) - 1
    if "tests" in args.jobs:
        run_tests(args)
    run_jobs(args, arguments)
    records = read_records(args.records_path)[first_record:]
    summary = format_summary(records)
    with (args.into / "summary.md").open("a", encoding="utf-8") as file:
        file.write(f"{summary}\n\n")
    print(summary)
    if failed_jobs := [record["job"] for record in records if record["stage"] == "failure"]:
        raise SystemExit(f"These jobs failed: {', '.join(failed_jobs)}.")


if __name__ == "__main__":
    main()

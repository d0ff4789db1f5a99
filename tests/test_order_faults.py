"""Each kind of run-time fault in each stage of an unattended run, on a clock that advances only when a model works."""

import contextlib
import functools
import itertools
import json
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from conftest import read_json

import kernel_lib as kl
from tools import make_split, random_contest, score

EXPECTED_MESSAGES = {
    "exception": "ZeroDivisionError: injected",
    "out of memory": "OutOfMemoryError: CUDA out of memory",
    "NaN": "non-finite values out of",
    "slowdown": "time",
}
TRAINING_SPANS = ("validation", "fine-tuning")


class SpanTrackingBudget(kl.Budget):
    current_span = None

    @contextlib.contextmanager
    def record_span(self, name):
        with super().record_span(name):
            self.current_span = name
            try:
                yield
            finally:
                self.current_span = None


class TinyModels(kl.OrderModels):
    """Replaces Whisper with a narrow random one. Half precision is emulated on most CPUs, so a real one is slow."""

    def find_directory(self, kind):
        return None if kind == kl.ASR_KIND else super().find_directory(kind)

    def get_whisper(self, config, recovery):
        return self.whisper

    @functools.cached_property
    def whisper(self):
        model, tokenizer = random_contest.RandomModels(True, self.device, self.dtype).create_model(kl.ASR_KIND)
        del model.model.encoder.layers[1:], model.model.decoder.layers[1:]
        return random_contest.RandomWhisper(model, tokenizer, kl.Runtime(self.device, self.dtype), kl.OrderConfig())


class FaultInjector:
    """A forward hook on an input layer of each model. It advances the clock, and injects `fault` during `span`."""

    def __init__(self, run, clock, span, fault, persistent):
        self.run = run
        self.clock = clock
        self.span = span
        self.fault = fault
        self.persistent = persistent
        self.injection_count = 0
        self.output_before_fault = None

    def __call__(self, module, _inputs, output):
        is_language_model = isinstance(module, torch.nn.Embedding) and module.num_embeddings == 257
        is_whisper_encoder = isinstance(module, torch.nn.Conv1d) and module.stride == (2,)
        if not (is_language_model or is_whisper_encoder):
            return None
        should_inject = self.run.budget.current_span == self.span and (self.persistent or not self.injection_count)
        if should_inject and not self.injection_count:
            self.output_before_fault = self.run.output.read_text()
        self.injection_count += should_inject
        slowdown = 10 if self.fault == "slowdown" and self.injection_count else 1
        self.clock.now += slowdown * (0.01 * output.shape[1] if is_language_model else 2)
        if should_inject and self.fault == "exception":
            raise ZeroDivisionError("injected")
        if should_inject and self.fault == "out of memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if should_inject and self.fault == "NaN":
            output.data.fill_(torch.nan)
        return None


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faults")
    turns = ["One", "Two", "Three", "Four", "Five", "Six"]
    for name, ids in {"test": range(3), "train": range(10, 22)}.items():
        make_split.write_split([{"id": k, "turns": [f"Game {k}.", *turns]} for k in ids], directory / name, None)
    random_contest.write_random_split(directory / "spoken", 2, seed=0)
    return directory


def run_all_stages(run):
    run.order_by_pairs()
    run.fine_tune()
    run.search()


@pytest.mark.parametrize(
    ("fault", "persistent"),
    [(fault, flag) for fault in EXPECTED_MESSAGES for flag in (True, False) if flag or fault != "slowdown"],
)
@pytest.mark.parametrize("span", ["speech recognition", "pair scores", *TRAINING_SPANS, "search"])
def test_fault_leaves_best_possible_answer(splits, byte_lm, tmp_path, clock, capsys, span, fault, persistent):
    tight_seconds = {"speech recognition": 100, "validation": 110, "fine-tuning": 110}.get(span, 30)
    budget = SpanTrackingBudget(tight_seconds if fault == "slowdown" else 600, clock=clock, start_time=clock.now)
    run = kl.OrderRun(
        splits / ("spoken" if span == "speech recognition" else "test"),
        train_dir=splits / "train" if span in TRAINING_SPANS else None,
        models=TinyModels(lm_model=byte_lm, dtype="bfloat16" if fault == "NaN" else "float32"),
        output=tmp_path / "out.json",
        budget=budget,
        config={"validation_size": 2, "lm_batch_tokens": 128},
    )
    injector = FaultInjector(run, clock, span, fault, persistent)
    with torch.nn.modules.module.register_module_forward_hook(injector):
        run_all_stages(run)
    capsys.readouterr()
    run.report()

    assert injector.injection_count
    assert budget.elapsed_seconds < budget.seconds
    assert EXPECTED_MESSAGES[fault] in capsys.readouterr().out.replace("time(s)", "")
    assert read_json(run.output) == run.answers
    assert all(kl.is_permutation(result.answer, result.dialogue.turn_count) for result in run.dialogues)
    reached_stages = {result.stage for result in run.dialogues}
    if fault == "slowdown":
        if span in ("speech recognition", "pair scores"):
            assert reached_stages != {"search"}
        else:
            assert "prefix" not in reached_stages
    elif span in TRAINING_SPANS:
        assert reached_stages == {"search"}
        assert (run.trial is None) == persistent, run.recovery.format_report()
    elif persistent:
        assert run.output.read_text() == injector.output_before_fault
    else:
        assert reached_stages == {"search"}


def test_stalled_forward_pass_is_abandoned_and_retried(splits, byte_lm, clock):
    budget = kl.Budget(10, clock=clock, start_time=clock.now)
    run = kl.OrderRun(splits / "test", lm_model=byte_lm, output=None, budget=budget, config="min_stall_seconds=1")
    release = threading.Event()
    call_indices = itertools.count()

    def block_first_call(*_):
        if next(call_indices) == 0:
            release.wait()

    with torch.nn.modules.module.register_module_forward_hook(block_first_call):
        run_all_stages(run)
    release.set()
    assert {result.stage for result in run.dialogues} == {"search"}
    assert "StallError" in run.recovery.error_counts


def test_stage_that_never_returns_ends_at_deadline(splits, byte_lm, tmp_path, clock):
    budget = kl.Budget(600, clock=clock, start_time=clock.now)
    run = kl.OrderRun(splits / "test", lm_model=byte_lm, output=tmp_path / "out.json", budget=budget)
    run.order_by_pairs()
    release = threading.Event()

    def block_past_deadline(*_):
        clock.now += 580
        release.wait()

    with torch.nn.modules.module.register_module_forward_hook(block_past_deadline):
        run.search()
    release.set()
    assert {result.stage for result in run.dialogues} == {"pairs"}
    assert read_json(run.output) == run.answers
    assert "Search ran out of time" in run.recovery.warnings[-1]


def test_keyboard_interrupt_is_not_absorbed(splits, byte_lm, clock):
    def interrupt(*_):
        raise KeyboardInterrupt

    for budget in (kl.Budget(600), kl.Budget(600, clock=clock, start_time=clock.now)):
        run = kl.OrderRun(splits / "test", lm_model=byte_lm, output=None, budget=budget)
        with torch.nn.modules.module.register_module_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            run.order_by_pairs()


def test_full_disk_leaves_earlier_answer(splits, byte_lm, tmp_path, monkeypatch, capsys):
    write_bytes = type(tmp_path).write_bytes

    def write_half_then_fail(path, content):
        write_bytes(path, content[: len(content) // 2])
        raise OSError(28, "No space left on device")

    run = kl.OrderRun(splits / "test", lm_model=byte_lm, output=tmp_path / "out.json")
    first_output = run.output.read_text()
    monkeypatch.setattr(type(tmp_path), "write_bytes", write_half_then_fail)
    run_all_stages(run)
    run.report()
    assert {result.stage for result in run.dialogues} == {"search"}
    assert [path.read_text() for path in tmp_path.iterdir()] == [first_output]
    assert "could not be written" in capsys.readouterr().out


def test_output_parses_wherever_process_is_killed(splits, byte_lm, embeddings, tmp_path):
    """A stopped process has left on disk what a killed one would, so one process gives hundreds of trials."""
    script = """
import sys
import kernel_lib as kl
split, lm_model, train_pkl, test_pkl, json_output, csv_output = sys.argv[1:]
order = kl.OrderRun(split, lm_model=lm_model, output=json_output)
shazam = kl.ShazamRun(train_pkl, test_pkl, output=csv_output)
print("ready", flush=True)
while True:
    order.write_output()
    shazam.write_output()
"""
    inputs = [splits / "test", byte_lm, embeddings / "train.pkl", embeddings / "test.pkl"]
    command = [sys.executable, "-c", script, *inputs, tmp_path / "out.json", tmp_path / "out.csv"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        assert "ready\n" in iter(process.stdout.readline, "")
        for delay_seconds in np.random.default_rng(0).exponential(0.002, 300):
            process.send_signal(signal.SIGCONT)
            time.sleep(delay_seconds)
            process.send_signal(signal.SIGSTOP)
            assert len(json.loads((tmp_path / "out.json").read_text())) == 3
            assert [len(match) for match in score.read_answers(tmp_path / "out.csv").values()] == [20] * 100
    finally:
        process.kill()
    assert process.wait() == -signal.SIGKILL

"""Each kind of run-time fault in each stage of Video Shazam, on a clock that advances only when a model computes."""

import contextlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from test_shazam_run import TINY_CONFIG, create_run, get_accuracy, run_all_stages, write_simulated_data
from torch.optim.optimizer import register_optimizer_step_pre_hook

import kernel_lib as kl
from tools import score

EXPECTED_MESSAGES = {
    "exception": "ZeroDivisionError",
    "out of memory": "OutOfMemoryError",
    "NaN": "non-finite values",
    "slowdown": "time",
}
FAULT_CASES = [(fault, True) for fault in EXPECTED_MESSAGES]
FAULT_CASES += [(fault, False) for fault in EXPECTED_MESSAGES if fault != "slowdown"]


class FaultInjectingBudget(kl.Budget):
    """The budget of an unattended run. Its `normalize`, which every method calls, fails inside the span `stage`."""

    def __init__(self, seconds, clock, output, stage, fault, is_persistent):
        super().__init__(seconds, clock=clock, start_time=clock())
        self.output = output
        self.stage = stage
        self.fault = fault
        self.is_persistent = is_persistent
        self.current_span = None
        self.injection_count = 0
        self.call_seconds = 0.05
        self.real_normalize = F.normalize

    @contextlib.contextmanager
    def record_span(self, name):
        self.current_span = name
        with super().record_span(name):
            yield

    def normalize(self, rows, **options):
        should_inject = self.current_span == self.stage and (self.is_persistent or not self.injection_count)
        if should_inject:
            if not self.injection_count:
                self.output.with_name("before.csv").write_text(self.output.read_text())
            self.injection_count += 1
            if self.fault == "exception":
                raise ZeroDivisionError
            if self.fault == "out of memory":
                raise torch.OutOfMemoryError("CUDA out of memory")
            if self.fault == "NaN":
                rows = rows * torch.nan
            if self.fault == "slowdown":
                self.call_seconds = 0.9 if self.stage == "self-training" else 0.5  # It makes the fewest calls.
        self.clock.now += self.call_seconds
        return self.real_normalize(rows, **options)


@pytest.fixture
def data_directory(tmp_path):
    return write_simulated_data(tmp_path / "data", pair_count=1000, sample_count=30)


@pytest.mark.parametrize(("fault", "is_persistent"), FAULT_CASES)
@pytest.mark.parametrize("stage", ["ridge", "towers", "neighbors", "self-training", "validation"])
def test_unattended_run_survives_fault(data_directory, monkeypatch, clock, capsys, stage, fault, is_persistent):
    seconds = 60 if fault == "slowdown" else 600
    budget = FaultInjectingBudget(seconds, clock, data_directory / "out.csv", stage, fault, is_persistent)
    monkeypatch.setattr(F, "normalize", budget.normalize)
    config = TINY_CONFIG | {"hidden_dim": 32, "max_steps": 20, "max_neighbor_iterations": 1, "component_count": 32}
    dtype = "bfloat16" if fault == "NaN" else "float32"  # NaN must have a wider type to fall back to.
    run = run_all_stages(create_run(data_directory, config, budget=budget, dtype=dtype, validate=stage == "validation"))
    run.validate()
    if fault != "slowdown":  # A shortened schedule is logged when it ends; an error is repeated in the summary.
        capsys.readouterr()
    run.report()

    assert budget.injection_count
    assert budget.elapsed_seconds < budget.seconds
    assert EXPECTED_MESSAGES[fault] in capsys.readouterr().out.replace(str(data_directory), "")
    assert [sorted(matches) for matches in score.read_answers(run.output).values()] == [list(range(20))] * 30
    accuracy_before = score.score_items(data_directory / "truth.npz", data_directory / "before.csv").mean()
    assert get_accuracy(run) >= accuracy_before
    if not is_persistent:
        assert run.last_method == "self-training"
        assert not any("stopped" in warning for warning in run.recovery.warnings)
        assert run.runtime.dtype == torch.float32
        assert run.runtime.batch_scale == (0.5 if fault == "out of memory" else 1)


def test_programming_error_is_raised_in_script(data_directory):
    run = create_run(data_directory, TINY_CONFIG)
    with register_optimizer_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        run.train()


def test_diverged_towers_leave_earlier_answer(data_directory):
    run = create_run(data_directory, TINY_CONFIG | {"learning_rate": 1e30})
    ridge_output = run.output.read_text()
    ridge_accuracy = get_accuracy(run)
    run.train()
    assert run.output.read_text() == ridge_output
    assert "non-finite" in run.recovery.warnings[0]
    run.self_train()  # Round 0 requires no towers.
    assert {entry.round for entry in run.history} == {0}
    assert get_accuracy(run) > ridge_accuracy


@pytest.mark.parametrize("failure_count", [1, 4, 1000])
def test_failed_write_does_not_abandon_stage(data_directory, monkeypatch, capsys, failure_count):
    expected_run = run_all_stages(create_run(data_directory, TINY_CONFIG))
    final_output = expected_run.output.read_text()
    run = create_run(data_directory, TINY_CONFIG)
    ridge_output = run.output.read_text()
    write_indices = iter(range(1000))
    write_bytes = Path.write_bytes

    def write_until_disk_is_full(path, content):
        if next(write_indices) < failure_count:
            write_bytes(path, content[:10])
            raise OSError(28, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_until_disk_is_full)
    run_all_stages(run).report()
    is_disk_still_full = failure_count == 1000
    assert run.history == expected_run.history
    assert run.output.read_text() == (ridge_output if is_disk_still_full else final_output)
    assert ("could not be written" in capsys.readouterr().out) == is_disk_still_full

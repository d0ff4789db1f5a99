"""Device and dtype selection, error classification, and the recovery policy."""

import weakref

import numpy as np
import pytest
import torch

import kernel_lib as kl

NVML_ASSERTION = (
    'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/CUDACachingAllocator.cpp":1016, '
    "please report a bug to PyTorch."
)


@pytest.mark.parametrize(("free_gigabytes", "batch_scale"), [(0.5, 1), (7, 4), (15, 8), (140, 8)])
def test_gpu_batch_size_follows_free_memory(monkeypatch, free_gigabytes, batch_scale):
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gigabytes * 1e9, 141e9))
    assert kl.Runtime.select("cuda", "float16").scale_batch_size(100) == 100 * batch_scale
    assert kl.Runtime.select("cuda", "float16", batch_scale=0.5).scale_batch_size(100) == 50


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((9, 0), torch.bfloat16)])
def test_gpu_gets_its_native_dtype(monkeypatch, capability, dtype):
    monkeypatch.delenv("KERNEL_FLOAT32", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))
    assert kl.Runtime.select(batch_scale=1) == kl.Runtime(torch.device("cuda"), dtype)


def test_broken_gpu_falls_back_to_the_cpu_unless_requested(monkeypatch):
    def raise_device_error(*_, **__):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_device_error)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert kl.Runtime.select() == kl.Runtime(torch.device("cpu"), torch.float32)
    with pytest.raises(kl.SetupError, match=r"device='cuda' .*no kernel image"):
        kl.Runtime.select("cuda")


def test_dtype_argument_overrides_the_environment_which_overrides_the_hardware(monkeypatch):
    cpu = torch.device("cpu")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.delenv("KERNEL_FLOAT32", raising=False)
    assert kl.select_dtype(cpu) == torch.bfloat16
    monkeypatch.setenv("KERNEL_FLOAT32", "1")
    assert kl.select_dtype(cpu) == torch.float32
    assert kl.select_dtype(cpu, "float16") == kl.select_dtype(cpu, torch.float16) == torch.float16


@pytest.mark.parametrize("arguments", [{"device": "gpu"}, {"dtype": "int8"}])
def test_unknown_device_or_dtype_is_refused(arguments):
    with pytest.raises(kl.SetupError, match=next(iter(arguments))):
        kl.Runtime.select(**arguments)


@pytest.mark.parametrize(
    ("error", "expected_kind"),
    [
        (FloatingPointError(), "non-finite"),
        (np.linalg.LinAlgError("SVD did not converge"), "non-finite"),
        (MemoryError(), "out of memory"),
        (torch.OutOfMemoryError(), "out of memory"),
        (RuntimeError(NVML_ASSERTION), "out of memory"),
        (RuntimeError("CUDA error: out of memory"), "out of memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "out of memory"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "environment"),
        (kl.StallError(), "environment"),
        (FileNotFoundError("/data/allocation/chunk_0.wav"), "environment"),
        (RuntimeError("Error opening '/data/alloc/chunk_0.wav'"), "programming"),
        (NameError("name 'allocate' is not defined"), "programming"),
        (ValueError("CUDA out of memory"), "programming"),
    ],
    ids=repr,
)
def test_classify_error(error, expected_kind):
    assert kl.classify_error(error) == expected_kind


def test_failed_cpu_allocation_is_out_of_memory():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert kl.classify_error(raised.value) == "out of memory"


def test_require_finite_names_the_values_and_counts_them():
    with pytest.raises(FloatingPointError, match="logits contains 2 non-finite values out of 3"):
        kl.require_finite("logits", np.array([np.nan, 1, -np.inf]))


class FailingWork:
    """Raises each of `errors` in turn, and then returns "done"."""

    def __init__(self, *errors):
        self.errors = list(errors)
        self.call_count = 0

    def __call__(self, *_):
        self.call_count += 1
        if self.errors:
            raise self.errors.pop(0)
        return "done"


@pytest.fixture
def runtime():
    return kl.Runtime(torch.device("cpu"), torch.float16)


@pytest.fixture
def recovery(unlimited_budget):
    return kl.Recovery(unlimited_budget, kl.Config())


@pytest.fixture
def unattended_recovery(clock):
    return kl.Recovery(kl.Budget(600, clock=clock, start_time=clock.now), kl.Config())


def test_non_finite_values_are_retried_in_float32(recovery, runtime):
    assert recovery.retry(FailingWork(FloatingPointError()), runtime) == "done"
    assert runtime == kl.Runtime(torch.device("cpu"), torch.float32, batch_scale=1)


def test_out_of_memory_halves_the_batch_each_time(recovery, runtime):
    assert recovery.retry(FailingWork(*[MemoryError()] * 3), runtime) == "done"
    assert runtime == kl.Runtime(torch.device("cpu"), torch.float16, batch_scale=1 / 8)
    assert len(recovery.warnings) == 1


@pytest.mark.parametrize(("error", "call_count"), [(OSError(), 2), (FloatingPointError(), 3), (MemoryError(), 7)])
def test_persistent_error_is_retried_once_after_its_fallbacks(recovery, runtime, error, call_count):
    work = FailingWork(*[error] * 100)
    with pytest.raises(kl.RetriesExhaustedError, match=type(error).__name__):
        recovery.retry(work, runtime)
    assert work.call_count == call_count


def test_io_error_is_retried_with_the_same_runtime(recovery, runtime):
    assert recovery.retry(FailingWork(OSError("/data/alloc")), runtime) == "done"
    assert runtime == kl.Runtime(torch.device("cpu"), torch.float16, batch_scale=1)


def test_programming_error_is_raised_without_retry_or_bisection(recovery, runtime):
    work = FailingWork(*[NameError("typo")] * 100)
    with pytest.raises(NameError, match="typo"):
        recovery.run_stage("Stage", lambda: recovery.map_batch(work, range(8), runtime))
    assert work.call_count == 1


def test_programming_error_is_retried_once_when_unattended(unattended_recovery):
    assert unattended_recovery.retry(FailingWork(NameError())) == "done"
    with pytest.raises(kl.RetriesExhaustedError):
        unattended_recovery.retry(FailingWork(NameError(), NameError()))


@pytest.mark.parametrize("error_type", [kl.BudgetTimeoutError, kl.SetupError, KeyboardInterrupt])
def test_timeout_setup_error_and_interrupt_are_never_retried(unattended_recovery, error_type):
    with pytest.raises(error_type):
        unattended_recovery.retry(FailingWork(error_type()))


def test_map_batch_isolates_the_failing_items(recovery, runtime):
    batch_sizes = []

    def negate_items(items):
        batch_sizes.append(len(items))
        if 5 in items:
            raise OSError("item 5")
        return [-item for item in items]

    results = recovery.map_batch(negate_items, range(8), runtime)
    assert results.pop(5).message == "OSError: item 5"
    assert results == [0, -1, -2, -3, -4, -6, -7]
    assert batch_sizes == [8, 4, 4, 2, 1, 1, 1, 2]


@pytest.mark.parametrize(
    ("error", "expected_warning"),
    [
        (kl.BudgetTimeoutError(), "Stage ran out of time; the answers so far are kept."),
        (kl.RetriesExhaustedError("OSError: disk"), "Stage stopped early (OSError: disk)."),
        (NameError("typo"), "Stage stopped early (NameError: typo)."),
    ],
)
def test_unattended_stage_turns_an_error_into_a_warning_until_it_is_rerun(unattended_recovery, error, expected_warning):
    work = FailingWork(error)
    assert unattended_recovery.run_stage("Stage", work) is None
    unattended_recovery.run_stage("Other stage", lambda: None)
    assert unattended_recovery.warnings == [expected_warning]
    assert unattended_recovery.run_stage("Stage", work) == "done"
    assert unattended_recovery.warnings == []


def test_report_has_the_count_and_first_traceback_of_each_error_class(unattended_recovery):
    for error in (NameError("earliest"), OSError("disk"), NameError("latest")):
        unattended_recovery.retry(FailingWork(error))
    name_error_report, os_error_report = unattended_recovery.format_report()
    assert name_error_report.startswith("NameError occurred 2 time(s)")
    assert "raise self.errors.pop(0)" in name_error_report
    assert name_error_report.endswith("NameError: earliest")
    assert os_error_report.startswith("OSError occurred 1 time(s)")


def test_retry_frees_the_tensors_of_the_failed_attempt(recovery, runtime):
    references = []

    def allocate_tensor():
        if references:
            return references[0]()
        activations = torch.zeros(4)
        references.append(weakref.ref(activations))
        raise torch.OutOfMemoryError

    assert recovery.retry(allocate_tensor, runtime) is None

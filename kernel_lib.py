"""Everything that runs inside the contest kernel, for Find the Order and Video Shazam.

Each section uses only those above it. The two tasks share sections 1 to 6 and nothing else.

    Shared
     1. Errors and logging
     2. Configs and parameters
     3. Paths and atomic I/O
     4. Budget and watchdog
     5. Device and recovery
     6. Run base class
    Find the Order
     7. OrderConfig
     8. Dialogues, splits and metric
     9. Audio and diarization
    10. Whisper transcription
    11. Dialogue transcription
    12. Order inference
    13. Language-model scoring
    14. Pair model and beam search
    15. Training
    16. Model loading
    17. Planner
    18. Ordering stages
    19. OrderRun and Orderer
    Video Shazam
    20. ShazamConfig
    21. Embedding I/O
    22. Towers and loss
    23. Neighbors and calibration
    24. Matching pipeline
    25. Validation
    26. ShazamRun and Matcher
"""

from __future__ import annotations

import contextvars
import copy
import csv
import ctypes
import difflib
import gc
import io
import json
import logging
import math
import os
import pickle
import re
import statistics
import sys
import threading
import time
import traceback
import weakref
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import batched, combinations, groupby, pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args, get_type_hints

import numpy as np
import psutil
import safetensors.torch
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

__all__ = [
    "Budget",
    "Matcher",
    "OrderConfig",
    "OrderRun",
    "Orderer",
    "SetupError",
    "ShazamConfig",
    "ShazamRun",
    "check_parameters",
    "export_transcripts",
    "score_answers",
]

type Array = NDArray[Any]
type PathLike = str | os.PathLike[str]

# ======================================================================================================================
# 1. Errors and logging
# ======================================================================================================================

logger = logging.getLogger("kernel_lib")


class SetupError(Exception):
    """An input or a parameter is invalid. The message names the cause and the fix."""


class StageOrderError(SetupError):
    """A stage was called before a stage whose result it requires."""


class BudgetTimeoutError(Exception):
    """The next unit of work would overrun the budget. Not a TimeoutError, which handlers of OSError would catch."""


class StallError(Exception):
    """The watchdog abandoned a call that had stopped making progress."""


class RetriesExhaustedError(Exception):
    """Work still failed after every retry and fallback. The message is that of the last error."""


def format_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message, up to 200 characters."""
    if isinstance(error, RetriesExhaustedError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}".removesuffix(": ")


def print_text(text: str) -> None:
    """Print `text`, escaping each character that the encoding of stdout cannot represent."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


class StdoutHandler(logging.Handler):
    """Writes to the current sys.stdout. A StreamHandler would keep the stream that it was created with."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError, ValueError):  # A closed pipe or stream must not stop a stage.
            print_text(self.format(record))


def install_default_log_handler() -> None:
    """Send messages of level INFO and above to stdout only, unless the `kernel_lib` logger has a handler already."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(StdoutHandler())
        logger.propagate = False


# ======================================================================================================================
# 2. Configs and parameters
#
# Every tunable value is a field of a frozen config. Each task's config inherits one group of fields per stage, so a
# function's signature names the group that it reads while users see one flat set of names. The constants that remain
# in this module are facts about formats and models, and limits.
# ======================================================================================================================


class Constraint(NamedTuple):
    """The values that a config field accepts."""

    description: str
    is_satisfied: Callable[[Any], bool]


PositiveInt = Annotated[int, Constraint("an integer of at least 1", lambda value: value >= 1)]
NonNegativeInt = Annotated[int, Constraint("an integer of at least 0", lambda value: value >= 0)]
PositiveFloat = Annotated[float, Constraint("a finite number above 0", lambda value: 0 < value < math.inf)]
NonNegativeFloat = Annotated[float, Constraint("a finite number of at least 0", lambda value: 0 <= value < math.inf)]
FiniteFloat = Annotated[float, Constraint("a finite number", math.isfinite)]
UnitInterval = Annotated[float, Constraint("a number from 0 to 1", lambda value: 0 <= value <= 1)]
HalfOpenUnitInterval = Annotated[float, Constraint("a number of at least 0 and below 1", lambda value: 0 <= value < 1)]
Text = Annotated[str, Constraint("a string", lambda value: True)]

type ConfigLike = Config | Mapping[str, Any] | str | None


@dataclass(frozen=True, kw_only=True)
class Config:
    """The fields that both tasks have, and the parsing and validation of all fields."""

    # Multiplies every batch size. 0 selects 1 on a CPU, and 1 to 8 on a GPU depending on its free memory.
    batch_scale: NonNegativeFloat = 0.0
    # In an unattended run, a call is retried after this long without progress, or a tenth of the budget if longer.
    min_stall_seconds: PositiveFloat = 10.0

    def __post_init__(self) -> None:
        """Convert each field to its declared type, since papermill passes text, and check its constraint."""
        annotations = get_type_hints(type(self), include_extras=True)
        for config_field in fields(self):
            value_type, constraint = get_args(annotations[config_field.name])
            given = getattr(self, config_field.name)
            try:
                value = value_type(str(given))  # Through str, so that int refuses 2.5 and True.
                is_valid = constraint.is_satisfied(value) and (value_type is not str or isinstance(given, str))
            except ValueError:
                is_valid = False
            if not is_valid:
                raise SetupError(f"Config field {config_field.name} must be {constraint.description}, not {given!r}.")
            object.__setattr__(self, config_field.name, value)

    @classmethod
    def parse(cls, value: ConfigLike) -> Self:
        """Build a config from None, a config, a mapping, a JSON object or a string such as "a=1, b=2"."""
        if isinstance(value, cls):
            return value
        if is_none(value):
            return cls()
        if isinstance(value, str):
            value = parse_assignments(value)
        if not isinstance(value, Mapping):
            raise SetupError(f"CONFIG must be a {cls.__name__}, a dict or 'name=value, name=value', not {value!r}.")
        return cls().override(value)

    def override(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes` applied. An unknown field name is a SetupError."""
        known_names = [config_field.name for config_field in fields(self)]
        for name in changes:
            if name not in known_names:
                similar_names = difflib.get_close_matches(str(name).lower(), known_names)
                choices = ", ".join(similar_names or known_names)
                raise SetupError(f"{type(self).__name__} has no field {name!r}. Use one of {choices}.")
        return replace(self, **changes)

    def get_values(self, group: type[Config]) -> dict[str, Any]:
        """Return the fields that this config inherits from `group`, to test whether a cached result is current."""
        return {config_field.name: getattr(self, config_field.name) for config_field in fields(group)}


def parse_assignments(text: str) -> dict[str, Any]:
    """Parse "a=1, b=2", or a JSON object. Only JSON can hold a value with a comma, a newline or outer spaces."""
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        assignments = [assignment.split("=", 1) for assignment in text.split(",") if assignment.strip()]
        return {name.strip(): value.strip() for name, value in assignments}
    except ValueError:
        raise SetupError(f"CONFIG must be 'name=value, name=value' or a JSON object, not {text!r}.") from None


def check_parameters(cells: Sequence[str]) -> None:
    """Refuse a misspelt papermill parameter, which papermill only warns about. `cells` is IPython's `In`."""
    assignment_pattern = re.compile(r"^(\w+) = ", re.MULTILINE)
    for defaults_cell, injected_cell in pairwise(cells):
        if not injected_cell.startswith("# Parameters\n"):
            continue
        known_names = assignment_pattern.findall(defaults_cell)
        unknown_names = [name for name in assignment_pattern.findall(injected_cell) if name not in known_names]
        if unknown_names:
            raise SetupError(f"Unknown parameter {', '.join(unknown_names)}. Use one of {', '.join(known_names)}.")


def is_none(value: object) -> bool:
    """Return whether `value` is None, or one of the strings that papermill passes in its place."""
    return value is None or (isinstance(value, str) and value.lower() in ("none", "null", ""))


def parse_seed(value: object) -> int:
    if not re.fullmatch(r"\d{1,18}", str(value)):
        raise SetupError(f"SEED must be an integer from 0 to 10**18 - 1, not {value!r}.")
    return int(str(value))


def parse_flag(parameter: str, value: object) -> bool:
    """Parse a boolean. papermill passes `false` as a string, which Python would treat as true."""
    text = str(value).strip().lower()
    if text not in ("true", "yes", "1", "false", "no", "0"):
        raise SetupError(f"{parameter} must be True or False, not {value!r}.")
    return text in ("true", "yes", "1")


def parse_optional_path(value: PathLike | None) -> Path | None:
    return None if is_none(value) else Path(str(value)).expanduser()


# ======================================================================================================================
# 3. Paths and atomic I/O
# ======================================================================================================================

KAGGLE_INPUT = Path("/kaggle/input")  # Kaggle mounts a kernel's data sets and models here.
GIT_LFS_SIGNATURE = b"version https://git-lfs"  # A clone without Git LFS has this in place of each large file.


def is_visible(name: str) -> bool:
    """Return False for hidden files and for the metadata directory of macOS archives."""
    return not name.startswith(".") and name != "__MACOSX"


def iter_kaggle_inputs(input_root: Path) -> Iterator[Path]:
    """Yield every path under `input_root`, except the thousands of audio files inside a split."""
    for directory, subdirectory_names, file_names in os.walk(input_root):
        subdirectory_names[:] = sorted(filter(is_visible, subdirectory_names))
        if "prefix.json" in file_names:  # The directory is a Find the Order split.
            subdirectory_names.clear()
        for name in [*subdirectory_names, *file_names]:
            yield Path(directory, name)


def format_kaggle_inputs(input_root: Path) -> str:
    return f"{input_root}, which contains {', '.join(sorted(os.listdir(input_root))) or 'nothing'}"


def resolve_input_path(given: PathLike, input_root: Path = KAGGLE_INPUT) -> Path:
    """Return `given` as a path. On Kaggle, a missing relative path resolves to an input that ends like it."""
    path = Path(str(given)).expanduser()
    if path.is_absolute() or os.path.exists(path) or not input_root.is_dir():
        return path
    candidates = list(iter_kaggle_inputs(input_root))
    for start in range(len(path.parts)):
        suffix = path.parts[start:]
        matches = [candidate for candidate in candidates if candidate.parts[-len(suffix) :] == suffix]
        if len(matches) > 1:
            raise SetupError(f"{path} could be {' or '.join(map(str, matches))}. Give the absolute path of one.")
        if matches:
            logger.info("%s is %s", path, matches[0])
            return matches[0]
    location = format_kaggle_inputs(input_root)
    raise SetupError(f"Looked for {path} in {Path.cwd()}, and for any {path.name} under {location}. Attach it.")


def prepare_output_path(output: PathLike, parameter: str) -> Path:
    """Create the parent directory of `output`, check that the file can be written, and return its absolute path."""
    path = Path(str(output)).expanduser().resolve()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    is_directory_writable = path.parent.is_dir() and os.access(path.parent, os.W_OK | os.X_OK)
    if not is_directory_writable or (path.exists() and not path.is_file()):
        raise SetupError(f"Cannot write {path}. Set {parameter} to a file in a writable directory.")
    return path


def write_atomic(path: Path, content: str | bytes) -> None:
    """Replace `path` by a rename, so that a kill or a full disk leaves either the old content or the new."""
    temporary_path = path.with_name(f".{path.name[:32]}.{threading.get_native_id()}.tmp")
    try:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


WEIGHTS_VERSION = 2  # Of the files that are written. Every earlier version can be read.


class SavedWeights(NamedTuple):
    tensors: dict[str, Tensor]
    version: int


def read_weights(path: Path, kind: str, hint: str = "Set LOAD_WEIGHTS to a file from SAVE_WEIGHTS.") -> SavedWeights:
    """Read a safetensors file whose metadata names the format `kind` and a version. `hint` ends the error message."""
    versions = {f"{kind}, version {version}": version for version in range(1, WEIGHTS_VERSION + 1)}
    try:
        with safetensors.safe_open(path, "pt") as file:
            saved_kind = (file.metadata() or {}).get("kind", "")
            if saved_kind in versions:
                tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
                return SavedWeights(tensors, versions[saved_kind])
            cause = "it is from a later release" if saved_kind.startswith(kind) else "it contains other weights"
    except (OSError, safetensors.SafetensorError) as error:
        cause = format_error(error)
    raise SetupError(f"{path} is not a saved {kind} ({cause}). {hint}")


def write_weights(path: Path, kind: str, tensors: Mapping[str, Tensor]) -> None:
    cpu_tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_atomic(path, safetensors.torch.save(cpu_tensors, {"kind": f"{kind}, version {WEIGHTS_VERSION}"}))


def get_saved_tensor(tensors: Mapping[str, Tensor], name: str, shape: Sequence[int | None]) -> Tensor:
    """Return `tensors[name]` from a weights file, after checking it. None in `shape` accepts any size."""
    if name not in tensors:
        raise SetupError(f"LOAD_WEIGHTS lacks the tensor {name!r}. Save the weights again.")
    tensor = tensors[name]
    sizes_match = all(expected in (None, actual) for expected, actual in zip(shape, tensor.shape, strict=False))
    if tensor.ndim != len(shape) or not sizes_match:
        shapes = f"has shape {tuple(tensor.shape)}, not {tuple(shape)}".replace("None", "any")
        raise SetupError(f"The tensor {name!r} in LOAD_WEIGHTS {shapes}. Save the weights again.")
    if not tensor.isfinite().all():
        raise SetupError(f"The tensor {name!r} in LOAD_WEIGHTS has non-finite values. Save the weights again.")
    return tensor


# ======================================================================================================================
# 4. Budget and watchdog
#
# The deadline is enforced twice. Work calls Budget.check_deadline between batches, and so stops by itself. In an
# unattended run (papermill, nbconvert, Kaggle) it also runs in a thread that the watchdog abandons if it never returns.
# Progress messages and the learning-rate schedule are here too, because both are computed from the remaining time.
# ======================================================================================================================

MAX_BUDGET_SECONDS = 1e9  # Replaces an infinite budget, whose fractions would be NaN.
MIN_MARGIN_SECONDS = 3.0  # A kernel takes about this long to shut down.
MAX_MARGIN_SECONDS = 30.0  # Covers the start of the grader's container and saving the executed notebook.
MAX_KERNEL_START_SECONDS = 30.0  # A launcher that started earlier than this before its kernel did other work first.
MAX_PROCESS_AGE_SECONDS = 600.0  # A process that seems older is in a container that misreports start times.
PROGRESS_INTERVAL_SECONDS = 10.0
POLL_INTERVAL_SECONDS = 0.25
MIN_WATCHDOG_SECONDS = 1.0  # Granted even after the deadline, so that the output can still be written.


def is_unattended_kernel() -> bool:
    """Return whether this process is a Jupyter kernel whose client, unlike a person's, accepts no input requests."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    get_request = getattr(getattr(shell, "kernel", None), "get_parent", None)  # Only ipykernel has this.
    return get_request is not None and get_request().get("content", {}).get("allow_stdin") is False


def get_launcher_age_seconds() -> float:
    """Return the age of the process that launched this kernel, or of the kernel if the launcher is much older."""
    with suppress(psutil.Error):
        kernel = psutil.Process()
        launcher = kernel.parent() or kernel
        if kernel.create_time() - launcher.create_time() > MAX_KERNEL_START_SECONDS:
            launcher = kernel
        age_seconds = time.time() - launcher.create_time()
        if 0 <= age_seconds < MAX_PROCESS_AGE_SECONDS:
            return age_seconds
    return 0.0


class Span(NamedTuple):
    """A timed interval, for display only. `start` and `end` are values of Budget.elapsed_seconds."""

    name: str
    start: float
    end: float


class Budget:
    """The seconds that a run may take. Work stops `margin_seconds` before they end.

    By default the clock runs only inside `charge_stage`, so a pause between notebook cells is free, and a stage that
    is run again starts with the time that it had at first. With `start_time`, a reading of `clock`, every second since
    then is charged and nothing is refunded.
    """

    def __init__(
        self, seconds: float = 600, *, clock: Callable[[], float] = time.monotonic, start_time: float | None = None
    ) -> None:
        try:
            self.seconds = min(float(seconds), MAX_BUDGET_SECONDS)
        except (TypeError, ValueError):
            self.seconds = math.nan
        if not self.seconds > 0:
            raise SetupError(f"BUDGET_S must be a positive number of seconds, not {seconds!r}.")
        self.margin_seconds = min(MAX_MARGIN_SECONDS, MIN_MARGIN_SECONDS + self.seconds / 20)
        self.clock = clock
        self.uses_wall_clock = start_time is not None
        self.spans: list[Span] = []
        self.check_count = 0  # The watchdog's heartbeat.
        self.cancelled_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._running_since = start_time  # None while the clock is stopped.
        self._accumulated_seconds = 0.0  # Elapsed before _running_since.
        self._refunded_seconds = 0.0
        self._charged_at_first_entry: dict[str, float] = {}
        self._last_check_time = clock()
        self._check_intervals: deque[float] = deque(maxlen=16)
        self.startup_seconds = self.elapsed_seconds
        if self.uses_wall_clock:
            self.spans.append(Span("start-up", 0.0, self.startup_seconds))

    @classmethod
    def for_notebook(cls, seconds: float) -> Budget:
        """Return a budget that, in an unattended kernel, counts from the start of the launcher as the grader does."""
        if is_unattended_kernel():
            return cls(seconds, start_time=time.monotonic() - get_launcher_age_seconds())
        return cls(seconds)

    @classmethod
    def parse(cls, value: Budget | float | None) -> Budget:
        """Accept a Budget, a number of seconds, or None for the default."""
        if isinstance(value, Budget):
            return value
        return cls() if value is None else cls(value)

    @property
    def elapsed_seconds(self) -> float:
        """The total time that the clock has run. It never decreases."""
        running_since = self._running_since
        return self._accumulated_seconds + (0.0 if running_since is None else self.clock() - running_since)

    @property
    def remaining_seconds(self) -> float:
        """The time left for work, after the margin."""
        return self.seconds - self.margin_seconds - self.elapsed_seconds + self._refunded_seconds

    @contextmanager
    def charge_stage(self, name: str) -> Iterator[None]:
        """Run the clock for one stage. If stage `name` has run before, refund all time since its first start."""
        self._check_intervals.clear()
        self._last_check_time = self.clock()
        if self.uses_wall_clock:
            yield
            return
        charged_seconds = self.elapsed_seconds - self._refunded_seconds
        self._refunded_seconds = self.elapsed_seconds - self._charged_at_first_entry.setdefault(name, charged_seconds)
        self._running_since = self.clock()
        try:
            yield
        finally:
            self._accumulated_seconds = self.elapsed_seconds
            self._running_since = None

    @contextmanager
    def record_span(self, name: str) -> Iterator[None]:
        """Add the time inside the block to row `name` of the timing table."""
        start = self.elapsed_seconds
        self._last_check_time = self.clock()
        try:
            yield
        finally:
            self.spans.append(Span(name, start, self.elapsed_seconds))

    def check_deadline(self, required_seconds: float = 0.0) -> None:
        """Raise BudgetTimeoutError unless both `required_seconds` and one more unit of work fit the remaining time.

        A unit is the work between two calls. Its duration is estimated as the second longest of the recent ones,
        because the longest may contain a pause of the whole process.
        """
        if threading.current_thread() in self.cancelled_threads:
            raise BudgetTimeoutError
        now = self.clock()
        self._check_intervals.append(now - self._last_check_time)
        self._last_check_time = now
        self.check_count += 1
        unit_seconds = sorted([0.0, *self._check_intervals])[-2]
        if self.remaining_seconds <= max(required_seconds, unit_seconds):
            raise BudgetTimeoutError

    def sum_spans(self) -> dict[str, float]:
        """Return the total seconds of each span name."""
        totals: dict[str, float] = {}
        for name, start, end in self.spans:
            totals[name] = totals.get(name, 0.0) + end - start
        return totals

    def format_table(self) -> str:
        rows = [f"{name:<24}{seconds:8.1f} s" for name, seconds in self.sum_spans().items()]
        total_row = f"{'in all':<24}{self.elapsed_seconds:8.1f} s of {self.seconds:g}"
        if self._refunded_seconds >= 0.05:
            total_row += f", of which {self._refunded_seconds:.1f} s were refunded for stages that ran again"
        return "\n".join([*rows, total_row])


class ProgressLogger:
    """Logs a whole line every PROGRESS_INTERVAL_SECONDS. Unlike a progress bar, that suits both Jupyter and a file."""

    def __init__(self, name: str, budget: Budget) -> None:
        self.name = name
        self.budget = budget
        self.start_seconds = budget.elapsed_seconds
        self.last_logged_seconds = self.start_seconds

    def update(self, fraction_done: float) -> None:
        now = self.budget.elapsed_seconds
        if now - self.last_logged_seconds < PROGRESS_INTERVAL_SECONDS or not 0 < fraction_done < 1:
            return
        self.last_logged_seconds = now
        remaining_seconds = max(0.0, self.budget.remaining_seconds)
        projected_seconds = (now - self.start_seconds) * (1 - fraction_done) / fraction_done
        estimate = f"{fraction_done:.0%} done, about {min(projected_seconds, remaining_seconds):.0f} s to go"
        logger.info("%s: %s; the budget has %.0f s left", self.name, estimate, remaining_seconds)


def iter_lr_multipliers(name: str, requested_steps: int, seconds: float, budget: Budget) -> Iterator[float]:
    """Yield each training step's fraction of the peak learning rate: 10% linear warm-up, then linear decay to 0.

    If `requested_steps` would take more than `seconds`, the whole schedule is compressed, so it still decays.
    """
    deadline = budget.elapsed_seconds + seconds
    progress = ProgressLogger(name, budget)
    step_durations: deque[float] = deque(maxlen=15)
    planned_steps = requested_steps
    step = 0
    while step < planned_steps:
        budget.check_deadline()
        progress.update(step / planned_steps)
        step_start = budget.elapsed_seconds
        warm_up = (step + 1) / (0.1 * planned_steps + 1)
        decay = (planned_steps - step) / (0.9 * planned_steps)
        yield min(warm_up, decay)
        step += 1
        step_durations.append(budget.elapsed_seconds - step_start)
        step_seconds = max(statistics.median_low(step_durations), 1e-9)  # A median ignores a pause or a slow start.
        fitting_steps = math.ceil(min(requested_steps, (deadline - budget.elapsed_seconds) / step_seconds))
        planned_steps = min(requested_steps, step + fitting_steps)
    if step < requested_steps:
        logger.info("%s: %d steps of %d, to fit the time", name, step, requested_steps)


def fulfill_future[T](future: Future[T], work: Callable[[], T]) -> None:
    """Unless `future` is cancelled, call `work` and store its result or its exception there."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


def call_with_watchdog[T](work: Callable[[], T], budget: Budget, stall_timeout_seconds: float = math.inf) -> T:
    """Return `work()`, which runs in a daemon thread, or abandon that thread and raise.

    BudgetTimeoutError is raised once a quarter of the budget's margin is used, and StallError after
    `stall_timeout_seconds` without a call of `budget.check_deadline`. Python cannot kill a thread, so an abandoned one
    runs until its next check raises.
    """
    future: Future[T] = Future()
    context = contextvars.copy_context()  # Carries the notebook cell that receives the thread's output.
    thread = threading.Thread(target=context.run, args=(fulfill_future, future, work), daemon=True)
    thread.start()
    # These count polls, not clock time, so that a pause of the whole process is not taken for a stall.
    waited_seconds = 0.0
    idle_seconds = 0.0
    last_check_count = budget.check_count
    try:
        while not wait([future], POLL_INTERVAL_SECONDS).done:
            waited_seconds += POLL_INTERVAL_SECONDS
            idle_seconds = idle_seconds + POLL_INTERVAL_SECONDS if budget.check_count == last_check_count else 0.0
            last_check_count = budget.check_count
            is_overdue = budget.remaining_seconds < -budget.margin_seconds / 4
            is_cancelled = threading.current_thread() in budget.cancelled_threads
            if is_cancelled or (is_overdue and waited_seconds >= MIN_WATCHDOG_SECONDS):
                raise BudgetTimeoutError
            if idle_seconds >= stall_timeout_seconds:
                raise StallError(f"no progress for {stall_timeout_seconds:.0f} s")
        return future.result()
    finally:
        budget.cancelled_threads.add(thread)


# ======================================================================================================================
# 5. Device and recovery
#
# One policy handles every error that occurs during a stage:
#
#   non-finite values      retry in float32
#   out of memory          retry with batches of half the size
#   I/O, device, stall     retry once
#   programming error      raise it; in an unattended run, where that would score zero, retry once
#
# A batch that fails is bisected, so that only the items that fail alone are skipped. A SetupError is never retried.
# A run is *unattended* if papermill, nbconvert or Kaggle drives it; there, no exception of any kind leaves a stage.
# ======================================================================================================================

GPU_BYTES_PER_BATCH_SCALE = 1.5e9  # The most memory that a batch needs at a batch_scale of 1.
MAX_BATCH_SCALE = 8
MIN_BATCH_SCALE = 1 / 32  # If a batch this small does not fit, something else fills the memory.
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# torch has an exception class only for its CUDA allocator. On a MIG slice, that allocator fails an NVML assertion.
OUT_OF_MEMORY_PATTERN = re.compile(
    r"CUDA (error: )?out of memory|DefaultCPUAllocator: |std::bad_alloc|Cannot allocate memory \(12\)"
    r"|CU(BLAS|DNN|FFT|SOLVER)_\w*ALLOC(ATION)?_FAILED|NVML_SUCCESS == r INTERNAL ASSERT FAILED"
)
DEVICE_ERROR_PATTERN = re.compile(r"CUDA error|cuDNN error|cuFFT error|CU(BLAS|DNN|SOLVER)_STATUS_")

type DeviceLike = torch.device | str | None
type DtypeLike = torch.dtype | str | None


def select_device(requested: DeviceLike = None) -> torch.device:
    """Return the `requested` device, or by default the GPU if it works and otherwise the CPU."""
    if requested is None and not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        device = torch.device("cuda" if requested is None else requested)
        torch.ones(1, device=device).add(1).item()  # A P100 is "available", but torch has no kernels for it.
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        if requested is not None:
            raise SetupError(f"device={requested!r} does not work ({format_error(error)}).") from None
        logger.warning("The GPU does not work (%s); using the CPU.", format_error(error))
        return torch.device("cpu")
    if device.type == "cuda":  # cuDNN's attention builds a graph for each new shape, and our shapes rarely repeat.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def select_dtype(device: torch.device, requested: DtypeLike = None) -> torch.dtype:
    """Return the `requested` dtype, or by default the narrowest one that `device` multiplies natively."""
    if requested is not None:
        name = str(requested).removeprefix("torch.")
        if name not in DTYPES:
            raise SetupError(f"dtype must be one of {', '.join(DTYPES)}, not {requested!r}.")
        return DTYPES[name]
    if os.environ.get("KERNEL_FLOAT32") == "1":
        return torch.float32
    if device.type == "cuda":  # is_bf16_supported() is also true on a T4, which only emulates it.
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


@dataclass
class Runtime:
    """Where and how one model computes. Recovery changes `dtype` and `batch_scale`, so work reads them on each call."""

    device: torch.device
    dtype: torch.dtype
    batch_scale: float = 1.0

    @classmethod
    def select(cls, device: DeviceLike = None, dtype: DtypeLike = None, batch_scale: float = 0.0) -> Runtime:
        """Choose each value that is None, or 0, from the hardware."""
        selected_device = select_device(device)
        if not batch_scale and selected_device.type == "cuda":
            free_bytes = torch.cuda.mem_get_info(selected_device)[0]
            batch_scale = min(MAX_BATCH_SCALE, int(free_bytes / GPU_BYTES_PER_BATCH_SCALE))
        return cls(selected_device, select_dtype(selected_device, dtype), batch_scale or 1.0)

    def scale_batch_size(self, cpu_batch_size: int) -> int:
        return max(1, int(cpu_batch_size * self.batch_scale))


def copy_to_device(values: Any, device: torch.device) -> Tensor:
    """Copy without blocking. A plain copy to a GPU first waits for all the work that is queued there."""
    return torch.as_tensor(values).to(device, non_blocking=True)


def cast_model(model: Any, dtype: torch.dtype) -> None:
    """Cast a transformers model if its dtype differs. A needless cast would also round its float32 buffers."""
    if model.dtype != dtype or getattr(model, "is_partly_cast", False):
        model.is_partly_cast = True  # Stays set if memory runs out halfway.
        with torch.inference_mode(False):  # Weights that are created in inference mode cannot be trained through.
            model.to(dtype)
        model.is_partly_cast = False


def copy_with_shared_weights(model: Any) -> Any:
    """Return a copy of `model` that shares its weights' memory. Hooks and casts on the copy leave `model` unchanged."""
    aliases = {id(weight): torch.nn.Parameter(weight.data, requires_grad=False) for weight in model.parameters()}
    return copy.deepcopy(model, aliases)


class Int8Linear(torch.nn.Module):
    """A float32 linear layer that multiplies in int8, with one scale for each row of the input and of the weight.

    The weights keep 7 bits, because AVX2 adds pairs of products in 16 bits, which would overflow.
    """

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self.weight_scales = layer.weight.abs().amax(1).clamp(min=1e-12) / 63
        quantized = (layer.weight / self.weight_scales[:, None]).round_().to(torch.int8)
        self.packed_weight = torch.ops.onednn.qlinear_prepack(quantized, None)
        self.zero_points = torch.zeros(layer.out_features, dtype=torch.int64)
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        scales = rows.abs().amax(1, keepdim=True).clamp_(min=1e-12) / 127
        quantized = (rows / scales).add_(128.5).to(torch.uint8)  # The cast rounds down, and 128 stands for 0.
        weight = (self.packed_weight, self.weight_scales, self.zero_points)
        outputs = torch.ops.onednn.qlinear_pointwise(
            quantized, 1.0, 128, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        outputs *= scales
        if self.bias is not None:
            outputs += self.bias
        return outputs.unflatten(0, inputs.shape[:-1])


def is_int8_faster(runtime: Runtime) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return runtime.device.type == "cpu" and runtime.dtype == torch.float32 and is_x86


def quantize_linear_layers(model: Any) -> Any:
    """Return a copy of `model` with each linear layer replaced by an Int8Linear."""
    quantized = copy_with_shared_weights(model)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            quantized.set_submodule(name, Int8Linear(layer))
    return quantized


def release_memory() -> None:
    """Free the tensors that only reference cycles hold, and return cached GPU memory to the driver."""
    gc.collect()
    with suppress(RuntimeError):  # After a device error, every CUDA call fails.
        torch.cuda.empty_cache()


def trim_heap() -> None:
    """Return free heap memory to the system. Under glibc, batches of changing shapes fragment gigabytes of it."""
    with suppress(AttributeError, TypeError):  # Other C libraries have no such function.
        ctypes.CDLL(None).malloc_trim(0)


def require_finite(name: str, values: Array) -> Array:
    """Return `values`, or raise FloatingPointError, which makes recovery retry in float32."""
    non_finite_count = np.size(values) - np.isfinite(values).sum()
    if non_finite_count:
        raise FloatingPointError(f"{name} contains {non_finite_count} non-finite values out of {np.size(values)}")
    return values


def classify_error(error: BaseException) -> Literal["non-finite", "out of memory", "environment", "programming"]:
    message = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, FloatingPointError | np.linalg.LinAlgError | torch.linalg.LinAlgError):
        return "non-finite"
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or OUT_OF_MEMORY_PATTERN.search(message):
        return "out of memory"
    if isinstance(error, OSError | StallError) or DEVICE_ERROR_PATTERN.search(message):
        return "environment"
    return "programming"


@dataclass(frozen=True)
class Failure:
    """Replaces the result of work that failed. It holds no traceback, which would keep the work's tensors alive."""

    kind: str  # From classify_error, or "retries exhausted".
    message: str


class Recovery:
    """Applies the policy above, and collects warnings and tracebacks for the report.

    Work must return its result and change no shared state, because it may be repeated or abandoned. Calls of `retry`
    and `map_batch` must not be nested.
    """

    def __init__(self, budget: Budget, config: Config) -> None:
        self.budget = budget
        self.is_unattended = budget.uses_wall_clock or is_unattended_kernel()
        self.reset_stall_timeout(config)
        self.error_counts: Counter[str] = Counter()  # By exception class.
        self.first_tracebacks: dict[str, str] = {}  # By exception class.
        self._stage_name = ""
        self._warning_stages: dict[str, str] = {}  # The stage that logged each warning.

    @property
    def warnings(self) -> list[str]:
        return list(self._warning_stages)

    def reset_stall_timeout(self, config: Config) -> None:
        self.stall_timeout_seconds = max(config.min_stall_seconds, self.budget.seconds / 10)

    def log_warning(self, message: str) -> None:
        """Log `message` once, and keep it for the report."""
        if message not in self._warning_stages:
            logger.warning(message)
            self._warning_stages[message] = self._stage_name

    def call[T](self, work: Callable[[], T], stall_timeout_seconds: float = math.inf) -> T:
        """Return `work()`, under the watchdog if the run is unattended. Otherwise Jupyter's interrupt stops it."""
        return call_with_watchdog(work, self.budget, stall_timeout_seconds) if self.is_unattended else work()

    def run_stage[T](self, name: str, work: Callable[[], T]) -> T | None:
        """Return `work()`, charged to the budget, or None after a timeout or an error that the policy absorbs."""
        self._stage_name = name
        self._warning_stages = {message: stage for message, stage in self._warning_stages.items() if stage != name}
        with self.budget.charge_stage(name):
            try:
                return self.call(work)
            except BudgetTimeoutError:
                self.log_warning(f"{name} ran out of time; the answers so far are kept.")
            except RetriesExhaustedError as error:
                self.log_warning(f"{name} stopped early ({error}).")
            except Exception as error:
                failure = self._record_or_raise(error)
                self.log_warning(f"{name} stopped early ({failure.message}).")
        return None

    def retry[T](self, work: Callable[[], T], runtime: Runtime | None = None, *, detect_stalls: bool = True) -> T:
        """Return `work()`, or raise RetriesExhaustedError.

        An error with a fallback (float32, smaller batches) changes `runtime` and is retried for as long as fallbacks
        remain. Any other error is retried once. Pass `detect_stalls=False` for work that cannot
        call `check_deadline` regularly.
        """
        has_retried = False
        while isinstance(result := self._attempt(work, detect_stalls), Failure):
            if runtime and self._apply_fallback(result, runtime):
                continue
            if has_retried:
                raise RetriesExhaustedError(result.message)
            has_retried = True
        return result

    def map_batch[Item, T](
        self, work: Callable[[Sequence[Item]], list[T]], items: Sequence[Item], runtime: Runtime
    ) -> list[T | Failure]:
        """Return `work(items)`, one result per item. After an error, bisect. An item failing alone gets a Failure."""
        if not items:
            return []
        if len(items) == 1:
            try:
                return [*self.retry(partial(work, items), runtime)]
            except RetriesExhaustedError as error:
                return [Failure("retries exhausted", str(error))]
        results = self._attempt(partial(work, items))
        if not isinstance(results, Failure):
            return [*results]
        self._apply_fallback(results, runtime)
        middle = len(items) // 2
        return self.map_batch(work, items[:middle], runtime) + self.map_batch(work, items[middle:], runtime)

    def format_report(self) -> list[str]:
        """Return the warnings, then the count and the first traceback of each exception class."""
        lines = self.warnings
        for class_name, text in self.first_tracebacks.items():
            lines.append(f"{class_name} occurred {self.error_counts[class_name]} time(s). The first:\n{text}")
        return lines

    def _attempt[T](self, work: Callable[[], T], detect_stalls: bool = True) -> T | Failure:
        try:
            return self.call(work, self.stall_timeout_seconds if detect_stalls else math.inf)
        except (BudgetTimeoutError, SetupError):
            raise
        except Exception as error:
            if isinstance(error, StallError):
                self.stall_timeout_seconds *= (
                    2  # Work that is slow, not stalled, must be able to finish on a later attempt.
                )
            return self._record_or_raise(error)

    def _record_or_raise(self, error: Exception) -> Failure:
        kind = classify_error(error)
        if kind == "programming" and not self.is_unattended:
            raise error
        class_name = type(error).__name__
        self.error_counts[class_name] += 1
        if class_name not in self.first_tracebacks:
            self.first_tracebacks[class_name] = "".join(traceback.format_exception(error)).rstrip()
        return Failure(kind, format_error(error.with_traceback(None)))

    def _apply_fallback(self, failure: Failure, runtime: Runtime) -> bool:
        """Change `runtime` in a way that could prevent `failure`. Return False if there is no such change."""
        if failure.kind == "non-finite" and runtime.dtype != torch.float32:
            runtime.dtype = torch.float32
            self.log_warning(f"Retrying in float32 ({failure.message}).")
            return True
        if failure.kind == "out of memory" and runtime.batch_scale > MIN_BATCH_SCALE:
            runtime.batch_scale /= 2
            self.log_warning(f"Retrying with smaller batches ({failure.message}).")
            return True
        return False


# ======================================================================================================================
# 6. Run base class
#
# What OrderRun and ShazamRun share: the config, the budget, recovery, and the output and weights files.
# ======================================================================================================================

MIN_PLOT_SECONDS = 8.0  # The remaining time that a plot requires. The first plot also imports matplotlib.


class Run[TaskConfig: Config](ABC):
    """One task on one test set. A subclass's constructor writes a first answer, and each stage improves it."""

    weights_kind: str  # Names the task in a weights file.

    def __init__(self, config: TaskConfig, budget: Budget | float | None) -> None:
        install_default_log_handler()
        self.config = config
        self.budget = Budget.parse(budget)
        self.recovery = Recovery(self.budget, config)
        self.output: Path | None = None
        self.save_weights_path: Path | None = None
        self._is_output_stale = False

    def configure(self, **changes: Any) -> None:
        """Change config fields. They take effect when a stage next runs."""
        self.config = self.config.override(changes)

    @abstractmethod
    def format_output(self) -> str:
        """Return the current answers in the contest's file format."""

    def prepare_paths(
        self, output: PathLike | None, save_weights: PathLike | None, load_weights: PathLike | None
    ) -> Path | None:
        """Validate the paths that the run writes, without writing them. Return the resolved `load_weights`."""
        if output_path := parse_optional_path(output):
            self.output = prepare_output_path(output_path, "OUTPUT")
        if save_path := parse_optional_path(save_weights):
            self.save_weights_path = prepare_output_path(save_path, "SAVE_WEIGHTS")
            if self.save_weights_path.exists():  # Only an earlier file of the same format may be replaced.
                hint = "SAVE_WEIGHTS would replace it. Choose another path."
                read_weights(self.save_weights_path, self.weights_kind, hint)
        if load_path := parse_optional_path(load_weights):
            load_path = resolve_input_path(load_path).resolve()
        if self.output and self.output in (self.save_weights_path, load_path):
            raise SetupError(f"{self.output} is named for both OUTPUT and weights. Choose another path for one.")
        return load_path

    def write_output(self) -> None:
        """Write the current answers. If that fails, the stage continues, and each later stage tries again."""
        if self.output:
            self._is_output_stale = True
            with suppress(RetriesExhaustedError, BudgetTimeoutError):
                self.recovery.retry(partial(write_atomic, self.output, self.format_output()))
                self._is_output_stale = False

    def write_weights_if_requested(self, tensors: Mapping[str, Tensor] | None) -> None:
        """Write `tensors` to SAVE_WEIGHTS, if that is set."""
        if not self.save_weights_path:
            return
        if not tensors:
            self.recovery.log_warning(f"No trained weights were kept, so {self.save_weights_path} is not written.")
            return
        self.recovery.retry(partial(write_weights, self.save_weights_path, self.weights_kind, tensors))
        logger.info("The weights are saved in %s.", self.save_weights_path)

    def run_stage[T](self, name: str, work: Callable[[], T]) -> T | None:
        """Run `work` under the budget and the recovery policy. Return None if it did not finish."""
        self.recovery.reset_stall_timeout(self.config)
        result = self.recovery.run_stage(name, work)
        if self._is_output_stale:
            self.write_output()
        return result

    def print_summary(self, task_lines: Sequence[str]) -> None:
        """Print the timing table, what recovery recorded, and `task_lines`."""
        if self._is_output_stale:
            self.write_output()
        lines = [self.budget.format_table(), *self.recovery.format_report(), *task_lines]
        if self._is_output_stale:
            lines.append(f"{self.output} could not be written, so it lacks the latest answers.")
        print_text("\n".join(lines))

    def get_reserved_seconds(self) -> float:
        """Return the time that a later stage depends on, which a picture must not take."""
        return 0.0

    def show(self, draw: Callable[[Any], object], subject: object) -> None:
        """Call `draw(subject)` if `subject` is not None and time remains. An exception is logged, not raised."""
        if subject is None:
            logger.info("No picture: there is nothing to show.")
            return
        if self.budget.remaining_seconds - self.get_reserved_seconds() < MIN_PLOT_SECONDS:
            logger.info("No picture: less than %g s of the budget remain for it.", MIN_PLOT_SECONDS)
            return
        try:
            with self.budget.record_span("pictures"):
                self.recovery.call(partial(draw, subject), self.recovery.stall_timeout_seconds)
        except Exception as error:
            logger.warning("No picture (%s).", format_error(error))


# ======================================================================================================================
# 7. OrderConfig
#
# Each group inherits the groups that its stage's result depends on. A cached transcript is therefore current while the
# fields of TranscriptionConfig are unchanged, and cached pair scores while those of PairConfig are.
# ======================================================================================================================

Switch = Annotated[int, Constraint("0 or 1", lambda value: value in (0, 1))]


@dataclass(frozen=True, kw_only=True)
class TranscriptionConfig(Config):
    """Speech recognition and diarization. A frame is 20 ms of audio."""

    dialogue_batch_size: PositiveInt = 8  # Dialogues processed between two writes of the output, times batch_scale.
    asr_batch_frames: PositiveInt = 12_288  # Encoder states that are decoded together, times batch_scale.
    frame_merge_layer: NonNegativeInt = 2  # From this encoder layer on, if there is one, adjacent frames are averaged.
    # 1 multiplies in int8 in place of float32 on an x86 CPU. The planner sets it if time is short.
    asr_int8: Switch = 0
    padding_frames: NonNegativeInt = 15  # The least silence that is encoded after the speech.
    silence_stride: PositiveInt = 24  # Whisper's 30 s of padding is approximated by every n-th of its frames.
    min_avg_log_prob: FiniteFloat = -1.0  # A less likely transcription is repeated with the full 30 s window.
    no_speech_threshold: UnitInterval = 0.6  # A segment has no speech above this probability of the no-speech token,
    no_speech_max_log_prob: FiniteFloat = -0.3  # if the mean log-probability of its tokens is also below this.
    max_turn_segments: NonNegativeInt = 4  # Of up to 15 s each. A longer turn keeps its two ends; 0 is no limit.
    read_timeout_seconds: PositiveFloat = 10.0  # For one audio file.
    ambiguous_speaker_log_odds: NonNegativeFloat = 4.0  # A turn with weaker evidence is tried as both speakers.


@dataclass(frozen=True, kw_only=True)
class PairConfig(TranscriptionConfig):
    """Language-model scoring and the pair model."""

    prompt_header: Text = "A conversation between two people.\n"  # Precedes each dialogue, on its own line.
    max_turn_tokens: PositiveInt = 96  # A longer turn keeps its two ends, which link it to the adjacent turns.
    lm_batch_tokens: PositiveInt = 512  # Tokens in one forward pass, times batch_scale.
    max_pair_tokens: PositiveInt = 4_096  # Tokens of one dialogue's pairs scored at a time. Bounds the KV cache.
    pair_temperature: PositiveFloat = 2.0  # Divides log-probabilities, because language models are overconfident.
    same_speaker_penalty: NonNegativeFloat = 6.0  # Log-odds against two consecutive turns by one speaker.
    position_prior_weight: NonNegativeFloat = 5.0  # Scales the position prior, which exists only after fine-tuning.


@dataclass(frozen=True, kw_only=True)
class SearchConfig(PairConfig):
    """The beam search."""

    beam_width_scale: NonNegativeFloat = 350.0  # Width = this * sqrt(expected error rate) / unordered turns.
    min_beam_width: PositiveInt = 3
    max_beam_width: PositiveInt = 16  # Widths up to 48 gained nothing more.
    expansion_factor: PositiveFloat = 1.75  # Extensions scored per step, as a multiple of the beam width.
    prune_threshold: PositiveFloat = 8.0  # An extension this many log-odds behind the best is not scored.
    beam_temperature: PositiveFloat = 2.5  # As pair_temperature, for the complete orders in the beam.
    beam_weight: UnitInterval = 0.9  # The beam's weight in its mixture with the pair model, times coverage ** exponent.
    coverage_exponent: NonNegativeFloat = 0.25  # Coverage is the pair model's probability of the beam's orders.


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(SearchConfig):
    """LoRA fine-tuning and its validation."""

    lora_rank: PositiveInt = 16
    lora_scale: PositiveFloat = 100.0  # Multiplies each update, with the standard deviation of the layer's weights.
    learning_rate: PositiveFloat = 3e-4  # AdamW's peak.
    dialogues_per_step: PositiveInt = 8
    epoch_count: PositiveInt = 3  # Passes over the training dialogues for one adapter, if time allows.
    adapter_count: PositiveInt = 8  # Adapters from different seeds that are averaged, if time allows.
    window_probability: UnitInterval = 0.5  # That an example skips from its first two turns to a random later one.
    negative_count: NonNegativeInt = 2  # Wrong orders that each true order is contrasted with.
    contrastive_temperature: PositiveFloat = 4.0  # Divides log-odds, so that a small margin still has a gradient.
    lm_loss_weight: NonNegativeFloat = 0.5 / 165  # An average dialogue has 165 tokens.
    position_ridge_penalty: NonNegativeFloat = 3.0
    max_example_tokens: PositiveInt = 512  # A longer training dialogue loses its last turns.
    max_backward_tokens: PositiveInt = (
        5_120  # Tokens in one backward pass at the largest batch_scale. Sets peak memory.
    )
    max_failed_steps: PositiveInt = 4  # Consecutive failed steps after which training stops.
    validation_size: PositiveInt = 48  # Training dialogues held out to fit the ensemble's weights.
    ensemble_prior_std: PositiveFloat = 0.5  # Of each weight, about those that give the untuned model alone.
    min_member_fraction: UnitInterval = 0.15  # A model with less of the total weight is not worth its time.


@dataclass(frozen=True, kw_only=True)
class OrderConfig(TrainingConfig):
    """Every setting of Find the Order. The fields declared here are the planner's."""

    # An interrupted batch is wasted, so one batch may be planned to take only these fractions of the remaining time.
    pair_batch_time_fraction: UnitInterval = 0.7
    search_batch_time_fraction: UnitInterval = 0.4
    reserved_time_fraction: HalfOpenUnitInterval = 0.05  # Of the remaining time, which no plan spends.
    min_train_size: NonNegativeInt = 0  # Forces fine-tuning on this many dialogues, even at the cost of the search.
    training_cost_ratio: PositiveFloat = 5.0  # (Seconds to train on a token, with negatives) / (seconds to score one)


# ======================================================================================================================
# 8. Dialogues, splits and metric
#
# A dialogue is a set of shuffled turns. A turn's *chunk* is its index in the input (chunk_<k>.wav), and its *position*
# is its index in the conversation. An *order* lists chunks from first to last. An *answer*, the contest's format, is
# the inverse permutation: the position of each chunk. The *prefix* is the known start of the order. A chunk's file
# *number* equals its index, unless the files are numbered from 1 or irregularly.
# ======================================================================================================================

MAX_TURNS = 62  # A set of turns is stored as one int64 bit mask. The contest's dialogues have at most 20.
MAX_SPEAKER_LOG_ODDS = 30.0  # The log-odds of a speaker label that is given, and the cap on estimated ones.
MAX_CHUNK_GAP = 2  # A few files that follow more missing chunk numbers than this do not belong to the dialogue.
# In order of preference. libsndfile cannot decode the last four, but such a chunk still needs an entry in the answer.
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif", ".m4a", ".aac", ".webm", ".wma")
SPLIT_FILES = ("prefix.json", "transcripts.json", "answers.json")
STAGES = ("prefix", "pairs", "search")  # The stages that can produce a prediction, from weakest to strongest.


class AudioArray(NamedTuple):
    samples: Array  # (samples, channels), float32
    sample_rate: int


type AudioSource = Path | AudioArray


@dataclass(frozen=True)
class Transcript:
    """What each chunk says and who says it. The tuples are empty for audio that has not been transcribed."""

    texts: tuple[str, ...] = ()
    speakers: tuple[str, ...] = ()
    speaker_log_odds: tuple[float, ...] = ()  # That the chunk's speaker is speaker_names[0], called A below.
    speaker_names: tuple[str, str] = ("A", "B")
    problems: tuple[str, ...] = ()
    fallback_count: int = 0  # Segments that were transcribed again with Whisper's full window.

    @classmethod
    def from_labels(cls, texts: Sequence[str], speakers: Sequence[str | None]) -> Transcript:
        """Build a transcript from given labels of at most two speakers. None is an unknown speaker."""
        labels = {speaker for speaker in speakers if speaker is not None}
        first_name, second_name, *_ = ["A", "B"] if labels <= {"A", "B"} else [*sorted(labels, key=str), "?"]
        log_odds = {first_name: MAX_SPEAKER_LOG_ODDS, second_name: -MAX_SPEAKER_LOG_ODDS, None: 0.0}
        return cls(
            texts=tuple(texts),
            speakers=tuple(first_name if speaker is None else speaker for speaker in speakers),
            speaker_log_odds=tuple(log_odds[speaker] for speaker in speakers),
            speaker_names=(first_name, second_name),
        )


@dataclass(frozen=True, eq=False)
class Dialogue:
    """The input for one dialogue. It contains neither the true order nor a prediction."""

    id: str
    audio: tuple[AudioSource | None, ...]  # One entry per chunk; None for text and for a missing file.
    prefix: tuple[int, ...] = ()
    transcript: Transcript = field(default_factory=Transcript)
    given_speakers: tuple[str, ...] = ()  # For audio. They replace diarization.
    problems: tuple[str, ...] = ()

    @property
    def turn_count(self) -> int:
        return len(self.audio)

    @property
    def has_audio(self) -> bool:
        return any(source is not None for source in self.audio)

    @property
    def needs_transcription(self) -> bool:
        return self.has_audio and not self.transcript.texts

    @property
    def unordered_chunks(self) -> list[int]:
        """The chunks that are not in the prefix."""
        return [chunk for chunk in range(self.turn_count) if chunk not in self.prefix]


class LabeledDialogue(NamedTuple):
    dialogue: Dialogue
    true_order: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Prediction:
    """One stage's estimate of a dialogue's order."""

    stage: str
    order: tuple[int, ...]
    confidence: float  # The expected fraction of pairs of turns that are in the right order.
    precedence: Array  # (unordered chunks, unordered chunks): the probability that the row precedes the column.
    speakers: tuple[str, ...] = ()  # By chunk, after the text has resolved ambiguous voices.
    best_order: list[int] = field(default_factory=list)  # The likeliest order that the search found, if it ran.
    best_order_score: float = math.nan


def predict_prefix_first(dialogue: Dialogue) -> Prediction:
    """Return the prefix followed by the other chunks in file order, where each pair is right half of the time."""
    chunks = dialogue.unordered_chunks
    error_rate = math.comb(len(chunks), 2) / 2 / max(1, math.comb(dialogue.turn_count, 2))
    precedence = (1 - np.eye(len(chunks))) / 2
    return Prediction("prefix", (*dialogue.prefix, *chunks), 1 - error_rate, precedence)


def invert_permutation(permutation: Sequence[int]) -> list[int]:
    """Convert an order to an answer, or an answer to an order."""
    return sorted(range(len(permutation)), key=permutation.__getitem__)


@dataclass(eq=False)
class DialogueResult:
    """What users read: a dialogue with its latest prediction. Lists are indexed by chunk, except `order`."""

    dialogue: Dialogue
    prediction: Prediction
    error: str = ""  # Set if the last stage that processed this dialogue failed on it.

    @property
    def id(self) -> str:
        return self.dialogue.id

    @property
    def order(self) -> list[int]:
        return list(self.prediction.order)

    @property
    def answer(self) -> list[int]:
        return invert_permutation(self.prediction.order)

    @property
    def confidence(self) -> float:
        return self.prediction.confidence

    @property
    def stage(self) -> str:
        return self.prediction.stage

    @property
    def transcripts(self) -> list[str]:
        return list(self.dialogue.transcript.texts)

    @property
    def speakers(self) -> list[str]:
        return list(self.prediction.speakers or self.dialogue.transcript.speakers)

    @property
    def voices(self) -> list[float]:
        return list(self.dialogue.transcript.speaker_log_odds)

    @property
    def problems(self) -> list[str]:
        return [*self.dialogue.problems, *self.dialogue.transcript.problems, *filter(None, [self.error])]

    def __repr__(self) -> str:
        summary = f"order={self.order}, confidence={self.confidence:.3f}, stage={self.stage!r}"
        return f"DialogueResult(id={self.id!r}, {summary}, problems={self.problems})"


def format_problems(results: Iterable[DialogueResult]) -> list[str]:
    return [f"Dialogue {result.id}: {problem}." for result in results for problem in result.problems]


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file does not exist."""
    try:
        if path.is_fifo():
            raise OSError("it is a named pipe")
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {path} ({format_error(error)}). Fix it, or save it as UTF-8 JSON.") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must contain a JSON object, not a {type(content).__name__}.")
    return content


def parse_indices(entries: object) -> list[int]:
    """Parse a JSON list of chunks or positions, each written as 3, 3.0 or "3". Any other entry becomes -1."""
    if not isinstance(entries, list):
        return []
    matches = [re.fullmatch(r"(\d{1,9})(\.0+)?", str(entry).strip()) for entry in entries]
    return [int(match[1]) if match else -1 for match in matches]


def parse_chunk_number(path: Path) -> int | None:
    """Return k for an audio file named chunk_<k>, and None for any other file."""
    match = re.fullmatch(r"chunk_(\d{1,9})", path.stem, re.IGNORECASE)
    return int(match[1]) if match and path.suffix.lower() in AUDIO_SUFFIXES else None


class ChunkFiles(NamedTuple):
    paths: dict[int, Path]  # By the number in the file name.
    problems: list[str]


def list_chunk_files(directory: Path) -> ChunkFiles:
    try:
        paths = sorted(path for path in directory.iterdir() if path.name.lower().startswith("chunk"))
    except OSError as error:
        return ChunkFiles({}, [f"its directory is unreadable ({format_error(error)})"])
    numbers = {path: number for path in paths if (number := parse_chunk_number(path)) is not None}
    selected: dict[int, Path] = {}
    for path in sorted(numbers, key=lambda path: AUDIO_SUFFIXES.index(path.suffix.lower())):
        selected.setdefault(numbers[path], path)
    ignored = sorted(set(paths) - set(selected.values()))
    return ChunkFiles(selected, [f"{path.name} is ignored: a turn is one audio file, chunk_<k>" for path in ignored])


def select_chunk_numbers(present: Sequence[int], first_number: int) -> list[int]:
    """Return the file numbers that get an entry in the answer, given the sorted numbers of the files that exist.

    A lost file keeps its entry, because the true answer has one. Stray files far beyond the others get none.
    """
    for index in range(1, len(present)):
        is_after_gap = present[index] - present[index - 1] - 1 > MAX_CHUNK_GAP
        is_minority = len(present) - index <= len(present) / 3
        if is_after_gap and is_minority:
            present = present[:index]
            break
    full_range = range(first_number, max(present, default=-1) + 1)
    return list(present if len(full_range) > 2 * len(present) else full_range)


def parse_prefix(entry: object, chunk_numbers: Sequence[int]) -> tuple[tuple[int, ...], list[str]]:
    """Return the chunks of a prefix.json entry up to its first invalid one, and any problem with it."""
    numbers = parse_indices(entry)
    prefix: list[int] = []
    for number in numbers:
        if number not in chunk_numbers or chunk_numbers.index(number) in prefix:
            break
        prefix.append(chunk_numbers.index(number))
    if len(chunk_numbers) < 2 or len(prefix) >= max(2, len(numbers)):
        return tuple(prefix), []
    cause = "it has no prefix" if entry is None else f"its prefix {entry} is not two or more of its chunks, each once"
    return tuple(prefix), [f"{cause}, so its first turns are inferred"]


def build_audio_dialogue(dialogue_id: str, files: ChunkFiles, first_number: int, prefix_entry: object) -> Dialogue:
    numbers = select_chunk_numbers(sorted(files.paths), first_number)
    prefix, prefix_problems = parse_prefix(prefix_entry, numbers)
    problems = [*files.problems, *prefix_problems]
    missing = [number for number in numbers if number not in files.paths]
    if missing:
        problems.append(
            f"{len(missing)} chunk files are missing, first chunk_{missing[0]}; ordered without a transcript"
        )
    for number in sorted(files.paths.keys() - set(numbers)):
        problems.append(f"{files.paths[number].name} is ignored: its number is far beyond the other chunks'")
    if numbers != list(range(len(numbers))):
        problems.append(f"its chunks are not numbered 0, 1, 2, ...; entry 0 of its answer is chunk_{numbers[0]}")
    audio = tuple(files.paths.get(number) for number in numbers)
    return Dialogue(dialogue_id, audio, prefix, problems=tuple(problems))


def build_text_dialogue(dialogue_id: str, turns: object, prefix_entry: object) -> Dialogue:
    """Build a dialogue from its entries in transcripts.json and prefix.json."""
    if not isinstance(turns, list):
        return Dialogue(dialogue_id, (), problems=("its entry in transcripts.json is not a list of turns",))
    texts = []
    speakers = []
    problems = []
    for chunk, turn in enumerate(turns):
        record = turn if isinstance(turn, dict) else {"text": turn}
        text = record.get("text")
        speaker = str(record.get("speaker")).strip().upper()
        if not isinstance(text, str) or speaker not in ("A", "B"):
            problems.append(f'turn {chunk} in transcripts.json needs a "text" and a "speaker", A or B')
        texts.append(text if isinstance(text, str) else "")
        speakers.append(speaker if speaker in ("A", "B") else None)
    prefix, prefix_problems = parse_prefix(prefix_entry, range(len(turns)))
    transcript = Transcript.from_labels(texts, speakers)
    return Dialogue(dialogue_id, (None,) * len(turns), prefix, transcript, problems=(*problems, *prefix_problems))


def read_split(directory: Path) -> list[Dialogue]:
    """Return the dialogues of a split, sorted by id. No audio is decoded, and no true answer is read."""
    try:
        subdirectories = [path for path in directory.iterdir() if path.is_dir() and is_visible(path.name)]
    except OSError as error:
        raise SetupError(f"Cannot open the split {directory} ({error.strerror}). Check the path.") from None
    prefixes = read_json_object(directory / "prefix.json")
    chunk_files = {path.name: list_chunk_files(path) for path in subdirectories}
    file_numbers = {number for files in chunk_files.values() for number in files.paths}
    if file_numbers:
        # One dialogue without chunk_0 has lost a file. A whole split without it is numbered from 1.
        prefix_numbers = {number for entry in prefixes.values() for number in parse_indices(entry)}
        first_number = 0 if 0 in file_numbers | prefix_numbers else 1
        dialogues = [
            build_audio_dialogue(name, files, first_number, prefixes.get(name))
            for name, files in chunk_files.items()
            if files.paths or files.problems
        ]
    else:
        transcripts = read_json_object(directory / "transcripts.json")
        dialogues = [build_text_dialogue(name, turns, prefixes.get(name)) for name, turns in transcripts.items()]
    if not any(dialogue.turn_count for dialogue in dialogues):
        raise SetupError(f"No dialogues in {directory}. It must contain <id>/chunk_<k>.wav or transcripts.json.")
    dialogues += [Dialogue(name, ()) for name in prefixes.keys() - {dialogue.id for dialogue in dialogues}]
    return sorted(map(add_size_problem, dialogues), key=lambda dialogue: (len(dialogue.id), dialogue.id))


def add_size_problem(dialogue: Dialogue) -> Dialogue:
    """Return `dialogue`, with a problem added if it has no turns or too many."""
    if 0 < dialogue.turn_count <= MAX_TURNS:
        return dialogue
    too_many = f"not ordered: {dialogue.turn_count} turns is past the limit of {MAX_TURNS}"
    return replace(dialogue, problems=(*dialogue.problems, too_many if dialogue.turn_count else "it has no turns"))


def find_labels_path(split: Path) -> Path | None:
    """Return the file of a split's true answers: inside the split in the contest, beside it in the public copy."""
    candidates = [split / "answers.json"]
    candidates += [Path(f"{path}_answers.json") for path in (os.path.abspath(split), os.path.realpath(split))]
    return next((path for path in candidates if os.path.isfile(path)), None)


def validate_output_path(output: Path, splits: Iterable[Path]) -> None:
    """Raise SetupError if `output` is a file of one of `splits`, or of any directory that looks like a split."""
    if output.name in SPLIT_FILES:
        directory = output.parent
    else:
        directory = output.parent / output.name.removesuffix("_answers.json")
    has_split_file = any(os.path.isfile(directory / name) for name in ("prefix.json", "transcripts.json"))
    is_in_split = has_split_file or any(directory.glob("*/chunk_[01].*"))
    label_paths = [path.resolve() for path in map(find_labels_path, splits) if path]
    if is_in_split or output in label_paths or parse_chunk_number(output) is not None:
        raise SetupError(f"OUTPUT is {output}, where a split keeps its own data or true answers. Choose another path.")


def is_permutation(answer: object, size: int) -> bool:
    """Return whether the grader accepts `answer`: a list of plain ints with each of 0 to `size` - 1 once."""
    if not isinstance(answer, list) or not all(type(position) is int for position in answer):
        return False
    return sorted(answer) == list(range(size))


def score_dialogue(answer: object, true_answer: Sequence[int]) -> float:
    """Return the fraction of pairs of turns in the right order, or 0 if `answer` is not a permutation."""
    if len(true_answer) < 2:  # The contest's rule, whatever the answer.
        return 1.0
    if not is_permutation(answer, len(true_answer)):
        return 0.0
    predicted = np.array(answer)
    expected = np.array(true_answer)
    is_concordant = (predicted[:, None] < predicted) & (expected[:, None] < expected)  # (turns, turns)
    return float(is_concordant.sum() / math.comb(len(true_answer), 2))


def parse_true_answers(truth: Mapping[str, Any]) -> dict[str, list[int]]:
    """Return `truth` with each position as an int, after checking that each answer is a permutation."""
    if not truth:
        raise SetupError("The true answers are empty. They must map each dialogue id to a permutation.")
    parsed = {dialogue_id: parse_indices(answer) for dialogue_id, answer in truth.items()}
    for dialogue_id, answer in truth.items():
        if not isinstance(answer, list) or not is_permutation(parsed[dialogue_id], len(answer)):
            raise SetupError(
                f"The true answer of dialogue {dialogue_id} is not a permutation of 0, 1, 2, ...: {answer}"
            )
    return parsed


def score_answers(answers: Mapping[str, object], truth: Mapping[str, Any]) -> float:
    """Return the official score, from 0 to 100. Both arguments map dialogue ids to answers."""
    true_answers = parse_true_answers(truth)
    scores = [score_dialogue(answers.get(dialogue_id), answer) for dialogue_id, answer in true_answers.items()]
    return 100 * float(np.mean(scores))


def read_labeled_dialogues(train_directory: Path, test_directory: Path | None) -> list[LabeledDialogue]:
    """Return the dialogues of a training split that have a valid true answer and 4 to MAX_TURNS turns."""
    dialogues = read_split(train_directory)
    labels_path = find_labels_path(train_directory)
    test_labels_path = find_labels_path(test_directory) if test_directory else None
    if not labels_path:
        raise SetupError(f"{train_directory} has no answers.json, and there is none beside it.")
    if test_labels_path and labels_path.samefile(test_labels_path):
        raise SetupError(f"{train_directory} is the test split, whose answers are only for the score.")
    true_answers = read_json_object(labels_path)
    labeled = []
    for dialogue in dialogues:
        answer = parse_indices(true_answers.get(dialogue.id))
        if 4 <= dialogue.turn_count <= MAX_TURNS and is_permutation(answer, dialogue.turn_count):
            true_order = tuple(invert_permutation(answer))
            labeled.append(LabeledDialogue(replace(dialogue, prefix=true_order[:2]), true_order))
    counts = f"{len(labeled)} of the {len(dialogues)} dialogues in {train_directory}"
    logger.info("%s have a true order and 4 to %d turns.", counts, MAX_TURNS)
    return labeled


# ======================================================================================================================
# 9. Audio and diarization
#
# From a file to speech segments at a fixed volume, and from one speaker embedding per turn to the log-odds that each
# turn is speaker A's. Speaker A has the first turn of the prefix; without a prefix, the two labels are arbitrary.
# *Loudness* is the RMS amplitude of a 20 ms frame.
# ======================================================================================================================

SAMPLE_RATE = 16_000  # Hz, as Whisper was trained.
SAMPLES_PER_FRAME = SAMPLE_RATE // 50  # A frame is 20 ms, which is one state of Whisper's encoder.
WINDOW_FRAMES = 1_500  # Whisper's input window of 30 s.
MAX_SEGMENT_FRAMES = WINDOW_FRAMES // 2  # In a fuller window, Whisper skips sentences more often.
MAX_TURN_SECONDS = 600  # Bounds memory. The contest's turns last a few seconds.
TARGET_LOUDNESS = 0.15  # The standard deviation of the samples in a turn's loudest frame, after scaling.
MAX_HUM_HZ = 500
MFCC_COUNT = 16  # The size of a speaker embedding.


def read_audio_file(path: Path) -> AudioArray:
    """Decode up to one sample more than MAX_TURN_SECONDS."""
    import soundfile  # Imported here, so that Video Shazam runs without audio packages.

    def decode(file: Path | io.BytesIO) -> AudioArray:
        with soundfile.SoundFile(file) as audio:
            samples = audio.read(MAX_TURN_SECONDS * audio.samplerate + 1, dtype="float32", always_2d=True)
            return AudioArray(samples, audio.samplerate)

    if not path.is_file():  # Opening a named pipe would block.
        raise OSError("not a regular file")
    audio = decode(path)
    if len(audio.samples):
        return audio
    # A recorder that was killed, or that wrote to a pipe, leaves a WAV data size of 0. With the largest size
    # instead, libsndfile reads to the end of the file.
    return decode(io.BytesIO(path.read_bytes().replace(b"data\0\0\0\0", b"data\xff\xff\xff\xff", 1)))


def read_audio(source: AudioSource) -> Array:
    """Return mono float32 samples at SAMPLE_RATE. librosa.load makes the same calls, after seconds of importing."""
    import soxr

    samples, sample_rate = read_audio_file(source) if isinstance(source, Path) else source
    if len(samples) > MAX_TURN_SECONDS * sample_rate:
        raise ValueError(f"past the limit of {MAX_TURN_SECONDS} s for a turn")
    samples = np.nan_to_num(samples, posinf=0, neginf=0)
    if samples.shape[1] > 1:  # A channel with inverted polarity would cancel the others in the mean.
        samples = np.where(samples[:, 0] @ samples < 0, -samples, samples).mean(1, keepdims=True)
    return soxr.resample(samples[:, 0], sample_rate, SAMPLE_RATE)


def split_frames(samples: Array) -> Array:
    """Return a view of the complete frames: (samples,) -> (frames, SAMPLES_PER_FRAME)."""
    return samples[: len(samples) // SAMPLES_PER_FRAME * SAMPLES_PER_FRAME].reshape(-1, SAMPLES_PER_FRAME)


def compute_sustained_peak(loudness: Array) -> float:
    """Return the highest loudness that 3 of 5 consecutive frames reach, as a syllable does and a click does not."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(loudness, 2), 5)  # (frames, 5)
    return float(np.sort(windows, 1)[:, 2].max())


def suppress_hum(samples: Array) -> Array:
    """Remove steady noise below MAX_HUM_HZ, such as mains hum and rumble. Audio without it is returned unchanged."""
    window_size = 1_024  # 64 ms, which resolves the harmonics of 50 Hz.
    quiet_loudness, high_loudness = np.quantile(split_frames(samples).std(1), [0.05, 0.9])
    if len(samples) < 4 * window_size or quiet_loudness <= high_loudness / 20:  # Its pauses are already quiet.
        return samples
    # An odd reflection continues a hum smoothly, so that the edges of the audio do not look like clicks.
    padded = torch.from_numpy(np.pad(samples, window_size, "reflect", reflect_type="odd"))
    window = torch.hann_window(window_size, dtype=padded.dtype)
    spectrum = torch.stft(padded, window_size, window=window, return_complex=True)  # (frequencies, time)
    low_power = spectrum[: MAX_HUM_HZ * window_size // SAMPLE_RATE].abs().square()
    noise_floor = low_power[:, 4:-4].quantile(0.1, dim=1, keepdim=True)  # Without the padding's 4 columns.
    if noise_floor.sum() < 0.02 * spectrum.abs().square().sum(0).median():  # Negligible beside the speech.
        return samples
    # The power of random rumble reaches about 60 times its own lowest decile, so only what exceeds that is kept.
    spectrum[: len(low_power)] *= low_power > 60 * noise_floor
    filtered = torch.istft(spectrum, window_size, window=window, length=len(padded))[window_size:-window_size].numpy()
    fade_in = np.linspace(0, 1, window_size // 2) ** 2  # Hides the hum that the filter leaves at the edges.
    filtered[: len(fade_in)] *= fade_in
    filtered[-len(fade_in) :] *= fade_in[::-1]
    return filtered


def suppress_transients(frames: Array) -> Array:
    """Attenuate clicks and thumps that are louder than the speech. Audio without them is returned unchanged."""
    loudness = frames.std(1)
    window = np.hanning(SAMPLES_PER_FRAME).astype(frames.dtype)
    power = np.square(abs(np.fft.rfft(frames * window)))  # (frames, frequencies 50 Hz apart)
    # A vowel has much of its power from 200 to 1,500 Hz. A thump's lies below that, and a click's is spread evenly.
    is_vowel = power[:, 4:30].sum(1) > 0.35 * power.sum(1)
    speech_peak = compute_sustained_peak(loudness * is_vowel)
    is_thump = power[:, :3].sum(1) > 0.9 * power.sum(1)
    is_transient = loudness > np.where(is_thump, 1, 2) * speech_peak
    if not is_transient.any() or np.count_nonzero(is_transient) > np.count_nonzero(is_vowel & ~is_transient):
        return frames
    is_decay = ~is_vowel & (loudness > speech_peak / 8)
    for frame in range(1, len(frames)):
        is_transient[frame] |= is_transient[frame - 1] and is_decay[frame]
    # A high-pass at 200 Hz removes a thump and keeps the speech under it. What is still too loud is attenuated.
    spectrum = np.fft.rfft(frames.ravel())
    spectrum[: 200 * frames.size // SAMPLE_RATE] = 0
    high_passed = np.fft.irfft(spectrum, frames.size).reshape(frames.shape)
    remaining_loudness = high_passed.std(1, keepdims=True)
    gains = np.where(remaining_loudness > speech_peak, speech_peak / 30 / (remaining_loudness + 1e-12), 1)
    return np.where(is_transient[:, None], gains * high_passed, frames).astype(frames.dtype)


def segment_speech(samples: Array) -> list[Array]:
    """Return the speech in `samples` at TARGET_LOUDNESS, in segments of at most MAX_SEGMENT_FRAMES.

    Silence and steady noise give no segment.
    """
    if len(samples) < SAMPLES_PER_FRAME:
        return []
    input_loudness = np.median(split_frames(samples).std(1))
    frames = suppress_transients(split_frames(suppress_hum(samples)))
    loudness = frames.std(1)  # (frames,)
    # Speech rises well above its pauses, and above the residue of a removed hum.
    if compute_sustained_peak(loudness) <= max(1e-5, 1.4 * np.quantile(loudness, 0.05), input_loudness / 100):
        return []
    peak = loudness.max()
    audible = np.flatnonzero(loudness > peak / 1000)  # 60 dB, because a soft "f" or "h" is 50 dB below a vowel.
    end = min(len(frames), audible[-1] + 5)
    boundaries = [max(0, audible[0] - 10)]
    while end - boundaries[-1] > MAX_SEGMENT_FRAMES:  # Cut at the quietest 10 frames of the segment's second half.
        earliest = boundaries[-1] + MAX_SEGMENT_FRAMES // 2
        latest = boundaries[-1] + MAX_SEGMENT_FRAMES
        quietest = np.convolve(loudness[earliest:latest], np.ones(10), "valid").argmin()
        boundaries.append(earliest + quietest + 5)
    gain = TARGET_LOUDNESS / peak
    spans = pairwise([*boundaries, end])
    return [gain * frames[start:stop].ravel() for start, stop in spans if loudness[start:stop].max() > peak / 100]


def compute_log_mel(samples: Tensor, mel_filters: Tensor) -> Tensor:
    """Return Whisper's features without its padding: (segments, samples) -> (segments, bands, 2 * frames)."""
    window = torch.hann_window(400, device=samples.device)
    spectrum = torch.stft(samples, 400, SAMPLES_PER_FRAME // 2, window=window, return_complex=True)
    power = spectrum[..., :-1].abs().square()
    log_mel = (mel_filters @ power).clamp(min=1e-10).log10()
    floor = log_mel.amax((1, 2), keepdim=True) - 8
    return (torch.maximum(log_mel, floor) + 4) / 4


def compute_speaker_embeddings(log_mel: Tensor) -> Tensor:
    """Return each segment's mean MFCCs over its loud frames, (segments, MFCC_COUNT). Quieter frames only add noise."""
    bands = torch.arange(log_mel.shape[1], device=log_mel.device)
    cosine_transform = torch.cos(math.pi / len(bands) * bands[:MFCC_COUNT, None] * (bands + 0.5))
    mfccs = cosine_transform @ log_mel  # (segments, MFCC_COUNT, time)
    level = log_mel.amax(1, keepdim=True)  # (segments, 1, time)
    is_loud = level > level.amax(2, keepdim=True) - 0.3  # Within 12 dB of the peak.
    return (mfccs * is_loud).sum(2) / is_loud.sum(2)


def assign_balanced_speakers(speaker_scores: Array, prefix: Sequence[int]) -> Array:
    """Return True for the half of the turns that score highest for speaker A, as strict alternation requires."""
    scores = speaker_scores.astype(float)
    scores[list(prefix[::2])] = np.inf
    scores[list(prefix[1::2])] = -np.inf
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    return ranks < (len(scores) + 1) // 2


def assign_likely_speakers(log_odds: Array, prefix: Sequence[int], config: TranscriptionConfig) -> Array:
    """Return True for speaker A: by the voice where it is clear, and by alternation where it is ambiguous."""
    is_ambiguous = abs(log_odds) < config.ambiguous_speaker_log_odds
    return np.where(is_ambiguous, assign_balanced_speakers(log_odds, prefix), log_odds > 0)


def cluster_speakers(points: Array, has_speech: Array, prefix: Sequence[int]) -> Array:
    """Run balanced 2-means on standardized embeddings. Return 1 for speaker A, -1 for B and 0 for no speech."""
    prefix_direction = points[list(prefix[::2])].sum(0) - points[list(prefix[1::2])].sum(0)
    principal_axis = np.linalg.svd(points, full_matrices=False)[2][0]  # In case the prefix's two turns mislead.
    candidates = []
    for direction in (prefix_direction, principal_axis, -principal_axis):
        for _ in range(8):
            labels = np.where(assign_balanced_speakers(points @ direction, prefix), 1, -1) * has_speech
            direction = labels @ points
        candidates.append((direction @ direction, labels))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def compute_speaker_margins(points: Array, labels: Array, has_speech: Array) -> Array:
    """Return each turn's margin toward speaker A's centroid, with that turn left out of both centroids."""
    margins = np.zeros(len(points))
    for turn in np.flatnonzero(has_speech):
        is_other_turn = np.arange(len(points)) != turn
        clusters = [points[is_other_turn & (labels == label)] for label in (1, -1)]
        centroid_a, centroid_b = (cluster.sum(0) / max(1, len(cluster)) for cluster in clusters)
        margins[turn] = (points[turn] - (centroid_a + centroid_b) / 2) @ (centroid_a - centroid_b)
    return margins


def estimate_speaker_log_odds(speaker_embeddings: Array, prefix: Sequence[int]) -> Array:
    """Return each turn's log-odds of being speaker A's. A row of NaN, a turn without speech, gets 0."""
    has_speech = ~np.isnan(speaker_embeddings).any(1)
    if has_speech.sum() < 4:
        return np.zeros(len(speaker_embeddings))
    observed = speaker_embeddings[has_speech]
    points = np.nan_to_num((speaker_embeddings - observed.mean(0)) / (observed.std(0) + 1e-6))
    balanced_labels = cluster_speakers(points, has_speech, prefix)
    # Relabel once without the balance constraint, which is wrong when a speaker has two consecutive turns.
    labels = np.sign(compute_speaker_margins(points, balanced_labels, has_speech))
    margins = compute_speaker_margins(points, labels, has_speech)
    # Model the margins as two normal classes at +-mean. The added variance accounts for the small sample.
    signed_margins = (margins * labels)[has_speech]
    mean = max(0, signed_margins.mean())
    variance = signed_margins.var() + mean**2 / has_speech.sum() + 1e-9
    log_odds = 2 * mean * margins / variance
    # 2-means also splits a single voice, with mean log-odds of up to about 8, so a split that weak is discounted.
    discount = min(1, abs(log_odds[has_speech]).mean() / 8)
    return np.clip(discount * log_odds, -MAX_SPEAKER_LOG_ODDS, MAX_SPEAKER_LOG_ODDS)


# ======================================================================================================================
# 10. Whisper transcription
#
# Whisper pads each input to 30 s, and most turns last 3 s. We run its layers on the speech and a short pause only.
# Without the silence that it was trained with, it misrecognizes words and fails to stop. Silence has nearly the same
# states in every input, so we encode one silent window and append a subsample of its keys and values to every
# attention over the audio. Adjacent frames also have nearly the same states, so most layers see the mean of each two.
# A segment that fails the quality thresholds is transcribed again with the full window, exactly as Whisper does.
# A *frame* is 20 ms, or two columns of the log-mel features. A *stride* is the number of frames in one encoder state.
# ======================================================================================================================

LENGTH_BUCKET_FRAMES = 20  # Padded lengths are multiples of this, so batching never changes an encoder input.
SILENCE_START_FRAME = 60  # The cached silence states start at 1.2 s.
SILENCE_LOG_MEL = -0.8  # The feature value of silence beside speech at TARGET_LOUDNESS.
REPETITION_PATTERN = re.compile(r"(\b\w.{0,80}?)(?:\W+\1\b){3,}", re.IGNORECASE)  # A phrase four or more times.


class Transcription(NamedTuple):
    """The decoder's result for one segment."""

    text: str
    reached_limit: bool  # The decoder failed to stop.
    needs_fallback: bool  # The text repeats itself, reached the token limit, or has a low probability.
    is_no_speech: bool


def select_final_text(first: Transcription, fallback: Transcription) -> str:
    """Choose between a segment's two transcriptions. Repetition is real speech unless the decoder failed to stop."""
    if fallback.is_no_speech:
        return ""
    if not fallback.reached_limit:
        return fallback.text
    return REPETITION_PATTERN.sub(r"\1", fallback.text) if first.reached_limit else first.text


class TurnTranscription(NamedTuple):
    text: str
    speaker_embedding: Array  # (MFCC_COUNT,), NaN if the turn has no speech.
    fallback_count: int


class KeysValues(NamedTuple):
    keys: Tensor  # (segments, heads, length, head_dim)
    values: Tensor  # The same shape.

    @classmethod
    def project(cls, attention: Any, states: Tensor) -> KeysValues:
        """Apply the projections of one of Whisper's attention modules to `states`, (segments, length, hidden)."""
        keys = attention.k_proj(states).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
        values = attention.v_proj(states).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
        return cls(keys, values)

    def concatenate(self, other: KeysValues) -> KeysValues:
        """Concatenate along the length. `other` may have one row, which all segments then share."""
        shape = (len(self.keys), -1, -1, -1)
        keys = torch.cat([self.keys, other.keys.expand(shape)], 2)
        values = torch.cat([self.values, other.values.expand(shape)], 2)
        return KeysValues(keys, values)

    def select_rows(self, rows: Tensor) -> KeysValues:
        return KeysValues(self.keys[rows], self.values[rows])


def apply_attention(attention: Any, states: Tensor, keys_values: KeysValues, bias: Tensor | None) -> Tensor:
    """Apply a Whisper attention module to `states`, (segments, length, hidden)."""
    queries = attention.q_proj(states).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
    attention_output = F.scaled_dot_product_attention(queries, *keys_values, attn_mask=bias)
    return attention.out_proj(attention_output.transpose(1, 2).flatten(2))


def apply_feed_forward(layer: Any, states: Tensor) -> Tensor:
    return layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(states))))


class WhisperDecoderCache:
    """Runs Whisper's decoder layers on one batch, and owns their keys and values."""

    def __init__(self, decoder: Any, audio_kv: list[KeysValues], audio_bias: Tensor, max_length: int) -> None:
        self.decoder = decoder
        self.audio_kv = audio_kv  # One per layer.
        self.audio_bias = audio_bias
        self.length = 0  # The tokens that have been fed.
        segment_count, head_count, _, head_dim = audio_kv[0].keys.shape
        self.text_kv = audio_bias.new_empty(len(audio_kv), 2, segment_count, head_count, max_length, head_dim)

    def forward_tokens(self, token_ids: Tensor) -> Tensor:
        """Append the prompt or one later token, (segments, tokens). Return their states, (segments, tokens, hidden)."""
        start = self.length
        self.length += token_ids.shape[1]
        states = self.decoder.embed_tokens(token_ids) + self.decoder.embed_positions.weight[start : self.length]
        causal_bias = None if start else states.new_full((self.length, self.length), -math.inf).triu(1)
        for layer, audio_kv, text_kv in zip(self.decoder.layers, self.audio_kv, self.text_kv, strict=True):
            normed = layer.self_attn_layer_norm(states)
            for stored, new in zip(text_kv, KeysValues.project(layer.self_attn, normed), strict=True):
                stored[:, :, start : self.length] = new
            known_kv = KeysValues(*text_kv[:, :, :, : self.length])
            states += apply_attention(layer.self_attn, normed, known_kv, causal_bias)
            normed = layer.encoder_attn_layer_norm(states)
            states += apply_attention(layer.encoder_attn, normed, audio_kv, self.audio_bias)
            states += apply_feed_forward(layer, states)
        return self.decoder.layer_norm(states)

    def keep_rows(self, rows: Tensor) -> None:
        self.audio_kv = [layer_kv.select_rows(rows) for layer_kv in self.audio_kv]
        self.text_kv = self.text_kv[:, :, rows]
        self.audio_bias = self.audio_bias[rows]


class Whisper:
    """Greedy English transcription of short segments, on the weights of a transformers Whisper model."""

    def __init__(self, model: Any, tokenizer: Any, runtime: Runtime, config: TranscriptionConfig) -> None:
        from transformers import WhisperFeatureExtractor

        self.base_model = model
        self.model = quantize_linear_layers(model) if config.asr_int8 and is_int8_faster(runtime) else model
        self.tokenizer = tokenizer
        self.runtime = runtime
        self.config = config
        mel_filters = WhisperFeatureExtractor(feature_size=model.config.num_mel_bins).mel_filters
        self.mel_filters = torch.tensor(mel_filters.T, dtype=torch.float32, device=runtime.device)
        generation = model.generation_config
        self.prompt_ids = [generation.decoder_start_token_id, generation.no_timestamps_token_id]
        if getattr(generation, "is_multilingual", False):
            self.prompt_ids[1:1] = [generation.lang_to_id["<|en|>"], generation.task_to_id["transcribe"]]
        self.end_id = tokenizer.eos_token_id
        self.no_speech_id = generation.no_timestamps_token_id - 1  # <|nospeech|> precedes it in every vocabulary.
        self.suppress_bias = torch.zeros(model.config.vocab_size, device=runtime.device)
        self.suppress_bias[generation.suppress_tokens or []] = -math.inf
        self.suppress_bias[self.end_id + 1 :] = -math.inf  # Special tokens and timestamps.
        self._silence_states: dict[torch.dtype, list[Tensor]] = {}

    def get_silence_states(self) -> list[Tensor]:
        """Return a silent window's subsampled states: the input of each encoder attention, then the encoder output."""
        dtype = self.model.dtype
        if dtype not in self._silence_states:
            silence = self.mel_filters.new_full((1, len(self.mel_filters), 2 * WINDOW_FRAMES), SILENCE_LOG_MEL)
            frames = slice(SILENCE_START_FRAME, None, self.config.silence_stride)
            silence_states = [states[:, frames].clone() for states in self.iter_encoder_states(silence)]
            require_finite("silence_states", torch.stack(silence_states).float().cpu().numpy())  # Never cache NaN.
            self._silence_states[dtype] = silence_states
        return self._silence_states[dtype]

    def get_output_stride(self, frame_count: int) -> int:
        """Return the frames in each state of the encoder's output, for an input of `frame_count` frames."""
        is_merged = frame_count < WINDOW_FRAMES and self.config.frame_merge_layer < self.model.config.encoder_layers
        return 2 if is_merged else 1

    def build_attention_bias(self, state_counts: Sequence[int], stride: int) -> Tensor:
        """Return the bias over segments' states and then the silence states: (segments, 1, 1, keys).

        It hides the padding, and the silence states at times that the segment itself covers. Adding the log of its
        stride makes each other state count as much as the frames that it replaces.
        """
        silence_stride = self.config.silence_stride
        ends = np.array(state_counts)[:, None]
        segment_bias = np.where(np.arange(max(state_counts)) < ends, math.log(stride), -np.inf)
        is_covered = np.arange(SILENCE_START_FRAME, WINDOW_FRAMES, silence_stride) < stride * ends
        silence_bias = np.where(is_covered, -np.inf, math.log(silence_stride))
        bias = copy_to_device(np.hstack([segment_bias, silence_bias]), self.runtime.device)
        return bias.to(self.model.dtype)[:, None, None]

    def compute_features(self, segments: Sequence[Array], frame_count: int) -> Tensor:
        """Return the log-mel features of `segments`, each zero-padded to `frame_count` frames."""
        padded = np.zeros((len(segments), frame_count * SAMPLES_PER_FRAME), np.float32)
        for row, segment in zip(padded, segments, strict=True):
            row[: len(segment)] = segment
        return compute_log_mel(copy_to_device(padded, self.runtime.device), self.mel_filters)

    def iter_encoder_states(self, log_mel: Tensor) -> Iterator[Tensor]:
        """Run the encoder's layers, whose own `forward` requires 30 s. Yield each attention input, then the output."""
        encoder = self.model.model.encoder
        states = F.gelu(encoder.conv1(log_mel.to(self.model.dtype)))
        states = F.gelu(encoder.conv2(states)).mT  # (segments, frames, hidden)
        frame_count = states.shape[1]
        states = states.contiguous() + encoder.embed_positions.weight[:frame_count]
        is_shortened = frame_count < WINDOW_FRAMES
        bias = self.build_attention_bias([frame_count], stride=1) if is_shortened else None
        silence_states = self.get_silence_states() if is_shortened else []
        for index, layer in enumerate(encoder.layers):
            if is_shortened and index == self.config.frame_merge_layer:
                states = states.unflatten(1, (-1, 2)).mean(2)
                bias = self.build_attention_bias([frame_count // 2], stride=2)
            normed = layer.self_attn_layer_norm(states)
            yield normed
            keys_values = KeysValues.project(layer.self_attn, normed)
            if is_shortened:
                keys_values = keys_values.concatenate(KeysValues.project(layer.self_attn, silence_states[index]))
            states = states + apply_attention(layer.self_attn, normed, keys_values, bias)
            states = states + apply_feed_forward(layer, states)
        yield encoder.layer_norm(states)

    def encode(self, log_mel: Tensor) -> Tensor:
        """Return the encoder output, (segments, states, hidden), without keeping the earlier states in memory."""
        return deque(self.iter_encoder_states(log_mel), maxlen=1)[0]

    def create_decoder_cache(
        self, encoded: list[Tensor], stride: int, max_length: int, budget: Budget
    ) -> WhisperDecoderCache:
        """Project the encoder output of each segment, (states, hidden), for each cross-attention."""
        decoder = self.model.model.decoder
        audio_states = torch.nn.utils.rnn.pad_sequence(encoded, batch_first=True)
        silence_states = self.get_silence_states()[-1]
        audio_kv = []
        for layer in decoder.layers:
            budget.check_deadline()
            silence_kv = KeysValues.project(layer.encoder_attn, silence_states)
            audio_kv.append(KeysValues.project(layer.encoder_attn, audio_states).concatenate(silence_kv))
        audio_bias = self.build_attention_bias([len(states) for states in encoded], stride)
        return WhisperDecoderCache(decoder, audio_kv, audio_bias, max_length)

    def decode(
        self, encoded: list[Tensor], stride: int, token_limits: list[int], budget: Budget
    ) -> list[Transcription]:
        """Decode a batch greedily. Segment i stops at the end token or after `token_limits[i]` tokens."""
        device = self.runtime.device
        cache = self.create_decoder_cache(encoded, stride, len(self.prompt_ids) + max(token_limits), budget)
        limits = copy_to_device(token_limits, device)
        output_ids = torch.full((len(encoded), max(token_limits)), self.end_id, device=device)
        sum_log_probs = torch.zeros(len(encoded), device=device)
        # These three have one row per segment that is still in the cache.
        active_rows = torch.arange(len(encoded), device=device)
        is_finished = torch.zeros(len(encoded), dtype=torch.bool, device=device)
        input_ids = copy_to_device(self.prompt_ids, device).expand(len(encoded), -1)
        # nonzero() synchronizes with a GPU, so finished rows are looked for only every sync_interval steps.
        sync_interval = max(2, int(self.runtime.batch_scale) // 2)
        for step in range(max(token_limits)):
            budget.check_deadline()
            states = cache.forward_tokens(input_ids)
            logits = self.model.proj_out(states[:, -1]).float() + self.suppress_bias  # (active rows, vocabulary)
            if step == 0:
                no_speech_probs = self.model.proj_out(states[:, 0]).float().softmax(1)[:, self.no_speech_id]
                logits[:, self.end_id] = -math.inf
            log_probs, next_ids = logits.log_softmax(1).max(1)
            output_ids[active_rows, step] = next_ids.masked_fill(is_finished, self.end_id)
            sum_log_probs[active_rows] += log_probs.masked_fill(is_finished, 0)
            is_finished |= (next_ids == self.end_id) | (limits[active_rows] <= step + 1)
            input_ids = next_ids[:, None]
            if (step + 1) % sync_interval:
                continue
            unfinished = (~is_finished).nonzero()[:, 0]
            if not len(unfinished):
                break
            if len(unfinished) <= 0.6 * len(active_rows):  # Dropping rows copies the cache, so it is done rarely.
                active_rows = active_rows[unfinished]
                is_finished = is_finished[unfinished]
                input_ids = input_ids[unfinished]
                cache.keep_rows(unfinished)
        rows = zip(
            output_ids.cpu().tolist(),
            token_limits,
            require_finite("sum_log_probs", sum_log_probs.cpu().numpy()),
            no_speech_probs.cpu().tolist(),
            strict=True,
        )
        return [self.build_transcription(*row) for row in rows]

    def build_transcription(
        self, output_ids: list[int], token_limit: int, sum_log_prob: float, no_speech_prob: float
    ) -> Transcription:
        """Convert one segment's tokens to text, and apply the quality thresholds of the config."""
        config = self.config
        token_ids = [token_id for token_id in output_ids if token_id != self.end_id]
        text = self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
        avg_log_prob = float(sum_log_prob) / (len(token_ids) + 1)
        reached_limit = len(token_ids) == token_limit
        is_repetitive = bool(REPETITION_PATTERN.search(text))
        return Transcription(
            text,
            reached_limit=reached_limit,
            needs_fallback=reached_limit or is_repetitive or avg_log_prob < config.min_avg_log_prob,
            is_no_speech=no_speech_prob > config.no_speech_threshold and avg_log_prob < config.no_speech_max_log_prob,
        )

    def transcribe_segments(
        self, segments: Sequence[Array], frame_counts: list[int], budget: Budget
    ) -> tuple[list[Transcription], Array]:
        """Return the transcription and the speaker embedding of each segment, padded to its entry of `frame_counts`."""
        batch_frames = self.runtime.scale_batch_size(self.config.asr_batch_frames)
        transcriptions: dict[int, Transcription] = {}
        speaker_embeddings = self.mel_filters.new_zeros(len(segments), MFCC_COUNT)
        pending = sorted(range(len(segments)), key=frame_counts.__getitem__, reverse=True)
        while pending:
            stride = self.get_output_stride(frame_counts[pending[0]])
            key_count = frame_counts[pending[0]] // stride + WINDOW_FRAMES // self.config.silence_stride
            batch = pending[: max(1, batch_frames // key_count)]
            pending = pending[len(batch) :]
            encoded: list[Tensor] = []
            for frame_count, same_length in groupby(batch, key=frame_counts.__getitem__):
                # The encoder's activations are larger than the decoder's cache, so its batches are smaller.
                for indices in batched(same_length, max(1, batch_frames // 4 // frame_count)):
                    budget.check_deadline()
                    log_mel = self.compute_features([segments[index] for index in indices], frame_count)
                    rows = copy_to_device(indices, self.runtime.device)
                    speaker_embeddings[rows] = compute_speaker_embeddings(log_mel)
                    encoded.extend(self.encode(log_mel))
            # One token per 6 frames is 8 per second, which is more than anyone speaks.
            token_limits = [12 + len(segments[index]) // SAMPLES_PER_FRAME // 6 for index in batch]
            transcriptions.update(zip(batch, self.decode(encoded, stride, token_limits, budget), strict=True))
        return [transcriptions[index] for index in range(len(segments))], speaker_embeddings.cpu().numpy()

    def get_padded_frame_count(self, segment: Array) -> int:
        frame_count = len(segment) / SAMPLES_PER_FRAME + self.config.padding_frames
        bucket_count = min(math.ceil(frame_count / LENGTH_BUCKET_FRAMES), WINDOW_FRAMES // LENGTH_BUCKET_FRAMES - 1)
        return bucket_count * LENGTH_BUCKET_FRAMES

    def transcribe_turns(self, turns: Sequence[list[Array]], budget: Budget) -> list[TurnTranscription]:
        """Transcribe turns, each given as its segments from `segment_speech`."""
        cast_model(self.model, self.runtime.dtype)
        segments = [segment for turn in turns for segment in turn]
        with torch.inference_mode():
            frame_counts = [self.get_padded_frame_count(segment) for segment in segments]
            results, speaker_embeddings = self.transcribe_segments(segments, frame_counts, budget)
            retried = [index for index, result in enumerate(results) if result.needs_fallback or result.is_no_speech]
            retried_segments = [segments[index] for index in retried]
            fallback_results, _ = self.transcribe_segments(retried_segments, [WINDOW_FRAMES] * len(retried), budget)
        texts = [result.text for result in results]
        for index, result in zip(retried, fallback_results, strict=True):
            texts[index] = select_final_text(results[index], result)

        transcriptions = []
        for start, end in pairwise(np.cumsum([0, *map(len, turns)])):
            spoken = [index for index in range(start, end) if texts[index]]
            speaker_embedding = np.full(MFCC_COUNT, np.nan)
            if spoken:
                durations = [len(segments[index]) for index in spoken]
                speaker_embedding = np.average(speaker_embeddings[spoken], axis=0, weights=durations)
            text = " ".join(texts[index] for index in spoken)
            fallback_count = len([index for index in retried if start <= index < end])
            transcriptions.append(TurnTranscription(text, speaker_embedding, fallback_count))
        return transcriptions


# ======================================================================================================================
# 11. Dialogue transcription
#
# Gives each dialogue its Transcript. Threads read and segment the next dialogues' audio while Whisper runs. A file
# that is unreadable, silent or blocked gives a turn without text and a named problem; it never fails the dialogue.
# ======================================================================================================================

MAX_READER_THREADS = 4  # They compete for the interpreter lock with the thread that launches kernels.


class LoadedTurn(NamedTuple):
    segments: list[Array]
    problem: str = ""  # A message without its subject, the file name.


def load_turn(source: AudioSource | None, config: TranscriptionConfig) -> LoadedTurn:
    """Read and segment one turn's audio."""
    if source is None:
        return LoadedTurn([])
    try:
        samples = read_audio(source)
    except (OSError, RuntimeError, ValueError) as error:
        return LoadedTurn([], f"is unreadable ({format_error(error)}); ordered without a transcript")
    segments = segment_speech(samples)
    limit = config.max_turn_segments
    if not limit or len(segments) <= limit:
        return LoadedTurn(segments)
    # The language model reads only a turn's two ends, so the rest would take time from other dialogues with no gain.
    kept = segments[: (limit + 1) // 2] + segments[len(segments) - limit // 2 :]
    return LoadedTurn(kept, f"has more than max_turn_segments={limit} segments, so only its two ends are transcribed")


class DaemonThreadPool:
    """A pool of daemon threads. ThreadPoolExecutor joins its threads at exit, so one hung read would hang the exit."""

    def __init__(self, max_threads: int) -> None:
        self.max_threads = max_threads
        self._thread_count = 0
        self._tasks: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()

    def submit[T](self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.append(partial(fulfill_future, future, work))
        self._start_thread_if_allowed()
        return future

    def replace_blocked_thread(self) -> None:
        """Allow one more thread, because one is stuck in a call that may never return."""
        self.max_threads += 1
        self._start_thread_if_allowed()

    def _start_thread_if_allowed(self) -> None:
        with self._lock:
            if self._thread_count < self.max_threads:
                self._thread_count += 1
                threading.Thread(target=self._run_tasks, daemon=True).start()

    def _run_tasks(self) -> None:
        """Run tasks until none is left. The thread then ends, so the pool needs no shutdown."""
        while True:
            with self._lock:
                if not self._tasks:
                    self._thread_count -= 1
                    return
                task = self._tasks.popleft()
            task()


def build_transcript(
    dialogue: Dialogue,
    loaded_turns: Sequence[LoadedTurn],
    transcriptions: Sequence[TurnTranscription],
    config: TranscriptionConfig,
) -> Transcript:
    """Combine the results for one dialogue's turns, and assign the speakers."""
    texts = tuple(transcription.text for transcription in transcriptions)
    if dialogue.given_speakers:
        transcript = Transcript.from_labels(texts, dialogue.given_speakers)
    else:
        speaker_embeddings = np.stack([transcription.speaker_embedding for transcription in transcriptions])
        log_odds = estimate_speaker_log_odds(speaker_embeddings, dialogue.prefix)
        speakers = tuple("A" if is_a else "B" for is_a in assign_likely_speakers(log_odds, dialogue.prefix, config))
        transcript = Transcript(texts, speakers, tuple(log_odds.tolist()))
    problems = []
    for chunk, source in enumerate(dialogue.audio):
        if source is not None and (loaded_turns[chunk].problem or not texts[chunk]):
            name = source.name if isinstance(source, Path) else f"turn {chunk}"
            problems.append(
                f"{name} {loaded_turns[chunk].problem or 'contains no speech; ordered without a transcript'}"
            )
    fallback_count = sum(transcription.fallback_count for transcription in transcriptions)
    return replace(transcript, problems=tuple(problems), fallback_count=fallback_count)


class DialogueTranscriber:
    """Transcribes batches of dialogues, and holds the audio that has been read ahead for later batches."""

    def __init__(self, config: TranscriptionConfig, budget: Budget) -> None:
        self.config = config
        self.budget = budget
        self.readers = DaemonThreadPool(min(MAX_READER_THREADS, os.cpu_count() or 1))
        self.prefetched: dict[Dialogue, list[Future[LoadedTurn]]] = {}

    def prefetch_audio(self, dialogues: Iterable[Dialogue]) -> None:
        for dialogue in dialogues:
            if dialogue.needs_transcription and dialogue not in self.prefetched:
                tasks = [partial(load_turn, source, self.config) for source in dialogue.audio]
                self.prefetched[dialogue] = [self.readers.submit(task) for task in tasks]

    def close(self) -> None:
        """Cancel the reads that no batch has used."""
        for futures in list(self.prefetched.values()):
            for future in futures:
                future.cancel()

    def wait_for_turn(self, future: Future[LoadedTurn]) -> LoadedTurn:
        timeout_seconds = self.config.read_timeout_seconds
        for _ in range(math.ceil(timeout_seconds / POLL_INTERVAL_SECONDS)):
            self.budget.check_deadline()
            if wait([future], POLL_INTERVAL_SECONDS).done:
                return future.result()
        self.readers.replace_blocked_thread()
        return LoadedTurn([], f"was not read in read_timeout_seconds={timeout_seconds:g}; ordered without a transcript")

    def transcribe_dialogues(self, whisper: Whisper, dialogues: Sequence[Dialogue]) -> list[Transcript]:
        """Return the transcript of each dialogue. All their turns share Whisper's batches."""
        self.prefetch_audio(dialogues)
        futures = [future for dialogue in dialogues for future in self.prefetched.pop(dialogue)]
        loaded_turns = [self.wait_for_turn(future) for future in futures]
        transcriptions = whisper.transcribe_turns([turn.segments for turn in loaded_turns], self.budget)
        boundaries = np.cumsum([0, *(dialogue.turn_count for dialogue in dialogues)])
        return [
            build_transcript(dialogue, loaded_turns[start:end], transcriptions[start:end], self.config)
            for dialogue, (start, end) in zip(dialogues, pairwise(boundaries), strict=True)
        ]


# ======================================================================================================================
# 12. Order inference
#
# Arrays only. An order is a path through *states*. A state is one turn with one speaker, so a turn with an ambiguous
# voice has two states, and a path visits exactly one state of each turn. The probability of a path is proportional to
# exp(sum of its potentials). Here "turn" means an index into the dialogue's unordered chunks.
# ======================================================================================================================

MAX_EXACT_TURNS = 18  # Up to this many turns, which covers the contest, inference keeps every subset of turns.
MAX_SUBSETS_PER_SIZE = 2_000  # Kept in longer dialogues, which would have billions.
MIN_POTENTIAL = -60.0  # A product of several exp(MIN_POTENTIAL) still fits float64.
PREFIX_STATE = -1  # The row of `transition` for the last turn of the prefix.


@dataclass(frozen=True)
class ChainPotentials:
    """The log-potentials of a path. A transition of -inf is forbidden."""

    state_turns: Array  # (states,) The turn of each state.
    transition: Array  # (states + 1, states) The column immediately follows the row.
    final: Array  # (states,) The path ends with this state.
    position: Array  # (turns, states) The column is at the row's position in the path.

    def score_paths(self, paths: Array) -> Array:
        """Return the sum of the potentials of each path: (paths, turns) -> (paths,)."""
        previous = np.pad(paths[:, :-1], ((0, 0), (1, 0)), constant_values=PREFIX_STATE)
        step_scores = self.transition[previous, paths] + self.position[np.arange(paths.shape[1]), paths]
        return step_scores.sum(1) + self.final[paths[:, -1]]


class Marginals(NamedTuple):
    precedence: Array  # (turns, turns) The probability that the row comes anywhere before the column.
    state: Array  # (states,) The probability that the path visits each state.


class LatticeEdges(NamedTuple):
    """The ways to add one turn to the subsets of one size. Each field has one entry per edge."""

    source: Array  # The index of the subset before the step.
    state: Array  # The state that the step visits.
    target: Array  # The index of the subset after the step.
    weight: Array  # The total weight of the partial paths that end with this step.


def exponentiate_potentials(potentials: Array) -> Array:
    """Return exp(potentials), with a floor so that an allowed transition never underflows to a forbidden one."""
    return np.exp(np.maximum(potentials, MIN_POTENTIAL)) * np.isfinite(potentials)


class Lattice:
    """The forward-backward algorithm over (subset of turns visited, last state), which sums over all paths.

    Subsets are bit masks, and only reachable ones are listed. Strict alternation reaches few, so it is the fast case.
    Weights are rescaled at each depth to avoid underflow.
    """

    def __init__(self, potentials: ChainPotentials) -> None:
        self.turn_count = int(potentials.state_turns.max()) + 1
        self.state_bits = 1 << potentials.state_turns.astype(np.int64)  # (states,)
        self._is_state_of_turn = potentials.state_turns[:, None] == np.arange(self.turn_count)  # (states, turns)
        # Every path enters each turn once, so subtracting a turn's best transition changes no probability.
        best_transitions = potentials.transition.max(0)[:, None]
        self._turn_offsets = np.where(self._is_state_of_turn, best_transitions, -np.inf).max(0)  # (turns,)
        self._transition = exponentiate_potentials(potentials.transition - self._turn_offsets[potentials.state_turns])
        self._position = np.exp(potentials.position)
        self._final = exponentiate_potentials(potentials.final - potentials.final.max())[None]  # (1, states)
        self._subsets = [np.zeros(1, np.int64)]  # By depth: the sorted subsets of that many turns.
        self._backward = {self.turn_count: self._final}  # By depth: (subsets, states), the weight of all completions.

        edges, log_weight = self._run_forward()
        self.log_partition = log_weight + self._turn_offsets.sum() + potentials.final.max()
        self.marginals = self._run_backward(edges)

    def _run_forward(self) -> tuple[list[LatticeEdges], float]:
        """List the subsets at each depth. Return the edges at each depth, and the log of the weight of all paths."""
        edges_by_depth = []
        log_scale = 0.0
        outgoing = self._transition[[PREFIX_STATE]]  # (subsets, states) The weight of a subset followed by a state.
        for depth in range(self.turn_count):
            is_unvisited = (self._subsets[depth][:, None] & self.state_bits) == 0
            source, state = np.nonzero(is_unvisited & (outgoing > 0))
            weight = outgoing[source, state] * self._position[depth, state]
            subsets, target = np.unique(self._subsets[depth][source] | self.state_bits[state], return_inverse=True)
            if self.turn_count > MAX_EXACT_TURNS and len(subsets) > MAX_SUBSETS_PER_SIZE:
                top_subsets = np.argsort(-np.bincount(target, weight))[:MAX_SUBSETS_PER_SIZE]
                is_kept = np.isin(target, top_subsets)
                source = source[is_kept]
                state = state[is_kept]
                weight = weight[is_kept]
                subsets, target = np.unique(subsets[target[is_kept]], return_inverse=True)
            forward = np.zeros((len(subsets), len(self.state_bits)))  # (subsets, last state)
            forward[target, state] = weight / weight.max()
            outgoing = forward @ self._transition[:-1]
            log_scale += math.log(weight.max())
            self._subsets.append(subsets)
            edges_by_depth.append(LatticeEdges(source, state, target, weight))
        return edges_by_depth, log_scale + math.log((forward * self._final).sum())

    def _run_backward(self, edges_by_depth: list[LatticeEdges]) -> Marginals:
        """Fill in the backward weights. An edge's probability is proportional to its weight times theirs."""
        state_count = len(self.state_bits)
        turn_before_state = np.zeros((self.turn_count, state_count))
        state_probs = np.zeros(state_count)
        for depth in reversed(range(self.turn_count)):
            source, state, target, weight = edges_by_depth.pop()
            completion_weight = self._backward[depth + 1][target, state]
            edge_probs = np.zeros((len(self._subsets[depth]), state_count))
            edge_probs[source, state] = weight * completion_weight
            edge_probs /= edge_probs.sum()
            turn_before_state += self._unpack_subsets(self._subsets[depth]).T @ edge_probs
            state_probs += edge_probs.sum(0)
            continuation = np.zeros(edge_probs.shape)  # (subsets, next state)
            continuation[source, state] = completion_weight * self._position[depth, state]
            self._backward[depth] = continuation / continuation.max() @ self._transition[:-1].T
        return Marginals(turn_before_state @ self._is_state_of_turn, state_probs)

    def _unpack_subsets(self, subsets: Array) -> Array:
        """Convert bit masks to rows of 0 and 1: (subsets,) -> (subsets, turns)."""
        return ((subsets[:, None] >> np.arange(self.turn_count)) & 1).astype(float)

    def get_backward_log_prob(self, depth: int, subsets: Array, last_states: Array) -> Array:
        """Return the log-weight of all completions of partial paths of `depth` turns, up to one constant per depth."""
        known_subsets = self._subsets[depth]
        rows = np.searchsorted(known_subsets, subsets).clip(max=len(known_subsets) - 1)
        with np.errstate(divide="ignore"):  # A subset that is not listed gets -inf.
            log_weights = np.log(self._backward[depth][rows, last_states] * (known_subsets[rows] == subsets))
        return log_weights + (1 - self._unpack_subsets(subsets)) @ self._turn_offsets


def compute_path_marginals(paths: Array, scores: Array, state_turns: Array) -> Marginals:
    """Return the marginals of the distribution softmax(scores) over `paths`, (paths, turns)."""
    probs = np.exp(scores - scores.max())
    probs /= probs.sum()
    positions = state_turns[paths].argsort(1)  # (paths, turns)
    precedence = np.tensordot(probs, positions[:, :, None] < positions[:, None, :], 1)
    state_probs = np.bincount(paths.ravel(), probs.repeat(paths.shape[1]), len(state_turns))
    return Marginals(precedence, state_probs)


def decode_mbr_order(precedence: Array) -> list[int]:
    """Return a minimum Bayes risk order: one with the most correct pairs in expectation, which is the metric.

    Sort by expected position, then move single turns while that improves the expectation. The optimum is local.
    """
    order = np.argsort(precedence.sum(0), kind="stable").tolist()
    margins = precedence - precedence.T
    while True:
        cumulative = np.pad(margins[np.ix_(order, order)].cumsum(1), ((0, 0), (1, 0)))  # (turns, turns + 1)
        gains = cumulative.diagonal()[:, None] - cumulative  # From moving the row's turn to just before the column.
        source, destination = divmod(int(gains.argmax()), len(order) + 1)
        if gains[source, destination] < 1e-9:
            return order
        order.insert(destination - (destination > source), order.pop(source))


# ======================================================================================================================
# 13. Language-model scoring
#
# Computes log P(tokens | context) for many requests whose texts share prefixes. The requests of one call form a trie.
# Each trie node is fed once, in one flat row without padding, and its keys and values go to a *slot* of the KV cache.
# A custom attention function lets each token attend to the slots on its own path only.
#
# An algorithm that needs several rounds of scores is a *job*: a generator that yields requests and receives the
# resulting contexts. `run_jobs` advances many jobs together, so that one forward pass serves many dialogues.
# ======================================================================================================================

TILE_TOKENS = 16  # Queries that attend as one batch entry. About one turn, so little of a tile is padding.
ATTENTION_NAME = "kernel_lib_tiles"  # Registered with transformers.


class Context(NamedTuple):
    """A scored text that can be continued. Its last token is fed only when it is continued."""

    slots: Array  # (tokens - 1,) The cache slot of each token but the last.
    last_token: int
    log_prob: float  # Summed over the tokens that were scored.
    cache: KVCache | None = None
    cache_version: int = 0


class Request(NamedTuple):
    context: Context
    tokens: list[int]  # At least one.
    is_scored: bool = True  # False for a prompt, whose tokens need no logits.

    @classmethod
    def from_start(cls, tokens: list[int], is_scored: bool = True) -> Request:
        """Request a text without a context. Its first token has no log-probability."""
        return cls(Context(np.zeros(0, np.int64), tokens[0], 0.0), tokens[1:], is_scored)


type Job[T] = Generator[list[Request], list[Context], T]


class KVCache:
    """Owns one scorer's keys and values. Each scoring call may reuse the slots of contexts that it does not continue.

    A slot records the version, that is the call, that last wrote it. A context with a reused slot is therefore
    refused, and never scored against another text's keys.
    """

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self.version = 0
        self._slot_versions = np.zeros(0, np.int64)
        self._tensors: dict[Any, Tensor] = {}  # By attention module: (slots, 2, kv_heads, head_dim).

    def list_free_slots(self, contexts: Iterable[Context], count: int) -> Array:
        """Return at least `count` slots that none of `contexts` uses, lowest first."""
        distinct_contexts = {id(context): context for context in contexts}.values()
        for context in distinct_contexts:
            if len(context.slots) and (
                context.cache is not self or self._slot_versions[context.slots].max() > context.cache_version
            ):
                raise ValueError("The context is stale: it is from another KVCache, or a later call reused its slots.")
        used_slots = np.unique(np.concatenate([context.slots for context in distinct_contexts]))
        return np.setdiff1d(np.arange(len(used_slots) + count), used_slots, assume_unique=True)

    def claim_slots(self, slots: Array) -> None:
        """Start a new version that will write the ascending `slots`."""
        self.version += 1
        required_count = slots[-1] + 1
        if required_count > len(self._slot_versions):  # The extra quarter makes growth, which copies, less frequent.
            self._slot_versions = np.pad(self._slot_versions, (0, required_count * 5 // 4 - len(self._slot_versions)))
        self._slot_versions[slots] = self.version

    def write(self, layer: Any, slots: Tensor, keys_values: Tensor) -> Tensor:
        """Store `keys_values` of one attention module at `slots`. Return that module's whole cache."""
        stored = self._tensors.get(layer, keys_values[:0])
        if len(stored) < len(self._slot_versions):
            grown = keys_values.new_empty(len(self._slot_versions), *keys_values.shape[1:])
            grown[: len(stored)] = stored
            self._tensors[layer] = grown
        return self._tensors[layer].index_copy_(0, slots, keys_values)


class Tile(NamedTuple):
    """Up to TILE_TOKENS consecutive new tokens of one text."""

    path: Array  # The slots of the text, from its start to the tile's last token.
    new_token_count: int


@dataclass
class AttentionMetadata:
    """Maps one forward pass's flat row of tokens to tiles and to the cache."""

    cache: KVCache
    token_slots: Tensor  # (tokens,) Where each new token is stored.
    query_indices: Tensor  # (tiles, TILE_TOKENS) Indices into the tokens. A short tile repeats its last.
    key_slots: Tensor  # (tiles, max path length)
    output_indices: Tensor  # (tokens,) Indices into the flattened tiles, which skip the padding.
    bias: Tensor  # (tiles, 1, TILE_TOKENS, max path length) Additive and causal.
    call_count: int = 0  # Shows whether every layer used this attention function.


def attend_in_tiles(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, metadata: AttentionMetadata, **options: Any
) -> tuple[Tensor, None]:
    """A transformers attention function. Its inputs are (1, heads or kv_heads, tokens, head_dim)."""
    if options.get("softcap"):
        raise NotImplementedError("attention soft-capping is not supported")
    head_count, token_count, head_dim = query.shape[1:]
    kv_head_count = key.shape[1]
    tile_count = len(metadata.key_slots)
    new_kv = torch.stack([key[0], value[0]]).permute(2, 0, 1, 3)  # (tokens, 2, kv_heads, head_dim)
    cached_kv = metadata.cache.write(layer, metadata.token_slots, new_kv)
    path_kv = cached_kv.index_select(0, metadata.key_slots.ravel()).view(tile_count, -1, 2, kv_head_count, head_dim)
    path_kv = path_kv.permute(2, 0, 3, 1, 4)  # (2, tiles, kv_heads, path length, head_dim)

    # Heads that share keys become extra queries, which avoids copying the keys for each head.
    queries = query[0].transpose(0, 1).index_select(0, metadata.query_indices.ravel())
    queries = queries.view(tile_count, TILE_TOKENS, kv_head_count, -1, head_dim)
    queries = queries.permute(0, 2, 3, 1, 4).flatten(2, 3)  # (tiles, kv_heads, group size * TILE_TOKENS, head_dim)
    if metadata.bias.shape[2] != queries.shape[2]:
        metadata.bias = metadata.bias.repeat(1, 1, head_count // kv_head_count, 1)

    # The scores are in float32, because Qwen's overflow float16.
    scaling = options.get("scaling") or head_dim**-0.5
    scores = (queries.float() * scaling) @ path_kv[0].float().mT
    attention_output = scores.add_(metadata.bias).softmax(3).to(value.dtype) @ path_kv[1]
    attention_output = (
        attention_output.unflatten(2, (-1, TILE_TOKENS)).permute(0, 3, 1, 2, 4).reshape(-1, head_count, head_dim)
    )
    metadata.call_count += 1
    return attention_output.index_select(0, metadata.output_indices).view(1, token_count, head_count, head_dim), None


class TokenTrie(NamedTuple):
    """The distinct tokens that a list of requests has to feed. Node i is stored in free slot i."""

    tokens: list[int]  # By node. A node comes after its parent.
    tiles: list[Tile]  # They cover the nodes in order.
    paths: list[Array]  # By request: the slots of its text.
    targets: Array  # (scored tokens, 3): the request, the node that predicts the token, and the token.


def build_token_trie(requests: Sequence[Request], free_slots: Array) -> TokenTrie:
    tokens: list[int] = []
    children: dict[tuple[int, int], int] = {}  # (parent, token) -> node
    tiles = []
    paths = []
    targets = []
    for request_index, (context, continuation, is_scored) in enumerate(requests):
        # Negative parents are roots: -1 is the empty text, and -2 - s is the cached text that ends at slot s.
        node = -2 - int(context.slots[-1]) if len(context.slots) else -1
        nodes = []
        known_count = len(tokens)
        for token in (context.last_token, *continuation[:-1]):
            node = children.setdefault((node, token), len(tokens))
            if node == len(tokens):
                tokens.append(token)
            nodes.append(node)
        path = np.concatenate([context.slots, free_slots[nodes]])
        paths.append(path)
        new_token_count = len(tokens) - known_count
        for start in range(len(path) - new_token_count, len(path), TILE_TOKENS):
            tiles.append(Tile(path[: start + TILE_TOKENS], min(TILE_TOKENS, len(path) - start)))
        if is_scored:
            targets += [(request_index, node, token) for node, token in zip(nodes, continuation, strict=True)]
    return TokenTrie(tokens, tiles, paths, np.array(targets, np.int64).reshape(-1, 3))


class Scorer:
    """Scores requests with a transformers causal language model, whose attention function it replaces."""

    def __init__(self, model: Any, tokenizer: Any, runtime: Runtime) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(ATTENTION_NAME, attend_in_tiles)
        model.set_attn_implementation(ATTENTION_NAME)
        self.model = model
        self.tokenizer = tokenizer
        self.runtime = runtime
        self.fed_token_count = 0  # This and scoring_seconds only measure speed. No score depends on them.
        self.scoring_seconds = 0.0

    @property
    def max_text_tokens(self) -> int:
        """The longest text that is scored exactly. Within a sliding window, attention needs no extra mask."""
        position_count = getattr(self.model.config, "max_position_embeddings", None) or 2_048
        return min(position_count, getattr(self.model.config, "sliding_window", None) or position_count)

    def quantize(self) -> Scorer:
        """Return a copy that multiplies in int8. Its scores are noisier, so they serve only for a first answer."""
        return Scorer(quantize_linear_layers(self.model), self.tokenizer, self.runtime)

    def forward_tokens(self, tokens: list[int], slots: Array, tiles: list[Tile], cache: KVCache) -> Tensor:
        """Feed `tokens`, which `tiles` cover, and store them at `slots`. Return their states, (tokens, hidden)."""
        path_lengths = np.array([len(tile.path) for tile in tiles])
        new_counts = np.array([tile.new_token_count for tile in tiles])
        key_count = math.ceil(path_lengths.max() / TILE_TOKENS) * TILE_TOKENS  # Rounded, so that shapes recur.
        key_slots = np.empty((len(tiles), key_count), np.int64)
        for row, tile in zip(key_slots, tiles, strict=True):
            row[: len(tile.path)] = tile.path
            row[len(tile.path) :] = tile.path[0]  # Padding is masked, but an unwritten slot could contain NaN.
        offsets = np.minimum(np.arange(TILE_TOKENS), new_counts[:, None] - 1)  # (tiles, TILE_TOKENS)

        to_device = partial(copy_to_device, device=self.runtime.device)
        positions = to_device((path_lengths - new_counts)[:, None] + offsets)  # (tiles, TILE_TOKENS)
        is_future = torch.arange(key_count, device=positions.device) > positions[:, None, :, None]
        metadata = AttentionMetadata(
            cache,
            token_slots=to_device(slots),
            query_indices=to_device((new_counts.cumsum() - new_counts)[:, None] + offsets),
            key_slots=to_device(key_slots),
            output_indices=to_device(np.flatnonzero(np.arange(TILE_TOKENS) < new_counts[:, None])),
            bias=torch.zeros_like(is_future, dtype=self.runtime.dtype).masked_fill_(is_future, -math.inf),
        )
        position_ids = positions.ravel()[metadata.output_indices]
        output = self.model.base_model(
            input_ids=to_device(tokens)[None], position_ids=position_ids[None], use_cache=False, metadata=metadata
        )
        if metadata.call_count != self.model.config.num_hidden_layers:
            raise NotImplementedError("not every layer uses transformers' attention interface")
        return output.last_hidden_state[0]

    def compute_token_log_probs(
        self, states: Tensor, nodes: Array, tokens: Array, max_rows: int, budget: Budget
    ) -> Tensor:
        """Return log P(tokens[i] | states[nodes[i]]). Logits are large, so only `max_rows` rows exist at a time."""
        to_device = partial(copy_to_device, device=self.runtime.device)
        distinct_nodes, rows = np.unique(nodes, return_inverse=True)
        log_probs = torch.zeros(len(nodes), device=states.device)
        for start in range(0, len(distinct_nodes), max_rows):
            budget.check_deadline()
            selected = np.flatnonzero((start <= rows) & (rows < start + max_rows))
            logits = self.model.get_output_embeddings()(states[to_device(distinct_nodes[start : start + max_rows])])
            vocabulary_log_probs = logits.log_softmax(1, dtype=torch.float32)  # (max_rows, vocabulary)
            indices = (to_device(rows[selected] - start), to_device(tokens[selected]))
            log_probs[to_device(selected)] = vocabulary_log_probs[indices]
        return log_probs

    def score_trie(self, trie: TokenTrie, slots: Array, cache: KVCache, config: PairConfig, budget: Budget) -> Tensor:
        """Feed the nodes of `trie`, and store them at `slots`. Return the log-probability of each of its targets."""
        cast_model(self.model, self.runtime.dtype)
        batch_tokens = self.runtime.scale_batch_size(config.lm_batch_tokens)
        pass_count = min(len(trie.tiles), math.ceil(len(trie.tokens) / batch_tokens))
        tile_boundaries = [len(trie.tiles) * index // pass_count for index in range(pass_count + 1)]
        states = []
        start = 0
        for first_tile, end_tile in pairwise(tile_boundaries):
            budget.check_deadline()
            tiles = trie.tiles[first_tile:end_tile]
            end = start + sum(tile.new_token_count for tile in tiles)
            states.append(self.forward_tokens(trie.tokens[start:end], slots[start:end], tiles, cache))
            start = end
        _, nodes, tokens = trie.targets.T
        max_rows = max(1, batch_tokens // 4)  # A row of logits needs far more memory than a token's activations.
        return self.compute_token_log_probs(torch.cat(states), nodes, tokens, max_rows, budget)

    @torch.inference_mode()
    def extend_contexts(
        self, requests: Sequence[Request], cache: KVCache, config: PairConfig, budget: Budget
    ) -> list[Context]:
        """Continue each request's context with its tokens. Contexts outside `requests` may become stale."""
        if cache.scorer is not self:
            raise ValueError("The KVCache belongs to another Scorer.")
        start_seconds = budget.elapsed_seconds
        token_count = sum(len(request.tokens) for request in requests)
        free_slots = cache.list_free_slots((request.context for request in requests), token_count)
        trie = build_token_trie(requests, free_slots)
        slots = free_slots[: len(trie.tokens)]
        cache.claim_slots(slots)
        token_log_probs = self.score_trie(trie, slots, cache, config, budget).cpu().numpy()
        log_probs = np.bincount(trie.targets[:, 0], require_finite("token_log_probs", token_log_probs), len(requests))
        self.fed_token_count += len(slots)
        self.scoring_seconds += budget.elapsed_seconds - start_seconds
        return [
            Context(path, request.tokens[-1], request.context.log_prob + log_prob, cache, cache.version)
            for request, path, log_prob in zip(requests, trie.paths, log_probs.tolist(), strict=True)
        ]


class EnsembleScorer(Scorer):
    """Returns a weighted sum of its members' log-probabilities. They must have one tokenizer.

    All members feed the same trie into the same slots, and the KV cache keeps their layers apart.
    """

    def __init__(self, members: Sequence[Scorer], weights: Sequence[float]) -> None:
        super().__init__(members[0].model, members[0].tokenizer, replace(members[0].runtime))
        self.members = [Scorer(member.model, self.tokenizer, self.runtime) for member in members]
        self.weights = weights

    def quantize(self) -> Scorer:
        return EnsembleScorer([member.quantize() for member in self.members], self.weights)

    def score_trie(self, trie: TokenTrie, slots: Array, cache: KVCache, config: PairConfig, budget: Budget) -> Tensor:
        weighted_log_probs = [
            weight * member.score_trie(trie, slots, cache, config, budget)
            for member, weight in zip(self.members, self.weights, strict=True)
        ]
        return torch.stack(weighted_log_probs).sum(0)


def run_jobs[T](scorer: Scorer, jobs: Sequence[Job[T]], config: PairConfig, budget: Budget) -> list[T]:
    """Advance all `jobs` in lockstep on a new KV cache, and return what each returns."""
    cache = KVCache(scorer)
    results: dict[Job[T], T] = {}
    replies: dict[Job[T], Any] = dict.fromkeys(jobs)  # A generator is started by sending None.
    while True:
        requests_by_job = {}
        for job, reply in replies.items():
            budget.check_deadline()
            try:
                requests_by_job[job] = job.send(reply)
            except StopIteration as stop:
                results[job] = stop.value
        if not requests_by_job:
            return [results[job] for job in jobs]
        all_requests = [request for requests in requests_by_job.values() for request in requests]
        contexts = iter(scorer.extend_contexts(all_requests, cache, config, budget))
        replies = {job: [next(contexts) for _ in requests] for job, requests in requests_by_job.items()}


def normalize_text(text: str) -> str:
    """Return `text` on one line with straight quotes, as Whisper writes it. An empty turn becomes an ellipsis."""
    straight_quotes = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
    return " ".join(text.translate(straight_quotes).split()) or "..."


class TokenizedDialogue(NamedTuple):
    header: list[int]
    turns: list[list[int]]  # Each is the line "A: text" or "B: text", with its newline.


def tokenize_dialogue(
    scorer: Scorer, turns: Sequence[tuple[str, str]], turn_count: int, config: PairConfig
) -> TokenizedDialogue:
    """Tokenize the header and each (speaker, text), so that concatenating them in any order tokenizes that dialogue.

    Tokens depend on adjacent characters, so a line is tokenized after another line and the header before one. Turns are
    shortened so that `turn_count` of them fit the model's context; `turns` may list one turn under both speakers.
    """
    header = config.prompt_header.rstrip(" ").removesuffix("\n") + "\n"
    probe = "A: Hello.\n"  # Stands for the adjacent line. Its own tokens are cut off again.
    lines = [f"{speaker}: {normalize_text(text)}\n" for speaker, text in turns]
    tokenize = partial(scorer.tokenizer, split_special_tokens=True)
    probe_alone, header_and_probe = tokenize([probe, header + probe]).input_ids
    after_probe = tokenize([probe + line for line in [probe, *lines]]).input_ids
    probe_tokens, *line_tokens = [tokens[len(probe_alone) :] for tokens in after_probe]
    header_tokens = header_and_probe[: -len(probe_tokens)]
    if len(header_tokens) < 2:  # A request needs a token of context and a token to feed.
        header_tokens.insert(0, scorer.tokenizer.eos_token_id)
    token_limit = min(config.max_turn_tokens, (scorer.max_text_tokens - len(header_tokens)) // turn_count)
    half = max(1, token_limit // 2)
    shortened = [tokens if len(tokens) <= 2 * half else tokens[:half] + tokens[-half:] for tokens in line_tokens]
    return TokenizedDialogue(header_tokens, shortened)


# ======================================================================================================================
# 14. Pair model and beam search
#
# Two jobs that each end in a Prediction. The pair model scores each turn after the prefix and one other turn, and uses
# those scores as the transitions of section 12. The beam search then scores partial orders in their full context, with
# the pair model's backward weights as its estimate of the rest.
#
# In a job, `contexts = yield requests` has the scorer append each request's tokens to its context. A context's log_prob
# is cumulative. A state's *line* is the tokens of "A: text" or "B: text". A dialogue needs two or more unordered turns.
# ======================================================================================================================

NGRAM_BUCKET_COUNT = 2**17  # Part of the adapter file format.


class OrderModel(NamedTuple):
    """Everything learned that ordering uses."""

    scorer: Scorer
    position_weights: Array | None = None  # (NGRAM_BUCKET_COUNT,) How late each n-gram tends to occur in a dialogue.


def hash_ngrams(tokens: list[int]) -> Array:
    """Return the distinct buckets of the unigrams and bigrams of `tokens`."""
    unigrams = np.array(tokens, np.int64)
    bigrams = (unigrams[:-1] + 1) * 1_000_003 + unigrams[1:]
    return np.unique(np.concatenate([unigrams, bigrams]) % NGRAM_BUCKET_COUNT)


def predict_relative_position(tokens: list[int], position_weights: Array | None) -> float:
    """Return about -0.5 for a line that is typical of a dialogue's start, and 0.5 for one typical of its end."""
    if position_weights is None:
        return 0.0
    buckets = hash_ngrams(tokens)
    return position_weights[buckets].sum() / len(buckets) ** 0.5


@dataclass(frozen=True, eq=False)
class OrderingProblem:
    """A dialogue as tokens and states. Given labels are swapped if needed, so that A has the prefix's start."""

    dialogue: Dialogue
    speaker_names: tuple[str, str]  # The dialogue's own names for A and B.
    prefix_is_a: list[bool]
    prompt_tokens: list[int]  # The header and the prefix.
    end_tokens: list[int]  # The end-of-text token.
    state_turns: Array  # (states,) An index into dialogue.unordered_chunks.
    state_is_a: Array  # (states,)
    state_tokens: list[list[int]]  # By state: its line.
    is_alternating: bool  # Whether the voices are consistent with strictly alternating speakers.
    is_same_speaker: Array  # (states + 1, states) Indexed like ChainPotentials.transition.
    transition_prior: Array  # The same shape: log P(the column's speaker | its voice), less the same-speaker penalty.
    position_prior: Array  # (turns, states) As ChainPotentials.position.

    @property
    def turn_count(self) -> int:
        """The number of turns after the prefix."""
        return len(self.position_prior)


def build_ordering_problem(dialogue: Dialogue, model: OrderModel, config: PairConfig) -> OrderingProblem:
    prefix = dialogue.prefix
    chunks = dialogue.unordered_chunks
    speaker_names = dialogue.transcript.speaker_names
    log_odds = np.array(dialogue.transcript.speaker_log_odds)
    if prefix and log_odds[prefix[0]] <= -MAX_SPEAKER_LOG_ODDS:
        speaker_names = speaker_names[::-1]
        log_odds = -log_odds
    balanced_is_a = assign_balanced_speakers(log_odds, prefix)
    likely_is_a = assign_likely_speakers(log_odds, prefix, config)
    prefix_is_a = [bool(likely_is_a[chunk]) for chunk in prefix]

    # A turn gets both states if its voice is ambiguous or contradicts alternation.
    is_ambiguous = abs(log_odds) < config.ambiguous_speaker_log_odds
    states = [
        (turn, is_a)
        for turn, chunk in enumerate(chunks)
        for is_a in (True, False)
        if is_ambiguous[chunk] or is_a in (likely_is_a[chunk], balanced_is_a[chunk])
    ]
    state_turns = np.array([turn for turn, _ in states])
    state_is_a = np.array([is_a for _, is_a in states])
    speaker_log_probs = -np.logaddexp(0, np.where(state_is_a, -1, 1) * log_odds[chunks][state_turns])  # Log-sigmoid.

    # Without a prefix, either speaker may start. If the speakers are also unknown, A is defined as the one who does.
    is_first_speaker_known = bool(prefix) or not log_odds.any()
    previous_is_a = prefix_is_a[-1] if prefix else False
    repeats_prefix_speaker = (state_is_a == previous_is_a) & is_first_speaker_known
    is_same_speaker = np.vstack([state_is_a[:, None] == state_is_a, repeats_prefix_speaker])

    spoken_chunks = [*zip(prefix, prefix_is_a, strict=True), *((chunks[turn], is_a) for turn, is_a in states)]
    lines = [("A" if is_a else "B", dialogue.transcript.texts[chunk]) for chunk, is_a in spoken_chunks]
    tokenized = tokenize_dialogue(model.scorer, lines, dialogue.turn_count, config)
    prefix_tokens = [token for tokens in tokenized.turns[: len(prefix)] for token in tokens]
    state_tokens = tokenized.turns[len(prefix) :]
    relative_positions = [predict_relative_position(tokens, model.position_weights) for tokens in state_tokens]
    return OrderingProblem(
        dialogue=dialogue,
        speaker_names=speaker_names,
        prefix_is_a=prefix_is_a,
        prompt_tokens=tokenized.header + prefix_tokens,
        end_tokens=[model.scorer.tokenizer.eos_token_id],
        state_turns=state_turns,
        state_is_a=state_is_a,
        state_tokens=state_tokens,
        is_alternating=is_first_speaker_known and bool((likely_is_a == balanced_is_a).all()),
        is_same_speaker=is_same_speaker,
        transition_prior=speaker_log_probs - config.same_speaker_penalty * is_same_speaker,
        position_prior=config.position_prior_weight * np.outer(np.linspace(-0.5, 0.5, len(chunks)), relative_positions),
    )


def build_prediction(problem: OrderingProblem, marginals: Marginals, stage: str) -> Prediction:
    """Decode `marginals` into an order of chunks, with its expected score and each chunk's likelier speaker."""
    dialogue = problem.dialogue
    chunks = dialogue.unordered_chunks
    precedence = require_finite("precedence", marginals.precedence)
    turn_order = decode_mbr_order(precedence)
    expected_inversions = np.tril(precedence[np.ix_(turn_order, turn_order)], -1).sum()
    turn_is_a = np.bincount(problem.state_turns, marginals.state * problem.state_is_a) >= 0.5
    chunk_is_a = dict(zip([*dialogue.prefix, *chunks], [*problem.prefix_is_a, *turn_is_a], strict=True))
    return Prediction(
        stage=stage,
        order=(*dialogue.prefix, *(chunks[turn] for turn in turn_order)),
        confidence=1 - float(expected_inversions) / math.comb(dialogue.turn_count, 2),
        precedence=precedence,
        speakers=tuple(problem.speaker_names[0 if chunk_is_a[chunk] else 1] for chunk in range(dialogue.turn_count)),
    )


class PairScores(NamedTuple):
    """The language model's log-probabilities, before any temperature or prior."""

    transition: Array  # (states + 1, states) Of the column's line after the row's. NaN if the pair was not scored.
    final: Array  # (states,) Of the end-of-text token after each line.
    token_limit: int | None = None  # If set, only this many leading tokens of the column's line were scored.


class PairResult(NamedTuple):
    problem: OrderingProblem
    scores: PairScores
    prediction: Prediction


def score_pairs(problem: OrderingProblem, token_limit: int | None, config: PairConfig) -> Job[PairScores]:
    """Score each line, or its first `token_limit` tokens, after the prompt and each line that could precede it."""
    lines = problem.state_tokens
    scored_lines = [line[:token_limit] for line in lines]
    (prompt_context,) = yield [Request.from_start(problem.prompt_tokens, is_scored=False)]
    # The trie feeds the two requests for a line only once.
    contexts = yield [
        *(Request(prompt_context, line) for line in scored_lines),
        *(Request(prompt_context, line, is_scored=False) for line in lines),
    ]
    line_contexts = contexts[len(lines) :]
    transition = np.full(problem.is_same_speaker.shape, np.nan)
    transition[PREFIX_STATE] = [context.log_prob for context in contexts[: len(lines)]]

    is_candidate = problem.state_turns[:, None] != problem.state_turns  # (states, states)
    if problem.is_alternating:
        is_candidate &= ~problem.is_same_speaker[:-1]
    token_count = is_candidate.sum(0) @ [len(line) for line in scored_lines]
    # The KV cache keeps only the contexts of the current requests, so every round includes these.
    end_requests = [Request(context, problem.end_tokens) for context in line_contexts]
    for pairs in np.array_split(np.argwhere(is_candidate), math.ceil(token_count / config.max_pair_tokens)):
        contexts = yield [Request(line_contexts[first], scored_lines[second]) for first, second in pairs] + end_requests
        log_probs = np.array([context.log_prob for context in contexts])
        first_states, second_states = pairs.T
        transition[first_states, second_states] = log_probs[: len(pairs)]
    return PairScores(transition, log_probs[len(pairs) :], token_limit)


def build_potentials(
    problem: OrderingProblem, scores: PairScores, config: PairConfig, *, require_alternation: bool
) -> ChainPotentials:
    """Combine the pair scores with the priors. A pair that was not scored gets the mean score of its second line."""
    filled = np.where(np.isnan(scores.transition), np.nanmean(scores.transition, 0), scores.transition)
    transition = filled / config.pair_temperature + problem.transition_prior
    if require_alternation:
        transition[problem.is_same_speaker] = -np.inf
    final = scores.final / config.pair_temperature
    return ChainPotentials(problem.state_turns, transition, final, problem.position_prior)


def build_pair_potentials(problem: OrderingProblem, scores: PairScores, config: PairConfig) -> ChainPotentials:
    # Past MAX_EXACT_TURNS the lattice is pruned, and could lose every subset that alternation can complete.
    require_alternation = problem.is_alternating and problem.turn_count <= MAX_EXACT_TURNS
    return build_potentials(problem, scores, config, require_alternation=require_alternation)


def decode_pair_scores(problem: OrderingProblem, scores: PairScores, config: PairConfig) -> PairResult:
    lattice = Lattice(build_pair_potentials(problem, scores, config))
    return PairResult(problem, scores, build_prediction(problem, lattice.marginals, "pairs"))


def predict_from_pairs(problem: OrderingProblem, token_limit: int | None, config: PairConfig) -> Job[PairResult]:
    scores = yield from score_pairs(problem, token_limit, config)
    return decode_pair_scores(problem, scores, config)


def get_true_path(problem: OrderingProblem, true_order: Sequence[int]) -> Array:
    """Return the states of the unordered chunks in `true_order`. Of a turn's two states, take the alternating one."""
    dialogue = problem.dialogue
    path = []
    for position, chunk in enumerate(true_order):
        if chunk in dialogue.prefix:
            continue
        states = np.flatnonzero(problem.state_turns == dialogue.unordered_chunks.index(chunk))
        path.append(states[np.argmax(problem.state_is_a[states] == (position % 2 == 0))])
    return np.array(path)


def score_complete_path(problem: OrderingProblem, path: Array, config: PairConfig) -> Job[float]:
    """Return the score that the beam search would give to `path`."""
    (prompt_context,) = yield [Request.from_start(problem.prompt_tokens, is_scored=False)]
    tokens = [token for state in path for token in problem.state_tokens[state]]
    (context,) = yield [Request(prompt_context, tokens + problem.end_tokens)]
    no_final = np.zeros(len(problem.state_turns))
    priors = ChainPotentials(problem.state_turns, problem.transition_prior, no_final, problem.position_prior)
    return context.log_prob / config.pair_temperature + float(priors.score_paths(path[None])[0])


def run_beam_search(
    problem: OrderingProblem, potentials: ChainPotentials, lattice: Lattice, beam_width: int, config: SearchConfig
) -> Job[tuple[Array, Array]]:
    """Return complete paths, (hypotheses, turns), and their scores: log-probability / pair_temperature + priors.

    At each depth, the pair model alone selects the extensions to score. These are then ranked by their full-context
    score plus the pair model's backward log-probability, and the best `beam_width` are kept.
    """
    # These five have one entry per hypothesis.
    contexts = yield [Request.from_start(problem.prompt_tokens, is_scored=False)]
    paths = np.full((1, 1), PREFIX_STATE)
    subsets = np.zeros(1, np.int64)
    prior_scores = np.zeros(1)
    scores = np.zeros(1)
    for depth in range(1, problem.turn_count + 1):
        parents, states = np.nonzero((subsets[:, None] & lattice.state_bits) == 0)  # One entry per extension.
        position_scores = potentials.position[depth - 1]
        heuristic = lattice.get_backward_log_prob(depth, subsets[parents] | lattice.state_bits[states], states)
        transitions = potentials.transition[paths[parents, -1], states]
        priority = scores[parents] + transitions + position_scores[states] + heuristic
        selected = np.argsort(-priority, kind="stable")[: get_expansion_count(beam_width, config)]
        selected = selected[priority[selected] > priority.max() - config.prune_threshold]
        parents = parents[selected]
        states = states[selected]

        is_last = depth == problem.turn_count
        suffix = problem.end_tokens if is_last else []
        contexts = yield [
            Request(contexts[parent], problem.state_tokens[state] + suffix)
            for parent, state in zip(parents, states, strict=True)
        ]
        transition_priors = problem.transition_prior[paths[parents, -1], states]
        prior_scores = prior_scores[parents] + transition_priors + position_scores[states]
        scores = np.array([context.log_prob for context in contexts]) / config.pair_temperature + prior_scores

        kept = np.argsort(-(scores + heuristic[selected]), kind="stable")[: None if is_last else beam_width]
        contexts = [contexts[index] for index in kept]
        paths = np.column_stack([paths[parents], states])[kept]
        subsets = (subsets[parents] | lattice.state_bits[states])[kept]
        prior_scores = prior_scores[kept]
        scores = scores[kept]
    return paths[:, 1:], scores


def get_expansion_count(beam_width: int, config: SearchConfig) -> int:
    """Return the most extensions that the beam search scores at one depth."""
    return max(1, round(config.expansion_factor * beam_width))


def predict_from_search(pair_result: PairResult, beam_width: int, config: SearchConfig) -> Job[Prediction]:
    """Run the beam search, and decode a mixture of its marginals and the pair model's."""
    problem = pair_result.problem
    potentials = build_potentials(problem, pair_result.scores, config, require_alternation=False)
    lattice = Lattice(potentials)
    paths, scores = yield from run_beam_search(problem, potentials, lattice, beam_width, config)
    tempered_scores = scores * config.pair_temperature / config.beam_temperature
    beam_marginals = compute_path_marginals(paths, tempered_scores, problem.state_turns)
    # In a long dialogue the paths are near copies of each other, so their marginals are overconfident. Their weight
    # therefore falls with their coverage: the probability that the pair model gives to all of them together.
    coverage = min(1, np.exp(potentials.score_paths(paths) - lattice.log_partition).sum())
    weight = config.beam_weight * coverage**config.coverage_exponent
    marginals = Marginals(
        precedence=weight * beam_marginals.precedence + (1 - weight) * lattice.marginals.precedence,
        state=weight * beam_marginals.state + (1 - weight) * lattice.marginals.state,
    )
    chunks = np.array(problem.dialogue.unordered_chunks)
    best_order = [*problem.dialogue.prefix, *chunks[problem.state_turns[paths[scores.argmax()]]].tolist()]
    prediction = build_prediction(problem, marginals, "search")
    return replace(prediction, best_order=best_order, best_order_score=float(scores.max()))


def run_pair_model(
    dialogues: Sequence[Dialogue], model: OrderModel, config: PairConfig, budget: Budget, token_limit: int | None = None
) -> list[PairResult]:
    """Order a batch of transcribed dialogues with the pair model."""
    problems = [build_ordering_problem(dialogue, model, config) for dialogue in dialogues]
    jobs = [predict_from_pairs(problem, token_limit, config) for problem in problems]
    return run_jobs(model.scorer, jobs, config, budget)


def run_search(
    tasks: Sequence[tuple[PairResult, int]], model: OrderModel, config: SearchConfig, budget: Budget
) -> list[Prediction]:
    """Order a batch of (pair result, beam width) with the beam search."""
    jobs = [predict_from_search(pair_result, beam_width, config) for pair_result, beam_width in tasks]
    return run_jobs(model.scorer, jobs, config, budget)


# ======================================================================================================================
# 15. Training
#
# Learns an Adapter from dialogues in their true order: LoRA updates for every linear layer of the language model, and
# a ridge regression of a turn's position on its n-grams. An objective is a function of the log-probabilities of an
# example's sequences; `compute_training_loss` sums the objectives. The base model is never modified. Held-out dialogues
# then weight the untuned model, the tuned model and the position prior, so training that fails gets no weight.
# ======================================================================================================================

MAX_FITTED_TURNS = (
    14  # A longer held-out dialogue is left out of the fit, since its lattice would take most of the time.
)
MAX_ENSEMBLE_WEIGHT = 4.0
MIN_WINDOWED_TURNS = 8  # A window must keep enough turns to have a wrong order.


def iter_linear_layers(model: Any) -> Iterator[tuple[str, Any, Tensor]]:
    """Yield the name, module and (inputs, outputs) weight of each linear layer. GPT-2 uses its own class, Conv1D."""
    for name, layer in model.base_model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            yield name, layer, layer.weight.T
        elif type(layer).__name__ == "Conv1D":
            yield name, layer, layer.weight


def compute_model_signature(model: Any) -> Tensor:
    """Return a few weights of each layer, which distinguish `model` from others of the same shape."""
    return torch.cat([weight[0, :4] for _, _, weight in iter_linear_layers(model)]).float().cpu()


type LoRAUpdates = dict[str, tuple[Tensor, Tensor]]  # By layer: down (inputs, rank) and up (rank, outputs).


class EnsembleWeights(NamedTuple):
    """Multipliers of log-probabilities. Their sum over the two models therefore also corrects the temperatures."""

    untuned: float
    tuned: float
    position: float


UNTUNED_WEIGHTS = EnsembleWeights(untuned=1.0, tuned=0.0, position=0.0)
TUNED_WEIGHTS = EnsembleWeights(untuned=0.0, tuned=1.0, position=1.0)


@dataclass(frozen=True, eq=False)
class Adapter:
    """The result of training. The field comments give the tensor names in the file format."""

    updates: LoRAUpdates  # "<layer>.down" and "<layer>.up"
    position_weights: Tensor  # "lateness"
    model_signature: Tensor  # "mark"
    ensemble_weights: EnsembleWeights = TUNED_WEIGHTS  # "ensemble_weights", since version 2.

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {
            "mark": self.model_signature,
            "lateness": self.position_weights,
            "ensemble_weights": torch.tensor(self.ensemble_weights, dtype=torch.float64),
        }
        for name, (down, up) in self.updates.items():
            tensors[f"{name}.down"] = down
            tensors[f"{name}.up"] = up
        return tensors

    @classmethod
    def from_saved(cls, saved: SavedWeights, model: Any) -> Adapter:
        """Check the tensors of a weights file against the base `model`."""
        tensors = saved.tensors
        saved_signature = get_saved_tensor(tensors, "mark", [None]).float()
        signature = compute_model_signature(model)
        if signature.shape != saved_signature.shape or not signature.allclose(saved_signature, rtol=0.02, atol=1e-5):
            raise SetupError(
                "LOAD_WEIGHTS was trained on another language model: the model signatures differ. "
                "Set LM_MODEL to the base model of the adapter."
            )
        updates = {}
        for name, _, weight in iter_linear_layers(model):
            down = get_saved_tensor(tensors, f"{name}.down", [weight.shape[0], None])
            up = get_saved_tensor(tensors, f"{name}.up", [down.shape[1], weight.shape[1]])
            updates[name] = (down.float(), up.float())
        position_weights = get_saved_tensor(tensors, "lateness", [NGRAM_BUCKET_COUNT]).float()
        ensemble_weights = TUNED_WEIGHTS
        if saved.version >= 2:
            ensemble_weights = EnsembleWeights(*get_saved_tensor(tensors, "ensemble_weights", [3]).tolist())
        return cls(updates, position_weights, saved_signature, ensemble_weights)


def merge_updates(base: Scorer, updates: LoRAUpdates) -> Scorer:
    """Return a copy of the base model with `updates` added to its weights, so that they cost no time in scoring."""
    model = copy.deepcopy(base.model)
    for name, _, weight in iter_linear_layers(model):
        down, up = updates[name]
        weight += down.to(weight.device) @ up.to(weight.device)
    return Scorer(model, base.tokenizer, replace(base.runtime))


def apply_adapter(base: Scorer, adapter: Adapter) -> OrderModel:
    """Return the ensemble that `adapter` describes. A model without weight is left out."""
    untuned_weight, tuned_weight, position_weight = adapter.ensemble_weights
    members = [(base, untuned_weight)] if untuned_weight or not tuned_weight else []
    if tuned_weight:
        members.append((merge_updates(base, adapter.updates), tuned_weight))
    return OrderModel(EnsembleScorer(*zip(*members, strict=True)), position_weight * adapter.position_weights.numpy())


def average_updates(updates: Sequence[LoRAUpdates], step_counts: Sequence[int]) -> LoRAUpdates:
    """Return the mean of `updates`, weighted by their training steps. Its rank is the sum of theirs."""
    weights = [step_count / sum(step_counts) for step_count in step_counts]
    return {
        name: (
            torch.cat([update[name][0] for update in updates], dim=1),
            torch.cat([weight * update[name][1] for update, weight in zip(updates, weights, strict=True)]),
        )
        for name in updates[0]
    }


class LoRA:
    """A low-rank update `scale * down @ up` of each frozen linear layer, applied by forward hooks. It starts at zero.

    The weights of different models differ tenfold in size, so a learning rate that suits one makes another diverge.
    `scale` is proportional to the layer's own weights, which lets one learning rate serve all models. All matrices are
    views of one parameter, so that scaling, casting and updating them each launch one kernel.
    """

    def __init__(self, model: Any, config: TrainingConfig, rng: np.random.Generator) -> None:
        self.layer_names = []
        initial_matrices = []  # For each layer, down and then up.
        scales = []
        for name, layer, weight in iter_linear_layers(model):
            input_dim, output_dim = weight.shape
            self.layer_names.append(name)
            down = rng.normal(0, (3 * input_dim) ** -0.5, (input_dim, config.lora_rank))  # nn.Linear's variance.
            initial_matrices += [down, np.zeros((config.lora_rank, output_dim))]
            scales += [1.0, config.lora_scale * weight.float().std().item()]
            layer.register_forward_hook(partial(self.add_update, name))
        self.shapes = [matrix.shape for matrix in initial_matrices]
        self.sizes = [matrix.size for matrix in initial_matrices]
        values = np.concatenate([matrix.ravel() for matrix in initial_matrices])
        self.parameter = torch.nn.Parameter(torch.from_numpy(values).float().to(model.device))
        self.scales = torch.from_numpy(np.repeat(scales, self.sizes)).float().to(model.device)
        self.active_updates: LoRAUpdates = {}  # What the hooks apply. Set it before each forward pass.

    def compute_updates(self, dtype: torch.dtype) -> LoRAUpdates:
        parts = (self.parameter * self.scales).to(dtype).split(self.sizes)
        matrices = [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]
        return dict(zip(self.layer_names, zip(matrices[::2], matrices[1::2], strict=True), strict=True))

    def add_update(self, name: str, _layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        down, up = self.active_updates[name]
        return output.flatten(0, -2).addmm(inputs[0].flatten(0, -2) @ down, up).view_as(output)


def tokenize_true_order(labeled: LabeledDialogue, scorer: Scorer, config: PairConfig) -> TokenizedDialogue:
    transcript = labeled.dialogue.transcript
    first_speaker = transcript.speakers[labeled.true_order[0]]
    turns = [
        ("A" if transcript.speakers[chunk] == first_speaker else "B", transcript.texts[chunk])
        for chunk in labeled.true_order
    ]
    return tokenize_dialogue(scorer, turns, len(turns), config)


def fit_position_prior(dialogues: Sequence[TokenizedDialogue], config: TrainingConfig) -> Tensor:
    """Regress the position of each turn after the first two, from -0.5 to 0.5, on its hashed n-grams."""
    from scipy.sparse import csr_array, linalg

    buckets = [hash_ngrams(tokens) for dialogue in dialogues for tokens in dialogue.turns[2:]]
    bucket_counts = np.array([len(row) for row in buckets])
    values = np.repeat(bucket_counts**-0.5, bucket_counts)  # Each row has unit norm.
    row_starts = np.concatenate([[0], bucket_counts.cumsum()])
    features = csr_array((values, np.concatenate(buckets), row_starts), (len(buckets), NGRAM_BUCKET_COUNT))
    positions = np.concatenate([np.linspace(-0.5, 0.5, len(dialogue.turns) - 2) for dialogue in dialogues])
    weights = linalg.lsqr(features, positions, damp=math.sqrt(config.position_ridge_penalty))[0]
    return torch.from_numpy(weights).float()


def sample_negative_order(line_count: int, rng: np.random.Generator) -> list[int]:
    """Return a wrong order of lines that keeps the first two and the alternation. Too few lines give an empty order.

    It ends one line after its error, because later lines say little about the error.
    """
    if line_count < 6:
        return []
    blocks = [
        (start, middle, end)
        for start, middle, end in combinations(range(2, line_count), 3)
        if start % 2 == middle % 2 == end % 2
    ]
    if blocks and rng.random() < 0.75:  # Exchange two adjacent blocks, short ones more often.
        weights = np.array([1 / (end - start) for start, _, end in blocks])
        start, middle, end = blocks[rng.choice(len(blocks), p=weights / weights.sum())]
        return [*range(start), *range(middle, end), *range(start, middle), end]
    start = int(rng.integers(2, line_count - 3))  # Exchange a turn with the same speaker's next turn.
    return [*range(start), start + 2, start + 1, start, start + 3]


class TrainingExample(NamedTuple):
    """The token sequences of one dialogue. They share prefixes, which are fed once."""

    positive: list[int]  # The true order, up to the end-of-text token.
    context: list[int]  # The start of `positive` that the language-model loss leaves out.
    negatives: list[list[int]]
    references: list[list[int]]  # For each negative, the same lines in their true order: a prefix of `positive`.

    @property
    def sequences(self) -> list[list[int]]:
        return [self.positive, self.context, *self.negatives, *self.references]


def build_training_example(
    dialogue: TokenizedDialogue, end_token: int, config: TrainingConfig, rng: np.random.Generator
) -> TrainingExample:
    """Return the whole dialogue, or with window_probability a window of it: the first two turns, then a later part.

    The pair model shows each turn directly after the first two, as a window does, and each window is a new example.
    """
    lines = [*dialogue.turns, [end_token]]
    context_order = []
    if len(dialogue.turns) >= MIN_WINDOWED_TURNS and rng.random() < config.window_probability:
        start = int(rng.integers(3, len(dialogue.turns) - 3))
        lines = [lines[0] + lines[1], *lines[start:]]  # Joined, so that the two lines that stay fixed are three turns.
        context_order = [0, 1]
    line_count = max(1, int((np.cumsum([len(line) for line in lines]) <= config.max_example_tokens).sum()))

    def join_lines(order: Iterable[int]) -> list[int]:
        # A request needs two tokens. For an empty order, a negative and its reference are equal and have no gradient.
        return dialogue.header + ([token for index in order for token in lines[index]] or [end_token])

    negative_orders = [sample_negative_order(line_count, rng) for _ in range(config.negative_count)]
    return TrainingExample(
        positive=join_lines(range(line_count)),
        context=join_lines(context_order[:line_count]) if context_order else dialogue.header,
        negatives=[join_lines(order) for order in negative_orders],
        references=[join_lines(sorted(order)) for order in negative_orders],
    )


class ExampleLogProbs(NamedTuple):
    """The log-probabilities of the sequences of a batch of TrainingExample."""

    positive: Tensor  # (examples,) Given the example's context.
    negatives: Tensor  # (examples, negative_count)
    references: Tensor  # (examples, negative_count)


class PackedRow(NamedTuple):
    """A trie of token sequences in depth-first order, where node k is an ancestor of node q if k <= q < end[k]."""

    nodes: Array  # (nodes, 3): the token, its position in its sequence, and the end of its subtree.
    targets: Array  # (scored tokens, 3): the sequence, the node that predicts the token, and the token.


def pack_sequences(sequences: Sequence[list[int]]) -> PackedRow:
    nodes = np.zeros((sum(map(len, sequences)), 3), np.int64)
    node_count = 0
    targets = []
    path = np.zeros(0, np.int64)  # The nodes of the previous sequence, which in sorted order shares the longest prefix.
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index][:-1]):
        tokens = np.array(sequences[index])
        path = path[: len(tokens) - 1]
        shared_count = int(np.logical_and.accumulate(nodes[path, 0] == tokens[: len(path)]).sum())
        positions = np.arange(shared_count, len(tokens) - 1)
        new_nodes = node_count + np.arange(len(positions))
        node_count += len(positions)
        path = np.concatenate([path[:shared_count], new_nodes])
        nodes[new_nodes, 0] = tokens[positions]
        nodes[new_nodes, 1] = positions
        nodes[path, 2] = node_count
        targets.append(np.column_stack([np.full(len(path), index), path, tokens[1:]]))
    return PackedRow(nodes[:node_count], np.concatenate(targets))


def compute_differentiable_log_probs(head: Any, states: Tensor, tokens: Tensor, max_rows: int) -> Tensor:
    """Return log P(tokens[i] | states[i]), with a gradient for `states`. No logits are kept for the backward pass."""
    log_probs = []
    gradients = []  # The token's output embedding, less the expected one.
    with torch.no_grad():
        for block_states, block_tokens in zip(states.detach().split(max_rows), tokens.split(max_rows), strict=True):
            vocabulary_log_probs = head(block_states).log_softmax(1, dtype=torch.float32)
            log_probs.append(vocabulary_log_probs.gather(1, block_tokens[:, None])[:, 0])
            gradients.append(head.weight[block_tokens] - vocabulary_log_probs.exp_().to(states.dtype) @ head.weight)
    return torch.cat(log_probs) + ((states - states.detach()) * torch.cat(gradients)).sum(1)


def score_examples(
    model: Any, rows: Sequence[Sequence[TrainingExample]], config: TrainingConfig, runtime: Runtime
) -> ExampleLogProbs:
    """Score the examples of all `rows` in one forward pass of `model`, which must use transformers' own attention."""
    to_device = partial(copy_to_device, device=runtime.device)
    packed_rows = [pack_sequences([tokens for example in row for tokens in example.sequences]) for row in rows]
    row_length = math.ceil(max(len(row.nodes) for row in packed_rows) / TILE_TOKENS) * TILE_TOKENS
    nodes = np.zeros((len(rows), row_length, 3), np.int64)
    nodes[:, :, 2] = np.arange(row_length) + 1  # A padding node attends only to itself.
    targets_by_row = []
    sequence_count = 0
    for index, row in enumerate(packed_rows):
        nodes[index, : len(row.nodes)] = row.nodes
        targets_by_row.append(row.targets + np.array([sequence_count, index * row_length, 0]))
        sequence_count += row.targets[:, 0].max() + 1
    targets = np.concatenate(targets_by_row)

    input_ids, position_ids, subtree_ends = to_device(nodes).unbind(2)  # Each (rows, row_length).
    indices = torch.arange(row_length, device=runtime.device)
    is_hidden = (indices > indices[:, None]) | (indices[:, None] >= subtree_ends[:, None, None])  # (rows, 1, q, k)
    bias = torch.zeros_like(is_hidden, dtype=runtime.dtype).masked_fill_(is_hidden, -math.inf)
    output = model.base_model(input_ids=input_ids, position_ids=position_ids, attention_mask=bias, use_cache=False)

    edge_ids = targets[:, 1] << 32 | targets[:, 2]  # Sequences with a shared prefix repeat each (node, next token).
    _, first_indices, edge_indices = np.unique(edge_ids, return_index=True, return_inverse=True)
    _, edge_nodes, edge_tokens = to_device(targets[first_indices]).T
    states = output.last_hidden_state.flatten(0, 1).index_select(0, edge_nodes)
    max_rows = max(1, runtime.scale_batch_size(config.lm_batch_tokens) // 4)
    edge_log_probs = compute_differentiable_log_probs(model.get_output_embeddings(), states, edge_tokens, max_rows)
    token_log_probs = edge_log_probs.cpu().double()[edge_indices]
    log_probs = token_log_probs.new_zeros(sequence_count).index_add(0, torch.from_numpy(targets[:, 0]), token_log_probs)
    column_counts = [1, 1, config.negative_count, config.negative_count]
    positive, context, negatives, references = log_probs.view(-1, sum(column_counts)).split(column_counts, 1)
    return ExampleLogProbs((positive - context)[:, 0], negatives, references)


def compute_language_model_loss(log_probs: ExampleLogProbs, config: TrainingConfig) -> Tensor:
    """Return each example's weighted negative log-likelihood of the true order."""
    return -config.lm_loss_weight * log_probs.positive


def compute_contrastive_loss(log_probs: ExampleLogProbs, config: TrainingConfig) -> Tensor:
    """Return each example's cross-entropy of selecting the true order, whose logit is 0, among its negatives."""
    negative_logits = (log_probs.negatives - log_probs.references) / config.contrastive_temperature
    return F.pad(negative_logits, (1, 0)).logsumexp(1)


def compute_training_loss(log_probs: ExampleLogProbs, config: TrainingConfig) -> Tensor:
    losses = compute_contrastive_loss(log_probs, config) + compute_language_model_loss(log_probs, config)
    return losses.sum()


def pack_micro_batches(examples: Sequence[TrainingExample], token_limit: int) -> list[list[list[TrainingExample]]]:
    """Group examples into rows of similar length, and rows into passes of at most `token_limit` tokens or one row.

    Attention costs the square of a row's length, so a row is not much longer than the longest example.
    """
    sizes = [len(pack_sequences(example.sequences).nodes) for example in examples]
    row_count = max(1, sum(sizes) // max(sizes))
    rows: list[list[TrainingExample]] = [[] for _ in range(row_count)]
    row_sizes = np.zeros(row_count, np.int64)
    for index in np.argsort(sizes)[::-1]:
        shortest = row_sizes.argmin()
        rows[shortest].append(examples[index])
        row_sizes[shortest] += sizes[index]
    return [list(group) for group in batched(rows, max(1, token_limit // int(row_sizes.max())))]


class LoRATrainer:
    """Owns a LoRA, its optimizer, and the copy of the base model that it is hooked into."""

    def __init__(self, base: Scorer, config: TrainingConfig, rng: np.random.Generator) -> None:
        self.config = config
        self.runtime = replace(base.runtime)
        self.model = copy_with_shared_weights(base.model)
        self.model.set_attn_implementation("sdpa")
        self.lora = LoRA(self.model, config, rng)
        self.optimizer = torch.optim.AdamW([self.lora.parameter], betas=(0.9, 0.98), weight_decay=0, fused=True)
        # float16 needs loss scaling. In any dtype, the scaler also skips a step whose gradient is not finite.
        self.gradient_scaler = torch.amp.GradScaler(self.runtime.device.type, init_scale=256.0)

    def compute_loss(self, rows: Sequence[Sequence[TrainingExample]]) -> Tensor:
        cast_model(self.model, self.runtime.dtype)
        self.lora.active_updates = self.lora.compute_updates(self.runtime.dtype)
        return compute_training_loss(score_examples(self.model, rows, self.config, self.runtime), self.config)

    def compute_gradients(self, examples: Sequence[TrainingExample], deadline: float, budget: Budget) -> None:
        """Replace the gradients with those of `examples`. Stop once budget.elapsed_seconds passes `deadline`."""
        self.optimizer.zero_grad()
        token_limit = int(self.config.max_backward_tokens * min(1, self.runtime.batch_scale / MAX_BATCH_SCALE))
        for rows in pack_micro_batches(examples, token_limit):
            budget.check_deadline()
            loss = self.compute_loss(rows)
            require_finite("loss", loss.detach().numpy())
            if self.runtime.dtype == torch.float16 and self.gradient_scaler.get_scale() < 1:
                raise FloatingPointError("the gradients overflow float16 at any loss scale")
            self.gradient_scaler.scale(loss.float().to(self.runtime.device)).backward()
            if budget.elapsed_seconds >= deadline:
                break

    def apply_gradients(self, learning_rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.gradient_scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.lora.parameter, 1.0)
        self.gradient_scaler.step(self.optimizer)
        self.gradient_scaler.update()


def train_updates(
    base: Scorer,
    dialogues: Sequence[TokenizedDialogue],
    deadline: float,
    config: TrainingConfig,
    rng: np.random.Generator,
    recovery: Recovery,
) -> tuple[LoRAUpdates, int]:
    """Train one LoRA by `deadline`, and return it with its step count. A failed step is skipped."""
    budget = recovery.budget
    trainer = recovery.retry(partial(LoRATrainer, base, config, rng))
    epoch_steps = math.ceil(len(dialogues) / config.dialogues_per_step)
    batches = [
        batch
        for _ in range(config.epoch_count)
        for batch in np.array_split(rng.permutation(len(dialogues)), epoch_steps)
    ]
    schedule = iter_lr_multipliers("fine-tuning", len(batches), deadline - budget.elapsed_seconds, budget)
    step_count = 0
    failed_step_count = 0
    for lr_multiplier, batch in zip(schedule, batches, strict=False):
        step_count += 1
        examples = [
            build_training_example(dialogues[index], base.tokenizer.eos_token_id, config, rng) for index in batch
        ]
        try:
            recovery.retry(partial(trainer.compute_gradients, examples, deadline, budget), trainer.runtime)
        except RetriesExhaustedError as error:
            recovery.log_warning(f"A step of fine-tuning is skipped ({error}).")
            failed_step_count += 1
            if failed_step_count == min(config.max_failed_steps, len(batches)):
                raise
        else:
            failed_step_count = 0
            trainer.apply_gradients(config.learning_rate * lr_multiplier)
    with torch.no_grad():
        return trainer.lora.compute_updates(torch.float32), step_count


def train_adapter(
    base: Scorer,
    train_set: Sequence[LabeledDialogue],
    seconds: float,
    config: TrainingConfig,
    rng: np.random.Generator,
    recovery: Recovery,
) -> Adapter:
    """Train as many LoRAs as fit in `seconds`, up to adapter_count, and average them."""
    budget = recovery.budget
    deadline = budget.elapsed_seconds + seconds
    dialogues = [tokenize_true_order(labeled, base, config) for labeled in train_set]
    position_weights = fit_position_prior(dialogues, config)
    updates: list[LoRAUpdates] = []
    step_counts = []
    for _ in range(config.adapter_count):
        start_seconds = budget.elapsed_seconds
        try:
            new_updates, step_count = train_updates(base, dialogues, deadline, config, rng, recovery)
        except RetriesExhaustedError as error:
            if not updates:
                raise
            recovery.log_warning(f"Fine-tuning keeps the {len(updates)} adapter(s) before an error ({error}).")
            break
        updates.append(new_updates)
        step_counts.append(step_count)
        if deadline - budget.elapsed_seconds < (budget.elapsed_seconds - start_seconds) / 4:
            break  # A much shorter training would only dilute the others.
    logger.info("fine-tuning: %d adapter(s), %d steps in all", len(updates), sum(step_counts))
    return Adapter(average_updates(updates, step_counts), position_weights, compute_model_signature(base.model))


def compute_brier_score(prediction: Prediction, labeled: LabeledDialogue) -> float:
    """Return the mean squared error of the precedence probability over all pairs. A pair in the prefix has none."""
    positions = np.array(invert_permutation(labeled.true_order))[labeled.dialogue.unordered_chunks]
    wrong_pair_probs = prediction.precedence[positions[:, None] > positions]
    return float(np.square(wrong_pair_probs).sum() / max(1, math.comb(labeled.dialogue.turn_count, 2)))


class HeldOutScores(NamedTuple):
    """One held-out dialogue's pair scores from both models. `problem` has the position prior at weight 1."""

    problem: OrderingProblem
    true_order: tuple[int, ...]
    untuned: PairScores
    tuned: PairScores

    def combine(self, weights: EnsembleWeights) -> tuple[OrderingProblem, PairScores]:
        """Return what the ensemble with `weights` would give."""
        transition = weights.untuned * self.untuned.transition + weights.tuned * self.tuned.transition
        final = weights.untuned * self.untuned.final + weights.tuned * self.tuned.final
        problem = replace(self.problem, position_prior=weights.position * self.problem.position_prior)
        return problem, PairScores(transition, final)

    def compute_log_likelihood(self, weights: EnsembleWeights, config: PairConfig) -> float:
        """Return the pair model's log-probability of the true order: -inf if it breaks a required alternation."""
        potentials = build_pair_potentials(*self.combine(weights), config)
        true_path = get_true_path(self.problem, self.true_order)
        return float(potentials.score_paths(true_path[None])[0] - Lattice(potentials).log_partition)

    def compute_brier_score(self, weights: EnsembleWeights, config: PairConfig) -> float:
        prediction = decode_pair_scores(*self.combine(weights), config).prediction
        return compute_brier_score(prediction, LabeledDialogue(self.problem.dialogue, self.true_order))


def fit_ensemble_weights(held_out: Sequence[HeldOutScores], config: TrainingConfig, budget: Budget) -> EnsembleWeights:
    """Return the non-negative weights that make the true orders likeliest, with a normal prior at UNTUNED_WEIGHTS."""
    from scipy.optimize import minimize

    usable = [
        scores
        for scores in held_out
        if scores.problem.turn_count <= MAX_FITTED_TURNS
        and math.isfinite(scores.compute_log_likelihood(UNTUNED_WEIGHTS, config))
    ]

    def compute_loss(values: Array) -> float:
        budget.check_deadline()
        log_likelihood = sum(scores.compute_log_likelihood(EnsembleWeights(*values), config) for scores in usable)
        return np.square((values - UNTUNED_WEIGHTS) / config.ensemble_prior_std).sum() / 2 - log_likelihood

    def minimize_loss(start: Array, is_free: Array) -> Array:
        bounds = [(0, MAX_ENSEMBLE_WEIGHT * free) for free in is_free]
        options = {"maxfun": 48, "ftol": 1e-4, "eps": 1e-5}
        return minimize(compute_loss, start * is_free, method="L-BFGS-B", bounds=bounds, options=options).x

    weights = minimize_loss(np.array(UNTUNED_WEIGHTS), np.ones(3, bool))
    is_kept = np.array([*(weights[:2] >= config.min_member_fraction * weights[:2].sum()), True])
    if weights[~is_kept].any():
        weights = minimize_loss(weights, is_kept)
    return EnsembleWeights(*require_finite("ensemble_weights", weights).tolist())


# ======================================================================================================================
# 16. Model loading
#
# Finds, loads and checks the two models. An invalid model is a SetupError: transformers would fill
# missing tensors with random values, and the scorer of section 13 cannot reproduce every architecture.
# ======================================================================================================================

MIN_LOADING_SECONDS = 4.0  # Importing transformers and loading a model cannot be interrupted.
MIN_TEXT_TOKENS = 256  # A shorter context or sliding window cannot hold a dialogue.
CHECK_TEXT = "A: Hello, how are you today?\nB: Fine, thanks. It's 12 o'clock!\n"
MAX_FLOAT32_ERROR = 2e-3  # The mean absolute error of a token's log-probability that rounding can explain.
MAX_HALF_PRECISION_ERROR = 0.1


class ModelKind(NamedTuple):
    parameter: str  # The notebook parameter that names the model's directory.
    default_names: tuple[str, ...]  # The directories to look for. The contest's model is first.
    class_name: str  # In transformers.
    architecture_suffixes: tuple[str, ...]


ASR_KIND = ModelKind(
    "ASR_MODEL",
    default_names=("whisper-small", "whisper-base", "whisper-tiny"),
    class_name="WhisperForConditionalGeneration",
    architecture_suffixes=("WhisperForConditionalGeneration",),
)
LM_KIND = ModelKind(
    "LM_MODEL",
    default_names=("qwen2.5-0.5b", "SmolLM2-360M", "SmolLM2-135M"),
    class_name="AutoModelForCausalLM",
    architecture_suffixes=("ForCausalLM", "LMHeadModel"),
)


def matches_kaggle_model_name(directory: Path, name: str) -> bool:
    """Kaggle spells qwen2.5-0.5b as qwen2-5-0-5b in a data set, and as qwen2.5/transformers/0.5b/1 in a model."""
    path = re.sub(r"/(transformers|pytorch|default|\d+)(?=/|$)", "", directory.as_posix().lower())
    return re.sub(r"[\W_]", "", path).endswith(re.sub(r"\W", "", name.lower()))


def find_default_model(kind: ModelKind, input_root: Path = KAGGLE_INPUT) -> Path:
    """Return the first of `kind.default_names` that is in $MODELS_DIR, in models/ or among Kaggle's inputs."""
    roots = [Path(root) for root in (os.environ.get("MODELS_DIR"), "models") if root]
    local_directories = [path for root in roots for path in sorted(root.glob("*/"))]
    kaggle_directories = [path.parent for path in iter_kaggle_inputs(input_root) if path.name == "config.json"]
    for name in kind.default_names:
        matches = [path for path in local_directories if path.name.lower() == name.lower()]
        matches += [path for path in kaggle_directories if matches_kaggle_model_name(path, name)]
        if matches:
            return matches[0]
    locations = " or ".join(str(root.absolute()) for root in roots)
    hint = f", or under {format_kaggle_inputs(input_root)}. Attach one" if input_root.is_dir() else ". Download one"
    names = ", ".join(kind.default_names)
    raise SetupError(f"None of {names} is in {locations}{hint}, or set {kind.parameter} to a model's directory.")


def check_model_files(directory: Path, kind: ModelKind) -> None:
    """Check the files without loading them. transformers would take a wrong path for a model id on the hub."""
    hint = f"Set {kind.parameter} to the directory of a complete model."
    weight_patterns = ("[!.]*.safetensors", "pytorch_model*.bin")
    for alternatives in (("config.json",), weight_patterns, ("tokenizer.json", "vocab.json")):
        if not any(any(directory.glob(pattern)) for pattern in alternatives):
            names = " or ".join(alternatives).replace("[!.]", "")
            raise SetupError(f"There is no {names} in {directory.absolute()}. {hint}")
    architectures = read_json_object(directory / "config.json").get("architectures") or []
    if not all(architecture.endswith(kind.architecture_suffixes) for architecture in architectures):
        example = kind.default_names[0]
        actual = ", ".join(architectures)
        raise SetupError(f"{directory} is the wrong kind of model for {kind.parameter}: {actual}, unlike {example}.")
    if kind == ASR_KIND and "no_timestamps_token_id" not in read_json_object(directory / "generation_config.json"):
        raise SetupError(f"{directory.absolute()} lacks Whisper's generation_config.json. {hint}")
    weight_map = read_json_object(directory / "model.safetensors.index.json").get("weight_map") or {}
    safetensors_paths = {*directory.glob(weight_patterns[0]), *(directory / name for name in weight_map.values())}
    for path in safetensors_paths or directory.glob(weight_patterns[1]):
        try:
            with path.open("rb") as file:
                if file.read(len(GIT_LFS_SIGNATURE)) == GIT_LFS_SIGNATURE:
                    raise SetupError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
            if path.suffix == ".safetensors":
                safetensors.safe_open(path, "numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise SetupError(f"{path} is damaged or missing ({format_error(error)}). Download it again.") from None


def find_model(kind: ModelKind, given: PathLike | None) -> Path:
    """Return the checked directory of the `given` model, or of the default one."""
    path = parse_optional_path(given)
    directory = resolve_input_path(path) if path else find_default_model(kind)
    check_model_files(directory, kind)
    logger.info("%s: %s", kind.parameter, directory)
    return directory.absolute()


def load_pretrained(kind: ModelKind, directory: Path, runtime: Runtime) -> tuple[Any, Any]:
    """Return the frozen transformers model in `directory`, and its tokenizer."""
    import transformers  # Takes seconds, so it is imported only after the first answer is written.

    transformers.logging.disable_progress_bar()
    model, loading_info = getattr(transformers, kind.class_name).from_pretrained(
        directory, dtype=runtime.dtype, local_files_only=True, output_loading_info=True
    )
    if missing_names := sorted(loading_info["missing_keys"]):
        unexpected_names = sorted(loading_info["unexpected_keys"])
        renamed = f", and has unknown ones such as {unexpected_names[0]!r}" if unexpected_names else ""
        raise SetupError(
            f"The checkpoint in {directory} lacks {len(missing_names)} tensors such as {missing_names[0]!r}{renamed}. "
            "Download it again, or save it with save_pretrained."
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, local_files_only=True)
    # Without its own files, transformers builds a default tokenizer that does not fit the vocabulary.
    token_ids = tokenizer(CHECK_TEXT, add_special_tokens=False).input_ids
    round_trip = tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
    fits_vocabulary = all(token in range(model.config.vocab_size) for token in [*token_ids, tokenizer.eos_token_id])
    if round_trip.strip() != CHECK_TEXT.strip() or not fits_vocabulary:
        raise SetupError(
            f"The tokenizer in {directory} does not fit the model, or has no end-of-text token. "
            "Download tokenizer.json and tokenizer_config.json again."
        )
    return model.to(runtime.device).eval().requires_grad_(False), tokenizer


def measure_scorer_error(scorer: Scorer, dtype: torch.dtype, budget: Budget) -> float:
    """Return the mean absolute difference per token between the scorer and the model's own forward pass."""
    model = copy_with_shared_weights(scorer.model)
    fast_scorer = Scorer(model, scorer.tokenizer, replace(scorer.runtime, dtype=dtype))
    tokens = scorer.tokenizer(CHECK_TEXT).input_ids
    requests = [Request.from_start(tokens[:end]) for end in range(2, len(tokens) + 1)]
    contexts = fast_scorer.extend_contexts(requests, KVCache(fast_scorer), PairConfig(), budget)
    actual = np.diff([context.log_prob for context in contexts], prepend=0)
    model.set_attn_implementation("eager")
    with torch.inference_mode():
        input_ids = copy_to_device(tokens, scorer.runtime.device)
        logits = model(input_ids[None], use_cache=False).logits[0, :-1]
        expected = -F.cross_entropy(logits.float(), input_ids[1:], reduction="none").cpu().numpy()
    return float(abs(actual - expected).mean())


def check_scorer(scorer: Scorer, budget: Budget) -> None:
    """Raise an error unless the scorer reproduces the model's own log-probabilities."""
    if scorer.max_text_tokens < MIN_TEXT_TOKENS:
        raise NotImplementedError(f"its context or sliding window has only {scorer.max_text_tokens} tokens")
    dtype = scorer.runtime.dtype
    if dtype != torch.float32 and measure_scorer_error(scorer, dtype, budget) < MAX_HALF_PRECISION_ERROR:
        return
    # Half precision alone can cause a large difference or an overflow, so the deciding comparison is in float32.
    error = measure_scorer_error(scorer, torch.float32, budget)
    if not error < MAX_FLOAT32_ERROR:
        raise NotImplementedError(f"the log-probabilities differ from the model's own by {error:.3g} per token")


@contextmanager
def convert_to_setup_error(message: str) -> Iterator[None]:
    """Raise any error inside the block, except a timeout, as a SetupError that starts with `message`."""
    try:
        yield
    except (BudgetTimeoutError, SetupError):
        raise
    except Exception as error:
        raise SetupError(f"{message} ({format_error(error)}).") from error


class OrderModels:
    """Loads each model on first use and holds it until `release`. The adapter, which is small, survives that."""

    def __init__(
        self,
        asr_model: PathLike | None = None,
        lm_model: PathLike | None = None,
        device: DeviceLike = None,
        dtype: DtypeLike = None,
    ) -> None:
        self.device = select_device(device)
        self.dtype = select_dtype(self.device, dtype)
        self.adapter: Adapter | None = None
        self._given_directories = {ASR_KIND: asr_model, LM_KIND: lm_model}
        self._directories: dict[ModelKind, Path] = {}
        self._whisper: Whisper | None = None
        self._order_model: OrderModel | None = None  # The language model, with `adapter` applied to it.
        self._batch_scale = 0.0  # The config value that the loaded models' runtimes were selected with.

    def find_directory(self, kind: ModelKind) -> Path:
        if kind not in self._directories:
            self._directories[kind] = find_model(kind, self._given_directories[kind])
        return self._directories[kind]

    def load_model(self, kind: ModelKind, config: Config, recovery: Recovery) -> tuple[Any, Any, Runtime]:
        """Return the transformers model, its tokenizer and a new runtime."""
        directory = self.find_directory(kind)
        budget = recovery.budget
        budget.check_deadline(max(MIN_LOADING_SECONDS, budget.startup_seconds))  # A slow start predicts a slow load.
        runtime = Runtime.select(self.device, self.dtype, config.batch_scale)
        with convert_to_setup_error(f"Cannot load {kind.parameter} from {directory}"):
            model, tokenizer = recovery.retry(partial(load_pretrained, kind, directory, runtime), detect_stalls=False)
        return model, tokenizer, runtime

    def load_scorer(self, config: Config, recovery: Recovery) -> Scorer:
        """Load and check the base language model."""
        with recovery.budget.record_span("loading models"):
            model, tokenizer, runtime = self.load_model(LM_KIND, config, recovery)
            with convert_to_setup_error(f"LM_MODEL is a {type(model).__name__}, which the scorer cannot run"):
                scorer = Scorer(model, tokenizer, runtime)
                recovery.retry(partial(check_scorer, scorer, recovery.budget), runtime)
        logger.info("Running on %s in %s.", runtime.device, runtime.dtype)
        return scorer

    def create_whisper(self, model: Any, tokenizer: Any, runtime: Runtime, config: TranscriptionConfig) -> Whisper:
        return Whisper(model, tokenizer, runtime, config)

    def get_whisper(self, config: TranscriptionConfig, recovery: Recovery) -> Whisper:
        self._release_if_batch_scale_changed(config)
        whisper = self._whisper
        if whisper is None:
            with recovery.budget.record_span("loading models"):
                loaded = self.load_model(ASR_KIND, config, recovery)
                with convert_to_setup_error("Cannot prepare ASR_MODEL"):
                    whisper = recovery.retry(partial(self.create_whisper, *loaded, config))
        elif whisper.config.get_values(TranscriptionConfig) != config.get_values(TranscriptionConfig):
            whisper = self.create_whisper(whisper.base_model, whisper.tokenizer, whisper.runtime, config)
        self._whisper = whisper
        return whisper

    def get_order_model(self, config: Config, recovery: Recovery) -> OrderModel:
        """Return the language model, with the adapter if there is one."""
        self._release_if_batch_scale_changed(config)
        if self._order_model is None:
            scorer = self.load_scorer(config, recovery)
            self._order_model = apply_adapter(scorer, self.adapter) if self.adapter else OrderModel(scorer)
        return self._order_model

    def get_base_model(self, config: Config, recovery: Recovery) -> OrderModel:
        """Return the language model without an adapter. If one has been applied, that requires loading it again."""
        if self.adapter:
            return OrderModel(self.load_scorer(config, recovery))
        return self.get_order_model(config, recovery)

    def set_adapter(self, adapter: Adapter, adapted_model: OrderModel) -> None:
        self.adapter = adapter
        self._order_model = adapted_model

    def load_adapter(self, saved: SavedWeights, config: Config, recovery: Recovery) -> None:
        """Use the adapter from a weights file."""
        base = self.get_base_model(config, recovery).scorer
        adapter = Adapter.from_saved(saved, base.model)
        self.set_adapter(adapter, apply_adapter(base, adapter))

    def release(self) -> None:
        self._whisper = None
        self._order_model = None
        release_memory()

    def _release_if_batch_scale_changed(self, config: Config) -> None:
        if config.batch_scale != self._batch_scale:
            self._batch_scale = config.batch_scale
            self.release()


# ======================================================================================================================
# 17. Planner
#
# Pure functions that fit work into a number of seconds. They estimate the size of work in turns or tokens, and convert
# it to seconds with the Throughput that earlier batches of this run measured. A *state* is a turn with one speaker.
# ======================================================================================================================

SECONDS_PER_TURN = 3.3  # The mean duration of the contest's turns.
BYTES_PER_SECOND = {".wav": 88_200, ".flac": 40_000}  # Of the contest's audio. Other formats are assumed lossy.
LOSSY_BYTES_PER_SECOND = 8_000
BEAM_WIDTH_FRACTIONS = (1.0, 0.8, 0.63, 0.43, 0.29, 0.0)  # Of beam_width_scale. The search takes the largest that fits.
# The tokens scored of each pair's second line, of which two are its speaker label. None is the whole line.
PAIR_TOKEN_LIMITS = (None, 18, 14, 11, 9, 7, 6, 5, 4, 3)
OVERRUN_TOKEN_LIMIT = 7  # If no limit reaches every dialogue. A smaller one would waste those that are transcribed.
# Points gained by SmolLM2-135M, as arguments of np.interp: by the number of training dialogues, and by the fraction
# of the widest search that is done.
TRAINING_GAIN_CURVE = ((0, 100, 400, 1288), (0.0, 0.4, 2.2, 3.8))
SEARCH_GAIN_CURVE = ((0, 0.3, 0.75, 1), (0.0, 1.0, 2.0, 2.3))


class Measurement(NamedTuple):
    """The size and the duration of one batch."""

    size: float
    seconds: float


@dataclass
class Throughput:
    """One Measurement per batch of each kind of work. The comments give the unit of its size."""

    transcription: list[Measurement] = field(default_factory=list)  # estimate_turn_equivalents
    pair_stage: list[Measurement] = field(default_factory=list)  # The same unit, for transcription and pair scoring.
    pair_scoring: list[Measurement] = field(default_factory=list)  # estimate_pair_tokens
    search: list[Measurement] = field(default_factory=list)  # estimate_search_tokens
    forward: list[Measurement] = field(default_factory=list)  # Tokens fed, with only the scorer's own time.


def estimate_unit_seconds(measurements: Sequence[Measurement]) -> float:
    """Return the seconds per unit of size in the latest batches, or 0 if there are none.

    The slowest batch is left out if it is over twice as slow as the others, which indicates a pause or a warm-up.
    """

    def compute_mean(batches: Sequence[Measurement]) -> float:
        return sum(batch.seconds for batch in batches) / max(1e-9, sum(batch.size for batch in batches))

    sorted_batches = sorted(measurements[-4:], key=lambda batch: compute_mean([batch]))
    if len(sorted_batches) > 1 and compute_mean(sorted_batches[-1:]) > 2 * compute_mean(sorted_batches[:-1]):
        sorted_batches.pop()
    return compute_mean(sorted_batches)


def estimate_audio_seconds(source: AudioSource | None) -> float:
    """Estimate a turn's duration. A file's size is used, because opening the file could block."""
    if isinstance(source, AudioArray):
        return len(source.samples) / source.sample_rate
    if source is None:
        return 0.0
    try:
        return source.stat().st_size / BYTES_PER_SECOND.get(source.suffix.lower(), LOSSY_BYTES_PER_SECOND)
    except OSError:
        return 0.0


def estimate_turn_equivalents(dialogue: Dialogue) -> float:
    """Return the size of a dialogue in turns. A turn of over 15 s counts as several, by its duration."""
    durations = [estimate_audio_seconds(source) for source in dialogue.audio]
    # The estimate from a file's size is too rough to rank ordinary turns; it serves only to find very long ones.
    return sum(seconds / SECONDS_PER_TURN if seconds > 15 else 1 for seconds in durations)


def estimate_line_tokens(problem: OrderingProblem, token_limit: int | None = None) -> list[int]:
    """Return the tokens fed for each state's line. The two tokens of the speaker label are shared in the trie."""
    return [max(1, len(tokens[:token_limit]) - 2) for tokens in problem.state_tokens]


def estimate_pair_tokens(result: PairResult) -> float:
    problem = result.problem
    scored_counts = np.isfinite(result.scores.transition[:-1]).sum(0)  # (states,)
    pair_tokens = scored_counts @ estimate_line_tokens(problem, result.scores.token_limit)
    return len(problem.prompt_tokens) + sum(estimate_line_tokens(problem)) + float(pair_tokens)


def plan_pair_token_limit(
    pending: Sequence[Dialogue], finished: Sequence[OrderingProblem], seconds_per_token: float, available_seconds: float
) -> int | None:
    """Return the largest limit that lets all `pending` dialogues be scored. `finished` gives the line lengths."""
    if not finished:
        return None

    def estimate_mean_line_tokens(token_limit: int | None) -> float:
        return statistics.fmean(count for problem in finished for count in estimate_line_tokens(problem, token_limit))

    line_count = sum(dialogue.turn_count for dialogue in pending)
    pair_count = sum(len(dialogue.unordered_chunks) ** 2 / 2 for dialogue in pending)  # Speakers alternate.
    line_tokens = line_count * estimate_mean_line_tokens(None)
    for token_limit in PAIR_TOKEN_LIMITS:
        if seconds_per_token * (line_tokens + pair_count * estimate_mean_line_tokens(token_limit)) <= available_seconds:
            return token_limit
    return OVERRUN_TOKEN_LIMIT


def estimate_search_tokens(problem: OrderingProblem, beam_width: int, config: SearchConfig) -> float:
    hypothesis_count = 1
    extension_count = 0
    for remaining_turns in range(problem.turn_count, 0, -1):
        candidate_count = hypothesis_count * (remaining_turns + 1) // 2 + 1  # Half are by the right speaker.
        hypothesis_count = min(candidate_count, get_expansion_count(beam_width, config))
        extension_count += hypothesis_count
    return len(problem.prompt_tokens) + extension_count * float(np.mean(estimate_line_tokens(problem)))


def select_beam_width(result: PairResult, config: SearchConfig, fraction: float = 1.0) -> int:
    """Return a width that grows with the pair model's expected error rate, and falls with the number of turns."""
    error_rate = max(0.0, 1 - result.prediction.confidence)
    width = round(fraction * config.beam_width_scale * math.sqrt(error_rate) / result.problem.turn_count)
    return min(config.max_beam_width, max(config.min_beam_width, width))


def plan_batch_size(item_seconds: Sequence[float] | Array, available_seconds: float) -> int:
    """Return how many leading items fit in `available_seconds`, and at least 1."""
    return max(1, int((np.cumsum(item_seconds) < available_seconds).sum()))


def plan_search_batch(
    token_counts: Array, seconds_per_token: float, available_seconds: float, max_batch_size: int, config: OrderConfig
) -> tuple[int, int]:
    """Return the widest level at which all pending dialogues fit the time, and the size of the next batch.

    A level is an index into BEAM_WIDTH_FRACTIONS, and `token_counts` is (pending dialogues, levels).
    """
    seconds = seconds_per_token * token_counts
    level = min(int((seconds.sum(0) > available_seconds).sum()), len(BEAM_WIDTH_FRACTIONS) - 1)
    batch_seconds = config.search_batch_time_fraction * available_seconds
    return level, plan_batch_size(seconds[:max_batch_size, level], batch_seconds)


def select_training_size(training_seconds: Array, search_seconds: float, available_seconds: float) -> int:
    """Return the n that gains most, if training on n dialogues takes training_seconds[n] away from the search."""
    sizes = np.arange(len(training_seconds))
    seconds_left = available_seconds - training_seconds
    search_fractions = seconds_left / max(search_seconds, 1e-9)
    gains = np.interp(sizes, *TRAINING_GAIN_CURVE) + np.interp(search_fractions, *SEARCH_GAIN_CURVE)
    gains += 1e-6 * sizes  # Past the measured curve, more dialogues are still assumed to be better.
    return int(np.where(seconds_left >= 0, gains, -np.inf).argmax())


class TrainingPlan(NamedTuple):
    train_size: int  # Dialogues to train on, after the validation set. 0 skips fine-tuning.
    reserved_seconds: float  # To be left after training: for validation, new pair scores and the search.
    ensemble_seconds: float = 0.0  # What new pair scores and the search take if both models have weight.
    required_seconds: float = 0.0  # If fine-tuning is skipped, the remaining time with which it would not be.


def plan_training(
    candidates: Sequence[Dialogue],
    pair_results: Sequence[PairResult],
    throughput: Throughput,
    remaining_seconds: float,
    config: OrderConfig,
) -> TrainingPlan:
    """Divide `remaining_seconds` between fine-tuning on leading `candidates` and searching the test dialogues."""
    if len(candidates) <= config.validation_size:
        return TrainingPlan(0, 0.0)
    seconds_per_token = estimate_unit_seconds(throughput.pair_scoring)
    pair_tokens = np.array([estimate_pair_tokens(result) for result in pair_results])
    max_search_tokens = [
        estimate_search_tokens(result.problem, select_beam_width(result, config), config) for result in pair_results
    ]
    rescoring_seconds = seconds_per_token * pair_tokens.sum()
    validation_seconds = seconds_per_token * config.validation_size * pair_tokens.mean()
    search_seconds = seconds_per_token * sum(max_search_tokens)

    # Entry n of these arrays is for training on n dialogues. The validation set must also be transcribed.
    untranscribed_turns = [dialogue.turn_count * dialogue.needs_transcription for dialogue in candidates]
    transcribed_turns = np.cumsum([0, *untranscribed_turns])[config.validation_size :]
    trained_turns = np.cumsum([0, *(dialogue.turn_count for dialogue in candidates[config.validation_size :])])
    tokens_per_turn = np.mean([len(tokens) for result in pair_results for tokens in result.problem.state_tokens])
    seconds_per_trained_turn = tokens_per_turn * config.training_cost_ratio * estimate_unit_seconds(throughput.forward)
    total_seconds = (
        transcribed_turns * estimate_unit_seconds(throughput.transcription)
        + trained_turns * seconds_per_trained_turn
        + 2 * validation_seconds  # For the untuned model and the tuned one.
        + rescoring_seconds
    )
    total_seconds[0] = 0

    usable_fraction = 1 - config.reserved_time_fraction
    available_seconds = usable_fraction * remaining_seconds
    train_size = select_training_size(total_seconds, search_seconds, available_seconds)
    train_size = max(train_size, min(config.min_train_size, len(total_seconds) - 1))
    if not train_size:
        required_seconds = max(1.0, available_seconds)
        while not select_training_size(total_seconds, search_seconds, required_seconds):
            required_seconds *= 1.05
        return TrainingPlan(0, 0.0, required_seconds=required_seconds / usable_fraction)
    # An ensemble of both models doubles the cost of scoring. Further adapters get only the time that this leaves.
    ensemble_seconds = float(2 * (rescoring_seconds + search_seconds))
    spare_seconds = max(0, available_seconds - total_seconds[train_size])
    scoring_seconds = min(ensemble_seconds, rescoring_seconds + spare_seconds)
    unplanned_seconds = remaining_seconds - available_seconds
    return TrainingPlan(train_size, float(validation_seconds + scoring_seconds + unplanned_seconds), ensemble_seconds)


# ======================================================================================================================
# 18. Ordering stages
#
# Each stage runs the algorithms above in batches that the planner sizes, under the recovery policy, and records its
# throughput. Stages return or yield new values and never change a dialogue. A generator yields after each batch, so
# that a timeout loses only the batch in progress.
# ======================================================================================================================


class StageEnvironment(NamedTuple):
    """What every stage needs besides its data."""

    models: OrderModels
    config: OrderConfig
    throughput: Throughput
    recovery: Recovery

    @property
    def budget(self) -> Budget:
        return self.recovery.budget


class StageUpdate(NamedTuple):
    """What a stage produced for one dialogue."""

    dialogue: Dialogue  # With its transcript, if it has one by now.
    outcome: PairResult | Prediction | Failure | None = None


def transcribe_batch(
    dialogues: Sequence[Dialogue], upcoming: Sequence[Dialogue], transcriber: DialogueTranscriber, env: StageEnvironment
) -> list[StageUpdate]:
    """Transcribe those of `dialogues` that need it, while the audio of `upcoming` is read."""
    untranscribed = [dialogue for dialogue in dialogues if dialogue.needs_transcription]
    updates = {dialogue: StageUpdate(dialogue) for dialogue in dialogues}
    if untranscribed:
        transcriber.prefetch_audio([*untranscribed, *upcoming])
        whisper = env.models.get_whisper(env.config, env.recovery)
        start_seconds = env.budget.elapsed_seconds
        with env.budget.record_span("speech recognition"):
            work = partial(transcriber.transcribe_dialogues, whisper)
            outcomes = env.recovery.map_batch(work, untranscribed, whisper.runtime)
            trim_heap()
        size = sum(map(estimate_turn_equivalents, untranscribed))
        env.throughput.transcription.append(Measurement(size, env.budget.elapsed_seconds - start_seconds))
        for dialogue, outcome in zip(untranscribed, outcomes, strict=True):
            if isinstance(outcome, Failure):
                updates[dialogue] = StageUpdate(dialogue, outcome)
            else:
                updates[dialogue] = StageUpdate(replace(dialogue, transcript=outcome))
    return list(updates.values())


def score_pair_batch(
    dialogues: Sequence[Dialogue], model: OrderModel, token_limit: int | None, env: StageEnvironment
) -> list[StageUpdate]:
    scorer = model.scorer
    start_seconds = env.budget.elapsed_seconds
    start_token_count = scorer.fed_token_count
    start_scoring_seconds = scorer.scoring_seconds
    with env.budget.record_span("pair scores"):
        work = partial(run_pair_model, model=model, config=env.config, budget=env.budget, token_limit=token_limit)
        outcomes = env.recovery.map_batch(work, dialogues, scorer.runtime)
    token_count = sum(estimate_pair_tokens(outcome) for outcome in outcomes if isinstance(outcome, PairResult))
    if token_count:
        env.throughput.pair_scoring.append(Measurement(token_count, env.budget.elapsed_seconds - start_seconds))
        fed_token_count = scorer.fed_token_count - start_token_count
        env.throughput.forward.append(Measurement(fed_token_count, scorer.scoring_seconds - start_scoring_seconds))
    return [StageUpdate(dialogue, outcome) for dialogue, outcome in zip(dialogues, outcomes, strict=True)]


def select_pair_token_limit(
    pending: Sequence[Dialogue], finished: Sequence[OrderingProblem], env: StageEnvironment
) -> int | None:
    """Plan the token limit for the time that transcribing `pending` will leave."""
    untranscribed_size = sum(
        estimate_turn_equivalents(dialogue) for dialogue in pending if dialogue.needs_transcription
    )
    transcription_seconds = untranscribed_size * estimate_unit_seconds(env.throughput.transcription)
    available_seconds = (1 - env.config.reserved_time_fraction) * env.budget.remaining_seconds - transcription_seconds
    seconds_per_token = estimate_unit_seconds(env.throughput.pair_scoring)
    return plan_pair_token_limit(pending, finished, seconds_per_token, available_seconds)


def switch_to_int8(model: OrderModel, env: StageEnvironment) -> tuple[OrderModel, StageEnvironment]:
    """Return a model and an environment that multiply in int8, which loses fewer points than more truncation does."""
    env.recovery.log_warning("The first pass runs in int8, to fit the time.")
    scorer = env.recovery.retry(model.scorer.quantize)
    return model._replace(scorer=scorer), env._replace(config=replace(env.config, asr_int8=1), throughput=Throughput())


def run_pair_stage(
    dialogues: Sequence[Dialogue], env: StageEnvironment, *, may_truncate: bool = False
) -> Iterator[list[StageUpdate]]:
    """Transcribe `dialogues` and order them with the pair model, smallest first, since those gain most per second.

    With `may_truncate`, if time is too short for all, only the start of each line is scored, and in int8 if faster.
    """
    config = env.config
    model = env.models.get_order_model(config, env.recovery)
    progress = ProgressLogger("pair scores", env.budget)
    pending = sorted(dialogues, key=estimate_turn_equivalents)
    sizes = [estimate_turn_equivalents(dialogue) for dialogue in pending]
    max_batch_size = model.scorer.runtime.scale_batch_size(config.dialogue_batch_size)
    batch_size = max(1, max_batch_size // 8)  # The first batch is small, because the speed is not known yet.
    finished: list[OrderingProblem] = []
    is_quantized = False
    start = 0
    with closing(DialogueTranscriber(config, env.budget)) as transcriber:
        while start < len(pending):
            # A much larger dialogue has another speed, and a timeout on it must not cost the others.
            end = start + sum(size <= 4 * sizes[start] for size in sizes[start : start + batch_size])
            start_seconds = env.budget.elapsed_seconds
            updates = transcribe_batch(pending[start:end], pending[end : end + max_batch_size], transcriber, env)
            yield updates
            transcribed = [dialogue for dialogue, failure in updates if failure is None]
            token_limit = None
            if may_truncate:
                token_limit = select_pair_token_limit([*transcribed, *pending[end:]], finished[-100:], env)
            if token_limit:
                env.recovery.log_warning("Only the start of each turn is scored at first, to reach every dialogue.")
            if token_limit and not is_quantized and is_int8_faster(model.scorer.runtime):
                model, env = switch_to_int8(model, env)
                is_quantized = True
            if is_quantized:  # Any limit marks the scores as provisional.
                token_limit = token_limit or config.max_turn_tokens
            updates = score_pair_batch(transcribed, model, token_limit, env)
            yield updates
            finished += [outcome.problem for _, outcome in updates if isinstance(outcome, PairResult)]
            batch_seconds = env.budget.elapsed_seconds - start_seconds
            env.throughput.pair_stage.append(Measurement(sum(sizes[start:end]), batch_seconds))
            progress.update(sum(sizes[:end]) / sum(sizes))

            start = end
            seconds_per_turn = estimate_unit_seconds(env.throughput.pair_stage)
            dialogue_seconds = [seconds_per_turn * size for size in sizes[start : start + max_batch_size]]
            available_seconds = config.pair_batch_time_fraction * env.budget.remaining_seconds
            batch_size = plan_batch_size(dialogue_seconds, available_seconds)


def run_search_stage(pair_results: Sequence[PairResult], env: StageEnvironment) -> Iterator[list[StageUpdate]]:
    """Search each dialogue with the widest beams that fit the time, in order of expected errors per token."""
    config = env.config
    budget = env.budget
    model = env.models.get_order_model(config, env.recovery)
    runtime = model.scorer.runtime

    def compute_priority(result: PairResult) -> float:
        token_count = estimate_search_tokens(result.problem, config.min_beam_width, config)
        return (1 - result.prediction.confidence) / token_count

    pending = sorted(pair_results, key=compute_priority, reverse=True)
    widths = np.zeros((len(pending), len(BEAM_WIDTH_FRACTIONS)), np.int64)  # (dialogues, levels)
    token_counts = np.zeros(widths.shape)
    for row, result in enumerate(pending):
        widths[row] = [select_beam_width(result, config, fraction) for fraction in BEAM_WIDTH_FRACTIONS]
        token_counts[row] = [estimate_search_tokens(result.problem, int(width), config) for width in widths[row]]

    progress = ProgressLogger("search", budget)
    reserved_seconds = config.reserved_time_fraction * budget.remaining_seconds
    start = 0
    while start < len(pending):
        seconds_per_token = estimate_unit_seconds(env.throughput.pair_scoring + env.throughput.search)
        # check_deadline stops one forward pass before the deadline.
        pass_seconds = seconds_per_token * runtime.scale_batch_size(config.lm_batch_tokens)
        available_seconds = budget.remaining_seconds - reserved_seconds - pass_seconds
        max_batch_size = runtime.scale_batch_size(config.dialogue_batch_size)
        level, batch_size = plan_search_batch(
            token_counts[start:], seconds_per_token, available_seconds, max_batch_size, config
        )
        if level:  # Level 0 has the widest beams.
            env.recovery.log_warning("The beams are narrowed to fit the time.")

        end = start + batch_size
        tasks = list(zip(pending[start:end], widths[start:end, level].tolist(), strict=True))
        start_seconds = budget.elapsed_seconds
        with budget.record_span("search"):
            work = partial(run_search, model=model, config=config, budget=budget)
            outcomes = env.recovery.map_batch(work, tasks, runtime)
        batch_tokens = token_counts[start:end, level].sum()
        env.throughput.search.append(Measurement(batch_tokens, budget.elapsed_seconds - start_seconds))
        dialogues = [result.problem.dialogue for result in pending[start:end]]
        yield [StageUpdate(dialogue, outcome) for dialogue, outcome in zip(dialogues, outcomes, strict=True)]
        progress.update(token_counts[:end, level].sum() / token_counts[:, level].sum())
        start = end


def transcribe_training_set(
    candidates: Sequence[LabeledDialogue], pair_results: Sequence[PairResult], env: StageEnvironment
) -> list[LabeledDialogue]:
    """Return as many leading `candidates` as the plan asks for, transcribed. Each batch's speed revises the plan."""
    config = env.config
    runtime = env.models.get_order_model(config, env.recovery).scorer.runtime
    batch_size = 4 * runtime.scale_batch_size(config.dialogue_batch_size)
    progress = ProgressLogger("training audio", env.budget)
    dialogues = [labeled.dialogue for labeled in candidates]
    start = 0
    with closing(DialogueTranscriber(config, env.budget)) as transcriber:
        while True:
            plan = plan_training(dialogues, pair_results, env.throughput, env.budget.remaining_seconds, config)
            planned_count = plan.train_size + config.validation_size
            if not plan.train_size or start >= planned_count:
                break
            end = min(start + batch_size, planned_count)
            updates = transcribe_batch(dialogues[start:end], dialogues[end : end + batch_size], transcriber, env)
            dialogues[start:end] = [update.dialogue for update in updates]
            progress.update(end / planned_count)
            start = end
    return [LabeledDialogue(dialogues[index], candidates[index].true_order) for index in range(start)]


def select_training_dialogues(
    candidates: Sequence[LabeledDialogue], test_dialogues: Iterable[Dialogue], recovery: Recovery
) -> list[LabeledDialogue]:
    """Drop candidates with no text at all, and those with a test dialogue's turns, whose order would be a leak."""
    incomplete = [
        labeled.dialogue
        for labeled in candidates
        if labeled.dialogue.transcript.problems or not all(labeled.dialogue.transcript.texts or [""])
    ]
    if incomplete:
        ids = ", ".join(dialogue.id for dialogue in incomplete[:10])
        first_problem = (*incomplete[0].transcript.problems, *incomplete[0].problems, "a turn has no text")[0]
        recovery.log_warning(f"{len(incomplete)} training dialogues lack text ({ids}); in the first, {first_problem}.")
    test_texts = {frozenset(dialogue.transcript.texts) for dialogue in test_dialogues}
    return [
        labeled
        for labeled in candidates
        if any(labeled.dialogue.transcript.texts) and frozenset(labeled.dialogue.transcript.texts) not in test_texts
    ]


def score_held_out(
    validation_set: Sequence[LabeledDialogue], model: OrderModel, env: StageEnvironment
) -> list[PairResult]:
    runtime = model.scorer.runtime
    results: list[PairResult] = []

    def score_next_batch() -> list[PairResult]:
        batch = validation_set[len(results) :][: runtime.scale_batch_size(env.config.dialogue_batch_size)]
        return run_pair_model([labeled.dialogue for labeled in batch], model, env.config, env.budget)

    while len(results) < len(validation_set):
        results += env.recovery.retry(score_next_batch, runtime)
    return results


class FineTuningResult(NamedTuple):
    model: OrderModel
    adapter: Adapter
    brier_scores: Array  # (2, validation_size) Of the untuned model, then of the ensemble.


def run_fine_tuning_stage(
    dialogues: Sequence[LabeledDialogue], plan: TrainingPlan, rng: np.random.Generator, env: StageEnvironment
) -> FineTuningResult:
    """Hold out the first `validation_size` dialogues, train on the others, and weight the two models."""
    config = env.config
    budget = env.budget
    validation_set = dialogues[: config.validation_size]
    train_set = dialogues[config.validation_size :]
    logger.info("Fine-tuning on %d dialogues, with %d held out.", len(train_set), len(validation_set))
    base_model = env.models.get_base_model(config, env.recovery)
    base = base_model.scorer
    with budget.record_span("validation"):
        untuned_results = score_held_out(validation_set, base_model, env)
    with budget.record_span("fine-tuning"):
        adapter = train_adapter(
            base, train_set, budget.remaining_seconds - plan.reserved_seconds, config, rng, env.recovery
        )
    with budget.record_span("validation"):
        tuned_results = score_held_out(validation_set, env.recovery.retry(partial(apply_adapter, base, adapter)), env)
        held_out = [
            HeldOutScores(tuned.problem, labeled.true_order, untuned.scores, tuned.scores)
            for labeled, untuned, tuned in zip(validation_set, untuned_results, tuned_results, strict=True)
        ]
        if budget.remaining_seconds < plan.ensemble_seconds:  # Only the model with the larger weight is affordable.
            config = replace(config, min_member_fraction=0.5)
        weights = fit_ensemble_weights(held_out, config, budget)
        adapter = replace(adapter, ensemble_weights=weights)
        model = env.recovery.retry(partial(apply_adapter, base, adapter))
        brier_scores = np.array(
            [
                [scores.compute_brier_score(choice, config) for scores in held_out]
                for choice in (UNTUNED_WEIGHTS, weights)
            ]
        )
    fitted = (
        f"untuned model {weights.untuned:.2f}, tuned model {weights.tuned:.2f}, position prior {weights.position:.2f}"
    )
    change = " to ".join(f"{100 * score:.2f}" for score in brier_scores.mean(1))
    env.recovery.log_warning(f"Fitted weights: {fitted}. The held-out Brier score went from {change}.")
    return FineTuningResult(model, adapter, brier_scores)


class Example(NamedTuple):
    """The intermediate results for one training dialogue. The matrices are (chunks, chunks), with NaN for no value."""

    dialogue: DialogueResult  # After the search.
    truth: list[int]  # The true order.
    follow: Array  # The log-probability of the column's turn immediately after the row's.
    before: Array  # The pair model's probability that the row comes before the column.
    prompt: str  # What the language model reads before each pair of lines.


def build_example(labeled: LabeledDialogue, env: StageEnvironment) -> Example:
    config = env.config
    model = env.models.get_order_model(config, env.recovery)
    ((dialogue, failure),) = transcribe_batch([labeled.dialogue], [], DialogueTranscriber(config, env.budget), env)
    if isinstance(failure, Failure):
        raise RetriesExhaustedError(failure.message)
    with env.budget.record_span("example"):
        runtime = model.scorer.runtime
        (result,) = env.recovery.retry(partial(run_pair_model, [dialogue], model, config, env.budget), runtime)
        tasks = [(result, select_beam_width(result, config))]
        (prediction,) = env.recovery.retry(partial(run_search, tasks, model, config, env.budget), runtime)

    chunks = np.array(dialogue.unordered_chunks)
    state_chunks = chunks[result.problem.state_turns]
    follow = np.full((dialogue.turn_count, dialogue.turn_count), np.nan)
    # Where a turn has two states, fmax keeps the likelier.
    np.fmax.at(follow, np.ix_([*state_chunks, dialogue.prefix[-1]], state_chunks), result.scores.transition)
    before = np.full(follow.shape, np.nan)
    before[np.ix_(chunks, chunks)] = result.prediction.precedence
    prompt = model.scorer.tokenizer.decode(result.problem.prompt_tokens)
    return Example(DialogueResult(dialogue, prediction), list(labeled.true_order), follow, before, prompt)


class DialogueAnalysis(NamedTuple):
    """One dialogue's result beside its true order."""

    dialogue: DialogueResult
    truth: list[int]  # The true order.
    stage_scores: dict[str, float]  # From 0 to 100, after each step that ran, in order.
    cause: str  # Of the lost points: one of ERROR_CAUSES, or "" if none are lost.

    @property
    def score(self) -> float:
        return 100 * score_dialogue(self.dialogue.answer, invert_permutation(self.truth))


ERROR_CAUSES = {
    "speaker split": "the speakers, as heard, do not alternate in the true order",
    "search": "the model prefers the true order, but the search did not find it",
    "model": "the model prefers a wrong order, or is so unsure that another order has the higher expected score",
    "time": "the dialogue did not reach the search, or no time was left to score its true order",
}


class ErrorAnalysis(NamedTuple):
    dialogues: list[DialogueAnalysis]  # Worst first.

    @property
    def stage_scores(self) -> dict[str, float]:
        """The split's score after each step."""
        steps = self.dialogues[0].stage_scores
        return {step: statistics.fmean(item.stage_scores[step] for item in self.dialogues) for step in steps}

    @property
    def lost_points(self) -> dict[str, float]:
        """The points lost to each cause. With the score, they sum to 100."""
        return {
            cause: sum(100 - item.score for item in self.dialogues if item.cause == cause) / len(self.dialogues)
            for cause in ERROR_CAUSES
        }

    def format_summary(self) -> str:
        lines = [f"Score after {step:<24}{score:6.2f}" for step, score in self.stage_scores.items()]
        for cause, points in self.lost_points.items():
            lines.append(f"Lost to {cause:<28}{points:6.2f}  ({ERROR_CAUSES[cause]})")
        return "\n".join(lines)


def has_wrong_speakers(result: DialogueResult, true_order: Sequence[int]) -> bool:
    """Return whether diarization contradicts alternation. Given speakers are right by definition."""
    if not result.dialogue.has_audio or result.dialogue.given_speakers or not result.speakers:
        return False
    return any(result.speakers[first] == result.speakers[second] for first, second in pairwise(true_order))


def iter_error_causes(
    searched: Sequence[tuple[DialogueResult, list[int]]], env: StageEnvironment
) -> Iterator[tuple[str, str]]:
    """Score the true order of each searched dialogue. Yield its id, and whether the search or the model is at fault."""
    config = env.config
    model = env.models.get_order_model(config, env.recovery)

    def score_true_orders(batch: Sequence[tuple[DialogueResult, list[int]]]) -> list[float]:
        problems = [(build_ordering_problem(result.dialogue, model, config), truth) for result, truth in batch]
        jobs = [score_complete_path(problem, get_true_path(problem, truth), config) for problem, truth in problems]
        return run_jobs(model.scorer, jobs, config, env.budget)

    for batch in batched(searched, model.scorer.runtime.scale_batch_size(config.dialogue_batch_size)):
        true_scores = env.recovery.retry(partial(score_true_orders, batch), model.scorer.runtime)
        for (result, truth), true_score in zip(batch, true_scores, strict=True):
            is_missed = truth != result.prediction.best_order and true_score > result.prediction.best_order_score
            yield result.id, "search" if is_missed else "model"


# ======================================================================================================================
# 19. OrderRun and Orderer
#
# The public interface. OrderRun calls the stages on a split, applies their results and writes the output. Orderer runs
# the same stages on dialogues in memory, and keeps its models between calls.
# ======================================================================================================================

MIN_EXAMPLE_SECONDS = 100  # The remaining time that OrderRun.example requires.
EXAMPLE_TURN_COUNT = 9  # A dialogue of this size is easy to read.


class CachedPairResult(NamedTuple):
    """A PairResult with what it was computed from."""

    result: PairResult
    config_values: dict[str, Any]  # The fields of PairConfig.
    adapter: Adapter | None


class OrderRun(Run[OrderConfig]):
    """Solves one split: call `order_by_pairs`, optionally `fine_tune`, then `search` and `report`.

    `test_dir` may also be a list of Dialogue. `models` replaces `asr_model`, `lm_model`, `device` and `dtype`.
    """

    weights_kind = "Find the Order adapter"

    def __init__(
        self,
        test_dir: PathLike | list[Dialogue] = "dataset/test_public",
        *,
        train_dir: PathLike | None = None,
        asr_model: PathLike | None = None,
        lm_model: PathLike | None = None,
        output: PathLike | None = "answers.json",
        budget: Budget | float | None = None,
        seed: int = 0,
        save_weights: PathLike | None = None,
        load_weights: PathLike | None = None,
        config: ConfigLike = None,
        device: DeviceLike = None,
        dtype: DtypeLike = None,
        models: OrderModels | None = None,
    ) -> None:
        super().__init__(OrderConfig.parse(config), budget)
        self.seed = parse_seed(seed)
        self.train_directory = parse_optional_path(train_dir)
        self.throughput = Throughput()
        self.trial: Array | None = None  # FineTuningResult.brier_scores
        self._pair_cache: dict[str, CachedPairResult] = {}
        self._has_pair_stage_run = False
        self._answers_by_step: dict[str, dict[str, list[int]]] = {}  # For the error analysis.
        self._train_dialogues: dict[str, LabeledDialogue] | None = None
        self._transcription_values = self.config.get_values(TranscriptionConfig)
        with self.budget.charge_stage("Set-up"):
            with self.budget.record_span("set-up"):
                self.test_directory = None
                if not isinstance(test_dir, list):
                    self.test_directory = resolve_input_path(test_dir)
                    test_dir = read_split(self.test_directory)
                self.dialogues = [DialogueResult(dialogue, predict_prefix_first(dialogue)) for dialogue in test_dir]
                self._answers_by_step["the prefix"] = self.answers
                self._has_audio = any(dialogue.has_audio for dialogue in test_dir)
                self.models = models or OrderModels(asr_model, lm_model, device, dtype)
                for kind in [ASR_KIND, LM_KIND] if self._has_audio else [LM_KIND]:
                    self.models.find_directory(kind)
                load_path = self.prepare_paths(output, save_weights, load_weights)
                self._saved_weights = read_weights(load_path, self.weights_kind) if load_path else None
                if self.output:
                    validate_output_path(self.output, filter(None, [self.test_directory, self.train_directory]))
            # An output from an earlier run is replaced only once the models are known to load.
            if self.output and not self.output.exists():
                self.write_output()
            with suppress(BudgetTimeoutError):  # The first stage reports that the time has run out.
                self.recovery.call(self._load_models)
            self.write_output()
        if self.output:
            input_kind = "audio" if self._has_audio else "text"
            logger.info("%d dialogues as %s; a first answer is in %s.", len(self.dialogues), input_kind, output)

    @property
    def answers(self) -> dict[str, list[int]]:
        return {result.id: result.answer for result in self.dialogues}

    def format_output(self) -> str:
        return json.dumps(self.answers)

    def order_by_pairs(self) -> None:
        """Transcribe the dialogues and order them with the pair model."""
        self._has_pair_stage_run = True
        self.run_stage("Pair scores", self._order_by_pairs)
        self._record_step("pair scores")

    def fine_tune(self) -> None:
        """Train on `train_dir` if the planner expects a gain, and weight the result on held-out dialogues."""
        adapter_before = self.models.adapter
        self.run_stage("Fine-tuning", self._fine_tune)
        if self.models.adapter is not adapter_before:
            self._record_step("fine-tuning")
        tensors = self.models.adapter.to_tensors() if self.models.adapter else None
        self.run_stage("Saving weights", partial(self.write_weights_if_requested, tensors))

    def search(self) -> None:
        """Order the dialogues with a beam search in their full context."""
        self.run_stage("Search", self._search)
        self._record_step("the search")

    def example(self, dialogue_id: str | int | None = None) -> Example | None:
        """Order one training dialogue, by default a short one. Return its intermediate results, or None."""
        return self.run_stage("The example", partial(self._build_example, dialogue_id))

    def analyze(self) -> ErrorAnalysis | None:
        """Compare the answers with the split's true ones, if it has any. Call it only after the last stage."""
        true_answers = self._read_true_answers()
        labeled = [
            (result, invert_permutation(true_answers[result.id]))
            for result in self.dialogues
            if len(true_answers.get(result.id, ())) == result.dialogue.turn_count > 0
        ]
        if not labeled:
            return None
        wrong = [(result, truth) for result, truth in labeled if result.order != truth]
        causes = {
            result.id: "speaker split" if has_wrong_speakers(result, truth) else "time" for result, truth in wrong
        }
        searched = [
            (result, truth) for result, truth in wrong if result.stage == "search" and causes[result.id] == "time"
        ]
        if searched:
            self.run_stage("The error analysis", partial(self._find_error_causes, searched, causes))
        analyses = []
        for result, truth in labeled:
            stage_scores = {
                step: 100 * score_dialogue(answers[result.id], true_answers[result.id])
                for step, answers in self._answers_by_step.items()
            }
            analyses.append(DialogueAnalysis(result, truth, stage_scores, causes.get(result.id, "")))
        return ErrorAnalysis(sorted(analyses, key=lambda analysis: analysis.score))

    def report(self) -> float | None:
        """Print the summary and free the models. Return the official score if the split has its true answers."""
        stage_counts = Counter(result.stage for result in self.dialogues)
        counts = ", ".join(f"{stage} {stage_counts[stage]}" for stage in STAGES)
        lines = [f"Dialogues by the last stage they reached: {counts}"]
        if self._has_audio:
            fallback_count = sum(result.dialogue.transcript.fallback_count for result in self.dialogues)
            lines.append(f"Segments transcribed again with Whisper's full window: {fallback_count}")
        self.print_summary([*lines, *format_problems(self.dialogues)])
        self.models.release()
        true_answers = self._read_true_answers()
        if not true_answers:
            return None
        score = score_answers(self.answers, true_answers)
        print_text(f"Score: {score:.2f}")
        return score

    def _read_true_answers(self) -> dict[str, list[int]]:
        """Return the test split's true answers, or none if it has no valid ones."""
        labels_path = find_labels_path(self.test_directory) if self.test_directory else None
        try:
            return parse_true_answers(read_json_object(labels_path)) if labels_path else {}
        except SetupError as error:
            print_text(f"No score from {labels_path}. {error}")
            return {}

    def _record_step(self, step: str) -> None:
        self._answers_by_step.pop(step, None)  # A step that is run again moves to the end.
        self._answers_by_step[step] = self.answers

    def _find_error_causes(self, searched: Sequence[tuple[DialogueResult, list[int]]], causes: dict[str, str]) -> None:
        env = self._prepare_environment()
        with self.budget.record_span("error analysis"):
            causes.update(iter_error_causes(searched, env))

    def _load_models(self) -> None:
        if self._saved_weights is not None and not self.models.adapter:
            self.models.load_adapter(self._saved_weights, self.config, self.recovery)
        self.models.get_order_model(self.config, self.recovery)
        if any(result.dialogue.needs_transcription for result in self.dialogues if is_orderable(result.dialogue)):
            self.models.get_whisper(self.config, self.recovery)

    def _prepare_environment(self) -> StageEnvironment:
        """Drop the transcripts that a config change has outdated, and load the models that are not in memory."""
        transcription_values = self.config.get_values(TranscriptionConfig)
        if transcription_values != self._transcription_values:
            self._transcription_values = transcription_values
            self._train_dialogues = None
            for result in self.dialogues:
                if result.dialogue.has_audio:
                    result.dialogue = replace(result.dialogue, transcript=Transcript())
            self._pair_cache = {key: cached._replace(config_values={}) for key, cached in self._pair_cache.items()}
        self._load_models()
        return StageEnvironment(self.models, self.config, self.throughput, self.recovery)

    def _has_current_pair_result(self, dialogue_id: str) -> bool:
        cached = self._pair_cache.get(dialogue_id)
        if cached is None or cached.result.scores.token_limit:
            return False
        return cached.adapter is self.models.adapter and cached.config_values == self.config.get_values(PairConfig)

    def _apply_batches(self, batches: Iterable[list[StageUpdate]]) -> None:
        """Apply each batch of updates as it arrives, and write the output. Nothing else changes a prediction."""
        results = {result.id: result for result in self.dialogues}
        for updates in batches:
            for dialogue, outcome in updates:
                result = results[dialogue.id]
                result.dialogue = dialogue
                result.error = f"processing failed ({outcome.message})" if isinstance(outcome, Failure) else ""
                if isinstance(outcome, Prediction):
                    result.prediction = outcome
                elif isinstance(outcome, PairResult):
                    # A search that started from the same pair scores is still valid, and is the better answer.
                    if result.stage != "search" or not self._has_current_pair_result(result.id):
                        result.prediction = outcome.prediction
                    config_values = self.config.get_values(PairConfig)
                    self._pair_cache[result.id] = CachedPairResult(outcome, config_values, self.models.adapter)
            if any(isinstance(update.outcome, Prediction | PairResult) for update in updates):
                self.write_output()

    def _order_by_pairs(self) -> None:
        env = self._prepare_environment()
        orderable = [result for result in self.dialogues if is_orderable(result.dialogue)]
        may_truncate = all(result.stage == "prefix" for result in orderable)  # It must not replace a better answer.
        self._apply_batches(run_pair_stage([result.dialogue for result in orderable], env, may_truncate=may_truncate))
        self._refresh_pair_results(env)

    def _refresh_pair_results(self, env: StageEnvironment) -> list[PairResult]:
        """Recompute the pair results that are truncated, or from another config or adapter. Return all current ones."""
        cached = [result for result in self.dialogues if result.id in self._pair_cache]
        outdated = [result.dialogue for result in cached if not self._has_current_pair_result(result.id)]
        self._apply_batches(run_pair_stage(outdated, env))
        return [self._pair_cache[result.id].result for result in cached if self._has_current_pair_result(result.id)]

    def _require_pair_stage(self, method_name: str) -> None:
        if not self._has_pair_stage_run:
            raise StageOrderError(f"{method_name}() requires pair scores. Call order_by_pairs() first.")

    def _get_train_dialogues(self) -> dict[str, LabeledDialogue]:
        """Return the training dialogues by id. They keep their transcripts between calls."""
        if self._train_dialogues is None and self.train_directory:
            labeled = read_labeled_dialogues(resolve_input_path(self.train_directory), self.test_directory)
            self._train_dialogues = {item.dialogue.id: item for item in labeled}
        return self._train_dialogues or {}

    def _fine_tune(self) -> None:
        if self._saved_weights is not None:
            logger.info("No fine-tuning: the adapter is from LOAD_WEIGHTS.")
            return
        if not self.train_directory:
            logger.info("No fine-tuning: TRAIN_DIR is not set.")
            return
        self._require_pair_stage("fine_tune")
        env = self._prepare_environment()
        pair_results = self._refresh_pair_results(env)
        if not pair_results:
            return
        rng = np.random.default_rng(self.seed)
        try:
            transcribed = self._prepare_training_dialogues(pair_results, rng, env)
        except SetupError as error:  # The training split is optional, so a fault in it does not stop the run.
            self.recovery.log_warning(f"Continuing without training data. {error}")
            return
        dialogues = select_training_dialogues(
            transcribed, [result.dialogue for result in self.dialogues], self.recovery
        )
        candidates = [labeled.dialogue for labeled in dialogues]
        plan = plan_training(candidates, pair_results, self.throughput, self.budget.remaining_seconds, self.config)
        if not plan.train_size:
            if len(dialogues) <= self.config.validation_size < len(transcribed):
                cause = f"only {len(dialogues)} dialogues of TRAIN_DIR have text and are not in the test split."
            else:
                cause = self._explain_lack_of_time(pair_results)
            self.recovery.log_warning(f"No fine-tuning: {cause}")
            return
        result = run_fine_tuning_stage(dialogues, plan, rng, env)
        self.trial = result.brier_scores
        self.models.set_adapter(result.adapter, result.model)
        self._refresh_pair_results(env)

    def _explain_lack_of_time(self, pair_results: Sequence[PairResult]) -> str:
        remaining_seconds = self.budget.remaining_seconds
        candidates = [labeled.dialogue for labeled in self._get_train_dialogues().values()]
        plan = plan_training(candidates, pair_results, self.throughput, remaining_seconds, self.config)
        used_seconds = self.budget.seconds - self.budget.margin_seconds - remaining_seconds
        required_budget = 10 * math.ceil(
            (used_seconds + max(plan.required_seconds, remaining_seconds) + MAX_MARGIN_SECONDS) / 10
        )
        return (
            f"the search gains more from the {remaining_seconds:.0f} s that remain. At this speed, training starts "
            f"at a BUDGET_S of about {required_budget}. To force it, set min_train_size in CONFIG."
        )

    def _prepare_training_dialogues(
        self, pair_results: Sequence[PairResult], rng: np.random.Generator, env: StageEnvironment
    ) -> list[LabeledDialogue]:
        """Return the training dialogues in random order, transcribed as far as the time allows."""
        by_id = self._get_train_dialogues()
        required_count = 2 * self.config.validation_size
        if len(by_id) < required_count:
            raise SetupError(
                f"Fine-tuning requires at least {required_count} labeled dialogues (2 * validation_size); "
                f"TRAIN_DIR='{self.train_directory}' contains {len(by_id)}."
            )
        in_id_order = list(by_id.values())
        shuffled = [in_id_order[index] for index in rng.permutation(len(by_id))]
        transcribed = transcribe_training_set(shuffled, pair_results, env)
        by_id.update({labeled.dialogue.id: labeled for labeled in transcribed})
        return transcribed

    def _search(self) -> None:
        self._require_pair_stage("search")
        env = self._prepare_environment()
        self._apply_batches(run_search_stage(self._refresh_pair_results(env), env))

    def _build_example(self, dialogue_id: str | int | None) -> Example | None:
        if not self._pair_cache or self.budget.remaining_seconds <= MIN_EXAMPLE_SECONDS:
            return None
        env = self._prepare_environment()
        with suppress(SetupError):  # fine_tune reports any fault in the training split.
            by_id = self._get_train_dialogues()
            if not is_none(dialogue_id) and str(dialogue_id) not in by_id:
                some_ids = ", ".join(list(by_id)[:5]) or "none"
                self.recovery.log_warning(
                    f"No example: TRAIN_DIR has no labeled dialogue {dialogue_id}. Its first ids: {some_ids}."
                )
            elif by_id:
                default = min(by_id.values(), key=lambda item: abs(item.dialogue.turn_count - EXAMPLE_TURN_COUNT))
                return build_example(by_id.get(str(dialogue_id), default), env)
        return None


def is_orderable(dialogue: Dialogue) -> bool:
    """Return whether the prefix leaves a choice of orders, and the dialogue is within the size limit."""
    return dialogue.turn_count <= MAX_TURNS and len(dialogue.unordered_chunks) > 1


def parse_audio_turn(turn: PathLike | Array | Tensor, sample_rate: int | None) -> AudioSource:
    """Convert a path, or an array of shape (samples,), (samples, channels) or (channels, samples)."""
    if isinstance(turn, str | os.PathLike):
        path = Path(turn).expanduser()
        if not os.path.isfile(path):
            raise SetupError(f"The audio file {path} does not exist.")
        return path
    if not isinstance(sample_rate, int | np.integer) or sample_rate < 1:
        raise SetupError(f"Audio arrays require sample_rate, a positive integer in Hz, not {sample_rate!r}.")
    if turn.ndim not in (1, 2):
        raise SetupError(f"An audio array must have 1 or 2 dimensions, not shape {tuple(turn.shape)}.")
    samples = turn.detach().float().cpu().numpy() if isinstance(turn, Tensor) else turn.astype(np.float32)
    if samples.ndim == 1 or not samples.size:
        samples = samples.reshape(-1, 1)
    elif samples.shape[1] > samples.shape[0]:
        samples = samples.T
    return AudioArray(samples, int(sample_rate))


def is_audio_turn(turn: object) -> bool:
    """Return whether `turn` is an array, a Path, or a string that ends in an audio suffix."""
    return not isinstance(turn, str) or turn.lower().endswith(AUDIO_SUFFIXES)


def convert_to_list(name: str, values: Any) -> list[Any]:
    """Return the sequence, array or tensor `values` as a list of Python scalars."""
    items = list(values) if isinstance(values, Iterable) and getattr(values, "ndim", 1) == 1 else [[]]
    if any(np.ndim(item) for item in items):
        raise SetupError(f"{name} must be a flat list, not {values!r}.")
    return [item.item() if isinstance(item, Tensor | np.generic) else item for item in items]


def build_dialogue(
    dialogue_id: str,
    turns: Sequence[Any],
    speakers: Sequence[Any] | None = None,
    prefix: Sequence[int] | None = None,
    sample_rate: int | None = None,
) -> Dialogue:
    """Validate and convert the arguments of Orderer.order."""
    if isinstance(turns, str | bytes | os.PathLike | Mapping) or not isinstance(turns, Iterable):
        raise SetupError(f"turns must be a list with one entry per turn, not a {type(turns).__name__}.")
    turns = list(turns)
    for turn in turns:
        if not isinstance(turn, str | os.PathLike | np.ndarray | Tensor):
            raise SetupError(f"A turn must be a string, an audio path or an array, not a {type(turn).__name__}.")
    if len(turns) > MAX_TURNS:
        raise SetupError(f"A dialogue of {len(turns)} turns is past the limit of {MAX_TURNS}.")
    chunks = [] if prefix is None else parse_indices(convert_to_list("prefix", prefix))
    if len(set(chunks)) < len(chunks) or not all(0 <= chunk < len(turns) for chunk in chunks):
        raise SetupError(f"prefix must be a list of distinct indices below {len(turns)}, not {prefix!r}.")
    labels = [] if speakers is None else convert_to_list("speakers", speakers)
    if speakers is not None and (len(labels) != len(turns) or len(set(labels)) > 2 or None in labels):
        raise SetupError(f"speakers must give each of the {len(turns)} turns one of two labels, not {speakers!r}.")

    if turns and all(map(is_audio_turn, turns)):
        audio = tuple(parse_audio_turn(turn, sample_rate) for turn in turns)
        return Dialogue(dialogue_id, audio, tuple(chunks), given_speakers=tuple(labels))
    for index, turn in enumerate(turns):
        # A sentence may end in a file name, so a string counts as audio here only if that file exists.
        if is_audio_turn(turn) and (not isinstance(turn, str) or os.path.isfile(turn)):
            raise SetupError(f"The turns mix audio with text: turn {index} is audio.")
    transcript = Transcript.from_labels(turns, labels or [None] * len(turns))
    return Dialogue(dialogue_id, (None,) * len(turns), tuple(chunks), transcript)


class Orderer:
    """Orders dialogues that are in memory. The language model loads now, and Whisper with the first audio."""

    def __init__(
        self,
        *,
        asr_model: PathLike | None = None,
        lm_model: PathLike | None = None,
        load_weights: PathLike | None = None,
        config: ConfigLike = None,
        device: DeviceLike = None,
        dtype: DtypeLike = None,
    ) -> None:
        self.config = OrderConfig.parse(config)
        self.models = OrderModels(asr_model, lm_model, device, dtype)
        # A run without dialogues loads and checks the language model and the adapter.
        OrderRun([], output=None, budget=math.inf, load_weights=load_weights, config=self.config, models=self.models)

    def configure(self, **changes: Any) -> None:
        """Change config fields for later calls."""
        self.config = self.config.override(changes)

    def order(
        self,
        turns: Sequence[Any],
        *,
        speakers: Sequence[Any] | None = None,
        prefix: Sequence[int] | None = None,
        sample_rate: int | None = None,
        budget: Budget | float | None = None,
        search: bool = True,
    ) -> DialogueResult:
        """Order one dialogue's shuffled `turns`: strings, audio paths, or audio arrays at `sample_rate`.

        `speakers` gives each turn one of two labels, and `prefix` lists the indices of the turns known to come first.
        `search=False` stops after the pair model.
        """
        dialogue = {"turns": turns, "speakers": speakers, "prefix": prefix}
        return self.order_many([dialogue], sample_rate=sample_rate, budget=budget, search=search)[0]

    def order_many(
        self,
        dialogues: Iterable[Sequence[Any] | Mapping[str, Any]],
        *,
        sample_rate: int | None = None,
        budget: Budget | float | None = None,
        search: bool = True,
    ) -> list[DialogueResult]:
        """Order dialogues in shared batches. Each is a list of turns, or a dict with the arguments of `order`."""
        allowed_keys = ("id", "turns", "speakers", "prefix", "sample_rate")
        inputs = []
        for index, dialogue in enumerate(dialogues):
            arguments: dict[str, Any] = dict(dialogue) if isinstance(dialogue, Mapping) else {"turns": dialogue}
            if "turns" not in arguments or not arguments.keys() <= set(allowed_keys):
                keys = ", ".join(allowed_keys)
                raise SetupError(f"Dialogue {index} has the keys {list(arguments)}. It needs turns, and takes {keys}.")
            arguments.setdefault("sample_rate", sample_rate)
            inputs.append(build_dialogue(str(arguments.pop("id", index)), **arguments))
        if len({dialogue.id for dialogue in inputs}) < len(inputs):
            raise SetupError("Each dialogue's id must be distinct.")
        run = OrderRun(inputs, output=None, budget=budget, config=self.config, models=self.models)
        run.order_by_pairs()
        if search:
            run.search()
        for line in format_problems(run.dialogues):
            logger.warning(line)
        return run.dialogues


def export_transcripts(
    split: PathLike,
    folder: PathLike,
    *,
    asr_model: PathLike | None = None,
    config: ConfigLike = None,
    device: DeviceLike = None,
    dtype: DtypeLike = None,
) -> None:
    """Transcribe an audio split, with every turn in full, into `folder` as a text split with any true answers."""
    install_default_log_handler()
    order_config = replace(OrderConfig.parse(config), max_turn_segments=0)
    split_directory = resolve_input_path(split)
    output_directory = Path(folder).expanduser()
    dialogues = read_split(split_directory)
    if not any(dialogue.has_audio for dialogue in dialogues):
        raise SetupError(f"{split_directory} has no audio: it is a text split already.")
    labels_path = find_labels_path(split_directory)
    contents: dict[str, dict[str, Any]] = {
        "prefix.json": {dialogue.id: list(dialogue.prefix) for dialogue in dialogues if dialogue.prefix},
        "answers.json": read_json_object(labels_path) if labels_path else {},
    }
    has_other_split = any(read_json_object(output_directory / name) not in ({}, contents[name]) for name in contents)
    if has_other_split or (output_directory / "transcripts.json").exists():
        raise SetupError(f"{output_directory} contains transcripts or another split. Choose a new directory.")
    prepare_output_path(output_directory / "transcripts.json", "folder")

    recovery = Recovery(Budget(math.inf), order_config)
    env = StageEnvironment(OrderModels(asr_model, None, device, dtype), order_config, Throughput(), recovery)
    transcriber = DialogueTranscriber(order_config, env.budget)
    runtime = env.models.get_whisper(order_config, recovery).runtime
    batch_size = 4 * runtime.scale_batch_size(order_config.dialogue_batch_size)
    contents["transcripts.json"] = {}
    for start in range(0, len(dialogues), batch_size):
        end = min(start + batch_size, len(dialogues))
        updates = transcribe_batch(dialogues[start:end], dialogues[end : end + batch_size], transcriber, env)
        for dialogue, failure in updates:
            texts = dialogue.transcript.texts or [""] * dialogue.turn_count
            speakers = dialogue.transcript.speakers or ["?"] * dialogue.turn_count
            turns = [{"text": text, "speaker": speaker} for text, speaker in zip(texts, speakers, strict=True)]
            contents["transcripts.json"][dialogue.id] = turns
            errors = [f"transcription failed ({failure.message})"] if isinstance(failure, Failure) else []
            for problem in [*dialogue.problems, *dialogue.transcript.problems, *errors]:
                logger.warning("Dialogue %s: %s.", dialogue.id, problem)
        logger.info("transcribed %d of %d dialogues", end, len(dialogues))
    for name, content in contents.items():
        if content:
            write_atomic(output_directory / name, json.dumps(content, ensure_ascii=False, indent=1))


# ======================================================================================================================
# 20. ShazamConfig
#
# Video Shazam: a sample holds the audio embeddings and the shuffled video embeddings of about 20 clips, and the task is
# to find the video of each audio, given aligned training pairs. The methods, each stronger than the one before, are:
#
#   ridge           canonical correlation analysis (CCA) with a ridge penalty: a linear first answer within seconds
#   towers          an ensemble of two-tower networks, trained with a contrastive loss
#   neighbors       evidence from the training clips whose video is nearly the same
#   self-training   the same two methods, also using the predicted matches of the other test samples
#
# A *source* is the original video from which several clips were cut. *Fusion* is the weighted sum of the methods'
# scores. Each class below holds the fields of one part, and ShazamConfig inherits them all.
# ======================================================================================================================


@dataclass(frozen=True, kw_only=True)
class DatasetConfig(Config):
    """How the embeddings are standardized, and how many pairs are held out."""

    max_held_out_pairs: NonNegativeInt = 2_000  # They fit the member and fusion weights and the calibration.
    held_out_fraction: HalfOpenUnitInterval = 0.1  # At most this fraction of the training pairs is held out.
    # Of the held-out pairs, the part that is withheld with its whole source, so that it stands for unseen videos.
    unseen_fraction: UnitInterval = 0.4
    validation_source_cosine: FiniteFloat = 0.8  # Above this, two centered video embeddings count as one source's.
    # The clips in a held-out sample. 0 selects the median size of the test samples, or 20 in Matcher.fit.
    held_out_sample_size: NonNegativeInt = 0
    # A test value more than this many standard deviations from the training mean is replaced by that mean.
    max_standard_score: PositiveFloat = 100.0


@dataclass(frozen=True, kw_only=True)
class RidgeConfig(Config):
    """The linear model."""

    ridge_penalty: PositiveFloat = 500.0  # Added to the diagonal of each modality's Gram matrix.
    canonical_count: PositiveInt = 128  # Pairs of canonical axes that are kept.


@dataclass(frozen=True, kw_only=True)
class TowerConfig(Config):
    """The two-tower networks and their training."""

    member_count: PositiveInt = 6  # Networks in the ensemble, if time allows.
    hidden_dim: PositiveInt = 1_024  # Units in the hidden layer of a tower.
    embedding_dim: PositiveInt = 64  # Dimensions of the space that both towers map into.
    input_dropout: HalfOpenUnitInterval = 0.2  # The fraction of input values zeroed in training.
    # The standard deviation of the Gaussian noise on the inputs. The members' values are spread evenly from 0 to this,
    # and the held-out pairs weight the members, because the best value depends on the data.
    max_input_noise: NonNegativeFloat = 0.8
    hidden_dropout: HalfOpenUnitInterval = 0.3  # The fraction of hidden activations zeroed in training.
    mixup: UnitInterval = 0.4  # The largest weight with which another pair is blended into each pair.
    initial_temperature: PositiveFloat = 0.07  # Of the contrastive loss. Training adjusts it.
    max_logit_scale: PositiveFloat = 100.0  # The upper limit of 1 / temperature.
    batch_size: PositiveInt = 512  # Pairs in a step. The other pairs of the batch are each pair's negatives.
    learning_rate: PositiveFloat = 3e-3  # AdamW's, at the peak of the schedule.
    weight_decay: NonNegativeFloat = 0.7  # AdamW's, on weight matrices only.
    epoch_count: PositiveInt = 40  # Passes over the training pairs, within the next two limits.
    min_steps: PositiveInt = 100  # Steps for one network on a small training set. max_steps takes precedence.
    max_steps: PositiveInt = 1_000  # More steps only memorize the training pairs.


@dataclass(frozen=True, kw_only=True)
class NeighborConfig(Config):
    """The search for similar videos, and the features that are computed from them."""

    neighbor_count: PositiveInt = 64  # Nearest videos kept for each video.
    # A first search, in principal components of the video, finds pairs of clips that probably have one source.
    pairing_component_count: PositiveInt = 128
    video_whitening: NonNegativeFloat = 0.25  # Those components are scaled by variance ** -this; 0.5 whitens fully.
    component_count: PositiveInt = 512  # Principal components from which fit_source_projection then starts.
    kept_variance_fraction: UnitInterval = 0.9  # It keeps the leading axes that have this much of the variance.
    max_projection_rows: PositiveInt = 8_192  # Clips from which a projection is estimated, which bounds its cost.
    min_within_source_variance: PositiveFloat = 0.02  # Limits the gain of an axis in fit_source_projection.
    cell_size: PositiveInt = 512  # The mean number of clips in a cell of the inverted-file (IVF) index.
    probe_count: PositiveInt = 128  # Cells searched. The search is exact up to cell_size * probe_count clips.
    kmeans_iterations: NonNegativeInt = 8  # Used to position the cells.
    same_source_cosine: FiniteFloat = 0.4  # A neighbor at this cosine weighs as much as the case of an unseen source.
    video_temperature: PositiveFloat = 0.07  # Of the softmax that weights a video's neighbors.
    audio_temperature: PositiveFloat = 0.17  # Divides the cosine between an audio and a neighbor's audio.


@dataclass(frozen=True, kw_only=True)
class FusionConfig(Config):
    """How features become probabilities, and when a new answer replaces the current one."""

    sinkhorn_iterations: PositiveInt = 15  # A fixed count, since a convergence test would synchronize with a GPU.
    prior_cosine_weight: FiniteFloat = 15.0  # The prior mean of the log-odds that a cosine of 1 adds.
    prior_weight_std: PositiveFloat = 10.0  # The prior standard deviation of each fusion weight.
    prior_member_std: PositiveFloat = 3.0  # The same for a member's weight, about its equal part of that mean.
    prior_calibration_std: PositiveFloat = 1.0  # The same for the slope and the intercept of Platt scaling.
    # A candidate is rejected if it raises the held-out loss by more than this many standard errors.
    rejection_standard_errors: NonNegativeFloat = 2.0


@dataclass(frozen=True, kw_only=True)
class SelfTrainingConfig(Config):
    """Learning from the predicted matches (pseudo-labels) of the test samples."""

    max_rounds: NonNegativeInt = 3  # Rounds that train new towers. Round 0, which only uses neighbors, always runs.
    # Each fold is scored by towers that were trained on the other folds' pseudo-labels.
    fold_count: Annotated[int, Constraint("an integer of at least 2", lambda value: value >= 2)] = 3
    # Limits neighbor_count. Distant neighbors help only with an unseen source, and few sources are unseen here.
    max_joint_neighbors: PositiveInt = 16
    max_neighbor_iterations: PositiveInt = 4  # Per round. Each changes the pseudo-labels that the next one reads.
    pseudo_label_threshold: UnitInterval = 0.5  # A match is trained on if its probability is above this.
    convergence_tolerance: UnitInterval = 0.003  # Iteration stops when a smaller fraction of the matches changes.


@dataclass(frozen=True, kw_only=True)
class ShazamPlannerConfig(Config):
    """How the remaining time is divided. These have no effect when the budget is ample."""

    # Neighbors gain most for their time, so towers leave this many times the duration of the ridge's fit for them.
    neighbor_reserve_factor: NonNegativeFloat = 8.0
    reserve_probe_count: PositiveInt = 10  # The cells searched in that time. It scales with the time, to probe_count.
    member_time_fraction: UnitInterval = 0.33  # Of the rest, the most for several members if self-training follows.
    min_width_fraction: UnitInterval = 0.25  # Of hidden_dim, for a member that has little time.
    round_time_fraction: UnitInterval = 0.9  # Of the rest, the most for the training in one round.
    min_fold_fraction: UnitInterval = 0.2  # A round is run only if each fold gets this fraction of a member's time.
    validation_time_fraction: HalfOpenUnitInterval = 0.5  # Of the budget, reserved when validation is requested.


@dataclass(frozen=True, kw_only=True)
class ShazamValidationConfig(Config):
    """The split behind the validation table."""

    # The fraction of the training pairs in each of the two validation sets, seen and unseen.
    validation_fraction: Annotated[float, Constraint("a number from 0 to 0.4", lambda value: 0 <= value <= 0.4)] = 0.1


@dataclass(frozen=True, kw_only=True)
class ShazamConfig(
    DatasetConfig,
    RidgeConfig,
    TowerConfig,
    NeighborConfig,
    FusionConfig,
    SelfTrainingConfig,
    ShazamPlannerConfig,
    ShazamValidationConfig,
):
    """Every setting of Video Shazam, as in ShazamConfig(hidden_dim=512, max_rounds=1)."""


# ======================================================================================================================
# 21. Embedding I/O
#
# Pickles and arrays come in, and a CSV goes out. Everything is validated here, so later sections see only finite
# float32 matrices of the right width, in which a row of zeros marks a missing clip. A fault in a whole file is a
# SetupError. A fault in one training pair or one sample costs only that item, and is passed to `warn`.
# ======================================================================================================================

EMBEDDING_KEYS = ("audio_embeddings", "video_embeddings")
MAX_SAMPLE_SIZE = 500  # Clips in a sample. Its cost grows with their square; the contest's samples have 20.
OUTLIER_FACTOR = 15  # See find_outlier_rows.
OUTLIER_BLOCK_ROWS = 1_024  # Rows from which the medians are estimated, and rows that are tested at a time.
MIN_VARYING_FRACTION = 0.02  # A column in which fewer values differ from the median is nearly constant.
PICKLE_ALLOWLIST = {
    "numpy": ("ndarray", "dtype"),
    "numpy._core.multiarray": ("_reconstruct", "scalar"),
    "numpy._core.numeric": ("_frombuffer",),
    "collections": ("OrderedDict",),
    "_codecs": ("encode",),  # Pickle protocol 2 builds bytes with it.
}
# The first bytes of files that are often mistaken for a pickle, and what to tell the user.
NON_PICKLE_SIGNATURES = {
    GIT_LFS_SIGNATURE: "a Git LFS pointer. Run `git lfs pull` to download the real file",
    b"\x1f\x8b": "gzip data. Decompress it",
    b"BZh": "bzip2 data. Decompress it",
    b"\xfd7zXZ": "xz data. Decompress it",
    b"\x28\xb5\x2f\xfd": "Zstandard data. Decompress it",
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write. Extract it, or pickle its numpy arrays",
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": "in the legacy format of torch.save. Load it, and pickle its numpy arrays",
    b"\x93NUMPY": "a .npy file from numpy.save. Load it, and pickle its content",
    b"\x89HDF": "an HDF5 file. Load it, and pickle its numpy arrays",
    b"<": "HTML or XML, such as the error page of a download. Download it again",
}

type WarningCallback = Callable[[str], None]


class Embeddings(NamedTuple):
    """The training pairs, where row i of both matrices is one clip, or one sample, where the rows are shuffled."""

    audio: Array  # (audios, audio_width)
    video: Array  # (videos, video_width)

    @property
    def widths(self) -> tuple[int, int]:
        return self.audio.shape[1], self.video.shape[1]

    @property
    def clip_counts(self) -> tuple[int, int]:
        return len(self.audio), len(self.video)


class SampleFile(NamedTuple):
    """The content of test.pkl. Each list has one entry per sample, in file order."""

    ids: list[Any]
    clip_counts: list[tuple[int, int]]  # Audios and videos. An estimate for an unusable sample.
    samples: list[Embeddings | None]  # None for an unusable sample.


class ArrayUnpickler(pickle.Unpickler):
    """A pickle can call any function that it names, so only those that build arrays and containers are resolved."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")  # numpy 2 renamed the module.
        if name not in PICKLE_ALLOWLIST.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def read_pickle(path: Path) -> Any:
    """Return the content of a pickle of plain data. Anything else is a SetupError."""
    try:
        if path.exists() and not path.is_file():  # Opening a named pipe would block.
            raise SetupError(f"Cannot open {path} (it is not a regular file). Check the path.")
        with path.open("rb") as file:
            first_bytes = file.read(64)
            for signature, description in NON_PICKLE_SIGNATURES.items():
                if first_bytes.startswith(signature):
                    raise SetupError(f"{path} is not a pickle: it is {description}.")
            file.seek(0)
            return ArrayUnpickler(file).load()
    except SetupError:
        raise
    except OSError as error:
        raise SetupError(f"Cannot open {path} ({error.strerror}). Check the path.") from None
    except Exception as error:  # A corrupt pickle can raise almost any exception.
        hint = "It must be a complete pickle of numpy arrays, lists and dicts only."
        raise SetupError(f"Cannot read {path} ({format_error(error)}). {hint}") from None


def convert_to_numpy(values: Any) -> Array:
    """Convert an array, a nested list, a tensor or a list of tensors. The result may share memory with `values`."""
    if isinstance(values, Tensor):
        tensor = values.detach().cpu().to_dense()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()  # numpy has no bfloat16.
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return np.asarray([convert_to_numpy(row) for row in values])
    return np.asarray(values)


def parse_matrix(name: str, values: Any) -> Array:
    """Return `values` as a float32 matrix, or raise ValueError. It may share memory with `values`."""
    try:
        array = convert_to_numpy(values)
        if np.iscomplexobj(array):
            raise TypeError(f"its dtype is {array.dtype}")
        with np.errstate(over="ignore"):  # A value beyond float32 becomes infinite, like any other invalid value.
            matrix = np.require(array, np.float32, ["C_CONTIGUOUS", "WRITEABLE"])
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} is not a matrix of real numbers ({format_error(error)})") from None
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"{name} has shape {array.shape}, not (clips, width)")
    return matrix


def parse_record(record: Any) -> Embeddings:
    """Return the two matrices of a dict from a pickle, or raise ValueError."""
    if not isinstance(record, dict) or not all(key in record for key in EMBEDDING_KEYS):
        raise ValueError(f"it is not a dict with {' and '.join(EMBEDDING_KEYS)}")
    return Embeddings(*(parse_matrix(key, record[key]) for key in EMBEDDING_KEYS))


def find_valid_rows(matrix: Array) -> Array:
    """Return whether each row is finite and not all zero."""
    return np.isfinite(matrix).all(axis=1) & matrix.any(axis=1)


def find_outlier_rows(matrix: Array) -> Array:
    """Return whether each row has a value so large that it would distort the mean and the standard deviation.

    A row's magnitude is its largest distance from the column medians, in units of each column's typical distance. An
    outlier exceeds the median magnitude by OUTLIER_FACTOR. Outliers cannot move medians, and the comparison with the
    other rows spares data whose every row is heavy-tailed or sparse.
    """
    subsample = matrix[:: math.ceil(len(matrix) / OUTLIER_BLOCK_ROWS)]
    subsample_tensor = torch.from_numpy(subsample)
    medians = subsample_tensor.median(dim=0).values  # (width,)
    distances = (subsample_tensor - medians).abs()
    # Distances of 0 are skipped, since they are the majority in a sparse column.
    scales = distances.masked_fill(distances == 0, math.nan).nanmedian(dim=0).values  # (width,)
    # In a nearly constant column the outliers may be the only other values, so it gets no scale of its own.
    scales[distances.count_nonzero(dim=0) <= MIN_VARYING_FRACTION * len(subsample)] = math.nan
    if scales.isnan().all():
        return np.zeros(len(matrix), bool)
    scales = scales.fmax(scales.nanmedian())  # The median scale replaces NaN, and scales that are smaller.
    blocks = torch.from_numpy(matrix).split(OUTLIER_BLOCK_ROWS)
    magnitudes = torch.cat([(block - medians).abs_().div_(scales).amax(dim=1) for block in blocks])  # (rows,)
    return (magnitudes > OUTLIER_FACTOR * magnitudes.median().clamp(min=1)).numpy()


def drop_pairs(pairs: Embeddings, is_dropped: Array, cause: str, warn: WarningCallback) -> Embeddings:
    if not is_dropped.any():
        return pairs
    warn(f"{is_dropped.sum()} training pairs with {cause} are dropped.")
    return Embeddings(pairs.audio[~is_dropped], pairs.video[~is_dropped])


def drop_invalid_pairs(pairs: Embeddings, warn: WarningCallback) -> Embeddings:
    """Return the pairs whose rows are both valid. Raise ValueError if there are too few to train on."""
    if len(pairs.audio) != len(pairs.video):
        raise ValueError(f"there are {len(pairs.audio)} audio rows and {len(pairs.video)} video rows")
    is_valid = find_valid_rows(pairs.audio) & find_valid_rows(pairs.video)
    if is_valid.sum() < 2:
        raise ValueError("fewer than two pairs are finite and non-zero")
    return drop_pairs(pairs, ~is_valid, "a NaN, infinite or zero row", warn)


def drop_outlier_pairs(pairs: Embeddings, warn: WarningCallback) -> Embeddings:
    """Return the pairs without outliers, on which the plain mean and standard deviation are reliable."""
    is_outlier = find_outlier_rows(pairs.audio) | find_outlier_rows(pairs.video)
    if (~is_outlier).sum() < 2:
        return pairs
    return drop_pairs(pairs, is_outlier, "an extreme value", warn)


def read_pairs(path: Path, warn: WarningCallback) -> Embeddings:
    """Return the valid pairs of train.pkl."""
    try:
        return drop_invalid_pairs(parse_record(read_pickle(path)), warn)
    except ValueError as error:
        raise SetupError(f"Cannot train on {path}: {error}. Set TRAIN_PKL to the contest's train.pkl.") from None


def validate_sample(sample: Embeddings, widths: tuple[int, int], name: object, warn: WarningCallback) -> Embeddings:
    """Return `sample` with zeros in place of each invalid row. Raise ValueError if it cannot be matched."""
    if sample.widths != widths:
        raise ValueError(f"its audio and video widths are {sample.widths}, not the training pairs' {widths}")
    if max(sample.clip_counts) > MAX_SAMPLE_SIZE:
        raise ValueError(f"it has {max(sample.clip_counts)} clips, above the limit of {MAX_SAMPLE_SIZE}")
    if len(sample.audio) != len(sample.video):
        warn(f"Sample {name} has {len(sample.audio)} audios and {len(sample.video)} videos.")
    is_audio_valid = find_valid_rows(sample.audio)
    is_video_valid = find_valid_rows(sample.video)
    if is_audio_valid.all() and is_video_valid.all():
        return sample
    warn(f"Sample {name} has NaN, infinite or zero rows, which are matched last.")
    audio = np.where(is_audio_valid[:, None], sample.audio, 0)
    video = np.where(is_video_valid[:, None], sample.video, 0)
    return Embeddings(audio, video)


def undo_transposition(sample: Embeddings, widths: tuple[int, int], name: object, warn: WarningCallback) -> Embeddings:
    """Transpose each matrix of shape (width, clips), if that gives a sample with as many audios as videos."""
    if sample.widths == widths:
        return sample
    matrices = [matrix if matrix.shape[1] == width else matrix.T for matrix, width in zip(sample, widths, strict=True)]
    repaired = Embeddings(*map(np.ascontiguousarray, matrices))
    if repaired.widths != widths or len(repaired.audio) != len(repaired.video):
        return sample
    warn(f"Sample {name} has a matrix of shape (width, clips), which was transposed.")
    return repaired


def parse_sample_ids(records: Sequence[Any], warn: WarningCallback) -> list[Any]:
    """Return an id for each record that can be written as UTF-8. A valid id is unchanged: the grader looks it up."""
    given_ids = [record.get("sample_id") if isinstance(record, dict) else None for record in records]
    given_texts = {item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in given_ids}
    ids = []
    for index, sample_id in enumerate(given_ids):
        if sample_id is None:
            # The index is the likeliest id, but must not displace the answer of a sample that has it.
            sample_id = f"missing-{index}" if str(index) in given_texts else index
            warn(f"The sample at index {index} has no sample_id, so it is written as {sample_id}.")
        elif isinstance(sample_id, bytes | str):
            encoded = sample_id if isinstance(sample_id, bytes) else sample_id.encode(errors="surrogatepass")
            try:
                sample_id = encoded.decode()
            except UnicodeDecodeError:
                sample_id = encoded.decode(errors="backslashreplace")
                warn(f"The sample_id at index {index} is not UTF-8, so it is written as {sample_id}.")
        ids.append(sample_id)
    for id_text, count in Counter(map(str, ids)).items():
        if count > 1:
            warn(f"{count} samples have the sample_id {id_text}. Each gets its own row in the output.")
    return ids


def estimate_clip_count(record: Any, widths: tuple[int, int], default: int) -> int:
    """Return the number of clips in an unusable record, from a matrix that has the right width if there is one."""
    for key, width in zip(EMBEDDING_KEYS, widths, strict=True):
        with suppress(ValueError):
            matrix = parse_matrix(key, record.get(key) if isinstance(record, dict) else None)
            if matrix.shape[1] == width:
                return len(matrix)
    return default


def get_median_sample_size(samples: Iterable[Embeddings | None]) -> int:
    return statistics.median_high(max(sample.clip_counts) for sample in samples if sample is not None)


def read_samples(path: Path, widths: tuple[int, int], warn: WarningCallback) -> SampleFile:
    """Read test.pkl. `widths` are those of the training pairs."""
    records = read_pickle(path)
    if isinstance(records, np.ndarray):
        records = records.tolist()
    hint = "Set TEST_PKL to the contest's test.pkl."
    if not isinstance(records, list | tuple) or not any(isinstance(r, dict) and "sample_id" in r for r in records):
        raise SetupError(f"{path} is not a list of dicts with a sample_id. {hint}")
    ids = parse_sample_ids(records, warn)
    samples: list[Embeddings | None] = []
    problems = []
    for sample_id, record in zip(ids, records, strict=True):
        try:
            sample = undo_transposition(parse_record(record), widths, sample_id, warn)
            samples.append(validate_sample(sample, widths, sample_id, warn))
        except ValueError as error:
            samples.append(None)
            problems.append((sample_id, str(error)))
    if len(problems) == len(records):
        raise SetupError(f"No sample in {path} is usable. For the first, {problems[0][1]}. {hint}")
    for sample_id, problem in problems:
        warn(f"Sample {sample_id} is left in file order: {problem}.")
    median_size = get_median_sample_size(samples)
    clip_counts = []
    for record, parsed_sample in zip(records, samples, strict=True):
        if parsed_sample is None:
            clip_count = estimate_clip_count(record, widths, median_size)
            clip_counts.append((clip_count, clip_count))
        else:
            clip_counts.append(parsed_sample.clip_counts)
    return SampleFile(ids, clip_counts, samples)


def format_submission(ids: Sequence[Any], matches: Sequence[Array]) -> str:
    """Return the contest's CSV. An id that is text is quoted and otherwise unchanged."""
    column_count = max(len(sample_matches) for sample_matches in matches)
    text = io.StringIO()
    text.write(",".join(["subtaskID", "sample_id", *map(str, range(column_count))]) + "\n")
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for sample_id, sample_matches in zip(ids, matches, strict=True):
        writer.writerow([1, sample_id, *sample_matches.tolist()])
    return text.getvalue()


def compute_contest_points(accuracy: float) -> float:
    """Return the contest's points for an accuracy from 0 to 1."""
    return float(np.interp(accuracy, [0, 0.7, 0.98], [0, 20, 100]))


# ======================================================================================================================
# 22. Towers and loss
#
# One small network (a tower) maps audio to unit vectors, and another maps video to the same space. They are trained as
# in CLIP: in a batch of pairs, each audio must identify its video and each video its audio. The cosine between an audio
# and a video then measures how well they match. One pair of towers is a *member*. Several members are stacked and
# trained as one batched model, so a step launches the same number of kernels however many there are.
# ======================================================================================================================

AUDIO = 0  # The indices of the two modalities, in Towers and in a weights file.
VIDEO = 1
BASE_BLOCK_ROWS = 1_024  # Clips that are embedded or compared at a time, at a batch_scale of 1.
SIGNATURE_ROW_COUNT = 256  # Rows in the dataset signature of a weights file.
PROBE_STEP_COUNT = 5  # Training steps from which the planner learns the device's speed.


def normalize_rows(rows: Tensor) -> Tensor:
    """Scale each row to length 1, in float32, because in float16 a row of zeros would become NaN."""
    return F.normalize(rows.float(), dim=-1)


def require_finite_tensor(name: str, tensor: Tensor) -> Tensor:
    """Like require_finite, but in the usual case only one number is copied from the device."""
    if not tensor.sum(dtype=torch.float32).isfinite():
        require_finite(name, tensor.float().cpu().numpy())
    return tensor


class StackedLinear(NamedTuple):
    """One linear layer of each member. The parameters are float32, whatever the input's dtype."""

    weight: Tensor  # (members, outputs, inputs)
    bias: Tensor  # (members, outputs)

    @classmethod
    def initialize(cls, member_count: int, input_dim: int, output_dim: int, generator: torch.Generator) -> Self:
        """Draw from the distribution that torch.nn.Linear uses."""
        bound = 1 / math.sqrt(input_dim)
        shapes = [(member_count, output_dim, input_dim), (member_count, output_dim)]
        empty_tensors = [torch.empty(shape, device=generator.device) for shape in shapes]
        return cls(*(tensor.uniform_(-bound, bound, generator=generator) for tensor in empty_tensors))

    def __call__(self, inputs: Tensor) -> Tensor:
        """Map (members, inputs, clips) to (members, outputs, clips). In this layout no gradient needs a transpose."""
        return torch.baddbmm(self.bias.to(inputs.dtype)[..., None], self.weight.to(inputs.dtype), inputs)


class Towers(NamedTuple):
    """For each member and modality, a network with one hidden layer."""

    input_layers: tuple[StackedLinear, ...]  # By modality.
    output_layers: tuple[StackedLinear, ...]
    logit_scale: Tensor  # (members,) A logarithm.

    @classmethod
    def initialize(
        cls, member_count: int, widths: Sequence[int], config: TowerConfig, generator: torch.Generator
    ) -> Self:
        create_layer = partial(StackedLinear.initialize, member_count, generator=generator)
        return cls(
            input_layers=tuple(create_layer(width, config.hidden_dim) for width in widths),
            output_layers=tuple(create_layer(config.hidden_dim, config.embedding_dim) for _ in widths),
            logit_scale=torch.full((member_count,), -math.log(config.initial_temperature), device=generator.device),
        )

    @property
    def member_count(self) -> int:
        return len(self.logit_scale)

    def get_parameters(self) -> dict[str, Tensor]:
        """Return the parameters by their names in a weights file."""
        parameters = {"sharpness": self.logit_scale}
        for layer_name, layers in (("first", self.input_layers), ("second", self.output_layers)):
            for modality, layer in enumerate(layers):
                parameters[f"{layer_name}.{modality}.weight"] = layer.weight
                parameters[f"{layer_name}.{modality}.bias"] = layer.bias
        return parameters

    def get_member(self, index: int) -> Towers:
        """Return a view that has only one member."""
        rows = slice(index, index + 1)

        def slice_layers(layers: Sequence[StackedLinear]) -> tuple[StackedLinear, ...]:
            return tuple(StackedLinear(weight[rows], bias[rows]) for weight, bias in layers)

        return Towers(slice_layers(self.input_layers), slice_layers(self.output_layers), self.logit_scale[rows])

    def embed(self, modality: int, clips: Tensor, hidden_mask: Tensor | None = None) -> Tensor:
        """Map (members, clips, width) to unit vectors (members, clips, embedding_dim). The mask is for dropout."""
        hidden = F.gelu(self.input_layers[modality](clips.mT))  # (members, hidden_dim, clips)
        if hidden_mask is not None:
            hidden = hidden * hidden_mask
        return normalize_rows(self.output_layers[modality](hidden).mT)


class TrainedTowers(NamedTuple):
    """Towers with a record of their training. The record is empty if they were loaded from a file."""

    towers: Towers
    losses: Array  # (members, steps)
    step_seconds: float = 0.0  # A median, so that a pause is not counted.

    @property
    def member_seconds(self) -> float:
        """The training time for each member."""
        return self.step_seconds * self.losses.shape[1] / self.towers.member_count


class TrainingTask(NamedTuple):
    """What the members of one stack train on."""

    audio: Tensor  # (pairs, audio_width)
    video: Tensor  # (pairs, video_width)
    member_rows: Sequence[Tensor]  # For each member, the row numbers of its pairs.
    input_noises: Sequence[float]  # For each member, the standard deviation of the noise on its inputs.


class Augmenter:
    """Takes noise and dropout masks from random windows of long buffers. On a CPU, new draws would double the time."""

    def __init__(
        self,
        max_size: int,
        config: TowerConfig,
        dtype: torch.dtype,
        generator: torch.Generator,
        rng: np.random.Generator,
    ) -> None:
        size = 2 * max_size
        uniform = torch.rand(size, device=generator.device, generator=generator)
        self.input_mask = ((uniform > config.input_dropout) / (1 - config.input_dropout)).to(dtype)
        self.hidden_mask = ((uniform > config.hidden_dropout) / (1 - config.hidden_dropout)).to(dtype)
        self.normal = torch.randn(size, device=generator.device, dtype=dtype, generator=generator)
        self.config = config
        self.rng = rng

    def draw_window(self, buffer: Tensor, shape: Sequence[int]) -> Tensor:
        start = self.rng.integers(len(buffer) - math.prod(shape))
        return buffer[start : start + math.prod(shape)].view(shape)

    def perturb_inputs(self, clips: Tensor, mixup_weights: Tensor, input_noises: Tensor) -> Tensor:
        """Blend each of `clips`, (members, batch, width), with the previous one. Then apply dropout and add noise."""
        perturbed = clips.lerp_(clips.roll(1, 1), mixup_weights).mul_(self.draw_window(self.input_mask, clips.shape))
        return perturbed.addcmul_(input_noises, self.draw_window(self.normal, clips.shape))

    def draw_hidden_mask(self, member_count: int, batch_size: int) -> Tensor:
        return self.draw_window(self.hidden_mask, (member_count, self.config.hidden_dim, batch_size))


def compute_info_nce_loss(audio: Tensor, video: Tensor, logit_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each member's symmetric InfoNCE loss, from unit vectors (members, pairs, embedding_dim)."""
    logits = ((audio * logit_scale[:, None, None]).to(dtype) @ video.to(dtype).mT).float()  # (members, audios, videos)
    return -(logits.log_softmax(1).diagonal(0, 1, 2) + logits.log_softmax(2).diagonal(0, 1, 2)).mean(1)


def create_tower_optimizer(towers: Towers, config: TowerConfig) -> torch.optim.AdamW:
    parameters = [parameter.requires_grad_() for parameter in towers.get_parameters().values()]
    matrices = [parameter for parameter in parameters if parameter.ndim == 3]
    others = [parameter for parameter in parameters if parameter.ndim != 3]
    groups = [{"params": matrices, "weight_decay": config.weight_decay}, {"params": others, "weight_decay": 0}]
    return torch.optim.AdamW(groups, fused=True)


def iter_batch_rows(rows: Tensor, batch_size: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Yield full batches of `rows` without end, shuffled again for each epoch."""
    while True:
        shuffled = rows[torch.randperm(len(rows), device=rows.device, generator=generator)]
        yield from shuffled.split(batch_size)[: len(rows) // batch_size]


def get_requested_steps(pair_count: int, config: TowerConfig) -> int:
    return min(config.max_steps, max(config.min_steps, config.epoch_count * pair_count // config.batch_size))


@torch.enable_grad()
def train_towers(
    task: TrainingTask, seconds: float, rng: np.random.Generator, config: TowerConfig, runtime: Runtime, budget: Budget
) -> tuple[TrainedTowers, np.random.Generator]:
    """Train one new member for each entry of `task.member_rows`, with fewer steps if all would exceed `seconds`.

    `rng` is not changed, so that a retry repeats the same draws. Its advanced copy is returned with the towers.
    """
    rng = copy.deepcopy(rng)
    device = runtime.device
    dtype = runtime.dtype
    member_count = len(task.member_rows)
    pair_count = min(map(len, task.member_rows))
    widths = (task.audio.shape[1], task.video.shape[1])
    # The batch size changes the loss, so it shrinks when memory runs out but does not grow on a large GPU.
    batch_size = min(pair_count, config.batch_size, runtime.scale_batch_size(config.batch_size))

    generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))
    towers = Towers.initialize(member_count, widths, config, generator)
    optimizer = create_tower_optimizer(towers, config)
    gradient_scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    augmenter = Augmenter(member_count * batch_size * max(config.hidden_dim, *widths), config, dtype, generator, rng)
    input_noises = torch.tensor(task.input_noises, device=device, dtype=dtype)[:, None, None]
    batch_iterators = [iter_batch_rows(rows, batch_size, generator) for rows in task.member_rows]

    losses = []
    step_durations = []
    for lr_multiplier in iter_lr_multipliers("towers", get_requested_steps(pair_count, config), seconds, budget):
        step_start = budget.elapsed_seconds
        rows = torch.cat([next(iterator) for iterator in batch_iterators])
        # Both modalities of a pair have the same mixup weight.
        mixup_weights = config.mixup * torch.rand(batch_size, 1, device=device, dtype=dtype, generator=generator)
        embeddings = []
        for modality, clips in ((AUDIO, task.audio), (VIDEO, task.video)):
            batch = clips.index_select(0, rows).to(dtype).unflatten(0, (member_count, batch_size))
            batch = augmenter.perturb_inputs(batch, mixup_weights, input_noises)
            embeddings.append(towers.embed(modality, batch, augmenter.draw_hidden_mask(member_count, batch_size)))
        logit_scale = towers.logit_scale.exp().clamp(max=config.max_logit_scale)
        member_losses = compute_info_nce_loss(embeddings[AUDIO], embeddings[VIDEO], logit_scale, dtype)

        for group in optimizer.param_groups:
            group["lr"] = config.learning_rate * lr_multiplier
        gradient_scaler.scale(member_losses.sum()).backward()
        gradient_scaler.step(optimizer)
        gradient_scaler.update()
        optimizer.zero_grad()
        losses.append(member_losses.detach())
        step_durations.append(budget.elapsed_seconds - step_start)

    for name, parameter in towers.get_parameters().items():
        require_finite_tensor(f"Towers.{name}", parameter.requires_grad_(False))
    return TrainedTowers(towers, torch.stack(losses, 1).cpu().numpy(), statistics.median_low(step_durations)), rng


@torch.no_grad()
def embed_clips(member: Towers, modality: int, clips: Tensor, runtime: Runtime, budget: Budget) -> Tensor:
    """Map (..., width) to unit vectors (..., embedding_dim) with one member, a block at a time."""
    blocks = []
    for block in clips.flatten(0, -2).split(runtime.scale_batch_size(BASE_BLOCK_ROWS)):
        budget.check_deadline()
        blocks.append(member.embed(modality, block.to(runtime.dtype)[None])[0])
    embeddings = require_finite_tensor("tower_embeddings", torch.cat(blocks))
    return embeddings.unflatten(0, clips.shape[:-1])


def compute_tower_cosines(towers: Towers, audio: Tensor, video: Tensor, runtime: Runtime, budget: Budget) -> Tensor:
    """Map `audio` and `video`, each (samples, clips, width), to cosines (samples, audios, videos, members)."""
    cosines = []
    for member in map(towers.get_member, range(towers.member_count)):
        audio_embeddings = embed_clips(member, AUDIO, audio, runtime, budget)
        cosines.append(audio_embeddings @ embed_clips(member, VIDEO, video, runtime, budget).mT)
    return torch.stack(cosines, dim=3)


def compute_dataset_signature(pairs: Embeddings) -> Tensor:
    """Return the pair count, the widths and a few values, which identify the training pairs in a weights file."""
    stride = math.ceil(len(pairs.audio) / SIGNATURE_ROW_COUNT)
    sizes = np.array([len(pairs.audio), *pairs.widths], np.float64)
    return torch.from_numpy(np.concatenate([sizes, pairs.audio[::stride, 0], pairs.video[::stride, 0]]))


def is_trained_on(tensors: Mapping[str, Tensor], pairs: Embeddings) -> bool:
    """Return whether the signature in a weights file is that of `pairs`, up to rounding."""
    saved = get_saved_tensor(tensors, "mark", [None]).double()
    actual = compute_dataset_signature(pairs)
    has_same_sizes = saved.shape == actual.shape and saved[:3].equal(actual[:3])
    return has_same_sizes and torch.allclose(actual, saved, rtol=0.01, atol=1e-5)


def serialize_towers(towers: Towers, pairs: Embeddings, seed: int, held_out_rows: Array) -> dict[str, Tensor]:
    """Return the tensors of a weights file."""
    tensors = {
        "mark": compute_dataset_signature(pairs),
        "seed": torch.tensor(seed),
        "held_out": torch.from_numpy(held_out_rows),
    }
    for name, parameter in towers.get_parameters().items():
        tensors |= {f"{member_index}.{name}": values for member_index, values in enumerate(parameter)}
    return tensors


def deserialize_towers(tensors: Mapping[str, Tensor], widths: Sequence[int], device: torch.device) -> TrainedTowers:
    """Return the towers in a weights file. Their layer sizes come from the file, not from a config."""
    prefixes = {name.partition(".")[0] for name in tensors}
    member_count = max(1, sum(prefix.isdecimal() for prefix in prefixes))
    embedding_dim, hidden_dim = get_saved_tensor(tensors, "0.second.0.weight", [None, None]).shape
    config = TowerConfig(hidden_dim=max(1, hidden_dim), embedding_dim=max(1, embedding_dim))
    towers = Towers.initialize(member_count, widths, config, torch.Generator(device))
    for name, parameter in towers.get_parameters().items():
        for member_index, values in enumerate(parameter):
            values.copy_(get_saved_tensor(tensors, f"{member_index}.{name}", values.shape))
    return TrainedTowers(towers, np.zeros((member_count, 0)))


def deserialize_held_out_rows(saved: SavedWeights, pair_count: int, seed: int) -> Array:
    """Return the rows from which held-out pairs may be taken, in order, since the saved towers never saw them."""
    if saved.version == 1:  # It held out the start of this permutation.
        return np.random.default_rng(seed).permutation(pair_count)
    rows = get_saved_tensor(saved.tensors, "held_out", [None]).long().numpy()
    if len(np.unique(rows)) < len(rows) or not np.isin(rows, range(pair_count)).all():
        raise SetupError(f"The tensor 'held_out' in LOAD_WEIGHTS must have distinct values below {pair_count}.")
    return rows


# ======================================================================================================================
# 23. Neighbors and calibration
#
# Clips that were cut from one source have nearly the same video and similar audio. So if a video's nearest neighbors
# are paired with audios like a given audio, that is evidence for the match. This section has the tensor functions for:
#
#   search        each video's nearest videos, from an inverted-file (IVF) index of k-means cells
#   features      the similarity of each audio to the audios that are paired with those neighbors
#   fusion        a weighted sum of the features, which Sinkhorn normalization turns into probabilities
#   decoding      the best one-to-one matching, and a calibrated confidence for each match
#
# The fusion weights and the calibration are fitted on held-out samples, whose true matches lie on the diagonal.
# ======================================================================================================================

EXCLUDED_COSINE = -1e4  # Below any cosine, and finite in float16.
KMEANS_ROWS_PER_CELL = 128  # The subsample on which k-means runs.
TIE_TOLERANCE = 1e-4  # Probabilities with a smaller relative difference are tied.


@dataclass(frozen=True)
class CellIndex:
    """Unit vectors (keys), grouped by their nearest k-means center. A search reads only the cells near its query."""

    centers: Tensor  # (cells, width)
    key_cells: Tensor  # (keys,) The cell of each key.
    cell_rows: dict[int, Tensor]  # For each cell that is not empty, the row numbers of its keys, ascending.
    cell_keys: dict[int, Tensor]  # Those keys, then a row of zeros: (keys in the cell + 1, width).


def find_nearest_cells(rows: Tensor, centers: Tensor, count: int) -> Tensor:
    """Return the indices of each row's nearest centers: (rows, count), or fewer columns if there are fewer centers."""
    count = min(count, len(centers))
    return torch.cat([(block @ centers.T).topk(count).indices for block in rows.split(BASE_BLOCK_ROWS)])


def build_cell_index(rows: Tensor, config: NeighborConfig, budget: Budget) -> CellIndex:
    """Index `rows`, shape (keys, width), for a search by cosine."""
    keys = normalize_rows(rows).to(rows.dtype)
    cell_count = math.ceil(len(keys) / config.cell_size)
    subsample = keys[:: max(1, config.cell_size // KMEANS_ROWS_PER_CELL)].float()
    centers = subsample[torch.linspace(0, len(subsample) - 1, cell_count).long()]
    for _ in range(config.kmeans_iterations):
        budget.check_deadline()
        assignments = find_nearest_cells(subsample, centers, 1)[:, 0]
        centers = normalize_rows(centers.index_add(0, assignments, subsample))
    centers = centers.to(keys.dtype)
    key_cells = find_nearest_cells(keys, centers, 1)[:, 0]
    cell_rows = {cell: (key_cells == cell).nonzero()[:, 0] for cell in key_cells.unique().tolist()}
    cell_keys = {cell: F.pad(keys[key_rows], (0, 0, 0, 1)) for cell, key_rows in cell_rows.items()}
    return CellIndex(centers, key_cells, cell_rows, cell_keys)


def find_neighbors(
    index: CellIndex,
    queries: Tensor,
    excluded_rows: Tensor | None,
    config: NeighborConfig,
    runtime: Runtime,
    budget: Budget,
) -> tuple[Tensor, Tensor]:
    """Return the cosines and the row numbers of each query's nearest keys, both (queries, neighbor_count).

    Query i skips the keys in `excluded_rows[i]`. It reads `probe_count` cells, which bounds its cost. If
    too few keys remain, the last entries have EXCLUDED_COSINE.
    """
    queries = normalize_rows(queries).to(runtime.dtype)
    probed_cells = find_nearest_cells(queries, index.centers.to(runtime.dtype), config.probe_count)
    neighbor_count = min(config.neighbor_count, len(index.key_cells))
    cosines = queries.new_full((len(queries), neighbor_count), EXCLUDED_COSINE)
    rows = torch.zeros_like(cosines, dtype=torch.int64)
    for cell, key_rows in index.cell_rows.items():
        keys = index.cell_keys[cell].to(runtime.dtype)
        probing_queries = (probed_cells == cell).nonzero()[:, 0]
        for block in probing_queries.split(runtime.scale_batch_size(BASE_BLOCK_ROWS)):
            budget.check_deadline()
            block_cosines = queries[block] @ keys.T  # (block, keys in the cell + 1)
            if excluded_rows is not None:
                # An excluded key that lies in another cell is mapped to the last column, which is discarded.
                is_in_cell = index.key_cells[excluded_rows[block]] == cell
                columns = torch.searchsorted(key_rows, excluded_rows[block]).where(is_in_cell, len(key_rows))
                block_cosines.scatter_(1, columns, EXCLUDED_COSINE)
            cell_best = block_cosines[:, :-1].topk(min(neighbor_count, len(key_rows)))
            # Merge the best of this cell with the best of the earlier cells.
            merged_cosines = torch.cat([cosines[block], cell_best.values], dim=1)
            merged_rows = torch.cat([rows[block], key_rows[cell_best.indices]], dim=1)
            best = merged_cosines.topk(neighbor_count)
            cosines[block] = best.values
            rows[block] = merged_rows.gather(1, best.indices)
    return require_finite_tensor("neighbor_cosines", cosines.float()), rows


class PrincipalAxes(NamedTuple):
    """The eigendecomposition of one modality's covariance, in descending order of variance."""

    variances: Tensor  # (width,) Positive.
    axes: Tensor  # (width, width) One axis in each column.

    @classmethod
    def fit(cls, centered_rows: Tensor) -> PrincipalAxes:
        variances, axes = torch.linalg.eigh(centered_rows.T @ centered_rows / len(centered_rows))
        positive_variances = variances.clamp(min=0) + 1e-6 * variances[-1] + 1e-12
        return cls(positive_variances.flip(0), axes.flip(1))

    def get_projection(self, component_count: int, whitening: float, added_variance: float = 0.0) -> Tensor:
        """Return the leading axes, each scaled by variance ** -whitening: (width, components)."""
        return (self.axes * (self.variances + added_variance) ** -whitening)[:, :component_count]


def fit_source_projection(
    clips: Tensor, same_source_rows: Tensor, principal: PrincipalAxes, config: NeighborConfig
) -> Tensor:
    """Return a projection (width, components) that emphasizes what is constant within a source, as LDA does.

    clips[same_source_rows[i]] probably has the same source as clips[i].
    """
    whitening_projection = principal.get_projection(config.component_count, 0.5)
    differences = clips[: len(same_source_rows)].float() - clips[same_source_rows].float()
    whitened_differences = differences @ whitening_projection
    within_covariance = whitened_differences.T @ whitened_differences / (2 * len(differences))
    within_variances, rotation = torch.linalg.eigh(within_covariance)  # In ascending order.
    between_variances = (1 - within_variances).clamp(min=0)  # After whitening, the total variance of any axis is 1.
    variances = between_variances / within_variances.clamp(min=config.min_within_source_variance)
    kept_count = 1 + int((variances.cumsum(0) < config.kept_variance_fraction * variances.sum()).sum())
    return whitening_projection @ (rotation * variances.sqrt())[:, :kept_count]


def compute_neighbor_features(
    audio: Tensor, paired_audio: Tensor, cosines: Tensor, rows: Tensor, config: NeighborConfig
) -> Tensor:
    """Return the similarity of each audio to the audios of each video's neighbors: (samples, audios, videos, 2).

    `audio` is (samples, audios, width). `paired_audio`, (keys, width), holds the audio of each indexed video. `cosines`
    and `rows` are (samples, videos, neighbors). The first feature is a weighted mean of the similarities. The second is
    the log of a kernel density estimate, which responds to one high similarity among all of them.
    """
    neighbor_audio = paired_audio[rows.flatten(1)]  # (samples, videos * neighbors, width)
    similarities = (audio @ neighbor_audio.mT).unflatten(2, rows.shape[1:])  # (samples, audios, videos, neighbors)
    # An extra neighbor, with a similarity of 0, takes the weight when no other is near enough to have the same source.
    similarities = F.pad(similarities, (0, 1))
    padded_cosines = F.pad(cosines, (0, 1), value=config.same_source_cosine)[:, None]
    log_weights = (padded_cosines / config.video_temperature).log_softmax(3)
    mean_feature = (similarities * log_weights.exp()).sum(3)
    density_feature = (similarities / config.audio_temperature + log_weights).logsumexp(3) * config.audio_temperature
    return torch.stack([mean_feature, density_feature], dim=3)


def apply_sinkhorn(scores: Tensor, config: FusionConfig) -> Tensor:
    """Turn scores (samples, size, size) into log-probabilities of a one-to-one matching: rows and columns sum to 1."""
    for _ in range(config.sinkhorn_iterations):
        scores = scores.log_softmax(-2).log_softmax(-1)
    return scores


def compute_matching_nll(scores: Tensor, config: FusionConfig) -> Tensor:
    """Return the negative log-probability of each diagonal match: (samples, size)."""
    return -apply_sinkhorn(scores, config).diagonal(0, 1, 2)


@torch.enable_grad()
def fit_map_weights(loss_fn: Callable[[Tensor], Tensor], prior_mean: Sequence[float], prior_std: float) -> Tensor:
    """Return the maximum a posteriori (MAP) weights, given the negative log-likelihood `loss_fn` and a normal prior."""
    from scipy.optimize import minimize

    def compute_loss_and_gradient(values: Array) -> tuple[float, Array]:
        weights = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        loss = loss_fn(weights) + ((weights - torch.tensor(prior_mean)) / prior_std).square().sum() / 2
        (gradient,) = torch.autograd.grad(loss, weights)
        return loss.item(), gradient.double().numpy()

    options = {"maxfun": 60, "ftol": 1e-6, "maxcor": 30}
    result = minimize(compute_loss_and_gradient, prior_mean, jac=True, method="L-BFGS-B", options=options)
    return torch.tensor(require_finite("fitted_weights", result.x)).float()


def fit_feature_weights(
    held_out_features: Tensor, prior_mean: Sequence[float], prior_std: float, config: FusionConfig
) -> Tensor:
    """Return the weights (features,) that turn (samples, size, size, features) into log-odds."""
    features = held_out_features.cpu()
    return fit_map_weights(
        lambda weights: compute_matching_nll(features @ weights, config).sum(), prior_mean, prior_std
    )


def fit_fusion_weights(held_out_features: Tensor, config: FusionConfig) -> Tensor:
    """Return the weight of each feature. Without held-out samples, only feature 0, a cosine, has any."""
    prior_mean = [config.prior_cosine_weight] + [0.0] * (held_out_features.shape[3] - 1)
    weights = fit_feature_weights(held_out_features, prior_mean, config.prior_weight_std, config)
    weights[0].clamp_(min=1e-3)  # Noise must not invert a model that has learned little.
    weights[1].clamp_(min=1e-3 - weights[0].item())  # Without towers, features 0 and 1 are the same.
    return weights


def fit_member_weights(held_out_cosines: Tensor, config: FusionConfig) -> Tensor:
    """Return positive weights that sum to 1, from cosines (samples, size, size, members). The prior is uniform."""
    member_count = held_out_cosines.shape[3]
    prior_mean = [config.prior_cosine_weight / member_count] * member_count
    weights = fit_feature_weights(held_out_cosines, prior_mean, config.prior_member_std, config).clamp(min=1e-3)
    return (weights / weights.sum()).to(held_out_cosines.device)


def assign_matches(scores: Array) -> Array:
    """Return each audio's video in the one-to-one matching with the highest total (the Hungarian algorithm).

    `scores` is (audios, videos). If there are more audios than videos, each one left over takes its best video.
    """
    from scipy.optimize import linear_sum_assignment

    matches = scores.argmax(1)
    audio_indices, video_indices = linear_sum_assignment(scores, maximize=True)
    matches[audio_indices] = video_indices
    return matches


def apply_platt_scaling(probabilities: Tensor, calibration: Tensor) -> Tensor:
    """Return calibrated log-odds. `calibration` holds a slope and an intercept."""
    return calibration[0] * probabilities.logit(1e-6) + calibration[1]


def fit_platt_scaling(probabilities: Tensor, is_correct: Tensor, config: FusionConfig) -> Tensor:
    """Return the slope and the intercept with which `probabilities` best predict `is_correct`."""

    def compute_loss(calibration: Tensor) -> Tensor:
        log_odds = apply_platt_scaling(probabilities, calibration)
        return F.binary_cross_entropy_with_logits(log_odds, is_correct.float(), reduction="sum")

    return fit_map_weights(compute_loss, [1.0, 0.0], config.prior_calibration_std)


def fit_calibration(held_out_scores: Tensor, held_out_probabilities: Tensor, config: FusionConfig) -> Tensor:
    """Decode the held-out samples, both (samples, size, size), and fit Platt scaling to which matches are right."""
    sample_count, size, _ = held_out_scores.shape
    rng = np.random.default_rng(0)
    matches = torch.zeros(sample_count, size, dtype=torch.int64)
    for sample_index, scores in enumerate(held_out_scores.cpu().numpy()):
        # The decoder resolves a tie toward the diagonal, which is the truth here, so it must see the videos shuffled.
        video_order = rng.permutation(size)
        matches[sample_index] = torch.from_numpy(video_order[assign_matches(scores[:, video_order])])
    match_probabilities = held_out_probabilities.cpu().gather(2, matches[..., None])[..., 0]
    return fit_platt_scaling(match_probabilities, matches == torch.arange(size), config)


def compute_confidence(probabilities: Tensor, matches: Tensor, calibration: Tensor) -> Tensor:
    """Return the probability that each of `matches`, (samples, size), is right, from (samples, size, size)."""
    match_probabilities = probabilities.gather(2, matches[..., None])  # (samples, audios, 1)
    confidence = apply_platt_scaling(match_probabilities[..., 0], calibration).sigmoid()
    # A choice among n identical clips is right once in n times, however well the held-out samples were matched.
    matched_columns = probabilities.mT.take_along_dim(matches[..., None], dim=1)  # (samples, audios, competing audios)
    tied_video_counts = probabilities.isclose(match_probabilities, rtol=TIE_TOLERANCE, atol=0).sum(2)
    tied_audio_counts = matched_columns.isclose(match_probabilities, rtol=TIE_TOLERANCE, atol=0).sum(2)
    return confidence.minimum(1 / tied_video_counts.maximum(tied_audio_counts))


# ======================================================================================================================
# 24. Matching pipeline
#
# The stages, as functions from values to values. A MatchingDataset holds the standardized inputs, and a Candidate holds
# one complete set of scores for them, with the model that gave it:
#
#   build_dataset -> fit_ridge -> run_training (towers, neighbors) -> run_self_training -> decode_candidate
#
# Some training pairs are held out and grouped into samples, which are scored exactly like the test samples. They fit
# each candidate's fusion weights and calibration, and select_candidate rejects a candidate that is worse on them. Each
# stage starts from `best`, the last accepted candidate. Samples are batched by size, so none is padded.
# ======================================================================================================================

DEFAULT_SAMPLE_SIZE = 20  # The contest's.

type BatchTensors = tuple[Tensor, ...]  # One tensor for each of MatchingDataset.batches: held-out samples first.


# ---- Data ------------------------------------------------------------------------------------------------------------


class Standardizer(NamedTuple):
    """Gives each column of one modality mean 0 and variance 1 on the training pairs."""

    mean: Tensor  # (width,)
    scale: Tensor  # (width,) 1 / standard deviation, or 0 for a constant column.

    @classmethod
    def fit(cls, rows: Tensor) -> Standardizer:
        mean = rows.mean(0)
        std = (rows - mean).square_().mean(0).sqrt()
        return cls(mean, torch.where(std > 1e-5 * mean.abs(), 1 / std, 0))

    def transform(self, rows: Tensor) -> Tensor:
        return (rows - self.mean).mul_(self.scale).nan_to_num_()  # An overflow times a scale of 0 is NaN.


@dataclass(frozen=True)
class SampleBatch:
    """Standardized samples of one size. If a sample has fewer clips of one modality, rows of zeros make it square."""

    audio: Tensor  # (samples, size, audio_width)
    video: Tensor  # (samples, size, video_width)
    is_valid: Tensor  # (samples, size, size) False where the audio or the video is missing.
    # For test samples only:
    sample_indices: tuple[int, ...] = ()  # The index of each sample in the caller's list.
    clip_counts: tuple[tuple[int, int], ...] = ()  # The audios and videos of each sample.
    outlier_sample_indices: tuple[int, ...] = ()  # The samples in which an extreme value was replaced.


@dataclass(frozen=True)
class MatchingDataset:
    train_audio: Tensor  # (pairs, audio_width), without the held-out pairs.
    train_video: Tensor  # (pairs, video_width)
    standardizers: tuple[Standardizer, ...]  # By modality.
    held_out: SampleBatch  # Audio i belongs to video i. It has no samples if there are few training pairs.
    held_out_rows: Array  # Its row numbers in the training pairs that were given.
    test_batches: tuple[SampleBatch, ...]
    rng: np.random.Generator  # The state after the held-out pairs were drawn. It is copied, never drawn from.

    @property
    def batches(self) -> tuple[SampleBatch, ...]:
        return (self.held_out, *self.test_batches)


def build_test_batch(
    samples: Mapping[int, Embeddings], standardizers: Sequence[Standardizer], config: DatasetConfig, runtime: Runtime
) -> SampleBatch:
    """Standardize and stack `samples`, which have the same size and are keyed by their index."""
    clip_counts = tuple(sample.clip_counts for sample in samples.values())
    size = max(clip_counts[0])
    clips = []  # By modality: (samples, size, width).
    is_present = []  # By modality: (samples, size).
    has_outlier = torch.zeros(len(samples), dtype=torch.bool)
    for modality, standardizer in enumerate(standardizers):
        stacked = np.zeros((len(samples), size, len(standardizer.mean)), np.float32)
        for row, sample in enumerate(samples.values()):
            stacked[row, : len(sample[modality])] = sample[modality]
        raw_clips = torch.from_numpy(stacked).to(runtime.device)
        is_nonzero = raw_clips.any(2)  # A row of zeros is a missing clip.
        standardized = standardizer.transform(raw_clips).mul_(is_nonzero[..., None])
        # An extreme value would dominate its clip, or overflow float16. The other values still identify the clip.
        is_outlier = (standardized > config.max_standard_score) | (standardized < -config.max_standard_score)
        has_outlier |= is_outlier.flatten(1).any(1).cpu()
        clips.append(standardized.masked_fill_(is_outlier, 0).to(runtime.dtype))
        is_present.append(standardized.any(2))
    is_valid = is_present[AUDIO][:, :, None] & is_present[VIDEO][:, None, :]
    outlier_indices = tuple(index for index, flag in zip(samples, has_outlier.tolist(), strict=True) if flag)
    return SampleBatch(clips[AUDIO], clips[VIDEO], is_valid, tuple(samples), clip_counts, outlier_indices)


def attach_test_samples(
    dataset: MatchingDataset, samples: Sequence[Embeddings | None], config: DatasetConfig, runtime: Runtime
) -> MatchingDataset:
    """Return a copy of `dataset` whose test samples are `samples`, except those that are None."""
    samples_by_size: dict[int, dict[int, Embeddings]] = {}
    for index, sample in enumerate(samples):
        if sample is not None:
            samples_by_size.setdefault(max(sample.clip_counts), {})[index] = sample
    batches = [build_test_batch(group, dataset.standardizers, config, runtime) for group in samples_by_size.values()]
    return replace(dataset, test_batches=tuple(batches))


def select_sample_size(samples: Sequence[Embeddings | None], config: DatasetConfig) -> int:
    """Return the size of a held-out sample. It is at least 2, because a sample of one clip is always right."""
    typical_size = get_median_sample_size(samples) if samples else DEFAULT_SAMPLE_SIZE
    return max(2, config.held_out_sample_size or typical_size)


def select_held_out_rows(video: Tensor, count: int, rng: np.random.Generator, config: DatasetConfig) -> Array:
    """Return `count` row numbers of the standardized `video`, in random order: whole sources, and single clips.

    A random clip usually has others of its source among the training pairs. Alone, such clips would reward towers that
    memorize, and make the confidence too high.
    """
    shuffled_rows = rng.permutation(len(video))
    unseen_quota = int(config.unseen_fraction * count)
    inverse_norms = 1 / torch.linalg.vector_norm(video, dim=1, dtype=torch.float32).clamp(min=1e-12)
    threshold = config.validation_source_cosine
    is_withheld = np.zeros(len(video), bool)
    for seed_rows in batched(shuffled_rows[:unseen_quota].tolist(), 64):
        cosines = (normalize_rows(video[list(seed_rows)]).to(video.dtype) @ video.T) * inverse_norms  # (seeds, pairs)
        for is_same_source in (require_finite_tensor("source_cosines", cosines) > threshold).cpu().numpy():
            if np.count_nonzero(is_withheld | is_same_source) <= unseen_quota:
                is_withheld |= is_same_source
        if is_withheld.sum() == unseen_quota:
            break
    withheld_first = shuffled_rows[np.argsort(~is_withheld[shuffled_rows], kind="stable")]
    return rng.permutation(withheld_first[:count])


def build_dataset(
    pairs: Embeddings,
    samples: Sequence[Embeddings | None],
    seed: int,
    config: DatasetConfig,
    runtime: Runtime,
    allowed_held_out_rows: Array | None = None,
) -> MatchingDataset:
    """Standardize the inputs on the device, and hold out training pairs as samples."""
    standardizers = []
    clips = []  # By modality.
    for matrix in pairs:
        rows = torch.from_numpy(matrix).to(runtime.device)
        standardizers.append(Standardizer.fit(rows))
        clips.append(standardizers[-1].transform(rows).to(runtime.dtype))

    pair_count = len(pairs.audio)
    size = select_sample_size(samples, config)
    held_out_limit = min(config.max_held_out_pairs, int(pair_count * config.held_out_fraction), pair_count - 2)
    rng = np.random.default_rng(seed)
    shuffled_rows = rng.permutation(pair_count)
    if allowed_held_out_rows is None:
        allowed_held_out_rows = select_held_out_rows(
            clips[VIDEO], held_out_limit // size * size, rng.spawn(1)[0], config
        )
    sample_count = min(held_out_limit, len(allowed_held_out_rows)) // size
    held_out_rows = allowed_held_out_rows[: sample_count * size]
    train_rows = shuffled_rows[~np.isin(shuffled_rows, held_out_rows)]
    train_audio, train_video = (matrix[train_rows] for matrix in clips)
    held_out_audio, held_out_video = (matrix[held_out_rows].unflatten(0, (sample_count, size)) for matrix in clips)
    is_valid = torch.ones(sample_count, size, size, dtype=torch.bool, device=runtime.device)
    held_out = SampleBatch(held_out_audio, held_out_video, is_valid)
    dataset = MatchingDataset(train_audio, train_video, tuple(standardizers), held_out, held_out_rows, (), rng)
    return attach_test_samples(dataset, samples, config, runtime)


# ---- Candidates ------------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class NeighborModel:
    """The part of the neighbor features that depends only on the training pairs."""

    config_values: dict[str, Any]  # The NeighborConfig fields with which it was fitted.
    projections: tuple[Tensor, ...]  # By modality, from fit_source_projection: (width, components).
    projected_videos: Tensor  # (training pairs, components)
    train_index: CellIndex  # Of projected_videos, for the held-out samples.
    labeled_index: CellIndex  # Of those and then the held-out videos, for the test samples.
    member: Towers | None  # Its audio tower is a second space in which audios are compared.
    paired_audio: tuple[Tensor, ...]  # In each of those spaces, the audio of each row of labeled_index.


@dataclass(frozen=True)
class MatchingModel:
    """What was learned from the training pairs."""

    principal_axes: tuple[PrincipalAxes, ...]  # By modality.
    ridge_projections: tuple[Tensor, ...]  # By modality: (width, canonical axes).
    ridge_seconds: float  # The planner's measure of the time that scoring takes.
    ensemble: TrainedTowers | None = None
    member_weights: Tensor = field(default_factory=partial(torch.zeros, 0))  # (members,)
    neighbors: NeighborModel | None = None


@dataclass(frozen=True)
class Candidate:
    """One possible answer. Each of its BatchTensors has shape (samples, audios, videos)."""

    method: str
    round: int  # Of self-training.
    model: MatchingModel
    rng: np.random.Generator  # The state from which self-training continues. It is copied, never drawn from.
    ridge_cosines: BatchTensors
    cosines: BatchTensors  # The towers' weighted mean, or without towers the ridge's.
    scores: BatchTensors  # Log-odds: the weighted sum of both cosines and any neighbor features.
    probabilities: BatchTensors  # The scores after Sinkhorn normalization; 0 for a missing clip.
    fusion_weights: Tensor  # (features,)
    calibration: Tensor  # (2,)
    held_out_losses: Array  # (held-out samples,)


class SamplePrediction(NamedTuple):
    matches: Array  # (audios,) The index of each audio's video.
    confidence: Array  # (audios,) The probability that each match is right.


@dataclass(frozen=True)
class MatchingContext:
    """What a stage needs besides its data."""

    config: ShazamConfig
    runtime: Runtime
    recovery: Recovery
    # Receives each candidate and whether it was accepted, so that the caller has an answer if the stage is cut short.
    on_candidate: Callable[[Candidate, bool], None] = lambda candidate, is_accepted: None
    reserved_seconds: float = 0.0  # Left unplanned, for validation.
    is_self_training_planned: bool = True
    span_name: str | None = None  # If set, all time is recorded under this name.

    @property
    def budget(self) -> Budget:
        return self.recovery.budget

    @property
    def available_seconds(self) -> float:
        return self.budget.remaining_seconds - self.reserved_seconds

    def get_tower_seconds(self, model: MatchingModel) -> float:
        return plan_tower_seconds(self.available_seconds, model.ridge_seconds, self.config)

    def limit_search(self, model: MatchingModel) -> MatchingContext:
        """Return a copy whose search for neighbors fits the available time."""
        probe_count = plan_probe_count(self.available_seconds, model.ridge_seconds, self.config)
        return replace(self, config=replace(self.config, probe_count=probe_count))

    def retry[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)` under the recovery policy."""
        return self.recovery.retry(partial(function, *arguments), self.runtime)

    @contextmanager
    def record_span(self, name: str) -> Iterator[None]:
        with self.budget.record_span(self.span_name or name):
            yield


class NeighborEvidence(NamedTuple):
    features: Tensor  # (samples, audios, videos, 2 * spaces), from compute_neighbor_features.
    nearest_cosines: Tensor  # (samples, videos) Between each video and its nearest neighbor.


def stack_features(
    batch: SampleBatch, cosines: Tensor, ridge_cosines: Tensor, evidence: NeighborEvidence | None
) -> Tensor:
    """Return (samples, audios, videos, features). A missing clip gets zeros, so it is matched after the others."""
    features = torch.stack([cosines, ridge_cosines], dim=3)
    if evidence:
        # Towers and neighbors know a source that they have seen, while the linear model generalizes to a new one. So
        # each feature has a second weight, which grows with the distance to the nearest known video.
        novelty = 1 - evidence.nearest_cosines.clamp(min=0)[:, None, :, None]
        features = torch.cat([features, evidence.features], dim=3)
        features = torch.cat([features, novelty * features], dim=3)
    return require_finite_tensor("match_features", features * batch.is_valid[..., None])


def fuse_scores(batch: SampleBatch, features: Tensor, weights: Tensor, config: FusionConfig) -> tuple[Tensor, Tensor]:
    """Return the scores and the match probabilities of `batch`, both (samples, audios, videos)."""
    scores = features @ weights.to(features.device)
    return scores, apply_sinkhorn(scores, config).exp() * batch.is_valid


def build_candidate(
    method: str,
    model: MatchingModel,
    rng: np.random.Generator,
    dataset: MatchingDataset,
    config: FusionConfig,
    cosines: Sequence[Tensor],
    ridge_cosines: Sequence[Tensor],
    evidence: Sequence[NeighborEvidence | None] = (),
) -> Candidate:
    """Fit the fusion weights and the calibration on the held-out samples, and score every batch with them."""
    batches = dataset.batches
    features = list(map(stack_features, batches, cosines, ridge_cosines, evidence or [None] * len(batches)))
    weights = fit_fusion_weights(features[0], config)
    fused = [fuse_scores(batch, values, weights, config) for batch, values in zip(batches, features, strict=True)]
    scores, probabilities = zip(*fused, strict=True)
    return Candidate(
        method=method,
        round=0,
        model=model,
        rng=rng,
        ridge_cosines=tuple(ridge_cosines),
        cosines=tuple(cosines),
        scores=scores,
        probabilities=probabilities,
        fusion_weights=weights,
        calibration=fit_calibration(scores[0], probabilities[0], config),
        held_out_losses=compute_matching_nll(scores[0], config).sum(1).cpu().numpy(),
    )


def is_significantly_worse(losses: Array, reference_losses: Array, config: FusionConfig) -> bool:
    """Compare per-sample losses by a paired test. With fewer than two samples there is no evidence."""
    if len(losses) < 2:
        return False
    increases = losses - reference_losses
    standard_error = increases.std() / math.sqrt(len(increases))
    return bool(increases.mean() > config.rejection_standard_errors * standard_error)


def select_candidate(best: Candidate, candidate: Candidate, context: MatchingContext) -> Candidate:
    """Return `candidate`, or `best` if the held-out samples show that `candidate` is worse. Report the decision."""
    is_accepted = not is_significantly_worse(candidate.held_out_losses, best.held_out_losses, context.config)
    context.on_candidate(candidate, is_accepted)
    return candidate if is_accepted else best


def decode_candidate(candidate: Candidate, dataset: MatchingDataset) -> dict[int, SamplePrediction]:
    """Return the prediction for each test sample, by its index."""
    predictions = {}
    for batch_index, batch in enumerate(dataset.test_batches, start=1):
        scores = candidate.scores[batch_index].cpu().numpy()
        matches = np.zeros(scores.shape[:2], np.int64)  # (samples, size)
        for row, (audio_count, video_count) in enumerate(batch.clip_counts):
            matches[row, :audio_count] = assign_matches(scores[row, :audio_count, :video_count])
        probabilities = candidate.probabilities[batch_index].cpu()
        confidence = compute_confidence(probabilities, torch.from_numpy(matches), candidate.calibration).numpy()
        for row, (audio_count, _) in enumerate(batch.clip_counts):
            prediction = SamplePrediction(matches[row, :audio_count], confidence[row, :audio_count])
            predictions[batch.sample_indices[row]] = prediction
    return predictions


# ---- Planning: pure functions of measured seconds --------------------------------------------------------------------


def plan_tower_seconds(available_seconds: float, ridge_seconds: float, config: ShazamPlannerConfig) -> float:
    """Return the time that the neighbors leave for training towers, or 0 if it is too short to improve on the ridge."""
    reserved_seconds = config.neighbor_reserve_factor * ridge_seconds
    tower_seconds = available_seconds - reserved_seconds
    return tower_seconds if tower_seconds > reserved_seconds / 2 else 0.0


def plan_probe_count(available_seconds: float, ridge_seconds: float, config: ShazamConfig) -> int:
    """Return the cells to search for each clip's neighbors. Exact search is more accurate, but slow on a CPU."""
    reserve_multiple = available_seconds / max(config.neighbor_reserve_factor * ridge_seconds, 1e-9)
    return int(np.clip(config.reserve_probe_count * reserve_multiple, 1, config.probe_count))


def plan_members(
    tower_seconds: float, member_seconds: float, is_self_training_planned: bool, config: ShazamConfig
) -> tuple[int, float]:
    """Return the number of members and the time limit of their training. One alone would take `member_seconds`."""
    seconds = tower_seconds
    if is_self_training_planned:  # Its rounds gain more from the time than a second member does.
        seconds = min(tower_seconds, max(member_seconds, config.member_time_fraction * tower_seconds))
    return int(np.clip(seconds / max(member_seconds, 1e-9), 1, config.member_count)), seconds


def scale_down_towers(time_fraction: float, config: ShazamConfig) -> ShazamConfig:
    """Return the settings for a member that has `time_fraction` of its full training time.

    A narrower network with more steps then learns more, and it needs less regularization.
    """
    scale = min(1.0, max(2 * time_fraction, config.min_width_fraction, 1 / config.hidden_dim))
    return replace(
        config,
        hidden_dim=round(scale * config.hidden_dim),
        hidden_dropout=scale * config.hidden_dropout,
        max_input_noise=scale * config.max_input_noise,
        learning_rate=config.learning_rate / math.sqrt(scale),
    )


def plan_round_seconds(tower_seconds: float, member_seconds: float, config: ShazamConfig) -> float | None:
    """Return the time limit of a round's training, or None if its towers would train too briefly to be useful."""
    seconds = config.round_time_fraction * tower_seconds
    return seconds if seconds > config.min_fold_fraction * config.fold_count * member_seconds else None


# ---- Ridge and towers ------------------------------------------------------------------------------------------------


def compute_ridge_cosines(projections: Sequence[Tensor], batch: SampleBatch) -> Tensor:
    audio = normalize_rows(batch.audio.float() @ projections[AUDIO])
    return audio @ normalize_rows(batch.video.float() @ projections[VIDEO]).mT


def fit_ridge(dataset: MatchingDataset, config: ShazamConfig, budget: Budget) -> Candidate:
    """Find the most correlated axes of audio and video (CCA), and scale each by its squared correlation.

    That scale suppresses the many axes that correlate only by chance.
    This never checks the deadline, so that any budget gives an answer above chance.
    """
    start_seconds = budget.elapsed_seconds
    audio = dataset.train_audio.float()
    video = dataset.train_video.float()
    principal_axes = (PrincipalAxes.fit(audio), PrincipalAxes.fit(video))
    audio_whitening, video_whitening = (
        principal.get_projection(len(principal.variances), 0.5, config.ridge_penalty / len(audio))
        for principal in principal_axes
    )
    cross_covariance = audio_whitening.T @ (audio.T @ video / len(audio)) @ video_whitening
    # The left singular vectors. The right ones, times the correlations, follow from one product.
    squared_correlations, audio_axes = torch.linalg.eigh(cross_covariance @ cross_covariance.T)
    squared_correlations = squared_correlations[-config.canonical_count :].clamp(min=0)
    audio_axes = audio_axes[:, -config.canonical_count :]
    projections = (
        audio_whitening @ (audio_axes * squared_correlations),
        video_whitening @ (cross_covariance.T @ audio_axes * squared_correlations.sqrt()),
    )
    cosines = [compute_ridge_cosines(projections, batch) for batch in dataset.batches]
    model = MatchingModel(principal_axes, projections, budget.elapsed_seconds - start_seconds)
    return build_candidate("ridge", model, dataset.rng, dataset, config, cosines, cosines)


def create_member_task(dataset: MatchingDataset, member_count: int, config: TowerConfig) -> TrainingTask:
    """Give each member all the training pairs, and its own level of noise."""
    rows = torch.arange(len(dataset.train_audio), device=dataset.train_audio.device)
    input_noises = [config.max_input_noise * (index + 0.5) / member_count for index in range(member_count)]
    return TrainingTask(dataset.train_audio, dataset.train_video, [rows] * member_count, input_noises)


def measure_member_seconds(dataset: MatchingDataset, context: MatchingContext) -> float:
    """Return the time that one member's full training would take, from a few steps."""
    config = context.config
    task = create_member_task(dataset, 1, config)
    probe_config = replace(config, max_steps=PROBE_STEP_COUNT)
    probe, _ = train_towers(task, MAX_BUDGET_SECONDS, dataset.rng, probe_config, context.runtime, context.budget)
    return probe.step_seconds * get_requested_steps(len(task.audio), config)


def train_ensemble(
    model: MatchingModel, dataset: MatchingDataset, context: MatchingContext
) -> tuple[TrainedTowers, np.random.Generator]:
    """Train as many members as the time allows. Return them, and an advanced copy of the dataset's generator."""
    config = context.config
    deadline = context.budget.elapsed_seconds + context.get_tower_seconds(model)
    member_seconds = measure_member_seconds(dataset, context)
    is_planned = context.is_self_training_planned
    member_count, seconds = plan_members(deadline - context.budget.elapsed_seconds, member_seconds, is_planned, config)
    config = scale_down_towers(seconds / max(member_seconds, 1e-9), config)
    task = create_member_task(dataset, member_count, config)
    return train_towers(task, seconds, dataset.rng, config, context.runtime, context.budget)


def add_ensemble(
    ridge: Candidate,
    ensemble: TrainedTowers,
    rng: np.random.Generator,
    dataset: MatchingDataset,
    context: MatchingContext,
) -> Candidate:
    """Return the candidate that fuses the members' weighted mean cosine with the ridge's."""
    member_cosines = [
        compute_tower_cosines(ensemble.towers, batch.audio, batch.video, context.runtime, context.budget)
        for batch in dataset.batches
    ]
    member_weights = fit_member_weights(member_cosines[0], context.config)
    cosines = [values @ member_weights for values in member_cosines]
    model = replace(ridge.model, ensemble=ensemble, member_weights=member_weights)
    return build_candidate("ensemble", model, rng, dataset, context.config, cosines, ridge.ridge_cosines)


# ---- Neighbors -------------------------------------------------------------------------------------------------------


class Neighborhood(NamedTuple):
    """The inputs of compute_neighbor_features for one batch."""

    audio: tuple[Tensor, ...]  # The audios in each comparison space: (samples, size, dimensions).
    cosines: Tensor  # (samples, size, neighbors) Between each video and its nearest videos.
    rows: Tensor  # (samples, size, neighbors) Those videos' row numbers in the index.


def project_clips(clips: Tensor, projection: Tensor, runtime: Runtime) -> Tensor:
    return clips.to(runtime.dtype) @ projection.to(runtime.dtype)


def embed_audio_for_comparison(
    audio: Tensor, source_projection: Tensor, member: Towers | None, context: MatchingContext
) -> tuple[Tensor, ...]:
    """Return `audio`, (..., width), as unit vectors in the source projection and, given a member, in its space."""
    projected = normalize_rows(project_clips(audio, source_projection, context.runtime))
    require_finite_tensor("projected_audio", projected)
    if member is None:
        return (projected,)
    return projected, embed_clips(member, AUDIO, audio, context.runtime, context.budget)


def find_same_source_rows(video: Tensor, principal: PrincipalAxes, context: MatchingContext) -> Tensor:
    """Sources are not labeled, so return each leading clip's nearest other video in place of a clip of its source."""
    config = context.config
    projection = principal.get_projection(config.pairing_component_count, config.video_whitening)
    projected = project_clips(video, projection, context.runtime)
    own_rows = torch.arange(min(config.max_projection_rows, len(video)), device=video.device)[:, None]
    index = build_cell_index(projected, config, context.budget)
    queries = projected[: len(own_rows)]
    _, rows = find_neighbors(
        index, queries, own_rows, replace(config, neighbor_count=1), context.runtime, context.budget
    )
    return rows[:, 0]


def fit_neighbor_model(model: MatchingModel, dataset: MatchingDataset, context: MatchingContext) -> NeighborModel:
    """Index the videos of the labeled pairs, and embed the audio that is paired with each."""
    config = context.config
    runtime = context.runtime
    context.budget.check_deadline()
    same_source_rows = find_same_source_rows(dataset.train_video, model.principal_axes[VIDEO], context)
    projections = tuple(
        fit_source_projection(clips, same_source_rows, principal, config)
        for clips, principal in zip((dataset.train_audio, dataset.train_video), model.principal_axes, strict=True)
    )
    projected_videos = project_clips(dataset.train_video, projections[VIDEO], runtime)
    held_out_videos = project_clips(dataset.held_out.video.flatten(0, 1), projections[VIDEO], runtime)
    member = model.ensemble.towers.get_member(int(model.member_weights.argmax())) if model.ensemble else None
    labeled_audio = torch.cat([dataset.train_audio, dataset.held_out.audio.flatten(0, 1)])
    return NeighborModel(
        config_values=config.get_values(NeighborConfig),
        projections=projections,
        projected_videos=projected_videos,
        train_index=build_cell_index(projected_videos, config, context.budget),
        labeled_index=build_cell_index(torch.cat([projected_videos, held_out_videos]), config, context.budget),
        member=member,
        paired_audio=embed_audio_for_comparison(labeled_audio, projections[AUDIO], member, context),
    )


def find_neighborhood(
    batch: SampleBatch, model: NeighborModel, index: CellIndex, excluded_rows: Tensor | None, context: MatchingContext
) -> Neighborhood:
    """Search `index` for the neighbors of each video in `batch`."""
    queries = project_clips(batch.video.flatten(0, 1), model.projections[VIDEO], context.runtime)
    cosines, rows = find_neighbors(index, queries, excluded_rows, context.config, context.runtime, context.budget)
    audio = embed_audio_for_comparison(batch.audio, model.projections[AUDIO], model.member, context)
    batch_shape = batch.video.shape[:2]
    return Neighborhood(audio, cosines.unflatten(0, batch_shape), rows.unflatten(0, batch_shape))


def compute_evidence(
    neighborhood: Neighborhood, paired_audio: Sequence[Tensor], context: MatchingContext
) -> NeighborEvidence:
    """Compute the neighbor features in every comparison space."""
    size = neighborhood.rows.shape[1]
    block_samples = max(1, context.runtime.scale_batch_size(BASE_BLOCK_ROWS) // size)
    features_by_space = []
    for audio, space_paired_audio in zip(neighborhood.audio, paired_audio, strict=True):
        blocks = []
        splits = [tensor.split(block_samples) for tensor in (audio, neighborhood.cosines, neighborhood.rows)]
        for block_audio, cosines, rows in zip(*splits, strict=True):
            context.budget.check_deadline()
            blocks.append(compute_neighbor_features(block_audio, space_paired_audio, cosines, rows, context.config))
        features_by_space.append(torch.cat(blocks))
    return NeighborEvidence(torch.cat(features_by_space, dim=3), neighborhood.cosines[..., 0])


def compute_labeled_evidence(batch: SampleBatch, model: NeighborModel, context: MatchingContext) -> NeighborEvidence:
    """Return the evidence for `batch` from labeled pairs alone, so no sample affects another."""
    index = model.labeled_index if batch.sample_indices else model.train_index
    return compute_evidence(find_neighborhood(batch, model, index, None, context), model.paired_audio, context)


def add_neighbors(ensemble: Candidate, dataset: MatchingDataset, context: MatchingContext) -> Candidate:
    """Return the candidate that fuses the cosines of `ensemble` with neighbor features."""
    neighbors = fit_neighbor_model(ensemble.model, dataset, context)
    evidence = [compute_labeled_evidence(batch, neighbors, context) for batch in dataset.batches]
    model = replace(ensemble.model, neighbors=neighbors)
    cosines = (ensemble.cosines, ensemble.ridge_cosines)
    return build_candidate(
        f"{ensemble.method} + neighbours", model, ensemble.rng, dataset, context.config, *cosines, evidence
    )


def run_training(
    ridge: Candidate, dataset: MatchingDataset, context: MatchingContext, loaded: TrainedTowers | None = None
) -> Candidate:
    """Return the best candidate from the training pairs alone: ridge or towers, with or without neighbors."""
    best = ridge
    ensemble = ridge
    if loaded or context.get_tower_seconds(ridge.model):
        with context.record_span("towers"):
            try:
                trained, rng = (
                    (loaded, ridge.rng) if loaded else context.retry(train_ensemble, ridge.model, dataset, context)
                )
                ensemble = context.retry(add_ensemble, ridge, trained, rng, dataset, context)
            except RetriesExhaustedError as error:
                context.recovery.log_warning(f"Continuing without towers ({error}).")
                return ridge
            best = select_candidate(ridge, ensemble, context)
    else:
        context.recovery.log_warning("No towers are trained: the neighbors gain more from the time.")
    if context.is_self_training_planned and not context.get_tower_seconds(ridge.model):
        return best  # The reserved time suffices for one search for neighbors, and self-training's gains far more.
    context = context.limit_search(ridge.model)
    with context.record_span("neighbors"):  # Towers that are worse than ridge alone can still be better with these.
        return select_candidate(best, context.retry(add_neighbors, ensemble, dataset, context), context)


def score_test_samples(trained: Candidate, dataset: MatchingDataset, context: MatchingContext) -> Candidate:
    """Apply `trained`, a result of run_training without test samples, to those of `dataset`. Nothing is fitted."""
    model = trained.model
    candidate = trained
    for batch in dataset.test_batches:
        ridge_cosines = compute_ridge_cosines(model.ridge_projections, batch)
        cosines = ridge_cosines
        if model.ensemble:
            arguments = (model.ensemble.towers, batch.audio, batch.video, context.runtime, context.budget)
            cosines = compute_tower_cosines(*arguments) @ model.member_weights
        evidence = compute_labeled_evidence(batch, model.neighbors, context) if model.neighbors else None
        features = stack_features(batch, cosines, ridge_cosines, evidence)
        scores, probabilities = fuse_scores(batch, features, trained.fusion_weights, context.config)
        candidate = replace(
            candidate,
            ridge_cosines=(*candidate.ridge_cosines, ridge_cosines),
            cosines=(*candidate.cosines, cosines),
            scores=(*candidate.scores, scores),
            probabilities=(*candidate.probabilities, probabilities),
        )
    return candidate


# ---- Self-training ---------------------------------------------------------------------------------------------------
#
# Other clips of a test video's source are in other test samples, where most are matched correctly. These pseudo-labels
# serve first as neighbors (round 0), then also as training pairs for new towers. No sample is ever scored with its own
# pseudo-labels, which would only confirm them.


def find_joint_neighborhoods(
    model: NeighborModel, dataset: MatchingDataset, context: MatchingContext
) -> list[Neighborhood]:
    """Search the training videos and the videos of all other samples. Rows number them in that order."""
    runtime = context.runtime
    context.budget.check_deadline()
    projection = model.projections[VIDEO]
    videos = [project_clips(batch.video.flatten(0, 1), projection, runtime) for batch in dataset.batches]
    index = build_cell_index(
        torch.cat([model.projected_videos.to(runtime.dtype), *videos]), context.config, context.budget
    )
    neighbor_count = min(context.config.neighbor_count, context.config.max_joint_neighbors)
    context = replace(context, config=replace(context.config, neighbor_count=neighbor_count))
    neighborhoods = []
    first_row = len(model.projected_videos)
    for batch in dataset.batches:
        sample_count, size, _ = batch.video.shape
        sample_rows = first_row + torch.arange(sample_count * size, device=runtime.device).view(sample_count, size)
        own_sample_rows = sample_rows.repeat_interleave(size, dim=0)  # (samples * size, size)
        neighborhoods.append(find_neighborhood(batch, model, index, own_sample_rows, context))
        first_row += sample_count * size
    return neighborhoods


def rescore_with_neighbors(
    current: Candidate,
    cosines: Sequence[Tensor],
    model: NeighborModel,
    neighborhoods: Sequence[Neighborhood],
    dataset: MatchingDataset,
    context: MatchingContext,
) -> Candidate:
    """Fuse `cosines` with neighbor features, pairing each sample video with its expected audio under `current`."""
    paired_audio = []
    for space, labeled_audio in enumerate(model.paired_audio):
        expected_audio = [
            (probabilities.mT @ neighborhood.audio[space]).flatten(0, 1)  # (samples * videos, dimensions)
            for probabilities, neighborhood in zip(current.probabilities, neighborhoods, strict=True)
        ]
        paired_audio.append(torch.cat([labeled_audio[: len(dataset.train_audio)], *expected_audio]))
    evidence = [compute_evidence(neighborhood, paired_audio, context) for neighborhood in neighborhoods]
    arguments = (dataset, context.config, cosines, current.ridge_cosines, evidence)
    return build_candidate("self-training", current.model, current.rng, *arguments)


def create_fold_task(
    current: Candidate, sample_folds: Sequence[Tensor], fold_count: int, dataset: MatchingDataset, config: ShazamConfig
) -> TrainingTask:
    """Give member k the training pairs and the confident matches outside fold k. `sample_folds` is by batch."""
    audio_parts = [dataset.train_audio]
    video_parts = [dataset.train_video]
    fold_parts = [sample_folds[0].new_full((len(dataset.train_audio),), -1)]
    for batch, probabilities, folds in zip(dataset.batches, current.probabilities, sample_folds, strict=True):
        best_probabilities, pseudo_labels = probabilities.max(2)  # (samples, audios)
        sample_rows, audio_rows = (best_probabilities > config.pseudo_label_threshold).nonzero().T
        audio_parts.append(batch.audio[sample_rows, audio_rows])
        video_parts.append(batch.video[sample_rows, pseudo_labels[sample_rows, audio_rows]])
        fold_parts.append(folds[sample_rows])
    pair_folds = torch.cat(fold_parts)
    member_rows = [(pair_folds != fold).nonzero()[:, 0] for fold in range(fold_count)]
    return TrainingTask(torch.cat(audio_parts), torch.cat(video_parts), member_rows, [0.0] * fold_count)


def cross_fit(
    current: Candidate, seconds: float, rng: np.random.Generator, dataset: MatchingDataset, context: MatchingContext
) -> tuple[list[Tensor], np.random.Generator]:
    """Return each sample's cosines from a member that never saw its fold, and an advanced copy of `rng`."""
    runtime = context.runtime
    rng = copy.deepcopy(rng)
    sample_counts = [len(batch.audio) for batch in dataset.batches]
    fold_count = min(context.config.fold_count, sum(sample_counts))
    shuffled_folds = torch.from_numpy(rng.permutation(sum(sample_counts)) % fold_count)
    sample_folds = shuffled_folds.to(runtime.device).split(sample_counts)
    task = create_fold_task(current, sample_folds, fold_count, dataset, context.config)
    trained, rng = train_towers(task, seconds, rng, context.config, runtime, context.budget)
    cosines = [torch.empty_like(values) for values in current.cosines]
    for fold in range(fold_count):
        member = trained.towers.get_member(fold)
        for batch, folds, batch_cosines in zip(dataset.batches, sample_folds, cosines, strict=True):
            rows = (folds == fold).nonzero()[:, 0]
            fold_cosines = compute_tower_cosines(member, batch.audio[rows], batch.video[rows], runtime, context.budget)
            batch_cosines[rows] = fold_cosines[..., 0]
    return cosines, rng


def has_converged(before: Candidate, after: Candidate, config: SelfTrainingConfig) -> bool:
    """Return whether the likeliest video changed for less than `convergence_tolerance` of the test audios."""
    is_changed = [
        (old.argmax(2) != new.argmax(2)).flatten()
        for old, new in zip(before.probabilities[1:], after.probabilities[1:], strict=True)
    ]
    return torch.cat(is_changed).float().mean().item() < config.convergence_tolerance


def run_self_training(trained: Candidate, dataset: MatchingDataset, context: MatchingContext) -> Candidate:
    """Return the best candidate from self-training, starting from `trained`, a result of run_training."""
    context = context.limit_search(trained.model)
    config = context.config
    with context.record_span("self-training"):
        neighbors = trained.model.neighbors
        if neighbors is None or neighbors.config_values != config.get_values(NeighborConfig):
            neighbors = context.retry(fit_neighbor_model, trained.model, dataset, context)
        neighborhoods = context.retry(find_joint_neighborhoods, neighbors, dataset, context)
        member_seconds = trained.model.ensemble.member_seconds if trained.model.ensemble else 0.0
        rng = trained.rng

        def run_round(best: Candidate, cosines: Sequence[Tensor], round_index: int) -> Candidate:
            """Alternate between neighbor features and pseudo-labels, until convergence or a rejection."""
            for _ in range(config.max_neighbor_iterations):
                previous = best
                arguments = (previous, cosines, neighbors, neighborhoods, dataset, context)
                candidate = replace(context.retry(rescore_with_neighbors, *arguments), round=round_index)
                best = select_candidate(previous, candidate, context)
                if best is previous or has_converged(previous, best, config):
                    break
            return best

        best = run_round(trained, trained.cosines, 0)
        averaged_count = 1  # best.cosines is the mean of the starting cosines and those of each accepted round.
        for round_index in range(1, config.max_rounds + 1):
            seconds = plan_round_seconds(context.get_tower_seconds(trained.model), member_seconds, config)
            if seconds is None:
                context.recovery.log_warning(f"Self-training has no time left for round {round_index}.")
                break
            round_start = best
            fold_cosines, rng = context.retry(cross_fit, round_start, seconds, rng, dataset, context)
            weight = 1 / (averaged_count + 1)
            cosines = [old.lerp(new, weight) for old, new in zip(round_start.cosines, fold_cosines, strict=True)]
            best = run_round(round_start, cosines, round_index)
            if best is round_start:  # Rejected. The next round draws other folds and other towers.
                continue
            averaged_count += 1
            if has_converged(round_start, best, config):
                break
        return best


# ======================================================================================================================
# 25. Validation
#
# Measures every method on training pairs that it was not given. A random split would overstate the accuracy, since most
# of its clips share a source with a training clip. So there are two sets of samples: "seen" clips are drawn at random,
# and "unseen" clips come from sources that are withheld whole.
# ======================================================================================================================


class ValidationSplit(NamedTuple):
    """Row numbers in the training pairs. No row occurs twice, which would let self-training copy an answer."""

    train: Array  # (pairs,)
    seen: Array  # (samples, size)
    unseen: Array  # (samples, size)


def label_sources(video: Array, config: ShazamConfig, runtime: Runtime, budget: Budget) -> Array:
    """Estimate each clip's source, numbered from 0, as its connected component in a graph of similar videos."""
    from scipy.sparse import coo_array, csgraph

    clip_count = len(video)
    centered = torch.from_numpy(video - video.mean(0)).to(runtime.device)
    centered = normalize_rows(centered).to(runtime.dtype)  # Normalized first, so that float16 cannot overflow.
    own_rows = torch.arange(clip_count, device=runtime.device)[:, None]
    cosines, rows = find_neighbors(
        build_cell_index(centered, config, budget), centered, own_rows, config, runtime, budget
    )
    is_edge = (cosines > config.validation_source_cosine).cpu().numpy()  # (clips, neighbors)
    edge_starts = is_edge.nonzero()[0]
    edge_ends = rows.cpu().numpy()[is_edge]
    graph = coo_array((np.ones(len(edge_starts)), (edge_starts, edge_ends)), shape=(clip_count, clip_count))
    return csgraph.connected_components(graph, directed=False)[1]


def split_for_validation(
    sources: Array, size: int, rng: np.random.Generator, config: ShazamValidationConfig
) -> ValidationSplit:
    """Split the clips, given the source of each, into training pairs and samples of `size` clips."""
    clip_quota = int(len(sources) * config.validation_fraction)  # For each of the two sets.
    source_sizes = np.bincount(sources)
    shuffled_sources = rng.permutation(len(source_sizes))
    eligible_sources = shuffled_sources[source_sizes[shuffled_sources] <= clip_quota]
    unseen_sources = eligible_sources[source_sizes[eligible_sources].cumsum() <= clip_quota]
    is_unseen = np.isin(sources, unseen_sources)
    seen_rows, train_rows = np.split(rng.permutation(np.flatnonzero(~is_unseen)), [clip_quota // size * size])
    unseen_rows = rng.permutation(np.flatnonzero(is_unseen))
    unseen_rows = unseen_rows[: len(unseen_rows) // size * size]
    return ValidationSplit(train_rows, seen_rows.reshape(-1, size), unseen_rows.reshape(-1, size))


def build_validation_dataset(
    pairs: Embeddings, split: ValidationSplit, video_orders: Array, seed: int, context: MatchingContext
) -> MatchingDataset:
    """Return a dataset whose test samples are the seen and then the unseen ones, with videos in `video_orders`."""
    samples = [
        Embeddings(pairs.audio[rows], pairs.video[rows[video_order]])
        for rows, video_order in zip(np.vstack([split.seen, split.unseen]), video_orders, strict=True)
    ]
    train_pairs = Embeddings(pairs.audio[split.train], pairs.video[split.train])
    return build_dataset(train_pairs, samples, seed, context.config, context.runtime)


def fit_prototypes(ridge: Candidate, dataset: MatchingDataset, context: MatchingContext) -> Candidate:
    """A baseline for the table: predict an audio's video as the weighted mean video of the nearest training audios."""
    config = context.config
    audio_index = build_cell_index(dataset.train_audio.to(context.runtime.dtype), config, context.budget)
    train_video = dataset.train_video.float()
    cosines = []
    for batch in dataset.batches:
        queries = batch.audio.flatten(0, 1)
        audio_cosines, rows = find_neighbors(audio_index, queries, None, config, context.runtime, context.budget)
        weights = (audio_cosines / config.video_temperature).softmax(1)  # (clips, neighbors)
        prototypes = F.embedding_bag(rows, train_video, per_sample_weights=weights, mode="sum")  # (clips, video_width)
        cosines.append(normalize_rows(prototypes).view_as(batch.video) @ normalize_rows(batch.video).mT)
    return build_candidate("neighbour prototypes", ridge.model, ridge.rng, dataset, config, cosines, cosines)


def compute_accuracies(scores: Tensor, true_matches: Array) -> Array:
    """Decode (samples, audios, videos) by argmax and by the Hungarian algorithm. Return accuracies (2, samples)."""
    # Neighbor features raise every score of a video that has many neighbors. That offset says nothing about which audio
    # is the video's, and the Hungarian algorithm ignores it. For argmax, log P(audio | video) removes it.
    argmax_matches = scores.log_softmax(dim=1).argmax(dim=2).cpu().numpy()
    hungarian_matches = np.array([assign_matches(sample_scores) for sample_scores in scores.cpu().numpy()])
    return (np.stack([argmax_matches, hungarian_matches]) == true_matches).mean(2)


class ReliabilityBin(NamedTuple):
    match_count: int
    confidence: float  # The mean.
    accuracy: float


class Mistake(NamedTuple):
    audio_row: int
    matched_row: int
    confidence: float
    is_seen: bool


class ShazamAnalysis(NamedTuple):
    """One method's matches in the validation. Each field is (samples, clips), and a row is one of ShazamRun.pairs."""

    audio_rows: Array
    matched_rows: Array  # Of the video that each audio was matched with.
    confidence: Array
    is_seen: Array  # Whether the clip is in the seen set.

    @property
    def is_correct(self) -> Array:
        return self.audio_rows == self.matched_rows

    def get_reliability(self, bin_count: int = 5) -> list[ReliabilityBin]:
        """Group the matches into equal intervals of confidence. An empty interval is left out."""
        bins = np.minimum(self.confidence * bin_count, bin_count - 1).astype(int)
        masks = [bins == index for index in np.unique(bins)]
        return [
            ReliabilityBin(int(mask.sum()), float(self.confidence[mask].mean()), float(self.is_correct[mask].mean()))
            for mask in masks
        ]

    def get_confident_mistakes(self, count: int = 5) -> list[Mistake]:
        columns = [values[~self.is_correct].tolist() for values in self]
        return sorted(map(Mistake, *columns), key=lambda mistake: -mistake.confidence)[:count]

    def format_summary(self) -> str:
        return "\n".join(
            f"{name} videos: {self.is_correct[mask].mean():.1%} right, {self.confidence[mask].mean():.1%} expected"
            for name, mask in (("Seen", self.is_seen), ("Unseen", ~self.is_seen))
        )


def analyze_candidate(
    candidate: Candidate, dataset: MatchingDataset, split: ValidationSplit, video_orders: Array
) -> ShazamAnalysis:
    matches, confidence = map(np.stack, zip(*decode_candidate(candidate, dataset).values(), strict=True))
    audio_rows = np.vstack([split.seen, split.unseen])
    matched_rows = np.take_along_axis(audio_rows, np.take_along_axis(video_orders, matches, 1), 1)
    return ShazamAnalysis(audio_rows, matched_rows, confidence, np.isin(audio_rows, split.seen))


class ValidationRow(NamedTuple):
    method: str
    accuracies: Array  # (argmax or Hungarian, samples), with the seen samples first.
    seen_count: int
    analysis: ShazamAnalysis | None  # None for a candidate that was rejected.


def run_validation(
    pairs: Embeddings, size: int, seed: int, context: MatchingContext, on_row: Callable[[ValidationRow], None]
) -> None:
    """Run the whole pipeline on a validation split, and pass the accuracy of each candidate to `on_row`."""
    config = context.config
    context = replace(context, span_name="validation", reserved_seconds=0.0, is_self_training_planned=True)
    with context.record_span("validation"):
        context.budget.check_deadline()
        rng = np.random.default_rng(seed)
        sources = context.retry(label_sources, pairs.video, config, context.runtime, context.budget)
        split = split_for_validation(sources, size, rng, config)
        if min(len(split.seen), len(split.unseen)) < 2:
            cause = f"the training pairs give fewer than two samples of {size} clips of each kind"
            context.recovery.log_warning(f"No validation: {cause}.")
            return
        sample_count = len(split.seen) + len(split.unseen)
        video_orders = rng.permuted(np.tile(np.arange(size), (sample_count, 1)), axis=1)

        def evaluate_method(candidate: Candidate, is_accepted: bool = True) -> None:
            """The table shows what each method scores, so it includes rejected candidates."""
            _, test_scores = candidate.scores  # The first entry is for the held-out samples.
            accuracies = compute_accuracies(test_scores, video_orders.argsort(1))
            analysis = analyze_candidate(candidate, dataset, split, video_orders) if is_accepted else None
            on_row(ValidationRow(candidate.method, accuracies, len(split.seen), analysis))

        context = replace(context, on_candidate=evaluate_method)
        dataset = context.retry(build_validation_dataset, pairs, split, video_orders, seed, context)
        ridge = context.retry(fit_ridge, dataset, config, context.budget)
        evaluate_method(ridge)
        evaluate_method(context.retry(fit_prototypes, ridge, dataset, context), is_accepted=False)
    trained = run_training(ridge, dataset, context)  # These two record their own spans.
    run_self_training(trained, dataset, context)


def format_accuracy(accuracies: Array) -> str:
    """Return the mean of per-sample accuracies in percent, its standard error, and its contest points."""
    mean = accuracies.mean()
    standard_error = accuracies.std(ddof=1) / math.sqrt(len(accuracies))
    return f"{100 * mean:.1f} ± {100 * standard_error:.1f} ({compute_contest_points(mean):.0f})"


def format_validation_table(rows: Sequence[ValidationRow]) -> str:
    seen_count = rows[0].seen_count
    unseen_count = rows[0].accuracies.shape[1] - seen_count
    table = [["accuracy, % (points)", "seen, argmax", "seen, Hungarian", "unseen, argmax", "unseen, Hungarian"]]
    for row in rows:
        columns = [*row.accuracies[:, :seen_count], *row.accuracies[:, seen_count:]]
        table.append([row.method, *map(format_accuracy, columns)])
    lines = [f"Validation on {seen_count} samples of seen videos and {unseen_count} of unseen ones"]
    lines += [f"{name:<22}" + "".join(f"{cell:>20}" for cell in cells) for name, *cells in table]
    return "\n".join(lines)


# ======================================================================================================================
# 26. ShazamRun and Matcher
#
# The two public interfaces to the pipeline of section 24. ShazamRun reads the contest's files and rewrites the CSV for
# each accepted candidate. Matcher takes arrays: it is fitted once and then matches any number of samples.
# ======================================================================================================================


class HistoryEntry(NamedTuple):
    """One answer that was written."""

    method: str
    round: int  # Of self-training.
    changed: float  # The fraction of the matches that differs from the previous answer.
    expected: float  # The fraction of the matches that is expected to be right.


@dataclass(frozen=True)
class ShazamAnswer:
    """The predictions for all samples, and how they were reached. A stage that is run again restores an earlier one."""

    predictions: tuple[SamplePrediction, ...]
    candidate: Candidate | None = None  # None for the file order.
    history: tuple[HistoryEntry, ...] = ()


def predict_file_order(clip_counts: Sequence[tuple[int, int]]) -> ShazamAnswer:
    """Return the answer that matches audio i with video i, which is as good as chance."""
    predictions = [
        SamplePrediction(np.arange(audio_count) % video_count, np.full(audio_count, 1 / video_count))
        for audio_count, video_count in clip_counts
    ]
    return ShazamAnswer(tuple(predictions))


def advance_answer(answer: ShazamAnswer, candidate: Candidate, dataset: MatchingDataset) -> ShazamAnswer:
    """Return the answer of `candidate`, which follows `answer`. An unusable sample keeps its prediction."""
    decoded = decode_candidate(candidate, dataset)
    predictions = tuple(decoded.get(index, previous) for index, previous in enumerate(answer.predictions))
    old_matches = np.concatenate([prediction.matches for prediction in answer.predictions])
    new_matches = np.concatenate([prediction.matches for prediction in predictions])
    changed_fraction = float((old_matches != new_matches).mean())
    expected_accuracy = float(np.concatenate([prediction.confidence for prediction in predictions]).mean())
    entry = HistoryEntry(candidate.method, candidate.round, changed_fraction, expected_accuracy)
    return ShazamAnswer(predictions, candidate, (*answer.history, entry))


def format_outlier_warnings(dataset: MatchingDataset, ids: Sequence[Any]) -> list[str]:
    return [
        f"Sample {ids[index]} has extreme values, which are replaced by the training mean."
        for batch in dataset.test_batches
        for index in batch.outlier_sample_indices
    ]


class ShazamRun(Run[ShazamConfig]):
    """Video Shazam on one test set: call `train`, then `self_train`, then `validate`, then `report`.

    A stage that is run again gives what it would give in a new run with the current config: `train` starts from the
    ridge answer, and `self_train` from the result of `train`.
    """

    weights_kind = "Video Shazam ensemble"

    def __init__(
        self,
        train_pkl: PathLike = "data/train.pkl",
        test_pkl: PathLike = "data/test.pkl",
        *,
        output: PathLike | None = "submission.csv",
        budget: Budget | float | None = None,
        learn_from_test: bool = True,
        validate: bool = False,
        seed: int = 0,
        save_weights: PathLike | None = None,
        load_weights: PathLike | None = None,
        config: ConfigLike = None,
        device: DeviceLike = None,
        dtype: DtypeLike = None,
    ) -> None:
        super().__init__(ShazamConfig.parse(config), budget)
        with self.budget.charge_stage("Set-up"), self.budget.record_span("set-up"):
            self.learn_from_test = parse_flag("LEARN_FROM_TEST", learn_from_test)
            self.is_validation_requested = parse_flag("VALIDATE", validate)
            self.seed = parse_seed(seed)
            self.runtime = Runtime.select(device, dtype, self.config.batch_scale)
            train_path = resolve_input_path(train_pkl)
            test_path = resolve_input_path(test_pkl)
            weights_path = self.prepare_paths(output, save_weights, load_weights)
            if self.output in (train_path.resolve(), test_path.resolve()):
                raise SetupError(f"OUTPUT is {self.output}, which is an input. Choose another path.")
            self.loaded_towers: TrainedTowers | None = None
            self._allowed_held_out_rows: Array | None = None
            self._read_training_inputs(train_path, weights_path)
            self.test_file = read_samples(test_path, self.pairs.widths, self.recovery.log_warning)
            sizes = (len(self.pairs.audio), len(self.ids), get_median_sample_size(self.test_file.samples))
            logger.info("%d training pairs, and %d samples of %d to match.", *sizes)

            self.dataset: MatchingDataset | None = None
            self.curves: list[Array] = []  # The loss at each step, for each member that the last `train` trained.
            self.answer = predict_file_order(self.test_file.clip_counts)
            self._ridge_answer = self.answer  # Where `train` starts.
            self._ridge_config: ShazamConfig | None = None  # The config of `dataset` and `_ridge_answer`.
            self._trained_answer: ShazamAnswer | None = None  # Where `self_train` starts. None before `train`.
            self._analysis: ShazamAnalysis | None = None
            self._plannable_seconds = self.budget.remaining_seconds
            self.write_output()
        self.run_stage("Ridge", self._fit_ridge)

    # ---- Results -----------------------------------------------------------------------------------------------------

    @property
    def ids(self) -> list[Any]:
        return self.test_file.ids

    @property
    def matches(self) -> list[Array]:
        """For each sample, the index of each audio's video."""
        return [prediction.matches for prediction in self.answer.predictions]

    @property
    def confidence(self) -> list[Array]:
        """For each sample, the probability that each match is right."""
        return [prediction.confidence for prediction in self.answer.predictions]

    @property
    def history(self) -> list[HistoryEntry]:
        """The accepted answers that led to the current one."""
        return list(self.answer.history)

    @property
    def last_method(self) -> str:
        return self.answer.history[-1].method if self.answer.history else "file order"

    def similarity(self, sample: int) -> Array:
        """Return the current answer's cosines for the sample at index `sample`: (audios, videos). 0 if it has none."""
        sample_index = range(len(self.ids))[sample]
        audio_count, video_count = self.test_file.clip_counts[sample_index]
        if self.dataset and self.answer.candidate:
            for batch, cosines in zip(self.dataset.batches, self.answer.candidate.cosines, strict=True):
                if sample_index in batch.sample_indices:
                    row = batch.sample_indices.index(sample_index)
                    return cosines[row, :audio_count, :video_count].cpu().numpy().copy()
        return np.zeros((audio_count, video_count), np.float32)

    def format_output(self) -> str:
        return format_submission(self.ids, self.matches)

    def get_reserved_seconds(self) -> float:
        candidate = self.answer.candidate
        if not self.learn_from_test or not candidate or candidate.method == "self-training":
            return 0.0
        return self.config.neighbor_reserve_factor * candidate.model.ridge_seconds

    # ---- Stages ------------------------------------------------------------------------------------------------------

    def configure(self, **changes: Any) -> None:
        super().configure(**changes)
        if "batch_scale" in changes:
            self.runtime = Runtime.select(self.runtime.device, self.runtime.dtype, self.config.batch_scale)

    def train(self) -> None:
        """Learn from the training pairs alone, or use the loaded towers. Then save the towers, if that is requested."""
        self.run_stage("Training", self._train)
        self.run_stage("Saving weights", self._save_weights)

    def self_train(self) -> None:
        """Learn from the test inputs too, unless `learn_from_test` is off."""
        self.run_stage("Self-training", self._self_train)

    def validate(self) -> dict[str, Array]:
        """If requested, print each method's accuracy on held-out pairs, and return it. The answer is not affected."""
        if not self.is_validation_requested:
            return {}
        rows: list[ValidationRow] = []
        size = select_sample_size(self.test_file.samples, self.config)
        context = MatchingContext(self.config, self.runtime, self.recovery)
        self.run_stage("Validation", partial(run_validation, self.pairs, size, self.seed, context, rows.append))
        self._analysis = next((row.analysis for row in reversed(rows) if row.analysis), None)
        last_rows = {row.method: row for row in rows}
        if last_rows:
            print_text(format_validation_table(list(last_rows.values())))
        return {method: row.accuracies for method, row in last_rows.items()}

    def analyze(self) -> ShazamAnalysis | None:
        """Return the matches of the last method that `validate` accepted, or None if it has not run."""
        return self._analysis

    def report(self) -> None:
        """Print the closing summary."""
        accuracy = float(np.concatenate(self.confidence).mean())
        expectation = f"Expected accuracy {accuracy:.1%} ({compute_contest_points(accuracy):.0f} points)."
        self.print_summary([f"{self.output or 'The answer'} is from: {self.last_method}. {expectation}"])

    # ---- Implementation ----------------------------------------------------------------------------------------------

    def _read_training_inputs(self, train_path: Path, weights_path: Path | None) -> None:
        """Set `pairs` and, given a weights file, `loaded_towers`, `seed` and the pairs that may be held out."""
        warn = self.recovery.log_warning
        pairs = read_pairs(train_path, warn)
        if weights_path is None:
            self.pairs = drop_outlier_pairs(pairs, warn)
            return
        # Towers require the standardization of their own pairs, and must not have seen the held-out pairs. The
        # signature in the file shows whether its pairs included the outliers.
        saved = read_weights(weights_path, self.weights_kind)
        tensors = saved.tensors
        if is_trained_on(tensors, pairs):
            self.pairs = pairs
            if len(drop_outlier_pairs(pairs, lambda message: None).audio) < len(pairs.audio):
                warn(f"LOAD_WEIGHTS was trained with the extreme values in {train_path}. Train again to exclude them.")
        else:
            self.pairs = drop_outlier_pairs(pairs, warn)
            if not is_trained_on(tensors, self.pairs):
                raise SetupError(
                    f"LOAD_WEIGHTS was not trained on the pairs in {train_path}. Set TRAIN_PKL to its training file."
                )
        self.seed = parse_seed(int(get_saved_tensor(tensors, "seed", [])))
        self.loaded_towers = deserialize_towers(tensors, self.pairs.widths, self.runtime.device)
        self._allowed_held_out_rows = deserialize_held_out_rows(saved, len(self.pairs.audio), self.seed)

    def _create_context(self, on_candidate: Callable[[Candidate, bool], None]) -> MatchingContext:
        reserved_fraction = self.config.validation_time_fraction if self.is_validation_requested else 0.0
        return MatchingContext(
            self.config,
            self.runtime,
            self.recovery,
            on_candidate,
            reserved_seconds=reserved_fraction * self._plannable_seconds,
            is_self_training_planned=self.learn_from_test,
        )

    def _set_answer(self, answer: ShazamAnswer) -> None:
        self.answer = answer
        self.write_output()

    def _log_answer(self) -> None:
        entry = self.answer.history[-1]
        logger.info(
            f"{entry.method}: {entry.changed:.1%} of answers changed, {entry.expected:.1%} expected to be right"
        )

    def _apply_candidate(self, candidate: Candidate, is_accepted: bool) -> None:
        if not is_accepted:
            logger.info("%s: worse on held-out pairs, so the earlier answer stays", candidate.method)
            return
        assert self.dataset is not None
        self._set_answer(self.recovery.retry(partial(advance_answer, self.answer, candidate, self.dataset)))
        self._log_answer()

    def _apply_training_candidate(self, candidate: Candidate, is_accepted: bool) -> None:
        self._apply_candidate(candidate, is_accepted)
        self._trained_answer = self.answer
        if candidate.model.ensemble:  # The curves also explain a rejection.
            self.curves = [losses for losses in candidate.model.ensemble.losses if len(losses)]

    def _restart_from(self, answer: ShazamAnswer) -> None:
        """Discard the results that followed `answer`."""
        if self.answer is not answer:
            self._set_answer(answer)
            logger.info("The stage runs again, starting from the answer from %s.", self.last_method)

    def _fit_ridge(self) -> None:
        context = MatchingContext(self.config, self.runtime, self.recovery)
        with self.budget.record_span("ridge"):
            arguments = (self.pairs, self.test_file.samples, self.seed, self.config, self.runtime)
            dataset = context.retry(build_dataset, *arguments, self._allowed_held_out_rows)
            for message in format_outlier_warnings(dataset, self.ids):
                self.recovery.log_warning(message)
            ridge = context.retry(fit_ridge, dataset, self.config, self.budget)
            answer = context.retry(advance_answer, predict_file_order(self.test_file.clip_counts), ridge, dataset)
            self.dataset = dataset
            self._ridge_answer = answer
            self._ridge_config = self.config
            self._set_answer(answer)
            self._log_answer()

    def _train(self) -> None:
        self._trained_answer = self._trained_answer or self.answer  # So that self_train can follow a timeout here.
        self.budget.check_deadline()  # Without time for a new result, an earlier one is kept.
        if self._ridge_config != self.config:  # The config has changed, or the ridge stage failed.
            self._fit_ridge()
        self._restart_from(self._ridge_answer)
        self._trained_answer = self.answer
        self.curves = []
        assert self.dataset is not None and self.answer.candidate is not None
        context = self._create_context(self._apply_training_candidate)
        run_training(self.answer.candidate, self.dataset, context, self.loaded_towers)

    def _save_weights(self) -> None:
        candidate = self._trained_answer.candidate if self._trained_answer else None
        tensors = None
        if candidate and candidate.model.ensemble and self.dataset:
            towers = candidate.model.ensemble.towers
            tensors = serialize_towers(towers, self.pairs, self.seed, self.dataset.held_out_rows)
        self.write_weights_if_requested(tensors)

    def _self_train(self) -> None:
        if self._trained_answer is None:
            raise StageOrderError("self_train() starts from the result of train(). Call train() first.")
        trained = self._trained_answer.candidate
        if not self.learn_from_test or trained is None or self.dataset is None:
            return
        self.budget.check_deadline()
        self._restart_from(self._trained_answer)
        run_self_training(trained, self.dataset, self._create_context(self._apply_candidate))


class MatchResult(NamedTuple):
    """For one sample, two arrays (audios,). For a 3-D array, two arrays (samples, audios). For a list, two lists."""

    matches: Any  # The index of each audio's video.
    confidence: Any  # The probability that each match is right.


def count_dimensions(values: Any) -> int:
    """Return the nesting depth of an array, a tensor or a list of them, whose items may differ in size."""
    is_object_array = isinstance(values, np.ndarray) and values.dtype == object and values.ndim > 0
    if isinstance(values, list | tuple) or is_object_array:
        return 1 + (count_dimensions(values[0]) if len(values) else 0)
    return values.ndim if isinstance(values, Tensor) else np.ndim(values)


def parse_sample_arrays(audio: Any, video: Any, widths: tuple[int, int], warn: WarningCallback) -> list[Embeddings]:
    """Validate the arguments of Matcher.match, given as sequences of samples."""
    if len(audio) != len(video):
        raise SetupError(f"audio has {len(audio)} samples and video has {len(video)}. They must have the same number.")
    samples = []
    for index, (sample_audio, sample_video) in enumerate(zip(audio, video, strict=True)):
        try:
            sample = Embeddings(parse_matrix("audio", sample_audio), parse_matrix("video", sample_video))
            samples.append(validate_sample(sample, widths, index, warn))
        except ValueError as error:
            raise SetupError(f"Cannot match sample {index}: {error}.") from None
    return samples


class Matcher:
    """Video Shazam without files: `matches, confidence = Matcher().fit(audio, video).match(new_audio, new_video)`.

    Inputs are numpy arrays, tensors or nested lists of any real dtype, on any device. They are never modified.
    """

    def __init__(
        self, *, config: ConfigLike = None, device: DeviceLike = None, dtype: DtypeLike = None, seed: int = 0
    ) -> None:
        install_default_log_handler()
        self.config = ShazamConfig.parse(config)
        self.seed = parse_seed(seed)
        self.runtime = Runtime.select(device, dtype, self.config.batch_scale)
        self._fitted: tuple[ShazamConfig, MatchingDataset, Candidate] | None = None

    def configure(self, **changes: Any) -> None:
        """Change config fields. All but `batch_scale` take effect only at the next `fit`."""
        self.config = self.config.override(changes)
        if "batch_scale" in changes:
            self.runtime = Runtime.select(self.runtime.device, self.runtime.dtype, self.config.batch_scale)

    @torch.inference_mode(False)
    def fit(self, audio: Any, video: Any, budget: Budget | float | None = None) -> Self:
        """Learn from aligned pairs, each (pairs, width), within `budget` seconds. This replaces any earlier fit."""
        config = self.config
        recovery = Recovery(Budget.parse(budget), config)
        context = MatchingContext(config, self.runtime, recovery, is_self_training_planned=False)
        with recovery.budget.charge_stage("Ridge"), context.record_span("ridge"):
            try:
                pairs = Embeddings(parse_matrix("audio", audio), parse_matrix("video", video))
                pairs = drop_outlier_pairs(drop_invalid_pairs(pairs, recovery.log_warning), recovery.log_warning)
            except ValueError as error:
                raise SetupError(f"Cannot fit: {error}.") from None
            dataset = context.retry(build_dataset, pairs, [], self.seed, config, self.runtime)
            ridge = context.retry(fit_ridge, dataset, config, context.budget)
        self._fitted = (config, dataset, self._run_pipeline_stage("Training", run_training, ridge, dataset, context))
        return self

    @torch.inference_mode(False)
    def match(
        self, audio: Any, video: Any, *, learn_from_test: bool = False, budget: Budget | float | None = None
    ) -> MatchResult:
        """Match one sample, given as two matrices (clips, width), or many, given as 3-D arrays or lists of matrices.

        With `learn_from_test`, the samples also learn from each other by self-training, within `budget` seconds. That
        is slower and more accurate, and leaves this matcher unchanged.
        """
        if self._fitted is None:
            raise StageOrderError("match() requires a fitted matcher. Call fit(audio, video) first.")
        config, dataset, trained = self._fitted
        learn_from_test = parse_flag("learn_from_test", learn_from_test)
        recovery = Recovery(Budget.parse(budget), config)
        dimension_counts = (count_dimensions(audio), count_dimensions(video))
        if dimension_counts not in ((2, 2), (3, 3)):
            expected = "both be (clips, width) for one sample, or both (samples, clips, width) for many"
            raise SetupError(f"audio and video must {expected}. They have {dimension_counts} dimensions.")
        is_single_sample = dimension_counts == (2, 2)
        widths = (dataset.train_audio.shape[1], dataset.train_video.shape[1])
        audio_samples = [audio] if is_single_sample else audio
        video_samples = [video] if is_single_sample else video
        samples = parse_sample_arrays(audio_samples, video_samples, widths, recovery.log_warning)
        if not samples:
            raise SetupError("audio and video contain no samples.")

        # Every sample must get an answer, so the first scoring has no deadline. Its time still counts.
        context = MatchingContext(config, self.runtime, Recovery(Budget(math.inf), config))
        with recovery.budget.charge_stage("Matching"):
            dataset = context.retry(attach_test_samples, dataset, samples, config, self.runtime)
            candidate = context.retry(score_test_samples, trained, dataset, context)
        for message in format_outlier_warnings(dataset, range(len(samples))):
            recovery.log_warning(message)
        if learn_from_test:
            timed_context = replace(context, recovery=recovery)
            candidate = self._run_pipeline_stage("Self-training", run_self_training, candidate, dataset, timed_context)

        predictions = context.retry(decode_candidate, candidate, dataset)
        matches = [predictions[index].matches for index in range(len(samples))]
        confidence = [predictions[index].confidence for index in range(len(samples))]
        if is_single_sample:
            return MatchResult(matches[0], confidence[0])
        if getattr(audio, "ndim", None) == 3:
            return MatchResult(np.stack(matches), np.stack(confidence))
        return MatchResult(matches, confidence)

    @staticmethod
    def _run_pipeline_stage(
        name: str,
        stage: Callable[[Candidate, MatchingDataset, MatchingContext], Candidate],
        start: Candidate,
        dataset: MatchingDataset,
        context: MatchingContext,
    ) -> Candidate:
        """Run `stage` from `start`, and return the last accepted candidate even if the stage is cut short."""
        best = start

        def keep_if_accepted(candidate: Candidate, is_accepted: bool) -> None:
            nonlocal best
            if is_accepted:
                best = candidate

        context.recovery.run_stage(
            name, partial(stage, start, dataset, replace(context, on_candidate=keep_if_accepted))
        )
        return best

"""Injects one kind of fault into a notebook's kernel, below kernel_lib: in torch, soundfile or pathlib."""

import itertools
import os
import signal
import subprocess
import threading
from pathlib import Path

import soundfile
import torch

FAULTS = ("stall", "pause", "exception", "NaN", "out of memory", "failed write")
PAUSE_SECONDS = 4


def inject_fault(fault, result):
    """Return `result`, or its faulty replacement."""
    Path("injected").touch()
    if fault == "stall":
        threading.Event().wait()
    elif fault == "pause":
        subprocess.Popen(["sh", "-c", f"sleep {PAUSE_SECONDS}; kill -CONT {os.getpid()}"])
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "exception":
        raise ZeroDivisionError("injected")
    elif fault == "out of memory":
        raise torch.OutOfMemoryError("CUDA out of memory")
    elif fault == "failed write":
        raise OSError(28, "No space left on device")
    elif torch.is_tensor(result) and result.is_floating_point():
        return result * torch.nan
    return result


def arm_fault(fault, call_index, persistent):
    """Inject `fault` into the call with `call_index` from now, and into every later one if `persistent`."""
    call_indices = itertools.count()

    def wrap(owner, name):
        function = getattr(owner, name)

        def wrapped(*arguments, **options):
            result = function(*arguments, **options)
            index = next(call_indices)
            should_inject = index >= call_index if persistent else index == call_index
            return inject_fault(fault, result) if should_inject else result

        setattr(owner, name, wrapped)

    if fault in ("failed write", "stall", "pause"):
        wrap(Path, "write_bytes")
    if fault != "failed write":
        wrap(torch.nn.functional, "linear")
        wrap(torch.Tensor, "__matmul__")
        wrap(soundfile.SoundFile, "read")

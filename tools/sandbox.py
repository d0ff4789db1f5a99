"""Run a command under the grader's restrictions: its environment variables, a timeout, and bubblewrap."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

SYSTEM_DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/sys")
# These select hardware and the locale. Other variables could add import paths, or contain credentials.
INHERITED_PREFIXES = ("CUDA_", "NVIDIA_", "OMP_", "MKL_", "LD_LIBRARY_PATH", "LANG", "LC_", "KERNEL_FLOAT32")


def build_sandbox_command(
    readable_paths: Iterable[Path], writable_paths: Iterable[Path], mounts: Mapping[Path, Path]
) -> list[str]:
    """Return the arguments to put before a command, after checking that they work on this machine.

    The command sees the system's directories, the Python installation and the given paths only. `mounts` maps a path
    in the sandbox to the read-only content that it has there.
    """
    if not shutil.which("bwrap"):
        raise SystemExit("The sandbox needs Linux and bubblewrap (apt install bubblewrap). Or pass --no-sandbox.")
    arguments: list[object] = [shutil.which("bwrap"), "--unshare-all", "--die-with-parent"]
    arguments += ["--uid", 1000, "--gid", 1000]
    python_directories = [sys.base_prefix, os.path.realpath(sys.base_prefix)]
    library_directories = filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    arguments += ["--dev-bind", "/dev", "/dev", "--tmpfs", "/dev/shm", "--proc", "/proc"]
    for path in [*SYSTEM_DIRECTORIES, *python_directories, *library_directories, *map(str, readable_paths)]:
        arguments += ["--ro-bind-try", path, path]
    for directory in writable_paths:
        arguments += ["--bind", directory, directory]
    for destination, source in mounts.items():
        arguments += ["--ro-bind", source, destination]
    command = list(map(str, [*arguments, "--remount-ro", "/"]))
    probe = subprocess.run([*command, "true"], capture_output=True, text=True)
    if probe.returncode:
        raise SystemExit(f"This machine does not allow the sandbox ({probe.stderr.strip()}). Pass --no-sandbox.")
    return command


def build_variables(environment_directory: Path, working_directory: Path) -> dict[str, str]:
    """Return the grader's environment variables. HOME has no Hugging Face cache and no user packages."""
    inherited = {name: value for name, value in os.environ.items() if name.startswith(INHERITED_PREFIXES)}
    return inherited | {
        "HF_HUB_OFFLINE": "1",
        "TRANSFORMERS_OFFLINE": "1",
        "MODELS_DIR": str(working_directory / "models"),
        "PATH": os.pathsep.join([str(environment_directory / "bin"), "/usr/local/bin", os.defpath]),
        "HOME": str(environment_directory),
        "USER": "contestant",  # getpass.getuser, which torch calls, raises if /etc/passwd has no user 1000.
        "JUPYTER_PATH": str(environment_directory / "share/jupyter"),
    }


def run_command(
    command: Sequence[str], directory: Path, variables: Mapping[str, str], log_path: Path, timeout_seconds: float
) -> int | None:
    """Return the exit status of `command`, or None after killing it and its descendants at the timeout."""
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(
            command,
            cwd=directory,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
    try:
        return process.wait(timeout_seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.returncode is None:
            descendants = psutil.Process(process.pid).children(recursive=True)  # The kernel has its own session.
            process.kill()
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
            process.wait()

"""The contest's packages and models, assembled from this machine's copies."""

import json
import os
import shutil
import sysconfig
import venv
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import kernel_lib as kl
from tools.fetch_models import FALLBACK_MODELS

PACKAGE_LIST_PATH = Path(__file__).with_name("contest_packages.txt")
# Entries of config.json that identify each model. The end token distinguishes Qwen from its chat version.
CONTEST_MODELS = {
    "whisper-small": {"model_type": "whisper", "d_model": 768, "vocab_size": 51_865},
    "qwen2.5-0.5b": {"model_type": "qwen2", "hidden_size": 896, "eos_token_id": 151_643},
    "wav2vec2-base-960h": {"model_type": "wav2vec2", "hidden_size": 768, "vocab_size": 32},
}


@dataclass(frozen=True)
class Packages:
    paths: dict[str, Path]  # The entries of site-packages, by name.
    missing_names: list[str]  # The distributions that the contest has and this environment lacks.


def read_package_names() -> list[str]:
    lines = PACKAGE_LIST_PATH.read_text("utf-8-sig").splitlines()
    return [Requirement(text).name for line in lines if (text := line.partition("#")[0].strip())]


@cache
def find_packages() -> Packages:
    """Return the files of the listed distributions and of their transitive dependencies."""
    packages = Packages({}, [])
    pending = [(name, "") for name in read_package_names()]
    visited = set()
    while pending:
        name, extra = pending.pop()
        if (canonicalize_name(name), extra) in visited:
            continue
        visited.add((canonicalize_name(name), extra))
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            packages.missing_names.append(name)
            continue
        for entry_name in {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}:
            packages.paths[entry_name] = Path(str(distribution.locate_file(entry_name))).resolve()
        for requirement in map(Requirement, distribution.requires or []):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                pending += [(requirement.name, required_extra) for required_extra in ("", *requirement.extras)]
    return packages


def create_environment(directory: Path) -> None:
    """Create a virtual environment of links to the contest's packages, with its own python3 kernel."""
    venv.create(directory, symlinks=True)
    site_directory = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
    for name, path in find_packages().paths.items():
        (site_directory / name).symlink_to(path)
    kernel_directory = directory / "share/jupyter/kernels/python3"
    kernel_directory.mkdir(parents=True)
    command = [str(directory / "bin/python"), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel_spec = {"argv": command, "display_name": "Python 3", "language": "python"}
    (kernel_directory / "kernel.json").write_text(json.dumps(kernel_spec))


def link_file(source: Path, destination: Path) -> None:
    """Create a hard link to `source`, or a copy where that fails. A symbolic link would dangle in the sandbox."""
    if not source.is_file():
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        destination.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, destination)


def link_directory(source: Path, destination: Path) -> None:
    for parent, _, file_names in list(os.walk(source, followlinks=True)):
        for name in file_names:
            path = Path(parent, name)
            link_file(path, destination / path.relative_to(source))


def stage_models(source: Path, destination: Path) -> list[str]:
    """Link the contest's models, or their fallbacks under their names. Return a warning for each that differs."""
    directories = {path.name.lower(): path for path in source.glob("*/")}
    warnings = []
    for name, expected_entries in CONTEST_MODELS.items():
        directory = directories.get(name) or directories.get(FALLBACK_MODELS.get(name, name).lower())
        if not directory:
            continue
        link_directory(directory, destination / name)
        if not expected_entries.items() <= kl.read_json_object(directory / "config.json").items():
            warnings.append(f"{directory} ran as {name}, but its config.json differs from the contest's model's.")
    return warnings

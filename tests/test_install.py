"""The library outside the checkout, and the notebooks on a machine that lacks packages."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
from conftest import read_doc_examples, read_json

from tools import ROOT, fetch_wheels, make_shazam_data, pack, rehearse, sandbox


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_library(source, directory):
    """Install a copy of the project from a "wheel" or from "git", and return the directory that it is installed in."""
    project = directory / "project"
    project.mkdir()
    for name in ("kernel_lib.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "git":
        for arguments in ("init", "add .", "-c user.name=t -c user.email=t@example.com commit -m all"):
            run_command("git", *arguments.split(), cwd=project)
        package = f"git+{project.as_uri()}"
    else:
        run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", ".", cwd=project)
        (package,) = project.glob("*.whl")
    run_command(sys.executable, "-m", "pip", "install", "--no-deps", "--target", directory / "site", package)
    return directory / "site"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_readme_example_runs_from_an_installed_copy(tmp_path, source, text_split, byte_lm):
    site_directory = install_library(source, tmp_path)
    rehearse.create_symlink(text_split, tmp_path / "dataset/test_public")
    rehearse.create_symlink(byte_lm, tmp_path / "models/qwen2.5-0.5b")
    # The example runs unedited, with the default config, so only a small data set keeps its training short.
    rng = np.random.default_rng(0)
    audio, video, source_videos = make_shazam_data.simulate(70, rng)
    make_shazam_data.write_contest_files(tmp_path / "data", (audio[:, :32], video[:, :32], source_videos), 30, 2, rng)

    code = "import kernel_lib; print(kernel_lib.__file__)\n" + read_doc_examples("README.md")
    python_path = os.pathsep.join([str(site_directory), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": python_path, "MODELS_DIR": ""}
    stdout = run_command(sys.executable, "-c", code, cwd=tmp_path, env=environment)
    assert stdout.startswith(str(site_directory))
    assert len(read_json(tmp_path / "answers.json")) == 4
    assert "prefix 0, pairs 0" in stdout
    assert "submission.csv is from: self-training" in stdout


def test_lock_is_hashed_and_excludes_torch():
    entries = fetch_wheels.LOCK_PATH.read_text().replace("\\\n", "").splitlines()
    # The pattern also excludes a "+" in a version, which Kaggle strips from a wheel's name.
    assert all(re.fullmatch(r"[\w-]+==[\w.]+(\s+--hash=sha256:\w{64})+", entry) for entry in entries)
    locked = {entry.partition("==")[0] for entry in entries}
    required = {re.match(r"[\w-]+", line)[0] for line in distribution("olympiad-kernels").requires if ";" not in line}
    assert required - locked == {"torch"}
    assert not any(name.startswith(("nvidia", "triton")) for name in locked)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_notebook_installs_only_missing_packages_without_a_network(tmp_path, embeddings):
    platform = f"manylinux_2_28_{os.uname().machine}"
    fetch_wheels.download_wheels(sysconfig.get_python_version(), platform, tmp_path / "offline_wheels")
    venv.create(tmp_path / "image", symlinks=True)
    (site_directory,) = tmp_path.glob("image/lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(("soxr", "safetensors")):
            (site_directory / package.name).symlink_to(package)
    packed = pack.pack_notebook(ROOT / "video_shazam.ipynb", ROOT / "kernel_lib.py")
    (tmp_path / "solution.ipynb").write_text(packed, "utf-8")
    edited_library = "raise ImportError('being edited')"
    (tmp_path / "kernel_lib.py").write_text(edited_library)

    python = tmp_path / "image/bin/python"
    sandbox_command = sandbox.build_sandbox_command([sysconfig.get_path("purelib")], [tmp_path], {})
    papermill_command = [python, "-m", "papermill", "solution.ipynb", "out.ipynb", "-p", "BUDGET_S", "1"]
    environment = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "HOME": str(tmp_path)}
    run_command(*sandbox_command, *papermill_command, cwd=tmp_path, env=environment)
    assert (tmp_path / "kernel_lib.py").read_text() == edited_library
    installed = [path.name.partition("-")[0] for path in site_directory.glob("*.dist-info") if not path.is_symlink()]
    assert installed == ["safetensors"]  # Video Shazam reads no audio, so it does not need soxr.
    assert len((tmp_path / "submission.csv").read_text().splitlines()) == 101

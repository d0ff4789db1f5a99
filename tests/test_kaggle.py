import os
import shutil
from pathlib import Path

import pytest
from conftest import read_json
from order_helpers import get_stages

import kernel_lib as kl
from tools import pack


@pytest.fixture
def attach_input(tmp_path, monkeypatch):
    """Simulate Kaggle's mount in the standard library. Return a function that copies a directory into it."""
    input_root = tmp_path / "input"
    input_root.mkdir()
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")
    monkeypatch.delenv("MODELS_DIR", raising=False)

    def redirect_mount(function):
        def wrapped(path=".", *arguments, **keywords):
            return function(input_root if path == Path("/kaggle/input") else path, *arguments, **keywords)

        return wrapped

    for owner, name in [(os, "walk"), (os, "listdir"), (Path, "is_dir")]:
        monkeypatch.setattr(owner, name, redirect_mount(getattr(owner, name)))
    return lambda source, path: shutil.copytree(source, input_root / path)


@pytest.mark.parametrize(
    "path", ["qwen2.5/transformers/0.5b/1", "models/qwen-lm/qwen2.5/Transformers/0.5b/12", "datasets/me/qwen2-5-0-5b"]
)
def test_default_paths_resolve_to_attached_inputs(attach_input, text_split, byte_lm, path):
    for other in ("a/qwen2.5/transformers/0.5b-instruct/1", "a/qwen2.5/transformers/1.5b/1", "a/smollm2-360m"):
        attach_input(byte_lm, other)
    split_directory = attach_input(text_split, "datasets/me/ioai/test_public")
    model_directory = attach_input(byte_lm, path)
    run = kl.OrderRun(train_dir="dataset/train")
    run.order_by_pairs()
    run.fine_tune()
    assert run.test_directory == split_directory
    assert run.models.find_directory(kl.LM_KIND) == model_directory
    assert set(get_stages(run)) == {"pairs"}
    assert "for any train under" in run.recovery.warnings[0]


def test_video_shazam_finds_attached_pickles(attach_input, embeddings):
    attach_input(embeddings, "competitions/shazam")
    assert kl.ShazamRun().history[-1].method == "ridge"


def test_missing_input_error_lists_the_attached_inputs(attach_input, text_split):
    attach_input(text_split, "my-data/dev")
    with pytest.raises(kl.SetupError, match=r"any test_public under .*input, which contains my-data"):
        kl.OrderRun()
    with pytest.raises(kl.SetupError, match=r"qwen2\.5-0\.5b, .*input, which contains my-data"):
        kl.OrderRun("dev")


def test_kernels_are_private_with_a_gpu_and_no_internet(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["pack", "--into", str(tmp_path), "--user", "me", "--datasets", "me/data"])
    pack.main()
    monkeypatch.setattr("sys.argv", ["pack", "--into", str(tmp_path)])
    pack.main()  # A rehearsal packs again without the Kaggle arguments.
    for task in pack.TASKS:
        metadata = read_json(tmp_path / task / "kernel-metadata.json")
        assert (tmp_path / task / metadata["code_file"]).is_file()
        assert metadata["id"] == "me/" + metadata["title"].lower().replace(" ", "-")
        assert [metadata[key] for key in ("is_private", "enable_gpu", "enable_internet")] == [True, True, False]
        assert metadata["dataset_sources"] == ["me/data"]

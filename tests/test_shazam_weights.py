"""Saving and loading the Video Shazam ensemble, including files from earlier releases."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from test_shazam_run import TINY_CONFIG, create_run, edit_pickle, write_simulated_data
from torch.optim.optimizer import register_optimizer_step_pre_hook

import kernel_lib as kl

VERSION_1_DIRECTORY = Path(__file__).parent / "fixtures/version_1"
VERSION_1_WEIGHTS = VERSION_1_DIRECTORY / "ensemble.safetensors"
METADATA = {"kind": "Video Shazam ensemble, version 1"}


@pytest.fixture
def version_1_data(tmp_path):
    """The directory of the pickles on which VERSION_1_WEIGHTS was trained."""
    arrays = np.load(VERSION_1_DIRECTORY / "embeddings.npz")
    pairs = {"audio_embeddings": arrays["train_audio"], "video_embeddings": arrays["train_video"]}
    samples = [
        {"sample_id": index, "audio_embeddings": audio, "video_embeddings": video}
        for index, (audio, video) in enumerate(zip(arrays["test_audio"], arrays["test_video"], strict=True))
    ]
    (tmp_path / "train.pkl").write_bytes(pickle.dumps(pairs))
    (tmp_path / "test.pkl").write_bytes(pickle.dumps(samples))
    return tmp_path


def insert_extreme_value(pairs):
    pairs["video_embeddings"][5, 1] = 1e4  # The signature of a weights file reads only column 0.


def test_version_1_towers_give_the_released_cosines_and_keep_their_held_out_pairs(version_1_data):
    expected = json.loads((VERSION_1_DIRECTORY / "expected.json").read_text())["ensemble"]
    # The released version gave all members the same weight.
    run = create_run(version_1_data, {"prior_member_std": 1e-4}, load_weights=VERSION_1_WEIGHTS)
    run.train()
    assert (run.seed, run.curves) == (3, [])
    np.testing.assert_allclose(run.similarity(0), expected["similarity"], atol=1e-4)
    np.testing.assert_array_equal(run.dataset.held_out_rows, np.random.default_rng(3).permutation(400)[:40])


def test_version_1_file_is_saved_whole_as_version_2(version_1_data):
    saved_path = version_1_data / "saved"
    config = {"rejection_standard_errors": 1000}
    run = create_run(version_1_data, config, load_weights=VERSION_1_WEIGHTS, save_weights=saved_path)
    run.train()
    expected = safetensors.torch.load_file(VERSION_1_WEIGHTS) | {"held_out": torch.tensor(run.dataset.held_out_rows)}
    torch.testing.assert_close(safetensors.torch.load_file(saved_path), expected, atol=0, rtol=0)
    with safetensors.safe_open(saved_path, "pt") as file:
        assert file.metadata() == {"kind": "Video Shazam ensemble, version 2"}
    expected["held_out"][0] = 400
    safetensors.torch.save_file(expected, saved_path, {"kind": "Video Shazam ensemble, version 2"})
    with pytest.raises(kl.SetupError, match=r"'held_out' .* below 400"):
        create_run(version_1_data, load_weights=saved_path)


@pytest.mark.parametrize("has_extreme_value", [False, True])
def test_loaded_towers_reproduce_answers_without_training(tmp_path, has_extreme_value):
    directory = write_simulated_data(tmp_path)
    if has_extreme_value:
        edit_pickle(directory / "train.pkl", insert_extreme_value)
    saving_run = create_run(directory, TINY_CONFIG, save_weights=tmp_path / "weights", seed=3)
    saving_run.train()
    loading_run = create_run(directory, TINY_CONFIG, load_weights=tmp_path / "weights")
    with register_optimizer_step_pre_hook(lambda *_: pytest.fail("a training step ran")):
        loading_run.train()
    assert loading_run.last_method == "ensemble + neighbours"
    np.testing.assert_array_equal(loading_run.matches, saving_run.matches)
    np.testing.assert_allclose(loading_run.confidence, saving_run.confidence, atol=1e-4)


def test_file_trained_with_outliers_keeps_its_standardization(version_1_data):
    edit_pickle(version_1_data / "train.pkl", insert_extreme_value)
    run = create_run(version_1_data, load_weights=VERSION_1_WEIGHTS)
    assert len(run.pairs.audio) == 400
    assert "Train again" in run.recovery.warnings[0]


def test_file_in_documented_format_loads_only_with_its_own_pairs(tmp_path):
    """The file is written from docs/formats.md, without the library's help."""
    directory = write_simulated_data(tmp_path)
    pairs = pickle.loads((directory / "train.pkl").read_bytes())
    mark = np.r_[2000, 96, 160, pairs["audio_embeddings"][::8, 0], pairs["video_embeddings"][::8, 0]]
    tensors = {"mark": torch.tensor(mark), "seed": torch.tensor(7), "0.sharpness": torch.tensor(2.0)}
    shapes = {"first.0": (1024, 96), "first.1": (1024, 160), "second.0": (256, 1024), "second.1": (256, 1024)}
    for name, shape in shapes.items():
        tensors |= {f"0.{name}.weight": torch.randn(shape), f"0.{name}.bias": torch.randn(shape[0])}
    safetensors.torch.save_file(tensors, tmp_path / "weights", METADATA)
    run = create_run(directory, load_weights=tmp_path / "weights")
    towers = run.loaded_towers.towers
    assert (run.seed, towers.logit_scale.tolist()) == (7, [2])
    for saved_name, layers in {"first": towers.input_layers, "second": towers.output_layers}.items():
        for modality, layer in enumerate(layers):
            assert layer.weight[0].equal(tensors[f"0.{saved_name}.{modality}.weight"])
            assert layer.bias[0].equal(tensors[f"0.{saved_name}.{modality}.bias"])
    edit_pickle(directory / "train.pkl", lambda pairs: {key: rows[::-1] for key, rows in pairs.items()})
    with pytest.raises(kl.SetupError, match="not trained on the pairs"):
        create_run(directory, load_weights=tmp_path / "weights")


@pytest.mark.parametrize("name", ["mark", "seed", "0.sharpness", "1.sharpness", "0.second.0.weight", "1.first.1.bias"])
@pytest.mark.parametrize("fault", ["missing", "misshapen", "NaN"])
def test_corrupt_tensor_raises_setup_error(version_1_data, name, fault):
    tensors = safetensors.torch.load_file(VERSION_1_WEIGHTS)
    tensor = tensors.pop(name)
    if fault != "missing":
        tensors[name] = torch.stack([tensor, tensor]) if fault == "misshapen" else tensor * torch.nan
    safetensors.torch.save_file(tensors, version_1_data / "corrupt", METADATA)
    with pytest.raises(kl.SetupError, match=f"'{name}'"):
        create_run(version_1_data, load_weights=version_1_data / "corrupt")
    assert not (version_1_data / "out.csv").exists()

"""Matcher: Video Shazam on arrays, without files."""

import pickle

import numpy as np
import pytest
import torch
from test_shazam_run import SMALL_CONFIG, TINY_CONFIG, create_run, simulate_step_latency, write_simulated_data
from torch.utils.flop_counter import FlopCounterMode

import kernel_lib as kl


def generate_clips(shape, seed):
    """Return audio (*shape, 16) and video (*shape, 24), in which audio i belongs to video i."""
    rng = np.random.default_rng(seed)
    audio = rng.normal(size=(*shape, 16))
    video = audio @ np.random.default_rng(0).normal(size=(16, 24)) + 0.5 * rng.normal(size=(*shape, 24))
    return audio.astype(np.float32), video.astype(np.float32)


def create_matcher(**changes):
    return kl.Matcher(config=SMALL_CONFIG | TINY_CONFIG | changes, device="cpu", dtype="float32")


@pytest.fixture(scope="module")
def matcher():
    return create_matcher(rejection_standard_errors=1000, max_steps=100).fit(*generate_clips([400], 1), budget=60)


@pytest.mark.parametrize("learn_from_test", [False, True])
def test_matcher_agrees_with_shazam_run(tmp_path, learn_from_test):
    directory = write_simulated_data(tmp_path, sample_count=30)
    run = create_run(directory, TINY_CONFIG | {"member_count": 2}, learn_from_test=learn_from_test)
    run.train()
    run.self_train()
    assert run.last_method == ("self-training" if learn_from_test else "ensemble + neighbours")
    pairs = pickle.loads((directory / "train.pkl").read_bytes())
    samples = pickle.loads((directory / "test.pkl").read_bytes())
    matcher = create_matcher(member_count=2).fit(pairs["audio_embeddings"], pairs["video_embeddings"])
    audio, video = ([sample[key] for sample in samples] for key in kl.EMBEDDING_KEYS)
    for _ in range(2):  # Self-training must not change the matcher.
        matches, confidence = matcher.match(audio, video, learn_from_test=learn_from_test)
        np.testing.assert_array_equal(matches, run.matches)
        np.testing.assert_allclose(confidence, run.confidence, atol=1e-4)


def test_match_accepts_one_sample_or_many(matcher):
    audio, video = generate_clips([3, 20], 2)
    stacked = matcher.match(audio, video[:, ::-1])
    assert stacked.matches.shape == stacked.confidence.shape == (3, 20)
    assert (stacked.matches == np.arange(20)[::-1]).mean() > 0.9
    single = matcher.match(audio[1], video[1, ::-1])
    np.testing.assert_array_equal(single.matches, stacked.matches[1])
    ragged = matcher.match([audio[0, :4], audio[1], audio[2, :1]], [video[0, :6], video[1, ::-1], video[2, :1]])
    assert [matches.tolist() for matches in ragged.matches] == [[0, 1, 2, 3], single.matches.tolist(), [0]]
    np.testing.assert_allclose(ragged.confidence[1], single.confidence, atol=1e-4)


CONVERTERS = {
    "float32": np.copy,
    "float64": np.float64,
    "int16": lambda array: (100 * array).astype(np.int16),
    "list": np.ndarray.tolist,
    "tensor": torch.tensor,
    "bfloat16": lambda array: torch.tensor(array, dtype=torch.bfloat16),
    "requires_grad": lambda array: torch.tensor(array, requires_grad=True),
    "list of tensors": lambda array: list(torch.tensor(array, requires_grad=True)),
}


@pytest.mark.parametrize("input_type", CONVERTERS)
def test_inputs_of_any_type_are_matched_and_not_modified(input_type):
    arrays = [*generate_clips([400], 1), *generate_clips([20], 2)]
    if input_type != "int16":
        arrays[0][0, 0] = np.nan
        arrays[2][0, 0] = np.nan
    inputs = [CONVERTERS[input_type](array) for array in arrays]
    original_values = [kl.convert_to_numpy(values).copy() for values in inputs]
    matches, _ = create_matcher(max_steps=2).fit(*inputs[:2]).match(*inputs[2:])
    assert (matches == np.arange(20)).mean() > 0.85
    for values, expected in zip(inputs, original_values, strict=True):
        np.testing.assert_array_equal(kl.convert_to_numpy(values), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fit_works_with_gradients_disabled(mode):
    with mode():
        audio, video = map(torch.tensor, generate_clips([400], 1))
        matches, _ = create_matcher().fit(audio, video).match(audio[:20], video[:20], learn_from_test=True)
    assert (matches == np.arange(20)).mean() > 0.9


def test_match_repeats_no_work_on_training_pairs():
    flop_counts = []
    for pair_count in (400, 2400):
        matcher = create_matcher(rejection_standard_errors=1000, kept_variance_fraction=0, cell_size=4096)
        matcher.fit(*generate_clips([pair_count], 1))
        with FlopCounterMode(display=False) as counter:
            matcher.match(*generate_clips([2], 2))
        flop_counts.append(counter.get_total_flops())
    # Each further pair costs one dot product of width 1, the one axis that is kept, for each of the 2 videos.
    assert flop_counts[1] - flop_counts[0] == (2400 - 400) * 2 * 2


@pytest.mark.parametrize("seconds", [1, 10])
def test_fit_ends_within_budget(clock, seconds):
    budget = kl.Budget(seconds, clock=clock)
    with simulate_step_latency(clock, 1):
        matcher = create_matcher().fit(*generate_clips([400], 1), budget=budget)
    assert budget.elapsed_seconds < seconds
    assert (matcher.match(*generate_clips([20], 2), budget=1).matches == np.arange(20)).mean() > 0.9


@pytest.mark.parametrize("value", [1e3, 1e20, -np.finfo(np.float32).max])
@pytest.mark.parametrize("corrupted_input", range(4))
def test_huge_values_do_not_reduce_accuracy(corrupted_input, value):
    arrays = [*generate_clips([400], 1), *generate_clips([5, 20], 2)]
    if corrupted_input < 2:
        arrays[corrupted_input][0, 3] = value
        arrays[corrupted_input][1] = value
    else:
        arrays[corrupted_input][:, :4, 3] = value  # In four clips, since one alone would be matched by elimination.
    matches, _ = create_matcher(max_steps=2).fit(*arrays[:2]).match(*arrays[2:])
    assert (matches == np.arange(20)).mean() > 0.97


def test_confidence_is_chance_for_identical_clips(matcher):
    audio, video = generate_clips([20], 2)
    assert matcher.match(audio, video[[0] * 20]).confidence.max() <= 0.05 + 1e-6
    uninformed_matcher = create_matcher().fit(generate_clips([400], 1)[0], np.ones((400, 24)))
    assert uninformed_matcher.match(audio, video).confidence.max() <= 0.1


def test_invalid_arguments_raise_setup_error(matcher):
    audio, video = generate_clips([3, 20], 2)
    invalid_arguments = {
        r"\(2, 3\) dimensions": (audio[0], video),
        r"\(1, 1\) dimensions": ([], []),
        "no samples": (audio[:0], video[:0]),
        "3 samples and video has 2": (audio, video[:2]),
        r"widths are \(24, 16\), not the training pairs' \(16, 24\)": (video[0], audio[0]),
        "sample 1: video is not a matrix": (audio[:2], [video[0], [["text"]]]),
    }
    for message, arguments in invalid_arguments.items():
        with pytest.raises(kl.SetupError, match=message):
            matcher.match(*arguments)
    with pytest.raises(kl.SetupError, match="20 audio rows and 19 video rows"):
        create_matcher().fit(audio[0], video[0, 1:])
    with pytest.raises(kl.SetupError, match=r"audio has shape \(3, 20, 16\)"):
        create_matcher().fit(audio, video)
    with pytest.raises(kl.StageOrderError, match=r"Call fit\("):
        create_matcher().match(audio, video)

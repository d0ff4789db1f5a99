"""Embedding I/O: pickles, validation of pairs and samples, and the CSV."""

import bz2
import csv
import gzip
import io
import os
import pickle
from functools import partial

import numpy as np
import pytest
import torch

import kernel_lib as kl
from tools import make_shazam_data

AUDIO = np.arange(1.0, 13).reshape(4, 3)
VIDEO = np.arange(1.0, 9).reshape(4, 2)
WIDTHS = (3, 2)


def make_record(audio=AUDIO, video=VIDEO, **other_items):
    return {"audio_embeddings": audio, "video_embeddings": video, **other_items}


@pytest.fixture
def write_pickle(tmp_path):
    def write_pickle(content, protocol=4):
        path = tmp_path / "data.pkl"
        path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, protocol))
        return path

    return write_pickle


def serialize(save, content):
    buffer = io.BytesIO()
    save(content, buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("convert", [np.float16, np.float64, np.ndarray.tolist, list, np.asfortranarray])
def test_read_pairs_accepts_any_protocol_and_array_type(write_pickle, protocol, convert):
    audio, video = kl.read_pairs(write_pickle(make_record(convert(AUDIO), convert(VIDEO)), protocol), pytest.fail)
    assert (audio.tolist(), video.tolist(), audio.dtype) == (AUDIO.tolist(), VIDEO.tolist(), np.float32)


def test_read_pairs_accepts_numpy_1_pickle(write_pickle):
    content = pickle.dumps(make_record(), 2).replace(b"numpy._core", b"numpy.core")
    assert b"numpy.core" in content
    assert kl.read_pairs(write_pickle(content), pytest.fail).audio.tolist() == AUDIO.tolist()


def test_read_pickle_refuses_function_before_calling_it(write_pickle, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(kl.SetupError, match="mkdir"):
        kl.read_pickle(write_pickle([CreatesDirectory()]))
    assert not (tmp_path / "created").exists()


def test_truncated_pickle_raises_setup_error(write_pickle):
    content = pickle.dumps(make_record())
    for end in range(0, len(content), 7):
        with pytest.raises(kl.SetupError, match=r"data\.pkl"):
            kl.read_pairs(write_pickle(content[:end]), print)


OTHER_FORMATS = {
    "gzip": gzip.compress(pickle.dumps(make_record())),
    "bzip2": bz2.compress(pickle.dumps(make_record())),
    "as torch.save": serialize(torch.save, make_record()),
    "of torch.save": serialize(partial(torch.save, _use_new_zipfile_serialization=False), make_record()),
    "numpy.save": serialize(lambda array, file: np.save(file, array), AUDIO),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML": b"<!DOCTYPE html>",
}


@pytest.mark.parametrize("format_name", OTHER_FORMATS)
def test_read_pickle_names_the_actual_format(write_pickle, format_name):
    with pytest.raises(kl.SetupError, match=f"not a pickle: .*{format_name}"):
        kl.read_pickle(write_pickle(OTHER_FORMATS[format_name]))


def test_read_pickle_refuses_path_that_is_not_a_regular_file(tmp_path):
    with pytest.raises(kl.SetupError, match="not a regular file"):
        kl.read_pickle(tmp_path)


@pytest.mark.parametrize(
    "content",
    [[], {"audio_embeddings": AUDIO}, *map(make_record, [AUDIO[:3], AUDIO[0], 0 * AUDIO, 1j * AUDIO, "text"])],
)
def test_unusable_training_pairs_raise_setup_error(write_pickle, content):
    with pytest.raises(kl.SetupError, match="TRAIN_PKL"):
        kl.read_pairs(write_pickle(content), print)


def test_read_pairs_drops_nan_and_zero_rows(write_pickle):
    audio = AUDIO.copy()
    video = VIDEO.copy()
    audio[0, 1] = np.nan
    video[2] = 0
    warnings = []
    pairs = kl.read_pairs(write_pickle(make_record(audio, video)), warnings.append)
    assert pairs.video.tolist() == VIDEO[[1, 3]].tolist()
    assert warnings[0].startswith("2 training pairs")


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "offset": lambda rng, shape: 1000 + rng.normal(size=shape),
    "sparse": lambda rng, shape: rng.exponential(size=shape) * (rng.random(shape) < 0.05),
    "unequal scales": lambda rng, shape: rng.normal(size=shape) * np.logspace(-4, 1, shape[1]),
    "zero-padded": lambda rng, shape: rng.normal(size=shape) * (np.arange(shape[1]) > 50),
    "quantized": lambda rng, shape: rng.integers(2, size=shape),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("value", [1e4, -1e12, np.finfo(np.float32).max])
def test_find_outlier_rows_flags_only_the_corrupted_rows(distribution, value):
    matrix = DISTRIBUTIONS[distribution](np.random.default_rng(0), (400, 64)).astype(np.float32)
    matrix[:, 7] = 0
    assert not kl.find_outlier_rows(matrix).any()
    matrix[3, 60] = value
    matrix[5, 7] = value  # In a column that is otherwise constant.
    matrix[100:105] = value
    assert np.flatnonzero(kl.find_outlier_rows(matrix)).tolist() == [3, 5, *range(100, 105)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([make_record(VIDEO, AUDIO, sample_id=0)], "widths"),
        ([make_record(np.ones((501, 3)), np.ones((501, 2)), sample_id=0)], "limit of 500"),
        ([make_record()], "sample_id"),
        (make_record(), "not a list"),
        (np.array(3), "not a list"),
        ([], "not a list"),
    ],
)
def test_file_without_usable_sample_raises_setup_error(write_pickle, content, message):
    with pytest.raises(kl.SetupError, match=message):
        kl.read_samples(write_pickle(content), WIDTHS, print)


@pytest.mark.parametrize(
    ("bad_record", "clip_count"),
    [
        (make_record(np.ones((6, 9)), np.ones((6, 2))), 6),
        (make_record(np.ones((501, 3)), np.ones((501, 2))), 501),
        (make_record(np.ones((7, 3)), None), 7),
        (make_record([[1, 2, 3], [4]], "text"), 4),
        (make_record(AUDIO[None], VIDEO[None]), 4),
        ({}, 4),
    ],
)
def test_unusable_sample_is_named_and_others_are_kept(write_pickle, bad_record, clip_count):
    warnings = []
    records = [make_record(sample_id="good"), bad_record | {"sample_id": "bad"}]
    test_file = kl.read_samples(write_pickle(records), WIDTHS, warnings.append)
    assert test_file.samples[0].audio.tolist() == AUDIO.tolist()
    assert test_file.samples[1] is None
    assert test_file.clip_counts == [(4, 4), (clip_count, clip_count)]
    assert [warning.split(":")[0] for warning in warnings] == ["Sample bad is left in file order"]


@pytest.mark.parametrize("video", [VIDEO, VIDEO.T])
def test_transposed_sample_is_repaired_and_named(write_pickle, video):
    warnings = []
    path = write_pickle([make_record(AUDIO.T, video, sample_id="x")])
    (sample,) = kl.read_samples(path, WIDTHS, warnings.append).samples
    assert (sample.audio.tolist(), sample.video.tolist()) == (AUDIO.tolist(), VIDEO.tolist())
    assert "Sample x" in warnings[0]


def test_valid_ids_are_written_unchanged(write_pickle):
    given_ids = ["007", 'a,"b"\nc', "é", np.int64(5), 2**70, np.str_("x"), b"raw"]
    path = write_pickle([make_record(sample_id=sample_id) for sample_id in given_ids])
    ids = kl.read_samples(path, WIDTHS, pytest.fail).ids
    header, *rows = csv.reader(io.StringIO(kl.format_submission(ids, [np.array([1, 0])] * len(ids))))
    assert header == ["subtaskID", "sample_id", "0", "1"]
    assert rows == [["1", text, "1", "0"] for text in ("007", 'a,"b"\nc', "é", "5", str(2**70), "x", "raw")]


@pytest.mark.parametrize(
    ("second_record", "first_id", "expected_id", "message"),
    [
        (make_record(), 0, 1, "index 1 has no sample_id"),
        (make_record(sample_id=None), 1, "missing-1", "index 1 has no sample_id"),
        (None, 0, 1, "index 1 has no sample_id"),
        (make_record(sample_id=b"caf\xe9"), 0, r"caf\xe9", "not UTF-8"),
        (make_record(sample_id="caf\udce9"), 0, r"caf\xed\xb3\xa9", "not UTF-8"),
        (make_record(sample_id="7"), 7, "7", "2 samples have the sample_id 7"),
    ],
)
def test_invalid_id_is_named_and_written(write_pickle, second_record, first_id, expected_id, message):
    warnings = []
    path = write_pickle([make_record(sample_id=first_id), second_record])
    assert kl.read_samples(path, WIDTHS, warnings.append).ids == [first_id, expected_id]
    assert message in warnings[0]


def test_compute_contest_points():
    points = [kl.compute_contest_points(accuracy) for accuracy in (0, 0.35, 0.7, 0.84, 0.98, 1)]
    assert points == pytest.approx([0, 10, 20, 60, 100, 100])


def test_generator_exceeds_default_size_or_reports_too_few_clips(tmp_path, monkeypatch):
    monkeypatch.setattr(make_shazam_data, "TRAIN_PAIR_COUNT", 40)
    monkeypatch.setattr(make_shazam_data, "TEST_SAMPLE_COUNT", 1)
    monkeypatch.setattr("sys.argv", ["", str(tmp_path), "--pairs", "100", "--samples", "3"])
    make_shazam_data.main()
    assert len(kl.read_pairs(tmp_path / "train.pkl", print).audio) == 100
    assert len(kl.read_pickle(tmp_path / "test.pkl")) == 3
    np.savez(tmp_path / "real.npz", audio=np.ones((20, 5, 2)), video=np.ones((20, 5, 2)))
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "new"), "--pairs", "100", "--real", str(tmp_path / "real.npz")])
    with pytest.raises(SystemExit, match="leave no test sample"):
        make_shazam_data.main()

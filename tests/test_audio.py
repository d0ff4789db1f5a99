"""Reading audio, noise suppression, segmentation and diarization."""

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers

import kernel_lib as kl

CONFIG = kl.OrderConfig()


@pytest.fixture
def audio_path(spoken_split):
    return min(spoken_split.glob("*/chunk_0.wav"))


@pytest.mark.parametrize(
    ("name", "sample_rate", "subtype", "channel_gains"),
    [
        ("a.wav", 96_000, "PCM_24", [1, 1]),
        ("a.WAV", 48_000, "FLOAT", [1, 1]),
        ("a.flac", 22_050, None, [1, 1]),
        ("a.mp3", 44_100, None, [1, 1]),
        ("inverted.wav", 44_100, None, [1, -1]),
        ("right_only.wav", 44_100, None, [0, 1]),
    ],
)
def test_read_audio_gives_same_samples_for_other_formats(
    tmp_path, audio_path, name, sample_rate, subtype, channel_gains
):
    samples = soxr.resample(*soundfile.read(audio_path), sample_rate)
    soundfile.write(tmp_path / name, np.outer(samples, channel_gains), sample_rate, subtype)
    expected = kl.read_audio(audio_path)
    actual = kl.read_audio(tmp_path / name)
    assert abs(len(expected) - len(actual)) < 3
    assert np.corrcoef(expected[:8000], actual[:8000])[0, 1] > 0.99
    assert actual.std() > 0.4 * expected.std()


def test_read_audio_uses_readable_part_of_malformed_wav(tmp_path, audio_path):
    content = audio_path.read_bytes()
    expected = kl.read_audio(audio_path)
    (tmp_path / "truncated.wav").write_bytes(content[:-10_001])
    np.testing.assert_allclose(kl.read_audio(tmp_path / "truncated.wav")[:4000], expected[:4000], atol=1e-6)
    (tmp_path / "unknown_chunk.wav").write_bytes(content[:36] + b"zzzz\4\0\0\0abcd" + content[36:])
    np.testing.assert_array_equal(kl.read_audio(tmp_path / "unknown_chunk.wav"), expected)


@pytest.mark.parametrize("riff_size", [0, 36])
def test_read_audio_ignores_wav_data_size_of_zero(tmp_path, audio_path, riff_size):
    content = bytearray(audio_path.read_bytes())
    content[4:8] = riff_size.to_bytes(4, "little")
    content[40:44] = bytes(4)
    (tmp_path / "unfinished.wav").write_bytes(content)
    np.testing.assert_array_equal(kl.read_audio(tmp_path / "unfinished.wav"), kl.read_audio(audio_path))


def test_read_audio_refuses_turn_past_duration_limit(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(601 * 1000), 1000)
    with pytest.raises(ValueError, match="limit of 600 s"):
        kl.read_audio(tmp_path / "long.wav")


def test_segment_speech_finds_nothing_in_silence_noise_or_hum():
    noise = np.random.default_rng(0).normal(0, 0.1, 32_000)
    hum = np.sin(2 * np.pi * 50 * np.arange(32_000) / kl.SAMPLE_RATE + 1)
    for samples in (np.zeros(0), np.zeros(32_000), noise[:3200], noise, hum):
        assert kl.segment_speech(samples) == []


def test_segment_speech_splits_long_speech_without_loss(audio_path):
    samples = np.resize(kl.read_audio(audio_path), 100 * kl.SAMPLE_RATE)
    segments = kl.segment_speech(np.pad(samples, 80_000))
    assert max(map(len, segments)) <= kl.MAX_SEGMENT_FRAMES * kl.SAMPLES_PER_FRAME
    assert sum(map(len, segments)) == pytest.approx(len(samples), abs=8000)


def test_noise_suppression_leaves_clean_speech_unchanged(spoken_split):
    for path in spoken_split.glob("1/*.wav"):
        samples = np.pad(kl.read_audio(path), 4000)
        frames = kl.split_frames(samples)
        np.testing.assert_array_equal(kl.suppress_hum(samples), samples)
        np.testing.assert_array_equal(kl.suppress_transients(frames), frames)


@pytest.mark.parametrize(("frequency", "harmonic_count"), [(50, 1), (60, 1), (50, 5)])
def test_suppress_hum_recovers_speech_under_louder_hum(audio_path, frequency, harmonic_count):
    speech = kl.read_audio(audio_path)
    phases = 2 * np.pi * frequency * np.arange(len(speech)) / kl.SAMPLE_RATE
    hum = sum(np.sin(harmonic * phases + 1) / harmonic for harmonic in range(1, harmonic_count + 1))
    hum *= 3 * speech.std() / hum.std()
    filtered = kl.suppress_hum(speech + hum)
    assert abs(np.corrcoef(filtered, hum)[0, 1]) < 0.05
    assert np.corrcoef(filtered, speech)[0, 1] > 0.5  # It is 0.32 before filtering.


@pytest.mark.parametrize("kind", ["click", "thump"])
def test_transient_does_not_change_speech_volume(audio_path, kind):
    speech = np.pad(kl.read_audio(audio_path) / 20, (0, 8000))
    times = np.arange(4000) / kl.SAMPLE_RATE
    thump = np.sin(2 * np.pi * 70 * times) * np.exp(-times / 0.05)
    transient = thump if kind == "thump" else np.random.default_rng(0).uniform(-1, 1, 160)
    noisy = speech.copy()
    noisy[-6000:][: len(transient)] += transient
    (expected,) = kl.segment_speech(speech)
    (actual,) = kl.segment_speech(noisy)
    np.testing.assert_allclose(actual[:8000], expected[:8000], atol=1e-6)


def test_log_mel_equals_whisper_feature_extractor(audio_path):
    samples = np.pad(kl.read_audio(audio_path), (0, 8000))
    extractor = transformers.WhisperFeatureExtractor()
    actual = kl.compute_log_mel(torch.tensor(samples)[None], torch.tensor(extractor.mel_filters.T).float())
    expected = extractor(samples, sampling_rate=16_000).input_features
    np.testing.assert_allclose(actual, expected[..., : actual.shape[2]], atol=1e-4)


def sample_speaker_embeddings(speakers, distance, seed):
    is_a = np.array([speaker == "A" for speaker in speakers])
    noise = np.random.default_rng(seed).normal(size=(len(is_a), kl.MFCC_COUNT))
    return noise + distance * is_a[:, None], is_a


@pytest.mark.parametrize("speakers", ["ABABABA", "ABBABABAB", "ABAABABABA", "AABABABABB"])
def test_diarization_separates_distinct_voices_without_alternation(speakers):
    for seed in range(10):
        embeddings, is_a = sample_speaker_embeddings(speakers, 3, seed)
        assigned = kl.assign_likely_speakers(kl.estimate_speaker_log_odds(embeddings, (0, 1)), (0, 1), CONFIG)
        assert ((assigned == assigned[0]) == is_a).all()


def test_identical_voices_have_ambiguous_log_odds():
    embeddings = [sample_speaker_embeddings("AB" * 6, 0, seed)[0] for seed in range(20)]
    log_odds = np.array([kl.estimate_speaker_log_odds(rows, (0, 1)) for rows in embeddings])
    assert np.mean(abs(log_odds) < CONFIG.ambiguous_speaker_log_odds) > 0.8


def test_turn_without_speech_is_assigned_by_alternation():
    embeddings, is_a = sample_speaker_embeddings("AB" * 5, 3, 0)
    embeddings[4] = np.nan
    log_odds = kl.estimate_speaker_log_odds(embeddings, (0, 1))
    assert log_odds[4] == 0
    assert (kl.assign_likely_speakers(log_odds, (0, 1), CONFIG) == is_a).all()

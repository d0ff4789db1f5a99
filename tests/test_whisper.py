"""Whisper transcription of segments and of whole dialogues."""

import os
import threading
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
import torch
from conftest import read_json

import kernel_lib as kl
from tools import order_recipe
from tools.bench_speech import count_word_errors, split_words


class Turns(NamedTuple):
    paths: list
    texts: list


@pytest.fixture(scope="module")
def whisper(whisper_tiny):
    runtime = kl.Runtime.select("cpu", "float32")
    return kl.Whisper(*kl.load_pretrained(kl.ASR_KIND, whisper_tiny, runtime), runtime, kl.OrderConfig())


@pytest.fixture
def turns(spoken_split, sample_dialogues):
    """The audio file and the true text of each turn of two dialogues."""
    true_answers = read_json(spoken_split / "answers.json")
    turns = Turns([], [])
    for dialogue in sample_dialogues[:2]:
        for chunk, position in enumerate(true_answers[str(dialogue["id"])]):
            turns.paths.append(spoken_split / str(dialogue["id"]) / f"chunk_{chunk}.wav")
            turns.texts.append(dialogue["turns"][position])
    return turns


def transcribe_turns(whisper, waveforms):
    return whisper.transcribe_turns([kl.segment_speech(samples) for samples in waveforms], kl.Budget(1e6))


def transcribe_texts(whisper, waveforms):
    return [transcription.text for transcription in transcribe_turns(whisper, waveforms)]


def transcribe_dialogue(whisper, sources, prefix=(), **changes):
    transcriber = kl.DialogueTranscriber(kl.OrderConfig(**changes), kl.Budget(1e6))
    return transcriber.transcribe_dialogues(whisper, [kl.Dialogue("0", tuple(sources), prefix)])[0]


@torch.inference_mode()
def test_full_window_equals_transformers_implementation(whisper, turns, unlimited_budget):
    waveforms = [kl.read_audio(path) for path in turns.paths[:6]]
    log_mel = whisper.compute_features(waveforms[:1], kl.WINDOW_FRAMES)
    torch.testing.assert_close(whisper.encode(log_mel), whisper.model.model.encoder(log_mel)[0], atol=2e-3, rtol=1e-3)
    actual, _ = whisper.transcribe_segments(waveforms, [kl.WINDOW_FRAMES] * len(waveforms), unlimited_budget)
    expected, _ = order_recipe.transcribe_files(whisper.model, whisper.tokenizer, turns.paths[:6])
    assert [split_words(result.text) for result in actual] == [split_words(text) for text in expected]


def test_short_window_has_word_errors_of_full_window(whisper, turns):
    results = transcribe_turns(whisper, [kl.read_audio(path) for path in turns.paths])
    full_window_texts, _ = order_recipe.transcribe_files(whisper.model, whisper.tokenizer, turns.paths)
    error_count = sum(map(count_word_errors, [result.text for result in results], turns.texts))
    baseline_count = sum(map(count_word_errors, full_window_texts, turns.texts))
    assert error_count - baseline_count <= 0.04 * len(split_words(" ".join(turns.texts)))
    assert sum(result.fallback_count for result in results) <= len(results) // 4


@pytest.mark.skipif(not kl.is_int8_faster(kl.Runtime.select("cpu", "float32")), reason="needs an x86 CPU")
def test_int8_keeps_the_words_and_leaves_the_float_model_unchanged(whisper, turns):
    quantized = kl.Whisper(whisper.model, whisper.tokenizer, whisper.runtime, kl.OrderConfig(asr_int8=1))
    assert isinstance(quantized.model.proj_out, kl.Int8Linear)
    assert isinstance(whisper.model.proj_out, torch.nn.Linear)
    waveforms = [kl.read_audio(path) for path in turns.paths[:8]]
    float_errors, int8_errors = (
        sum(map(count_word_errors, transcribe_texts(each, waveforms), turns.texts)) for each in (whisper, quantized)
    )
    assert int8_errors - float_errors <= 0.05 * len(split_words(" ".join(turns.texts[:8])))


@pytest.mark.skipif(not kl.is_int8_faster(kl.Runtime.select("cpu", "float32")), reason="needs an x86 CPU")
@pytest.mark.parametrize("has_bias", [False, True])
@torch.inference_mode()
def test_int8_layer_agrees_with_float32_for_rows_of_any_size(has_bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(96, 40, bias=has_bias)
    layer.weight[0] = 0.1  # With a constant row of the input, every product is as large as it can be.
    inputs = torch.randn(2, 5, 96) * torch.logspace(-3, 3, 5)[:, None]
    inputs[0, 0] = 0
    inputs[0, 1] = 7
    expected = layer(inputs)
    errors = (kl.Int8Linear(layer)(inputs) - expected).norm(dim=2)
    assert (errors <= 0.02 * expected.norm(dim=2)).all()


def test_batching_changes_no_transcript(whisper, turns):
    waveforms = [kl.read_audio(path) for path in turns.paths[:8]]
    batched_texts = transcribe_texts(whisper, waveforms)
    assert all(batched_texts)
    assert batched_texts == [transcribe_texts(whisper, [samples])[0] for samples in waveforms]


def test_noise_gives_no_text_and_quiet_speech_gives_full_text(whisper, turns):
    speech = kl.read_audio(turns.paths[0])
    noise = np.random.default_rng(0).normal(0, 0.1, 3200)
    texts = transcribe_texts(whisper, [np.zeros(32_000), noise, np.pad(noise, 8000), speech / 100, speech])
    assert texts[:3] == ["", "", ""]
    assert texts[3] == texts[4] != ""


@pytest.mark.parametrize("disturbance", ["hum", "click"])
def test_disturbance_keeps_transcripts_and_speakers(whisper, spoken_split, disturbance):
    dialogue = kl.read_split(spoken_split)[0]
    clean = [np.pad(kl.read_audio(path) / 20, (0, 4000)) for path in dialogue.audio]
    disturbed = [samples.copy() for samples in clean]
    for samples in disturbed:
        if disturbance == "hum":
            samples += 4 * samples.std() * np.sin(2 * np.pi * 50 * np.arange(len(samples)) / kl.SAMPLE_RATE)
        else:
            samples[-2000:-1840] = np.random.default_rng(0).uniform(-1, 1, 160)
    expected, actual = (
        transcribe_dialogue(whisper, [kl.AudioArray(x[:, None], kl.SAMPLE_RATE) for x in waveforms], dialogue.prefix)
        for waveforms in (clean, disturbed)
    )
    true_answer = read_json(spoken_split / "answers.json")[dialogue.id]
    assert list(actual.speakers) == ["AB"[position % 2] for position in true_answer]
    word_count = len(split_words(" ".join(expected.texts)))
    assert sum(map(count_word_errors, actual.texts, expected.texts)) < 0.1 * word_count


def test_word_after_30_seconds_is_transcribed(whisper, turns, recorder, tmp_path):
    recorder("The password is elephant.", 0, tmp_path / "key.wav")
    filler = np.concatenate([kl.read_audio(path) for path in turns.paths])[: 32 * kl.SAMPLE_RATE]
    assert len(filler) == 32 * kl.SAMPLE_RATE
    (text,) = transcribe_texts(whisper, [np.concatenate([filler, kl.read_audio(tmp_path / "key.wav")])])
    assert "elephant" in text.lower()


def test_spoken_repetition_is_kept(whisper, recorder, tmp_path):
    recorder("That's right.", 0, tmp_path / "phrase.wav")
    (text,) = transcribe_texts(whisper, [np.tile(np.pad(kl.read_audio(tmp_path / "phrase.wav"), 2000), 5)])
    assert 4 <= text.lower().count("right") <= 6


def test_repetition_is_cut_only_if_decoder_failed_to_stop():
    finished = kl.Transcription("no, no, no, no", reached_limit=False, needs_fallback=True, is_no_speech=False)
    unfinished = finished._replace(text="no, no, no, no, no, no", reached_limit=True)
    assert kl.select_final_text(unfinished, finished) == finished.text
    assert kl.select_final_text(finished, unfinished) == finished.text
    assert kl.select_final_text(unfinished, unfinished) == "no"


def test_unlikely_transcription_is_repeated_with_full_window(whisper, turns):
    class CorruptedWhisper(kl.Whisper):
        def encode(self, log_mel):
            return super().encode(log_mel if log_mel.shape[2] == 2 * kl.WINDOW_FRAMES else log_mel.flip(2))

    samples = kl.read_audio(turns.paths[0])
    corrupted = CorruptedWhisper(whisper.model, whisper.tokenizer, whisper.runtime, whisper.config)
    (result,) = transcribe_turns(corrupted, [samples])
    assert split_words(result.text) == split_words(transcribe_texts(whisper, [samples])[0])
    assert result.fallback_count == 1


def test_named_pipe_costs_only_its_turn(whisper, turns, tmp_path):
    os.mkfifo(tmp_path / "chunk_1.wav")
    transcript = transcribe_dialogue(whisper, [turns.paths[0], tmp_path / "chunk_1.wav"])
    assert [bool(text) for text in transcript.texts] == [True, False]
    assert "chunk_1.wav is unreadable" in transcript.problems[0]


def test_blocked_reads_cost_only_their_turns(whisper, turns, monkeypatch):
    """As many reads block as there are reader threads, so the last file needs a replacement thread."""
    open_file = soundfile.SoundFile
    release = threading.Event()

    def open_or_block(path):
        if path == turns.paths[0]:
            release.wait()
        return open_file(path)

    monkeypatch.setattr(soundfile, "SoundFile", open_or_block)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    try:
        transcript = transcribe_dialogue(whisper, turns.paths[:2], read_timeout_seconds=2)
    finally:
        release.set()
    assert [bool(text) for text in transcript.texts] == [False, True]
    assert "was not read in read_timeout_seconds=2" in transcript.problems[0]

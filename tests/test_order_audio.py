"""OrderRun and export_transcripts on audio splits."""

import itertools
import shutil
import weakref

import numpy as np
import pytest
import soundfile
import soxr
from conftest import read_json, write_json
from order_helpers import HookedModels, get_outcomes, get_scorer, get_stages, run_all_stages, write_noise_bursts

import kernel_lib as kl


@pytest.fixture
def make_run(tmp_path, byte_lm, whisper_tiny):
    def make_run(split, **options):
        models = {"asr_model": whisper_tiny, "lm_model": byte_lm, "device": "cpu", "dtype": "float32"}
        return kl.OrderRun(split, output=tmp_path / "out.json", **models | options)

    return make_run


def copy_dialogues(split, destination, dialogue_ids):
    for dialogue_id in dialogue_ids:
        shutil.copytree(split / dialogue_id, destination / dialogue_id)
    for name in ("prefix.json", "answers.json"):
        entries = read_json(split / name)
        write_json(destination / name, {dialogue_id: entries[dialogue_id] for dialogue_id in dialogue_ids})
    return destination


def write_noise_split(directory, dialogue_count, turn_seconds=0.4):
    for dialogue_id, chunk in itertools.product(range(dialogue_count), range(4)):
        write_noise_bursts(directory / f"{dialogue_id}/chunk_{chunk}.wav", turn_seconds + 0.1 * chunk)
    write_json(directory / "prefix.json", dict.fromkeys(range(dialogue_count), (0, 1)))
    return directory


def get_true_speakers(split, dialogue_id):
    return ["AB"[position % 2] for position in read_json(split / "answers.json")[dialogue_id]]


def test_exported_split_gives_the_same_answers(make_run, tmp_path, spoken_split, whisper_tiny):
    split = copy_dialogues(spoken_split, tmp_path / "audio", list(read_json(spoken_split / "answers.json"))[:3])
    kl.export_transcripts(split, tmp_path / "export", asr_model=whisper_tiny, device="cpu", dtype="float32")
    audio_run = make_run(split)
    text_run = make_run(tmp_path / "export")
    for run in (audio_run, text_run):
        run.order_by_pairs()
        assert set(get_stages(run)) == {"pairs"}
    for audio_result, text_result in zip(audio_run.dialogues, text_run.dialogues, strict=True):
        assert audio_result.transcripts == text_result.transcripts
        assert text_result.speakers == get_true_speakers(spoken_split, text_result.id)
    assert audio_run.answers == text_run.answers
    assert audio_run.report() == text_run.report() > 0
    with pytest.raises(kl.SetupError, match="new directory"):
        kl.export_transcripts(spoken_split, folder=tmp_path / "export", asr_model=whisper_tiny)


def test_unreadable_chunk_is_placed_and_8_khz_audio_keeps_its_speakers(make_run, tmp_path, spoken_split):
    split = copy_dialogues(spoken_split, tmp_path / "damaged", ["1", "2"])
    for path in split.glob("1/*.wav"):
        soundfile.write(path, soxr.resample(*soundfile.read(path), 8000), 8000)
    (split / "2/chunk_3.wav").write_bytes(b"")
    run = make_run(split)
    run.order_by_pairs()
    assert set(get_stages(run)) == {"pairs"}
    assert run.dialogues[0].speakers == get_true_speakers(split, "1")
    (problem,) = kl.format_problems(run.dialogues)
    assert "chunk_3.wav is unreadable" in problem


def test_any_audio_format_gives_the_order_of_the_original(make_run, tmp_path, spoken_split):
    original = copy_dialogues(spoken_split, tmp_path / "original", ["1"])
    converted = shutil.copytree(original, tmp_path / "converted")
    formats = [
        (".WAV", 96_000, {"subtype": "FLOAT"}),
        (".flac", 22_050, {"subtype": "PCM_24"}),
        (".mp3", 44_100, {}),
        (".wav", 16_000, {}),
        (".opus", 48_000, {"format": "OGG", "subtype": "OPUS"}),
    ]
    for path, (suffix, sample_rate, options) in zip(sorted(converted.glob("*/*.wav")), itertools.cycle(formats)):
        samples = soxr.resample(*soundfile.read(path), sample_rate)
        path.unlink()
        soundfile.write(path.with_suffix(suffix), np.c_[samples, samples], sample_rate, **options)
    run = run_all_stages(make_run(converted))
    assert all(run.dialogues[0].transcripts)
    assert not run.dialogues[0].problems
    assert run.answers == run_all_stages(make_run(original)).answers


def test_work_is_linear_and_loaded_audio_is_bounded_in_the_dialogue_count(
    make_run, tmp_path, whisper_tiny, byte_lm, monkeypatch
):
    decoded_turns = []
    transcribed_counts = []
    loaded_counts = []
    resample = soxr.resample

    def count_decoded_turn(*arguments):
        decoded_turns.append(None)
        return resample(*arguments)

    def count_loaded_turns(turns):
        loaded_counts.append(len(decoded_turns) - sum(transcribed_counts))
        transcribed_counts.append(len(turns))

    monkeypatch.setattr(soxr, "resample", count_decoded_turn)
    fed_token_counts = []
    for dialogue_count in (17, 170):
        models = HookedModels(byte_lm, asr_model=whisper_tiny, on_transcribe=count_loaded_turns)
        run = make_run(write_noise_split(tmp_path / str(dialogue_count), dialogue_count), models=models)
        run.order_by_pairs()
        assert set(get_stages(run)) == {"pairs"}
        fed_token_counts.append(get_scorer(run).fed_token_count)
    assert len(decoded_turns) == sum(transcribed_counts) == 4 * (17 + 170)
    assert max(loaded_counts) <= 4 * 2 * run.config.dialogue_batch_size  # The current batch and the next.
    assert fed_token_counts[1] < 11 * fed_token_counts[0]


@pytest.mark.parametrize(("max_turn_segments", "expected_stage"), [(4, "pairs"), (0, "prefix")])
def test_nine_minute_turn_does_not_starve_other_dialogues(
    make_run, tmp_path, whisper_tiny, byte_lm, clock, max_turn_segments, expected_stage
):
    split = write_noise_split(tmp_path / "split", 6, kl.SECONDS_PER_TURN)
    write_noise_bursts(split / "0/chunk_2.wav", 540)
    budget = kl.Budget(100, clock=clock)

    def advance_clock(turns):
        for segment in itertools.chain(*turns):
            budget.check_deadline()
            clock.now += 0.2 * len(segment) / kl.SAMPLE_RATE

    models = HookedModels(byte_lm, asr_model=whisper_tiny, on_transcribe=advance_clock)
    run = make_run(split, models=models, budget=budget, config={"max_turn_segments": max_turn_segments})
    run.order_by_pairs()
    assert get_stages(run) == [expected_stage] + ["pairs"] * 5
    assert budget.elapsed_seconds < 100
    assert any("only its two ends" in problem for problem in run.dialogues[0].problems) == bool(max_turn_segments)


def test_audio_is_transcribed_again_only_after_a_transcription_setting_changes(
    make_run, tmp_path, whisper_tiny, byte_lm
):
    turns = []
    models = HookedModels(byte_lm, asr_model=whisper_tiny, on_transcribe=turns.extend)
    run = run_all_stages(make_run(write_noise_split(tmp_path / "split", 2), models=models))
    run.configure(pair_temperature=3)
    outcomes = get_outcomes(run_all_stages(run))
    assert len(turns) == 8
    run.configure(padding_frames=40)
    run.search()
    assert len(turns) == 16
    assert get_outcomes(run) == outcomes
    whisper_reference = weakref.ref(models.get_whisper(run.config, run.recovery))
    assert whisper_reference().config.padding_frames == 40
    run.report()
    assert whisper_reference() is None

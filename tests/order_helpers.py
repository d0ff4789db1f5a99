"""Models, splits and assertions that the Find the Order tests share."""

import numpy as np
import pytest
import soundfile
from conftest import read_json

import kernel_lib as kl
from tools import make_split

NUMBER_WORDS = ["One", "Two", "Three", "Four", "Five", "Six", "Seven"]


def load_language_model(directory):
    """Return the model and the tokenizer in `directory`, on the CPU in float32."""
    return kl.load_pretrained(kl.LM_KIND, directory, kl.Runtime.select("cpu", "float32"))


def create_scorer(model, tokenizer):
    return kl.Scorer(model, tokenizer, kl.Runtime(model.device, model.dtype))


class StubWhisper(kl.Whisper):
    """Transcribes each turn as a digit, without running the model."""

    def transcribe_turns(self, turns, budget):
        budget.check_deadline()
        self.on_transcribe(turns)
        no_embedding = np.full(kl.MFCC_COUNT, np.nan)
        return [kl.TurnTranscription(str(len(turn[0]) % 7), no_embedding, 0) for turn in turns]


class HookedModels(kl.OrderModels):
    """Calls `on_forward(token_ids)` before each forward pass of the language model, or of any copy of it.

    With `on_transcribe`, a StubWhisper replaces Whisper and calls `on_transcribe(turns)` for each batch.
    """

    def __init__(self, lm_model, on_forward=None, *, asr_model=None, on_transcribe=None, dtype="float32"):
        super().__init__(asr_model, lm_model, "cpu", dtype)
        self.on_forward = on_forward
        self.on_transcribe = on_transcribe

    def load_scorer(self, config, recovery):
        scorer = super().load_scorer(config, recovery)
        on_forward = self.on_forward

        def call_hook(_module, _args, keywords):
            on_forward(keywords["input_ids"].ravel().tolist())

        if on_forward:
            scorer.model.base_model.register_forward_pre_hook(call_hook, with_kwargs=True)
        return scorer

    def create_whisper(self, *arguments):
        if not self.on_transcribe:
            return super().create_whisper(*arguments)
        whisper = StubWhisper(*arguments)
        whisper.on_transcribe = self.on_transcribe
        return whisper


def write_counting_split(directory, dialogue_ids, title="Game"):
    """Write a text split whose dialogues count from one to seven after a distinct first turn."""
    dialogues = [{"id": number, "turns": [f"{title} {number}.", *NUMBER_WORDS]} for number in dialogue_ids]
    make_split.write_split(dialogues, directory, None)
    return directory


def write_noise_bursts(path, seconds):
    """Write audio whose loudness varies enough for `segment_speech` to keep all of it."""
    times = np.arange(int(seconds * kl.SAMPLE_RATE)) / kl.SAMPLE_RATE
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, len(times))
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, noise * (0.01 + np.sin(10 * times) ** 2), kl.SAMPLE_RATE)


def get_scorer(run):
    return run.models.get_order_model(run.config, run.recovery).scorer


def get_stages(run):
    return [result.stage for result in run.dialogues]


def get_outcomes(run):
    """Return each dialogue's stage, order and confidence, for comparison with those of another run."""
    return [(result.stage, result.order, pytest.approx(result.confidence, abs=1e-6)) for result in run.dialogues]


def run_all_stages(run, expected_stage="search"):
    """Call every stage and check the output. Every dialogue must reach `expected_stage`, unless that is None."""
    run.order_by_pairs()
    run.fine_tune()
    run.search()
    if run.output:
        assert read_json(run.output) == run.answers
    assert all(kl.is_permutation(result.answer, result.dialogue.turn_count) for result in run.dialogues)
    if expected_stage:
        assert set(get_stages(run)) == {expected_stage}
    return run

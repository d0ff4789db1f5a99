"""Find the Order with nothing downloaded: random weights of the real shapes, and synthetic tones as turns.

It serves to measure time, memory and operation counts only. A random Whisper never emits its end token, so each clip is
given as many decoding steps and tokens as real speech of its duration has.
"""

import math
import os
import string
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import kernel_lib as kl
from tools.make_split import CONTEST_SAMPLE_RATE, write_split

TEST_DIALOGUE_COUNT = 100  # In the contest.
TRAIN_DIALOGUE_COUNT = 1_288
END_TOKEN_ID = 256  # Of the byte tokenizer.
MEDIAN_TURN_SECONDS = 2.8
TOKENS_PER_SECOND = 3.6  # Gives the corpus's 165 tokens per dialogue.
CLIP_COUNT = 128  # Distinct audio files per split. The turns are hard links to them.


def create_byte_tokenizer() -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: token_id for token_id, symbol in enumerate(alphabet)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def create_random_qwen(narrow: bool) -> Any:
    """Return Qwen2.5-0.5B. A `narrow` model has the same layers, and so runs the same operations."""
    config = transformers.Qwen2Config(
        hidden_size=16 if narrow else 896,
        intermediate_size=32 if narrow else 4_864,
        num_attention_heads=4 if narrow else 14,
        vocab_size=260 if narrow else 151_936,
        num_hidden_layers=24,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.Qwen2ForCausalLM(config)


def create_random_whisper(narrow: bool) -> Any:
    """Return Whisper-small, or a `narrow` model with the same layers."""
    hidden_size = 8 if narrow else 768
    head_count = 1 if narrow else 12
    vocab_size = 264 if narrow else 51_865
    token_ids = {
        "pad_token_id": END_TOKEN_ID,
        "bos_token_id": END_TOKEN_ID,
        "eos_token_id": END_TOKEN_ID,
        "decoder_start_token_id": END_TOKEN_ID + 1,
    }
    config = transformers.WhisperConfig(
        d_model=hidden_size,
        vocab_size=vocab_size,
        encoder_layers=12,
        decoder_layers=12,
        encoder_attention_heads=head_count,
        decoder_attention_heads=head_count,
        encoder_ffn_dim=4 * hidden_size,
        decoder_ffn_dim=4 * hidden_size,
        begin_suppress_tokens=None,
        **token_ids,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": END_TOKEN_ID + 2},
        task_to_id={"transcribe": END_TOKEN_ID + 3},
        no_timestamps_token_id=vocab_size - 1,
        suppress_tokens=[END_TOKEN_ID],
        max_length=28,  # For the recipe, whose batch is one dialogue and ends with its longest turn.
        **token_ids,
    )
    return model


MODEL_FACTORIES = {kl.ASR_KIND: create_random_whisper, kl.LM_KIND: create_random_qwen}


def write_random_split(directory: Path, dialogue_count: int, seed: int) -> None:
    """Write a split with the contest's distributions of turn counts and turn durations."""
    rng = np.random.default_rng(seed)
    clip_directory = directory.with_name(f"{directory.name}_clips")
    clip_directory.mkdir(parents=True)

    def write_clip(path: Path, voice: int) -> None:
        seconds = np.clip(rng.lognormal(math.log(MEDIAN_TURN_SECONDS), 0.55), 0.6, 20)
        times = np.arange(int(CONTEST_SAMPLE_RATE * seconds)) / CONTEST_SAMPLE_RATE
        pitch_hz = 220 if voice else 110
        tone = np.sin(2 * np.pi * pitch_hz * times) ** 3
        envelope = np.sin(2 * np.pi * 2 * times) ** 2
        soundfile.write(path, 0.5 * tone * envelope + rng.normal(0, 0.001, len(times)), CONTEST_SAMPLE_RATE)

    def link_clip(_turn: object, voice: int, path: Path) -> None:
        clip_path = clip_directory / f"{voice}_{rng.integers(CLIP_COUNT // 2)}.wav"
        if not clip_path.exists():
            write_clip(clip_path, voice)
        os.link(clip_path, path)

    turn_counts = np.minimum(6 + rng.geometric(0.2, dialogue_count), 20)  # 7 to 20, and 11 on average.
    dialogues = [{"id": index, "turns": range(turn_count)} for index, turn_count in enumerate(turn_counts)]
    write_split(dialogues, directory, link_clip)


def sample_text(seconds: float, rng: np.random.Generator) -> str:
    """Return one letter per token of `seconds` of speech.

    It is one short, because the byte tokenizer needs more tokens than Qwen's for a line's speaker label.
    """
    letter_count = max(1, round(TOKENS_PER_SECOND * seconds) - 1)
    return "".join(rng.choice(list(string.ascii_letters), letter_count))


class RandomWhisper(kl.Whisper):
    """Runs as many decoding steps as real speech would need, and returns random text of that length."""

    def __init__(self, model: Any, tokenizer: Any, runtime: kl.Runtime, config: kl.TranscriptionConfig) -> None:
        super().__init__(model, tokenizer, runtime, config)
        self.rng = np.random.default_rng(0)

    def decode(
        self, encoded: list[torch.Tensor], stride: int, token_limits: list[int], budget: kl.Budget
    ) -> list[kl.Transcription]:
        mean_padding_frames = self.config.padding_frames + kl.LENGTH_BUCKET_FRAMES / 2
        frame_seconds = kl.SAMPLES_PER_FRAME / kl.SAMPLE_RATE
        texts = [
            sample_text((stride * len(states) - mean_padding_frames) * frame_seconds, self.rng) for states in encoded
        ]
        super().decode(encoded, stride, [len(text) + 2 for text in texts], budget)  # Whisper also emits an end token.
        return [kl.Transcription(text, needs_fallback=False, is_no_speech=False, reached_limit=False) for text in texts]


class RandomModels(kl.OrderModels):
    """Initializes both models on the device, and reads no file."""

    def __init__(self, narrow: bool, device: kl.DeviceLike = None, dtype: kl.DtypeLike = None) -> None:
        super().__init__(device=device, dtype=dtype)
        self.narrow = narrow

    def find_directory(self, kind: kl.ModelKind) -> Path:
        return Path()

    def create_model(self, kind: kl.ModelKind) -> tuple[Any, Any]:
        """Return a frozen model and its tokenizer."""
        torch.manual_seed(0)
        with self.device:
            model = MODEL_FACTORIES[kind](self.narrow)
        return model.to(self.dtype).eval().requires_grad_(False), create_byte_tokenizer()

    def load_model(self, kind: kl.ModelKind, config: kl.Config, recovery: kl.Recovery) -> tuple[Any, Any, kl.Runtime]:
        runtime = kl.Runtime.select(self.device, self.dtype, config.batch_scale)
        model, tokenizer = self.create_model(kind)
        return model, tokenizer, runtime

    def create_whisper(
        self, model: Any, tokenizer: Any, runtime: kl.Runtime, config: kl.TranscriptionConfig
    ) -> kl.Whisper:
        return RandomWhisper(model, tokenizer, runtime, config)


def run_order_stages(
    directory: Path, test_count: int, train_count: int, models: RandomModels, budget: kl.Budget, config: kl.ConfigLike
) -> kl.OrderRun:
    """Write the splits test/ and train/ into `directory`, and make the notebook's calls on them."""
    with budget.record_span("building inputs"):
        write_random_split(directory / "test", test_count, seed=0)
        write_random_split(directory / "train", train_count, seed=1)
    run = kl.OrderRun(
        directory / "test",
        train_dir=directory / "train" if train_count else None,
        output=directory / "answers.json",
        budget=budget,
        config=config,
        models=models,
    )
    run.order_by_pairs()
    run.fine_tune()
    run.search()
    run.report()
    return run


def count_stage_dialogues(test_count: int, train_count: int, validation_size: int) -> dict[str, int]:
    """Return the dialogues that each stage processes when the budget is unlimited."""
    return {
        "speech recognition": test_count + train_count,
        "pair scores": test_count,
        "validation": validation_size,
        "fine-tuning": train_count - validation_size,
        "search": test_count,
    }


def run_order_recipe(dialogues: Sequence[kl.Dialogue], models: RandomModels, budget: kl.Budget) -> list[list[int]]:
    """Return the published recipe's orders, with its transcripts replaced by random text of a realistic length."""
    from tools import order_recipe  # Imports librosa, which takes seconds.

    rng = np.random.default_rng(0)
    with budget.record_span("loading models"):
        whisper, whisper_tokenizer = models.create_model(kl.ASR_KIND)
        language_model, tokenizer = models.create_model(kl.LM_KIND)
    with budget.record_span("warm-up"):  # Keeps one-time costs out of the stages, which are extrapolated.
        order_recipe.transcribe_files(whisper, whisper_tokenizer, dialogues[0].audio[:2])
        order_recipe.compute_log_probs(language_model, tokenizer, [(order_recipe.PROMPT_HEADER, kl.CHECK_TEXT)])
    orders = []
    for dialogue in dialogues:
        with budget.record_span("speech recognition"):
            transcript = order_recipe.transcribe_dialogue(whisper, whisper_tokenizer, dialogue)
        texts = tuple(sample_text(soundfile.info(path).duration, rng) for path in dialogue.audio)
        transcribed = replace(dialogue, transcript=replace(transcript, texts=texts))
        with budget.record_span("ordering"):
            orders.append(order_recipe.order_dialogue(language_model, tokenizer, transcribed))
    return orders

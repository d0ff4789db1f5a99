"""Time the host's part of Find the Order at the contest's size, with models that take almost no time.

That part is reading, resampling and segmenting the audio, building batches, and exact inference. Whisper is replaced by
random text, and the language model has one narrow layer. One adapter is trained for one epoch.
"""

import argparse
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import kernel_lib as kl
from tools import random_contest


class InstantWhisper(random_contest.RandomWhisper):
    """Computes nothing. A turn's speaker embedding is its rate of zero crossings, which separates the two tones."""

    def transcribe_turns(self, turns: Sequence[list[kl.Array]], budget: kl.Budget) -> list[kl.TurnTranscription]:
        transcriptions = []
        for segments in turns:
            text = random_contest.sample_text(sum(map(len, segments)) / kl.SAMPLE_RATE, self.rng)
            is_loud = segments[0][: kl.SAMPLE_RATE // 2] > kl.TARGET_LOUDNESS / 2
            transcriptions.append(kl.TurnTranscription(text, np.full(kl.MFCC_COUNT, np.diff(is_loud).mean()), 0))
        return transcriptions


class InstantModels(random_contest.RandomModels):
    def create_model(self, kind: kl.ModelKind) -> tuple[Any, Any]:
        model, tokenizer = super().create_model(kind)
        if kind == kl.LM_KIND:
            shape = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_key_value_heads": 1}
            config = transformers.Qwen2Config(vocab_size=model.config.vocab_size, num_hidden_layers=1, **shape)
            model = transformers.Qwen2ForCausalLM(config).eval().requires_grad_(False)
        return model, tokenizer

    def create_whisper(
        self, model: Any, tokenizer: Any, runtime: kl.Runtime, config: kl.TranscriptionConfig
    ) -> kl.Whisper:
        return InstantWhisper(model, tokenizer, runtime, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test-dialogues", type=int, default=random_contest.TEST_DIALOGUE_COUNT)
    parser.add_argument("--train-dialogues", type=int, default=random_contest.TRAIN_DIALOGUE_COUNT)
    args = parser.parse_args()
    config = kl.OrderConfig(batch_scale=kl.MAX_BATCH_SCALE, epoch_count=1, adapter_count=1)
    models = InstantModels(narrow=True, device="cpu", dtype="float32")
    with tempfile.TemporaryDirectory() as directory:
        sizes = (args.test_dialogues, args.train_dialogues)
        random_contest.run_order_stages(Path(directory), *sizes, models, kl.Budget(math.inf), config)


if __name__ == "__main__":
    main()

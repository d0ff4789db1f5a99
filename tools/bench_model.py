"""Measure the language model's scoring and fine-tuning against this machine's matrix-product peak.

Only useful work is counted: each distinct token once through the linear layers, and each row of logits. Fine-tuning
counts twice that, for the backward pass through the frozen weights. Attention and the search's own arithmetic count as
overhead.
"""

import argparse
import json
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch

import kernel_lib as kl


def measure_seconds(work: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def measure_peak_flops(runtime: kl.Runtime) -> float:
    """Return the FLOP/s of the fastest of several large square products, with either layout of the second factor."""
    rates = []
    for size in (1024, 2048, 4096):
        left, right = torch.randn(2, size, size, device=runtime.device).to(runtime.dtype)
        for factor in [right, right.T] * 3:
            rates.append(2 * size**3 / measure_seconds(partial(torch.mm, left, factor)))
    return max(rates)


def measure_stages(scorer: kl.Scorer, dialogues: list[kl.Dialogue]) -> dict[str, dict[str, float]]:
    """Return the tokens, the useful FLOP and the seconds of each stage on transcribed `dialogues`."""
    config = kl.OrderConfig(epoch_count=1, adapter_count=1)
    budget = kl.Budget(math.inf)
    model = kl.OrderModel(scorer)
    batch_size = scorer.runtime.scale_batch_size(config.dialogue_batch_size)
    pair_results: list[kl.PairResult] = []

    def score_pairs() -> None:
        for batch in batched(dialogues, batch_size):
            pair_results.extend(kl.run_pair_model(batch, model, config, budget))

    def search_orders() -> None:
        tasks = [(result, kl.select_beam_width(result, config)) for result in pair_results]
        for batch in batched(tasks, batch_size):
            kl.run_search(batch, model, config, budget)

    def fine_tune() -> None:
        # The speed does not depend on whether the order that is trained on is the true one.
        train_set = [kl.LabeledDialogue(result.problem.dialogue, result.prediction.order) for result in pair_results]
        rng = np.random.default_rng(0)
        kl.train_adapter(scorer, train_set, budget.remaining_seconds, config, rng, kl.Recovery(budget, config))

    # Training runs on a copy of the model, which inherits these hooks.
    counts: Counter[str] = Counter()
    output_layer = scorer.model.get_output_embeddings()
    output_layer.register_forward_pre_hook(lambda _, inputs: counts.update(logit_rows=len(inputs[0])))
    input_layer = scorer.model.get_input_embeddings()
    input_layer.register_forward_pre_hook(lambda _, inputs: counts.update(tokens=inputs[0].numel()))
    weight_count = sum(weight.numel() for _, _, weight in kl.iter_linear_layers(scorer.model))

    metrics = {}
    stages = (("Pair scores", score_pairs, 1), ("Search", search_orders, 1), ("Fine-tuning", fine_tune, 2))
    for name, work, pass_count in stages:
        counts.clear()
        seconds = measure_seconds(work)
        product_count = counts["tokens"] * weight_count + counts["logit_rows"] * output_layer.weight.numel()
        metrics[name] = {"tokens": counts["tokens"], "flop": 2 * pass_count * product_count, "seconds": seconds}
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", type=Path)
    parser.add_argument("--asr", type=Path, default=Path("models/whisper-small"))
    parser.add_argument("--lm", type=Path, default=Path("models/qwen2.5-0.5b"))
    parser.add_argument("--json", type=Path, required=True, help="the file for the metrics")
    args = parser.parse_args()
    config = kl.OrderConfig()
    recovery = kl.Recovery(kl.Budget(math.inf), config)
    models = kl.OrderModels(args.asr, args.lm)
    dialogues = list(filter(kl.is_orderable, kl.read_split(args.split)))
    if any(dialogue.needs_transcription for dialogue in dialogues):
        transcriber = kl.DialogueTranscriber(config, recovery.budget)
        transcripts = transcriber.transcribe_dialogues(models.get_whisper(config, recovery), dialogues)
        dialogues = [
            replace(dialogue, transcript=transcript)
            for dialogue, transcript in zip(dialogues, transcripts, strict=True)
        ]
    scorer = models.load_scorer(config, recovery)
    metrics = {"peak": measure_peak_flops(scorer.runtime), "work": measure_stages(scorer, dialogues)}
    args.json.write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()

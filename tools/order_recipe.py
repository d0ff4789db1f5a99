"""The published Find the Order recipe, written plainly: the baseline that we measure against.

Full-window Whisper, a balanced 2-means on MFCCs, pair scores less 0.75 of each turn's own log-probability, a beam of
200, and the best 8 rescored as whole dialogues. It runs on the same device and in the same dtype as the notebook.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import dct
from transformers import WhisperFeatureExtractor

import kernel_lib as kl

PMI_WEIGHT = 0.75
BEAM_WIDTH = 200
RERANK_COUNT = 8
BATCH_SIZE = 24  # Texts in one forward pass.
MFCC_COUNT = 20
PROMPT_HEADER = kl.OrderConfig.prompt_header


@torch.inference_mode()
def transcribe_files(model: Any, tokenizer: Any, paths: Sequence[Any]) -> tuple[list[str], kl.Array]:
    """Return the text of each file, from one batch, and its speaker embedding: (files, 2 * MFCC_COUNT)."""
    clips = [librosa.load(path, sr=kl.SAMPLE_RATE)[0] for path in paths]
    extractor = WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
    log_mel = extractor(clips, sampling_rate=kl.SAMPLE_RATE, return_tensors="pt").input_features  # (files, bands, time)
    token_ids = model.generate(log_mel.to(model.device, model.dtype), language="en", task="transcribe")
    texts = [text.strip() for text in tokenizer.batch_decode(token_ids, skip_special_tokens=True)]
    speaker_embeddings = []
    for clip_log_mel, clip in zip(log_mel.numpy(), clips, strict=True):
        frame_count = len(clip) // extractor.hop_length
        mfccs = dct(clip_log_mel[:, :frame_count], axis=0, norm="ortho")[:MFCC_COUNT]
        speaker_embeddings.append(np.concatenate([mfccs.mean(1), mfccs.std(1)]))
    return texts, np.array(speaker_embeddings)


def assign_speakers(speaker_embeddings: kl.Array, first_chunk: int, second_chunk: int) -> list[str]:
    """Run balanced 2-means, with `first_chunk` fixed as speaker A and `second_chunk` as B."""
    points = (speaker_embeddings - speaker_embeddings.mean(0)) / (speaker_embeddings.std(0) + 1e-6)
    centroid_a = points[first_chunk]
    centroid_b = points[second_chunk]
    for _ in range(10):
        margins = np.linalg.norm(points - centroid_a, axis=1) - np.linalg.norm(points - centroid_b, axis=1)
        margins[first_chunk] = -np.inf
        margins[second_chunk] = np.inf
        is_a = margins.argsort().argsort() < (len(points) + 1) // 2
        centroid_a = points[is_a].mean(0)
        centroid_b = points[~is_a].mean(0)
    return np.where(is_a, "A", "B").tolist()


def transcribe_dialogue(model: Any, tokenizer: Any, dialogue: kl.Dialogue) -> kl.Transcript:
    texts, speaker_embeddings = transcribe_files(model, tokenizer, dialogue.audio)
    return kl.Transcript.from_labels(texts, assign_speakers(speaker_embeddings, *dialogue.prefix))


@torch.inference_mode()
def compute_log_probs(model: Any, tokenizer: Any, requests: list[tuple[str, str]]) -> list[float]:
    """Return log P(continuation | context) for each (context, continuation), by ordinary forward passes."""
    log_probs = []
    for batch in batched(requests, BATCH_SIZE):
        context_lengths = [len(tokenizer(context).input_ids) for context, _ in batch]
        sequences = [torch.tensor(tokenizer(context + continuation).input_ids) for context, continuation in batch]
        input_ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True).to(model.device)
        logits = model(input_ids, use_cache=False).logits  # (texts, tokens, vocabulary)
        for row, start in enumerate(context_lengths):
            end = len(sequences[row])
            loss = F.cross_entropy(logits[row, start - 1 : end - 1].float(), input_ids[row, start:end], reduction="sum")
            log_probs.append(-loss.item())
    return log_probs


def search_orders(dialogue: kl.Dialogue, pair_scores: dict[tuple[int, int], float]) -> list[tuple[int, ...]]:
    """Return complete orders, best first, from a beam search on the sum of `pair_scores`."""
    chunks = dialogue.unordered_chunks
    beam = [(0.0, dialogue.prefix)]
    for _ in chunks:
        extensions = [
            (score + pair_scores[order[-1], chunk], (*order, chunk))
            for score, order in beam
            for chunk in chunks
            if chunk not in order and (order[-1], chunk) in pair_scores
        ]
        best_by_state = {(frozenset(order), order[-1]): (score, order) for score, order in sorted(extensions)}
        beam = sorted(best_by_state.values(), reverse=True)[:BEAM_WIDTH]
    return [order for _, order in beam]


def order_dialogue(model: Any, tokenizer: Any, dialogue: kl.Dialogue) -> list[int]:
    speakers = dialogue.transcript.speakers
    chunks = dialogue.unordered_chunks
    lines = [f"{speaker}: {text}\n" for speaker, text in zip(speakers, dialogue.transcript.texts, strict=True)]
    pairs = [
        (first, second)
        for first in [dialogue.prefix[-1], *chunks]
        for second in chunks
        if speakers[first] != speakers[second]
    ]
    pair_requests = [(PROMPT_HEADER + lines[first], lines[second]) for first, second in pairs]
    pair_log_probs = compute_log_probs(model, tokenizer, pair_requests)
    line_requests = [(PROMPT_HEADER, lines[chunk]) for chunk in chunks]
    line_log_probs = dict(zip(chunks, compute_log_probs(model, tokenizer, line_requests), strict=True))
    pair_scores = {
        (first, second): log_prob - PMI_WEIGHT * line_log_probs[second]
        for (first, second), log_prob in zip(pairs, pair_log_probs, strict=True)
    }

    orders = search_orders(dialogue, pair_scores)[:RERANK_COUNT]
    prompt = PROMPT_HEADER + "".join(lines[chunk] for chunk in dialogue.prefix)
    order_requests = [(prompt, "".join(lines[chunk] for chunk in order[2:])) for order in orders]
    order_log_probs = compute_log_probs(model, tokenizer, order_requests)
    return list(orders[int(np.argmax(order_log_probs))])


def solve_split(split: Path, asr_model: Path, lm_model: Path, output: Path) -> None:
    kl.validate_output_path(output.resolve(), [split])
    runtime = kl.Runtime.select()
    dialogues = kl.read_split(split)
    if any(dialogue.needs_transcription for dialogue in dialogues):
        whisper, tokenizer = kl.load_pretrained(kl.ASR_KIND, asr_model, runtime)
        dialogues = [
            replace(dialogue, transcript=transcribe_dialogue(whisper, tokenizer, dialogue)) for dialogue in dialogues
        ]
    model, tokenizer = kl.load_pretrained(kl.LM_KIND, lm_model, runtime)
    answers = {dialogue.id: kl.invert_permutation(order_dialogue(model, tokenizer, dialogue)) for dialogue in dialogues}
    output.write_text(json.dumps(answers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", type=Path)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--asr", type=Path, default=Path("models/whisper-small"))
    parser.add_argument("--lm", type=Path, default=Path("models/qwen2.5-0.5b"))
    args = parser.parse_args()
    try:
        solve_split(args.split, args.asr, args.lm, args.output)
    except kl.SetupError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()

"""The speech recognizers that the benchmark compares. Each loader returns a function from audio files to texts.

Imports are inside the functions, so that a timed process pays only for its own.
"""

import hashlib
import math
import os
from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path

type Recognizer = Callable[[list[Path]], list[str]]

BASELINE_BATCH_SIZE = 16  # Clips.
SAMPLE_RATE = 16_000  # Hz
WINDOW_SECONDS = 30  # Of Whisper's input.


def load_our_recognizer(model_directory: Path) -> Recognizer:
    import kernel_lib as kl

    config = kl.TranscriptionConfig(max_turn_segments=0)
    runtime = kl.Runtime.select()
    model, tokenizer = kl.load_pretrained(kl.ASR_KIND, model_directory, runtime)
    whisper = kl.Whisper(model, tokenizer, runtime, config)
    transcriber = kl.DialogueTranscriber(config, kl.Budget(math.inf))

    def transcribe(paths: list[Path]) -> list[str]:
        (transcript,) = transcriber.transcribe_dialogues(whisper, [kl.Dialogue("all", tuple(paths))])
        return list(transcript.texts)

    return transcribe


def load_generate_recognizer(model_directory: Path) -> Recognizer:
    import soundfile

    import kernel_lib as kl
    from tools.order_recipe import transcribe_files

    model, tokenizer = kl.load_pretrained(kl.ASR_KIND, model_directory, kl.Runtime.select())

    def transcribe(paths: list[Path]) -> list[str]:
        texts: dict[Path, str] = {}
        by_duration = sorted(paths, key=lambda path: soundfile.info(path).duration)
        for batch in batched(by_duration, BASELINE_BATCH_SIZE):
            batch_texts, _ = transcribe_files(model, tokenizer, batch)
            texts.update(zip(batch, batch_texts, strict=True))
        return [texts[path] for path in paths]

    return transcribe


def convert_to_int8(model_directory: Path) -> Path:
    """Return the directory of the same weights in faster-whisper's format. They are converted once."""
    digest = hashlib.sha256(bytes(model_directory.resolve())).hexdigest()
    output_directory = Path("build/int8", digest[:12])
    if not (output_directory / "tokenizer.json").exists():
        from ctranslate2.converters import TransformersConverter

        copied_files = ["preprocessor_config.json", "tokenizer.json"]
        converter = TransformersConverter(str(model_directory), copy_files=copied_files)
        converter.convert(str(output_directory), quantization="int8", force=True)
    return output_directory


def load_faster_whisper_recognizer(model_directory: Path, is_batched: bool) -> Recognizer:
    import numpy as np
    import soundfile
    import soxr
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    whisper = WhisperModel(str(convert_to_int8(model_directory)), compute_type="int8", cpu_threads=os.cpu_count() or 1)
    greedy_options = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}

    def read_audio(path: Path) -> np.ndarray:
        """faster-whisper's own reader fails on PyAV 19, and kernel_lib's would import torch."""
        samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
        return soxr.resample(samples.mean(1), sample_rate, SAMPLE_RATE)

    def transcribe_sequentially(paths: list[Path]) -> list[str]:
        texts = []
        for path in paths:
            segments, _ = whisper.transcribe(read_audio(path), **greedy_options)
            texts.append("".join(segment.text for segment in segments))
        return texts

    def transcribe_in_batches(paths: list[Path]) -> list[str]:
        """The pipeline batches the segments of one recording, so the clips are concatenated, one per window."""
        window_samples = WINDOW_SECONDS * SAMPLE_RATE
        clips = [read_audio(path)[:window_samples] for path in paths]
        audio = np.concatenate([np.pad(clip, (0, window_samples - len(clip))) for clip in clips])
        timestamps = [
            {"start": WINDOW_SECONDS * index, "end": WINDOW_SECONDS * index + len(clip) / SAMPLE_RATE}
            for index, clip in enumerate(clips)
        ]
        segments, _ = BatchedInferencePipeline(whisper).transcribe(
            audio, clip_timestamps=timestamps, batch_size=BASELINE_BATCH_SIZE, **greedy_options
        )
        texts = [""] * len(paths)
        for segment in segments:
            texts[int(segment.start + 0.01) // WINDOW_SECONDS] += segment.text
        return texts

    return transcribe_in_batches if is_batched else transcribe_sequentially


RECOGNIZER_LOADERS: dict[str, Callable[[Path], Recognizer]] = {
    "ours": load_our_recognizer,
    "generate": load_generate_recognizer,
    "faster-whisper": partial(load_faster_whisper_recognizer, is_batched=False),
    "faster-whisper-batched": partial(load_faster_whisper_recognizer, is_batched=True),
}

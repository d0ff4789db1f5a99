"""Disk caches for Find the Order: transcripts, language-model scores, LoRA updates and ensemble weights.

Each key is a hash of the inputs of one computation and of the code, so an entry is never updated or invalidated: other
inputs have another key. Results must not depend on the clock, so the caches are only for an unlimited budget.
"""

import hashlib
import json
import sqlite3
import struct
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import asdict, is_dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import numpy as np
import safetensors.torch
import torch

import kernel_lib as kl

DATABASE_NAME = "cache.sqlite3"
LOCK_TIMEOUT_SECONDS = 60.0  # For another process that writes to the same cache.
TIMESTAMP_RESOLUTION_SECONDS = 2.0  # Of the coarsest file system.
LIBRARIES = ("numpy", "scipy", "soundfile", "tokenizers", "torch", "transformers")
# Read on import, so that an edit during a run cannot label the old code's results with the new source.
SOURCES = [Path(path).read_text("utf-8") for path in (kl.__file__, __file__)]
LOG_PROB_FORMAT = struct.Struct("<d")


def convert_to_json(value: Any) -> Any:
    """Return a JSON value that identifies `value`. An array is represented by its hash."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().numpy()
    if isinstance(value, np.ndarray | np.generic):
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, Path | torch.dtype):
        return str(value)
    if is_dataclass(value):
        return vars(value)
    raise TypeError(f"A {type(value).__name__} cannot be part of a cache key.")


def compute_key(*inputs: object) -> bytes:
    return hashlib.sha256(json.dumps(inputs, default=convert_to_json).encode()).digest()


def record_field_reads(config: kl.Config) -> tuple[Any, set[str]]:
    """Return a copy of `config`, and a set that collects the name of each field that is read from the copy."""
    values = asdict(config)
    read_names: set[str] = set()

    def get_attribute(self: kl.Config, name: str) -> Any:
        read_names.update(values if name == "__dict__" else values.keys() & {name})
        return object.__getattribute__(self, name)

    recording_config = type("RecordingConfig", (type(config),), {"__getattribute__": get_attribute})(**values)
    read_names.clear()  # Validation has read every field.
    return recording_config, read_names


class Store:
    """A table of byte strings. Each write is committed at once, so an interrupted run keeps its finished results."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        connection.execute("PRAGMA synchronous = OFF")  # The checksums detect the damage that a power loss can cause.
        connection.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB, checksum INTEGER)")

    def read(self, key: bytes) -> bytes | None:
        """Return the value of `key`, or None if it is absent or corrupt."""
        row = self.connection.execute("SELECT value, checksum FROM entries WHERE key = ?", [key]).fetchone()
        if row is None:
            return None
        value, checksum = row
        if isinstance(value, bytes) and checksum == zlib.crc32(value, zlib.crc32(key)):
            return value
        kl.logger.warning("A cache entry has a wrong checksum, so it is recomputed.")
        return None

    def write(self, values: Mapping[bytes, bytes]) -> None:
        rows = [(key, value, zlib.crc32(value, zlib.crc32(key))) for key, value in values.items()]
        with self.connection:
            self.connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)

    def hash_file(self, path: Path) -> bytes:
        """Return the hash of the content of `path`. The file is read only if its status has changed."""
        status = path.stat()
        # Unlike st_mtime, st_ctime also changes when a copy preserves the timestamps.
        key = compute_key(path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if digest := self.read(key):
            return digest
        # A file that has just changed can change again within the same timestamp.
        is_timestamp_final = time.time() - status.st_ctime > TIMESTAMP_RESOLUTION_SECONDS
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        if is_timestamp_final:
            self.write({key: digest})
        return digest

    def memoize(
        self,
        inputs_key: bytes,
        config: kl.Config,
        compute: Callable[[Any], bytes],
        should_store: Callable[[], bool] = lambda: True,
    ) -> bytes:
        """Return `compute(config)`, cached by `inputs_key` and by the fields of `config` that `compute` reads.

        The reads are recorded, so no list of fields has to be maintained. They can depend on the values, so the entry
        at `inputs_key` lists every set of names seen so far.
        """

        def compute_entry_key(names: list[str]) -> bytes:
            return compute_key(inputs_key, {name: getattr(config, name) for name in names})

        name_lists = json.loads(self.read(inputs_key) or b"[]")
        for names in name_lists:
            if value := self.read(compute_entry_key(names)):
                return value
        recording_config, read_names = record_field_reads(config)
        value = compute(recording_config)
        if should_store():
            names = sorted(read_names)
            if names not in name_lists:
                name_lists.append(names)
            self.write({inputs_key: json.dumps(name_lists).encode(), compute_entry_key(names): value})
        return value


type TextId = tuple[bytes, int]


def get_text_id(context: kl.Context) -> TextId:
    """Identify the tokens of a context of a CachedScorer."""
    return context.slots.tobytes(), context.last_token


def append_tokens(request: kl.Request, log_prob: float) -> kl.Context:
    """Return a CachedScorer's reply to `request`, whose tokens have `log_prob`."""
    context = request.context
    tokens = np.concatenate([context.slots, [context.last_token, *request.tokens[:-1]]])
    return kl.Context(tokens, request.tokens[-1], context.log_prob + log_prob)


class MissScorer:
    """Scores cache misses with the real scorer, on one KV cache. It feeds a context only if that has no slots there."""

    def __init__(self, scorer: kl.Scorer) -> None:
        self.extend_contexts = partial(scorer.extend_contexts, cache=kl.KVCache(scorer))
        self.resident: dict[TextId, kl.Context] = {}  # The real contexts that the last call continued or produced.

    def compute_log_probs(
        self, requests: Sequence[kl.Request], config: kl.PairConfig, budget: kl.Budget
    ) -> list[float]:
        """Return the log-probability of each request's tokens, given its context."""
        contexts = {get_text_id(request.context): request.context for request in requests}
        resident = {text_id: self.resident[text_id] for text_id in contexts if text_id in self.resident}
        # A context of one token needs no slots.
        resident |= {text_id: context for text_id, context in contexts.items() if not len(context.slots)}
        prefills = {
            text_id: kl.Request.from_start([*context.slots.tolist(), context.last_token], is_scored=False)
            for text_id, context in contexts.items()
            if text_id not in resident
        }
        if prefills:
            # A call may reuse the slots of any context that it does not continue, so these continue by one token.
            pins = [kl.Request(context, [context.last_token], is_scored=False) for context in resident.values()]
            prefilled = self.extend_contexts([*prefills.values(), *pins], config=config, budget=budget)
            resident.update(zip(prefills, prefilled[: len(prefills)], strict=True))
        real_requests = [kl.Request(resident[get_text_id(request.context)], request.tokens) for request in requests]
        replies = self.extend_contexts(real_requests, config=config, budget=budget)
        for request, reply in zip(requests, replies, strict=True):
            resident[get_text_id(append_tokens(request, 0.0))] = reply._replace(log_prob=0.0)
        self.resident = resident
        return [reply.log_prob for reply in replies]


class CachedScorer(kl.Scorer):
    """Caches log P(tokens | context) of `scorer`, whose weights `model_key` identifies.

    The `slots` of its contexts hold the text's token ids instead of KV slots, so these contexts never become stale.
    """

    def __init__(self, scorer: kl.Scorer, model_key: bytes, store: Store) -> None:
        super().__init__(scorer.model, scorer.tokenizer, scorer.runtime)
        self.scorer = scorer
        self.model_key = model_key
        self.store = store
        self.miss_scorers: WeakKeyDictionary[kl.KVCache, MissScorer] = WeakKeyDictionary()

    def extend_contexts(
        self, requests: Sequence[kl.Request], cache: kl.KVCache, config: kl.PairConfig, budget: kl.Budget
    ) -> list[kl.Context]:
        scorer_key = compute_key("scores", self.model_key, self.runtime.dtype)  # Recovery can change the dtype.
        log_probs = [0.0] * len(requests)
        miss_keys = {}  # By request index.
        for index, (context, tokens, is_scored) in enumerate(requests):
            if not is_scored:
                continue
            text = np.concatenate([[len(context.slots)], context.slots, [context.last_token, *tokens]])
            key = hashlib.sha256(scorer_key + text.tobytes()).digest()
            if value := self.store.read(key):
                (log_probs[index],) = LOG_PROB_FORMAT.unpack(value)
            else:
                miss_keys[index] = key
        if miss_keys:
            miss_scorer = self.miss_scorers.setdefault(cache, MissScorer(self.scorer))
            misses = {key: requests[index] for index, key in miss_keys.items()}
            scores = dict(zip(misses, miss_scorer.compute_log_probs([*misses.values()], config, budget), strict=True))
            self.store.write({key: LOG_PROB_FORMAT.pack(log_prob) for key, log_prob in scores.items()})
            for index, key in miss_keys.items():
                log_probs[index] = scores[key]
        return [append_tokens(request, log_prob) for request, log_prob in zip(requests, log_probs, strict=True)]


class CachedModels(kl.OrderModels):
    """Models that serve many runs, with a CachedScorer as the language model."""

    def __init__(self, store: Store, asr_model: Path | None, lm_model: Path | None) -> None:
        super().__init__(asr_model, lm_model)
        self.store = store
        self.code_key = compute_key(SOURCES, [version(name) for name in LIBRARIES])
        self._model_keys: dict[kl.ModelKind, bytes] = {}
        self._base_model: kl.OrderModel | None = None

    def get_model_key(self, kind: kl.ModelKind) -> bytes:
        """Identify a model's files, and the code, device type and dtype that run it."""
        if kind not in self._model_keys:
            directory = self.find_directory(kind)
            names = sorted(path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
            digests = [
                (name, self.store.hash_file(directory / name)) for name in names if all(map(kl.is_visible, name.parts))
            ]
            self._model_keys[kind] = compute_key(self.code_key, digests, self.device.type, self.dtype)
        return self._model_keys[kind]

    def load_model(self, kind: kl.ModelKind, config: kl.Config, recovery: kl.Recovery) -> tuple[Any, Any, kl.Runtime]:
        self.get_model_key(kind)  # The files could be replaced between loading and the first use.
        return super().load_model(kind, config, recovery)

    def load_scorer(self, config: kl.Config, recovery: kl.Recovery) -> kl.Scorer:
        scorer = CachedScorer(super().load_scorer(config, recovery), self.get_model_key(kl.LM_KIND), self.store)
        self._base_model = kl.OrderModel(scorer)
        return scorer

    def remove_adapter(self) -> None:
        """Return to the base model without loading it again."""
        self.adapter = None
        self._order_model = self._base_model


class CachedTranscriber(kl.DialogueTranscriber):
    """Decodes and transcribes only the dialogues that have no cached transcript."""

    def __init__(self, models: CachedModels, config: kl.TranscriptionConfig, budget: kl.Budget) -> None:
        super().__init__(config, budget)
        self.models = models
        self.store = models.store
        self.keys: dict[kl.Dialogue, bytes] = {}
        self.has_read_failed = False  # In the current batch.

    def hash_audio(self, source: kl.AudioSource | None) -> object:
        if not isinstance(source, Path):
            return source
        try:  # A transcript's problems quote the file name.
            return source.name, source.is_file() and self.store.hash_file(source)
        except OSError:  # load_turn reports it.
            return source.name

    def get_key(self, dialogue: kl.Dialogue) -> bytes:
        if dialogue not in self.keys:
            self.keys[dialogue] = compute_key(
                self.models.get_model_key(kl.ASR_KIND),
                self.config.get_values(kl.TranscriptionConfig),
                [self.hash_audio(source) for source in dialogue.audio],
                dialogue.prefix,
                dialogue.given_speakers,
            )
        return self.keys[dialogue]

    def read_transcript(self, dialogue: kl.Dialogue) -> kl.Transcript | None:
        value = self.store.read(self.get_key(dialogue))
        if value is None:
            return None
        fields: dict[str, Any] = {
            name: tuple(field) if isinstance(field, list) else field for name, field in json.loads(value).items()
        }
        return kl.Transcript(**fields)

    def prefetch_audio(self, dialogues: Iterable[kl.Dialogue]) -> None:
        super().prefetch_audio(
            dialogue for dialogue in dialogues if dialogue.needs_transcription and not self.read_transcript(dialogue)
        )

    def wait_for_turn(self, future: Future[kl.LoadedTurn]) -> kl.LoadedTurn:
        turn = super().wait_for_turn(future)
        self.has_read_failed |= bool(turn.problem) and not turn.segments
        return turn

    def transcribe_dialogues(self, whisper: kl.Whisper, dialogues: Sequence[kl.Dialogue]) -> list[kl.Transcript]:
        transcripts = {dialogue: cached for dialogue in dialogues if (cached := self.read_transcript(dialogue))}
        if misses := [dialogue for dialogue in dialogues if dialogue not in transcripts]:
            self.has_read_failed = False
            super().prefetch_audio(misses)  # Another process may have cached them by now.
            for dialogue, transcript in zip(misses, super().transcribe_dialogues(whisper, misses), strict=True):
                transcripts[dialogue] = transcript
                if not (self.has_read_failed and transcript.problems):  # The read may succeed next time.
                    content = json.dumps(asdict(transcript), default=np.generic.item)
                    self.store.write({self.get_key(dialogue): content.encode()})
        return [transcripts[dialogue] for dialogue in dialogues]


def apply_adapter_cached(
    apply_adapter: Callable[[kl.Scorer, kl.Adapter], kl.OrderModel], base: CachedScorer, adapter: kl.Adapter
) -> kl.OrderModel:
    model = apply_adapter(base, adapter)
    model_key = compute_key(base.model_key, adapter.updates, adapter.ensemble_weights)
    return model._replace(scorer=CachedScorer(model.scorer, model_key, base.store))


def train_updates_cached(
    train_updates: Callable[..., tuple[kl.LoRAUpdates, int]],
    base: CachedScorer,
    dialogues: Sequence[kl.TokenizedDialogue],
    deadline: float,
    config: kl.TrainingConfig,
    rng: np.random.Generator,
    recovery: kl.Recovery,
) -> tuple[kl.LoRAUpdates, int]:
    """Cache one LoRA. `dialogues` and `rng` already reflect the seed, and the overlap with the test split."""

    def train_and_serialize(recording_config: kl.TrainingConfig) -> bytes:
        updates, step_count = train_updates(base, dialogues, deadline, recording_config, rng, recovery)
        tensors = {
            f"{name}.{index}": matrix.cpu().clone() for name in updates for index, matrix in enumerate(updates[name])
        }
        header = json.dumps([list(updates), step_count, rng.bit_generator.state])
        return header.encode() + b"\n" + safetensors.torch.save(tensors)

    runtime = base.runtime
    key = compute_key("LoRA", base.model_key, runtime.dtype, runtime.batch_scale, dialogues, rng.bit_generator.state)
    error_count = recovery.error_counts.total()  # An error can make training skip a step, so its result is not stored.
    value = base.store.memoize(key, config, train_and_serialize, lambda: recovery.error_counts.total() == error_count)
    header, _, content = value.partition(b"\n")
    layer_names, step_count, rng_state = json.loads(header)
    rng.bit_generator.state = rng_state  # The next LoRA starts from the state that this one's training left.
    tensors = safetensors.torch.load(content)
    return {name: (tensors[f"{name}.0"], tensors[f"{name}.1"]) for name in layer_names}, step_count


def fit_ensemble_weights_cached(
    fit_ensemble_weights: Callable[..., kl.EnsembleWeights],
    models: CachedModels,
    held_out: Sequence[kl.HeldOutScores],
    config: kl.TrainingConfig,
    budget: kl.Budget,
) -> kl.EnsembleWeights:
    def fit_and_serialize(recording_config: kl.TrainingConfig) -> bytes:
        return json.dumps(fit_ensemble_weights(held_out, recording_config, budget)).encode()

    key = compute_key("ensemble weights", models.code_key, held_out)
    return kl.EnsembleWeights(*json.loads(models.store.memoize(key, config, fit_and_serialize)))


@contextmanager
def open_cached_models(directory: Path, asr_model: Path | None, lm_model: Path | None) -> Iterator[CachedModels]:
    """Yield models for OrderRun that cache in `directory`. Inside the block, every run must use these models."""
    path = kl.prepare_output_path(directory / DATABASE_NAME, "--cache")
    try:
        with closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT_SECONDS)) as connection:
            models = CachedModels(Store(connection), asr_model, lm_model)
            # The stages look these names up in their module, so a subclass cannot replace them.
            with mock.patch.multiple(
                kl,
                DialogueTranscriber=partial(CachedTranscriber, models),
                apply_adapter=partial(apply_adapter_cached, kl.apply_adapter),
                train_updates=partial(train_updates_cached, kl.train_updates),
                fit_ensemble_weights=partial(fit_ensemble_weights_cached, kl.fit_ensemble_weights, models),
            ):
                yield models
    except sqlite3.Error as error:
        raise kl.SetupError(f"Cannot use the cache {path} ({error}). Delete it, or choose another --cache.") from None

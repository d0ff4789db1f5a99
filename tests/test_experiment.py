import contextlib
import math
import os
import shutil
import sqlite3
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
from conftest import read_json, write_json
from order_helpers import run_all_stages, write_counting_split, write_noise_bursts

import kernel_lib as kl
from tools import experiment, experiment_cache, make_split, random_contest

TRAINING_CONFIG = (
    "validation_size=2, epoch_count=1, dialogues_per_step=1, adapter_count=2, window_probability=0, "
    "learning_rate=1e-3, max_beam_width=3"
)


@pytest.fixture(autouse=True)
def use_cpu_float32(monkeypatch):
    monkeypatch.setenv("KERNEL_FLOAT32", "1")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.fixture
def counts(monkeypatch):
    """Count the work that the caches are meant to avoid. The check of a newly loaded model is disabled."""
    counts = Counter()

    def count_calls(owner, function_name, counter_name, get_size=lambda *_: 1):
        function = getattr(owner, function_name)

        def call_and_count(*arguments):
            counts[counter_name] += get_size(*arguments)
            return function(*arguments)

        monkeypatch.setattr(owner, function_name, call_and_count)

    count_calls(kl.Scorer, "forward_tokens", "tokens", lambda _, tokens, *__: len(tokens))
    count_calls(kl.Whisper, "transcribe_turns", "turns", lambda _, turns, __: len(turns))
    count_calls(kl, "read_audio", "files")
    count_calls(kl, "train_updates", "LoRAs")
    count_calls(kl, "fit_ensemble_weights", "fits")
    monkeypatch.setattr(kl, "check_scorer", lambda *_: None)
    monkeypatch.setattr(kl, "release_memory", lambda: None)  # A garbage collection takes longer than a run.
    return counts


@pytest.fixture
def language_model(tmp_path, byte_lm):
    return shutil.copytree(byte_lm, tmp_path / "lm")


@pytest.fixture
def split(tmp_path):
    return write_counting_split(tmp_path / "test", range(2))


@pytest.fixture
def train_split(tmp_path):
    return write_counting_split(tmp_path / "train", range(10, 16))


@pytest.fixture
def database_path(tmp_path):
    return tmp_path / "cache" / experiment_cache.DATABASE_NAME


@pytest.fixture
def build_arguments(language_model, database_path):
    return lambda *arguments: [*map(str, ["--lm", language_model, "--cache", database_path.parent, *arguments])]


@pytest.fixture
def run_experiment(build_arguments, counts):
    """Return a function that runs an experiment, after which `counts` holds the work of that call alone."""

    def run_experiment(*arguments):
        counts.clear()
        return experiment.run_experiment(experiment.parse_arguments(build_arguments(*arguments)))

    return run_experiment


def run_uncached(split, language_model, config=None, **options):
    run = kl.OrderRun(split, lm_model=language_model, output=None, budget=math.inf, config=config, **options)
    results = run_all_stages(run).dialogues
    if run.train_directory:  # Otherwise the scores would not depend on the LoRAs.
        assert run.models.adapter.ensemble_weights.tuned > 0
    true_answers = read_json(split / "answers.json")
    return experiment.score_results(results, [true_answers[result.id] for result in results], 0.0)


def assert_same_scores(actual, expected):
    assert actual.scores.tolist() == expected.scores.tolist()
    assert actual.brier_scores == pytest.approx(expected.brier_scores, abs=0.01)


def change_weights(model_directory):
    """Change the weights in place, and keep the size and the modification time of their file."""
    path = model_directory / "model.safetensors"
    status = path.stat()
    tensors = safetensors.torch.load(path.read_bytes())
    path.write_bytes(safetensors.torch.save({name: 1.1 * tensors[name] for name in tensors}, {"format": "pt"}))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


def change_first_text(split):
    transcripts = read_json(split / "transcripts.json")
    next(iter(transcripts.values()))[0]["text"] = "Something else."
    write_json(split / "transcripts.json", transcripts)


def test_cold_partly_warm_and_warm_runs_equal_uncached_runs(run_experiment, counts, text_split, language_model):
    config = "max_turn_tokens=24, max_pair_tokens=200, max_beam_width=4"  # The pairs take several rounds.
    changes = "pair_temperature=9, same_speaker_penalty=1"  # The beam reaches texts that are not cached.
    expected = run_uncached(text_split, language_model, config)
    uncached_token_count = counts["tokens"]
    assert_same_scores(run_experiment(text_split, "--config", config)["default"], expected)
    assert counts["tokens"] < 1.15 * uncached_token_count

    arguments = [text_split, "--config", config, "--variant", "flat", changes]
    partly_warm = run_experiment(*arguments)
    assert 0 < counts["tokens"] < uncached_token_count
    assert_same_scores(partly_warm["default"], expected)
    assert_same_scores(partly_warm["flat"], run_uncached(text_split, language_model, f"{config}, {changes}"))

    warm = run_experiment(*arguments, "--variant", "sharp", "beam_temperature=1")
    assert not counts
    assert warm["flat"].brier_scores.tolist() == partly_warm["flat"].brier_scores.tolist()
    assert warm["sharp"].brier_scores.tolist() != warm["default"].brier_scores.tolist()


def test_table_has_paired_differences():
    baseline = experiment.VariantResult(np.array([50.0, 90.0]), np.array([20.0, 4.0]), 12.34)
    variant = experiment.VariantResult(np.array([51.0, 93.0]), np.array([19.0, 3.0]), 0.5)
    assert experiment.format_results({"default": baseline, "new": variant}).splitlines()[2:] == [
        "| default | 70.00 ± 20.00 |  | 12.00 ± 8.00 |  | 12.3 |",
        "| new | 72.00 ± 21.00 | +2.00 ± 1.00 | 11.00 ± 8.00 | -1.00 ± 0.00 | 0.5 |",
    ]


def test_command_prints_only_the_table_with_the_official_score(build_arguments, split, language_model, capsys):
    write_json(split / "transcripts.json", read_json(split / "transcripts.json") | {"9": [{"text": "Hi."}]})
    write_json(split / "answers.json", read_json(split / "answers.json") | {"9": [0]})
    run = kl.OrderRun(split, lm_model=language_model, output=None)
    run.order_by_pairs()
    expected_score = kl.score_answers(run.answers, read_json(split / "answers.json"))
    capsys.readouterr()
    experiment.main(build_arguments(split, "--no-search", "--variant", "same", ""))
    _, _, default_row, variant_row = capsys.readouterr().out.splitlines()
    assert default_row.startswith(f"| default | {expected_score:.2f} ± ")
    assert variant_row.count("+0.00 ± 0.00") == 2


def test_scores_are_recomputed_when_a_dependency_changes(run_experiment, counts, split, language_model, monkeypatch):
    def count_tokens(*arguments):
        run_experiment(split, "--no-search", *arguments)
        return counts["tokens"]

    monkeypatch.setattr(experiment_cache, "TIMESTAMP_RESOLUTION_SECONDS", -1)  # The new files' hashes are stored.
    assert count_tokens("--first", 1)
    assert count_tokens()
    assert not count_tokens("--seed", 1, "--variant", "flat", "pair_temperature=3")
    assert count_tokens("--config", "prompt_header=A game.")
    change_first_text(split)
    assert count_tokens()
    change_weights(language_model)
    assert count_tokens()
    monkeypatch.setattr(experiment_cache, "SOURCES", [*experiment_cache.SOURCES, "# An edit."])
    assert count_tokens()
    monkeypatch.setattr(kl, "select_dtype", lambda *_: kl.DTYPES["bfloat16"])
    assert count_tokens()


def test_cached_training_equals_uncached_training(run_experiment, counts, split, train_split, language_model):
    arguments = [split, "--train", train_split, "--config", TRAINING_CONFIG]
    expected = run_uncached(split, language_model, TRAINING_CONFIG, train_dir=train_split)
    run_experiment(*arguments, "--config", f"{TRAINING_CONFIG}, adapter_count=1")
    assert_same_scores(run_experiment(*arguments)["default"], expected)
    assert counts["LoRAs"] == 1  # The first of the two is cached.

    assert_same_scores(run_experiment(*arguments, "--variant", "sharp", "beam_temperature=2")["default"], expected)
    assert not counts

    flat = run_experiment(*arguments, "--variant", "flat", "pair_temperature=4")["flat"]
    assert (counts["LoRAs"], counts["fits"]) == (0, 1)
    config = f"{TRAINING_CONFIG}, pair_temperature=4"
    assert_same_scores(flat, run_uncached(split, language_model, config, train_dir=train_split))


def test_training_is_repeated_when_a_dependency_changes(run_experiment, counts, split, train_split, language_model):
    def is_trained(*arguments, test_split=split):
        config = f"{TRAINING_CONFIG}, adapter_count=1"
        run_experiment(test_split, "--train", train_split, "--no-search", "--config", config, *arguments)
        return counts["LoRAs"] == 1 and counts["tokens"] > 0

    assert is_trained()
    change_first_text(split)
    assert not is_trained()
    assert is_trained("--seed", 1)
    assert is_trained("--variant", "slow", "learning_rate=5e-4")
    assert is_trained(test_split=write_counting_split(split.with_name("overlapping"), [10]))
    transcripts = read_json(train_split / "transcripts.json")
    for turns in transcripts.values():
        turns[0]["text"] += "!"
    write_json(train_split / "transcripts.json", transcripts)
    assert is_trained()
    change_weights(language_model)
    assert is_trained()


def test_training_with_a_skipped_step_is_not_cached(run_experiment, counts, split, train_split, monkeypatch):
    errors = [OSError("device lost")] * 2  # The first step, and its retry.
    compute_gradients = kl.LoRATrainer.compute_gradients

    def fail_first_step(*arguments):
        if errors:
            raise errors.pop()
        compute_gradients(*arguments)

    monkeypatch.setattr(kl.LoRATrainer, "compute_gradients", fail_first_step)
    for _ in range(2):
        config = f"{TRAINING_CONFIG}, adapter_count=1"
        run_experiment(split, "--train", train_split, "--no-search", "--config", config)
        assert counts["LoRAs"] == 1


def test_transcripts_are_recomputed_when_a_dependency_changes(run_experiment, counts, tmp_path, tokenizer, monkeypatch):
    whisper = tmp_path / "whisper"
    model = random_contest.create_random_whisper(narrow=True)
    for stack in (model.model.encoder, model.model.decoder):
        del stack.layers[1:]
    model.config.update({"encoder_layers": 1, "decoder_layers": 1})
    model.save_pretrained(whisper)
    tokenizer.save_pretrained(whisper)
    split = tmp_path / "audio"
    dialogues = [{"id": index, "turns": [0.3 + 0.01 * (4 * index + turn) for turn in range(4)]} for index in range(2)]
    make_split.write_split(dialogues, split, lambda seconds, _, path: write_noise_bursts(path, seconds))
    transcripts = []
    build_problem = kl.build_ordering_problem

    def record_transcript(dialogue, *arguments):
        transcripts.append(dialogue.transcript)
        return build_problem(dialogue, *arguments)

    def count_turns(*arguments):
        transcripts.clear()
        run_experiment(split, "--asr", whisper, "--no-search", "--config", "min_avg_log_prob=-99", *arguments)
        return counts["turns"]

    monkeypatch.setattr(kl, "build_ordering_problem", record_transcript)
    assert count_turns() == 8
    cold_transcripts = list(transcripts)
    count_turns()
    assert not counts
    assert transcripts == cold_transcripts
    assert count_turns("--variant", "flat", "pair_temperature=3") == 0
    assert count_turns("--variant", "padded", "padding_frames=40") == 8
    write_noise_bursts(split / "0/chunk_0.wav", 0.5)
    assert count_turns() == 4
    prefixes = read_json(split / "prefix.json")
    write_json(split / "prefix.json", prefixes | {"1": prefixes["1"][::-1]})
    assert count_turns() == 4
    change_weights(whisper)
    assert count_turns() == 8

    write_noise_bursts(split / "0/chunk_0.wav", 0.6)
    with monkeypatch.context() as patch:
        patch.setattr(kl, "load_turn", lambda *_: kl.LoadedTurn([], "is unreadable"))
        assert count_turns() == 4
    assert count_turns() == 4  # The failed read was not cached.


def test_interrupted_run_keeps_its_finished_scores(run_experiment, counts, split, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(kl, "run_search", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_experiment(split)
    assert kl.DialogueTranscriber is experiment_cache.CachedTranscriber.__base__
    run_experiment(split, "--no-search")
    assert not counts


def test_corrupt_entries_are_recomputed_and_a_corrupt_file_is_refused(run_experiment, counts, split, database_path):
    expected = run_experiment(split, "--no-search")["default"]
    with contextlib.closing(sqlite3.connect(database_path)) as connection, connection:
        connection.execute("UPDATE entries SET value = zeroblob(length(value))")
    assert_same_scores(run_experiment(split, "--no-search")["default"], expected)
    assert counts["tokens"]
    database_path.write_bytes(b"not a database" * 100)
    with pytest.raises(kl.SetupError, match=r"cache\.sqlite3 \(file is not a database\)\. Delete it"):
        run_experiment(split)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["test", "--variant", "a", "", "--variant", "b", "beam_temp=2"], "'b'.* Use one of beam_temperature"),
        (["test", "--variant", "a", "beam_temperature=0"], "'a'.* must be a finite number above 0"),
        (["test", "--variant", "a", "beam_temperature"], "'a'.* must be 'name=value"),
        (["test", "--variant", "default", "beam_temperature=2"], "distinct and not 'default'"),
        (["test", "--seed", "-1"], "SEED must be an integer from 0"),
        (["test", "--train", "test"], "is the test split"),
        (["test", "--train", "train"], "requires 96 labeled dialogues .* contains 6"),
        (["missing"], "Cannot open the split missing"),
        (["unlabeled"], "has no answers.json"),
        (["incomplete"], "Dialogue 1 of incomplete has no true answer of 8 turns"),
        (["test", "--cache", "test/prefix.json"], "Cannot write .* --cache"),
    ],
)
@pytest.mark.usefixtures("train_split")
def test_bad_input_is_refused_before_any_work(
    arguments, expected_message, build_arguments, split, database_path, monkeypatch
):
    monkeypatch.chdir(split.parent)
    shutil.copytree(split, "unlabeled", ignore=shutil.ignore_patterns("answers.json"))
    shutil.copytree(split, "incomplete")
    write_json("incomplete/answers.json", {"0": list(range(8))})
    with pytest.raises(SystemExit, match=expected_message):
        experiment.main(build_arguments(*arguments))
    assert not database_path.exists()


def test_training_split_that_copies_the_test_split_is_refused(run_experiment, tmp_path, train_split):
    copy = shutil.copytree(train_split, tmp_path / "copy")
    with pytest.raises(kl.SetupError, match=r"gave no adapter.* only 0 dialogues"):
        run_experiment(copy, "--train", train_split, "--config", TRAINING_CONFIG)

from dataclasses import replace

import numpy as np
import pytest
from order_helpers import (
    HookedModels,
    create_scorer,
    get_outcomes,
    get_stages,
    load_language_model,
    write_counting_split,
    write_noise_bursts,
)

import kernel_lib as kl
from tools import make_split

CONFIG = kl.OrderConfig(validation_size=4)


@pytest.fixture(scope="module")
def order_model(byte_lm):
    return kl.OrderModel(create_scorer(*load_language_model(byte_lm)))


@pytest.fixture(scope="module")
def pair_results(tmp_path_factory, order_model):
    dialogues = kl.read_split(write_counting_split(tmp_path_factory.mktemp("planner"), range(3)))
    return kl.run_pair_model(dialogues, order_model, CONFIG, kl.Budget(1e6))


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([], 0),
        ([(10, 5)], 0.5),
        ([(10, 10), (30, 40)], 1.25),
        ([(10, 10), (10, 500), (10, 10)], 1),
        ([(10, 500), (10, 10)], 1),
        ([(10, 10)] * 20 + [(10, 50)] * 4, 5),
    ],
    ids=["none", "one", "weighted by size", "pause", "warm-up", "persistent slowdown"],
)
def test_estimate_unit_seconds(batches, expected):
    assert kl.estimate_unit_seconds([kl.Measurement(*batch) for batch in batches]) == pytest.approx(expected)


def test_long_turn_counts_by_its_duration(tmp_path):
    short_turn = kl.AudioArray(np.zeros((100, 1)), sample_rate=10)
    long_turn = kl.AudioArray(np.zeros((3300, 1)), sample_rate=10)
    (tmp_path / "long.wav").write_bytes(bytes(33 * 88_200))
    audio = (None, short_turn, tmp_path / "absent.wav", long_turn, tmp_path / "long.wav")
    assert kl.estimate_turn_equivalents(kl.Dialogue("d", audio)) == pytest.approx(1 + 1 + 1 + 100 + 10)


def test_token_estimates_approximate_the_tokens_fed(order_model, pair_results, unlimited_budget):
    result = pair_results[0]
    scorer = order_model.scorer
    scorer.fed_token_count = 0
    kl.run_pair_model([result.problem.dialogue], order_model, CONFIG, unlimited_budget)
    assert kl.estimate_pair_tokens(result) == pytest.approx(scorer.fed_token_count, rel=0.3)
    scorer.fed_token_count = 0
    kl.run_search([(result, 3)], order_model, CONFIG, unlimited_budget)
    estimates = [kl.estimate_search_tokens(result.problem, width, CONFIG) for width in (1, 3, 8)]
    assert estimates[1] == pytest.approx(scorer.fed_token_count, rel=0.5)
    assert estimates[0] < estimates[1] < estimates[2]


@pytest.mark.parametrize(
    ("confidence", "fraction", "expected_width"), [(1, 1, 3), (0.96, 1, 12), (0.96, 0.5, 6), (0.96, 0, 3), (0.5, 1, 16)]
)
def test_beam_width_grows_with_the_expected_error_rate(pair_results, confidence, fraction, expected_width):
    result = pair_results[0]._replace(prediction=replace(pair_results[0].prediction, confidence=confidence))
    assert kl.select_beam_width(result, CONFIG, fraction) == expected_width


@pytest.mark.parametrize(("available_seconds", "expected_size"), [(-1, 1), (0.5, 1), (3.5, 2), (6.5, 3), (99, 4)])
def test_batch_has_the_items_that_fit_and_at_least_one(available_seconds, expected_size):
    assert kl.plan_batch_size([1, 2, 3, 4], available_seconds) == expected_size


@pytest.mark.parametrize(
    ("available_seconds", "expected_level", "expected_size"),
    [(10_000, 0, 8), (601, 0, 4), (450, 2, 4), (101, 5, 4), (-5, 5, 1)],
)
def test_search_plan_selects_the_widest_affordable_level(available_seconds, expected_level, expected_size):
    token_counts = np.tile([600, 500, 400, 300, 200, 100], (10, 1))
    assert kl.plan_search_batch(token_counts, 0.1, available_seconds, 8, CONFIG) == (expected_level, expected_size)


def test_training_size_grows_with_time_and_never_overruns():
    training_seconds = np.r_[0, 200 + 5.0 * np.arange(1, 2001)]
    sizes = {
        seconds: kl.select_training_size(training_seconds, 400, seconds) for seconds in (-1, 0, 300, 1000, 3000, 20_000)
    }
    assert list(sizes.values()) == sorted(sizes.values())
    assert sizes[300] == 0
    assert 0 < sizes[3000] < sizes[20_000] == 2000
    assert all(training_seconds[size] <= max(0, seconds) for seconds, size in sizes.items())


def make_throughput(turn_seconds=0):
    """Return a throughput of 10 ms per token, and `turn_seconds` per transcribed turn."""
    per_token = [kl.Measurement(100, 1)]
    return kl.Throughput(transcription=[kl.Measurement(1, turn_seconds)], pair_scoring=per_token, forward=per_token)


def test_training_plan_reserves_time_for_the_later_stages(pair_results):
    candidates = [pair_results[0].problem.dialogue] * 504
    plans = {
        seconds: kl.plan_training(candidates, pair_results, make_throughput(), seconds, CONFIG)
        for seconds in (10, 500, 1000, 1e6)
    }
    assert 0 == plans[10].train_size < plans[500].train_size < plans[1000].train_size < plans[1e6].train_size == 500
    tokens_per_dialogue = 8 * np.mean([len(tokens) for tokens in pair_results[0].problem.state_tokens])
    dialogue_seconds = 0.01 * CONFIG.training_cost_ratio * tokens_per_dialogue
    rescoring_seconds = 0.01 * sum(map(kl.estimate_pair_tokens, pair_results))
    search_seconds = 0.01 * sum(
        kl.estimate_search_tokens(result.problem, kl.select_beam_width(result, CONFIG), CONFIG)
        for result in pair_results
    )
    for seconds in (500, 1000):
        assert 0.8 * seconds < plans[seconds].train_size * dialogue_seconds + plans[seconds].reserved_seconds < seconds
    assert plans[1e6].reserved_seconds > rescoring_seconds + search_seconds


def test_training_plan_charges_only_untranscribed_dialogues_for_transcription(pair_results, tmp_path):
    transcribed = pair_results[0].problem.dialogue
    untranscribed = kl.Dialogue("d", (tmp_path / "chunk.wav",) * transcribed.turn_count)

    def plan_train_size(dialogue, turn_seconds):
        return kl.plan_training([dialogue] * 504, pair_results, make_throughput(turn_seconds), 1000, CONFIG).train_size

    assert 0 < plan_train_size(untranscribed, 1) < plan_train_size(transcribed, 1) == plan_train_size(transcribed, 0)


def test_training_plan_requires_more_dialogues_than_the_validation_set(pair_results):
    candidates = [pair_results[0].problem.dialogue] * CONFIG.validation_size
    assert kl.plan_training(candidates, pair_results, make_throughput(), 1e6, CONFIG).train_size == 0


def test_every_dialogue_gets_truncated_pair_scores_before_any_gets_full_ones(tmp_path, byte_lm, clock):
    def advance_clock(token_ids):
        clock.now += 0.01 * len(token_ids)

    def run_with_budget(seconds):
        budget = kl.Budget(seconds, clock=clock)
        run = kl.OrderRun(tmp_path, output=None, budget=budget, models=HookedModels(byte_lm, advance_clock))
        run.order_by_pairs()
        return run

    turns = [f"{letter} is the letter of this turn." for letter in "abcdefghijkl"]
    make_split.write_split([{"id": index, "turns": [f"{index}", *turns]} for index in range(12)], tmp_path, None)
    ample_run = run_with_budget(1e6)
    assert not ample_run.recovery.warnings
    short_run = run_with_budget(ample_run.budget.elapsed_seconds / 2)
    assert set(get_stages(short_run)) == {"pairs"}
    assert "Only the start of each turn" in short_run.recovery.warnings[0]
    short_run.budget.seconds = 1e6
    short_run.search()
    ample_run.search()
    assert get_outcomes(short_run) == get_outcomes(ample_run)


@pytest.mark.skipif(not kl.is_int8_faster(kl.Runtime.select("cpu", "float32")), reason="needs an x86 CPU")
@pytest.mark.parametrize(("seconds", "expected_modes"), [(1e6, {False}), (150, {False, True})])
def test_whisper_runs_in_int8_only_if_that_is_needed_to_reach_every_dialogue(
    tmp_path, byte_lm, whisper_tiny, clock, seconds, expected_modes
):
    modes = []

    def advance_clock(turns):
        modes.append(isinstance(models._whisper.model.proj_out, kl.Int8Linear))
        clock.now += len(turns) * (1.25 if modes[-1] else 2)

    dialogues = [{"id": index, "turns": range(8)} for index in range(10)]
    make_split.write_split(dialogues, tmp_path, lambda _turn, _voice, path: write_noise_bursts(path, 0.5))
    models = HookedModels(byte_lm, asr_model=whisper_tiny, on_transcribe=advance_clock)
    config = {"dialogue_batch_size": 2}
    run = kl.OrderRun(tmp_path, output=None, budget=kl.Budget(seconds, clock=clock), config=config, models=models)
    run.order_by_pairs()
    assert set(modes) == expected_modes
    assert set(get_stages(run)) == {"pairs"}

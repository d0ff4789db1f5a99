"""The weights of the untuned model, the tuned model and the position prior."""

import itertools

import numpy as np
import pytest
import torch
from order_helpers import create_scorer, load_language_model
from test_search import NUMBERS, CountingScorer, get_certain_log_odds, make_dialogue, order_by_pairs, search_order

import kernel_lib as kl

CONFIG = kl.TrainingConfig()
DIALOGUE = make_dialogue(NUMBERS, get_certain_log_odds("ABABABAB"))
PATHS = np.array(
    [
        np.column_stack(halves).ravel()
        for halves in itertools.product(*map(itertools.permutations, [(0, 2, 4), (1, 3, 5)]))
    ]
)


@pytest.fixture(scope="module")
def template():
    return order_by_pairs(DIALOGUE, CountingScorer())


def sample_held_out(template, true_weights, dialogue_count, tuned_std=3):
    """Draw random scores for both models, and each true order from the ensemble with `true_weights`."""
    rng = np.random.default_rng(0)
    held_out = []
    for _ in range(dialogue_count):
        untuned, tuned = (kl.PairScores(rng.normal(0, std, (7, 6)), rng.normal(0, std, 6)) for std in (3, tuned_std))
        scores = kl.HeldOutScores(template.problem, (), untuned, tuned)
        path_scores = kl.build_pair_potentials(*scores.combine(true_weights), CONFIG).score_paths(PATHS)
        path = PATHS[np.argmax(path_scores + rng.gumbel(size=len(PATHS)))]
        held_out.append(scores._replace(true_order=(0, 1, *(path + 2).tolist())))
    return held_out


def test_log_likelihoods_of_all_orders_sum_to_one(template):
    (scores,) = sample_held_out(template, kl.UNTUNED_WEIGHTS, 1)
    weights = kl.EnsembleWeights(0.3, 0.9, 1)
    orders = [(0, 1, *(path + 2)) for path in PATHS]
    log_likelihoods = [scores._replace(true_order=order).compute_log_likelihood(weights, CONFIG) for order in orders]
    assert np.exp(log_likelihoods).sum() == pytest.approx(1)


@pytest.mark.parametrize("true_weights", [(0.4, 0.8, 0), (0, 1, 0), (0.5, 0, 0)])
def test_fit_recovers_the_weights_and_drops_a_useless_model(template, true_weights, unlimited_budget):
    held_out = sample_held_out(template, kl.EnsembleWeights(*true_weights), 60)
    weights = kl.fit_ensemble_weights(held_out, CONFIG, unlimited_budget)
    assert weights == pytest.approx(true_weights, abs=0.2)
    assert [weight == 0 for weight in weights[:2]] == [weight == 0 for weight in true_weights[:2]]


def test_diverged_model_gets_no_weight(template, unlimited_budget):
    held_out = sample_held_out(template, kl.UNTUNED_WEIGHTS, 48, tuned_std=300)
    weights = kl.fit_ensemble_weights(held_out, CONFIG, unlimited_budget)
    assert (weights.untuned, weights.tuned) == (pytest.approx(1, abs=0.25), 0)


def test_fit_without_usable_dialogues_gives_the_untuned_model(template, unlimited_budget):
    (scores,) = sample_held_out(template, kl.TUNED_WEIGHTS, 1)
    not_alternating = scores._replace(true_order=(0, 1, 2, 4, 3, 5, 6, 7))
    assert kl.fit_ensemble_weights([not_alternating], CONFIG, unlimited_budget) == kl.UNTUNED_WEIGHTS


def test_ensemble_scores_are_the_weighted_sum_of_its_members(byte_lm, unlimited_budget):
    members = [create_scorer(*load_language_model(byte_lm)) for _ in range(2)]
    torch.nn.init.normal_(members[1].model.model.layers[0].self_attn.v_proj.weight)
    ensemble = kl.EnsembleScorer(members, [0.25, 0.5])
    first, second, combined = (order_by_pairs(DIALOGUE, scorer) for scorer in [*members, ensemble])
    expected = 0.25 * first.scores.transition + 0.5 * second.scores.transition
    np.testing.assert_allclose(combined.scores.transition, expected, atol=1e-3)

    prediction = search_order(combined, ensemble)
    job = kl.score_complete_path(combined.problem, kl.get_true_path(combined.problem, prediction.best_order), CONFIG)
    assert kl.run_jobs(ensemble, [job], CONFIG, unlimited_budget) == [pytest.approx(prediction.best_order_score, 1e-4)]

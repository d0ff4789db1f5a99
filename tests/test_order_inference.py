import itertools

import numpy as np
import pytest
from scipy.special import logsumexp

import kernel_lib as kl


def sample_potentials(seed):
    """Return potentials over up to five turns, some with two states. Odd seeds require alternating speakers."""
    rng = np.random.default_rng(seed)
    turn_count = rng.integers(2, 6)
    ambiguous_turns = np.flatnonzero(rng.random(turn_count) < 0.3)
    state_turns = np.r_[np.arange(turn_count), ambiguous_turns]
    state_speakers = np.r_[np.arange(turn_count) % 2, 1 - ambiguous_turns % 2]
    state_count = len(state_turns)
    transition = rng.normal(-20, 3, (state_count + 1, state_count))
    if seed % 2:
        transition[np.r_[state_speakers, 1][:, None] == state_speakers] = -np.inf
    final = rng.normal(0, 2, state_count)
    position = rng.normal(0, 1, (turn_count, state_count))
    return kl.ChainPotentials(state_turns, transition, final, position)


def score_partial_path(potentials, path):
    steps = enumerate(itertools.pairwise((kl.PREFIX_STATE, *path)))
    return sum(
        potentials.transition[previous, state] + potentials.position[depth, state] for depth, (previous, state) in steps
    )


def enumerate_paths(potentials):
    """Return every complete path and its score."""
    state_turns = potentials.state_turns
    turn_count = int(state_turns.max()) + 1
    candidates = itertools.permutations(range(len(state_turns)), turn_count)
    paths = [path for path in candidates if len(set(state_turns[[*path]])) == turn_count]
    scores = [score_partial_path(potentials, path) + potentials.final[path[-1]] for path in paths]
    return np.array(paths), np.array(scores)


@pytest.mark.parametrize("seed", range(30))
def test_lattice_matches_brute_force(seed):
    potentials = sample_potentials(seed)
    paths, scores = enumerate_paths(potentials)
    precedence = np.zeros((paths.shape[1],) * 2)
    state_probs = np.zeros(len(potentials.state_turns))
    for path, probability in zip(paths, np.exp(scores - logsumexp(scores)), strict=True):
        state_probs[path] += probability
        for earlier, later in itertools.combinations(potentials.state_turns[path], 2):
            precedence[earlier, later] += probability
    lattice = kl.Lattice(potentials)
    for marginals in (lattice.marginals, kl.compute_path_marginals(paths, scores, potentials.state_turns)):
        np.testing.assert_allclose(marginals.precedence, precedence, atol=1e-9)
        np.testing.assert_allclose(marginals.state, state_probs, atol=1e-9)
    np.testing.assert_allclose(potentials.score_paths(paths), scores)
    assert lattice.log_partition == pytest.approx(logsumexp(scores))


@pytest.mark.parametrize("seed", range(20))
def test_backward_log_prob_is_the_sum_over_completions(seed):
    potentials = sample_potentials(seed)
    lattice = kl.Lattice(potentials)
    paths, scores = enumerate_paths(potentials)
    paths = paths[np.isfinite(scores)]
    scores = scores[np.isfinite(scores)]
    for depth in range(1, lattice.turn_count + 1):
        partial_paths = np.unique(paths[:, :depth], axis=0)
        totals = [logsumexp(scores[(paths[:, :depth] == path).all(1)]) for path in partial_paths]
        partial_scores = [score_partial_path(potentials, path) for path in partial_paths]
        subsets = lattice.state_bits[partial_paths].sum(1)
        backward = lattice.get_backward_log_prob(depth, subsets, partial_paths[:, -1])
        assert np.ptp(np.subtract(totals, partial_scores) - backward) < 1e-8


@pytest.mark.parametrize(("turn_count", "max_subset_count"), [(18, 48_620), (60, kl.MAX_SUBSETS_PER_SIZE)])
def test_planted_order_is_found_with_and_without_pruning(turn_count, max_subset_count):
    rng = np.random.default_rng(0)
    order = rng.permutation(turn_count)
    transition = rng.normal(-500, 1, (turn_count + 1, turn_count))
    transition[np.r_[kl.PREFIX_STATE, order[:-1]], order] += 12
    position = np.zeros((turn_count, turn_count))
    lattice = kl.Lattice(kl.ChainPotentials(np.arange(turn_count), transition, np.zeros(turn_count), position))
    assert kl.decode_mbr_order(lattice.marginals.precedence) == order.tolist()
    assert max(map(len, lattice._subsets)) == max_subset_count


@pytest.mark.parametrize("seed", range(30))
def test_mbr_order_maximizes_expected_accuracy(seed):
    precedence = kl.Lattice(sample_potentials(seed)).marginals.precedence

    def count_expected_pairs(order):
        return sum(precedence[earlier, later] for earlier, later in itertools.combinations(order, 2))

    best_count = max(map(count_expected_pairs, itertools.permutations(range(len(precedence)))))
    assert count_expected_pairs(kl.decode_mbr_order(precedence)) == pytest.approx(best_count)

"""The pair model and the beam search."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from order_helpers import create_scorer, load_language_model
from test_scorer import compute_plain_log_prob

import kernel_lib as kl

NUMBERS = ["One.", "Two.", "Three.", "Four.", "Five.", "Six.", "Seven.", "Eight."]
END_TOKEN = 99
DEFAULT_CONFIG = kl.SearchConfig()


def make_dialogue(texts, speaker_log_odds, prefix=(0, 1)):
    transcript = kl.Transcript(tuple(texts), speaker_log_odds=tuple(map(float, speaker_log_odds)))
    return kl.Dialogue("d", (None,) * len(texts), tuple(prefix), transcript)


def get_certain_log_odds(speakers):
    return [kl.MAX_SPEAKER_LOG_ODDS if speaker == "A" else -kl.MAX_SPEAKER_LOG_ODDS for speaker in speakers]


class NumberTokenizer:
    """Gives each line one token: 1 to 8 for a turn from NUMBERS, and 0 for any other line."""

    eos_token_id = END_TOKEN

    def __call__(self, texts, **_):
        token_ids = {text: number for number, text in enumerate(NUMBERS, 1)}
        return SimpleNamespace(input_ids=[[token_ids.get(line[3:], 0) for line in text.splitlines()] for text in texts])


class CountingScorer(kl.Scorer):
    """A bigram model that subtracts `penalty` for each token that is not the successor of the previous one."""

    max_text_tokens = 2_048

    def __init__(self, penalty=25):
        self.tokenizer = NumberTokenizer()
        self.penalty = penalty
        self.scored_bigrams = []

    def extend_contexts(self, requests, *_):
        contexts = []
        for context, tokens, is_scored in requests:
            text = [context.last_token, *tokens]
            bigrams = list(itertools.pairwise(text)) if is_scored else []
            self.scored_bigrams += bigrams
            log_prob = context.log_prob - self.penalty * sum(second != first + 1 for first, second in bigrams)
            contexts.append(kl.Context(context.slots, text[-1], log_prob))
        return contexts


def order_by_pairs(dialogue, scorer, config=DEFAULT_CONFIG, position_weights=None):
    return kl.run_pair_model([dialogue], kl.OrderModel(scorer, position_weights), config, kl.Budget(1e6))[0]


def search_order(pair_result, scorer, beam_width=16, config=DEFAULT_CONFIG):
    return kl.run_search([(pair_result, beam_width)], kl.OrderModel(scorer), config, kl.Budget(1e6))[0]


@pytest.fixture
def scorer(byte_lm):
    return create_scorer(*load_language_model(byte_lm))


def test_wide_beam_matches_brute_force_on_plain_passes(scorer, byte_lm):
    config = kl.SearchConfig(prune_threshold=1e9, beam_weight=1)
    plain_model, _ = load_language_model(byte_lm)
    pair_result = order_by_pairs(make_dialogue(NUMBERS[:6], get_certain_log_odds("ABABAB")), scorer, config)
    prediction = search_order(pair_result, scorer, 100, config)

    problem = pair_result.problem
    lines = problem.state_tokens
    for first, second in ((0, 1), (3, 2)):
        expected = compute_plain_log_prob(plain_model, problem.prompt_tokens + lines[first], lines[second])
        assert pair_result.scores.transition[first, second] == pytest.approx(expected, 1e-4)
    paths = np.array(list(itertools.permutations(range(4))))
    scores = []
    for path in paths:
        tokens = [token for state in path for token in lines[state]] + problem.end_tokens
        log_prob = compute_plain_log_prob(plain_model, problem.prompt_tokens, tokens)
        repeat_count = sum(first % 2 == second % 2 for first, second in itertools.pairwise([1, *path]))
        penalty = config.pair_temperature * config.same_speaker_penalty * repeat_count
        scores.append((log_prob - penalty) / config.beam_temperature)
    expected = kl.compute_path_marginals(paths, np.array(scores), np.arange(4))
    np.testing.assert_allclose(prediction.precedence, expected.precedence, atol=1e-3)


def test_clear_alternating_voices_skip_same_speaker_pairs():
    scorer = CountingScorer()
    result = order_by_pairs(make_dialogue(NUMBERS, get_certain_log_odds("ABABABAB")), scorer)
    assert result.prediction.order == tuple(range(8))
    pairs = [(first, second) for first, second in scorer.scored_bigrams if first > 2 and second != END_TOKEN]
    assert len(pairs) == 18
    assert all((first - second) % 2 for first, second in pairs)


@pytest.mark.parametrize("speakers", ["ABAABABA", "ABABBABA", "AABABABA", "BABABABA", "AAAAAAAA"])
def test_text_overrules_alternation(speakers):
    answer = [5, 0, 7, 2, 1, 6, 4, 3]
    shuffled_speakers = tuple(speakers[position] for position in answer)
    texts = [NUMBERS[position] for position in answer]
    dialogue = make_dialogue(texts, get_certain_log_odds(shuffled_speakers), prefix=(1, 4))
    scorer = CountingScorer()
    prediction = search_order(order_by_pairs(dialogue, scorer), scorer)
    assert kl.invert_permutation(prediction.order) == answer
    assert prediction.speakers == shuffled_speakers


def test_text_overrules_ambiguous_voices():
    prediction = order_by_pairs(make_dialogue(NUMBERS, [9, -9, -1, 1, 9, -9, -1, 1]), CountingScorer()).prediction
    assert prediction.order == tuple(range(8))
    assert "".join(prediction.speakers) == "ABABABAB"
    assert prediction.confidence > 0.95


@pytest.mark.parametrize("seed", range(40))
def test_any_voices_and_prefix_give_a_valid_answer(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(4, 9)
    prefix = tuple(rng.permutation(size)[: rng.integers(3)].tolist())
    dialogue = make_dialogue(rng.choice(NUMBERS, size), rng.choice([-30, -5, -1, 0, 1, 5, 30], size), prefix)
    scorer = CountingScorer()
    prediction = search_order(order_by_pairs(dialogue, scorer), scorer, beam_width=3)
    assert kl.is_permutation(list(prediction.order), size)
    assert prediction.order[: len(prefix)] == prefix
    assert 0.5 <= prediction.confidence <= 1


def test_beam_with_low_coverage_has_low_confidence(scorer):
    dialogue = make_dialogue(["Yes."] * 12, get_certain_log_odds("AB" * 6))  # All alternating orders are equivalent.
    pair_result = order_by_pairs(dialogue, scorer)
    prediction = search_order(pair_result, scorer, beam_width=1)
    assert 1 - prediction.confidence > 0.7 * (1 - pair_result.prediction.confidence) > 0


def test_position_prior_breaks_language_model_ties():
    scorer = CountingScorer(penalty=0)
    position_weights = np.zeros(kl.NGRAM_BUCKET_COUNT)
    position_weights[1:9] = -np.arange(8)  # Higher numbers come earlier.
    dialogue = make_dialogue(NUMBERS, get_certain_log_odds("ABABABAB"))
    pair_result = order_by_pairs(dialogue, scorer, position_weights=position_weights)
    for prediction in (pair_result.prediction, search_order(pair_result, scorer, beam_width=2)):
        assert [chunk for chunk in prediction.order if chunk % 2] == [1, 7, 5, 3]


def test_max_pair_tokens_bounds_the_cache_without_changing_scores(scorer):
    class SlotCountingScorer(kl.Scorer):
        slot_count = 0

        def forward_tokens(self, tokens, slots, *arguments):
            self.slot_count = max(self.slot_count, slots.max() + 1)
            return super().forward_tokens(tokens, slots, *arguments)

    dialogue = make_dialogue(NUMBERS, [0] * 8)
    whole_scorer = SlotCountingScorer(scorer.model, scorer.tokenizer, scorer.runtime)
    split_scorer = SlotCountingScorer(scorer.model, scorer.tokenizer, scorer.runtime)
    whole = order_by_pairs(dialogue, whole_scorer, kl.PairConfig(max_pair_tokens=10_000)).scores
    split = order_by_pairs(dialogue, split_scorer, kl.PairConfig(max_pair_tokens=40)).scores
    np.testing.assert_allclose(split.transition, whole.transition, atol=1e-3)
    np.testing.assert_allclose(split.final, whole.final, atol=1e-3)
    assert split_scorer.slot_count < whole_scorer.slot_count / 2


def test_token_limit_scores_only_the_start_of_the_second_line(scorer, byte_lm, unlimited_budget):
    plain_model, _ = load_language_model(byte_lm)
    dialogue = make_dialogue(NUMBERS[:6], get_certain_log_odds("ABABAB"))
    (result,) = kl.run_pair_model([dialogue], kl.OrderModel(scorer), DEFAULT_CONFIG, unlimited_budget, token_limit=5)
    prompt = result.problem.prompt_tokens
    lines = result.problem.state_tokens
    for first, context in ((kl.PREFIX_STATE, prompt), (3, prompt + lines[3])):
        expected = compute_plain_log_prob(plain_model, context, lines[2][:5])
        assert result.scores.transition[first, 2] == pytest.approx(expected, 1e-4)

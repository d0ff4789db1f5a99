import copy

import numpy as np
import pytest
import torch
import transformers
from order_helpers import create_scorer, load_language_model

import kernel_lib as kl

TURNS = [("A", "Hi."), ("B", "Oh, it's you!  Long time…"), ("A", "word " * 40), ("B", "It's 12.50?"), ("B", "")]


def compute_plain_log_prob(model, context_tokens, tokens):
    """Return log P(tokens | context_tokens) from the model's own forward pass."""
    input_ids = torch.tensor([context_tokens + tokens], device=model.device)
    with torch.inference_mode():
        log_probs = model(input_ids).logits[0, len(context_tokens) - 1 : -1].float().log_softmax(1)
    return log_probs[range(len(tokens)), tokens].sum().item()


def check_against_plain_passes(model, tokenizer, tolerance, batch_tokens=40):
    """Score a random tree of texts on the model's device and dtype. Dropped texts make the cache reuse slots."""
    plain_model = copy.deepcopy(model).float()
    scorer = create_scorer(model, tokenizer)
    config = kl.PairConfig(lm_batch_tokens=batch_tokens)
    header, lines = kl.tokenize_dialogue(scorer, TURNS, len(TURNS), config)
    cache = kl.KVCache(scorer)
    budget = kl.Budget(1e6)
    rng = np.random.default_rng(0)
    contexts = scorer.extend_contexts([kl.Request.from_start(header, is_scored=False)], cache, config, budget)
    texts = [[]]
    for _ in range(3):
        extensions = [(rng.integers(len(texts)), lines[rng.integers(len(lines))]) for _ in range(6)]
        requests = [kl.Request(contexts[parent], line) for parent, line in extensions]
        contexts = scorer.extend_contexts(requests, cache, config, budget)
        texts = [texts[parent] + line for parent, line in extensions]
        expected = [compute_plain_log_prob(plain_model, header, text) for text in texts]
        np.testing.assert_allclose([context.log_prob for context in contexts], expected, rtol=tolerance)


@pytest.fixture(scope="module")
def loaded_qwen(random_qwen):
    return load_language_model(random_qwen)


@pytest.fixture
def qwen(loaded_qwen):
    """A new copy of the model, which a Scorer modifies, and the tokenizer."""
    model, tokenizer = loaded_qwen
    return copy.deepcopy(model), tokenizer


@pytest.fixture(scope="module")
def smol_tokenizer(smol_lm):
    return transformers.AutoTokenizer.from_pretrained(smol_lm)


@pytest.fixture
def scorer(qwen):
    return create_scorer(*qwen)


@pytest.mark.parametrize("batch_tokens", [16, 4096])
def test_shared_contexts_match_plain_passes(qwen, batch_tokens):
    check_against_plain_passes(*qwen, 1e-5, batch_tokens)


def test_model_loaded_with_eager_attention_matches_plain_passes(byte_lm):
    model, tokenizer = load_language_model(byte_lm)
    model.set_attn_implementation("eager")
    check_against_plain_passes(model, tokenizer, 1e-5)


def test_half_precision_approximates_plain_passes(byte_lm):
    model, tokenizer = load_language_model(byte_lm)
    check_against_plain_passes(model.bfloat16(), tokenizer, 0.02)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox", "qwen3", "mistral"])
def test_other_architectures_match_plain_passes(tokenizer, family):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3}
    if family != "gpt2":
        shape |= {"intermediate_size": 64, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **shape)
    check_against_plain_passes(transformers.AutoModelForCausalLM.from_config(config).eval(), tokenizer, 1e-5)


@pytest.mark.parametrize("vocabulary", ["qwen", "smol"])
@pytest.mark.parametrize(
    ("prompt_header", "expected_header"),
    [
        ("A conversation between two people.\n", "A conversation between two people.\n"),
        ("Dialogue:", "Dialogue:\n"),
        ("Dialogue: ", "Dialogue:\n"),
        ("Dialogue:\n\n", "Dialogue:\n\n"),
        ("Dialogue\n\n", "Dialogue\n\n"),
    ],
)
def test_header_and_lines_have_the_tokens_of_the_whole_text(
    qwen, smol_tokenizer, vocabulary, prompt_header, expected_header
):
    model, qwen_tokenizer = qwen
    tokenizer = qwen_tokenizer if vocabulary == "qwen" else smol_tokenizer
    turns = [("A", "Hi."), ("B", " Yes\n?  "), ("A", "don\u2019t stop")]
    config = kl.PairConfig(prompt_header=prompt_header)
    header, lines = kl.tokenize_dialogue(create_scorer(model, tokenizer), turns, 3, config)
    expected_lines = ["A: Hi.\n", "B: Yes ?\n", "A: don't stop\n"]
    assert [tokenizer.decode(line, clean_up_tokenization_spaces=False) for line in lines] == expected_lines
    whole_text = expected_header + "".join(expected_lines)
    assert header + [token for line in lines for token in line] == tokenizer(whole_text).input_ids


def test_qwen_line_ends_with_a_merged_newline_token(scorer):
    assert scorer.tokenizer.eos_token_id == 151_643
    (line,) = kl.tokenize_dialogue(scorer, [("A", "Hi.")], 1, kl.PairConfig()).turns
    assert scorer.tokenizer.decode(line[-1]) == ".\n"


def test_special_token_in_a_turn_is_tokenized_as_text(scorer):
    (line,) = kl.tokenize_dialogue(scorer, [("A", "<|endoftext|>")], 1, kl.PairConfig()).turns
    assert scorer.tokenizer.eos_token_id not in line


def test_long_turn_keeps_both_ends(scorer):
    config = kl.PairConfig()
    (line,) = kl.tokenize_dialogue(scorer, [("A", "First " + "and " * 5000 + "last.")], 10, config).turns
    assert len(line) == config.max_turn_tokens
    assert scorer.tokenizer.decode(line[:3] + line[-2:]) == "A: First last.\n"


def test_shared_prefix_is_fed_once_and_logits_are_chunked(scorer, unlimited_budget):
    logit_row_counts = []
    scorer.model.lm_head.register_forward_hook(lambda _, __, logits: logit_row_counts.append(len(logits)))
    arguments = (kl.KVCache(scorer), kl.PairConfig(lm_batch_tokens=64), unlimited_budget)
    (prompt,) = scorer.extend_contexts([kl.Request.from_start(list(range(31)), is_scored=False)], *arguments)
    assert scorer.fed_token_count == 30
    assert logit_row_counts == []
    scorer.extend_contexts([kl.Request(prompt, [1, 2, token, 4]) for token in range(20)], *arguments)
    assert scorer.fed_token_count - 30 == sum(logit_row_counts) == 3 + 20
    assert max(logit_row_counts) < 23


def extend_context(cache, request):
    return cache.scorer.extend_contexts([request], cache, kl.PairConfig(), kl.Budget(1e6))[0]


def test_context_whose_slots_were_reused_is_refused(scorer):
    cache = kl.KVCache(scorer)
    first = extend_context(cache, kl.Request.from_start([1, 2, 3, 4]))
    second = extend_context(cache, kl.Request.from_start([5, 6]))
    with pytest.raises(ValueError, match="stale"):
        extend_context(cache, kl.Request(first, [7]))
    expected = extend_context(kl.KVCache(scorer), kl.Request.from_start([5, 6, 7]))
    assert extend_context(cache, kl.Request(second, [7])).log_prob == pytest.approx(expected.log_prob)


def test_context_with_intact_slots_can_be_continued_again(scorer):
    cache = kl.KVCache(scorer)
    prompt = extend_context(cache, kl.Request.from_start([1, 2, 3, 4]))
    first_branch = extend_context(cache, kl.Request(prompt, [5, 6]))
    extend_context(cache, kl.Request(prompt, [7, 8, 9]))
    with pytest.raises(ValueError, match="stale"):
        extend_context(cache, kl.Request(first_branch, [7]))
    assert extend_context(cache, kl.Request(prompt, [5, 6])).log_prob == pytest.approx(first_branch.log_prob)


def test_context_from_another_cache_is_refused(scorer):
    caches = [kl.KVCache(scorer), kl.KVCache(scorer)]
    context = extend_context(caches[0], kl.Request.from_start([1, 2, 3]))
    extend_context(caches[1], kl.Request.from_start([4, 5, 6]))
    with pytest.raises(ValueError, match="stale"):
        extend_context(caches[1], kl.Request(context, [7]))


def test_cache_of_another_scorer_is_refused(scorer, unlimited_budget):
    cache = kl.KVCache(create_scorer(scorer.model, scorer.tokenizer))
    with pytest.raises(ValueError, match="another Scorer"):
        scorer.extend_contexts([kl.Request.from_start([1, 2])], cache, kl.PairConfig(), unlimited_budget)

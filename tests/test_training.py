import itertools
import math

import numpy as np
import pytest
import torch
import transformers
from order_helpers import create_scorer, load_language_model

import kernel_lib as kl

DIGITS = ["1", "2", "3", "4", "5", "6", "7", "8"]
CONFIG = kl.TrainingConfig(epoch_count=1, adapter_count=1, window_probability=0)


@pytest.fixture
def scorer(byte_lm):
    return create_scorer(*load_language_model(byte_lm))


def make_labeled_dialogue(texts=DIGITS):
    transcript = kl.Transcript.from_labels(texts, ["AB"[index % 2] for index in range(len(texts))])
    return kl.LabeledDialogue(kl.Dialogue("d", (None,) * len(texts), (0, 1), transcript), tuple(range(len(texts))))


def tokenize_texts(scorer, texts):
    return kl.tokenize_true_order(make_labeled_dialogue(texts), scorer, CONFIG)


def make_example(scorer, texts=DIGITS, config=CONFIG, seed=0):
    rng = np.random.default_rng(seed)
    return kl.build_training_example(tokenize_texts(scorer, texts), scorer.tokenizer.eos_token_id, config, rng)


def compute_loss(scorer, examples, config=CONFIG):
    return kl.LoRATrainer(scorer, config, np.random.default_rng(0)).compute_loss([examples])


def train_on_digits(scorer, dialogue_count, config=CONFIG):
    train_set = [make_labeled_dialogue()] * dialogue_count
    recovery = kl.Recovery(kl.Budget(1e6), config)
    return kl.train_adapter(scorer, train_set, 1e6, config, np.random.default_rng(0), recovery)


def check_training_learns(scorer):
    """Check, on the scorer's device and dtype, that an adapter lowers the loss and the base model is unchanged."""
    examples = [make_example(scorer)]
    initial_loss = compute_loss(scorer, examples).item()
    adapter = train_on_digits(scorer, 160)
    assert compute_loss(scorer, examples).item() == initial_loss
    assert compute_loss(kl.merge_updates(scorer, adapter.updates), examples).item() < initial_loss - 0.5


def test_training_lowers_the_loss_without_changing_the_base_model(scorer):
    check_training_learns(scorer)


def test_training_supports_gpt2_conv1d_layers(tokenizer):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=257, n_embd=32, n_layer=2, n_head=4, initializer_range=0.2)
    check_training_learns(create_scorer(transformers.GPT2LMHeadModel(config).eval().requires_grad_(False), tokenizer))


@pytest.fixture
def log_probs():
    return kl.ExampleLogProbs(
        positive=torch.tensor([-10.0, -30.0]),
        negatives=torch.tensor([[-5.0, -7.0], [-2.0, -1000.0]]),
        references=torch.tensor([[-5.0, -7.0], [-4.0, -9.0]]),
    )


def test_language_model_loss_is_the_weighted_negative_log_likelihood(log_probs):
    losses = kl.compute_language_model_loss(log_probs, kl.TrainingConfig(lm_loss_weight=0.5))
    assert losses.tolist() == [5, 15]


def test_contrastive_loss_is_the_cross_entropy_of_the_true_order(log_probs):
    losses = kl.compute_contrastive_loss(log_probs, kl.TrainingConfig(contrastive_temperature=2))
    assert losses.tolist() == pytest.approx([math.log(3), math.log(1 + math.e)])


def test_training_loss_sums_both_objectives_over_examples(log_probs):
    loss = kl.compute_training_loss(log_probs, kl.TrainingConfig(lm_loss_weight=0.5, contrastive_temperature=2))
    assert loss.item() == pytest.approx(20 + math.log(3) + math.log(1 + math.e))


@pytest.mark.parametrize("changes", [{"negative_count": 0}, {"lm_loss_weight": 0}], ids=["likelihood", "contrastive"])
def test_each_objective_trains_alone(scorer, changes):
    config = CONFIG.override(changes | {"dialogues_per_step": 2})
    rng = np.random.default_rng(0)
    dialogue = tokenize_texts(scorer, DIGITS)
    examples = [kl.build_training_example(dialogue, scorer.tokenizer.eos_token_id, config, rng) for _ in range(4)]
    tuned_scorer = kl.merge_updates(scorer, train_on_digits(scorer, 30, config).updates)
    assert compute_loss(tuned_scorer, examples, config).item() < 0.8 * compute_loss(scorer, examples, config).item()


@pytest.mark.parametrize(("row_size", "batch_tokens"), [(1, 32), (2, 512), (4, 512)])
def test_loss_and_gradient_match_plain_passes(byte_lm, row_size, batch_tokens):
    plain_model, _ = load_language_model(byte_lm)
    model, _ = load_language_model(byte_lm)
    scorer = create_scorer(*load_language_model(byte_lm))
    examples = [make_example(scorer, texts) for texts in (DIGITS, ["a", "bb", "c"], "zyxwvut")]
    examples.append(make_example(scorer, DIGITS, CONFIG.override({"window_probability": 1})))
    for trained_model in (plain_model, model):
        trained_model.base_model.requires_grad_(True)

    def compute_log_prob(tokens):
        input_ids = torch.tensor(tokens)
        return plain_model(input_ids[None]).logits[0, :-1].log_softmax(1).gather(1, input_ids[1:, None]).sum()

    expected = 0
    for example in examples:
        odds = sum(
            ((compute_log_prob(negative) - compute_log_prob(reference)) / CONFIG.contrastive_temperature).exp()
            for negative, reference in zip(example.negatives, example.references, strict=True)
        )
        log_likelihood = compute_log_prob(example.positive) - compute_log_prob(example.context)
        expected = expected + odds.log1p() - CONFIG.lm_loss_weight * log_likelihood
    config = CONFIG.override({"lm_batch_tokens": batch_tokens})
    rows = list(itertools.batched(examples, row_size))
    loss = kl.compute_training_loss(kl.score_examples(model, rows, config, scorer.runtime), config)
    assert loss.item() == pytest.approx(expected.item(), 1e-4)
    (loss + expected).backward()
    for actual, reference in zip(model.base_model.parameters(), plain_model.base_model.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, reference.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_packed_row_shows_each_token_exactly_its_own_prefix(seed):
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(2, size=rng.integers(2, 7)).tolist() for _ in range(8)]
    row = kl.pack_sequences(sequences)
    tokens, positions, subtree_ends = row.nodes.T
    predicted = [[] for _ in sequences]
    for index, node, token in row.targets:
        visible = [key for key in range(node + 1) if node < subtree_ends[key]]
        assert positions[visible].tolist() == list(range(len(visible)))
        predicted[index].append([*tokens[visible], token])
    assert predicted == [[sequence[:end] for end in range(2, len(sequence) + 1)] for sequence in sequences]
    assert len(tokens) == len({tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence))})


@pytest.mark.parametrize("seed", range(10))
def test_window_keeps_the_first_two_turns_and_leaves_the_skip_out_of_both_losses(scorer, seed):
    example = make_example(scorer, "abcdefghij", CONFIG.override({"window_probability": 1}), seed)
    texts = "".join(line[3] for line in scorer.tokenizer.decode(example.positive[:-1]).splitlines()[1:])
    assert texts[:2] == "ab" and "defghij".endswith(texts[2:]) and len(texts) >= 6
    assert scorer.tokenizer.decode(example.context).endswith(f": {texts[2]}\n")
    assert all(sequence[: len(example.context)] == example.context for sequence in example.sequences)


def test_reference_is_the_true_order_of_the_tokens_of_its_negative(scorer):
    example = make_example(scorer)
    assert example.positive[-1] == scorer.tokenizer.eos_token_id
    assert len(example.negatives) == CONFIG.negative_count
    for negative, reference in zip(example.negatives, example.references, strict=True):
        assert negative != reference == example.positive[: len(negative)]
        assert sorted(negative) == sorted(reference)


@pytest.mark.parametrize("line_count", range(6, 24))
def test_negative_order_keeps_the_prefix_the_alternation_and_the_last_line(line_count):
    rng = np.random.default_rng(line_count)
    for _ in range(30):
        order = kl.sample_negative_order(line_count, rng)
        assert sorted(order) == list(range(len(order))) != order
        assert order[:2] == [0, 1]
        assert order[-1] == len(order) - 1
        assert len(order) <= line_count
        assert all(line % 2 == position % 2 for position, line in enumerate(order))


def test_micro_batches_respect_the_token_limit_for_long_dialogues(scorer):
    sizes = [(200, 62), (200, 4), (1, 62), *[(1, 6)] * 9]
    examples = [make_example(scorer, ["word " * word_count] * turn_count) for word_count, turn_count in sizes]
    micro_batches = kl.pack_micro_batches(examples, 1_000)
    assert 1 < len(micro_batches) < len(examples)
    assert sorted(example for rows in micro_batches for row in rows for example in row) == sorted(examples)
    for rows in micro_batches:
        row_lengths = [len(kl.pack_sequences([s for example in row for s in example.sequences]).nodes) for row in rows]
        assert len(rows) * max(row_lengths) <= 1_000


def test_position_prior_is_the_ridge_solution(scorer):
    dialogues = [tokenize_texts(scorer, ["Hi", "Hi", "How?", word, "So", "Bye"]) for word in ("Fine", "Well", "Ill")]
    turn_buckets = [kl.hash_ngrams(tokens) for dialogue in dialogues for tokens in dialogue.turns[2:]]
    features = np.zeros((len(turn_buckets), kl.NGRAM_BUCKET_COUNT))
    for row, buckets in zip(features, turn_buckets, strict=True):
        row[buckets] = len(buckets) ** -0.5
    gram = features @ features.T + CONFIG.position_ridge_penalty * np.eye(len(features))
    expected = features.T @ np.linalg.solve(gram, np.tile(np.linspace(-0.5, 0.5, 4), 3))
    np.testing.assert_allclose(kl.fit_position_prior(dialogues, CONFIG), expected, atol=1e-5)


def test_merged_adapter_matches_the_lora_hooks(scorer):
    torch.manual_seed(0)
    trainer = kl.LoRATrainer(scorer, CONFIG, np.random.default_rng(0))
    torch.nn.init.normal_(trainer.lora.parameter, std=0.02)
    examples = [make_example(scorer)]
    with torch.no_grad():
        merged = kl.merge_updates(scorer, trainer.lora.compute_updates(torch.float32))
    merged_loss = pytest.approx(compute_loss(merged, examples).item(), 1e-4)
    assert trainer.compute_loss([examples]).item() == merged_loss
    assert compute_loss(scorer, examples).item() != merged_loss


def test_average_of_updates_is_weighted_by_their_steps():
    updates = [{"layer": (torch.randn(5, 2), torch.randn(2, 4))} for _ in range(2)]
    first, second = (update["layer"][0] @ update["layer"][1] for update in updates)
    down, up = kl.average_updates(updates, [30, 10])["layer"]
    torch.testing.assert_close(down @ up, 0.75 * first + 0.25 * second)


@pytest.mark.parametrize(("seconds", "expected_adapters"), [(3, 1), (14, 1), (20, 2), (36, 3), (1000, 4)])
def test_time_is_spent_on_epochs_and_then_on_further_adapters(scorer, clock, seconds, expected_adapters):
    def advance_clock(*_):
        clock.now += 1

    scorer.model.base_model.register_forward_pre_hook(advance_clock)
    config = CONFIG.override({"epoch_count": 3, "adapter_count": 4, "dialogues_per_step": 1})  # 12 s per adapter.
    budget = kl.Budget(1e6, clock=clock)
    with budget.charge_stage("training"):
        train_set = [make_labeled_dialogue()] * 4
        adapter = kl.train_adapter(
            scorer, train_set, seconds, config, np.random.default_rng(0), kl.Recovery(budget, config)
        )
    assert len(adapter.updates["layers.0.mlp.up_proj"][1]) == expected_adapters * config.lora_rank
    assert budget.elapsed_seconds == min(seconds, 12 * expected_adapters)


def inject_io_errors(scorer, should_fail):
    """Raise OSError in forward pass i if `should_fail(i)`. Return the counter of forward passes."""
    pass_indices = itertools.count()

    def raise_if_selected(*_):
        if should_fail(next(pass_indices)):
            raise OSError("injected")

    scorer.model.base_model.register_forward_pre_hook(raise_if_selected)
    return pass_indices


def test_non_consecutive_failed_steps_do_not_stop_training(scorer):
    pass_indices = inject_io_errors(scorer, lambda index: index % 3 < 2)  # Every other step fails, as does its retry.
    adapter = train_on_digits(scorer, 12, CONFIG.override({"dialogues_per_step": 1}))
    assert next(pass_indices) == 6 * 2 + 6
    _, up = adapter.updates["layers.0.mlp.up_proj"]
    assert up.any()


def test_consecutive_failed_steps_stop_training(scorer):
    pass_indices = inject_io_errors(scorer, lambda _: True)
    with pytest.raises(kl.RetriesExhaustedError, match="injected"):
        train_on_digits(scorer, 12, kl.TrainingConfig(dialogues_per_step=1, max_failed_steps=3))
    assert next(pass_indices) == 3 * 2


def test_failure_of_a_later_adapter_keeps_the_earlier_ones(scorer):
    inject_io_errors(scorer, lambda index: index >= 8)
    adapter = train_on_digits(scorer, 4, CONFIG.override({"dialogues_per_step": 1, "adapter_count": 3}))
    assert len(adapter.updates["layers.0.mlp.up_proj"][1]) == 2 * CONFIG.lora_rank


def test_gradients_that_always_overflow_float16_are_computed_in_float32(scorer):
    def overflow_gradient(_module, _inputs, output):
        output.register_hook(lambda gradient: gradient * (torch.inf if gradient.dtype == torch.float16 else 1))

    scorer.runtime.dtype = torch.float16
    scorer.model.model.norm.register_forward_hook(overflow_gradient)
    adapter = train_on_digits(scorer, 12, CONFIG.override({"dialogues_per_step": 1}))
    assert adapter.updates["layers.0.mlp.up_proj"][1].any()


def test_brier_score_is_the_squared_probability_of_wrong_pairs():
    dialogue = kl.Dialogue("d", (None,) * 4, prefix=(1, 2))
    prediction = kl.Prediction("pairs", (1, 2, 0, 3), 0.0, np.array([[0, 0.75], [0.25, 0]]))
    for true_order, wrong_probability in [((1, 2, 0, 3), 0.25), ((1, 2, 3, 0), 0.75)]:
        score = kl.compute_brier_score(prediction, kl.LabeledDialogue(dialogue, true_order))
        assert score == pytest.approx(wrong_probability**2 / 6)

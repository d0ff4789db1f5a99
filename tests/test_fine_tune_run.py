import gc
import re
import shutil
import weakref

import pytest
import torch
from conftest import read_json, write_json
from order_helpers import HookedModels, get_outcomes, get_scorer, run_all_stages, write_counting_split
from torch.optim.optimizer import register_optimizer_step_post_hook

import kernel_lib as kl


@pytest.fixture
def make_run(tmp_path, byte_lm):
    """Return a function that creates runs on dialogues that count to seven."""
    test_split = write_counting_split(tmp_path / "test", range(3))
    train_split = write_counting_split(tmp_path / "train", range(10, 38))

    def make_run(split=test_split, config=None, **options):
        defaults = {"train_dir": train_split, "lm_model": byte_lm, "output": tmp_path / "out.json"}
        config = {"validation_size": 4, "epoch_count": 1, "adapter_count": 1, "window_probability": 0} | (config or {})
        return kl.OrderRun(split, config=config, device="cpu", dtype="float32", **defaults | options)

    return make_run


@pytest.fixture
def untuned_run(make_run):
    return run_all_stages(make_run(train_dir=None))


def test_fine_tune_improves_the_score_and_is_deterministic(make_run, untuned_run):
    run = run_all_stages(make_run())
    assert "Fitted weights" in run.recovery.warnings[0]
    untuned_scores, tuned_scores = run.trial
    assert len(tuned_scores) == 4
    assert tuned_scores.mean() < untuned_scores.mean()
    assert run.report() > untuned_run.report() + 5
    outcomes = get_outcomes(run)
    assert get_outcomes(run_all_stages(make_run())) == outcomes
    assert get_outcomes(run_all_stages(run)) == outcomes  # A rerun starts from the base model again.


def test_fine_tune_after_configure_matches_a_new_run(make_run):
    run = run_all_stages(make_run(config={"dialogues_per_step": 1}))
    assert run.models.adapter.ensemble_weights.tuned > 0
    default_outcomes = get_outcomes(run)
    run.configure(learning_rate=1e-3)
    run.fine_tune()
    run.search()
    new_run = run_all_stages(make_run(config={"dialogues_per_step": 1, "learning_rate": 1e-3}))
    assert get_outcomes(run) == get_outcomes(new_run) != default_outcomes
    assert run.recovery.warnings == new_run.recovery.warnings


def test_fine_tune_before_pair_scores_names_the_missing_call(make_run):
    with pytest.raises(kl.StageOrderError, match=r"fine_tune\(\) requires .* Call order_by_pairs\(\) first"):
        make_run().fine_tune()


def test_fine_tune_names_the_required_dialogue_count(make_run):
    run = run_all_stages(make_run(config={"validation_size": 15}))
    assert "at least 30 labeled dialogues" in run.recovery.warnings[0]
    assert "contains 28" in run.recovery.warnings[0]
    assert run.trial is None


@pytest.mark.parametrize("learning_rate", [0.1, 1e-7], ids=["diverging", "too small"])
def test_failed_training_is_no_worse_than_untuned(make_run, tmp_path, tokenizer, learning_rate):
    # Divergence harms only a model that can already count, so the base model here is a tuned one.
    pretraining = run_all_stages(make_run(config={"dialogues_per_step": 1, "position_prior_weight": 0}))
    get_scorer(pretraining).members[-1].model.save_pretrained(tmp_path / "counting_lm")
    tokenizer.save_pretrained(tmp_path / "counting_lm")
    config = {"learning_rate": learning_rate, "position_prior_weight": 0}
    run = run_all_stages(make_run(lm_model=tmp_path / "counting_lm", config=config))
    untuned_run = run_all_stages(make_run(train_dir=None, lm_model=tmp_path / "counting_lm", config=config))
    assert run.models.adapter.ensemble_weights.untuned > 0.9
    assert run.report() >= untuned_run.report() > 90


def test_skipped_fine_tuning_names_a_budget_that_trains_and_can_be_forced(make_run, clock, byte_lm):
    def advance_clock(token_ids):
        clock.now += 0.01 * len(token_ids) * (5 if torch.is_grad_enabled() else 1)

    def run_with_budget(seconds, config=None):
        models = HookedModels(byte_lm, advance_clock)
        return run_all_stages(make_run(config=config, budget=kl.Budget(seconds, clock=clock), models=models), None)

    skipped_run = run_with_budget(45)
    assert skipped_run.trial is None
    suggested_seconds = int(re.search(r"BUDGET_S of about (\d+)", skipped_run.recovery.warnings[0])[1])
    assert suggested_seconds < 150
    assert run_with_budget(suggested_seconds).trial is not None
    assert run_with_budget(45, {"min_train_size": 8}).trial is not None


@pytest.mark.parametrize("fault", ["NaN loss", "NaN weights", "out of memory", "programming error"])
def test_persistent_training_fault_keeps_the_untuned_answers(make_run, untuned_run, clock, fault):
    def corrupt_activations(_module, _inputs, output):
        if not torch.is_grad_enabled() or fault == "NaN weights":
            return output
        if fault == "NaN loss":
            return output * torch.nan
        raise torch.OutOfMemoryError("CUDA out of memory") if fault == "out of memory" else ZeroDivisionError

    def corrupt_weights(optimizer, *_):
        optimizer.param_groups[0]["params"][0].data.fill_(torch.nan)

    run = make_run(budget=kl.Budget(600, clock=clock, start_time=clock.now if fault == "programming error" else None))
    get_scorer(run).model.model.norm.register_forward_hook(corrupt_activations)
    with register_optimizer_step_post_hook(corrupt_weights):
        run_all_stages(run)
    assert "Fine-tuning stopped early" in run.recovery.warnings[-1]
    assert get_outcomes(run) == get_outcomes(untuned_run)


def raise_in_training(errors):
    """Return a forward hook that raises each of `errors` once, in passes that compute gradients."""

    def raise_next_error(_token_ids):
        if torch.is_grad_enabled() and errors:
            raise errors.pop()

    return raise_next_error


def test_programming_error_in_attended_training_is_raised(make_run, byte_lm):
    with pytest.raises(NameError):
        run_all_stages(make_run(models=HookedModels(byte_lm, raise_in_training([NameError]))))


@pytest.mark.parametrize(
    ("errors", "expected_warnings"),
    [
        ([FloatingPointError], ["Fitted weights"]),
        ([torch.OutOfMemoryError], ["Retrying with smaller batches", "Fitted weights"]),
        ([FloatingPointError, FloatingPointError], ["step of fine-tuning is skipped", "Fitted weights"]),
    ],
)
def test_transient_training_fault_costs_at_most_one_step(make_run, byte_lm, errors, expected_warnings):
    run = run_all_stages(make_run(models=HookedModels(byte_lm, raise_in_training(list(errors)))))
    assert run.recovery.error_counts.total() == len(errors)
    for warning, expected in zip(run.recovery.warnings, expected_warnings, strict=True):
        assert expected in warning


def test_test_labels_are_never_trained_on(make_run, tmp_path, byte_lm):
    train_split = write_counting_split(tmp_path / "shared", range(8))
    copied_split = shutil.copytree(train_split, tmp_path / "copy")
    for test_split, expected_warning in [(train_split, "is the test split"), (copied_split, "No fine-tuning")]:
        models = HookedModels(byte_lm, raise_in_training([AssertionError("trained on the test split")]))
        run = run_all_stages(make_run(test_split, train_dir=train_split, models=models))
        assert expected_warning in run.recovery.warnings[0]


@pytest.mark.parametrize("training_cost_ratio", [3, 12])
def test_every_dialogue_is_searched_within_any_budget(make_run, clock, tmp_path, byte_lm, training_cost_ratio):
    def advance_clock(token_ids):
        clock.now += 0.01 * len(token_ids) * (training_cost_ratio if torch.is_grad_enabled() else 1)

    split = write_counting_split(tmp_path / "larger", range(12), title="Try")
    config = {"max_backward_tokens": 1}  # One row per pass, so that a pass is a small part of the budget.
    has_trained = []
    for seconds in (90, 200, 300, 600):
        budget = kl.Budget(seconds, clock=clock)
        run_all_stages(make_run(split, config, budget=budget, models=HookedModels(byte_lm, advance_clock)))
        assert budget.elapsed_seconds < seconds
        has_trained.append("fine-tuning" in budget.sum_spans())
    assert has_trained == sorted(has_trained)
    assert set(has_trained) == {False, True}


@pytest.mark.parametrize("epoch_seconds", [24, 38], ids=["H200 slice", "T4"])
def test_planner_spends_the_budget_of_a_gpu(make_run, clock, tmp_path, byte_lm, epoch_seconds):
    """The splits are a fiftieth of the contest's. The clock is slowed to give its projected time for an epoch."""
    tokens_per_epoch = 24 * 135

    def advance_clock(token_ids):
        clock.now += epoch_seconds / tokens_per_epoch * len(token_ids) * (1 if torch.is_grad_enabled() else 0.4)

    budget = kl.Budget(600, clock=clock)
    config = {name: getattr(kl.OrderConfig, name) for name in ("epoch_count", "adapter_count", "window_probability")}
    split = write_counting_split(tmp_path / "two", range(2))
    run_all_stages(make_run(split, config, budget=budget, models=HookedModels(byte_lm, advance_clock)))
    assert 0.8 * 600 < budget.elapsed_seconds < 0.95 * 600


def test_spoken_training_split_is_transcribed_for_a_text_test_split(make_run, tmp_path, spoken_split, whisper_tiny):
    train_split = shutil.copytree(spoken_split, tmp_path / "spoken")
    write_json(train_split / "answers.json", dict(list(read_json(spoken_split / "answers.json").items())[:2]))
    options = {"train_dir": train_split, "config": {"validation_size": 1}}
    run = run_all_stages(make_run(asr_model=whisper_tiny, **options))
    assert "Fitted weights" in run.recovery.warnings[-1]
    run = run_all_stages(make_run(asr_model="nowhere", **options))
    assert "without training data" in run.recovery.warnings[0]


def test_saved_weights_give_the_same_answers_without_training(make_run, tmp_path, untuned_run):
    trained_run = run_all_stages(make_run(save_weights=tmp_path / "adapter.safetensors"))
    loaded_run = run_all_stages(make_run(load_weights=tmp_path / "adapter.safetensors"))
    assert "fine-tuning" not in loaded_run.budget.sum_spans()
    assert get_outcomes(loaded_run) == get_outcomes(trained_run) != get_outcomes(untuned_run)


def test_dropped_run_frees_the_base_and_tuned_models_without_garbage_collection(make_run):
    run = make_run()
    references = [weakref.ref(get_scorer(run).model.lm_head.weight.untyped_storage())]
    gc.disable()
    try:
        run_all_stages(run)
        assert run.models.adapter
        references.append(weakref.ref(get_scorer(run).members[-1].model.lm_head.weight.untyped_storage()))
        assert references[1]() is not None
        del run
        assert [reference() is None for reference in references] == [True, True]
    finally:
        gc.enable()

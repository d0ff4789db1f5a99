"""ShazamRun from pickles to CSV, with small towers."""

import functools
import gc
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import kernel_lib as kl
from tools import make_shazam_data
from tools.score import score_items

SMALL_CONFIG = {"hidden_dim": 64, "embedding_dim": 16, "batch_size": 128, "max_steps": 100, "max_rounds": 1}
SMALL_CONFIG |= {"member_count": 3, "neighbor_count": 16}
# For tests that do not depend on the towers' accuracy.
TINY_CONFIG = {"max_steps": 30, "member_count": 1, "max_neighbor_iterations": 2, "sinkhorn_iterations": 5}
# One member then beats ridge without neighbors.
STRONG_TOWERS_CONFIG = TINY_CONFIG | {"max_steps": 100, "learning_rate": 0.01, "hidden_dim": 128, "embedding_dim": 32}
STRONG_TOWERS_CONFIG |= {"initial_temperature": 0.2, "input_dropout": 0, "hidden_dropout": 0}


@functools.cache
def simulate_clips():
    audio, video, sources = make_shazam_data.simulate(4000, rng := np.random.default_rng(0))
    return (audio[:, :96], video[:, :160], sources), pickle.dumps(rng)


def write_simulated_data(directory, pair_count=2000, sample_count=100):
    """Write what the `embeddings` fixture writes, but simulate it only once per process."""
    clips, rng_state = simulate_clips()
    make_shazam_data.write_contest_files(directory, clips, pair_count, sample_count, pickle.loads(rng_state))
    return directory


def create_run(directory, config=None, **options):
    defaults = {"output": directory / "out.csv", "device": "cpu", "dtype": "float32"}
    config = SMALL_CONFIG | (config or {})
    return kl.ShazamRun(directory / "train.pkl", directory / "test.pkl", config=config, **defaults | options)


def run_all_stages(run):
    run.train()
    run.self_train()
    return run


def get_accuracy(run):
    return score_items(run.output.with_name("truth.npz"), run.output).mean()


def get_methods(run):
    return [entry.method for entry in run.history]


def edit_pickle(path, change):
    """Apply `change`, which modifies the content in place or returns a replacement."""
    content = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps(change(content) or content))


def truncate_record(record, audio_count, video_count):
    counts = zip(kl.EMBEDDING_KEYS, (audio_count, video_count), strict=True)
    return record | {key: record[key][:count] for key, count in counts}


def simulate_step_latency(clock, seconds):
    return register_optimizer_step_post_hook(lambda *_: setattr(clock, "now", clock.now + seconds))


@pytest.fixture
def data_directory(tmp_path):
    return write_simulated_data(tmp_path / "data")


@pytest.fixture
def make_run(data_directory):
    return functools.partial(create_run, data_directory)


def test_each_stage_improves_accuracy_and_confidence_is_calibrated(make_run):
    run = make_run()
    ridge_accuracy = get_accuracy(run)
    run.train()
    trained_accuracy = get_accuracy(run)
    assert [len(losses) for losses in run.curves] == [100] * 3
    assert (kl.assign_matches(run.similarity(-1)) == run.matches[-1]).mean() > 0.2
    run.self_train()
    assert 10 < ridge_accuracy < trained_accuracy < get_accuracy(run) - 2
    assert 100 * np.mean(run.confidence) == pytest.approx(get_accuracy(run), abs=10)  # Fitted on only 200 pairs.
    assert not run.recovery.warnings


def test_output_is_determined_by_seed(make_run):
    outputs = []
    for seed in (1, 1, 2):
        run = run_all_stages(make_run(TINY_CONFIG, seed=seed))
        assert (run.last_method, run.recovery.warnings) == ("self-training", [])
        assert run.answer.candidate.model.ensemble
        outputs.append(run.output.read_text())
    assert outputs[0] == outputs[1] != outputs[2]


def test_sample_is_independent_of_others_without_learn_from_test(make_run, data_directory):
    full_run = run_all_stages(make_run(TINY_CONFIG, learn_from_test="false"))
    assert full_run.last_method == "ensemble + neighbours"
    edit_pickle(data_directory / "test.pkl", lambda samples: samples[:3])
    partial_run = run_all_stages(make_run(TINY_CONFIG, learn_from_test=False))
    np.testing.assert_array_equal(partial_run.matches, full_run.matches[:3])


def test_fold_towers_never_score_a_sample_that_they_trained_on(make_run):
    """With random pseudo-labels, towers that had seen a sample would score them above its other matches."""
    run = make_run(STRONG_TOWERS_CONFIG | {"mixup": 0, "max_steps": 300, "min_steps": 300, "fold_count": 2})
    dataset = replace(run.dataset, train_audio=run.dataset.train_audio[:2], train_video=run.dataset.train_video[:2])
    rng = np.random.default_rng(0)
    labels = [torch.eye(20)[np.argsort(rng.random(batch.audio.shape[:2]))] for batch in dataset.batches]
    context = kl.MatchingContext(run.config, run.runtime, run.recovery)
    current = replace(run.answer.candidate, probabilities=tuple(labels))
    cosines = kl.cross_fit(current, 1e6, rng, dataset, context)[0][1]
    assert abs(cosines[labels[1] == 1].mean() - cosines.mean()) < 0.1 * cosines.std()

    folds = [torch.arange(len(batch.audio)) % 2 for batch in dataset.batches]
    task = kl.create_fold_task(current, folds, 2, dataset, run.config)
    member = kl.train_towers(task, 1e6, rng, run.config, run.runtime, run.budget)[0].towers.get_member(0)
    (batch,) = dataset.test_batches
    seen_cosines = kl.compute_tower_cosines(member, batch.audio[1::2], batch.video[1::2], run.runtime, run.budget)[
        ..., 0
    ]
    assert seen_cosines[labels[1][1::2] == 1].mean() - seen_cosines.mean() > seen_cosines.std()


def test_held_out_pairs_are_neighbors_of_test_samples_only(make_run):
    run = make_run()
    context = kl.MatchingContext(run.config, run.runtime, run.recovery)
    model = kl.fit_neighbor_model(run.answer.candidate.model, run.dataset, context)
    held_out = run.dataset.held_out
    assert kl.compute_labeled_evidence(held_out, model, context).nearest_cosines.mean() < 0.9
    as_test_samples = replace(held_out, sample_indices=tuple(range(len(held_out.audio))))
    assert kl.compute_labeled_evidence(as_test_samples, model, context).nearest_cosines.min() > 0.999


def test_joint_neighbors_exclude_own_sample(make_run):
    run = make_run()
    context = kl.MatchingContext(run.config, run.runtime, run.recovery)
    model = kl.fit_neighbor_model(run.answer.candidate.model, run.dataset, context)
    rows = torch.cat([neighborhood.rows for neighborhood in kl.find_joint_neighborhoods(model, run.dataset, context)])
    neighbor_samples = (rows - len(run.dataset.train_audio)) // 20
    assert (neighbor_samples >= 0).any()
    assert (neighbor_samples != torch.arange(len(rows))[:, None, None]).all()


def test_self_training_stops_at_convergence(make_run):
    config = TINY_CONFIG | {"max_rounds": 50, "convergence_tolerance": 0.9, "rejection_standard_errors": 1000}
    run = run_all_stages(make_run(config))
    assert [entry.round for entry in run.history if entry.method == "self-training"] == [0, 1]


@pytest.mark.parametrize(("seconds", "method"), [(1, "ridge"), (12, "self-training"), (60, "self-training")])
def test_run_ends_within_budget(make_run, clock, seconds, method):
    config = {"max_steps": 50, "max_neighbor_iterations": 1}
    with simulate_step_latency(clock, 0.2):
        run = run_all_stages(make_run(config, budget=kl.Budget(seconds, clock=clock)))
    assert run.last_method == method
    assert run.budget.elapsed_seconds < seconds
    assert get_accuracy(run) > 10


def test_self_training_shrinks_round_to_fit_remaining_time(make_run, clock):
    # A training takes 10 s, and after the first one less than that is left.
    config = TINY_CONFIG | {"rejection_standard_errors": 1000, "member_time_fraction": 0.6}
    with simulate_step_latency(clock, 1 / 3):
        run = run_all_stages(make_run(config, budget=kl.Budget(25, clock=clock)))
    assert run.history[-1].round == 1
    assert 17 < run.budget.elapsed_seconds < 25 - run.budget.margin_seconds


@pytest.mark.parametrize(
    ("learn_from_test", "expected"), [(True, ["ridge", "self-training"]), (False, ["ridge", "ridge + neighbours"])]
)
def test_short_budget_is_spent_on_one_search_for_neighbors(make_run, learn_from_test, expected):
    config = {"neighbor_reserve_factor": 1e12, "max_neighbor_iterations": 1}
    run = run_all_stages(make_run(config, learn_from_test=learn_from_test))
    assert get_methods(run) == expected
    assert "No towers are trained" in run.recovery.warnings[0]


def test_picture_never_takes_the_time_that_is_reserved_for_self_training(make_run):
    drawn = []
    run = make_run({"neighbor_reserve_factor": 1e12, "max_neighbor_iterations": 1})
    run.train()
    run.show(drawn.append, "before")
    run.self_train()
    run.show(drawn.append, "after")
    assert drawn == ["after"]


def test_pause_does_not_inflate_planned_member_time(make_run, clock):
    step_seconds = iter([0.01] * 2 + [150] + [0.01] * 1000)
    run = make_run(TINY_CONFIG | {"member_count": 3}, budget=kl.Budget(600, clock=clock))
    with register_optimizer_step_post_hook(lambda *_: setattr(clock, "now", clock.now + next(step_seconds))):
        run.train()
    assert [len(losses) for losses in run.curves] == [30] * 3


def test_infinite_budget_equals_large_budget(make_run):
    runs = [run_all_stages(make_run(TINY_CONFIG, budget=seconds)) for seconds in (1e6, np.inf)]
    assert runs[0].last_method == "self-training"
    assert runs[0].history == runs[1].history


def test_rejected_candidates_change_neither_output_nor_weights(make_run, tmp_path, capsys):
    # The prior holds all the weight on the untrained towers.
    run = make_run(TINY_CONFIG | {"max_steps": 2, "prior_weight_std": 1e-3}, save_weights=tmp_path / "weights")
    ridge_output = run.output.read_text()
    run.train()
    assert "ensemble: worse on held-out pairs" in capsys.readouterr().out
    assert (len(run.curves), get_methods(run), run.output.read_text()) == (1, ["ridge"], ridge_output)
    assert not (tmp_path / "weights").exists()


def test_untrained_towers_do_not_harm_the_ridge_answer(make_run):
    run = make_run(TINY_CONFIG | {"max_steps": 2})
    ridge_accuracy = get_accuracy(run)
    run.train()
    assert get_accuracy(run) > ridge_accuracy


def test_stages_after_configure_equal_fresh_run(make_run):
    changes = {"mixup": 0.1, "ridge_penalty": 5, "held_out_fraction": 0.2, "neighbor_count": 4}
    run = run_all_stages(make_run(TINY_CONFIG))
    first_history = run.history
    run.configure(**changes)
    rerun_output = run_all_stages(run).output.read_text()
    fresh_run = run_all_stages(make_run(TINY_CONFIG | changes))
    assert first_history != run.history == fresh_run.history
    assert rerun_output == fresh_run.output.read_text()


def test_repeated_stage_restarts_from_previous_stage(make_run, capsys):
    run = make_run(STRONG_TOWERS_CONFIG)
    run.train()
    trained = (run.history, run.output.read_text())
    run.configure(max_steps=20)
    run.self_train()
    self_trained = (run.history, run.output.read_text())
    assert self_trained != trained
    run.self_train()
    assert (run.history, run.output.read_text()) == self_trained
    capsys.readouterr()
    run.configure(max_steps=100)
    run.train()
    assert "worse" not in capsys.readouterr().out
    assert (run.history, run.output.read_text()) == trained


def test_repeated_train_without_time_keeps_answer(make_run, clock):
    run = run_all_stages(make_run(TINY_CONFIG, budget=kl.Budget(60, clock=clock, start_time=clock())))
    output = run.output.read_text()
    clock.now += 60
    run_all_stages(run)
    assert (run.last_method, run.output.read_text()) == ("self-training", output)


def test_self_train_before_train_raises_stage_order_error(make_run):
    with pytest.raises(kl.StageOrderError, match=r"Call train\(\) first"):
        make_run().self_train()


def test_dropped_run_frees_tensors_without_garbage_collector(make_run):
    make_run(TINY_CONFIG | {"max_steps": 1}).train()  # torch's lazy imports keep the frames of their first caller.
    gc.disable()
    try:
        run = run_all_stages(make_run(TINY_CONFIG, validate=True))
        run.validate()
        parameter = run.answer.candidate.model.ensemble.towers.logit_scale
        references = [weakref.ref(value) for value in (run, run.dataset.train_audio, run.pairs.audio, parameter)]
        del run, parameter
        assert [reference() is None for reference in references] == [True] * 4
    finally:
        gc.enable()


def test_run_without_output_writes_no_file(make_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = make_run(output=None, budget=60)
    run.report()
    assert "The answer is from: ridge" in capsys.readouterr().out
    assert (len(run.matches), list(tmp_path.rglob("*.csv"))) == (100, [])


def test_invalid_rows_and_samples_do_not_affect_others(make_run, data_directory):
    clean_accuracy = get_accuracy(run_all_stages(make_run(TINY_CONFIG)))

    def corrupt_pairs(pairs):
        pairs["audio_embeddings"][:, 0] = 3.3
        pairs["video_embeddings"][:5] = np.nan
        pairs["video_embeddings"][10:20] = pairs["video_embeddings"][20]
        pairs["video_embeddings"][30] = np.finfo(np.float32).max

    def corrupt_samples(samples):
        samples[0]["audio_embeddings"][3] = np.inf
        samples[1]["video_embeddings"][4] = 0
        samples[2]["video_embeddings"][5] = samples[2]["video_embeddings"][6]
        samples[3]["audio_embeddings"] = None
        samples[4]["audio_embeddings"][0, 1] = 1e30

    edit_pickle(data_directory / "train.pkl", corrupt_pairs)
    edit_pickle(data_directory / "test.pkl", corrupt_samples)
    run = run_all_stages(make_run(TINY_CONFIG))
    assert all(sorted(matches) == list(range(20)) for matches in run.matches)
    assert get_accuracy(run) > clean_accuracy - 6
    assert [warning.split()[1] for warning in run.recovery.warnings] == ["training", "training", "0", "1", "3", "4"]
    assert run.matches[3].tolist() == list(range(20))


def test_sample_of_another_size_does_not_affect_others(make_run, data_directory):
    def append_other_sizes(samples):
        large_sample = {key: np.vstack([sample[key] for sample in samples[:4]]) for key in kl.EMBEDDING_KEYS}
        return [*samples, large_sample | {"sample_id": "large"}, truncate_record(samples[0], 3, 3) | {"sample_id": "3"}]

    uniform_run = make_run()
    edit_pickle(data_directory / "test.pkl", append_other_sizes)
    mixed_run = make_run()
    np.testing.assert_array_equal(mixed_run.matches[:100], uniform_run.matches)
    np.testing.assert_allclose(mixed_run.confidence[:100], uniform_run.confidence, atol=1e-5)
    assert [len(matches) for matches in mixed_run.matches[100:]] == [80, 3]


def test_few_pairs_and_rectangular_samples(make_run, data_directory):
    sizes = [(1, 1), (7, 7), (3, 5), (5, 3)]
    edit_pickle(data_directory / "train.pkl", lambda pairs: truncate_record(pairs, 9, 9))
    edit_pickle(data_directory / "test.pkl", lambda old: [truncate_record(old[i], *sizes[i]) for i in range(4)])
    run = run_all_stages(make_run(validate=True))
    assert run.last_method == "self-training"
    for matches, (audio_count, video_count) in zip(run.matches, sizes, strict=True):
        assert (len(matches), len(set(matches))) == (audio_count, min(audio_count, video_count))
        assert matches.max() < video_count
    assert run.confidence[0] == pytest.approx([1], abs=1e-3)
    assert run.validate() == {}
    assert "No validation" in run.recovery.warnings[-1]


def test_setup_error_leaves_output_unchanged(make_run, data_directory):
    (data_directory / "out.csv").write_text("earlier")
    invalid_options = {
        "VALIDATE": {"validate": "maybe"},
        "an input": {"output": data_directory / "test.pkl"},
        "Use one of hidden_dim": {"config": {"hiden_dim": 8}},
        "dtype": {"dtype": "int8"},
    }
    for message, options in invalid_options.items():
        with pytest.raises(kl.SetupError, match=message):
            make_run(**options)
    (data_directory / "train.pkl").unlink()
    with pytest.raises(kl.SetupError, match=r"train\.pkl"):
        make_run()
    assert (data_directory / "out.csv").read_text() == "earlier"


def test_validate_reports_every_method_and_leaves_output_unchanged(make_run, capsys):
    run = make_run(TINY_CONFIG | {"member_count": 2, "rejection_standard_errors": 1000}, validate=True)
    ridge_output = run.output.read_text()
    assert run.analyze() is None
    accuracies = run.validate()
    methods = ["ridge", "neighbour prototypes", "ensemble", "ensemble + neighbours", "self-training"]
    assert list(accuracies) == methods
    assert accuracies["self-training"][1].mean() > accuracies["ridge"][1].mean() > 0.1
    assert {values.shape for values in accuracies.values()} == {(2, 20)}
    assert "unseen, Hungarian" in capsys.readouterr().out
    assert run.output.read_text() == ridge_output
    assert list(run.budget.sum_spans()) == ["set-up", "ridge", "validation"]

    analysis = run.analyze()
    np.testing.assert_allclose(analysis.is_correct.mean(1), accuracies["self-training"][1])
    assert analysis.is_seen.mean(1).tolist() == [1] * 10 + [0] * 10
    assert f"Unseen videos: {accuracies['self-training'][1, 10:].mean():.1%} right" in analysis.format_summary()
    bins = analysis.get_reliability()
    assert sum(count * accuracy for count, _, accuracy in bins) == pytest.approx(analysis.is_correct.sum())
    assert bins[0].accuracy < bins[-1].accuracy
    (mistake,) = analysis.get_confident_mistakes(1)
    assert mistake.audio_row != mistake.matched_row
    assert mistake.confidence == analysis.confidence[~analysis.is_correct].max()

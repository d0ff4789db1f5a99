"""The tensor functions and the planner of Video Shazam, each against a direct computation."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.flop_counter import FlopCounterMode

import kernel_lib as kl

CONFIG = kl.ShazamConfig()
SMALL_CONFIG = kl.ShazamConfig(hidden_dim=8, embedding_dim=4)
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def search(queries, keys, excluded_rows, config=CONFIG, batch_scale=1.0):
    index = kl.build_cell_index(keys, config, kl.Budget(math.inf))
    runtime = kl.Runtime(CPU, keys.dtype, batch_scale)
    return kl.find_neighbors(index, queries, excluded_rows, config, runtime, kl.Budget(math.inf))


@pytest.mark.parametrize("seed", range(20))
def test_assign_matches_agrees_with_brute_force(seed):
    size = 1 + seed % 6
    scores = np.random.default_rng(seed).normal(size=(size, size))
    expected = max(itertools.permutations(range(size)), key=lambda matches: scores[range(size), matches].sum())
    assert tuple(kl.assign_matches(scores)) == expected


def test_sinkhorn_rows_and_columns_sum_to_one():
    probabilities = kl.apply_sinkhorn(torch.randn(3, 6, 6), CONFIG).exp()
    for axis in (1, 2):
        torch.testing.assert_close(probabilities.sum(axis), torch.ones(3, 6), atol=1e-3, rtol=0)


def test_info_nce_loss_agrees_with_its_definition():
    audio, video = F.normalize(torch.randn(2, 5, 3), dim=2)
    odds = (4 * audio @ video.T).exp()
    expected = -(odds.diag() / odds.sum(0)).log().mean() - (odds.diag() / odds.sum(1)).log().mean()
    torch.testing.assert_close(
        kl.compute_info_nce_loss(audio[None], video[None], torch.tensor([4.0]), torch.float32)[0], expected
    )


def test_find_neighbors_in_blocks_agrees_with_full_matrix():
    keys = torch.randn(5000, 8)  # More than one block, and more than one cell.
    cosines, rows = search(keys, keys, torch.arange(5000)[:, None])
    all_cosines = (F.normalize(keys) @ F.normalize(keys).T).fill_diagonal_(-2)
    torch.testing.assert_close(cosines, all_cosines.topk(CONFIG.neighbor_count).values)
    torch.testing.assert_close(cosines, all_cosines.gather(1, rows))


@pytest.mark.parametrize("seed", range(8))
def test_find_neighbors_is_exact_when_all_cells_are_probed(seed):
    config = kl.ShazamConfig(cell_size=np.random.default_rng(seed).integers(13, 60))
    keys = torch.randn(200, 5)
    queries = torch.randn(70, 5)
    excluded_rows = torch.randint(200, (70, seed))
    cosines, rows = search(queries, keys, excluded_rows, config, batch_scale=1 / 32)
    all_cosines = (F.normalize(queries) @ F.normalize(keys).T).scatter(1, excluded_rows, -2)
    torch.testing.assert_close(cosines, all_cosines.topk(config.neighbor_count).values)
    torch.testing.assert_close(cosines, all_cosines.gather(1, rows))


def test_find_neighbors_has_bounded_cost_per_query_and_finds_near_duplicates():
    config = kl.ShazamConfig(cell_size=128, probe_count=4)
    flops_per_query = []
    for key_count in (1000, 10_000):
        keys = torch.randn(key_count // 2, 32).repeat_interleave(2, 0) + 0.2 * torch.randn(key_count, 32)
        with FlopCounterMode(display=False) as counter:
            _, rows = search(keys, keys, torch.arange(key_count)[:, None], config)
        flops_per_query.append(counter.get_total_flops() / key_count)
        assert (rows[:, 0] == torch.arange(key_count) ^ 1).float().mean() > 0.95
    assert flops_per_query[1] < 2.5 * flops_per_query[0]  # An exhaustive search would cost 10 times as much.


def test_find_neighbors_is_finite_for_zero_row_in_float16():
    keys = torch.randn(30, 8).half()
    keys[3] = 0
    assert search(keys, keys, torch.arange(30)[:, None])[0].isfinite().all()


def test_neighbor_features_agree_with_loop():
    audio = torch.randn(2, 3, 5)
    paired_audio = torch.randn(9, 5)
    cosines = torch.rand(2, 3, 4)
    rows = torch.randint(9, (2, 3, 4))
    features = kl.compute_neighbor_features(audio, paired_audio, cosines, rows, CONFIG)
    for sample, audio_index, video_index in itertools.product(range(2), range(3), range(3)):
        similarities = paired_audio[rows[sample, video_index]] @ audio[sample, audio_index]
        odds = ((cosines[sample, video_index] - CONFIG.same_source_cosine) / CONFIG.video_temperature).exp()
        mean = odds @ similarities / (1 + odds.sum())
        density = (1 + odds @ (similarities / CONFIG.audio_temperature).exp()) / (1 + odds.sum())
        expected = torch.stack([mean, CONFIG.audio_temperature * density.log()])
        torch.testing.assert_close(features[sample, audio_index, video_index], expected, atol=1e-4, rtol=1e-4)


def test_source_projection_amplifies_axis_shared_within_source():
    audio = torch.randn(2000, 6)
    audio[1::2, 0] = audio[::2, 0] + 0.1 * torch.randn(1000)
    gains = kl.fit_source_projection(audio, torch.arange(2000) ^ 1, kl.PrincipalAxes.fit(audio), CONFIG).norm(dim=1)
    assert gains[0] > 10 * gains[1:].max()


def test_platt_scaling_recovers_true_probabilities():
    expected = torch.rand(20_000)
    underconfident = (expected.logit() / 2 - 0.5).sigmoid()
    calibration = kl.fit_platt_scaling(underconfident, torch.rand(20_000) < expected, CONFIG)
    assert (kl.apply_platt_scaling(underconfident, calibration).sigmoid() - expected).abs().max() < 0.02


def test_calibration_counts_tied_scores_as_chance():
    calibration = kl.fit_calibration(torch.zeros(50, 20, 20), torch.full((50, 20, 20), 0.05), CONFIG)
    assert kl.apply_platt_scaling(torch.tensor(0.05), calibration).sigmoid() == pytest.approx(0.05, abs=0.02)


@pytest.mark.parametrize("transpose", [False, True])
def test_confidence_is_capped_for_identical_clips(transpose):
    probabilities = torch.tensor([[[0.45, 0.45, 0.1], [0.4, 0.4, 0.2], [0.15, 0.15, 0.7]]])
    probabilities = probabilities.mT if transpose else probabilities
    confidence = kl.compute_confidence(probabilities, torch.arange(3)[None], torch.tensor([1.0, 9.0]))
    assert confidence[0].tolist() == pytest.approx([0.5, 0.5, 1], abs=1e-3)


def create_task(member_count=1):
    return kl.TrainingTask(
        torch.randn(32, 4), torch.randn(32, 5), [torch.arange(32)] * member_count, [0.5] * member_count
    )


def test_stacked_members_agree_with_separate_networks():
    towers = kl.Towers.initialize(3, (4, 5), SMALL_CONFIG, torch.Generator())
    clips = torch.randn(3, 7, 5)
    for index, embeddings in enumerate(towers.embed(kl.VIDEO, clips)):
        hidden = F.gelu(F.linear(clips[index], *(tensor[index] for tensor in towers.input_layers[kl.VIDEO])))
        expected = F.normalize(F.linear(hidden, *(tensor[index] for tensor in towers.output_layers[kl.VIDEO])))
        torch.testing.assert_close(embeddings, expected)
        torch.testing.assert_close(towers.get_member(index).embed(kl.VIDEO, clips[index, None])[0], expected)


def test_each_member_trains_on_its_own_rows_only(unlimited_budget):
    task = create_task(2)._replace(member_rows=[torch.arange(16), torch.arange(16, 32)])
    other_task = task._replace(audio=torch.cat([task.audio[:16], -task.audio[16:]]))
    arguments = (100, np.random.default_rng(0), SMALL_CONFIG, kl.Runtime(CPU, torch.float32), unlimited_budget)
    losses, other_losses = (kl.train_towers(each, *arguments)[0].losses for each in (task, other_task))
    assert (losses == other_losses).all(1).tolist() == [True, False]


def test_member_weights_favor_the_member_that_matches_held_out_pairs():
    cosines = 0.2 * torch.randn(50, 20, 20, 3)
    cosines[..., 1] += 0.5 * torch.eye(20)
    weights = kl.fit_member_weights(cosines, CONFIG)
    assert weights[1] > 0.85 and weights.sum() == pytest.approx(1)
    torch.testing.assert_close(kl.fit_member_weights(cosines[:0], CONFIG), torch.full((3,), 1 / 3))


def test_fusion_of_two_equal_cosines_never_inverts_them():
    cosines = 0.1 * torch.randn(2, 20, 20) - 0.1 * torch.eye(20)
    assert kl.fit_fusion_weights(torch.stack([cosines, cosines], dim=3), CONFIG).sum() > 0


def test_ridge_agrees_with_textbook_cca():
    rng = np.random.default_rng(0)
    audio = rng.normal(size=(500, 4)).astype(np.float32)
    video = (audio @ rng.normal(size=(4, 6)) + 2 * rng.normal(size=(500, 6))).astype(np.float32)
    config = CONFIG.override({"ridge_penalty": 1e-6})
    dataset = kl.build_dataset(kl.Embeddings(audio, video), [], 0, config, kl.Runtime(CPU, torch.float32))
    audio_axes, video_axes = kl.fit_ridge(dataset, config, kl.Budget()).model.ridge_projections
    bases = [torch.linalg.qr(clips).Q for clips in (dataset.train_audio, dataset.train_video)]
    expected = torch.linalg.svdvals(bases[0].T @ bases[1]).flip(0)
    actual = F.cosine_similarity(dataset.train_audio @ audio_axes, dataset.train_video @ video_axes, dim=0)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_held_out_rows_include_whole_sources():
    rng = np.random.default_rng(0)
    sources = rng.integers(400, size=2000)
    video = torch.from_numpy(rng.normal(size=(400, 64))[sources] + 0.1 * rng.normal(size=(2000, 64))).float()
    rows = kl.select_held_out_rows(video, 200, rng, CONFIG)
    assert len(set(rows)) == 200
    is_unseen = ~np.isin(sources[rows], np.delete(sources, rows))
    assert is_unseen.mean() == pytest.approx(CONFIG.unseen_fraction, abs=0.03)


def test_train_towers_compresses_schedule_to_time_limit(clock):
    learning_rates = []

    def record_step(optimizer, *_):
        clock.now += 1
        learning_rates.append(optimizer.param_groups[0]["lr"])

    config = SMALL_CONFIG.override({"min_steps": 1000})
    budget = kl.Budget(600, clock=clock)
    task = create_task()
    with register_optimizer_step_post_hook(record_step), budget.charge_stage("training"):
        trained, _ = kl.train_towers(
            task, 100, np.random.default_rng(0), config, kl.Runtime(CPU, torch.float32), budget
        )
    assert len(learning_rates) == trained.member_seconds == 100
    assert max(learning_rates) > 0.9 * config.learning_rate
    assert learning_rates[-1] < 0.02 * config.learning_rate


def test_train_towers_is_repeatable_and_follows_batch_scale(unlimited_budget):
    config = SMALL_CONFIG.override({"max_steps": 3, "batch_size": 16})
    task = create_task()
    rng = np.random.default_rng(0)

    def train(batch_scale):
        runtime = kl.Runtime(CPU, torch.float32, batch_scale)
        return kl.train_towers(task, 100, rng, config, runtime, unlimited_budget)[0].losses.tolist()

    assert train(1) == train(1) == train(8) != train(0.5)


@pytest.mark.parametrize(
    ("available_seconds", "is_self_training_planned", "expected"),
    [(10, True, (1, 10)), (50, True, (1, 30)), (200, True, (2, 80)), (160, False, (5, 160)), (1e6, True, (6, 4e5))],
)
def test_member_count_follows_the_time_that_self_training_leaves(available_seconds, is_self_training_planned, expected):
    config = CONFIG.override({"member_time_fraction": 0.4})
    assert kl.plan_members(available_seconds, 30, is_self_training_planned, config) == expected


@pytest.mark.parametrize(("available_seconds", "expected"), [(-1, 0), (14, 0), (16, 6), (100, 90)])
def test_towers_get_only_the_time_that_the_neighbors_leave(available_seconds, expected):
    config = CONFIG.override({"neighbor_reserve_factor": 5})
    assert kl.plan_tower_seconds(available_seconds, 2, config) == expected


@pytest.mark.parametrize(("time_fraction", "expected_width"), [(0, 256), (0.25, 512), (0.5, 1024), (9, 1024)])
def test_member_with_little_time_is_narrower_and_less_regularized(time_fraction, expected_width):
    scaled = kl.scale_down_towers(time_fraction, CONFIG)
    assert scaled.hidden_dim == expected_width
    assert scaled.max_input_noise == CONFIG.max_input_noise * expected_width / 1024
    assert (scaled == CONFIG) == (expected_width == 1024)


@pytest.mark.parametrize(("available_seconds", "expected"), [(-1, 1), (5, 5), (10, 10), (35, 35), (1e9, 128)])
def test_search_is_exact_only_if_time_allows(available_seconds, expected):
    assert kl.plan_probe_count(available_seconds, 2, CONFIG.override({"neighbor_reserve_factor": 5})) == expected


def test_round_is_planned_with_less_time_than_full_training():
    assert kl.plan_round_seconds(400, 160, CONFIG) == 360
    assert kl.plan_round_seconds(20, 160, CONFIG) is None
    assert kl.plan_round_seconds(-1, 0, CONFIG) is None


def test_validation_split_withholds_whole_sources_and_repeats_no_clip(unlimited_budget):
    rng = np.random.default_rng(0)
    true_sources = rng.integers(400, size=2000)
    video = (rng.normal(size=(400, 64))[true_sources] + 0.1 * rng.normal(size=(2000, 64))).astype(np.float32)
    sources = kl.label_sources(video, CONFIG, kl.Runtime(CPU, torch.float32), unlimited_budget)
    train, seen, unseen = kl.split_for_validation(sources, 20, rng, CONFIG)
    rows = np.r_[train, seen.ravel(), unseen.ravel()]
    assert len(set(rows)) == len(rows)
    assert len(seen) == 10
    assert len(unseen) >= 9
    assert not np.isin(true_sources[unseen], true_sources[train]).any()
    assert np.isin(true_sources[seen], true_sources[train]).mean() > 0.9


def test_label_sources_when_last_clip_is_no_other_clips_neighbor(unlimited_budget):
    video = np.repeat(np.eye(3, dtype=np.float32), [40, 40, 1], axis=0)
    video[-1] = [1, 0, 0.2]  # Near the first 40, each of which has 16 nearer neighbors.
    sources = kl.label_sources(
        video, CONFIG.override({"neighbor_count": 16}), kl.Runtime(CPU, torch.float32), unlimited_budget
    )
    assert sources.tolist() == [0] * 40 + [1] * 40 + [0]


def test_validation_accuracies_ignore_video_offsets():
    scores = 2 * torch.eye(20) + torch.randn(30, 20, 20)
    accuracies = kl.compute_accuracies(scores, np.arange(20))
    np.testing.assert_array_equal(kl.compute_accuracies(scores + 5 * torch.randn(30, 1, 20), np.arange(20)), accuracies)
    assert 0.3 < accuracies[0].mean() < accuracies[1].mean()

"""OrderRun.analyze, and the choice of the worked example."""

from dataclasses import replace
from pathlib import Path

import pytest
from conftest import read_json, write_json
from order_helpers import run_all_stages, write_counting_split

import kernel_lib as kl


@pytest.fixture
def split(tmp_path):
    return write_counting_split(tmp_path / "test", range(4))


@pytest.fixture
def make_run(split, byte_lm):
    return lambda **options: kl.OrderRun(split, lm_model=byte_lm, output=None, device="cpu", dtype="float32", **options)


def test_scores_and_lost_points_add_up(make_run, split):
    run = make_run()
    true_answers = read_json(split / "answers.json")
    expected = {"the prefix": kl.score_answers(run.answers, true_answers)}
    run.order_by_pairs()
    expected["pair scores"] = kl.score_answers(run.answers, true_answers)
    assert run.analyze().lost_points["time"] == pytest.approx(100 - expected["pair scores"])
    run.search()
    analysis = run.analyze()
    expected["the search"] = run.report()
    assert analysis.stage_scores == pytest.approx(expected)
    assert sum(analysis.lost_points.values()) == pytest.approx(100 - expected["the search"])
    assert analysis.lost_points["time"] == 0
    scores = [item.score for item in analysis.dialogues]
    assert scores == sorted(scores)
    assert f"{expected['the search']:.2f}" in analysis.format_summary()


def test_missed_order_that_the_model_prefers_is_a_search_error(make_run, split):
    exhaustive = {"min_beam_width": 720, "max_beam_width": 720, "prune_threshold": 1e9}
    exhaustive_run = run_all_stages(make_run(config=exhaustive))
    assert {item.cause for item in exhaustive_run.analyze().dialogues} == {"model"}

    best_orders = {result.id: result.prediction.best_order for result in exhaustive_run.dialogues}
    write_json(split / "answers.json", {key: kl.invert_permutation(order) for key, order in best_orders.items()})
    greedy_run = run_all_stages(make_run(config={"min_beam_width": 1, "max_beam_width": 1, "expansion_factor": 1}))
    missed = [item for item in greedy_run.analyze().dialogues if item.dialogue.prediction.best_order != item.truth]
    assert {item.cause for item in missed if item.score < 100} == {"search"}


def test_voices_that_do_not_alternate_are_a_speaker_error():
    heard = kl.Dialogue("d", (Path("a.wav"),) * 4, (0, 1), kl.Transcript(tuple("abcd"), tuple("ABBA")))
    result = kl.DialogueResult(heard, kl.predict_prefix_first(heard))
    assert kl.has_wrong_speakers(result, [0, 1, 2, 3])
    assert not kl.has_wrong_speakers(result, [0, 1, 3, 2])
    assert not kl.has_wrong_speakers(replace(result, dialogue=replace(heard, audio=(None,) * 4)), [0, 1, 2, 3])


def test_dialogue_without_a_true_answer_is_left_out(make_run, split):
    run = run_all_stages(make_run())
    write_json(split / "answers.json", {"0": read_json(split / "answers.json")["0"], "1": [1, 0], "9": [0, 1]})
    assert [item.dialogue.id for item in run.analyze().dialogues] == ["0"]
    (split / "answers.json").unlink()
    assert run.analyze() is None


def test_example_is_the_chosen_training_dialogue(make_run, tmp_path):
    run = make_run(train_dir=write_counting_split(tmp_path / "train", range(10, 13)))
    run.order_by_pairs()
    assert run.example().dialogue.id == "10"
    assert run.example(12).prompt.endswith("A: Game 12.\nB: One\n")
    assert run.example("7") is None
    assert "no labeled dialogue 7. Its first ids: 10, 11, 12" in run.recovery.warnings[-1]

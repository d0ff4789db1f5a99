"""OrderRun on text splits, without fine-tuning."""

import errno
import gc
import io
import re
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import read_json, write_json
from order_helpers import HookedModels, get_outcomes, get_scorer, get_stages, run_all_stages, write_counting_split

import kernel_lib as kl
from tools import make_split


@pytest.fixture
def make_run(tmp_path, text_split, byte_lm):
    def make_run(split=text_split, **options):
        defaults = {"lm_model": byte_lm, "output": tmp_path / "out.json", "device": "cpu", "dtype": "float32"}
        return kl.OrderRun(split, **defaults | options)

    return make_run


class SimulatedLatency:
    """A forward hook that advances the fake clock by `token_seconds` per token, and once by each of `pauses`."""

    def __init__(self, clock):
        self.clock = clock
        self.token_seconds = 0.002
        self.pauses = []

    def __call__(self, token_ids):
        self.clock.now += self.token_seconds * len(token_ids) + (self.pauses.pop(0) if self.pauses else 0)


@pytest.fixture
def latency(clock):
    return SimulatedLatency(clock)


@pytest.fixture
def make_timed_run(make_run, byte_lm, clock, latency):
    def make_timed_run(seconds, **options):
        return make_run(models=HookedModels(byte_lm, latency), budget=kl.Budget(seconds, clock=clock), **options)

    return make_timed_run


def get_confidences(run):
    return [result.confidence for result in run.dialogues]


def test_prefix_first_answer_is_written_before_any_model_loads(make_run, text_split, byte_lm, tmp_path):
    outputs_at_load = []

    class RecordingModels(kl.OrderModels):
        def load_model(self, *arguments):
            outputs_at_load.append(read_json(tmp_path / "out.json"))
            return super().load_model(*arguments)

    make_run(models=RecordingModels(lm_model=byte_lm))
    (answers,) = outputs_at_load
    for dialogue_id, prefix in read_json(text_split / "prefix.json").items():
        assert [answers[dialogue_id][chunk] for chunk in prefix] == [0, 1]


def test_constructor_replaces_an_earlier_output(make_run, tmp_path):
    (tmp_path / "out.json").write_text("earlier")
    assert make_run().answers == read_json(tmp_path / "out.json")


def test_answers_are_deterministic_and_independent_of_other_dialogues(make_run, text_split):
    answers = run_all_stages(make_run()).answers
    assert run_all_stages(make_run()).answers == answers
    dialogue_id = max(answers)
    for name in ("prefix.json", "transcripts.json"):
        write_json(text_split / name, {dialogue_id: read_json(text_split / name)[dialogue_id]})
    assert run_all_stages(make_run()).answers == {dialogue_id: answers[dialogue_id]}


def test_run_accepts_a_number_as_budget_and_needs_no_output_file(make_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = set(tmp_path.rglob("*"))
    run = make_run(budget=60, output=None)
    assert run.budget.seconds == 60
    assert run.budget.remaining_seconds < 54
    run.order_by_pairs()
    assert set(get_stages(run)) == {"pairs"}
    assert run.report() > 0
    assert set(tmp_path.rglob("*")) == paths


def test_search_before_pair_scores_names_the_missing_call(make_run):
    run = make_run()
    with pytest.raises(kl.StageOrderError, match=r"search\(\) requires .* Call order_by_pairs\(\) first"):
        run.search()
    run_all_stages(run)


def test_repeated_pair_stage_keeps_the_searched_answers(make_run):
    run = run_all_stages(make_run())
    outcomes = get_outcomes(run)
    run.order_by_pairs()
    assert get_outcomes(run) == outcomes


@pytest.fixture
def short_split(tmp_path):
    return write_counting_split(tmp_path / "short", range(2))


@pytest.mark.parametrize("changes", [{"prompt_header": "Dialogue: "}, {"pair_temperature": 5}, {"max_turn_tokens": 4}])
def test_pair_stage_after_configure_matches_a_new_run(make_run, short_split, changes):
    run = make_run(short_split)
    run.order_by_pairs()
    default_confidences = get_confidences(run)
    run.search()
    run.configure(**changes)
    run.order_by_pairs()
    assert read_json(run.output) == run.answers
    new_run = make_run(short_split, config=changes)
    new_run.order_by_pairs()
    assert set(get_stages(run)) == {"pairs"}
    assert get_outcomes(run) == get_outcomes(new_run)
    assert get_confidences(run) != pytest.approx(default_confidences)


@pytest.mark.parametrize("changes", [{"prompt_header": "Dialogue:\n\n"}, {"max_beam_width": 1}, {"beam_weight": 0.2}])
def test_search_after_configure_matches_a_new_run(make_run, short_split, changes):
    run = run_all_stages(make_run(short_split))
    default_confidences = get_confidences(run)
    run.configure(**changes)
    run.search()
    assert get_outcomes(run) == get_outcomes(run_all_stages(make_run(short_split, config=changes)))
    assert get_confidences(run) != pytest.approx(default_confidences)


def test_configure_refuses_a_misspelt_field_and_changes_nothing(make_run):
    run = make_run(config="lora_rank=4")
    with pytest.raises(kl.SetupError, match="beam_widht"):
        run.configure(lora_rank=8, beam_widht=2)
    assert run.config == kl.OrderConfig(lora_rank=4)


def test_report_totals_the_time_of_repeated_stages(make_timed_run, clock, capsys):
    start_time = clock.now
    run = run_all_stages(make_timed_run(600))
    first_pair_seconds = run.budget.sum_spans()["pair scores"]
    run.order_by_pairs()
    run.report()
    table = dict(re.findall(r"^(pair scores|search|in all) +([\d.]+) s", capsys.readouterr().out, re.MULTILINE))
    assert float(table["pair scores"]) == pytest.approx(2 * first_pair_seconds, abs=0.06)
    assert float(table["search"]) > 1
    assert float(table["in all"]) == pytest.approx(clock.now - start_time, abs=0.06)


@pytest.fixture
def disabled_gc():
    gc.disable()
    yield
    gc.enable()


def test_report_frees_the_model_and_a_later_stage_reloads_it(make_run, short_split, disabled_gc):
    run = run_all_stages(make_run(short_split))
    outcomes = get_outcomes(run)
    weight_reference = weakref.ref(get_scorer(run).model.lm_head.weight)
    run.report()
    assert weight_reference() is None
    run.configure(max_beam_width=1)
    run.search()
    assert set(get_stages(run)) == {"search"}
    assert get_outcomes(run) != outcomes


@pytest.mark.parametrize("is_unattended", [False, True])
def test_dropped_run_frees_the_model_without_garbage_collection(
    make_run, short_split, clock, disabled_gc, is_unattended
):
    budget = kl.Budget(600, clock=clock, start_time=clock.now if is_unattended else None)
    run = run_all_stages(make_run(short_split, budget=budget))
    references = [weakref.ref(weight) for weight in get_scorer(run).model.parameters()]
    results = run.dialogues
    del run
    assert sum(reference() is not None for reference in references) == 0
    assert results[0].stage == "search"


def test_every_budget_is_met_and_pair_scores_come_first(make_timed_run):
    observed_stage_sets = set()
    for seconds in (1, 8, 11, 20, 30, 600):
        run = run_all_stages(make_timed_run(seconds), expected_stage=None)
        assert run.budget.elapsed_seconds < seconds
        assert not {"prefix", "search"} <= set(get_stages(run))
        observed_stage_sets.add(frozenset(get_stages(run)))
    assert {frozenset(stages) for stages in (["prefix"], ["prefix", "pairs"], ["search"])} <= observed_stage_sets


def test_beams_narrow_so_that_every_dialogue_is_searched(make_timed_run):
    warning = "The beams are narrowed to fit the time."
    run = run_all_stages(make_timed_run(600))
    assert warning not in run.recovery.warnings
    full_seconds = run.budget.sum_spans()
    for fraction in (0.5, 0.6, 0.7):
        work_seconds = full_seconds["pair scores"] + fraction * full_seconds["search"]
        run = run_all_stages(make_timed_run((work_seconds + 3) / 0.95))  # The margin is 3 s plus 5%.
        assert warning in run.recovery.warnings
        assert run.budget.sum_spans()["search"] < fraction * full_seconds["search"]


def test_sudden_slowdown_ends_in_time_with_the_pair_answers(make_timed_run, latency):
    run = make_timed_run(60)
    run.order_by_pairs()
    latency.token_seconds *= 10
    run.search()
    assert run.budget.elapsed_seconds < 60
    assert "pairs" in get_stages(run)
    assert "prefix" not in get_stages(run)


@pytest.mark.parametrize("stage_name", ["order_by_pairs", "search"])
@pytest.mark.parametrize("pass_index", [0, 4])
def test_one_pause_does_not_end_a_stage(make_timed_run, latency, stage_name, pass_index):
    run = make_timed_run(600)
    for name in ("order_by_pairs", "search"):
        if name == stage_name:
            latency.pauses = [0] * pass_index + [400]
        getattr(run, name)()
    assert 400 < run.budget.elapsed_seconds < 600
    assert set(get_stages(run)) == {"search"}


def test_nan_is_retried_in_float32(make_run):
    run = make_run(dtype="float16")
    model = get_scorer(run).model
    model.model.norm.register_forward_hook(lambda _, __, output: output * torch.nan if output.itemsize == 2 else output)
    run_all_stages(run)
    assert model.dtype == torch.float32
    assert "Retrying in float32" in run.recovery.warnings[0]


def test_out_of_memory_is_retried_in_smaller_batches(make_run, byte_lm):
    def limit_memory(token_ids):
        if len(token_ids) > 200:
            raise torch.OutOfMemoryError("CUDA out of memory")

    run = run_all_stages(make_run(models=HookedModels(byte_lm, limit_memory)))
    assert "Retrying with smaller batches" in run.recovery.warnings[0]


@pytest.fixture
def failing_models(text_split, byte_lm, tokenizer):
    """Models that raise ZeroDivisionError on the third dialogue of `text_split`."""
    transcripts = read_json(text_split / "transcripts.json")
    transcripts[kl.read_split(text_split)[2].id][0]["text"] = "@"
    write_json(text_split / "transcripts.json", transcripts)

    def divide_by_zero_on_marker(token_ids):
        if tokenizer.convert_tokens_to_ids("@") in token_ids:
            raise ZeroDivisionError("injected")

    return HookedModels(byte_lm, divide_by_zero_on_marker)


def test_unattended_run_isolates_and_reports_a_failing_dialogue(make_run, failing_models, clock, capsys):
    run = make_run(models=failing_models, budget=kl.Budget(600, clock=clock, start_time=clock.now))
    assert get_stages(run_all_stages(run, expected_stage=None)) == ["search", "search", "prefix", "search"]
    run.report()
    report = capsys.readouterr().out
    assert f"Dialogue {run.dialogues[2].id}: processing failed (ZeroDivisionError: injected)" in report
    assert report.count("in divide_by_zero_on_marker") == 1


def test_attended_run_raises_a_programming_error_and_keeps_its_output(make_run, failing_models):
    run = make_run(models=failing_models)
    with pytest.raises(ZeroDivisionError, match="injected"):
        run.order_by_pairs()
    assert read_json(run.output) == run.answers


def inject_failed_writes(monkeypatch, failure_count):
    """Make the next `failure_count` writes stop halfway. Return the list of the errors that are not yet raised."""
    errors = [OSError(errno.ENOSPC, "No space left on device") for _ in range(failure_count)]
    write_bytes = Path.write_bytes

    def write_or_fail(path, content):
        if errors:
            write_bytes(path, content[: len(content) // 2])
            raise errors.pop()
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_or_fail)
    return errors


@pytest.mark.parametrize("failure_count", [1, 2, 4])
def test_failed_writes_do_not_end_a_stage(make_run, short_split, monkeypatch, failure_count):
    run = make_run(short_split)
    pending_errors = inject_failed_writes(monkeypatch, failure_count)
    run.order_by_pairs()
    assert not pending_errors
    assert set(get_stages(run)) == {"pairs"}
    assert read_json(run.output) == run.answers


def test_persistent_write_failure_keeps_the_earlier_output_and_is_reported(make_run, short_split, monkeypatch, capsys):
    run = make_run(short_split)
    first_answers = run.answers
    inject_failed_writes(monkeypatch, 100)
    run.order_by_pairs()
    run.report()
    assert read_json(run.output) == first_answers != run.answers
    assert "out.json could not be written" in capsys.readouterr().out


def test_cp1252_stdout_escapes_other_characters(make_run, tmp_path, monkeypatch):
    split = write_counting_split(tmp_path / "split", ["\u4f60"])
    (split / "prefix.json").unlink()
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", stdout)
    assert run_all_stages(make_run(split, output=tmp_path / "\u597d.json")).report() is not None
    printed = stdout.buffer.getvalue().decode("cp1252")
    assert r"\u597d.json" in printed
    assert r"Dialogue \u4f60: it has no prefix" in printed


def test_tiny_long_and_oversized_dialogues_get_valid_answers(make_run, tmp_path):
    sizes = (0, 1, 2, 3, 22, kl.MAX_TURNS + 1)
    split = tmp_path / "sizes"
    split.mkdir()
    turns = [{"text": str(index), "speaker": "AB"[index % 2]} for index in range(max(sizes))]
    write_json(split / "transcripts.json", {size: turns[:size] for size in sizes})
    write_json(split / "prefix.json", {size: [0, 1][:size] for size in sizes})
    run = run_all_stages(make_run(split), expected_stage=None)
    assert tuple(map(len, run.answers.values())) == sizes
    assert get_stages(run)[-2:] == ["search", "prefix"]
    assert "limit" in run.dialogues[-1].problems[0]


def test_setup_errors_name_the_cause_and_leave_the_output_unchanged(make_run, tmp_path, text_split, whisper_tiny):
    (tmp_path / "out.json").write_text("earlier")
    truth = read_json(text_split / "answers.json")
    for options, expected_message in [
        ({"split": tmp_path / "nowhere"}, "nowhere"),
        ({"lm_model": "models/qwen-typo"}, "qwen-typo"),
        ({"lm_model": whisper_tiny}, "wrong kind"),
        ({"output": text_split / "answers.json"}, "true answers"),
        ({"output": tmp_path}, "Cannot write"),
        ({"seed": "x"}, "SEED"),
        ({"budget": -1}, "BUDGET_S"),
        ({"config": "beam_widht=2"}, "beam_widht"),
        ({"dtype": "float8"}, "dtype"),
    ]:
        with pytest.raises(kl.SetupError, match=expected_message):
            make_run(**options)
    assert (tmp_path / "out.json").read_text() == "earlier"
    assert read_json(text_split / "answers.json") == truth


def test_invalid_training_data_or_labels_do_not_stop_the_run(make_run, tmp_path, short_split, capsys):
    (short_split / "answers.json").write_text("[")
    run = run_all_stages(make_run(short_split, train_dir=tmp_path / "absent"))
    assert run.report() is None
    printed = capsys.readouterr().out
    assert "without training data" in printed
    assert "No score" in printed


def test_split_without_prefixes_is_ordered_from_its_first_turn(make_run, text_split, smol_lm):
    (text_split / "prefix.json").unlink()
    run = make_run(lm_model=smol_lm)
    file_order_score = kl.score_answers(run.answers, read_json(text_split / "answers.json"))
    run.order_by_pairs()
    assert run.report() > file_order_score + 10
    assert all("no prefix" in result.problems[0] for result in run.dialogues)


def test_example_is_a_training_dialogue_and_changes_no_answer(make_run, tmp_path, short_split, sample_dialogues):
    make_split.write_split(sample_dialogues[4:6], tmp_path / "train", None)
    run = make_run(short_split, train_dir=tmp_path / "train")
    run.order_by_pairs()
    outcomes = get_outcomes(run)
    example = run.example()
    assert get_outcomes(run) == outcomes
    assert example.dialogue.stage == "search"
    assert np.argsort(example.truth).tolist() == read_json(tmp_path / "train/answers.json")[example.dialogue.id]
    assert run.example().truth == example.truth != example.dialogue.order
    assert np.isfinite(example.follow[example.truth[1:-1], example.truth[2:]]).all()
    chunks = example.truth[2:]
    pair_sums = (example.before + example.before.T)[np.ix_(chunks, chunks)]
    np.testing.assert_allclose(pair_sums, 1 - np.eye(len(chunks)), atol=1e-6)


@pytest.mark.parametrize("train_name", [None, "short", "absent"])
def test_example_is_none_without_a_separate_training_split(make_run, tmp_path, short_split, train_name):
    run = make_run(short_split, train_dir=train_name and tmp_path / train_name)
    run.order_by_pairs()
    assert set(get_stages(run)) == {"pairs"}
    assert run.example() is None


def test_show_requires_time_and_logs_errors(make_run, clock, capsys):
    run = make_run(budget=kl.Budget(600, clock=clock, start_time=clock.now))
    drawn = []
    run.show(drawn.append, "in time")
    run.show(drawn.append, None)
    run.show(lambda _: 1 / 0, "raises")
    clock.now += 565
    run.show(drawn.append, "late")
    assert drawn == ["in time"]
    assert "ZeroDivisionError" in capsys.readouterr().out

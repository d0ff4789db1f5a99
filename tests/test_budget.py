import math

import numpy as np
import pytest

import kernel_lib as kl


def test_margin_is_30_seconds_of_600_and_less_of_a_short_budget():
    assert kl.Budget(600).remaining_seconds == 570
    assert 50 < kl.Budget(60).remaining_seconds < 57


@pytest.mark.parametrize("seconds", [0, -1, "soon", None, math.nan])
def test_invalid_budget_is_refused(seconds):
    with pytest.raises(kl.SetupError, match="BUDGET_S"):
        kl.Budget(seconds)


def test_parse_accepts_a_budget_a_number_or_none():
    budget = kl.Budget(5)
    assert kl.Budget.parse(budget) is budget
    assert [kl.Budget.parse(value).seconds for value in (60, "60", None)] == [60, 60, 600]
    assert math.isfinite(kl.Budget.parse(math.inf).remaining_seconds)


def test_time_between_stages_is_not_charged(clock):
    budget = kl.Budget(600, clock=clock)
    for name in ("first", "second"):
        clock.now += 3600
        with budget.charge_stage(name):
            clock.now += 10
    clock.now += 3600
    assert budget.elapsed_seconds == 20


def test_repeated_stage_is_refunded_but_counted_in_the_total(clock):
    budget = kl.Budget(600, clock=clock)
    with budget.charge_stage("first"):
        clock.now += 70
    for _ in range(3):
        with budget.charge_stage("second"):
            assert budget.remaining_seconds == 500
            clock.now += 500
    assert budget.elapsed_seconds == 1570
    assert "1570.0 s of 600, of which 1000.0 s were refunded" in budget.format_table()


def test_wall_clock_budget_charges_start_up_pauses_and_repeats(clock):
    budget = kl.Budget(600, clock=clock, start_time=clock.now - 7)
    clock.now += 3
    for _ in range(2):
        with budget.charge_stage("only"):
            clock.now += 10
    assert budget.elapsed_seconds == 30
    assert budget.remaining_seconds == 540
    assert budget.sum_spans()["start-up"] == 7


def run_until_timeout(budget, clock, unit_durations):
    with pytest.raises(kl.BudgetTimeoutError), budget.charge_stage("work"), budget.record_span("work"):
        for seconds in unit_durations:
            budget.check_deadline()
            clock.now += seconds


def test_check_deadline_stops_before_the_unit_that_would_overrun(clock):
    budget = kl.Budget(600, clock=clock)
    run_until_timeout(budget, clock, [100] * 10)
    assert budget.elapsed_seconds == budget.sum_spans()["work"] == 500


@pytest.mark.parametrize("pause_index", [0, 1, 20])
def test_check_deadline_uses_the_time_left_after_one_pause(clock, pause_index):
    budget = kl.Budget(600, clock=clock)
    run_until_timeout(budget, clock, [1] * pause_index + [400] + [1] * 600)
    assert budget.elapsed_seconds == 569


def test_check_deadline_refuses_work_longer_than_the_remaining_time(clock):
    budget = kl.Budget(600, clock=clock)
    budget.check_deadline(required_seconds=569)
    with pytest.raises(kl.BudgetTimeoutError):
        budget.check_deadline(required_seconds=571)


def test_progress_is_logged_periodically_with_an_estimate(clock, capsys):
    kl.install_default_log_handler()
    progress = kl.ProgressLogger("work", kl.Budget(600, clock=clock, start_time=clock.now))
    for done_count in range(1, 31):
        clock.now += 1
        progress.update(done_count / 30)
    assert capsys.readouterr().out.splitlines() == [
        "work: 33% done, about 20 s to go; the budget has 560 s left",
        "work: 67% done, about 10 s to go; the budget has 550 s left",
    ]


def collect_lr_multipliers(clock, requested_steps, seconds, pauses=None):
    """Run a schedule whose steps take 1 s, plus `pauses[step]`."""
    budget = kl.Budget(1e6, clock=clock, start_time=clock.now)
    multipliers = []
    for step, multiplier in enumerate(kl.iter_lr_multipliers("training", requested_steps, seconds, budget)):
        multipliers.append(multiplier)
        clock.now += 1 + (pauses or {}).get(step, 0)
    return multipliers


def test_lr_schedule_warms_up_then_decays(clock):
    multipliers = collect_lr_multipliers(clock, 100, 1000)
    assert len(multipliers) == 100
    assert multipliers[10] == pytest.approx(1)
    assert (np.diff(multipliers[:11]) > 0).all()
    assert (np.diff(multipliers[10:]) < 0).all()
    assert 0 < multipliers[-1] < 0.02


@pytest.mark.parametrize("seconds", [4, 6, 9, 50])
def test_lr_schedule_decays_before_an_early_deadline(clock, seconds):
    multipliers = collect_lr_multipliers(clock, 1000, seconds)
    assert len(multipliers) == seconds
    assert 0.8 < max(multipliers) <= 1
    assert multipliers[-1] < multipliers[-2] < multipliers[-3]
    assert multipliers[-1] < 1.2 / seconds


@pytest.mark.parametrize("pause_step", [0, 1, 30])
def test_lr_schedule_survives_one_pause(clock, pause_step):
    assert len(collect_lr_multipliers(clock, 100, 500, {pause_step: 350})) == 100

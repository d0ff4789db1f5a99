import argparse
from pathlib import Path

import pytest
from grading_helpers import read_csv_rows

from tools import leaderboard
from tools.leaderboard import Entry


def parse_scale(is_order_task, *arguments):
    parser = argparse.ArgumentParser()
    leaderboard.add_scale_arguments(parser)
    return leaderboard.select_scale(is_order_task, parser.parse_args(arguments))


@pytest.mark.parametrize(("score", "expected_points"), [(35, 10), (70, 20), (84, 60), (98, 100), (99.5, 100)])
def test_video_shazam_points(score, expected_points):
    assert leaderboard.compute_points(score, parse_scale(False)) == pytest.approx(expected_points)


@pytest.mark.parametrize(("score", "expected_points"), [(30, 0), (82.1, 80.7), (95, 100)])
def test_find_the_order_points(score, expected_points):
    assert leaderboard.compute_points(score, parse_scale(True)) == pytest.approx(expected_points, abs=0.05)


def test_maximum_below_the_minimum_is_refused():
    with pytest.raises(SystemExit, match="must be below --max-score"):
        parse_scale(True, "--max-score", "0.9")


def test_entry_without_true_answers_has_no_rank_or_points():
    rows = leaderboard.rank_entries([Entry(Path("a"), seconds=3.0)], parse_scale(True))
    assert leaderboard.format_leaderboard(rows).split() == ["verdict", "seconds", "file", "PASS", "3", "a"]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(1)", "\t=1", "\r=1", " =1"])
def test_formula_stays_text_in_the_csv(tmp_path, text):
    rows = leaderboard.rank_entries([Entry(Path(text), failure_reason=text)], parse_scale(True))
    leaderboard.write_leaderboard(rows, tmp_path / "out.csv")
    (row,) = read_csv_rows(tmp_path / "out.csv")
    assert row["file"][0] == row["notes"][0] == "'"
    assert row["file"].endswith(text.strip())


def test_file_name_with_a_newline_and_invalid_utf8_takes_one_line(tmp_path):
    rows = leaderboard.rank_entries([Entry(Path('a\n"b",\udce9'), score=50)], parse_scale(True))
    leaderboard.write_leaderboard(rows, tmp_path / "out.csv")
    assert read_csv_rows(tmp_path / "out.csv")[0]["file"] == 'a "b",\\udce9'
    assert len(leaderboard.format_leaderboard(rows).splitlines()) == 2

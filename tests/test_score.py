import csv
import io
import sys

import numpy as np
import pytest
from conftest import read_json, write_json
from grading_helpers import read_csv_rows

import kernel_lib as kl
from tools import score
from tools.score import read_answers, score_items

TRUE_CSV = "subtaskID,sample_id,0,1,2\n1,a,0,1,2\n1,7,2,1,0\n1,c,1,2,0\n"


@pytest.fixture
def run_score(monkeypatch, capsys):
    """Return a function that runs the tool on its arguments and returns the printed lines."""

    def run(*paths):
        monkeypatch.setattr(sys, "argv", ["score", *map(str, paths)])
        score.main()
        return capsys.readouterr().out.splitlines()

    return run


def test_split_of_either_layout_is_the_truth_and_missing_answer_scores_zero(text_split, tmp_path):
    write_json(tmp_path / "out.json", dict(list(read_json(text_split / "answers.json").items())[1:]))
    assert score_items(text_split, tmp_path / "out.json").tolist() == [0, 100, 100, 100]
    (text_split / "answers.json").rename(tmp_path / "text_answers.json")
    assert score_items(text_split, tmp_path / "out.json").tolist() == [0, 100, 100, 100]
    (tmp_path / "text_answers.json").unlink()
    with pytest.raises(kl.SetupError, match=r"has no answers\.json"):
        score_items(text_split, tmp_path / "out.json")


@pytest.mark.parametrize("true_answer", [[2.0, 0.0, 1.0], ["2", "0", "1"]])
def test_true_answers_may_be_floats_or_strings(tmp_path, true_answer):
    write_json(tmp_path / "truth.json", {"a": true_answer, "b": true_answer})
    write_json(tmp_path / "out.json", {"a": [2, 0, 1], "b": [2, 1, 0]})
    np.testing.assert_allclose(score_items(tmp_path / "truth.json", tmp_path / "out.json"), [100, 200 / 3])


@pytest.mark.parametrize(
    ("answers", "expected_cause"),
    [
        ({}, "no answer with this id"),
        ({"b": "0 1 2"}, "not a list"),
        ({"b": [0, 1]}, "one position for each chunk"),
        ({"b": [0.0, 1.0, 2.0]}, "only JSON integers"),
        ({"b": ["0", "1", "2"]}, "only JSON integers"),
        ({"b": [1, 2, 3]}, "start at 1"),
        ({"b": [0, 1, 1]}, "repeated or out of range"),
        ({"b": [2, 1, 0]}, "exactly reversed"),
    ],
)
def test_cause_of_a_dialogues_zero_is_printed(tmp_path, run_score, answers, expected_cause):
    write_json(tmp_path / "truth.json", {"a": [0, 1, 2], "b": [0, 1, 2]})
    write_json(tmp_path / "out.json", {"a": [0, 1, 2], **answers})
    summary, cause, *_ = run_score(tmp_path / "truth.json", tmp_path / "out.json")
    assert summary.endswith("50.00 ± 50.00 on 2 items, of which 1 score 0")
    assert cause.startswith("  0 for b: ")
    assert expected_cause in cause


def test_cause_of_a_samples_zero_and_paired_difference_are_printed(tmp_path, run_score):
    (tmp_path / "truth.csv").write_text(TRUE_CSV)
    (tmp_path / "out.csv").write_text("subtaskID,sample_id,0,1,2\n1,a,0,1\n1,7,0,2,1\n")
    assert run_score(tmp_path / "truth.csv", tmp_path / "truth.csv", tmp_path / "out.csv")[2:6] == [
        "  0 for a: the row does not have one video for each audio",
        "  0 for 7: no audio has its true video",
        "  0 for c: the output has no answer with this id",
        "difference +100.00 ± 0.00, errors 0.00 times",
    ]


def test_many_outputs_are_ranked_and_an_unusable_one_is_last(tmp_path, monkeypatch, run_score, capsys):
    monkeypatch.chdir(tmp_path)
    write_json("truth.json", {"a": [0, 1, 2]})
    for name, answer in {"=1+1.json": [0, 2, 1], "b.json": [0, 1, 2], "c.json": [1, 0, 2]}.items():
        write_json(name, {"a": answer})
    (tmp_path / "nested.json").write_text("[" * 1_000_000)
    with pytest.raises(SystemExit, match="1"):
        run_score("truth.json", "nested.json", "=1+1.json", "b.json", "c.json", "--csv", "class.csv", "--max-score", 80)
    assert [line.split() for line in capsys.readouterr().out.splitlines()[-5:]] == [
        ["rank", "verdict", "score", "points", "file"],
        ["1", "PASS", "100.00", "100.00", "b.json"],
        ["2", "PASS", "66.67", "56.99", "=1+1.json"],
        ["2", "PASS", "66.67", "56.99", "c.json"],
        ["4", "ZERO", "0.00", "0.00", "nested.json"],
    ]
    rows = read_csv_rows(tmp_path / "class.csv")
    assert [row["file"] for row in rows] == ["b.json", "'=1+1.json", "c.json", "nested.json"]
    assert "Cannot read nested.json" in rows[-1]["notes"]


def test_csv_replaces_only_an_earlier_ranking(tmp_path, run_score):
    truth = tmp_path / "truth.csv"
    truth.write_text(TRUE_CSV)
    run_score(truth, truth, "--csv", tmp_path / "class.csv")
    run_score(truth, truth, truth, "--csv", tmp_path / "class.csv")
    assert len(read_csv_rows(tmp_path / "class.csv")) == 2
    with pytest.raises(SystemExit, match="2"):
        run_score(truth, truth, "--csv", truth)
    assert truth.read_text() == TRUE_CSV


def test_unreadable_truth_is_not_blamed_on_the_outputs(tmp_path, run_score):
    (tmp_path / "out.csv").write_text(TRUE_CSV)
    with pytest.raises(SystemExit, match=r"Cannot read .*absent\.csv"):
        run_score(tmp_path / "absent.csv", tmp_path / "out.csv")


@pytest.mark.parametrize("delimiter", ",;\t")
def test_rows_are_matched_by_id_in_any_csv_dialect(tmp_path, delimiter):
    (tmp_path / "truth.csv").write_text(TRUE_CSV.replace(",", delimiter))
    (tmp_path / "out.CSV").write_bytes(
        b'\xef\xbb\xbfsubtaskID, sample_id,0,1,2,\r\n\r\n1,7,2.0,0,1,\r\n1, "a",0,1,2\r\n,,'
    )
    np.testing.assert_allclose(score_items(tmp_path / "truth.csv", tmp_path / "out.CSV"), [100, 100 / 3, 0])


@pytest.mark.parametrize(
    "text",
    [
        "2,0,Sample_ID,1,subtaskID\n0,1,c,2,1\n",
        ",subtaskID,sample_id,0,1,2\n0,1,c,1,2,0\n",
        "sample_id,0,1,2,comment\nc,1,2,0,checked\n",
    ],
    ids=["reordered", "data frame index", "extra column"],
)
def test_columns_are_found_by_name(tmp_path, text):
    (tmp_path / "out.csv").write_text(text)
    assert read_answers(tmp_path / "out.csv") == {"c": [1, 2, 0]}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "header"),
        ("Title\n" + TRUE_CSV, "header"),
        ("sample_id,1,2,3\na,0,1,2", "header"),
        ("sample_id,0,1,1\na,0,1,2", "header"),
        (TRUE_CSV + "1,a,0,1,2", "line 5 .* repeated sample_id, 'a'"),
        (TRUE_CSV + "1", "line 5 has an empty"),
        (TRUE_CSV + "1,d,0,x,2", "line 5 has 'x' in column 1"),
        (TRUE_CSV + "1,d,0,,2", "line 5 has '' in column 1"),
        (TRUE_CSV + "3,1,d,0,1,2", "line 5 has more cells"),
    ],
)
def test_ambiguous_csv_is_refused(tmp_path, text, expected_message):
    (tmp_path / "out.csv").write_text(text)
    with pytest.raises(kl.SetupError, match=rf"out\.csv: .*{expected_message}"):
        read_answers(tmp_path / "out.csv")


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04"], ids=["empty", "truncated"])
def test_corrupt_npz_is_refused(tmp_path, content):
    (tmp_path / "truth.npz").write_bytes(content)
    with pytest.raises(kl.SetupError, match=r"truth\.npz"):
        read_answers(tmp_path / "truth.npz")


def test_truth_of_the_other_task_is_refused(tmp_path, text_split):
    dialogue_id = next(iter(read_json(text_split / "answers.json")))
    (tmp_path / "out.csv").write_text(f"{TRUE_CSV}1,{dialogue_id},0,1,2")
    with pytest.raises(kl.SetupError, match="belong together"):
        score_items(text_split, tmp_path / "out.csv")


@pytest.mark.parametrize("seed", range(10))
def test_submission_from_the_library_round_trips(tmp_path, seed):
    rng = np.random.default_rng(seed)
    characters = list('a,;é=-"')
    ids = [f"{index}{''.join(rng.choice(characters, 4))}" for index in range(5)] + [99]
    matches = [rng.permutation(rng.integers(1, 9)) for _ in ids]
    text = kl.format_submission(ids, matches)
    (tmp_path / "out.csv").write_text(text, "utf-8")
    expected = {str(sample_id): videos.tolist() for sample_id, videos in zip(ids, matches, strict=True)}
    assert read_answers(tmp_path / "out.csv") == expected
    assert len(list(csv.reader(io.StringIO(text)))) == 7

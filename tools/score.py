"""Score and rank any number of answers.json or submission.csv files. Two also get their paired difference.

The truth is a file of the output's own format, a Find the Order split of either layout, or the truth.npz of
tools.make_shazam_data. Each dialogue or sample that scores 0 is listed with the cause.
"""

import argparse
import csv
import json
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kernel_lib as kl
from tools import leaderboard

MAX_LISTED_IDS = 10  # For each cause of a zero.


class ItemScore(NamedTuple):
    score: float  # From 0 to 100.
    zero_cause: str = ""


def find_columns(header: list[str]) -> tuple[int, list[int]]:
    """Return the index of the column sample_id, and those of the columns 0, 1, 2, ... Others are ignored."""
    names = [name.lower() for name in header]
    audio_names = [str(audio) for audio in range(sum(name.isdecimal() for name in names))]
    if not audio_names or any(names.count(name) != 1 for name in ["sample_id", *audio_names]):
        raise ValueError(f"its header must name sample_id, 0, 1, 2, ... once each, but is {','.join(header)[:60]!r}")
    return names.index("sample_id"), [names.index(name) for name in audio_names]


def read_submission(path: Path) -> dict[str, list[int]]:
    """Return the video of each audio by sample id. Columns are found by name."""
    text = path.read_text("utf-8-sig")
    delimiter = next((character for character in text if character in ",;\t"), ",")  # Spreadsheets use all three.
    reader = csv.reader(text.splitlines(keepends=True), delimiter=delimiter, skipinitialspace=True)
    rows = filter(any, ([cell.strip() for cell in row] for row in reader))
    header = next(rows, [])
    id_column, audio_columns = find_columns(header)
    last_named_column = max(index for index, name in enumerate(header) if name)
    matches = {}
    for row in rows:
        if any(row[last_named_column + 1 :]):
            raise ValueError(f"line {reader.line_num} has more cells than the header has names")
        row += [""] * (len(header) - len(row))
        sample_id = row[id_column]
        if not sample_id or sample_id in matches:
            raise ValueError(f"line {reader.line_num} has an empty or repeated sample_id, {sample_id!r}")
        cells = [row[column] for column in audio_columns]
        while len(cells) > 1 and not cells[-1]:  # A smaller sample leaves its last columns empty.
            cells.pop()
        videos = kl.parse_indices(cells)
        if -1 in videos:
            audio = videos.index(-1)
            raise ValueError(f"line {reader.line_num} has {cells[audio]!r} in column {audio}, not a video index")
        matches[sample_id] = videos
    return matches


def read_answers(path: Path) -> dict[str, Any]:
    """Return each dialogue's or sample's answer by its id."""
    suffix = path.suffix.lower()
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        if suffix == ".npz":
            return {str(index): videos for index, videos in enumerate(np.load(path)["match"].tolist())}
        return read_submission(path) if suffix == ".csv" else kl.read_json_object(path)
    except UnicodeDecodeError as error:
        raise kl.SetupError(f"Cannot read {path}: {error}. Save it as UTF-8.") from None
    except (OSError, ValueError, KeyError, EOFError, RecursionError, csv.Error, zipfile.BadZipFile) as error:
        raise kl.SetupError(f"Cannot read {path}: {error}.") from None


def explain_order_zero(answer: object, turn_count: int) -> str:
    """Return why the grader gives 0 to `answer`."""
    if not isinstance(answer, list):
        return "the answer is not a list"
    if len(answer) != turn_count:
        return "the answer does not have one position for each chunk"
    if not all(type(position) is int for position in answer):
        return 'the grader accepts only JSON integers as positions: 2, not 2.0 or "2"'
    if sorted(answer) == list(range(1, turn_count + 1)):
        return "the positions start at 1, not at 0"
    if not kl.is_permutation(answer, turn_count):
        return "a position is repeated or out of range"
    return "the order is exactly reversed"


def score_order(answer: object, true_answer: list[int]) -> ItemScore:
    score = 100 * kl.score_dialogue(answer, true_answer)
    return ItemScore(score, "" if score else explain_order_zero(answer, len(true_answer)))


def score_matching(videos: list[int] | None, true_videos: list[int]) -> ItemScore:
    if videos is None or len(videos) != len(true_videos):
        return ItemScore(0.0, "the row does not have one video for each audio")
    score = 100 * float(np.mean(np.equal(videos, true_videos)))
    return ItemScore(score, "" if score else "no audio has its true video")


def read_truth(truth: Path) -> tuple[bool, dict[str, Any]]:
    """Return whether `truth` belongs to Find the Order, and its true answers by id."""
    truth = kl.find_labels_path(truth) or truth
    if truth.is_dir():
        raise kl.SetupError(f"{truth} has no answers.json, and there is no {truth.name}_answers.json beside it.")
    true_answers = read_answers(truth)
    is_order_task = truth.suffix.lower() == ".json"
    return is_order_task, kl.parse_true_answers(true_answers) if is_order_task else true_answers


def evaluate_output(truth: Path, output: Path) -> dict[str, ItemScore]:
    """Return the score of each dialogue or sample of `truth`, by its id."""
    is_order_task, true_answers = read_truth(truth)
    answers = read_answers(output)
    is_order_output = output.suffix.lower() not in (".csv", ".npz")
    if is_order_task != is_order_output or not true_answers.keys() & answers.keys():
        ids = f"{json.dumps(list(answers)[:3])} against {json.dumps(list(true_answers)[:3])}"
        raise kl.SetupError(f"{output} answers no item of {truth} (first ids: {ids}). Check that they belong together.")
    score_item = score_order if is_order_task else score_matching
    results = {}
    for item_id, true_answer in true_answers.items():
        result = score_item(answers.get(item_id), true_answer)
        if item_id not in answers and not result.score:
            result = ItemScore(0.0, "the output has no answer with this id")
        results[item_id] = result
    return results


def score_items(truth: Path, output: Path) -> kl.Array:
    """Return the score, from 0 to 100, of each dialogue or sample."""
    return np.array([result.score for result in evaluate_output(truth, output).values()])


def format_mean(values: kl.Array, sign: str = "") -> str:
    """Format the mean and its standard error. `sign` is the sign option of a format specification."""
    mean = f"{values.mean():{sign}.2f}"
    if len(values) < 2:
        return mean
    standard_error = values.std(ddof=1) / len(values) ** 0.5
    return f"{mean} ± {standard_error:.2f}"


def format_zero_causes(results: dict[str, ItemScore]) -> list[str]:
    """Return one line for each cause of a zero, with the ids that it applies to."""
    ids_by_cause = defaultdict(list)
    for item_id, result in results.items():
        if result.zero_cause:
            ids_by_cause[result.zero_cause].append(item_id)
    lines = []
    for cause, ids in ids_by_cause.items():
        omitted = f" and {len(ids) - MAX_LISTED_IDS} more" if len(ids) > MAX_LISTED_IDS else ""
        lines.append(f"  0 for {', '.join(ids[:MAX_LISTED_IDS])}{omitted}: {cause}")
    return lines


def format_difference(scores: kl.Array, baseline_scores: kl.Array) -> str:
    baseline_error = 100 - baseline_scores.mean()
    error_ratio = f", errors {(100 - scores.mean()) / baseline_error:.2f} times" if baseline_error > 0 else ""
    return f"difference {format_mean(scores - baseline_scores, '+')}{error_ratio}"


def grade_outputs(truth: Path, outputs: Sequence[Path]) -> list[leaderboard.Entry]:
    """Print the score of each output, or why it is unusable. For two outputs, print the first less the second."""
    entries = []
    score_arrays = []
    for output in outputs:
        try:
            results = evaluate_output(truth, output)
        except kl.SetupError as error:
            kl.print_text(leaderboard.remove_control_characters(f"{output}: ZERO. {error}"))
            entries.append(leaderboard.Entry(output, str(error)))
            continue
        scores = np.array([result.score for result in results.values()])
        zero_count = (scores == 0).sum()
        zeros = f", of which {zero_count} score 0" if zero_count else ""
        summary = leaderboard.remove_control_characters(
            f"{output}: {format_mean(scores)} on {len(scores)} items{zeros}"
        )
        causes = format_zero_causes(results)
        kl.print_text("\n".join([summary, *causes]))
        entries.append(leaderboard.Entry(output, score=float(scores.mean()), warnings=list(map(str.strip, causes))))
        score_arrays.append(scores)
    if len(outputs) == len(score_arrays) == 2:
        kl.print_text(format_difference(*score_arrays))
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("truth", type=Path)
    parser.add_argument("outputs", type=Path, nargs="+")
    parser.add_argument("--csv", type=Path, help="write the ranking to this file")
    leaderboard.add_scale_arguments(parser)
    args = parser.parse_args()
    try:
        if args.csv and args.csv.is_file() and not leaderboard.is_leaderboard(args.csv):
            parser.error(f"--csv {args.csv} exists and is not an earlier ranking; choose another path")
        is_order_task, _ = read_truth(args.truth)
        scale = leaderboard.select_scale(is_order_task, args)
        entries = grade_outputs(args.truth, args.outputs)
        rows = leaderboard.rank_entries(entries, scale)
        kl.print_text(f"\n{leaderboard.format_leaderboard(rows)}")
        if args.csv:
            leaderboard.write_leaderboard(rows, args.csv)
    except (kl.SetupError, OSError) as error:
        raise SystemExit(str(error)) from None
    if any(entry.failure_reason for entry in entries):
        raise SystemExit(1)


if __name__ == "__main__":
    main()

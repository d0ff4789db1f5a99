"""Contest points, and the ranked table and CSV of tools.rehearse and tools.score."""

import argparse
import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

type PointScale = tuple[Sequence[float], Sequence[float]]  # Raw scores, and the points at each.
type Cell = str | float | None

SHAZAM_SCALE: PointScale = ((0, 70, 98), (0, 20, 100))
COLUMN_NAMES = ("rank", "file", "verdict", "score", "points", "seconds", "notes", "directory")
TABLE_FORMATS = {"rank": "d", "verdict": "", "score": ".2f", "points": ".2f", "seconds": ".0f", "file": ""}
CONTROL_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f]")


@dataclass
class Entry:
    path: Path  # Of the notebook or the output file.
    failure_reason: str = ""  # Why the grader would give zero.
    score: float | None = None  # None after a failure, and without true answers.
    seconds: float | None = None
    warnings: list[str] = field(default_factory=list)
    directory: Path | None = None  # Contains the executed notebook and its output file.


def add_scale_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Find the Order's points")
    group.add_argument("--min-score", type=float, default=49.0, help="the raw score for 0 points (%(default)s)")
    group.add_argument("--max-score", type=float, default=90.0, help="the raw score for 100 points (%(default)s)")


def select_scale(is_order_task: bool, args: argparse.Namespace) -> PointScale:
    if not 0 <= args.min_score < args.max_score <= 100:
        raise SystemExit(f"--min-score {args.min_score:g} must be below --max-score {args.max_score:g}, in 0 to 100.")
    return ((args.min_score, args.max_score), (0, 100)) if is_order_task else SHAZAM_SCALE


def compute_points(score: float, scale: PointScale) -> float:
    """Interpolate linearly. A `score` outside `scale` gets the points of the nearest end."""
    return float(np.interp(score, *scale))


def compute_sort_key(entry: Entry) -> tuple[bool, float]:
    return bool(entry.failure_reason), -round(entry.score or 0, 9)  # Rounding removes summation error from ties.


def rank_entries(entries: Sequence[Entry], scale: PointScale) -> list[dict[str, Cell]]:
    """Return a row for each entry, by descending raw score and with failures last. Equal scores share a rank."""
    sort_keys = sorted(map(compute_sort_key, entries))
    rows: list[dict[str, Cell]] = []
    for entry in sorted(entries, key=compute_sort_key):
        score = 0.0 if entry.failure_reason else entry.score
        rows.append(
            {
                "rank": None if score is None else sort_keys.index(compute_sort_key(entry)) + 1,
                "file": str(entry.path),
                "verdict": "ZERO" if entry.failure_reason else "PASS",
                "score": score,
                "points": None if score is None else compute_points(score, scale),
                "seconds": entry.seconds,
                "notes": " | ".join(filter(None, [entry.failure_reason, *entry.warnings])),
                "directory": entry.directory.name if entry.directory else None,
            }
        )
    return rows


def remove_control_characters(text: str) -> str:
    return CONTROL_PATTERN.sub(" ", text)


def format_leaderboard(rows: Sequence[dict[str, Cell]]) -> str:
    """Return an aligned table, without the columns that have no value."""
    columns = []
    for name, specification in TABLE_FORMATS.items():
        cells = ["" if row[name] is None else format(row[name], specification) for row in rows]
        if any(cells):
            width = 0 if name == "file" else max(map(len, [name, *cells]))
            columns.append([remove_control_characters(cell).rjust(width) for cell in [name, *cells]])
    return "\n".join("  ".join(line) for line in zip(*columns, strict=True))


def escape_cell(cell: Cell) -> Cell:
    """Round a number. Put an apostrophe before text that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str):
        return None if cell is None else round(cell, 4)
    text = remove_control_characters(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def is_leaderboard(path: Path) -> bool:
    """Return whether `path` has the header that write_leaderboard writes."""
    first_line = path.read_text("utf-8-sig", errors="replace").partition("\n")[0]
    return tuple(re.findall(r"\w+", first_line)) == COLUMN_NAMES


def write_leaderboard(rows: Sequence[dict[str, Cell]], path: Path) -> None:
    # Excel reads UTF-8 only after a byte order mark.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_STRINGS)
        writer.writerow(COLUMN_NAMES)
        writer.writerows([escape_cell(row[name]) for name in COLUMN_NAMES] for row in rows)

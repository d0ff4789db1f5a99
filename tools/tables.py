"""Markdown tables for the benchmarks. This imports no library, so that a benchmark can time its own imports."""

from collections.abc import Iterable, Sequence

type Row = Sequence[str]


def format_row(cells: Row) -> str:
    escaped_cells = [cell.replace("|", "&#124;") for cell in cells]
    return f"| {' | '.join(escaped_cells)} |"


def format_table(column_names: Row, rows: Iterable[Row]) -> str:
    separator = "|" + "---|" * len(column_names)
    return "\n".join([format_row(column_names), separator, *map(format_row, rows)])

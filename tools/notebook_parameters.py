"""Read and replace a notebook's top-level assignments, and find the settings that would fail in the contest."""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nbformat import NotebookNode

MAX_BUDGET_SECONDS = 600
PARAMETER_TAGS = {"parameters", "injected-parameters"}  # papermill adds a cell with the second.
ABSOLUTE_PATH_PATTERN = re.compile(r"/[\w.]|~[/\\]|[A-Za-z]:[/\\]|\\\\\w")
IPYTHON_LINE_PATTERN = re.compile(r"^([ \t]*)(?:\w+ *= *)?[%!]+[\w./].*", re.MULTILINE)
REASONS_BY_DISABLED_NAME = {
    "LOAD_WEIGHTS": "a submission cannot include saved weights",
    "SAVE_WEIGHTS": "the grader discards saved weights",
}


class Assignment(NamedTuple):
    name: str
    value: ast.expr


def is_parameters_cell(cell: NotebookNode) -> bool:
    return not PARAMETER_TAGS.isdisjoint(cell.metadata.get("tags", []))


def iter_assignments(cell: NotebookNode) -> Iterator[Assignment]:
    """Yield each top-level `name = value` of a code cell. A cell that is not Python has none."""
    if cell.cell_type != "code":
        return
    try:
        statements = ast.parse(IPYTHON_LINE_PATTERN.sub(r"\1pass", cell.source)).body
    except SyntaxError:
        return
    for statement in statements:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(name)], value=value)
                | ast.AnnAssign(target=ast.Name(name), value=ast.expr() as value)
            ):
                yield Assignment(name, value)


def parse_value(text: str) -> object:
    """Return `text` as a Python literal, or unchanged if it is not one."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def replace_expression(source: str, node: ast.expr, replacement: str) -> str:
    lines = source.encode().splitlines(keepends=True)  # The node's columns count UTF-8 bytes.
    assert node.end_lineno is not None
    before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
    return before.decode() + replacement + after.decode()


def set_parameters(notebook: NotebookNode, values: Mapping[str, object]) -> list[str]:
    """Assign `values` in the parameters cells, or in every cell if none is tagged. Return all parameters' names."""
    names = []
    for cell in list(filter(is_parameters_cell, notebook.cells)) or notebook.cells:
        assignments = list(iter_assignments(cell))
        names += [assignment.name for assignment in assignments]
        for name, node in reversed(assignments):
            if name in values:
                cell.source = replace_expression(cell.source, node, repr(values[name]))
    return list(dict.fromkeys(names))


def explain_practice_setting(name: str, node: ast.expr) -> str:
    """Return why the assignment of `node` to `name` does not suit the contest, or an empty string."""
    value = parse_value(ast.unparse(node))
    if name == "BUDGET_S" and not (isinstance(value, int | float) and value <= MAX_BUDGET_SECONDS):
        return f"it must be a number up to the limit of {MAX_BUDGET_SECONDS} s"
    if name in REASONS_BY_DISABLED_NAME and value:
        return REASONS_BY_DISABLED_NAME[name]
    match node:
        case ast.Constant(str(text)) | ast.Call(args=[ast.Constant(str(text)), *_]):
            if ABSOLUTE_PATH_PATTERN.match(text):
                return "the grader does not have this absolute path"
    return ""


def find_practice_settings(notebook: NotebookNode) -> list[str]:
    return [
        f"{name} = {ast.unparse(node)}: {reason}"
        for cell in notebook.cells
        for name, node in iter_assignments(cell)
        if (reason := explain_practice_setting(name, node))
    ]

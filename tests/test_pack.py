import sys

import nbformat
import pytest
from conftest import read_json
from grading_helpers import write_notebook

from tools import ROOT, pack

NOTEBOOK_PATH = ROOT / "find_the_order.ipynb"
LIBRARY_PATH = ROOT / "kernel_lib.py"


def test_only_source_is_packed(tmp_path):
    notebook = nbformat.read(NOTEBOOK_PATH, 4)
    notebook.metadata["widgets"] = {"state": [0.5]}
    notebook.cells[0]["attachments"] = {"weights": {"text/plain": "0.5"}}
    notebook.cells[1].metadata["weights"] = {"state": [0.5]}
    code_cell = next(cell for cell in notebook.cells if cell.cell_type == "code")
    code_cell.outputs = [nbformat.v4.new_output("stream", text="Score: 90")]
    nbformat.write(notebook, tmp_path / "executed.ipynb")
    expected = pack.pack_notebook(NOTEBOOK_PATH, LIBRARY_PATH)
    assert pack.pack_notebook(tmp_path / "executed.ipynb", LIBRARY_PATH) == expected


def test_notebook_over_the_size_limit_is_refused(tmp_path):
    notebook = nbformat.read(NOTEBOOK_PATH, 4)
    notebook.cells[-1].source += "#" * pack.MAX_NOTEBOOK_BYTES
    nbformat.write(notebook, tmp_path / "large.ipynb")
    with pytest.raises(SystemExit, match="limit"):
        pack.pack_notebook(tmp_path / "large.ipynb", LIBRARY_PATH)


@pytest.fixture
def run_pack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pack", *map(str, arguments)])
        pack.main()

    return run


def pack_sources(path, *arguments):
    return [cell.source for cell in nbformat.reads(pack.pack_notebook(path, LIBRARY_PATH, *arguments), 4).cells]


def test_overrides_replace_only_the_values(tmp_path, run_pack):
    source = "%matplotlib inline\nNAME = 'é'; SEED = 0  # comment\nCONFIG: str = (\n    None\n)\nLEARN = True"
    path = write_notebook(tmp_path / "my idea.ipynb", source)
    run_pack(path, "-p", "SEED", "3", "-p", "CONFIG", "a=1, b='x'", "-p", "LEARN", "False")
    (cell,) = nbformat.read(tmp_path / "dist/my idea/solution.ipynb", 4).cells
    assert cell.source == source.replace("0", "3").replace("None", "\"a=1, b='x'\"").replace("True", "False")
    assert read_json(tmp_path / "dist/my idea/kernel-metadata.json")["title"] == "My Idea Solution"


def test_unknown_parameter_is_refused():
    with pytest.raises(SystemExit, match=r"no parameter BUDGET\. It has .*BUDGET_S"):
        pack_sources(NOTEBOOK_PATH, {"BUDGET": 60})


@pytest.mark.parametrize(
    "overrides",
    [
        {"BUDGET_S": 601},
        {"TEST_DIR": "/home/me/split"},
        {"TEST_DIR": "~/split"},
        {"LM_MODEL": "C:\\models\\qwen"},
        {"LOAD_WEIGHTS": "tuned.safetensors"},
        {"SAVE_WEIGHTS": "tuned.safetensors"},
    ],
    ids=str,
)
def test_practice_setting_is_refused_unless_allowed(overrides):
    ((name, value),) = overrides.items()
    with pytest.raises(SystemExit, match=f"practice settings.*\n  {name} = "):
        pack_sources(NOTEBOOK_PATH, overrides)
    assert any(f"{name} = {value!r}" in source for source in pack_sources(NOTEBOOK_PATH, overrides, True))


@pytest.mark.parametrize("code", ["BUDGET_S = 20 * 60", "!ls\nroot = Path('/home/me')", "%%time\nroot = '/home/me'"])
def test_practice_setting_is_found_in_any_cell(tmp_path, code):
    with pytest.raises(SystemExit, match="practice settings"):
        pack_sources(write_notebook(tmp_path / "a.ipynb", "separator = '/'", code))


def test_parameter_that_papermill_injected_is_checked_and_overridden(tmp_path):
    notebook = nbformat.v4.new_notebook()
    for tag, source in {"parameters": "BUDGET_S = 600", "injected-parameters": "BUDGET_S = 3000"}.items():
        notebook.cells.append(nbformat.v4.new_code_cell(source, metadata={"tags": [tag]}))
    nbformat.write(notebook, tmp_path / "out.ipynb")
    with pytest.raises(SystemExit, match="BUDGET_S = 3000"):
        pack_sources(tmp_path / "out.ipynb")
    assert pack_sources(tmp_path / "out.ipynb", {"BUDGET_S": 500}) == ["BUDGET_S = 500"] * 2


def test_packing_a_packed_notebook_with_a_bom_and_crlf_changes_nothing(tmp_path):
    packed = pack.pack_notebook(NOTEBOOK_PATH, LIBRARY_PATH)
    (tmp_path / "a.ipynb").write_text(packed, "utf-8-sig", newline="\r\n")
    assert pack.pack_notebook(tmp_path / "a.ipynb", LIBRARY_PATH) == packed


def test_library_precedes_its_first_import(tmp_path):
    sources = pack_sources(write_notebook(tmp_path / "a.ipynb", "from kernel_lib import OrderRun"))
    assert sources[-2].endswith(LIBRARY_PATH.read_text("utf-8"))


@pytest.mark.parametrize(("name", "expected_message"), [("b/a.ipynb", "would overwrite"), ("c.ipynb", "Cannot read")])
def test_nothing_is_written_if_one_notebook_is_refused(tmp_path, run_pack, name, expected_message):
    write_notebook(tmp_path / "a.ipynb", "pass")
    write_notebook(tmp_path / "b/a.ipynb", "pass")
    (tmp_path / "c.ipynb").write_text("[]")
    with pytest.raises(SystemExit, match=expected_message):
        run_pack("a.ipynb", name)
    assert not (tmp_path / "dist").exists()


def test_kernel_slug_differs_from_the_data_sets():
    assert pack.build_kaggle_metadata("find_the_order", "me", ["me/find-the-order"], [])["id"] != "me/find-the-order"
    with pytest.raises(SystemExit, match="slug of a data set"):
        pack.build_kaggle_metadata("find_the_order", "me", ["me/find-the-order-solution"], [])

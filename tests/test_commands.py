import runpy
import sys

import pytest

from tools import ROOT, bench

COMMAND_PATHS = [path for path in sorted(ROOT.glob("tools/*.py")) if "__main__" in path.read_text("utf-8")]


@pytest.mark.parametrize("path", COMMAND_PATHS, ids=lambda path: path.stem)
def test_help_prints_the_usage_and_writes_nothing(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [path.name, "--help"])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_path(str(path), run_name="__main__")
    assert exit_info.value.code == 0
    assert "show this help message" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_benchmark_updates_the_projects_report_only_on_request(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", ["bench"])
    assert bench.parse_arguments().report_path.resolve().is_relative_to((ROOT / "build").resolve())
    monkeypatch.setattr(sys, "argv", ["bench", "--report", "timing_report.md"])
    assert bench.parse_arguments().report_path.samefile(ROOT / "timing_report.md")

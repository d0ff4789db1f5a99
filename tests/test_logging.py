import io
import logging
import subprocess
import sys
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest

import kernel_lib as kl


@pytest.fixture
def logger(monkeypatch):
    """The library's logger, as it is in a new process."""
    logger = logging.getLogger("kernel_lib")
    original_level = logger.level
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    logger.setLevel(logging.NOTSET)
    yield logger
    logger.setLevel(original_level)


def test_import_is_silent_and_skips_slow_libraries():
    code = (
        "import logging, sys, kernel_lib;"
        "print(sorted({'transformers', 'librosa', 'numba'} & set(sys.modules)), kernel_lib.logger.handlers)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(kl.__file__).parent, text=True) == "[] []\n"


def test_default_handler_prints_each_message_once(logger, capsys):
    for _ in range(2):
        kl.install_default_log_handler()
    logger.debug("hidden")
    logger.info("shown")
    assert capsys.readouterr().out == "shown\n"
    assert not logger.propagate


def test_warning_level_hides_progress_but_not_the_report(logger, text_split, byte_lm, capsys):
    logger.setLevel(logging.WARNING)
    run = kl.OrderRun(text_split, lm_model=byte_lm, output=None)
    assert capsys.readouterr().out == ""
    run.report()
    assert "Score:" in capsys.readouterr().out


def test_user_handler_replaces_stdout(logger, text_split, byte_lm, capsys):
    handler = BufferingHandler(100)
    logger.addHandler(handler)
    kl.OrderRun(text_split, lm_model=byte_lm, output=None, budget=1).order_by_pairs()
    levels = {record.getMessage(): record.levelname for record in handler.buffer}
    assert levels[f"LM_MODEL: {byte_lm}"] == "INFO"
    assert levels["Pair scores ran out of time; the answers so far are kept."] == "WARNING"
    assert capsys.readouterr().out == ""


def test_closed_pipe_does_not_fail_logging(logger, monkeypatch):
    class ClosedPipe(io.StringIO):
        write_count = 0

        def write(self, text):
            self.write_count += 1
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stdout", ClosedPipe())
    kl.install_default_log_handler()
    logger.info("message")
    assert sys.stdout.write_count == 1


def test_format_error_keeps_the_type_and_a_bounded_first_line():
    assert kl.format_error(ValueError("\nfirst\nsecond")) == "ValueError: first"
    assert len(kl.format_error(ValueError("x" * 10_000))) < 300

"""tools.fetch_models against a local server."""

import pytest
from local_hub import check_resume_message, serve_hub

from tools import fetch_models

QWEN = "qwen2.5-0.5b"
FALLBACK = fetch_models.FALLBACK_MODELS[QWEN]
MODEL_FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"weights"}


@pytest.fixture
def hub(tmp_path):
    files = MODEL_FILES | {"pytorch_model.bin": b"duplicate", "onnx/config.json": b"other format"}
    repositories = {fetch_models.REPOSITORIES[name]: files for name in (QWEN, FALLBACK)}
    with serve_hub(repositories, tmp_path / "home") as server:
        yield server


def test_dropped_download_prints_the_resume_message_and_resumes(hub, tmp_path):
    arguments = ("fetch_models", QWEN, "--into", tmp_path / "models")
    hub.dropped_path = f"{fetch_models.REPOSITORIES[QWEN]}/resolve/{'1' * 40}/model.safetensors"
    check_resume_message(hub.run_tool(*arguments))
    check_resume_message(hub.run_tool(*arguments, offline=True))
    assert not list(tmp_path.glob("models/*"))  # Neither an incomplete model nor the fallback.
    hub.dropped_path = None
    assert hub.run_tool(*arguments).returncode == 0
    assert {path.name: path.read_bytes() for path in tmp_path.glob(f"models/{QWEN}/*")} == MODEL_FILES


def test_refused_model_is_replaced_by_its_fallback(hub, tmp_path):
    del hub.repositories[fetch_models.REPOSITORIES[QWEN]]
    for offline in (False, True):  # Offline, the fallback from the first run is used.
        result = hub.run_tool("fetch_models", QWEN, "--into", tmp_path / "models", offline=offline)
        assert result.returncode == 0, result.stderr
        assert "The contest does not allow it." in result.stdout
        assert [path.name for path in tmp_path.glob("models/*")] == [FALLBACK]


def test_refused_model_without_a_fallback_is_an_error(hub, tmp_path):
    result = hub.run_tool("fetch_models", "whisper-tiny", "--into", tmp_path / "models")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Cannot fetch openai/whisper-tiny (")
    assert "403" in result.stderr

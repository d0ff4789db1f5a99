import errno
import signal

import pytest

import kernel_lib as kl


@pytest.mark.parametrize("content", ["new " * 1000, b"new " * 1000], ids=["text", "bytes"])
def test_write_atomic_keeps_the_old_file_after_a_partial_write(tmp_path, content):
    resource = pytest.importorskip("resource")
    kl.write_atomic(tmp_path / "output", "old")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    # The kernel writes the first 100 bytes and then fails, as on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, original_limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            kl.write_atomic(tmp_path / "output", content)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert raised.value.errno == errno.EFBIG
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_write_atomic_replaces_the_file_without_changing_it_for_a_reader(tmp_path):
    kl.write_atomic(tmp_path / "output", "old")
    with (tmp_path / "output").open() as reader:
        kl.write_atomic(tmp_path / "output", "new \u4f60")
        assert reader.read() == "old"
    assert [path.read_text("utf-8") for path in tmp_path.iterdir()] == ["new \u4f60"]


def test_prepare_output_path_creates_the_directory_but_not_the_file(tmp_path):
    path = kl.prepare_output_path(tmp_path / "a/b/output.json", "OUTPUT")
    assert path.parent.is_dir()
    assert not path.exists()


@pytest.mark.parametrize("name", [".", "file/output.json"])
def test_prepare_output_path_refuses_an_unwritable_path(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(kl.SetupError, match=r"Cannot write .* Set OUTPUT"):
        kl.prepare_output_path(tmp_path / name, "OUTPUT")


def test_resolve_input_path_prefers_the_longest_suffix_and_refuses_a_tie(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The checkout has a dataset/train after `make demo`.
    for name in ("a/train", "b/dataset/train"):
        (tmp_path / name).mkdir(parents=True)
    assert kl.resolve_input_path("dataset/train", input_root=tmp_path) == tmp_path / "b/dataset/train"
    with pytest.raises(kl.SetupError, match=r"a/train or .*b/dataset/train"):
        kl.resolve_input_path("public/train", input_root=tmp_path)


def test_resolve_input_path_prefers_an_existing_path(tmp_path, monkeypatch):
    for name in ("input/train", "working/train"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "working")
    assert kl.resolve_input_path("train", input_root=tmp_path / "input").samefile(tmp_path / "working/train")

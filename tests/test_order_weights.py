"""The adapter file format. The released version 1 code wrote the fixtures and their expected results."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from conftest import read_json
from order_helpers import get_scorer, load_language_model, run_all_stages

import kernel_lib as kl

FIXTURES = Path(__file__).parent / "fixtures/version_1"
ADAPTER_PATH = FIXTURES / "adapter.safetensors"
MODEL_DIRECTORY = FIXTURES / "language_model"
METADATA = {"kind": "Find the Order adapter, version 1"}
LAYER = "layers.1.mlp.up_proj"


@pytest.fixture
def make_run(tmp_path):
    def make_run(**options):
        defaults = {"lm_model": MODEL_DIRECTORY, "output": tmp_path / "out.json", "device": "cpu", "dtype": "float32"}
        return kl.OrderRun(FIXTURES / "split", **defaults | options)

    return make_run


def check_recorded_results(results, variant):
    expected = read_json(FIXTURES / "expected.json")[variant]
    assert {result.id: result.answer for result in results} == {key: expected[key]["answer"] for key in expected}
    for result in results:
        assert result.stage == "search"
        assert result.confidence == pytest.approx(expected[result.id]["confidence"], abs=1e-4)


@pytest.mark.parametrize(("variant", "load_weights"), [("untuned", None), ("adapter", ADAPTER_PATH)])
def test_run_reproduces_version_1_results(make_run, variant, load_weights):
    check_recorded_results(run_all_stages(make_run(load_weights=load_weights)).dialogues, variant)


@pytest.mark.parametrize(("variant", "load_weights"), [("untuned", None), ("adapter", ADAPTER_PATH)])
def test_orderer_reproduces_version_1_results(variant, load_weights):
    prefixes = read_json(FIXTURES / "split/prefix.json")
    dialogues = [
        {
            "id": dialogue_id,
            "turns": [turn["text"] for turn in turns],
            "speakers": [turn["speaker"] for turn in turns],
            "prefix": prefixes[dialogue_id],
        }
        for dialogue_id, turns in read_json(FIXTURES / "split/transcripts.json").items()
    ]
    orderer = kl.Orderer(lm_model=MODEL_DIRECTORY, load_weights=load_weights, device="cpu", dtype="float32")
    check_recorded_results(orderer.order_many(dialogues), variant)


def test_adapter_is_applied_once_after_report_frees_the_model(make_run):
    run = make_run(load_weights=ADAPTER_PATH)
    run.report()
    check_recorded_results(run_all_stages(run).dialogues, "adapter")


def test_version_1_adapter_is_saved_as_version_2_with_the_same_results(make_run, tmp_path):
    run_all_stages(make_run(load_weights=ADAPTER_PATH, save_weights=tmp_path / "saved"))
    expected = safetensors.torch.load_file(ADAPTER_PATH) | {"ensemble_weights": torch.tensor([0, 1, 1]).double()}
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "saved"), expected)
    with safetensors.safe_open(tmp_path / "saved", "pt") as file:
        assert file.metadata() == {"kind": "Find the Order adapter, version 2"}
    check_recorded_results(run_all_stages(make_run(load_weights=tmp_path / "saved")).dialogues, "adapter")


def test_version_2_weights_select_the_members_and_a_later_version_is_refused(make_run, tmp_path):
    tensors = safetensors.torch.load_file(ADAPTER_PATH) | {"ensemble_weights": torch.tensor([1.0, 0, 0])}
    for version in (2, 3):
        safetensors.torch.save_file(
            tensors, tmp_path / f"{version}", {"kind": f"Find the Order adapter, version {version}"}
        )
    check_recorded_results(run_all_stages(make_run(load_weights=tmp_path / "2")).dialogues, "untuned")
    with pytest.raises(kl.SetupError, match="later release"):
        make_run(load_weights=tmp_path / "3")


def test_file_in_the_documented_format_loads(make_run, tmp_path):
    """The file is written without the library, so that a change of the format cannot go unnoticed."""
    model, _ = load_language_model(MODEL_DIRECTORY)
    weights = {name: module.weight for name, module in model.model.named_modules() if name.endswith("_proj")}
    tensors = {"mark": torch.cat([weight[:4, 0] for weight in weights.values()]), "lateness": torch.zeros(131_072)}
    for name, weight in weights.items():
        tensors[f"{name}.down"] = torch.ones(weight.shape[1], 16)
        tensors[f"{name}.up"] = torch.ones(16, len(weight))
    safetensors.torch.save_file(tensors, tmp_path / "adapter", METADATA)
    tuned_model = get_scorer(make_run(load_weights=tmp_path / "adapter")).model.model
    for name, weight in weights.items():
        torch.testing.assert_close(tuned_model.get_submodule(name).weight, weight + 16)
    assert kl.hash_ngrams([5, 70_000]).tolist() == [5, 40_706, 70_000]


@pytest.mark.parametrize(
    ("name", "replacement", "expected_message"),
    [
        ("mark", None, "lacks"),
        ("lateness", None, "lacks"),
        (f"{LAYER}.down", None, "lacks"),
        (f"{LAYER}.up", None, "lacks"),
        ("mark", torch.zeros(2, 2), "has shape"),
        ("lateness", torch.zeros(100), "has shape"),
        (f"{LAYER}.down", torch.zeros(15, 16), "has shape"),
        (f"{LAYER}.down", torch.zeros(16), "has shape"),
        (f"{LAYER}.up", torch.zeros(8, 32), "has shape"),
        (f"{LAYER}.up", torch.zeros(16, 1), "has shape"),
        (f"{LAYER}.up", torch.full((16, 32), torch.nan), "non-finite"),
    ],
)
def test_missing_or_invalid_tensor_is_refused_by_name(make_run, tmp_path, name, replacement, expected_message):
    tensors = safetensors.torch.load_file(ADAPTER_PATH)
    del tensors[name]
    if replacement is not None:
        tensors[name] = replacement
    safetensors.torch.save_file(tensors, tmp_path / "adapter", METADATA)
    (tmp_path / "out.json").write_text("earlier")
    with pytest.raises(kl.SetupError, match=expected_message) as raised:
        make_run(load_weights=tmp_path / "adapter")
    assert repr(name) in str(raised.value)
    assert (tmp_path / "out.json").read_text() == "earlier"


def test_invalid_weights_paths_are_refused_and_no_file_changes(make_run, tmp_path, byte_lm):
    adapter = shutil.copyfile(ADAPTER_PATH, tmp_path / "adapter")
    checkpoint = shutil.copyfile(MODEL_DIRECTORY / "model.safetensors", tmp_path / "checkpoint")
    (tmp_path / "truncated").write_bytes(adapter.read_bytes()[:-9])
    (tmp_path / "out.json").write_text("earlier")
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for options, expected_message in [
        ({"load_weights": tmp_path / "absent"}, "absent"),
        ({"load_weights": tmp_path / "truncated"}, "not a saved"),
        ({"load_weights": checkpoint}, "other weights"),
        ({"load_weights": FIXTURES / "ensemble.safetensors"}, "other weights"),
        ({"load_weights": adapter, "lm_model": byte_lm}, "another language model"),
        ({"load_weights": adapter, "output": adapter}, "both"),
        ({"save_weights": checkpoint}, "would replace"),
        ({"save_weights": tmp_path}, "SAVE_WEIGHTS"),
    ]:
        with pytest.raises(kl.SetupError, match=expected_message):
            make_run(**options)
    assert contents == {path: path.read_bytes() for path in tmp_path.iterdir()}

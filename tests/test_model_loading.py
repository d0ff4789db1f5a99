import shutil

import pytest
import safetensors.torch
import torch
import transformers
from conftest import read_json, write_json
from order_helpers import get_scorer, run_all_stages, write_counting_split, write_noise_bursts
from test_scorer import compute_plain_log_prob

import kernel_lib as kl

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 988097824\n"


@pytest.fixture
def make_run(tmp_path):
    split = write_counting_split(tmp_path / "test", range(1))

    def make_run(lm_model, **options):
        return kl.OrderRun(split, lm_model=lm_model, output=tmp_path / "out.json", device="cpu", **options)

    return make_run


@pytest.fixture
def model_copy(tmp_path, byte_lm):
    return shutil.copytree(byte_lm, tmp_path / "model")


def transform_checkpoint(directory, transform):
    path = directory / "model.safetensors"
    tensors = transform(safetensors.torch.load(path.read_bytes()))
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def rename_tensors(directory):
    transform_checkpoint(directory, lambda tensors: {f"_orig_mod.{name}": tensors[name] for name in tensors})


def remove_one_tensor(directory):
    removed = "model.layers.1.mlp.up_proj.weight"
    transform_checkpoint(directory, lambda tensors: {name: tensors[name] for name in tensors if name != removed})


def reshape_one_tensor(directory):
    transform_checkpoint(directory, lambda tensors: tensors | {"model.norm.weight": torch.ones(7)})


def fill_one_tensor_with_nan(directory):
    transform_checkpoint(directory, lambda tensors: tensors | {"model.norm.weight": torch.full([32], torch.nan)})


def truncate_checkpoint(directory):
    path = directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:9999])


def write_lfs_pointer(directory):
    (directory / "model.safetensors").write_text(LFS_POINTER)


def write_pytorch_lfs_pointer(directory):
    (directory / "model.safetensors").unlink()
    (directory / "pytorch_model.bin").write_text(LFS_POINTER)


def write_tokenizer_lfs_pointer(directory):
    (directory / "tokenizer.json").write_text(LFS_POINTER)


def remove_tokenizer(directory):
    for path in directory.glob("tokenizer*"):
        path.unlink()


def reference_missing_shard(directory):
    write_json(directory / "model.safetensors.index.json", {"weight_map": {"lm_head.weight": "shard-2.safetensors"}})


def set_unknown_model_type(directory):
    write_json(directory / "config.json", read_json(directory / "config.json") | {"model_type": "unreleased"})


@pytest.mark.parametrize("is_unattended", [False, True])
@pytest.mark.parametrize(
    ("damage_model", "expected_message"),
    [
        (rename_tensors, r"lacks \d+ tensors .* unknown ones such as '_orig_mod"),
        (remove_one_tensor, r"lacks 1 tensors such as 'model\.layers\.1\.mlp\.up_proj\.weight'"),
        (reshape_one_tensor, "Cannot load LM_MODEL"),
        (fill_one_tensor_with_nan, "LM_MODEL .*non-finite"),
        (truncate_checkpoint, "damaged"),
        (write_lfs_pointer, "Git LFS pointer"),
        (write_pytorch_lfs_pointer, "Git LFS pointer"),
        (write_tokenizer_lfs_pointer, "Cannot load LM_MODEL|Git LFS pointer"),
        (remove_tokenizer, r"no tokenizer\.json"),
        (reference_missing_shard, r"shard-2\.safetensors is damaged or missing"),
        (set_unknown_model_type, "Cannot load LM_MODEL"),
    ],
)
def test_damaged_model_is_refused_and_the_output_is_unchanged(
    make_run, model_copy, tmp_path, clock, damage_model, expected_message, is_unattended
):
    damage_model(model_copy)
    (tmp_path / "out.json").write_text("earlier")
    budget = kl.Budget(600, clock=clock, start_time=clock.now if is_unattended else None)
    with pytest.raises(kl.SetupError, match=expected_message):
        make_run(model_copy, budget=budget)
    assert (tmp_path / "out.json").read_text() == "earlier"


def test_tokenizer_of_another_model_is_refused(make_run, model_copy, smol_lm):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smol_lm / name, model_copy / name)
    with pytest.raises(kl.SetupError, match="does not fit the model"):
        make_run(model_copy)


def link_files_except(source, destination, excluded_name):
    destination.mkdir()
    for path in source.iterdir():
        if path.name != excluded_name:
            (destination / path.name).symlink_to(path)
    return destination


def test_whisper_without_its_generation_config_is_refused(tmp_path, whisper_tiny):
    directory = link_files_except(whisper_tiny, tmp_path / "whisper", "generation_config.json")
    with pytest.raises(kl.SetupError, match=r"generation_config\.json"):
        kl.find_model(kl.ASR_KIND, directory)


def test_whisper_with_missing_tensors_is_refused_and_the_output_is_unchanged(tmp_path, whisper_tiny, byte_lm):
    directory = link_files_except(whisper_tiny, tmp_path / "whisper", "model.safetensors")
    safetensors.torch.save_file({"unrelated": torch.zeros(1)}, directory / "model.safetensors", {"format": "pt"})
    for chunk in range(4):
        write_noise_bursts(tmp_path / f"test/0/chunk_{chunk}.wav", 0.5)
    (tmp_path / "out.json").write_text("earlier")
    with pytest.raises(kl.SetupError, match=r"whisper lacks \d+ tensors"):
        kl.OrderRun(tmp_path / "test", asr_model=directory, lm_model=byte_lm, output=tmp_path / "out.json")
    assert (tmp_path / "out.json").read_text() == "earlier"


def test_contest_model_is_preferred_in_any_directory(tmp_path, byte_lm, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODELS_DIR", str(tmp_path / "mounted"))
    for directory in (tmp_path / "mounted/SmolLM2-360M", tmp_path / "models/qwen2.5-0.5b"):
        directory.parent.mkdir()
        directory.symlink_to(byte_lm)
        assert kl.find_model(kl.LM_KIND, None).name == directory.name


def save_random_model(directory, tokenizer, family, overrides):
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.2,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model


def check_longest_dialogue(scorer, plain_model, tolerance):
    """Compare the scorer with `plain_model` on turns that the tokenizer has to shorten."""
    config = kl.PairConfig()
    turns = [("AB"[index % 2], f"Turn {index} is long. " * 10) for index in range(6)]
    header, lines = kl.tokenize_dialogue(scorer, turns, len(turns), config)
    tokens = header + [token for line in lines for token in line]
    (context,) = scorer.extend_contexts([kl.Request.from_start(tokens)], kl.KVCache(scorer), config, kl.Budget(1e6))
    assert context.log_prob == pytest.approx(compute_plain_log_prob(plain_model, tokens[:1], tokens[1:]), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-3)])
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gemma2", {"head_dim": 8}),
        ("gemma2", {"head_dim": 8, "attn_logit_softcapping": None, "final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 8.0}),
        ("cohere", {}),
        ("mistral", {"sliding_window": 16}),
        ("mistral", {"sliding_window": 128}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 128}),
        ("llama4_text", {"head_dim": 8, "attention_chunk_size": 128, "intermediate_size_mlp": 64, "moe_layers": []}),
        ("bloom", {}),
        ("mamba", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
    ids=str,
)
def test_unusual_architecture_is_exact_or_refused(make_run, tmp_path, tokenizer, family, overrides, dtype, tolerance):
    plain_model = save_random_model(tmp_path / "model", tokenizer, family, overrides)
    try:
        run = make_run(tmp_path / "model", dtype=dtype)
    except kl.SetupError as error:
        assert f"{type(plain_model).__name__}, which the scorer cannot run" in str(error)
    else:
        check_longest_dialogue(get_scorer(run), plain_model, tolerance)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("granite", {"attention_multiplier": 0.1}), ("mistral", {"sliding_window": 300}), ("gpt2", {"n_positions": 300})],
    ids=str,
)
def test_reproducible_architecture_is_accepted_and_exact(make_run, tmp_path, tokenizer, family, overrides):
    plain_model = save_random_model(tmp_path / "model", tokenizer, family, overrides)
    run = run_all_stages(make_run(tmp_path / "model", dtype="float32"))
    check_longest_dialogue(get_scorer(run), plain_model, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_model_runs_in_the_requested_dtype(make_run, byte_lm, dtype):
    run = run_all_stages(make_run(byte_lm, dtype=dtype))
    assert get_scorer(run).model.dtype == dtype

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

import kernel_lib as kl
from tools import fetch_models, make_demo, make_shazam_data, make_split, random_contest

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Clock:
    """A fake monotonic clock. Tests advance it by adding seconds to `now`."""

    now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def unlimited_budget():
    return kl.Budget(1e6)


@pytest.fixture(scope="session")
def whisper_tiny():
    return fetch_models.download("whisper-tiny")


@pytest.fixture(scope="session")
def smol_lm():
    return fetch_models.download("SmolLM2-135M")


@pytest.fixture(scope="session")
def random_qwen(tmp_path_factory):
    """The directory of a small Qwen2 with random weights and the real vocabulary, from its makers' own package."""
    cache = tmp_path_factory.mktemp("qwen-vocabulary")
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", cache, "qwen-agent==0.0.34"]
    subprocess.run(command, check=True)
    vocabulary = zipfile.ZipFile(next(cache.glob("*.whl"))).extract("qwen_agent/utils/qwen.tiktoken", cache)
    converted = TikTokenConverter(vocabulary, QWEN_PATTERN, extra_special_tokens=["<|endoftext|>"]).converted()
    directory = tmp_path_factory.mktemp("qwen")
    transformers.PreTrainedTokenizerFast(tokenizer_object=converted, eos_token="<|endoftext|>").save_pretrained(
        directory
    )
    torch.manual_seed(0)
    config = transformers.Qwen2Config(
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.3,  # large enough that context changes the scores
    )
    transformers.Qwen2ForCausalLM(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def tokenizer():
    """A tokenizer with one token per byte."""
    return random_contest.create_byte_tokenizer()


@pytest.fixture(scope="session")
def byte_lm(tmp_path_factory, tokenizer):
    """The directory of a Qwen2 with random weights that is small enough to train in a test."""
    directory = tmp_path_factory.mktemp("byte_lm")
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(vocab_size=257, num_hidden_layers=2, initializer_range=0.2, **shape)
    transformers.Qwen2ForCausalLM(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def sample_dialogues():
    """Short model-written dialogues."""
    dialogues = make_split.read_dialogues(make_demo.DIALOGUES, "test_public")
    return [dialogue for dialogue in dialogues if len(dialogue["turns"]) <= 10]


@pytest.fixture
def recorder():
    """A new speech synthesizer for each test, because its noise depends on its earlier calls."""
    return make_split.create_piper_recorder()


@pytest.fixture(scope="session")
def spoken_split(tmp_path_factory, sample_dialogues):
    directory = tmp_path_factory.mktemp("spoken") / "test_public"
    make_split.write_split(sample_dialogues, directory, make_split.create_piper_recorder())
    return directory


@pytest.fixture
def text_split(tmp_path, sample_dialogues):
    make_split.write_split(sample_dialogues[:4], tmp_path / "text", None)
    return tmp_path / "text"


@pytest.fixture
def embeddings(tmp_path):
    """A small simulated Video Shazam data set, with narrow embeddings."""
    rng = np.random.default_rng(0)
    audio, video, source = make_shazam_data.simulate(4000, rng)
    make_shazam_data.write_contest_files(tmp_path / "data", (audio[:, :96], video[:, :160], source), 2000, 100, rng)
    return tmp_path / "data"


def read_doc_examples(page):
    """Return the Python code blocks of the Markdown file `page` as one program."""
    text = (Path(kl.__file__).parent / page).read_text("utf-8")
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def read_json(path):
    return json.loads(Path(path).read_text())


def write_json(path, content):
    Path(path).write_text(json.dumps(content))

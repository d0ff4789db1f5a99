from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from conftest import read_json

import kernel_lib as kl

TURNS = ["Fine, thanks.", "Hello!", "Goodbye.", "Hi, how are you?", "Good to hear.", "See you."]
SPEAKERS = ["Ann", "Ann", "Ann", "Bob", "Bob", "Bob"]
PREFIX = [1, 3]


@pytest.fixture
def make_orderer(byte_lm):
    def make_orderer(**options):
        return kl.Orderer(**{"lm_model": byte_lm, "device": "cpu", "dtype": "float32"} | options)

    return make_orderer


@pytest.fixture(scope="module")
def orderer(byte_lm, whisper_tiny):
    return kl.Orderer(asr_model=whisper_tiny, lm_model=byte_lm, device="cpu", dtype="float32")


@pytest.fixture(scope="module")
def audio_paths(spoken_split):
    """The first six turns of a dialogue, in their true order."""
    true_order = kl.invert_permutation(read_json(spoken_split / "answers.json")["1"])
    return [spoken_split / f"1/chunk_{chunk}.wav" for chunk in true_order[:6]]


@pytest.fixture(scope="module")
def audio_result(orderer, audio_paths):
    return orderer.order(audio_paths, prefix=[0, 1])


def get_outcome(result):
    assert result.stage == "search"
    return result.order, result.transcripts, result.speakers, pytest.approx(result.confidence, abs=1e-4)


def test_pretrained_model_orders_plain_strings(make_orderer, smol_lm):
    turns = ["It's Anna. And yours?", "Nice to meet you, Tom.", "Hello! What's your name?", "My name is Tom."]
    result = make_orderer(lm_model=smol_lm).order(turns, search=False)
    assert result.order == [2, 0, 3, 1]
    assert result.speakers == ["B", "B", "A", "A"]


@pytest.mark.parametrize("speakers", [None, SPEAKERS, SPEAKERS[::-1], "BBBAAA", np.array([0, 0, 0, 1, 1, 1])], ids=str)
@pytest.mark.parametrize("prefix", [None, [], [3], PREFIX, np.array([1, 3, 0])], ids=str)
def test_text_is_ordered_with_or_without_speakers_and_prefix(orderer, speakers, prefix):
    result = orderer.order(TURNS, speakers=speakers, prefix=prefix)
    assert result.stage == "search"
    assert kl.is_permutation(result.order, len(TURNS))
    assert result.answer == np.argsort(result.order).tolist()
    assert result.transcripts == TURNS
    assert 0.5 <= result.confidence <= 1
    assert not result.problems
    if prefix is not None:
        assert result.order[: len(prefix)] == list(prefix)
    if speakers is None:
        assert set(result.speakers) == {"A", "B"}
    else:
        assert result.speakers == list(speakers)


def test_speaker_names_do_not_change_the_order(orderer):
    results = [orderer.order(TURNS, speakers=speakers, prefix=PREFIX) for speakers in (SPEAKERS, SPEAKERS[::-1])]
    assert results[0].order == results[1].order
    assert results[0].confidence == pytest.approx(results[1].confidence)
    assert results[0].confidence != pytest.approx(orderer.order(TURNS, prefix=PREFIX).confidence)


@pytest.mark.parametrize(
    ("turns", "prefix", "expected_order"), [([], None, []), (["Hi."], None, [0]), (["b", "a"], [1], [1, 0])]
)
def test_dialogue_with_one_possible_order_is_certain(orderer, turns, prefix, expected_order):
    result = orderer.order(turns, prefix=prefix)
    assert result.order == expected_order
    assert result.confidence == 1


@pytest.mark.parametrize("prompt_header", ["", "\n", "Dialogue: ", "Dialogue:\n\n"])
def test_any_prompt_header_works_without_a_prefix(make_orderer, prompt_header):
    assert make_orderer(config={"prompt_header": prompt_header}).order(TURNS).stage == "search"


def test_order_many_matches_separate_calls_in_input_order(orderer):
    labeled = {"turns": TURNS, "speakers": SPEAKERS, "prefix": PREFIX}
    results = orderer.order_many([{"id": "z", **labeled}, TURNS[:4]])
    assert [result.id for result in results] == ["z", "1"]
    assert get_outcome(results[0]) == get_outcome(orderer.order(**labeled))
    assert get_outcome(results[1]) == get_outcome(orderer.order(TURNS[:4]))
    assert orderer.order_many([]) == []


def test_search_false_stops_after_the_pair_model(orderer):
    assert orderer.order(TURNS, search=False).stage == "pairs"


def test_budget_applies_to_one_call(orderer, capsys):
    assert orderer.order(TURNS, budget=0.001).stage == "prefix"
    assert "ran out of time" in capsys.readouterr().out
    assert orderer.order(TURNS, budget=60).stage == "search"
    assert orderer.order(TURNS, budget=kl.Budget(60)).stage == "search"


def test_configure_applies_to_later_calls(make_orderer):
    orderer = make_orderer()
    default_outcome = get_outcome(orderer.order(TURNS))
    orderer.configure(pair_temperature=5)
    expected = get_outcome(make_orderer(config="pair_temperature=5").order(TURNS))
    assert get_outcome(orderer.order(TURNS)) == expected != default_outcome
    with pytest.raises(kl.SetupError, match="pair_temprature"):
        orderer.configure(pair_temprature=1)


def test_audio_paths_are_transcribed_and_diarized(audio_result):
    assert audio_result.stage == "search"
    assert all(audio_result.transcripts)
    assert audio_result.speakers == ["A", "B"] * 3
    assert audio_result.order[:2] == [0, 1]


@pytest.mark.parametrize(
    "convert",
    [
        lambda path, _: str(path),
        lambda _, samples: np.c_[samples, samples],
        lambda _, samples: torch.tensor(np.stack([samples, samples])),
        lambda _, samples: (samples * 2**15).astype(np.int16),
    ],
    ids=["string", "channels last", "tensor with channels first", "mono int16"],
)
def test_every_audio_input_form_matches_paths(orderer, audio_paths, audio_result, convert):
    turns = [convert(path, soundfile.read(path)[0]) for path in audio_paths]
    result = orderer.order(turns, prefix=[0, 1], sample_rate=soundfile.info(audio_paths[0]).samplerate)
    assert get_outcome(result) == get_outcome(audio_result)


def test_empty_audio_array_costs_only_its_turn(orderer, audio_paths):
    result = orderer.order([*audio_paths[:3], np.zeros(0)], prefix=[0, 1], sample_rate=16_000)
    assert result.stage == "search"
    assert result.problems == ["turn 3 contains no speech; ordered without a transcript"]


def test_audio_is_ordered_without_a_prefix(orderer, audio_paths):
    result = orderer.order(audio_paths)
    assert result.stage == "search"
    assert result.speakers in (["A", "B"] * 3, ["B", "A"] * 3)


def test_given_speakers_replace_diarization(orderer, audio_paths):
    speakers = ["Ann", "Bob", "Bob", "Ann"]
    result = orderer.order(audio_paths[:4], speakers=speakers, prefix=[0, 1])
    assert result.speakers == speakers
    assert result.order == [0, 1, 3, 2]


def test_silent_array_is_placed_and_named(orderer, capsys):
    result = orderer.order([np.zeros(8000)] * 3, sample_rate=16_000)
    assert kl.is_permutation(result.order, 3)
    assert "turn 2 contains no speech" in result.problems[2]
    assert "turn 2 contains no speech" in capsys.readouterr().out


def test_each_model_loads_once_and_no_file_is_written(make_orderer, whisper_tiny, tmp_path, monkeypatch):
    loaded_classes = []
    from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__

    def record_load(model_class, *arguments, **keywords):
        loaded_classes.append(model_class.__name__)
        return from_pretrained(model_class, *arguments, **keywords)

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(record_load))
    monkeypatch.chdir(tmp_path)
    orderer = make_orderer(asr_model=whisper_tiny)
    orderer.order(TURNS)
    assert loaded_classes == ["Qwen2ForCausalLM"]
    for padding_frames in (15, 30):
        orderer.configure(padding_frames=padding_frames)
        results = orderer.order_many([TURNS, [np.zeros(8000)] * 3], sample_rate=16_000)
        assert [result.stage for result in results] == ["search", "search"]
    assert loaded_classes == ["Qwen2ForCausalLM", "WhisperForConditionalGeneration"]
    assert not list(tmp_path.iterdir())


def test_missing_whisper_is_an_error_only_for_audio(make_orderer):
    orderer = make_orderer(asr_model="absent-whisper")
    with pytest.raises(kl.SetupError, match="absent-whisper"):
        orderer.order([np.zeros(8000)] * 3, sample_rate=16_000)
    assert orderer.order(TURNS).stage == "search"


def test_missing_language_model_is_an_error_in_the_constructor(make_orderer):
    with pytest.raises(kl.SetupError, match="absent-model"):
        make_orderer(lm_model="absent-model")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"turns": "Hello. Hi."}, "turns must be a list"),
        ({"turns": None}, "turns must be a list"),
        ({"turns": ["Hi."] * 63}, "63 turns is past the limit"),
        ({"turns": [1, 2, 3]}, "not a int"),
        ({"turns": ["Hi.", None]}, "not a NoneType"),
        ({"turns": ["Hi.", np.zeros(9)], "sample_rate": 8000}, "mix audio with text"),
        ({"turns": ["absent_0.wav", "absent_1.wav"]}, r"absent_0\.wav does not exist"),
        ({"turns": ["my data/0.wav", "my data/1.wav"]}, r"0\.wav does not exist"),
        ({"turns": [Path("absent")]}, "absent does not exist"),
        ({"turns": [np.zeros(9)]}, "require sample_rate"),
        ({"turns": [np.zeros(9)], "sample_rate": 0}, "require sample_rate"),
        ({"turns": [np.zeros((2, 2, 2))], "sample_rate": 8000}, r"not shape \(2, 2, 2\)"),
        ({"speakers": ["A", "B"]}, "each of the 6 turns"),
        ({"speakers": "ABCABC"}, "one of two labels"),
        ({"speakers": 2}, "speakers must"),
        ({"prefix": [0, 0]}, "distinct indices below 6"),
        ({"prefix": [6]}, "distinct indices below 6"),
        ({"prefix": [-1]}, "distinct indices below 6"),
        ({"prefix": 2}, "prefix must be a flat list"),
        ({"prefix": [0, [1]]}, "prefix must be a flat list"),
        ({"turns": ["turn 1.wav", "turn 2.wav"]}, "turn 1.wav does not exist"),
        ({"prefix": ["Hello!"]}, "prefix must be a list"),
        ({"budget": "soon"}, "positive number of seconds"),
    ],
)
def test_invalid_argument_is_refused(orderer, arguments, expected_message):
    with pytest.raises(kl.SetupError, match=expected_message):
        orderer.order(**{"turns": TURNS} | arguments)


@pytest.mark.parametrize(
    ("dialogues", "expected_message"),
    [
        (TURNS, "turns must be a list"),
        ([{"turns": TURNS, "speaker": SPEAKERS}], "Dialogue 0 has the keys"),
        ([TURNS, {"prefix": PREFIX}], "Dialogue 1 has the keys"),
        ([TURNS, {"id": 0, "turns": TURNS}], "id must be distinct"),
    ],
)
def test_order_many_refuses_invalid_dialogues(orderer, dialogues, expected_message):
    with pytest.raises(kl.SetupError, match=expected_message):
        orderer.order_many(dialogues)

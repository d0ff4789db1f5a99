import itertools
import json

import numpy as np
import pytest
from conftest import read_json, write_json
from order_helpers import write_counting_split

import kernel_lib as kl


def write_audio_split(directory, file_names, prefix):
    """Write a split with one dialogue, "d", whose files are empty."""
    (directory / "d").mkdir()
    for name in file_names:
        (directory / "d" / name).touch()
    write_json(directory / "prefix.json", {"d": prefix})


def list_chunk_names(count, start=0):
    return [f"chunk_{number}.wav" for number in range(start, start + count)]


def read_results(directory):
    return [kl.DialogueResult(dialogue, kl.predict_prefix_first(dialogue)) for dialogue in kl.read_split(directory)]


def test_example_from_the_task_statement():
    """[2, 0, 1] means that chunk 1 is first, chunk 2 second and chunk 0 last."""
    dialogue = kl.Dialogue("17", (None,) * 3, prefix=(1, 2))
    result = kl.DialogueResult(dialogue, kl.predict_prefix_first(dialogue))
    assert result.order == [1, 2, 0]
    assert result.answer == [2, 0, 1]
    assert kl.score_answers({"17": [2, 0, 1]}, {"17": [2, 0, 1]}) == 100
    assert kl.score_answers({"17": [0, 1, 2]}, {"17": [2, 0, 1]}) == pytest.approx(100 / 3)
    assert kl.score_answers({"17": [0, 2, 1]}, {"17": [2, 0, 1]}) == 0


@pytest.mark.parametrize("answer", [None, [0, 1], [0, 1, 1], [1, 2, 3], [0.0, 1.0, 2.0], [False, True, 2], "012"])
def test_non_permutation_scores_zero(answer):
    assert kl.score_answers({"a": answer}, {"a": [0, 1, 2], "one turn": [0]}) == 50


@pytest.mark.parametrize("true_answer", [[2.0, 0.0, 1.0], ["2", "0", "1"], ["2.0", 0, " 1"]])
def test_true_answers_may_be_floats_or_strings(true_answer):
    assert kl.score_answers({"a": [2, 0, 1]}, {"a": true_answer}) == 100
    assert kl.score_answers({"a": [0, 1, 2]}, {"a": true_answer}) == pytest.approx(100 / 3)


def test_true_answers_as_strings_are_compared_numerically():
    answer = list(range(12))
    assert kl.score_answers({"a": answer}, {"a": [str(position) for position in answer]}) == 100


@pytest.mark.parametrize("truth", [{}, {"a": [0, 0, 1]}, {"a": [0, 1.5, 2]}, {"a": "012"}, {"a": None}])
def test_invalid_true_answers_are_refused(truth):
    with pytest.raises(kl.SetupError, match="true answer"):
        kl.score_answers({"a": [0, 1, 2]}, truth)


def test_metric_counts_concordant_pairs():
    rng = np.random.default_rng(0)
    for size in rng.integers(2, 21, 100):
        answer = rng.permutation(size).tolist()
        truth = rng.permutation(size).tolist()
        pairs = itertools.combinations(range(size), 2)
        is_concordant = [(answer[i] < answer[j]) == (truth[i] < truth[j]) for i, j in pairs]
        assert kl.score_dialogue(answer, truth) == pytest.approx(np.mean(is_concordant))


def test_chunks_sort_numerically_and_hidden_files_are_ignored(tmp_path):
    file_names = [*list_chunk_names(10), "chunk_10.WAV", "chunk_11.flac", "._chunk_0.wav", ".DS_Store"]
    write_audio_split(tmp_path, file_names, [10, 2])
    for name in (".ipynb_checkpoints", "__MACOSX"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "chunk_0.wav").touch()
    (tmp_path / "prefix.json").write_text(json.dumps({"d": [10, 2]}), encoding="utf-8-sig")
    (result,) = read_results(tmp_path)
    assert [path.stem for path in result.dialogue.audio] == [f"chunk_{number}" for number in range(12)]
    assert result.order == [10, 2, 0, 1, 3, 4, 5, 6, 7, 8, 9, 11]
    assert not result.problems


def test_missing_chunk_is_placed_and_named(tmp_path):
    write_audio_split(tmp_path, ["chunk_0.wav", "chunk_1.wav", "chunk_3.wav"], [3, 0])
    (result,) = read_results(tmp_path)
    assert result.order == [3, 0, 1, 2]
    assert "chunk_2" in result.problems[0]


def test_chunks_numbered_from_one_give_a_permutation_of_the_files(tmp_path):
    write_audio_split(tmp_path, list_chunk_names(4, start=1), [4, 1])
    (result,) = read_results(tmp_path)
    assert [path.name for path in result.dialogue.audio] == list_chunk_names(4, start=1)
    assert result.order == [3, 0, 1, 2]
    (problem,) = result.problems
    assert "entry 0 of its answer is chunk_1" in problem


def test_one_dialogue_without_chunk_zero_has_lost_a_file(tmp_path):
    write_audio_split(tmp_path, list_chunk_names(3, start=1), [3, 1])
    (tmp_path / "e").mkdir()
    (tmp_path / "e/chunk_0.wav").touch()
    result, _ = read_results(tmp_path)
    assert result.order == [3, 1, 0, 2]
    assert "first chunk_0" in result.problems[0]


@pytest.mark.parametrize("stray_name", ["chunk_9999.wav", "chunk_20.wav", "chunk_2 (1).wav", "chunk_2.mp3"])
def test_stray_chunk_is_ignored_and_named(tmp_path, stray_name):
    write_audio_split(tmp_path, [*list_chunk_names(5), stray_name], [4, 1])
    (result,) = read_results(tmp_path)
    assert [path.name for path in result.dialogue.audio] == list_chunk_names(5)
    assert result.order == [4, 1, 0, 2, 3]
    (problem,) = result.problems
    assert f"{stray_name} is ignored" in problem


def test_opus_chunk_is_a_turn(tmp_path):
    write_audio_split(tmp_path, [*list_chunk_names(3), "chunk_3.opus"], [3, 1])
    (result,) = read_results(tmp_path)
    assert result.dialogue.audio[3].name == "chunk_3.opus"
    assert not result.problems


def test_unrelated_subdirectory_is_not_a_dialogue(tmp_path, text_split):
    audio_split = tmp_path / "audio"
    audio_split.mkdir()
    write_audio_split(audio_split, list_chunk_names(3), [0, 1])
    for split in (audio_split, text_split):
        (split / "notes").mkdir()
        (split / "notes/readme.txt").touch()
        assert {dialogue.id for dialogue in kl.read_split(split)} == read_json(split / "prefix.json").keys()


@pytest.mark.parametrize(
    ("entry", "expected_prefix"),
    [(None, ()), ([1, 1], (1,)), ([2, 9], (2,)), ([-1, 2], ()), ("12", ()), (7, ()), ([], ())],
)
def test_invalid_prefix_is_named_and_its_valid_start_kept(tmp_path, entry, expected_prefix):
    write_audio_split(tmp_path, list_chunk_names(4), entry)
    (result,) = read_results(tmp_path)
    assert result.dialogue.prefix == expected_prefix
    assert kl.is_permutation(result.answer, 4)
    assert "prefix" in result.problems[0]


def test_any_prefix_gives_a_valid_answer():
    rng = np.random.default_rng(0)
    for _ in range(300):
        turn_count = int(rng.integers(6))
        prefix, _ = kl.parse_prefix(rng.integers(-1, 7, rng.integers(5)).tolist(), range(turn_count))
        prediction = kl.predict_prefix_first(kl.Dialogue("d", (None,) * turn_count, prefix))
        assert kl.is_permutation(list(prediction.order), turn_count)
        assert 0.5 <= prediction.confidence <= 1


def test_text_split_needs_no_subdirectories(tmp_path):
    turns = [{"text": "Hi.", "speaker": "b"}, {"text": "Yo.", "speaker": "C"}]
    write_json(tmp_path / "transcripts.json", {"x": turns})
    write_json(tmp_path / "prefix.json", {"x": [1, 0]})
    (result,) = read_results(tmp_path)
    assert result.transcripts == ["Hi.", "Yo."]
    assert result.voices == [-kl.MAX_SPEAKER_LOG_ODDS, 0]
    assert "turn 1" in result.problems[0]


def test_audio_takes_precedence_over_transcripts(tmp_path):
    write_audio_split(tmp_path, list_chunk_names(3), [0, 1])
    write_json(tmp_path / "transcripts.json", {"d": [{"text": "Stale.", "speaker": "A"}], "gone": []})
    (result,) = read_results(tmp_path)
    assert result.dialogue.turn_count == 3
    assert result.transcripts == []


def test_unusable_split_is_named(tmp_path):
    with pytest.raises(kl.SetupError, match="absent"):
        kl.read_split(tmp_path / "absent")
    with pytest.raises(kl.SetupError, match="No dialogues"):
        kl.read_split(tmp_path)
    (tmp_path / "prefix.json").write_text("{")
    with pytest.raises(kl.SetupError, match=r"prefix\.json"):
        kl.read_split(tmp_path)


@pytest.mark.parametrize("name", ["text/answers.json", "text_answers.json"])
def test_labels_are_found_in_either_layout_and_never_overwritten(tmp_path, text_split, name):
    (text_split / "answers.json").rename(tmp_path / name)
    assert kl.find_labels_path(text_split) == tmp_path / name
    with pytest.raises(kl.SetupError, match="true answers"):
        kl.validate_output_path(tmp_path / name, [])
    kl.validate_output_path(tmp_path / "answers.json", [text_split])
    kl.validate_output_path(tmp_path / "my_answers.json", [text_split])


def test_labels_beside_a_split_are_found_through_a_symlink(tmp_path, text_split):
    (text_split / "answers.json").rename(tmp_path / "text_answers.json")
    (tmp_path / "link").symlink_to(text_split)
    assert kl.find_labels_path(tmp_path / "link").samefile(tmp_path / "text_answers.json")


def test_only_valid_training_labels_are_used(tmp_path):
    split = write_counting_split(tmp_path / "train", range(10, 20))
    truth = read_json(split / "answers.json")
    converted = {"13": list(map(float, truth["13"])), "14": list(map(str, truth["14"]))}
    invalid = {"10": None, "11": [0] * 8, "12": [1, 0], "99": [0, 1, 2, 3]}
    write_json(split / "answers.json", truth | converted | invalid)
    (split / "prefix.json").unlink()
    labeled = kl.read_labeled_dialogues(split, None)
    answers = {dialogue.id: kl.invert_permutation(true_order) for dialogue, true_order in labeled}
    assert answers == {dialogue_id: answer for dialogue_id, answer in truth.items() if int(dialogue_id) > 12}
    assert all(dialogue.prefix == true_order[:2] for dialogue, true_order in labeled)

"""Shuffle dialogues that are in their true order into a contest-format split.

The source is a JSON list of {"id": ..., "turns": [...]}, whose turns are spoken by two synthetic Piper voices or, with
--text, written to transcripts.json. It can also be a directory of recordings, <id>/<turn number>.<audio suffix>.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

VOICE_NAMES = ("ljspeech", "john")
CONTEST_SAMPLE_RATE = 44_100  # Hz
# libsndfile cannot decode the last four. Such a file is reported, because skipping it would drop a turn.
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif", ".m4a", ".aac", ".webm", ".wma")

type Recorder = Callable[[Any, int, Path], None]  # (turn, voice 0 or 1, the WAV file to write)


def create_piper_recorder() -> Recorder:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from piper_tts import PiperVoice

    onnxruntime.set_seed(0)  # Piper samples noise inside its graph.
    voices = []
    for name in VOICE_NAMES:
        file_name = f"en/en_US/{name}/medium/en_US-{name}-medium.onnx"
        model_path = hf_hub_download("rhasspy/piper-voices", file_name)
        config_path = hf_hub_download("rhasspy/piper-voices", f"{file_name}.json")
        voices.append(PiperVoice.load(model_path, config_path))

    def synthesize_turn(text: str, voice: int, path: Path) -> None:
        sentences = [chunk.audio_float_array for chunk in voices[voice].synthesize(text)]
        samples = 0.8 * np.concatenate([np.zeros(1, np.float32), *sentences])
        resampled = soxr.resample(samples, voices[voice].config.sample_rate, CONTEST_SAMPLE_RATE)
        soundfile.write(path, resampled, CONTEST_SAMPLE_RATE)

    return synthesize_turn


def copy_recording(source: Path, _voice: int, path: Path) -> None:
    """A `Recorder` for turns that are audio files: convert `source` to a WAV file at the contest's sample rate."""
    try:
        samples, sample_rate = soundfile.read(source, dtype="float32")
    except soundfile.LibsndfileError as error:
        hint = f"Convert it to WAV, and delete the incomplete {path.parent.parent}."
        raise SystemExit(f"Cannot read {source} ({error.error_string}). {hint}") from None
    soundfile.write(path, soxr.resample(samples, sample_rate, CONTEST_SAMPLE_RATE), CONTEST_SAMPLE_RATE)


def list_recorded_dialogues(directory: Path) -> list[dict[str, Any]]:
    """Return {"id": ..., "turns": [path, ...]} for each subdirectory of numbered audio files, in numeric order."""
    dialogues = []
    for subdirectory in sorted(directory.glob("[!.]*/"), key=lambda path: (len(path.name), path.name)):
        paths = [path for path in subdirectory.glob("[!.]*") if path.suffix.lower() in AUDIO_SUFFIXES]
        turn_paths = {int(path.stem): path for path in paths if path.stem.isdecimal()}
        if len(turn_paths) < len(paths):
            raise SystemExit(f"Each audio file in {subdirectory} must be named by a distinct turn number, as in 0.wav.")
        if turn_paths:
            dialogues.append({"id": subdirectory.name, "turns": [path for _, path in sorted(turn_paths.items())]})
    if not dialogues:
        raise SystemExit(f"{directory} contains no recordings named <id>/<turn number>.wav, .flac, .ogg or .mp3.")
    return dialogues


def validate_ids(dialogue_ids: Sequence[str]) -> None:
    for dialogue_id, count in Counter(dialogue_ids).items():
        if count > 1:
            raise SystemExit(f"{count} dialogues have the id {dialogue_id!r}. Each needs a distinct id.")
        if Path(dialogue_id).name != dialogue_id or dialogue_id[:1] in ("", "."):
            raise SystemExit(f"The dialogue id {dialogue_id!r} cannot be the name of a visible directory.")


def write_split(
    dialogues: Sequence[Mapping[str, Any]], output_directory: Path, recorder: Recorder | None, seed: int = 0
) -> None:
    """Shuffle each dialogue into `output_directory`, as audio from `recorder` or, if that is None, as text."""
    if output_directory.exists() and (output_directory.is_file() or any(output_directory.iterdir())):
        raise SystemExit(f"{output_directory} is not empty. Choose a new directory, or delete this one.")
    dialogue_ids = [str(dialogue["id"]) for dialogue in dialogues]
    validate_ids(dialogue_ids)
    output_directory.mkdir(parents=True, exist_ok=True)
    transcripts = {}
    prefixes = {}
    answers = {}
    for dialogue_id, dialogue in zip(dialogue_ids, dialogues, strict=True):
        turns = dialogue["turns"]
        rng = np.random.default_rng([seed, *dialogue_id.encode()])
        positions = rng.permutation(len(turns)).tolist()  # By chunk.
        first_voice = int(rng.integers(2))
        answers[dialogue_id] = positions
        prefixes[dialogue_id] = np.argsort(positions)[:2].tolist()
        if recorder:
            dialogue_directory = output_directory / dialogue_id
            dialogue_directory.mkdir()
            for chunk, position in enumerate(positions):
                recorder(turns[position], (first_voice + position) % 2, dialogue_directory / f"chunk_{chunk}.wav")
        else:
            transcripts[dialogue_id] = [
                {"text": turns[position], "speaker": "AB"[position % 2]} for position in positions
            ]
    for name, content in {"transcripts.json": transcripts, "prefix.json": prefixes, "answers.json": answers}.items():
        if content:
            (output_directory / name).write_text(json.dumps(content))


def parse_dialogue(entry: object, index: int) -> dict[str, Any]:
    """Validate one entry of the list. An entry that is only a list of turns gets its `index` as its id."""
    dialogue = entry if isinstance(entry, dict) else {"id": index, "turns": entry}
    dialogue_id = dialogue.get("id")
    turns = dialogue.get("turns")
    if isinstance(dialogue_id, float) and dialogue_id.is_integer():  # Data frames export 7 as 7.0.
        dialogue_id = int(dialogue_id)
    if not isinstance(dialogue_id, int | str):
        raise ValueError(f'entry {index} has no "id" that is an integer or a string')
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, str) for turn in turns):
        raise ValueError(f'entry {index} has no "turns" that is a non-empty list of strings')
    return {**dialogue, "id": dialogue_id}


def read_dialogues(path: Path, key: str | None) -> list[dict[str, Any]]:
    """Return the list of dialogues that is the JSON file `path`, or is under `key` in it."""
    try:
        content = json.loads(path.read_bytes())
        if key or isinstance(content, dict):
            keys = list(content) if isinstance(content, dict) else []
            if key not in keys:
                raise ValueError(f"--key must name one of its top-level keys, {keys[:5]}")
            content = content[key]
        if not isinstance(content, list) or not content:
            raise ValueError(f"it contains {json.dumps(content)[:60]}")
        return [parse_dialogue(entry, index) for index, entry in enumerate(content)]
    except (OSError, ValueError) as error:
        expected = 'a UTF-8 JSON list of {"id": ..., "turns": ["...", ...]}'
        raise SystemExit(f"Cannot read {path} as {expected}: {error}.") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dialogues", type=Path, help="a JSON file, or a directory of recordings")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--key", help="take the list from under this key of a JSON object")
    parser.add_argument("--first", type=int, help="use only this many dialogues")
    parser.add_argument("--text", action="store_true", help="write a text split")
    parser.add_argument("--seed", type=int, default=0, help="of the shuffle")
    args = parser.parse_args()
    if not args.dialogues.is_dir():
        dialogues = read_dialogues(args.dialogues, args.key)
        recorder = None if args.text else create_piper_recorder()
    elif args.text or args.key:
        parser.error("--text and --key need a JSON file. To transcribe recordings, use kernel_lib.export_transcripts.")
    else:
        dialogues = list_recorded_dialogues(args.dialogues)
        recorder = copy_recording
    write_split(dialogues[: args.first], args.output_directory, recorder, args.seed)


if __name__ == "__main__":
    main()

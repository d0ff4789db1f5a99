"""Measure speech recognition and the speaker split on recordings, beside other recognizers.

The directory contains audio files and an index.tsv with the columns file and text. With --split, it also needs
dialogue, turn, turns_in_dialogue and speaker: its complete dialogues are written as a contest-format split, and their
speakers are checked.
"""

import argparse
import csv
import json
import math
import re
import time
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import Any

from tools.recognisers import RECOGNIZER_LOADERS

type Row = dict[str, str]

TEXT_COLUMNS = ("file", "text")
DIALOGUE_COLUMNS = ("dialogue", "turn", "turns_in_dialogue", "speaker")
INTEGER_COLUMNS = ("turn", "turns_in_dialogue")
MIN_TURN_COUNT = 7  # As in the contest.


def parse_index_row(cells: Row, column_names: tuple[str, ...], directory: Path) -> Row:
    """Return the cells of `column_names`, or raise ValueError."""
    row = {name: cells.get(name, "") for name in column_names}
    for name, value in row.items():
        if name not in cells or (not value and name != "text"):
            raise ValueError(f"has no value in the column {name}")
        if name in INTEGER_COLUMNS and not value.isdecimal():
            raise ValueError(f"has {value!r} in the column {name}, not an integer")
    if not (directory / row["file"]).is_file():
        raise ValueError(f"names the file {row['file']!r}, which does not exist")
    return row


def read_index(path: Path, column_names: tuple[str, ...]) -> list[Row]:
    """Return the rows of index.tsv. Each line is one row, so that an unbalanced quote cannot join lines."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text ({error}).") from None
    cells_by_line = {}
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            cells_by_line[line_number] = [cell.strip() for cell in next(csv.reader([line], delimiter="\t"))]
    header = [name.lower() for name in cells_by_line.pop(min(cells_by_line, default=0), [])]
    if any(header.count(name) != 1 for name in column_names) or not cells_by_line:
        raise SystemExit(f"{path} must have a tab-separated header with {', '.join(column_names)}, and then rows.")
    rows = []
    for line_number, cells in cells_by_line.items():
        try:
            if any(cells[len(header) :]):
                raise ValueError("has more cells than the header")
            rows.append(parse_index_row(dict(zip(header, cells, strict=False)), column_names, path.parent))
        except ValueError as error:
            raise SystemExit(f"Line {line_number} of {path} {error}.") from None
    return rows


def split_words(text: str) -> list[str]:
    """Return the words without case, accents and punctuation. Numbers and fillers count as they are written."""
    decomposed = unicodedata.normalize("NFKD", text.lower().replace("\u2019", "'"))
    unaccented = "".join(character for character in decomposed if not unicodedata.combining(character))
    return re.findall(r"[a-z0-9]+(?:'[a-z]+)?", unaccented)


def count_word_errors(hypothesis: str, reference: str) -> int:
    """Return the edit distance in words."""
    reference_words = split_words(reference)
    distances = list(range(len(reference_words) + 1))  # To each prefix of the reference.
    for word in split_words(hypothesis):
        previous = distances
        distances = [previous[0] + 1]
        for index, reference_word in enumerate(reference_words):
            substitution = previous[index] + (word != reference_word)
            distances.append(min(substitution, previous[index + 1] + 1, distances[index] + 1))
    return distances[-1]


def measure_recognizer(directory: Path, rows: list[Row], model_directory: Path, method: str) -> dict[str, Any]:
    """Return the word errors, and the time from files to text with the model loaded but not warmed up."""
    transcribe = RECOGNIZER_LOADERS[method](model_directory)
    start_time = time.perf_counter()
    texts = transcribe([directory / row["file"] for row in rows])
    return {
        "seconds": time.perf_counter() - start_time,
        "errors": [count_word_errors(text, row["text"]) for text, row in zip(texts, rows, strict=True)],
        "words": sum(len(split_words(row["text"])) for row in rows),
    }


def group_complete_dialogues(rows: list[Row]) -> dict[str, list[Row]]:
    """Return the rows, in turn order, of each dialogue that has all of its turns and at least MIN_TURN_COUNT."""
    dialogues = defaultdict(list)
    for row in sorted(rows, key=lambda row: int(row["turn"])):
        dialogues[row["dialogue"]].append(row)
    return {
        dialogue_id: turns
        for dialogue_id, turns in dialogues.items()
        if len(turns) == int(turns[0]["turns_in_dialogue"]) >= MIN_TURN_COUNT
    }


def check_speakers(directory: Path, rows: list[Row], model_directory: Path, split: Path) -> None:
    """Write the complete dialogues to `split`, and print how many turns get the right speaker."""
    import soundfile

    import kernel_lib as kl  # Imported here, so that a timed faster-whisper does not import torch.
    from tools.make_split import write_split

    def copy_turn(row: Row, _voice: int, path: Path) -> None:
        soundfile.write(path, *soundfile.read(directory / row["file"]))

    turns_by_id = group_complete_dialogues(rows)
    if not turns_by_id:
        raise SystemExit(f"--split requires a complete dialogue of at least {MIN_TURN_COUNT} turns in index.tsv.")
    write_split([{"id": dialogue_id, "turns": turns} for dialogue_id, turns in turns_by_id.items()], split, copy_turn)
    dialogues = kl.read_split(split)
    true_answers = kl.read_json_object(split / "answers.json")
    config = kl.TranscriptionConfig()
    runtime = kl.Runtime.select()
    model, tokenizer = kl.load_pretrained(kl.ASR_KIND, model_directory, runtime)
    whisper = kl.Whisper(model, tokenizer, runtime, config)
    transcripts = kl.DialogueTranscriber(config, kl.Budget(math.inf)).transcribe_dialogues(whisper, dialogues)
    is_correct = []
    for dialogue, transcript in zip(dialogues, transcripts, strict=True):
        true_speakers = [turn["speaker"] for turn in turns_by_id[dialogue.id]]
        for speaker, position in zip(transcript.speakers, true_answers[dialogue.id], strict=True):
            is_correct.append((speaker == "A") == (true_speakers[position] == true_speakers[0]))
    print(f"speakers: {sum(is_correct)} of {len(is_correct)} turns right in {len(dialogues)} dialogues, in {split}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--asr", type=Path, default=Path("models/whisper-small"))
    parser.add_argument("--split", type=Path, help="a new directory for the complete dialogues")
    parser.add_argument("--method", nargs="+", choices=RECOGNIZER_LOADERS, default=["ours", "generate"])
    parser.add_argument("--first", type=int, help="use only this many recordings")
    parser.add_argument("--json", type=Path, help="a file for the last method's metrics")
    args = parser.parse_args()
    column_names = TEXT_COLUMNS + DIALOGUE_COLUMNS if args.split else TEXT_COLUMNS
    rows = read_index(args.recordings / "index.tsv", column_names)[: args.first]
    if args.split:
        check_speakers(args.recordings, rows, args.asr, args.split)
    for method in args.method:
        metrics = measure_recognizer(args.recordings, rows, args.asr, method)
        error_rate = sum(metrics["errors"]) / max(1, metrics["words"])
        print(f"{method}: {error_rate:.2%} word errors in {metrics['seconds']:.1f} s")
    if args.json:
        args.json.write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()

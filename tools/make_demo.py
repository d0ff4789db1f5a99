"""Write the demo data where the notebooks look by default, dataset/ and data/. An existing directory is not changed."""

import argparse
import shutil
from pathlib import Path

from tools.make_shazam_data import write_simulated_data
from tools.make_split import create_piper_recorder, read_dialogues, write_split

DIALOGUES = Path(__file__).with_name("demo_dialogues.json")  # Written by a language model.
DIALOGUE_COUNTS = {"test_public": 8, "train": 10}  # Few, to keep `make demo` short on a CPU.


def write_spoken_splits(output_directory: Path) -> None:
    temporary_directory = output_directory.parent / "build/dataset"
    shutil.rmtree(temporary_directory, ignore_errors=True)
    recorder = create_piper_recorder()
    for split, dialogue_count in DIALOGUE_COUNTS.items():
        write_split(read_dialogues(DIALOGUES, split)[:dialogue_count], temporary_directory / split, recorder)
    temporary_directory.rename(output_directory)


def write_demo_data(output_directory: Path) -> None:
    order_directory = output_directory / "dataset"
    shazam_directory = output_directory / "data"
    if order_directory.exists():
        print(f"{order_directory}/ exists and is used as it is.")
    else:
        write_spoken_splits(order_directory)
        print(f"{order_directory}/ contains model-written dialogues in synthetic voices.")
    if shazam_directory.exists():
        print(f"{shazam_directory}/ exists and is used as it is.")
    else:
        write_simulated_data(shazam_directory, pair_count=4_000, sample_count=150, seed=0)
        print(f"{shazam_directory}/ contains simulated embeddings, an eighth of the contest's size.")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    write_demo_data(Path())


if __name__ == "__main__":
    main()

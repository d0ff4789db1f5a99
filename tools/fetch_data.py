"""Download splits of the official Find the Order data from Hugging Face, with their true answers."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from tools.hub import DownloadError, download_snapshot

REPOSITORY = "IOAI-official/ioai-2026-find-the-order"
SPLIT_PARENTS = {
    "train": "public",
    "pretrain": "public",
    "pretest": "public",
    "test_leaderboard_a": "private",
    "test_leaderboard_b": "private",
}


def fetch_splits(names: Sequence[str], output_directory: Path) -> list[Path]:
    """Return the directory of each split. Files that are there already are not downloaded again."""
    splits = [f"{SPLIT_PARENTS[name]}/{name}" for name in names]
    patterns = [pattern for split in splits for pattern in (f"{split}/*", f"{split}_answers.json")]
    download_snapshot(REPOSITORY, repo_type="dataset", allow_patterns=patterns, local_dir=output_directory)
    for split in splits:
        if not (output_directory / split / "prefix.json").is_file():
            raise DownloadError(REPOSITORY, f"{split}/prefix.json is missing")
    return [output_directory / split for split in splits]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("splits", nargs="+", choices=SPLIT_PARENTS)
    parser.add_argument("--into", type=Path, default=Path("official"))
    args = parser.parse_args()
    try:
        print(*fetch_splits(args.splits, args.into), sep="\n")
    except DownloadError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()

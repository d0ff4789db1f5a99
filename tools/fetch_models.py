"""Download models from Hugging Face into a directory, by default the contest's two under the contest's names."""

import argparse
import shutil
from pathlib import Path

from tools.hub import DownloadError, download_snapshot

REPOSITORIES = {
    "whisper-small": "openai/whisper-small",
    "whisper-base": "openai/whisper-base",
    "whisper-tiny": "openai/whisper-tiny",
    "qwen2.5-0.5b": "Qwen/Qwen2.5-0.5B",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M",
}
FALLBACK_MODELS = {"qwen2.5-0.5b": "SmolLM2-360M"}
REQUIRED_FILES = ("config.json", "tokenizer.json", "model.safetensors")


def download(name: str) -> Path:
    """Return the model's directory in the Hugging Face cache."""
    patterns = ["*.json", "*.txt", "model.safetensors"]
    directory = download_snapshot(REPOSITORIES[name], allow_patterns=patterns, ignore_patterns=["*/*"])
    for file_name in REQUIRED_FILES:
        if not (directory / file_name).is_file():
            raise DownloadError(REPOSITORIES[name], f"{file_name} is missing")
    return directory


def fetch_model(name: str, output_directory: Path) -> Path:
    """Return the model's directory under `output_directory`, or its fallback's if the hub refuses it."""
    model_directory = output_directory / name
    if model_directory.exists():
        return model_directory
    try:
        cache_directory = download(name)
    except DownloadError as error:
        fallback_name = FALLBACK_MODELS.get(name)
        if not fallback_name or not (error.is_refusal or (output_directory / fallback_name).exists()):
            raise
        print(f"{error}\nUsing {fallback_name} instead. The contest does not allow it.")
        return fetch_model(fallback_name, output_directory)
    temporary_directory = output_directory / f".{name}.partial"  # So a directory with the model's name is complete.
    shutil.copytree(cache_directory, temporary_directory, dirs_exist_ok=True)
    return temporary_directory.rename(model_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(REPOSITORIES)}")
    parser.add_argument("--into", type=Path, default=Path("models"))
    args = parser.parse_args()
    if unknown_names := set(args.names) - set(REPOSITORIES):
        parser.error(f"unknown model {', '.join(unknown_names)}")
    try:
        for name in args.names or ["whisper-small", "qwen2.5-0.5b"]:
            print(fetch_model(name, args.into))
    except DownloadError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()

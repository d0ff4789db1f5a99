"""Fill offline_wheels/ with the locked wheels for another machine's Python and platform, checking their hashes."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from tools import ROOT

WHEEL_DIRECTORY = ROOT / "offline_wheels"
LOCK_PATH = WHEEL_DIRECTORY / "requirements.lock"
OLDEST_GLIBC_MINOR = 17  # The version that manylinux2014 names.


def list_platform_tags(platform: str) -> list[str]:
    """Return the tags for the glibc of `platform` and every older one. pip does not infer the older ones."""
    family, major, minor, machine = platform.split("_", 3)
    minors = range(int(minor), OLDEST_GLIBC_MINOR - 1, -1)
    return [*(f"{family}_{major}_{older_minor}_{machine}" for older_minor in minors), f"manylinux2014_{machine}"]


def download_wheels(python_version: str, platform: str, output_directory: Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--require-hashes", "--only-binary=:all:"]
    command += [f"--python-version={python_version}", *(f"--platform={tag}" for tag in list_platform_tags(platform))]
    if subprocess.run([*command, "-r", LOCK_PATH, "-d", output_directory]).returncode:
        raise SystemExit(f"The locked wheels could not be fetched for Python {python_version} on {platform}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.13", help="the target's version; the contest has 3.13")
    parser.add_argument("--platform", default="manylinux_2_28_x86_64", help="manylinux_2_<glibc>_<machine>")
    parser.add_argument("--into", type=Path, default=WHEEL_DIRECTORY)
    args = parser.parse_args()
    if not re.fullmatch(r"manylinux_2_\d+_\w+", args.platform):
        parser.error("--platform must be like manylinux_2_28_x86_64 or manylinux_2_28_aarch64")
    download_wheels(args.python, args.platform, args.into)
    print(f"{args.into} contains {len(list(args.into.glob('*.whl')))} wheels.")


if __name__ == "__main__":
    main()

"""What runs outside the contest kernel. Run each tool as `python -m tools.<name>`."""

from pathlib import Path

ROOT = Path(__file__).parent.parent

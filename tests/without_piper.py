"""A pytest plugin for a Python that Piper has no build for. It skips the tests that synthesize speech."""

import pytest

from tools import make_split

make_split.create_piper_recorder = lambda: pytest.skip("needs Piper")

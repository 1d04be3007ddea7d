"""Other people's captures of Juju, read in place. Tests that need them skip where the folder is absent."""

from pathlib import Path

import pytest

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def capture(name):
    """Return the path of a capture such as "deltas/fixture-action.jsonl", or skip the test."""
    path = DATA / name
    if not path.exists():
        pytest.skip(f"the capture {name} is not on this machine")
    return path

"""Programs that some tests need."""

import os
import shutil
from pathlib import Path

import pytest

LOCAL_BIN = Path(__file__).parents[2] / ".tools" / "kube" / "bin"


def find_tool(name):
    """The program's path, from $KUBE_BIN, the project's own `.tools` folder or PATH; else None."""
    folders = [os.environ.get("KUBE_BIN"), str(LOCAL_BIN), os.environ.get("PATH")]
    return shutil.which(name, path=os.pathsep.join(filter(None, folders)))


def need_tool(name, how_to_get_it):
    """The program's path. Without it the test is skipped, or fails where every tool is meant to be installed."""
    if path := find_tool(name):
        return path
    reason = f"{name} is not installed: {how_to_get_it}"
    if os.environ.get("CACHEWATCH_REQUIRE_TOOLS"):
        pytest.fail(reason)
    pytest.skip(reason)

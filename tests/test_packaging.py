"""What a user installs must hold everything, with no help from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.daemon import Daemon

ROOT = Path(__file__).parents[1]


def test_the_wheel_has_every_file_and_runs_the_demo_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(installed := tmp_path / "installed")

    def files(top):
        paths = (top / "cachewatch").rglob("*")
        return {path.relative_to(top) for path in paths if path.is_file() and "__pycache__" not in path.parts}

    assert files(installed) == files(ROOT) > {Path("cachewatch/py.typed")}
    env = {"PYTHONPATH": str(installed)}
    where = [sys.executable, "-c", "import cachewatch; print(cachewatch.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, env=os.environ | env, text=True).startswith(str(installed))
    with Daemon("--demo", env=env, cwd=tmp_path) as daemon:
        daemon.wait_ready()
        assert daemon.entities("unit", scope="shop")["total"] > 0
        assert "<title>" in daemon.get("/").text


def test_without_the_testing_extra_only_the_fake_cluster_is_missing_and_says_why():
    program = (
        "import sys; sys.modules['jsonpatch'] = sys.modules['jsonschema'] = None\n"
        "from cachewatch.testing import *\n"
        "print(FakeJuju.__name__, Harness.__name__)\n"
        "from cachewatch.testing import FakeKubernetes\n"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "FakeJuju Harness\n", done.stderr
    assert done.stderr.endswith("install cachewatch[testing]\n")

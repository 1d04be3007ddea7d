"""The pages of the manual, and the examples in them, and following a tutorial as written."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

from tests.support.waiting import PATIENCE

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"


def read_page(name):
    return (DOCS / name).read_text()


def examples(page, language="python"):
    """The code blocks of one language on a page such as "juju.md"."""
    return re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL)


def define(program):
    """Run an example, and return the names that it defines."""
    names = {}
    exec(program, names)
    return names


def newcomers_environment(**more):
    """As if cachewatch were the only thing installed that pytest finds, and the checkout were the package."""
    [plugin] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"].values()
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    path = os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / ".tools/kube/bin"), os.environ["PATH"]])
    own = {"PATH": path, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": plugin}
    return inherited | own | {name: str(value) for name, value in more.items()}


def run_pytest(directory):
    return Tutorial(directory).shell("pytest -q")


class Block(NamedTuple):
    language: str
    #: The file that it is to be saved as: ```python title="app.py"
    title: str | None
    text: str


def blocks(page):
    found = re.findall(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', read_page(page), re.DOTALL | re.MULTILINE)
    return [Block(language, title or None, text) for language, title, text in found]


class Tutorial:
    """Follows a page in a directory, as its reader would: `with Tutorial(tmp_path, KUBECONFIG=...) as it`.

    - A block with a title is saved as that file.
    - Each command of an `sh` block is run, and must succeed. One that ends in `&` runs until the `with` ends.
      `pip install` is only noted in `installs`, since the checkout stands in for it.
    - A `text` block is output: its lines must be among those of the `sh` block before it, in order, but for the width
      of spaces. `...` stands for any text within a line.

    `replace` maps text in commands and files to what the test needs in its place, such as a free port.
    """

    def __init__(self, directory, replace=None, **environment):
        self.directory, self.installs, self.output = directory, [], ""
        self._replace, self._environment = replace or {}, newcomers_environment(**environment)
        self._background = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._background:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def follow(self, page):
        for block in blocks(page):
            self.take(block)

    def take(self, block):
        text = block.text
        for old, new in self._replace.items():
            text = text.replace(old, new)
        if block.title:
            (self.directory / block.title).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / block.title).write_text(text)
        elif block.language == "sh":
            self.output = "".join(map(self.shell, text.replace("\\\n", " ").splitlines()))
        elif block.language == "text":
            lines = (" ".join(line.split()) for line in self.output.splitlines())
            for wanted in text.splitlines():
                pattern = ".*".join(map(re.escape, " ".join(wanted.split()).split("...")))
                assert any(re.fullmatch(pattern, line) for line in lines), f"no {wanted!r} in:\n{self.output}"
        else:
            raise ValueError(f"a reader would not know what to do with this block:\n{text}")

    def shell(self, line):
        """Give what it prints."""
        command = re.sub(r"\s+# .*", "", line).strip()
        options = {"cwd": self.directory, "env": self._environment, "stdin": subprocess.DEVNULL, "text": True}
        if command.startswith("pip install "):
            self.installs += shlex.split(command)[2:]
        elif command.endswith("&"):
            self._background.append(subprocess.Popen(["sh", "-c", command[:-1]], process_group=0, **options))
        else:
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            done = subprocess.run(["sh", "-c", command], timeout=PATIENCE, **streams, **options)
            assert done.returncode == 0, f"{command} ended with {done.returncode}:\n{done.stdout}"
            return done.stdout
        return ""

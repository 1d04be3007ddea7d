"""The pages of the manual, and the examples in them."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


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

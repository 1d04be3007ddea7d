"""What users rely on keeps working, is documented, and costs only those who use it."""

import re
import subprocess
import sys

import pytest

from tests.support.docs import DOCS
from tests.support.surface import REGENERATE, SECTIONS, extended, pinned
from tests.support.surface_python import exports, still_accepts
from tests.support.waiting import PATIENCE


@pytest.mark.parametrize("section", SECTIONS)
def test_the_public_surface_is_as_pinned(section):
    promised, found = pinned()[section], list(SECTIONS[section]())
    broken = [line for line in promised if line not in found and not any(still_accepts(now, line) for now in found)]
    assert broken == [], "Nothing may be removed or renamed, and every call that worked must still work."
    assert [line for line in found if line not in promised] == [], f"Pin what is new: {REGENERATE}"


@pytest.mark.parametrize(
    ("old", "new", "holds"),
    [
        ("f(a, b=1)", "f(a, b=1, c=2, *, d=None, **{e})", True),
        ("f(a, *, b)", "f(a=0, b=1)", True),
        ("f(**{a, b})", "f(*, a=1, **{b, c})", True),
        ("f(a, b=1)", "f(a)", False),
        ("f(a, b=1)", "f(a, c=1)", False),
        ("f(a, b=1)", "f(a, b=2)", False),
        ("f(a, b=1)", "f(a, b)", False),
        ("f(a, b=1)", "f(a, *, b=1)", False),
        ("f(a, b=1)", "f(a, c=2, b=1)", False),
        ("f(a)", "f(a, *, b)", False),
        ("f(a)", "async f(a)", False),
        ("f(a)", "f", False),
        ("f(*all)", "f(a=1, *all)", False),
        ("f(**any)", "f(**{a})", False),
        ("f(**{a, b})", "f(**{a})", False),
        ("f(**{a})", "f(*, a)", False),
        ("class C(ValueError)", "class C(TypeError)", False),
    ],
)
def test_a_pinned_signature_holds_only_while_all_its_calls_work(old, new, holds):
    assert still_accepts(new, old) is holds


def test_pinning_only_adds_lines():
    assert extended(["a", "f(x)", "gone"], ["a", "b", "f(x, y=1)"]) == ["a", "b", "f(x, y=1)", "f(x)", "gone"]


def test_each_name_has_one_public_path():
    paths = {}
    for name, value in exports().items():
        paths.setdefault(id(value), []).append(name)
    assert [names for names in paths.values() if len(names) > 1] == []


def test_the_manual_names_every_export_field_flag_variable_key_route_and_metric():
    words = set(re.findall(r"--[\w-]+|\w+", " ".join(page.read_text() for page in DOCS.glob("*.md"))))
    lines = pinned()
    names = {name.rpartition(".")[2] for name in [*exports(), *lines["Config keys"]]}
    names |= {word for line in lines["Python"] for word in re.findall(r"\.([a-z]\w*)", line.partition("(")[0])}
    names |= {word for line in lines["Commands"] for word in line.split() if word.startswith("--")}
    names |= {word for line in lines["Routes"] for word in re.findall(r"[/?](\w+)", line)}
    names |= {*lines["Environment"], *(line.partition("{")[0] for line in lines["Metrics"])}
    assert sorted(names - words) == []


ONLY_THE_CACHE = """
import sys, trio, cachewatch
from cachewatch import juju

async def main():
    source = juju.PushSource("pushed")
    async with cachewatch.open_cache(source) as cache:
        await source.snapshot([])
        assert cache.list(juju.Unit) == []

trio.run(main)
cachewatch.start(juju.PushSource("threaded")).close()
print(*sys.modules)
"""


def test_a_program_that_only_wants_the_cache_loads_nothing_else():
    done = subprocess.run([sys.executable, "-c", ONLY_THE_CACHE], capture_output=True, text=True, timeout=PATIENCE)
    loaded = set(done.stdout.split())
    assert "cachewatch.pipeline" in loaded, done.stderr
    ours = ("cli", "control", "daemon", "kubernetes", "replication", "server", "store", "testing")
    others = ("click", "h11", "httpx2", "msgpack", "rich", "sqlite3", "yaml")
    assert loaded & {*(f"cachewatch.{name}" for name in ours), *others} == set()

"""What users rely on keeps working, is documented, and costs only those who use it."""

import re
import subprocess
import sys

import pytest

from cachewatch.control import Control
from docs.tools import reference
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


@pytest.fixture(scope="module")
def references():
    return reference.pages()


@pytest.mark.xdist_group("references")
def test_the_manual_names_every_export_field_flag_variable_key_route_and_metric(references):
    texts = [*(page.read_text() for page in DOCS.rglob("*.md")), *(page.text for page in references)]
    words = set(re.findall(r"--[\w-]+|\w+", " ".join(texts)))
    lines = pinned()
    names = {name.rpartition(".")[2] for name in [*exports(), *lines["Config keys"]]}
    names |= {word for line in lines["Python"] for word in re.findall(r"\.([a-z]\w*)", line.partition("(")[0])}
    names |= {word for line in lines["Commands"] for word in line.split() if word.startswith("--")}
    names |= {word for line in lines["Routes"] for word in re.findall(r"[/?](\w+)", line)}
    names |= {*lines["Environment"], *(line.partition("{")[0] for line in lines["Metrics"])}
    assert sorted(names - words) == []


@pytest.mark.xdist_group("references")
def test_every_name_flag_key_route_and_metric_has_a_description(references):
    assert [name for page in references for name in page.undescribed] == [], "See Docstrings in CONTRIBUTING.md."


@pytest.mark.xdist_group("references")
def test_the_reference_gives_a_config_key_its_type_default_and_meaning(references):
    (config,) = [page.text for page in references if page.path.endswith("config.md")]
    assert '| `idle_timeout` | duration | `"1m30s"` | A connection that is silent' in config
    assert "| `attempts` | integer, 1 to 1,000 | `3` | How often a job is started" in config
    assert "| `for` | duration | `0` | How long the entity must have matched" in config
    assert "| `url` | string | required | The base URL" in config


def test_a_key_that_loses_its_meaning_is_noticed(monkeypatch):
    monkeypatch.setattr(Control.elect_leader, "__doc__", Control.elect_leader.__doc__.replace("retry:", "retries:"))
    assert "Config keys: leader_election.retry" in reference._config.page().undescribed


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

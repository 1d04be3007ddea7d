"""The manual's example, as daemons on each store."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.daemon import Daemon
from tests.support.stores import store_settings  # noqa: F401

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "config" / "sites"
SITES = [f"site-{n}" for n in range(8)]

# Holds the first leader halfway, in its fourth build, where the test kills it.
STALL = """
import itertools, pathlib, threading

def setup(control):
    write, count = pathlib.Path.write_text, itertools.count()

    def write_three(path, *arguments):
        if next(count) >= 3:
            path.with_name("stalled").touch()
            threading.Event().wait()
        return write(path, *arguments)

    pathlib.Path.write_text = write_three
"""


@pytest.mark.parametrize("name", ["cachewatch.toml", "records/self.yaml"])
def test_the_manual_shows_the_example_as_it_is(name):
    assert (EXAMPLE / name).read_text() in (ROOT / "docs" / "collections.md").read_text()


def metrics(daemon):
    lines = re.findall(r"^cachewatch_reconciler_(\w+\{.*\}) (.*)", daemon.get("/metrics").text, re.MULTILINE)
    return lambda *words: [float(value) for name, value in lines if all(word in name for word in words)]


def records(daemon, kind):
    return {each["name"]: each["value"] for each in daemon.entities(kind)["items"]}


@pytest.mark.timeout(600)
def test_it_converges_though_the_leader_is_killed_and_a_second_pass_writes_nothing(store_settings, tmp_path):  # noqa: F811
    home = shutil.copytree(EXAMPLE, tmp_path / "sites", ignore=shutil.ignore_patterns("built"))
    store = {"type": "sqlite" if "path" in store_settings else "kubernetes", "timeout": 120, **store_settings}
    if store["type"] == "sqlite":
        del store["timeout"]
    config = (home / "cachewatch.toml").read_text()
    config = config.replace("[leader_election]", "[leader_election]\nlease = 8\nrenew_deadline = 7\nretry = 0.2")
    config += "[jobs]\nlease = 8\n[store]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in store.items())
    (home / "cachewatch.toml").write_text(config)
    (home / "stalling.toml").write_text(config.replace('"sites:setup"', '"sites:setup", "stall:setup"'))
    (home / "stall.py").write_text(STALL)
    titles = {"shop": "The shop", "blog": "The blog"} | {name: name.upper() for name in SITES}
    for name in SITES:
        (home / "records" / f"{name}.yaml").write_text(f"title: {titles[name]}")

    def write_index():
        entries = "".join(f"  - {{ key: {name}, kind: site }}\n" for name in titles)
        (home / "records" / "self.yaml").write_text(f"entries:\n{entries}")

    def has_converged(daemon):
        sites, collections = records(daemon, "site"), records(daemon, "collection")
        ready = {name for name, site in sites.items() if is_ready(site)}
        if not (sites.keys() == ready == titles.keys() and not records(daemon, "job")):
            return False
        pages = {folder.name: (folder / "index.html").read_text() for folder in (home / "built").iterdir()}
        bound = [row["key"] for row in collections["sites"]["status"]["entries"] if row["outcome"] == "Bound"]
        return bound == list(titles) and pages == {name: f"<h1>{title}</h1>\n" for name, title in titles.items()}

    def is_ready(site):
        [condition] = site["status"].get("conditions", [{}])
        return (condition.get("status"), condition.get("observedGeneration")) == ("True", site["generation"])

    def serve(name, file="cachewatch.toml"):
        return Daemon(home / file, "--state-dir", tmp_path / name)

    write_index()
    with serve("first", "stalling.toml") as first:
        first.wait_ready()
        first.wait_until(lambda: len(list(home.glob("built/*/stalled"))) == 2)  # as many as the pool allows
        with serve("second") as second:
            second.wait_ready()
            assert second.wait_until(lambda: metrics(second)("active")) == [0, 0]
            uids = {name: site["uid"] for name, site in records(first, "site").items()}
            built = len(list(home.glob("built/*/index.html")))
            first.kill()
            assert built == 3
            del titles[next(home.glob("built/*/stalled")).parent.name]  # it goes in the middle of its build
            write_index()
            second.wait_until(lambda: has_converged(second))
            assert all(uids.get(name, site["uid"]) == site["uid"] for name, site in records(second, "site").items())
            assert {job["spec"]["pool"] for job in records(second, "job-history").values()} == {"/builds"}

            titles[changed := next(name for name in SITES if name in titles)] = "Changed"
            (home / "records" / f"{changed}.yaml").write_text("title: Changed")
            second.wait_until(lambda: has_converged(second))
            before = [records(second, kind) for kind in ("collection", "site", "job-history")]

    with serve("third") as third:
        third.wait_ready()
        third.wait_until(lambda: sum(metrics(third)("passes_total", "success")) > len(titles))
        assert metrics(third)("writes_total") == metrics(third)("passes_total", '"error"') == [0, 0]
        assert [records(third, kind) for kind in ("collection", "site", "job-history")] == before
        assert not records(third, "job")

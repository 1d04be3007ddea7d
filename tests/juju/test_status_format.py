"""What we print against what the `juju` command printed."""

import json

import pytest
import yaml

import cachewatch
from cachewatch import juju
from tests.support.data import DATA, capture
from tests.support.juju_status import differences

VERSIONS = ("2.9.52", "3.6.26", "4.0.14")


async def rendered(path, **options):
    async with cachewatch.open_cache(juju.FileSource(path)) as cache:
        await cache.ready(timeout=60)
        [model] = cache.list(juju.Model)
        return juju.ControllerView(cache).model(model.name).juju_status(**options)


@pytest.mark.parametrize("name", sorted(path.name for path in DATA.glob("status/*")))
async def test_a_saved_status_comes_back(name):
    path = capture(f"status/{name}")
    theirs = (yaml.safe_load if path.suffix == ".yaml" else json.loads)(path.read_text())
    for application in theirs["applications"].values():
        if "charm" in application:
            application.setdefault("application-status", {"current": "unknown"})  # a hand-made fixture has none
    assert differences(await rendered(path), theirs) == []


@pytest.mark.parametrize("form", ["fullstatus", "status"])
@pytest.mark.parametrize("version", VERSIONS)
async def test_every_step_of_a_history_reads_as_the_command_printed_it(version, form, tmp_path):
    for line in capture(f"controllers/{version}/history.jsonl").read_text().splitlines():
        step = json.loads(line)
        for model, theirs in step["status"].items():
            (tmp_path / "status.json").write_text(json.dumps(step[form][model]))
            ours = await rendered(tmp_path / "status.json", utc=True)
            if form == "fullstatus":
                ours["model"]["controller"] = "lab"  # only the client knows what it calls the controller
            assert differences(ours, theirs) == [], step["what"]

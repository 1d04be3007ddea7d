"""What we print against what the `juju` command printed."""

import json
from functools import partial

import jubilant
import pytest
import yaml

import cachewatch
from cachewatch import juju
from cachewatch.testing import FakeJuju
from tests.support.commands import Process
from tests.support.data import DATA, capture
from tests.support.docs import define, examples
from tests.support.juju.status import differences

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


@pytest.mark.parametrize("mode", ["watch", "poll"])
async def test_the_manual_s_jubilant_test_waits_until_all_is_active(mode, tmp_path, monkeypatch):
    example = define(examples("juju-views.md")[-1])["test_the_shop_comes_up"]
    monkeypatch.setattr(
        juju.Source, "from_client_files", partial(juju.Source.from_client_files, mode=mode, poll_interval=0.05)
    )
    seen = []

    def all_active(status, *apps, real=jubilant.all_active):
        seen.append(status.apps["web"].units["web/1"].workload_status.current)
        model.set_status("web/1", "active")
        return real(status, *apps)

    monkeypatch.setattr(jubilant, "all_active", all_active)
    async with FakeJuju() as fake:
        model = fake.add_model("shop")
        model.add_application("web", units=2)
        model.set_status("web/1", "blocked")
        monkeypatch.setenv("JUJU_DATA", str(fake.write_client_files(tmp_path)))
        await example()
    assert (seen[0], seen[-1]) == ("blocked", "active")


@pytest.mark.parametrize(
    ("zone", "text"), [("UTC0", "02 Jan 2026 23:04:05Z"), ("IST-5:30", "03 Jan 2026 04:34:05+05:30")]
)
def test_times_are_local_unless_asked(zone, text, tmp_path):
    status = {"model": {"name": "shop", "model-status": {"current": "available", "since": "2026-01-02 23:04:05Z"}}}
    (path := tmp_path / "status.json").write_text(json.dumps(status | {"machines": {}, "applications": {}}))
    with Process("status", "shop", "--format=json", "--file", path, env={"TZ": zone}) as command:
        assert command.wait() == 0
    assert json.loads(command.stdout)["model"]["model-status"]["since"] == text


async def test_what_no_capture_has_is_printed_as_the_command_does(tmp_path):
    agent = {"status": "started", "since": "2026-01-02T03:04:05Z", "life": "dying"}
    hardware = 'arch=amd64 tags=a,"b c","d,\\"e" availability-zone="zone 1"'
    machine = {"agent-status": agent, "hardware": hardware, "jobs": ["JobManageModel"], "wants-vote": True}
    machine |= {
        "primary-controller-machine": True,
        "network-interfaces": {"lo": {"ip-addresses": None, "is-up": False}},
    }
    model = {"name": "shop", "cloud-tag": "cloud-lxd", "version": "3.6.1", "available-version": "3.6.2"}
    model["model-status"] = {"status": "suspended", "since": agent["since"], "data": {"reason": "expired\n"}}
    (path := tmp_path / "status.json").write_text(
        json.dumps({"model": model, "machines": {"0": machine}, "applications": {}})
    )
    ours = await rendered(path, utc=True)
    assert (ours["model"]["upgrade-available"], ours["model"]["model-status"]["reason"]) == ("3.6.2", "expired")
    assert ours["machines"]["0"] == {
        "juju-status": {"current": "started", "since": "2026-01-02 03:04:05Z", "life": "dying"},
        "instance-id": "pending",
        "modification-status": {},
        "network-interfaces": {"lo": {"ip-addresses": None, "is-up": False}},
        "hardware": hardware,
        "controller-member-status": "adding-vote",
        "ha-primary": True,
    }
    path.write_text(json.dumps(ours))
    assert await rendered(path, utc=True) == ours

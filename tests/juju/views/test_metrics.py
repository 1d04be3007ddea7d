"""Juju's series, and the alert rules on them."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client import generate_latest

import cachewatch
from cachewatch import juju
from cachewatch.testing import FakeJuju
from tests.support.juju.cache import synced
from tests.support.juju.fake import source_for
from tests.support.juju.views import application, machine, model, pushed, registry_of, series, unit
from tests.support.tools import need_tool
from tests.support.waiting import until

RULES = Path(__file__).parents[3] / "config" / "alerts.yaml"
RULE_TESTS = Path(__file__).with_name("alerts_test.yaml")


async def test_the_gauges_have_jujus_names_and_labels():
    arm = machine("1", base="ubuntu@24.04", hardware_characteristics=juju.Hardware(arch="arm64"))
    async with pushed(model(), model("lab"), application(), unit(), unit("web/1"), arm) as prod:
        lines = generate_latest(registry_of(prod.cache)).decode().splitlines()
    assert [line for line in lines if line.startswith("juju_")] == [
        'juju_cache_models{life="alive",status="available"} 2.0',
        'juju_cache_machines{agent_status="started",arch="arm64",base="ubuntu@24.04",instance_status="running",'
        'life="alive"} 1.0',
        'juju_cache_applications{life="alive"} 1.0',
        'juju_cache_units{agent_status="idle",base="unknown",life="alive",workload_status="active"} 2.0',
        "juju_worker_modelcache_watcher_starts 1.0",
    ]


async def test_q6_machines_are_counted_by_instance_status():
    async with FakeJuju() as fake:
        shop = fake.add_model("shop")
        shop.set_status(shop.add_machine(), "provisioning error")
        async with synced(fake, models=["shop"]) as cache:
            assert series(cache, "juju_cache_machines", "instance_status") == {"provisioning error": 1}


async def test_a_scrape_before_the_first_sync_has_no_model_series(caplog):
    async with cachewatch.open_cache(juju.PushSource("prod")) as cache:
        assert series(cache, "juju_cache_models") == {}
    assert not caplog.records


async def test_each_scrape_agrees_with_the_application_and_calls_no_upstream():
    async with FakeJuju() as fake:
        shop = fake.add_model("shop")
        shop.add_application("web", units=2)
        async with synced(fake) as cache:
            for status, colour in [("active", "green"), ("blocked", "yellow"), ("error", "red")]:
                shop.set_status("web/0", status)
                await cache.wait_for(cachewatch.any_of(juju.Unit, f"workload_status.current={status}", name="web/0"))
                await fake.wait_for_watchers()
                calls = dict(fake.calls)
                assert series(cache, "cachewatch_juju_application_status", "application", "status") == {
                    f"web {status}": 1
                }
                units = series(cache, "cachewatch_juju_application_units", "status")
                assert units == ({"active": 2} if status == "active" else {"active": 1, status: 1})
                colours = series(cache, "cachewatch_juju_model_status", "model", "status")
                assert {key for key, value in colours.items() if value and "shop" in key} == {f"admin/shop {colour}"}
                await fake.wait_for_watchers()
                assert all(fake.calls[name] == calls.get(name, 0) for name in ("Login", "Next", "FullStatus"))
            shop.remove("application", "web")
            await cache.wait_for(cachewatch.gone(juju.Application))
            assert series(cache, "cachewatch_juju_application_status") == series(cache, "juju_cache_units") == {}


@pytest.mark.parametrize("version", ["3.6", "4.0"])
async def test_series_are_flagged_in_an_outage_and_vanish_with_their_model(version):
    async with FakeJuju(version) as fake:
        fake.add_model("shop").add_application("web", units=1)
        async with synced(fake) as cache:
            controller = juju.ControllerView(cache)
            assert series(cache, "cachewatch_juju_model_stale", "model")["admin/shop"] == 0
            with fake.faults.outage():
                await until(lambda: all(feed.state != "live" for feed in cache.health()[0].feeds))
                contact = series(cache, "cachewatch_last_contact_timestamp_seconds")
                starts = series(cache, "juju_worker_modelcache_watcher_starts")[""]
                fake.remove_model(fake.model("shop"))
                await until(lambda: series(cache, "juju_worker_modelcache_watcher_starts")[""] > starts + 2)
                assert series(cache, "cachewatch_juju_model_stale", "model")["admin/shop"] == 1
                assert series(cache, "cachewatch_juju_application_status", "application") == {"web": 1}
                assert series(cache, "cachewatch_last_contact_timestamp_seconds") == contact
                assert controller.summaries().stale and controller.report().stale
            await until(lambda: not controller.summaries().stale and controller.model("shop") is None)
            assert series(cache, "cachewatch_juju_model_stale", "model") == {"admin/controller": 0}
            assert series(cache, "cachewatch_juju_application_status") == {}


async def test_series_per_machine_are_opt_in():
    async with FakeJuju() as fake:
        shop = fake.add_model("shop")
        host = shop.add_machine(hostname="rack-1")
        shop.set_agent_status(shop.add_machine(host=host, hostname="box"), "stopped")
        shop.add_machine(hostname="guest", hardware_characteristics={"virt-type": "kvm"})
        shop.add_machine(hostname="", instance_id="")
        async with synced(fake, models=["shop"]) as cache:
            assert series(cache, "juju_machine_state") == {}
        async with synced(fake, models=["shop"], machine_metrics=True) as cache:
            states = series(cache, "juju_machine_state", "hostname", "juju_model", "type")
            assert states == {"rack-1 shop metal": 1, "box shop lxd": 0, "guest shop kvm": 1}


async def test_those_in_trouble_are_named_up_to_a_limit_that_models_share(monkeypatch):
    monkeypatch.setattr("cachewatch.juju.views._metrics._MAX_TROUBLES", 4)
    async with FakeJuju() as fake:
        for name, failing in (("a-storm", range(1, 7)), ("quiet", [3])):
            (each := fake.add_model(name)).add_application("web", units=7)
            each.set_status("web/0", "blocked")
            for number in failing:
                each.fail_hook(f"web/{number}")
        each.set_status(broken := each.add_machine(), "provisioning error")
        async with synced(fake, models=["a-storm", "quiet"]) as cache:
            assert series(cache, "cachewatch_juju_unit_trouble", "unit") == {"web/1": 1, "web/2": 1, "web/3": 1}
            assert series(cache, "cachewatch_juju_machine_trouble", "machine") == {broken: 1}
            left_out = series(cache, "cachewatch_juju_troubles_left_out", "model")
            assert left_out == {"admin/a-storm": 5, "admin/quiet": 1}


def test_promtool_accepts_the_rules_and_each_fires_as_tested():
    promtool = need_tool("promtool", "install Prometheus")
    for arguments in (["check", "rules", RULES], ["test", "rules", RULE_TESTS]):
        result = subprocess.run([promtool, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) == set(
        re.findall(r"alertname: (\w+)", RULE_TESTS.read_text())
    )


async def test_the_rules_use_only_metrics_and_labels_that_are_served(tmp_path):
    async with FakeJuju() as fake:
        (shop := fake.add_model("shop")).add_application("web", units=1)
        shop.fail_hook("web/0")
        shop.set_status(shop.add_machine(), "provisioning error")
        async with cachewatch.open_cache(
            source_for(fake, machine_metrics=True), state_dir=tmp_path, history=True
        ) as cache:
            await cache.ready()
            samples = [sample for family in registry_of(cache).collect() for sample in family.samples]
    served = {sample.name: {"job", "instance", *sample.labels} for sample in samples} | {"up": {"job", "instance"}}
    for rule in (rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]):
        labels = set(re.findall(r'(\w+)!?="', rule["expr"]) + re.findall(r"\$labels\.(\w+)", str(rule["annotations"])))
        names = re.findall(r"\b(?:up|(?:cachewatch|juju)_\w+)\b", rule["expr"])
        assert names and all(labels <= served[name] for name in names), rule["alert"]


async def test_entities_are_counted_even_if_their_model_is_not_in_the_data():
    async with pushed(application(), unit()) as prod:
        assert series(prod.cache, "juju_cache_units") == series(prod.cache, "juju_cache_applications") == {"": 1}
        assert series(prod.cache, "juju_cache_models") == series(prod.cache, "cachewatch_juju_model_status") == {}

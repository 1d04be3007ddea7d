"""What a stored value has at an ignored path may be out of date, so no answer shows it."""

import dataclasses
import json
from typing import NamedTuple

import attrs
import msgspec
import pytest

import cachewatch
from cachewatch import History, Kind, Put
from cachewatch._files import file_source
from cachewatch.testing import FakeJuju
from tests.support.commands import cli
from tests.support.daemon import Daemon
from tests.support.past import Story, minute


@attrs.frozen
class Attrs:
    n: int
    note: str
    beat: int


@dataclasses.dataclass(frozen=True)
class Data:
    n: int
    note: str
    beat: int


class Struct(msgspec.Struct, frozen=True):
    n: int
    note: str
    beat: int


class Named(NamedTuple):
    n: int
    note: str
    beat: int


@pytest.mark.parametrize("cls", [Attrs, Data, Struct, Named])
async def test_an_ignored_field_has_no_past_value(tmp_path, cls):
    story, history = Story(tmp_path), History(ignore=["note", "beat"])
    async with story.run(Put("item", "a", cls(1, "old", 1)), kinds=[Kind("item", cls)], history=history) as cache:
        await story.at(10, Put("item", "a", cls(1, "new", 2)))
        await story.at(20, Put("item", "a", cls(2, "new", 2)))
        assert cache.at(minute(15)).list("item") == [cls(1, "<ignored>", None)]
        [change] = cache.history(since=minute(5))
        assert (change.old, change.new) == (cls(1, "<ignored>", None), cls(2, "<ignored>", None))
        assert cache.get("item", "a") == cls(2, "new", 2)


async def test_ignoring_a_field_loses_no_value_that_is_otherwise_kept(tmp_path):
    story, history = Story(tmp_path), History(ignore=["beat"])
    async with story.run(Put("item", "a", Data(1, "\udc80", 1)), kinds=[Kind("item", Data)], history=history) as cache:
        await story.at(10, Put("item", "a", Data(1, "\udc81", 2)))
        assert [cache.at(minute(at)).get("item", "a").note for at in (5, 10)] == ["\udc80", "\udc81"]


async def test_an_object_comes_without_its_ignored_paths(tmp_path):
    conditions = [{"type": "Ready", "beat": 1}, {"type": "Noise"}]
    metadata = {"name": "n", "resourceVersion": "5", "annotations": {"a.io/beat": "1", "kept": "1"}}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"conditions": conditions}}
    (path := tmp_path / "node.json").write_text(json.dumps(node))
    ignore = ["status.conditions.beat", "status.conditions[?(@.type=='Noise')]", "metadata.annotations.a.io/beat"]
    async with cachewatch.open_cache(
        file_source(path, "saved"), history=History(directory=tmp_path, ignore=ignore)
    ) as cache:
        await cache.ready()
        [found] = cache.at("now").list("nodes")
    assert found["status"] == {"conditions": [{"type": "Ready"}]}
    assert found["metadata"] == {"name": "n", "annotations": {"kept": "1"}}


async def test_status_shows_no_ignored_message(tmp_path):
    async with FakeJuju() as fake:
        shop = fake.add_model("shop")
        shop.add_application("web", units=1)
        shop.set_status("web/0", "blocked", "out of date")
        (tmp_path / "ca").write_text(fake.ca_cert)
        (tmp_path / "password").write_text(fake.password)
        (config := tmp_path / "config.toml").write_text(f"""
            history = {{ directory = "past", ignore = ["workload_status.message", "status.message", "status.since"] }}
            [sources.prod]
            type = "juju"
            endpoints = {json.dumps(list(fake.endpoints))}
            user = "admin"
            password_file = "password"
            ca_cert_file = "ca"
            status_interval = "off"
        """)
        with Daemon(config) as daemon:
            await daemon.aio.wait_ready()
            for form in ([], ["--format", "json", "--allow-stale"]):
                shown = (await cli("status", "shop", "--at", "now", *form, "--server", daemon.url)).stdout
                assert "<ignored>" in shown
                assert "out of date" not in shown

import itertools

import pytest
import trio

from cachewatch import ConfigError
from cachewatch.control import Control, ReadFailed
from tests.support.control.collections import MemoryRecords, collecting
from tests.support.control.reconcilers import metric
from tests.support.stores import InlineStore


def assert_backs_off(times):
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    for gap, delay in zip(gaps[:6], [2, 4, 8, 16, 30, 30], strict=True):
        assert 0.79 * delay <= gap <= delay + 1e-6


@pytest.mark.parametrize("index", [None, {"entries": []}, {"entries": [{"key": "a", "kind": "volume"}]}])
async def test_no_index_or_no_live_entry_is_empty(index, autojump_clock):
    source = MemoryRecords()
    source["self"] = index
    async with collecting(source) as sites:
        assert (sites.indexed, sites.status["live"], sites.outcomes) == (("True", "IndexEmpty"), 0, {})


@pytest.mark.parametrize(
    ("index", "reason"),
    [
        (ReadFailed("line 3", "invalid"), "IndexInvalid"),
        ({"entries": 3}, "IndexInvalid"),
        (ReadFailed("no directory", "gone"), "RepoBackendGone"),
        (ReadFailed("403", "denied"), "RepoUnreadable"),
        (ReadFailed("429", "transient"), "RecordReadRetrying"),
        (ConnectionResetError(), "RecordReadRetrying"),
        ("hang", "RecordReadRetrying"),
        (ReadFailed("400"), "IndexReadFailed"),
        (ZeroDivisionError(), "IndexReadFailed"),
    ],
    ids=str,
)
async def test_a_failure_has_its_reason_keeps_the_rows_and_passes(index, reason, autojump_clock):
    async with collecting(source := MemoryRecords("shop")) as sites:
        source["self"] = index
        await trio.sleep(70)
        assert sites.indexed == ("False", reason) and sites.status["message"]
        assert (sites.outcomes, sites.status["live"]) == ({"shop": "Bound"}, 1)
        assert bool(metric(sites.cache, "passes_total", result="error")) == (reason == "IndexReadFailed")
        version = sites.record.version
        await trio.sleep(200)
        assert sites.record.version == version
        source.list("shop")
        await trio.sleep(90)
        assert sites.indexed == ("True", "Indexed") and "message" not in sites.status


async def test_it_waits_for_the_sources_identity_and_follows_it(autojump_clock):
    source = MemoryRecords("shop")
    source.name = None
    async with collecting(source) as sites:
        assert (sites.indexed, source.reads) == (("False", "RepoPending"), [])
        for source.name in ("memory:1", "memory:2"):
            source["shop"] = {"from": source.name}
            await trio.sleep(10)
            assert sites.status["source_identity"] == sites.children["shop"].spec["record"]["from"] == source.name


async def test_a_transient_index_is_retried_from_2_to_30_seconds(autojump_clock):
    source = MemoryRecords()
    source["self"] = ReadFailed("503", "transient")
    async with collecting(source):
        await trio.sleep(100)
    assert_backs_off(source.times_read("self"))


async def test_a_failing_record_backs_off_though_the_index_reads_well(autojump_clock):
    source = MemoryRecords("flaky", "shop")
    source["flaky"] = ReadFailed("503", "transient")
    async with collecting(source) as sites:
        await trio.sleep(100)
        assert_backs_off(source.times_read("flaky"))
        assert sites.indexed == ("False", "RecordReadRetrying") and list(sites.children) == ["shop"]
        assert not metric(sites.cache, "passes_total", result="error")
        source["flaky"] = {}
        await trio.sleep(30)
        assert sites.indexed == ("True", "Indexed") and list(sites.children) == ["flaky", "shop"]


async def test_a_new_collection_of_the_same_name_starts_afresh(autojump_clock):
    source = MemoryRecords()
    source["self"] = ReadFailed("503", "transient")
    async with collecting(source) as sites:
        await trio.sleep(100)
        old = await sites.store.delete(sites.record)
        source.reads.clear()
        await sites.store.create("collection", "sites", spec=old.spec)
        await trio.sleep(100)
    assert_backs_off(source.times_read("self"))


async def test_records_that_hang_do_not_hold_up_the_others(autojump_clock):
    hung = [f"hung{n}" for n in range(5)]
    source = MemoryRecords(*hung, "shop")
    for key in hung:
        source[key] = "hang"
    async with collecting(source) as sites:
        await trio.sleep(6)
        assert list(sites.children) == ["shop"] and sites.indexed == ("False", "RecordReadRetrying")
        source["hung0"] = {}
        await trio.sleep(100)
        assert list(sites.children) == ["hung0", "shop"]


@pytest.mark.parametrize(
    ("spec", "reason", "message"),
    [
        ({"source": "memroy"}, "RepoNotFound", 'did you mean "memory"'),
        ({"source": "/srv/records"}, "RepoRefInvalid", "source"),
        ({"source": None}, "RepoRefInvalid", "source"),
        ({"index": "../self"}, "RepoRefInvalid", "index"),
        ({"kind": "job"}, "RepoRefInvalid", "allowed kinds: site"),
        ({"prune": "no"}, "RepoRefInvalid", "true or false"),
        ({"path": "x"}, "RepoRefInvalid", "unknown name"),
    ],
)
async def test_a_collection_can_name_only_what_is_allowed(spec, reason, message, autojump_clock):
    good = {"source": "memory", "kind": "site"}
    async with collecting(source := MemoryRecords("shop"), declare=False) as sites:
        await sites.store.create("collection", "sites", spec=good | spec)
        await trio.sleep(10)
        assert sites.indexed == ("False", reason) and message in sites.status["message"] and not source.reads
        assert 5 < metric(sites.cache, "passes_total", result="requeue") < 20
        assert not metric(sites.cache, "passes_total", result="error")
        await sites.store.update(sites.record, spec=good)
        await trio.sleep(1)
        assert (sites.indexed, sites.status["observed_generation"]) == (("True", "Indexed"), 2)


async def test_a_collection_that_is_no_longer_declared_stops_and_keeps_its_children(autojump_clock):
    source = MemoryRecords("shop")
    async with InlineStore() as store:
        async with collecting(source, store=store, prune=True):
            source.list()
        async with collecting(source, store=store, declare=False) as sites:
            await trio.sleep(100)
            assert "no longer declared" in sites.status["message"] and list(sites.children) == ["shop"]


async def test_only_the_leader_reads_the_source(autojump_clock):
    source, control = MemoryRecords("shop"), Control()
    control.elect_leader()
    async with collecting(source, control=control) as sites:
        [lease] = await sites.store.list("lease")
        await sites.store.update(lease, spec={"holder": "another", "lease": 500})
        await trio.sleep(5)
        source.reads.clear()
        source.list()
        await trio.sleep(400)
        assert source.reads == []
        await trio.sleep(120)
        assert sites.indexed == ("True", "IndexEmpty")


@pytest.mark.parametrize("kind", ["job", "lease", "collection", "event-log", "Site"])
def test_children_cannot_be_of_the_controls_own_kinds(kind):
    with pytest.raises(ConfigError, match="kind"):
        Control().collection("sites", source="memory", kind=kind)


async def test_an_index_that_is_named_with_its_file_ending_gets_a_hint(autojump_clock):
    async with collecting(MemoryRecords("shop"), index="self.yaml") as sites:
        assert sites.status["message"] == "there is no index; try its name without the file ending"

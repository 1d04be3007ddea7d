"""`cache.at`: the cache as it was."""

import threading

import pytest

import cachewatch
from cachewatch import Bad, BadQuery, NotReady, PushSource, Stale, kubernetes
from cachewatch.cache import Partition, Query, differences
from cachewatch.history import _archive, _moment
from cachewatch.juju import ControllerView, Unit
from cachewatch.reading import engine_of, past_of
from cachewatch.server import open_server
from cachewatch.testing import FakeJuju
from tests.support.juju.cache import feeds
from tests.support.juju.fake import source_for
from tests.support.past import KINDS, Pod, Story, gone, minute, pod, site
from tests.support.waiting import until


@pytest.fixture
def story(tmp_path):
    return Story(tmp_path)


def phases(reader, **filters):
    return {key.name: value.phase for key, value in reader.items("pod", **filters)}


async def test_each_moment_is_as_it_was_whatever_follows(story):
    async with story.run(pod("web"), pod("db")) as cache:
        await story.at(10, pod("web", "Failed"), pod("job", "Pending"))
        early = cache.at(minute(5))
        await story.at(20, gone("db"), gone("job"))
        await story.at(30, pod("db", "Pending"))
        assert phases(early) == {"db": "Running", "web": "Running"}
        assert phases(cache.at(minute(10))) == {"db": "Running", "job": "Pending", "web": "Failed"}
        assert phases(cache.at("5m")) == {"web": "Failed"}
        assert phases(cache.at("now")) == phases(cache) == {"db": "Pending", "web": "Failed"}
        assert cache.at("15m").get(Pod, "job") == Pod("Pending")
        assert cache.at("5m").get(Pod, "db", scope="a") is None
        assert not cache.at("now").list("pod", fresh=True).stale
    assert phases(cache.at(minute(25))) == {"web": "Failed"}  # even once it is closed


async def test_every_filter_works_and_now_is_that_moment(story):
    async with story.run(pod("web", labels={"app": "web"}), pod("db", "Failed"), pod("far", scope="b")) as cache:
        await story.at(120, gone("web"), gone("db"), gone("far", "b"))
        cache.add_index("pod", "initial", lambda value: value.phase[0])
        then = cache.at(minute(10))
        assert [*phases(then, labels="app=web")] == ["web"]
        assert [*phases(then, where="phase=Failed")] == [*phases(then, index={"initial": "F"})] == ["db"]
        assert [*phases(then, scope="b")] == ["far"]
        assert then.count("pods", by="phase") == {"Running": 2, "Failed": 1}
        young = 'now - timestamp(started) < duration("1h")'
        assert len(then.list("pod", expr=young)) == 3
        assert cache.at(minute(90)).list("pod", expr=young) == []
        with pytest.raises(BadQuery, match='did you mean "phase"'):
            then.list("pod", where="phaze=Failed")


async def test_secrets_are_redacted_and_cannot_be_guessed(story):
    async with story.run(pod("web", password="hunter2")) as cache:
        assert cache.at("now").get("pod", "web").password == "<redacted>"
        with pytest.raises(BadQuery, match="redacted"):
            cache.at("now").list("pod", where="password=hunter2")
        with pytest.raises(BadQuery, match="redacted"):
            cache.history("pod", where="password=hunter2")


async def test_a_name_means_the_scope_that_had_it_then(story):
    async with story.run(site("1", "ann/shop"), pod("first", scope="1")) as cache:
        await story.at(10, site("1"))
        await story.at(20, site("2", "ann/shop"), pod("second", scope="2"))
        await story.at(30, site("3", "bob/shop"), site("4", "ann/blog"), pod("third", scope="4"))
        await story.at(40, site("4", "ann/news"))
        assert [[*phases(cache.at(minute(n)), scope="shop")] for n in (5, 15, 25)] == [["first"], [], ["second"]]
        assert [*phases(cache.at(minute(35)), scope="up:ann/shop")] == ["second"]
        assert [[*phases(cache.at(minute(35)), scope=name)] for name in ("blog", "news")] == [["third"], []]
        with pytest.raises(BadQuery, match="ambiguous"):
            phases(cache.at(minute(35)), scope="shop")


async def test_a_moment_in_a_gap_is_stale(story):
    async with story.run(pod("web")) as cache:
        await story.outage(10, 20, pod("web", "Failed"))
        story.minute = 30
        then = cache.at(minute(14))
        assert phases(then) == {"web": "Running"}
        assert [cache.at(minute(n)).list("pod").stale for n in (9, 14, 21)] == [False, True, False]
        assert then.health()[0].feeds[0].stale_for == 240
        with pytest.raises(Stale, match="connection lost"):
            then.list("pod", fresh=True)
    story.minute = 50
    assert cache.at(minute(40)).list("pod").stale
    async with story.run(pod("web")) as cache:
        story.minute = 60
        assert [cache.at(minute(n)).list("pod").stale for n in (25, 40, 55)] == [False, True, False]
        assert phases(cache.at(minute(40))) == {"web": "Failed"}


async def test_what_was_unknown_then_is_not_absent(story):
    late = PushSource("late", KINDS, required=False)
    async with story.run(pod("web"), others=[late]) as cache:
        await story.at(10, Bad("garbled", "pod", "db", "a"))
        story.minute = 20
        await late.snapshot([])
        with pytest.raises(NotReady, match="late"):
            cache.at(minute(5)).get("pod", "db")
        with pytest.raises(NotReady, match="could not be decoded"):
            cache.at(minute(15)).get("pod", "db", scope="a", source="up")
        assert cache.at(minute(5)).get("pod", "db", source="up") is None


async def test_what_history_leaves_out_is_refused_or_unknown(story):
    history = cachewatch.History(kinds=["!site"], ignore=["beat"])
    async with story.run(site("1", "shop"), pod("web", scope="1"), history=history) as cache:
        await story.at(10, pod("web", scope="1", beat=1))
        then = cache.at("now")
        assert phases(then, scope="shop") == {"web": "Running"}
        found = then.list("pod", where="beat=0")
        assert (found, found.incomplete) == ([], ("pod web in shop: history ignores changes to beat",))
        assert found.narrowed == ("history ignores changes to beat of pod",)
        for read in (then.list, cache.history):
            with pytest.raises(BadQuery, match="history leaves out site of up"):
                read("site")
        assert "history leaves out site of up" in cache.history().narrowed


async def test_it_is_refused_without_history_and_before_it_begins(story):
    async with cachewatch.open_cache(PushSource("up", KINDS)) as cache:
        for read in (cache.history, lambda: cache.at("1h")):
            with pytest.raises(BadQuery, match="no history is kept"):
                read()
    async with story.run() as cache:
        with pytest.raises(BadQuery, match="before history begins, at 2020-03-01T03:00:00Z"):
            cache.at("1s")


async def test_a_read_loads_only_what_it_touches(story, monkeypatch):
    sites = [site(f"id{n}", f"ann/site{n}") for n in range(10)]
    async with story.run(*sites, *(pod(f"p{m}", scope=f"id{n}") for n in range(10) for m in range(5))) as cache:
        loaded, found, decode = [], [], _moment.decode
        monkeypatch.setattr(_moment, "Partition", lambda *given: found.append(given[1]) or Partition(*given))
        monkeypatch.setattr(_moment, "decode", lambda *given: loaded.append(given[1:3]) or decode(*given))
        assert cache.at("now").get("pod", "p1", scope="site3")
        assert loaded == [("id3", "site"), ("id3", "p1")]
        assert len(cache.at("now").list("pod", scope="site3", where="phase=Running")) == 5
        assert {scope for scope, _ in loaded} == set(found) == {"id3"}


async def test_a_read_does_not_need_the_lock_of_the_live_cache(story):
    async with story.run(pod("web")) as cache:
        await story.at(10, gone("web"))
        found = []

        def read():
            found.extend((phases(cache.at(minute(5))), len(cache.history(until=minute(5)))))

        with engine_of(cache).state.lock:
            (thread := threading.Thread(target=read)).start()
            thread.join(60)
            assert found == [{"web": "Running"}, 1]


async def test_a_server_loads_off_the_event_loop_and_keeps_few_moments(story, monkeypatch):
    async with story.run(pod("a"), pod("b"), pod("c", scope="b")) as cache:
        await story.at(10, gone("a"))
        threads, decode = set(), _moment.decode
        monkeypatch.setattr(_moment, "decode", lambda *given: threads.add(threading.current_thread()) or decode(*given))

        async def engine_at(number):
            return engine_of(await past_of(cache).open(minute(number)))

        first = await engine_at(1)
        page = await first.page(Query("pod"), limit=1)
        assert ([row.name for row in page.rows], page.total, page.more) == (["a"], 3, True)
        assert len((await past_of(cache).open(minute(2), load=Query("pod"))).list("pod")) == 3
        assert threads
        assert threading.current_thread() not in threads
        assert await engine_at(1) is first
        for number in (3, 4, 5):
            await engine_at(number)
        assert await engine_at(1) is not first


@pytest.mark.parametrize("mode", ["watch", "poll"])
async def test_juju_views_show_a_model_that_is_gone(story, mode):
    async with FakeJuju() as fake:
        shop = fake.add_model("shop")
        shop.add_application("web", units=2)
        shop.fail_hook("web/1")
        source = source_for(fake, mode=mode, status_interval="off", poll_interval=0.05, watch_interval=0)
        with story.clock():
            async with cachewatch.open_cache(source, state_dir=story.directory, history=True) as cache:
                await cache.ready(timeout=60)
                await until(lambda: all(feed.state == "live" for feed in feeds(cache).values()))
                summaries = ControllerView(cache).summaries()
                status = ControllerView(cache).model("shop").juju_status(allow_stale=True)
                await past_of(cache).open("now")
                story.minute = 10
                fake.remove_model(shop)
                fake.add_model("shop").add_application("db", units=1)
                await until(lambda: [unit.name for unit in cache.list(Unit)] == ["db/0"])
                then = ControllerView(await past_of(cache).open(minute(5)), fresh=True)
                assert then.summaries() == summaries
                assert then.model("shop").juju_status(allow_stale=True) == status
                changes = await past_of(cache).in_thread(lambda: cache.history(Unit, scope="shop", since=minute(5)))
                assert {each.key.name for each in changes} == {"web/0", "web/1", "db/0"}


async def test_trimming_refuses_a_moment_rather_than_give_part_of_it(story):
    async with story.run(pod("web"), pod("db", scope="b"), history=cachewatch.History(retention="1h")) as cache:
        await story.at(10, gone("db", "b"), pod("web", "Failed"))
        await story.at(100, pod("web", "Pending"))
        await story.at(101, gone("web"))
        story.minute = 110
        old, kept, page = cache.at(minute(90)), cache.at(minute(100)), cache.history(since=minute(90), limit=1)
        await story.at(155, pod("new"))
        await story.trimmed(95)
        with pytest.raises(BadQuery, match="before history begins"):
            old.list("pod")
        assert phases(kept) == {"web": "Pending"}
        assert [each.old for each in (*page, *cache.history(page=page.next))] == [Pod("Failed"), Pod("Pending")]
        assert [each.time for each in cache.history()] == [minute(100), minute(101), minute(155)]


async def test_reads_cost_no_more_as_history_grows(story, monkeypatch):
    """Counted in steps of SQLite's machine. Pods come and go, and others change, both here and in another scope."""
    steps, connect = [], _archive.open_to_read

    def counting(path):
        (db := connect(path)).set_progress_handler(lambda: steps.append(1), 1)
        return db

    async def costs(minutes):
        for n in minutes:
            churn = [op for m in range(20) for op in (pod(f"job{n}-{m}"), gone(f"job{n - 1}-{m}"))]
            busy = [pod(f"p{m}", scope=scope, beat=n) for m in range(20) for scope in "ab"]
            await story.at(n, *churn, *busy)
        found = []
        for read in reads:
            steps.clear()
            assert read()
            found.append(len(steps))
        return found

    monkeypatch.setattr(_archive, "open_to_read", counting)
    async with story.run(pod("quiet", scope="c")) as cache:
        reads = [
            lambda: cache.at(minute(3)).list("pod", scope="a"),
            lambda: cache.at("3m").list("pod", scope="a"),
            lambda: cache.at("3m").get("pod", "p3", scope="a"),
            lambda: cache.history("pod", "p3", limit=4),
            lambda: cache.history("pod", "p3", limit=4, newest_first=True),
            lambda: cache.history("pod", scope="c", newest_first=True),
            lambda: cache.history(limit=10),
            lambda: cache.history(limit=10, newest_first=True),
            lambda: past_of(cache).net(Query(), "2m", None, 5),
        ]
        small, large = await costs(range(1, 9)), await costs(range(9, 81))
        assert [(before, after) for before, after in zip(small, large, strict=True) if after > 1.5 * before] == []


async def test_a_replica_knows_the_past_of_what_it_carries(story, tmp_path):
    source = PushSource("up", KINDS)
    async with cachewatch.open_cache(source) as primary, open_server(primary, listen="127.0.0.1:0") as server:
        await source.snapshot([pod("web")])
        with story.clock():
            link = cachewatch.UpstreamSource(server.url, name="link")
            async with cachewatch.open_cache(link, state_dir=tmp_path, history=True) as cache:
                await cache.ready(timeout=60)
                story.minute = 10
                await source.fail("connection lost")
                await until(lambda: cache.list("pod").stale)
                story.minute = 20
                assert [cache.at(minute(n)).list("pod", source="link").stale for n in (5, 15)] == [False, True]
                assert cache.at(minute(5)).items("pod") == cache.items("pod")
                assert [(gap.feed, gap.start) for gap in cache.history("pod").gaps] == [("up/main", minute(10))]


def test_a_handle_reads_the_past_of_a_real_cluster(tmp_path, kube_lab, kube_namespace):
    secrets = f"/api/v1/namespaces/{kube_namespace}/secrets"
    kube_lab.create(secrets, {"metadata": {"name": "key", "labels": {"app": "web"}}, "stringData": {"pin": "1234"}})
    kubeconfig = kube_lab.write_kubeconfig(tmp_path / "kubeconfig")
    source = kubernetes.Source("lab", kubeconfig=kubeconfig, resources=["secrets"], namespaces=[kube_namespace])
    with cachewatch.start(source, state_dir=tmp_path, history=True) as cache:
        cache.ready(timeout=60)
        then = cache.at("now")
        kube_lab.patch(f"{secrets}/key", {"stringData": {"pin": "4321"}})
        kube_lab.delete(f"{secrets}/key")
        cache.wait_for(cachewatch.gone("secret", name="key", scope=kube_namespace), timeout=60)
        [secret] = then.list("secret", labels="app=web", expr='type == "Opaque"', fresh=True)
        assert secret["data"] == {"pin": "<redacted>"}
        with pytest.raises(BadQuery, match="is not watched"):
            then.list("secret", scope="default")
        with pytest.raises(BadQuery, match="is not watched"):
            cache.history("secret", scope="default")
        _, rotated, removed = cache.history("secret", "key", scope=kube_namespace)
        [difference] = differences(rotated.__table__, rotated.old, rotated.new)
        assert (difference.path, difference.secret, difference.doubt, removed.type) == ("data.pin", True, "", "removed")

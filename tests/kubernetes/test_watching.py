"""The list and watch rules, against answers that a real server can't be made to give on demand."""

import gc
import itertools
import tracemalloc

import pytest
import trio

import cachewatch
from tests.support.hosts import feed_of, names
from tests.support.kubernetes.lab import make_pod
from tests.support.kubernetes.scripted import as_usual, hang_up, reply, status
from tests.support.kubernetes.watching import kube_source, synced, take
from tests.support.waiting import until

EXPIRED = {"type": "ERROR", "object": status(410, "Expired")}


async def relist(api, cache):
    await until(api.watching)
    watches = len(api.seen("watch"))
    api.send(EXPIRED)
    api.send(None)
    await until(lambda: len(api.seen("watch")) > watches and feed_of(cache).state == "live")


async def test_watches_resume_from_the_newest_bookmark_with_no_other_request(api):
    async with synced(api) as cache:
        for _ in range(100):
            await until(api.watching)
            assert api.seen("watch")[-1].query["resourceVersion"] == str(api.version)
            api.version += 3
            api.bookmark()
            api.send(None)
        assert (feed_of(cache).state, feed_of(cache).restarts) == ("live", 0)
    assert (len(api.seen("list")), api.seen("check")) == (1, [])
    assert api.seen("list")[0].headers["accept-encoding"] == "gzip"


async def test_a_quiet_server_causes_no_relist(api):
    async with synced(api, idle_timeout=2) as cache:
        await until(lambda: len(api.seen("watch")) >= 4 and feed_of(cache).state == "live")
    assert len(api.seen("list")) == 1


async def test_a_server_that_goes_back_in_time_between_two_watches_is_noticed(api):
    api.put("lost")
    async with synced(api, idle_timeout=2) as cache:
        api.delete("lost", tell=False)
        api.version = 50
        await until(lambda: names(cache, "pods") == [])


@pytest.mark.parametrize("form", ["event", "status", "continue"])
async def test_each_form_of_410_leads_to_a_relist_and_a_sweep(api, form):
    for name in "abc":
        api.put(name)
    async with synced(api, page_size=1) as cache:
        await until(api.watching)
        api.delete("b", tell=False)
        if form == "continue":
            gone = status(410, "Expired", metadata={"continue": "mixed"})
            api.script["list", "pods"] += [as_usual, reply(410, gone)]
        if form == "status":
            api.script["watch", "pods"].append(reply(410, status(410, "Gone")))
        api.send(None if form == "status" else EXPIRED)
        await until(lambda: names(cache, "pods") == ["a", "c"] and feed_of(cache).state == "live")
    assert all(request.query.get("continue") != "mixed" for request in api.requests)


async def test_pages_of_large_objects_are_made_shorter(api, monkeypatch):
    monkeypatch.setattr("cachewatch.kubernetes._feed._PAGE_BYTES", 25_000)
    for number in range(8):
        api.put(f"p{number}", spec={"filler": "x" * 10_000})
    async with synced(api, page_size=4) as cache:
        assert len(cache.list("pods")) == 8
    assert [request.query["limit"] for request in api.seen("list")] == ["4", "2", "2"]


async def test_a_first_page_that_is_far_too_long_is_asked_for_again(api, monkeypatch):
    monkeypatch.setattr("cachewatch.kubernetes._feed._PAGE_BYTES", 25_000)
    for number in range(12):
        api.put(f"p{number}", spec={"filler": "x" * 10_000})
    async with synced(api, page_size=30) as cache:
        assert len(cache.list("pods")) == 12
    assert [request.query["limit"] for request in api.seen("list")][:3] == ["30", "3", "2"]


async def test_a_resumed_watch_is_not_live_until_it_has_caught_up(api):
    api.put("a")
    async with synced(api) as cache:
        await until(api.watching)
        api.put("b", tell=False)
        api.send({"type": "ERROR", "object": status(500)})
        api.send(None)

        async def open_and_say_nothing(stream, _):
            await stream.send_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            for _ in range(20):
                await trio.sleep(0.005)
                states.add(feed_of(cache).state)
            await stream.send_all(b'34\r\n{"type":"ERROR","object":{"code":410,"metadata":{}}}\r\n0\r\n\r\n')

        states = set()
        api.script["watch", "pods"].append(open_and_say_nothing)
        await until(lambda: names(cache, "pods") == ["a", "b"])
    assert states == {"stale"}


async def test_a_watch_that_times_out_with_nothing_to_send_has_caught_up(api):
    async with synced(api) as cache:
        await until(api.watching)
        api.put("of-another-kind", "secrets")
        api.script["watch", "pods"].append(hang_up)
        api.send(None)
        await until(lambda: feed_of(cache).restarts and feed_of(cache).state == "live")
    assert len(api.seen("list")) == 1


async def test_resets_of_one_kind_leave_the_others_flowing(api):
    api.script["watch", "pods"] += [hang_up] * 50
    async with synced(api, "pods", "configmaps", restart_min=0.002, restart_max=0.02) as cache:
        api.put("late")
        api.put("flowing", "configmaps")
        await until(lambda: names(cache, "configmaps") == ["flowing"])
        await until(lambda: names(cache, "pods") == ["late"])
        assert (feed_of(cache, feed="pods").restarts, feed_of(cache, feed="configmaps").restarts) == (50, 0)
    times = [request.time for request in api.seen("watch")[5:50]]
    assert min(later - earlier for earlier, later in itertools.pairwise(times)) >= 0.016
    assert len(api.seen("list")) == 1


async def test_watches_that_end_at_once_are_reported_and_spaced_out(api):
    api.script["watch", "pods"] += [reply(200, b"")] * 3 + [lambda *_: trio.sleep_forever()]
    async with synced(api) as cache:
        assert "ends every watch at once" in await until(lambda: feed_of(cache).error)


@pytest.mark.parametrize(
    "answer",
    [
        reply(429, b"Too many requests, please try again later.", "Retry-After: 1"),
        reply(503, status(503, "ServiceUnavailable", details={"retryAfterSeconds": 1})),
    ],
)
async def test_retry_after_is_honoured(api, answer):
    api.script["list", "pods"].append(answer)
    async with synced(api):
        first, second = api.seen("list")
    assert second.time - first.time >= 1


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (reply(403, b'{\n  "kind": "Status",\n  "reason": "Forbidden",\n  "message": "no"\n}'), "403 Forbidden: no"),
        (reply(502, b"<html>\n<h1>Bad Gateway</h1>\n</html>"), "502: the answer is a web page, as from a proxy"),
    ],
)
async def test_a_refusal_is_one_error_with_its_code(api, caplog, answer, expected):
    api.script["watch", "pods"].append(answer)
    async with cachewatch.open_cache(kube_source(api)):
        await until(lambda: "failed" in caplog.text)
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warning == f"cluster/pods failed: cannot watch pods: {expected}"


@pytest.mark.parametrize("body", [b"<html>Log in</html>", status(200), {"metadata": {"resourceVersion": "900"}}, b""])
async def test_an_answer_that_is_no_list_sweeps_nothing(api, caplog, body):
    api.put("a")
    async with synced(api) as cache:
        revision = cache.revision
        api.script["list", "pods"].append(reply(200, body))
        await relist(api, cache)
        assert cache.revision == revision
    assert "not a list of objects" in caplog.text


async def test_nothing_is_read_before_the_last_page(api):
    for name in "abc":
        api.put(name)
    released = trio.Event()

    async def hold(stream, usual):
        await released.wait()
        await usual()

    api.script["list", "pods"] += [as_usual, hold]
    async with cachewatch.open_cache(kube_source(api, "pod", "secrets", page_size=2)) as cache:
        await until(lambda: len(api.seen("list")) == 2 and feed_of(cache, feed="secrets").state == "live")
        for name, kind in itertools.product("acx", ("pod", "pods")):
            with pytest.raises(cachewatch.NotReady):
                cache.get(kind, name, scope="default")
        assert cache.list("secrets") == []
        released.set()
        await cache.ready()
        assert names(cache, "pods") == ["a", "b", "c"]


@pytest.mark.parametrize("fault", [{"labels": ["x"]}, {"generation": "one"}, {"ownerReferences": [{"uid": 1}]}])
async def test_one_bad_object_is_one_bad_object(api, caplog, fault):
    for number in range(1000):
        api.put(f"p{number}", metadata=fault if number == 500 else {})
    async with synced(api) as cache:
        assert len(cache.list("pods")) == 999
        assert "cannot decode pods p500 in default" in caplog.text
        before = cache.get("pods", "p1")
        api.put("p1", metadata=fault)
        await until(lambda: "cannot decode pods p1 in default" in caplog.text)
        await relist(api, cache)
        assert cache.get("pods", "p1") == before
        api.put("p1")
        api.delete("p500")
        await until(lambda: not feed_of(cache).undecodable)
        assert cache.get("pods", "p1") != before


async def test_an_object_nested_too_deeply_does_not_stop_the_rest(api, caplog):
    deep = b'{"metadata":{"name":"deep"},"spec":' + b"[" * 400_000 + b'"]"' + b"]" * 400_000 + b"}"
    page = b'{"metadata":{"resourceVersion":"100"},"items":[%s,{"metadata":{"name":"plain"}}]}' % deep
    api.script["list", "pods"].append(reply(200, page))
    async with synced(api) as cache:
        assert names(cache, "pods") == ["plain"]
    assert "cannot decode pods deep: " in caplog.text


@pytest.mark.parametrize("line", [b"{not json", {"type": "ADDED", "object": status(500)}, {"type": "DELETED"}])
async def test_an_event_that_names_no_object_leads_to_a_relist(api, line):
    async with synced(api) as cache:
        await until(api.watching)
        api.put("missed", tell=False)
        api.send(line)
        await until(lambda: names(cache, "pods") == ["missed"])


async def test_no_value_goes_back_in_time(api):
    api.put("a", spec="old")
    replayed = {"type": "MODIFIED", "object": api.objects["pods"]["a"]}
    api.put("a", spec="new")
    async with synced(api) as cache, cache.watch("pods") as watch:
        await until(api.watching)
        api.send(replayed)
        api.send({"type": "NOVEL", "object": {}})
        api.put("b")
        assert await take(watch, 2) == ["Added a", "Added b"]
        api.put("a", spec="newer")
        replayed = {"type": "MODIFIED", "object": api.objects["pods"]["a"]}
        api.put("a", spec="newest")
        api.send(replayed)
        await until(lambda: len(api.seen("watch")) == 2)
        assert cache.get("pods", "a")["spec"] == "newest"
        assert cache.revision == 4
    assert "resourceVersion" not in api.seen("list")[0].query


@pytest.mark.slow
async def test_relists_of_unchanged_objects_change_nothing_and_keep_nothing(api):
    async with synced(api, page_size=20) as cache:
        tracemalloc.start()
        try:
            for number in range(200):  # by the watch, and by both ways of decoding, to be compared with a list
                api.put(f"p{number}", spec=make_pod(number)["spec"], **({"novel": 1} if number % 2 else {}))
            await until(lambda: len(cache.list("pods")) == 200)
            revision, values, sizes = cache.revision, cache.list("pods"), []
            for _ in range(5):
                await relist(api, cache)
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
        assert cache.revision == revision
        assert all(old is new for old, new in zip(values, cache.list("pods"), strict=True))
    assert sizes[-1] < sizes[0] * 1.1


async def test_reads_are_answered_between_the_pages_of_a_relist(api):
    for number in range(50):
        api.put(f"p{number}")
    async with synced(api, page_size=10) as cache:
        answers = []

        async def read_first(stream, usual):
            answers.append(cache.list("pods"))
            await usual()

        api.script["list", "pods"] += [read_first] * 5
        await relist(api, cache)
    assert [(len(answer), answer.stale) for answer in answers] == [(50, True)] * 5


async def test_a_failing_transform_is_a_bad_item_that_shows_no_secret(api, caplog):
    api.put("good", "secrets", data={"n": "1"})
    api.put("bad", "secrets", data={"n": "hunter2"})
    async with synced(api, "secrets", transform=lambda body: {"n": int(body["data"]["n"])}) as cache:
        assert [(each.name, each["n"]) for each in cache.list("secrets")] == [("good", 1)]
    assert "cannot decode secrets bad in default: ValueError" in caplog.text
    assert "hunter2" not in caplog.text


async def test_discovery_works_on_older_servers_and_past_a_broken_group(api):
    groups = [{"name": name, "versions": [{"version": "v1"}]} for name in ("broken.test", "fine.test")]
    resources = [{"name": "secrets", "kind": "Safe", "namespaced": True}, {"name": "secrets/status", "kind": "Safe"}]
    api.other_paths |= {"/apis": {"groups": groups}, "/apis/fine.test/v1": {"resources": resources}}
    api.put("a", "secrets")
    async with synced(api, "safe", {"name": "things", "required": False}) as cache:
        assert [key.kind for key, _ in cache.items("safe")] == ["secrets.fine.test"]
        assert "no answer from broken.test" in await until(lambda: feed_of(cache, feed="things").error)


async def test_objects_go_when_both_a_404_and_discovery_say_that_their_resource_has(api):
    api.other_paths["/apis"] = {"groups": [{"name": "a.test", "versions": [{"version": "v1"}]}]}
    api.other_paths["/apis/a.test/v1"] = {"resources": [{"name": "pods", "kind": "Pod", "namespaced": True}]}
    api.put("a")
    async with synced(api, "pods.a.test") as cache:
        await until(api.watching)
        del api.other_paths["/apis/a.test/v1"]
        api.script["watch", "pods"].append(reply(404, b"404 page not found"))
        api.send(None)
        await until(lambda: "no answer from a.test" in (feed_of(cache).error or ""))
        assert names(cache, "pods") == ["a"]
        api.other_paths["/apis"] = {"groups": []}
        await until(lambda: api.seen("list")[1:] and "no answer" not in feed_of(cache).error)
        assert names(cache, "pods") == ["a"]
        api.script["list", "pods"].append(reply(404, b"404 page not found"))
        await until(lambda: names(cache, "pods") == [] and cache.list("pods").stale)


async def test_a_watch_that_opens_and_then_fails_is_retried_with_growing_delays(api):
    async def open_then_fail(stream, usual):
        event = {"type": "ERROR", "object": status(500, "InternalError")}
        await reply(200, event)(stream, usual)

    api.script["watch", "pods"].extend([open_then_fail] * 8)
    async with synced(api):
        await until(api.watching)
    *_, before, last = (request.time for request in api.seen("watch"))
    assert last - before > 0.2

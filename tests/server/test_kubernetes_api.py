"""The Kubernetes API of a daemon and of its replica, over a scripted cluster."""

import contextlib
import gzip
import json
from urllib.parse import urlencode

import pytest
import trio

import cachewatch
from cachewatch.reading import engine_of
from cachewatch.server import open_server
from tests.support.daemon import fetch_async
from tests.support.kubernetes.scripted import open_scripted_api, reply, status
from tests.support.kubernetes.watching import kube_source
from tests.support.waiting import PATIENCE, until

PODS = "/api/v1/namespaces/default/pods"
TABLE = {"Accept": "application/json;as=Table;v=v1;g=meta.k8s.io,application/json"}
METADATA = {"Accept": "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io"}
EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}}


class Front:
    def __init__(self, api, cache, url):
        self.api, self.cache, self.url = api, cache, url

    async def get(self, path=PODS, **options):
        return await fetch_async(self.url, f"/k8s/cluster{path}", **options)

    async def version(self):
        return (await self.get()).json()["metadata"]["resourceVersion"]

    async def caught_up(self):
        wanted = {name: pod["metadata"]["resourceVersion"] for name, pod in self.api.objects["pods"].items()}

        def is_equal():
            with contextlib.suppress(cachewatch.NotReady, cachewatch.Stale):
                return {pod.name: pod.resource_version for pod in self.cache.list("pods", fresh=True)} == wanted

        await until(lambda: is_equal() and self.api.watching(), self.cache.health)

    @contextlib.asynccontextmanager
    async def watch(self, path=PODS, accept="*/*", token="", **parameters):
        """Gives a function that reads the next event, or None at the end."""
        host, port = self.url.removeprefix("http://").split(":")
        async with await trio.open_tcp_stream(host, int(port)) as stream:
            target, buffer = f"/k8s/cluster{path}?{urlencode({'watch': 1, **parameters})}", b""
            headers = f"Accept: {accept}\r\nAuthorization: Bearer {token}"
            await stream.send_all(f"GET {target} HTTP/1.0\r\n{headers}\r\n\r\n".encode())

            async def read(end):
                nonlocal buffer
                with trio.fail_after(PATIENCE):
                    while end not in buffer and (data := await stream.receive_some()):
                        buffer += data
                text, _, buffer = buffer.partition(end)
                return text

            async def event():
                return json.loads(await read(b"\n") or "null")

            assert (await read(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
            yield event


def brief(event):
    if event["type"] == "ERROR":
        return f"ERROR {event['object']['code']}"
    metadata = event["object"]["metadata"]
    return " ".join(filter(None, [event["type"], metadata.get("name"), metadata["resourceVersion"]]))


def names(answer):
    return [item["metadata"]["name"] for item in answer.json()["items"]]


@pytest.fixture
async def api(tmp_path):
    async with open_scripted_api(tmp_path) as running:
        running.other_paths["/version"] = {"major": "1", "minor": "34"}
        for name in "abc":  # at versions 101 to 103
            running.put(name, metadata={"labels": {"app": name}}, spec={"nodeName": f"node-{name}", "containers": []})
        yield running


@contextlib.asynccontextmanager
async def open_front(api, *resources, links=0, server=(), cache=(), **options):
    async with contextlib.AsyncExitStack() as stack:
        source = kube_source(api, *resources, **options)
        for _ in range(links + 1):
            held = await stack.enter_async_context(cachewatch.open_cache(source, **dict(cache)))
            url = (await stack.enter_async_context(open_server(held, listen="127.0.0.1:0", **dict(server)))).url
            await held.ready(timeout=PATIENCE)
            source = cachewatch.UpstreamSource(url)
        await until(lambda: api.watching() or resources)
        yield Front(api, held, url)


@pytest.fixture(params=[0, 2], ids=["daemon", "replica of a replica"])
async def front(api, request):
    async with open_front(api, links=request.param) as opened:
        yield opened


async def test_discovery_lists_what_is_held(front):
    assert (await front.get("/version")).json() == {"major": "1", "minor": "34"}
    assert (await front.get("/api")).json()["versions"] == ["v1"]
    assert (await front.get("/apis/")).json()["groups"] == []
    [pods] = (await front.get("/api/v1")).json()["resources"]
    assert (pods["name"], pods["kind"], pods["verbs"]) == ("pods", "Pod", ["get", "list", "watch"])


async def test_get_and_list(front):
    assert (await front.get(f"{PODS}/b")).json()["metadata"]["resourceVersion"] == "102"
    missing = await front.get(f"{PODS}/x")
    assert (missing.status, missing.json()["message"]) == (404, 'pods "x" not found')
    assert names(await front.get("/api/v1/pods")) == ["a", "b", "c"]
    assert names(await front.get(labelSelector="app notin (a)", fieldSelector="spec.nodeName!=node-c")) == ["b"]
    assert names(await front.get("/api/v1/namespaces/other/pods")) == []
    assert await front.version() == "103"


async def test_pages_are_of_one_list(front):
    first = (await front.get(limit=1)).json()["metadata"]
    front.api.delete("b")
    front.api.put("c")
    front.api.put("d")
    await front.caught_up()
    rest = (await front.get(limit=5, **{"continue": first["continue"]})).json()
    assert (first["remainingItemCount"], rest["metadata"]) == (2, {"resourceVersion": "103"})
    assert [item["metadata"]["resourceVersion"] for item in rest["items"]] == ["102", "103"]
    assert names(await front.get(resourceVersion=104, resourceVersionMatch="Exact")) == ["a", "c"]
    assert (await front.get(resourceVersion=102, resourceVersionMatch="Exact")).status == 410


async def test_a_watch_resumes_from_every_version(front):
    front.api.put("d")
    front.api.delete("a")
    front.api.put("b")
    await front.caught_up()
    assert await front.version() == "106"
    expected = ["ADDED d 104", "DELETED a 105", "MODIFIED b 106"]
    for seen in range(3):
        async with front.watch(resourceVersion=103 + seen) as event:
            assert [brief(await event()) for _ in expected[seen:]] == expected[seen:]
    async with front.watch(resourceVersion=102) as event:
        assert brief(await event()) == "ERROR 410"


async def test_a_watch_of_one_object_starts_from_its_own_version(front):
    async with front.watch(fieldSelector="metadata.name=a", resourceVersion=101) as event:
        front.api.put("b")
        front.api.put("a")
        assert brief(await event()) == "MODIFIED a 105"
    async with front.watch(fieldSelector="metadata.name=a", resourceVersion=101) as event:
        assert brief(await event()) == "ERROR 410"


async def test_a_watch_from_ahead_skips_what_its_client_has(front):
    async with front.watch(resourceVersion=104) as event:
        front.api.put("d")
        front.api.put("e")
        assert brief(await event()) == "ADDED e 105"


async def test_leaving_a_selector_is_a_deletion_with_the_old_labels(front):
    async with front.watch(labelSelector="app=a", resourceVersion=103) as event:
        front.api.put("a", metadata={"labels": {"app": "z"}})
        front.api.put("b", metadata={"labels": {"app": "a"}})
        left = await event()
        assert (brief(left), left["object"]["metadata"]["labels"]) == ("DELETED a 104", {"app": "a"})
        assert brief(await event()) == "ADDED b 105"


async def test_a_relist_ends_watches_and_pages(front):
    token = (await front.get(limit=1)).json()["metadata"]["continue"]
    async with front.watch(resourceVersion=103) as event:
        front.api.put("b", tell=False)
        front.api.put("a", tell=False)
        front.api.send(EXPIRED)
        assert brief(await event()) == "ERROR 410"
    await front.caught_up()
    assert (await front.get(**{"continue": token})).status == 410
    async with front.watch(resourceVersion=104) as event:
        assert brief(await event()) == "ERROR 410"
    async with front.watch(resourceVersion=await front.version()) as event:
        front.api.delete("c")
        assert brief(await event()) == "DELETED c 106"


async def test_a_streaming_list_ends_with_a_bookmark(front):
    options = {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan", "allowWatchBookmarks": "true"}
    async with front.watch(**options, timeoutSeconds=1) as event:
        events = [await event() for _ in range(5)]
        assert await event() is None
    assert list(map(brief, events)) == ["ADDED a 101", "ADDED b 102", "ADDED c 103", "BOOKMARK 103", "BOOKMARK 103"]
    assert events[3]["object"]["metadata"]["annotations"] == {"k8s.io/initial-events-end": "true"}


async def test_an_undecodable_object_is_neither_absent_nor_skipped(front):
    async with front.watch(resourceVersion=103) as event:
        front.api.put("d", metadata={"labels": {"app": 1}})
        assert brief(await event()) == "ERROR 410"
    assert [(await front.get(path)).status for path in (PODS, f"{PODS}/d", f"{PODS}/a")] == [403, 403, 200]
    front.api.put("d")
    await front.caught_up()
    await until(lambda: not front.cache.list("pods").incomplete)
    async with front.watch(resourceVersion=103) as event:
        assert brief(await event()) == "ERROR 410"


async def test_stale_data_has_a_warning(front):
    assert "Warning" not in (await front.get()).headers
    front.api.script["watch", "pods"].extend([reply(500, status(500))] * 100)
    front.api.send(None)
    await until(lambda: front.cache.list("pods").stale)
    for path, code in [(PODS, 200), (f"{PODS}/x", 404)]:
        answer = await front.get(path)
        assert answer.status == code
        assert answer.headers["Warning"].startswith('299 - "cachewatch: this data may be out of date: cluster/pods')


async def test_the_log_forgets_a_busy_resource_only_so_far(api):
    async with open_front(api, server={"change_log_size": "1MiB"}) as front:
        await front.version()
        for _ in range(30):
            api.put("a", data="x" * 100_000)
        await front.caught_up()
        async with front.watch(resourceVersion=103) as event:
            assert brief(await event()) == "ERROR 410"
        async with front.watch(resourceVersion=132) as event:
            assert brief(await event()) == "MODIFIED a 133"


async def test_what_goes_out_of_sight_is_not_deleted(api):
    async with open_front(api) as front, front.watch(resourceVersion=103) as event:
        await engine_of(front.cache).set_sources([kube_source(api, "secrets")])
        assert brief(await event()) == "ERROR 410"


@pytest.mark.parametrize("before", [{"namespaces": ["default"]}, {"label_selector": "app"}])
async def test_what_narrower_settings_left_is_not_served_as_all(api, before):
    async with (
        open_front(api, **before) as front,
        cachewatch.open_cache(cachewatch.UpstreamSource(front.url)) as replica,
        open_server(replica, listen="127.0.0.1:0") as server,
    ):
        await replica.ready(timeout=PATIENCE)
        api.script["list", "pods"].extend([reply(500, status(500))] * 100)
        await engine_of(front.cache).set_sources([kube_source(api)])
        await until(lambda: any(feed.error for source in replica.health() for feed in source.feeds))
        for url in (front.url, server.url):
            assert (await fetch_async(url, "/k8s/cluster/api/v1/pods")).status == 503


async def test_a_watch_ends_when_its_data_stays_stale(api, monkeypatch):
    monkeypatch.setattr("cachewatch.server.kubernetes._watch._STALE_GRACE", 0)
    async with open_front(api) as front, front.watch(resourceVersion=103) as event:
        api.script["watch", "pods"].extend([reply(500, status(500))] * 100)
        api.send(None)
        assert await event() is None


async def test_a_warm_start_serves_in_an_outage(api, tmp_path):
    cache = {"state_dir": tmp_path / "state"}
    async with open_front(api, cache=cache):
        pass
    api.script["discover", "v1"].extend([reply(500, status(500))] * 100)
    async with (
        cachewatch.open_cache(kube_source(api), **cache) as held,
        open_server(held, listen="127.0.0.1:0") as server,
    ):
        front = Front(api, held, server.url)
        assert (await front.get("/version")).json()["minor"] == "34"
        assert "Warning" in (await front.get()).headers
        async with front.watch(resourceVersion=await front.version()) as event:
            api.delete("a")
            api.script.clear()
            assert brief(await event()) == "DELETED a 104"


async def test_before_the_first_sync_all_is_503(api):
    api.script["list", "pods"].extend([reply(500, status(500))] * 100)
    async with cachewatch.open_cache(kube_source(api)) as held, open_server(held, listen="127.0.0.1:0") as server:
        for path in ("/api", "/api/v1", PODS, f"{PODS}/a"):
            answer = await Front(api, held, server.url).get(path)
            assert (answer.status, answer.json()["reason"]) == (503, "ServiceUnavailable")


@pytest.mark.parametrize("links", [0, 1])
@pytest.mark.parametrize(
    ("options", "refused", "answered"),
    [
        ({}, ["/api/v1/nodes", f"{PODS}/a/log", "/api/v2/pods", "/apis/apps/v1"], []),
        ({"namespaces": ["default"]}, ["/api/v1/pods", "/api/v1/namespaces/other/pods/a"], [PODS]),
        ({"label_selector": "app"}, [PODS, f"{PODS}/x"], [f"{PODS}/a", f"{PODS}?labelSelector=app%3Da"]),
        ({"field_selector": "spec.nodeName!=x"}, [PODS], [f"{PODS}?fieldSelector=spec.nodeName!%3Dx"]),
        ({"metadata_only": True}, [PODS, f"{PODS}/a"], []),
        ({"transform": dict}, [PODS, f"{PODS}/a"], []),
    ],
)
async def test_what_is_not_wholly_held_is_refused(api, links, options, refused, answered):
    async with open_front(api, links=links, **options) as front:
        for path in refused:
            answer = await front.get(path)
            assert (answer.status, answer.json()["kind"]) == (403, "Status"), path
        for path in answered:
            assert (await front.get(path)).status == 200, path


async def test_secrets_are_only_listed_in_tables(api):
    api.put("key", "secrets", data={"password": "aHVudGVyMg=="}, metadata={"annotations": {"copy": "aHVudGVyMg=="}})
    async with open_front(api, "secrets") as front:
        path = "/api/v1/secrets"
        for options in ({}, {"headers": METADATA}, {"headers": TABLE, "includeObject": "Object"}, {"watch": 1}):
            assert (await front.get(path, **options)).status == 403
        async with front.watch(path, accept=TABLE["Accept"]) as event:
            tables = [(await front.get(path, headers=TABLE)).json(), (await event())["object"]]
        assert [table["rows"][0]["cells"][0] for table in tables] == ["key", "key"]
        assert "aHVudGVyMg" not in json.dumps(tables)


async def test_a_table_follows_its_objects(api):
    async with open_front(api) as front:
        for phase in ("Pending", "Pending", "Running"):
            api.put("a", spec={"containers": [{}]}, status={"phase": phase})
            await front.caught_up()
            first, again = [(await front.get(f"{PODS}/a", headers=TABLE)).json() for _ in range(2)]
            assert first == again
            assert first["rows"][0]["cells"][:4] == ["a", "0/1", phase, "0"]


async def test_forms_are_negotiated(api):
    for number in range(300):
        api.put(f"p{number}", data="x" * 1000)
    async with open_front(api) as front:
        protobuf = "application/vnd.kubernetes.protobuf"
        plain = await front.get(headers={"Accept": f"{protobuf}, */*"})
        assert len(names(plain)) == 303
        assert gzip.decompress((await front.get(headers={"Accept-Encoding": "gzip"})).body) == plain.body
        assert (await front.get(headers={"Accept": protobuf})).status == 406
        assert set((await front.get(headers=METADATA)).json()["items"][0]) == {"kind", "apiVersion", "metadata"}


async def test_it_is_read_only_under_the_daemons_tokens(api, tmp_path):
    (tmp_path / "tokens").write_text("a-long-enough-token\n")
    async with open_front(api, server={"token_file": tmp_path / "tokens"}) as front:
        assert (await front.get()).json()["reason"] == "Unauthorized"
        token = {"token": "a-long-enough-token"}
        assert (await front.get(**token, headers={"Impersonate-User": "jo"})).status == 403
        for method in ("POST", "PUT", "PATCH", "DELETE"):
            answer = await front.get(f"{PODS}/a", method=method, **token)
            assert answer.status == 405
            assert "read-only" in answer.json()["message"]
        async with front.watch(resourceVersion=103, **token) as event:
            metrics = (await fetch_async(front.url, "/metrics", **token)).body.decode()
            assert 'cachewatch_kubernetes_watchers{source="cluster"} 1.0' in metrics
            assert 'cachewatch_kubernetes_requests_total{code="405",source="cluster",verb="other"} 4.0' in metrics
            (tmp_path / "tokens").write_text("another-long-enough-token\n")
            assert brief(await event()) == "ERROR 401"

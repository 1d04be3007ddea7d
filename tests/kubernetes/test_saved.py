"""Saved `kubectl get` output as a source."""

import contextlib
import json
import os

import pytest
import yaml

import cachewatch
from cachewatch._files import file_source
from cachewatch.reading import engine_of
from tests.support.kubernetes.watching import take
from tests.support.waiting import until

BARE_POD = {"metadata": {"name": "web", "namespace": "shop"}, "status": {"phase": "Running", "restarts": 2}}
POD = {"apiVersion": "v1", "kind": "Pod", **BARE_POD}
DEPLOYMENT = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "api", "namespace": "back"}}
LIST = {"apiVersion": "v1", "items": [POD, DEPLOYMENT], "kind": "List"}
TYPED = {"kind": "PodList", "apiVersion": "v1", "items": [BARE_POD]}
LOGS = '==== START logs for container a of pod shop/web ====\n{"level": 1}\n==== END logs for container a ====\n'
FORMS = {
    "list": json.dumps(LIST, indent=4).encode(),
    "typed list": json.dumps(TYPED).encode(),
    "one object": json.dumps(POD).encode(),
    "array": json.dumps([POD]).encode(),
    "yaml": yaml.safe_dump(LIST).encode(),
    "documents": yaml.safe_dump_all([DEPLOYMENT, None, POD]).encode(),
    "dump": f"{json.dumps(DEPLOYMENT)}\n{LOGS}{json.dumps(TYPED)}\n{LOGS}".encode(),
    "powershell": json.dumps(LIST, indent=4).replace("\n", "\r\n").encode("utf-16"),
    "pasted": f"$ kubectl get po -o yaml\nWarning: it is deprecated: use v2\n{yaml.safe_dump(LIST)}me@pc:~$ ".encode(),
}


@contextlib.asynccontextmanager
async def opened(path, **options):
    async with cachewatch.open_cache(file_source(path, "saved", **options)) as cache:
        await cache.ready(timeout=60)
        yield cache


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("piped", [False, True])
async def test_every_form_gives_the_same_object(tmp_path, form, piped):
    path = tmp_path / "saved"
    if piped:
        os.mkfifo(path)
    async with contextlib.AsyncExitStack() as stack:
        if piped:
            stack.callback(os.close, os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # so that writing doesn't block
            writer = path.open("wb", buffering=0)
            cache = await stack.enter_async_context(cachewatch.open_cache(file_source(path, "saved")))
            await until(lambda: engine_of(cache).state.sources["saved"].counters["starts"])
            with writer:
                writer.write(FORMS[form])
            await cache.ready(timeout=60)
        else:
            path.write_bytes(FORMS[form])
            cache = await stack.enter_async_context(opened(path))
        assert [[each.decode() for each in cache.list(name)] for name in ("pods", "po", "Pod")] == [[POD]] * 3


async def test_what_a_file_lacks_is_unknown_and_its_secrets_are_redacted(tmp_path):
    metadata = {"name": "db", "namespace": "shop", "annotations": {"note": "hunter2"}}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"password": "hunter2"}}
    (path := tmp_path / "all.json").write_text(json.dumps([POD, DEPLOYMENT, secret]))
    async with opened(path) as cache:
        assert cache.get("deploy", "api", scope="back")
        for kind, scope in [("services", None), ("pods", "other"), ("pods", "back")]:
            with pytest.raises(cachewatch.BadQuery):
                cache.list(kind, scope=scope)
        table = engine_of(cache).state.table("saved", "secrets")
        assert b"hunter2" not in table.redacted(cache.get("secret", "db")).json


async def test_a_directory_is_followed_and_a_broken_file_in_it_is_named(tmp_path):
    (tmp_path / "shop/web").mkdir(parents=True)
    (tmp_path / "shop/web/logs.txt").write_text("hello")
    (tmp_path / "nodes.json").write_text('{"kind": "NodeList", "apiVersion": "v1", "items": []}')
    (pods := tmp_path / "shop/pods.json").write_text(json.dumps(TYPED))
    async with opened(tmp_path, follow=True) as cache, cache.watch("pods") as watch:
        assert list(cache.list("no")) == []
        pods.write_text(json.dumps(TYPED)[:-9])
        [feed] = engine_of(cache).state.feeds()
        await until(lambda: feed.bad and not feed.in_snapshot)
        assert "shop/pods.json: line 1: not valid JSON" in feed.warning
        assert len(cache.list("pods")) == 1
        pods.write_text(json.dumps(TYPED | {"items": []}))
        assert await take(watch, 2) == ["Added web", "Removed web"]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"kind": "Status", "apiVersion": "v1"}, "an error from the server"),
        ({"kind": "List", "apiVersion": "v1", "items": [BARE_POD]}, "lacks its apiVersion or kind"),
        (TYPED | {"kind": "PartialObjectMetadataList"}, "only metadata"),
        (POD | {"kind": "P d"}, "impossible apiVersion or kind"),
    ],
)
async def test_what_holds_no_objects_is_refused_with_the_cause(tmp_path, document, message):
    (path := tmp_path / "saved.json").write_text(json.dumps(document))
    async with cachewatch.open_cache(file_source(path, "saved")) as cache:
        [feed] = engine_of(cache).state.feeds()
        assert message in await until(lambda: feed.error)


async def test_an_empty_list_is_refused_since_it_names_no_kind(tmp_path):
    (tmp_path / "pods.json").write_text(json.dumps(LIST | {"items": []}))
    async with opened(tmp_path / "pods.json") as cache:
        with pytest.raises(cachewatch.BadQuery, match="holds an empty List"):
            cache.list("pods")

"""The processes of `history`: a stand-in API server, and caches that measure themselves."""

import contextlib
import functools
import itertools
import json
import random
import sqlite3
import sys
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import attrs
import trio

from cachewatch import Cache, History, Put, juju, kubernetes, open_cache
from cachewatch.history._format import FILE_NAME
from cachewatch.juju._kinds import make_kinds
from cachewatch.reading import engine_of
from cachewatch.testing import ScriptedSource
from tests.support.kubernetes.lab import make_pod
from tests.support.kubernetes.scripted import write_kubeconfig

from ._harness import http_get
from ._kube_server import DISCOVERY, encode

UNITS_PER_MODEL = 100
_chance = random.Random(0)


def _stamp(seconds: float) -> datetime:
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def _pod(index: int, version: int) -> dict:
    """Each version is a restart: new times and container ids, which no compression can foresee."""
    pod, now = make_pod(index), _stamp(version).strftime("%FT%TZ")
    identity = {"uid": str(uuid.uuid5(uuid.NAMESPACE_OID, str(index))), "resourceVersion": str(version)}
    pod["metadata"] |= identity | {"creationTimestamp": _stamp(index).strftime("%FT%TZ")}
    containers = [
        {"name": each["name"], "image": each["image"], "ready": True, "restartCount": version // 10_000}
        | {"containerID": f"containerd://{_chance.randbytes(32).hex()}", "state": {"running": {"startedAt": now}}}
        for each in pod["spec"]["containers"]
    ]
    conditions = [
        {"type": type, "status": "True", "lastProbeTime": None, "lastTransitionTime": now}
        for type in ("Initialized", "Ready", "ContainersReady", "PodScheduled")
    ]
    status = {"phase": "Running", "podIP": f"10.1.{index // 250}.{index % 250}", "conditions": conditions}
    return pod | {"status": status | {"containerStatuses": containers}}


def api_server(pods: int, events: int) -> None:
    """A watch gives its backlog once `/go` is asked for, so that the first sync is not part of it."""
    listed = [_pod(index, index + 1) for index in range(pods)]
    page = encode({"metadata": {"resourceVersion": str(pods)}, "items": listed})
    updates = (_pod(_chance.randrange(pods), version) for version in range(pods + 1, pods + events + 1))
    backlog = b"".join(encode({"type": "MODIFIED", "object": pod}) + b"\n" for pod in updates)
    go = threading.Semaphore(0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            query = dict(parse_qsl(urlsplit(self.path).query))
            self.send_response(200)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                if self.path == "/go":
                    go.release()
                elif "watch" in query:
                    go.acquire()
                    self.wfile.write(backlog)
                    self.rfile.read()
                else:
                    self.wfile.write(page if "limit" in query else DISCOVERY)

        def log_message(self, *arguments: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()


def _open(source: object, directory: str, history: bool = True) -> contextlib.AbstractAsyncContextManager[Cache]:
    return open_cache(source, history=history and History(directory=directory, max_size="8GiB"))


async def _flush(cache: Cache) -> None:
    if (recorder := engine_of(cache).history) and not await trio.to_thread.run_sync(recorder.flush, 120):
        raise RuntimeError("history was not written")


def _on_disk(directory: str) -> tuple[int, int]:
    """The bytes of the file, once its log is merged, and the changes that it has."""
    with contextlib.closing(sqlite3.connect(Path(directory, FILE_NAME))) as db:
        size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return db.execute(f"SELECT ({size}), count(*) FROM changes").fetchone()


@contextlib.asynccontextmanager
async def _measured(cache: Cache, directory: str, *, is_first_sync: bool = False) -> AsyncIterator[None]:
    """Print the figures for the changes that the block waits for. Raises unless history has them all."""
    state, has_history = engine_of(cache).state, engine_of(cache).history is not None
    await _flush(cache)
    size, rows = _on_disk(directory) if has_history else (0, 0)
    revision, began, cpu = state.revision, time.perf_counter(), time.process_time()
    yield
    await _flush(cache)
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    tables = state.tables(None, None)
    changes = sum(map(len, tables)) if is_first_sync else state.revision - revision
    figures = {"rate": changes / seconds, "cpu": cpu / changes}
    if has_history:
        later_size, later_rows = _on_disk(directory)
        gaps = [gap for gap in cache.history(limit=1).gaps if gap.feed is None]
        if gaps or later_rows - rows < changes:
            raise RuntimeError(f"history has {later_rows - rows} of {changes} changes, and these gaps: {gaps}")
        sizes = [
            len(table.kind.to_json(row.value))
            for table in tables
            for partition in table.partitions.values()
            for row in partition.rows.values()
        ]
        figures |= {"disk": (later_size - size) / changes, "json": sum(sizes) / len(sizes)}
    print(json.dumps(figures), flush=True)


async def _until(condition: Callable[[], object]) -> None:
    while not condition():
        await trio.sleep(0.005)


async def pods(directory: str, history: bool, port: int, pods: int, events: int) -> None:
    url = f"http://127.0.0.1:{port}"
    kubeconfig = write_kubeconfig(Path(directory, "kubeconfig"), url)
    async with _open(kubernetes.Source(resources=["pods"], kubeconfig=kubeconfig), directory, history) as cache:
        await cache.ready()
        [feed] = engine_of(cache).state.feeds()
        async with _measured(cache, directory):
            http_get(f"{url}/go")
            await _until(lambda: feed.version == str(pods + events))


async def first_sync(directory: str, history: bool, controller: dict) -> None:
    login = {key: controller[key] for key in ("endpoints", "ca_cert", "user", "password")}
    source = juju.Source("fleet", status_interval="off", **login)
    async with _open(source, directory, history) as cache, _measured(cache, directory, is_first_sync=True):
        await cache.ready()
        await _until(lambda: not engine_of(cache).state.not_live)


def _changes(units: list[juju.Unit]) -> Iterator[Put]:
    """Every unit changes once in each round, in an order of chance."""
    states = [("active", "ready"), ("maintenance", "installing packages"), ("waiting", "waiting for the database")]
    for number in itertools.count(1):
        if number % len(units) == 1:
            _chance.shuffle(units)
        unit, (current, message) = units[number % len(units) - 1], _chance.choice(states)
        status = juju.Status(current=current, message=message, since=_stamp(number * 0.0123))
        yield Put("unit", unit.name, attrs.evolve(unit, workload_status=status), unit.model_uuid)


def _fleet(models: int) -> tuple[ScriptedSource, list[juju.Unit]]:
    source, units = ScriptedSource("fleet", make_kinds()), []
    for model in (juju.Model(model_uuid=str(uuid.uuid4()), name=f"m{each}", owner="admin") for each in range(models)):
        source.put("model", model.name, model, model.model_uuid)
        for number in range(UNITS_PER_MODEL):
            address, application = f"10.2.{len(units) // 250}.{len(units) % 250}", f"app{number // 10}"
            unit = juju.Unit(
                model_uuid=model.model_uuid,
                name=f"{application}/{number % 10}",
                application=application,
                agent_status=juju.Status(current="idle", since=_stamp(number)),
                charm_url=f"ch:amd64/{application}-12",
                machine_id=str(number),
                public_address=address,
                private_address=address,
            )
            source.put("unit", unit.name, unit, unit.model_uuid)
            units.append(unit)
    return source, units


async def fleet(directory: str, models: int, changes: int) -> None:
    source, units = _fleet(models)

    def answer(question: str) -> tuple[list, int]:
        """With the length that it must have."""
        model, unit = f"m{_chance.randrange(models)}", _chance.choice(units).name
        if question == "model":
            return cache.at(_chance.choice(moments)).list(juju.Unit, scope=model), UNITS_PER_MODEL
        if question == "latest":
            return cache.history(juju.Unit, unit, scope=model, limit=10, newest_first=True), 10
        return cache.history(juju.Unit, unit, scope=model, limit=1000), changes // len(units) + 1

    async with _open(source, directory) as cache:
        await cache.ready()
        state, coming, moments = engine_of(cache).state, _changes(units), []
        async with _measured(cache, directory):
            for _ in range(changes // 5000):
                goal = state.revision + 5000
                source.send(itertools.islice(coming, 5000))
                await _until(lambda goal=goal: state.revision >= goal)
                await _flush(cache)
                moments.append(datetime.now(UTC))  # between batches, as one in the middle of a long batch reads stale
        while question := (await trio.to_thread.run_sync(sys.stdin.readline)).strip():
            start = time.perf_counter()
            found, expected = answer(question)
            seconds = time.perf_counter() - start
            if len(found) != expected or getattr(found, "stale", False):
                raise RuntimeError(f"{question}: expected {expected} fresh answers, and got {len(found)}")
            print(seconds, flush=True)


if __name__ == "__main__":
    name, arguments = sys.argv[1], json.loads(sys.argv[2])
    if name == "api_server":
        api_server(**arguments)
    else:
        trio.run(functools.partial({"pods": pods, "first_sync": first_sync, "fleet": fleet}[name], **arguments))

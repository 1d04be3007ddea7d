"""A cluster, daemons that list and watch it whole or in shards, a replica, and informers on the API that they serve."""

import contextlib
import itertools
import json
import math

import msgspec
import trio

from cachewatch import BadQuery, Key, NotReady, kubernetes
from cachewatch.cache import Shard
from cachewatch.net import NetworkError
from cachewatch.server._routing import Response, json_response
from tests.support.hosts import Host
from tests.support.kubernetes.scripted import status

from . import checks
from .checks import require
from .network import Daemons, url_of
from .world import OPTIONS, PRIMARY_AGE, Truth

NAMESPACES = ("default", "shop", "lab")
_KINDS = {"pods": "Pod", "namespaces": "Namespace"}
#: The version of a list that is part old and part new.
_NO_VERSION = 1


class Cluster(Truth):
    """An API server with Pods."""

    kind = "pods"
    picky_history = {"kinds": ["pods"], "ignore": ["metadata.annotations"]}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self._serial = itertools.count(100)
        self.compact()
        self.events, self._news, self.is_resharded = [], trio.lowlevel.ParkingLot(), False
        self.anchors = {"cluster": [self.key("cluster", scope, name) for scope in NAMESPACES for name in "yz"]}
        for key in self.anchors["cluster"]:
            self.put(key)

    def key(self, source, scope, name):
        return Key(source, "pods", scope, name)

    def as_host(self, value):
        return Host(value["spec"]["priority"], uid=int(value["metadata"]["uid"]))

    def may_forget(self, key):
        return self.is_resharded or super().may_forget(key)

    def tell(self, key, value):
        if (old := self.history[key][-2][1]) or value:
            self.version, host = next(self._serial), value or old
            metadata = {"namespace": key.scope, "name": key.name, "uid": str(host.uid), "annotations": host.labels}
            metadata["resourceVersion"] = str(self.version)
            pod = {"kind": "Pod", "apiVersion": "v1", "metadata": metadata, "spec": {"priority": host.load}}
            type = "DELETED" if value is None else "MODIFIED" if old else "ADDED"
            self.events.append((self.version, key, {"type": type, "object": pod}))
            self._news.unpark_all()

    def compact(self):
        """Another resource has changed, and the versions before that are gone."""
        self.version = self._oldest = next(self._serial)

    def pods_at(self, version, scope):
        last = {key: event for at, key, event in self.events if at <= version and scope in (None, key.scope)}
        return {key: last[key]["object"] for key in sorted(last) if last[key]["type"] != "DELETED"}

    def events_after(self, version, scope):
        return [(at, event) for at, key, event in self.events if at > version and scope in (None, key.scope)]

    async def answer(self, request):
        match request.path.split("/")[1:]:
            case ["api", "v1"]:
                listed = [{"name": name, "kind": kind, "namespaced": name == "pods"} for name, kind in _KINDS.items()]
                return json_response({"resources": listed})
            case ["apis"]:
                return json_response({"groups": []})
            case ["api", "v1", "namespaces"]:
                return self._read(request.query, "namespaces", "")
            case ["api", "v1", "pods"]:
                return self._read(request.query, "pods", None)
            case ["api", "v1", "namespaces", scope, "pods"]:
                return self._read(request.query, "pods", scope)
        return json_response(status(404, "NotFound"), 404)

    def _read(self, query, resource, scope):
        if query.one("watch"):
            version, seconds = int(query.one("resourceVersion")), int(query.one("timeoutSeconds"))
            return Response(stream=lambda send: self._watch(send, scope, version, seconds))
        version, start = json.loads(query.one("continue") or f"[{self.version}, 0]")
        if resource == "pods":
            items = list(self.pods_at(version, scope).values())
        else:
            items = [{"metadata": {"name": name, "uid": name, "resourceVersion": "2"}} for name in NAMESPACES]
        end = start + int(query.one("limit"))
        metadata = {"resourceVersion": str(version), "continue": f"[{version}, {end}]" if end < len(items) else ""}
        return json_response({"metadata": metadata, "items": items[start:end]})

    async def _watch(self, send, scope, version, seconds):
        if version < self._oldest:
            return await send(_lines([{"type": "ERROR", "object": status(410, "Expired")}]))
        deadline = trio.current_time() + seconds
        while True:
            if events := self.events_after(version, scope):
                version = events[-1][0]
                await send(_lines(event for _, event in events))
            elif trio.current_time() >= deadline:
                bookmark = {"metadata": {"resourceVersion": str(self.version)}}
                return await send(_lines([{"type": "BOOKMARK", "object": bookmark}]))
            else:
                with trio.move_on_at(deadline):
                    await self._news.park()


def _lines(events):
    return msgspec.json.Encoder().encode_lines(events)


class Informer:
    """Lists, and watches from the last version that it got, at whichever daemon comes next."""

    def __init__(self, system, scope):
        self._system, self._cluster, self._scope = system, system.world, scope
        self._path = f"/k8s/cluster/api/v1/{f'namespaces/{scope}/' if scope else ''}pods"
        self._pods, self._version = {}, None

    async def run(self):
        chance = self._system.chance
        while True:
            daemon = chance.choice(self._system.daemons_of(self._scope))
            with contextlib.suppress(NetworkError):
                if self._version is None:
                    await self.list_at(daemon, chance.choice([None, 2]))
                if self._version is not None:
                    await self._watch(daemon, chance.choice([1, 4]))
            await trio.sleep(chance.choice([0.05, 0.7]))

    def _ask(self, daemon, **params):
        return self._system.network.ask(daemon.name, self._path, params)

    async def list_at(self, daemon, limit):
        items, token, began, is_fresh = [], None, trio.current_time(), True
        while token != "":
            async with self._ask(daemon, limit=limit, **{"continue": token}) as answer:
                page = json.loads(await answer.read())
            if answer.status != 200:
                require(answer.status in (400, 403, 410, 503, 504), "a list is answered or refused", page)
                return
            items += [{"kind": "Pod", "apiVersion": "v1", **pod} for pod in page["items"]]
            token = page["metadata"].get("continue", "")
            is_fresh = is_fresh and "warning" not in answer.headers
            await trio.sleep(self._system.chance.choice([0, 0, 0.2]) if token else 0)
        self._pods, self._version = {self._key(pod): pod for pod in items}, int(page["metadata"]["resourceVersion"])
        if self._version != _NO_VERSION:
            then = self._cluster.pods_at(self._version, self._scope)
            require(items == list(then.values()), "a list is the cluster at its version", self._version, items, then)
        for key in list(self._cluster.history) if is_fresh else ():
            if self._scope in (None, key.scope):
                was_true = self._cluster.was_true(key, self._pods.get(key), began - daemon.max_age)
                require(was_true, "stale says so", "a list", key, self._pods.get(key))

    async def _watch(self, daemon, seconds):
        options = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        async with self._ask(daemon, resourceVersion=self._version, **options) as answer:
            while answer.status == 200 and (lines := await answer.receive_lines()):
                for event in map(json.loads, lines):
                    self._take(event)

    def _take(self, event):
        if event["type"] == "ERROR":
            require(event["object"]["code"] == 410, "a watch has every event once", event)
            self._version = None
            return
        pod, version = event["object"], int(event["object"]["metadata"]["resourceVersion"])
        due = [each for at, each in self._cluster.events_after(self._version, self._scope) if at <= version]
        holds = version >= self._version > _NO_VERSION and due == ([] if event["type"] == "BOOKMARK" else [event])
        require(holds, "a watch has every event once", self._version, event, due)
        self._version = version
        if event["type"] == "DELETED":
            del self._pods[self._key(pod)]
        elif event["type"] != "BOOKMARK":
            self._pods[self._key(pod)] = pod

    def _key(self, pod):
        return self._cluster.key("cluster", pod["metadata"]["namespace"], pod["metadata"]["name"])

    def check_converged(self):
        require(self._pods == self._cluster.pods_at(math.inf, self._scope), "converges", "an informer", self._pods)


class KubernetesSystem(Daemons):
    async def set_up(self, stack):
        await super().set_up(stack)
        self.world, self._kubeconfig = Cluster(), self.directory / "kubeconfig"
        contexts = {"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}]}
        clusters = {"clusters": [{"name": "c", "cluster": {"server": url_of("cluster")}}]}
        self._kubeconfig.write_text(json.dumps(contexts | clusters))
        await stack.enter_async_context(self.network.serving("cluster", self.world.answer))
        self.add_daemons()

    def add_daemons(self):
        self.add_daemon("primary", self.source, PRIMARY_AGE)
        self.add_replica(url=url_of("primary"))
        self.clients = [Informer(self, None), Informer(self, "shop")]

    def source(self, **options):
        options |= OPTIONS | {"kubeconfig": self._kubeconfig, "page_size": 3}
        return kubernetes.Source("cluster", resources=["pods"], **options)

    def daemons_of(self, scope):
        return self.processes

    def actions(self):
        cluster, chance = self.world, self.chance
        key = cluster.key("cluster", chance.choice(NAMESPACES), chance.choice("ab"))
        return [
            *[lambda: cluster.put(key)] * 7,
            *[lambda: cluster.remove(key)] * 2,
            lambda: (cluster.remove(key), cluster.put(key)),
            lambda: [cluster.put(key._replace(name=name)) for name in "abyza"],
            lambda: (self.network.cut("cluster"), cluster.remove(key), cluster.compact()),
            cluster.compact,
            *self.network_faults("cluster"),
            *self.daemon_faults(),
        ]


class ShardedSystem(KubernetesSystem):
    """Two daemons share the namespaces. They may swap shares or both take one, and change the count for a time."""

    def add_daemons(self):
        self._shares = {"one": Shard(1, 2), "two": Shard(2, 2)}
        self._shards = [
            self.add_daemon(name, lambda name=name: self.source(shard=str(self._shares[name])), PRIMARY_AGE)
            for name in self._shares
        ]
        self.replica = self.add_replica(shards=[url_of(name) for name in self._shares])
        self.clients = [Informer(self, self.chance.choice(NAMESPACES))]

    def daemons_of(self, scope):
        return [self.replica, *(each for each in self._shards if self._shares[each.name].takes(scope))]

    def actions(self):
        recounts = [lambda: self.faults.start_soon(self._recount)] if self.seed % 5 < 2 else []
        return [*super().actions(), lambda: self._swap(self.chance.choice(self._shards)), *recounts]

    def _reshard(self, process, number, count):
        if process.cache is not None:
            self.world.is_resharded = True
            self._shares[process.name] = Shard(number, count)
            self.crash(process)

    def _swap(self, process):
        self._reshard(process, 2 if self._shares[process.name].number == 1 else 1, 2)

    async def _recount(self):
        """To three, of which one never starts, or back."""
        count = 5 - self._shares["one"].of
        for process, number in zip(self._shards, self.chance.sample(range(1, count + 1), 2), strict=True):
            self._reshard(process, number, count)
            await trio.sleep(self.chance.choice([0, 0.5, 2]))

    async def heal(self):
        while set(self._shares.values()) != {Shard(1, 2), Shard(2, 2)}:
            thirds = [each for each in self._shards if self._shares[each.name].of == 3]
            self._swap(self.chance.choice(thirds or self._shards))
            await trio.sleep(1)
        await super().heal()

    def check_reads(self, process):
        if process is self.replica:
            super().check_reads(process)
        scope, since = self.chance.choice(NAMESPACES), trio.current_time() - process.max_age
        is_own = process is self.replica or self._shares[process.name].takes(scope)
        try:
            items = process.cache.items("pods", scope=scope)
        except NotReady:
            return
        except BadQuery as error:
            require(not is_own, "a shard answers for its share", scope, error)
            return
        require(is_own, "a shard answers for its share", scope, items)
        held = dict(items)
        for key in [key for key in self.world.history if key.scope == scope and not items.incomplete]:
            require(key in held or key not in self.world.anchors["cluster"], "not ready is not absent", key)
            require(items.stale or self.world.was_true(key, held.get(key), since), "stale says so", key, held.get(key))

    def check_converged(self, process):
        if process is self.replica:
            super().check_converged(process)
            return
        share = {key: value for key, value in self.world.truth().items() if self._shares[process.name].takes(key.scope)}
        checks.check_equal(
            {key: self.world.as_host(pod) for key, pod in process.cache.items("pods")}, share, "converges"
        )

"""A daemon and a replica that serve Juju's API, and clients that follow them by an all-watcher."""

import itertools
import json
import math

import trio

from cachewatch import Key
from cachewatch.cache import freeze
from cachewatch.juju import Model, Unit
from cachewatch.juju._kinds import make_kinds
from cachewatch.juju.protocol import STOPPED, Session
from cachewatch.reading import engine_of
from cachewatch.server._settings import TCPAddress
from cachewatch.server.juju._backend import RELEASE, CacheBackend, ServedController
from cachewatch.server.juju._source import ServedSource
from cachewatch.tasks import open_background
from cachewatch.testing import ScriptedSource
from tests.support.hosts import Host

from . import checks
from .checks import require
from .network import Daemons, url_of
from .world import ANCHORS, OPTIONS, PRIMARY_AGE, SECRET, UNDECODABLE, Truth, script

MODELS = {f"{digit * 8}-2222-4333-8444-555555555555": name for digit, name in (("1", "shop"), ("2", "lab"))}
SHOP = next(iter(MODELS))


class Models(Truth):
    """A unit's `load` is in its address. Units have nothing that tells one from an earlier one of its name."""

    kind = Unit
    picky_history = {"kinds": ["!model"], "ignore": ["unit:private_address"]}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.source = ScriptedSource("prod", make_kinds(), page_size=2, **OPTIONS)
        self.anchors = {"prod": [self.key("prod", SHOP, name) for name in ANCHORS]}
        for uuid, name in MODELS.items():
            model = Model(model_uuid=uuid, name=name, owner="admin", config=freeze({"password": SECRET}))
            self.source.put("model", name, model, uuid)
        self.put_twins("prod", SHOP)

    def key(self, source, scope, name):
        return Key(source, "unit", scope, f"{name}/0")

    def put(self, key, *, load=None):
        self._set(key, Host(load or next(self._serial)))

    def as_host(self, value):
        return value if isinstance(value, Host) else Host(int(value.public_address))

    def tell(self, key, value):
        if isinstance(value, Host):
            names = {"model_uuid": key.scope, "name": key.name, "application": key.name.partition("/")[0]}
            value = Unit(**names, public_address=str(value.load), private_address=value.labels.get("beat", ""))
        script(self.source, key, value)


class Watcher:
    """As python-libjuju: it watches again when a watcher stops, and keeps its entities while the connection lasts."""

    def __init__(self, system, model):
        self._system, self._world, self._model, self._units = system, system.world, model, {}

    async def run(self, process, controller):
        backend = CacheBackend(controller, self._model, TCPAddress("127.0.0.1", 1))
        self._requests, heard = trio.open_memory_channel(math.inf)
        replying, self._replies = trio.open_memory_channel(math.inf)
        self._units, self._ids = {}, itertools.count(1)
        try:
            async with open_background() as nursery:
                session = Session(backend, RELEASE, self._model)
                nursery.start_soon(session.run, heard.receive, lambda pieces: replying.send(b"".join(pieces)))
                login = {"auth-tag": "user-admin", "credentials": "any", "client-version": "3.6.0"}
                while "error" in await self._call("Admin", "Login", params=login):
                    await trio.sleep(0.5)
                while True:
                    await self._watch(process)
                    await trio.sleep(self._system.chance.choice([0.01, 1]))
        finally:
            backend.close()

    async def _call(self, facade, method, **rest):
        version = max(RELEASE.facades.get(facade, [3]))
        request = {"request-id": next(self._ids), "type": facade, "version": version, "request": method, **rest}
        await self._requests.send(json.dumps(request))
        checks.check_no_secret("Juju's API", text := (await self._replies.receive()).decode())
        return json.loads(text)

    async def _watch(self, process):
        opening = ("Client", "WatchAll") if self._model else ("Controller", "WatchAllModels")
        watcher = (await self._call(*opening))["response"]["watcher-id"]
        facade = "AllWatcher" if self._model else "AllModelWatcher"
        while "error" not in (reply := await self._call(facade, "Next", id=watcher)):
            for kind, verb, entity in reply["response"]["deltas"]:
                if kind == "unit":
                    self._take(verb, entity)
            self._check(process.max_age)
            await trio.sleep(self._system.chance.choice([0, 0, 0.5]))
        require(STOPPED in reply["error"] or reply.get("error-code") == "try again", "a watcher stops cleanly", reply)

    def _take(self, verb, entity):
        key, unit = Key("prod", "unit", entity["model-uuid"], entity["name"]), Host(int(entity["public-address"]))
        require(self._model in (None, key.scope), "no noise, no gaps", "another model's", key)
        if verb == "remove":
            require(self._world.went_after(key, unit), "never evicts on doubt", "a watcher", key)
            self._units.pop(key, None)
        else:
            self._units[key] = unit

    def _check(self, max_age):
        world, since = self._world, trio.current_time() - max_age
        left, right = (self._units.get(world.key("prod", SHOP, name)) for name in ("left", "right"))
        require(left is not None and left == right, "a watcher gets whole batches", left, right)
        for key in self._keys():
            require(world.was_true(key, self._units.get(key), since), "a watcher gets no stale data", key, self._units)
            is_unknown = all(each is UNDECODABLE for each in world.recent(key, since))
            require(not is_unknown, "a watcher gets no stale data", key, "can't be decoded")

    def _keys(self):
        return [key for key in self._world.history if self._model in (None, key.scope)]

    def check_converged(self):
        checks.check_equal(self._units, {key: self._world.now(key) for key in self._keys()}, "converges", "a watcher")


class JujuSystem(Daemons):
    async def set_up(self, stack):
        await super().set_up(stack)
        self.world = Models()
        self.add_daemon("primary", lambda: self.world.source, PRIMARY_AGE)
        self.add_replica(url=url_of("primary"))
        self._watchers = {each: [Watcher(self, None), Watcher(self, SHOP)] for each in self.processes}

    async def serve(self, process, cache):
        name = "prod" if process.name == "primary" else "upstream"
        controller = ServedController(ServedSource(engine_of(cache), name, 2**20), "uuid", str, lambda password: True)
        async with trio.open_nursery() as nursery:
            for watcher in self._watchers[process]:
                nursery.start_soon(watcher.run, process, controller)
            await super().serve(process, cache)

    def actions(self):
        world, chance, source = self.world, self.chance, self.world.source
        key = world.key("prod", chance.choice(list(MODELS)), chance.choice("ab"))
        return [
            *[lambda: world.put(key)] * 6,
            *[lambda: world.remove(key)] * 3,
            *[lambda: world.put_twins("prod", SHOP)] * 3,
            lambda: world.corrupt(key),
            lambda: (source.fail(), world.remove(key)),
            lambda: (source.cut_next_snapshot(after=chance.randrange(6)), source.fail()),
            lambda: self.for_a_while(source.outage()),
            lambda: self.for_a_while(source.stall()),
            *self.daemon_faults(),
        ]

    async def check_the_end(self):
        await super().check_the_end()
        for watcher in itertools.chain(*self._watchers.values()):
            watcher.check_converged()

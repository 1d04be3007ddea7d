"""A controller on loopback that tells a recorded history, a step at a time."""

import contextlib
import json
from functools import partial

import trio
from websockets.exceptions import ConnectionClosed
from websockets.trio.server import serve

import cachewatch
from cachewatch import juju
from tests.support.data import capture
from tests.support.juju.fake import source_for
from tests.support.juju.routes import certified

MODES = {"all": {}, "each": {"models": ["*"]}, "poll": {"mode": "poll"}, "command": None}
PACE = 0.05  # Seconds between polls. To compare more often is to compare the same again.


def _lines(name):
    return [json.loads(line) for line in capture(f"controllers/{name}.jsonl").read_text().splitlines()]


def recorded_calls(name):
    """Each request of a real client, in order, as (connection, path, request, reply). The reply may be None."""
    lines = _lines(f"3.6.26/calls/{name}")
    paths = {each["connection"]: each["path"] for each in lines if "path" in each}
    replies = {(each["connection"], each["reply"]["request-id"]): each["reply"] for each in lines if "reply" in each}
    asked = [(each["connection"], each["request"]) for each in lines if "request" in each]
    return [(at, paths[at], request, replies.get((at, request["request-id"]))) for at, request in asked]


class Replay:
    password = "not-a-secret"

    def __init__(self, version, directory):
        self.version, self.directory = version, directory
        self.steps = _lines(f"{version}/history")
        self.position = 0
        self._advanced = trio.Event()
        calls = _lines(f"{version}/calls/juju-models")
        self._logins = [self._response(calls, 0), self._response(_lines(f"{version}/calls/juju-status"), 0)]
        self._listed = [each["result"] for each in self._response(calls, 1)["results"]]
        uuids = {each["name"]: each["uuid"] for each in self._listed}
        self.models = {name: uuids[name.partition("/")[2]] for name in self.steps[0]["fullstatus"]}

    @staticmethod
    def _response(calls, place):
        return [each["reply"]["response"] for each in calls if "reply" in each][place]

    def go_to(self, position):
        self.position = position
        for name, uuid in self.models.items():
            (self.directory / "new").write_text(json.dumps(self.steps[position]["status"][name]))
            (self.directory / "new").replace(self.directory / f"{uuid}.json")
        self._advanced.set()
        self._advanced = trio.Event()

    def deltas(self, position, uuid=None):
        found = [delta for reply in self.steps[position]["next"] or () for delta in reply["deltas"]]
        return [delta for delta in found if uuid in (None, delta[2]["model-uuid"])]

    def install_command(self):
        """Write the client's files, and a `juju` that prints what the real one did."""
        models = [{"name": name, "model-uuid": uuid, "life": "alive"} for name, uuid in self.models.items()]
        name = next(iter(self.steps[0]["status"].values()))["model"]["controller"]
        files = {
            "models.json": {"models": models},
            "controllers.yaml": {"controllers": {name: {"uuid": "c", "api-endpoints": self.endpoints}}},
            "accounts.yaml": {"controllers": {name: {"user": "admin"}}},
        }
        for file, content in files.items():
            (self.directory / file).write_text(json.dumps(content))
        command = self.directory / "juju"
        command.write_text('#!/bin/sh\n[ "$1" = status ] && set -- "${2##*:}"\nexec cat "$JUJU_DATA/$1.json"\n')
        command.chmod(0o755)
        return {"controller": name, "via": "cli", "juju_data": self.directory, "juju_binary": str(command)}

    def _answer(self, method, uuid):
        step = self.steps[self.position]
        if method == "Login":
            return self._logins[uuid is not None]
        if method == "ControllerConfig":
            return {"config": {"controller-name": next(iter(step["status"].values()))["model"]["controller"]}}
        if method in ("AllModels", "ListModels"):
            return {"user-models": [{"model": each} for each in self._listed if each["uuid"] in self.models.values()]}
        if method == "FullStatus":
            return next(step["fullstatus"][name] for name, each in self.models.items() if each == uuid)
        return {"watcher-id": "1"} if method.startswith("WatchAll") else {}

    async def session(self, socket):
        uuid = socket.request.path.split("/")[2] if socket.request.path.startswith("/model/") else None
        unsent = 0

        async def reply(request):
            nonlocal unsent
            response = self._answer(request["request"], uuid)
            while request["request"] == "Next" and not response.get("deltas"):
                if unsent > self.position:
                    await self._advanced.wait()
                response = {"deltas": [d for at in range(unsent, self.position + 1) for d in self.deltas(at, uuid)]}
                unsent = self.position + 1
            with contextlib.suppress(ConnectionClosed):
                message = {"request-id": request["request-id"], "response": response}
                await socket.send(json.dumps(message, separators=(",", ":")))

        async with trio.open_nursery() as nursery:
            with contextlib.suppress(ConnectionClosed):
                async for message in socket:
                    nursery.start_soon(reply, json.loads(message))
            nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def replaying(version, directory):
    replay = Replay(version, directory)
    context, replay.ca_cert = certified("juju-apiserver")
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    replay.endpoints = [f"127.0.0.1:{listeners[0].socket.getsockname()[1]}"]
    replay.go_to(0)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(partial(serve, replay.session, listeners=listeners, ssl=context, ping_interval=None))
        yield replay
        nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def cache_of(version, mode, directory, status_interval=PACE, *, at_end=False):
    async with replaying(version, directory) as replay:
        replay.go_to(len(replay.steps) - 1 if at_end else 0)
        pace = {"poll_interval": PACE, "status_interval": status_interval, "poll_share": 100}
        if mode == "command":
            source = juju.Source("prod", **pace, **replay.install_command())
        else:
            source = source_for(replay, **pace, **MODES[mode])
        async with cachewatch.open_cache(source) as cache:
            await cache.ready(timeout=30)
            yield replay, cache


# Juju leaves these out when they are empty, or they tell of what a cache does not hold.
_OPTIONAL = {
    *("since", "data", "config", "leader", "charm-channel", "hardware-characteristics", "hardware", "ip-addresses"),
    *("exposed-endpoints", "provider-type", "cloud-region", "cloud-credential-tag", "supported-features"),
}
_MAPS = {
    *("machines", "containers", "applications", "units", "subordinates", "offers", "relations", "endpoints"),
    *("endpoint-bindings", "config", "constraints", "hardware", "hardware-characteristics", "data"),
}


def misshapen(ours, theirs, path=()):
    """Where an answer lacks a key that the real one has, or has a value of another type. Go writes nil as null."""
    if ours == "<redacted>" and "config" in path:
        return
    if None in (ours, theirs) and not isinstance(ours if theirs is None else theirs, bool | int):
        return
    if type(ours) is not type(theirs):
        yield path, ours, theirs
    elif isinstance(ours, list):
        for pair in zip(ours, theirs, strict=False):
            yield from misshapen(*pair, (*path, 0))
    elif isinstance(ours, dict):
        if not (path and path[-1] in _MAPS):
            yield from ((path, key, "is missing") for key in theirs.keys() - ours.keys() - _OPTIONAL)
        for key in ours.keys() & theirs.keys():
            yield from misshapen(ours[key], theirs[key], (*path, key))

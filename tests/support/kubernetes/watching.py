"""Ways to watch a test cluster, to compare a cache with it, and to break the link between them."""

import contextlib
import functools

import trio

import cachewatch
from cachewatch import kubernetes
from tests.support.waiting import PATIENCE, until


def kube_source(server, *resources, name="cluster", **options):
    """A source for a `KubeLab` or a `ScriptedAPI`."""
    return kubernetes.Source(name, **{"kubeconfig": server.kubeconfig, "resources": resources or ["pods"], **options})


@contextlib.asynccontextmanager
async def synced(server, *resources, **options):
    async with cachewatch.open_cache(kube_source(server, *resources, **options)) as cache:
        await until(lambda: cache.readiness().ready, cache.health)
        yield cache


async def take(watch, count):
    """The next changes of a watch, as "Added NAME"."""
    with trio.fail_after(PATIENCE):
        return [f"{type(change := await anext(watch)).__name__} {change.key.name}" for _ in range(count)]


def config_map(name, value="1", **metadata):
    return {"metadata": {"name": name, **metadata}, "data": {"value": value}}


def listed(lab, path):
    """What the server lists, as a cache should serve it."""
    listing = lab.get(path)
    head = {"apiVersion": listing["apiVersion"], "kind": listing["kind"].removesuffix("List")}
    for item in listing["items"]:
        item["metadata"].pop("managedFields", None)
    return [head | item for item in listing["items"]]


async def until_equal(cache, kind, lab, path):
    """Wait until the cache is live and holds what the server lists."""
    expected = listed(lab, path)

    def is_equal():
        with contextlib.suppress(cachewatch.NotReady, cachewatch.Stale):
            return [each.decode() for each in cache.list(kind, fresh=True)] == expected

    await until(is_equal, cache.health)


class Link:
    """A TCP relay to one port on loopback. It also answers CONNECT, so it can stand as an HTTP proxy to that port."""

    def __init__(self, port):
        self.tunnels = []
        #: Connections made from now on pass this many bytes from the server, and then nothing.
        self.allowance = float("inf")
        self._port = port
        self._open = {}

    def silence(self):
        """Stop forwarding on the open connections, without closing them."""
        for state in self._open.values():
            state["left"] = 0

    def cut(self):
        for scope in self._open:
            scope.cancel()

    async def relay(self, client):
        async def pump(source, target, state):
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in source:
                    passed = int(min(len(data), state["left"]))
                    state["left"] -= passed
                    await target.send_all(data[:passed])
            if state["left"] or source is client:
                nursery.cancel_scope.cancel()

        with contextlib.suppress(OSError, trio.BrokenResourceError):
            state, first = {"left": self.allowance}, await client.receive_some()
            async with await trio.open_tcp_stream("127.0.0.1", self._port) as server, trio.open_nursery() as nursery:
                self._open[nursery.cancel_scope] = state
                nursery.start_soon(pump, server, client, state)
                with contextlib.suppress(trio.BrokenResourceError):
                    if first.startswith(b"CONNECT "):
                        self.tunnels.append(first.split()[1].decode())
                        await client.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
                    else:
                        await server.send_all(first)
                await pump(client, server, {"left": float("inf")})


@contextlib.asynccontextmanager
async def open_link(lab, directory):
    """Give a `Link` to the lab, with a `kubeconfig` that leads through it."""
    link = Link(lab.port)
    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(functools.partial(trio.serve_tcp, link.relay, 0, host="127.0.0.1"))
        link.address = f"127.0.0.1:{listener.socket.getsockname()[1]}"
        link.kubeconfig = lab.write_kubeconfig(directory / "linked", cluster={"server": f"https://{link.address}"})
        yield link
        nursery.cancel_scope.cancel()

"""A scripted API server over plain HTTP, for what the real one can't be made to do."""

import contextlib
import functools
import json
from collections import defaultdict, deque
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

import trio

KINDS = {"pods": "Pod", "configmaps": "ConfigMap", "secrets": "Secret"}


class Request(NamedTuple):
    verb: str  # "list", "watch", "discover", or "check" for the list that only asks for the version
    resource: str
    query: dict
    headers: dict
    time: float


def status(code, reason="", **fields):
    return {"kind": "Status", "apiVersion": "v1", "metadata": {}, "code": code, "reason": reason, **fields}


def reply(code, body, *headers):
    """A step of a script: answer with this."""

    async def step(stream, _):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = [f"HTTP/1.1 {code} X", f"Content-Length: {len(content)}", "Connection: close", *headers, "\r\n"]
        await stream.send_all("\r\n".join(head).encode() + content)

    return step


async def hang_up(stream, usual):
    pass


async def as_usual(stream, usual):
    await usual()


class ScriptedAPI:
    """Serves the core `KINDS`. `script[verb, resource]` holds steps that each take the place of one answer."""

    def __init__(self):
        self.version = 100
        self.objects = {resource: {} for resource in KINDS}
        self.script = defaultdict(deque)
        self.requests = []
        self.other_paths = {"/apis": {"groups": []}}
        self._history = []
        self._watches = {}

    def put(self, name, resource="pods", *, tell=True, metadata=(), **fields):
        self.version += 1
        head = {"name": name, "namespace": "default", "uid": f"uid-{name}", "resourceVersion": str(self.version)}
        body = self.objects[resource][name] = {"metadata": head | dict(metadata), **fields}
        if tell:
            self._tell(resource, "MODIFIED", body)

    def delete(self, name, resource="pods", *, tell=True):
        self.version += 1
        body = self.objects[resource].pop(name)
        if tell:
            self._tell(resource, "DELETED", {"metadata": body["metadata"] | {"resourceVersion": str(self.version)}})

    def send(self, line, resource="pods"):
        """Write a line to the open watches, or end them cleanly with None."""
        for channel, watched in list(self._watches.items()):
            if watched == resource:
                channel.send_nowait(line if isinstance(line, bytes | None) else json.dumps(line).encode())
                if line is None:
                    del self._watches[channel]

    def bookmark(self):
        self.send({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(self.version)}}})

    def watching(self, resource="pods"):
        return resource in self._watches.values()

    def seen(self, verb, resource="pods"):
        return [request for request in self.requests if (request.verb, request.resource) == (verb, resource)]

    def _tell(self, resource, kind, body):
        event = {"type": kind, "object": {"kind": KINDS[resource], "apiVersion": "v1", **body}}
        self._history.append((self.version, resource, event))
        self.send(event, resource)

    async def handle(self, stream):
        with contextlib.suppress(trio.BrokenResourceError):
            head = b""
            while b"\r\n\r\n" not in head:
                if not (data := await stream.receive_some()):
                    return
                head += data
            first, *lines = head.decode().strip().split("\r\n")
            url = urlsplit(first.split()[1])
            query, resource = dict(parse_qsl(url.query)), url.path.rpartition("/")[2]
            glance = query.get("limit") == "1" and "PartialObjectMetadata" in head.decode()
            verb = "watch" if "watch" in query else "check" if glance else "list"
            verb = verb if resource in KINDS else "discover"
            headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
            self.requests.append(Request(verb, resource, query, headers, trio.current_time()))
            answer = {"watch": self._watch, "discover": self._discover}.get(verb, self._list)
            steps = self.script[verb, resource]
            usual = functools.partial(answer, stream, url.path if verb == "discover" else resource, query)
            await (steps.popleft() if steps else as_usual)(stream, usual)

    async def _discover(self, stream, path, query):
        core = [{"name": name, "kind": kind, "namespaced": True} for name, kind in KINDS.items()]
        body = {"resources": core} if path == "/api/v1" else self.other_paths.get(path)
        await (reply(200, body) if body else reply(503, b"service unavailable"))(stream, None)

    async def _list(self, stream, resource, query):
        everything = [body for _, body in sorted(self.objects[resource].items())]
        start = int(query.get("continue", 0))
        end = start + int(query["limit"])
        metadata = {"resourceVersion": str(self.version), "continue": str(end) if end < len(everything) else ""}
        await reply(200, {"metadata": metadata, "items": everything[start:end] or None})(stream, None)

    async def _watch(self, stream, resource, query):
        send, receive = trio.open_memory_channel(float("inf"))
        for version, changed, event in self._history:
            if changed == resource and version > int(query["resourceVersion"]):
                send.send_nowait(json.dumps(event).encode())
        self._watches[send] = resource
        try:
            await stream.send_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n")
            with trio.move_on_after(int(query["timeoutSeconds"])):
                while (line := await receive.receive()) is not None:
                    await stream.send_all(b"%x\r\n%s\n\r\n" % (len(line) + 1, line))
            await stream.send_all(b"0\r\n\r\n")
        finally:
            self._watches.pop(send, None)


def write_kubeconfig(path, url):
    """For a server that asks for no credentials."""
    contexts = {"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}]}
    path.write_text(json.dumps(contexts | {"clusters": [{"name": "c", "cluster": {"server": url}}]}))
    return path


@contextlib.asynccontextmanager
async def open_scripted_api(directory):
    """Give a running `ScriptedAPI`, whose `kubeconfig` is written into the directory."""
    api = ScriptedAPI()
    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(functools.partial(trio.serve_tcp, api.handle, 0, host="127.0.0.1"))
        api.url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
        api.kubeconfig = write_kubeconfig(directory / "scripted-kubeconfig", api.url)
        yield api
        nursery.cancel_scope.cancel()

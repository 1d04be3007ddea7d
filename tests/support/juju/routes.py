"""Stand-ins, on loopback, for what lies between a client and a controller: a cluster's API server, and a proxy."""

import contextlib
import json
import socket
import ssl
import threading
from types import SimpleNamespace
from urllib.parse import unquote

import trio
import trustme
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

_NAMESPACE = "/api/v1/namespaces/controller-lab"
_PODS = [
    {"metadata": {"name": "old-0"}, "status": {"phase": "Failed"}},
    {"metadata": {"name": "controller-0"}, "status": {"phase": "Running"}},
]
_ANSWERS = {
    f"{_NAMESPACE}/services/controller-service": {"spec": {"selector": {"app": "controller"}}},
    f"{_NAMESPACE}/pods?labelSelector=app=controller": {"items": _PODS},
}


def certified(*names):
    """A server's TLS context, and the PEM text of its CA."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*names).configure_cert(context)
    return context, authority.cert_pem.bytes().decode()


@contextlib.contextmanager
def cluster(port):
    """Forwards the Pod's port 17070 to `port`, and gives a `proxy_config`. Set `failure` to have the Pod refuse."""
    context, ca_cert = certified("127.0.0.1")
    state = SimpleNamespace(failure=None)

    def answer(connection, request):
        if request.path.startswith("/portForward/") and request.path.endswith("/controller-0?port=17070"):
            return None  # a real API server has come to us as to a kubelet
        if request.headers.get("Authorization") != "Bearer token":
            return connection.respond(401, "")
        if request.path == f"{_NAMESPACE}/pods/controller-0/portforward?ports=17070":
            return None
        body = _ANSWERS.get(unquote(request.path))
        return connection.respond(200 if body else 404, json.dumps(body))

    def pass_on(websocket, pod):
        with contextlib.suppress(OSError, ConnectionClosed):
            while data := pod.recv(4096):
                websocket.send([b"\0", data[:1], data[1:]])
        websocket.close()

    def forward(websocket):
        for channel in (b"\0", b"\1"):
            websocket.send(channel + (17070).to_bytes(2, "little"))
        if state.failure:
            websocket.send(b"\1" + state.failure.encode())
            return
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as pod:
            threading.Thread(target=pass_on, args=(websocket, pod), daemon=True).start()
            with contextlib.suppress(ConnectionClosed):
                for message in websocket:
                    pod.sendall(message.removeprefix(b"\0"))
            pod.shutdown(socket.SHUT_RDWR)

    with serve(
        forward, "127.0.0.1", 0, ssl=context, process_request=answer, subprotocols=["v4.channel.k8s.io"]
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        state.port = server.socket.getsockname()[1]
        config = {"api-host": f"https://127.0.0.1:{state.port}", "ca-cert": ca_cert}
        config |= {"namespace": "controller-lab", "service": "controller-service", "remote-port": "17070"}
        state.proxy_config = {"type": "kubernetes-port-forward", "config": config | {"service-account-token": "token"}}
        yield state


@contextlib.asynccontextmanager
async def relay(port, *, answer=b"", tls=None, rewrite=(b"", b"")):
    """Passes connections on to `port`: as a proxy that gives this `answer` to CONNECT, or as an ingress with `tls`."""
    heads = []

    async def pump(source, target, scope):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in source:
                await target.send_all(data.replace(*rewrite))
        scope.cancel()

    async def handle(client):
        async with await trio.open_tcp_stream("127.0.0.1", port) as server, trio.open_nursery() as nursery:
            if tls:
                unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
                client, server = trio.SSLStream(client, tls, server_side=True), trio.SSLStream(server, unchecked)
            else:
                heads.append((await client.receive_some()).decode())
                await client.send_all(answer)
            nursery.start_soon(pump, client, server, nursery.cancel_scope)
            nursery.start_soon(pump, server, client, nursery.cancel_scope)

    async with trio.open_nursery() as nursery:
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, handle, listeners)
        yield SimpleNamespace(address=f"127.0.0.1:{listeners[0].socket.getsockname()[1]}", heads=heads)
        nursery.cancel_scope.cancel()

"""Memory and probes under hard loads: large objects, stalled readers, herds and finished jobs.

Each load has a new daemon, whose data is capped at 1 GiB by an rlimit. Memory is the growth from just before the load
to its peak. During a herd, 100 units change each second, and another process asks the main address for `/livez` on a
new connection every 20 ms. The herd and the probes come from the same address.
Probes go on while the herd hangs up.
"""

import contextlib
import json
import resource
import select
import selectors
import socket
import ssl
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import trustme

from ._bounds_jobs import finished_jobs
from ._harness import SERVE, Child, figure, free_port, ratio
from ._scale import Controller
from .juju_sync import write_config

MIB = 2**20
_CAP = 2**30
_BUFFER = bytearray(MIB)
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_TLS.check_hostname, _TLS.verify_mode = False, ssl.CERT_NONE
_WATCH, _LIST = "/v1/watch?kind=unit", "/v1/entities/unit?limit=100000"
_COSTLY = "[1, 2, 3, 4, 5, 6, 7, 8].all(a, [1, 2, 3, 4, 5, 6, 7, 8].all(b, size(name) != a * b * 100))"


def run(quick: bool) -> None:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    for size in (100_000, 500_000):
        large_updates(300 if quick else 3000, size)
    stalled_readers("watchers", _WATCH)
    stalled_readers("lists", _LIST)
    with Controller(models=2 if quick else 20, units_per_model=1000) as controller:
        herd(controller, "watchers", _WATCH, seconds=120)
        seconds = 2 if quick else 4
        herd(controller, "watchers that read nothing", _WATCH, seconds, reads=False)
        herd(controller, "lists", _LIST, seconds)
        herd(controller, "expressions", f"{_LIST}&expr={quote(_COSTLY)}", seconds)
        herd(controller, "TLS clients", "/v1/entities/unit?limit=1", seconds=60, tls=True)
    finished_jobs(quick)


@contextlib.contextmanager
def capped_daemon(controller: Controller, *, tls: bool = False) -> Iterator[tuple[Child, int]]:
    port = free_port()
    with tempfile.TemporaryDirectory() as directory:
        config = write_config(Path(directory), controller.details, f"127.0.0.1:{port}", status=False)
        if tls:
            trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(f"{directory}/tls.pem")
            config.write_text(f'tls_cert_file = "tls.pem"\n{config.read_text()}')
        with Child([*SERVE, config, "--log-level", "error"]) as daemon:
            resource.prlimit(daemon.pid, resource.RLIMIT_DATA, (_CAP, _CAP))
            while not is_answered(port, "/readyz", tls):
                daemon.usage()
                time.sleep(0.1)
            yield daemon, port


def request(target: str) -> bytes:
    return f"GET {target} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode()


def connect(port: int, tls: bool) -> socket.socket:
    """The first write shakes hands. The peer is our own child, so its certificate is not checked."""
    client = socket.create_connection(("127.0.0.1", port), timeout=60)
    return _TLS.wrap_socket(client, do_handshake_on_connect=False) if tls else client


def is_answered(port: int, target: str, tls: bool) -> bool:
    with contextlib.suppress(OSError), connect(port, tls) as client:
        client.sendall(request(target))
        return client.recv(4096).startswith(b"HTTP/1.1 200")
    return False


@contextlib.contextmanager
def growth(daemon: Child, label: str, limit: float) -> Iterator[None]:
    daemon.settle(0.3, limit=1)
    Path(f"/proc/{daemon.pid}/clear_refs").write_text("5")  # resets the peak
    before = daemon.usage()
    yield
    ratio(f"{label}: memory, and its limit", daemon.usage().since(before).peak / MIB, limit, "MiB", at_most=1)


def large_updates(count: int, size: int) -> None:
    with (
        Controller(models=1, units_per_model=20) as controller,
        capped_daemon(controller) as (daemon, port),
        connect(port, False) as reader,
        growth(daemon, f"{count:,} updates of {size // 1000} kB", 64 + 16),
    ):
        reader.sendall(request("/v1/watch?kind=model"))  # or the log would rest
        controller.ask("inflate", 1, size, count)


def stalled_readers(name: str, target: str) -> None:
    with Controller(models=1, units_per_model=300) as controller, capped_daemon(controller) as (daemon, port):
        controller.ask("inflate", 300, 200_000, 1)
        with contextlib.ExitStack() as stack, growth(daemon, f"12 stalled {name}", 12):
            for _ in range(12):
                stack.enter_context(connect(port, False)).sendall(request(target))
            time.sleep(1)
            daemon.settle(0.3)


def herd(
    controller: Controller, name: str, target: str, seconds: float, *, tls: bool = False, reads: bool = True
) -> None:
    """1,100 clients come at once, and read until they have all that they asked for, or for so many seconds."""
    with capped_daemon(controller, tls=tls) as (daemon, port):
        assert is_answered(port, target + "&name=none", tls)  # it loads what the route needs
        with (
            Child([sys.executable, "-m", __name__, daemon.pid, port, int(tls)]) as prober,
            contextlib.ExitStack() as stack,
        ):
            prober.read_json()
            with growth(daemon, f"1,100 {name}", 256):
                began, cpu = time.monotonic(), daemon.usage().cpu
                clients = [stack.enter_context(connect(port, tls)) for _ in range(1100)]
                outcomes = drain(clients, target, began + seconds, controller, reads)
                took, cpu = time.monotonic() - began, daemon.usage().cpu - cpu
            stack.close()
            time.sleep(0.5)
            prober.send_line()
            delays, work, failures = prober.read_json()
    if failures or outcomes["cut"]:
        raise RuntimeError(f"{failures} probes failed, and {outcomes['cut']} clients were cut off")
    ratio("  slowest probe, against its limit", max(delays) * 1e3, 100, "ms", at_most=1)
    figure("  most CPU that the daemon used during a probe", max(work) * 1e3, "ms")
    figure("  median probe", sorted(delays)[len(delays) // 2] * 1e3, "ms")
    figure(f"  {outcomes['served']} served and {outcomes['refused']} turned away in", took, "s")
    figure("  the daemon's CPU", cpu, "s")


def drain(
    clients: list[socket.socket], target: str, deadline: float, controller: Controller, reads: bool
) -> Counter[str]:
    outcomes, change_at = Counter[str](), 0.0
    with selectors.DefaultSelector() as selector:
        ready = [selector.register(each, selectors.EVENT_READ, exchange(each, target)) for each in clients]
        while selector.get_map() and (now := time.monotonic()) < deadline:
            if now >= change_at:
                controller.tell("change", 100, 1)
                change_at = now + 1
            for key in ready:
                if outcome := next(key.data):
                    outcomes[outcome] += 1
                    selector.unregister(key.fileobj)
            ready = [key for key, _ in selector.select(0.1)] if reads else []
            if not reads:
                time.sleep(0.1)
    return outcomes


def exchange(client: socket.socket, target: str) -> Iterator[str | None]:
    """Gives None whenever it must wait, and at last how it ended."""
    client.setblocking(False)
    unsent, tail = request(target), b""
    ending = b'"type":"synced"' if target == _WATCH else b"]}\n"
    while True:
        with contextlib.suppress(BlockingIOError, ssl.SSLWantReadError):
            unsent = unsent and unsent[client.send(unsent) :]
            if not (size := client.recv_into(_BUFFER)):
                yield "cut"
            if not tail and _BUFFER.startswith(b"HTTP/1.1 503"):
                yield "refused"
            if ending in tail + _BUFFER[: min(size, 20)] or _BUFFER.find(ending, 0, size) >= 0:
                yield "served"
            tail = tail[-20:] + _BUFFER[max(0, size - 20) : size]
        yield None


def probe(pid: int, port: int, tls: bool) -> None:
    def cpu() -> float:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9

    delays, work, failures = [], [], 0
    print("null", flush=True)
    while not select.select([sys.stdin], [], [], 0.02)[0]:
        used, began = cpu(), time.perf_counter()
        failures += not is_answered(port, "/livez", tls)
        delays.append(time.perf_counter() - began)
        work.append(cpu() - used)
    print(json.dumps([delays, work, failures]), flush=True)


if __name__ == "__main__":
    probe(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "1")

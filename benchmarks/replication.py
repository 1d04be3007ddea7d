"""Replicas and readers: a replica's first sync, and fan-out to 100 readers.

A replica's sync is compared with the first sync from Juju of the daemon that it follows; a run against an empty model
is subtracted from both. Delay runs from the timestamp that the fake controller gives a change to its arrival at a
reader. The readers are sockets in this process, on the same cores as the daemon and the controller.
"""

import contextlib
import re
import selectors
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from ._harness import SERVE, Child, fake_controller, figure, free_port, ratio, wait_until_ready
from .juju_sync import write_config

_SINCE = re.compile(rb'"since":"([^"]+)"')


def run(quick: bool) -> None:
    units, rounds, seconds = (5_000, 1, 3) if quick else (100_000, 3, 20)
    with fake_controller("--units", 0) as empty, fake_controller("--units", units) as fleet:
        idle = first_syncs(empty)
        results = [first_syncs(fleet) for _ in range(rounds)]
    direct, replica = (
        statistics.median(each) - base for each, base in zip(zip(*results, strict=True), idle, strict=True)
    )
    ratio(f"replica's sync of {units:,} units: CPU", replica, direct, "s", at_most=1)

    with fake_controller("--units", 2000, "--change-rate", 100) as busy, juju_daemon(busy) as (daemon, address):
        one, _ = fan_out(daemon, address, 1, seconds)
        many, delays = fan_out(daemon, address, 100, seconds)
    ratio("CPU per change, 100 readers against 1", many * 1e3, one * 1e3, "ms", at_most=15)
    cuts = statistics.quantiles(delays, n=100)
    figure("delay with 100 readers, p50", cuts[49] * 1e3, "ms")
    ratio("delay with 100 readers, p99, against its limit", cuts[98] * 1e3, 100, "ms", at_most=1)


@contextlib.contextmanager
def juju_daemon(controller: dict) -> Iterator[tuple[Child, str]]:
    address = f"127.0.0.1:{free_port()}"
    with (
        tempfile.TemporaryDirectory() as directory,
        Child([*SERVE, write_config(Path(directory), controller, address, status=False)]) as daemon,
    ):
        wait_until_ready(f"http://{address}", daemon)
        yield daemon, address


def first_syncs(controller: dict) -> tuple[float, float]:
    with juju_daemon(controller) as (daemon, upstream):
        direct, address = daemon.settle().cpu, f"127.0.0.1:{free_port()}"
        with Child([*SERVE, "--upstream", f"http://{upstream}", "--listen", address]) as replica:
            wait_until_ready(f"http://{address}", replica)
            return direct, replica.settle().cpu


def fan_out(daemon: Child, address: str, readers: int, seconds: float) -> tuple[float, list[float]]:
    """The daemon's CPU per change, and the delay of every change at every reader."""
    host, port = address.split(":")
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(readers):
            connection = stack.enter_context(socket.create_connection((host, int(port))))
            connection.sendall(f"GET /v1/watch?kind=unit HTTP/1.0\r\nHost: {address}\r\n\r\n".encode())
            tail = b""
            while b'"type":"synced"' not in tail:
                tail = tail[-20:] + connection.recv(1 << 20)
            selector.register(connection, selectors.EVENT_READ, [])
        receive(selector, 1)
        for key in selector.get_map().values():
            key.data.clear()
        before = daemon.usage().cpu
        receive(selector, seconds)
        cpu = daemon.usage().cpu - before
        delays = [delay for key in selector.get_map().values() for delay in delays_of(key.data)]
    return cpu / (len(delays) / readers), delays


def receive(selector: selectors.BaseSelector, seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for key, _ in selector.select(0.1):
            key.data.append((key.fileobj.recv(1 << 20), time.time()))


def delays_of(pieces: list[tuple[bytes, float]]) -> Iterator[float]:
    rest = b""
    for data, arrived in pieces:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b'{"type":"updated"'):
                yield arrived - max(datetime.fromisoformat(text.decode()) for text in _SINCE.findall(line)).timestamp()

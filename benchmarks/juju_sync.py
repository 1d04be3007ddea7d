"""First sync of 100,000 Juju units: the daemon and the embedded cache against python-libjuju.

All the units are in one model, because python-libjuju follows one model per connection. Each client also runs against
an empty model, and that run is subtracted, so imports and login count for nobody. By default we also read status, for
leaders, lost agents and more that python-libjuju never learns. The targets include that reading.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ._harness import (
    MB,
    SERVE,
    Child,
    Usage,
    fake_controller,
    figure,
    free_port,
    http_get,
    median_usage,
    peer_python,
    ratio,
    wait_until_ready,
)

CLIENTS = Path(__file__).with_name("_juju_sync_clients.py")


def run(quick: bool) -> None:
    units, rounds = (5_000, 1) if quick else (100_000, 3)
    clients: dict[str, Callable[[dict, int], Usage]] = {
        "libjuju": partial(library, peer_python("libjuju", "juju>=3.6,<3.7"), "libjuju"),
        "daemon": partial(daemon, status=True),
        "daemon, status off": partial(daemon, status=False),
        "embedded": partial(library, Path(sys.executable), "embedded"),
    }
    with fake_controller("--units", 0) as empty, fake_controller("--units", units) as fleet:
        print(f"  {units:,} units among {fleet['entities']:,} entities; median of {rounds}", flush=True)
        idle = {name: measure(empty, 0) for name, measure in clients.items()}
        # Taking turns spreads any drift of the machine over all clients.
        results = [{name: measure(fleet, units) for name, measure in clients.items()} for _ in range(rounds)]
    whole = {name: median_usage([result[name] for result in results]) for name in clients}
    growth = {name: whole[name].since(idle[name]) for name in clients}
    peer = growth.pop("libjuju")
    for name, ours in growth.items():
        ratio(f"{name}: CPU", ours.cpu, peer.cpu, "s", at_most={"daemon": 1 / 5, "embedded": 1 / 4}.get(name))
        ratio(f"{name}: memory growth", ours.rss / MB, peer.rss / MB, "MB", at_most=1 / 4)
        ratio(f"{name}: peak memory growth", ours.peak / MB, peer.peak / MB, "MB")
    ratio("daemon: CPU with start-up", whole["daemon"].cpu, whole["libjuju"].cpu, "s")
    figure("daemon: memory per entity", growth["daemon"].rss / fleet["entities"], "bytes")


def library(python: Path, name: str, controller: dict, units: int) -> Usage:
    with (
        tempfile.TemporaryDirectory() as client_files,
        Child([python, "-P", CLIENTS, name], env=os.environ | {"JUJU_DATA": client_files}) as child,
    ):
        child.send_line(json.dumps(controller))
        child.read_json()
        settled = child.settle()
        # Garbage is not held against a library, nor is the time to collect it.
        child.send_line("collect")
        child.read_json()
        settled = settled._replace(rss=child.usage().rss)
        child.send_line("count")
        check_count(name, child.read_json(), units)
        return settled


def daemon(controller: dict, units: int, *, status: bool) -> Usage:
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as directory:
        config = write_config(Path(directory), controller, address, status)
        with Child([*SERVE, config]) as child:
            wait_until_ready(f"http://{address}", child)
            if status and units:
                wait_for_a_leader(address, controller)
            settled = child.settle()
            check_count("daemon", json.loads(http_get(f"http://{address}/v1/entities/unit?limit=1")[1])["total"], units)
            return settled


def write_config(directory: Path, controller: dict, address: str, status: bool) -> Path:
    (directory / "ca.pem").write_text(controller["ca_cert"])
    (directory / "password").write_text(controller["password"])
    config = directory / "config.toml"
    config.write_text(f"""
        listen = "{address}"
        [sources.fleet]
        type = "juju"
        endpoints = {json.dumps(controller["endpoints"])}
        ca_cert_file = "ca.pem"
        user = "admin"
        password_file = "password"
        watch_interval = 0  # or delays would show the pacing, and paced batches would cost less per change
        {"" if status else 'status_interval = "off"'}
    """)
    return config


def wait_for_a_leader(address: str, controller: dict) -> None:
    model = list(controller["models"].values())[-1]
    url = f"http://{address}/v1/entities/unit?scope={model}&name=postgresql/0"
    deadline = time.monotonic() + 300
    while not json.loads(http_get(url)[1])["items"][0]["value"]["leader"]:
        if time.monotonic() > deadline:
            raise TimeoutError("the daemon never read the model's status")
        time.sleep(0.5)


def check_count(client: str, found: int, expected: int) -> None:
    if found != expected:
        raise RuntimeError(f"{client} holds {found} units, not {expected}")

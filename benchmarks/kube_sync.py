"""10,000 Pods on a real API server: cachewatch against client-go's informer, the official Python one and lightkube.

Each client is measured from the moment when it has been imported and set up; the daemon waits there for its token.
Lone events come one at a time, which is the worst case for a cache that works in batches. A backlog is made while the
clients are stopped, and each then takes it alone. The libraries hand every event to a counter. The relist follows a
restart of the API server.
"""

import contextlib
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tests.support.kubernetes.lab import KubeLab, pod_path

from ._harness import (
    MB,
    SERVE,
    Child,
    Usage,
    figure,
    free_port,
    go_informer,
    http_get,
    median_usage,
    peer_python,
    ratio,
    wait_until_ready,
)

CLIENTS = Path(__file__).with_name("_kube_clients.py")
OURS = ("embedded", "daemon")
BACKLOG = 1_000


class Library:
    def __init__(self, child: Child) -> None:
        self.child = child
        child.read_json()
        self.baseline = child.usage()
        self.look()

    def look(self, request: str = "") -> dict[str, int]:
        self.child.send_line(request)
        return self.child.read_json()

    def settled(self) -> Usage:
        usage = self.child.settle()
        self.look("collect")  # garbage is not held against a library, nor is the time to collect it
        return usage._replace(rss=self.child.usage().rss)


class Daemon:
    def __init__(self, child: Child, url: str, token_pipe: Path, token: str) -> None:
        self.child, self.url = child, url
        with token_pipe.open("w") as pipe:  # opens once the daemon's credential plugin reads it
            self.baseline = child.settle(quiet=0.3)
            json.dump({"status": {"token": token}}, pipe)
        wait_until_ready(url, child)

    def page(self) -> dict:
        return json.loads(http_get(f"{self.url}/v1/entities/pods?limit=1")[1])

    def look(self) -> dict[str, int]:
        page = self.page()
        return {"pods": page["total"], "changes": int(page["revision"].rpartition("-")[2]) - page["total"]}

    def settled(self) -> Usage:
        return self.child.settle()


def run(quick: bool) -> None:
    pods, events, rounds = (1_000, 300, 1) if quick else (10_000, 2_000, 3)
    with tempfile.TemporaryDirectory() as directory, KubeLab(directory) as lab:
        names = ("official", "lightkube", "client-go", *OURS)
        lab.seed(pods)
        print(f"  {pods:,} Pods, median of {rounds}; {events:,} lone events", flush=True)
        # Taking turns spreads any drift of the machine over all clients.
        results = [{name: sync(name, lab, pods) for name in names} for _ in range(rounds)]
        whole = {name: median_usage([result[name][1] for result in results]) for name in names}
        growth = {name: median_usage([result[name][1].since(result[name][0]) for result in results]) for name in names}
        with contextlib.ExitStack() as stack:
            clients = {name: stack.enter_context(start(name, lab, "--count")) for name in OURS}
            with start("client-go", lab) as go:
                with start("official", lab) as official, start("lightkube", lab) as lightkube:
                    lone = follow(
                        {"official": official, "lightkube": lightkube, "client-go": go, **clients}, lab, events
                    )
                backlogs = [catch_up({"client-go": go, **clients}, lab) for _ in range(rounds)]
            backlog = {name: statistics.median(each[name] for each in backlogs) for name in backlogs[0]}

            def compare(name: str, peer: str, cpu: float | None, memory: float | None, event: float | None) -> None:
                label = f"{name} to {peer}"
                ratio(f"{label}: CPU", growth[name].cpu, growth[peer].cpu, "s", at_most=cpu)
                ratio(f"{label}: CPU with start-up", whole[name].cpu, whole[peer].cpu, "s")
                ratio(f"{label}: memory growth", growth[name].rss / MB, growth[peer].rss / MB, "MB", at_most=memory)
                ratio(f"{label}: CPU per lone event", lone[name], lone[peer], "µs", at_most=event)

            for name in OURS:
                compare(name, "client-go", 0.5, None, 1.25)
                peaks = growth[name].peak / MB, growth["client-go"].peak / MB  # Go keeps its peak unless told not to
                ratio(f"{name} to client-go: peak memory growth", *peaks, "MB", at_most=0.16)
                label = f"{name} to client-go: CPU per event of a backlog"
                ratio(label, backlog[name], backlog["client-go"], "µs", at_most=0.8)
                compare(name, "official", 1 / 8, 1 / 6, 2 / 3)
            compare("embedded", "lightkube", None, None, None)
            figure("daemon: memory per Pod", growth["daemon"].rss / pods, "bytes")
            relist(clients, lab)


@contextlib.contextmanager
def start(name: str, lab: KubeLab, *flags: str) -> Iterator[Library | Daemon]:
    if name == "daemon":
        address, config = f"127.0.0.1:{free_port()}", lab.directory / "config.toml"
        config.write_text('[sources.cluster]\ntype = "kubernetes"\nkubeconfig = "gated"\nresources = ["pods"]\n')
        os.mkfifo(pipe := lab.directory / f"token-{time.monotonic_ns()}")
        lab.write_kubeconfig(lab.directory / "gated", user={"exec": {"command": "cat", "args": [str(pipe)]}})
        with Child([*SERVE, config, "--listen", address, "--log-level", "error"]) as child:
            yield Daemon(child, f"http://{address}", pipe, lab.tokens["admin"])
        return
    peers = {"official": ("kubernetes", "kubernetes>=37,<38"), "lightkube": ("lightkube", "lightkube")}
    if name == "client-go":
        command = [go_informer(), "-kubeconfig", lab.kubeconfig]
    else:
        python = peer_python(*peers[name]) if name in peers else sys.executable
        command = [python, "-P", CLIENTS, name, lab.kubeconfig, *flags]
    with Child(command) as child:
        yield Library(child)


def sync(name: str, lab: KubeLab, pods: int) -> tuple[Usage, Usage]:
    """The usage before and after."""
    with start(name, lab) as client:
        usage = client.settled()
        if (found := client.look()["pods"]) != pods:
            raise RuntimeError(f"{name} holds {found} Pods, not {pods}")
        return client.baseline, usage


def follow(clients: dict[str, Library | Daemon], lab: KubeLab, events: int) -> dict[str, float]:
    """Microseconds of CPU per event. All clients see the same events at the same time."""
    with cpu_per_event(clients, events) as costs:
        touch(lab, events)
    return costs


def catch_up(clients: dict[str, Library | Daemon], lab: KubeLab) -> dict[str, float]:
    with cpu_per_event(clients, BACKLOG) as costs, contextlib.ExitStack() as stopped:
        for client in clients.values():
            os.kill(client.child.pid, signal.SIGSTOP)
            stopped.callback(client.child.settle, quiet=0.5)
            stopped.callback(os.kill, client.child.pid, signal.SIGCONT)
        touch(lab, BACKLOG)
    return costs


@contextlib.contextmanager
def cpu_per_event(clients: dict[str, Library | Daemon], events: int) -> Iterator[dict[str, float]]:
    """Give microseconds by client, filled in at the end of the block."""
    seen = {name: client.look()["changes"] for name, client in clients.items()}
    before = {name: client.child.settle(quiet=0.3).cpu for name, client in clients.items()}
    costs: dict[str, float] = {}
    yield costs
    for name, client in clients.items():
        for _ in range(100):  # TCP can take seconds to notice that a stopped client reads again
            after = client.child.settle(quiet=0.3).cpu
            if (changes := client.look()["changes"] - seen[name]) == events:
                break
            before[name] += client.child.usage().cpu - after  # looking is not part of the cost
        else:
            raise RuntimeError(f"{name} saw {changes} changes, not {events}")
        costs[name] = (after - before[name]) / events * 1e6


def touch(lab: KubeLab, pods: int) -> None:
    for number in range(pods):
        lab.patch(pod_path(number), {"metadata": {"annotations": {"touched": str(time.time())}}})


def relist(clients: dict[str, Library | Daemon], lab: KubeLab) -> None:
    def lists() -> float:
        metrics = lab.get("/metrics").splitlines()
        wanted = ("apiserver_request_total{", 'resource="pods"', 'verb="LIST"', 'code="200"')
        return sum(float(line.split()[-1]) for line in metrics if all(word in line for word in wanted))

    before = {name: (client.child.usage(), client.look()) for name, client in clients.items()}
    lab.namespace()  # a write, so that the restarted server no longer has the clients' version
    lab.restart_api()
    pages, deadline = sum(-(-seen["pods"] // 500) for _, seen in before.values()), time.monotonic() + 300
    while lists() < pages + len(clients) or clients["daemon"].page()["stale"]:
        if time.monotonic() > deadline:
            raise TimeoutError("the clients did not list again")
        time.sleep(1)
    for name, client in clients.items():
        (settled, seen), peak = before[name], client.child.settle(quiet=2).peak
        if client.look() != seen:
            raise RuntimeError(f"{name}: a relist of unchanged Pods made changes")
        ratio(f"{name}: peak memory in a relist, to settled", peak / MB, settled.rss / MB, "MB", at_most=1.3)

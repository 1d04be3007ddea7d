"""The Kubernetes API from a daemon, beside the API server: a list of 10,000 Pods, and 200 watchers of them.

The figure is each server's CPU, without etcd's. Both speak TLS and JSON, and check a token. The daemon keeps
`managedFields`, so both send the same objects. The API server lists from its own cache, which is its cheapest way, and
then in pages of 500, as kubectl asks. Lists take turns, and the first of each form is counted by itself.

The watchers follow 20 changes a second. What the same changes cost the API server without them is taken off its figure.
Nothing is taken off the daemon's, which includes following the API server.
"""

import contextlib
import gzip
import itertools
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from tests.support.kubernetes.lab import KubeLab, make_pod, pod_path
from tests.support.kubernetes.pair import Side, open_pair

from ._harness import cpu_of, figure, ratio

PODS = "/api/v1/pods"
RATE = 20
LISTS = {
    "list": ("identity", {"resourceVersion": 0}),
    "list with gzip": ("gzip", {"resourceVersion": 0}),
    "list in pages with gzip": ("gzip", {"limit": 500}),
}


class Page(msgspec.Struct):
    metadata: dict
    items: list[msgspec.Raw]


def run(quick: bool) -> None:
    pods, rounds, watchers, changes = (500, 1, 20, 20) if quick else (10_000, 3, 200, 100)
    with tempfile.TemporaryDirectory() as name, KubeLab(name) as lab:
        lab.seed(pods)
        own_watches = open_watches(lab)
        with open_pair(lab, Path(name), ["pods"]) as pair:
            ours, real = (pair.daemon.process.pid, pair.ours), (lab.api_pid, pair.real)
            for label, form in LISTS.items():
                first, *later = (
                    [cost(pid, list_pods, side, pods, *form) for pid, side in (ours, real)] for _ in range(1 + rounds)
                )
                ratio(f"{label}: CPU of the first", *first, "s")
                ratio(f"{label}: CPU", *map(statistics.median, zip(*later, strict=True)), "s", at_most=0.1)

            alone = cost(lab.api_pid, change, lab, changes)
            pair.settle(PODS, labelSelector="round")
            (mine, my_watches), (theirs, their_watches) = (
                watch(lab, *each, watchers, changes) for each in (ours, real)
            )
            figure(f"the API server's CPU for {changes} changes alone", alone, "s")
            ratio(f"{watchers} watchers: CPU", mine, theirs - alone, "s", at_most=1)
            upstream = my_watches - own_watches, their_watches - own_watches - 1  # less the daemon's
            ratio(f"{watchers} watchers: watches at the API server", *upstream, at_most=1 / watchers)


def cost(pid: int, work: Callable[..., None], *arguments: object) -> float:
    before = cpu_of(pid)
    work(*arguments)
    return cpu_of(pid) - before


def list_pods(side: Side, expected: int, encoding: str, query: dict[str, object]) -> None:
    count = 0
    with side.connect() as ask:
        while query.get("continue") != "":
            answer = ask(PODS, {"Accept-Encoding": encoding}, **query)
            if answer.status != 200 or answer.headers.get("Content-Encoding", "identity") != encoding:
                raise RuntimeError(f"{side.url} answered {answer.status} with\n{answer.headers}")
            body = answer.read()
            page = msgspec.json.decode(gzip.decompress(body) if encoding == "gzip" else body, type=Page)
            count += len(page.items)
            query = query | {"continue": page.metadata.get("continue", "")}
    if count != expected:
        raise RuntimeError(f"{side.url} listed {count} Pods")


def change(lab: KubeLab, count: int) -> None:
    began = time.monotonic()
    for number in range(count):
        time.sleep(max(0, began + number / RATE - time.monotonic()))
        lab.patch(pod_path(number), {"metadata": {"labels": {"round": str(began)}}})


def watch(lab: KubeLab, pid: int, side: Side, watchers: int, changes: int) -> tuple[float, int]:
    """The CPU until every watcher has every change, and the number of watches at the API server meanwhile."""

    def read(events: Iterator[dict]) -> list[str]:
        return [event["object"]["metadata"]["name"] for event in itertools.islice(events, changes)]

    def follow() -> None:
        readers = [pool.submit(read, events) for events in streams]
        change(lab, changes)
        if any(reader.result() != expected for reader in readers):
            raise RuntimeError(f"a watcher of {side.url} got other events")

    expected = [make_pod(number)["metadata"]["name"] for number in range(changes)]
    version = side.get(PODS, limit=1).json()["metadata"]["resourceVersion"]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(watchers) as pool:
        streams = [stack.enter_context(side.watch(PODS, resourceVersion=version)) for _ in range(watchers)]
        return cost(pid, follow), open_watches(lab)


def open_watches(lab: KubeLab) -> int:
    pattern = r'^apiserver_longrunning_requests\{.*resource="pods".*verb="WATCH".*\} (\d+)$'
    return sum(map(int, re.findall(pattern, lab.get("/metrics"), re.MULTILINE)))

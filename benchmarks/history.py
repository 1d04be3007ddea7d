"""History: what recording costs, in rate and on disk, and questions to 5 million changes against a tenth of them.

Ingest is an embedded cache's, with history and without in turn, until its last change is on disk: a backlog of Pod
events from a stand-in API server, and a first sync from the fake Juju controller. A round counts only if history has
every change and took no gap. Bytes are the file's, indexes included, against the JSON of the values as they are served.

Two more processes each record one fleet of units, one for ten times as long as the other. They are asked in turn, each
time about another unit, model and moment, with the file in the system's cache.
"""

import contextlib
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator

from ._harness import MB, Child, fake_controller, figure, ratio

CLIENT = [sys.executable, "-m", "benchmarks._history_clients"]


def run(quick: bool) -> None:
    pods, events, units, rounds = (500, 5_000, 2_000, 1) if quick else (10_000, 100_000, 50_000, 3)
    with Child([*CLIENT, "api_server", json.dumps({"pods": pods, "events": events})]) as server:
        ingest(f"{events:,} Pod events", "pods", rounds, port=server.read_json(), pods=pods, events=events)
    with fake_controller("--units", units) as controller:
        ingest(f"first sync of {units:,} units", "first_sync", rounds, controller=controller)
    questions(*((10, 100_000) if quick else (200, 5_000_000)))


@contextlib.contextmanager
def client(name: str, **arguments: object) -> Iterator[Child]:
    with (
        tempfile.TemporaryDirectory() as path,
        Child([*CLIENT, name, json.dumps(arguments | {"directory": path})]) as it,
    ):
        yield it


def ingest(label: str, name: str, rounds: int, **arguments: object) -> None:
    def once(history: bool) -> dict:
        with client(name, history=history, **arguments) as child:
            return child.read_json()

    def medians(results: tuple[dict, ...]) -> dict:
        return {key: statistics.median(each[key] for each in results) for key in results[0]}

    kept, plain = map(medians, zip(*((once(True), once(False)) for _ in range(rounds)), strict=True))
    ratio(f"{label}: rate, against none", kept["rate"], plain["rate"], "/s", at_least=0.7)
    ratio("  CPU per change", kept["cpu"] * 1e6, plain["cpu"] * 1e6, "µs")
    ratio("  a change on disk, against its JSON", kept["disk"], kept["json"], "B", at_most=0.2)


def questions(models: int, changes: int) -> None:
    with (
        client("fleet", models=models, changes=changes) as long,
        client("fleet", models=models, changes=changes // 10) as short,
    ):
        recorded, _ = long.read_json(), short.read_json()
        figure(f"{changes:,} changes of units: the file", recorded["disk"] * changes / MB, "MB")
        ratio("  a change on disk, against its JSON", recorded["disk"], recorded["json"], "B", at_most=0.2)
        for question, label, is_same_answer in (
            ("latest", "a unit's latest 10 changes", True),
            ("whole", "all of a unit's changes", False),
            ("model", "a past model of 100 units", True),
        ):
            pairs = [[_ask(child, question) for child in (long, short)] for _ in range(100)]
            ours, tenth = zip(*pairs, strict=True)
            medians = statistics.median(ours) * 1e3, statistics.median(tenth) * 1e3
            ratio(f"{label}, against a tenth", *medians, "ms", at_most=1.1 if is_same_answer else None)
            ratio("  the slowest of 100, against its limit", max(ours) * 1e3, 100, "ms", at_most=1)
        ratio("memory, against a tenth", long.usage().rss / MB, short.usage().rss / MB, "MB", at_most=1.1)


def _ask(child: Child, question: str) -> float:
    child.send_line(question)
    return child.read_json()

"""100,000 and 1,000,000 Juju entities over 1,000 models: sync, resync, reads, and /livez meanwhile.

Ratios are the larger fleet against the smaller. Status is off, because its first readings are spread over a minute.
Reads are timed inside the daemon, where HTTP can't hide a difference, once their indexes are built.
"""

import contextlib
import json
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from ._harness import figure, http_get, ratio
from ._scale import Controller, Daemon, open_daemon, skip_snapshot

PROBE_TIMEOUT = 1
MAX_GROWTH = 1.3


def run(quick: bool) -> None:
    models, large_units, rounds = (50, 725, 1) if quick else (1000, 725, 3)
    with (
        Controller(models=models, units_per_model=64) as few,
        Controller(models=models, units_per_model=large_units) as many,
    ):
        print(
            f"  {few.details['entities']:,} and {many.details['entities']:,} entities in {models:,} models", flush=True
        )
        small_syncs = []
        for _ in range(rounds):
            with open_daemon(few) as daemon:
                small_syncs.append(first_sync(daemon, few))
        small_cpu, small_memory = map(statistics.median, zip(*small_syncs, strict=True))

        with open_daemon(many, save_interval="1h") as large:
            with probing(large, "syncing"):
                cpu, memory = first_sync(large, many)
            ratio("first sync: CPU per entity", cpu * 1e6, small_cpu * 1e6, "µs", at_most=MAX_GROWTH)
            ratio("first sync: memory per entity", memory, small_memory, "bytes", at_most=MAX_GROWTH)
            keep_busy(large)
            with probing(large, "resyncing"):
                again = resync(large, many)
            ratio("resync against first sync: CPU", again, cpu * many.details["entities"], "s", at_most=0.5)
            with open_daemon(few) as small:
                small.ask("synced", 1)
                compare_reads(large, small)
            figure("peak memory of the daemon", large.usage().peak / 1e6, "MB")


def first_sync(daemon: Daemon, controller: Controller) -> tuple[float, float]:
    """CPU seconds and bytes, per entity."""
    before, after, entities = daemon.at_start, daemon.ask("synced", 1), controller.details["entities"]
    if after["entities"] != entities + 1:  # the controller is one too
        raise RuntimeError(f"the daemon holds {after['entities']} entities, not {entities + 1}")
    return (after["cpu"] - before["cpu"]) / entities, (after["memory"] - before["memory"]) / entities


def resync(daemon: Daemon, controller: Controller) -> float:
    before = daemon.ask("users_read")
    controller.ask("drop_connections")
    after = daemon.ask("synced", 2)
    if after["changes"] != before["changes"]:
        raise RuntimeError("a resync of unchanged state made changes")
    return after["cpu"] - before["cpu"]


def keep_busy(daemon: Daemon) -> None:
    with probing(daemon, "saving"):
        while not daemon.snapshot.exists():
            daemon.usage()
            time.sleep(0.1)
    with probing(daemon, "listing"):
        for query in ("limit=100000", "where=workload_status.current=error", "where=life=dying"):
            fetch(daemon, f"/v1/entities/unit?{query}")
        fetch(daemon, "/v1/summaries")
        with daemon.request("/v1/watch?kind=application") as stream:
            skip_snapshot(stream)
    with probing(daemon, "being scraped"):
        fetch(daemon, "/metrics")
    with probing(daemon, "collecting all garbage"):
        daemon.ask("collect")


def compare_reads(large: Daemon, small: Daemon) -> None:
    turns = [(large.ask("time_reads"), small.ask("time_reads")) for _ in range(20)]
    for read in turns[0][0]:
        best = [min(times[read] for times in side) * 1e6 for side in zip(*turns, strict=True)]
        ratio(f"{read}: CPU", *best, "µs", at_most=MAX_GROWTH)


def fetch(daemon: Daemon, target: str) -> None:
    status, body = http_get(daemon.url + target, timeout=300)
    if status != 200:
        raise RuntimeError(f"{target}: {json.loads(body)}")


@contextlib.contextmanager
def probing(daemon: Daemon, activity: str) -> Iterator[None]:
    def probe() -> float:
        slowest = 0.0
        while not slowest or not done.wait(0.05):
            began = time.monotonic()
            fetch(daemon, "/livez")
            slowest = max(slowest, time.monotonic() - began)
        return slowest

    done, began = Event(), time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        slowest = pool.submit(probe)
        try:
            yield
        finally:
            done.set()
    label = f"slowest /livez in {time.monotonic() - began:.0f} s of {activity}"
    ratio(label, slowest.result(), PROBE_TIMEOUT, "s", at_most=1)

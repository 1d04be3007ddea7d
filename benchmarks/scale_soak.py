"""A soak of 5 million changes: memory, tasks and descriptors must level off.

Models, applications and units come and go under names that are never used again. In each round the watcher is
restarted, readers follow, stall and hang up, and the daemon is listed and scraped; it also reads status and saves
itself. Ratios are the last quarter of the run against the second.
"""

import contextlib
import itertools
import select
import statistics
import time

from ._harness import MB, figure, http_get, ratio
from ._scale import Controller, Daemon, open_daemon

_MAX_GROWTH = 1.1


def run(quick: bool) -> None:
    changes, per_round = (200_000, 20_000) if quick else (5_000_000, 100_000)
    with (
        Controller(models=1, units_per_model=400, units_per_application=100) as controller,
        open_daemon(controller, status=True, save_interval="10s") as daemon,
    ):
        samples, began = [daemon.ask("synced", 1)], time.monotonic()
        for fault in itertools.cycle(("stop_watchers", "drop_connections")):
            controller.tell("churn", per_round)
            visit(daemon)
            controller.read_json()
            samples.append(daemon.ask("vitals"))
            if samples[-1]["changes"] >= changes:
                break
            controller.ask(fault)
            daemon.ask("synced", len(samples))
    last = samples[-1]
    print(f"  {last['changes']:,} changes and {len(samples) - 2} restarts, {last['entities']:,} entities at a time")
    figure("changes a second", last["changes"] / (time.monotonic() - began))
    figure("the daemon's CPU per change, all told", (last["cpu"] - samples[0]["cpu"]) / last["changes"] * 1e6, "µs")
    quarter = len(samples) // 4
    for name, scale, unit in (("memory", MB, "MB"), ("tasks", 1, ""), ("descriptors", 1, "")):
        values = [sample[name] / scale for sample in samples]
        late, early = statistics.median(values[-quarter:]), statistics.median(values[quarter : 2 * quarter])
        ratio(name, late, early, unit, at_most=_MAX_GROWTH)


def visit(daemon: Daemon) -> None:
    with contextlib.ExitStack() as stack:
        queries = ("kind=unit", "kind=model,application", "kind=unit&where=workload_status.current=error", "")
        *readers, _stalled = [stack.enter_context(daemon.request(f"/v1/watch?{query}")) for query in queries]
        end = time.monotonic() + 0.4
        while (left := end - time.monotonic()) > 0:
            for reader in select.select(readers, [], [], left)[0]:
                if not reader.recv(1 << 20):
                    raise RuntimeError("the daemon ended a stream")
    for target in ("/metrics", "/v1/summaries", "/v1/entities/unit?where=machine_id=0"):
        if (status := http_get(daemon.url + target)[0]) != 200:
            raise RuntimeError(f"{target} answered {status}")

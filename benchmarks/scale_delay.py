"""Delay from a change upstream to a reader of /v1/watch, at half the highest sustained rate.

A rate is sustained if the reader gets every change, unmerged and with no resync, and the last within 0.2 s. The fake
controller, the daemon and the reader share the machine's cores.
"""

import re
import select
import statistics
import time

from ._harness import figure
from ._scale import Controller, Daemon, open_daemon, skip_snapshot

_MADE_AT = re.compile(rb'"message":"at ([\d.]+)"')
_MAX_LAG = 0.2


def run(quick: bool) -> None:
    units, steps, trial_time, seconds = (200, 3, 0.5, 1) if quick else (1000, 3, 3, 10)
    with Controller(models=10, units_per_model=units) as controller, open_daemon(controller) as daemon:
        daemon.ask("synced", 1)
        good, bad = 0.0, 8000.0
        while deliver(controller, daemon, bad, trial_time):
            good, bad = bad, bad * 2
        for _ in range(steps):
            middle = (good + bad) / 2
            good, bad = (middle, bad) if deliver(controller, daemon, middle, trial_time) else (good, middle)
        figure("highest sustained rate", good, "changes/s")
        delays = deliver(controller, daemon, good / 2, seconds, max_lag=10)
    if not delays:
        raise RuntimeError("not even half of the highest rate was sustained; is the machine busy?")
    cuts = statistics.quantiles(delays, n=100)
    figure("delay at half that rate, p50", cuts[49] * 1e3, "ms")
    figure("delay at half that rate, p99", cuts[98] * 1e3, "ms")


def deliver(
    controller: Controller, daemon: Daemon, rate: float, seconds: float, max_lag: float = _MAX_LAG
) -> list[float]:
    """The delay of every change, or none if the rate was not sustained."""
    daemon.settle(quiet=0.4)
    with daemon.request("/v1/watch?kind=unit") as stream:
        skip_snapshot(stream)
        controller.tell("change", rate, seconds)
        delays, rest, resynced, made = [], b"", False, int(rate * seconds)
        deadline = time.monotonic() + seconds + max_lag
        while len(delays) < made and (left := deadline - time.monotonic()) > 0:
            if select.select([stream], [], [], left)[0]:
                lines, _, rest = (rest + stream.recv(1 << 20)).rpartition(b"\n")
                now = time.monotonic()
                delays += [now - float(made_at) for made_at in _MADE_AT.findall(lines)]
                resynced |= b'"type":"resync"' in lines
    controller.read_json()
    return delays if len(delays) == made and not resynced else []

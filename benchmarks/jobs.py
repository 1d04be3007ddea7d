"""No-op jobs from insert to history on SQLite, against huey's SQLite queue; and what a claim costs as the queue grows.

Both sides sync every commit to disk, and run their producers and 16 workers in one process. A job of ours takes five
writes and its share of a grant; one of huey's takes two, and has no lease, pool or history.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks._harness import ROOT, Child, figure, peer_python, ratio

_CLIENTS = Path(__file__).with_name("_jobs_clients.py")


def run(quick: bool) -> None:
    most, rounds = (800, 1) if quick else (3200, 5)
    huey = peer_python("huey", "huey")
    for producers, count, target in ((16, most, 0.5), (1, most // 4, 0.7)):
        pairs = [
            (_measure(sys.executable, "cachewatch", count, producers), _measure(huey, "huey", count, producers))
            for _ in range(rounds)
        ]
        ours, peer = (statistics.median(count / each["seconds"] for each in side) for side in zip(*pairs, strict=True))
        ratio(f"jobs a second, {producers} submitting", ours, peer, at_least=target)
        figure("  our CPU for each", statistics.median(each["cpu"] for each, _ in pairs) / count * 1e6, "us")

    few, many = (1000, 10_000) if quick else (1000, 100_000)
    small, large = (_measure(sys.executable, "claims", most, waiting)["cpu"] / most * 1e6 for waiting in (few, many))
    ratio(f"CPU from claim to history, {many:,} / {few:,} waiting", large, small, "us", at_most=1.3)


def _measure(python: object, client: str, *numbers: int) -> dict[str, float]:
    # Beside the checkout: /tmp is often in memory, where a sync costs nothing.
    (ROOT / ".tools").mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=ROOT / ".tools") as directory,
        Child([python, "-P", _CLIENTS, client, Path(directory, "queue.db"), *numbers]) as child,
    ):
        result = child.read_json()
        child.process.kill()  # huey's workers take their time to stop
        return result

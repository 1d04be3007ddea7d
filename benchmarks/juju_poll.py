"""A poll that finds one unit changed in a large real status, against jubilant parsing that status.

Both start from the same bytes. Ours goes through the polling feed and the whole pipeline, until a subscriber has the
change; jubilant's is `json.loads` and `Status._from_dict`, which is what `Juju.status()` does with the command's
output. jubilant reads only the 3.x form of relations, so they are converted for both. The unit belongs to the
application with the most units, where a change costs us most.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import trio

import cachewatch
from cachewatch import juju
from cachewatch.juju._kinds import make_kinds
from cachewatch.juju.feeds._models import FeedSettings, Fleet, PollFeed, rest
from cachewatch.juju.model._entities import ModelRef

from ._harness import ROOT, Child, figure, peer_python, ratio

CAPTURE = ROOT.parent / "shared" / "data" / "status" / "openstack-large-2.9.31.json"

PEER = """
import json, statistics, sys, time, jubilant
texts = [open(path).read() for path in sys.argv[2:]]
while sys.stdin.readline():
    times = []
    for turn in range(int(sys.argv[1])):
        began = time.process_time()
        status = jubilant.Status._from_dict(json.loads(texts[turn % 2]))
        times.append(time.process_time() - began)
    print(json.dumps([statistics.median(times), len(status.apps)]), flush=True)
"""


def run(quick: bool) -> None:
    if not CAPTURE.exists():
        print(f"  skipped: it needs the capture {CAPTURE.name}")
        return
    polls, rounds = (10, 1) if quick else (40, 5)
    status = with_new_relations(json.loads(CAPTURE.read_bytes()))
    texts = two_versions(status)
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{number}.json") for number in range(2)]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text)
        with Child([peer_python("jubilant", "jubilant"), "-c", PEER, polls, *paths]) as peer:
            results = []
            for _ in range(rounds):
                peer.send_line("go")
                seconds, applications = peer.read_json()
                if applications != len(status["applications"]):
                    raise RuntimeError(f"jubilant found {applications} applications")
                results.append((seconds, *trio.run(poll, texts, polls)))
    theirs, first, later = (1000 * statistics.median(column) for column in zip(*results, strict=True))
    figure("size of the status", len(texts[0]) / 1000, "kB")
    ratio("poll with one unit changed: CPU", later, theirs, "ms", at_most=0.5)
    ratio("first poll: CPU", first, theirs, "ms")


def with_new_relations(status: dict) -> dict:
    for application in status["applications"].values():
        application["relations"] = {
            endpoint: [{"related-application": other, "interface": "unknown", "scope": "global"} for other in others]
            for endpoint, others in application.get("relations", {}).items()
        }
    return status


def two_versions(status: dict) -> list[bytes]:
    largest = max(status["applications"].values(), key=lambda application: len(json.dumps(application)))
    unit = next(iter(largest["units"].values()))
    texts = []
    for number, current in enumerate(("maintenance", "active")):
        unit["workload-status"]["current"] = current
        status["controller"] = {"timestamp": f"12:00:0{number}Z"}
        texts.append(json.dumps(status, separators=(",", ":")).encode())
    return texts


class Replay(cachewatch.Source):
    """Polls one model, whose statuses come from `send` instead of a controller."""

    def __init__(self) -> None:
        super().__init__("replay")
        self.kinds = make_kinds()
        self.send, self._receive = trio.open_memory_channel[bytes](0)

    def feeds(self) -> list[PollFeed]:
        plan = FeedSettings(
            source_name=self.name,
            mode="poll",
            patterns=None,
            poll_interval=0.01,
            poll_concurrency=1,
            poll_share=1,
            config_interval=3600,
            watch_interval=0,
            status_interval=None,
            max_message_size=1 << 30,
            idle_timeout=self.idle_timeout,
        )
        return [PollFeed(Fleet(plan, []), ModelRef("uuid", "openstack"), "openstack", self)]

    async def read(self, sink: cachewatch.Sink) -> bytes:
        return await self._receive.receive()

    async def read_config(self, sink: cachewatch.Sink, reading: object) -> None:
        """The capture holds no config."""

    async def idle(self, sink: cachewatch.Sink) -> None:
        await rest(sink)

    def close(self) -> None:
        pass


async def poll(texts: list[bytes], polls: int) -> tuple[float, float]:
    """CPU seconds of the first poll, and the median of the later ones."""
    source, times = Replay(), []
    async with cachewatch.open_cache(source) as cache:
        began = time.process_time()
        await source.send.send(texts[1])
        await cache.ready()
        first = time.process_time() - began
        async with cache.watch(juju.Unit) as watch:
            changes = aiter(watch)
            for _ in cache.list(juju.Unit):
                await anext(changes)
            for turn in range(polls):
                began = time.process_time()
                await source.send.send(texts[turn % 2])
                change = await anext(changes)
                times.append(time.process_time() - began)
                if not isinstance(change, cachewatch.Updated):
                    raise RuntimeError(f"expected one update, got {change}")
    return first, statistics.median(times)

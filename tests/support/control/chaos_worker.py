"""A worker process for the test that kills and pauses them. Its argument is the store's settings, as JSON."""

import json
import os
import random
import socket
import sys

import trio

from cachewatch.control import Control, open_control
from cachewatch.store import KubernetesStore, SQLiteStore

LEASE = 2
LIMITS = {"/a": 5, "/b": 9}


def make_control(workers):
    control = Control(workers=workers, lease=LEASE)
    for path, limit in LIMITS.items():
        control.pool(path, {"slots": {"limit": limit}})

    @control.handler("work", attempts=1000)
    async def work(job, context):
        context.report(f"{socket.gethostname()}:{os.getpid()} {job.attempts}")
        await trio.sleep(0.6 if random.random() < 0.05 else 0.02)

    return control


async def main(settings):
    parent = os.getppid()
    store = (SQLiteStore if "path" in settings else KubernetesStore)(**settings)
    async with store, open_control(make_control(workers=6), store=store):
        while os.getppid() == parent:
            await trio.sleep(1)


if __name__ == "__main__":
    trio.run(main, json.loads(sys.argv[1]))

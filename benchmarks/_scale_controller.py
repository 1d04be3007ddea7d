"""A fake controller for the scale benchmarks: `python -m benchmarks._scale_controller MODELS UNITS_PER_MODEL`.

It prints how to connect, then obeys one JSON command a line. Entities are copied and edited as bytes, since the fake's
own methods would make it slower than the daemon that it is to keep busy.
"""

import gc
import itertools
import json
import sys
import time
from collections import deque

import trio

from cachewatch.testing import FakeJuju, FakeModel, generate_fleet

_ORIGINALS = 10
_LIVE_MODELS = 20
_HOLE = "@@@"


def copy_model(juju: FakeJuju, original: FakeModel, name: str, rename: tuple[str, str] = (_HOLE, "")) -> FakeModel:
    copy, (old, new) = juju.add_model(name), rename
    uuids, names = (original.uuid.encode(), copy.uuid.encode()), (old.encode(), new.encode())
    rows = [
        (*row, key) for kind, table in original._own.tables.items() if kind != "model" for key, row in table.items()
    ]
    for _, kind, encoded, key in sorted(rows):
        juju._state.put_encoded(copy.uuid, kind, key.replace(old, new), encoded.replace(*uuids).replace(*names))
    copy._own.bases = {key.replace(old, new): base for key, base in original._own.bases.items()}
    copy._own.channels = {key.replace(old, new): channel for key, channel in original._own.channels.items()}
    return copy


def with_message(encoded: bytes) -> tuple[bytes, bytes]:
    """A unit's JSON before and after the text of its workload's message."""
    start = encoded.index(b'"message":"') + len(b'"message":"')
    return encoded[:start], encoded[encoded.index(b'","since"', start) :]


class Commands:
    def __init__(self, juju: FakeJuju) -> None:
        self.juju = juju
        self.live: deque[FakeModel] = deque()
        self.numbers = itertools.count()
        self.units = None

    async def drop_connections(self) -> None:
        self.juju.faults.drop_connections()

    async def stop_watchers(self) -> None:
        self.juju.faults.stop_watchers()

    async def change(self, rate: float, seconds: float) -> None:
        """Change one unit after another, each to say when."""
        state = self.juju._state
        self.units = self.units or itertools.cycle(
            (uuid, name, *with_message(row[2]))
            for uuid, model in state.models.items()
            for name, row in list(model.tables["unit"].items())
        )
        began, made = time.monotonic(), 0
        while made < int(rate * seconds):
            now = time.monotonic()
            due = int(min(now - began, seconds) * rate)
            for uuid, name, before, after in itertools.islice(self.units, due - made):
                state.put_encoded(uuid, "unit", name, b"%bat %.6f%b" % (before, now, after))
            made = due
            await trio.sleep(0.001)

    async def inflate(self, units: int, size: int, rounds: int) -> None:
        """Give some units a new message of this size, again and again, and let the watchers take each."""
        model = self.juju.models[1]
        chosen = [(name, with_message(row[2])) for name, row in list(model._own.tables["unit"].items())[:units]]
        for _ in range(rounds):
            for name, around in chosen:
                message = (b"%d" % next(self.numbers)).ljust(size, b"x")
                self.juju._state.put_encoded(model.uuid, "unit", name, message.join(around))
                await self.juju.wait_for_watchers()

    async def churn(self, changes: int) -> None:
        """Add, change and remove models, applications and units whose names are never used again."""
        juju, state = self.juju, self.juju._state
        original, end = juju.models[1], state.revision + changes
        while state.revision < end:
            number = next(self.numbers)
            self.live.append(copy_model(juju, original, f"model-{number}", ("postgresql", f"app{number}")))
            changing = self.live[len(self.live) // 2]
            for name, row in list(changing._own.tables["unit"].items()):
                state.put_encoded(changing.uuid, "unit", name, f"{name} {number}".encode().join(with_message(row[2])))
            if len(self.live) > _LIVE_MODELS:
                juju.remove_model(self.live.popleft(), announce_children=number % 2 == 0)
            await juju.wait_for_watchers()


async def serve(juju: FakeJuju) -> None:
    async with juju:
        details = {"endpoints": juju.endpoints, "ca_cert": juju.ca_cert, "password": juju.password}
        entities = sum(len(table) for model in juju.models for table in model._own.tables.values())
        print(json.dumps(details | {"entities": entities}), flush=True)
        commands = Commands(juju)
        async for line in trio.wrap_file(sys.stdin):
            name, *arguments = json.loads(line)
            print(json.dumps(await getattr(commands, name)(*arguments)), flush=True)


def main(models: int, units: int, units_per_application: int = 20) -> None:
    gc.set_threshold(1_000_000)
    juju, count = FakeJuju(), min(models, _ORIGINALS)
    originals = generate_fleet(juju, models=count, units=count * units, units_per_application=units_per_application)
    for number in range(count, models):
        copy_model(juju, originals[number % count], f"copy-{number}")
    gc.freeze()
    trio.run(serve, juju)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

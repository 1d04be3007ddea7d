"""Whatever is done to a file, reading it gives ops or a `ValueError`."""

import json
import random

import pytest

from cachewatch.cache import Bad, Put
from cachewatch.juju._kinds import make_kinds
from cachewatch.juju.files._formats import FileReader
from cachewatch.juju.model._compact import ValuePool
from tests.support.data import capture

KINDS = {kind.name: kind for kind in make_kinds()}
ODD_VALUES = [
    None,
    "",
    " ",
    "²",
    -1,
    2**70,
    1.5,
    True,
    [],
    [None],
    {},
    {"": {}},
    "9999-12-31T23:59:59-12:00",
    "a=b mem=9P",
]


class Bytes:
    is_regular = True

    def __init__(self, data):
        self._data, self.ended = data, False

    async def peek(self, size, patience):
        return self._data[:size]

    async def read(self, patience=None):
        data, self._data = self._data[:1000], self._data[1000:]
        self.ended = not data
        return data


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(text, name, chance):
    if name.endswith(".json") and chance.random() < 0.7:
        document = json.loads(text)
        for parent, key in chance.sample(list(places(document)), 4):
            parent[key] = chance.choice(ODD_VALUES)
        return json.dumps(document).encode()
    at = chance.randrange(len(text))
    return (
        text[:at]
        + chance.choice([b"", b"]", b"}", b'"', b"\xff", b"\n", b"\0", b"[["])
        + text[at + chance.randrange(9) :]
    )


@pytest.mark.parametrize(
    "name",
    [
        "deltas/next-initial-gce-2018.json",
        "deltas/refresh-k8s-operator-2.9.22.jsonl",
        "status/subordinates-3.6.4.json",
        "status/machine-remote-apps-3.6.8.yaml",
        "fullstatus/subordinates-3.6.0.json",
    ],
)
async def test_a_damaged_capture_raises_only_value_error(name, rounds=150):
    text, chance, reader, ops = capture(name).read_bytes(), random.Random(name), FileReader(ValuePool()), []

    async def gather(more):
        ops.extend(more)

    for _ in range(rounds):
        try:
            await reader.read_state(Bytes(damaged(text, name, chance)), gather)
        except ValueError as error:
            ops.append(Bad(str(error)))
    assert any(isinstance(op, Bad) for op in ops)
    assert all(KINDS[op.kind].to_json(op.value) for op in ops if isinstance(op, Put))

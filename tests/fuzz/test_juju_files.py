"""Saved deltas and statuses, and the splitter that cuts them."""

import contextlib
import json

import pytest
import trio
import yaml

from cachewatch import ConfigError, juju, open_cache
from cachewatch.juju.api._socket import ArraySplitter
from tests.fuzz.mutation import damage_bytes, damage_data, damage_json, fuzzed
from tests.fuzz.samples import DELTAS, FULL_STATUS, REMOVAL, STATUS
from tests.fuzz.serving import check_serving, run

STATUS_YAML = yaml.safe_dump(json.loads(json.dumps(STATUS))).encode()
FORMS = {
    "lines": lambda chance: damage_json(chance, [*DELTAS, REMOVAL], lines=True),
    "reply": lambda chance: damage_json(chance, {"request-id": 1, "response": {"deltas": DELTAS}}),
    "full status": lambda chance: damage_json(chance, {"response": FULL_STATUS}),
    "status": lambda chance: damage_json(chance, STATUS),
    "yaml": lambda chance: damage_bytes(chance, STATUS_YAML),
    "yaml values": lambda chance: yaml.dump(damage_data(chance, STATUS)).encode(),
}


@pytest.mark.parametrize("form", FORMS)
@fuzzed(20)
def test_a_damaged_file_is_served_or_its_fault_is_named(tmp_path, form, chance):
    async def load():
        async with open_cache(juju.FileSource(path)) as cache:
            await trio.sleep(0.5)
            [feed] = cache.health()[0].feeds
            assert feed.state == "live" or feed.error.startswith(f"cannot read {path}: ")
            await check_serving(cache)

    (path := tmp_path / "saved").write_bytes(FORMS[form](chance))
    with contextlib.suppress(ConfigError):
        run(load)


@fuzzed(200)
def test_the_splitter_makes_nothing_up_and_raises_nothing(chance):
    text = damage_bytes(chance, json.dumps(DELTAS[:6]).encode()[1:])
    splitter, step = ArraySplitter(), chance.choice([7, 100, 5000])
    items = [item for start in range(0, len(text), step) for item in splitter.feed(text[start : start + step])]
    position = 0
    for item in map(bytes, items + splitter.feed(b"", last=True)):
        position = text.index(item, position) + len(item)

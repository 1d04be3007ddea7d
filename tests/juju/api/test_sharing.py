"""What entities share, and that the pool behind it lets go."""

import gc
import json
import sys
import tracemalloc

import pytest

from cachewatch.juju.api._deltas import DeltaTranslator
from cachewatch.juju.model import ValuePool


def delta(kind, **fields):
    return json.dumps([kind, "change", {"model-uuid": "m", **fields}]).encode()


def test_in_a_snapshot_a_unit_shares_the_address_of_a_machine_that_came_long_before():
    translator = DeltaTranslator(ValuePool())
    translator.reading_state = True
    machines = [translator.translate(delta("machine", id=str(n), addresses=[{"value": f"h{n}"}])) for n in range(6000)]
    unit = translator.translate(delta("unit", name="web/0", **{"public-address": "h7"})).value
    assert unit.public_address is machines[7].value.addresses[0].value


def test_a_programs_collector_need_not_walk_entities_and_they_are_still_freed():
    fields = {"name": "web/0", "agent-status": {"current": "idle"}}
    unit = DeltaTranslator(ValuePool()).translate(delta("unit", **fields)).value
    status = unit.agent_status
    assert (gc.isenabled(), gc.is_tracked(unit), gc.is_tracked(status)) == (True, False, False)
    references = sys.getrefcount(status)
    del unit
    assert sys.getrefcount(status) == references - 1


@pytest.mark.parametrize("field", ["config", "status"])
def test_large_values_that_were_replaced_are_not_kept(field):
    translator = DeltaTranslator(ValuePool())
    tracemalloc.start()
    try:
        for number in range(200):
            text = str(number).ljust(100_000, "x")
            op = translator.translate(delta("application", name="web", **{field: {"message": text}}))
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert op.value.name == "web"
    assert held < 7 * 2**20

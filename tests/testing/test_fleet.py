import json
import signal
import subprocess
import sys

import pytest
import trio

from cachewatch.testing import FakeJuju, generate_fleet, open_demo
from tests.support.data import capture
from tests.support.juju.fake import fake_process, ticking_clock
from tests.support.juju.rpc import raw_client


async def snapshot(fake):
    async with raw_client(fake, login=False) as client:
        await client.login("admin", fake.password, getattr(fake, "version", "3.6.0"))
        await client.watch()
        return await client.next()


async def fleet(version="3.6", **options):
    async with FakeJuju(version, clock=ticking_clock()) as fake:
        generate_fleet(fake, **options)
        return await snapshot(fake)


@pytest.mark.parametrize(("models", "units"), [(1, 0), (1, 1), (3, 10), (30, 101), (1, 803)])
def test_a_fleet_has_exactly_the_units_asked_for(models, units):
    made = generate_fleet(FakeJuju(), models=models, units=units)
    assert (len(made), sum(len(model.names("unit")) for model in made)) == (models, units)


async def test_the_seed_decides_the_fleet():
    assert await fleet(seed=1) == await fleet(seed=1) != await fleet(seed=2)


async def test_a_fleet_has_every_kind_and_varied_timestamps():
    deltas = await fleet(units=200)
    assert len({kind for kind, _, _ in deltas}) == 12
    assert len({unit["agent-status"]["since"] for kind, _, unit in deltas if kind == "unit"}) == 200


async def test_deltas_have_the_keys_of_captured_ones():
    lines = capture("deltas/refresh-machine-2.9.22.jsonl").read_text().splitlines()
    real = {kind: set(entity) for kind, _, entity in map(json.loads, lines)}
    assert {kind: set(entity) for kind, _, entity in await fleet("2.9.22") if kind in real} == real


async def test_a_demo_unit_fails_and_recovers_again_and_again(autojump_clock):
    async with open_demo() as fake:
        seen = []
        for pause in (1, 9, 60, 30, 60):
            await trio.sleep(pause)
            seen.append(fake.model("shop").get("unit", "checkout/1")["workload-status"]["current"])
    assert seen == ["active", "error", "active", "error", "active"]


async def test_a_killed_process_comes_back_with_the_same_identity(tmp_path):
    with fake_process("--units", 8, "--state-dir", tmp_path) as first:
        before = await snapshot(first)
    port = first.endpoints[0].rpartition(":")[2]
    with fake_process("--units", 8, "--state-dir", tmp_path, "--port", port) as second:
        after = await snapshot(first)
        second.process.send_signal(signal.SIGTERM)
        assert second.process.wait() == 0
    assert [delta for delta in after if delta[0] == "unit"] == [delta for delta in before if delta[0] == "unit"]


async def test_a_change_rate_keeps_watchers_busy():
    with fake_process("--change-rate", 200) as fake:
        async with raw_client(fake, login=False) as client:
            await client.login("admin", fake.password, "3.6.0")
            await client.watch()
            await client.next()
            assert {kind for _ in range(3) for kind, _, _ in await client.next()} == {"unit"}


def test_a_bad_argument_is_explained():
    command = [sys.executable, "-m", "cachewatch.testing", "--juju-version", "latest"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "not 'latest'" in result.stderr

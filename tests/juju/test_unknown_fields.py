"""A field that the mode does not report gives no verdict, wherever the entity has been copied to."""

import pytest

import cachewatch
from cachewatch import juju
from cachewatch.server import open_server
from cachewatch.testing import FakeJuju


async def test_a_wait_names_the_field_on_a_replica_and_after_a_warm_start(tmp_path, monkeypatch):
    async with FakeJuju("3.6") as fake:
        fake.add_model("shop").add_application("mysql", units=1)
        monkeypatch.setenv("JUJU_DATA", str(fake.write_client_files(tmp_path)))
        for _ in ("cold", "warm"):
            async with (
                cachewatch.open_cache(
                    juju.Source.from_client_files("fake", status_interval="off"), state_dir=tmp_path / "state"
                ) as main,
                open_server(main, listen="127.0.0.1:0") as server,
                cachewatch.open_cache(cachewatch.UpstreamSource(server.url)) as replica,
            ):
                for cache in (main, replica):
                    await cache.wait_for(cachewatch.all_of("application", name="mysql"), timeout=60)
                    other_charm = cachewatch.all_of("application", "can_upgrade_to!=mysql", name="mysql")
                    with pytest.raises(cachewatch.WaitTimeout, match="can_upgrade_to is not known"):
                        await cache.wait_for(other_charm, timeout=0.05)

"""A small Juju fleet for the commands to read: through a daemon in the test's own loop, or by themselves."""

import contextlib
from types import SimpleNamespace

import cachewatch
from cachewatch.server._server import bind
from cachewatch.server._settings import Settings
from cachewatch.testing import FakeJuju
from tests.support.juju.fake import source_for


@contextlib.asynccontextmanager
async def open_shop(directory, version="3.6", *, source_options=None, **settings):
    """`.daemon` and `.alone` are the flags of the two ways; `.env` lets the second find the controller."""
    async with FakeJuju(version, name="prod") as fake:
        shop, lab = fake.add_model("shop"), fake.add_model("lab")
        shop.add_application("mysql", units=2, config={"password": "hunter2"})
        shop.add_application("web", units=1)
        lab.add_application("web", units=11)
        fake.write_client_files(directory / "juju")
        source = source_for(fake, **{"poll_interval": 0.2, "status_interval": 0.5, **(source_options or {})})
        async with (
            cachewatch.open_cache(source) as cache,
            bind(Settings(**{"listen": "127.0.0.1:0", **settings})) as sockets,
            sockets.serve(cache, None, ()) as server,
        ):
            await cache.ready()
            yield SimpleNamespace(
                fake=fake,
                shop=shop,
                lab=lab,
                cache=cache,
                url=server.url,
                daemon=["--server", server.url],
                alone=["--juju", "prod"],
                env={"JUJU_DATA": directory / "juju"},
            )

import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from cachewatch import juju
from cachewatch.pipeline import Source
from cachewatch.testing import open_demo

from .._setting import Setting
from .._source_config import source_options
from .juju import WATCHING_READERS


def build(name: str, setting: Setting) -> contextlib.AbstractAsyncContextManager[Source]:
    options = source_options(setting, WATCHING_READERS)
    # Made only to check the options now: the controller has no address yet.
    juju.Source(name, endpoints=["127.0.0.1:1"], user="admin", password="unused", **options)
    return _open(name, options)


def from_flag(values: Sequence[str]) -> Iterator[tuple[str, dict[str, object]]]:
    yield "demo", {}


@contextlib.asynccontextmanager
async def _open(name: str, options: dict[str, Any]) -> AsyncIterator[Source]:
    async with open_demo() as fake:
        yield juju.Source(
            name, endpoints=fake.endpoints, ca_cert=fake.ca_cert, user="admin", password=fake.password, **options
        )

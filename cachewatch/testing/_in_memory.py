"""A Juju source that reaches a `FakeJuju` of the same Trio run with no socket, so that it can keep virtual time."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cachewatch import juju
from cachewatch.juju.api import IN_MEMORY

from ._controller import FakeJuju


class Socket:
    """As much of a WebSocket as a connection uses."""

    def __init__(self, fake: FakeJuju, path: str) -> None:
        requests, self._replies = fake.connect(path.removeprefix("/model/").removesuffix("/api") or None)
        self.send, self.close = requests.send, requests.close

    async def receive(self, max_message_size: int) -> tuple[bytes, bool]:
        async for reply in self._replies:
            return reply, True
        raise ConnectionError("the controller closed the connection")

    async def ping(self, on_pong: Callable[[], None]) -> None:
        on_pong()


def dial_in_memory(fake: FakeJuju) -> None:
    """Holds for a cache that the calling task opens, or a task that it starts. The fake must be listening."""
    connect: Any = partial(Socket, fake)
    IN_MEMORY.set({**IN_MEMORY.get({}), **dict.fromkeys(fake.endpoints, connect)})


def source_in_memory(fake: FakeJuju) -> juju.Source:
    dial_in_memory(fake)
    login: Any = {"endpoints": fake.endpoints, "ca_cert": fake.ca_cert, "user": "admin", "password": fake.password}
    return juju.Source(fake.name, watch_interval=0, **login)

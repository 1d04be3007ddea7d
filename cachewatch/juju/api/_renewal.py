"""A login that is replaced before it has made 500 calls.

With auditing on, a controller holds every read-only call in memory until its connection ends. A watcher's connection
holds nothing, since all of its calls go straight to the log, so it is never renewed.
"""

import contextlib
import zlib
from collections.abc import Callable

import trio

from cachewatch.base import FeedError

from ._rpc import Client, Login

_FIRST_RENEWAL, _SPREAD, _LAST_CHANCE = 300, 128, 480
_CALLS_BETWEEN_TRIES = 12


class RenewedLogin:
    def __init__(self, client: Client, model_uuid: str | None, patience: float) -> None:
        """`patience` is how long a renewal may hold up the next call."""
        self.current: Login | None = None
        self._client = client
        self._model_uuid = model_uuid
        self._patience = patience
        # Each model has a number of its own, so that those that logged in together are renewed in turn.
        self._renew_at = self._usual = _FIRST_RENEWAL + zlib.crc32((model_uuid or "").encode()) % _SPREAD

    async def get(self, alive: Callable[[], None]) -> Login:
        """Call it before each few calls. While a renewal fails, the old login serves on for as long as it may."""
        old = self.current
        if old is None or old.connection.calls >= _LAST_CHANCE:
            return await self._replace(alive)
        if old.connection.calls >= self._renew_at:
            self._renew_at = old.connection.calls + _CALLS_BETWEEN_TRIES
            with contextlib.suppress(FeedError), trio.move_on_after(self._patience):
                return await self._replace(alive)
        return old

    def close(self) -> None:
        if self.current is not None:
            self.current.connection.close()
            self.current = None

    async def _replace(self, alive: Callable[[], None]) -> Login:
        login = await self._client.log_in(alive, self._model_uuid)
        self.close()
        self.current, self._renew_at = login, self._usual
        return login

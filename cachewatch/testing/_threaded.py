"""A `FakeJuju` that listens in a thread of its own, for plain tests of programs that block."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

import trio

from cachewatch.base import Closed
from cachewatch.tasks import Portal, open_background

from ._controller import FakeJuju
from ._faults import Faults
from ._model import FakeModel
from ._state import Fault


@contextlib.contextmanager
def in_a_thread(fake: FakeJuju) -> Iterator[FakeJuju]:
    """Gives a stand-in whose calls run on that thread. Async methods block."""
    started: Future[tuple[Portal, trio.CancelScope]] = Future()

    async def serve() -> None:
        try:
            async with fake, open_background() as nursery:
                portal = Portal(nursery, lambda: Closed("the fake controller has stopped"))
                started.set_result((portal, nursery.cancel_scope))
                try:
                    await trio.sleep_forever()
                finally:
                    portal.close()
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    thread = threading.Thread(target=trio.run, args=(serve,), name="fake juju", daemon=True)
    thread.start()
    portal, scope = started.result()
    try:
        yield cast(FakeJuju, _Remote(fake, portal))
    finally:
        portal.call_soon(scope.cancel)
        thread.join()


class _Remote:
    _target: Any
    _portal: Portal

    def __init__(self, target: object, portal: Portal) -> None:
        vars(self).update(_target=target, _portal=portal)

    def __getattr__(self, name: str) -> Any:
        value = self._call(getattr, self._target, name)
        return partial(self._call, value) if inspect.ismethod(value) else value

    def __setattr__(self, name: str, value: object) -> None:
        self._call(setattr, self._target, name, value)

    def __enter__(self) -> Any:
        return self._call(self._target.__enter__)

    def __exit__(self, *exception: object) -> Any:
        return self._call(self._target.__exit__, *exception)

    def __eq__(self, other: object) -> bool:
        return self._target is _local(other)

    def __hash__(self) -> int:
        return id(self._target)

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        async def run() -> Any:
            result = function(*map(_local, arguments), **{name: _local(each) for name, each in keywords.items()})
            return await result if inspect.isawaitable(result) else result

        return self._remote(self._portal.block(run))

    def _remote(self, value: Any) -> Any:
        if isinstance(value, list) and any(isinstance(each, FakeModel) for each in value):
            return [*map(self._remote, value)]
        return _Remote(value, self._portal) if isinstance(value, FakeModel | Faults | Fault) else value


def _local(value: Any) -> Any:
    return vars(value)["_target"] if isinstance(value, _Remote) else value

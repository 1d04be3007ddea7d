"""Runs the page's views: at a moment, in turns, and once for all the tabs that ask the same.

A tab follows what it shows by asking again. Nothing here listens to changes, so their rate costs nothing.
"""

import hashlib
import inspect
import logging
import math
import time
from collections.abc import Awaitable, Callable, Generator, Mapping
from contextlib import nullcontext
from typing import Any, TypeAlias, TypeVar, cast

import attrs
import trio

from cachewatch.base import BadQuery, CachewatchError, NotReady, encode_json
from cachewatch.cache import State
from cachewatch.pipeline import Engine
from cachewatch.reading import engine_of

from .._routing import HTTPError, Parameters, Request, Response, Send, Served

log = logging.getLogger("cachewatch.server")

T = TypeVar("T")
Data: TypeAlias = dict[str, Any]
#: Runs with the cache's lock held, and yields between slices of work.
Steps: TypeAlias = Generator[None, None, T]

_SLICE_SECONDS = 0.003
_LARGEST_ANSWER = 4 * 2**20
_KEPT_SIZE = 16 * 2**20
_ENTRY_SIZE = 2000
#: The share of the daemon's time that keeping all followed views current may take.
_SHARE = 0.2
#: In seconds: how long an answer serves at the least, at the most, and while the cache stands still.
_SHORTEST_USE, _LONGEST_USE, _STILL_USE = 0.5, 60.0, 5.0
_FOLLOWED_FOR = 5.0


@attrs.define
class Look:
    """What a view is given. With `at=`, `engine` and `state` are those of that moment."""

    served: Served
    engine: Engine
    query: Parameters
    _slice_began: float = attrs.Factory(time.perf_counter)

    @property
    def state(self) -> State:
        return self.engine.state

    @property
    def is_past(self) -> bool:
        return self.state.as_of is not None

    @property
    def now(self) -> float:
        """The Unix time that it stands for."""
        return self.state.as_of or time.time()

    def text(self, name: str) -> str | None:
        return self.query.one(name) or None

    def is_due(self) -> bool:
        """Whether the slice is over, so that the view must yield."""
        return time.perf_counter() - self._slice_began > _SLICE_SECONDS

    async def read(self, steps: Steps[T]) -> T:
        def timed() -> Steps[T]:
            while True:
                self._slice_began = time.perf_counter()
                try:
                    next(steps)
                except StopIteration as stop:
                    return cast(T, stop.value)
                yield

        return await self.engine.in_slices(timed())


#: An answer with `"unfinished": True` is made again at once, as it has more work to do.
View: TypeAlias = Callable[[Look], Steps[Data] | Awaitable[Data]]


@attrs.define
class _Shared:
    lock: trio.Lock = attrs.Factory(trio.Lock)
    body: bytes = b""
    version: str = ""
    mark: object = None  # of the cache, when the making began
    began: float = -math.inf
    ended: float = -math.inf
    asked: float = -math.inf
    #: Of the last two makings. The lesser counts, since a first one builds what the next reuse.
    costs: tuple[float, float] = (0.0, 0.0)


class Answers:
    def __init__(self, served: Served, views: Mapping[str, View]) -> None:
        self._served, self._views = served, views
        self._kept: dict[str, _Shared] = {}  # the last asked for comes last
        self._followed, self._tidied = 1, -math.inf

    async def handle(self, request: Request) -> Response:
        name = request.arguments["view"]
        if name not in self._views:
            raise HTTPError(404, "not_found", f"the page has no view {name!r:.80}")
        key, now = f"{name}?{request.query.text}", trio.current_time()
        shared = self._kept[key] = self._kept.pop(key) if key in self._kept else _Shared()
        shared.asked = now
        if not shared.body or now - self._tidied > 1:
            self._tidy(now)
        if self._serves(shared):
            return Response(self._envelope(shared, request))

        async def stream(send: Send) -> None:  # a stream, since that is cancelled when the tab loses interest
            async with shared.lock:
                if shared.ended <= now and not self._serves(shared):
                    await self._make(shared, name, request)
            await send(self._envelope(shared, request))

        return Response(stream=stream)

    def _mark(self) -> object:
        state = self._served.engine.state
        return state.revision, state.layout, len(state.not_live), sum(len(s.troubled) for s in state.sources.values())

    def _serves(self, shared: _Shared) -> bool:
        use = min(max(_SHORTEST_USE, min(shared.costs) * self._followed / _SHARE), _LONGEST_USE)
        if use > _SHORTEST_USE and shared.mark == self._mark():
            use = max(use, _STILL_USE)
        return shared.mark is not None and trio.current_time() - shared.ended < use

    def _envelope(self, shared: _Shared, request: Request) -> bytes:
        """`behind` is for how long the cache may have differed from the answer."""
        behind = 0.0 if shared.mark == self._mark() else trio.current_time() - shared.began
        head = encode_json({"version": shared.version, "behind": round(behind, 1), "now": time.time()})
        return head if request.header("page-has") == shared.version else head[:-1] + b"," + shared.body[1:]

    async def _make(self, shared: _Shared, name: str, request: Request) -> None:
        began, mark = trio.current_time(), self._mark()
        try:
            data = await self._run(self._views[name], request)
            mark = None if data.get("unfinished") else mark
            if len(body := encode_json({"data": data})) > _LARGEST_ANSWER:
                raise CachewatchError("there is too much here for one page")
        except CachewatchError as error:
            code = "not_ready" if isinstance(error, NotReady) else "refused"
            parameter = error.parameter if isinstance(error, BadQuery) else None
            body = encode_json({"error": {"code": code, "message": str(error), "parameter": parameter}})
        except Exception:
            log.exception("the page's view %s failed", name)
            body = encode_json({"error": {"code": "internal", "message": "the daemon's log has the details"}})
        shared.body, shared.version = body, hashlib.blake2b(body, digest_size=8).hexdigest()
        shared.mark, shared.began, shared.ended = mark, began, trio.current_time()
        shared.costs = shared.costs[1], 0.0 if mark is None else shared.ended - began
        self._tidy(shared.ended)

    async def _run(self, view: View, request: Request) -> Data:
        places = self._served.past_places if request.query.all("at") else nullcontext()
        async with places, self._served.as_asked(request) as cache:
            look = Look(self._served, engine_of(cache), request.query)
            work = view(look)
            return await (work if inspect.isawaitable(work) else look.read(work))

    def _tidy(self, now: float) -> None:
        size, self._tidied, self._followed = 0, now, 0
        for key, shared in reversed([*self._kept.items()]):
            size += _ENTRY_SIZE + len(key) + len(shared.body)
            if size > _KEPT_SIZE or (now - shared.asked > _LONGEST_USE and not shared.lock.locked()):
                del self._kept[key]
            self._followed += now - shared.asked < _FOLLOWED_FOR

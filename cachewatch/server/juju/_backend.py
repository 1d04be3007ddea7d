"""What the read-only controller answers on one connection."""

import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import attrs
import trio

from cachewatch.base import CachewatchError, Stale, encode_json
from cachewatch.cache import ask_for_reading
from cachewatch.juju import Model, answers
from cachewatch.juju.protocol import (
    Account,
    AllWatcher,
    Json,
    Method,
    Refusal,
    Release,
    Request,
    Response,
    denied,
    wrong_password,
)
from cachewatch.juju.views import ModelData, status_doubt

from .._settings import TCPAddress
from ._source import CacheWatcher, ServedSource

T = TypeVar("T")

RELEASE = Release.parse("3.6")
READ_ONLY = "this is a read-only cache of a Juju controller (cachewatch); make this call to the controller itself"
_NO_READINGS = 'the source can ask for no status, as with status_interval = "off" or a file'

#: How long a call waits for data that is on its way.
_PATIENCE = 5
_MOST_WATCHERS = 16
_MOST_TAGS = 1000
_SESSION_CALLS = ("Login", "WatchAll", "WatchAllModels", "Next", "Stop")


@attrs.define(eq=False)
class ServedController:
    """What the connections to one address share."""

    source: ServedSource
    uuid: str
    ca_cert: Callable[[], str]
    accepts: Callable[[str], bool]
    calls: Counter[str] = attrs.Factory(Counter)
    connections: int = 0
    sent: int = 0
    #: Bytes of status that clients have yet to take.
    unsent: int = 0
    rendering: trio.Lock = attrs.Factory(trio.Lock)
    #: What it was made from, when, and its text.
    last_status: tuple[object, float, bytes] = (None, 0, b"")


class CacheBackend:
    """`address` is where the client has reached us, which behind a forwarded port is not where we listen."""

    def __init__(self, controller: ServedController, model: str | None, address: TCPAddress) -> None:
        self._controller, self._source, self._model, self._address = controller, controller.source, model, address
        self._engine = controller.source.engine
        self._user = self._password = ""
        self._watchers: list[CacheWatcher] = []
        self._unsent = 0
        #: Its deadline is for the login.
        self.scope = trio.CancelScope()
        handlers: dict[tuple[str, str], Callable[[Request], Awaitable[Response]]] = {
            ("Controller", "AllModels"): self._list_models,
            ("Controller", "ControllerAPIInfoForModels"): self._whereabouts,
            ("ModelManager", "ListModels"): self._list_models,
            ("ModelManager", "ListModelSummaries"): self._summaries,
            ("ModelManager", "ModelInfo"): self._model_info,
            ("ModelConfig", "ModelGet"): self._model_config,
            ("Client", "FullStatus"): self._full_status,
        }
        self.methods: dict[tuple[str, str], Method] = {
            ("Pinger", "Ping"): lambda _: {},
            **{name: partial(_refusing, handler) for name, handler in handlers.items()},
        }

    def close(self) -> None:
        for watcher in self._watchers:
            watcher.drop()
        self._count_unsent(-self._unsent)
        if not self._source.watchers:
            self._source.close()

    def log_in(self, user: str, password: str, macaroons: object) -> Account:
        if not self._controller.accepts(password):
            raise wrong_password()
        try:
            self._source.check_exists(self._model)
        except CachewatchError as error:
            raise _refusal(error) from None
        self._user, self._password = user or "admin", password
        self.scope.deadline = float("inf")
        server = {"value": self._address.host, "type": "hostname", "scope": "public", "port": self._address.port}
        return Account(self._user, True, "read" if self._model else "", self._controller.uuid, [[server]])

    def received(self, request: Request) -> None:
        name = request.request
        is_known = (request.type, name) in self.methods or name in _SESSION_CALLS
        self._controller.calls[name if is_known else "other"] += 1

    async def admit(self, request: Request) -> None:
        self._check_token()
        await self._engine.turns.take()

    def watch(self) -> CacheWatcher:
        with contextlib.suppress(CachewatchError):  # `Next` tells of that, in the way that makes clients try again
            self._source.check_exists(self._model)
        self._watchers = [each for each in self._watchers if not each.released or each in self._source.watchers]
        if interrupted := next((each for each in self._watchers if each.released), None):
            interrupted.resume()
            return interrupted
        if len(self._watchers) >= _MOST_WATCHERS:
            raise Refusal(f"a connection may have at most {_MOST_WATCHERS} watchers")
        self._watchers.append(CacheWatcher(self._source, self._model))
        return self._watchers[-1]

    async def await_news(self, watcher: AllWatcher[Any]) -> None:
        assert isinstance(watcher, CacheWatcher)
        model, source = self._model, self._source
        try:
            if not watcher.started and not watcher.error:
                # Clients watch again at once when a watcher stops, so this wait is also what paces them.
                with trio.move_on_after(_PATIENCE):
                    await source.start(watcher)
                if not watcher.started:
                    watcher.interrupt(source.doubt(model) or "the cache is busy")
            if model and not watcher.has_news() and source.is_whole(model) and source.is_gone(model):
                watcher.interrupt("the model has gone")
        except CachewatchError as error:
            raise _refusal(error) from None
        await watcher.wait()
        self._check_token()

    def _check_token(self) -> None:
        """A connection can outlive its token."""
        if self._user and not self._controller.accepts(self._password):
            raise wrong_password()

    async def _read(self, uuid: str | None, read: Callable[[ModelData, Model], T]) -> T:
        """Read one model, between batches, if it is live and wholly known."""
        if uuid is None:
            raise Refusal("this call needs a connection to a model", "not supported")
        source = self._source

        def work() -> T:
            data = ModelData(source.find(), uuid)
            source.check_exists(uuid)
            if doubt := source.doubt(uuid):
                raise Stale(doubt)
            return read(data, source.redacted(data.model))

        return await source.when(lambda: source.is_whole(uuid) or source.doubt(uuid), work)

    async def _list_models(self, request: Request) -> Json:
        listed = [{"model": answers.model_listing(model), "last-connection": None} for model in self._source.models()]
        return {"user-models": listed}

    async def _summaries(self, request: Request) -> Json:
        """Clients need the list in order to connect, so one model in doubt must not fail it."""
        results = []
        for listed in self._source.models():
            try:
                summary = await self._read(listed.model_uuid, answers.model_summary)
            except Refusal:  # it has gone meanwhile
                continue
            except CachewatchError as error:
                status = {"status": "unknown", "info": str(error), "since": None}
                summary = answers.model_listing(listed) | {"cloud-tag": answers.cloud_tag(listed)}
                summary |= {"controller-uuid": listed.controller_uuid or "", "user-access": "read", "status": status}
            results.append({"result": summary})
            await self._engine.turns.take()
        return {"results": results}

    async def _model_info(self, request: Request) -> Json:
        results: list[Json] = []
        for uuid in _models_named(request):
            try:
                results.append({"result": await self._read(uuid, partial(answers.model_info, user=self._user))})
            except (Refusal, CachewatchError) as error:
                refusal = denied() if isinstance(error, Refusal) else _refusal(error)  # as Juju says "no such model"
                results.append({"error": {"message": refusal.message, "code": refusal.code}})
            await self._engine.turns.take()
        return {"results": results}

    async def _whereabouts(self, request: Request) -> Json:
        here = {"addresses": [str(self._address)], "cacert": self._controller.ca_cert()}
        return {"results": [here for _ in _models_named(request)]}

    async def _model_config(self, request: Request) -> Json:
        return await self._read(self._model, lambda _, model: answers.model_config(model))

    async def _full_status(self, request: Request) -> Response:
        patterns = request.params.get("patterns") or []
        if not (isinstance(patterns, list) and all(isinstance(each, str) for each in patterns)):
            raise Refusal("patterns: expected a list of strings", "bad request")
        deadline = trio.current_time() + _PATIENCE
        while True:
            async with self._controller.rendering:
                status = await self._status(patterns, deadline)
            if status is not None:
                self._count_unsent(len(status))
                return self._counted(status)
            await trio.sleep(0.1)

    async def _status(self, patterns: list[str], deadline: float) -> bytes | None:
        """None while a reading is awaited. For a second, clients share the answer for a model that stays the same."""
        controller = self._controller
        if controller.unsent > self._source.most_bytes:
            raise Refusal("too many answers are waiting for their clients (change_log_size)", "try again")

        def prepare(data: ModelData, model: Model) -> tuple[object, Callable[[], Json]] | None:
            if doubt := status_doubt(self._engine.state, data):  # a watcher has told of what no status has shown yet
                if not any(feed.coverage.on_request for feed in data.source.feeds_near(data.uuid)):
                    raise Stale(f"{doubt}; {_NO_READINGS}")
                if trio.current_time() >= deadline:
                    raise Stale(doubt)
                ask_for_reading(data.source, data.uuid)
                return None
            key = data.uuid, patterns, [partition.revision for partition in data.source.partitions_in(data.uuid)]
            return key, answers.prepare_status(data, model, patterns)

        if (prepared := await self._read(self._model, prepare)) is None:
            return None
        key, render = prepared
        last_key, made_at, status = controller.last_status
        if key != last_key or trio.current_time() > made_at + 1:
            try:  # in a thread, since a large model would hold up the probes
                status = await trio.to_thread.run_sync(lambda: encode_json(render()))
            except ValueError as error:
                raise Refusal(str(error)) from None
            controller.last_status = key, trio.current_time(), status
        return status

    def _counted(self, status: bytes) -> Iterator[bytes]:
        yield status
        self._count_unsent(-len(status))

    def _count_unsent(self, size: int) -> None:
        self._unsent += size
        self._controller.unsent += size


def _models_named(request: Request) -> list[str]:
    if len(uuids := request.tagged("model")) > _MOST_TAGS:
        raise Refusal(f"entities: expected at most {_MOST_TAGS}", "bad request")
    return uuids


def _refusal(error: CachewatchError) -> Refusal:
    return Refusal(str(error), "try again")


async def _refusing(handler: Callable[[Request], Awaitable[Response]], request: Request) -> Response:
    try:
        return await handler(request)
    except CachewatchError as error:
        raise _refusal(error) from None

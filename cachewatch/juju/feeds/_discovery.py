"""The feed that a source starts with. It keeps the controller entity, lists models and chooses the other feeds.

When the choice changes, as after an upgrade to Juju 4, the new feeds take over from the old ones' entities.
"""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import msgspec
import trio

from cachewatch.base import FeedError, NeedsAttention, some_of, suggest
from cachewatch.cache import Patch, Put
from cachewatch.juju.api import Client, Login, RenewedLogin, RpcError, Wire
from cachewatch.juju.model import CONTROLLER_NAME, Config, Controller, ModelRef
from cachewatch.pipeline import Feed, Sink, attempt_of

from ._departures import Departures, Probe, probe_by_login
from ._models import ApiStatus, Fleet, PollFeed, WatchFeed
from ._status_feed import StatusFeed

_UUID = re.compile(r"[0-9A-Za-z-]+")
_NOT_ALL_LISTED = "Juju lists only the models that this user may see, so ask as one who may see it, or as a superuser"


class _ControllerConfig(Wire):
    config: msgspec.Raw


class _ListedModel(Wire):
    uuid: str
    name: str
    owner_tag: str = ""
    qualifier: str = ""

    def ref(self, controller_uuid: str | None) -> ModelRef:
        owner = self.qualifier or self.owner_tag.removeprefix("user-") or None
        return ModelRef(self.uuid, self.name, owner, controller_uuid=controller_uuid)


class _UserModel(Wire):
    model: _ListedModel


class _ModelList(Wire):
    user_models: list[_UserModel] | None


def controller_put(config: Config | None, uuid: str | None = None, version: str | None = None, name: str = "") -> Put:
    values: dict[str, object] = config or {}
    name, uuid = str(values.get("controller-name") or name), uuid or str(values.get("controller-uuid") or "") or None
    return Put("controller", CONTROLLER_NAME, Controller(name=name, uuid=uuid, version=version, config=config))


class Discovery(Feed):
    name = "controller"
    kinds: tuple[str, ...] = ("controller",)
    discovers = True

    def __init__(self, fleet: Fleet, probe: Probe) -> None:
        self._fleet = fleet
        self._departures = Departures(probe, fleet.settings.poll_interval)
        self._announced: object = None
        if (shard := fleet.settings.shard) and not shard.takes(""):
            self.kinds = ()

    async def _report(self, sink: Sink, controller: Put, choice: str, feeds: Callable[[], Sequence[Feed]]) -> None:
        """Send what has changed since the last call. Reset `_announced` at the start of an attempt."""
        found = (controller, choice, self._fleet.models, [*self._departures.lost])
        if found == self._announced:
            return
        if first := self._announced is None:
            await sink.begin_snapshot()
        await sink.send([controller] if self.kinds else [])
        await self._departures.announce(sink, feeds())
        if first:
            await sink.end_snapshot()
        self._announced = found

    async def _note_user(self, sink: Sink, *, is_superuser: bool) -> None:
        coverage = attempt_of(sink).feed.coverage
        if coverage.blind_spot != (blind_spot := "" if is_superuser else _NOT_ALL_LISTED):
            await sink.cover(msgspec.structs.replace(coverage, blind_spot=blind_spot))

    async def _take_list(self, sink: Sink, listed: list[ModelRef], note: str | None = None, said: str = "") -> None:
        """A model that the list leaves out stays until it is known what became of it."""
        if kept := await self._departures.review_list(sink, listed):
            names = some_of(f"{model.full_name} ({said or why})" for model, why in kept.items())
            note = f"the list of models left out {names}"
        listed = [model for model in listed if model.uuid not in self._departures.lost]
        self._set_models(sink, [*listed, *(self._fleet.models.get(ref.uuid, ref) for ref in kept)], note)

    def _set_models(self, sink: Sink, models: list[ModelRef], note: str | None = None) -> None:
        unmatched = self._fleet.set_models(models)
        if unmatched:
            names = [model.full_name if "/" in unmatched[-1] else model.name for model in models]
            note = f"models: no visible model matches {some_of(unmatched)}{suggest(unmatched[-1], names)}"
        sink.warn(note)

    def _model_feeds(self, make: Callable[[ModelRef, str], Feed]) -> list[Feed]:
        models = self._fleet.models.values()
        # A model that is being destroyed can be listed beside its successor.
        names = Counter(model.full_name for model in models)
        return [
            make(model, model.full_name if model.owner and names[model.full_name] == 1 else model.uuid)
            for model in models
        ]


class ApiDiscovery(Discovery):
    def __init__(self, fleet: Fleet, client: Client) -> None:
        super().__init__(fleet, partial(probe_by_login, client, fleet.settings.patience))
        self._client = client
        self._server_version = ""
        self._list_at = -math.inf
        self._unlisted: set[str] = set()

    async def watch(self, sink: Sink) -> None:
        self._announced = None
        while True:
            self._fleet.login_outdated = False
            self._client.reload()
            with contextlib.closing(RenewedLogin(self._client, None, self._fleet.settings.patience)) as renewed:
                await self._follow(renewed, sink)

    async def _follow(self, renewed: RenewedLogin, sink: Sink) -> None:
        """Return when what the login promised no longer holds."""
        fleet, settings = self._fleet, self._fleet.settings
        allowance = fleet.budget.allowance("models", None, settings.poll_interval)
        self._list_at = config_at = trio.current_time()
        while not fleet.login_outdated:
            login = await renewed.get(sink.alive)
            choice = self._choose(login)
            await self._note_user(sink, is_superuser=login.is_superuser)
            if trio.current_time() >= config_at:
                config_at = trio.current_time() + settings.config_interval
                reply = await login.connection.ask("Controller", "ControllerConfig", _ControllerConfig)
                config = fleet.pool.config(reply.config)
            users = []
            if choice != "all":
                with allowance.spending():
                    models = await _list_models(login)
                await self._take_list(sink, models)
                users = await self._read_users(login)  # now, so that a model's feed starts with them
            else:
                await self._departures.review_lost(sink)
                if settings.status_interval:
                    await self._list_if_due(login, sink)
            controller = controller_put(config, login.controller_uuid, login.server_version or None)
            await self._report(sink, controller, choice, partial(self._feeds, choice))
            if choice == "all":
                await self._list_if_due(login, sink)
                users = await self._read_users(login)
            if users:
                await sink.send(users)
            pause = min(settings.poll_interval, settings.status_interval or math.inf)
            with trio.move_on_after(max(pause, allowance.period)):
                await login.connection.idle()

    async def _list_if_due(self, login: Login, sink: Sink) -> None:
        """The watcher of all models needs no list; only the readings beside it do."""
        settings = self._fleet.settings
        # A wait on a new model needs its status at once.
        unlisted = attempt_of(sink).feed.source.scope_names.keys() - self._fleet.models.keys()
        is_new, self._unlisted = bool(unlisted - self._unlisted), unlisted
        if trio.current_time() >= self._list_at or (is_new and settings.status_interval):
            self._list_at = trio.current_time() + min(settings.config_interval, settings.status_interval or math.inf)
            try:
                self._set_models(sink, await _list_models(login))
            except RpcError as error:
                sink.warn(f"leaders, lost agents and users may be unknown, as models can't be listed: {error}")

    async def _read_users(self, login: Login) -> list[Patch]:
        fleet = self._fleet
        allowance = fleet.budget.allowance("users", None, fleet.settings.config_interval)
        if not (allowance.is_ready and (due := fleet.users.due(fleet.models, fleet.details_interval))):
            return []
        with allowance.spending():
            return await fleet.users.read(login.connection, due, fleet.settings.patience)

    def _choose(self, login: Login) -> str:
        """Watch "all" models, watch "each", or "poll"."""
        settings, refused = self._fleet.settings, self._fleet.refused
        if login.server_version != self._server_version:
            self._server_version = login.server_version
            refused.clear()
        if settings.mode != "poll" and "AllModelWatcher" in login.connection.versions:
            wants_all = settings.patterns is None and settings.shard is None
            if login.is_superuser and wants_all and "WatchAllModels" not in refused:
                return "all"
            if "WatchAll" not in refused:
                return "each"
        if settings.mode == "watch":
            raise NeedsAttention(f'Juju {login.server_version} has no watchers; set mode to "auto" or "poll"')
        return "poll"

    def _feeds(self, choice: str) -> list[Feed]:
        client, fleet = self._client, self._fleet
        if choice == "poll":
            return self._model_feeds(
                lambda model, name: PollFeed(fleet, model, name, ApiStatus(client, model, fleet.settings.patience))
            )
        if choice == "all":
            feeds: list[Feed] = [WatchFeed(client, fleet, self._departures, None, "models")]
        else:
            feeds = self._model_feeds(lambda model, name: WatchFeed(client, fleet, self._departures, model, name))
        if interval := fleet.settings.status_interval:
            feeds.append(StatusFeed(client, fleet, interval))
        return feeds


async def _list_models(login: Login) -> list[ModelRef]:
    if login.is_superuser:
        listed = await login.connection.ask("Controller", "AllModels", _ModelList)
    else:
        listed = await login.connection.ask("ModelManager", "ListModels", _ModelList, {"tag": f"user-{login.user}"})
    models = [entry.model for entry in listed.user_models or ()]
    if not all(_UUID.fullmatch(model.uuid) for model in models):
        raise FeedError("the list of models holds a malformed UUID")
    return [model.ref(login.controller_uuid or None) for model in models]

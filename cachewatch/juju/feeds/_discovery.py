"""The feed that a source starts with. It keeps the controller entity, lists models and chooses the other feeds.

It asks the API or, for an account without a password, the user's own `juju` command. When the choice changes, as after
an upgrade to Juju 4, the new feeds take over from the old ones' entities.
"""

import os
import re
import signal
import subprocess
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import msgspec
import trio

from cachewatch.base import FeedError, NeedsAttention, format_duration, some_of, suggest
from cachewatch.cache import Put
from cachewatch.juju.api import Client, KnownController, Login, Name, RpcError, Wire, decode_response
from cachewatch.juju.model import CONTROLLER_NAME, Config, Controller, ModelRef
from cachewatch.pipeline import Feed, Sink, attempt_of
from cachewatch.tasks import keep_tail, signal_group

from ._models import ApiStatus, FeedSettings, Fleet, PollFeed, WatchFeed, rest
from ._overlay import StatusFeed

_UUID = re.compile(r"[0-9A-Za-z-]+")

_NEEDS_LOGIN = re.compile(
    r"enter password|discharge|login expired|not logged in|no credentials|juju login|macaroon"
    r"|invalid entity name or password|please visit|authorization",
    re.IGNORECASE,
)
_NO_SUCH_MODEL = re.compile(r"not found|unknown model|permission denied|has been (removed|migrated)", re.IGNORECASE)
_MAX_ERROR_SIZE = 16 * 1024
_READ_SIZE = 256 * 1024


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
    kinds = ("controller",)
    discovers = True

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._announced: object = None

    async def _report(self, sink: Sink, controller: Put, choice: str, feeds: Callable[[], Sequence[Feed]]) -> None:
        """Send what has changed since the last call. Reset `_announced` at the start of an attempt."""
        found = (controller, choice, self._fleet.models)
        if found == self._announced:
            return
        if first := self._announced is None:
            await sink.begin_snapshot()
        await sink.send([controller])
        await sink.discovered(feeds())
        if first:
            await sink.end_snapshot()
        self._announced = found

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
        super().__init__(fleet)
        self._client = client
        self._server_version = ""

    async def watch(self, sink: Sink) -> None:
        self._announced = None
        while True:
            self._fleet.login_outdated = False
            self._client.reload()
            with await self._client.log_in(sink.alive) as session:
                await self._follow(session, sink)

    async def _follow(self, session: Login, sink: Sink) -> None:
        """Return when it is time to log in again."""
        fleet, settings = self._fleet, self._fleet.settings
        if session.server_version != self._server_version:
            self._server_version = session.server_version
            fleet.refused.clear()
        choice = self._choose(session)
        list_at = trio.current_time()
        while True:
            reply = await session.connection.ask("Controller", "ControllerConfig", _ControllerConfig)
            config = fleet.pool.config(reply.config)
            # The watcher of all models needs no list; only the reading of status beside it does.
            if choice != "all":
                self._set_models(sink, await _list_models(session))
            elif settings.status_interval and trio.current_time() >= list_at:
                list_at = trio.current_time() + settings.status_interval
                try:
                    self._set_models(sink, await _list_models(session))
                except RpcError as error:
                    sink.warn(f"leaders and lost agents may be unknown, as models can't be listed: {error}")
            controller = controller_put(config, session.controller_uuid, session.server_version or None)
            await self._report(sink, controller, choice, lambda: self._feeds(choice))
            with trio.move_on_after(min(settings.poll_interval, settings.status_interval or settings.poll_interval)):
                await session.connection.idle()
            if fleet.login_outdated:
                return

    def _choose(self, session: Login) -> str:
        """Watch "all" models, watch "each", or "poll"."""
        settings, refused = self._fleet.settings, self._fleet.refused
        if settings.mode != "poll" and "AllModelWatcher" in session.connection.versions:
            if session.is_superuser and settings.patterns is None and "WatchAllModels" not in refused:
                return "all"
            if "WatchAll" not in refused:
                return "each"
        if settings.mode == "watch":
            raise NeedsAttention(f'Juju {session.server_version} has no watchers; set mode to "auto" or "poll"')
        return "poll"

    def _feeds(self, choice: str) -> list[Feed]:
        client, fleet = self._client, self._fleet
        if choice == "poll":
            return self._model_feeds(lambda model, name: PollFeed(fleet, model, name, ApiStatus(client, model)))
        if choice == "all":
            feeds: list[Feed] = [WatchFeed(client, fleet, None, "models")]
        else:
            feeds = self._model_feeds(lambda model, name: WatchFeed(client, fleet, model, name))
        if interval := fleet.settings.status_interval:
            feeds.append(StatusFeed(client, fleet, interval))
        return feeds


async def _list_models(session: Login) -> list[ModelRef]:
    if session.is_superuser:
        listed = await session.connection.ask("Controller", "AllModels", _ModelList)
    else:
        listed = await session.connection.ask("ModelManager", "ListModels", _ModelList, {"tag": f"user-{session.user}"})
    models = [entry.model for entry in listed.user_models or ()]
    if not all(_UUID.fullmatch(model.uuid) for model in models):
        raise FeedError("the list of models holds a malformed UUID")
    return [model.ref(session.controller_uuid or None) for model in models]


@attrs.frozen
class JujuCommand:
    binary: str
    controller: KnownController
    data_directory: Path | None
    settings: FeedSettings

    async def run(self, sink: Sink, *arguments: str) -> tuple[bytes, str]:
        """Return the output of `juju ARGUMENTS --format=json`, and what it complained of while succeeding."""
        name, limit = f"`juju {arguments[0]}`", self.settings.idle_timeout
        output, errors, status = bytearray(), bytearray(), None
        with sink.resting(), trio.move_on_after(limit):
            status = await self._execute([*arguments, "--format=json", "--no-browser-login"], output, errors)
        complaint = " ".join(errors.decode(errors="replace").split())
        if status == 0:
            sink.alive()
            return bytes(output), complaint[-500:]
        if _NEEDS_LOGIN.search(complaint):
            raise NeedsAttention(f"{name} is not logged in; run `juju login -c {self.controller.name}`")
        outcome = f"took more than {format_duration(limit)} (idle_timeout)" if status is None else "failed"
        detail = complaint[-500:] or (status and f"exit status {status}")
        # Starting a process costs too much to do at the pace of a reconnect.
        raise FeedError(
            f"{name} {outcome}" + (f": {detail}" if detail else ""), retry_after=min(self.settings.poll_interval, 30)
        )

    async def _execute(self, arguments: list[str], output: bytearray, errors: bytearray) -> int:
        environment = {key: value for key, value in os.environ.items() if key not in ("JUJU_MODEL", "JUJU_CONTROLLER")}
        if self.data_directory is not None:
            environment["JUJU_DATA"] = str(self.data_directory)
        try:
            # With no input and, in a session of its own, no terminal, it has nowhere to ask for a password.
            process = await trio.lowlevel.open_process(
                [self.binary, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise NeedsAttention(f"cannot run {self.binary}: {error.strerror}; check juju_binary") from None
        assert process.stdout is not None and process.stderr is not None
        status = None
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(keep_tail, process.stderr, errors, _MAX_ERROR_SIZE)
                while data := await process.stdout.receive_some(_READ_SIZE):
                    output += data
                    if len(output) > self.settings.max_message_size:
                        limit = f"{self.settings.max_message_size:,} bytes"
                        raise NeedsAttention(f"`juju {arguments[0]}` wrote more than {limit}; raise max_message_size")
            return (status := await process.wait())
        finally:
            with trio.CancelScope(shield=True):
                if status is None:
                    signal_group(process, signal.SIGKILL)  # a snap runs the real command as a child
                    await process.wait()
                await process.stdout.aclose()
                await process.stderr.aclose()


class _CommandModel(Wire):
    name: Name
    model_uuid: Name
    life: str | None = None
    controller_uuid: str | None = None
    is_controller: bool | None = None

    def ref(self) -> ModelRef:
        owner, _, name = self.name.rpartition("/")
        return ModelRef(self.model_uuid, name, owner or None, self.life, self.controller_uuid, self.is_controller)


class _CommandModelList(Wire):
    models: list[_CommandModel] | None


@attrs.frozen
class _CommandStatus:
    command: JujuCommand
    model: ModelRef

    async def read(self, sink: Sink) -> bytes:
        # By UUID, since a name may pass to a new model between two listings.
        model = f"--model={self.command.controller.name}:{self.model.uuid}"
        return (await self.command.run(sink, "status", model, "--utc"))[0]

    async def idle(self, sink: Sink) -> None:
        await rest(sink)

    def close(self) -> None:
        pass


class CommandDiscovery(Discovery):
    def __init__(self, fleet: Fleet, command: JujuCommand, note: str | None) -> None:
        super().__init__(fleet)
        self._command = command
        self._note = note

    async def watch(self, sink: Sink) -> None:
        self._announced = None
        known = self._command.controller
        arguments = ["models", f"--controller={known.name}", *(["--all"] if known.is_superuser else [])]
        while True:
            output, complaint = await self._command.run(sink, *arguments)
            models = [model.ref() for model in decode_response("`juju models`", output, _CommandModelList).models or ()]
            kept = await self._left_out(sink, models) if complaint else []
            note = f"`juju models` left out {some_of(model.full_name for model in kept)}: {complaint}"
            self._set_models(sink, models + kept, note if kept else self._note)
            await self._report(sink, controller_put(None, known.uuid, name=known.name), "poll", self._feeds)
            with trio.move_on_after(self._fleet.settings.poll_interval):
                await rest(sink)

    async def _left_out(self, sink: Sink, listed: list[ModelRef]) -> list[ModelRef]:
        """The command skips a model that it can't describe, and still succeeds. Only status can say that it is gone."""
        uuids, kept = {model.uuid for model in listed}, []
        known = self._fleet.models.values() or self._inherited(sink)
        for model in [model for model in known if model.uuid not in uuids]:
            try:
                await _CommandStatus(self._command, model).read(sink)
            except FeedError as error:
                if _NO_SUCH_MODEL.search(str(error)):
                    continue
            kept.append(model)
        return kept

    def _inherited(self, sink: Sink) -> list[ModelRef]:
        """The models whose feeds a warm start or a reload has left."""
        feeds = attempt_of(sink).feed.source.feeds.values()
        names = {feed.scope: (feed.scope_name or feed.name).rpartition("/") for feed in feeds if feed.scope}
        return [ModelRef(uuid, name, owner or None) for uuid, (owner, _, name) in names.items()]

    def _feeds(self) -> Sequence[Feed]:
        return self._model_feeds(
            lambda model, name: PollFeed(self._fleet, model, name, _CommandStatus(self._command, model))
        )

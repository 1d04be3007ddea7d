"""Polling with the user's own `juju` command, for a controller whose API we can't reach or log in to."""

import logging
import os
import re
import signal
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import attrs
import trio

from cachewatch.base import FeedError, NeedsAttention, format_duration
from cachewatch.juju._joining import held_model
from cachewatch.juju.api import WAY_OUT, Client, KnownController, Name, Wire, decode_response
from cachewatch.juju.model import ModelRef
from cachewatch.pipeline import Feed, Sink, attempt_of
from cachewatch.tasks import keep_tail, signal_group

from ._departures import StillThereError
from ._details import ConfigReading
from ._discovery import ApiDiscovery, Discovery, controller_put
from ._models import FeedSettings, Fleet, PollFeed, rest

log = logging.getLogger("cachewatch")

_NEEDS_LOGIN = re.compile(
    r"enter password|discharge|login expired|not logged in|no credentials|juju login|macaroon"
    r"|invalid entity name or password|please visit|authorization",
    re.IGNORECASE,
)
_NO_SUCH_MODEL = re.compile(r"not found|unknown model|permission denied", re.IGNORECASE)
# What `juju status` says when the controller has turned its login to a model away.
_MIGRATED = re.compile(r'has been migrated to (another controller|controller "[^"]*")')
_DESTROYED = "has been removed from the controller"
_DENIED = "unauthorized access"
# Each `juju models` takes the lock on the user's files and rewrites models.yaml.
_POLLS_PER_LISTING = 12
_MAX_ERROR_SIZE = 16 * 1024
_READ_SIZE = 256 * 1024


class ModelAway(FeedError):
    """The controller itself has said that a model is destroyed, or out of our sight."""

    def __init__(self, reason: str, retry_after: float, *, destroyed: bool = False) -> None:
        super().__init__(reason, retry_after=retry_after)
        self.destroyed = destroyed


@attrs.frozen
class JujuCommand:
    binary: str
    controller: KnownController
    data_directory: Path | None
    settings: FeedSettings
    trouble: dict[str, FeedError] = attrs.field(factory=dict, init=False, eq=False)
    """By UUID, why a model's status fails. `ModelAway` stays: once models.yaml lacks it, any model is "not found"."""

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
        # Starting a process costs too much to do at the pace of a reconnect.
        pause = min(self.settings.poll_interval, 30)
        if arguments[0] == "status":
            self._check_model(complaint, pause)
        if _NEEDS_LOGIN.search(complaint):
            raise NeedsAttention(f"{name} is not logged in; run `juju login -c {self.controller.name}`")
        outcome = f"took more than {format_duration(limit)} (idle_timeout)" if status is None else "failed"
        detail = complaint[-500:] or (status and f"exit status {status}")
        raise FeedError(f"{name} {outcome}" + (f": {detail}" if detail else ""), retry_after=pause)

    def _check_model(self, complaint: str, pause: float) -> None:
        if migrated := _MIGRATED.search(complaint):
            raise ModelAway(f"the model {migrated[0]}", pause)
        if _DESTROYED in complaint:
            raise ModelAway(f"the model {_DESTROYED}", pause, destroyed=True)
        if _DENIED in complaint:
            advice = f"our access was revoked, or it is time to run `juju login -c {self.controller.name}`"
            raise ModelAway(f"the model refuses our login ({_DENIED}): {advice}", pause)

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
        trouble = self.command.trouble
        try:
            output, _ = await self.command.run(sink, "status", model, "--utc")
        except FeedError as error:
            if isinstance(error, ModelAway) or not isinstance(trouble.get(self.model.uuid), ModelAway):
                trouble[self.model.uuid] = error
            raise
        trouble.pop(self.model.uuid, None)
        return output

    async def read_config(self, sink: Sink, reading: ConfigReading) -> None:
        """It would take a process for each application."""

    async def idle(self, sink: Sink) -> None:
        await rest(sink)

    def close(self) -> None:
        pass


async def _probe(command: JujuCommand, sink: Sink, model: ModelRef) -> str | None:
    """Once `juju models` has dropped a model from the user's files, "not found" is only their word."""
    try:
        await _CommandStatus(command, model).read(sink)
    except FeedError as error:
        if isinstance(away := command.trouble[model.uuid], ModelAway):
            return None if away.destroyed else str(away)
        if not _NO_SUCH_MODEL.search(str(error)):
            raise
        last = held_model(attempt_of(sink).feed.source, model.uuid)
        if last is not None and (last.life in ("dying", "dead") or last.status.current == "destroying"):
            return None
        return "the juju command no longer lists it, and can't tell whether it was destroyed"
    raise StillThereError("its status can still be read")


class CommandDiscovery(Discovery):
    def __init__(self, fleet: Fleet, command: JujuCommand, note: str | None) -> None:
        super().__init__(fleet, partial(_probe, command))
        self._command = command
        self._note = note

    async def watch(self, sink: Sink) -> None:
        self._announced = None
        known = self._command.controller
        arguments = ["models", f"--controller={known.name}", *(["--all"] if known.is_superuser else [])]
        allowance = self._fleet.budget.allowance("models", None, self._fleet.settings.poll_interval)
        await self._note_user(sink, is_superuser=known.is_superuser)
        while True:
            with sink.resting():
                await allowance.wait()
            with allowance.spending():
                output, complaint = await self._command.run(sink, *arguments)
            models = [model.ref() for model in decode_response("`juju models`", output, _CommandModelList).models or ()]
            await self._take_list(sink, models, self._note, complaint)
            await self._report(sink, controller_put(None, known.uuid, name=known.name), "poll", self._feeds)
            await self._rest(sink)

    async def _rest(self, sink: Sink) -> None:
        """Until the next listing is due, or another model has begun to fail."""
        failing = set(self._command.trouble)
        for _ in range(_POLLS_PER_LISTING):
            with trio.move_on_after(self._fleet.settings.poll_interval):
                await rest(sink)
            if self._command.trouble.keys() - failing:
                return

    def _feeds(self) -> Sequence[Feed]:
        return self._model_feeds(
            lambda model, name: PollFeed(self._fleet, model, name, _CommandStatus(self._command, model))
        )


class TunnelDiscovery(Discovery):
    """For a controller inside Kubernetes: the API, or else the command. The first to work stays."""

    def __init__(self, fleet: Fleet, client: Client, command: JujuCommand) -> None:
        super().__init__(fleet, partial(_probe, command))
        self._client = client
        self._command = command
        self._chosen: Discovery | None = None

    async def watch(self, sink: Sink) -> None:
        self._chosen = self._chosen or await self._choose(sink)
        await self._chosen.watch(sink)

    async def _choose(self, sink: Sink) -> Discovery:
        try:
            with sink.resting():
                await self._client.check_reachable()
        except FeedError as error:
            reason = str(error).removesuffix(WAY_OUT)
        else:
            return ApiDiscovery(self._fleet, self._client)
        try:
            await self._command.run(sink, "models", f"--controller={self._command.controller.name}")
        except FeedError as error:
            raise FeedError(f"{reason}; {error}", retry_after=error.retry_after) from None
        note = f"{reason}, so the controller is polled with the juju command"
        log.warning("%s: %s", self._fleet.settings.source_name, note)
        return CommandDiscovery(self._fleet, self._command, note)

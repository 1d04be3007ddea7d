"""A live controller as a source, and the source for deltas that a program pushes."""

import itertools
import logging
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, Unpack

import attrs
import msgspec

from cachewatch import pipeline
from cachewatch.base import (
    Closed,
    ConfigError,
    Count,
    Delay,
    Duration,
    NotReady,
    PathLike,
    Program,
    Rule,
    Secret,
    Size,
    Text,
    Texts,
    check_at_most_one,
    check_path,
    check_size,
    checked,
    parse_duration,
)
from cachewatch.cache import Bad, Coverage, Op, Put, Remove, ShardSetting, parse_shard
from cachewatch.juju import api, model
from cachewatch.juju._joining import Joiner
from cachewatch.juju._kinds import make_kinds

from ._command import CommandDiscovery, JujuCommand, TunnelDiscovery
from ._discovery import ApiDiscovery, controller_put
from ._models import FeedSettings, Fleet

log = logging.getLogger("cachewatch")


def source_name(text: str) -> str:
    """The nearest valid name for a source."""
    return re.sub(r"[^A-Za-z0-9._@+-]+", "-", text).lstrip("._@+-")[:128] or "juju"


def _status_interval(value: object, setting: str = "status_interval") -> float | None:
    try:
        return None if value == "off" else parse_duration(value, setting)
    except ConfigError:
        raise ConfigError(setting, f'expected "off" or a duration such as "1m", got {value!r:.80}') from None


def _poll_share(value: object, setting: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ConfigError(setting, f"expected a number above 0, such as 0.25, got {value!r:.80}")


class Source(pipeline.Source):
    """A Juju controller, 2.9 or later: watched where it can be, and polled where it can't.

    Give `endpoints`, the CA certificate, `user` and a password; or `controller`, to take from the Juju client's files
    whichever of those is not given. Every setting is checked here, and a bad one raises `ConfigError`.

    Args:
        name: The source's name, in keys and in health.
        endpoints: The `HOST:PORT` of each node. The port is 17070 by default.
        controller: A controller in the Juju client's files.
        ca_cert: The controller's `ca-cert`, as PEM text.
        ca_cert_file: A file with the controller's `ca-cert`. Without a CA, the system's roots are trusted.
        user: The Juju user to log in as.
        password: That user's password.
        password_file: A file with the password, read at each login. Line ends are dropped, and spaces count.
        password_env: An environment variable with the password.
        mode: Whether to watch or to poll. `auto` watches where the controller can.
        models: Follow only these: UUIDs, or `[OWNER/]NAME` patterns such as `admin/shop-*`.
        poll_interval: The time between polls of a model, and between readings of the list of models.
        poll_concurrency: How many models are read, or logged in to, at once.
        poll_share: The most of the controller's time that all readings take together. Above 1, it is several cores.
        config_interval: The time between readings of config, constraints and users; 12 polls by default. With more
            models than that has seconds, one is read each second. A polled application is also read as soon as it is
            deployed or refreshed.
        watch_interval: The least time between two `Next` calls of a watcher, or 0. A change after a quiet spell arrives
            at once.
        status_interval: The time between readings of status beside a watcher, or `"off"`. They tell of leaders, lost
            agents and Pods.
        max_message_size: The largest answer to accept from the controller.
        via: `cli` polls with the `juju` command in place of the API. By default that is done if there is no password.
        juju_binary: The `juju` command.
        juju_data: Where the client's files are: by default `$JUJU_DATA`, else `$XDG_DATA_HOME/juju`, else
            `~/.local/share/juju`. Inside a snap, `~` is the real home directory.
        machine_metrics: Also serve `juju_machine_state`, a series for each provisioned machine.
        shard: Follow only this share of the models, such as `"2/4"`.

    Attributes:
        visible_models: The `OWNER/NAME` of each model in the last listing, followed or not.
    """

    @checked
    def __init__(
        self,
        name: str,
        *,
        endpoints: Texts | None = None,
        controller: Text | None = None,
        ca_cert: Secret | None = None,
        ca_cert_file: PathLike | None = None,
        user: Text | None = None,
        password: Secret | None = None,
        password_file: PathLike | None = None,
        password_env: Text | None = None,
        mode: Literal["auto", "watch", "poll"] = "auto",
        models: Texts | None = None,
        poll_interval: Duration = 5,
        poll_concurrency: Count = 8,
        poll_share: Annotated[float, Rule(check=_poll_share)] = 0.25,
        config_interval: Duration | None = None,
        watch_interval: Delay = 0.2,
        status_interval: Annotated[Duration, Rule(check=_status_interval)] = 60,
        max_message_size: Size = api.MAX_MESSAGE_SIZE,
        via: Literal["api", "cli"] | None = None,
        juju_binary: Program = "juju",
        juju_data: PathLike | None = None,
        machine_metrics: bool = False,
        shard: ShardSetting = None,
        **options: Unpack[pipeline.SourceOptions],
    ) -> None:
        super().__init__(name, **options)
        self.machine_metrics = machine_metrics
        self._feed_settings = settings = FeedSettings(
            source_name=name,
            mode=mode,
            patterns=None if models is None else tuple(models),
            poll_interval=parse_duration(poll_interval),
            poll_concurrency=poll_concurrency,
            poll_share=poll_share,
            config_interval=parse_duration(config_interval or 12 * parse_duration(poll_interval)),
            watch_interval=parse_duration(watch_interval, allow_zero=True),
            status_interval=_status_interval(status_interval),
            max_message_size=check_size(max_message_size),
            idle_timeout=self.idle_timeout,
            shard=parse_shard(shard),
        )
        left = ("controller",) if settings.shard and not settings.shard.takes("") else ()
        self.coverage = Coverage(
            scopes=settings.patterns,
            shard=settings.shard,
            left_to_first=left,
            on_request=settings.status_interval is not None,
        )
        check_at_most_one(ca_cert=ca_cert, ca_cert_file=ca_cert_file)
        check_at_most_one(password=password, password_file=password_file, password_env=password_env)
        directory = _optional_path(juju_data)
        known = None
        if controller or via == "cli":
            known = api.read_controller(controller, directory or api.data_directory())
        elif endpoints is None:
            raise ConfigError("endpoints", 'expected the addresses of the controller, or controller = "NAME"')
        api_only: dict[str, Any] = {"endpoints": None if endpoints is None else tuple(endpoints)}
        api_only |= {"ca_cert": ca_cert, "ca_cert_file": _optional_path(ca_cert_file), "user": user}
        api_only |= {"password": password, "password_file": _optional_path(password_file), "password_env": password_env}
        self._access = api.ControllerAccess(known=known, **api_only)
        self.__secret_variables__ = (password_env,) if password_env else ()
        # The command would pass over these without a word.
        given = [setting for setting, value in api_only.items() if value is not None]
        self._command, self._note, self._fallback = None, None, None
        may_choose = via is None and mode != "watch" and not given
        if known is not None and may_choose and not self._access.has_password:
            self._note = f'no password is stored for controller "{known.name}", so it is polled with the juju command'
        if known is not None and (via == "cli" or self._note):
            if given or mode == "watch":
                raise ConfigError(given[0] if given else "mode", 'it does not apply with via = "cli"')
            self._command = JujuCommand(_find_binary(juju_binary or "juju", self._note), known, directory, settings)
            self._identity = f"juju cli {known.uuid} {known.user} {settings.patterns}"
        else:
            place = sorted(self._access.dialer.place.endpoints)
            self._identity = f"juju api {known.uuid if known else place} {self._access.user} {settings.patterns}"
            self._access.password()
            if known and may_choose and known.place.proxy_config and (binary := _which(juju_binary or "juju")):
                self._fallback = JujuCommand(binary, known, directory, settings)
        overlaid = self._command is None and settings.status_interval is not None
        self.kinds = make_kinds(Joiner(overlaid=overlaid))
        self.visible_models: list[str] = []

    @classmethod
    @checked
    def from_client_files(cls, controller: Text | None = None, *, name: str | None = None, **settings: Any) -> Self:
        """Use a controller that the `juju` command knows. The source is named after it, unless `name` is given.

        By default it is the controller of `JUJU_MODEL` or `JUJU_CONTROLLER`, which must agree, or else the current one.
        """
        juju_data = settings.get("juju_data")
        directory = api.data_directory() if juju_data is None else check_path(juju_data, "juju_data")
        known = api.read_controller(controller, directory)
        return cls(source_name(known.name) if name is None else name, controller=known.name, **settings)

    def identity(self) -> str:
        return self._identity + (f" shard {self._feed_settings.shard}" if self._feed_settings.shard else "")

    def feeds(self) -> Sequence[pipeline.Feed]:
        fleet = Fleet(self._feed_settings, self.visible_models)
        if self._command is None:
            client = api.Client(self._access, self._feed_settings.max_message_size, self.idle_timeout)
            return [TunnelDiscovery(fleet, client, self._fallback) if self._fallback else ApiDiscovery(fleet, client)]
        if self._note:
            log.warning("%s: %s", self.name, self._note)
        return [CommandDiscovery(fleet, self._command, self._note)]


def _optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else check_path(path)


def _which(binary: PathLike) -> str | None:
    path = check_path(binary)
    return shutil.which(str(path if "/" in str(binary) else binary))


def _find_binary(binary: PathLike, fallback_note: str | None) -> str:
    if found := _which(binary):
        return found
    if fallback_note:
        raise ConfigError(
            "juju_binary", f'{fallback_note}, but "{binary}" was not found; install it, or set password_file'
        )
    raise ConfigError("juju_binary", f'there is no command "{binary}"')


# These travel with a batch, so that they take effect in its turn.
_SNAPSHOT_START = object()
_CONTROLLER = object()


@attrs.frozen
class _Removal:
    entity: model.ModelEntity


class PushSource(pipeline.PushSource):
    """Takes batches of deltas (`[kind, verb, entity]`, decoded or as JSON) and of entities such as `Unit`.

    Deltas give what a watcher's would. Entities are kept as they are given, so they may have the fields that only
    Juju's internal feed knows. Each call returns once it is applied.

    Args:
        name: The source's name, in keys and in health.
        controller_config: The config of the `Controller` entity.
    """

    def __init__(
        self,
        name: str,
        *,
        controller_config: Mapping[str, Any] | None = None,
        **options: Unpack[pipeline.SourceOptions],
    ) -> None:
        super().__init__(name, make_kinds(Joiner()), **options)
        self._kind_of = {kind.cls: kind for kind in self.kinds}
        self._translator = api.DeltaTranslator(model.ValuePool())
        self._config = None if controller_config is None else _checked_config(controller_config)
        self._has_snapshot = False

    async def snapshot(self, batch: Iterable[Any]) -> None:
        """Give the complete state of the models. The controller config goes in with it."""
        self._has_snapshot = True
        await super().snapshot(itertools.chain([_SNAPSHOT_START], batch))

    async def remove(self, *entities: model.ModelEntity) -> None:
        """Remove entities, as one batch. A model takes its children along."""
        await self.push([_Removal(entity) for entity in entities])

    async def set_controller_config(self, config: Mapping[str, Any]) -> None:
        """Replace the controller config. While a snapshot is due, it is kept for that one."""
        self._config = _checked_config(config)
        if self._has_snapshot:
            try:
                await self.push([_CONTROLLER])
            except (NotReady, Closed):
                return

    def translate(self, delta: Any) -> Op | list[Op]:
        if delta is _SNAPSHOT_START:
            self._translator.forget_removals()
        if delta is _SNAPSHOT_START or delta is _CONTROLLER:
            return [] if self._config is None else [controller_put(self._config)]
        if isinstance(delta, _Removal):
            return self._translate_entity(delta.entity, removed=True)
        if type(delta) in model.NAMING:
            completed = isinstance(delta, model.Branch) and delta.completed is not None
            return self._translate_entity(delta, removed=completed)
        if isinstance(delta, list | tuple):
            delta = msgspec.json.encode(delta)
        if isinstance(delta, str | bytes):
            return self._translator.translate(delta.encode() if isinstance(delta, str) else delta)
        return Bad(f"expected a delta or an entity of a model, got a {type(delta).__name__}")

    def identity(self) -> str:
        # Saved snapshots hold this text, so it can't follow the class to another module.
        return "cachewatch.juju._push.PushSource" if type(self) is PushSource else super().identity()

    def _translate_entity(self, entity: Any, *, removed: bool) -> Op:
        kind, name_field = model.NAMING[type(entity)]
        name, scope = str(getattr(entity, name_field)), str(entity.model_uuid)
        if removed:
            since = entity.status.since if isinstance(entity, model.Model) else None
            return self._translator.screen(Remove(kind, name, scope), since)
        try:
            # The round trip checks each field's type, and leaves nothing that the caller could still change.
            value = self._kind_of[type(entity)].decode(model.frozen_json(msgspec.to_builtins(entity)))
        except (TypeError, ValueError, RecursionError) as error:
            return Bad(model.reason_of(error), kind, name, scope)
        return self._translator.screen(Put(kind, name, value, scope))


def _checked_config(config: Mapping[str, Any]) -> model.Config:
    return model.frozen_config(msgspec.to_builtins(dict(config), str_keys=True))

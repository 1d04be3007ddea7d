"""The slow readings of what status does not tell: config and constraints, and who may use a model.

Whatever a reading fails to learn is unknown until the next one. It never fails a feed by itself.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import attrs
import msgspec
import trio

from cachewatch.cache import FrozenDict, Op, Patch, Put, Remove
from cachewatch.juju.api import ABSENT, Connection, Login, RpcError, Wire, decode_constraints
from cachewatch.juju.model import Model, ModelRef, ValuePool

T = TypeVar("T")
#: The kind and name of an entity; a model's name is left empty.
_Key = tuple[str, str]
_MODEL = ("model", "")
_MODELS_PER_CALL = 100


class _Setting(Wire):
    value: Any = None
    default: Any = None
    source: str = ""


class _User(Wire):
    user: str
    access: str


class _ModelInfo(Wire):
    uuid: str
    users: list[_User] | None = None


class _Answer(Wire):
    """For one entity."""

    error: Any = None
    config: dict[str, _Setting] | None = None
    constraints: msgspec.Raw = ABSENT
    result: _ModelInfo | None = None


class _Answers(Wire):
    results: tuple[_Answer, ...] = ()
    # CharmConfig alone spells it so.
    capitalised: tuple[_Answer, ...] = msgspec.field(default=(), name="Results")


async def _ask(connection: Connection, call: str, shape: type[T], params: Mapping[str, Any] | None = None) -> T:
    """An empty answer stands for a refusal, and for one that makes no sense."""
    facade, method = call.split(".")
    try:
        return msgspec.json.decode(await connection.call(facade, method, params), type=shape)
    except (RpcError, ValueError, RecursionError):
        return shape()


async def _ask_each(
    connection: Connection, call: str, names: list[str], params: Mapping[str, Any]
) -> dict[str, _Answer]:
    found = await _ask(connection, call, _Answers, params) if names else _Answers()
    answers = found.results or found.capitalised
    if len(answers) != len(names):
        return {}
    return {name: answer for name, answer in zip(names, answers, strict=True) if answer.error is None}


def _tags(kind: str, names: list[str]) -> dict[str, Any]:
    return {"entities": [{"tag": f"{kind}-{name}"} for name in names]}


class ConfigReading:
    """One reading of the config and constraints of a model and its applications, as a watcher would give them."""

    def __init__(self, pool: ValuePool, applications: list[str]) -> None:
        self.fields: dict[_Key, dict[str, Any]] = defaultdict(dict)
        self._pool = pool
        self._applications = applications

    async def read_unaudited(self, connection: Connection) -> None:
        """The calls that Juju's audit counts as read-only."""
        if (config := (await _ask(connection, "ModelConfig.ModelGet", _Answer)).config) is not None:
            self._keep_config(_MODEL, "config", {key: each.value for key, each in config.items()})
        names = self._applications
        answers = await _ask_each(connection, "Application.GetConstraints", names, _tags("application", names))
        for name, answer in answers.items():
            self._keep_constraints(("application", name), answer)

    async def read_audited(self, login: Login) -> None:
        """After either of these, Juju logs every call of the connection. So give them one of their own."""
        connection, names = login.connection, self._applications
        self._keep_constraints(_MODEL, await _ask(connection, "ModelConfig.GetModelConstraints", _Answer))
        branch = {"branch": "master"} if login.server_version.startswith(("2.", "3.")) else {}
        params = {"args": [{"application": name, **branch} for name in names]}
        for name, answer in (await _ask_each(connection, "Application.CharmConfig", names, params)).items():
            if answer.config is not None:
                key, options = ("application", name), answer.config.items()
                self._keep_config(key, "config", {option: it.value for option, it in options if it.source == "user"})
                self._keep_config(key, "charm_defaults", {option: it.default for option, it in options})

    def _keep_config(self, key: _Key, field: str, values: dict[str, Any]) -> None:
        with contextlib.suppress(ValueError, RecursionError):
            self.fields[key][field] = self._pool.config(msgspec.json.encode(values))

    def _keep_constraints(self, key: _Key, answer: _Answer) -> None:
        with contextlib.suppress(ValueError, RecursionError):
            self.fields[key]["constraints"] = self._pool.decoded(decode_constraints, answer.constraints)


class PolledDetails:
    """Adds the last reading to the model and applications that each poll finds."""

    def __init__(self, pool: ValuePool, with_users: Callable[[Model], Model]) -> None:
        self._pool = pool
        self._with_users = with_users
        self._fields: dict[_Key, dict[str, Any]] = {}
        self._charms_read: dict[str, str | None] = {}
        self._bare: dict[_Key, Put] = {}
        self._sent: dict[_Key, dict[str, Any]] = {}

    def note(self, ops: list[Op], *, complete: bool) -> list[Op]:
        """Take in a poll's changes. Return those that `changes` does not stand for."""
        if complete:
            self._bare, self._sent = {}, {}
        others = []
        for op in ops:
            if isinstance(op, Put) and op.kind in ("model", "application"):
                key = _MODEL if op.kind == "model" else (op.kind, op.name)
                self._bare[key] = op
                self._sent.pop(key, None)
                continue
            if isinstance(op, Remove) and op.kind == "application":
                self._charms_read.pop(op.name, None)
                for table in (self._bare, self._sent, self._fields):
                    table.pop((op.kind, op.name), None)
            others.append(op)
        return others

    @property
    def has_unread_charm(self) -> bool:
        """An application has been deployed or refreshed since the last reading."""
        return not self._charms().items() <= self._charms_read.items()

    def new_reading(self) -> ConfigReading:
        self._charms_read = self._charms()
        reading = ConfigReading(self._pool, [*self._charms_read])
        self._fields = reading.fields
        return reading

    def changes(self) -> list[Op]:
        ops: list[Op] = []
        for key, bare in self._bare.items():
            if self._sent.get(key) != (fields := self._fields.get(key, {})):
                self._sent[key] = fields
                value = attrs.evolve(bare.value, **fields)
                ops.append(Put(bare.kind, bare.name, self._with_users(value) if key == _MODEL else value, bare.scope))
        return ops

    def _charms(self) -> dict[str, str | None]:
        return {name: put.value.charm_url for (kind, name), put in self._bare.items() if kind == "application"}


class Users:
    """Who may use each model. Feeds `amend` the models that they report, and a reading patches those that are there."""

    def __init__(self) -> None:
        self._permissions: dict[str, FrozenDict[str, str] | None] = {}
        self._read_at: dict[str, float] = {}

    def amend(self, model: Model) -> Model:
        permissions = self._permissions.get(model.model_uuid, model.user_permissions)
        return model if permissions == model.user_permissions else attrs.evolve(model, user_permissions=permissions)

    def keep_only(self, uuids: Collection[str]) -> None:
        for uuid in self._read_at.keys() - uuids:
            del self._read_at[uuid], self._permissions[uuid]

    def due(self, models: Mapping[str, ModelRef], interval: float) -> list[ModelRef]:
        """Those that have waited longest, as many as one call should take."""
        waiting = sorted((self._read_at.get(uuid, -math.inf), uuid) for uuid in models)[:_MODELS_PER_CALL]
        return [models[uuid] for read_at, uuid in waiting if read_at <= trio.current_time() - interval]

    async def read(self, connection: Connection, models: list[ModelRef], timeout: float) -> list[Patch]:
        uuids, answers = [model.uuid for model in models], {}
        with trio.move_on_after(timeout):
            answers = await _ask_each(connection, "ModelManager.ModelInfo", uuids, _tags("model", uuids))
        for uuid in uuids:
            info = answers[uuid].result if uuid in answers else None
            users = info.users if info and info.uuid == uuid else None
            self._permissions[uuid] = FrozenDict({each.user: each.access for each in users}) if users else None
            self._read_at[uuid] = trio.current_time()
        return [Patch("model", model.name, self.amend, model.uuid) for model in models]

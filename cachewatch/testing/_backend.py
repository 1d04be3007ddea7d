"""What the fake controller answers on one connection, from its state and through its faults."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import msgspec
import trio

from cachewatch.juju.protocol import (
    Account,
    AllWatcher,
    Json,
    Method,
    Refusal,
    Release,
    Request,
    Session,
    denied,
    redirected,
    unimplemented,
    unknown_model,
    wrong_password,
)

from ._fullstatus import base_fields, full_status
from ._state import FakeWatcher, ModelState, State, timestamp

# Juju's own limit, to which it holds only agents.
_AGENTS_PING_TIMEOUT = 180
_OPTION_TYPES = {bool: "boolean", int: "int", float: "float"}
_TRUST = "Does this application have access to trusted credentials"


class Connection(Protocol):
    async def recv(self) -> str | bytes: ...

    async def send(self, message: bytes, /, *, text: bool) -> None: ...


class Settings(Protocol):
    """The attributes of `FakeJuju` that a test may assign while it runs."""

    uuid: str
    config: Json
    ping_timeout: float


class FakeBackend:
    def __init__(self, state: State, juju: Settings, model: str | None) -> None:
        self._state, self._juju, self._model_uuid = state, juju, model
        self._release = state.release
        self._user = ""
        self._number = len(state.calls_by_connection)
        state.calls_by_connection.append(0)
        self._redirect_info: Json = {}
        self._ping_deadline = trio.CancelScope()
        self.methods: dict[tuple[str, str], Method] = {
            ("Admin", "RedirectInfo"): self._redirect,
            ("Pinger", "Ping"): lambda _: self._ping(),
            ("Controller", "ControllerConfig"): lambda _: {"config": juju.config},
            ("Controller", "AllModels"): self._all_models,
            ("ModelManager", "ListModels"): self._list_models,
            ("ModelManager", "ModelInfo"): self._model_info,
            ("ModelConfig", "ModelGet"): lambda _: _model_config(self._readable()),
            ("ModelConfig", "GetModelConstraints"): lambda _: {"constraints": self._readable().entity["constraints"]},
            ("Application", "Get"): self._application,
            ("Application", "CharmConfig"): self._charm_config,
            ("Application", "GetConfig"): self._charm_config,
            ("Application", "GetConstraints"): self._constraints,
            ("Client", "FullStatus"): self._full_status,
        }

    async def serve(self, connection: Connection) -> None:
        try:
            with self._ping_deadline:
                session = Session(self, self._release, self._model_uuid)
                await session.run(connection.recv, lambda pieces: connection.send(b"".join(pieces), text=True))
        finally:
            self._state.activity.set()

    def received(self, request: Request) -> None:
        self._state.calls_by_connection[self._number] += 1
        self._state.count(request.request)

    async def admit(self, request: Request) -> None:
        await self._state.wait_out_stalls(request.request, self._model_uuid)
        if fault := self._state.strike("fail", request.request, self._model_uuid):
            self._redirect_info = fault.redirect_info
            raise fault.error

    async def await_news(self, watcher: AllWatcher[bytes]) -> None:
        self._state.activity.set()
        await watcher.wait()
        # A stall that began while the call was pending holds its answer too.
        await self._state.wait_out_stalls("Next", self._model_uuid)

    def log_in(self, user: str, password: str, macaroons: object) -> Account | None:
        state = self._state
        if password and state.passwords.get(user) != password:
            raise wrong_password()
        if not password and macaroons != [[{"identifier": state.cookies.get(user, "")}]]:
            return None
        self._user = user
        uuid = self._model_uuid
        if uuid in state.migrated and uuid not in state.models and user in state.migrated[uuid][0]:
            raise redirected(state.migrated[uuid][1])
        access = self._model_access() if self._model_uuid else ""
        self._ping()
        fault = state.strike("restrict", "Login", self._model_uuid)
        restriction = fault.error if fault else None
        return Account(user, user in state.superusers, access, self._juju.uuid, state.servers(), restriction)

    def watch(self) -> FakeWatcher:
        if not self._model_uuid:
            self._require_superuser()
        offers = not self._model_uuid or self._model_access() == "admin"
        return FakeWatcher(self._state, self._model_uuid, offers=offers)

    def _redirect(self, request: Request) -> Json:
        if not self._redirect_info:
            raise Refusal("not redirected")
        return self._redirect_info

    def _ping(self) -> Json:
        if self._juju.ping_timeout != _AGENTS_PING_TIMEOUT:
            self._ping_deadline.deadline = trio.current_time() + self._juju.ping_timeout
        return {}

    def _model(self) -> ModelState:
        """On the controller's own URL, that is its first model."""
        model = self._state.models.get(self._model_uuid or next(iter(self._state.models), ""))
        if model is None:
            raise unknown_model(self._model_uuid)
        return model

    def _model_access(self) -> str:
        access = self._state.access(self._user, self._model())
        if not access:
            raise denied()
        return access

    def _readable(self) -> ModelState:
        self._model_access()
        return self._model()

    def _require_superuser(self) -> None:
        if self._user not in self._state.superusers:
            raise denied()

    def _all_models(self, request: Request) -> Json:
        self._require_superuser()
        return self._models_of(self._user, qualified=request.version >= 13)

    def _list_models(self, request: Request) -> Json:
        tag = str(request.params.get("tag", ""))
        if not tag.startswith("user-"):
            raise Refusal(f'"{tag}" is not a valid user tag')
        if tag != f"user-{self._user}":
            self._require_superuser()
        return self._models_of(tag.removeprefix("user-"), qualified=request.version >= 11)

    def _models_of(self, user: str, *, qualified: bool) -> Json:
        visible = self._state.visible_to(user)
        listed = [{"model": _listing(model, qualified=qualified), "last-connection": None} for model in visible]
        return {"user-models": listed or None}

    def _model_info(self, request: Request) -> Json:
        def read(uuid: str) -> Json:
            model = self._state.models.get(uuid)
            if model is None and self._release.major >= 4 and self._user in self._state.superusers:
                raise Refusal("getting model read only information: model not found", "not found")
            if model is None or not (access := self._state.access(self._user, model)):
                raise denied()
            listed = _listing(model, qualified=request.version >= 11)
            return {"result": listed | _model_details(model, self._release, self._user, access)}

        return {"results": _each(request.tagged("model"), read)}

    def _application(self, request: Request) -> Json:
        return _application_settings(self._readable(), self._release, request.params.get("application", ""))

    def _charm_config(self, request: Request) -> Json:
        names = request.tagged("application")
        if request.request == "CharmConfig" and request.version > 8:
            names = [each.get("application", "") for each in request.params.get("args") or ()]
        # Juju's type for this answer has no JSON tag, hence the capital.
        return {"Results": _each(names, partial(_charm_options, self._readable()))}

    def _constraints(self, request: Request) -> Json:
        read = partial(_constraints_of, self._readable())
        return {"results": _each(request.tagged("application"), read)}

    def _full_status(self, request: Request) -> list[bytes]:
        if request.params.get("patterns"):
            raise unimplemented("the fake controller does not filter status by patterns")
        admin = self._model_access() == "admin"
        return full_status(self._model(), self._release, admin=admin, now=timestamp(self._state.clock()))


def _each(names: Iterable[str], read: Callable[[str], Json]) -> list[Json]:
    """The results of a bulk call, in which one item's failure is only that item's."""
    results = []
    for name in names:
        try:
            results.append(read(name))
        except Refusal as error:
            results.append({"error": {"message": error.message, "code": error.code}})
    return results


def _listing(model: ModelState, *, qualified: bool) -> Json:
    owner = {"qualifier": model.owner} if qualified else {"owner-tag": f"user-{model.owner}"}
    return {"name": model.name, "uuid": model.uuid, "type": model.type, **owner}


def _model_details(model: ModelState, release: Release, user: str, access: str) -> Json:
    """Only a model's admins see its other users, and its machines take write access."""
    info, status = model.entity, model.entity["status"]
    users = [
        {"model-tag": "", "user": name, "display-name": "", "last-connection": None, "access": granted}
        for name, granted in sorted(model.access.items())
        if access == "admin" or name == user
    ]
    machines = [
        {"id": name, "instance-id": machine["instance-id"], "status": machine["agent-status"]["current"]}
        for name, machine in (model.all("machine") if access != "read" else {}).items()
    ]
    feature = {"name": "juju", "description": "the version of Juju used by the model", "version": info["version"]}
    return {
        **{key: info[key] for key in ("life", "controller-uuid", "is-controller", "cloud-region")},
        "provider-type": "kubernetes" if model.type == "caas" else "lxd",
        "cloud-tag": f"cloud-{info['cloud']}",
        "status": {"status": status["current"], "info": status["message"], "since": status.get("since")},
        "users": users,
        "machines": machines or None,
        **({"secret-backends": None} if release.major > 2 else {}),
        **({"sla": info["sla"]} if release.major < 4 else {}),
        "agent-version": info["version"],
        "supported-features": [feature],
    }


def _model_config(model: ModelState) -> Json:
    config = model.entity.get("config", {})
    return {"config": {key: {"value": value, "source": "model"} for key, value in config.items()}}


def _charm_options(model: ModelState, name: str) -> Json:
    application = _application(model, name)
    charm = model.tables["charm"].get(application["charm-url"])
    defaults = msgspec.json.decode(charm[2]).get("config", {}) if charm else {}
    chosen = application.get("config") or {}
    return {"config": {key: _option(defaults.get(key), chosen.get(key)) for key in defaults | chosen}}


def _constraints_of(model: ModelState, name: str) -> Json:
    return {"constraints": _application(model, name)["constraints"]}


def _application_settings(model: ModelState, release: Release, name: str) -> Json:
    charm = _application(model, name)["charm-url"].partition(":")[2].rpartition("/")[2].rpartition("-")[0]
    return {
        "application": name,
        "charm": charm,
        **_charm_options(model, name),
        "application-config": {"trust": _option(False, None) | {"description": _TRUST, "type": "bool"}},
        **_constraints_of(model, name),
        **base_fields(model.bases[name], release, risk=release.major < 4),
        "channel": model.channels[name],
    }


def _application(model: ModelState, name: str) -> Json:
    if name not in model.tables["application"]:
        raise Refusal(f'application "{name}" not found', "not found")
    return msgspec.json.decode(model.tables["application"][name][2], type=Json)


def _option(default: Any, chosen: Any) -> Json:
    """Juju calls a value that equals the default `default`, even if a user has set it."""
    value = default if chosen is None else chosen
    source = "unset" if value is None else "default" if value == default else "user"
    known = {key: each for key, each in (("default", default), ("value", value)) if each is not None}
    return {"description": "", "source": source, "type": _OPTION_TYPES.get(type(value), "string"), **known}

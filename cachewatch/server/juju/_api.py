"""Opening a read-only controller: its certificate, its tokens, its metrics and its client files."""

import contextlib
import ssl
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

import attrs
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from cachewatch.base import CachewatchError, ConfigError, Count, NotReady, PathLike, Text, checked, read_small_file
from cachewatch.juju.protocol import Authority, Json, add_controller
from cachewatch.net import certificates_in
from cachewatch.pipeline import Engine
from cachewatch.reading import Reader, engine_of
from cachewatch.tasks import open_background

from .._settings import Credentials, Settings, TCPAddress, juju_address, listen
from ._backend import RELEASE, ServedController
from ._listener import JujuAcceptor
from ._source import ServedSource


class JujuAPI:
    """A running read-only controller.

    Attributes:
        endpoint: `HOST:PORT`, with the port really taken.
    """

    def __init__(self, controller: ServedController, endpoint: str) -> None:
        self._controller = controller
        self.endpoint = endpoint

    @property
    def ca_cert(self) -> str:
        """What clients should trust, in PEM form."""
        return self._controller.ca_cert()

    def details(self) -> Json:
        """What client files say of it. It lists no models while they aren't known: clients ask for those they lack."""
        source, known, name = self._controller.source, [], self._controller.source.name
        with source.engine.state.lock, contextlib.suppress(CachewatchError):
            name = source.find().name
            known = source.models()
        models = [
            {"uuid": m.model_uuid, "name": m.name, "owner": m.owner or "admin", "type": m.type or "iaas"} for m in known
        ]
        place = {"endpoint": self.endpoint, "ca_cert": self.ca_cert}
        return {"name": name, "uuid": self._controller.uuid, **place, "models": models}

    def write_client_files(self, directory: PathLike, *, password: str | None = None, user: str = "admin") -> None:
        """Add it to a `JUJU_DATA` directory, under the source's name. `password` is a token, if it needs one."""
        write_client_files(Path(directory), self.details(), password, user)


def write_client_files(directory: Path, details: Json, password: str | None, user: str) -> None:
    controller = {"uuid": details["uuid"], "api-endpoints": [details["endpoint"]], "ca-cert": details["ca_cert"]}
    controller |= {"cloud": "cachewatch", "agent-version": str(RELEASE)}
    account = {"user": user, "password": password or "unused", "last-known-access": "superuser"}
    listed = {f"{m['owner']}/{m['name']}": {"uuid": m["uuid"], "type": m["type"]} for m in details["models"]}
    own = [name for name in listed if name.rpartition("/")[2] != "controller"]
    models = {"models": listed, **({"current-model": own[0]} if len(own) == 1 else {})}
    try:
        add_controller(directory, details["name"], controller=controller, account=account, models=models)
    except OSError as error:
        raise ConfigError(str(directory), f"cannot write there: {error.strerror}") from error


@checked
def open_juju_api(
    cache: Reader,
    source: Text,
    *,
    listen: Text = "127.0.0.1:17070",
    state_dir: PathLike | None = None,
    token_file: PathLike | None = None,
    allow_anonymous: bool = False,
    tls_cert_file: PathLike | None = None,
    tls_key_file: PathLike | None = None,
    max_connections: Count = 1000,
) -> contextlib.AbstractAsyncContextManager[JujuAPI]:
    """Serve a Juju source as a read-only controller, for the length of an `async with` block.

    Without a certificate it makes one, which `state_dir` keeps. The other options are those of `open_server`.
    """
    settings = Settings(
        listen=None,
        token_file=token_file,
        allow_anonymous=allow_anonymous,
        tls_cert_file=tls_cert_file,
        tls_key_file=tls_key_file,
        max_connections=max_connections,
    )
    with engine_of(cache).state.lock, contextlib.suppress(NotReady):
        engine_of(cache).state.sources_named(source)
    return serve_juju_api(cache, source, listen, "listen", settings, None if state_dir is None else Path(state_dir))


@contextlib.asynccontextmanager
async def serve_juju_api(
    cache: Reader, source: str, address: str, setting: str, settings: Settings, state_dir: Path | None
) -> AsyncIterator[JujuAPI]:
    """`setting` is what errors call the address."""
    engine, wanted, credentials = engine_of(cache), juju_address(address, setting, settings), Credentials(settings)
    tls, ca_cert = _certificate(settings, credentials, state_dir)
    tokens = [each for each in (credentials.tokens, credentials.write_tokens) if each]

    def accepts(password: str) -> bool:
        return credentials.tokens is None or any(each.accepts(password) for each in tokens)

    # Not the upstream's, since Juju's client refuses two names for one UUID.
    own_uuid = str(uuid.uuid5(uuid.NAMESPACE_URL, f"cachewatch:{source}"))
    controller = ServedController(ServedSource(engine, source, settings.change_log_size), own_uuid, ca_cert, accepts)
    async with listen(wanted, setting) as (taken, listeners), open_background() as nursery:
        assert isinstance(taken, TCPAddress)
        acceptor = JujuAcceptor(controller, taken, tls, settings.max_connections, credentials.tokens is not None)
        await nursery.start(acceptor.run, listeners)
        with _measured(engine, controller):
            yield JujuAPI(controller, str(taken))


def _certificate(
    settings: Settings, credentials: Credentials, state_dir: Path | None
) -> tuple[Callable[[], ssl.SSLContext], Callable[[], str]]:
    """Ways to get the TLS context, and what clients should trust."""
    if credentials.certificate and (path := settings.tls_cert_file):
        return credentials.certificate.context, lambda: certificates_in(read_small_file(path, "tls_cert_file"))
    authority = Authority(state_dir and state_dir / "juju-api")
    return lambda: authority.context, lambda: authority.ca_cert


@attrs.frozen(eq=False)
class _Metrics:
    """Of all the controllers of one cache, since a metric may appear only once in a scrape."""

    controllers: list[ServedController] = attrs.Factory(list)

    def __call__(self) -> list[Metric]:
        prefix, by = "cachewatch_juju_api", ["source"]
        connections = GaugeMetricFamily(f"{prefix}_connections", "Clients of the read-only controller.", labels=by)
        watchers = GaugeMetricFamily(f"{prefix}_watchers", "Running watchers of the read-only controller.", labels=by)
        sent = CounterMetricFamily(f"{prefix}_sent_bytes", "Bytes that the read-only controller has sent.", labels=by)
        calls = CounterMetricFamily(f"{prefix}_calls", "Calls to the read-only controller.", labels=[*by, "method"])
        for controller in list(self.controllers):
            name = controller.source.name
            connections.add_metric([name], controller.connections)
            watchers.add_metric([name], sum(not each.error for each in list(controller.source.watchers)))
            sent.add_metric([name], controller.sent)
            for method, count in list(controller.calls.items()):
                calls.add_metric([name, method], count)
        return [connections, watchers, sent, calls]


@contextlib.contextmanager
def _measured(engine: Engine, controller: ServedController) -> Iterator[None]:
    metrics = next((each for each in engine.collectors if isinstance(each, _Metrics)), None)
    if metrics is None:
        engine.collectors.append(metrics := _Metrics())
    metrics.controllers.append(controller)
    try:
        yield
    finally:
        metrics.controllers.remove(controller)

"""Where the cluster is and who we are: from kubeconfig files, merged as kubectl merges them, or from the Pod."""

import base64
import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar
from urllib.parse import urlsplit

import attrs
import msgspec

from cachewatch.base import ConfigError, decode_text, load_yaml, printable, read_small_file, suggest
from cachewatch.net import HTTPClient, check_url, join_address

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
T = TypeVar("T")

_FLAGS = ("insecure-skip-tls-verify", "disable-compression", "provideClusterInfo")
#: kubectl reads YAML 1.1.
_BOOLEANS = dict.fromkeys(("y", "yes", "on"), True) | dict.fromkeys(("n", "no", "off"), False)


class Cluster(msgspec.Struct, rename="kebab"):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[dict[str, Any]] = []

    @property
    def is_tls(self) -> bool:
        return self.server.lower().startswith("https:")

    @property
    def is_local(self) -> bool:
        return urlsplit(self.server).hostname in ("localhost", "127.0.0.1", "::1")


class Variable(msgspec.Struct):
    name: str
    value: str = ""


class Plugin(msgspec.Struct, rename="camel"):
    command: str
    api_version: str = "client.authentication.k8s.io/v1"
    args: list[str] = []
    env: list[Variable] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: str = ""


class Provider(msgspec.Struct):
    name: str = ""
    config: dict[str, str] = {}


class User(msgspec.Struct, rename="kebab"):
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    username: str = ""
    password: str = ""
    plugin: Plugin | None = msgspec.field(default=None, name="exec")
    auth_provider: Provider | None = None
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}

    @property
    def has_credentials(self) -> bool:
        stored = (self.token, self.token_file, self.username, self.client_certificate, self.client_certificate_data)
        return any((*stored, self.plugin, self.auth_provider))

    def __repr__(self) -> str:
        return "User(...)"


class _Context(msgspec.Struct):
    cluster: str
    user: str = ""
    namespace: str = ""


@attrs.frozen
class ClusterAccess:
    """One context, with absolute paths. Its name is None inside a Pod."""

    context: str | None
    files: tuple[Path, ...]
    cluster: Cluster
    user: User
    namespace: str
    user_name: str = ""
    #: The file that defines the user, if any does.
    user_file: Path | None = None
    #: What stands in for the network, if the cluster is a fake.
    http: HTTPClient | None = None

    def reread(self) -> "ClusterAccess":
        """The same context as the files have it now, whichever has since been made the current one."""
        return self if self.context is None else _from_files(self.files, self.context)


@attrs.frozen
class InMemory(os.PathLike[str]):
    """Passes for a kubeconfig, and leads to a fake cluster in this process."""

    server: str
    namespace: str
    http: HTTPClient

    def __fspath__(self) -> str:
        return "<FakeKubernetes>"


def load_access(kubeconfig: Paths | None = None, context: str | None = None) -> ClusterAccess:
    """Read the given files, else those of $KUBECONFIG, else ~/.kube/config, else the Pod's service account."""
    if not isinstance(context, str | None):
        raise ConfigError("context", f"expected a name, got {context!r:.80}")
    if isinstance(kubeconfig, InMemory):
        return ClusterAccess(None, (), Cluster(kubeconfig.server), User(), kubeconfig.namespace, http=kubeconfig.http)
    if kubeconfig is not None:
        given: Sequence[Any] = kubeconfig if isinstance(kubeconfig, list | tuple) else [kubeconfig]
        if not given or not all(isinstance(path, str | os.PathLike) for path in given):
            raise ConfigError("kubeconfig", "expected a path, or a list of paths")
        return _from_files(map(_absolute, given), context)
    looked_at = list(filter(None, os.environ.get("KUBECONFIG", "").split(os.pathsep))) or ["~/.kube/config"]
    # Not Path.exists, which raises where a container's user may not look into its home.
    found = [path for path in map(_absolute, looked_at) if os.access(path, os.F_OK)]
    in_pod = os.environ.get("KUBERNETES_SERVICE_HOST") and not context
    if in_pod and not any(_parse(path).get("current-context") for path in found):
        return _in_cluster()
    if found:
        return _from_files(found, context)
    raise ConfigError("kubeconfig", f"found no {' or '.join(looked_at)}, nor a Pod's service account to use")


def read_text(path: str | Path, what: str) -> str:
    return read_small_file(Path(path), "kubeconfig", mebibytes=16, what=f"{what} {path}")


def read_pem(data: str, path: str, key: str) -> str:
    """The text that a `KEY-data` setting holds, or else that of the file that `KEY` names."""
    if not data:
        return read_text(path, key) if path else ""
    try:
        return decode_text(base64.b64decode("".join(data.split()), validate=True))
    except ValueError:
        raise ConfigError("kubeconfig", f"expected {key}-data to be base64 of a PEM file") from None


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path's own raises for a user without a home


def _in_cluster() -> ClusterAccess:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
    server = f"https://{join_address(host, port)}"
    cluster = Cluster(server, certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"))
    namespace = SERVICE_ACCOUNT / "namespace"
    name = read_text(namespace, "the namespace").strip() if namespace.exists() else "default"
    return ClusterAccess(None, (), cluster, User(token_file=str(SERVICE_ACCOUNT / "token")), name)


def _from_files(paths: Iterable[Path], context_name: str | None) -> ClusterAccess:
    documents = {path: _parse(path) for path in paths}
    current = (str(name) for document in documents.values() if (name := document.get("current-context")))
    if not (context_name := context_name or next(current, None)):
        files = " or ".join(map(str, documents))
        raise ConfigError("kubeconfig", f"there is no current-context in {files}; name a context")
    context, _ = _entry(documents, "context", context_name, _Context)
    cluster, home = _entry(documents, "cluster", context.cluster, Cluster)
    _anchor(cluster, home, "certificate_authority")
    if cluster.extensions:
        _type_extensions(cluster, home, context.cluster)
    user, user_file = User(), None
    # As in kubectl, a user that no file defines is anonymous.
    if any(_named(document, path, "user", context.user) for path, document in documents.items()):
        user, user_file = _entry(documents, "user", context.user, User)
        _prepare_user(user, user_file, f'{user_file}: user "{context.user}"')
    _complete_server(cluster, user, f'{home}: cluster "{context.cluster}"')
    namespace = context.namespace or "default"
    return ClusterAccess(context_name, tuple(documents), cluster, user, namespace, context.user, user_file)


def _prepare_user(user: User, home: Path, where: str) -> None:
    _anchor(user, home, "token_file", "client_certificate", "client_key")
    if user.plugin and os.sep in user.plugin.command:
        _anchor(user.plugin, home, "command")
    if user.auth_provider == Provider():
        user.auth_provider = None
    if user.auth_provider and user.auth_provider.name != "oidc":
        problem = f'kubectl too has no auth-provider "{printable(user.auth_provider.name)}"; use an exec plugin'
        raise ConfigError("kubeconfig", f"{where}: {problem}")
    if (user.as_uid or user.as_groups or user.as_user_extra) and not user.as_user:
        raise ConfigError("kubeconfig", f'{where}: as-uid, as-groups and as-user-extra need "as"')


def _type_extensions(cluster: Cluster, home: Path, name: str) -> None:
    """Extensions go to a plugin with no schema of ours, so their numbers and booleans must not stay text."""
    with contextlib.suppress(ValueError, LookupError):
        document = _tidy(load_yaml(read_text(home, "the file"), strict=True, first_only=True))
        cluster.extensions = _named(document, home, "cluster", name)[0]["extensions"]


def _named(document: dict[str, Any], path: Path, section: str, name: str) -> list[Any]:
    entries = document.get(f"{section}s", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ConfigError("kubeconfig", f"{path}: expected {section}s to be a list of entries with names")
    return [entry.get(section, {}) for entry in entries if str(entry.get("name", "")) == name]


def _entry(documents: dict[Path, dict[str, Any]], section: str, name: str, cls: type[T]) -> tuple[T, Path]:
    """An entry from the first file that has it. Others aren't checked: a fault in them is not ours to report."""
    known = []
    for path, document in documents.items():
        found = _named(document, path, section, name)
        known += [str(entry.get("name")) for entry in document.get(f"{section}s", [])]
        if len(found) > 1:
            raise ConfigError("kubeconfig", f'{path}: two {section}s are named "{name}"')
        try:
            if found:
                return msgspec.convert(found[0], cls, strict=False), path
        except msgspec.ValidationError as error:
            raise ConfigError("kubeconfig", f'{path}: {section} "{name}": {error}') from None
    problem = f'there is no {section} "{printable(name)}" in {" or ".join(map(str, documents))}{suggest(name, known)}'
    raise ConfigError("context" if section == "context" else "kubeconfig", problem)


def _anchor(entry: object, home: Path, *fields: str) -> None:
    for field in fields:
        if path := getattr(entry, field):
            setattr(entry, field, os.path.normpath(home.parent / path))


def _complete_server(cluster: Cluster, user: User, where: str) -> None:
    address = cluster.server.strip().partition("#")[0].partition("?")[0]
    cluster.server = address if "://" in address else f"http://{address}"
    try:
        check_url(cluster.server)
    except ValueError as error:
        raise ConfigError("kubeconfig", f"{where}: server: {error}") from None
    # kubectl takes a bare address for http:// even where the other settings then make no sense.
    trust = cluster.certificate_authority or cluster.certificate_authority_data or cluster.insecure_skip_tls_verify
    if "://" not in address and (trust or (user.has_credentials and not cluster.is_local)):
        cluster.server = f"https://{address}"


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path, "the file")
    try:
        document = parse_document(text)
    except ValueError as error:
        raise ConfigError("kubeconfig", f"{path}: {error}") from None
    if not isinstance(document, dict):
        raise ConfigError("kubeconfig", f"{path}: expected a mapping with clusters, users and contexts")
    return document


def parse_document(text: str) -> Any:
    """JSON, or the first document of YAML, as client-go reads both. Raises `ValueError`."""
    try:
        try:
            document = msgspec.json.decode(text)
        except msgspec.DecodeError:
            document = load_yaml(text, first_only=True)
        return _tidy({} if document is None else document)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _tidy(value: Any, key: str = "") -> Any:
    """Drop nulls, which kubectl writes for what is not set, and read its other words for true and false."""
    if isinstance(value, dict):
        return {key: _tidy(item, key) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_tidy(item) for item in value if item is not None]
    return _BOOLEANS.get(str(value).lower(), value) if key in _FLAGS else value

"""Where the cluster is and who we are: from kubeconfig files, merged as kubectl merges them, or from the Pod."""

import base64
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import attrs
import msgspec

from cachewatch.base import ConfigError, decode_text, load_yaml, printable, read_small_file, suggest
from cachewatch.net import check_url

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
T = TypeVar("T")


class Cluster(msgspec.Struct, rename="kebab"):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[dict[str, Any]] = []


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
    auth_provider: dict[str, Any] | None = None
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}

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

    def reread(self) -> "ClusterAccess":
        """The same context as the files have it now, whichever has since been made the current one."""
        return self if self.context is None else _from_files(self.files, self.context)


def load_access(kubeconfig: Paths | None = None, context: str | None = None) -> ClusterAccess:
    """Read the given files, else those of $KUBECONFIG, else ~/.kube/config, else the Pod's service account."""
    if not isinstance(context, str | None):
        raise ConfigError("context", f"expected a name, got {context!r:.80}")
    if kubeconfig is not None:
        given: Sequence[Any] = kubeconfig if isinstance(kubeconfig, list | tuple) else [kubeconfig]
        if not given or not all(isinstance(path, str | os.PathLike) for path in given):
            raise ConfigError("kubeconfig", "expected a path, or a list of paths")
        return _from_files(map(_absolute, given), context)
    looked_at = list(filter(None, os.environ.get("KUBECONFIG", "").split(os.pathsep))) or ["~/.kube/config"]
    # Not Path.exists, which raises where a container's user may not look into its home.
    if found := [path for path in map(_absolute, looked_at) if os.access(path, os.F_OK)]:
        return _from_files(found, context)
    if os.environ.get("KUBERNETES_SERVICE_HOST") and context is None:
        return _in_cluster()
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
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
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
    _check_addresses(cluster, f'{home}: cluster "{context.cluster}"')
    user = User()
    if context.user:
        user, home = _entry(documents, "user", context.user, User)
        _anchor(user, home, "token_file", "client_certificate", "client_key")
        if user.plugin and os.sep in user.plugin.command:
            _anchor(user.plugin, home, "command")
        if user.auth_provider:
            raise ConfigError("kubeconfig", f'{home}: user "{context.user}": replace auth-provider by an exec plugin')
    return ClusterAccess(context_name, tuple(documents), cluster, user, context.namespace or "default")


def _entry(documents: dict[Path, dict[str, Any]], section: str, name: str, cls: type[T]) -> tuple[T, Path]:
    """An entry from the first file that has it. Others aren't checked: a fault in them is not ours to report."""
    known = []
    for path, document in documents.items():
        entries = document.get(f"{section}s", [])
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise ConfigError("kubeconfig", f"{path}: expected {section}s to be a list of entries with names")
        known += [str(entry.get("name")) for entry in entries]
        found = [entry.get(section, {}) for entry in entries if str(entry.get("name")) == name]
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
            setattr(entry, field, str(home.parent / path))


def _check_addresses(cluster: Cluster, where: str) -> None:
    cluster.server = cluster.server.strip()
    if "://" not in cluster.server:
        cluster.server = f"https://{cluster.server}"
    try:
        check_url(cluster.server)
    except ValueError as error:
        raise ConfigError("kubeconfig", f"{where}: server: {error}") from None


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path, "the file")
    try:
        try:
            document = msgspec.json.decode(text)
        except msgspec.DecodeError:
            document = load_yaml(text)
        document = _without_nulls({} if document is None else document)
    except RecursionError:
        raise ConfigError("kubeconfig", f"{path} is nested too deeply") from None
    except ValueError as error:
        raise ConfigError("kubeconfig", f"{path}: {error}") from None
    if not isinstance(document, dict):
        raise ConfigError("kubeconfig", f"{path}: expected a mapping with clusters, users and contexts")
    return document


def _without_nulls(value: Any) -> Any:
    """kubectl writes `null` for what is not set."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

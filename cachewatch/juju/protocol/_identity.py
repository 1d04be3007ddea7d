"""How a client finds and trusts a controller: its certificates, and its entries in a `JUJU_DATA` directory."""

import json
import os
import ssl
import tempfile
from collections.abc import Sequence
from pathlib import Path

import trustme
import yaml

from cachewatch.base import ConfigError, read_small_file

from ._release import Json

_FILES = ("accounts.yaml", "models.yaml", "controllers.yaml")


class Authority:
    """A new CA, or the one that an earlier run left in `directory`."""

    def __init__(self, directory: Path | None) -> None:
        try:
            ca = trustme.CA() if directory is None else _kept_authority(directory)
        except (OSError, ValueError, TypeError) as error:
            raise ConfigError("state_dir", f"cannot use the CA in {directory}: {error}") from error
        self.ca_cert = ca.cert_pem.bytes().decode()
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # Juju's names. No address is among them, so a client that verifies the address fails as it would there.
        ca.issue_cert("juju-apiserver", "juju-mongodb", "anything").configure_cert(self.context)


def _kept_authority(directory: Path) -> trustme.CA:
    certificate, key = directory / "ca.pem", directory / "ca.key"
    if certificate.exists() and key.exists():
        return trustme.CA.from_pem(certificate.read_bytes(), key.read_bytes())
    ca = trustme.CA()
    write_private(key, ca.private_key_pem.bytes().decode())
    write_private(certificate, ca.cert_pem.bytes().decode())
    return ca


def write_private(path: Path, text: str) -> None:
    """The file is replaced whole, and only its owner may read it."""
    path = path.resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as beside:
        new = Path(beside, path.name)
        new.touch(0o600)
        new.write_text(text, encoding="utf-8")
        new.replace(path)


def add_controller(
    directory: Path,
    name: str,
    *,
    controller: Json,
    account: Json,
    models: Json,
    cookies: Sequence[Json] = (),
    switch: bool = False,
) -> None:
    """Write one controller's entries, and leave the others'. It becomes the current one with `switch`, or if none is.

    An entry of that name is replaced only if it has the same cloud, so a real controller's never is.
    """
    documents = {file: _read_document(directory / file) for file in _FILES}
    listing = documents["controllers.yaml"]
    known = _child(_child(listing, "controllers"), name)
    if known and getattr(_child(known, "cloud"), "value", None) != controller["cloud"]:
        raise ConfigError(os.fspath(directory), f'it already has a controller "{name}"; give another directory')
    if switch or not getattr(_child(listing, "current-controller"), "value", None):
        _set_child(listing, "current-controller", name)
    write_private(directory / "cookies" / f"{name}.json", json.dumps(cookies))
    for file, entry in zip(_FILES, (account, models, controller), strict=True):
        entries = _child(documents[file], "controllers")
        if not isinstance(entries, yaml.MappingNode):
            entries = _set_child(documents[file], "controllers", {})
        _set_child(entries, name, entry)
        write_private(directory / file, yaml.serialize(documents[file], allow_unicode=True))


def _read_document(path: Path) -> yaml.Node:
    """As nodes, since values would not come back as they were written: the password 0123 would become 83."""
    text = read_small_file(path, os.fspath(path.parent), mebibytes=16) if path.exists() else ""
    try:
        document: yaml.Node = yaml.compose(text, yaml.SafeLoader) or _node({})
    except (yaml.YAMLError, RecursionError):  # its message would quote a line, which may hold a password
        raise ConfigError(os.fspath(path), "it is not valid YAML") from None
    entries = _child(document, "controllers")
    is_empty = entries is None or entries.tag.endswith(":null")
    if not (isinstance(document, yaml.MappingNode) and (is_empty or isinstance(entries, yaml.MappingNode))):
        raise ConfigError(os.fspath(path), 'expected a mapping under "controllers"')
    return document


def _node(value: object) -> yaml.Node:
    return yaml.representer.SafeRepresenter().represent_data(value)


def _child(parent: yaml.Node | None, key: str) -> yaml.Node | None:
    pairs = parent.value if isinstance(parent, yaml.MappingNode) else ()
    return next((child for name, child in pairs if name.value == key), None)


def _set_child(parent: yaml.Node, key: str, value: object) -> yaml.Node:
    child = _node(value)
    parent.value = [*(pair for pair in parent.value if pair[0].value != key), (_node(key), child)]
    return child

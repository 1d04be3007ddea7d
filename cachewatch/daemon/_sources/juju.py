from collections.abc import Iterator, Sequence

from cachewatch import juju

from .._setting import Readers, Setting
from .._source_config import source_options


def _command(setting: Setting) -> str:
    """A bare name is looked up on PATH; a path is relative to the config file."""
    return str(setting.path()) if "/" in setting.text() else setting.text()


WATCHING_READERS: Readers = {
    "models": Setting.texts,
    "mode": Setting.text,
    "poll_interval": Setting.duration,
    "poll_concurrency": Setting.count,
    "status_interval": Setting.scalar,
    "max_message_size": Setting.scalar,
    "machine_metrics": Setting.boolean,
}
_CONNECTING_READERS: Readers = {
    "controller": Setting.text,
    "endpoints": Setting.texts,
    "ca_cert_file": Setting.file,
    "user": Setting.text,
    "password_file": Setting.file,
    "password_env": Setting.text,
    "via": Setting.text,
    "juju_binary": _command,
    "juju_data": Setting.path,
}


def build(name: str, setting: Setting) -> juju.Source:
    if (password := setting.table().get("password")) is not None:
        password.fail("a password does not belong in the config; use password_file or password_env")
    return juju.Source(name, **source_options(setting, {**_CONNECTING_READERS, **WATCHING_READERS}))


def from_flag(values: Sequence[str]) -> Iterator[tuple[str, dict[str, object]]]:
    for controller in values:
        yield controller, {"controller": controller}

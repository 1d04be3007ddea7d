"""The state directory, and the token for writing routes that the daemon keeps in it."""

import logging
import os
import secrets
from pathlib import Path

import attrs

from cachewatch.base import ConfigError
from cachewatch.server import Settings

from ._config import Config

log = logging.getLogger("cachewatch.daemon")

TOKEN_FILE_NAME = "token"


def default_state_dir() -> Path:
    """Where jobs and the token are kept if no state directory is set. The cache is never saved there."""
    base = os.environ.get("XDG_STATE_HOME", "")
    return Path(base if base.startswith("/") else os.path.expanduser("~/.local/state"), "cachewatch")  # noqa: PTH111


def make_state_dir(config: Config) -> None:
    if config.state_dir is not None:
        try:
            config.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError("state_dir", f"cannot create {config.state_dir}: {error.strerror}") from error


def with_write_token(config: Config) -> Settings:
    """The server's settings, with a token of our own making if there are writing routes and no token for them."""
    server = config.server
    writes = any(extension.has_writing_routes for extension in config.extensions)
    if not writes or server.token_file or server.write_token_file:
        return server
    path = (config.state_dir or default_state_dir()) / TOKEN_FILE_NAME
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if file.tell() == 0:
                file.write(secrets.token_urlsafe(32) + "\n")
    except OSError as error:
        if config.state_dir is None:
            log.warning("writing routes are closed, as %s can't be written (%s); set state_dir", path, error.strerror)
            return server
        raise ConfigError("state_dir", f"cannot write {path}: {error.strerror}") from error
    return attrs.evolve(server, write_token_file=path)

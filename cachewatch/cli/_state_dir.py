"""The state directory, and the token for writing routes that the daemon keeps in it."""

import os
import secrets

import attrs

from cachewatch.cache import ConfigError
from cachewatch.server._settings import Settings

from ._config import Config

TOKEN_FILE_NAME = "token"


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
    if not writes or server.token_file or server.write_token_file or config.state_dir is None:
        return server
    path = config.state_dir / TOKEN_FILE_NAME
    try:
        with open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if file.tell() == 0:
                file.write(secrets.token_urlsafe(32) + "\n")
    except OSError as error:
        raise ConfigError("state_dir", f"cannot write {path}: {error.strerror}") from error
    return attrs.evolve(server, write_token_file=path)

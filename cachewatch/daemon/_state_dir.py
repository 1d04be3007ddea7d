"""The state directory, and the token for writing routes that the daemon keeps in it."""

import hashlib
import logging
import os
import secrets
from pathlib import Path

from cachewatch.base import ConfigError

log = logging.getLogger("cachewatch.daemon")

TOKEN_FILE_NAME = "token"
STORE_FILE_NAME = "store.db"


def default_state_dir() -> Path:
    """Where jobs, history and the token are kept if no state directory is set. The cache is never saved there."""
    base = os.environ.get("XDG_STATE_HOME", "")
    return Path(base if base.startswith("/") else os.path.expanduser("~/.local/state"), "cachewatch")  # noqa: PTH111


def default_path(name: str, owner: bytes, suffix: str = "") -> Path:
    """A place in the default state directory that is the `owner`'s alone."""
    return default_state_dir() / f"{name[:50]}-{hashlib.sha256(owner).hexdigest()[:12]}{suffix}"


def make_state_dir(state_dir: Path) -> None:
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError("state_dir", f"cannot create {state_dir}: {error.strerror}") from error


def make_write_token(state_dir: Path | None) -> Path | None:
    """The file of a token of our own making, which lasts. None if there is no place for it."""
    path = (state_dir or default_state_dir()) / TOKEN_FILE_NAME
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if file.tell() == 0:
                file.write(secrets.token_urlsafe(32) + "\n")
    except OSError as error:
        if state_dir is None:
            log.warning("writing routes are closed, as %s can't be written (%s); set state_dir", path, error.strerror)
            return None
        raise ConfigError("state_dir", f"cannot write {path}: {error.strerror}") from error
    return path

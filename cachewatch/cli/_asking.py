"""Talking to the daemon, and printing what it says."""

import os
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from cachewatch.daemon import TOKEN_FILE_NAME, default_state_dir
from cachewatch.server import is_loopback

from ._client import DaemonClient, Refused
from ._errors import CommandError
from ._options import Form
from ._server_flags import ServerFlags
from ._terminal import Line, Output, json_text, run_command, yaml_text


def ask(daemon: ServerFlags, work: Callable[[DaemonClient], Awaitable[object]], *, is_verdict: bool = False) -> None:
    async def command() -> None:
        try:
            async with DaemonClient(daemon) as client:
                await client.greet()
                await work(client)
        except Refused as error:
            if error.status == 404 and str(error).startswith("no route"):
                raise CommandError("this daemon has no jobs: its config has no [actions], [pools] or plugins") from None
            if error.status == 401:
                raise CommandError(f"{error}, or name its --state-dir", error.exit_code) from None
            raise

    run_command(command, is_verdict=is_verdict)


def as_writer(daemon: ServerFlags, state_dir: str | None) -> ServerFlags:
    """Without a token from the user, take the one that the daemon made. Unasked, it never leaves this machine."""
    client = DaemonClient(daemon)
    if client.token is not None:
        return daemon
    if state_dir is not None:
        return daemon._replace(token_file=str(Path(state_dir).expanduser() / TOKEN_FILE_NAME))
    path = default_state_dir() / TOKEN_FILE_NAME
    is_local = client.url.startswith("unix:") or is_loopback(urlsplit(client.url).hostname or "")
    return daemon._replace(token_file=str(path)) if is_local and os.access(path, os.R_OK) else daemon


def segment(text: str) -> str:
    """Text as one part of a URL's path."""
    if not text.strip("."):
        raise CommandError(f"expected a name, got {text!r}")
    return quote(text, safe="", errors="replace")


def show(form: Form, data: Any, lines: Callable[[], Iterable[Line]]) -> None:
    if form is Form.TABLE:
        Output().print(lines())
    else:
        Output().write((json_text(data, indent=2) if form is Form.JSON else yaml_text(data)).rstrip("\n") + "\n")

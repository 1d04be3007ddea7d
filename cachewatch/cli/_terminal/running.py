"""Runs a command's coroutine, and ends it quietly on a signal or when its reader has gone."""

import io
import select
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable

import trio
import typer

from cachewatch.daemon import set_up_logging
from cachewatch.tasks import open_background

from .output import discard

_PIPE_CHECK_INTERVAL = 0.25


def run_command(command: Callable[[], Awaitable[object]], *, endless: bool = False, is_verdict: bool = False) -> None:
    """A signal exits as a shell reports it (130 for Ctrl-C), and a closed pipe with 0.

    An `endless` command may print nothing for hours, so it ends with its reader and not at its next write. One whose
    exit code `is_verdict` does not succeed by a closed pipe.
    """
    set_up_logging("error")  # commands report failing feeds in their own words
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    code = 0
    try:
        if number := trio.run(_run, command, endless):
            code = 128 + number
    except* BrokenPipeError:
        code = 128 + signal.SIGPIPE if is_verdict else 0
        discard(sys.stdout)
        discard(sys.stderr)
    if code:
        raise typer.Exit(code)


async def _run(command: Callable[[], Awaitable[object]], endless: bool) -> int | None:
    """Give the number of the signal that ended the command, if one did."""
    received = None

    async def cancel_on_signal(signals: AsyncIterator[int]) -> None:
        nonlocal received
        received = await anext(signals)
        running.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals, trio.CancelScope() as running:
        async with open_background() as nursery:
            nursery.start_soon(cancel_on_signal, signals)
            if endless:
                nursery.start_soon(_fail_once_unread)
            await command()
    return received


async def _fail_once_unread() -> None:
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR | select.POLLHUP)
    while not any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0)):  # noqa: ASYNC110
        await trio.sleep(_PIPE_CHECK_INTERVAL)
    raise BrokenPipeError

"""`cachewatch record`: the watch stream, written to a file."""

import contextlib
import functools
import math
import signal
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import attrs
import click
import trio

from cachewatch.cache import Query
from cachewatch.juju import Model
from cachewatch.replication import Publisher
from cachewatch.tasks import open_background

from .._errors import BadUsage, CommandError
from .._flags import PATH, duration_flag
from .._local import open_synced
from .._selector import Selector, complete_kind, expr_flag, model_flag, namespace_flag, select, source_flag
from .._target import Target, target_flags
from .._terminal import ProgressDisplay, note, printable_json, run_command

_STANDARD_OUTPUT = "-"
_HEARTBEAT = 10
_SYNCED = b'{"type":"synced"'


@click.command()
@click.argument("path", metavar="FILE", type=PATH, help="Where to write it; - is standard output.")
@click.option(
    "--kind", "kinds", metavar="KIND", multiple=True, shell_complete=complete_kind, help="Only these. Repeatable."
)
@model_flag()
@namespace_flag
@expr_flag
@source_flag
@duration_flag("--duration", None, "Stop after this long; 0 records the current state alone.")
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@target_flags
def record(
    path: str, kinds: Sequence[str], duration: float | None, force: bool, target: Target, **filters: Any
) -> None:
    """Write the state and its changes to a file that --file replays.

    Config values and Secrets are redacted. Names, addresses and status messages are not.

    A recording is replayed from a file, not from standard input. Its sources keep their names; those of a second one
    get the prefix "recording-2.". Unreadable lines are skipped, and named in the feed's warning.

    \b
    Examples:
      cachewatch record shop.jsonl -m shop --duration 5m
      cachewatch status shop --file shop.jsonl
      cachewatch watch units --file shop.jsonl
    """
    selector = select(",".join(kinds) if kinds else None, **filters)
    # Models give the scopes their names, so an expression drops them only if they were asked for.
    spares = (Model,) if {"model", "models"}.isdisjoint(selector.kinds) else ()
    if selector.needs_models:
        selector = attrs.evolve(selector, kinds=(*selector.kinds, "model"))
    tests = [attrs.evolve(test, spares=spares) for test in selector.query().expr]
    query = Query(selector.kinds, selector.source, selector.scope, expr=tests)
    if path != _STANDARD_OUTPUT and not force and Path(path).is_file():
        raise BadUsage(f"{path} exists; give --force to replace it")
    length = math.inf if duration is None else duration
    run_command(functools.partial(_record, target, selector, query, path, length), endless=path == _STANDARD_OUTPUT)


async def _record(target: Target, selector: Selector, query: Query, path: str, duration: float) -> None:
    """`duration` counts from the end of the snapshot."""
    async with target.open(selector) as origin, open_synced(origin, selector) as local:
        if selector.model and not local.has_model(selector.model):
            raise BadUsage(await local.no_such_model(selector.model))
        publisher = Publisher(local.engine)
        stream = publisher.open(query, heartbeat=_HEARTBEAT)
        with _open_tape(path, duration) as tape:
            progress = ProgressDisplay(
                f"Recording to {path}; Ctrl-C stops", quiet=path == _STANDARD_OUTPUT or not sys.stderr.isatty()
            )

            async def send(data: bytes) -> None:
                tape.write(data)
                progress.details = [tape.describe(), *(f"STALE: {doubt}" for doubt in local.described_doubts(selector))]
                await trio.lowlevel.checkpoint()

            # From here on a signal is the proper end, and no interruption.
            with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals, tape.running:
                async with progress.shown(), open_background() as nursery:
                    nursery.start_soon(publisher.run)
                    nursery.start_soon(tape.stop_on, signals)
                    await publisher.serve(stream, send)
                    raise CommandError("the selection has become ambiguous, or its source has gone")
        if not tape.has_snapshot:
            raise CommandError("stopped before the first snapshot was written, so the recording can't be replayed")
        if path != _STANDARD_OUTPUT:
            note(f"recorded {tape.describe()}; replay it with --file {path}")


@attrs.define
class _Tape:
    _file: BinaryIO
    _duration: float
    _lines: int = 0
    _size: int = 0
    has_snapshot: bool = False
    running: trio.CancelScope = attrs.Factory(trio.CancelScope)

    def write(self, data: bytes) -> None:
        """Whole lines, at once: a recorder that is killed leaves a file that replays."""
        data = printable_json(data.decode()).encode()
        self._file.write(data)
        self._file.flush()
        self._lines, self._size = self._lines + data.count(b"\n"), self._size + len(data)
        if not self.has_snapshot and (data.startswith(_SYNCED) or b"\n" + _SYNCED in data):
            self.has_snapshot = True
            self.running.deadline = trio.current_time() + self._duration

    async def stop_on(self, signals: AsyncIterator[int]) -> None:
        await anext(signals)
        self.running.cancel()

    def describe(self) -> str:
        size = f"{self._size / 1e6:.1f} MB" if self._size >= 1e6 else f"{self._size / 1e3:.0f} kB"
        return f"{self._lines:,} lines, {size}"


@contextlib.contextmanager
def _open_tape(path: str, duration: float) -> Iterator[_Tape]:
    try:
        with contextlib.nullcontext(sys.stdout.buffer) if path == _STANDARD_OUTPUT else Path(path).open("wb") as file:
            yield _Tape(file, duration)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error

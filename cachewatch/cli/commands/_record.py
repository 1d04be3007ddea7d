"""`cachewatch record`: the watch stream, written to a file."""

import contextlib
import signal
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import BinaryIO

import attrs
import trio

from cachewatch.replication import Publisher
from cachewatch.tasks import open_background

from .._errors import CommandError, ExitCode
from .._local import open_synced
from .._selector import Selector
from .._target import Target
from .._terminal import Progress, note, printable_json

STANDARD_OUTPUT = "-"

_HEARTBEAT = 10
_SYNCED = b'{"type":"synced"'


async def record_stream(target: Target, selector: Selector, path: str, *, duration: float, overwrite: bool) -> None:
    """`duration` counts from the end of the snapshot."""
    if path != STANDARD_OUTPUT and not overwrite and await trio.Path(path).is_file():
        raise CommandError(f"{path} exists; give --force to replace it", ExitCode.BAD_USAGE)
    if selector.kinds and (selector.model or selector.names_juju_kind):
        selector = attrs.evolve(selector, kinds=(*selector.kinds, "model"))  # they give the scopes their names
    async with target.open(selector) as reading, open_synced(reading, selector) as local:
        if selector.model and not local.has_model(selector.model):
            raise CommandError(await local.no_such_model(selector.model), ExitCode.BAD_USAGE)
        publisher = Publisher(local.engine)
        stream = publisher.open(selector.query(), heartbeat=_HEARTBEAT)
        with _open_tape(path, duration) as tape:
            progress = Progress(
                f"Recording to {path}; Ctrl-C stops", quiet=path == STANDARD_OUTPUT or not sys.stderr.isatty()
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
        if path != STANDARD_OUTPUT:
            note(f"recorded {tape.describe()}; replay it with --file {path}")


class _Tape:
    def __init__(self, file: BinaryIO, duration: float) -> None:
        self._file = file
        self._duration = duration
        self._lines = self._size = 0
        self.has_snapshot = False
        self.running = trio.CancelScope()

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
        with contextlib.nullcontext(sys.stdout.buffer) if path == STANDARD_OUTPUT else Path(path).open("wb") as file:
            tape = _Tape(file, duration)
            yield tape
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error

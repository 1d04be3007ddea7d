"""Saved `kubectl get` output as a source: a file, or a directory of them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Unpack

import trio

from cachewatch import pipeline
from cachewatch.base import ConfigError, FeedError, some_of
from cachewatch.cache import Coverage
from cachewatch.pipeline import Input, Signature, Sink, attempt_of, cannot_read, signature_of, until_changed

from ._saved import Saved
from .api import MAX_ANSWER_SIZE

_TOO_LARGE = f"it is over the limit of {MAX_ANSWER_SIZE:,} bytes"
_NO_KINDS = "the file holds an empty List, which doesn't say what kind was asked for"


class FileSource(pipeline.Source):
    """`files` lists those that `path` stands for. With `follow`, any change to them is a new snapshot."""

    warm_start = False

    def __init__(
        self,
        path: Path,
        files: Callable[[Path], list[Path]],
        *,
        name: str,
        follow: bool = False,
        **options: Unpack[pipeline.SourceOptions],
    ) -> None:
        options.setdefault("idle_timeout", math.inf)
        super().__init__(name, **options)
        self._path, self._files, self._follow = path, files, follow
        self._read_as: dict[Path, Signature | None] | None = None

    def identity(self) -> str:
        return f"kubernetes file {self._path}"

    async def watch(self, sink: Sink) -> None:
        while True:
            if self._read_as is not None:  # even after a failure: the same bytes would fail in the same way
                await until_changed(sink, self._look, self._read_as)
            self._read_as = await trio.to_thread.run_sync(self._look)
            try:
                await _send(sink, await trio.to_thread.run_sync(self._read), growing=self._follow)
            except (OSError, ValueError) as error:
                raise FeedError(cannot_read(self._path, error)) from None
            if not self._follow:
                await trio.sleep_forever()

    def _look(self) -> dict[Path, Signature | None]:
        return {file: signature_of(file) for file in self._files(self._path)}

    def _read(self) -> Saved:
        saved, files = Saved(), self._files(self._path)
        for file in files:
            try:
                if file.stat().st_size > MAX_ANSWER_SIZE:
                    raise ValueError(_TOO_LARGE)
                saved.add(file.read_bytes())
            except (OSError, ValueError) as error:
                if file == self._path:
                    raise
                saved.problems.append(cannot_read(file.relative_to(self._path), error))
        if len(saved.problems) == len(files):
            raise ValueError(some_of(saved.problems, 3) or "the directory holds no files")
        return saved


async def read_pipe(sink: Sink, source: Input) -> None:
    """Send all that it holds, once it has ended. Raises `ValueError` and `OSError`."""
    saved, data = Saved(), bytearray()
    while piece := await source.read():
        data += piece
        if len(data) > MAX_ANSWER_SIZE:
            raise ValueError(_TOO_LARGE)
    await trio.to_thread.run_sync(saved.add, bytes(data))
    await _send(sink, saved, growing=False)


async def _send(sink: Sink, saved: Saved, *, growing: bool) -> None:
    try:
        kinds, ops = await trio.to_thread.run_sync(saved.read)
    except ConfigError as error:
        raise ValueError(f"an object has an impossible apiVersion or kind: {error.problem}") from None
    await sink.cover(Coverage(scopes=(), growing=growing))
    await attempt_of(sink).sighted([], kinds)
    sink.warn(some_of(saved.problems, 3) or (None if kinds else _NO_KINDS))
    await sink.snapshot(ops)

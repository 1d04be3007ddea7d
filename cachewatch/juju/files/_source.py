"""Saved deltas and statuses as a source: a file, a directory of them, or standard input."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import trio

from cachewatch import pipeline
from cachewatch.base import ConfigError, FeedError, PathLike, check_path, checked, some_of
from cachewatch.cache import Bad, Coverage, Op, Put
from cachewatch.juju._joining import Joiner
from cachewatch.juju._kinds import make_kinds
from cachewatch.juju.feeds import rest, source_name
from cachewatch.juju.model import ValuePool
from cachewatch.pipeline import TICK, Feed, Input, Signature, Sink, cannot_read, signature_of, until_changed

from ._formats import SNIFF_SIZE, FileReader, Format, Transcoder, sniff

_SAMPLE_SIZE = 4096
_DOCUMENTS = (".json", ".yaml", ".yml")
_NOT_DATA = (".md", ".rst", ".bak", ".orig", ".tmp", ".part", ".swp", "~")


class FileSource(pipeline.Source):
    """Reads deltas, `FullStatus` replies or `juju status` output in JSON or YAML, told apart by content.

    Deltas may be a `Next` reply, an array, or JSON lines of either or of single deltas. UTF-8 with or without a byte
    order mark, UTF-16, CRLF, colour codes, and prompts or warnings around the data are all accepted.

    Args:
        path: A file, `-` for standard input, or a directory with a file for each model. Hidden files, READMEs, `.md`
            files and backups are left out. A file there that can't be read is named in the feed's `warning`, and keeps
            what it held before.
        name: The source's name, in keys and in health.
        follow: Take appended deltas as changes, and a replaced or rewritten file as a new snapshot. A pipe's snapshot
            ends when it first pauses for 250 ms.
    """

    @checked
    def __init__(
        self,
        path: PathLike,
        *,
        name: str | None = None,
        follow: bool = False,
        **options: Unpack[pipeline.SourceOptions],
    ) -> None:
        self._path = None if path == "-" else check_path(path)
        options.setdefault("idle_timeout", math.inf)
        default_name = "stdin" if self._path is None else source_name(self._path.stem)
        super().__init__(default_name if name is None else name, **options)
        self._follow = follow
        self.kinds = make_kinds(Joiner())
        self.coverage = Coverage(scopes=(), growing=follow)
        if self._path is not None:
            _check_path(self._path, follow)

    def identity(self) -> str:
        return f"juju file {self._path or '-'}"

    def feeds(self) -> Sequence[Feed]:
        if self._path is not None and self._path.is_dir():
            return [_DirectoryFeed(self._path, self._follow)]
        if self._path is not None and self._path.is_file():
            return [_FileFeed(self._path, self._follow)]
        return [PipeFeed(self._path, self._follow)]


def _check_path(path: Path, follow: bool) -> None:
    """Refuse at once what a glance shows to be hopeless."""
    try:
        path.stat()
        if path.is_dir():
            if not _list_directory(path) and not follow:
                raise ValueError("the directory holds no files")
        elif path.is_file():
            with path.open("rb") as file:
                start = file.read(2 * SNIFF_SIZE)
            # No lines are valid JSON lines, but an empty document is what a failed `juju status > FILE` leaves.
            if not follow and sniff(Transcoder(start).convert(start))[0] is Format.EMPTY and path.suffix in _DOCUMENTS:
                raise ValueError("it is empty")
    except (OSError, ValueError) as error:
        raise ConfigError("path", cannot_read(path, error)) from None


def _list_directory(path: Path) -> dict[str, Signature | None]:
    return {
        file.name: signature_of(file)
        for file in sorted(path.iterdir())
        if not file.name.lower().startswith((".", "readme")) and not file.name.endswith(_NOT_DATA) and file.is_file()
    }


class _FileFeed(Feed):
    name = "file"

    def __init__(self, path: Path, follow: bool) -> None:
        self._path = path
        self._follow = follow
        self._reader = FileReader(ValuePool())
        self._held_status = False
        self._failed_at: tuple[Signature | None] | None = None

    async def watch(self, sink: Sink) -> None:
        if self._failed_at is not None:
            # The same bytes would fail in the same way.
            await until_changed(sink, lambda: signature_of(self._path), self._failed_at[0])
        while True:
            self._failed_at = (seen := signature_of(self._path),)
            try:
                with Input(self._path) as source:
                    await self._read(sink, source, seen)
            except (OSError, ValueError) as error:
                raise FeedError(cannot_read(self._path, error)) from None

    async def _read(self, sink: Sink, source: Input, seen: Signature | None) -> None:
        """Return when the file has been replaced."""
        await sink.begin_snapshot()
        await self._reader.read_state(source, sink.send, patience=TICK if self._follow else None)
        found = self._reader.format
        if found is Format.EMPTY and self._held_status:
            raise ValueError("it is empty")  # as while `juju status > FILE` runs, or after it has failed
        self._held_status = found in (Format.JSON, Format.YAML)
        sink.warn("the file is empty" if found is Format.EMPTY else None)
        await sink.end_snapshot()
        if not self._follow:
            await rest(sink)
        if found is Format.DELTAS:
            seen = await self._take_appended(sink, source, seen)
        await until_changed(sink, lambda: signature_of(self._path), seen)

    async def _take_appended(self, sink: Sink, source: Input, seen: Signature | None) -> Signature | None:
        """Return, with how the file last was, once it has changed in any other way than by growing."""
        while True:
            offset = os.lseek(source.fd, 0, os.SEEK_CUR)
            sample = _sample(source.fd, offset)
            while (now := await trio.to_thread.run_sync(signature_of, self._path)) == seen:
                with sink.resting():
                    await trio.sleep(TICK)
            if not (now and seen and now.inode == seen.inode and now.size > seen.size):
                return seen
            if _sample(source.fd, offset) != sample:
                return seen
            seen = now
            await self._reader.read_more(source, sink.send, patience=TICK)


def _sample(fd: int, offset: int) -> tuple[bytes, bytes]:
    """The two ends of what has been read, which tell a longer file written over it from one that has grown."""
    size = min(offset, _SAMPLE_SIZE)
    return os.pread(fd, size, 0), os.pread(fd, size, offset - size)


class PipeFeed(Feed):
    name = "file"

    def __init__(self, path: Path | None, follow: bool) -> None:
        self._path = path
        self.patience = TICK if follow else None
        self._tried = False

    async def watch(self, sink: Sink) -> None:
        if self._tried:
            await rest(sink)  # what a pipe has given can't be read again, so its error stands
        self._tried = True
        try:
            with Input(self._path) as source:
                await self.read(sink, source)
        except (OSError, ValueError) as error:
            raise FeedError(cannot_read(self._path, error)) from None
        await rest(sink)

    async def read(self, sink: Sink, source: Input) -> None:
        reader = FileReader(ValuePool())
        await sink.begin_snapshot()
        await reader.read_state(source, sink.send, patience=self.patience)
        if reader.format is Format.EMPTY and source.ended:
            raise ValueError("it is empty")
        await sink.end_snapshot()
        while self.patience and not source.ended:
            await reader.read_more(source, sink.send, patience=self.patience)


class _Member:
    """One file of a directory, and the last that could be read from it."""

    def __init__(self, path: Path, pool: ValuePool) -> None:
        self.signature: Signature | None = None
        self.ops: list[Op] = []
        self.problem: str | None = None
        self._path = path
        self._reader = FileReader(pool, scope=path.name)

    async def read(self) -> None:
        ops: list[Op] = []

        async def gather(more: list[Op]) -> None:
            ops.extend(more)

        try:
            with Input(self._path) as source:
                await self._reader.read_state(source, gather)
            if self._reader.format is Format.EMPTY:
                raise ValueError("it is empty")
        except (OSError, ValueError) as error:
            self.problem = cannot_read(Path(self._path.name), error)
        else:
            self.ops, self.problem = ops, None

    def report(self) -> list[Op]:
        if self.problem is None:
            return self.ops
        scopes = {op.scope for op in self.ops if isinstance(op, Put)} or {self._path.name}
        return [Bad(self.problem, scope=scope) for scope in scopes]


class _DirectoryFeed(Feed):
    """A model for each file. One that can't be read is reported, and keeps what it held before."""

    name = "directory"

    def __init__(self, path: Path, follow: bool) -> None:
        self._path = path
        self._follow = follow
        self._pool = ValuePool()
        self._members: dict[str, _Member] = {}

    async def watch(self, sink: Sink) -> None:
        try:
            while True:
                listed = await trio.to_thread.run_sync(_list_directory, self._path)
                await self._read(sink, listed)
                if not self._follow:
                    await rest(sink)
                await until_changed(sink, lambda: _list_directory(self._path), listed)
        except OSError as error:
            raise FeedError(cannot_read(self._path, error)) from None

    async def _read(self, sink: Sink, listed: dict[str, Signature | None]) -> None:
        members = {name: self._members.get(name) or _Member(self._path / name, self._pool) for name in listed}
        self._members = members
        for name, member in members.items():
            if member.signature != listed[name]:
                await member.read()
                member.signature = listed[name]
                sink.alive()
        problems = [member.problem for member in members.values() if member.problem]
        if problems and len(problems) == len(members):
            raise FeedError(some_of(problems, 3), retry_after=TICK)
        sink.warn(some_of(problems, 3) or None)
        await sink.snapshot([op for member in members.values() for op in member.report()])

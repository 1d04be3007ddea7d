"""A directory of JSON or YAML files as a record source."""

import errno
import hashlib
import os
import stat
from pathlib import Path

import trio

from cachewatch.cache import ConfigError, Duration

from ._formats import MAX_SIZE, parse_document
from ._source import Document, ReadFailed, RecordSource, check_path

_SUFFIXES = (".json", ".yaml", ".yml")
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
_TRANSIENT = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


class DirectoryRecords(RecordSource):
    """The document `a/b` is the file `a/b.json`, `a/b.yaml` or `a/b.yml`. Links may lead only to files inside."""

    poll_interval = 1.0
    recheck_interval = 5.0

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        poll_interval: Duration | None = None,
        recheck_interval: Duration | None = None,
    ) -> None:
        super().__init__(poll_interval=poll_interval, recheck_interval=recheck_interval)
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
            raise ConfigError("path", f"expected the path of a directory, got {path!r:.80}")
        self._path = Path(path).absolute()
        self._has_existed = False

    async def identity(self) -> str | None:
        """None until the directory first exists."""
        try:
            return (await trio.to_thread.run_sync(self._root, abandon_on_cancel=True)).as_uri()
        except ReadFailed as error:
            if error.reason == "gone" and not self._has_existed:
                return None
            raise

    async def read(self, path: str, known: Document | None = None) -> Document | None:
        check_path(path)
        return await trio.to_thread.run_sync(self._read, path, known, abandon_on_cancel=True)

    def _root(self) -> Path:
        """Resolved every time, since tools publish a new version by repointing a link."""
        try:
            root = Path(os.path.realpath(self._path, strict=True))
            if not stat.S_ISDIR(root.stat().st_mode):
                raise ReadFailed(f"{self._path} is not a directory", "denied")
        except OSError as error:
            raise _failure(str(self._path), error) from error
        self._has_existed = True
        return root

    def _read(self, path: str, known: Document | None) -> Document | None:
        root = self._root()
        files = {name: data for suffix in _SUFFIXES if (data := _content(root, name := path + suffix)) is not None}
        if not files:
            return None
        if len(files) > 1:
            raise ReadFailed(f"expected one file, found {' and '.join(files)}", "invalid")
        name, content = files.popitem()
        version = hashlib.sha256(f"{name}\0".encode() + content).hexdigest()[:32]
        if known is not None and known.version == version:
            return known
        return Document(parse_document(content, name, is_json=name.endswith(".json")), version)


def _content(root: Path, name: str) -> bytes | None:
    try:
        target = Path(os.path.realpath(root / name, strict=True))
        if not target.is_relative_to(root):
            raise ReadFailed(f"{name}: a link leads out of the directory", "invalid")
        descriptor = _open_below(root, target.relative_to(root).parts)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise ReadFailed(f"{name}: it is not a regular file", "invalid")
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(MAX_SIZE + 1)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise _failure(name, error) from error


def _open_below(root: Path, parts: tuple[str, ...]) -> int:
    """Follows no link, so one put in place after the path was checked leads nowhere. A pipe does not block it."""
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    for part in parts:
        try:
            inner = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = inner
    return descriptor


def _failure(name: str, error: OSError) -> ReadFailed:
    message = f"{name}: {error.strerror}"
    if error.errno in _ABSENT:
        return ReadFailed(message, "gone")
    if isinstance(error, PermissionError):
        return ReadFailed(message, "denied")
    return ReadFailed(message, "transient" if error.errno in _TRANSIENT else "other")

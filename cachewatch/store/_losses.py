"""Notices that a SQLite file has lost writes, which the file itself can't tell.

`FILE-mark` holds a version that the file has reached. `FILE-lost` says what was lost, until someone deletes it.
"""

import contextlib
import logging
import math
import os
import shutil
import time
from pathlib import Path

from cachewatch.base import StoreError, format_time

log = logging.getLogger("cachewatch.store")

#: Seconds between two marks, and between two looks at the file.
INTERVAL = 1.0


class LossDetector:
    """Its methods block. Make it before the file is opened, since SQLite takes an empty file for a new one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mark, self._note, wal = (Path(f"{path}-{ending}") for ending in ("mark", "lost", "wal"))
        self._inode = 0
        self._marked_at = self._checked_at = -math.inf
        self._head = self._reached = 0
        self._marked = -1
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # In this order, and with the mark made first, a file that another process is making is never suspected.
        has_wal, self._size = bool(_size(wal)), _size(path)
        self._found_empty = self._size == 0 and not self._mark.exists()
        with contextlib.suppress(OSError, ValueError):
            if self._size is None:
                self._mark.touch(0o600)
            self._reached = int(self._mark.read_bytes())
        if has_wal and not self._size:  # SQLite would delete the last trace of the latest writes
            with contextlib.suppress(OSError):
                shutil.copy(wal, f"{self._note}-wal")

    def opened(self, head: int) -> None:
        self._inode = self._path.stat().st_ino
        if head < self._reached or self._found_empty:
            self._report(head)
        if problem := self.problem():
            log.error("%s", problem)
        self._head = head
        self.mark()

    def committed(self, head: int) -> None:
        is_first, self._head = not self._head, head
        if is_first or time.monotonic() >= self._marked_at + INTERVAL:
            self.mark()

    def mark(self) -> None:
        """It needs no sync: the file is synced first, so a mark can only be too low."""
        self._marked_at = time.monotonic()
        if self._head != self._marked:  # an idle process must not lower another's mark
            self._marked = self._head
            with (
                contextlib.suppress(OSError),
                os.fdopen(os.open(self._mark, os.O_CREAT | os.O_WRONLY, 0o600), "wb") as file,
            ):
                file.write(b"%20d\n" % self._head)

    def check(self) -> None:
        """Refuse to write to a file that the next start won't find."""
        if (now := time.monotonic()) >= self._checked_at + INTERVAL:
            if problem := self._swapped():
                raise StoreError(problem)
            self._checked_at = now

    def problem(self) -> str | None:
        with contextlib.suppress(OSError):
            return self._swapped() or self._note.read_text("utf-8", "replace").strip() or None
        return None

    def _swapped(self) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            if (found := self._path.stat()).st_ino == self._inode and found.st_size:
                return None
        return f"{self._path} was deleted, emptied or replaced while in use: stop every process, and restore a backup"

    def _report(self, head: int) -> None:
        how = {None: "missing", 0: "empty (0 bytes)"}.get(self._size, "an older copy")
        extent = f", at write {head} of at least {self._reached}" if self._reached else ""
        text = (
            f"{self._path} was {how} at {format_time(int(time.time()))}{extent}. "
            "Any jobs, history, pools and other records written since are LOST, and triggers may fire again. "
            "Stop every process and restore a backup, or submit the jobs again. "
            f"Then delete {self._note} to end this warning"
        )
        self._note.write_text(f"{text}\n", "utf-8", "replace")


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None

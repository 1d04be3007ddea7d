"""Cuts a JSON array of deltas into its items while it is still arriving.

A controller's whole state is one message of up to a gigabyte. Taken piece by piece it is never in memory at once,
and no call holds the interpreter for long.

The fast way guesses where the last whole item of a piece ends and lets the JSON parser check: what precedes a true
boundary is a valid array once closed, and what precedes a false one never is. Where that fails (a false boundary, or
an item that is malformed or nested too deeply) brackets are counted instead, so the damage stays within its item.
"""

import re

import msgspec

Item = msgspec.Raw | bytes

# What precedes the first delta of a `Next` reply, with or without its envelope.
REPLY_HEAD = re.compile(rb'\s*\{(?:\s*"request-id"\s*:\s*\d+\s*,)?(?:\s*"response"\s*:\s*\{)?\s*"deltas"\s*:\s*\[')
MAX_MESSAGE_SIZE = 1 << 30
PIECE_SIZE = 256 * 1024

_BOUNDARY = re.compile(rb'\]\s*,(?=\s*\[\s*")')
_PUNCTUATION = re.compile(rb'(?:[^"\[\]{},]++|"(?:[^"\\]++|\\.)*+")*+([\[\]{},])', re.DOTALL)
_LOOK_BACK = 2048
_split = msgspec.json.Decoder(list[msgspec.Raw]).decode


class ArraySplitter:
    """Takes the bytes that follow an array's opening bracket."""

    def __init__(self) -> None:
        self._pending = bytearray(b"[")
        self._retry_size = 0
        self.tail: bytearray | None = None
        """What follows the closing bracket, once that has been seen."""

    def feed(self, data: bytes | bytearray | memoryview, *, last: bool = False) -> list[Item]:
        """Return the items that `data` completes. If `tail` is still None after the last call, the array was cut."""
        if self.tail is not None:
            self.tail += data
            return []
        self._pending += data
        if not last and len(self._pending) < self._retry_size:
            return []
        try:
            items = self._take_all() if last else self._take_up_to_boundary()
        except (msgspec.DecodeError, RecursionError):
            items = self._take_by_counting()
        # One huge item must not be scanned again for every piece of it.
        self._retry_size = 0 if items else 2 * len(self._pending)
        return items

    def _take_all(self) -> list[Item]:
        end = self._pending.rfind(b"]") + 1
        items: list[Item] = [*_split(self._pending[:end])]
        self.tail = self._pending[end:]
        return items

    def _take_up_to_boundary(self) -> list[Item]:
        pending = self._pending
        boundaries = [*_BOUNDARY.finditer(pending, max(0, len(pending) - _LOOK_BACK))] or [*_BOUNDARY.finditer(pending)]
        if not boundaries:
            return self._take_by_counting()  # the array may have ended, or its items may not be deltas
        end = boundaries[-1].end()
        piece = pending[:end]
        piece[-1:] = b"]"
        items: list[Item] = [*_split(piece)]
        del pending[1:end]
        return items

    def _take_by_counting(self) -> list[Item]:
        pending = self._pending
        items: list[Item] = []
        depth, start, position = 0, 1, 1
        while found := _PUNCTUATION.match(pending, position):
            position, mark = found.end(), found[1]
            if mark in b"[{":
                depth += 1
            elif depth:
                depth -= mark != b","
            elif mark != b"}":
                if item := bytes(pending[start : position - 1]).strip():
                    items.append(item)
                start = position
                if mark == b"]":
                    self.tail = pending[position:]
                    break
        del pending[1:start]
        return items

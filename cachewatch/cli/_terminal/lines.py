"""Styled lines and tables. The columns are aligned here because Rich's tables take minutes over a fleet."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from rich.cells import cell_len

from cachewatch.base import printable


class Span(NamedTuple):
    text: str
    style: str = ""


Line: TypeAlias = Sequence[str | Span]

_GAP = 2
_EMPTY = ("", Span(""))
_NOTHING = Span("-", "dim")
#: One huge cell must not push the columns of every other row off the screen.
_WIDEST_COLUMN = 80

_WORDS = {
    "green": "green live active idle started running available joined completed succeeded ready bound true",
    "yellow": "yellow blocked waiting maintenance executing allocating pending provisioning rebooting dying "
    "starting syncing terminating containercreating warning suspended",
    "red": "red stale error lost down failed dead broken notready evicted oomkilled crashloopbackoff "
    "imagepullbackoff errimagepull",
}
_COLOURS = {word: colour for colour, words in _WORDS.items() for word in words.split()}


@functools.lru_cache(maxsize=256)
def status_span(word: str) -> Span:
    """A status word, in the colour of what it means."""
    return Span(word, _COLOURS.get(word.lower().rpartition(" ")[2], ""))


def as_span(piece: str | Span) -> Span:
    return Span(printable(piece)) if isinstance(piece, str) else Span(printable(piece.text), piece.style)


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Span]]) -> list[Line]:
    """Aligned columns under upper-case headings. An empty cell reads "-", so that `awk` counts the same columns."""
    return list(table_lines(headings, rows))


def table_lines(headings: Sequence[str], rows: Iterable[Sequence[str | Span]]) -> Iterator[Line]:
    """As `table`, a line at a time, for a long one."""
    cells = [[Span(heading.upper(), "bold") for heading in headings], *rows]
    widths = [min(max(map(_width, set(column))), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    return (_aligned(row, widths) for row in cells)


def _aligned(row: Sequence[str | Span], widths: list[int]) -> Line:
    line: list[str | Span] = []
    for cell, width in zip(row[:-1], widths, strict=False):
        line += (_NOTHING if cell in _EMPTY else cell, " " * (max(width - _width(cell), 0) + _GAP))
    return line[:-1] if row[-1] in _EMPTY else [*line, row[-1]]


@functools.lru_cache(maxsize=4096)
def _width(cell: str | Span) -> int:
    text = printable(cell if isinstance(cell, str) else cell.text)
    return (len(text) if text.isascii() else cell_len(text)) or 1

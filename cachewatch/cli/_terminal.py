"""How commands run and print, on a terminal and in a pipe. All that is printed has its control characters spelt out."""

import contextlib
import functools
import io
import itertools
import json
import logging
import math
import os
import re
import select
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TextIO, TypeAlias

import msgspec
import trio

from cachewatch.base import encode_json, format_duration, printable, some_of
from cachewatch.cache import cell_text, level_of
from cachewatch.daemon import set_up_logging
from cachewatch.tasks import open_background

from ._errors import CommandError


class Styled(NamedTuple):
    text: str
    style: str = ""


Cell: TypeAlias = str | Styled
Line: TypeAlias = Sequence[Cell]

_GAP = 2
_EMPTY = ("", Styled(""))
_NOTHING = Styled("-", "dim")
#: One huge cell must not push the columns of every other row off the screen.
_WIDEST_COLUMN = 80

COLOURS = {"red": "red", "yellow": "yellow", "busy": "yellow", "green": "green"}


@functools.lru_cache(maxsize=256)
def styled_status(word: str) -> Styled:
    """A status word, in the colour of what it means."""
    return Styled(word, COLOURS.get(level_of(word), ""))


def shown_cells(
    columns: Sequence[Mapping[str, Any]], row: Mapping[str, Any], *, wide: bool = False, at: datetime | None = None
) -> dict[str, Cell]:
    """By heading. A status that sums the entity up has the colour of its health."""

    def styled(column: Mapping[str, Any], text: str) -> Cell:
        if column["format"] != "status":
            return text
        if row["level"] == "unknown":
            return Styled(text, "dim")
        return Styled(text, COLOURS.get(row["level"], "")) if text == row["status"] else styled_status(text)

    pairs = zip(columns, row["cells"], strict=True)
    return {
        column["name"]: styled(column, cell_text(cell, at)) for column, cell in pairs if wide or not column["priority"]
    }


def model_colour(summary: Mapping[str, Any]) -> Styled:
    return Styled(f"{summary['status']} (stale)", "dim") if summary["stale"] else styled_status(summary["status"])


def _as_styled(piece: Cell) -> Styled:
    return Styled(printable(piece)) if isinstance(piece, str) else Styled(printable(piece.text), piece.style)


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], *, upper_case: bool = True) -> Iterator[Line]:
    """Aligned columns, a line at a time: Rich's tables take minutes over a fleet.

    An empty cell reads "-", so that `awk` counts the same columns.
    """
    cells = [[Styled(heading.upper() if upper_case else heading, "bold") for heading in headings], *rows]
    widths = [min(max(map(_width, set(column))), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    return (_aligned(row, widths) for row in cells)


def trimmed_table(headings: list[str], rows: Sequence[Line]) -> list[Line]:
    """A `table` without the columns that are empty."""
    if not rows:
        return []
    used = [any(cell if isinstance(cell, str) else cell.text for cell in column) for column in zip(*rows, strict=True)]
    return list(table([*itertools.compress(headings, used)], ([*itertools.compress(row, used)] for row in rows)))


def separated(sections: Sequence[Sequence[Line]]) -> list[Line]:
    """With a blank line between those that are not empty."""
    return [line for section in sections if section for line in ([], *section)][1:]


def banner(word: str, text: str) -> Line:
    return [Styled(f" {word} ", "bold reverse red"), Styled(f" {text}", "red")]


def stale_banner(seconds: float, reason: str) -> Line:
    return banner("STALE", f"for {whole_seconds(seconds)}: {reason}")


def whole_seconds(seconds: float) -> str:
    """As a duration, of one second at least."""
    return format_duration(max(1, round(seconds)))


def seconds_until(moment: str) -> float:
    """For a time in a daemon's answer. It is negative for one in the past."""
    return (datetime.fromisoformat(moment) - datetime.now(UTC)).total_seconds()


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"


def past_banner(moment: datetime) -> Line:
    return [Styled(" PAST ", "bold reverse cyan"), Styled(f" as it was at {local_time(moment)}", "cyan")]


def _aligned(row: Sequence[Cell], widths: list[int]) -> Line:
    line: list[Cell] = []
    for cell, width in zip(row[:-1], widths, strict=False):
        line += (_NOTHING if cell in _EMPTY else cell, " " * (max(width - _width(cell), 0) + _GAP))
    return line[:-1] if row[-1] in _EMPTY else [*line, row[-1]]


@functools.lru_cache(maxsize=4096)
def _width(cell: Cell) -> int:
    text = printable(cell if isinstance(cell, str) else cell.text)
    if text.isascii():
        return len(text) or 1
    from rich.cells import cell_len

    return cell_len(text) or 1


_BEYOND_ASCII = re.compile(r"[^\n -~]")


def json_text(data: Any, *, indent: int = 0) -> str:
    """It reads back as the same data, yet holds nothing that a terminal would act on. So does `yaml_text`."""
    encoded = encode_json(data)
    return printable_json((msgspec.json.format(encoded, indent=indent) if indent else encoded).decode())


def printable_json(text: str) -> str:
    """JSON itself escapes only the oldest control characters. Outside its strings, `text` has only line feeds."""
    return _BEYOND_ASCII.sub(lambda found: found[0] if found[0].isprintable() else json.dumps(found[0])[1:-1], text)


def yaml_text(data: Any) -> str:
    import yaml

    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    try:
        text: str = yaml.dump(data, Dumper=dumper, sort_keys=False, allow_unicode=True, width=2**20)
    except UnicodeEncodeError:  # a lone surrogate, which is then written as in JSON
        return yaml_text(msgspec.json.decode(encode_json(data)))
    if not text.replace("\n", "").isprintable():
        text = yaml.dump(data, Dumper=dumper, sort_keys=False, width=2**20)
    return text


class Output:
    """Standard output, or another stream: coloured on a terminal, plain anywhere else."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stdout
        self.is_terminal = self._stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
        self._coloured = self.is_terminal and not os.environ.get("NO_COLOR")

    def write(self, text: str) -> None:
        """Only for text that is already safe, such as that of `json_text`."""
        self._send([text])

    def print(self, lines: Iterable[Line]) -> None:
        self._send(self._render(line) + "\n" for line in lines)

    def _send(self, texts: Iterable[str]) -> None:
        try:
            self._stream.writelines(texts)
            self._stream.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            _discard(self._stream)
            raise CommandError(f"cannot write the output: {error.strerror}") from error

    @contextlib.contextmanager
    def redrawn(self, *, whole_screen: bool = False) -> Iterator[Callable[[Sequence[Line]], None]]:
        """On a terminal: gives a function that replaces what it drew before. Nothing is left of it afterwards."""
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        console = Console(file=self._stream, force_terminal=True, color_system="standard" if self._coloured else None)
        live = Live(
            console=console,
            screen=whole_screen,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )

        def draw(lines: Sequence[Line]) -> None:
            room = max(console.height - (not whole_screen), 2)
            if len(lines) > room:
                lines = [*lines[: room - 1], [Styled(f"... and {len(lines) - room + 1} more lines", "dim")]]
            text = Text("\n", no_wrap=True, overflow="ellipsis").join(
                Text.assemble(*map(_as_styled, at)) for at in lines
            )
            live.update(text, refresh=True)

        with live:
            yield draw

    def _render(self, line: Line) -> str:
        if not self._coloured:
            return printable("".join([piece if isinstance(piece, str) else piece.text for piece in line]))
        from rich.style import Style

        return "".join(Style.parse(style).render(text) if style else text for text, style in map(_as_styled, line))


def _discard(stream: TextIO) -> None:
    """Give up on a stream, or Python would complain as it flushes it on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def show(form: str, data: Any, lines: Iterable[Line]) -> None:
    """Print an answer in the form that `--output` names."""
    if form == "table":
        Output().print(lines)
    else:
        Output().write((json_text(data, indent=2) if form == "json" else yaml_text(data)).rstrip("\n") + "\n")


def note(text: str) -> None:
    """Say something beside a command's result, on standard error."""
    Output(sys.stderr).print([[f"cachewatch: {text}"]])


def warn(text: str) -> None:
    Output(sys.stderr).print([[Styled("warning: ", "bold yellow"), text]])


_SHOWN_AFTER = 0.5
_LOGGED_AFTER = 2.0
_LOG_INTERVAL = 5.0
_REMINDER_INTERVAL = 60.0
_MOST_DETAILS = 10


class ProgressDisplay:
    """What a command is waiting for, on standard error: redrawn on a terminal, and a line now and then in a log.

    Set `details` while it is `shown`. Whatever ends quickly shows nothing.
    """

    def __init__(self, title: str, *, quiet: bool = False) -> None:
        self.title = title
        self.details: Sequence[str] = ()
        self._quiet = quiet
        self._output = Output(sys.stderr)
        self._began = trio.current_time()
        self._showing = trio.CancelScope()
        self._hidden = trio.Event()

    @contextlib.asynccontextmanager
    async def shown(self) -> AsyncIterator["ProgressDisplay"]:
        async with open_background() as nursery:
            nursery.start_soon(self._show)
            yield self

    async def hide(self) -> None:
        """Clear it away before the block ends."""
        self._showing.cancel()
        await self._hidden.wait()

    async def _show(self) -> None:
        with self._showing:
            if not self._quiet:
                await (self._animate() if self._output.is_terminal else self._log())
        self._hidden.set()

    def _elapsed(self) -> str:
        return whole_seconds(int(trio.current_time() - self._began))

    async def _animate(self) -> None:
        await trio.sleep(_SHOWN_AFTER)
        with self._output.redrawn() as draw:
            for frame in itertools.cycle("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏" if "utf" in sys.stderr.encoding.lower() else "-\\|/"):
                lines: list[Line] = [[Styled(frame, "cyan"), f" {self.title} ", Styled(self._elapsed(), "dim")]]
                lines += [["  ", detail] for detail in self.details[:_MOST_DETAILS]]
                if len(self.details) > _MOST_DETAILS:
                    lines.append([Styled(f"  and {len(self.details) - _MOST_DETAILS} more", "dim")])
                draw(lines)
                await trio.sleep(0.125)

    async def _log(self) -> None:
        await trio.sleep(_LOGGED_AFTER)
        said, said_at = None, -math.inf
        while True:
            text = self.title + (f": {some_of(self.details, _MOST_DETAILS)}" if self.details else "")
            if text != said or trio.current_time() - said_at >= _REMINDER_INTERVAL:
                said, said_at = text, trio.current_time()
                self._output.print([[f"[{self._elapsed()}] {text}"]])
            await trio.sleep(_LOG_INTERVAL)


_PIPE_CHECK_INTERVAL = 0.25


def in_trio(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Lets a coroutine function be a Click command."""
    return functools.wraps(command)(lambda **arguments: run_command(functools.partial(command, **arguments)))


def _warn_instead(record: logging.LogRecord) -> bool:
    warn(record.getMessage())
    return False


def run_command(command: Callable[[], Awaitable[object]], *, endless: bool = False, is_verdict: bool = False) -> None:
    """A signal exits as a shell reports it (130 for Ctrl-C), and a closed pipe with 0.

    An `endless` command may print nothing for hours, so it ends with its reader and not at its next write. One whose
    exit code `is_verdict` does not succeed by a closed pipe.
    """
    set_up_logging("error")  # commands report failing feeds in their own words
    for doubts in map(logging.getLogger, ("cachewatch.paths", "cachewatch.waits")):
        doubts.setLevel(logging.WARNING)
        doubts.addFilter(_warn_instead)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    code = 0
    try:
        if number := trio.run(_run, command, endless):
            code = 128 + number
    except* BrokenPipeError:
        code = 128 + signal.SIGPIPE if is_verdict else 0
        _discard(sys.stdout)
        _discard(sys.stderr)
    if code:
        sys.exit(code)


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

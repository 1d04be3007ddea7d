"""Standard output and standard error: coloured on a terminal, plain anywhere else."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

from cachewatch.base import printable

from .._exit import CommandError
from .lines import Line, Span, as_span


class Output:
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
            discard(self._stream)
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
                lines = [*lines[: room - 1], [Span(f"... and {len(lines) - room + 1} more lines", "dim")]]
            text = Text("\n", no_wrap=True, overflow="ellipsis").join(Text.assemble(*map(as_span, at)) for at in lines)
            live.update(text, refresh=True)

        with live:
            yield draw

    def _render(self, line: Line) -> str:
        if not self._coloured:
            return printable("".join([piece if isinstance(piece, str) else piece.text for piece in line]))
        from rich.style import Style

        return "".join(Style.parse(style).render(text) if style else text for text, style in map(as_span, line))


def discard(stream: TextIO) -> None:
    """Give up on a stream, or Python would complain as it flushes it on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def note(text: str) -> None:
    """Say something beside a command's result, on standard error."""
    Output(sys.stderr).print([[f"cachewatch: {text}"]])


def warn(text: str) -> None:
    Output(sys.stderr).print([[Span("warning: ", "bold yellow"), text]])

"""What a command is waiting for, on standard error: redrawn on a terminal, and a line now and then in a log."""

import contextlib
import itertools
import math
import sys
from collections.abc import AsyncIterator, Sequence

import trio

from cachewatch.base import format_duration, some_of
from cachewatch.tasks import open_background

from .lines import Line, Span
from .output import Output

_SHOWN_AFTER = 0.5
_LOGGED_AFTER = 2.0
_LOG_INTERVAL = 5.0
_REMINDER_INTERVAL = 60.0
_MOST_DETAILS = 10


class Progress:
    """Set `details` while it is `shown`. Whatever ends quickly shows nothing."""

    def __init__(self, title: str, *, quiet: bool = False) -> None:
        self.title = title
        self.details: Sequence[str] = ()
        self._quiet = quiet
        self._output = Output(sys.stderr)
        self._began = trio.current_time()
        self._showing = trio.CancelScope()
        self._hidden = trio.Event()

    @contextlib.asynccontextmanager
    async def shown(self) -> AsyncIterator["Progress"]:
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
        return format_duration(max(1, int(trio.current_time() - self._began)))

    async def _animate(self) -> None:
        await trio.sleep(_SHOWN_AFTER)
        with self._output.redrawn() as draw:
            for frame in itertools.cycle("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏" if "utf" in sys.stderr.encoding.lower() else "-\\|/"):
                lines: list[Line] = [[Span(frame, "cyan"), f" {self.title} ", Span(self._elapsed(), "dim")]]
                lines += [["  ", detail] for detail in self.details[:_MOST_DETAILS]]
                if len(self.details) > _MOST_DETAILS:
                    lines.append([Span(f"  and {len(self.details) - _MOST_DETAILS} more", "dim")])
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

"""The spans of a plan's passes, if OpenTelemetry is installed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any


@functools.cache
def _api() -> Any:
    try:
        from opentelemetry import trace
    except ImportError:
        return None
    return trace


class Span:
    """`Span()` stands for whichever span is current."""

    def __init__(self, span: Any = None) -> None:
        self._span = span

    @contextlib.contextmanager
    def child(self, name: str, attributes: Mapping[str, str]) -> Iterator[Span]:
        """A span under this one, whatever task starts it. It is current inside the block."""
        if (trace := _api()) is None:
            yield self
            return
        under = None if self._span is None else trace.set_span_in_context(self._span)
        with trace.get_tracer("cachewatch").start_as_current_span(name, under, attributes=attributes) as span:
            yield Span(span)

    def finish(self, state: str, *errors: Exception | None) -> None:
        if self._span is None:
            return
        self._span.set_attribute("cachewatch.state", state)
        for error in errors:
            if error is not None:
                self._span.record_exception(error)
                self._span.set_status(_api().StatusCode.ERROR, type(error).__name__)

"""The one way to space out retries."""

import random

JITTER = 0.2

# Our own generator: drawing from the shared one would disturb a program that has seeded it.
jitter_source = random.Random()


class Backoff:
    """Delays that double from `minimum` to `maximum`, each shortened at random by up to a fifth."""

    __slots__ = ("_maximum", "_minimum", "_next")

    def __init__(self, minimum: float, maximum: float) -> None:
        self._minimum = self._next = minimum
        self._maximum = maximum

    def next_delay(self) -> float:
        delay, self._next = self._next, min(self._next * 2, self._maximum)
        return delay * (1 - JITTER * jitter_source.random())

    def reset(self) -> None:
        self._next = self._minimum

"""Keeps the readings of one source within a share of the controller's time.

Whoever reads something again and again has an `Allowance`. Readers that need less than an even part of the share get
what they need, and the others divide the rest, so a slow model is read less often and holds up no other.
"""

import contextlib
import math
from collections.abc import Collection, Iterator

import trio

from cachewatch.base import format_duration
from cachewatch.juju.api import RpcError


class Budget:
    def __init__(self, share: float) -> None:
        self._share = share
        self._allowances: dict[tuple[str, str | None], Allowance] = {}
        self._ceiling = share
        self._readings = 0

    def allowance(self, what: str, model_uuid: str | None, interval: float) -> "Allowance":
        """For the reading of `what`, which is wanted every `interval` seconds. It outlasts a feed's attempts."""
        if (what, model_uuid) not in self._allowances:
            self._allowances[what, model_uuid] = Allowance(self, interval)
        return self._allowances[what, model_uuid]

    def keep_only(self, model_uuids: Collection[str]) -> None:
        kept = {None, *model_uuids}
        self._allowances = {key: each for key, each in self._allowances.items() if key[1] in kept}

    def note_reading(self) -> None:
        self._readings += 1

    def ceiling(self) -> float:
        """The share that any one reader may take."""
        # Sorting a thousand models after each reading would cost more than the reading.
        if self._readings > len(self._allowances) // 20:
            self._readings, left = 0, self._share
            demands = sorted(each.demand for each in self._allowances.values())
            for served, demand in enumerate(demands):
                self._ceiling = left / (len(demands) - served)
                if demand > self._ceiling:
                    break
                left -= demand
        return self._ceiling


class Allowance:
    def __init__(self, budget: Budget, interval: float) -> None:
        self.demand = 0.0
        """The share that this reader would take if nothing held it back."""
        self._budget = budget
        self._interval = interval
        self._started = -math.inf
        self._took = math.inf
        self._cost = 0.0

    @property
    def period(self) -> float:
        """The least time from the start of one reading to that of the next."""
        return self._cost / self._budget.ceiling()

    @property
    def is_ready(self) -> bool:
        return trio.current_time() >= self._started + self.period

    @property
    def look_again_at(self) -> float:
        """Soon enough to notice that the others have come to need less."""
        return min(self._started + self.period, trio.current_time() + 30)

    async def wait(self) -> None:
        while not self.is_ready:  # noqa: ASYNC110
            await trio.sleep_until(self.look_again_at)

    def slowdown(self) -> str | None:
        """Say so if readings are much rarer than was asked for."""
        if self.period <= max(2 * self._interval, 1):
            return None
        return f"it is read only every {format_duration(round(self.period))}, to stay within poll_share"

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        """Time a reading. One that gets no answer is free, or an outage would be followed by a far longer rest."""
        started = trio.current_time()
        try:
            yield
        except RpcError:
            self._charge(started)
            raise
        self._charge(started)

    def _charge(self, started: float) -> None:
        took = trio.current_time() - started
        # The quicker of the last two, since one hiccup does not make a model slow.
        self._cost, self._took = min(took, self._took), took
        self.demand = self._cost and self._cost / min(self._interval, started - self._started or math.inf)
        self._started = started
        self._budget.note_reading()

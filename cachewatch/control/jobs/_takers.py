"""Who could start a job now: this process's free workers, and outside workers that are asking for one.

One plan serves them all, so a pool's order holds between jobs that run here and jobs that run elsewhere.
"""

from collections.abc import Mapping, Sequence

import attrs
import trio

from cachewatch.control.pools import Grant

from ._handlers import Handler
from ._job import Entry


@attrs.define(eq=False)
class Asker:
    """An outside worker, for as long as it waits for a job."""

    actions: frozenset[str]
    worker: str
    lease: float
    #: Set once a plan has had nothing for it, or it has its job.
    considered: trio.Event = attrs.Factory(trio.Event)
    served: trio.Event = attrs.Factory(trio.Event)
    is_being_served: bool = False
    entry: Entry | None = None


class Takers:
    """As a container, the actions for which someone is left after the jobs that have been chosen so far."""

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        self._handlers = handlers
        #: Longest waiting first.
        self.askers: dict[Asker, None] = {}
        self.begin(0, (), outside=False)

    def begin(self, free_here: int, chosen: Sequence[tuple[Entry, Grant]], *, outside: bool) -> int:
        """Start a plan, which will add to `chosen`. Returns how many jobs could be taken."""
        self._free_here, self._chosen = free_here, chosen
        self._assigned: list[Asker | None] = []
        self.unserved = [asker for asker in self.askers if outside and not asker.is_being_served]
        return free_here + len(self.unserved)

    def __contains__(self, action: object) -> bool:
        if not isinstance(action, str) or (handler := self._handlers.get(action)) is None:
            return False
        self.assigned()
        return any(action in asker.actions for asker in self.unserved) if handler.is_external else self._free_here > 0

    def assigned(self) -> list[Asker | None]:
        """Who takes each chosen job. None is a worker of this process."""
        while len(self._assigned) < len(self._chosen):
            action = self._chosen[len(self._assigned)][0].spec.action
            asker = next((each for each in self.unserved if action in each.actions), None)
            self._assigned.append(asker)
            if asker is None:
                self._free_here -= 1
            else:
                self.unserved.remove(asker)
        return self._assigned

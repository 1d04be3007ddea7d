"""Which step may start next. No I/O.

Levels fix the order, but are no barriers: a step starts as soon as those it depends on are done, so a slow or
waiting step holds back only its own branch. A step that fails or asks for another pass closes the later levels.
"""

from collections.abc import Sequence

from ._outcome import StepOutcome
from ._step import Step

_SKIPPED = StepOutcome("skipped")


class Schedule:
    def __init__(self, levels: Sequence[Sequence[Step]], *, reverse: bool, serial: bool, concurrency: int) -> None:
        levels = [level[::-1] for level in levels[::-1]] if reverse else levels
        self._level = {step.name: number for number, level in enumerate(levels) for step in level}
        self._unstarted = [step for level in levels for step in level]
        self._blockers: dict[str, set[str]] = {name: set() for name in self._level}
        for step in self._unstarted:
            for required in step.requires:
                first, then = (step.name, required) if reverse else (required, step.name)
                self._blockers[then].add(first)
        self._serial = serial
        self._free_slots = 1 if serial else concurrency
        self._last_open_level = len(levels)
        self._done: set[str] = set()
        self.outcomes = dict.fromkeys(self._level, _SKIPPED)

    def start_next(self) -> Step | None:
        """Take the first step that may start now."""
        for position, step in enumerate(self._unstarted):
            if not self._free_slots or self._level[step.name] > self._last_open_level:
                break
            if self._blockers[step.name] <= self._done:
                self._free_slots -= 1
                return self._unstarted.pop(position)
        return None

    def finish(self, step: Step, outcome: StepOutcome) -> None:
        self._free_slots += 1
        self.outcomes[step.name] = outcome
        if outcome.state == "done":
            self._done.add(step.name)
        elif self._serial and outcome.state != "requeued":
            self._unstarted.clear()
        elif outcome.state != "waiting":
            self._last_open_level = min(self._last_open_level, self._level[step.name])

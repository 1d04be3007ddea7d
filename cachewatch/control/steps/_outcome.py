"""What a pass over a plan did."""

from collections.abc import Mapping
from typing import Literal

import attrs

State = Literal["done", "waiting", "requeued", "failed", "skipped"]


@attrs.frozen
class StepOutcome:
    """`waiting`: its check was false. `requeued`: it changed something, and asks for another pass."""

    state: State
    #: The message of what it changed, whatever happened afterwards.
    change: str | None = None
    error: Exception | None = None


@attrs.frozen
class Outcome:
    """Every step's outcome by name, in the order of the levels."""

    steps: Mapping[str, StepOutcome]
    suspended: bool = False
    #: Seconds until the next pass, if a step is waiting; 0 if one failed or asks for a pass at once.
    requeue_after: float | None = None

    @property
    def done(self) -> bool:
        """Whether every step ran to its end. A suspended pass is not done."""
        return not self.suspended and self.requeue_after is None

    @property
    def errors(self) -> dict[str, Exception]:
        return {name: step.error for name, step in self.steps.items() if step.error is not None}

    def raise_errors(self) -> None:
        """Raise an `ExceptionGroup` of all the errors, if there are any."""
        if errors := self.errors:
            raise ExceptionGroup(f"steps failed: {', '.join(errors)}", list(errors.values()))

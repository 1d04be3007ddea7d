"""Steps: the parts of a reconciler, run in the order of their requirements and undone in reverse."""

from ._outcome import Outcome, StepOutcome
from ._plan import Plan
from ._step import Step

__all__ = ["Outcome", "Plan", "Step", "StepOutcome"]

"""Plans of steps. Programs use the names that `cachewatch.control` exports."""

from ._driver import Driver, asks_for_work
from ._plan import Outcome, Plan, Step, StepOutcome

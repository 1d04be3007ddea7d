"""The fake Juju controller."""

from ._controller import FakeJuju
from ._faults import Fault, Faults
from ._fleet import generate_fleet, keep_changing, open_demo, run_demo
from ._model import FakeModel

__all__ = ["FakeJuju", "FakeModel", "Fault", "Faults", "generate_fleet", "keep_changing", "open_demo", "run_demo"]

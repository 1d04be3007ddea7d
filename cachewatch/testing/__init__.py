"""Stand-ins for upstreams, for the tests of programs that use cachewatch."""

from ._controller import FakeJuju
from ._demo import open_demo
from ._faults import Fault, Faults
from ._fleet import generate_fleet
from ._model import FakeModel
from ._scripted import ScriptedSource

__all__ = ["FakeJuju", "FakeModel", "Fault", "Faults", "ScriptedSource", "generate_fleet", "open_demo"]

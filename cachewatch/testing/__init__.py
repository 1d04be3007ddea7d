"""Stand-ins for upstreams, for the tests of programs that use cachewatch."""

from ._controller import FakeJuju
from ._faults import Faults
from ._fleet import generate_fleet, open_demo
from ._model import FakeModel
from ._scripted import ScriptedSource
from ._state import Fault

__all__ = ["FakeJuju", "FakeModel", "Fault", "Faults", "ScriptedSource", "generate_fleet", "open_demo"]

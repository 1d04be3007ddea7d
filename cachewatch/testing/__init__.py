"""Stand-ins for upstreams, for the tests of programs that use cachewatch."""

from ._scripted import ScriptedSource
from .juju import FakeJuju, FakeModel, Fault, Faults, generate_fleet, open_demo

__all__ = ["FakeJuju", "FakeModel", "Fault", "Faults", "ScriptedSource", "generate_fleet", "open_demo"]

"""Stand-ins for upstreams, for the tests of programs that use cachewatch."""

from ._controller import FakeJuju
from ._faults import Fault, Faults
from ._model import FakeModel

__all__ = ["FakeJuju", "FakeModel", "Fault", "Faults"]

"""Stand-ins for upstreams, for the tests of programs that use cachewatch."""

from typing import TYPE_CHECKING

from cachewatch.base import load_on_use

from ._controller import FakeJuju
from ._faults import Faults
from ._fleet import generate_fleet, open_demo
from ._model import FakeModel
from ._scripted import ScriptedSource
from ._state import Fault

if TYPE_CHECKING:
    from .kubernetes import FakeKubernetes, KubernetesFaults, NotModelled
else:  # it needs the extra `testing`
    __getattr__ = load_on_use(__name__, kubernetes=["FakeKubernetes", "KubernetesFaults", "NotModelled"])

__all__ = [
    "FakeJuju",
    "FakeKubernetes",
    "FakeModel",
    "Fault",
    "Faults",
    "KubernetesFaults",
    "NotModelled",
    "ScriptedSource",
    "generate_fleet",
    "open_demo",
]

"""Stand-ins for upstreams, for the tests of programs that use cachewatch."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from cachewatch.base import load_on_use

from ._controller import FakeJuju
from ._faults import Faults
from ._fleet import generate_fleet, open_demo
from ._model import FakeModel
from ._scripted import ScriptedSource
from ._state import Fault

if TYPE_CHECKING:
    from ._harness import Harness
    from ._threaded import in_a_thread as in_a_thread
    from .kubernetes import FakeKubernetes, KubernetesFaults, NotModelled
else:  # the daemon's demo needs none of these, and the fake cluster needs the extra `testing`
    __getattr__ = load_on_use(
        __name__,
        _harness=["Harness"],
        _threaded=["in_a_thread"],
        kubernetes=["FakeKubernetes", "KubernetesFaults", "NotModelled"],
    )

__all__ = [
    "FakeJuju",
    "FakeKubernetes",
    "FakeModel",
    "Fault",
    "Faults",
    "Harness",
    "KubernetesFaults",
    "NotModelled",
    "ScriptedSource",
    "generate_fleet",
    "open_demo",
]
if not (find_spec("jsonpatch") and find_spec("jsonschema")):  # so that `import *` needs no extra
    __all__[:] = sorted({*__all__} - {"FakeKubernetes", "KubernetesFaults", "NotModelled"})

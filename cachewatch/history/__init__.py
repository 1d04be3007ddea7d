"""What changed, and how things stood at a past moment.

Programs use `open_cache(history=...)`, `cache.at` and `cache.history`.
"""

from ._format import FILE_NAME
from ._moment import PastState as PastState
from ._net import NetChange
from ._past import Past
from ._recorder import Recorder
from ._settings import History

__all__ = ["FILE_NAME", "History", "NetChange", "Past", "Recorder"]

"""A cache asked in Juju's terms: models, summaries, config and `settled`."""

from ._controller import ControllerView, draft, entries
from ._model import ConfigUnavailable, ModelView
from ._settled import settled
from ._summaries import Summary, read_summaries, summarise
from ._watcher import Watcher

__all__ = [
    "ConfigUnavailable",
    "ControllerView",
    "ModelView",
    "Summary",
    "Watcher",
    "draft",
    "entries",
    "read_summaries",
    "settled",
    "summarise",
]

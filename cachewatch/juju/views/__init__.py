"""A cache asked in Juju's terms: models, summaries, config, metrics and `settled`."""

from typing import TYPE_CHECKING

from cachewatch.base import load_on_use

from ._controller import ControllerView, draft, entries
from ._data import ModelData, SummaryMessage, assess_models, find_model, models_in, select_models, staleness
from ._model import ConfigUnavailable, ModelView
from ._settled import settled
from ._summaries import Summary, read_summaries, summarise
from ._watcher import Watcher

if TYPE_CHECKING:
    from ._metrics import collect_metrics
else:  # only those who scrape pay for the import
    __getattr__ = load_on_use(__name__, _metrics=["collect_metrics"])

__all__ = [
    "ConfigUnavailable",
    "ControllerView",
    "ModelData",
    "ModelView",
    "Summary",
    "SummaryMessage",
    "Watcher",
    "assess_models",
    "collect_metrics",
    "draft",
    "entries",
    "find_model",
    "models_in",
    "read_summaries",
    "select_models",
    "settled",
    "staleness",
    "summarise",
]

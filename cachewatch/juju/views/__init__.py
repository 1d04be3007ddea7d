"""A cache asked in Juju's terms: models, summaries, config, metrics and `settled`."""

from typing import TYPE_CHECKING

from cachewatch.base import load_on_use

from ._controller import ControllerView as ControllerView, entries as entries, prepare_entry as prepare_entry
from ._data import (
    CONTAINER_COUNT as CONTAINER_COUNT,
    UNIT_TROUBLES as UNIT_TROUBLES,
    ModelData as ModelData,
    SummaryMessage as SummaryMessage,
    assess_models as assess_models,
    find_model as find_model,
    is_juju as is_juju,
    models_in as models_in,
    select_models as select_models,
    staleness as staleness,
)
from ._model import ConfigUnavailable as ConfigUnavailable, ModelView as ModelView, status_doubt as status_doubt
from ._settled import settled as settled
from ._summaries import Summary as Summary, read_summaries as read_summaries, summarise as summarise
from ._watcher import Watcher as Watcher

if TYPE_CHECKING:
    from ._metrics import collect_metrics as collect_metrics
else:  # only those who scrape pay for the import
    __getattr__ = load_on_use(__name__, _metrics=["collect_metrics"])

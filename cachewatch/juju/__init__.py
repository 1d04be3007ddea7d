"""Juju as a source: a live controller, saved files, or deltas that a program pushes."""

from ._config import ConfigUnavailable
from ._controller_view import ControllerView
from ._entities import (
    Action,
    Annotation,
    Application,
    Block,
    Branch,
    Charm,
    Controller,
    Machine,
    Model,
    Offer,
    Relation,
    RemoteApplication,
    Unit,
)
from ._files import FileSource
from ._model_view import ModelView
from ._push import PushSource
from ._settled import settled
from ._source import Source
from ._summaries import Summary
from ._tallies import SummaryMessage
from ._values import (
    Address,
    CharmRelation,
    ConfigChange,
    Constraints,
    Endpoint,
    Hardware,
    LxdProfile,
    Port,
    PortRange,
    Sla,
    Status,
)
from ._watcher import Watcher

__all__ = [
    "Action",
    "Address",
    "Annotation",
    "Application",
    "Block",
    "Branch",
    "Charm",
    "CharmRelation",
    "ConfigChange",
    "ConfigUnavailable",
    "Constraints",
    "Controller",
    "ControllerView",
    "Endpoint",
    "FileSource",
    "Hardware",
    "LxdProfile",
    "Machine",
    "Model",
    "ModelView",
    "Offer",
    "Port",
    "PortRange",
    "PushSource",
    "Relation",
    "RemoteApplication",
    "Sla",
    "Source",
    "Status",
    "Summary",
    "SummaryMessage",
    "Unit",
    "Watcher",
    "settled",
]

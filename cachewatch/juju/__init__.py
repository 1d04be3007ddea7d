"""Juju as a source: a live controller, saved files, or deltas that a program pushes."""

from cachewatch.juju._config import ConfigUnavailable
from cachewatch.juju._controller_view import ControllerView
from cachewatch.juju._entities import (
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
from cachewatch.juju._files import FileSource
from cachewatch.juju._model_view import ModelView
from cachewatch.juju._push import PushSource
from cachewatch.juju._settled import settled
from cachewatch.juju._source import Source
from cachewatch.juju._summaries import Summary
from cachewatch.juju._tallies import SummaryMessage
from cachewatch.juju._values import (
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
from cachewatch.juju._watcher import Watcher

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

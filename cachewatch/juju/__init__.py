"""Juju as a source: a live controller, saved files, or deltas that a program pushes."""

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
from cachewatch.juju._push import PushSource
from cachewatch.juju._source import Source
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
    "Constraints",
    "Controller",
    "Endpoint",
    "FileSource",
    "Hardware",
    "LxdProfile",
    "Machine",
    "Model",
    "Offer",
    "Port",
    "PortRange",
    "PushSource",
    "Relation",
    "RemoteApplication",
    "Sla",
    "Source",
    "Status",
    "Unit",
]

"""Status, from the API or from the `juju` command, as entities, and back. No I/O."""

from . import _wire as wire
from ._changes import StatusReader
from ._entities import Builder, CharmFacts, MachineDetails, error_in
from ._render import (
    grouped,
    hardware_text,
    is_shown,
    parent_of,
    ports_of,
    render_status,
    shown_relations,
    unread_entities,
)
from ._wire import STRICT, Children

__all__ = [
    "STRICT",
    "Builder",
    "CharmFacts",
    "Children",
    "MachineDetails",
    "StatusReader",
    "error_in",
    "grouped",
    "hardware_text",
    "is_shown",
    "parent_of",
    "ports_of",
    "render_status",
    "shown_relations",
    "unread_entities",
    "wire",
]

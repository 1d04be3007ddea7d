"""Status, from the API or from the `juju` command, as entities, and back. No I/O."""

from . import _wire as wire
from ._changes import StatusReader
from ._entities import Builder, CharmFacts
from ._render import render_status, unread_entities
from ._wire import STRICT, Children

__all__ = ["STRICT", "Builder", "CharmFacts", "Children", "StatusReader", "render_status", "unread_entities", "wire"]

"""Status, from the API or from the `juju` command, as entities. No I/O."""

from ._changes import StatusReader
from ._wire import STRICT, Children

__all__ = ["STRICT", "Children", "StatusReader"]

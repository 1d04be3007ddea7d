"""Kubernetes as a source: any resource, listed once and then watched."""

from typing import TYPE_CHECKING

from ._object import Metadata, Object, OwnerReference

if TYPE_CHECKING:
    from ._source import Source
else:

    def __getattr__(name: str) -> object:
        """Load the source on first use: a replica needs the entities, but no client."""
        if name != "Source":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._source import Source

        return Source


__all__ = ["Metadata", "Object", "OwnerReference", "Source"]

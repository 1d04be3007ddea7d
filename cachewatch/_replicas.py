"""Sources that follow another cache, with the built-in kinds wired in. Each package loads when its kinds first come."""

from collections.abc import Mapping
from typing import Any

from cachewatch.cache import Kind
from cachewatch.replication import Rebuild, Recording, Upstream


def juju_kind(name: str, details: Mapping[str, Any]) -> Kind[Any] | None:
    from cachewatch.juju import make_kinds

    return next((kind for kind in make_kinds() if kind.name == name), None)


def kubernetes_kind(name: str, details: Mapping[str, Any]) -> Kind[Any] | None:
    from cachewatch.kubernetes import restore_kind

    return restore_kind(name, details)


_ORIGINS: Mapping[str, Rebuild] = {"juju": juju_kind, "kubernetes": kubernetes_kind}


class UpstreamSource(Upstream):
    __doc__ = Upstream.__doc__
    origins = _ORIGINS


class RecordingSource(Recording):
    origins = _ORIGINS

"""Kubernetes as a source: any resource, listed once and then watched."""

from typing import TYPE_CHECKING

from cachewatch.base import load_on_use

from ._kind import ObjectKind as ObjectKind, Serving as Serving, restore_kind as restore_kind
from ._manifests import (
    is_model as is_model,
    manifest_of as manifest_of,
    told_type as told_type,
    type_of as type_of,
    without_nulls as without_nulls,
)
from ._names import (
    is_built_in as is_built_in,
    is_object_name as is_object_name,
    may_be_same_resource as may_be_same_resource,
)
from ._object import Metadata, Object, OwnerReference, split_fields as split_fields, version_number as version_number

if TYPE_CHECKING:
    from ._blocking import BlockingClient
    from ._catching_up import has_passed as has_passed
    from ._client import Client
    from ._feed import MIN_IDLE_TIMEOUT as MIN_IDLE_TIMEOUT, ListWatchFeed as ListWatchFeed, Watched as Watched
    from ._files import FileSource as FileSource, read_pipe as read_pipe
    from ._requests import (
        EvictionRefused,
        Requests as Requests,
        choose_cluster as choose_cluster,
        object_of as object_of,
        text_at as text_at,
    )
    from ._source import Source
else:  # a replica needs the entities, but no client
    __getattr__ = load_on_use(
        __name__,
        _blocking=["BlockingClient"],
        _catching_up=["has_passed"],
        _client=["Client"],
        _requests=["EvictionRefused", "Requests", "choose_cluster", "object_of", "text_at"],
        _source=["Source"],
        _files=["FileSource", "read_pipe"],
        _feed=["ListWatchFeed", "MIN_IDLE_TIMEOUT", "Watched"],
    )

__all__ = [
    "BlockingClient",
    "Client",
    "EvictionRefused",
    "Metadata",
    "Object",
    "OwnerReference",
    "Source",
]

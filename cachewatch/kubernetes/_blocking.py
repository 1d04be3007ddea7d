"""The client for plain programs."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from cachewatch.cache import Key
from cachewatch.reading import Reader

from ._client import Client, Data, HasCache, Steps, portal_of
from ._object import Object

T = TypeVar("T")
P = ParamSpec("P")


def _blocking(
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[BlockingClient, P], T]:
    @wraps(method)
    def call(self: BlockingClient, /, *arguments: P.args, **options: P.kwargs) -> T:
        return portal_of(self._holder).block(partial(method, self._client, *arguments, **options))

    return call


class BlockingClient:
    """A `Client` whose methods block, for any thread but the cache's own.

    Args:
        cache: The handle from `start`, or the context of a reconciler or job handler that is a plain function.
        source: The name of the source, if the cache has several of Kubernetes.
    """

    def __init__(self, cache: Reader | HasCache, source: str | None = None) -> None:
        self._client = Client(cache, source)
        self._holder = cache

    delete = _blocking(Client.delete)
    """As `Client.delete`."""
    scale = _blocking(Client.scale)
    """As `Client.scale`."""
    evict = _blocking(Client.evict)
    """As `Client.evict`."""

    if TYPE_CHECKING:  # a decorator loses overloads

        @overload
        def get(self, what: Key | str | Data, name: str = ..., *, namespace: str | None = ...) -> Object | None: ...
        @overload
        def get(self, what: type[T], name: str, *, namespace: str | None = ...) -> T | None: ...
        @overload
        def get(self, what: T) -> T | None: ...
        def get(self, *arguments: Any, **options: Any) -> Any:
            """As `Client.get`."""

        @overload
        def create(self, manifest: Data, *, owner: object = ...) -> Object: ...
        @overload
        def create(self, manifest: T, *, owner: object = ...) -> T: ...
        def create(self, *arguments: Any, **options: Any) -> Any:
            """As `Client.create`."""

        @overload
        def apply(
            self,
            manifest: Data,
            *,
            owner: object = ...,
            manager: str = ...,
            force: bool = ...,
            subresource: str | None = ...,
        ) -> Object: ...
        @overload
        def apply(
            self,
            manifest: T,
            *,
            owner: object = ...,
            manager: str = ...,
            force: bool = ...,
            subresource: str | None = ...,
        ) -> T: ...
        def apply(self, *arguments: Any, **options: Any) -> Any:
            """As `Client.apply`."""

        @overload
        def update(self, value: Data, *, subresource: str | None = ...) -> Object: ...
        @overload
        def update(self, value: T, *, subresource: str | None = ...) -> T: ...
        def update(self, *arguments: Any, **options: Any) -> Any:
            """As `Client.update`."""

        @overload
        def patch(
            self,
            what: Key | str | Data,
            name: str = ...,
            *,
            namespace: str | None = ...,
            merge: Data = ...,
            json: Steps = ...,
            subresource: str | None = ...,
        ) -> Object: ...
        @overload
        def patch(
            self,
            what: type[T],
            name: str,
            *,
            namespace: str | None = ...,
            merge: Data = ...,
            json: Steps = ...,
            subresource: str | None = ...,
        ) -> T: ...
        @overload
        def patch(self, what: T, *, merge: Data = ..., json: Steps = ..., subresource: str | None = ...) -> T: ...
        def patch(self, *arguments: Any, **options: Any) -> Any:
            """As `Client.patch`."""

    else:
        get = _blocking(Client.get)
        create = _blocking(Client.create)
        apply = _blocking(Client.apply)
        update = _blocking(Client.update)
        patch = _blocking(Client.patch)

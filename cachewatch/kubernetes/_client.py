"""The client that programs, reconcilers and job handlers hold, to write to a cluster and read past the cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial, wraps
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar, cast, overload

from cachewatch.base import (
    ConfigError,
    Conflict,
    Duration,
    InvalidRecord,
    NotFound,
    check_choice,
    check_integer,
    parse_duration,
)
from cachewatch.cache import Key
from cachewatch.reading import Reader, engine_of
from cachewatch.tasks import Portal

from ._catching_up import CatchUp
from ._manifests import is_model, manifest_of, plain, type_of, with_changes
from ._object import Object
from ._requests import Requests, object_of, text_at
from .api import Resource, Verb

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])
Data: TypeAlias = Mapping[str, Any]
Steps: TypeAlias = Sequence[Mapping[str, Any]]
_Propagation: TypeAlias = Literal["Background", "Foreground", "Orphan"]

#: Without it, the server drops a misspelt field and reports success.
_STRICT = {"fieldValidation": "Strict"}


class HasCache(Protocol):
    @property
    def cache(self) -> Reader: ...


class _Target(NamedTuple):
    requests: Requests
    resource: Resource
    namespace: str
    name: str
    uid: str = ""
    cls: type | None = None  # of the result, if that is not `Object`

    def result(self, value: Object) -> Any:
        return value if self.cls is None else value.decode(self.cls)


def portal_of(cache: Reader | HasCache) -> Portal:
    """A context's own is closed when its function is cancelled, so it is looked up for each call."""
    reader = getattr(cache, "cache", cache)
    portal = isinstance(reader, Reader) and (getattr(cache, "__portal__", None) or engine_of(reader).portal)
    if not portal:
        raise ConfigError("cache", f"expected a running cache, its handle or a context, got {cache!r:.80}")
    return portal


def _on_the_caches_loop(method: F) -> F:
    @wraps(method)
    async def call(self: Client, *arguments: Any, **options: Any) -> Any:
        return await portal_of(self._holder).run(partial(method, self, *arguments, **options))

    return cast(F, call)


class Client:
    """Writes to the cluster of a Kubernetes source, with its credentials. Await it under Trio or asyncio.

    Once a write has returned, every read of the cache includes it. It waits up to 5 s for that; if the feed is later,
    lists are flagged stale and a `get` of that object raises `Stale`.

    `what` is an object, its `Key`, or a kind with a `name`. A kind is a class, or a name that kubectl takes, and need
    not be watched. `namespace` is by default the kubeconfig's. A result has the class that was given, or is an
    `Object`.

    It raises the errors of `cachewatch.store`: `NotFound`, `AlreadyExists`, `Conflict`, `InvalidRecord` (for a
    misspelt field too), or for missing rights `StoreError`. After `Unavailable`, a write may or may not have happened:
    it is never sent again for you.

    Args:
        cache: A cache, the handle from `start`, or the context of a reconciler or job handler.
        source: The name of the source, if the cache has several of Kubernetes.
    """

    def __init__(self, cache: Reader | HasCache, source: str | None = None) -> None:
        portal_of(cache)
        self._holder, self._source = cache, source
        self._engine = engine_of(cache if isinstance(cache, Reader) else cache.cache)
        self._wrote: Callable[[Object | None], None] | None = getattr(cache, "__wrote__", None)
        if source is not None:
            self._requests()

    @overload
    async def get(self, what: Key | str | Data, name: str = ..., *, namespace: str | None = ...) -> Object | None: ...
    @overload
    async def get(self, what: type[T], name: str, *, namespace: str | None = ...) -> T | None: ...
    @overload
    async def get(self, what: T) -> T | None: ...
    @_on_the_caches_loop
    async def get(self, what: object, name: str | None = None, *, namespace: str | None = None) -> Any:
        """The whole object as the server has it now, or None. It does not go through the cache."""
        target = await self._target(what, name, namespace)
        try:
            return target.result(await self._get(target))
        except NotFound:
            return None

    @overload
    async def create(self, manifest: Data, *, owner: object = ...) -> Object: ...
    @overload
    async def create(self, manifest: T, *, owner: object = ...) -> T: ...
    @_on_the_caches_loop
    async def create(self, manifest: object, *, owner: object = None) -> Any:
        """Create an object. With `metadata.generateName`, the server chooses its name.

        Args:
            manifest: The object, as a mapping or an instance of a class.
            owner: The object that controls it, with which it is deleted, and whose namespace it takes. One with a
                namespace can't own one without.
        """
        target, body = await self._placed(manifest, owner, needs_name=False)
        return target.result(await self._write("create", target, body))

    @overload
    async def apply(
        self,
        manifest: Data,
        *,
        owner: object = ...,
        manager: str = ...,
        force: bool = ...,
        subresource: str | None = ...,
    ) -> Object: ...
    @overload
    async def apply(
        self, manifest: T, *, owner: object = ..., manager: str = ..., force: bool = ..., subresource: str | None = ...
    ) -> T: ...
    @_on_the_caches_loop
    async def apply(
        self,
        manifest: object,
        *,
        owner: object = None,
        manager: str = "cachewatch",
        force: bool = True,
        subresource: str | None = None,
    ) -> Any:
        """Create or change an object by server-side apply.

        Args:
            manifest: The fields that you want set.
            owner: As for `create`.
            manager: Fields that this manager applied before, and leaves out now, are removed.
            force: Take over fields that others have set. Without it, they raise `Conflict`.
            subresource: Write to this one, such as `"status"`.
        """
        target, body = await self._placed(manifest, owner)
        params = {"fieldManager": manager, "force": "true" if force else None}
        return target.result(await self._write("apply", target, body, subresource, params))

    @overload
    async def update(self, value: Data, *, subresource: str | None = ...) -> Object: ...
    @overload
    async def update(self, value: T, *, subresource: str | None = ...) -> T: ...
    @_on_the_caches_loop
    async def update(self, value: object, *, subresource: str | None = None) -> Any:
        """Replace an object with an edited copy. Raises `Conflict` if it has changed since it was read.

        Args:
            value: It must have its `metadata.resourceVersion`. Fields that its class lacks stay as they are.
            subresource: Write to this one, such as `"status"`.
        """
        target, body = await self._placed(value, None)
        version = text_at(body, "metadata.resourceVersion")
        if target.requests.is_trimmed(target.resource):
            problem = f"the source keeps only part of {target.resource.name}, and an update would drop the rest"
            raise InvalidRecord("value", f"{problem}; use patch or apply")
        if target.cls is not None:
            if (whole := await self._get(target)).resource_version != version:
                raise Conflict(f"{whole.kind} {whole.name} has changed since it was read")
            body = with_changes(whole.decode(), manifest_of(target.result(whole)), body)
        return target.result(await self._write("update", target, body, subresource))

    @overload
    async def patch(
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
    async def patch(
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
    async def patch(self, what: T, *, merge: Data = ..., json: Steps = ..., subresource: str | None = ...) -> T: ...
    @_on_the_caches_loop
    async def patch(
        self,
        what: object,
        name: str | None = None,
        *,
        namespace: str | None = None,
        merge: Data | None = None,
        json: Steps | None = None,
        subresource: str | None = None,
    ) -> Any:
        """Change part of an object, whatever its version. To insist on one, set `metadata.resourceVersion` too.

        Args:
            merge: A JSON merge patch: mappings are merged, lists are replaced, and None removes a field.
            json: Or the steps of a JSON patch. A `test` that fails raises `InvalidRecord`.
            subresource: Write to this one, such as `"status"`.
        """
        body = plain(merge, "merge") if json is None else plain(json, "json")
        if (merge is None) == (json is None) or not isinstance(body, dict if json is None else list):
            raise InvalidRecord("patch", "expected either merge= with a mapping, or json= with a list")
        target = await self._target(what, name, namespace)
        return target.result(await self._write("patch" if json is None else "json-patch", target, body, subresource))

    @_on_the_caches_loop
    async def delete(
        self,
        what: object,
        name: str | None = None,
        *,
        namespace: str | None = None,
        grace_period: Duration | None = None,
        propagation: _Propagation = "Background",
    ) -> None:
        """Delete an object; it stays while finalizers or a grace period hold it. Given an object that another of its
        name has replaced, this raises `Conflict`.

        Args:
            grace_period: How long a Pod has to stop, in place of its own setting.
            propagation: Whether what it owns is deleted after it, before it, or not at all.
        """
        check_choice(propagation, "propagation", ("Background", "Foreground", "Orphan"))
        target = await self._target(what, name, namespace)
        await self._act("delete", target, {**_delete_options(target, grace_period), "propagationPolicy": propagation})

    @_on_the_caches_loop
    async def scale(
        self, what: object, name: str | None = None, *, namespace: str | None = None, replicas: int
    ) -> None:
        """Set the number of `replicas` of anything that has the `scale` subresource."""
        body = {"spec": {"replicas": check_integer(replicas, "replicas", 0)}}
        await self._act("patch", await self._target(what, name, namespace), body, "scale")

    @_on_the_caches_loop
    async def evict(
        self,
        what: object,
        name: str | None = None,
        *,
        namespace: str | None = None,
        grace_period: Duration | None = None,
    ) -> None:
        """As `delete`, for a Pod, if its disruption budget allows it. Otherwise this raises `EvictionRefused`."""
        target = await self._target(what, name, namespace)
        if target.resource.name != "pods":
            raise InvalidRecord("what", f"expected a Pod, got a {target.resource.kind}")
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": target.name}}
        await self._act("create", target, {**body, "deleteOptions": _delete_options(target, grace_period)}, "eviction")

    def _requests(self, source: str | None = None) -> Requests:
        if source is not None and self._source not in (None, source):
            raise InvalidRecord("what", f"expected a key of {self._source}, got one of {source}")
        return Requests.of(self._engine, source or self._source)

    async def _target(self, what: object, name: str | None, namespace: str | None) -> _Target:
        source, version, uid, cls = None, None, "", None
        if isinstance(what, type):
            (kind, version), cls = type_of(what), what
        elif isinstance(what, str):
            kind = what
        elif name is not None or namespace is not None:
            raise InvalidRecord("name", "expected a name or namespace only with a kind")
        elif isinstance(what, Key):
            source, kind, namespace, name = what
        else:
            value, cls = object_of(what, "what"), type(what) if is_model(what) else None
            kind, version, namespace, name, uid = value.kind, value.api_version, value.namespace, value.name, value.uid
        if not isinstance(name, str) or not name:
            raise InvalidRecord("name", f"expected text, got {name!r:.80}")
        resource = await (requests := self._requests(source)).resource(kind, version)
        if resource.namespaced and cls is not None and cls is not what and not namespace:  # its class may lack it
            raise InvalidRecord("what", "expected it to have its metadata.namespace")
        return _checked(requests, resource, namespace, name, uid, cls)

    async def _placed(self, value: object, owner: object, *, needs_name: bool = True) -> tuple[_Target, dict[str, Any]]:
        requests, body = self._requests(), manifest_of(value)
        resource = await requests.place(body, None if owner is None else object_of(owner, "owner"))
        body["metadata"].pop("managedFields", None)
        name = text_at(body, "metadata.name") if needs_name else ""
        cls = type(value) if is_model(value) else None
        return _checked(requests, resource, body["metadata"].get("namespace"), name, "", cls), body

    async def _get(self, target: _Target) -> Object:
        requests, resource, namespace, name, *_ = target
        return requests.object(await requests.call("get", resource, namespace, name))

    async def _write(
        self, verb: Verb, target: _Target, body: object, subresource: str | None = None, params: Data | None = None
    ) -> Object:
        """A request whose answer is the object."""
        if subresource == "scale":
            raise InvalidRecord("subresource", "expected one that holds the object itself; use scale()")
        requests, resource, namespace, name, *_ = target
        catch_up = self._catch_up(target)
        before = catch_up and catch_up.cached(name)
        if catch_up and name:
            await catch_up.before(name, may_remove=False)
        options = {"body": body, "subresource": subresource, "params": {**_STRICT, **(params or {})}}
        result = requests.object(await requests.call(verb, resource, namespace, name or None, **options))
        if self._wrote and not (before and before.resource_version == result.resource_version):
            self._wrote(result)
        if catch_up := self._catch_up(target, catch_up):
            await catch_up.after(result.name, result)
        return result

    async def _act(self, verb: Verb, target: _Target, body: object, subresource: str | None = None) -> None:
        """A request whose answer does not say what became of the object."""
        requests, resource, namespace, name, *_ = target
        if catch_up := self._catch_up(target):
            await catch_up.before(name, may_remove=subresource != "scale")
        await requests.call(verb, resource, namespace, name, body=body, subresource=subresource)
        if self._wrote:
            self._wrote(None)
        if catch_up := self._catch_up(target, catch_up):
            await catch_up.after(name, None)

    def _catch_up(self, target: _Target, known: CatchUp | None = None) -> CatchUp | None:
        """None if no feed has begun to follow the object. One that begins later will ask the server for it."""
        source = target.requests.source
        state = self._engine.state.sources.get(source.name)
        feed = state and state.feeds.get(target.requests.feed_name(target.resource, target.namespace) or "")
        if not feed:
            return None
        if known is not None and known.feed is feed:
            return known
        return CatchUp(self._engine, source.shared, feed, target.resource, target.namespace)


def _checked(
    requests: Requests, resource: Resource, namespace: object, name: str, uid: str, cls: type | None
) -> _Target:
    if not isinstance(namespace, str | None):
        raise InvalidRecord("namespace", f"expected text, got {namespace!r:.80}")
    namespace = requests.namespace(resource, namespace)
    for field, text in (("namespace", namespace), ("name", name)):
        if text in (".", "..") or "/" in text:
            raise InvalidRecord(field, f"{text!r:.80} cannot name anything in Kubernetes")
    return _Target(requests, resource, namespace, name, uid, None if cls is Object else cls)


def _delete_options(target: _Target, grace_period: Duration | None) -> dict[str, Any]:
    options: dict[str, Any] = {"preconditions": {"uid": target.uid}} if target.uid else {}
    if grace_period is not None:
        options["gracePeriodSeconds"] = math.ceil(parse_duration(grace_period, "grace_period", allow_zero=True))
    return options

"""Which resources the server has, by the names that kubectl takes. It is asked as seldom as possible."""

import contextlib
import itertools
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote

import attrs
import msgspec
import trio

from cachewatch.base import FeedError, suggest
from cachewatch.net import Response

from ._answers import APIError, NotFound

_NEEDS_NO_QUOTING = re.compile(r"[A-Za-z0-9./:_-]*").fullmatch
T = TypeVar("T")
#: GETs a path with extra headers, on behalf of an action that errors name.
Fetch: TypeAlias = Callable[[str, str, dict[str, str]], Awaitable[Response]]
#: Seconds for which an answer that lacks a name stands for every feed that asks.
MISS_INTERVAL = 1
_AGGREGATED = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json"


class UnknownResource(FeedError):
    """Discovery lists no resource by this name. `certain` is false if some API group could not be asked."""

    def __init__(self, message: str, *, certain: bool) -> None:
        super().__init__(message, retry_after=2)
        self.certain = certain


@attrs.frozen
class Resource:
    group: str
    version: str
    plural: str
    kind: str
    namespaced: bool = True
    singular: str = ""
    short_names: tuple[str, ...] = ()
    verbs: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """As `kubectl api-resources -o name` prints it: `pods`, `deployments.apps`."""
        return f"{self.plural}.{self.group}" if self.group else self.plural

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    def spellings(self, *, short: bool = True) -> set[str]:
        words = {self.plural, self.singular, self.kind, self.kind.lower(), *(self.short_names if short else ())} - {""}
        endings = ("", f".{self.group}", f".{self.version}.{self.group}") if self.group else ("", f".{self.version}.")
        return {word + ending for word in words for ending in endings}

    def path(self, namespace: str | None = None, name: str | None = None, subresource: str | None = None) -> str:
        """Raises `ValueError` for a name that would lead elsewhere."""
        parts = ["apis", self.group, self.version] if self.group else ["api", self.version]
        parts += ["namespaces", namespace] if namespace and self.namespaced else []
        parts += [part for part in (self.plural, name, subresource) if part is not None]
        for part in parts:
            if part in ("", ".", "..") or "/" in part:
                raise ValueError(f"{part!r} cannot name anything in Kubernetes")
        path = "/" + "/".join(parts)
        return path if _NEEDS_NO_QUOTING(path) else quote(path, safe=":/")


def find_resource(name: str, resources: Iterable[Resource]) -> Resource | None:
    """The first that goes by this name, in any case: by a full name, else a short one, else the start of its group."""
    name, resources = name.lower(), list(resources)
    word, dot, group = name.partition(".")
    matches = itertools.chain(
        (each for each in resources if name in each.spellings(short=False)),
        (each for each in resources if name in each.spellings()),
        (each for each in resources if dot and each.group.startswith(group) and word in each.spellings()),
    )
    return next(matches, None)


def own_spellings(served: Sequence[Resource]) -> dict[str, set[str]]:
    """By resource, the names that kubectl takes for it and no other: "pods" never means pods.metrics.k8s.io."""
    owners: dict[str, str] = {}
    for with_short in (False, True):
        for resource in served:
            for spelling in resource.spellings(short=with_short):
                owners.setdefault(spelling, resource.name)
    spellings: dict[str, set[str]] = {resource.name: set() for resource in served}
    for spelling, name in owners.items():
        spellings[name].add(spelling)
    return spellings


class _ResponseKind(msgspec.Struct):
    kind: str = ""


class _Entry(msgspec.Struct, rename="camel"):
    """A resource in either format: that of one group version, or the aggregated one."""

    name: str = ""
    kind: str = ""
    namespaced: bool = False
    singular_name: str = ""
    resource: str = ""
    response_kind: _ResponseKind | None = None
    scope: str = ""
    singular_resource: str = ""
    short_names: list[str] | None = None
    verbs: list[str] | None = None
    categories: list[str] | None = None


class _Version(msgspec.Struct):
    version: str = ""
    resources: list[dict[str, Any] | None] | None = None
    freshness: str = ""


class _Named(msgspec.Struct):
    name: str = ""


class _Group(msgspec.Struct, rename="camel"):
    name: str = ""
    metadata: _Named | None = None
    versions: list[_Version] | None = None  # in order of preference
    preferred_version: _Version | None = None


class _Groups(msgspec.Struct):
    items: list[_Group] | None = None
    groups: list[_Group] | None = None  # from servers before 1.30, without resources


class Discovery:
    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._lock = trio.Lock()
        self._at_once = trio.Semaphore(16)
        self._core: list[Resource] = []
        self._grouped: list[Resource] = []
        self._found: dict[str, Resource] = {}
        self._silent_groups: set[str] = set()
        self._etag = ""
        self._asked_at = -math.inf
        self._in_doubt = False

    async def find(self, name: str) -> Resource:
        """The resource that kubectl would take this name for. Raises `UnknownResource`."""
        if (found := self._found.get(name)) is None:
            found = self._found[name] = await self._look_up(name)
        return found

    async def served(self) -> tuple[list[Resource], set[str]]:
        """All that the server has now, in kubectl's order of preference, and the groups that gave no answer."""
        action = "discover the resources"
        async with self._lock:
            await self._ask_core(action)
            await self._ask_groups(action)
            return self._core + self._grouped, self._silent_groups

    async def _look_up(self, name: str) -> Resource:
        action = f"discover {name}"
        async with self._lock:
            try:
                await self._ask_core(action)
            except APIError as error:
                # Without the core group, a bare `pods` could be taken for pods.metrics.k8s.io.
                if error.code == 401 or not name.partition(".")[2] or name.endswith("."):
                    raise
            if (found := find_resource(name, self._core)) and name.lower() not in found.short_names:
                return found
            missing = find_resource(name, self._core + self._grouped) is None or self._asked_at == -math.inf
            if self._in_doubt or (missing and not 0 <= trio.current_time() - self._asked_at < MISS_INTERVAL):
                try:
                    await self._ask_groups(action)
                except APIError:
                    if not found:
                        raise
        if found := find_resource(name, self._core + self._grouped):
            return found
        raise self._unknown(name)

    def _unknown(self, name: str) -> UnknownResource:
        resources, (_, _, start) = self._core + self._grouped, name.lower().partition(".")
        silent = sorted(each for each in self._silent_groups if each.startswith(start) or start.endswith(f".{each}"))
        if members := dict.fromkeys(each.name for each in resources if name.lower() in each.categories):
            hint = f"; it is a category, so name its resources: {','.join(members)}"
        elif silent:
            hint = f"; no answer from {', '.join(silent)}"
        else:
            hint = suggest(name, [spelling for each in resources for spelling in (each.plural, each.name)])
        return UnknownResource(f'the server has no resource "{name}"{hint}', certain=not silent)

    def forget(self) -> None:
        """Ask again next time: something that was listed has turned out not to be there."""
        self._in_doubt = True
        self._found.clear()

    async def _ask_core(self, action: str) -> None:
        with contextlib.suppress(NotFound):  # a server may have custom resources alone
            self._core = self._core or list(_resources("", await self._get(action, "/api/v1", _Version), "v1"))

    async def _ask_groups(self, action: str) -> None:
        headers = {"Accept": _AGGREGATED} | ({"If-None-Match": self._etag} if self._etag else {})
        answer = await self._fetch(action, "/apis", headers)
        if answer.status != 304:
            await self._take_groups(action, answer)
        self._asked_at, self._in_doubt = trio.current_time(), False

    async def _take_groups(self, action: str, answer: Response) -> None:
        listing = _decode(action, answer, _Groups)
        if listing.items is None and listing.groups is None:
            raise FeedError(f"cannot {action}: the answer is not a list of API groups")
        async with trio.open_nursery() as nursery:  # together, so that groups that hang share one wait
            for group in listing.groups or ():
                for version in group.versions or ():
                    nursery.start_soon(self._fill_in, action, group.name, version)
        self._grouped, self._silent_groups = [], set()
        for group in listing.items or listing.groups or ():
            name = group.metadata.name if group.metadata else group.name
            preferred = group.preferred_version and group.preferred_version.version
            for version in sorted(group.versions or (), key=lambda each: each.version != preferred):
                self._grouped += _resources(name, version, version.version)
                if version.freshness == "Stale":
                    self._silent_groups.add(name)
        self._etag = answer.headers.get("etag", "") if listing.items else ""

    async def _fill_in(self, action: str, group: str, version: _Version) -> None:
        try:
            async with self._at_once:
                path = quote(f"/apis/{group}/{version.version}")
                version.resources = (await self._get(action, path, _Version)).resources
        except FeedError:  # one broken extension server must not hide the others
            version.freshness = "Stale"

    async def _get(self, action: str, path: str, cls: type[T]) -> T:
        return _decode(action, await self._fetch(action, path, {"Accept": "application/json"}), cls)


def _decode(action: str, answer: Response, cls: type[T]) -> T:
    try:
        return msgspec.json.decode(answer.body, type=cls)
    except ValueError as error:
        raise APIError(f"cannot {action}: the answer is not from a Kubernetes API ({error})", answer.status) from None


def _resources(group: str, listed: _Version, version: str) -> Iterator[Resource]:
    for fields in listed.resources or ():
        try:
            entry = msgspec.convert({key: value for key, value in (fields or {}).items() if value is not None}, _Entry)
        except msgspec.ValidationError:  # one odd entry must not hide the others
            listed.freshness = "Stale"
            continue
        kind = entry.response_kind.kind if entry.response_kind else entry.kind
        # An aggregated entry without a kind only holds subresources.
        if (plural := entry.name or (kind and entry.resource)) and "/" not in plural:
            yield Resource(
                group,
                version,
                plural,
                kind=kind,
                namespaced=entry.namespaced or entry.scope == "Namespaced",
                singular=entry.singular_resource or entry.singular_name,
                short_names=tuple(entry.short_names or ()),
                verbs=tuple(entry.verbs or ()),
                categories=tuple(entry.categories or ()),
            )

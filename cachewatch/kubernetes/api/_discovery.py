"""Which resources the server has, by the names that kubectl takes. It is asked as seldom as possible."""

import math
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeAlias, TypeVar
from urllib.parse import quote

import attrs
import msgspec
import trio

from cachewatch.base import FeedError, suggest
from cachewatch.net import Response

from ._answers import APIError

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
    """The first that goes by this name, in any case. A full name wins over another's short name."""
    name, listed = name.lower(), list(resources)
    for with_short in (False, True):
        for resource in listed:
            if name in resource.spellings(short=with_short):
                return resource
    return None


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


class _Version(msgspec.Struct):
    version: str = ""
    resources: list[_Entry] | None = None
    freshness: str = ""


class _Named(msgspec.Struct):
    name: str = ""


class _Group(msgspec.Struct, rename="camel"):
    name: str = ""
    metadata: _Named | None = None
    versions: list[_Version] | None = None  # the preferred one first


class _Groups(msgspec.Struct):
    items: list[_Group] | None = None
    groups: list[_Group] | None = None  # from servers before 1.30, without resources


class Discovery:
    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._lock = trio.Lock()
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

    async def _look_up(self, name: str) -> Resource:
        action = f"discover {name}"
        async with self._lock:
            if not self._core:
                self._core = list(_resources("", await self._get(action, "/api/v1", _Version), "v1"))
            if found := find_resource(name, self._core):
                return found
            missing = find_resource(name, self._grouped) is None
            if self._in_doubt or (missing and not 0 <= trio.current_time() - self._asked_at < MISS_INTERVAL):
                await self._ask_groups(action)
                self._asked_at, self._in_doubt = trio.current_time(), False
        if found := find_resource(name, self._grouped):
            return found
        known = [each for resource in self._core + self._grouped for each in (resource.plural, resource.name)]
        silent = sorted(group for group in self._silent_groups if "." not in name or name.endswith(f".{group}"))
        hint = f"; no answer from {', '.join(silent)}" if silent else suggest(name, known)
        raise UnknownResource(f'the server has no resource "{name}"{hint}', certain=not silent)

    def forget(self) -> None:
        """Ask again next time: something that was listed has turned out not to be there."""
        self._in_doubt = True
        self._found.clear()

    async def _ask_groups(self, action: str) -> None:
        headers = {"Accept": _AGGREGATED} | ({"If-None-Match": self._etag} if self._etag else {})
        answer = await self._fetch(action, "/apis", headers)
        if answer.status == 304:
            return
        listing = _decode(action, answer, _Groups)
        if listing.items is None and listing.groups is None:
            raise FeedError(f"cannot {action}: the answer is not a list of API groups")
        for group in listing.groups or ():
            async with trio.open_nursery() as nursery:
                for version in group.versions or ():
                    nursery.start_soon(self._fill_in, action, group.name, version)
        self._grouped, self._silent_groups = [], set()
        for group in listing.items or listing.groups or ():
            name = group.metadata.name if group.metadata else group.name
            for version in group.versions or ():
                self._grouped += _resources(name, version, version.version)
                if version.freshness == "Stale":
                    self._silent_groups.add(name)
        self._etag = answer.headers.get("etag", "") if listing.items else ""

    async def _fill_in(self, action: str, group: str, version: _Version) -> None:
        try:
            version.resources = (await self._get(action, f"/apis/{group}/{version.version}", _Version)).resources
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
    for entry in listed.resources or ():
        if (plural := entry.resource or entry.name) and "/" not in plural:
            yield Resource(
                group,
                version,
                plural,
                kind=entry.response_kind.kind if entry.response_kind else entry.kind,
                namespaced=entry.namespaced or entry.scope == "Namespaced",
                singular=entry.singular_resource or entry.singular_name,
                short_names=tuple(entry.short_names or ()),
                verbs=tuple(entry.verbs or ()),
            )

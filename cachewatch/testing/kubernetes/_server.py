"""The fake's API: a request in, and a status and plain data out. Nothing here waits."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from cachewatch.base import load_yaml
from cachewatch.cache import at
from cachewatch.server.kubernetes import (
    MAX_BODY_SIZE,
    Call,
    StatusError,
    describe_resource,
    discovery_document,
    key_fields,
    make_token,
    parse_fields,
    read_start,
    too_new,
)

from ._storage import Place, Storage, place_of, with_metadata
from ._types import Json, NotModelled, Type, server_version
from ._writes import APPLY, Supply, Target

_PARAMETERS = {
    *("labelSelector", "fieldSelector", "limit", "continue", "resourceVersion", "resourceVersionMatch"),
    *("watch", "allowWatchBookmarks", "timeoutSeconds", "timeout", "fieldManager", "fieldValidation", "force"),
}
_NO_SUCH_PATH = "the server could not find the requested resource"


class View:
    """The objects that a list or watch selects, in the form that it asks for."""

    def __init__(self, type: Type, call: Call, accept: str) -> None:
        self.type, self._labels, self._fields = type, call.labels(), parse_fields(call.field_selector)
        self._namespace = call.namespace if type.resource.namespaced else ""
        self.is_partial = "as=PartialObjectMetadata" in accept
        keys = key_fields(type.name, namespaced=type.resource.namespaced, built_in=not type.is_custom)
        for term in self._fields:
            if term.field not in (*keys, *type.selectable):
                if type.is_custom or type.name == "configmaps" or term.field == "metadata.namespace":
                    raise StatusError(400, f"field label not supported: {term.field}")
                raise NotModelled(f"a field selector on {term.field} of {type.name}")

    def has(self, value: Json | None) -> bool:
        if value is None or self._namespace not in ("", place_of(value)[0]):
            return False
        fields = all(term.holds(self.type.name, lambda _: value) for term in self._fields)
        return fields and all(each.matches(at(value, "metadata.labels", {})) for each in self._labels)

    def select(self, table: dict[Place, Json], after: Place | None = None) -> list[Json]:
        """Those that follow a key, in etcd's order: "a-b/x" comes before "a/x"."""
        by_key = {"/".join(place): value for place, value in table.items()}
        start = "/".join(after or ())
        return [by_key[key] for key in sorted(by_key) if key > start and self.has(by_key[key])]

    def show(self, value: Json) -> Json:
        if self.is_partial:
            return {"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1", "metadata": value["metadata"]}
        return value | {"apiVersion": self.type.resource.api_version, "kind": self.type.resource.kind}


class Watch:
    """A place in the history. Use it under the server's lock."""

    def __init__(self, storage: Storage, view: View, call: Call) -> None:
        start = read_start(call)
        self._storage, self.view = storage, view
        self._version = start.version or storage.version
        self._initial = view.select(storage.tables[view.type.name]) if start.initial else []
        self._has_bookmarks = call.flag("allowWatchBookmarks")
        self.is_over = False

    def events(self, *, last: bool = False) -> Iterator[Json]:
        storage, view, initial, self._initial = self._storage, self.view, self._initial, []
        yield from ({"type": "ADDED", "object": view.show(each)} for each in initial)
        try:
            changes = storage.changes_since(self._version)
        except StatusError as error:
            self.is_over = True
            yield {"type": "ERROR", "object": error.status()}
            return
        for version, resource, old, new, _ in changes:
            if resource == view.type.name and new and view.has(new):
                yield {"type": "MODIFIED" if view.has(old) else "ADDED", "object": view.show(new)}
            elif resource == view.type.name and old and view.has(old):
                yield {"type": "DELETED", "object": view.show(with_metadata(old, resourceVersion=str(version)))}
        self._version = max(self._version, storage.version)
        self.is_over = last or not any(each.resource == view.type.resource for each in storage.types)
        if last and self._has_bookmarks:
            yield {"type": "BOOKMARK", "object": view.show({"metadata": {"resourceVersion": str(self._version)}})}


class Server:
    def __init__(self, changed: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self.storage = Storage(changed)
        self._supply = Supply()

    def answer(self, call: Call, body: bytes, content_type: str, accept: str) -> tuple[int, Json | Watch]:
        """Raises `NotModelled`."""
        with self.lock:
            try:
                return self._route(call, body, content_type, accept) if call.resource else (200, self._describe(call))
            except StatusError as error:
                return error.code, error.status()
            finally:
                self.storage.collect_garbage()

    def _route(self, call: Call, content: bytes, content_type: str, accept: str) -> tuple[int, Json | Watch]:
        type = self._type_of(call)
        given = {pair.partition("=")[0] for pair in call.parameters.text.split("&") if pair}
        if unknown := given - _PARAMETERS:
            raise NotModelled(f"the parameter {min(unknown)}")
        if "as=Table" in accept:  # as an old server would, since the client then does without columns
            raise StatusError(406, "only JSON objects and their metadata are served")
        if len(content) > MAX_BODY_SIZE:
            raise StatusError(413, f"Request entity too large: limit is {MAX_BODY_SIZE}")
        body, target = _read_body(content, content_type), Target(self.storage, self._supply, type, call)
        if call.verb != "patch" and not isinstance(body, dict):
            raise StatusError(400, "the body is not an object")
        match call.verb, call.subresource:
            case "get", "" | "status" | "scale":
                return 200, View(type, call, accept).show(target.get()) if not call.subresource else target.get()
            case "list", "":
                return 200, self._list(View(type, call, accept), call)
            case "watch", "":
                return 200, Watch(self.storage, View(type, call, accept), call)
            case "create", "" if type.resource.namespaced and not call.namespace:
                raise StatusError(405, "the server does not allow this method on the requested resource")
            case "create", "" if not call.name:
                return target.create(body)
            case "create", "eviction":
                return target.evict(body)
            case "update", "" | "status" | "scale":
                return target.update(body)
            case "patch", "" | "status" | "scale":
                return target.patch(content_type, body)
            case "delete", "":
                return target.delete(body)
        raise NotModelled("this verb or subresource")

    def _type_of(self, call: Call) -> Type:
        for type in self.storage.types:
            if (type.name, type.resource.version) == (call.kind_name, call.version):
                if not type.schema or type.needs_conversion:
                    raise NotModelled("conversion between versions" if type.schema else f"the resource {type.name}")
                is_placed = type.resource.namespaced or not call.namespace or type.name == "namespaces"
                if is_placed and call.subresource in ("", *type.subresources):
                    return type
        raise StatusError(404, _NO_SUCH_PATH)

    def _list(self, view: View, call: Call) -> Json:
        start, resource = read_start(call), view.type.resource
        if start.version > self.storage.version:
            raise too_new(start.version, self.storage.version)
        version = start.version if start.match == "exact" else self.storage.version
        selected = view.select(self.storage.table_at(resource.name, version), start.after)
        page = selected[: max(call.integer("limit"), 0) or None]
        more = {"continue": make_token(version, place_of(page[-1]))} if len(page) < len(selected) else {}
        head = view.show({"metadata": {"resourceVersion": str(version), **more}})
        items = [view.show(each) for each in page]
        if not (view.type.is_custom or view.is_partial):
            for item in items:
                del item["apiVersion"], item["kind"]
        return head | {"kind": f"{head['kind']}List", "items": items}

    def _describe(self, call: Call) -> Json:
        match call.verb, call.segments:
            case "get", ["version"]:
                return server_version()
            case "get", ["apis"] | ["api" | "apis", _] | ["apis", _, _]:
                resources = (type.resource for type in self.storage.types)
                listed = ((it.api_version, describe_resource(it.plural, it.kind, it.verbs, it)) for it in resources)
                if (document := discovery_document(call, listed)) is None:
                    raise StatusError(404, _NO_SUCH_PATH)
                return document
            case "get", ["openapi", *_]:  # a cache does without it, and would read it in a thread
                raise StatusError(404, _NO_SUCH_PATH)
        raise NotModelled("this path")


def _read_body(content: bytes, content_type: str) -> Any:
    try:
        if content_type == APPLY and not content.startswith(b"{"):
            return load_yaml(content.decode(), strict=True)
        return msgspec.json.decode(content or b"{}")
    except ValueError as error:
        raise StatusError(400, f"the body cannot be read: {error}") from None

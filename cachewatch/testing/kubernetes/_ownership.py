"""Server-side apply: which manager owns which field, as `metadata.managedFields` keeps it."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from cachewatch.server.kubernetes import StatusError

from ._schemas import PRESERVES, field_schema
from ._types import Json, Type

#: Its steps are written as in FieldsV1: `f:NAME`, `k:{KEYS}` or `v:VALUE`.
Path: TypeAlias = tuple[str, ...]

_BRANCH = object()
_OWNED_METADATA = ("f:labels", "f:annotations", "f:finalizers", "f:ownerReferences", "f:generateName")


class Manager(NamedTuple):
    name: str
    operation: str
    subresource: str = ""


def _parts(value: Any, schema: Json) -> dict[str, tuple[Any, Json]] | None:
    """What can be owned separately within a value, each with its schema. None if it is owned as a whole."""
    if isinstance(value, dict) and schema.get("x-kubernetes-map-type") != "atomic":
        return {f"f:{name}": (item, field_schema(schema, name) or {PRESERVES: True}) for name, item in value.items()}
    if isinstance(value, list) and schema.get("x-kubernetes-list-type", "atomic") != "atomic":
        return {_step(item, schema): (item, schema["items"]) for item in value}
    return None


def _step(item: Any, schema: Json) -> str:
    prefix = "v"
    if (names := schema.get("x-kubernetes-list-map-keys")) and isinstance(item, dict):
        declared = schema["items"]["properties"]
        prefix, item = "k", {name: item.get(name, declared[name].get("default")) for name in names}
    return f"{prefix}:{json.dumps(item, sort_keys=True, separators=(',', ':'))}"


def _walk(value: Any, schema: Json, path: Path = ()) -> Iterator[tuple[Path, Any, bool]]:
    """Each path, with its value if that is a whole, and whether an applier comes to own it by naming it."""
    for step, (item, inner) in (_parts(value, schema) or {}).items():
        parts = _parts(item, inner)
        is_member = parts is None or item == {} or step[2:] not in schema.get("properties", ())
        yield (*path, step), item if parts is None else _BRANCH, is_member
        yield from _walk(item, inner, (*path, step))


def _empty_struct(schema: Json) -> Json:
    fields = schema.get("properties", {})
    lists: Json = {name: [] for name in schema.get("required", ()) if "items" in fields[name]}
    return lists | {name: _empty_struct(each) for name, each in fields.items() if each.get("default") == {}}


def _can_be_owned(path: Path) -> bool:
    if path[0] == "f:metadata":
        return len(path) > 1 and path[1] in _OWNED_METADATA
    return path[0] not in ("f:apiVersion", "f:kind")


def _merged(live: Any, wanted: Any, schema: Json) -> Any:
    old, new = _parts(live, schema), _parts(wanted, schema)
    if old is None or new is None or type(live) is not type(wanted):
        return wanted
    order, pending = [], list(new)
    for step in old:  # the applier's items keep its order, and others' keep their places
        if step not in new:
            order.append(step)
        elif step == next((each for each in pending if each in old), None):
            end = pending.index(step) + 1
            order, pending = order + pending[:end], pending[end:]
    items = {s: _merged(old.get(s, [None])[0], *new[s]) if s in new else old[s][0] for s in order + pending}
    return _joined(live, items)


def _without(value: Any, schema: Json, paths: set[Path], path: Path = ()) -> Any:
    if (parts := _parts(value, schema)) is None:
        return value
    return _joined(
        value, {s: _without(*part, paths, (*path, s)) for s, part in parts.items() if (*path, s) not in paths}
    )


def _joined(like: Any, items: Json) -> Any:
    return list(items.values()) if isinstance(like, list) else {step[2:]: item for step, item in items.items()}


def _with_parents(paths: Iterable[Path]) -> set[Path]:
    """An item of a list is not kept by those who own only a part of it, but a named field is."""
    return {p[:n] for p in paths for n in range(1, len(p) + 1) if n == len(p) or p[n - 1].startswith("f:")}


def _read(tree: Json, path: Path = ()) -> Iterator[Path]:
    if path and (not tree or "." in tree):
        yield path
    for step in tree.keys() - {"."}:
        yield from _read(tree[step], (*path, step))


def _written(paths: set[Path]) -> Json:
    tree: Json = {}
    for path in sorted(paths):
        node = tree
        for depth, step in enumerate(path):
            if not node and path[:depth] in paths:
                node["."] = {}
            node = node.setdefault(step, {})
    return tree


def _dotted(path: Path) -> str:
    return "".join(f".{step[2:]}" if step.startswith("f:") else f"[{step[2:]}]" for step in path)


class Ownership:
    """The managers of one object, through one write by `manager`."""

    def __init__(self, old: Json | None, type: Type, manager: Manager) -> None:
        # A built-in object starts as its empty struct, whose fields nobody comes to own by creating it.
        empty = {} if type.is_custom else _empty_struct(type.schema)
        self._empty = {path for path, _, _ in _walk(empty, type.schema)}
        self._live = live = old or empty
        self._schema, self._manager, self._has_status = type.schema, manager, "status" in type.subresources
        entries = live.get("metadata", {}).get("managedFields", ())
        self._entries = {Manager(it["manager"], it["operation"], it.get("subresource", "")): it for it in entries}
        self._owned = {manager: set(_read(entry["fieldsV1"])) for manager, entry in self._entries.items()}
        self._has_changed = False
        # Once an object has no managers, the server tracks none until the next apply.
        self._is_tracked = bool(entries) or old is None

    def update(self, new: Json, *, claims: bool = True) -> None:
        changed, removed = self._compare(new)
        self._take(changed | removed)
        if self._is_tracked and claims:
            self._owned[self._manager] = self._owned.get(self._manager, set()) | changed

    def apply(self, wanted: Json, *, force: bool) -> Json:
        """The object with these fields in it, and without those that only this manager's last apply had."""
        self._check_keys(wanted, self._schema)
        if not self._is_tracked:
            present = {path for path, _, _ in _walk(self._live, self._schema)} - self._empty
            self._owned[Manager("before-first-apply", "Update")] = set(filter(self._may_write, present))
        before = self._owned.get(self._manager, set())
        ours = {path for path, _, is_member in _walk(wanted, self._schema) if is_member and self._may_write(path)}
        self._owned[self._manager] = ours
        dropped = _with_parents(before) - _with_parents(set().union(*self._owned.values())) - {("f:metadata",)}
        new: Json = _without(_merged(self._live, wanted, self._schema), self._schema, dropped)
        changed, removed = self._compare(new)
        others = [(each, paths) for each, paths in self._owned.items() if each != self._manager]
        causes = [
            {"reason": "FieldManagerConflict", "message": f'conflict with "{each.name}"', "field": _dotted(path)}
            for each, paths in others
            for path in sorted(paths & changed)
        ]
        if causes and not force:
            said = ", ".join(f"{cause['message']}: {cause['field']}" for cause in causes)
            count = f"{len(causes)} conflict{'s' * (len(causes) > 1)}"
            raise StatusError(409, f"Apply failed with {count}: {said}", causes=causes)
        self._take(changed | removed)
        self._owned[self._manager] = ours
        return new

    def entries(self, api_version: str, now: str) -> list[Json]:
        entries = []
        for manager, paths in self._owned.items():
            entry = self._entries.get(manager)
            if entry is None or (manager == self._manager and self._has_changed):
                entry = {
                    "manager": manager.name,
                    "operation": manager.operation,
                    "apiVersion": api_version,
                    "time": now,
                }
                entry |= {"subresource": manager.subresource} if manager.subresource else {}
            if paths:
                entries.append(entry | {"fieldsType": "FieldsV1", "fieldsV1": _written(paths)})
        return sorted(entries, key=lambda each: (each["operation"], each["time"], each["manager"]))

    def _may_write(self, path: Path) -> bool:
        is_status = path[0] == "f:status"
        return _can_be_owned(path) and (not self._has_status or is_status == (self._manager.subresource == "status"))

    def _compare(self, new: Json) -> tuple[set[Path], set[Path]]:
        before, after = (
            {p: v for p, v, _ in _walk(it, self._schema) if self._may_write(p)} for it in (self._live, new)
        )
        return {path for path, value in after.items() if before.get(path, ...) != value}, before.keys() - after.keys()

    def _take(self, paths: set[Path]) -> None:
        self._has_changed = bool(paths)
        self._owned = {manager: owned - paths for manager, owned in self._owned.items()}

    def _check_keys(self, value: Any, schema: Json) -> None:
        parts = _parts(value, schema)
        if parts is not None and len(parts) < len(value):
            raise StatusError(500, "failed to create typed patch object: duplicate entries in a list")
        for part in (parts or {}).values():
            self._check_keys(*part)

"""Conditions, and the writes to one Kubernetes source's objects. Each is skipped if it would change nothing."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import msgspec
import trio
from attrs import validators

from cachewatch.base import describe_error, format_time, printable
from cachewatch.cache import Key, State, feed_doubt
from cachewatch.kubernetes import Object, ObjectKind, Requests, Source, is_model, manifest_of, text_at, without_nulls
from cachewatch.kubernetes.api import Resource
from cachewatch.store import (
    AlreadyExists,
    Conflict,
    InvalidRecord,
    NotFound,
    Written,
    checked_data,
    same_data,
)
from cachewatch.tasks import wall_time

from ._own_writes import OwnWrites

_STATUS_TEXT = {True: "True", False: "False", None: "Unknown"}
_IS_WORD: Any = [validators.instance_of(str), validators.min_len(1)]

_encode_sorted = msgspec.json.Encoder(order="sorted").encode

#: Is told of each write that changed something: where the cache will show it, if it will, and the new value.
Wrote = Callable[[Written | None, Any], None]

_EVENTS = Resource("", "v1", "events", "Event")
#: Seconds for which an object's last event is not recorded again.
_EVENT_PAUSE = 600
_REMEMBERED = 10_000


@attrs.frozen
class Condition:
    """One aspect of an object's state.

    Its `observedGeneration` follows the object, and its `lastTransitionTime` moves only when its status does.

    Attributes:
        type: Its name, such as `Ready`. An object has one condition of each type.
        status: Whether it holds. None is "Unknown".
        reason: Why, in one word, for programs.
        message: Why, for people.
    """

    type: str = attrs.field(validator=_IS_WORD)
    status: bool | None = attrs.field(validator=validators.optional(validators.instance_of(bool)))
    reason: str = attrs.field(validator=_IS_WORD)
    message: str = attrs.field(default="", validator=validators.instance_of(str))


def brief(error: BaseException) -> str:
    """One short line that any status can hold."""
    return printable(describe_error(error))[:300]


def timestamp() -> str:
    return format_time(int(wall_time()))


def next_status(
    old: Mapping[str, Any], fields: Mapping[str, Any], conditions: Iterable[Condition], generation: int
) -> dict[str, Any]:
    """The status with these fields and conditions set. A field given as None is removed."""
    status = {key: value for key, value in {**old, **fields}.items() if value is not None or key not in fields}
    if listed := list(conditions):
        by_type = {each.get("type"): each for each in status.get("conditions") or () if isinstance(each, Mapping)}
        for condition in listed:
            before, text = by_type.get(condition.type, {}), _STATUS_TEXT[condition.status]
            since = before.get("lastTransitionTime") if before.get("status") == text else None
            by_type[condition.type] = {
                "type": condition.type,
                "status": text,
                "reason": condition.reason,
                "message": condition.message,
                "observedGeneration": generation,
                "lastTransitionTime": since or timestamp(),
            }
        status["conditions"] = list(by_type.values())
    return status


def checked_manifest(manifest: object) -> dict[str, Any]:
    """A plain copy without nulls."""
    data = manifest if isinstance(manifest, Mapping) and not is_model(manifest) else manifest_of(manifest)
    copy: dict[str, Any] = without_nulls(checked_data("manifest", data))
    text_at(copy, "metadata.name")
    return copy


def contains(actual: Any, wanted: Any) -> bool:
    """Whether every wanted value is in place. The server leaves out what is empty, and adds defaults."""
    if isinstance(wanted, dict):
        actual = {} if actual is None else actual
        return isinstance(actual, dict) and all(contains(actual.get(key), item) for key, item in wanted.items())
    if isinstance(wanted, list):
        actual = [] if actual is None else actual
        return isinstance(actual, list) and len(actual) == len(wanted) and all(map(contains, actual, wanted))
    return same_data(actual, wanted)


def merge_patch(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON merge patch that turns one into the other."""
    patch: dict[str, Any] = {key: None for key in old if key not in new and old[key] is not None}
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            if inner := merge_patch(old[key], value):
                patch[key] = inner
        elif not same_data(old.get(key), value):
            patch[key] = value
    return patch


def fingerprint(data: Any) -> str:
    return hashlib.sha256(_encode_sorted(data)).hexdigest()[:20]


def _shape(value: Any) -> Any:
    """Which fields are set. It leaves the values out, since they may be a Secret's."""
    if isinstance(value, dict):
        return {key: _shape(item) for key, item in value.items()}
    return [_shape(item) for item in value] if isinstance(value, list) else 0


class Cluster:
    def __init__(self, source: Source, state: State, own_writes: OwnWrites) -> None:
        self.source = source
        self._requests = requests = Requests(source)
        self._call, self._object = requests.call, requests.object
        self._state = state
        self._own_writes = own_writes
        self._without_status: set[Resource] = set()
        # The server respells some values ("0.5" as "500m"), so a manifest may be in force and yet differ.
        self._applied: OrderedDict[tuple[str, str], tuple[str, str]] = OrderedDict()
        self._last_events: OrderedDict[str, tuple[str, float]] = OrderedDict()

    def holds(self, value: Object) -> bool:
        source, kind = self._state.sources[self.source.name], value.kind
        tables = [t for t in source.tables.values() if isinstance(t.kind, ObjectKind) and t.kind.api_kind == kind]
        found = (self._own_writes.at(Key(source.name, t.kind.name, value.namespace, value.name)) for t in tables)
        return any(each is not None and each.uid == value.uid for each in found)

    async def apply(self, manifest: dict[str, Any], owner: Object | None, manager: str, wrote: Wrote) -> Object:
        """`manifest` is ours to change."""
        resource, metadata = await self._requests.place(manifest, owner), manifest["metadata"]
        namespace, name = metadata.get("namespace", ""), metadata["name"]
        # Comparing values can't show that a field was dropped from the manifest.
        mark = {f"shape.cachewatch.dev/{manager}": fingerprint(_shape(manifest))}
        metadata["annotations"] = {**metadata.get("annotations", {}), **mark}
        current, digest = await self._current(resource, namespace, name), fingerprint(manifest)
        if current is not None:
            _refuse_takeover(current, metadata.get("ownerReferences", ()))
            in_force = self._applied.get((current.uid, manager)) == (current.resource_version, digest)
            if in_force or contains(current.decode(), manifest):
                return current
        params = {"fieldManager": f"cachewatch-{manager}", "force": "true"}
        new = self._object(await self._call("apply", resource, namespace, name, body=manifest, params=params))
        _remember(self._applied, (new.uid, manager), (new.resource_version, digest))
        return self._note(resource, current, new, wrote)

    async def stored(self, part: Object) -> Object:
        """The object that an instance of a class stands for, as it is now."""
        resource = await self._resource_of(part)
        if resource.namespaced and not part.namespace:
            raise InvalidRecord("value", "expected it to have its metadata.namespace")
        found = await self._current(resource, part.namespace, part.name)
        if found is None or part.resource_version not in ("", found.resource_version):
            found = self._object(await self._call("get", resource, part.namespace, part.name))
        if part.uid not in ("", found.uid):
            raise Conflict(f"{part.kind} {part.name} has been replaced since it was read")
        return found

    async def whole(self, value: Object) -> Object:
        """The object with all its fields, where the cache may keep only some."""
        resource = await self._resource_of(value)
        if not self._requests.is_trimmed(resource):
            return value
        whole = self._object(await self._call("get", resource, value.namespace, value.name))
        if (whole.uid, whole.resource_version) != (value.uid, value.resource_version):
            raise Conflict(f"{value.kind} {value.name} has changed since it was read")
        return whole

    async def set_status(
        self, value: Object, old: Mapping[str, Any], new: Callable[[int], Mapping[str, Any]], wrote: Wrote
    ) -> Object:
        """`new` gives the status, given how far the write itself raises the generation."""
        if not (patch := merge_patch(old, new(0))):
            return value
        resource = await self._resource_of(value)
        if resource not in self._without_status:
            try:
                return await self._patch(value, {"status": patch}, wrote, "status")
            except NotFound:
                pass  # the object, or only the subresource: the next request tells
        result = await self._patch(value, {"status": merge_patch(old, new(1))}, wrote)
        if result.resource_version != value.resource_version:
            self._without_status.add(resource)
        elif resource in self._without_status:  # it may have gained the subresource since
            self._without_status.remove(resource)
            return await self.set_status(value, old, new, wrote)
        return result

    async def set_finalizers(self, value: Object, finalizers: list[str], wrote: Wrote) -> Object:
        metadata = value.metadata
        gone = not finalizers and metadata.deletion_timestamp is not None and not metadata.deletion_grace_period_seconds
        return await self._patch(value, {"metadata": {"finalizers": finalizers}}, wrote, gone=gone)

    async def delete(self, value: Object, wrote: Wrote) -> None:
        resource = await self._resource_of(value)
        body = {"preconditions": {"uid": value.uid}, "propagationPolicy": "Background"}
        answer = await self._call("delete", resource, value.namespace, value.name, body=body)
        metadata = {} if answer.get("kind") == "Status" else answer["metadata"]
        held = metadata.get("finalizers") or metadata.get("deletionGracePeriodSeconds") or resource.name == "namespaces"
        self._note(resource, value, self._object(answer) if held else value, wrote, gone=not held)

    async def record_event(self, value: Object, event: Mapping[str, str], reporter: str, wrote: Wrote) -> None:
        name = f"{value.name[:200].lower().replace(':', '-').rstrip('.-')}.{fingerprint([value.uid, event, reporter])}"
        last, at = self._last_events.get(value.uid, ("", 0.0))
        if last == name and trio.current_time() - at < _EVENT_PAUSE:
            return
        subject = {"apiVersion": value.api_version, "kind": value.kind, "name": value.name, "uid": value.uid}
        now, namespace = timestamp(), value.namespace or "default"
        body = {
            **event,
            "metadata": {"name": name},
            "involvedObject": {**subject, "namespace": value.namespace},
            "source": {"component": reporter},
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        try:
            await self._call("create", _EVENTS, namespace, None, body=body)
        except AlreadyExists:
            count = (await self._call("get", _EVENTS, namespace, name)).get("count", 1)
            await self._call("patch", _EVENTS, namespace, name, body={"count": count + 1, "lastTimestamp": now})
        _remember(self._last_events, value.uid, (name, trio.current_time()))
        wrote(None, None)

    async def _patch(
        self, value: Object, patch: dict[str, Any], wrote: Wrote, subresource: str | None = None, *, gone: bool = False
    ) -> Object:
        resource = await self._resource_of(value)
        body = {**patch, "metadata": {**patch.get("metadata", {}), "resourceVersion": value.resource_version}}
        answer = await self._call("patch", resource, value.namespace, value.name, subresource=subresource, body=body)
        return self._note(resource, value, self._object(answer), wrote, gone=gone)

    def _note(self, resource: Resource, old: Object | None, new: Object, wrote: Wrote, *, gone: bool = False) -> Object:
        if gone or old is None or old.resource_version != new.resource_version:
            feed, version = self._requests.feed_name(resource, new.namespace), new.resource_version
            key = Key(self.source.name, resource.name, new.namespace, new.name)
            wrote(Written(key, feed, new.uid, int(version), gone) if feed and version.isdecimal() else None, new)
        return new

    async def _current(self, resource: Resource, namespace: str, name: str) -> Object | None:
        """From the cache where it can tell, else from the server."""
        feed = self._state.sources[self.source.name].feeds.get(self._requests.feed_name(resource, namespace) or "")
        watched = self._requests.watched(resource)
        if feed and not feed_doubt(feed) and not self._requests.is_trimmed(resource):
            cached: Object | None = self._own_writes.at(Key(self.source.name, resource.name, namespace, name))
            may_lack_it = feed.bad or any(each.label_selector or each.field_selector for each in watched)
            if cached is not None or not may_lack_it:
                return cached
        try:
            return self._object(await self._call("get", resource, namespace, name))
        except NotFound:
            return None

    async def _resource_of(self, value: Object) -> Resource:
        return await self._requests.resource(value.kind, value.api_version)


def _refuse_takeover(current: Object, wanted: Any) -> None:
    ours = {each.get("uid") for each in wanted if each.get("controller")}
    for owner in current.metadata.owner_references if ours else ():
        if owner.controller and owner.uid not in ours:
            raise AlreadyExists(f'{current.kind} "{current.name}" belongs to {owner.kind} "{owner.name}"')


def _remember(memory: OrderedDict[Any, Any], key: object, value: object) -> None:
    memory[key] = value
    memory.move_to_end(key)
    if len(memory) > _REMEMBERED:
        memory.popitem(last=False)

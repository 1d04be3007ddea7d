"""Comparing what is wanted of a Kubernetes object with what it is, without I/O."""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec

from cachewatch.kubernetes import Object
from cachewatch.store import InvalidRecord
from cachewatch.store._checks import checked_data
from cachewatch.store._store import same_data

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def checked_manifest(manifest: Mapping[str, Any], owner: Object | None) -> dict[str, Any]:
    """A plain copy without nulls, with the owner's reference."""
    copy: dict[str, Any] = without_nulls(checked_data("manifest", manifest))
    metadata = copy["metadata"] if isinstance(copy.get("metadata"), dict) else {}
    required = {"apiVersion": copy.get("apiVersion"), "kind": copy.get("kind"), "metadata.name": metadata.get("name")}
    for field, value in required.items():
        if not isinstance(value, str) or not value:
            raise InvalidRecord(f"manifest.{field}", f"expected text, got {value!r:.80}")
    if owner is not None:
        if not isinstance(owner, Object):
            raise InvalidRecord("owner", f"expected a Kubernetes object, got a {type(owner).__name__}")
        # The garbage collector would look for the owner in the wrong namespace, and delete the object.
        if owner.namespace and metadata.setdefault("namespace", owner.namespace) != owner.namespace:
            raise InvalidRecord("owner", f"expected it in the object's namespace, but it is in {owner.namespace}")
        reference = {"apiVersion": owner.api_version, "kind": owner.kind, "name": owner.name, "uid": owner.uid}
        metadata["ownerReferences"] = [*metadata.get("ownerReferences", ()), {**reference, "controller": True}]
    return copy


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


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


def shape(manifest: Mapping[str, Any]) -> str:
    """A fingerprint of which fields are set. It leaves the values out, since they may be a Secret's."""
    return fingerprint(_keys(manifest))


def fingerprint(data: Any) -> str:
    return hashlib.sha256(_encode_sorted(data)).hexdigest()[:20]


def _keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _keys(item) for key, item in value.items()}
    return [_keys(item) for item in value] if isinstance(value, list) else 0

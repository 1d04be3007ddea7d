"""Redaction of a Secret: its data, and the copies of it that deployment tools leave in annotations."""

from typing import Any

import msgspec

from cachewatch.cache import REDACTED, Hide

_MANIFESTS = ("kubectl.kubernetes.io/last-applied-configuration", "kapp.k14s.io/original")
_OPAQUE_COPIES = (
    "banzaicloud.com/last-applied",
    "kapp.k14s.io/original-diff",
    "objectset.rio.cattle.io/applied",
    "openshift.io/token-secret.value",
)


def redact_secret(secret: dict[str, Any], hide: Hide) -> dict[str, Any]:
    """Change plain data in place, and return it."""
    for field in ("data", "stringData"):
        if isinstance(values := secret.get(field), dict):
            secret[field] = {key: hide(key, value) for key, value in values.items()}
        elif values is not None:
            secret[field] = REDACTED
    metadata = secret.get("metadata")
    if isinstance(metadata, dict) and isinstance(annotations := metadata.get("annotations"), dict):
        for name in annotations.keys() & _MANIFESTS:
            annotations[name] = _redact_manifest(annotations[name], hide)
        for name in annotations.keys() & _OPAQUE_COPIES:
            annotations[name] = hide(name, annotations[name])
    return secret


def _redact_manifest(text: Any, hide: Hide) -> str:
    try:
        return msgspec.json.encode(redact_secret(msgspec.json.decode(text, type=dict[str, Any]), hide)).decode()
    except (ValueError, TypeError, RecursionError):
        return REDACTED

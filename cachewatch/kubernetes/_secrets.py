"""Redacts a Secret: its data, and the annotations that may repeat it."""

from typing import Any

import msgspec

from cachewatch.cache import (
    REDACTED,
    Hide,
)

#: Annotations that repeat a Secret as JSON. One that is revealed still shows no more than the Secret does.
MANIFESTS = ("/last-applied-configuration", "/last-handled-configuration", "kapp.k14s.io/original")
#: Annotations of a Secret that hold only the names of other things. Any other may repeat its data.
_HARMLESS = frozenset(
    [
        *(f"kubernetes.io/service-account.{part}" for part in ("name", "uid")),
        *(f"meta.helm.sh/release-{part}" for part in ("name", "namespace")),
        *(f"cert-manager.io/issuer-{part}" for part in ("name", "kind", "group")),
        *(f"cert-manager.io/{part}" for part in ("certificate-name", "common-name", "alt-names")),
        "argocd.argoproj.io/tracking-id",
    ]
)


def redact_secret(secret: dict[str, Any], hide: Hide) -> dict[str, Any]:
    """Change plain data in place, and return it."""
    for field in ("data", "stringData", "binaryData"):
        if isinstance(values := secret.get(field), dict):
            secret[field] = {key: hide(key, value) for key, value in values.items()}
        elif values is not None:
            secret[field] = REDACTED
    metadata = secret.get("metadata")
    if isinstance(metadata, dict) and isinstance(annotations := metadata.get("annotations"), dict):
        for name in annotations.keys() - _HARMLESS:
            shown = hide(name, annotations[name])
            annotations[name] = _redact_manifest(shown, hide) if name.endswith(MANIFESTS) else shown
    return secret


def _redact_manifest(text: Any, hide: Hide) -> str:
    try:
        return msgspec.json.encode(redact_secret(msgspec.json.decode(text, type=dict[str, Any]), hide)).decode()
    except (ValueError, TypeError, RecursionError):
        return REDACTED

"""API resources, and the names that kubectl knows them by."""

import re
from collections.abc import Iterable
from urllib.parse import quote

import attrs

_NEEDS_NO_QUOTING = re.compile(r"[A-Za-z0-9./:_-]*").fullmatch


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

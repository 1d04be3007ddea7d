"""What a resource tells the cache of itself: its names, the view for filters, its encodings, and how Secrets hide."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import msgspec

from cachewatch.base import BadQuery, describe_error
from cachewatch.cache import (
    REDACTED,
    FrozenDict,
    Hide,
    Kind,
    LazyView,
    Unconvertible,
    Withheld,
    at,
    parse_path,
    texts_at,
)

from ._display import display_of
from ._manifests import told_type, top_fields, type_of
from ._object import Metadata, Object, split_fields
from .columns import PrinterColumn, columns_of

_VERSIONS = ("metadata.resourceVersion", "metadata.generation")
_BALANCERS = ("status.loadBalancer.ingress.ip", "status.loadBalancer.ingress.hostname")
_ADDRESSES = {
    "pods": ("status.podIP", "status.podIPs.ip"),
    "nodes": ("status.addresses.address",),
    "services": ("spec.clusterIP", "spec.clusterIPs", "spec.externalIPs", *_BALANCERS),
    "ingresses.networking.k8s.io": ("spec.rules.host", *_BALANCERS),
}
_HEAD = {"apiVersion", "kind", "metadata"}
#: Distinct namespaces and sets of labels that are remembered for sharing.
_POOL_SIZE = 8192
_MAX_POOLED_BYTES = 2048
_NO_LABELS: FrozenDict[str, str] = FrozenDict()
_decode_labels = msgspec.json.Decoder(dict[str, str] | None).decode
_encode = msgspec.json.Encoder().encode

#: Annotations that repeat a Secret as JSON. One that is revealed still shows no more than the Secret does.
_MANIFESTS = ("/last-applied-configuration", "/last-handled-configuration", "kapp.k14s.io/original")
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


class _MarkedSecret(Object, frozen=True):
    """A Secret that came redacted, with the marks that JSON can't hold: they tell which of its keys change."""

    withheld: dict[str, list[Withheld]]

    def __eq__(self, other: object) -> bool:  # an upstream that restarts gives other marks for the same version
        return isinstance(other, Object) and self.json == other.json

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(Object(self.name, self.namespace, self.uid, self.resource_version, self.labels, self.json))


class _ObjectView(LazyView):
    __slots__ = ("_value",)

    def __init__(self, value: Object) -> None:
        self._value = value

    def along(self, path: tuple[str, ...]) -> object:
        value = self._value
        if len(path) > 1 and path[0] == "metadata":
            if path[1] == "labels" and value.labels:
                return {"metadata": {"labels": value.labels}}
            if path[1] in ("name", "namespace", "uid") and (text := getattr(value, path[1])):
                return {"metadata": {path[1]: text}}
        try:
            return _decoder_along(path)(value.json)
        except msgspec.ValidationError:  # something other than a mapping is on the way
            return value.decode()


@lru_cache(maxsize=256)
def _decoder_along(path: tuple[str, ...]) -> Callable[[bytes], object]:
    """Skips every key that the first two levels of the path can't stand for."""
    try:
        decode = msgspec.json.Decoder(_narrowed(path, levels=2)).decode
    except ValueError:  # a key with quotes or control characters can't name a field
        return msgspec.json.decode
    return lambda json: msgspec.to_builtins(decode(json))


def _narrowed(path: tuple[str, ...], levels: int) -> Any:
    if not path or not levels:
        return Any
    # A key may hold dots itself, so each start of the path is a candidate.
    lengths = range(1, len(path) + 1)
    fields = [(f"key{length}", _narrowed(path[length:], levels - 1), msgspec.UNSET) for length in lengths]
    return msgspec.defstruct("Part", fields, rename={f"key{length}": ".".join(path[:length]) for length in lengths})


class Serving(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the server lists a resource, and what the source does to it: all that is needed to serve it again."""

    namespaced: bool = True
    singular: str = ""
    short_names: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    #: The `selectableFields` of its definition; None if that could not be read.
    selectable: tuple[str, ...] | None = None
    transformed: bool = False
    has_managed_fields: bool = False
    #: The server's answer to `/version`, as JSON.
    server_version: str = ""


class ObjectKind(Kind[Object]):
    trusted = True
    versioned = True
    has_schema = True
    origin = "kubernetes"
    noise = (
        *_VERSIONS,
        "metadata.managedFields",
        *(f"metadata.annotations.*{name}" for name in _MANIFESTS),
        "metadata.annotations.endpoints.kubernetes.io/last-change-trigger-time",
        *(f"status.*.last{event}Time" for event in ("Heartbeat", "Probe", "Transition", "Update")),
        *("status.observedGeneration", "status.*.observedGeneration", "status.*:order", "spec.renewTime"),
    )
    # The merge keys of the built-in types, and what names the items of lists that have none.
    item_keys = (
        *("name", "type", "mountPath", "devicePath", "containerPort", "port", "key", "ip", "uid", "topologyKey"),
        *("host", "path", "address", "conditionType", "resourceName", "secretName", "manager", "id"),
    )

    def __init__(
        self,
        name: str,
        api_version: str = "",
        kind: str = "",
        aliases: Iterable[str] = (),
        *,
        metadata_only: bool = False,
        printer_columns: tuple[PrinterColumn, ...] = (),
        serving: Serving | None = None,
    ) -> None:
        indexes = {"namespace": lambda value: value.namespace or None, "owner": _owner_uids}
        super().__init__(name, Object, indexes=indexes, aliases=aliases)
        self.api_version = api_version
        self.api_kind = kind
        self.metadata_only = metadata_only
        if metadata_only:  # these are then the only signs of a change to the rest
            self.noise = tuple(each for each in self.noise if each not in _VERSIONS)
        self.printer_columns = printer_columns
        self.serving = serving
        self.columns = columns_of(name, printer_columns, metadata_only=metadata_only)
        self.__display__ = display_of(name)
        self._texts: dict[str, str] = {}
        self._label_sets: dict[bytes, Mapping[str, str]] = {}

    def details(self) -> dict[str, Any]:
        details: dict[str, Any] = {"api_version": self.api_version, "kind": self.api_kind}
        details["aliases"] = sorted(self.names - {self.name})
        rare = {"metadata_only": self.metadata_only, "printer_columns": [list(each) for each in self.printer_columns]}
        details |= {} if self.serving is None else {"serving": msgspec.json.decode(_encode(self.serving))}
        return details | {key: value for key, value in rare.items() if value}

    def __reads_as__(self, cls: type) -> bool:
        kind, version = told_type(cls) or (None, "")
        return kind == self.api_kind and version.rpartition("/")[0] == self.api_version.rpartition("/")[0]

    def __convert__(self, value: Object, cls: type) -> Any:
        try:
            return value.decode(cls)
        except Exception as error:  # the class is the user's code, and its message may quote the object
            why = type(error).__name__ if self.name == "secrets" else describe_error(error)
            raise Unconvertible(f"it does not fit the class {cls.__name__}: {why:.300}") from None

    def __misfit__(self, cls: type, kept: Iterable[tuple[str, ...]]) -> str | None:
        if (version := type_of(cls)[1]) != self.api_version:
            return f"{cls.__name__} is of {version}, but {self.name} is watched in {self.api_version}; {_to_watch(cls)}"
        for fields in kept:
            if not (top_fields(cls) or {""}) <= set(fields):  # the rest would pass for unset
                cure = "use a class without other fields, or the kind's name"
                return f"only the {', '.join(fields)} of {self.name} is kept, and {cls.__name__} needs more; {cure}"
        return None

    def __cure__(self, cls: type) -> str | None:
        if cls.__module__.startswith("cachewatch."):
            return None
        try:
            return f"{cls.__name__} is not watched; {_to_watch(cls)}"
        except BadQuery as error:
            return error.problem

    def __addresses__(self, value: Object) -> Iterable[str]:
        data = value.decode() if self.name in _ADDRESSES else None
        if data is None or at(data, "spec.hostNetwork"):  # it would be its node's
            return ()
        return [text for path in _ADDRESSES[self.name] for text in texts_at(data, parse_path(path))]

    def labels(self, value: Object) -> Mapping[str, str]:
        return value.labels

    def identity(self, value: Object) -> Hashable:
        return value.uid

    def version(self, value: Object) -> str:
        return value.resource_version

    def redact(self, value: Object, hide: Hide) -> Object:
        if self.name != "secrets":
            return value
        known = {name: iter(each) for name, each in getattr(value, "withheld", {}).items()}
        kept: dict[str, list[Withheld]] = {}

        def hide_marked(name: str, secret: Any) -> Any:
            shown = hide(name, next(known[name], secret) if name in known and secret == REDACTED else secret)
            if not isinstance(shown, Withheld):
                return shown
            kept.setdefault(name, []).append(shown)
            return REDACTED

        json = _encode(_redact_secret(value.decode(), hide_marked))
        fields = value.name, value.namespace, value.uid, value.resource_version, value.labels, json
        return _MarkedSecret(*fields, kept) if kept else Object(*fields)

    def encode(self, value: Object) -> Any:
        return value.decode()

    def decode(self, data: Any) -> Object:
        metadata = msgspec.convert(data["metadata"], Metadata)
        labels = self.shared_labels(_encode(metadata.labels))
        # The encoder's own result keeps the spare room that it grew.
        json = bytes(memoryview(_encode(data)))
        return Object(
            metadata.name, self.shared(metadata.namespace), metadata.uid, metadata.resource_version, labels, json
        )

    def to_json(self, value: Object) -> bytes:
        return value.json

    def pack(self, value: Object) -> Any:
        """A stored format, so only add to its end. The labels are JSON, like the object."""
        return value.name, value.namespace, value.uid, value.resource_version, _encode(value.labels), value.json

    def unpack(self, data: Any) -> Object:
        name, namespace, uid, version, labels, json = data[:6]
        if not (type(name) is type(namespace) is type(uid) is type(version) is str and type(json) is bytes):
            raise ValueError("expected a packed Kubernetes object")
        return Object(name, self.shared(namespace), uid, version, self.shared_labels(labels), json)

    def view(self, value: Object) -> _ObjectView:
        return _ObjectView(value)

    def check_path(self, path: tuple[str, ...], text: str | None = None) -> str | None:
        """Any path may exist in a custom resource. In the others, catch the usual slip."""
        if "." not in self.api_version and path[0] in ("name", "namespace", "uid", "labels", "annotations"):
            return f'unknown field "{path[0]}"; did you mean "metadata.{".".join(path)}"?'
        return None

    def unknown_field(self, value: Object, path: tuple[str, ...]) -> str | None:
        if self.metadata_only and path and path[0] not in value and split_fields(value.json).keys() <= _HEAD:
            return f"{path[0]} is not known: the source has metadata_only"
        return None

    def shared(self, text: str) -> str:
        """One copy of a text that many objects have."""
        if (known := self._texts.get(text)) is not None:
            return known
        if len(self._texts) >= _POOL_SIZE:
            self._texts.clear()
        self._texts[text] = text
        return text

    def shared_labels(self, json: bytes) -> Mapping[str, str]:
        """One copy of a set of labels: the Pods of a workload all have the same."""
        if (known := self._label_sets.get(json)) is not None:
            return known
        if len(self._label_sets) >= _POOL_SIZE:
            self._label_sets.clear()
        decoded = _decode_labels(json) if json else None
        labels = (
            FrozenDict({self.shared(k): self.shared(text) for k, text in decoded.items()}) if decoded else _NO_LABELS
        )
        if len(json) <= _MAX_POOLED_BYTES:
            self._label_sets[json] = labels
        return labels


def _to_watch(cls: type) -> str:
    kind, api_version = type_of(cls)
    group, _, version = api_version.rpartition("/")
    name = f"{kind}.{version}.{group}" if group else kind
    return f'put "{name.lower()}" in the source\'s `resources`'


def restore_kind(name: str, details: Mapping[str, Any]) -> ObjectKind:
    """Rebuild a kind from its name and `details`, in another process or release. Raises `ValueError`."""
    known = msgspec.convert(details, _Details)
    return ObjectKind(
        name,
        known.api_version,
        known.kind,
        known.aliases,
        metadata_only=known.metadata_only,
        printer_columns=known.printer_columns,
        serving=known.serving,
    )


class _Details(msgspec.Struct):
    api_version: str = ""
    kind: str = ""
    aliases: tuple[str, ...] = ()
    metadata_only: bool = False
    printer_columns: tuple[PrinterColumn, ...] = ()
    serving: Serving | None = None


def _owner_uids(value: Object) -> list[str]:
    return [owner.uid for owner in value.metadata.owner_references] if b'"ownerReferences"' in value.json else []


def _redact_secret(secret: dict[str, Any], hide: Hide) -> dict[str, Any]:
    """Hide its data, and the annotations that may repeat it, in place."""
    for field in ("data", "stringData", "binaryData"):
        if isinstance(values := secret.get(field), dict):
            secret[field] = {key: hide(key, value) for key, value in values.items()}
        elif values is not None:
            secret[field] = REDACTED
    metadata = secret.get("metadata")
    if isinstance(metadata, dict) and isinstance(annotations := metadata.get("annotations"), dict):
        for name in annotations.keys() - _HARMLESS:
            shown = hide(name, annotations[name])
            annotations[name] = _redact_manifest(shown, hide) if name.endswith(_MANIFESTS) else shown
    return secret


def _redact_manifest(text: Any, hide: Hide) -> str:
    try:
        return msgspec.json.encode(_redact_secret(msgspec.json.decode(text, type=dict[str, Any]), hide)).decode()
    except (ValueError, TypeError, RecursionError):
        return REDACTED

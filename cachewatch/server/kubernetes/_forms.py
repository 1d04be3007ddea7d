"""The forms of an answer, as JSON: whole objects, their metadata, a Table or discovery; and gzip around a long one."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import attrs
import msgspec
from isal import isal_zlib  # five times as fast as zlib, which would be most of a list's cost

from cachewatch.base import encode_json
from cachewatch.cache import Cell, cell_text
from cachewatch.kubernetes import Object, ObjectKind, Serving, split_fields
from cachewatch.replication import Encodings

from .._routing import JSON, Request, Response, Send
from ._call import Call, StatusError, Unanswerable

if TYPE_CHECKING:
    from cachewatch.kubernetes.api import Resource


#: Below this many bytes, the API server does not compress either.
_GZIP_FROM = 128 * 1024
_BUILT_IN_GROUPS = frozenset(
    f"{name}.k8s.io"
    for name in (
        *("admissionregistration", "apiextensions", "apiregistration", "certificates", "coordination", "discovery"),
        *("events", "flowcontrol.apiserver", "internal.apiserver", "networking", "node", "rbac.authorization"),
        *("resource", "scheduling", "storage", "storagemigration"),
    )
)


class _Metadata(msgspec.Struct):
    metadata: msgspec.Raw


_decode_metadata = msgspec.json.Decoder(_Metadata).decode
_decode_cells = msgspec.json.Decoder(list[Cell]).decode
_latest_cells = Encodings(16 * 2**20)


def has_built_in_group(kind: ObjectKind) -> bool:
    group = kind.name.partition(".")[2]
    return "." not in group or group in _BUILT_IN_GROUPS


class Form(NamedTuple):
    shape: Literal["object", "metadata", "table"] = "object"
    #: The `apiVersion` of a Table or of metadata.
    api_version: str = ""
    #: How much of its object a row of a Table has.
    include: str = "Metadata"

    def list_start(self, kind: ObjectKind, metadata: dict[str, Any]) -> bytes:
        """All that comes before the first item."""
        if self.shape == "table":
            return self._table_start(kind, metadata, headings=True)
        if self.shape == "metadata":
            head = {"kind": "PartialObjectMetadataList", "apiVersion": self.api_version}
        else:
            head = {"kind": f"{kind.api_kind}List", "apiVersion": kind.api_version}
            metadata = metadata if has_built_in_group(kind) else {"continue": "", **metadata}
        return encode_json({**head, "metadata": metadata})[:-1] + b',"items":['

    def items(self, kind: ObjectKind) -> Callable[[Object], bytes]:
        """What encodes an item of a list. A built-in resource's don't repeat their type."""
        if self.shape != "object":
            return self._metadata if self.shape == "metadata" else lambda value: self._row(kind, value)
        if not has_built_in_group(kind):
            return lambda value: value.json
        head = encode_json({"apiVersion": kind.api_version, "kind": kind.api_kind})[:-1] + b","
        return lambda value: value.json.replace(head, b"{", 1)

    def one(self, kind: ObjectKind, value: Object, *, headings: bool = True) -> bytes:
        if self.shape != "table":
            return self._metadata(value) if self.shape == "metadata" else value.json
        start = self._table_start(kind, {"resourceVersion": value.resource_version}, headings=headings)
        return start + self._row(kind, value) + b"]}"

    def event(self, kind: ObjectKind, type: str, value: Object, *, headings: bool = False) -> bytes:
        json = self.one(kind, value, headings=headings)
        return _event(type, msgspec.json.format(json, indent=-1) if b"\n" in json else json)

    def bookmark(self, kind: ObjectKind, version: int, *, ends_initial: bool = False) -> bytes:
        metadata: dict[str, Any] = {"resourceVersion": str(version)}
        if self.shape == "table":
            return _event("BOOKMARK", self._table_start(kind, metadata, headings=False) + b"]}")
        if ends_initial:
            metadata["annotations"] = {"k8s.io/initial-events-end": "true"}
        name = kind.api_kind if self.shape == "object" else "PartialObjectMetadata"
        api_version = self.api_version or kind.api_version
        return _event("BOOKMARK", encode_json({"kind": name, "apiVersion": api_version, "metadata": metadata}))

    def variant(self) -> object:
        """Events that agree on this have the same bytes. A Table shows ages."""
        return (self, int(time.time())) if self.shape == "table" else self

    def _metadata(self, value: Object) -> bytes:
        parts = self.api_version.encode(), _decode_metadata(value.json).metadata
        return b'{"kind":"PartialObjectMetadata","apiVersion":"%b","metadata":%b}' % parts

    def _table_start(self, kind: ObjectKind, metadata: dict[str, Any], *, headings: bool) -> bytes:
        described = [each.describe() for each in kind.columns.columns] if headings else []
        columns = [{**each, "format": "name" * (each["format"] == "name"), "description": ""} for each in described]
        head = {"kind": "Table", "apiVersion": self.api_version, "metadata": metadata}
        return encode_json({**head, "columnDefinitions": columns or None})[:-1] + b',"rows":['

    def _row(self, kind: ObjectKind, value: Object) -> bytes:
        cells = encode_json([cell_text(cell) if type(cell) is dict else cell for cell in _cells(kind, value)])
        shown = b"null" if self.include == "None" else value.json if self.include == "Object" else self._metadata(value)
        return b'{"cells":%b,"object":%b}' % (cells, shown)


def _cells(kind: ObjectKind, value: Object) -> list[Cell]:
    """They cost ten times the rest of a row, and never grow old: an age is kept as a time."""
    key = kind.name, kind.printer_columns, value.uid, hash(value.json)
    if known := _latest_cells.get(key):
        return _decode_cells(known[1])
    try:
        data = value.decode()
    except RecursionError:
        data = None
    cells: list[Cell] = kind.columns.row(value.name, data)["cells"]
    _latest_cells.keep(key, 1, encode_json(cells))
    return cells


def _event(type: str, json: bytes) -> bytes:
    return b'{"type":"%b","object":%b}\n' % (type.encode(), json)


def error_event(error: StatusError) -> bytes:
    return _event("ERROR", encode_json(error.status()))


def at_version(value: Object, version: int) -> Object:
    """A deletion's event has the last value under the deletion's own version."""
    parts = split_fields(value.json)
    metadata = split_fields(parts["metadata"]) | {"resourceVersion": str(version)}
    json = msgspec.json.encode(parts | {"metadata": metadata})
    return msgspec.structs.replace(value, resource_version=str(version), json=json)


def describe_resource(plural: str, kind: str, verbs: Sequence[str], of: "Serving | Resource") -> dict[str, Any]:
    entry = {"name": plural, "singularName": of.singular, "namespaced": of.namespaced, "kind": kind, "verbs": verbs}
    rare = {"shortNames": of.short_names, "categories": of.categories}
    return entry | {key: value for key, value in rare.items() if value}


def discovery_document(call: Call, listed: Iterable[tuple[str, dict[str, Any]]]) -> dict[str, Any] | None:
    """The groups or resources at the call's path. Each resource comes with its `apiVersion`, in order of preference."""
    resources: dict[str, list[dict[str, Any]]] = {"v1": []}
    for api_version, resource in listed:
        resources.setdefault(api_version, []).append(resource)
    groups: dict[str, dict[str, Any]] = {}
    for api_version in list(resources)[1:]:
        name, _, version = api_version.partition("/")
        entry = {"groupVersion": api_version, "version": version}
        groups.setdefault(name, {"name": name, "versions": [], "preferredVersion": entry})["versions"].append(entry)
    match call.segments:
        case ["apis"]:
            return {"kind": "APIGroupList", "apiVersion": "v1", "groups": list(groups.values())}
        case ["apis", name] if name in groups:
            return {"kind": "APIGroup", "apiVersion": "v1", **groups[name]}
        case ["api", _] | ["apis", _, _] if (api_version := "/".join(call.segments[1:])) in resources:
            head = {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": api_version}
            return {**head, "resources": resources[api_version]}
    return None


def choose_form(request: Request, call: Call) -> Form:
    """The best that the client accepts in JSON."""
    metadata = "PartialObjectMetadataList" if call.verb == "list" else "PartialObjectMetadata"
    for options in _accepted(request.header("accept") or JSON):
        if options[""] not in (JSON, "application/*", "*/*"):
            continue
        if "as" not in options:
            return Form()
        if options.get("g") == "meta.k8s.io" and options.get("v") in ("v1", "v1beta1"):
            api_version, include = f"meta.k8s.io/{options['v']}", call.option("includeObject") or "Metadata"
            if options["as"] == metadata:
                return Form("metadata", api_version)
            if options["as"] == "Table" and include not in ("None", "Metadata", "Object"):
                raise StatusError(400, "includeObject must be 'Metadata', 'Object', 'None', or empty")
            if options["as"] == "Table":
                return Form("table", api_version, include)
    raise Unanswerable(406, f"only the following media types are accepted: {JSON}")


def _accepted(header: str) -> list[dict[str, str]]:
    """The parameters of each choice, best first, with the choice itself under the empty name."""
    choices = []
    for choice in header.split(","):
        name, *options = (part.strip() for part in choice.split(";"))
        choices.append({key: value for key, _, value in (each.partition("=") for each in options)} | {"": name})
    wanted = [each for each in choices if each.get("q", "1").strip("0.")]
    return sorted(wanted, key=lambda each: each.get("q", "1").rstrip("0."), reverse=True)


def compressed(request: Request, response: Response) -> Response:
    """In gzip, if the client takes it and the answer is long."""
    stream = response.stream
    is_long = response.finite if stream is not None else len(response.body) >= _GZIP_FROM
    if not is_long or not request.accepts_gzip:
        return response
    response = attrs.evolve(response, headers=[*response.headers, ("Content-Encoding", "gzip")])
    if stream is None:
        return attrs.evolve(response, body=isal_zlib.compress(response.body, 1, 31))

    async def zipped(send: Send) -> None:
        zipper = isal_zlib.compressobj(1, wbits=31)
        await stream(lambda data: send(zipper.compress(data)))
        await send(zipper.flush())

    return attrs.evolve(response, stream=zipped)

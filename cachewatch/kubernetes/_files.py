"""Saved `kubectl get` output as a source: a file, a directory of them or a pipe, with no server to ask for names."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Unpack

import msgspec
import trio

from cachewatch import pipeline
from cachewatch.base import ConfigError, FeedError, decode_text, load_yaml, some_of
from cachewatch.cache import Bad, Coverage, Op
from cachewatch.pipeline import Input, Signature, Sink, attempt_of, cannot_read, signature_of, until_changed

from ._kind import ObjectKind
from ._names import SHORT_NAMES
from ._wire import MAX_DEPTH, Translation
from .api import MAX_ANSWER_SIZE, Resource, own_spellings

_IRREGULAR = {"Endpoints": "endpoints", "NodeMetrics": "nodes", "PodMetrics": "pods"}
_NO_OBJECTS = {
    "Status": "it holds an error from the server, not objects",
    "Table": "it holds a table; save the objects with -o json or -o yaml",
    "PartialObjectMetadata": "it holds only metadata, which doesn't say what kind of object it is of",
}
#: The logs that `kubectl cluster-info dump` prints between lists; and prompts, warnings and log lines.
_NOISE = re.compile(
    r"^==== START logs (?s:.*?)==== END logs .*|^(?:Warning: |[IWE]\d{4} |(?:[\w.-]+@\S+)?[$%] |PS \S.*> ).*",
    re.MULTILINE,
)
_JSON_START = re.compile(r'(?:\A\s*|^)(?=\{\s*"|\[\s*\{)', re.MULTILINE)
_NEXT_JSON = re.compile(r"\s*(?:.*\n)*?(?=[\[{])")
_TOO_LARGE = f"it is over the limit of {MAX_ANSWER_SIZE:,} bytes"
_NO_KINDS = "the file holds an empty List, which doesn't say what kind was asked for"


class _Names(msgspec.Struct, rename="camel"):
    kind: str
    plural: str
    singular: str = ""
    short_names: tuple[str, ...] = ()


class _Definition(msgspec.Struct):
    group: str
    names: _Names


class _Saved:
    """The objects of one or more files."""

    def __init__(self) -> None:
        self._items: dict[tuple[str, str], list[dict[str, Any] | Bad]] = {}  # by apiVersion and kind
        self.problems: list[str] = []

    def add(self, data: bytes) -> None:
        """Raises `ValueError`."""
        text = _NOISE.sub(lambda noise: "\n" * noise[0].count("\n"), decode_text(data))
        try:
            if not (documents := list(_documents(text))):
                raise ValueError("it is empty")
            for document in documents:
                self._add(document)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def _add(self, document: Any, api_version: Any = None, kind: Any = None) -> None:
        if isinstance(document, list):  # as from `jq .items`
            document = {"kind": "List", "items": document}
        if not isinstance(document, dict):
            raise ValueError("expected objects as `kubectl get -o json` or `-o yaml` prints them")
        api_version, kind = document.get("apiVersion") or api_version, document.get("kind") or kind
        if isinstance(kind, str) and kind.endswith("List") and isinstance(document.get("items", 0), list | None):
            self._add_list(document, api_version, kind.removesuffix("List"))
        elif not (isinstance(kind, str) and isinstance(api_version, str) and kind):
            raise ValueError("an object lacks its apiVersion or kind")
        elif kind in _NO_OBJECTS and api_version in ("v1", "meta.k8s.io/v1"):
            raise ValueError(_NO_OBJECTS[kind])
        else:
            self._items.setdefault((api_version, kind), []).append(document)

    def _add_list(self, listing: dict[str, Any], api_version: Any, kind: str) -> None:
        if kind and isinstance(api_version, str):
            items = self._items.setdefault((api_version, kind), [])
            if isinstance(metadata := listing.get("metadata"), dict) and metadata.get("continue"):
                items.append(Bad("the list is only the first page of a longer one"))
        for item in listing["items"] or ():
            self._add(item, api_version if kind else None, kind)

    def read(self) -> tuple[list[ObjectKind], list[Op]]:
        """Raises `ValueError`."""
        defined = {(each.group, each.names.kind): each.names for each in self._definitions()}
        resources = {head: _resource(*head, defined) for head in self._items}
        # As on a server, a short name means the core resource first, then a built-in one.
        spellings = own_spellings(sorted(resources.values(), key=lambda each: (each.group.count("."), each.group)))
        kinds: dict[str, ObjectKind] = {}
        ops: list[Op] = [Bad(problem) for problem in self.problems]
        for head, resource in resources.items():
            kind = kinds[resource.name] = ObjectKind(resource.name, *head, spellings[resource.name])
            ops += _ops(kind, self._items[head])
        return list(kinds.values()), ops

    def _definitions(self) -> Iterator[_Definition]:
        for item in self._items.get(("apiextensions.k8s.io/v1", "CustomResourceDefinition"), ()):
            if not isinstance(item, Bad):
                yield msgspec.convert(item.get("spec"), _Definition)


def _documents(text: str) -> Iterator[Any]:
    if not (found := _JSON_START.search(text)):
        yield from load_yaml(text, strict=True, every=True, max_depth=MAX_DEPTH)
    while found:
        try:
            document, end = json.JSONDecoder().raw_decode(text, found.end())
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}: not valid JSON, or cut short: {error.msg}") from None
        yield document
        found = _NEXT_JSON.match(text, end)


def _resource(api_version: str, kind: str, defined: dict[tuple[str, str], _Names]) -> Resource:
    group, _, version = api_version.rpartition("/")
    if names := defined.get((group, kind)):
        return Resource(group, version, names.plural, kind, singular=names.singular, short_names=names.short_names)
    stem = re.sub(r"(?<=[^aeiou])y$", "ie", kind.lower())
    plural = _IRREGULAR.get(kind) or stem + ("es" if stem.endswith(("s", "x", "ch", "sh")) else "s")
    short_names = SHORT_NAMES.get(f"{plural}.{group}".rstrip("."), "").split()
    return Resource(group, version, plural, kind, short_names=tuple(short_names))


def _ops(kind: ObjectKind, items: Iterable[dict[str, Any] | Bad]) -> Iterator[Op]:
    translation = Translation(kind, metadata_only=False, keep_managed_fields=False, transform=None)
    for item in items:
        if isinstance(item, Bad):
            yield Bad(item.reason, kind.name)
        else:
            yield translation.put(msgspec.Raw(msgspec.json.encode(item)))


class FileSource(pipeline.Source):
    """`files` lists those that `path` stands for. With `follow`, any change to them is a new snapshot."""

    warm_start = False

    def __init__(
        self,
        path: Path,
        files: Callable[[Path], list[Path]],
        *,
        name: str,
        follow: bool = False,
        **options: Unpack[pipeline.SourceOptions],
    ) -> None:
        options.setdefault("idle_timeout", math.inf)
        super().__init__(name, **options)
        self._path, self._files, self._follow = path, files, follow
        self._read_as: dict[Path, Signature | None] | None = None

    def identity(self) -> str:
        return f"kubernetes file {self._path}"

    async def watch(self, sink: Sink) -> None:
        while True:
            if self._read_as is not None:  # even after a failure: the same bytes would fail in the same way
                await until_changed(sink, self._look, self._read_as)
            self._read_as = await trio.to_thread.run_sync(self._look)
            try:
                await _send(sink, await trio.to_thread.run_sync(self._read), growing=self._follow)
            except (OSError, ValueError) as error:
                raise FeedError(cannot_read(self._path, error)) from None
            if not self._follow:
                await trio.sleep_forever()

    def _look(self) -> dict[Path, Signature | None]:
        return {file: signature_of(file) for file in self._files(self._path)}

    def _read(self) -> _Saved:
        saved, files = _Saved(), self._files(self._path)
        for file in files:
            try:
                if file.stat().st_size > MAX_ANSWER_SIZE:
                    raise ValueError(_TOO_LARGE)
                saved.add(file.read_bytes())
            except (OSError, ValueError) as error:
                if file == self._path:
                    raise
                saved.problems.append(cannot_read(file.relative_to(self._path), error))
        if len(saved.problems) == len(files):
            raise ValueError(some_of(saved.problems, 3) or "the directory holds no files")
        return saved


async def read_pipe(sink: Sink, source: Input) -> None:
    """Send all that it holds, once it has ended. Raises `ValueError` and `OSError`."""
    saved, data = _Saved(), bytearray()
    while piece := await source.read():
        data += piece
        if len(data) > MAX_ANSWER_SIZE:
            raise ValueError(_TOO_LARGE)
    await trio.to_thread.run_sync(saved.add, bytes(data))
    await _send(sink, saved, growing=False)


async def _send(sink: Sink, saved: _Saved, *, growing: bool) -> None:
    try:
        kinds, ops = await trio.to_thread.run_sync(saved.read)
    except ConfigError as error:
        raise ValueError(f"an object has an impossible apiVersion or kind: {error.problem}") from None
    await sink.cover(Coverage(scopes=(), growing=growing))
    await attempt_of(sink).sighted([], kinds)
    sink.warn(some_of(saved.problems, 3) or (None if kinds else _NO_KINDS))
    await sink.snapshot(ops)

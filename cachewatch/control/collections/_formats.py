"""JSON or YAML as people save it, to plain data of bounded size.

Errors give the line but never quote the document, since they are shown to those who may not read it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cachewatch._text import decode_text, yaml_hint
from cachewatch.cache import freeze

from ._source import ReadFailed

#: Half of what a record of the store may hold.
MAX_SIZE = 512 * 2**10
TOO_LARGE = f"it is larger than {MAX_SIZE // 2**10} KiB"
_MAX_DEPTH = 32
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} levels deep"
_HUGE_NUMBER = "a number is too large; put it in quotes"

# YAML 1.2, less what surprises people: `no`, `0123` and `12:30` stay text.
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,18})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]{0,99})\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_STANDARD_TAG = "tag:yaml.org,2002:"

_JSON_SLIPS = {
    "^```": "remove the ``` lines",
    "[\u00a0\u200b]": "look for an invisible or no-break space",
    r"^\s*(//|/\*|#)": "JSON has no comments, but YAML does",
    r",\s*[\]}]": "remove the comma before the closing bracket",
    "[\u201c\u201d]": "replace curly quotes with straight ones",
}


def parse_document(content: bytes, name: str, *, is_json: bool) -> Mapping[str, Any]:
    """An immutable mapping, or `ReadFailed`."""
    try:
        if len(content) > MAX_SIZE:
            raise ValueError(TOO_LARGE)
        text = decode_text(content).rstrip("\x1a")  # some Windows tools end a file with Ctrl-Z
        data = _load_json(text) if is_json and text.strip() else _load_yaml(text)
        if not isinstance(data, dict):
            raise ValueError("it is empty" if data is None else "expected a mapping of names to values")
    except ValueError as error:
        raise ReadFailed(f"{name}: {error}", "invalid") from None
    frozen: Mapping[str, Any] = freeze(data)
    return frozen


def _load_json(text: str) -> Any:
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_refuse_constant, parse_int=_integer)
    except json.JSONDecodeError as error:
        hint = _json_hint(text, error.lineno)
        raise ValueError(f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}{hint}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [data]
    for _ in range(_MAX_DEPTH):
        containers = (each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list))
        level = [item for container in containers for item in container]
    if level:
        raise ValueError(_TOO_DEEP)
    try:
        json.dumps(data, allow_nan=False, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("a \\u escape gives half of a surrogate pair") from None
    except ValueError:
        raise ValueError(_HUGE_NUMBER) from None
    return data


def _json_hint(text: str, line: int) -> str:
    """Name the usual slips, of which parsers often complain a line late or early."""
    near = "\n".join(text.split("\n")[max(line - 2, 0) : line + 1])
    return next((f"; {hint}" for pattern, hint in _JSON_SLIPS.items() if re.search(pattern, near, re.MULTILINE)), "")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the name {key!r:.80} is given twice")
        mapping[key] = value
    return mapping


def _integer(digits: str) -> int:
    if len(digits) > 100:
        raise ValueError(_HUGE_NUMBER)
    return int(digits)


def _refuse_constant(word: str) -> None:
    raise ValueError(f"not valid JSON: {word} is not a number")


class _Node(NamedTuple):
    """A value, with the size and depth that it has once its aliases are written out."""

    value: Any
    size: int
    depth: int = 1
    #: A scalar as it was written, which is how it serves as a name.
    text: str | None = None


def _load_yaml(text: str) -> Any:
    import yaml  # slow to import, and JSON has no need of it

    reader = _YAMLReader(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    try:
        return reader.only_document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line}: not valid YAML: {error.problem}{yaml_hint(text, line)}") from None
    except yaml.YAMLError:
        raise ValueError("not valid YAML: it holds control characters") from None
    except ValueError as error:
        raise ValueError(f"line {reader.line}: {error}") from None


class _YAMLReader:
    """Builds values from the parser's events, so that it can stop an alias bomb before anything is expanded."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, _Node] = {}
        self.line = 1

    def only_document(self) -> Any:
        found = None
        for event in self._events:
            if type(event).__name__ == "DocumentStartEvent":
                value = self._node(next(self._events), 1).value
                if value is not None and found is not None:
                    self.line = event.start_mark.line + 1
                    raise ValueError("a second document starts here; expected one in a file")
                found = found if value is None else value
        return found

    def _node(self, event: Any, depth: int) -> _Node:
        self.line, kind = event.start_mark.line + 1, type(event).__name__
        if depth > _MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if kind == "AliasEvent":
            if (node := self._anchors.get(event.anchor)) is None:
                raise ValueError("an alias must come after the end of its anchor")
            if depth + node.depth - 1 > _MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            return node
        if event.tag and event.tag.removeprefix(_STANDARD_TAG) not in ("!", "str", "map", "seq"):
            raise ValueError("tags other than !!str are not supported")
        node = _scalar(event) if kind == "ScalarEvent" else self._collection(kind == "MappingStartEvent", depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _collection(self, is_mapping: bool, depth: int) -> _Node:
        items: list[_Node] = []
        names: set[str | None] = set()
        size = 1
        while not type(event := next(self._events)).__name__.endswith("EndEvent"):
            node = self._node(event, depth + 1)
            if (size := size + node.size) > MAX_SIZE:
                raise ValueError(f"with its aliases written out, {TOO_LARGE}")
            if is_mapping and len(items) % 2 == 0:
                if node.text is None:
                    raise ValueError("expected a name; text that starts with { or [ needs quotes")
                if node.text in names and node.text != "<<":
                    raise ValueError(f"the name {node.text!r:.80} is given twice")
                names.add(node.text)
            items.append(node)
        value = _mapping(items) if is_mapping else [item.value for item in items]
        return _Node(value, size, 1 + max((item.depth for item in items), default=0))


def _scalar(event: Any) -> _Node:
    value = text = event.value
    if not event.style and not event.tag:
        if text in _WORDS:
            value = _WORDS[text]
        elif _INTEGER.fullmatch(text) and abs(int(text)) < 2**63:
            value = int(text)
        elif _FLOAT.fullmatch(text):
            value = float(text)
    return _Node(value, len(text) + 1, text=text)


def _mapping(items: list[_Node]) -> dict[str | None, Any]:
    mapping: dict[str | None, Any] = {}
    for name, node in zip(items[::2], items[1::2], strict=True):
        if name.text != "<<":
            mapping[name.text] = node.value
            continue
        for merged in node.value if isinstance(node.value, list) else [node.value]:
            if not isinstance(merged, dict):
                raise ValueError("expected a mapping to merge after <<")
            for key, value in merged.items():
                mapping.setdefault(key, value)
    return mapping

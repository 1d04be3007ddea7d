"""A change as `cachewatch watch` tells it: which fields differ, as an event and as a line."""

import time
from collections.abc import Iterator
from typing import Any

from cachewatch.cache import REDACTED, Table

from .._terminal import Line, Span, json_text, status_span
from .columns import cells, columns_for
from .local import plain
from .reading import Document

Path = tuple[str | int, ...]

_LONGEST_VALUE = 80
_MOST_FIELDS = 8
_STYLES = {
    "exists": "dim",
    "added": "green",
    "entered": "green",
    "updated": "cyan",
    "removed": "red",
    "left": "yellow",
    "forgotten": "yellow",
    "stale": "bold reverse red",
    "live": "bold green",
}
_EXPLANATIONS = {"forgotten": "no feed can see it any more; it may still exist"}
#: They move with nearly every change, and say nothing of it.
_BOOKKEEPING = ("since", "resourceVersion", "generation", "lastTransitionTime", "lastUpdateTime", "lastHeartbeatTime")


def changed_fields(table: Table, old: object, new: object) -> list[Document]:
    """A secret that changed is listed, and reads `<redacted>` on both sides."""

    def mark(name: str, secret: Any) -> Any:
        if (shown := table.source.hide(name, secret)) != REDACTED:
            return shown
        return getattr(secret, "fingerprint", None) or repr(secret)

    paths = _differences(plain(table, table.kind.redact(old, mark)), plain(table, table.kind.redact(new, mark)), ())
    before, after = (plain(table, table.redacted(value)) for value in (old, new))
    return [{"path": ".".join(map(str, path)), "old": _at(before, path), "new": _at(after, path)} for path in paths]


def _differences(old: Any, new: Any, path: Path) -> Iterator[Path]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if key in old and key in new:
                yield from _differences(old[key], new[key], (*path, key))
            else:
                yield (*path, key)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for position, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, (*path, position))
    else:
        yield path


def _at(value: Any, path: Path) -> Any:
    for key in path:
        try:
            value = value[key]
        except (LookupError, TypeError):
            return None
    return value


def event_line(event: Document, *, with_source: bool, with_scope: bool) -> Line:
    word = event["type"]
    line: list[str | Span] = [Span(time.strftime("%H:%M:%S"), "dim"), " "]
    line += [Span(word.upper() if word in ("stale", "live") else word, _STYLES[word]), " " * (10 - len(word))]
    if "name" not in event:
        return [*line, "; ".join(event.get("reasons", ["every feed is live again"])[:3])]
    line += [f"{event['kind']} ", Span(event["name"], "bold")]
    place = [event["source"] * with_source, event["scope_name"] * (with_scope and event["kind"] != "model")]
    if any(place):
        line.append(f" in {':'.join(filter(None, place))}")
    if word in _EXPLANATIONS:
        line.append(Span(f"  ({_EXPLANATIONS[word]})", "dim"))
    elif "changes" in event:
        line += _field_spans(event["changes"])
    elif word != "removed":
        line += _value_spans(event)
    return [*line, Span("  (stale)", "red")] if event["stale"] else line


def _field_spans(changes: list[Document]) -> Iterator[str | Span]:
    telling = [change for change in changes if change["path"].rpartition(".")[2] not in _BOOKKEEPING] or changes
    for position, change in enumerate(telling[:_MOST_FIELDS]):
        yield Span(f"{', ' if position else '  '}{change['path']}: ", "dim")
        if change["old"] == change["new"] == REDACTED:
            yield "changed (redacted)"
        else:
            yield from (_shown(change["old"]), " -> ", _shown(change["new"]))
    if len(telling) > _MOST_FIELDS:
        yield Span(f", and {len(telling) - _MOST_FIELDS} more", "dim")


def _value_spans(event: Document) -> Iterator[str | Span]:
    columns, gap = columns_for(event["kind"], event["value"]), "  "
    for heading, cell in zip(columns, cells(columns, event["value"]), strict=True):
        if (text := cell if isinstance(cell, str) else cell.text) and heading not in ("since", "age"):
            yield from (Span(f"{gap}{heading}=", "dim"), _shown(text))
            gap = " "


def _shown(value: Any) -> Span:
    bare = isinstance(value, str) and value and not any(char in value for char in ' ",')
    text = value if bare else json_text(value)
    return status_span(text) if bare and len(text) <= _LONGEST_VALUE else Span(_shortened(text))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."

"""What changed in the fleet, a scope or an entity, newest first; and one change in full."""

import time
import zlib
from collections.abc import Sequence

import msgspec

from cachewatch.base import BadQuery, encode_json, parse_time
from cachewatch.cache import Difference, Query, differences, served_entity
from cachewatch.reading import PastChange

from ._answers import Data, Look
from ._rows import ROWS_PER_PAGE, clip, full_name, is_bookkeeping, is_job, scope_label, title_of_value
from ._trail import healths, is_chatter, last_value, walk

_FEW = 6
_MOST_EXAMINED = 1000
_DIFFERENCES_SHOWN = 8
_LONGEST_TEXT = 300
_PAGE_SIZE = 2**20


async def changes(look: Look) -> Data:
    """With `few`, only as many as a side panel shows; with `all`, bookkeeping too."""
    size = _FEW if look.text("few") else ROWS_PER_PAGE
    query, with_all = _selected(look), bool(look.text("all"))
    items: list[Data] = []
    folded = weight = 0

    def visit(change: PastChange) -> bool:
        nonlocal folded, weight
        if len(items) == size or weight > _PAGE_SIZE:
            return False
        if with_all or not _is_folded(change, is_asked_for=bool(query.kinds)):
            items.append(entry(look, change, is_brief=size == _FEW and not query.name))
            weight += len(encode_json(items[-1]))
        else:
            folded += 1
        return True

    trail = await walk(look, query, visit, most=_MOST_EXAMINED, until=_until(look), start=look.text("before"))
    newest = items[0]["time"] if items and look.text("before") else None
    with look.state.lock:
        source = look.state.sources.get(query.source or "")
        label = query.scope and source and source.scope_name(query.scope) and scope_label(source, query.scope)
    return {
        "in": label or (items[0]["in"] if items and query.scope else query.scope),
        "title": query.name and full_name(look.text("kind") or "", query.name).strip(),
        "items": items,
        "folded": folded,
        "gaps": [gap for gap in trail.gaps() if newest is None or gap["start"] < newest],
        "doubts": trail.doubts,
        "since": int(trail.since),
        "older": trail.older,
        "history": trail.is_history,
    }


async def change(look: Look) -> Data:
    """All the differences of the entry with this `id`, uncut; or the whole of an entity that came or went."""
    found: list[Data] = []

    def visit(each: PastChange) -> bool:
        if not found and _id(each, _differences(each)) == look.text("id"):
            whole = [_line(difference, None) for difference in _differences(each, whole=True)]
            found.append({"differences": whole, "value": None if whole else _indented(each)})
        return not found

    await walk(look, _selected(look), visit, most=_MOST_EXAMINED, until=_until(look))
    if not found:
        raise BadQuery("id", "this change is no longer kept")
    return found[0]


def _selected(look: Look) -> Query:
    name, scope = look.text("name"), look.text("scope")
    return Query(look.text("kind"), look.text("source"), scope or ("" if name else None), name)


def _until(look: Look) -> float | None:
    return parse_time(text, time.time(), "until") if (text := look.text("until")) else None


def _differences(change: PastChange, *, whole: bool = False) -> list[Difference]:
    return differences(change.__table__, change.old, change.new, whole=whole) if change.type == "updated" else []


def _is_folded(change: PastChange, *, is_asked_for: bool) -> bool:
    table = change.__table__
    if change.type == "found":  # without history, that is all that is known of a new model
        return not (table.kind.owns_scope and change.after is not None)
    if not is_asked_for and is_chatter(table):
        is_outcome = is_job(table) and not is_bookkeeping(table) and change.type == "added"  # a job is news once
        return not is_outcome
    listed = _differences(change)
    return change.type == "updated" and (all(each.noise for each in listed) or (not is_asked_for and _is_hook(listed)))


def _is_hook(listed: Sequence[Difference]) -> bool:
    """A unit starts or ends a hook, as it does all day."""
    words = [word for each in listed if each.path == "agent_status.current" for word in (each.old, each.new)]
    is_turn = words in (["idle", "executing"], ["executing", "idle"])
    return is_turn and all(each.path.startswith("agent_status.") for each in listed)


def _id(change: PastChange, listed: Sequence[Difference]) -> str:
    """Tells it from the entity's other changes of that moment."""
    return f"{change.type}-{zlib.crc32(encode_json(listed)):x}"


def identify(look: Look, change: PastChange) -> Data:
    """For the page's `subject`: what it is called, and whether the cache still has it."""
    key, live = change.key, look.served.engine.state.sources.get(change.key.source)
    title = title_of_value(change.__table__, key.name, last_value(change))
    return {
        **key._asdict(),
        "title": full_name(key.kind, title),
        "in": clip(change.scope_name or key.source, 200),
        "exists": change.new is not None and live is not None and key.name in live.rows(key.kind, key.scope),
        "time": change.time.timestamp(),
        "after": change.after and change.after.timestamp(),
        "type": change.type,
    }


def entry(look: Look, change: PastChange, *, is_brief: bool = False) -> Data:
    """A brief one tells of a turn in health by its reason, rather than by the fields behind that."""
    listed, (before, after) = _differences(change), healths(change)
    was = before if before and after and before[:2] != after[:2] else None
    is_told = is_brief and was is not None
    # The cause comes before its effects.
    ordered = sorted((each for each in listed if not (is_told and is_about_status(each))), key=is_about_status)
    lines = [_line(each, _LONGEST_TEXT) for each in ordered[:_DIFFERENCES_SHOWN] if each.how != "more"]
    return identify(look, change) | {
        "id": _id(change, listed),
        "was": was and was._asdict(),
        "reason": after.reason if after and (is_told or change.type == "added") else "",
        "health": after and after._asdict(),
        "differences": lines,
        "more": len(listed) - len(lines),
        "is_counted": not listed or listed[-1].how != "more",
    }


def is_about_status(difference: Difference) -> bool:
    field = difference.path.partition(".")[0]
    return field.endswith("status") or field in ("workload_version", "state", "message")


def _line(difference: Difference, longest: int | None) -> Data:
    """Its values are text, which no browser rounds."""
    texts = [v if isinstance(v, str) else encode_json(v).decode() for v in (difference.old, difference.new)]
    is_cut = longest is not None and (difference.cut or max(map(len, texts)) > longest)
    old, new = (text if longest is None else clip(text, longest) for text in texts)
    return {
        "path": difference.path or "value",
        "old": None if difference.how == "added" else old,
        "new": None if difference.how == "removed" else new,
        "is_secret": difference.secret,
        "is_cut": is_cut or any(line.sign == "..." for line in difference.excerpt),
        "note": difference.doubt or ("reordered" if difference.how == "reordered" else ""),
        "excerpt": [(line.sign, line.number, line.text) for line in difference.excerpt],
    }


def _indented(change: PastChange) -> str:
    served = served_entity(change.__table__, change.key.scope, change.key.name, last_value(change))["value"]
    return msgspec.json.format(encode_json(served)).decode()

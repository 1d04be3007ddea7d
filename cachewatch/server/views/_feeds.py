"""The health of feeds: the pulse behind every view's banner, the feeds view, and a line for each source."""

from collections import defaultdict

from cachewatch.base import some_of
from cachewatch.cache import FeedState, Level, SourceState, describe_bad

from ._answers import Data, Look, Steps
from ._rows import WORST_FIRST, clip, holds_jobs, page_by_level


async def pulse(look: Look) -> Data:
    """Why what is shown cannot be taken for the whole truth of its moment."""
    with look.state.lock:
        has_jobs = bool(look.served.job_views) and any(map(holds_jobs, look.state.sources.values()))
        has = {"history": look.engine.history is not None, "jobs": has_jobs}
        return {"at": look.state.as_of, **has, "trouble": _trouble(look)}


def _trouble(look: Look) -> Data | None:
    state = look.state
    lagging = [feed for feed in state.not_live if not feed.only_patches]
    stale, missing = [f for f in lagging if f.readable], [f for f in lagging if not f.readable]
    unread = [feed for source in state.sources.values() if source.has_bad_items() for feed in source.troubled]
    missing += unread
    is_ready = look.is_past or look.engine.is_ready()
    is_late = not is_ready and (look.engine.gate.opened.is_set() or bool(stale))
    words = [word for word, holds in (("not ready", not is_ready), ("stale", stale), ("incomplete", missing)) if holds]
    if not words:
        return None
    if not is_ready and not is_late:
        words, text = words[:1], "Waiting for the first data."
    else:
        effects = (("What is shown may be out of date.", stale), ("Some data is missing.", missing))
        text = " ".join(effect for effect, holds in effects if holds)
    causes = [f"{feed}: {why}" for feed, why in state.unready.items()][:1]
    if lagging:
        causes.append(min(lagging, key=lambda feed: (not feed.required, not feed.error, str(feed))).describe())
    elif unread:
        feed = min(unread, key=str)
        causes.append(f"{feed.source.name} has sent what cannot be read: {describe_bad(next(iter(feed.bad)))}")
    more = f", and {len(lagging) - 1:,} more" if len(lagging) > 1 else ""
    return {
        "level": "red" if is_late else "yellow",
        "title": ", ".join(words).capitalize(),
        "text": text,
        "cause": clip("; ".join(causes)) + more,
        "since": min((_current_until(look, feed) for feed in stale), default=None),
    }


def _not_live_since(look: Look, feed: FeedState) -> int:
    return round(look.now - (look.state.clock() - feed.not_live_since))


def _current_until(look: Look, feed: FeedState) -> float:
    """What a warm start restored is older than the run."""
    return min(_not_live_since(look, feed), feed.last_contact or look.now)


def _level(feed: FeedState) -> Level:
    if feed.status == "stale" or feed.error:
        return "red"
    return "busy" if feed.status != "live" else "yellow" if feed.warning or feed.undecodable() else "green"


def _problem(feed: FeedState) -> str:
    bad = some_of((f"{describe_bad(key)}: {why}" for key, why in feed.undecodable().items()), 3)
    return clip("; ".join(filter(None, [feed.error, feed.warning, bad])), 2000)


def feeds(look: Look) -> Steps[Data]:
    groups = defaultdict[Level, list[FeedState]](list)
    for feed in sorted(look.state.feeds(), key=str):
        groups[_level(feed)].append(feed)
        if look.is_due():
            yield

    def draw(feed: FeedState) -> Data:
        return {
            "name": clip(str(feed)),
            "level": _level(feed),
            "state": feed.status,
            "since": None if feed.status == "live" else _not_live_since(look, feed),
            "received": feed.received if feed.in_snapshot else None,
            "required": feed.required,
            "problem": _problem(feed),
            # History keeps neither of these.
            **({} if look.is_past else {"contact": feed.last_contact, "restarts": feed.restarts}),
        }

    history = None if look.is_past else look.engine.history
    return page_by_level(look, groups, draw) | {"history": history and history.trouble()}


def source_line(source: SourceState) -> Data:
    """With the state of its worst feed."""
    every = list(source.feeds.values())
    unwell = [feed for feed in every if _level(feed) != "green"]
    worst = min(unwell, key=lambda feed: (WORST_FIRST.index(_level(feed)), feed.name), default=None)
    live = sum(feed.status == "live" for feed in every)
    line = {"source": source.name, "level": "green", "state": "live", "live": live, "feeds": len(every)}
    if worst is None:
        return line
    line |= {"level": _level(worst), "state": worst.status}
    if line["level"] == "red" and live and not any(feed.required and feed.status != "live" for feed in unwell):
        line |= {"level": "yellow", "state": "partly live"}  # an optional feed fails alone
    return line | {"problem": clip(f"{worst.name}: {problem}", 200) if (problem := _problem(worst)) else ""}

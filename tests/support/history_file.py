"""Reads a history file by its format alone, so that the recorder is tested without the code that answers questions."""

from contextlib import closing

import msgspec

from cachewatch.history import _format
from cachewatch.history._format import FEEDS, GAPS, RESERVED, Values, open_to_read, unpack_entity

TYPES = ("added", "updated", "removed", "forgotten")
_CHANGES = """
    SELECT changes.id, time, after, type, kinds.name, scope, lives.name, dictionary, value FROM changes
    JOIN lives ON born = life JOIN partitions ON partitions.id = changes.part JOIN kinds ON kinds.id = kind
    WHERE changes.id > (SELECT trimmed FROM extent) ORDER BY changes.id
"""


class Stored(msgspec.Struct):
    time: float
    after: float | None
    type: str
    kind: str
    scope: str
    name: str
    value: object
    fingerprints: dict


def _read(values, kind, dictionary, value):
    if value is None:
        return None, {}
    raw = values.raw(dictionary, value)
    return (msgspec.json.decode(raw), {}) if kind in RESERVED else unpack_entity(raw)


def changes(directory, kind=None):
    """Those of one kind, or of all that are not reserved."""
    with closing(open_to_read(directory / "history.db")) as db:
        db.execute("BEGIN")
        values = Values(db)
        return [
            Stored(time / 1e6, after and after / 1e6, TYPES[how], its, scope, name, *_read(values, its, *value))
            for _, time, after, how, its, scope, name, *value in db.execute(_CHANGES).fetchall()
            if its == kind or (kind is None and its not in RESERVED)
        ]


def news(directory):
    """Without what was there when history began."""
    return [(change.type, change.name) for change in changes(directory) if change.after != 0]


def extent(directory):
    with closing(open_to_read(directory / "history.db")) as db:
        return [time / 1e6 for time in db.execute("SELECT begins, seen FROM extent").fetchone()]


def state(directory, time, kind):
    return dict(_entities(directory, time, kind))


def _entities(directory, time, kind):
    with closing(open_to_read(directory / "history.db")) as db:
        db.execute("BEGIN")
        values, last = Values(db), _format.last_change(db, round(time * 1e6))
        parts = db.execute("SELECT partitions.id FROM partitions JOIN kinds ON kinds.id = kind WHERE name = ?", (kind,))
        rows = [row for (part,) in parts.fetchall() for row in _format.state_of(db, part, last)]
        return [(name, _read(values, kind, *value)[0]) for name, *value in rows]


def is_live(directory, time):
    feeds = [feed for _, feed in _entities(directory, time, FEEDS)]
    in_gap = state(directory, time, GAPS)[""] or time > extent(directory)[1]
    return not in_gap and all(feed["frame"]["state"] == "live" for feed in feeds)

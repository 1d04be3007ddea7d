"""Whether a field of one entity may be tested: not if it is unknown, and not if it is redacted."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from ._kind import REDACTED
from ._paths import Path, field_names, is_position, parse_path, texts_at
from ._tables import Partition, Table


def redacted_path(table: Table, value: object, shown: object, paths: Iterable[tuple[str, ...]]) -> str | None:
    """The first path that leads to, through or above a secret. `shown` is the value, redacted."""
    if shown is value:
        return None
    view = table.kind.view(shown)
    fields = field_names(type(value)) if view is shown else ()
    for path in paths:
        if path and path[0] in fields and getattr(shown, path[0]) is getattr(value, path[0]):
            continue
        names = tuple(name for name in path if not is_position(name))
        if any(REDACTED in text for text in texts_at(view, Path(names))) or any(
            REDACTED in texts_at(view, Path(names[:length])) for length in range(1, len(names))
        ):
            return ".".join(names) or "the whole entity"
    return None


def index_doubt(table: Table, index: str, value: object) -> str | None:
    """Why the keys that an index has for a value may not be its real ones."""
    try:
        for path in _paths_of(table, index):
            if why := table.kind.unknown_field(value, path):
                return why
        if index in table.failed_indexes:
            table.indexes[index](value)
    except Exception as error:
        return f'the index "{index}" failed: {error!s:.200}'
    return None


def unindexed(partition: Partition, index: str) -> set[str]:
    """The names that a lookup in the index can't rule out. They are kept as an index of their own."""
    table, name = partition.table, f"{index} (unknown)"
    if index not in table.failed_indexes and index not in table.indexed_paths.values():
        return set()
    if name not in table.indexes:
        paths = _paths_of(table, index)

        def needs_a_look(value: object) -> bool | None:
            doubt = index_doubt(table, index, value) or redacted_path(table, value, table.redacted(value), paths)
            return True if doubt else None

        table.add_index(name, needs_a_look)
    return partition.members(name).get(True, set())


def _paths_of(table: Table, index: str) -> list[tuple[str, ...]]:
    texts = [text for text, name in table.indexed_paths.items() if name == index]
    return [path for text in texts for path in _reads(text)]


@cache
def _reads(text: str) -> list[tuple[str, ...]]:
    return [names for names, _ in parse_path(text).reads()]

"""The cache itself: plain synchronous code with no I/O.

This is an inner layer, for the other packages. Programs use the names that `cachewatch` exports.
"""

from ._certainty import MID_BATCH, Freshness, assess, bad_items, feed_doubt, is_seen_since, key_doubt, selection_doubts
from ._changes import Added, Bad, Change, Forget, Forgotten, Ignored, Key, Op, Patch, Put, Remove, Removed, Updated
from ._kind import REDACTED, FrozenDict, FrozenList, Hide, IndexFunction, Kind, freeze
from ._paths import LazyView, field_names, texts_at
from ._reads import Page, count_rows, get_row, list_rows, read_page, selected_rows
from ._selection import Filters, Query, Requirement, Selection, check_function, parse_labels
from ._state import ReadSet, State, resolve_scope
from ._tables import SLICE, FeedState, Partition, Row, SourceState, Status, Table, describe_bad, keep_hashes, not_ready
from ._writer import Steps, Writer, drop_kind, drop_source, hand_over, retire

__all__ = [
    "MID_BATCH",
    "REDACTED",
    "SLICE",
    "Added",
    "Bad",
    "Change",
    "FeedState",
    "Filters",
    "Forget",
    "Forgotten",
    "Freshness",
    "FrozenDict",
    "FrozenList",
    "Hide",
    "Ignored",
    "IndexFunction",
    "Key",
    "Kind",
    "LazyView",
    "Op",
    "Page",
    "Partition",
    "Patch",
    "Put",
    "Query",
    "ReadSet",
    "Remove",
    "Removed",
    "Requirement",
    "Row",
    "Selection",
    "SourceState",
    "State",
    "Status",
    "Steps",
    "Table",
    "Updated",
    "Writer",
    "assess",
    "bad_items",
    "check_function",
    "count_rows",
    "describe_bad",
    "drop_kind",
    "drop_source",
    "feed_doubt",
    "field_names",
    "freeze",
    "get_row",
    "hand_over",
    "is_seen_since",
    "keep_hashes",
    "key_doubt",
    "list_rows",
    "not_ready",
    "parse_labels",
    "read_page",
    "resolve_scope",
    "retire",
    "selected_rows",
    "selection_doubts",
    "texts_at",
]

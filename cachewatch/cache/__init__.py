"""The cache itself: plain synchronous code with no I/O.

This is an inner layer, for the other packages. Programs use the names that `cachewatch` exports.
"""

from ._changes import Added, Bad, Change, Forget, Forgotten, Ignored, Key, Op, Patch, Put, Remove, Removed, Updated
from ._feeds import FeedState, SourceState, Status, not_ready
from ._freshness import Freshness, Witness, assess
from ._frozen import FrozenDict, FrozenList, field_names, freeze
from ._kind import REDACTED, Hide, IndexFunction, Kind, Withheld
from ._labels import Requirement, parse_labels
from ._paths import LazyView, texts_at
from ._reads import Page, count_rows, get_row, list_rows, read_page, selected_rows
from ._selection import Filters, Query, Selection, check_function
from ._state import State, resolve_scope
from ._tables import SLICE, Partition, Row, Table, keep_hashes
from ._writer import Steps, Writer, describe_bad, drop_kind, drop_source, hand_over, retire

__all__ = [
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
    "Withheld",
    "Witness",
    "Writer",
    "assess",
    "check_function",
    "count_rows",
    "describe_bad",
    "drop_kind",
    "drop_source",
    "field_names",
    "freeze",
    "get_row",
    "hand_over",
    "keep_hashes",
    "list_rows",
    "not_ready",
    "parse_labels",
    "read_page",
    "resolve_scope",
    "retire",
    "selected_rows",
    "texts_at",
]

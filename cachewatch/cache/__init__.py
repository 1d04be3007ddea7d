"""The cache itself: plain synchronous code with no I/O.

This is an inner layer, for the other packages. Programs use the names that `cachewatch` exports.
"""

from ._changes import Added, Change, Forgotten, Key, Removed, Updated
from ._durations import Duration, format_duration, parse_duration
from ._errors import BadQuery, CachewatchError, Closed, ConfigError, NotReady, Stale, some_of, suggest
from ._feeds import FeedState, SourceState, Status
from ._freshness import Freshness, Witness, assess
from ._frozen import FrozenDict, FrozenList, field_names, freeze
from ._handover import drop_kind, drop_source, hand_over, retire
from ._kind import REDACTED, Hide, IndexFunction, Kind, Withheld
from ._labels import Requirement, parse_labels
from ._ops import Bad, Forget, Ignored, Op, Patch, Put, Remove
from ._paths import LazyView, split_path, texts_at
from ._reads import Page, count_rows, get_row, list_rows, read_page, selected_rows
from ._selection import Filters, Query, Selection, check_function
from ._state import KindRef, State, resolve_scope
from ._subscription import Subscription, as_selected
from ._tables import Partition, Row, Table, keep_hashes
from ._where import parse_where
from ._writer import SLICE, Steps, Writer, describe_bad

__all__ = [
    "REDACTED",
    "SLICE",
    "Added",
    "Bad",
    "BadQuery",
    "CachewatchError",
    "Change",
    "Closed",
    "ConfigError",
    "Duration",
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
    "KindRef",
    "LazyView",
    "NotReady",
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
    "Stale",
    "State",
    "Status",
    "Steps",
    "Subscription",
    "Table",
    "Updated",
    "Withheld",
    "Witness",
    "Writer",
    "as_selected",
    "assess",
    "check_function",
    "count_rows",
    "describe_bad",
    "drop_kind",
    "drop_source",
    "field_names",
    "format_duration",
    "freeze",
    "get_row",
    "hand_over",
    "keep_hashes",
    "list_rows",
    "parse_duration",
    "parse_labels",
    "parse_where",
    "read_page",
    "resolve_scope",
    "retire",
    "selected_rows",
    "some_of",
    "split_path",
    "suggest",
    "texts_at",
]

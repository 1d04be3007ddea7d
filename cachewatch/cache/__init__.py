"""The cache itself: plain synchronous code with no I/O.

This is an inner layer, for the other packages. Programs use the names that `cachewatch` exports.
"""

from ._certainty import (
    MID_BATCH,
    Freshness,
    assess,
    bad_items,
    check_covered,
    feed_doubt,
    hidden,
    is_seen_since,
    key_doubt,
    narrowing,
    selection_doubts,
    unseen,
)
from ._changes import Added, Bad, Change, Forget, Forgotten, Ignored, Key, Op, Patch, Put, Remove, Removed, Updated
from ._checks import JUST_FETCHED, is_reachable, schemas_are_coming
from ._clauses import parse_goal, same_item_tests
from ._columns import (
    Cell,
    Column,
    Columns,
    FieldColumn,
    Health,
    Level,
    Read,
    age,
    at,
    cell_text,
    field,
    health,
    level_of,
    natural_order,
    rough_duration,
    since,
    text_of,
    unix_time,
    usual_health,
)
from ._coverage import EVERYTHING, FILTERED, Coverage
from ._expression import Expression
from ._kind import REDACTED, FrozenDict, FrozenList, Hide, IndexFunction, Kind, Sampling, freeze
from ._paths import LazyView, Path, as_text, field_names, is_position, parse_path, texts_at, values_at
from ._query import Filters, Query, Requirement, check_function, parse_labels
from ._reach import reach_of
from ._reads import Page, count_rows, get_row, list_rows, read_page, selected_rows
from ._sampling import ask_for_poll, ask_for_reading, note_sampled, note_tested, reading_doubt
from ._schemas import Node, Schema
from ._selection import Selection, Turn, describe_key
from ._serving import layouts, served_entity, served_row
from ._shards import Shard, ShardSetting, parse_shard
from ._state import ReadSet, State, resolve_scope
from ._tables import (
    SLICE,
    FeedState,
    PartialKey,
    Partition,
    Reading,
    Row,
    SourceState,
    Status,
    Table,
    describe_bad,
    keep_hashes,
    not_ready,
)
from ._templates import Template
from ._verdict import Test, Unknown, Verdict
from ._weight import CHANGE_SIZE, weigh, weigh_change
from ._writer import Steps, Writer, drop_kind, drop_source, hand_over, retire

"""From a question to an answer: what it selects, what is unknown about that, and whether it may be acted on."""

from ._certainty import (
    MID_BATCH,
    Freshness,
    all_reporters,
    ask_for_poll,
    ask_for_reading,
    assess,
    bad_items,
    check_covered,
    feed_doubt,
    hidden,
    is_seen_since,
    key_doubt,
    late_feeds,
    narrowing,
    note_sampled,
    note_tested,
    reading_doubt,
    row_doubt,
    selection_doubts,
    status_of,
    unseen,
)
from ._checks import JUST_FETCHED, is_reachable, schemas_are_coming
from ._query import Filters, Query, Requirement, check_function, parse_labels
from ._reach import reach_of
from ._reads import (
    Page,
    TypedChanges,
    as_asked,
    asks_for_class,
    count_rows,
    get_row,
    layouts,
    list_rows,
    read_page,
    rows_as_asked,
    selected_rows,
    served_entity,
    served_row,
)
from ._selection import Selection, Turn, describe_key

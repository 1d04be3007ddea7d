"""What the page shows. Each view is one function, served at `/page/api/NAME`; only the page of this release asks."""

from ._answers import Answers as Answers, Data as Data, Look as Look, Steps as Steps, View as View
from ._browse import browse
from ._changes import change, changes
from ._entity import entity
from ._feeds import feeds, pulse
from ._overview import overview
from ._rows import (
    JOB_WORDS as JOB_WORDS,
    clip as clip,
    full_name as full_name,
    job_title as job_title,
    last_line as last_line,
    page_of as page_of,
    scope_label as scope_label,
    shown_rows as shown_rows,
)
from ._search import search
from ._timeline import incidents, timeline

VIEWS: dict[str, View] = {
    "pulse": pulse,
    "overview": overview,
    "feeds": feeds,
    "browse": browse,
    "entity": entity,
    "changes": changes,
    "change": change,
    "incidents": incidents,
    "timeline": timeline,
    "search": search,
}

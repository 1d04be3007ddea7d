"""What the page shows. Each view is one function, served at `/page/api/NAME`; only the page of this release asks."""

from ._answers import Answers as Answers, View
from ._browse import browse
from ._changes import change, changes
from ._entity import entity
from ._feeds import feeds, pulse
from ._jobs import job, jobs, pools, reconcilers
from ._overview import overview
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
    "jobs": jobs,
    "job": job,
    "pools": pools,
    "reconcilers": reconcilers,
}

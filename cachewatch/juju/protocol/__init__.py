"""The server's side of Juju's API. A `Backend` has the answers: the fake's, or a cache's."""

from ._envelope import (
    Refusal as Refusal,
    Request as Request,
    Response as Response,
    denied as denied,
    redirected as redirected,
    unimplemented as unimplemented,
)
from ._release import SERIES as SERIES, Json as Json, Release as Release, series_of as series_of
from ._session import Account as Account, Connection as Connection, Method as Method, Session as Session
from ._watcher import ID_FIELDS as ID_FIELDS, AllWatcher as AllWatcher, Row as Row

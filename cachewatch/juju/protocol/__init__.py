"""The server's side of Juju's API. A `Backend` has the answers: the fake's, or a cache's."""

from ._envelope import (
    Refusal as Refusal,
    Request as Request,
    Response as Response,
    denied as denied,
    redirected as redirected,
    unimplemented as unimplemented,
    unknown_model as unknown_model,
    wrong_password as wrong_password,
)
from ._identity import Authority as Authority, add_controller as add_controller, write_private as write_private
from ._release import Json as Json, Release as Release
from ._session import API_PATH as API_PATH, Account as Account, Method as Method, Session as Session
from ._watcher import ID_FIELDS as ID_FIELDS, STOPPED as STOPPED, AllWatcher as AllWatcher

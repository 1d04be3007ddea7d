"""The server's side of Juju's API. A `Backend` has the answers: the fake's, or a cache's."""

from ._identity import Authority as Authority, add_controller as add_controller, write_private as write_private
from ._release import Json as Json, Release as Release
from ._session import (
    API_PATH as API_PATH,
    ID_FIELDS as ID_FIELDS,
    STOPPED as STOPPED,
    Account as Account,
    AllWatcher as AllWatcher,
    Method as Method,
    Refusal as Refusal,
    Request as Request,
    Response as Response,
    Session as Session,
    denied as denied,
    redirected as redirected,
    unimplemented as unimplemented,
    unknown_model as unknown_model,
    wrong_password as wrong_password,
)

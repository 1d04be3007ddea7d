"""The client of the Kubernetes API, which feeds, the store and reconcilers share."""

from ._answers import (
    AlreadyExists as AlreadyExists,
    APIError as APIError,
    Conflict as Conflict,
    Expired as Expired,
    Invalid as Invalid,
    NotFound as NotFound,
    refusal as refusal,
)
from ._client import (
    JSON as JSON,
    MAX_ANSWER_SIZE as MAX_ANSWER_SIZE,
    Client as Client,
    Params as Params,
    Verb as Verb,
    describe_action as describe_action,
)
from ._discovery import (
    Resource as Resource,
    UnknownResource as UnknownResource,
    find_resource as find_resource,
    own_spellings as own_spellings,
)
from ._kubeconfig import InMemory as InMemory, Paths as Paths, load_access as load_access, read_pem as read_pem

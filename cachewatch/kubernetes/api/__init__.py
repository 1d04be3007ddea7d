"""The client of the Kubernetes API, which feeds, the store and reconcilers share."""

from ._client import JSON, MAX_ANSWER_SIZE, Client, Params, Verb, describe_action
from ._discovery import Resource
from ._errors import AlreadyExists, APIError, Conflict, Expired, Invalid, NotFound, UnknownResource, refusal
from ._kubeconfig import Paths

__all__ = [
    "JSON",
    "MAX_ANSWER_SIZE",
    "APIError",
    "AlreadyExists",
    "Client",
    "Conflict",
    "Expired",
    "Invalid",
    "NotFound",
    "Params",
    "Paths",
    "Resource",
    "UnknownResource",
    "Verb",
    "describe_action",
    "refusal",
]

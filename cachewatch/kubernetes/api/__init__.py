"""The client of the Kubernetes API, which feeds, the store and reconcilers share."""

from ._answers import AlreadyExists, APIError, Conflict, Expired, Invalid, NotFound, Resource, UnknownResource, refusal
from ._client import JSON, MAX_ANSWER_SIZE, Client, Params, Verb, describe_action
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

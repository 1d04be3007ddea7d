"""The Kubernetes API at `/k8s/SOURCE/`, answered from the cache."""

from ._api import KubernetesAPI as KubernetesAPI
from ._call import (
    MAX_BODY_SIZE as MAX_BODY_SIZE,
    SELECTABLE as SELECTABLE,
    Call as Call,
    StatusError as StatusError,
    make_token as make_token,
    parse_call as parse_call,
    parse_fields as parse_fields,
    read_start as read_start,
)

"""The Kubernetes API at `/k8s/SOURCE/`, answered from the cache. The fake cluster shares its rules."""

from ._api import KubernetesAPI as KubernetesAPI
from ._call import (
    MAX_BODY_SIZE as MAX_BODY_SIZE,
    SELECTABLE as SELECTABLE,
    Call as Call,
    StatusError as StatusError,
    key_fields as key_fields,
    make_token as make_token,
    not_found as not_found,
    parse_call as parse_call,
    parse_fields as parse_fields,
    read_start as read_start,
    too_new as too_new,
    too_old as too_old,
)
from ._forms import describe_resource as describe_resource, discovery_document as discovery_document

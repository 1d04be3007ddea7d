"""A Kubernetes API server in memory."""

from ._errors import NotModelled as NotModelled
from ._fake import ClusterCalls as ClusterCalls, FakeKubernetes as FakeKubernetes
from ._faults import KubernetesFaults as KubernetesFaults

"""A Kubernetes API server in memory."""

from ._errors import NotModelled as NotModelled
from ._fake import FakeKubernetes as FakeKubernetes, Handle as Handle
from ._faults import KubernetesFaults as KubernetesFaults

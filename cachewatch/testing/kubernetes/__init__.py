"""A Kubernetes API server in memory."""

try:
    from ._connection import KubernetesFaults as KubernetesFaults
    from ._fake import ClusterCalls as ClusterCalls, FakeKubernetes as FakeKubernetes
    from ._types import NotModelled as NotModelled
except ModuleNotFoundError as error:
    advice = "the fake cluster needs the extra `testing`, so install cachewatch[testing]"
    raise ModuleNotFoundError(f"{error}: {advice}", name=error.name) from None

"""The Kubernetes back end."""

from ._store import KubernetesStore

__all__ = ["KubernetesStore"]

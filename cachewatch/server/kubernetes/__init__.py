"""The Kubernetes API at `/k8s/SOURCE/`, answered from the cache."""

from ._api import KubernetesAPI as KubernetesAPI

"""Field selectors: which fields the API server lets them name, and how it reads each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cachewatch.cache import as_text, at

_EVENT_SUBJECT = ("kind", "namespace", "name", "uid", "apiVersion", "resourceVersion", "fieldPath")
#: The selectable fields of the built-in resources in Kubernetes 1.34, besides the name and namespace.
SELECTABLE = {
    "pods": (
        *("spec.nodeName", "spec.host", "spec.restartPolicy", "spec.schedulerName", "spec.serviceAccountName"),
        *("spec.hostNetwork", "status.phase", "status.podIP", "status.podIPs", "status.nominatedNodeName"),
    ),
    "events": (
        *(f"involvedObject.{each}" for each in _EVENT_SUBJECT),
        "reason",
        "reportingComponent",
        "source",
        "type",
    ),
    "events.events.k8s.io": (
        *(f"regarding.{each}" for each in _EVENT_SUBJECT),
        "reason",
        "reportingController",
        "type",
    ),
    "namespaces": ("status.phase",),
    "nodes": ("spec.unschedulable",),
    "secrets": ("type",),
    "services": ("spec.clusterIP", "spec.type"),
    "replicationcontrollers": ("status.replicas",),
    "jobs.batch": ("status.successful",),
    "certificatesigningrequests.certificates.k8s.io": ("spec.signerName",),
    "clustertrustbundles.certificates.k8s.io": ("spec.signerName",),
    "resourceslices.resource.k8s.io": ("spec.nodeName", "spec.driver"),
}
#: Where a field is not simply its path: the paths to try in turn, and then what it reads if they are all unset.
_READ_AS = {
    "spec.host": ("spec.nodeName", ""),
    "spec.hostNetwork": ("spec.hostNetwork", "false"),
    "spec.unschedulable": ("spec.unschedulable", "false"),
    "status.podIPs": ("",),  # the server takes it, but never gives it a value
    "status.replicas": ("status.replicas", "0"),
    "status.successful": ("status.succeeded", "0"),
    "source": ("source.component", "reportingComponent", ""),
}


class FieldTerm(NamedTuple):
    field: str
    value: str
    negated: bool

    def holds(self, resource: str, along: Callable[[tuple[str, ...]], Any]) -> bool:
        """`along` gives as much of an object, as plain data, as a path may reach."""
        *paths, text = (_READ_AS.get(self.field) if resource in SELECTABLE else None) or (self.field, "")
        for path in paths:
            if (found := at(along(tuple(path.split("."))), path)) not in (None, ""):
                text = as_text(found)
                break
        return (text == self.value) != self.negated

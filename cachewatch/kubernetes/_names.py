"""What can be told about the names of resources without asking a server."""

import difflib
import re

SHORT_NAMES = {
    "certificatesigningrequests.certificates.k8s.io": "csr",
    "componentstatuses": "cs",
    "configmaps": "cm",
    "cronjobs.batch": "cj",
    "customresourcedefinitions.apiextensions.k8s.io": "crd crds",
    "daemonsets.apps": "ds",
    "deployments.apps": "deploy",
    "endpoints": "ep",
    "events": "ev",
    "horizontalpodautoscalers.autoscaling": "hpa",
    "ingresses.networking.k8s.io": "ing",
    "limitranges": "limits",
    "namespaces": "ns",
    "networkpolicies.networking.k8s.io": "netpol",
    "nodes": "no",
    "persistentvolumeclaims": "pvc",
    "persistentvolumes": "pv",
    "poddisruptionbudgets.policy": "pdb",
    "pods": "po",
    "priorityclasses.scheduling.k8s.io": "pc",
    "replicasets.apps": "rs",
    "replicationcontrollers": "rc",
    "resourcequotas": "quota",
    "serviceaccounts": "sa",
    "services": "svc",
    "statefulsets.apps": "sts",
    "storageclasses.storage.k8s.io": "sc",
}
#: The common built-in resources, of which all the names are known.
_BUILT_IN: dict[str, list[str]] = {name.partition(".")[0]: short.split() for name, short in SHORT_NAMES.items()} | {
    name: [] for name in ("clusterrolebindings", "clusterroles", "jobs", "leases", "rolebindings", "roles", "secrets")
}
_LONGEST_SHORT_NAME = 5
_DNS_PART = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_SUBDOMAIN = re.compile(rf"{_DNS_PART}(\.{_DNS_PART})*")


def is_object_name(text: str) -> bool:
    """Whether it is a DNS-1123 subdomain, as the names of most objects must be."""
    return len(text) <= 253 and bool(_SUBDOMAIN.fullmatch(text))


def is_built_in(plural: str) -> bool:
    """Whether it is the name of a common built-in resource."""
    return plural in _BUILT_IN


def may_be_same_resource(one: str, other: str) -> bool:
    """False only if two names, each as kubectl takes it, can't stand for one resource."""
    (word, group), (other_word, other_group) = _parts(one), _parts(other)
    if group and other_group and not (group.startswith(other_group) or other_group.startswith(group)):
        return False
    if word in _forms(other_word) or other_word in _forms(word):
        return True
    built_in, other_built_in = _built_in(word, group), _built_in(other_word, other_group)
    if built_in and other_built_in:
        return built_in == other_built_in
    # A custom resource may have any short name, but hardly a built-in's long one, or a slip of its own name.
    if other_built_in or (built_in and word not in _BUILT_IN[built_in]):
        return False
    is_long = min(len(word), len(other_word)) > _LONGEST_SHORT_NAME and abs(len(word) - len(other_word)) <= 1
    return not (is_long and difflib.SequenceMatcher(None, word, other_word).ratio() > 0.8)


def _parts(name: str) -> tuple[str, str]:
    word, _, rest = name.lower().partition(".")
    return word, re.sub(r"^v\d+((alpha|beta)\d+)?(\.|$)", "", rest)


def _forms(word: str) -> set[str]:
    return {word, f"{word}s", f"{word}es", f"{word[:-1]}ies"}


def _built_in(word: str, group: str) -> str | None:
    if "." in group and not group.endswith(".k8s.io"):
        return None
    return next((name for name, short in _BUILT_IN.items() if name in _forms(word) or word in short), None)

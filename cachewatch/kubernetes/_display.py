"""How the page arranges Kubernetes' resources, and what each object is tied to."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from cachewatch.cache import Display, Tie, at, field, unix_time

from .columns import LAST_SEEN, items

_EVENTS = ("events", "events.events.k8s.io")
_LEADING = ("deployments.apps", "statefulsets.apps", "daemonsets.apps", "pods", "jobs.batch", "nodes", *_EVENTS)


def display_of(resource: str) -> Display:
    rank = _LEADING.index(resource) if resource in _LEADING else None
    if resource in _EVENTS:
        return Display(rank=rank, ties=_of_event, time=_last_seen, by_time=True, wide=("Count",))
    if resource == "pods":
        return Display(rank=rank, ties=partial(_ties, resource), wide=("Node",), links={"Node": ("nodes", "")})
    return Display(rank=rank, ties=partial(_ties, resource))


def _ties(resource: str, value: Any) -> Iterator[Tie]:
    """Each test first looks for a text in the JSON, which spares it the decoding of nearly every object."""
    name, uid, kind = value.name.encode(), value.uid.encode(), value.kind
    below = () if value.namespace else None

    def is_child(other: Any) -> bool:
        return uid in other.json and any(at(owner, "uid") == value.uid for owner in _owners(other))

    def is_about(event: Any) -> bool:
        return name in event.json and _refers_to(_subject(event), kind, value)

    for owner in _owners(value):
        yield _referred("Owners", owner, value.namespace)
    if resource == "pods" and (node := _node(value)):
        yield Tie("Node", ("nodes",), node, scopes=("",))
    if uid:
        yield Tie("Owns", (), test=is_child, scopes=below)
    if resource == "nodes":
        yield Tie("Pods", ("pods",), test=lambda pod: name in pod.json and _node(pod) == value.name, scopes=None)
    yield Tie("Events", _EVENTS, test=is_about, scopes=below)


def _owners(value: Any) -> list[Any]:
    return items(value.get("metadata"), "ownerReferences")


def _node(pod: Any) -> str:
    return field("nodeName")(pod.get("spec"))


def _subject(event: Any) -> Any:
    return event.get("involvedObject") or event.get("regarding")


def _refers_to(reference: Any, kind: str, value: Any) -> bool:
    """A kubelet gives its Node's name for the UID."""
    is_named = (at(reference, "kind"), at(reference, "name")) == (kind, value.name)
    return is_named and at(reference, "uid") in (None, "", value.uid, value.name)


def _referred(title: str, reference: Any, namespace: str) -> Tie:
    kind, name = field("kind")(reference), field("name")(reference)
    return Tie(
        title, (), name, lambda other: _refers_to(reference, other.kind, other), (namespace, ""), f"{kind} {name}"
    )


def _of_event(event: Any) -> list[Tie]:
    subject = _subject(event)
    return [_referred("About", subject, field("namespace")(subject))] if at(subject, "name") else []


def _last_seen(event: Any) -> float | None:
    with suppress(ValueError):
        return unix_time(field(*LAST_SEEN)(event.decode()))
    return None

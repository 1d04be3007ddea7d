"""What the patterns among a source's resources and namespaces stand for, given what the cluster has. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import attrs

from cachewatch.base import is_chosen, split_patterns
from cachewatch.cache import parse_labels

from ._feed import Watched
from .api import Resource, find_resource

#: Resources that serve the objects of another a second time.
_SAME_OBJECTS = {"events.events.k8s.io": "events"}


def choose_resources(entries: Sequence[Watched], served: Sequence[Resource]) -> Iterator[tuple[Watched, Resource]]:
    """The resource of each entry that names one, and an entry for each other resource that a pattern matches."""
    named = [(each, find_resource(each.name.removeprefix("!"), served)) for each in entries if "*" not in each.name]
    yield from ((entry, resource) for entry, resource in named if resource and not entry.is_pattern)
    taken = {_SAME_OBJECTS.get(resource.name, resource.name) for _, resource in named if resource}
    patterns = [entry for entry in entries if entry.is_pattern]
    _, excluded = split_patterns([entry.name.lower() for entry in patterns])
    for resource in served:  # its preferred version comes first
        objects = _SAME_OBJECTS.get(resource.name, resource.name)
        if objects in taken or (resource.verbs and "list" not in resource.verbs):
            continue
        entry = next((each for each in patterns if _matches(resource, each.name.lower())), None)
        if entry and not any(_matches(resource, pattern) for pattern in excluded):
            taken.add(objects)
            yield attrs.evolve(entry, name=resource.name), resource


def _matches(resource: Resource, pattern: str) -> bool:
    return fnmatchcase(resource.name, pattern) or pattern in resource.categories


def choose_namespaces(entry: Watched, namespaces: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Of these names with their labels."""
    requirements = parse_labels(entry.namespace_selector)
    return [
        name
        for name, labels in namespaces.items()
        if is_chosen(name, entry.namespaces) and all(requirement.matches(labels) for requirement in requirements)
    ]


def own_spellings(served: Sequence[Resource]) -> dict[str, set[str]]:
    """By resource, the names that kubectl takes for it and no other: "pods" never means pods.metrics.k8s.io."""
    owners: dict[str, str] = {}
    for with_short in (False, True):
        for resource in served:
            for spelling in resource.spellings(short=with_short):
                owners.setdefault(spelling, resource.name)
    spellings: dict[str, set[str]] = {resource.name: set() for resource in served}
    for spelling, name in owners.items():
        spellings[name].add(spelling)
    return spellings

"""Rebuilds relations from `juju status`, which lists only what each endpoint is related to.

It gives no key, id or role, and no endpoint at the far end. Two halves are joined where that leaves no doubt;
otherwise the far endpoint's name is None, and the key reads "wordpress:db mysql".
"""

from collections import defaultdict
from collections.abc import Iterator

from ._entities import Relation
from ._status_entities import Builder
from ._status_wire import Related, RelatedByEndpoint

_Halves = dict[str, Related]  # by endpoint


def join_relations(builder: Builder, related: dict[str, RelatedByEndpoint]) -> Iterator[Relation]:
    """`related` has what each application and remote application lists."""
    halves: dict[tuple[str, str], _Halves] = defaultdict(dict)
    for application, endpoints in related.items():
        for endpoint, others in (endpoints or {}).items():
            for other in others or ():
                link = Related(other) if isinstance(other, str) else other
                halves[application, link.related_application][endpoint] = link
    for first, second in sorted({tuple(sorted(pair)) for pair in halves}):
        if first == second:
            for endpoint, link in halves[first, second].items():
                yield _relation(builder, link, [(first, endpoint)], "peer")
            continue
        near, far = halves.get((first, second), {}), halves.get((second, first), {})
        for near_name, far_name in _match(near, far):
            link = near[near_name] if near_name is not None else far[far_name or ""]
            if link.interface is None and far_name is not None:
                link = far[far_name]
            yield _relation(builder, link, [(first, near_name), (second, far_name)], None)


def _match(near: _Halves, far: _Halves) -> Iterator[tuple[str | None, str | None]]:
    # Remote applications list no interfaces, even where the others do.
    by_interface = all(link.interface for link in (*near.values(), *far.values()))
    groups: dict[str | None, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, halves in enumerate((near, far)):
        for name, link in halves.items():
            groups[link.interface if by_interface else None][side].append(name)
    for near_names, far_names in groups.values():
        if min(len(near_names), len(far_names)) == 1:
            yield from ((one, other) for one in near_names for other in far_names)
        elif len(near_names) >= len(far_names):
            yield from ((name, None) for name in near_names)
        else:
            yield from ((None, name) for name in far_names)


def _relation(builder: Builder, link: Related, ends: list[tuple[str, str | None]], role: str | None) -> Relation:
    ends.sort(key=lambda end: end[1] is None)
    return Relation(
        model_uuid=builder.ref.uuid,
        key=" ".join(application if name is None else f"{application}:{name}" for application, name in ends),
        endpoints=tuple(builder.endpoint(application, name, role, link) for application, name in ends),
    )

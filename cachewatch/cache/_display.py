"""What a kind tells the page beyond its columns: where its table goes, and what each entity is tied to."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import attrs


class Tie(NamedTuple):
    """Other entities of the same source. Ties with one title make one list."""

    title: str
    #: Empty for every kind.
    kinds: tuple[str, ...]
    #: Of the one entity that it leads to. Without it, all in the scopes are tested, so the test must be cheap.
    name: str | None = None
    test: Callable[[Any], bool] | None = None
    #: None for every scope; by default, the entity's own.
    scopes: tuple[str, ...] | None = ()
    #: What to call the named entity if the cache lacks it.
    label: str = ""


@attrs.frozen(kw_only=True)
class Display:
    """Its functions take values as the cache holds them."""

    title: str = ""
    #: Kinds with a rank come first in a scope, lowest first.
    rank: int | None = None
    ties: Callable[[Any], Iterable[Tie]] = lambda value: ()
    #: The entity of the same kind and scope that this one is listed under.
    under: Callable[[Any], str | None] | None = None
    #: Words to set beside its name.
    marks: Callable[[Any], Iterable[str]] = lambda value: ()
    #: The Unix time of its status, for lists of several kinds.
    time: Callable[[Any], float | None] = lambda value: None
    #: Whether a list of ties has the latest first, rather than the worst.
    by_time: bool = False
    #: Wide columns that its table shows all the same.
    wide: tuple[str, ...] = ()
    #: The columns whose cells name an entity, with its kind and its scope; None for the same scope.
    links: Mapping[str, tuple[str, str | None]] = {}
    #: A column that counts its healthy members: the heading, their kind, and the name that a member belongs to.
    members: tuple[str, str, Callable[[Any], str]] | None = None

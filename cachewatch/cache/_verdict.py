"""What a test on an entity is, and the three things that it can come to."""

from collections.abc import Sequence
from typing import Literal, Protocol, TypeAlias

import attrs

from cachewatch.base import BadQuery


class Test(Protocol):
    """A question about one entity. It sees the kind's view of the value, redacted. Only `Selection` asks it."""

    @property
    def parameter(self) -> str:
        """The argument that it was given as, for errors."""

    @property
    def paths(self) -> Sequence[tuple[str, ...]]:
        """The fields that it reads, each with all that is below it. An empty path is the whole entity."""

    @property
    def uses_time(self) -> bool:
        """Whether its answer may change while the entity does not."""

    def passes(self, view: object) -> bool:
        """If this raises, the verdict on this entity is unknown."""

    def explain(self, view: object) -> str:
        """What it found, for a blocker."""


@attrs.frozen
class Unknown:
    """Neither yes nor no. It is false, so that only a yes selects; to act on a no, ask `is False`."""

    reason: str
    #: For a question that must not be asked, such as one about a secret: what a read raises.
    refusal: BadQuery | None = None

    def __bool__(self) -> Literal[False]:
        return False


Verdict: TypeAlias = bool | Unknown

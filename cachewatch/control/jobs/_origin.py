"""What ties a job to the trigger that queued it."""

from typing import Any

import msgspec
from msgspec.structs import replace

from cachewatch.cache import Key


class Receipt(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A record whose status must have the flag before the job that it led to may forget it."""

    kind: str
    name: str
    uid: str
    flag: str = "delivered"


class Origin(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """All that a process needs to treat the job as its trigger asks, even if it has no such trigger itself."""

    trigger: str
    entity: Key
    #: Set if it matters whether this very job runs. The occurrence gets the flag if it ends without having started.
    occurrence: Receipt | None = None
    #: It tells of the occurrence's end.
    resolves: bool = False
    #: The filters that the entity must still pass.
    recheck: dict[str, Any] | None = None
    max_per_scope: int | None = None

    def for_retry(self) -> "Origin":
        """The occurrence is kept only to be rechecked, with a flag that it has already: a retry settles nothing."""
        rechecked = self.occurrence if self.recheck is not None else None
        return replace(self, occurrence=rechecked and replace(rechecked, flag="delivered"), resolves=False)

    @property
    def share(self) -> str:
        """Jobs with the same share count against one `max_per_scope`."""
        return f"{self.trigger} {self.entity.source} {self.entity.scope}" if self.max_per_scope else ""

"""What ties a job to the trigger that queued it."""

from typing import Any

import msgspec

from cachewatch.cache import Key
from cachewatch.store import Record


class Receipt(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A record whose status must have the flag before the job that it led to may forget it."""

    kind: str
    name: str
    uid: str
    flag: str = "delivered"

    def stands(self, record: Record | None) -> bool:
        """Whether that is this very occurrence, and it has not ended."""
        return record is not None and record.uid == self.uid and not record.status.get("ended")


class Origin(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """All that a process needs to treat the job as its trigger asks, even if it has no such trigger itself."""

    trigger: str
    entity: Key
    #: Set if it matters whether this very job runs. The occurrence gets the flag if it ends without having started.
    occurrence: Receipt | None = None
    #: It tells of the occurrence's end.
    resolves: bool = False
    #: A job that does will follow this one.
    has_recovery: bool = False
    #: The filters that the entity must still pass.
    recheck: dict[str, Any] | None = None
    max_per_scope: int | None = None

    @property
    def share(self) -> str:
        """Jobs with the same share count against one `max_per_scope`."""
        return f"{self.trigger} {self.entity.source} {self.entity.scope}" if self.max_per_scope else ""

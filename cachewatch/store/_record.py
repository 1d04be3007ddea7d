"""Records, and how their kinds describe themselves to the cache."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import msgspec

from cachewatch.cache import ConfigError, FrozenDict, IndexFunction, Kind, freeze

from ._checks import check_kind
from ._errors import InvalidRecord

EMPTY: Mapping[str, Any] = FrozenDict()


class Owner(msgspec.Struct, frozen=True, gc=False):
    """A record that another belongs to. At most one of a record's owners is its `controller`."""

    kind: str
    name: str
    uid: str
    controller: bool = True


class Record(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """One state of a record, immutable at every depth. Only a store makes them."""

    kind: str
    name: str
    #: Tells two records of one name apart.
    uid: str
    #: Grows with every write, across the whole store.
    version: int
    #: Starts at 1, and grows when `spec` changes.
    generation: int = 1
    labels: Mapping[str, str] = EMPTY
    spec: Mapping[str, Any] = EMPTY
    status: Mapping[str, Any] = EMPTY
    owners: tuple[Owner, ...] = ()
    finalizers: tuple[str, ...] = ()
    #: Unix times.
    created_at: float = 0.0
    deleted_at: float | None = None

    @property
    def gone(self) -> bool:
        """Whether this is what a write that removed the record returned."""
        return self.deleted_at is not None and not self.finalizers

    def as_owner(self, *, controller: bool = True) -> Owner:
        return Owner(self.kind, self.name, self.uid, controller)


class RecordKind(Kind[Record]):
    """A kind of record for a store's source to cache. Each has the index `owner`, by the owners' uids."""

    trusted = True
    versioned = True

    def __init__(
        self,
        name: str,
        *,
        indexes: Mapping[str, str | IndexFunction[Record]] | None = None,
        aliases: Iterable[str] = (),
    ) -> None:
        try:
            check_kind(name)
        except InvalidRecord as error:
            raise ConfigError("kind", error.problem) from None
        super().__init__(name, Record, indexes={"owner": _owner_uids, **(indexes or {})}, aliases=aliases)

    def labels(self, value: Record) -> Mapping[str, str]:
        return value.labels

    def identity(self, value: Record) -> Hashable:
        return value.uid

    def decode(self, data: Any) -> Record:
        return frozen(msgspec.convert(data, Record))


def frozen(record: Record) -> Record:
    """A freshly decoded record, made immutable."""
    return msgspec.structs.replace(
        record,
        labels=FrozenDict(record.labels) if record.labels else EMPTY,
        spec=freeze(record.spec) if record.spec else EMPTY,
        status=freeze(record.status) if record.status else EMPTY,
    )


def _owner_uids(record: Record) -> list[str]:
    return [owner.uid for owner in record.owners]

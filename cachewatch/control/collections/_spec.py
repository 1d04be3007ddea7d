"""What a collection record asks for."""

from collections.abc import Mapping
from typing import Any

import attrs

from cachewatch._checks import check_flag, check_name
from cachewatch.cache import ConfigError, suggest
from cachewatch.store import RecordKind

from ._index import DEFAULT_INDEX
from ._source import PART_RULE, is_path

COLLECTION = "collection"
#: Leaves room for the longest key in a path.
_MAX_INDEX_LENGTH = 400


@attrs.frozen(kw_only=True)
class Spec:
    source: str
    kind: str
    index: str = DEFAULT_INDEX
    ephemeral: bool = False
    prune: bool = False

    def __attrs_post_init__(self) -> None:
        check_name(self.source, "source")
        RecordKind(self.kind)
        if not is_path(self.index) or len(self.index) > _MAX_INDEX_LENGTH:
            raise ConfigError("index", f"expected a path whose parts are {PART_RULE}, got {self.index!a:.80}")
        check_flag(self.ephemeral, "ephemeral")
        check_flag(self.prune, "prune")

    @classmethod
    def parse(cls, data: Mapping[str, Any]) -> "Spec":
        known = attrs.fields_dict(cls)
        for name in data.keys() - known.keys():
            raise ConfigError("spec", f"unknown name {name!a:.80}{suggest(name, known)}")
        fields: dict[str, Any] = {"source": None, "kind": None, **data}
        return cls(**fields)

    @property
    def index_name(self) -> str:
        return self.index.rpartition("/")[2]

    def path(self, key: str) -> str:
        """A record lies beside its index."""
        return self.index.removesuffix(self.index_name) + key

    def address(self, key: str) -> str:
        return f"{self.source}/{self.path(key)}"

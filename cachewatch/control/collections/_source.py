"""Where a collection's index and records come from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

import attrs

from cachewatch.cache import CachewatchError, Duration, parse_duration

_PART = re.compile(r"(?!\.\.?$)[A-Za-z0-9._:~-]{1,512}")
PART_RULE = "1 to 512 letters, digits and '._:~-', other than '.' and '..'"
_MAX_PATH_LENGTH = 1000


@attrs.frozen
class Document:
    """An index or a record. `version` changes whenever `data` does; it is empty if the source has none."""

    data: Mapping[str, Any]
    version: str = ""


class ReadFailed(CachewatchError):
    """A record source could not give a document.

    `reason` is `transient` (it may pass by itself), `invalid` (the document is at fault), `denied`, `gone` (the whole
    source is) or `other`. The message goes into the collection's status, so it must hold no secret.
    """

    def __init__(
        self, message: str, reason: Literal["transient", "invalid", "denied", "gone", "other"] = "other"
    ) -> None:
        super().__init__(message)
        self.reason = reason


class RecordSource(ABC):
    """Documents by path. An index is read every `poll_interval`, and each of its records every `recheck_interval`."""

    poll_interval = 10.0
    recheck_interval = 60.0

    def __init__(self, *, poll_interval: Duration | None = None, recheck_interval: Duration | None = None) -> None:
        if poll_interval is not None:
            self.poll_interval = parse_duration(poll_interval, "poll_interval")
        if recheck_interval is not None:
            self.recheck_interval = parse_duration(recheck_interval, "recheck_interval")

    @abstractmethod
    async def identity(self) -> str | None:
        """What the source stands for now, without secrets; None if that is not known yet."""

    @abstractmethod
    async def read(self, path: str, known: Document | None = None) -> Document | None:
        """The document, or None if the source says that there is none. May return `known` if that is current."""

    async def aclose(self) -> None:  # noqa: B027
        """Release connections. Nothing is being read any more."""


def is_part(text: object) -> bool:
    return isinstance(text, str) and _PART.fullmatch(text) is not None


def is_path(text: object) -> bool:
    """Whether it can only name something below the root, in a file system and in a URL alike."""
    return isinstance(text, str) and len(text) <= _MAX_PATH_LENGTH and all(map(is_part, text.split("/")))


def check_path(path: str) -> None:
    if not is_path(path):
        raise ReadFailed(f"expected a path whose parts are {PART_RULE}, got {path!r:.80}", "invalid")

"""A short cut past h11 for the usual request: a whole HTTP/1.1 GET or HEAD that cannot have a body.

h11 takes a third of the time that such a request costs. This accepts a strict subset of what h11 does, with
the same meaning, and refuses nothing itself: whatever is unusual or wrong goes to h11.
"""

import re
from typing import NamedTuple

_HEAD = re.compile(rb"(GET|HEAD) (/[!-~]*) HTTP/1\.1\r\n((?:[A-Za-z0-9-]+:[ -~]*\r\n)+)\r\n")
_AFFECT_FRAMING = frozenset({b"content-length", b"transfer-encoding", b"expect", b"upgrade"})


class Head(NamedTuple):
    method: bytes
    target: bytes
    headers: list[tuple[bytes, bytes]]
    """With lower-case names."""


def read_plain_head(data: bytes) -> Head | None:
    """The head, if `data` is exactly one plain request that leaves the connection open."""
    match = _HEAD.fullmatch(data)
    if match is None:
        return None
    headers = []
    hosts = 0
    for line in match[3].splitlines():
        name, _, value = line.partition(b":")
        name, value = name.lower(), value.strip()
        if name in _AFFECT_FRAMING or (name == b"connection" and value.lower() != b"keep-alive"):
            return None
        hosts += name == b"host"
        headers.append((name, value))
    return Head(match[1], match[2], headers) if hosts == 1 else None

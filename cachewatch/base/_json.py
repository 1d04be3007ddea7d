"""JSON on its way out, also as the token of a page. It is apart so that `--help` need not load msgspec."""

import base64
import json
from typing import TypeVar

import msgspec

T = TypeVar("T")

_encode = msgspec.json.Encoder(enc_hook=str).encode


def encode_json(data: object) -> bytes:
    """A lone surrogate, as in the name of a file that is not UTF-8, becomes a question mark."""
    try:
        return _encode(data)
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(data, enc_hook=_plain)
        return json.dumps(plain, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def _plain(value: object) -> object:
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else str(value)


def page_token(place: tuple[object, ...]) -> str:
    """Where a list goes on. It needs no state here, so it outlasts a restart and works on a replica too."""
    # Not msgspec's JSON, which has no way to write a name that holds a lone surrogate.
    return base64.urlsafe_b64encode(json.dumps(place, separators=(",", ":")).encode()).decode().rstrip("=")


def read_page_token(token: str, shape: type[T]) -> T | None:
    """None if it is no `page_token` of this shape."""
    try:
        return msgspec.convert(json.loads(base64.urlsafe_b64decode(token + "==")), shape)
    except (ValueError, RecursionError):
        return None

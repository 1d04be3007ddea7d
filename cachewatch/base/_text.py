"""Text on its way out: to a terminal, a log or a reader of JSON."""

import json

import msgspec


def printable(text: str) -> str:
    """Spell out control characters, so that the text stays on one line and cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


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

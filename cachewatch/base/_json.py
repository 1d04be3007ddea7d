"""JSON on its way out. It is apart from the other text so that `--help` need not load msgspec."""

import json

import msgspec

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

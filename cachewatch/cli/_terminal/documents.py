"""JSON and YAML that read back as the same data, yet hold nothing that a terminal would act on."""

import json
import re
from typing import Any

import msgspec

_BEYOND_ASCII = re.compile(r"[^\n -~]")


def json_text(data: Any, *, indent: int = 0) -> str:
    encoded = msgspec.json.encode(data, enc_hook=str)
    return printable_json((msgspec.json.format(encoded, indent=indent) if indent else encoded).decode())


def printable_json(text: str) -> str:
    """JSON itself escapes only the oldest control characters. Outside its strings, `text` has only line feeds."""
    return _BEYOND_ASCII.sub(lambda found: found[0] if found[0].isprintable() else json.dumps(found[0])[1:-1], text)


def yaml_text(data: Any) -> str:
    import yaml

    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    text: str = yaml.dump(data, Dumper=dumper, sort_keys=False, allow_unicode=True, width=2**20)
    if not text.replace("\n", "").isprintable():
        text = yaml.dump(data, Dumper=dumper, sort_keys=False, width=2**20)
    return text

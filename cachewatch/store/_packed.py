"""Large parts of records, kept as JSON until they are read: as Python objects they take up to thirty times the room."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from cachewatch.cache import FrozenDict, Packed, freeze, unpacked

S = TypeVar("S", bound=msgspec.Struct)

#: Bytes of JSON that the lists and mappings of one spec or status may take before they are packed.
UNPACKED_SIZE = 1024
_MOST_KEYS = 64
_RECENT_SIZE = 2**18

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_recent: dict[bytes, Any] = {}


def pack(value: Any) -> Raw:
    return Raw(bytes(memoryview(_encode(value))))  # the encoder's own buffer is up to half as large again


def pack_large(data: Mapping[str, Any] | Raw) -> Any:
    """An immutable copy with `Raw` in the place of large values; or one `Raw`, if it has many keys."""
    if isinstance(data, Raw) or len(data) > _MOST_KEYS:
        return pack(data)
    copy, room = dict(data), UNPACKED_SIZE
    for key, value in data.items():
        if isinstance(value, dict | list):
            if (size := len(_encode(value))) <= room:
                copy[key], room = freeze(value), room - size
            else:
                copy[key] = pack(value)
    return FrozenDict(copy)


def is_packed(data: Any) -> bool:
    return isinstance(data, Raw) or (isinstance(data, dict) and Raw in map(type, data.values()))


def unpack(data: Any) -> Any:
    """The inverse of `pack` and `pack_large`. The latest are remembered, as a reader tends to come back."""
    if not isinstance(data, Raw):
        return FrozenDict({key: unpack(item) for key, item in data.items()}) if is_packed(data) else data
    if (value := _recent.get(text := bytes(data))) is None:
        if sum(map(len, list(_recent))) + len(text) > _RECENT_SIZE:
            _recent.clear()
        value = _recent[text] = freeze(_decode(text))
    return value


def plain(value: Any) -> Any:
    """Structs and packed parts as plain data."""
    return msgspec.to_builtins(value, enc_hook=_decode)


def packed_class(cls: type[S], *fields: str) -> type[S]:
    """A subclass that unpacks these fields as they are read. msgspec sees them as they are held, so no program may."""

    methods = {
        "__unpacked__": lambda self: cls(**{name: getattr(self, name) for name in cls.__struct_fields__}),
        "__eq__": lambda self, other: isinstance(other, cls) and unpacked(self) == unpacked(other),
        "__ne__": object.__ne__,
        "__hash__": lambda self: hash(unpacked(self)),
        "__repr__": lambda self: repr(unpacked(self)),
        "__reduce__": lambda self: unpacked(self).__reduce__(),
    }
    bases = (cls, Packed)
    subclass: type[Any] = msgspec.defstruct(cls.__name__, [], bases=bases, module=cls.__module__, namespace=methods)
    for name in fields:
        setattr(subclass, name, _unpacking(getattr(cls, name)))
    return subclass


def _unpacking(slot: Any) -> property:
    return property(lambda self: unpack(slot.__get__(self)))

"""The compact form of entities in snapshots and replication streams.

A class is a list of its fields in order. Fields are only ever added at the end, so a reader drops those that it
doesn't know and gives defaults to those that are missing. A time is RFC 3339 text; free-form data is JSON.

Each class's two functions are written out from its annotations and compiled, as attrs does for `__init__`: a loop over
the fields would cost more than decoding Juju's own JSON.
"""

import types
import typing
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import attrs
import msgspec

from cachewatch.cache import FrozenDict

from ._drafts import draft_of
from ._entities import Machine, Unit
from ._pool import Pool, decode_config, frozen_json
from ._values import EMPTY, Address, Status

# Values that are seldom seen twice, and would only crowd the pool.
_UNSHARED_CLASSES = {Status, Address}
_UNSHARED_FIELDS = {
    (Unit, "name"),
    (Unit, "public_address"),
    (Unit, "private_address"),
    (Machine, "instance_id"),
    (Machine, "hostname"),
    (Address, "value"),
}
_MAX_REMEMBERED = 512
_TWINS = {(Unit, "private_address"): "public_address", (Machine, "hostname"): "instance_id"}


def _remembering(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lru_cache(_MAX_REMEMBERED)(function)


def _decode_any(text: bytes) -> Any:
    return frozen_json(msgspec.json.decode(text))


def _wrong(value: object, expected: str) -> NoReturn:
    raise TypeError(f"expected {expected}, got {type(value).__name__}")


def _strings(values: Any) -> tuple[str, ...]:
    if type(values) not in (tuple, list) or not all(type(value) is str for value in values):
        _wrong(values, "a list of str")
    return tuple(values)


def _checked(expression: str, x: str, cls: type) -> str:
    return f"({expression}) if type({x}) is {cls.__name__} else wrong({x}, {cls.__name__!r})"


class Packing:
    """Compiles functions on demand. Those that unpack share strings and sub-objects through one pool."""

    def __init__(self) -> None:
        self.pool = pool = Pool()
        self._names: dict[str, Any] = {
            "share": pool.strings.setdefault,
            "share_strings": _remembering(_strings),
            "wrong": _wrong,
            "remembering": _remembering,
            "decoded": pool.decoded,
            "decode_config": decode_config,
            "decode_any": _decode_any,
            "to_json": msgspec.json.Encoder(enc_hook=str).encode,
            "to_text": msgspec.to_builtins,
            "to_time": datetime.fromisoformat,
            "EMPTY": EMPTY,
            "FrozenDict": FrozenDict,
        }

    def functions(self, cls: type) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
        """Return the class's pack and unpack."""
        name = cls.__name__
        if f"unpack_{name}" not in self._names:
            self._compile(cls)
        return self._names[f"pack_{name}"], self._names[f"unpack_{name}"]

    def _compile(self, cls: type) -> None:
        name, fields = cls.__name__, attrs.fields(cls)
        packed, assignments, defaults = [], [], []
        for field in fields:
            pack, unpack = self._expressions(field.type, "x")
            if (cls, field.name) in _UNSHARED_FIELDS:
                twin = _TWINS.get((cls, field.name))
                unpack = _checked(f"new.{twin} if x == new.{twin} else x" if twin else "x", "x", str)
            if field.type is Any or types.NoneType in typing.get_args(field.type):
                unpack = f"None if x is None else {unpack}"
            packed.append(
                f"old.{field.name}" if pack == "x" else f"None if (x := old.{field.name}) is None else {pack}"
            )
            assignments.append(f"x = {field.name}_; new.{field.name} = {unpack}")
            default = None if field.default is attrs.NOTHING else field.default
            defaults.append(None if default is None else eval(pack, self._names | {"x": default}))
        required = sum(field.default is attrs.NOTHING for field in fields)
        self._names |= {name: cls, f"{name}Draft": draft_of(cls), f"{name}_defaults": tuple(defaults)}
        source = f"""
def pack_{name}(old):
    return ({", ".join(packed)},)

def unpack_{name}(data):
    if len(data) != {len(fields)}:
        if len(data) < {required}:
            raise ValueError("too few fields for a {name}")
        data = (*data, *{name}_defaults[len(data):])[:{len(fields)}]
    {", ".join(f"{field.name}_" for field in fields)}, = data
    new = {name}Draft()
    {"; ".join(assignments)}
    new.__class__ = {name}
    return new

def unpack_many_{name}(data):
    return tuple(map(unpack_{name}, data))

shared_unpack_{name}, shared_unpack_many_{name} = remembering(unpack_{name}), remembering(unpack_many_{name})
"""
        exec(compile(source, f"<packing of {name}>", "exec"), self._names)

    def _expressions(self, hint: Any, x: str) -> tuple[str, str]:
        """Source code that packs, and that unpacks, the variable `x`, which is not None."""
        if isinstance(hint, types.UnionType) or typing.get_origin(hint) is typing.Union:
            hint = typing.get_args(hint)[0]
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if hint in (int, bool):
            return x, _checked(x, x, hint)
        if hint is str:
            return x, _checked(f"{x} and share({x}, {x})", x, str)
        if hint is datetime:
            return f"to_text({x})", f"to_time({x})"
        if hint is Any:
            return f"to_json({x})", f"decode_any({x})"
        if origin is FrozenDict and arguments[1] in (str, Any):
            return f"to_json({x}) if {x} else 0", f"decoded(decode_config, {x}) if {x} else EMPTY"
        if origin is FrozenDict:
            pack, unpack = self._expressions(arguments[1], "item")
            return (
                f"[(key, {pack}) for key, item in {x}.items()]",
                f"FrozenDict({{key + '': {unpack} for key, item in {x}}})",
            )
        if origin is tuple and arguments[0] is str:
            return x, f"share_strings({x})"
        cls = arguments[0] if origin is tuple else hint
        self.functions(cls)
        pack, unpack = f"pack_{cls.__name__}({x})", f"unpack_{cls.__name__}"
        if origin is tuple:
            pack, unpack = f"{x} and tuple(map(pack_{cls.__name__}, {x}))", f"unpack_many_{cls.__name__}"
        return pack, f"{unpack}({x})" if cls in _UNSHARED_CLASSES else f"shared_{unpack}({x})"

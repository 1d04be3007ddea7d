"""What makes entities cheap by the hundred thousand: drafts, shared parts, and a packed form.

This is the only module that compiles code or changes an object's class. A frozen class sets each field through a
function call, which makes an entity several times dearer. A draft is a subclass that takes plain assignment; once
every field is filled in, `finish` makes it the real, frozen thing. The functions that copy, pack and unpack a class
are written out from its annotations and compiled, as attrs does for `__init__`: a loop over the fields would cost more
than decoding Juju's own JSON.

Packed, an entity is a list of its fields in order. Fields are only ever added at the end, so a reader drops those that
it doesn't know and gives defaults to those that are missing. A time is RFC 3339 text; free-form data is JSON.
"""

import gc
import types
import typing
from collections.abc import Callable, Hashable
from datetime import datetime
from functools import lru_cache
from itertools import islice
from typing import Any, NoReturn, TypeVar

import attrs
import msgspec

from cachewatch.cache import FrozenDict, freeze, keep_hashes, untrack

from ._entities import Machine, Unit
from ._parts import EMPTY, Address, Config, Status

T = TypeVar("T")
MAX_NESTING = 64
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
_MAX_STRINGS = 5_000
_MAX_SNAPSHOT_STRINGS = 80_000  # a unit may come long after the machine whose name and address it shares
_MAX_VALUES = 2_048
_MAX_TEXT_SIZE = 4 * 2**20  # of the strings, and of what the values were made from
_WEIGHED_AT_ONCE = 16
_CONTAINERS = frozenset({dict, list})
_decode_map = msgspec.json.Decoder(dict[str, Any] | None).decode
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
_remembering = lru_cache(_MAX_REMEMBERED)
_TWINS = {(Unit, "private_address"): "public_address", (Machine, "hostname"): "instance_id"}


def draft_of(cls: type) -> Any:
    plain = {name: getattr(object, name) for name in ("__init__", "__setattr__", "__delattr__")}
    return type(f"{cls.__name__}Draft", (cls,), {"__slots__": (), **plain})


def finish(draft: Any, cls: type[T]) -> T:
    """Entities are trees, so a program's collector is spared walking them. The daemon's is off, and freezes them."""
    draft.__class__ = cls
    if gc.isenabled():
        untrack(draft)
    return draft  # type: ignore[no-any-return]


def redrafter_of(cls: type) -> Callable[[Any], Any]:
    """Return a function that copies an instance into a draft."""
    assignments = "; ".join(f"new.{field.name} = old.{field.name}" for field in attrs.fields(cls))
    names = {"Draft": draft_of(cls)}
    exec(f"def redraft(old): new = Draft(); {assignments}; return new", names)
    return names["redraft"]  # type: ignore[no-any-return]


class ValuePool:
    """Belongs to one source. When full it starts afresh: what is common comes straight back."""

    def __init__(self) -> None:
        self.strings: dict[str, str] = keep_hashes({})
        self.intern = self.strings.setdefault  # called as `intern(text, text)`
        self.values: dict[Hashable, Any] = {}
        self._weighed = self._strings_size = self._values_size = 0

    def trim(self, in_snapshot: bool = False) -> None:
        """Call it between entities. Strings are weighed here, so that `intern` can stay one call into C."""
        count = len(self.strings)
        if (new := count - self._weighed) >= _WEIGHED_AT_ONCE:
            self._strings_size += sum(map(len, islice(reversed(self.strings), new)))
            self._weighed = count
        if count > (_MAX_SNAPSHOT_STRINGS if in_snapshot else _MAX_STRINGS) or self._strings_size > _MAX_TEXT_SIZE:
            self.strings.clear()
            keep_hashes(self.strings)
            self._weighed = self._strings_size = 0

    def share(self, value: T) -> T:
        """For a string, or a small frozen value that holds no numbers."""
        if type(value) is str:
            return self.strings.setdefault(value, value)  # type: ignore[arg-type, return-value]
        return value and (self.values.get(value) or self.keep(value, value))

    def made(self, make: Callable[[Any], T], argument: Hashable) -> T:
        """Return `make(argument)`, or what that gave before."""
        key = (make, argument)
        value: T | None = self.values.get(key)
        return self.keep(key, make(argument)) if value is None else value

    def decoded(self, decode: Callable[[bytes], T | None], raw: msgspec.Raw | bytes) -> T | None:
        """Like `made`, for JSON, of which only a hash is kept. An absent field gives None."""
        if not raw:
            return None
        text = b"" + raw
        key = (decode, hash(text))
        value: T | None = self.values.get(key)
        return self.keep(key, decode(text), len(text)) if value is None else value

    def config(self, raw: msgspec.Raw | bytes) -> Config:
        """Juju leaves out a map that is empty."""
        return self.decoded(_decode_config, raw) or EMPTY

    def keep(self, key: Hashable, value: T, size: int = 0) -> T:
        if len(self.values) >= _MAX_VALUES or self._values_size > _MAX_TEXT_SIZE:
            self.values.clear()
            self._values_size = 0
        self._values_size += size
        self.values[key] = value
        return value


def _decode_config(text: bytes) -> Config:
    return frozen_config(_decode_map(text))


def frozen_config(config: dict[str, Any] | None) -> Config:
    if not config:
        return EMPTY
    if _CONTAINERS.isdisjoint(map(type, config.values())):
        return FrozenDict(config)
    frozen: Config = frozen_json(config)
    return frozen


def frozen_json(value: Any) -> Any:
    """Freeze free-form data. What is too deep for every later reader and encoder is refused here."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if type(item) in _CONTAINERS]
        if not containers:
            return freeze(value)
        level = [item for found in containers for item in (found.values() if type(found) is dict else found)]
    raise ValueError(TOO_DEEP)


def reason_of(error: Exception) -> str:
    """Why something could not be decoded."""
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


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
        self.pool = pool = ValuePool()
        self._names: dict[str, Any] = {
            "share": pool.strings.setdefault,
            "share_strings": _remembering(_strings),
            "wrong": _wrong,
            "remembering": _remembering,
            "decoded": pool.decoded,
            "decode_config": _decode_config,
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

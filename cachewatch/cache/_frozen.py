"""Immutable containers, so that nothing a reader does to a value can alter the cache.

They subclass `dict` and `list`: they compare equal to plain data, and every encoder takes them.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NoReturn, TypeVar

import attrs
import msgspec

K = TypeVar("K")
V = TypeVar("V")

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})


def _refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError("cached values are read-only; make a copy to change one")


class FrozenDict(dict[K, V]):
    """A dict that can't be changed. `copy()` gives a plain one."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class FrozenList(list[V]):
    """A list that can't be changed. `copy()` gives a plain one."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


def _field_names(cls: type) -> tuple[str, ...]:
    """The fields of an attrs class, dataclass, msgspec struct or named tuple; none for any other class."""
    if attrs.has(cls):
        return tuple(field.name for field in attrs.fields(cls))
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if issubclass(cls, msgspec.Struct):
        return cls.__struct_fields__
    return tuple(getattr(cls, "_fields", ())) if issubclass(cls, tuple) else ()


field_names: Callable[[type], tuple[str, ...]] = lru_cache(maxsize=1024)(_field_names)


@attrs.frozen
class _Frozen:
    """Every frozen attrs class has this one's `__setattr__`. Others have their own if they convert or validate."""


def is_frozen(cls: type) -> bool:
    """Whether instances refuse assignment to their fields."""
    if issubclass(cls, msgspec.Struct):
        return cls.__struct_config__.frozen
    if attrs.has(cls):
        return cls.__setattr__ is _Frozen.__setattr__
    if (parameters := getattr(cls, "__dataclass_params__", None)) is not None:
        return bool(parameters.frozen)
    return issubclass(cls, tuple | FrozenDict) or cls in _ATOMS or cls.__setattr__ is not object.__setattr__


def freeze(value: Any) -> Any:
    """Return an equal value whose dicts, lists and sets are immutable at every depth.

    Raises TypeError for a record in it that is not frozen. Other objects are taken as they are.
    """
    cls = type(value)
    if cls in _ATOMS:
        return value
    if isinstance(value, Mapping):
        return FrozenDict({key: freeze(item) for key, item in value.items()})
    if isinstance(value, list):
        return FrozenList(map(freeze, value))
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, tuple):
        return getattr(cls, "_make", tuple)(map(freeze, value))
    return _freeze_record(value) if field_names(cls) else value


def _freeze_record(record: Any) -> Any:
    cls = type(record)
    if not is_frozen(cls):
        raise TypeError(f"{cls.__name__} must be frozen")
    assign = msgspec.structs.force_setattr if isinstance(record, msgspec.Struct) else object.__setattr__
    result = record
    for name in field_names(cls):
        item = getattr(record, name)
        if (frozen := freeze(item)) is not item:
            if result is record:
                result = copy.copy(record)  # not through __init__, whose converters may thaw it again
            assign(result, name, frozen)
    return result

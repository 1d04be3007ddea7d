"""What a value costs: the memory that it keeps alive, for limits in bytes, and the garbage collector's time."""

import ctypes
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import zip_longest
from operator import attrgetter
from sys import getsizeof
from typing import Any

import msgspec

from ._changes import Added, Change, Updated
from .fields import field_names

#: A change with its key and its place in a queue.
CHANGE_SIZE = 400

#: Has the collector pass over an object that `gc.is_tracked` and that is in no cycle. Reference counting frees it.
untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def weigh(value: object, beside: object = None) -> int:
    """Bytes, without the parts that `beside` has in the same place. An object of no known shape tells its own size."""
    if value is beside:
        return 0
    if (parts_of := _parts(type(value))) is None:  # type: ignore[arg-type]
        return len(value) if type(value) is msgspec.Raw else getsizeof(value)
    size = getsizeof(value)
    for part, other in zip_longest(parts_of(value), parts_of(beside) if type(beside) is type(value) else ()):
        if part is not other and part is not None:  # most are shared, and a call for each would double the cost
            size += weigh(part, other)
    return size


def weigh_change(change: Change[Any]) -> int:
    """What a queued change adds to the cache. Its new value is still there, or is the old one of a later change."""
    if isinstance(change, Updated):
        return CHANGE_SIZE + weigh(change.old, change.new)
    return CHANGE_SIZE if isinstance(change, Added) else CHANGE_SIZE + weigh(change.value)


@lru_cache(maxsize=1024)
def _parts(cls: type) -> Callable[[Any], Iterable[object]] | None:
    if issubclass(cls, dict):
        return lambda value: (*value, *value.values())
    if issubclass(cls, tuple | list | frozenset):
        return iter
    if issubclass(cls, msgspec.Struct):
        return msgspec.structs.astuple  # as they are kept, if the class decodes them when they are read
    if len(names := field_names(cls)) == 1:
        return lambda value: [getattr(value, names[0])]
    return attrgetter(*names) if names else None

"""What `where` filters and path indexes see of an object: only the part that they ask about is decoded."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from cachewatch.cache import LazyView

from ._object import Object


class ObjectView(LazyView):
    __slots__ = ("_value",)

    def __init__(self, value: Object) -> None:
        self._value = value

    def along(self, path: tuple[str, ...]) -> object:
        value = self._value
        if len(path) > 1 and path[0] == "metadata":
            if path[1] == "labels" and value.labels:
                return {"metadata": {"labels": value.labels}}
            if path[1] in ("name", "namespace", "uid") and (text := getattr(value, path[1])):
                return {"metadata": {path[1]: text}}
        try:
            return _decoder_along(path)(value.json)
        except msgspec.ValidationError:  # something other than a mapping is on the way
            return value.decode()


@lru_cache(maxsize=256)
def _decoder_along(path: tuple[str, ...]) -> Callable[[bytes], object]:
    """Skips every key that the first two levels of the path can't stand for."""
    try:
        decode = msgspec.json.Decoder(_narrowed(path, levels=2)).decode
    except ValueError:  # a key with quotes or control characters can't name a field
        return msgspec.json.decode
    return lambda json: msgspec.to_builtins(decode(json))


def _narrowed(path: tuple[str, ...], levels: int) -> Any:
    if not path or not levels:
        return Any
    # A key may hold dots itself, so each start of the path is a candidate.
    lengths = range(1, len(path) + 1)
    fields = [(f"key{length}", _narrowed(path[length:], levels - 1), msgspec.UNSET) for length in lengths]
    return msgspec.defstruct("Part", fields, rename={f"key{length}": ".".join(path[:length]) for length in lengths})

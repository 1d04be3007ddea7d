"""Which paths the values of a class can have, by its annotations."""

import types
import typing
from collections.abc import Mapping
from functools import lru_cache

from cachewatch.base import some_of, suggest

from ._paths import SEQUENCES, field_names, is_position

_LEAVES = (str, int, float, bool, type(None))


def check_path(annotation: object, path: tuple[str, ...], text: str | None = None) -> str | None:
    """Say why no value of the annotated type has the path, or this text at its end, as far as the annotations tell."""
    origin = typing.get_origin(annotation)
    arguments = [item for item in typing.get_args(annotation) if item not in (type(None), ...)]
    if arguments and origin in (typing.Union, types.UnionType, *SEQUENCES):
        rest = path[1:] if origin in SEQUENCES and path and is_position(path[0]) else path
        problems = [check_path(argument, rest, text) for argument in arguments]
        return problems[0] if all(problems) else None
    if not path:
        return None if text in (None, "null") else _check_text(annotation, str(text))
    if annotation in _LEAVES:
        return f'"{path[0]}" follows a field that has no parts'
    if not isinstance(annotation, type) or not (names := field_names(annotation)):
        return None
    if path[0] not in names:
        return f'unknown field "{path[0]}"{suggest(path[0], names)}'
    return check_path(_hints(annotation).get(path[0]), path[1:], text)


def _check_text(annotation: object, text: str) -> str | None:
    """A clause that can never hold would end a wait for `gone` at once."""
    if annotation is bool and text not in ("true", "false"):
        return f"expected true, false or null, got {text!r:.80}"
    if isinstance(annotation, type) and (names := field_names(annotation)) and not text.startswith("{"):
        return f"{text!r:.80} is compared with a whole {annotation.__name__}; add one of its fields: {some_of(names)}"
    return None


@lru_cache(maxsize=256)
def _hints(cls: type) -> Mapping[str, object]:
    try:
        return typing.get_type_hints(cls)
    except (NameError, TypeError):
        return {}

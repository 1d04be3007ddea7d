"""The meaning and the default of a declared setting."""

import inspect
import typing
from typing import Any

import griffe

import cachewatch
from cachewatch._open import CacheOptions
from cachewatch.base import REQUIRED, Declared, declared
from cachewatch.control.jobs import Handler, HandlerOptions
from cachewatch.control.reconcile import Definition, ReconcilerOptions
from cachewatch.kubernetes._feed import Watched
from cachewatch.pipeline import SourceOptions
from cachewatch.server import ServerOptions, Settings


async def _nothing(key: object, context: object) -> None: ...


# A TypedDict has no defaults. These only pass on the arguments of a function or class,
_PASSED_ON = {CacheOptions: cachewatch.open_cache, SourceOptions: cachewatch.Source}
# The keys of these stand in for those of another, which then gives their meanings and defaults.
_OVERRIDES = {Watched: cachewatch.kubernetes.Source}
# and the defaults of these are what an object has that was given none.
_UNSET = {
    ServerOptions: Settings(),
    HandlerOptions: Handler("any", _nothing),
    ReconcilerOptions: Definition("any", _nothing),
}


def entries(docstring: str | None) -> dict[str, str]:
    """What a docstring says under `Args:` and `Attributes:`."""
    sections = griffe.Docstring(docstring or "").parse("google", warnings=False)
    listed = [section for section in sections if section.kind.value in ("parameters", "attributes")]
    return {entry.name.lstrip("*"): entry.description for section in listed for entry in section.value}


def meaning(name: str, setting: Declared) -> str:
    owner = setting.by
    for each in (*(inspect.getmro(owner) if inspect.isclass(owner) else [owner]), (_PASSED_ON | _OVERRIDES).get(owner)):
        found = entries(getattr(each, "__doc__", None))
        if text := found.get(name) or found.get(f"{name}_"):
            return text
    return ""


def default(name: str, setting: Declared) -> Any:
    """`REQUIRED`, or None if there is none to show."""
    if setting.default is not REQUIRED and setting.by in _OVERRIDES:
        return None
    if setting.default is REQUIRED or not typing.is_typeddict(setting.by):
        value = setting.default
    elif setting.by in _PASSED_ON:
        value = declared(_PASSED_ON[setting.by])[name].default
    else:
        value = getattr(_UNSET.get(setting.by), name, None) if name not in ("name", "group") else None
    if value is None and inspect.isclass(setting.by):
        value = getattr(setting.by, name, None)  # None may stand for what its class has
    return value if value is REQUIRED or isinstance(value, str | int | float) else None

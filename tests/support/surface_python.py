"""The Python names that users rely on, as lines of text that are the same on every Python version."""

import dis
import importlib
import inspect
import re
import typing

import attrs
import msgspec

from cachewatch._open import CacheOptions
from cachewatch.cache import Filters
from cachewatch.control.jobs._handlers import HandlerOptions
from cachewatch.control.reconcile._reconciler import ReconcilerOptions
from cachewatch.pipeline import SourceOptions
from cachewatch.server._settings import ServerOptions

KEYWORDS = {
    each.__name__: each
    for each in (CacheOptions, Filters, HandlerOptions, ReconcilerOptions, ServerOptions, SourceOptions)
}
PACKAGES = ("", ".control", ".juju", ".kubernetes", ".server", ".store", ".testing")
PROTOCOLS = {"__aenter__", "__aiter__", "__bool__", "__contains__", "__enter__", "__getitem__", "__iter__", "__len__"}
UNSTATED = "optional, with a default that the signature does not show"

# Users are only ever handed these, so their constructors are no promise.
HANDED_OUT = {
    *("Cache", "FeedHealth", "Handle", "Reader", "Readiness", "Server", "Sink", "SourceHealth", "ThreadWatch", "Watch"),
    *("Context", "JobContext", "Jobs", "Pools", "Reconciler"),
    *("FakeModel", "Fault", "Faults", "KubernetesFaults", "ModelView", "Summary", "Watcher"),
}
# These have no underscore only because other packages of cachewatch use them.
INTERNAL = {
    "Kind": {
        *("admit", "check_index", "check_path", "details", "index_function", "merge", "metrics", "origin"),
        *("has_schema", "to_json", "trusted", "version", "versioned", "view"),
    },
    "Source": {"fetch_schema", "shared"},
    "UpstreamSource": {"origins", "urls"},
}


def exports():
    """Every exported object, by its full name."""
    modules = [importlib.import_module(f"cachewatch{package}") for package in PACKAGES]
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def python_names():
    exported = exports()
    names = {id(value): name for name, value in exported.items()}
    for name, value in exported.items():
        if inspect.isclass(value):
            yield from _class(name, value, names)
        elif inspect.isfunction(value):
            yield _function(name, value)
        else:
            yield name


def _class(name, cls, names):
    """What an exported base class has is listed with that class alone."""
    bases = [base for base in cls.__mro__[1:] if id(base) in names]
    own = [each for each in cls.__mro__ if _is_ours(each) and not any(issubclass(base, each) for base in bases)]
    shown = [names[id(base)] for base in bases[:1]]
    shown += [base.__name__ for base in cls.__bases__ if base.__module__ == "builtins" and base is not object]
    yield f"class {name}({', '.join(shown)})".removesuffix("()")
    if issubclass(cls, msgspec.Struct) or hasattr(cls, "_fields"):
        yield name + _signature(cls, bound=False).replace("*, ", "")  # fields also keep their order
    elif _is_ours(cls.__init__) and cls.__name__ not in HANDED_OUT:
        yield name + _signature(cls.__init__, bound=True)
    members = {}
    for each in reversed(own):
        members |= dict.fromkeys(inspect.get_annotations(each)) | dict.fromkeys(_set_in_init(each)) | dict(vars(each))
    for member, value in sorted(members.items()):
        if member in INTERNAL.get(cls.__name__, ()) or any(_has(base, member) for base in bases):
            continue
        if not member.startswith("_") or (member in PROTOCOLS and value is not None):
            yield _member(f"{name}.{member}", value)


def _has(cls, member):
    return hasattr(cls, member) or member in _set_in_init(cls) or member in inspect.get_annotations(cls)


def _is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("cachewatch")


def _set_in_init(cls):
    init = vars(cls).get("__init__")
    if attrs.has(cls) or not inspect.isfunction(init) or not _is_ours(init):
        return []
    return [step.argval for step in dis.get_instructions(inspect.unwrap(init)) if step.opname == "STORE_ATTR"]


def _member(name, value):
    if type(value).__name__ == "_Anywhere":
        value = value.__wrapped__
    if isinstance(value, staticmethod | classmethod):
        return _function(name, value.__func__, bound=isinstance(value, classmethod))
    return _function(name, value, bound=True) if inspect.isfunction(value) else name


def _function(name, function, bound=False):
    return ("async " if inspect.iscoroutinefunction(function) else "") + name + _signature(function, bound)


def _signature(function, bound):
    parts = []
    for parameter in list(inspect.signature(function).parameters.values())[bound:]:
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if parameter.kind is parameter.VAR_POSITIONAL:
            parts.append(f"*{parameter.name}")
        elif parameter.kind is parameter.VAR_KEYWORD:
            parts.append(f"**{_keywords(parameter)}")
        elif parameter.default is parameter.empty:
            parts.append(parameter.name)
        else:
            plain = type(parameter.default) in (str, int, float, bool, type(None)) or parameter.default == ()
            parts.append(f"{parameter.name}={parameter.default!r}" if plain else f"{parameter.name}=...")
    return f"({', '.join(parts)})"


def _keywords(parameter):
    """The keys of `**options: Unpack[Options]`, whether or not the annotation is text."""
    if typing.get_origin(parameter.annotation) is typing.Unpack:
        [keys] = typing.get_args(parameter.annotation)
    elif found := re.search(r"Unpack\[(?:[\w.]+\.)?(\w+)\]", str(parameter.annotation)):
        keys = KEYWORDS[found[1]]
    else:
        return parameter.name
    return "{" + ", ".join(sorted(keys.__required_keys__ | keys.__optional_keys__)) + "}"


def still_accepts(today, pinned):
    """Whether the line `today` allows every call that the line `pinned` did, with the same meaning."""
    name = pinned.partition("(")[0]
    if name == pinned or name.startswith("class ") or not today.startswith(f"{name}("):
        return False
    (old_order, old), (order, new) = _parameters(pinned), _parameters(today)
    return (
        order[: len(old_order)] == old_order
        and all(new[each] for each in new.keys() - old.keys())
        and old.keys() <= new.keys()
        and all(default in ("", new[each]) or (default == UNSTATED and new[each]) for each, default in old.items())
    )


def _parameters(line):
    """The positional names in order, and each parameter's default as text, which is empty if it is required."""
    text, _, keywords = line[line.index("(") + 1 : -1].partition("**{")
    order, defaults, positional = [], dict.fromkeys(re.findall(r"\w+", keywords), UNSTATED), True
    for stars, name, default in re.findall(r"(\**)(\w*)(=(?:'[^']*'|[^,]+))?(?:, |$)", text):
        if name:
            defaults[stars or name] = UNSTATED if stars else default
            order += [stars or name] if positional and stars != "**" else []
        positional = positional and not stars
    return order, defaults

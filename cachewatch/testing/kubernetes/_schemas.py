"""An object against its structural schema: what is pruned, what is filled in, and what is refused."""

import base64
import copy
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import jsonschema

from cachewatch.base import canonical_quantity
from cachewatch.cache.fields import cel_program
from cachewatch.server.kubernetes import StatusError

from ._defaults import amount_of, fill_in
from ._types import Json, NotModelled

PRESERVES = "x-kubernetes-preserve-unknown-fields"
_RULES = "x-kubernetes-validations"
_DATE_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")
#: The server checks these too. It ignores any format that it doesn't know.
_OTHER_FORMATS = re.compile(
    "bsonobjectid|uri|email|hostname|ipv[46]|cidr|mac|uuid[345]?|isbn(10|13)?|creditcard|ssn|(hex|rgb)color|date"
    "|datetime|duration|k8s-(short|long)-name"
)
_CLASSES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}


def field_schema(schema: Json, name: str) -> Json | None:
    """None if the schema has no place for the field."""
    if name in schema.get("properties", ()):
        return schema["properties"][name]  # type: ignore[no-any-return]
    more = schema.get("additionalProperties")
    if isinstance(more, dict):
        return more
    is_embedded = schema.get("x-kubernetes-embedded-resource") and name in ("apiVersion", "kind", "metadata")
    return {PRESERVES: True} if more or is_embedded or schema.get(PRESERVES) else None


def undeclared(value: Any, schema: Json, path: str = "", *, typed: bool = False) -> Iterator[str]:
    """The fields for which the schema has no place; with `typed`, also those whose values are of another type."""
    if typed and value is not None and type(value) is not _CLASSES.get(schema.get("type", ""), type(value)):
        yield path
    elif isinstance(value, dict):
        for name, item in value.items():
            inner = field_schema(schema, name)
            yield from [f"{path}.{name}"] if inner is None else undeclared(item, inner, f"{path}.{name}", typed=typed)
    elif isinstance(value, list) and "items" in schema:
        for item in value:
            yield from undeclared(item, schema["items"], path, typed=typed)


def decoded(value: Any, schema: Json, path: str = "", *, built_in: bool = False) -> Any:
    """A copy as the server holds it: pruned, and with defaults. A built-in type must also fit its Go struct."""
    title = schema.get("title") if built_in or path == ".metadata" else None
    if (built_in := built_in or title == "ObjectMeta") and not _fits(value, schema):
        raise StatusError(400, f"cannot unmarshal {value!r:.80} into the field {path[1:]}")
    if isinstance(value, list):
        items = schema.get("items", {PRESERVES: True})
        return [decoded(item, items, f"{path}[{n}]", built_in=built_in) for n, item in enumerate(value)]
    if title in ("Time", "MicroTime"):
        return datetime.fromisoformat(value).astimezone(UTC).strftime(f"%FT%T{'' if title == 'Time' else '.%f'}Z")
    if title == "Quantity":
        return canonical_quantity(str(value)) if amount_of(value) else "0"
    if not isinstance(value, dict):
        return value
    given = {}
    for name, item in value.items():
        if (inner := field_schema(schema, name)) is None:
            continue
        is_typed = inner != {PRESERVES: True} or name in schema.get("properties", ())
        is_empty = item == [] or (item == {} and "additionalProperties" in inner) or (item, title) == ("", "ObjectMeta")
        if not (is_typed and ((item is None and not inner.get("nullable")) or (built_in and is_empty))):
            given[name] = copy.deepcopy(item) if title else item
    for name, inner in schema.get("properties", {}).items():
        if "default" in inner:
            given.setdefault(name, copy.deepcopy(inner["default"]))
    whole = {n: decoded(v, field_schema(schema, n) or {}, f"{path}.{n}", built_in=built_in) for n, v in given.items()}
    if title:
        fill_in(title, whole)
    return whole


def _fits(value: Any, schema: Json) -> bool:
    if schema.get("format") == "int-or-string":
        return type(value) in (int, str)
    if schema.get("title") == "MicroTime" and not re.search(r"\.\d{6}[Z+-]", str(value)):
        return False
    return type(value) is _CLASSES.get(schema.get("type", ""), type(value)) and _has_format(value, schema.get("format"))


def _has_format(value: Any, name: str | None) -> bool:
    try:
        if name == "byte" and isinstance(value, str):
            base64.b64decode(value.replace("\n", ""), validate=True)
        if name == "date-time" and isinstance(value, str):
            return bool(_DATE_TIME.fullmatch(value) and datetime.fromisoformat(value))
    except ValueError:
        return False
    return name != "int32" or not isinstance(value, int) or -(2**31) <= value < 2**31


def _type(validator: Any, expected: str, value: Any, schema: Json) -> Iterator[Exception]:
    if value is not None or not (schema.get("nullable") or schema.get("title") in ("Time", "MicroTime")):
        yield from jsonschema.Draft4Validator.VALIDATORS["type"](validator, expected, value, schema)


def _int_or_string(validator: Any, is_set: bool, value: Any, schema: Json) -> Iterator[Exception]:
    if is_set:
        yield from _type(validator, ["integer", "string"], value, schema)  # type: ignore[arg-type]


def _format(validator: Any, name: str, value: Any, schema: Json) -> Iterator[Exception]:
    if isinstance(value, str) and _OTHER_FORMATS.fullmatch(name):
        raise NotModelled(f"checking the format {name} of a custom resource's field")
    if isinstance(value, str) and not _has_format(value, name):
        yield jsonschema.ValidationError(f"{value!r:.80} must be of type {name}")


def _list_type(validator: Any, kind: str, value: Any, schema: Json) -> Iterator[Exception]:
    if kind != "atomic" and isinstance(value, list) and "title" not in schema.get("items", ()):
        names = schema.get("x-kubernetes-list-map-keys", ())
        keys = [[each.get(name) for name in names] if names and isinstance(each, dict) else each for each in value]
        if repeated := [key for position, key in enumerate(keys) if key in keys[:position]]:
            yield jsonschema.ValidationError(f"Duplicate value: {repeated[0]!r:.80}")


def _rules(validator: Any, rules: list[Json], value: Any, schema: Json) -> Iterator[Exception]:
    """Only marks the place: a rule may need the old value, which is found by the error's path."""
    if value is not None:
        yield jsonschema.ValidationError("")


_Validator = jsonschema.validators.extend(
    jsonschema.Draft4Validator,
    {
        "type": _type,
        "format": _format,
        "x-kubernetes-int-or-string": _int_or_string,
        "x-kubernetes-list-type": _list_type,
        _RULES: _rules,
    },
)


def schema_problems(value: Any, old: Json | None, schema: Json) -> list[tuple[str, str]]:
    """As in the server, what an update leaves as it was need not pass a schema that has since grown stricter."""
    problems = []
    for error in sorted(_Validator(schema).iter_errors(value), key=lambda each: each.validator == _RULES):
        before, field = _counterpart(value, old, schema, error.absolute_path), error.json_path[2:]
        is_same = before is not None and before == error.instance
        if error.validator != _RULES and not is_same:
            problems.append((field, error.message[:300]))
        elif error.validator == _RULES and not problems:
            for rule in error.validator_value:
                is_due = before is not None if "oldSelf" in rule["rule"] else not is_same
                if (is_due or rule.get("optionalOldSelf")) and not _holds(rule, error.instance, before, error.schema):
                    problems.append((field, f"Invalid value: {rule.get('message') or 'failed rule: ' + rule['rule']}"))
    return problems


def _counterpart(new: Any, old: Any, schema: Json, path: Iterable[Any]) -> Any:
    """The old value at a path of the new one. Items of a list correspond only by their keys."""
    for step in path:
        new = new[step]
        if isinstance(step, str):
            old, schema = old.get(step) if isinstance(old, dict) else None, field_schema(schema, step) or {}
        else:
            keys = schema.get("x-kubernetes-list-map-keys") if isinstance(new, dict) else None
            same = (each for each in old or () if keys and all(each.get(key) == new.get(key) for key in keys))
            old, schema = next(same, None), schema.get("items", {})
    return old


def _holds(rule: Json, value: Any, before: Any, schema: Json) -> bool:
    text = rule["rule"]
    if rule.get("optionalOldSelf") or "__" in text or _is_special(schema, text):
        raise NotModelled(f"the rule {text!r}, for its optionalOldSelf, escaped names, or the types that it reads")
    try:
        return _compiled(text)({"self": value, "oldSelf": before}) is True
    except Exception as error:  # also where the engine is not installed
        if "key not found" in str(error).lower():
            return False
        raise NotModelled(f"the rule {text!r} ({error})") from None


def _is_special(schema: Json, rule: str) -> bool:
    """Whether the rule may read a value that the server's CEL doesn't take as plain JSON, such as a time or a set."""
    if schema.get("x-kubernetes-list-type") in ("set", "map") and re.search(r"[=!]= *oldSelf|oldSelf *[=!]=", rule):
        return True
    if schema.get("format") in ("byte", "date", "date-time", "duration") or schema.get("type") == "number":
        return True
    inner = [each for name, each in schema.get("properties", {}).items() if name in rule]
    inner += [schema[key] for key in ("items", "additionalProperties") if isinstance(schema.get(key), dict)]
    return any(_is_special(each, rule) for each in inner)


@functools.lru_cache(maxsize=256)
def _compiled(rule: str) -> Callable[[Json], object]:
    return cel_program(rule, ("self", "oldSelf"))

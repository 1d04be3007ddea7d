"""What the server refuses in a CustomResourceDefinition: mostly, JSON Schema that is not structural."""

import re
from collections.abc import Iterator
from typing import Any

from ._checks import SHORT, SUBDOMAIN, Problems, misspelt
from ._errors import Json, NotModelled
from ._schemas import PRESERVES, schema_problems, undeclared

_INT_OR_STRING, _LIST_TYPE, _KEYS = (f"x-kubernetes-{it}" for it in ("int-or-string", "list-type", "list-map-keys"))
_FORBIDDEN = ("$ref", "additionalItems", "definitions", "dependencies", "id", "patternProperties")
_KEYWORDS: dict[str, Any] = {
    name: cls
    for cls, names in {
        str: f"type title description format pattern {_LIST_TYPE} x-kubernetes-map-type",
        bool: f"nullable uniqueItems exclusiveMinimum exclusiveMaximum {PRESERVES} {_INT_OR_STRING}"
        " x-kubernetes-embedded-resource",
        int: "minLength maxLength minItems maxItems minProperties maxProperties",
        int | float: "minimum maximum multipleOf",
        list: f"required enum allOf anyOf oneOf {_KEYS} x-kubernetes-validations",
        dict: "properties items not externalDocs",
        dict | bool: "additionalProperties",
        object: f"default example {' '.join(_FORBIDDEN)}",
    }.items()
    for name in names.split()
}
_STRUCTURAL = ("type", "title", "description", "default", "nullable", "additionalProperties")
#: Look-arounds and back-references, which Go's expressions lack.
_BEYOND_GO = re.compile(r"(?<!\\)(\\\\)*(\(\?<?[=!]|\\[1-9](?!\d))")


def definition_problems(definition: Json) -> Problems:
    spec, names = definition["spec"], definition["spec"]["names"]
    if definition["metadata"]["name"] != f"{names['plural']}.{spec['group']}":
        yield "metadata.name", 'Invalid value: must be spec.names.plural+"."+spec.group'
    yield from misspelt("spec.scope", "Namespaced|Cluster", [spec["scope"]])
    yield from misspelt("spec.group", rf"(?=.*\.){SUBDOMAIN}", [spec["group"]])
    words = [names["plural"], names["singular"], names["kind"].lower(), *names.get("shortNames", ())]
    yield from misspelt("spec.names", f"(?=[a-z]){SHORT}", words)
    if sum(each["storage"] for each in spec["versions"]) != 1:
        yield "spec.versions", "Invalid value: must have exactly one version marked as storage version"
    for place, version in enumerate(spec["versions"]):
        where, schema = f"spec.versions[{place}]", version.get("schema", {}).get("openAPIV3Schema", {})
        yield from misspelt(f"{where}.name", f"(?=[a-z]){SHORT}", [version["name"]])
        for column in version.get("additionalPrinterColumns", ()):
            field = f"{where}.additionalPrinterColumns"
            yield from misspelt(f"{field}.type", "integer|number|string|boolean|date", [column["type"]])
            yield from misspelt(f"{field}.jsonPath", r"\..*", [column["jsonPath"]])
        parts = list(_parts(schema, f"{where}.schema.openAPIV3Schema"))
        problems = [(f"{path}.{name}", text) for path, part in parts for name, text in _structure_problems(part)]
        yield from problems or (each for path, part in parts for each in _default_problems(part, f"{path}.default"))
        metadata = schema.get("properties", {}).get("metadata", {})
        if metadata.get("properties", {}).keys() - {"name", "generateName"}:
            yield f"{where}.schema", "Forbidden: of metadata, only name and generateName may be specified"


def _parts(schema: Any, path: str) -> Iterator[tuple[str, Json]]:
    for name, value in schema.items() if isinstance(schema, dict) else [("", None)]:
        if not isinstance(value, _KEYWORDS.get(name, ())):
            raise NotModelled(f"{path}.{name} = {value!r:.80}, which a server refuses or drops")
    yield path, schema
    for name, inner in schema.get("properties", {}).items():
        yield from _parts(inner, f"{path}.properties[{name}]")
    for name in ("items", "additionalProperties"):
        yield from _parts(schema[name], f"{path}.{name}") if isinstance(schema.get(name), dict) else ()


def _structure_problems(schema: Json) -> Problems:
    items, list_type = schema.get("items", {}), schema.get(_LIST_TYPE)
    if "type" in schema or not (schema.get(_INT_OR_STRING) or schema.get(PRESERVES)):
        yield from misspelt("type", "array|boolean|integer|number|object|string", [schema.get("type", "")])
    if schema.get("type") == "array" and "items" not in schema:
        yield "items", "Required value: must be specified"
    yield from ((name, "Forbidden: it is not supported") for name in (*_FORBIDDEN, "uniqueItems") if schema.get(name))
    if schema.get("properties") and schema.get("additionalProperties", True) is not True:
        yield "additionalProperties", "Forbidden: additionalProperties and properties are mutual exclusive"
    if schema.get(PRESERVES) is False:
        yield PRESERVES, "Invalid value: must be true or undefined"
    if _BEYOND_GO.search(schema.get("pattern", "")):
        yield "pattern", "Invalid value: invalid or unsupported Perl syntax"
    for name in () if schema.get(_INT_OR_STRING) else ("allOf", "anyOf", "oneOf"):
        for field in (field for each in schema.get(name, ()) for field in _STRUCTURAL if each.get(field)):
            yield f"{name}.{field}", "Forbidden: must be empty to be structural"
    if (list_type == "map") != bool(schema.get(_KEYS)):
        yield _KEYS, f"Invalid value: must be given if, and only if, {_LIST_TYPE} is map"
    for key in schema.get(_KEYS, ()):
        if key not in items.get("required", ()) and "default" not in items.get("properties", {}).get(key, ()):
            yield _KEYS, f"Required value: {key} must have a default or be a required property"
    if list_type == "set" and items.get("type") == "object" and items.get("x-kubernetes-map-type") != "atomic":
        yield "items.x-kubernetes-map-type", "Invalid value: must be atomic as item of a set"


def _default_problems(schema: Json, path: str) -> Problems:
    if schema.get("default") is not None:
        yield from (
            (path, "Invalid value: must not have unknown fields") for _ in undeclared(schema["default"], schema)
        )
        try:
            yield from ((path, problem) for _, problem in schema_problems(schema["default"], None, schema))
        except NotModelled:
            return  # an object that gets the default will raise it

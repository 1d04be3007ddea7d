"""The routes, from the OpenAPI description, and the metrics, from a scrape."""

import json
from collections.abc import Iterator
from typing import Any

from cachewatch.server._page_routes import description
from tests.support.surface import describe_metric, metric_families

from ._page import Page, code


def routes_page() -> Page:
    document = description()
    result = Page(
        "routes",
        "HTTP routes",
        f"{document['info']['description']} A daemon serves this description at `/openapi.json`. "
        "[HTTP](../http.md) explains access, errors and limits.",
    )

    def resolved(part: Any) -> Any:
        *_, group, name = part.get("$ref", "/").split("/")
        return document["components"][group][name] if name else part

    result.add("## Routes")
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            if method != "parameters":
                given = [*operations.get("parameters", ()), *operation.get("parameters", ())]
                answers = {status: resolved(answer) for status, answer in operation["responses"].items()}
                _add_route(result, f"{method.upper()} {path}", operation, list(map(resolved, given)), answers)
    result.add("## Objects")
    for name, schema in document["components"]["schemas"].items():
        result.add(f"### {name}", schema.get("description", ""))
        if not any(_fields(schema)):
            result.add(f"Type: {_type(schema)}.")
        result.table(["Field", "Type", "Meaning"], _fields(schema))
    return result


def _add_route(result: Page, route: str, operation: Any, parameters: list[Any], answers: dict[str, Any]) -> None:
    summary = result.described(route, operation.get("summary"))
    result.add(f"### `{route}`", summary.removesuffix(".") + ".", operation.get("description", ""))
    result.table(
        ["Parameter", "Type", "Default", "Meaning"],
        [
            [
                code(each["name"]),
                _type(each["schema"]),
                code(json.dumps(each["schema"]["default"])) if "default" in each["schema"] else "",
                result.described(f"{route}?{each['name']}", each.get("description")),
            ]
            for each in parameters
            if each["in"] == "query" or "description" in each
        ],
    )
    parts = {"Body": operation.get("requestBody"), **{f"Answer {status}": each for status, each in answers.items()}}
    for label, part in parts.items():
        if part and label != "Answer default":
            schema = next(iter(part.get("content", {}).values()), {}).get("schema", {})
            shape = f"({_type(schema)})" if schema and "properties" not in schema else ""
            result.add(f"**{label}** {shape} {part.get('description') or schema.get('description', '')}")
            result.table(["Field", "Type", "Meaning"], _fields(schema))


def _fields(schema: Any, prefix: str = "") -> Iterator[list[str]]:
    for name, field in schema.get("properties", {}).items():
        yield [code(prefix + name), _type(field), field.get("description", "")]
        yield from _fields(field, f"{prefix}{name}.")
    if "items" in schema:
        yield from _fields(schema["items"], f"{prefix.removesuffix('.')}[].")
    if isinstance(values := schema.get("additionalProperties"), dict):
        yield from _fields(values, f"{prefix}*.")


def _type(schema: Any) -> str:
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return f"[{name}](#{name.lower()})"
    if "enum" in schema:
        return ", ".join(code(json.dumps(each)) for each in schema["enum"])
    if choices := schema.get("oneOf") or schema.get("anyOf"):
        return " or ".join(map(_type, choices))
    if schema.get("type") == "array":
        return f"list of {_type(schema.get('items', {}))}"
    kind = schema.get("type", "any")
    return kind if isinstance(kind, str) else " or ".join(kind)


def metrics_page() -> Page:
    result = Page(
        "metrics",
        "Metrics",
        "What `/metrics` has when every part is in use. [Operations](../operations.md#metrics) says what to watch.",
    )
    rows = []
    for family in sorted(metric_families(), key=describe_metric):
        name, _, rest = describe_metric(family).partition("{")
        labels = ", ".join(map(code, rest.partition("}")[0].split(",")))
        rows.append([code(name), family.type, labels, result.described(name, family.documentation)])
    result.table(["Metric", "Type", "Labels", "Meaning"], rows)
    return result

"""The OpenAPI description says what the server does."""

import ast
import re
from pathlib import Path

import jsonschema
import openapi_spec_validator
import pytest

import cachewatch
from cachewatch.server._page_routes import description
from cachewatch.server._routing import Served
from cachewatch.server._server import ROUTES
from cachewatch.server._settings import Settings
from tests.support.served import item_source, put, served


def resolve(node):
    if "$ref" not in node:
        return node
    _, _, group, name = node["$ref"].split("/")
    return description()["components"][group][name]


def described():
    return {
        (method.upper(), path): operation
        for path, operations in description()["paths"].items()
        for method, operation in operations.items()
        if method != "parameters"
    }


#: Only the page of the same release asks here.
PRIVATE = "/page/api/{view}"


def routes_in_source():
    """Every `Route("METHOD", "/path", ...)`, so that those which only an extension adds count too."""
    for file in Path(cachewatch.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Route" and len(node.args) > 1:
                method, path = node.args[:2]
                if isinstance(method, ast.Constant) and isinstance(path, ast.Constant) and path.value != PRIVATE:
                    yield method.value.replace("*", "GET"), path.value.replace("...}", "}")


@pytest.fixture
async def built_in(nursery):
    async with cachewatch.open_cache(item_source()) as cache:
        context = Served(cache, None, Settings(), nursery)
        routes = [route for make in ROUTES for route in make(context) if route.path != PRIVATE]
        yield {(r.method.replace("*", "GET"), r.path.replace("...}", "}")): r for r in routes}


async def test_the_served_description_is_valid_openapi():
    async with served() as server:
        document = (await server.get("/openapi.json")).json()
    openapi_spec_validator.validate(document)
    assert document["info"]["version"] == cachewatch.__version__


@pytest.mark.slow
async def test_every_route_is_described_and_nothing_else(built_in):
    assert set(described()) == {*built_in, *routes_in_source()}


async def test_each_route_takes_the_parameters_described(built_in):
    for key, route in built_in.items():
        parameters = [resolve(each) for each in described()[key].get("parameters", ())]
        assert {p["name"] for p in parameters if p["in"] == "path"} == set(re.findall(r"{(\w+)", route.path)), key
        if route.parameters is not None:
            assert {p["name"] for p in parameters if p["in"] == "query"} == set(route.parameters), key


def closed(schema):
    """Make a field that is not described an error."""
    if not isinstance(schema, dict):
        return schema
    copy = {key: closed(value) for key, value in schema.items()}
    return {"additionalProperties": False, **copy} if "properties" in schema else copy


@pytest.mark.parametrize("items", [None, [put("a"), put("b")]], ids=["starting", "live"])
@pytest.mark.parametrize(
    ("path", "target"),
    [
        *((path, path) for path in ("/livez", "/readyz", "/metrics", "/v1/sources")),
        ("/v1/entities/{kind}", "/v1/entities/item"),
        ("/v1/entities/{kind}", "/v1/entities/item?limit=1"),
        ("/v1/entities/{kind}", "/v1/entities/item?limit=x"),
    ],
)
async def test_answers_have_the_shape_described(items, path, target):
    async with served(items) as server:
        answer = await server.get(target)
    responses = described()["GET", path]["responses"]
    content = resolve(responses.get(str(answer.status)) or responses["default"])["content"]
    media_type = answer.headers.get_content_type()
    schema = closed({**content[media_type]["schema"], "components": description()["components"]})
    jsonschema.validate(answer.json() if media_type == "application/json" else answer.text, schema)

"""All that must keep working, as text. `python -m tests.support.surface` adds to tests/public_surface.txt."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import trio

import cachewatch
from cachewatch import juju
from cachewatch.base import Checker
from cachewatch.cli._errors import ExitCode
from cachewatch.cli._main import root
from cachewatch.cli.commands import load_command
from cachewatch.control import Control, open_control
from cachewatch.daemon._config import load_config
from cachewatch.daemon._daemon import _process_registry
from cachewatch.server import open_juju_api, open_server
from cachewatch.server._page_routes import description
from cachewatch.testing import FakeJuju
from tests.support.daemon import fetch_async
from tests.support.juju.fake import source_for
from tests.support.surface_python import python_names
from tests.support.waiting import PATIENCE

PINNED = Path(__file__).parents[1] / "public_surface.txt"
REGENERATE = "python -m tests.support.surface"

KUBECONFIG = """
current-context: a
contexts: [{name: a, context: {cluster: a, user: a}}]
clusters: [{name: a, cluster: {server: "http://127.0.0.1:1"}}]
users: [{name: a, user: {token: a}}]
"""
# Every kind of table, each named for its type. Loading it contacts nothing.
EVERY_TABLE = """
history = {}
gauges.NAME = { kind = "unit" }
jobs = {}
leader_election = {}
capacity = { slots = 1 }
pools.NAME.resources.slots = {}
actions.command = { command = ["true"], pool = "/NAME" }
actions.webhook = { webhook = "http://127.0.0.1:1", pool = "/NAME" }
actions.external = { external = true, pool = "/NAME" }
triggers = [{ kind = "unit", action = "command" }]
record_sources.directory = { type = "directory", path = ".", kinds = ["a"] }
record_sources.http = { type = "http", url = "http://127.0.0.1:1" }
collections.NAME = { source = "directory", kind = "a" }
[sources]
demo = { type = "demo" }
file = { type = "file", path = "-" }
juju = { type = "juju", endpoints = ["127.0.0.1:1"], user = "a", password_file = "kubeconfig" }
kubernetes = { type = "kubernetes", kubeconfig = "kubeconfig", resources = [{ name = "pods" }] }
upstream = { type = "upstream", url = "http://127.0.0.1:1" }
[store]
"""
STORES = {"sqlite": "", "kubernetes": 'kubeconfig = "kubeconfig"'}


def commands(command=root, path="cachewatch"):
    yield " ".join([path, *(_argument_name(each) for each in command.params if each.param_type_name == "argument")])
    for option in command.params:
        if option.param_type_name == "option":
            yield from (f"{path} {flag}" for flag in sorted(option.opts + option.secondary_opts))
    for name, child in sorted(getattr(command, "commands", {}).items()):
        yield from commands(load_command(name) if command is root else child, f"{path} {name}")


def _argument_name(argument):
    return re.sub(r"^\[(.*)\]\.*$", r"\1", argument.metavar or argument.name.upper())


def exit_codes():
    return [f"{code.value} {code.name}" for code in ExitCode]


def variables():
    files = Path(cachewatch.__file__).parent.rglob("*.py")
    return sorted({name for file in files for name in re.findall(r"\bCACHEWATCH_[A-Z_]*[A-Z]\b", file.read_text())})


def config_keys():
    return sorted(f"{table}.{name}".lstrip(".") for table, known in config_tables().items() for name in known)


def config_tables():
    """What the reader of each table says that it knows."""
    tables, refuse_unknown = {}, Checker.refuse_unknown

    def note(checker, known, given, key):
        if type(checker) is not Checker:  # that one checks the arguments of Python callers
            table = f"store({store})" if key == "store" else key.replace("[0]", "[]")
            tables.setdefault(table, {}).update(known if isinstance(known, Mapping) else dict.fromkeys(known))
        refuse_unknown(checker, known, given, key)

    with tempfile.TemporaryDirectory() as directory, mock.patch.object(Checker, "refuse_unknown", note):
        Path(directory, "kubeconfig").write_text(KUBECONFIG)
        for store, rest in STORES.items():
            Path(directory, "all.toml").write_text(f'{EVERY_TABLE}type = "{store}"\n{rest}')
            load_config(Path(directory, "all.toml"))
    return tables


def routes():
    """From the OpenAPI description, which other tests compare with the server."""
    document = description()
    for path, operations in sorted(document["paths"].items()):
        for method in sorted(operations.keys() - {"parameters"}):
            yield f"{method.upper()} {path}"
            for parameter in operations[method].get("parameters", ()):
                if "$ref" in parameter:
                    parameter = document["components"]["parameters"][parameter["$ref"].rpartition("/")[2]]
                if parameter["in"] == "query":
                    yield f"{method.upper()} {path}?{parameter['name']}"


def json_fields():
    schemas = description()["components"]["schemas"]
    return sorted(f"{name}.{field}" for name, schema in schemas.items() for field in schema.get("properties", ()))


def juju_kinds():
    for kind in juju.PushSource("any").kinds:
        yield " or ".join(sorted(kind.names))
        yield from (f"{kind.name} by {index}" for index in sorted(kind.indexes))


def metrics():
    return sorted(map(describe_metric, metric_families()))


def metric_families():
    """Those of a process that uses every part."""

    async def scrape(directory):
        control, registry = Control(), _process_registry()

        @control.reconciler("unit")
        async def reconcile(key, context):
            pass

        async with FakeJuju() as fake:
            source, options = source_for(fake, machine_metrics=True), {"registry": registry, "state_dir": directory}
            options["gauges"] = [cachewatch.Gauge("NAME", "unit")]
            async with (
                open_control(control, source, store=Path(directory, "store.db"), history=True, **options) as cache,
                open_server(cache, listen="127.0.0.1:0") as server,
                open_juju_api(cache, source.name, listen="127.0.0.1:0"),
            ):
                await cache.ready(timeout=PATIENCE)
                for _ in range(2):  # the first starts that API
                    await fetch_async(server.url, "/k8s/any/api")
                return [each for each in registry.collect() if each.name.startswith(("cachewatch", "juju"))]

    with tempfile.TemporaryDirectory() as directory:
        return trio.run(scrape, directory)


def describe_metric(family):
    labels = family._labelnames if hasattr(family, "_labelnames") else family.samples[0].labels
    return f"{family.name}{'_total' * (family.type == 'counter')}{{{','.join(labels)}}} {family.type}"


SECTIONS = {
    "Python": python_names,
    "Juju kinds and indexes": juju_kinds,
    "Commands": commands,
    "Exit codes": exit_codes,
    "Environment": variables,
    "Config keys": config_keys,
    "Routes": routes,
    "JSON fields": json_fields,
    "Metrics": metrics,
}


def pinned():
    """The file's lines, by section."""
    sections = [section.strip().split("\n") for section in PINNED.read_text().split("\n## ")[1:]]
    return {title: lines for title, *lines in sections}


def extended(lines, found):
    """`lines` with each new line of `found`, put after the one that it follows there."""
    lines, place = list(lines), 0
    for line in found:
        if line not in lines:
            lines.insert(place, line)
        place = lines.index(line) + 1
    return lines


if __name__ == "__main__":
    head, before = PINNED.read_text().partition("\n## ")[0], pinned()
    sections = [[f"\n## {title}", *extended(before.get(title, ()), find()), ""] for title, find in SECTIONS.items()]
    PINNED.write_text(head + "".join(map("\n".join, sections)))

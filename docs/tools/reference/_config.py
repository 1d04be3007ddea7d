"""The keys of the config file, as the daemon's own readers of its tables know them."""

import json
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cachewatch
from cachewatch.base import REQUIRED, Declared, Form, check_size, declared, format_duration
from cachewatch.cli.commands import load_command
from cachewatch.control import Control
from cachewatch.daemon._config import _PLAIN_KEYS
from cachewatch.daemon._control import _load_plugin
from cachewatch.daemon._setting import _FileChecker
from tests.support.surface import config_tables

from ._page import Page, code
from ._settings import default, meaning

# The guide to each table, by the start of its name. A table that is not here is shown without one.
_GUIDES = {
    "sources.file": "configuration.md#sources",
    "sources.demo": "configuration.md#sources",
    "sources.juju": "juju.md",
    "sources.kubernetes": "kubernetes.md",
    "sources.upstream": "replication.md",
    "history": "history.md",
    "gauges": "operations.md#metrics",
    "actions": "alerts.md",
    "triggers": "alerts.md#triggers",
    "jobs": "jobs.md",
    "pools": "pools.md",
    "store": "store.md",
    "record_sources": "collections.md",
    "collections": "collections.md",
    "leader_election": "reconcilers.md#leader-election",
}
# Keys at the top that the daemon reads one at a time.
_SINGLE = {"capacity": declared(Control)["capacity"], "plugins": Declared(typing.Sequence[str], by=_load_plugin)}
_WORDS = {bool: "boolean", int: "integer", float: "number", str: "string"}


def page() -> Page:
    result = Page(
        "config",
        "Config keys",
        "Every key of the daemon's TOML file. [Configuration](../configuration.md) says how to write the file, and "
        "its durations, sizes and paths.",
    )
    result.add("## Top level", "These come before the first `[table]`.")
    _add_keys(result, "", _PLAIN_KEYS | _SINGLE)
    tables = config_tables()
    for name in sorted(tables.keys() - {""}, key=lambda name: (not name.startswith("sources"), name)):
        result.add(f"## {_heading(name)}")
        guide = next((guide for start, guide in _GUIDES.items() if name.startswith(start)), None)
        if guide and Path(cachewatch.__file__).parents[1].joinpath("docs", guide.partition("#")[0]).exists():
            result.add(f"See [the guide](../{guide}).")
        _add_keys(result, name, tables[name])
    return result


def _heading(name: str) -> str:
    """`config_tables` names a table for its type, as in `sources.juju` and `store(sqlite)`."""
    first, *rest = name.replace("(", ".").replace(")", "").replace(".slots", ".KIND").split(".")
    kind = rest.pop(0) if rest and rest[0].islower() else ""
    path = ".".join([first, *["NAME"] * bool(kind and first != "store"), *rest])
    header = f"[[{path.removesuffix('[]')}]]" if path.endswith("[]") else f"[{path}]"
    return f"`{header}`" + (f": {kind}" if kind else "")


def _add_keys(result: Page, table: str, keys: Mapping[str, Declared]) -> None:
    flags = {each.name: each.opts[-1] for each in load_command("serve").params} if not table else {}
    rows = []
    for name, setting in keys.items():
        if name == "type":
            chosen = table.replace("(", ".").rstrip(")").rpartition(".")[2]
            rows.append(["`type`", f'`"{chosen}"`', "" if chosen == "sqlite" else "required", "Chooses these keys."])
            continue
        text = result.described(f"{table}.{name}".lstrip("."), meaning(name, setting))
        if name in flags:
            text += f" The flag is `{flags[name]}`."
        kind = _type(setting.hint)
        rows.append([code(name), kind, _default(default(name, setting), kind), text])
    result.table(["Key", "Type", "Default", "Meaning"], rows)


def _type(hint: Any) -> str:
    return " or ".join(dict.fromkeys(map(_form, _FileChecker(Path()).forms(hint))))


def _form(form: Form) -> str:
    if form.rule.check:
        check = getattr(form.rule.check, "func", form.rule.check)
        return {"parse_duration": "duration", "check_size": "size"}.get(check.__name__, "string")
    if typing.get_origin(form.hint) is typing.Literal:
        return ", ".join(code(json.dumps(each)) for each in typing.get_args(form.hint))
    if form.shape == "list":
        return f"list of {_type(form.hint)}"
    if form.shape != "value":
        return "any" if form.shape == "object" else form.shape
    if form.hint is not str and form.rule.least is not None:
        bounds = "or more" if form.rule.most is None else f"to {form.rule.most:,}"
        return f"{_WORDS[form.hint]}, {form.rule.least} {bounds}"
    return _WORDS[form.hint]


def _default(value: Any, kind: str) -> str:
    if value is None or value is REQUIRED:
        return "" if value is None else "required"
    if kind == "duration" and value and not isinstance(value, str):
        value = format_duration(value)
    elif kind == "size" and check_size(value) % 2**20 == 0 and not isinstance(value, str):
        value = f"{value // 2**20}MiB"
    return code(json.dumps(value))

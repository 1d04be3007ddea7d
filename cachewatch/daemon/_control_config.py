"""The config file's `[jobs]`, `[capacity]`, `[pools.*]`, `[actions.*]` and `[[triggers]]`."""

import ssl
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs

from cachewatch import net
from cachewatch.base import ConfigError, read_tokens
from cachewatch.control import Control
from cachewatch.control.jobs import Command, Webhook
from cachewatch.control.pools import DeclarationError, first_tree
from cachewatch.net import read_ca_file

from ._setting import Readers, Setting

Settings = Mapping[str, Setting]


def read_control(settings: Settings) -> Control:
    readers: Readers = {
        "workers": Setting.integer,
        "lease": Setting.duration,
        "retention": Setting.duration,
        "max_history": Setting.count,
    }
    capacity = _amounts(settings["capacity"]) if "capacity" in settings else None
    Control(capacity=capacity)  # so that a fault in it is not blamed on [jobs]
    if (table := settings.get("jobs")) is None:
        return Control(capacity=capacity)
    with table.blamed():
        return Control(capacity=capacity, **table.fields(readers))


def add_pools(control: Control, settings: Settings) -> None:
    for name, table in named_tables(settings, "pools").items():
        fields = table.fields({"resources": _resources, "controller_limit": Setting.scalar}, required=["resources"])
        with table.blamed():
            control.pool(_path(name), **fields)


def add_actions(control: Control, settings: Settings) -> None:
    for name, table in named_tables(settings, "actions").items():
        if len(kinds := table.table().keys() & {"command", "webhook"}) != 1:
            table.refuse_unknown([*_ACTION_READERS, "command", *_WEBHOOK_READERS])
            table.fail('expected either "command" or "webhook"')
        function: Command | Webhook
        if "command" in kinds:
            options = table.fields({"command": _arguments, **_ACTION_READERS})
            function = Command(options.pop("command"), table.directory)
        else:
            options = table.fields({**_WEBHOOK_READERS, **_ACTION_READERS})
            function = Webhook(
                options.pop("webhook"), options.pop("token_file", None), options.pop("ca_cert_file", None)
            )
        with table.blamed():
            control.handler(name, **options)(function)


def add_triggers(control: Control, settings: Settings, sources: Collection[str] | None) -> None:
    """`sources` is None if their names are not all known yet."""

    def add(table: Setting) -> None:
        options = table.fields(_TRIGGER_READERS, required=["kind", "action"])
        if "for" in options:
            options["for_"] = options.pop("for")
        if sources is not None and "source" in options:
            table.table()["source"].choice(sources)
        with table.blamed():
            control._check_action(options["action"])
            control.trigger(**options)

    if (section := settings.get("triggers")) is not None:
        if not isinstance(section.raw, list):
            section.fail("expected a table per trigger, each headed [[triggers]]")
        section.items(add)
    for trigger in control._triggers.values():
        try:
            control._check_action(trigger.action)
        except ConfigError as error:
            settings["plugins"].fail(f"a trigger can't fire: {error.problem}")


def check_pools(control: Control, settings: Settings) -> None:
    """What the file declares must be valid by itself. One that declares no pools leaves them to the store."""
    declared = control._declared
    if declared.capacity is None and not declared.pools:
        return
    try:
        tree = declared.applied_to(first_tree())
    except DeclarationError as error:
        for name, table in named_tables(settings, "pools").items():
            if _path(name) == error.path:
                table.fail(f"{error.field}: {error.problem}")
        raise
    for name, table in named_tables(settings, "actions").items():
        with table.blamed():
            control._handlers[name].place(tree)


def named_tables(settings: Settings, key: str) -> dict[str, Setting]:
    if (section := settings.get(key)) is None:
        return {}
    if not isinstance(section.raw, dict) or not all(isinstance(each, dict) for each in section.raw.values()):
        section.fail(f"expected a table for each, headed [{key}.NAME]")
    return section.table()


def _path(name: str) -> str:
    return "/" + name.strip("/")


def _amounts(setting: Setting) -> dict[str, Any]:
    return {kind: amount.scalar() for kind, amount in setting.table().items()}


def _resources(setting: Setting) -> dict[str, Any]:
    readers: Readers = {**dict.fromkeys(("reservation", "limit", "share"), Setting.scalar), "static": Setting.boolean}
    return {kind: terms.fields(readers) for kind, terms in setting.table().items()}


def _arguments(setting: Setting) -> tuple[str, ...]:
    if not isinstance(setting.raw, list) or not setting.raw:
        setting.expected('a program and its arguments, as in ["notify", "--urgent"]; no shell is used')
    arguments = setting.items(lambda word: "" if word.raw == "" else word.text())
    program = attrs.evolve(setting, raw=arguments[0])
    return (str(program.path()) if "/" in program.text() else arguments[0], *arguments[1:])


def _url(setting: Setting) -> str:
    url = setting.text()
    try:
        net.check_url(url)
    except ValueError as error:
        setting.fail(str(error))
    return url


def _token_file(setting: Setting) -> Path:
    with setting.blamed():
        read_tokens(setting.file())
    return setting.file()


def _ca_cert_file(setting: Setting) -> ssl.SSLContext:
    with setting.blamed():
        return read_ca_file(setting.file())


_ACTION_READERS: Readers = {
    "pool": Setting.text,
    "timeout": Setting.duration,
    "attempts": Setting.count,
    "priority": Setting.integer,
    "needs": _amounts,
    "group": Setting.text,
    "controller": Setting.boolean,
}
_WEBHOOK_READERS: Readers = {"webhook": _url, "token_file": _token_file, "ca_cert_file": _ca_cert_file}
_TRIGGER_READERS: Readers = {
    **dict.fromkeys(("kind", "action", "source", "scope", "labels", "name"), Setting.text),
    "where": lambda setting: setting.texts() if isinstance(setting.raw, list) else setting.text(),
    "for": lambda setting: setting.duration(allow_zero=True),
}

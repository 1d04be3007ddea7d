"""The tables `[actions.NAME]`: commands and webhooks, and their templates."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Required, TypedDict

import msgspec

from cachewatch import net
from cachewatch.base import ConfigError, PathLike, Program, Rule, suggest
from cachewatch.control import Control, registry_of
from cachewatch.control.jobs import Command, Field, SecretText, Text, Webhook, fields_in, parse_body

from ._outlook import Outlook
from ._setting import Setting, keys_of, noted

_WEBHOOK_RETRIES = 20


class _FieldKeys(TypedDict):
    """An argument that comes from the job.

    Args:
        field: A path such as `name`, `value.machine_id` or `job.id`. The job fails if it is absent, or if it starts
            with `-` and the last argument that is written out before it is not `"--"`.
    """

    field: Required[str]


class _SecretKeys(TypedDict, total=False):
    """Text that is kept out of the config file, and never shown.

    Args:
        file: A file with one line, which is read for each request.
        env: An environment variable, in place of `file`. Commands are not given it.
        prefix: Put before it, such as `"Bearer "`.
    """

    file: PathLike
    env: str
    prefix: str


class _CommandKeys(TypedDict, total=False):
    """The keys of an action that runs a program.

    Args:
        command: A program and its arguments, each a string that is passed as it is or `{ field = "PATH" }`. It runs
            without a shell, in the config file's directory, with the job's input as JSON on standard input. Its
            environment is the daemon's without the config's secrets, and with `CACHEWATCH_JOB_ID`,
            `CACHEWATCH_JOB_NAME`, `CACHEWATCH_JOB_ACTION`, `CACHEWATCH_JOB_SUBJECT` and `CACHEWATCH_JOB_ATTEMPT`.
    """

    command: Annotated[
        Sequence[Annotated[str, Rule(least=0)] | _FieldKeys],
        Rule('a program and its arguments, as in ["notify", "--urgent"]; no shell is used', least=1),
    ]


class _WebhookKeys(TypedDict, total=False):
    """The keys of an action that calls a URL.

    Args:
        webhook: The URL to POST to, or a secret that holds it. Any 2xx is success. Redirects are not followed, and the
            usual proxy variables are.
        headers: By name, each a text with `{fields}`, or a secret. In a field, all but printable ASCII is spelled
            out with backslashes, and only the first 1,000 characters are sent.
        body: What to send in place of the job's input: a table, a list or a string of JSON. Its strings may hold
            `{fields}`.
        escape: With `"slack"`, fields in the body can't make mentions or links. That is the default for Slack's URLs.
        token_file: A file with the bearer token to send.
        ca_cert_file: The CA to trust, in place of the system's.
    """

    webhook: str | _SecretKeys
    headers: Mapping[str, str | _SecretKeys]
    body: Mapping[str, Any] | Sequence[Any] | str
    escape: Literal["slack", "none"]
    token_file: PathLike
    ca_cert_file: PathLike


class _ExternalKeys(TypedDict, total=False):
    """The key of an action that other programs carry out.

    Args:
        external: With `true`, its jobs wait for a worker to claim them over HTTP.
    """

    external: bool


class Actions:
    """Registers each as a handler. What stops only one action from working goes to `mistakes`."""

    def __init__(self, control: Control, mistakes: list[ConfigError]) -> None:
        self._control = control
        self._mistakes = mistakes
        self._secret_variables: set[str] = set()
        #: The fields that each action reads, with the setting that has them.
        self._fields: list[tuple[str, Setting, Field]] = []

    def add(self, name: str, table: Setting) -> None:
        # Only a function can report the items that `max_errors` counts.
        common = keys_of(Control.handler, without=["action", "max_errors"])
        given = table.children()
        if "external" in given and given.keys().isdisjoint(("command", "webhook")):
            options = table.options(common | keys_of(_ExternalKeys))
            if options.pop("external"):
                with table.blamed():
                    self._control.external(name, **options)
                return
        if ("command" in given) == ("webhook" in given) or "external" in given:
            table.refuse_unknown(common | keys_of(_CommandKeys, _WebhookKeys, _ExternalKeys))
            table.fail('expected either "command" or "webhook", or else external = true')
        options = table.options(common | keys_of(_CommandKeys if "command" in given else _WebhookKeys))
        own = {key: options.pop(key) for key in options.keys() - common}
        with table.blamed():
            function: Command | Webhook
            if "command" in own:
                function = self._command(given["command"], own["command"])
                templates: dict[str, object] = {"command": function.arguments}
            else:
                function = self._webhook(own)
                templates = {"headers": function.headers, "body": function.body}
                options.setdefault("retries", _WEBHOOK_RETRIES)
            self._control.handler(name, **options)(function)
        self._fields += [(name, given[key], field) for key, each in templates.items() for field in fields_in(each)]

    def check_fields(self, outlook: Outlook) -> None:
        """Note each field of an entity that none of the action's triggers can give it."""
        triggers = registry_of(self._control).triggers.values()
        for name, setting, field in self._fields:
            queries = [each.query for each in triggers if name in (each.action, each.resolved)]
            for path, _ in field.path.reads() if field.path.head[0] == "value" else ():
                problems = [outlook.why_no_field(query, path[1:]) for query in queries]
                if problems and all(problems):
                    with noted(self._mistakes):
                        setting.fail(f"{field.path.text}: {problems[0]}")

    def _command(self, setting: Setting, arguments: Sequence[Any]) -> Command:
        program = setting.items()[0]
        if not isinstance(program.raw, str):
            program.fail("expected the program's name; only its arguments can be fields")
        with noted(self._mistakes):
            _check_program(program)
        rest = (each if isinstance(each, str) else Field.parse(each["field"], "command") for each in arguments[1:])
        return Command((program.read(Program), *rest), setting.directory, self._secret_variables)

    def _webhook(self, keys: Mapping[str, Any]) -> Webhook:
        url, headers = keys["webhook"], keys.get("headers", {})
        if "token_file" in keys and "authorization" in map(str.lower, headers):
            raise ConfigError("token_file", "expected either this or an Authorization header")
        if "escape" in keys and "body" not in keys:
            raise ConfigError("escape", 'it applies to the fields in "body", and there is none')
        webhook = Webhook(
            url if isinstance(url, str) else self._secret(url, "webhook"),
            keys.get("token_file"),
            net.read_ca_file(keys["ca_cert_file"]) if "ca_cert_file" in keys else None,
            {name: self._header(name, value) for name, value in headers.items()},
            _body(keys["body"]) if "body" in keys else None,
            keys.get("escape"),
        )
        webhook.read_secrets()
        return webhook

    def _header(self, name: str, value: str | Mapping[str, Any]) -> Text | SecretText:
        if not net.HTTP_TOKEN.fullmatch(name) or name.lower() in ("content-length", "transfer-encoding"):
            raise ConfigError("headers", f"{name!r:.80} can't be the name of a header here")
        if not re.fullmatch("[ -~]*", value if isinstance(value, str) else value.get("prefix", "")):
            raise ConfigError("headers", f"{name} has a line break, or another character that is not printable ASCII")
        return Text(value, "headers") if isinstance(value, str) else self._secret(value, "headers")

    def _secret(self, keys: Mapping[str, Any], setting: str) -> SecretText:
        if ("file" in keys) == ("env" in keys):
            raise ConfigError(setting, 'expected a secret to have either "file" or "env"')
        if "env" in keys:
            self._secret_variables.add(keys["env"])
        return SecretText(keys.get("file"), keys.get("env", ""), keys.get("prefix", "").lstrip())


def _body(given: object) -> object:
    try:
        data = msgspec.json.decode(given) if isinstance(given, str) else given
        return parse_body(data, "body")
    except msgspec.DecodeError as error:
        hint = 'a field stands within a string, as in "{name}" or "{value|json}"'
        raise ConfigError("body", f"{error}; {hint}") from None
    except RecursionError:
        raise ConfigError("body", "it is nested too deeply") from None


def _check_program(setting: Setting) -> None:
    program: str = setting.read(Program)
    # A job runs in the config file's directory, which is where a relative part of PATH starts.
    path = os.pathsep.join(str(setting.directory / part) for part in os.get_exec_path())
    if not shutil.which(program, path=path):
        setting.fail(_why_not_runnable(program, setting.directory))


def _why_not_runnable(program: str, directory: Path) -> str:
    file = directory / program
    if "/" in program and file.exists():
        return f"{program} is not an executable file"
    if "/" in program:
        return f"{program} does not exist{suggest(file.name, (each.name for each in file.parent.glob('*')))}"
    if os.path.isfile(file):  # noqa: PTH113, since Path.is_file raises for a name that is too long
        return f'there is no program "{program}" on PATH; for the one beside this file, write "./{program}"'
    hint = "; no shell is used, so give each argument as an item of its own" if " " in program else ""
    return f'there is no program "{program:.200}" on PATH{hint}'

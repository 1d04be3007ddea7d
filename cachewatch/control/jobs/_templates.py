"""A job's fields in an action's arguments, headers and body. What is filled in is never read as a template again."""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import attrs
import msgspec

from cachewatch.base import BadQuery, ConfigError, suggest
from cachewatch.cache import Path, as_text, parse_path, values_at

from ._job import Job

#: Those of the entity that a trigger gives as a job's input.
_ENTITY_NAMES = ("source", "kind", "scope", "scope_name", "name")
_ROOTS = (*_ENTITY_NAMES, "value", "input", "job")
_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")


def job_fields(job: Job) -> dict[str, Any]:
    """As HTTP gives them, with times in place of numbers."""
    fields = msgspec.structs.asdict(job)
    for name, value in fields.items():
        if name.endswith("_at") and value is not None:
            fields[name] = datetime.fromtimestamp(value, UTC)
    return fields | {"entity": job.entity and job.entity._asdict()}


@attrs.frozen
class Field:
    path: Path
    #: Whether it stands for the value itself, and not its text.
    is_json: bool = False

    @classmethod
    def parse(cls, text: str, setting: str, is_json: bool = False) -> "Field":
        """What lies within `value` depends on the trigger, and is checked with it."""
        try:
            path = parse_path(text)
        except BadQuery as error:
            raise ConfigError(setting, error.problem) from None
        root, *rest = path.head or ("",)
        if root not in _ROOTS:
            hint = suggest(root, _ROOTS) or f'; expected one of {", ".join(_ROOTS)}, as in "value.{path.text}"'
            raise ConfigError(setting, f'unknown field "{root}"{hint}')
        if root in _ENTITY_NAMES and len(path.steps) > 1:
            raise ConfigError(setting, f'"{root}" has no parts')
        if root == "job" and rest and rest[0] not in Job.__struct_fields__:
            raise ConfigError(setting, f'a job has no field "{rest[0]}"{suggest(rest[0], Job.__struct_fields__)}')
        return cls(path, is_json)

    def value(self, job: Job) -> Any:
        """None if it is absent, and a list if the path leads to several."""
        entity = job.input if isinstance(job.input, Mapping) else {}
        found = values_at({**entity, "input": job.input, "job": job_fields(job)}, self.path)
        return found if len(found) > 1 else next(iter(found), None)

    def text(self, job: Job) -> str | None:
        return None if (value := self.value(job)) is None else as_text(value)


class Text:
    """Text with `{fields}`, in which `{{` and `}}` are braces."""

    def __init__(self, text: str, setting: str) -> None:
        self.parts: list[str | Field] = []
        for part in filter(None, _BRACES.split(text)):
            if part in ("{", "}"):
                raise ConfigError(setting, f'a "{part}" has no partner; for the brace itself, write "{part * 2}"')
            if part in ("{{", "}}") or not part.startswith("{"):
                self.parts.append(part[0] if part in ("{{", "}}") else part)
                continue
            path, bar, form = part[1:-1].partition("|")
            if bar and (form.strip() != "json" or part != text):
                raise ConfigError(setting, f'{part}: only "|json" may follow a field, and only if it stands alone')
            self.parts.append(Field.parse(path, setting, is_json=bool(bar)))
        # In other tools that is a field, so it would be sent unfilled without a word.
        if slip := re.search(rf"(?<!\{{)\{{\{{\s*\.?((?:{'|'.join(_ROOTS)})\b[\w.]*)\s*\}}\}}", text):
            raise ConfigError(setting, f"a field has single braces: write {{{slip[1]}}}")

    def fill(self, job: Job, escape: Callable[[str], str] = str) -> str:
        return "".join(part if isinstance(part, str) else escape(part.text(job) or "") for part in self.parts)


def parse_body(data: object, setting: str) -> Any:
    """JSON data, with each string in it a `Text`."""
    return _each_leaf(data, lambda leaf: Text(leaf, setting) if isinstance(leaf, str) else leaf)


def fill_body(body: object, job: Job, escape: Callable[[str], str]) -> Any:
    def fill(leaf: object) -> object:
        match leaf:
            case Text(parts=[Field(is_json=True) as field]):
                return _each_leaf(field.value(job), lambda each: escape(each) if isinstance(each, str) else each)
            case Text():
                return leaf.fill(job, escape)
        return leaf

    return _each_leaf(body, fill)


def fields_in(template: object) -> Iterator[Field]:
    """Of a body, headers or arguments."""
    if isinstance(template, Field):
        yield template
    elif isinstance(template, Text):
        yield from fields_in(template.parts)
    elif isinstance(template, Mapping | list | tuple):
        for each in template.values() if isinstance(template, Mapping) else template:
            yield from fields_in(each)


def _each_leaf(data: object, change: Callable[[object], object]) -> Any:
    if isinstance(data, Mapping):
        return {key: _each_leaf(each, change) for key, each in data.items()}
    return [_each_leaf(each, change) for each in data] if isinstance(data, list | tuple) else change(data)

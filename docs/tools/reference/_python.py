"""The Python names. mkdocstrings shows signatures and docstrings; the tables of arguments and fields are made here.

It reads the source without running it, so it can't tell which members are public, or what `**options` takes.
"""

import inspect
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import attrs
import griffe
import msgspec

import cachewatch
from cachewatch.base import Declared
from tests.support.surface_python import HANDED_OUT, KEYWORDS, exports, python_names

from ._page import Page, code
from ._settings import default, entries, meaning

# Rarely needed: for those who write a source or a record source, and the parts of larger values.
ADVANCED = {
    "cachewatch": "AppliedBatch Bad Coverage Feed FeedError Ignored Kind NeedsAttention Put Remove Sink Source "
    "SourceStopped ThreadWatch",
    "cachewatch.control": "Condition Document Outcome ReadFailed RecordSource StepOutcome",
    "cachewatch.juju": "Address Annotation Block Branch CharmRelation ConfigChange Constraints Endpoint Hardware "
    "LxdProfile Port PortRange PushSource Sla SummaryMessage Watcher",
    "cachewatch.kubernetes": "OwnerReference",
    "cachewatch.server": "JujuAPI open_juju_api",
    "cachewatch.store": "Owner RecordKind",
    "cachewatch.testing": "Fault generate_fleet",
}
# The fields of their entities are the upstream's own, so a name and a type may say all.
_MIRRORS = ("cachewatch.juju.", "cachewatch.kubernetes.")
_SECTIONS = ("Functions", "Classes", "Errors", "Advanced")
_COLUMNS = ["Type", "Default", "Meaning"]


def pages() -> list[Page]:
    source = griffe.load("cachewatch", search_paths=[Path(cachewatch.__file__).parents[1]], allow_inspection=False)
    exported, members, packages = exports(), defaultdict(list), defaultdict(lambda: defaultdict(list))
    for line in python_names():
        owner, _, member = line.removeprefix("async ").partition("(")[0].rpartition(".")
        if owner in exported:
            members[owner].append(member)
    for path, value in exported.items():
        packages[path.rpartition(".")[0]][_section(path, value)].append(path)

    results = []
    for package, sections in packages.items():
        result = Page(package, package, inspect.getdoc(sys.modules[package]) or "")
        for title in filter(sections.get, _SECTIONS):
            result.add(f"## {title}")
            for path in sections[title]:
                _add_name(result, path, source[path.removeprefix("cachewatch.")], exported[path], members[path])
        results.append(result)
    return [*results, _keywords_page(source)]


def _section(path: str, value: object) -> str:
    package, _, name = path.rpartition(".")
    if name in ADVANCED.get(package, "").split():
        return "Advanced"
    if inspect.isfunction(value):
        return "Functions"
    return "Errors" if inspect.isclass(value) and issubclass(value, BaseException) else "Classes"


def _add_name(result: Page, path: str, found: Any, exported: Any, members: list[str]) -> None:
    own = _docstring(found)
    runtime = inspect.cleandoc(exported.__doc__) if found.is_class and "__doc__" in found.members else ""
    result.described(path, own or runtime)
    is_made = found.is_class and found.name not in HANDED_OUT
    result.add(_directive(path, 3, merge_init_into_class=is_made))
    if runtime and not own:  # it is set as `__doc__`
        result.add(runtime.partition("\n\nArgs:")[0])
    said = entries(own or runtime)
    if found.is_function or (is_made and "__init__" in found.members):
        _add_arguments(result, found if found.is_function else found.members["__init__"], said, but=members)
    if not found.is_class:
        return
    for base in found.mro():
        said = entries(_docstring(base)) | said
    known = found.all_members
    order = {name: number for number, name in enumerate(known)}
    fields, methods = [], []
    for name in sorted(members, key=lambda name: order.get(name, len(order))):
        member = known.get(name)
        text = said.get(name) or _docstring(member)
        if member and member.is_function:
            if text or not name.startswith("__"):  # what `len` or `with` does is often plain
                methods.append(member)
            continue
        is_declared = member and {"class-attribute", "instance-attribute"} & member.labels and member.annotation
        shown = _field_default(exported, name) if is_made and "__init__" not in found.members else ""
        annotation = code(member and member.annotation)
        if not (is_declared and path.startswith(_MIRRORS) and "__init__" not in found.members):
            result.described(f"{path}.{name}", text)
        fields.append([code(name), annotation, shown, text])
    result.table(["Attribute", *_COLUMNS], fields)
    for method in methods:
        text = result.described(f"{path}.{method.name}", _docstring(method))
        result.add(_directive(f"{path}.{method.name}", 4))
        _add_arguments(result, method, entries(text))


def _field_default(cls: type, name: str) -> str:
    """For a class whose constructor is made from its fields."""
    if not (attrs.has(cls) or issubclass(cls, msgspec.Struct)):
        return ""
    parameter = inspect.signature(cls).parameters.get(name)
    is_plain = parameter and isinstance(parameter.default, str | int | float | tuple | None)
    return code(repr(parameter.default)) if is_plain else ""


def _docstring(found: Any) -> str:
    return found.docstring.value if found is not None and found.docstring else ""


def _directive(path: str, level: int, **options: bool) -> str:
    lines = [f"      {name}: {value}" for name, value in {"heading_level": level, **options}.items()]
    return "\n".join([f"::: {path}", "    options:", *lines])


def _add_arguments(result: Page, function: Any, said: dict[str, str], but: Any = ()) -> None:
    """The signature has their types and defaults."""
    parameters = list(function.parameters)
    described = [each.name for each in parameters if each.name in said and each.name not in but]
    result.table(["Argument", "Meaning"], [[code(name), said[name]] for name in described])
    for each in parameters:
        if group := re.search(r"Unpack\[(?:[\w.]+\.)?(\w+)\]", str(each.annotation)):
            names = ", ".join(map(code, KEYWORDS[group[1]].__annotations__))
            result.add(f"`**{each.name}` takes [{group[1]}](keywords.md#{group[1].lower()}): {names}.")


def _keywords_page(source: Any) -> Page:
    result = Page("keywords", "Shared keywords", "The keyword arguments that several functions take alike.")
    for title, group in KEYWORDS.items():
        written = source[f"{group.__module__}.{title}".removeprefix("cachewatch.")].all_members
        rows = []
        for name, annotation in group.__annotations__.items():
            setting = Declared(annotation, by=group)
            value = default(name, setting)
            shown = "" if value is None else code(repr(value))
            text = result.described(f"{title}.{name}", meaning(name, setting))
            rows.append([code(name), code(_without_rules(written[name].annotation)), shown, text])
        result.add(f"## {title}", inspect.cleandoc(group.__doc__).partition("\n\n")[0])
        result.table(["Keyword", *_COLUMNS], rows)
    return result


def _without_rules(annotation: object) -> str:
    return re.sub(r"Annotated\[(.*?), Rule\(.*\)\]", r"\1", str(annotation)).lstrip("_")

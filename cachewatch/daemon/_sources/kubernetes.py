from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cachewatch import kubernetes

from .._setting import Readers, Setting
from .._source_config import source_options
from .._user_code import load_function

_WATCHING_READERS: Readers = {
    "namespaces": Setting.texts,
    "label_selector": Setting.text,
    "field_selector": Setting.text,
    "metadata_only": Setting.boolean,
    "keep_managed_fields": Setting.boolean,
    "page_size": Setting.count,
    "transform": load_function,
}


def _resource(setting: Setting) -> str | dict[str, Any]:
    if not isinstance(setting.raw, dict):
        return setting.text()
    return setting.fields({"name": Setting.text, "required": Setting.boolean, **_WATCHING_READERS}, ["name"])


def _files(setting: Setting) -> Path | tuple[Path, ...]:
    return setting.items(Setting.file) if isinstance(setting.raw, list) else setting.file()


def build(name: str, setting: Setting) -> kubernetes.Source:
    readers: Readers = {"resources": lambda it: it.items(_resource), "kubeconfig": _files, "context": Setting.text}
    return kubernetes.Source(name, **source_options(setting, {**readers, **_WATCHING_READERS}, required=["resources"]))


def from_flag(values: Sequence[str]) -> Iterator[tuple[str, dict[str, object]]]:
    names = [name for value in values for name in value.replace(",", " ").split()]
    yield "kubernetes", {"resources": list(dict.fromkeys(names))}

"""From `[sources.NAME]` tables, or the flags that stand for them, to sources.

A table's keys are the parameters of its source's constructor. Each type's package is imported only when it is used.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias, TypedDict

from cachewatch.base import REQUIRED, ConfigError, Declared, PathLike, Rule, Text

from ._setting import Setting, keys_of

if TYPE_CHECKING:
    from cachewatch import History
    from cachewatch.pipeline import Source
    from cachewatch.testing import FakeJuju

#: The values given, by source type and then by key of `KEY_FLAGS`. Absent flags are left out.
SourceFlags: TypeAlias = Mapping[str, Sequence[str]]
#: A source, or the upstream that the daemon must first run itself.
_Built: TypeAlias = "Source | _Demo"
_NamedTables: TypeAlias = Iterator[tuple[str, dict[str, object]]]

#: The config keys that have a flag of their name, with the type of source that each applies to.
KEY_FLAGS = {"kubeconfig": "kubernetes", "context": "kubernetes", "via": "juju"}

_STANDARD_INPUT = "-"
_Input = Annotated[PathLike, Rule(from_file=lambda text, path: text if text == _STANDARD_INPUT else path(text))]


class _Served(TypedDict, total=False):
    """The key of a source that is the daemon's own.

    Args:
        api_listen: Where to serve its Juju models as a read-only controller, as `HOST:PORT`. A source that brings other
            sources may give each an address, by its name.
    """

    api_listen: Text | None


_API_LISTEN = keys_of(_Served)["api_listen"]
_APIS_LISTEN = _API_LISTEN._replace(hint=Text | Mapping[str, Text] | None)
#: The keys of a Juju source that say where its controller is, and how to get in.
_JUJU_ACCESS = (
    *("controller", "endpoints", "ca_cert_file", "user", "password_file", "password_env"),
    *("via", "juju_binary", "juju_data"),
)


def _options(table: Setting, *classes: type, without: Collection[str] = (), **own: Declared) -> dict[str, Any]:
    options = table.typed_options(keys_of(*classes, without=("name", *without)) | own)
    options.pop("api_listen", None)  # it is the daemon's, not the source's
    return options


def _shardable(table: Setting, cls: type, **own: Declared) -> dict[str, Any]:
    """The options of a source that can be one of several shards.

    Args:
        shard_env: The environment variable that holds `shard`, so that the processes of a set can share one file.
    """
    options = _options(table, cls, shard_env=Declared(Text, by=_shardable), **own)
    if (variable := options.pop("shard_env", None)) is None:
        return options
    if "shard" in options:
        raise ConfigError("shard_env", "expected either shard or shard_env")
    if variable not in os.environ:
        raise ConfigError("shard_env", f"the environment variable {variable} is not set")
    return options | {"shard": os.environ[variable]}


def _juju(name: str, table: Setting) -> _Built:
    from cachewatch import juju

    if (password := table.children().get("password")) is not None:
        password.fail("a password does not belong in the config; use password_file or password_env")
    return juju.Source(name, **_shardable(table, juju.Source, api_listen=_API_LISTEN))


def _demo(name: str, table: Setting) -> _Built:
    from cachewatch import juju

    options: dict[str, Any] = {"user": "admin", "reveal": ["max-connections"]}  # the cause of the incident in its past
    options |= _options(table, juju.Source, without=_JUJU_ACCESS, api_listen=_API_LISTEN)
    # Made only to check the options now: the controller has no address yet.
    juju.Source(name, endpoints=["127.0.0.1:1"], password="unused", **options)
    return _Demo(name, options)


class _Demo(NamedTuple):
    name: str
    options: dict[str, Any]

    @contextlib.asynccontextmanager
    async def open(self, new_history: History | None) -> AsyncIterator[Source]:
        from cachewatch.testing import open_demo

        story: dict[str, Any] = {}
        if new_history is not None:
            from ._demo import PastHour

            hour = PastHour(new_history, self.source)
            story = {"clock": hour.now, "prelude": hour.play}
        async with open_demo(**story) as fake:
            yield self.source(fake)

    def source(self, fake: FakeJuju, **changed: Any) -> Source:
        from cachewatch import juju

        access: dict[str, Any] = {"endpoints": fake.endpoints, "ca_cert": fake.ca_cert, "password": fake.password}
        return juju.Source(self.name, **access, **self.options | changed)


def _kubernetes(name: str, table: Setting) -> _Built:
    from cachewatch import kubernetes

    return kubernetes.Source(name, **_shardable(table, kubernetes.Source))


def _file(name: str, table: Setting) -> _Built:
    """A source of saved output, or of a recording.

    Args:
        path: Juju deltas or status, saved kubectl output, or a recording. `-` is standard input.
    """
    from cachewatch._files import file_source
    from cachewatch._replicas import RecordingSource
    from cachewatch.juju.files import FileSource
    from cachewatch.replication import is_recording

    path = Declared(_Input, REQUIRED, _file)
    options = _options(table, FileSource, RecordingSource, path=path, api_listen=_APIS_LISTEN)
    if isinstance(options["path"], Path) and is_recording(options["path"]):
        if options.pop("follow", False):
            table.children()["follow"].fail("a recording is played once, and can't be followed")
        return RecordingSource(name=name, **options)
    if "prefix" in options:
        table.children()["prefix"].fail("it applies only to a file that `cachewatch record` wrote")
    return file_source(name=name, **options)


def _upstream(name: str, table: Setting) -> _Built:
    from cachewatch._replicas import UpstreamSource

    url = keys_of(UpstreamSource)["url"]
    if not (shards := table.children().get("shards")) or not shards.raw:
        url = url._replace(default=REQUIRED)  # the default would be this daemon itself
    return UpstreamSource(name=name, **_options(table, UpstreamSource, url=url, api_listen=_APIS_LISTEN))


def _demo_flag(values: Sequence[str]) -> _NamedTables:
    yield "demo", {}


def _juju_flag(values: Sequence[str]) -> _NamedTables:
    for controller in values:
        yield controller, {"controller": controller}


def _kubernetes_flag(values: Sequence[str]) -> _NamedTables:
    names = [name for value in values for name in value.replace(",", " ").split()]
    yield "kubernetes", {"resources": list(dict.fromkeys(names))}


def _file_flag(values: Sequence[str]) -> _NamedTables:
    """The sources of two recordings are likely to have one name, so the later ones get a prefix."""
    from cachewatch.replication import is_recording

    recordings = 0
    for value in values:
        table: dict[str, object] = {"path": value}
        if value != _STANDARD_INPUT and is_recording(Path(value)) and (recordings := recordings + 1) > 1:
            table["prefix"] = f"recording-{recordings}."
        yield "stdin" if value == _STANDARD_INPUT else Path(value).stem, table


def _upstream_flag(values: Sequence[str]) -> _NamedTables:
    """Each flag is a source of its own; addresses to fail over between are joined by commas."""
    for number, value in enumerate(values, 1):
        if number == 1:
            yield "upstream", {"url": value.split(",")}
        else:  # its sources may be named as the first one's are
            yield f"upstream-{number}", {"url": value.split(","), "prefix": f"upstream-{number}."}


class SourceType(NamedTuple):
    build: Callable[[str, Setting], _Built]
    """Makes the source of a table, without contacting anything."""
    from_flag: Callable[[Sequence[str]], _NamedTables]
    flag: str
    metavar: str | None
    """None for a flag that takes no value."""
    help: str


SOURCE_TYPES = {
    "demo": SourceType(
        _demo, _demo_flag, "--demo", None, "Run a fake Juju controller with a fleet that keeps changing."
    ),
    "juju": SourceType(_juju, _juju_flag, "--juju", "NAME", "A Juju controller that your juju client knows."),
    "kubernetes": SourceType(
        _kubernetes, _kubernetes_flag, "--kube", "RESOURCE,...", "Resources of a Kubernetes cluster, or '*'."
    ),
    "file": SourceType(_file, _file_flag, "--file", "PATH", "Saved Juju or kubectl output; - is standard input."),
    "upstream": SourceType(
        _upstream, _upstream_flag, "--upstream", "URL", "Another cachewatch; URL,URL fails over between them."
    ),
}


class ConfiguredSource(NamedTuple):
    name: str
    type: str
    setting: Setting
    built: _Built
    api_listen: Mapping[str, Setting]
    """Where to serve it, or the sources that it brings, as Juju controllers. It is no part of `setting`."""

    def open(self, new_history: History | None = None) -> contextlib.AbstractAsyncContextManager[Source]:
        """Give the source, and run whatever it needs while it is in use. The demo records a past in `new_history`."""
        return self.built.open(new_history) if isinstance(self.built, _Demo) else contextlib.nullcontext(self.built)


def read_source(name: str, table: Setting) -> ConfiguredSource:
    type_name = table.type_among(SOURCE_TYPES)
    with table.blamed():
        built = SOURCE_TYPES[type_name].build(name, table)
    addresses = {}
    if (given := table.children().get("api_listen")) is not None:
        addresses = given.children() if isinstance(given.raw, dict) else {name: given}
        table = dataclasses.replace(table, raw={key: raw for key, raw in table.raw.items() if key != "api_listen"})
    return ConfiguredSource(name, type_name, table, built, addresses)


def sources_from_flags(
    flags: SourceFlags, *, taken: Collection[str] = (), extra: Mapping[str, Mapping[str, object]] | None = None
) -> list[ConfiguredSource]:
    """The sources that the flags stand for, under names not yet `taken`. `extra` adds config keys, by source type."""
    sources: list[ConfiguredSource] = []
    keys = {key: flags[key][-1] for key in KEY_FLAGS if key in flags}
    for key in keys:
        if KEY_FLAGS[key] not in flags:
            raise ConfigError(f"--{key}", f"it applies to {SOURCE_TYPES[KEY_FLAGS[key]].flag}, so give that too")
    for type_name, values in flags.items():
        if type_name in keys:
            continue
        for wanted, table in SOURCE_TYPES[type_name].from_flag(list(dict.fromkeys(values))):
            name = _free_name(wanted, {*taken, *(source.name for source in sources)})
            raw = {"type": type_name, **table, **(extra or {}).get(type_name, {})}
            raw |= {key: value for key, value in keys.items() if KEY_FLAGS[key] == type_name}
            sources.append(read_source(name, Setting(raw, SOURCE_TYPES[type_name].flag, Path.cwd())))
    return sources


def _free_name(wanted: str, taken: Collection[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9._@+-]+", "-", wanted).strip("._@+-")[:100] or "source"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)

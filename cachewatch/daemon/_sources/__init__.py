"""The source types of the config file, and the flags that stand for them.

To add one, write a module here and list it in `SOURCE_TYPES`. It is imported only when used, and defines:

- `build(name, setting)`: the `Source` for a `[sources.NAME]` table, made without contacting anything;
- `from_flag(values)`: for the values of its flag, a name and such a table per source.

A type whose upstream the daemon must run itself gives an async context manager of a source instead.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

#: The values given, by source type. Types whose flag is absent are left out.
SourceFlags: TypeAlias = Mapping[str, Sequence[str]]


class SourceType(NamedTuple):
    module: str
    flag: str
    metavar: str | None
    """None for a flag that takes no value."""
    help: str


SOURCE_TYPES = {
    "demo": SourceType("demo", "--demo", None, "Run a fake Juju controller with a fleet that keeps changing."),
    "juju": SourceType("juju", "--juju", "NAME", "A Juju controller that your juju client knows."),
    "kubernetes": SourceType("kubernetes", "--kube", "RESOURCE,...", "Resources of kubectl's current cluster."),
    "file": SourceType("file", "--file", "PATH", "A file of Juju deltas or status; - is standard input."),
    "upstream": SourceType("upstream", "--upstream", "URL", "Another cachewatch; URL,URL fails over between them."),
}

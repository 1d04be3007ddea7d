from collections.abc import Iterator, Sequence

from cachewatch._replicas import UpstreamSource

from .._setting import Readers, Setting
from .._source_config import source_options

_READERS: Readers = {
    "url": lambda setting: setting.texts() if isinstance(setting.raw, list) else setting.text(),
    "kinds": Setting.texts,
    "scope": Setting.text,
    "prefix": Setting.text,
    "token_file": Setting.file,
    "ca_cert_file": Setting.file,
}


def build(name: str, setting: Setting) -> UpstreamSource:
    return UpstreamSource(name=name, **source_options(setting, _READERS, required=["url"]))


def from_flag(values: Sequence[str]) -> Iterator[tuple[str, dict[str, object]]]:
    """Each flag is a source of its own; addresses to fail over between are joined by commas."""
    for number, value in enumerate(values, 1):
        if number == 1:
            yield "upstream", {"url": value.split(",")}
        else:  # its sources may be named as the first one's are
            yield f"upstream-{number}", {"url": value.split(","), "prefix": f"upstream-{number}."}

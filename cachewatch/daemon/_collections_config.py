"""The config file's `[record_sources.*]` and `[collections.*]`."""

from cachewatch.base import ConfigError
from cachewatch.control import Control
from cachewatch.control.collections import DirectoryRecords, HTTPRecords, RecordSource

from ._control_config import Settings, named_tables
from ._setting import Readers, Setting

_EVERY_SOURCE: Readers = {
    "type": Setting.text,
    "kinds": Setting.texts,
    "poll_interval": Setting.duration,
    "recheck_interval": Setting.duration,
}
_HTTP: Readers = {
    "url": Setting.text,
    "suffix": Setting.text,
    "token_file": Setting.file,
    "ca_cert_file": Setting.file,
    "timeout": Setting.duration,
}
#: Each type's class, the key that it needs, and its own keys.
_TYPES: dict[str, tuple[type[RecordSource], str, Readers]] = {
    "directory": (DirectoryRecords, "path", {"path": Setting.path}),
    "http": (HTTPRecords, "url", _HTTP),
}
_COLLECTION: Readers = {
    **dict.fromkeys(("source", "kind", "index"), Setting.text),
    **dict.fromkeys(("ephemeral", "prune"), Setting.boolean),
}


def add_collections(control: Control, settings: Settings) -> None:
    """After the plugins, which may add record sources."""
    for name, table in named_tables(settings, "record_sources").items():
        if "type" not in table.table():
            table.fail(f'the key "type" is missing; expected one of {", ".join(_TYPES)}')
        make, required, readers = _TYPES[table.table()["type"].choice(_TYPES)]
        options = table.fields({**_EVERY_SOURCE, **readers}, required=[required])
        del options["type"]
        kinds = options.pop("kinds", ())
        with table.blamed():
            control.record_source(name, make(**options), kinds=kinds)
    for name, table in named_tables(settings, "collections").items():
        options = table.fields(_COLLECTION, required=["source", "kind"])
        with table.blamed():
            control.collection(name, **options)
            control._with_collections().check_source(options["source"])
    if control._collections is not None:
        try:
            control._collections.check_declared()
        except ConfigError as error:
            settings["plugins"].fail(f"a collection can't run: {error.problem}")

"""What every package shares and none owns: errors, settings, and text on its way in and out. It needs no Trio."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from ._declared import (
    REQUIRED,
    Checker,
    Count,
    Declared,
    Delay,
    Duration,
    Form,
    PathLike,
    Program,
    Rule,
    Secret,
    Size,
    Text,
    Texts,
    checked,
    declared,
    join_keys,
)
from ._errors import (
    AlreadyExists,
    BadQuery,
    CachewatchError,
    Closed,
    ConfigError,
    Conflict,
    FeedError,
    InvalidRecord,
    NeedsAttention,
    NotFound,
    NotReady,
    SourceStopped,
    Stale,
    StoreError,
    Unavailable,
    describe_error,
    drop_tracebacks,
    leaves,
    most_telling,
    some_of,
    suggest,
)
from ._settings import (
    check_at_most_one,
    check_choice,
    check_flag,
    check_integer,
    check_name,
    check_path,
    check_size,
    check_takes,
    format_duration,
    is_async,
    is_chosen,
    one_or_several,
    parse_duration,
    split_patterns,
)
from ._text import (
    decode_text,
    open_text,
    printable,
    read_small_file,
    read_tokens,
    syntax_hint,
    text_decoder,
)
from ._times import When, format_time, parse_time
from ._yaml import load_yaml

__version__ = "0.2.0"


def load_on_use(package: str, **modules: Sequence[str]) -> Callable[[str], object]:
    """A package's `__getattr__`, given the names that each of its modules exports. Each loads on first use."""

    def get(name: str) -> object:
        for module, names in modules.items():
            if name in names:
                return getattr(import_module(f".{module}", package), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get


if TYPE_CHECKING:
    from ._json import encode_json, page_token, read_page_token
    from ._quantities import canonical_quantity, read_quantity
else:
    __getattr__ = load_on_use(
        __name__,
        _json=["encode_json", "page_token", "read_page_token"],
        _quantities=["canonical_quantity", "read_quantity"],
    )

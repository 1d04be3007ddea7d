"""How a kind of entity describes itself to the cache and the page, and how its values are made immutable."""

import copy
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, NoReturn, TypeAlias, TypeVar

import attrs
import msgspec

from cachewatch.base import BadQuery, ConfigError

from .fields import Columns, check_annotation, columns_named, field_names, parse_path, texts_at

V = TypeVar("V")

#: Gives the keys that a value is found under: one string or number, several hashables or None.
IndexFunction: TypeAlias = Callable[[V], str | float | Iterable[Hashable] | None]
#: Takes a secret's name and value, and gives what may be shown.
Hide: TypeAlias = Callable[[str, Any], Any]

REDACTED = "<redacted>"
LABEL_INDEX = "label"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")

K = TypeVar("K")

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})


class Withheld(str):
    """A secret that another cache kept to itself. It reads `<redacted>`, yet differs from one that has changed."""

    __slots__ = ("fingerprint",)
    fingerprint: str

    def __new__(cls, fingerprint: str) -> "Withheld":
        self = super().__new__(cls, REDACTED)
        self.fingerprint = fingerprint
        return self

    def __getnewargs__(self) -> tuple[str]:
        return (self.fingerprint,)

    def __eq__(self, other: object) -> bool:
        return self.fingerprint == other.fingerprint if isinstance(other, Withheld) else other == REDACTED

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class Unconvertible(ValueError):
    """A value does not fit the class that a program reads it as."""


@attrs.frozen
class Sampling:
    """The top-level fields of a kind that the watching feeds which `found_by` discovers don't keep current."""

    fields: frozenset[str]
    found_by: str
    #: For messages: what a reading is called, and what goes unchecked where none can be asked for.
    reading: str
    when_off: str


class Tie(NamedTuple):
    """Other entities of the same source. Ties with one title make one list."""

    title: str
    #: Empty for every kind.
    kinds: tuple[str, ...]
    #: Of the one entity that it leads to. Without it, all in the scopes are tested, so the test must be cheap.
    name: str | None = None
    test: Callable[[Any], bool] | None = None
    #: None for every scope; by default, the entity's own.
    scopes: tuple[str, ...] | None = ()
    #: What to call the named entity if the cache lacks it.
    label: str = ""


@attrs.frozen(kw_only=True)
class Display:
    """What a kind tells the page beyond its columns. Its functions take values as the cache holds them."""

    title: str = ""
    #: Kinds with a rank come first in a scope, lowest first.
    rank: int | None = None
    ties: Callable[[Any], Iterable[Tie]] = lambda value: ()
    #: The entity of the same kind and scope that this one is listed under.
    under: Callable[[Any], str | None] | None = None
    #: Words to set beside its name.
    marks: Callable[[Any], Iterable[str]] = lambda value: ()
    #: The Unix time of its status, for lists of several kinds.
    time: Callable[[Any], float | None] = lambda value: None
    #: Whether a list of ties has the latest first, rather than the worst.
    by_time: bool = False
    #: Wide columns that its table shows all the same.
    wide: tuple[str, ...] = ()
    #: The columns whose cells name an entity, with its kind and its scope; None for the same scope.
    links: Mapping[str, tuple[str, str | None]] = {}
    #: A column that counts its healthy members: the heading, their kind, and the name that a member belongs to.
    members: tuple[str, str, Callable[[Any], str]] | None = None


class Kind(Generic[V]):
    """A name for a frozen class of entities, with its indexes. Subclass it to override the hooks.

    Attributes:
        name: What reads and ops call it.
        cls: A frozen attrs class, dataclass or msgspec struct. Dicts, lists and sets in a value are made immutable.
        indexes: By name, a function of the value, or a field path such as `"status.current"`. `where` filters on that
            path then use it too.
        parent: The name of the kind that this one belongs to. Children are removed first.
        names: Its name and its `aliases`.
        owns_scope: An entity of this kind stands for its scope: it names it, and removing it removes the scope's
            children.
        noise: Fields that move by themselves, which differences leave out: globs on dotted names, with no step for a
            list's items. `PATH:order` says that only the order of that list means nothing.
        item_keys: The fields by which differences match the items of a list, best first.
    """

    #: Values arrive immutable at every depth and under text keys, and a patch that changes nothing gives back the
    #: same object, so the cache need not check them.
    trusted: ClassVar[bool] = False
    owns_scope: ClassVar[bool] = False
    #: Something that is not redacted, such as a version, changes whenever one of its secrets does.
    versioned: ClassVar[bool] = False
    #: Its fields are told by its upstream, through `Source.fetch_schema`, and not by its class.
    has_schema: ClassVar[bool] = False
    #: For the built-in kinds: the package that can rebuild this one from its name and `details` in another process.
    #: An older reader unpacks every kind of an origin that it knows, so a kind added later needs a new origin.
    origin: ClassVar[str] = ""
    noise: tuple[str, ...] = ()
    item_keys: tuple[str, ...] = ("name", "type", "key", "id")
    # For the built-in kinds: what a wait must have read afresh.
    __sampling__: Sampling | None = None
    # For the built-in kinds: the `Deriver` that keeps the values of their source in step with each other.
    __deriver__: Any = None
    # For the built-in kinds: how the page arranges and links their entities.
    __display__: Display = Display()
    # For the built-in kinds that are very numerous: all that a search looks at, sooner than their columns give it.
    # It is given values that are not redacted, so it must read no secret.
    __search_text__: Callable[[V], str] | None = None

    def __init__(
        self,
        name: str,
        cls: type[V],
        *,
        indexes: Mapping[str, str | IndexFunction[V]] | None = None,
        parent: str | None = None,
        aliases: Iterable[str] = (),
    ) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ConfigError("kind", f"expected a name of letters, digits, '.', '_' and '-', got {name!r}")
        if not isinstance(cls, type) or not (cls is dict or self.trusted or is_frozen(cls)):
            raise ConfigError(f"kind {name}", f"expected a frozen attrs class, dataclass or struct, got {cls!r}")
        self.name = name
        self.cls = cls
        self.indexes = dict(indexes or {})
        self.parent = parent
        self.names = frozenset({name, *aliases})

    def __repr__(self) -> str:
        return f"Kind({self.name!r}, {self.cls.__name__})"

    # For the built-in kinds whose values a program may read as classes of its own.

    def __reads_as__(self, cls: type) -> bool:
        return False

    def __convert__(self, value: V, cls: type) -> Any:
        """Raises `Unconvertible`."""
        raise NotImplementedError

    def __misfit__(self, cls: type, kept: Iterable[tuple[str, ...]]) -> str | None:
        """Why no value can be read as a class that stands for this kind, if feeds keep only these top-level fields."""
        return None

    def __cure__(self, cls: type) -> str | None:
        """What to do about a class that stands for none of the cache's kinds."""
        return None

    def __addresses__(self, value: V) -> Iterable[str]:
        """For the built-in kinds: the entity's own addresses and host names, which a search ranks after its name."""
        return ()

    def version(self, value: V) -> str:
        """For a kind that is `versioned`: the upstream's version of the value."""
        return ""

    def details(self) -> dict[str, Any]:
        """Plain data from which a kind that was learnt at run time can be rebuilt."""
        return {}

    @cached_property
    def columns(self) -> Columns:
        """What tables show of the encoded value, and its health: by default, the fields of the class."""
        is_as_declared = type(self).encode is Kind.encode and not issubclass(self.cls, tuple)
        return columns_named(
            getattr(self.cls, "__struct_encode_fields__", field_names(self.cls)) if is_as_declared else ()
        )

    def labels(self, value: V) -> Mapping[str, str]:
        """What label selectors match: by default, the value's `labels`."""
        labels = value.get("labels") if isinstance(value, Mapping) else getattr(value, "labels", None)
        return labels if isinstance(labels, Mapping) else {}

    def identity(self, value: V) -> Hashable:
        """Tells two objects of one name apart: when it changes, readers see `Removed`, then `Added`."""
        return None

    def merge(self, old: V, new: V) -> V:
        """The value to keep when `new` is put over `old`."""
        return new

    def scope_name(self, value: V) -> str | None:
        """For a kind that owns its scope: `[OWNER/]NAME`, as people call the scope."""
        return None

    def redact(self, value: V, hide: Hide) -> V:
        """Return the value with each secret replaced by `hide(name, secret)`."""
        return value

    def encode(self, value: V) -> Any:
        """The value as plain data, as it is served."""
        return msgspec.to_builtins(value, str_keys=True, enc_hook=str)

    def decode(self, data: Any) -> V:
        """The inverse of `encode`."""
        return msgspec.convert(data, self.cls, str_keys=True)

    def to_json(self, value: V) -> bytes:
        """`encode`, as JSON."""
        return msgspec.json.encode(self.encode(value))

    def pack(self, value: V) -> Any:
        """The value in any form that msgpack takes, for snapshots and replicas."""
        return self.encode(value)

    def unpack(self, data: Any) -> V:
        """The inverse of `pack`, also for what earlier releases packed. Arrays arrive as tuples."""
        return self.decode(_with_lists(data))

    def view(self, value: V) -> object:
        """What field paths walk: the value itself, unless its fields differ from what `encode` gives."""
        return value

    def check_path(self, path: tuple[str, ...], text: str | None = None) -> str | None:
        """Say why no value can have this field path, or this text at it. Return None if one may."""
        return check_annotation(self.cls, path, text) if field_names(self.cls) else None

    def unknown_field(self, value: V, path: tuple[str, ...]) -> str | None:
        """Say why what this value has at the path can't be known, as when its feed never reports it, or return None."""
        return None

    def check_index(self, index: str | IndexFunction[V]) -> str | None:
        """Say why this can't index the kind, or return None."""
        if not isinstance(index, str):
            return None if callable(index) else f"expected a field path or a function, got {index!r:.80}"
        try:
            return next(filter(None, (self.check_path(*each) for each in parse_path(index).reads())), None)
        except BadQuery as error:
            return error.problem

    def metrics(self, reader: Any) -> Iterable[Any]:
        """Prometheus metric families to add to a scrape. It is asked once per kind name, on any thread."""
        return ()

    def admit(self, value: object) -> V:
        """Check a value on its way in, and make it immutable at every depth."""
        if not isinstance(value, self.cls):
            raise TypeError(f"expected a {self.cls.__name__}, got a {type(value).__name__}")
        frozen: V = freeze(value)
        return frozen

    def index_function(self, index: str | IndexFunction[V]) -> IndexFunction[V]:
        """Turn an index that is given as a field path into a function."""
        if not isinstance(index, str):
            return index
        path = parse_path(index, "index")
        return lambda value: texts_at(self.view(value), path)


def _with_lists(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _with_lists(item) for key, item in data.items()}
    return [_with_lists(item) for item in data] if isinstance(data, tuple | list) else data


def _refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError("cached values are read-only; make a copy to change one")


class FrozenDict(dict[K, V]):
    """A dict that can't be changed, yet equals plain data and suits every encoder. `copy()` gives a plain one."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class FrozenList(list[V]):
    """A list that can't be changed. `copy()` gives a plain one."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


@attrs.frozen
class _Frozen:
    """Every frozen attrs class has this one's `__setattr__`. Others have their own if they convert or validate."""


def is_frozen(cls: type) -> bool:
    """Whether instances refuse assignment to their fields."""
    if issubclass(cls, msgspec.Struct):
        return cls.__struct_config__.frozen
    if attrs.has(cls):
        return cls.__setattr__ is _Frozen.__setattr__
    if (parameters := getattr(cls, "__dataclass_params__", None)) is not None:
        return bool(parameters.frozen)
    return issubclass(cls, tuple | FrozenDict) or cls in _ATOMS or cls.__setattr__ is not object.__setattr__


def freeze(value: Any) -> Any:
    """Return an equal value whose dicts, lists and sets are immutable at every depth.

    Raises TypeError for a record in it that is not frozen. Other objects are taken as they are.
    """
    cls = type(value)
    if cls in _ATOMS:
        return value
    if isinstance(value, Mapping):
        return FrozenDict({key: freeze(item) for key, item in value.items()})
    if isinstance(value, list):
        return FrozenList(map(freeze, value))
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, tuple):
        return getattr(cls, "_make", tuple)(map(freeze, value))
    return _freeze_record(value) if field_names(cls) else value


def _freeze_record(record: Any) -> Any:
    cls = type(record)
    if not is_frozen(cls):
        raise TypeError(f"{cls.__name__} must be frozen")
    assign = msgspec.structs.force_setattr if isinstance(record, msgspec.Struct) else object.__setattr__
    result = record
    for name in field_names(cls):
        item = getattr(record, name)
        if (frozen := freeze(item)) is not item:
            if result is record:
                result = copy.copy(record)  # not through __init__, whose converters may thaw it again
            assign(result, name, frozen)
    return result


def as_json_has_it(kind: Kind[V], value: V) -> Any:
    """Plain data with only JSON's types, unless it has half a surrogate pair, which JSON can't hold."""
    try:
        return msgspec.json.decode(kind.to_json(value))
    except UnicodeEncodeError:
        return kind.encode(value)

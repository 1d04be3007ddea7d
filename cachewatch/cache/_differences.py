"""What differs between two values of an entity, as people want to read it."""

import difflib
import fnmatch
import os.path
import re
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple

import msgspec

from cachewatch.base import encode_json

from ._kind import REDACTED, as_json_has_it
from ._tables import Table

MOST_DIFFERENCES = 200
_LONGEST_VALUE = 2000
_SHORT = 80
_MOST_LINES = 40
#: For the excerpts after the first ten.
_FEW_LINES = 4
_LINE_WIDTH = 160
_LEAD = 30
#: Aligning lines takes cubic time at worst.
_MOST_ALIGNED = 200
#: Leaves room for one more step within the longest path that a filter may have.
_DEEPEST = 24

_ABSENT: Any = object()
_PLAIN_KEY = re.compile(r"\w[\w/-]*(\.[\w/-]+){0,5}")
#: What stands for a secret while values are compared. No upstream can guess it.
_MARK = f"secret-{secrets.token_hex(8)}-"
_MARKS = re.compile(rf"{_MARK}\d+-\d+-")


class ExcerptLine(msgspec.Struct, frozen=True):
    #: A space is for a line that both have, and `...` says how many are left out.
    sign: Literal["-", "+", " ", "..."]
    #: From 1: in the old value for `-`, else in the new.
    number: int
    text: str


class Difference(msgspec.Struct, frozen=True, omit_defaults=True):
    """One field that differs. It encodes as JSON, and holds no secret."""

    #: As `where` takes it. Empty for the whole value.
    path: str
    old: Any
    new: Any
    #: For `reordered`, the values are the items' names. `more` ends a list that is cut short.
    how: Literal["changed", "added", "removed", "reordered", "more"] = "changed"
    #: Both sides read `<redacted>`.
    secret: bool = False
    #: Bookkeeping, which is listed only when nothing else differs.
    noise: bool = False
    #: Why it can't be known that this did change.
    doubt: str = ""
    #: For a long text or list of plain values: the lines or items that differ.
    excerpt: tuple[ExcerptLine, ...] = ()
    #: A value was too long, and only the start of its text is given.
    cut: bool = False


def differences(table: Table, old: object, new: object, *, whole: bool = False) -> list[Difference]:
    """Takes values as the cache holds them, not redacted. With `whole`, neither they nor the list are cut short."""
    comparison = _Comparison(table, old, new)
    telling: list[_Found] = []
    noise: list[_Found] = []
    for found in comparison.find():
        kept = noise if comparison.is_noise(found) else telling
        if whole or len(kept) <= MOST_DIFFERENCES:
            kept.append(found)
        elif kept is telling:
            break
    listed = [comparison.describe(found, noise=not telling, whole=whole) for found in telling or noise]
    if not whole and len(listed) > MOST_DIFFERENCES:
        listed[-1] = Difference("", None, None, "more", noise=not telling)
    return listed


def _step(name: str) -> str:
    return f".{name}" if _PLAIN_KEY.fullmatch(name) else f"[{_json(name)}]"


def path_to(parent: str, name: str) -> str:
    """The path of a field, as `where` takes it."""
    return (parent + _step(name)).removeprefix(".")


class _Place(NamedTuple):
    path: str = ""
    #: The fields on the way, without the items of lists.
    names: tuple[str, ...] = ()
    depth: int = 0

    def field(self, name: str) -> "_Place":
        step = _step(name)
        return _Place(path_to(self.path, name), (*self.names, name), self.depth + 1 + step.count("."))

    def item(self, step: str) -> "_Place":
        return _Place(f"{self.path}[{step}]", self.names, self.depth + 2)


class _Found(NamedTuple):
    place: _Place
    old: Any
    new: Any
    reordered: bool = False


class _Comparison:
    def __init__(self, table: Table, old: object, new: object) -> None:
        self._table = table
        self._values = old, new
        self._noise = _pattern(table.kind.noise)
        self._excerpts = 0
        self._numbers: dict[Hashable, int] = {}

    def find(self) -> Iterator[_Found]:
        return self._compare(_Place(), *map(self._plain, self._values))

    def _plain(self, value: object) -> Any:
        kind = self._table.kind
        return as_json_has_it(kind, kind.redact(value, self._mark))

    def _mark(self, name: str, secret: Any) -> Any:
        """Two numbers: for the secrets that it can be compared with, and for which of those it is."""
        if (shown := self._table.source.hide(name, secret)) != REDACTED:
            return shown
        family: Hashable
        if fingerprint := getattr(secret, "fingerprint", None):
            family, _, which = fingerprint.rpartition(".")
        else:
            family, which = object() if secret == REDACTED else None, repr(secret)
        first, second = (self._numbers.setdefault(each, len(self._numbers)) for each in (family, (family, which)))
        return f"{_MARK}{first}-{second}-"

    def _compare(self, place: _Place, old: Any, new: Any) -> Iterator[_Found]:
        if old == new:
            return
        if place.depth >= _DEEPEST:
            yield _Found(place, old, new)
        elif isinstance(old, dict) and isinstance(new, dict):
            for name in old | new:
                if (before := old.get(name, _ABSENT)) != (after := new.get(name, _ABSENT)):
                    yield from self._compare(place.field(name), before, after)
        elif isinstance(old, list) and isinstance(new, list) and all(isinstance(each, dict) for each in old + new):
            yield from self._compare_items(place, old, new)
        else:
            yield _Found(place, old, new)

    def _compare_items(self, place: _Place, old: list[Any], new: list[Any]) -> Iterator[_Found]:
        key = _naming_key(self._table.kind.item_keys, old, new)
        old_names, new_names = ([_json(item[key]) if key else "" for item in items] for items in (old, new))
        repeated = {name for names in (old_names, new_names) for name, count in Counter(names).items() if count > 1}

        def item(name: str, position: int) -> _Place:
            return place.item(f"?(@.{key}=={name})" if key and name not in repeated else str(position))

        # Equal items pair off first, so that one which is put among its namesakes displaces none.
        pairs: dict[int, int] = {}
        if repeated:
            _pair(pairs, *([_json(each, order="sorted") for each in items] for items in (old, new)))
        _pair(pairs, old_names, new_names)
        for position in sorted(set(range(len(old))) - set(pairs.values())):
            yield _Found(item(old_names[position], position), old[position], _ABSENT)
        for position, each in enumerate(new):
            before = old[pairs[position]] if position in pairs else _ABSENT
            if before != each:
                yield from self._compare(item(new_names[position], position), before, each)
        if (order := [pairs[position] for position in sorted(pairs)]) != sorted(order):
            was, now = ([old[at][key] if key else at for at in each] for each in (sorted(order), order))
            yield _Found(place, was, now, reordered=True)

    def is_noise(self, found: _Found) -> bool:
        names = found.place.names
        if any(self._noise.match(".".join(names[:length])) for length in range(1, len(names) + 1)):
            return True
        if found.reordered:
            return bool(self._noise.match(".".join(names) + ":order"))
        for side, value in zip((found.old, found.new), self._values, strict=True):
            if side is None and names and self._table.kind.unknown_field(value, names):
                return True  # it is our knowledge that came or went
        sides = [each for each in (found.old, found.new) if each is not _ABSENT]
        return all(each and self._quiet(names, each) == {} for each in sides)

    def _quiet(self, names: tuple[str, ...], value: Any) -> Any:
        """A part that came or went whole, without the noise in it."""
        if not isinstance(value, dict | list) or len(names) >= _DEEPEST:
            return value
        if isinstance(value, list):
            return [self._quiet(names, each) if isinstance(each, dict) else each for each in value]
        inner = ((name, (*names, name)) for name in value)
        return {name: self._quiet(at, value[name]) for name, at in inner if not self._noise.match(".".join(at))}

    def describe(self, found: _Found, *, noise: bool, whole: bool) -> Difference:
        place, old, new, reordered = found
        path = _unmarked(place.path)
        if _is_mark(old) and _is_mark(new):
            comparable = old.split("-")[2] == new.split("-")[2]
            doubt = "" if comparable else "the upstream cache withheld it, and gave nothing to compare it by"
            return Difference(path, REDACTED, REDACTED, secret=True, noise=noise, doubt=doubt)
        how: Any = "reordered" if reordered else "added" if old is _ABSENT else "changed"
        how = "removed" if new is _ABSENT else how
        doubts = (self._table.kind.unknown_field(value, place.names) for value in self._values if place.names)
        doubt = next(filter(None, doubts), "")
        old, new = (
            None if each is _ABSENT else _unmarked(each if noise else self._quiet(place.names, each))
            for each in (old, new)
        )
        excerpt = () if reordered else _excerpt(old, new, _MOST_LINES if self._excerpts < 10 else _FEW_LINES)
        self._excerpts += bool(excerpt)
        cut = False
        if not whole:
            (old, old_cut), (new, new_cut) = _bounded(old), _bounded(new)
            cut = old_cut or new_cut
        return Difference(path, old, new, how, noise=noise, doubt=doubt, excerpt=excerpt, cut=cut)


@lru_cache(maxsize=64)
def _pattern(globs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")


def _json(value: Any, order: Literal["sorted"] | None = None) -> str:
    try:
        return msgspec.json.encode(value, order=order).decode()
    except UnicodeEncodeError:
        return encode_json(value).decode()


def _is_mark(value: Any) -> bool:
    return isinstance(value, str) and bool(_MARKS.fullmatch(value))


def _unmarked(value: Any) -> Any:
    if isinstance(value, str):
        return _MARKS.sub(REDACTED, value)
    if isinstance(value, dict | list) and _MARK in (text := _json(value)):
        return msgspec.json.decode(_MARKS.sub(REDACTED, text))
    return value


def _bounded(value: Any) -> tuple[Any, bool]:
    text = value if isinstance(value, str) else _json(value)
    return (text[:_LONGEST_VALUE], True) if len(text) > _LONGEST_VALUE else (value, False)


def _naming_key(keys: Sequence[str], old: list[Any], new: list[Any]) -> str | None:
    """Of the keys that every item has, the first that tells them apart, or else the first."""

    def is_name(value: Any) -> bool:
        return isinstance(value, int) or (isinstance(value, str) and len(value) < 256 and _MARK not in value)

    shared = [key for key in keys if all(is_name(item.get(key)) for item in old + new)]
    unique = (key for key in shared if all(len({item[key] for item in items}) == len(items) for items in (old, new)))
    return next(unique, shared[0] if shared else None)


def _pair(pairs: dict[int, int], old: Sequence[str], new: Sequence[str]) -> None:
    """Give each new position that has no partner yet the first free old one with the same text."""
    free: dict[str, deque[int]] = defaultdict(deque)
    taken = set(pairs.values())
    for position, text in enumerate(old):
        if position not in taken:
            free[text].append(position)
    for position, text in enumerate(new):
        if position not in pairs and free.get(text):
            pairs[position] = free[text].popleft()


def _excerpt(old: Any, new: Any, most: int) -> tuple[ExcerptLine, ...]:
    if isinstance(old, str) and isinstance(new, str) and (max(len(old), len(new)) > _SHORT or "\n" in old + new):
        lines = _differing_lines(old.split("\n"), new.split("\n"))
    elif isinstance(old, list) and isinstance(new, list) and max(len(_json(old)), len(_json(new))) > _SHORT:
        lines = _differing_lines([*map(_json, old)], [*map(_json, new)])
    else:
        return ()
    shown = tuple(islice(lines, most))
    return (*shown, ExcerptLine("...", 0, "and more")) if next(lines, None) else shown


def _differing_lines(old: list[str], new: list[str]) -> Iterator[ExcerptLine]:
    for gone, come in _hunks(old, new):
        if come.start:
            yield ExcerptLine(" ", come.start, _window(new[come.start - 1], 0))
        # Half the room for each side, so that a long removal can't hide what took its place.
        sides: tuple[Any, ...] = (("-", old, gone, new, come), ("+", new, come, old, gone))
        for sign, lines, numbers, others, other_numbers in sides:
            for offset, number in enumerate(numbers[: _MOST_LINES // 2 - 2]):
                other = others[other_numbers[offset]] if offset < len(other_numbers) else ""
                yield ExcerptLine(sign, number + 1, _window(lines[number], _shared_start(lines[number], other)))
            if (left := len(numbers) - (_MOST_LINES // 2 - 2)) > 0:
                yield ExcerptLine("...", 0, f"and {left:,} more")


def _hunks(old: list[str], new: list[str]) -> Iterator[tuple[range, range]]:
    """Each run of old lines that gave way to a run of new ones."""
    in_old, in_new = Counter(old), Counter(new)
    at, to = 0, 0
    while True:
        while at < len(old) and to < len(new) and old[at] == new[to]:
            at, to = at + 1, to + 1
        if at == len(old) and to == len(new):
            return
        near = difflib.SequenceMatcher(None, old[at : at + _MOST_ALIGNED], new[to : to + _MOST_ALIGNED], False)
        gone, come, size = near.get_matching_blocks()[0]
        if not size:  # look further, for a line that each has once
            once = {line: n for n, line in enumerate(new[to:]) if in_old[line] == in_new[line] == 1}
            anchors = ((n, once[line]) for n, line in enumerate(old[at:]) if line in once)
            gone, come = next(anchors, (len(old) - at, len(new) - to))
        yield range(at, at + gone), range(to, to + come)
        at, to = at + gone, to + come


def _shared_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _window(line: str, differs_at: int) -> str:
    start = max(differs_at - _LEAD, 0) if len(line) > _LINE_WIDTH else 0
    end = start + _LINE_WIDTH
    return "..." * (start > 0) + line[start:end] + "..." * (end < len(line))

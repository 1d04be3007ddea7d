"""What the configured sources could ever hold, as far as their tables tell, and the queries that this rules out.

Only what is certain is refused. The rest shows in health once the sources have synced.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from cachewatch.base import BadQuery, ConfigError, is_chosen, some_of, split_patterns, suggest
from cachewatch.cache import UUID, Kind, Query, Selection, SourceState, State, refers_to
from cachewatch.control import STORE_SOURCE
from cachewatch.kubernetes import Object, may_be_same_resource, told_type

from ._sources import ConfiguredSource


class _Offer(NamedTuple):
    """One kind of one source."""

    source: str
    #: With None, any kind.
    name: str | None
    #: Patterns, of which those that start with "!" exclude. With None, any scope.
    scopes: Sequence[str] | None = None
    #: None if only the upstream can describe it.
    kind: Kind[Any] | None = None
    reveal: Sequence[str] = ()
    #: Resources that a pattern does not stand for.
    excluded: Sequence[str] = ()

    def has_kind(self, wanted: type | str) -> bool:
        if self.kind is not None:
            return refers_to(wanted, self.kind)
        if self.name is None:
            return True
        if not isinstance(wanted, str):
            if (told := told_type(wanted)) is None:
                return issubclass(Object, wanted)
            wanted = told[0]
        if "*" in self.name:
            return wanted not in self.excluded
        return may_be_same_resource(wanted, self.name)

    def has_scope(self, wanted: str) -> bool:
        if self.scopes is None:
            return True
        name = wanted.removeprefix(f"{self.source}:").rpartition("/")[2]
        if self.scopes and any(map(UUID.fullmatch, (name, *self.scopes))):  # which model that is, only Juju knows
            return True
        return bool(self.scopes) and is_chosen(name, [pattern.rpartition("/")[2] for pattern in self.scopes])


class Outlook:
    def __init__(self, sources: Collection[ConfiguredSource], record_kinds: Iterable[Kind[Any]]) -> None:
        self._offers = [offer for source in sources for offer in _offers(source)]
        self._offers += [_Offer(STORE_SOURCE, kind.name, (), kind) for kind in record_kinds]

    def check_source(self, query: Query) -> list[_Offer]:
        """What the query's source offers, or `ConfigError` if there is no such source."""
        # What carries other sources may bring one of any name.
        offers = [each for each in self._offers if query.source in (None, each.source) or each.name is None]
        if not offers:
            names = sorted({each.source for each in self._offers})
            raise ConfigError("source", f'there is no source "{query.source}"{_hint(query.source or "", names)}')
        return offers

    def check(self, query: Query) -> None:
        """Raise `ConfigError`, naming the filter, if the query could never match."""
        [kind], offers = query.kinds, self.check_source(query)
        if not (of_kind := [each for each in offers if each.has_kind(kind)]):
            name, names = getattr(kind, "__name__", str(kind)), sorted({each.name for each in offers if each.name})
            which = f"the source {query.source} does not have" if query.source else "no source has"
            raise ConfigError("kind", f'{which} the kind "{name}"{_hint(name, names)}')
        if described := [each for each in of_kind if each.kind]:  # a custom resource's short name would yield to it
            of_kind = [each for each in of_kind if each.kind or each.name is None]
            _check_tests(query, described)
        if query.scope and not any(each.has_scope(query.scope) for each in of_kind):
            scopes = sorted({scope for each in of_kind for scope in each.scopes or ()})
            hint = _hint(query.scope, scopes) if scopes else "; it has no scopes"
            raise ConfigError("scope", f'no source watches this kind in "{query.scope}"{hint}')

    def why_no_field(self, query: Query, path: tuple[str, ...]) -> str | None:
        """Why nothing that the query matches can have the path, where the kind's class tells."""
        offers = [each for each in self._offers if query.source in (None, each.source)]
        offers = [each for each in offers if each.has_kind(query.kinds[0])]
        if any(each.kind for each in offers):
            offers = [each for each in offers if each.kind or each.name is None]
        problems = [each.kind.check_path(path) if each.kind else None for each in offers]
        return problems[0] if problems and all(problems) else None


def _hint(word: str, choices: Sequence[str]) -> str:
    return suggest(word, choices) or f"; expected one of {some_of(choices, 20)}"


def _check_tests(query: Query, offers: Iterable[_Offer]) -> None:
    """Ask an empty cache of these kinds."""
    state = State(time.monotonic)
    for offer in offers:
        assert offer.kind is not None
        if offer.source not in state.sources:
            state.add_source(SourceState(offer.source, reveal=tuple(offer.reveal)))
        state.declare(state.sources[offer.source], offer.kind)
    try:
        Selection(state, Query(query.kinds, more_tests=query.tests))
    except BadQuery as error:
        raise ConfigError(error.parameter, error.problem) from None


def _offers(source: ConfiguredSource) -> list[_Offer]:
    table = source.setting.raw
    if source.type == "kubernetes":
        entries = [table | ({"name": each} if isinstance(each, str) else each) for each in table["resources"]]
        _, excluded = split_patterns([each["name"] for each in entries])
        return [
            _Offer(source.name, each["name"], each.get("namespaces") or None, excluded=excluded)
            for each in entries
            if not each["name"].startswith("!")
        ]
    if source.type == "demo":
        from cachewatch.juju import make_kinds

        kinds = make_kinds()
    elif not (kinds := getattr(source.built, "kinds", ())):
        return [_Offer(source.name, None)]
    models = [table["models"]] if isinstance(table.get("models"), str) else table.get("models")
    return [_Offer(source.name, kind.name, models, kind, table.get("reveal", ())) for kind in kinds]

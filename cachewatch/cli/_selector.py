"""What a command was asked to look at."""

import re
from collections.abc import Sequence
from typing import Any

import attrs

from cachewatch.base import ConfigError, parse_duration
from cachewatch.cache import Filters, Query
from cachewatch.daemon import SettingError

from ._errors import CommandError, ExitCode
from ._options import JUJU_KINDS
from ._terminal import warn

#: All that the status of a model, or a wait for it to settle, reads.
MODEL_KINDS = ("controller", "model", "application", "unit", "machine", "relation", "annotation")


@attrs.frozen(kw_only=True)
class Selector:
    kinds: tuple[str, ...] = ()
    name: str | None = None
    model: str | None = None
    namespace: str | None = None
    source: str | None = None
    labels: str | None = None
    where: tuple[str, ...] = ()

    @property
    def scope(self) -> str | None:
        return self.model or self.namespace

    @property
    def names_juju_kind(self) -> bool:
        return any(re.sub(r"(?<=ch)es$|s$", "", kind) in JUJU_KINDS for kind in self.kinds)

    def filters(self) -> Filters:
        return Filters(source=self.source, scope=self.scope, name=self.name, labels=self.labels, where=self.where)

    def query(self) -> Query:
        return Query(self.kinds, **self.filters())

    def parameters(self) -> dict[str, Any]:
        """For the HTTP API."""
        return {**self.filters(), "where": list(self.where)}

    def describe(self) -> str:
        return self.query().describe()


def select(
    kinds: str | None = None,
    name: str | None = None,
    *,
    model: str | None = None,
    namespace: str | None = None,
    source: str | None = None,
    labels: Sequence[str] | None = None,
    where: Sequence[str] | None = None,
) -> Selector:
    """From a command's arguments. `kinds` may be a list with commas."""
    given = {"KIND": kinds, "NAME": name, "--model": model, "--namespace": namespace, "--source": source}
    for what, text in given.items():
        # An unset shell variable must not widen the selection to the whole fleet.
        if text is not None and not text.strip(", "):
            raise CommandError(f"{what} is empty", ExitCode.BAD_USAGE)
    if not all(text.strip() for text in labels or ()):
        raise CommandError("--selector is empty", ExitCode.BAD_USAGE)
    for text in (*filter(None, given.values()), *(labels or ()), *(where or ())):
        if re.search("[\ud800-\udfff]", text):
            raise CommandError(f"{text} is not valid UTF-8", ExitCode.BAD_USAGE)
    if kinds and "/" in kinds:
        raise CommandError(f"give the kind and the name apart: {kinds.replace('/', ' ', 1)}", ExitCode.BAD_USAGE)
    if model and namespace:
        raise CommandError("give either --model or --namespace", ExitCode.BAD_USAGE)
    listed = tuple((kinds or "").lower().replace(",", " ").split())
    if listed in (("model",), ("models",)) and name and not model and not namespace:
        model, name = name, None  # so that it may be spelt in every way that a model may
    selector = Selector(
        kinds=listed,
        name=name,
        model=model,
        namespace=namespace,
        source=source,
        labels=",".join(labels or ()) or None,
        where=tuple(where or ()),
    )
    selector.query()
    warn_of_joined("--where", where)
    return selector


def warn_of_joined(flag: str, clauses: Sequence[str] | None) -> None:
    """kubectl's selectors join clauses with commas. Here a value may hold one, so `a=1,b=2` would match nothing."""
    for clause in clauses or ():
        if re.search(r"=.*, ?[\w.]+!?=", clause[:1000]):
            warn(f'"{clause}" is read as one field and one value; repeat {flag} to test several')


def one_kind(selector: Selector) -> str:
    if len(selector.kinds) != 1:
        raise CommandError("give one kind at a time", ExitCode.BAD_USAGE)
    return selector.kinds[0]


def seconds(text: str, flag: str, *, allow_zero: bool = False) -> float:
    try:
        return parse_duration(text, flag, allow_zero=allow_zero)
    except ConfigError as error:
        raise SettingError(flag, error.problem) from None

"""What a trigger is."""

import hashlib
from collections.abc import Iterable, Mapping

import attrs

from cachewatch._checks import check_name
from cachewatch.cache import BadQuery, ConfigError, Duration, Query, parse_duration


@attrs.frozen
class Trigger:
    #: Its occurrences are remembered under this.
    name: str
    query: Query
    action: str
    #: How long an entity must have matched.
    delay: float


def make_trigger(
    kind: type | str,
    action: str,
    source: str | None,
    scope: str | None,
    labels: str | Mapping[str, str] | None,
    where: str | Iterable[str] | None,
    delay: Duration,
    name: str | None,
) -> Trigger:
    check_name(action, "action")
    if not isinstance(kind, str | type) or kind == "":
        raise ConfigError("kind", f"expected a class or a name, got {kind!r:.80}")
    for field, text in {"source": source, "scope": scope}.items():
        if text is not None and not isinstance(text, str):
            raise ConfigError(field, f"expected text, got {text!r:.80}")
    try:
        query = Query(kind, source=source, scope=scope, labels=labels, where=where)
    except BadQuery as error:
        raise ConfigError(error.parameter, error.problem) from None
    seconds = parse_duration(delay, "for", allow_zero=True)
    if name is None:
        clauses = sorted([".".join(each.path), each.negated, each.text] for each in query.where)
        selectors = sorted([each.key, each.operator, sorted(each.values)] for each in query.labels)
        meaning = [kind if isinstance(kind, str) else kind.__name__, action, source, scope, clauses, selectors, seconds]
        name = f"{action[:50]}-{hashlib.sha256(ascii(meaning).encode()).hexdigest()[:12]}"
    elif not check_name(name, "name")[-1].isalnum():
        raise ConfigError("name", f"expected it to end with a letter or digit, got {name!r}")
    return Trigger(name, query, action, seconds)

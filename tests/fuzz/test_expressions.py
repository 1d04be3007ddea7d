"""Selectors, clauses, durations, sizes and query strings."""

import contextlib
import math

from cachewatch import BadQuery, ConfigError
from cachewatch.base import format_duration, parse_duration
from cachewatch.base._settings import check_size
from cachewatch.cache.fields._clauses import parse_where
from cachewatch.cache.queries._query import parse_labels
from tests.fuzz import samples
from tests.fuzz.mutation import ODD_NUMBERS, ODD_SHAPES, ODD_TEXTS, damage_bytes, damage_text, fuzzed
from tests.fuzz.serving import open_filled, open_routes, run

TARGETS = [
    "/v1/entities/unit?scope=admin/shop&where=workload_status.current=active&limit=1&fresh=true",
    "/v1/entities/unit?source=prod&name=web/0&where=port_ranges.0.from_port!=80&continue=WyJhIiwiYiIsImMiLCJkIl0",
    "/v1/entities/application?where=exposed=false&where=status.since=null&scope=shop",
    "/v1/entities/pods?labels=app+in+(web,db),tier>1,!gone&where=spec.containers.0.ports.containerPort=80",
    "/v1/entities/secrets?where=metadata.labels.app=web&where=type=Opaque",
    "/v1/watch?kind=unit,machine&since=0123456789ab-7&heartbeat=1m30s&packed=juju&where=life=alive",
    "/v1/summaries?source=prod&scope=admin/shop",
    "/v1/report?scope=shop&fresh",
]


def anything(chance, *texts):
    if chance.random() < 0.2:
        return chance.choice([*ODD_TEXTS, *ODD_NUMBERS, *ODD_SHAPES])
    return damage_text(chance, chance.choice(texts))


@fuzzed(200)
def test_a_selector_is_refused_or_gives_a_verdict(chance):
    with contextlib.suppress(BadQuery):
        for requirement in parse_labels(anything(chance, "app=web, tier>1,a.io/b notin (x, y),!c,d", "tier in (2)")):
            assert requirement.matches({"app": "web", "tier": chance.choice(ODD_TEXTS)}) in (True, False)


@fuzzed(200)
def test_a_clause_is_refused_or_gives_a_verdict(chance):
    with contextlib.suppress(BadQuery):
        for clause in parse_where(anything(chance, "spec.containers.0.name!=web", ".metadata.labels == x")):
            assert clause.passes(samples.POD) in (True, False)


@fuzzed(200)
def test_a_duration_is_refused_or_is_positive_and_can_be_printed(chance):
    with contextlib.suppress(ConfigError):
        seconds = parse_duration(anything(chance, "1h30m", "250ms", "1.5 d", "90"), "timeout")
        assert 0 < seconds <= math.inf
        assert len(format_duration(seconds)) < 30


@fuzzed(200)
def test_a_size_is_refused_or_is_positive(chance):
    with contextlib.suppress(ConfigError):
        assert check_size(anything(chance, "64MiB", "1.5 GB", "1000"), "limit") >= 1


@fuzzed(20)
def test_no_query_string_is_an_internal_error(chance):
    async def ask():
        async with open_filled() as (cache, _, _), open_routes(cache) as get:
            for target in TARGETS:
                assert await get(target), target
                path, query = target.split("?")
                for _ in range(5):
                    damaged = damage_bytes(chance, query.encode())
                    await get(
                        path + "?" + "".join(chr(byte) if 32 < byte < 127 else f"%{byte:02x}" for byte in damaged)
                    )

    run(ask)

import copy
import pickle

import pytest

from cachewatch import BadQuery, PushSource, Put, Remove, open_cache
from cachewatch.cache import Query
from cachewatch.reading import engine_of
from tests.support.hosts import KINDS, Disk, Host, Site, names

FLEET = [
    Put("site", "shop", Site("ann/shop"), "u1"),
    Put("site", "shop", Site("bob/shop"), "u2"),
    Put("site", "blog", Site("ann/blog"), "u3"),
    Put("host", "a", Host(1, labels={"tier": "web", "n": "3", "a.io/b": "c"}, config={"password": "hunter2"}), "u1"),
    Put("host", "b", Host(2, "db", labels={"tier": "db", "n": "12"}, disks=[Disk(10), Disk(20)]), "u1"),
    Put("host", "a", Host(3, labels={"n": "x"}), "u2"),
    Put("host", "c", Host(4), "u3"),
]


@pytest.fixture
async def source():
    return PushSource("lab", KINDS)


@pytest.fixture
async def cache(source):
    async with open_cache(source) as cache:
        await source.snapshot(FLEET)
        yield cache


def loads(cache, **filters):
    return [host.load for host in cache.list(Host, **filters)]


async def test_a_kind_is_its_class_name_or_alias(cache):
    assert cache.get(Host, "c") == cache.get("host", "c") == cache.get("hosts", "c", scope="u3") == Host(4)
    assert cache.get(Host, "c", scope="u1") is None


async def test_a_scope_can_be_named_and_ambiguity_lists_the_candidates(cache):
    assert loads(cache, scope="blog") == loads(cache, scope="lab:ann/blog") == loads(cache, scope="lab:u3") == [4]
    assert loads(cache, scope="bob/shop") == [3]
    with pytest.raises(BadQuery, match=r"lab:ann/shop \(u1\), lab:bob/shop \(u2\)"):
        cache.list(Host, scope="shop")
    with pytest.raises(BadQuery, match="lab:ann/shop, lab:bob/shop"):
        cache.get(Host, "a")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("", [1, 2, 3, 4]),
        ("tier=web", [1]),
        ("tier == db", [2]),
        ("tier!=web", [2, 3, 4]),
        ("tier in (web, db),n>5", [2]),
        ("tier notin (db)", [1, 3, 4]),
        ("n<5", [1]),
        ("n,!tier", [3]),
        ("a.io/b=c", [1]),
        ("tier=", []),
        ({"tier": "db"}, [2]),
    ],
)
async def test_label_selectors(cache, labels, expected):
    assert loads(cache, labels=labels) == expected


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("role=db", [2]),
        (["role!=db", "load != 3"], [1, 4]),
        ("disks.size=20", [2]),
        ("disks.0.size=20", []),
        ("labels.a.io/b=c", [1]),
        ("labels.tier=null", [3, 4]),
        ("labels.__class__.__name__=FrozenDict", []),
    ],
)
async def test_where_clauses(cache, where, expected):
    assert loads(cache, where=where) == expected


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"where": "role"}, "where: expected path=value"),
        ({"where": "load>=1"}, "where: expected path=value"),
        ({"where": "rol=db"}, 'where: unknown field "rol"; did you mean "role"'),
        ({"where": "disks.sise=1"}, 'did you mean "size"'),
        ({"labels": "n>=1"}, "labels: expected"),
        ({"labels": "n>1.5"}, "labels: expected"),
        ({"labels": "a=b,"}, "labels: expected"),
        ({"labels": "a in (b"}, "labels: expected"),
        ({"where": b"role=db"}, "where: expected path=value or path!=value, got b'role=db'"),
        ({"index": {"roll": "db"}}, 'index: host has no index "roll"; did you mean "role"'),
        ({"source": "lap"}, 'source: unknown source "lap"; did you mean "lab"'),
    ],
)
async def test_a_bad_query_names_its_parameter(cache, filters, message):
    with pytest.raises(BadQuery, match=message):
        cache.list(Host, **filters)


async def test_indexes_and_counts_follow_changes(cache, source):
    cache.add_index(Host, "disk", lambda host: [disk.size for disk in host.disks])
    assert loads(cache, index={"disk": 10}) == [2]
    assert cache.count(Host, by="role") == {"web": 3, "db": 1}
    await source.push([Put("host", "a", Host(5, "mail", disks=[Disk(10)]), "u1"), Remove("host", "b", "u1")])
    assert loads(cache, index={"disk": 10}) == [5]
    assert loads(cache, index={"disk": 20}) == []
    assert cache.count(Host, by="role") == {"web": 2, "mail": 1}
    assert cache.count(Host, by="role", where="load!=3") == {"web": 1, "mail": 1}


async def test_an_indexed_query_visits_only_its_matches(cache):
    visited = []
    cache.list(Host, where="role=db", predicate=visited.append)
    cache.add_index(Host, "spy", lambda host: visited.append(host) or host.role)
    cache.list(Host, index={"spy": "db"})
    visited.clear()
    assert loads(cache, index={"spy": "db"}) == [2]
    assert visited == []
    assert loads(cache, index={"spy": "db"}, where="load!=0") == [2]
    assert len(visited) == 1


async def test_an_index_that_raises_leaves_the_entity_out(cache):
    cache.add_index(Host, "tier", lambda host: host.labels["tier"])
    assert cache.count(Host, by="tier") == {"web": 1, "db": 1}


async def test_neither_reader_nor_writer_can_alter_a_cached_value(cache, source):
    mine = Host(labels={"k": "v"}, disks=[Disk(1)])
    await source.push([Put("host", "mine", mine)])
    mine.labels.clear()
    host = cache.get(Host, "mine")
    for alter in (host.labels.clear, host.disks.pop, lambda: setattr(host, "load", 1)):
        with pytest.raises((TypeError, AttributeError)):
            alter()
    cache.list(Host).clear()
    assert cache.get(Host, "mine") == Host(labels={"k": "v"}, disks=[Disk(1)])
    assert pickle.loads(pickle.dumps(host)) == copy.deepcopy(host) == host


@pytest.mark.parametrize("where", [None, "role=web", "load!=7"])
async def test_pages_cover_a_list_once_in_key_order_while_it_changes(cache, source, where):
    await source.push([Put("host", f"n{n}", Host(n), f"u{n % 3}") for n in range(3000)])
    expected = [key for key, _ in cache.items(Host, where=where)]
    assert expected == sorted(expected)
    seen, more = [], True
    while more:
        page = await engine_of(cache).page(Query(Host, where=where), after=seen[-1] if seen else None, limit=700)
        assert page.total == len(names(cache, where=where))
        seen, more = seen + [row.key for row in page.rows], page.more
        await source.push([Remove("host", seen[-1].name, seen[-1].scope)])
    assert seen == expected


@pytest.mark.parametrize("scope", [None, "u1"])
async def test_a_page_may_start_after_any_key_of_any_source_or_kind(scope):
    sources = [PushSource(name, KINDS) for name in ("lab", "other")]
    async with open_cache(*sources) as cache:
        for source in sources:
            await source.snapshot(FLEET)
        query = Query([Host, Site], scope=scope)
        keys = [key for key, _ in cache.items([Host, Site], scope=scope)]
        for after in [*keys, *(key._replace(scope="u1x") for key in keys), keys[0]._replace(source="m")]:
            page, rest = await engine_of(cache).page(query, after=after, limit=3), [key for key in keys if key > after]
            assert ([row.key for row in page.rows], page.more, page.total) == (rest[:3], len(rest) > 3, len(keys))

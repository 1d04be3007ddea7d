import math

import pytest
import trio

from cachewatch import ConfigError
from cachewatch.control import PoolError, Resource, open_control
from cachewatch.control.pools._pools import with_pool
from cachewatch.control.pools._tree import Node, first_tree
from cachewatch.store import Unavailable
from tests.support.control.jobs import Sleeper, moment


@pytest.fixture
async def control(world):
    control = Sleeper(capacity={"cpu": 100, "disk": 10})
    control.pool("/ops", {"cpu": {"reservation": 40, "limit": 60}, "slots": {}})
    control.pool("/ops/repairs", {"cpu": Resource(reservation=30, limit=50), "slots": {}})
    control.link = await world.start(control)
    return control


async def refused(call, code):
    with pytest.raises(PoolError) as raised:
        await call
    assert raised.value.code == code


async def test_a_pool_is_found_by_path_or_id(autojump_clock, control):
    pools = control.pools
    made = await pools.create("/ops/checks", {"cpu": {"reservation": 10}}, controller_limit=50)
    ops = await pools.get("/ops/")
    assert await pools.lookup("/ops/checks/") == made.id
    assert await pools.get(made.id) == made
    assert (made.parent, made.path, made.policy, made.controller_limit) == (ops.id, "/ops/checks", "PriorityFIFO", 50)
    assert tuple(pool.id for pool in await pools.query(parent="/ops")) == ops.children
    assert [pool.path for pool in await pools.query()] == ["/", "/default", "/ops", "/ops/checks", "/ops/repairs"]
    assert (await pools.get()).resources["cpu"] == Resource(reservation=100, limit=100)
    assert made.entitlement["disk"] == 0
    for path in ("/Ops", "/ops//", "/op"):
        await refused(pools.lookup(path), "not_found")
    with pytest.raises(ConfigError, match='starts with "/"'):
        await pools.lookup("ops")


@pytest.mark.parametrize(
    ("path", "resources", "options", "field"),
    [
        ("/", {}, {}, "path"),
        ("/ops//", {}, {}, "path"),
        (None, {}, {}, "path"),
        ("/a b", {}, {}, "name"),
        ("/nowhere/a", {}, {}, "parent"),
        ("/a", None, {}, "resources"),
        ("/a", {"gpu": {}}, {}, "resources.gpu"),
        ("/a", {"cpu": 4}, {}, "resources.cpu"),
        ("/a", {"cpu": {"limt": 1}}, {}, "resources.cpu.limt"),
        ("/a", {"cpu": {"reservation": -1}}, {}, "resources.cpu.reservation"),
        ("/a", {"cpu": {"share": math.nan}}, {}, "resources.cpu.share"),
        ("/a", {"cpu": {"limit": math.inf}}, {}, "resources.cpu.limit"),
        ("/a", {"cpu": {"limit": True}}, {}, "resources.cpu.limit"),
        ("/a", {"cpu": {"reservation": 2, "limit": 1}}, {}, "resources.cpu.limit"),
        ("/ops/a", {"disk": {}}, {}, "resources.disk"),
        ("/ops/a", {"cpu": {"limit": 61}}, {}, "resources.cpu.limit"),
        ("/ops/a", {"cpu": {"reservation": 11}}, {}, "resources.cpu.reservation"),
        ("/a", {}, {"controller_limit": 101}, "controller_limit"),
        ("/a", {}, {"policy": "Lottery"}, "policy"),
        ("/ops/repairs", {"cpu": {"limit": 61}}, {"controller_limit": 101}, "resources.cpu.limit"),
    ],
)
async def test_bad_input_names_its_field_and_changes_nothing(
    autojump_clock, control, world, path, resources, options, field
):
    writes = world.store.writes
    with pytest.raises(ConfigError) as raised:
        await control.pools.create(path, resources, **options)
    assert (raised.value.setting, world.store.writes) == (field, writes)


@pytest.mark.parametrize(("id", "parent"), [("a", "a"), ("a", "absent"), ("default", "b")])
def test_not_even_force_gives_a_pool_a_wrong_parent(id, parent):
    tree = first_tree().with_nodes(Node(id="b", name="b", parent="root", resources={}))
    with pytest.raises(ConfigError, match="parent"):
        with_pool(tree, Node(id=id, name="x", parent=parent, resources={}), force=True)


async def test_names_are_unique_among_siblings_and_a_rename_moves_the_paths_below(autojump_clock, control):
    pools = control.pools
    await refused(pools.create("/ops", {}), "already_exists")
    await refused(pools.update("/ops", name="default", force=True), "already_exists")
    for name in ("", "a/b"):
        with pytest.raises(ConfigError, match="name"):
            await pools.update("/ops", name=name, force=True)
    job = await control.jobs.submit("work", "a", 60, pool="/ops/repairs")
    await pools.update("/ops", name="sre")
    assert [pool.path for pool in await pools.query(parent="/sre")] == ["/sre/repairs"]
    assert (await control.jobs.get(job)).pool == "/sre/repairs"
    await refused(pools.get("/ops"), "not_found")


async def test_a_parent_shrinks_below_its_children_only_by_force(autojump_clock, control):
    pools = control.pools
    for cpu in ({"reservation": 29, "limit": 60}, {"reservation": 40, "limit": 49}, None):
        with pytest.raises(ConfigError, match=r"resources\.cpu"):
            await pools.update("/ops", resources={"slots": {}} | ({"cpu": cpu} if cpu else {}))
    with pytest.raises(ConfigError, match=r"capacity\.cpu"):
        await pools.update("/", capacity={"cpu": 59, "slots": 1})
    await pools.update("/ops", resources={"cpu": {"limit": 5}}, force=True)
    assert (await pools.get("/ops/repairs")).entitlement["cpu"] == 5


async def test_an_update_can_insist_on_the_version_that_was_read(autojump_clock, control):
    pool = await control.pools.get("/ops")
    assert (await control.pools.update(pool.id, controller_limit=5, version=pool.version)).version == pool.version + 1
    await refused(control.pools.update(pool.id, controller_limit=None, version=pool.version), "conflict")
    await refused(control.pools.update("no-such-id", name="a"), "not_found")


async def test_only_an_idle_leaf_is_deleted_or_given_children(autojump_clock, control):
    pools = control.pools
    await refused(pools.delete("nonsense"), "not_found")
    await refused(pools.delete("/ops"), "not_leaf")
    job = await control.jobs.submit("work", "a", 10, pool="/ops/repairs")
    for _ in ("waiting", "running"):
        await refused(pools.delete("/ops/repairs"), "busy")
        await refused(pools.create("/ops/repairs/a", {}), "busy")
        await moment()
    await control.jobs.wait(job)
    for path in ("/ops/repairs", "/ops"):
        await pools.delete(path)
    assert (await pools.get("/default")).entitlement["cpu"] == 100
    await pools.delete("/default")
    await refused(pools.delete("/"), "not_deleted")


async def test_a_failed_write_is_reported_as_one_and_leaves_memory_as_the_store_has_it(autojump_clock, control):
    def fail(record):
        raise Unavailable("disk full")

    pools, before = control.pools, await control.pools.query()
    control.link.before_write = fail
    for call in (pools.create("/a", {}), pools.update("/ops", name="b"), pools.delete("/ops/repairs")):
        with pytest.raises(Unavailable):
            await call
        assert [pool.path for pool in before] == sorted(pools._ledger.state.tree.paths.values())
    assert await pools.query() == before
    assert +pools._operations.calls == {"create": 1, "update": 1, "delete": 1, "query": 2}
    assert +pools._operations.failures == {"create": 1, "update": 1, "delete": 1}


async def test_racing_processes_cannot_reserve_the_same_room(autojump_clock, control, world):
    other, made = Sleeper(), []
    await world.start(other)

    async def create(pools, path):
        try:
            made.append(await pools.create(path, {"cpu": {"reservation": 60}}))
        except ConfigError as error:
            made.append(error)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(create, control.pools, "/a")
        nursery.start_soon(create, other.pools, "/b")
    assert sorted(type(each).__name__ for each in made) == ["ConfigError", "Pool"]


async def test_declared_pools_are_applied_as_a_whole_and_only_when_they_differ(autojump_clock, control, world):
    def smaller():
        control = Sleeper(capacity={"cpu": 10})
        control.pool("/ops/repairs", {"cpu": {"reservation": 3}})
        control.pool("/ops", {"cpu": {"reservation": 4}})
        return control

    id = await control.pools.lookup("/ops")
    assert (await world.start(smaller())).writes == ["pool-tree"]
    assert (await world.start(smaller())).writes == []
    assert (await control.pools.get(id)).resources == {"cpu": Resource(reservation=4)}

    wrong = Sleeper()
    wrong.pool("/more", {"cpu": {"reservation": 7}})
    with pytest.raises(ConfigError, match="would reserve 11 of its 10"):
        async with open_control(wrong, store=world.store):
            pass

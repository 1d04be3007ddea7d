"""What the views answer. The numbered scenarios restate the tests of Juju's own model cache."""

import attrs
import pytest
import trio

import cachewatch
from cachewatch import juju
from tests.support.hosts import settle, upstream
from tests.support.juju.views import CHARM, SHOP, application, at, branch, charm, machine, model, pushed, relation, unit


def names(entities):
    return [getattr(each, "id", None) or each.name for each in entities]


async def test_scenario_01_a_new_cache_has_no_models_and_an_empty_report():
    async with pushed() as prod:
        assert prod.controller.models() == prod.controller.summaries() == []
        assert prod.controller.report() == {}
        assert prod.controller.name == ""


@pytest.mark.parametrize(
    ("entity", "find"),
    [
        (application(), lambda shop: shop.application("web")),
        (unit(), lambda shop: shop.unit("web/0")),
        (machine(), lambda shop: shop.machine("0")),
        (charm(), lambda shop: shop.charm(CHARM)),
        (relation(), lambda shop: shop.relation("web:db db:server")),
        (branch(), lambda shop: shop.branch("try-1")),
        (model(life="dying"), lambda shop: shop.get()),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_scenario_02_an_entity_is_found_until_it_is_removed(entity, find):
    async with pushed(model()) as prod:
        shop = prod.shop
        await prod.push(entity)
        assert find(shop) == entity
        await prod.remove(entity)
        assert find(shop) is None


async def test_scenario_03_a_caller_cannot_alter_what_it_fetched():
    async with pushed(model(config={"a": [1]}), application(), unit(), charm(b=2)) as prod:
        shop = prod.shop
        for alter in (shop.config().clear, shop.config()["a"].clear, shop.unit_config("web/0").clear):
            with pytest.raises(TypeError):
                alter()
        shop.units().clear()
        assert (shop.config(), shop.unit_config("web/0"), shop.units()) == ({"a": [1]}, {"b": 2}, [unit()])


async def test_scenario_04_a_model_is_waited_for_until_the_timeout(autojump_clock, nursery):
    async def add_later():
        await trio.sleep(2)
        await prod.push(model("lab"))

    async with pushed(model()) as prod:
        assert (await prod.controller.wait_for_model(SHOP)).uuid == SHOP
        nursery.start_soon(add_later)
        assert (await prod.controller.wait_for_model("admin/lab")).uuid == "uuid-lab"
        assert trio.current_time() == 2
        with pytest.raises(cachewatch.WaitTimeout, match='there is no model "never"'):
            await prod.controller.wait_for_model("never")
        assert trio.current_time() == 7


async def test_scenario_16_a_machines_units_include_their_subordinates():
    ours = [unit("log/0", principal="web/0", machine_id=""), unit("web/0", machine_id="0")]
    others = [unit("web/1", machine_id="1"), unit("log/1", principal="web/1"), unit("web/2", machine_id="0/lxd/0")]
    async with pushed(model(), *ours, *others) as prod:
        assert prod.shop.units(machine="0") == ours
        assert names(prod.shop.units("log", machine="0")) == ["log/0"]


async def test_q7_a_subordinate_with_a_machine_id_is_listed_once():
    async with pushed(model(), unit(machine_id="0"), unit("log/0", principal="web/0", machine_id="0")) as prod:
        assert names(prod.shop.units(machine="0")) == ["log/0", "web/0"]


async def test_scenario_17_an_unset_application_status_is_derived_from_units():
    async with pushed(model(), application(status=juju.Status("unset", since=at(1)))) as prod:
        assert prod.shop.application_status("web") == juju.Status("unknown", since=at(1))
        await prod.push(unit("web/0"), unit("web/2", "waiting: for db"), unit("db/0", "error"))
        assert prod.shop.application_status("web") == juju.Status("waiting", "for db")
        await prod.push(unit("web/10", "waiting: first by name"))
        assert prod.shop.application_status("web").message == "first by name"
        await prod.push(application(status="active: said by the leader"))
        assert prod.shop.application_status("web").message == "said by the leader"


async def test_the_most_severe_unit_status_wins():
    async with pushed(model(), application()) as prod:
        order = ["novel", "unknown", "terminated", "active", "waiting", "maintenance", "blocked", "error"]
        for number, status in enumerate(order):
            await prod.push(unit(f"web/{number}", status))
            assert prod.shop.application_status("web").current == status


@pytest.mark.parametrize(
    ("workload", "container", "shown"),
    [
        ("active", None, "active"),
        ("active", "running", "active"),
        ("active", "waiting", "waiting"),
        ("active", "error", "error"),
        ("active", "", "waiting"),
        ("blocked", "error", "error"),
        ("blocked", "terminated", "terminated"),
    ],
)
async def test_a_display_status_blends_in_the_pods(workload, container, shown):
    pod = None if container is None else juju.Status(container)
    web = application(status=workload, pod_spec={"containers": []}, operator_status=juju.Status("allocating"))
    async with pushed(model(), web, unit(status=workload, container_status=pod)) as prod:
        assert prod.shop.display_status("web/0").current == shown
        assert prod.shop.display_status("web").current == "allocating"


async def test_scenario_18_unit_config_is_application_config_over_charm_defaults():
    async with pushed(model(), charm(a=1, b=2), application(config={"a": 5, "c": 6}), unit()) as prod:
        assert prod.shop.unit_config("web/0") == {"a": 5, "b": 2, "c": 6}
        await prod.push(application())
        assert prod.shop.unit_config("web/0") == {"a": 1, "b": 2}


async def test_scenario_19_a_branch_changes_the_config_of_its_units_only():
    web = application(config={"a": 5, "c": 6})
    async with pushed(model(), charm(a=1, b=2), web, unit(), unit("web/1"), branch(a=None, c=7, d=8)) as prod:
        assert prod.shop.unit_config("web/0") == {"a": 1, "b": 2, "c": 7, "d": 8}
        assert prod.shop.unit_config("web/1") == {"a": 5, "b": 2, "c": 6}


@pytest.mark.parametrize(
    ("entities", "cause"),
    [
        ([unit(charm_url=""), application(), charm()], "has no charm yet"),
        ([unit(), charm()], "application of unit web/0 is not in the cache"),
        ([unit(charm_url="ch:web-0"), application(), charm()], "charm ch:web-0 of unit web/0 is not in the cache"),
    ],
)
async def test_unit_config_that_cannot_be_worked_out_says_why(entities, cause):
    async with pushed(model(), *entities) as prod:
        with pytest.raises(juju.ConfigUnavailable, match=cause):
            prod.shop.unit_config("web/0")


async def test_scenario_31_the_controllers_name_follows_its_config():
    async with pushed(model(), controller_config={"controller-name": "first"}) as prod:
        assert prod.controller.name == prod.shop.summary().controller == "first"
        await prod.source.set_controller_config({"controller-name": "second"})
        assert prod.controller.name == prod.controller.get().config["controller-name"] == "second"


async def test_q2_a_relation_keeps_its_key_and_endpoints():
    ends = [{"application-name": name, "relation": {"name": "db"}} for name in ("web", "mysql")]
    delta = ["relation", "change", {"model-uuid": SHOP, "key": "web:db mysql:db", "id": 3, "endpoints": ends}]
    async with pushed(model(), delta, relation("a:x", "b:x")) as prod:
        [found] = prod.shop.relations("mysql")
        assert (found.key, [end.application_name for end in found.endpoints]) == ("web:db mysql:db", ["web", "mysql"])
        assert prod.controller.report()[SHOP]["relations"][found.key]["endpoints"] == ["web:db", "mysql:db"]


async def test_q4_children_make_no_placeholder_model():
    async with pushed(unit()) as prod:
        assert (prod.controller.models(), prod.controller.summaries(), prod.controller.model(SHOP)) == ([], [], None)
        await prod.source.snapshot([])
        assert prod.cache.list(juju.Unit) == []
        await prod.push(unit(), model())
        assert prod.shop.units() == [unit()]
        await prod.remove(model())
        await prod.push(unit())
        assert prod.controller.models() == prod.cache.list(juju.Unit) == []


async def test_lists_follow_changes_and_are_sorted_as_text():
    machines = [machine(id) for id in ("1", "1/lxd/0", "1/lxd/0/kvm/0", "10", "10/lxd/0")]
    async with pushed(model(), unit("web/2"), unit("web/10"), unit("db/0"), *machines) as prod:
        shop = prod.shop
        assert names(shop.units("web")) == ["web/10", "web/2"]
        assert names(shop.containers("1")) == ["1/lxd/0", "1/lxd/0/kvm/0"]
        assert shop.machines() == machines
        await prod.remove(unit("web/2"), machines[2])
        assert (names(shop.units("web")), names(shop.containers("1"))) == (["web/10"], ["1/lxd/0"])


async def test_annotations_are_joined_by_tag():
    tags = [f"model-{SHOP}", "application-web", "unit-web-0", "machine-0-lxd-1"]
    notes = [juju.Annotation(model_uuid=SHOP, tag=tag, annotations={"on": tag}) for tag in tags]
    async with pushed(model(), *notes) as prod:
        found = [prod.shop.annotations(each) for each in (None, application(), unit(), machine("0/lxd/1"), machine())]
        assert found == [*({"on": tag} for tag in tags), {}]


async def test_views_flag_stale_data_or_refuse_it():
    source = juju.PushSource("prod")
    async with cachewatch.open_cache(source) as cache:
        controller = juju.ControllerView(cache)
        for read in (controller.models, controller.summaries, controller.report, lambda: controller.model("shop")):
            with pytest.raises(cachewatch.NotReady):
                read()
        await source.snapshot([model(), unit()])
        shop, strict = controller.model("shop"), juju.ControllerView(cache, fresh=True)
        strict_shop = strict.model("shop")

        def flags():
            answers = (controller.models(), controller.summaries(), controller.report(), shop.units(), shop.summary())
            return {each.stale for each in (shop, *answers)}

        assert flags() == {False}
        await source.fail("lost")
        assert flags() == {True}
        for read in (strict.models, strict.summaries, strict.report, strict_shop.config, strict_shop.units):
            with pytest.raises(cachewatch.Stale):
                read()


async def test_a_name_is_ambiguous_even_where_it_is_also_one_models_scope():
    saved, live = juju.PushSource("saved"), juju.PushSource("live")
    async with cachewatch.open_cache(saved, live) as cache:
        await saved.snapshot([["model", "change", {"model-uuid": "shop", "name": "shop"}]])
        await live.snapshot([model()])
        with pytest.raises(cachewatch.BadQuery, match=r"ambiguous.*live:.*saved:shop"):
            cache.list(juju.Model, scope="shop")
        assert [each.model_uuid for each in cache.list(juju.Model, scope="saved:shop")] == ["shop"]


@pytest.mark.parametrize(
    ("where", "problem"),
    [
        ("workload_status=error", "whole Status; add one of its fields: current"),
        ("leader=True", "expected true, false"),
    ],
)
async def test_a_clause_that_can_never_hold_does_not_pass_for_gone(where, problem):
    async with cachewatch.open_cache(source := juju.PushSource("prod")) as cache:
        await source.snapshot([model()])
        with pytest.raises(cachewatch.BadQuery, match=problem):
            await cache.wait_for(cachewatch.gone(juju.Unit, where=where))
        assert await cache.wait_for(cachewatch.gone("application", where=["operator_status=null", "exposed=true"]))


async def test_one_model_in_two_sources_is_ambiguous_but_reported_twice():
    old, new = juju.PushSource("old"), juju.PushSource("new")
    async with cachewatch.open_cache(old, new) as cache:
        for source in (old, new):
            await source.snapshot([model()])
        controller = juju.ControllerView(cache)
        for name in ("shop", SHOP):
            with pytest.raises(cachewatch.BadQuery, match=r"ambiguous.*new:.*old:"):
                controller.model(name)
        assert controller.model("old:shop").source == juju.ControllerView(cache, "old").model(SHOP).source == "old"
        assert list(controller.report()) == [SHOP, f"old:{SHOP}"]


async def test_a_question_about_an_absent_entity_suggests_the_nearest():
    async with pushed(model(), application("mysql")) as prod:
        with pytest.raises(cachewatch.BadQuery, match='no application "mysq" in admin/shop; did you mean "mysql"'):
            prod.shop.config("mysq")


async def test_a_cache_without_juju_has_no_models():
    async with cachewatch.open_cache(upstream()) as cache:
        await settle()
        assert juju.ControllerView(cache).summaries() == []


async def test_the_report_has_jujus_keys_and_no_secrets():
    constraints = juju.Constraints(cores=2, mem=4096, tags=("a", "b"), allocate_public_ip=False)
    web = application(config={"password": "hunter2", "port": 80}, constraints=constraints)
    host = machine(hardware_characteristics=juju.Hardware(arch="arm64", cpu_cores=4), addresses=(juju.Address("::1"),))
    async with pushed(model(), web, unit(), host, charm(password="default"), branch(), reveal=["port"]) as prod:
        entry = prod.controller.report()[SHOP]
        assert (entry["name"], entry["life"], entry["branch-count"]) == ("admin/shop", "alive", 1)
        assert entry["applications"]["web"]["config"] == {"password": "<redacted>", "port": 80}
        assert entry["applications"]["web"]["constraints"] == "cores=2 mem=4096M tags=a,b allocate-public-ip=false"
        assert entry["machines"]["0"]["hw-characteristics"] == "arch=arm64 cores=4"
        assert entry["machines"]["0"]["addresses"] == ["::1"]
        assert (entry["units"]["web/0"]["charm-url"], entry["charms"]) == (CHARM, {CHARM: {}})
        assert prod.shop.config("web") == attrs.asdict(web)["config"]


async def test_the_report_writes_hardware_as_status_does():
    hardware = juju.Hardware(mem=512, availability_zone="rack 1", tags=("ssd", "a,b"))
    async with pushed(model(), machine(hardware_characteristics=hardware)) as prod:
        reported = prod.controller.report()[SHOP]["machines"]["0"]["hw-characteristics"]
        printed = prod.shop.juju_status(allow_stale=True)["machines"]["0"]["hardware"]
    assert reported == printed == 'mem=512M tags=ssd,"a,b" availability-zone="rack 1"'

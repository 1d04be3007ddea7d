"""The small, restless fleet behind `cachewatch serve --demo`."""

import contextlib
from collections.abc import AsyncIterator

import trio

from cachewatch.pipeline import open_background

from ._controller import FakeJuju
from ._fleet import keep_changing
from ._model import FakeModel

FIRST_FAILURE = 5
FAILURE_LASTS = 60
HEALTH_LASTS = 30


@contextlib.asynccontextmanager
async def open_demo(version: str = "3.6") -> AsyncIterator[FakeJuju]:
    """Run a controller whose `shop` model has a unit, `checkout/1`, that fails a hook and recovers, over and over."""
    async with FakeJuju(version, name="demo") as juju, run_demo(juju):
        yield juju


@contextlib.asynccontextmanager
async def run_demo(juju: FakeJuju) -> AsyncIterator[None]:
    shop = _add_shop(juju)
    analytics = _add_analytics(juju)
    _add_observability(juju)
    async with open_background() as nursery:
        nursery.start_soon(_fail_and_recover, shop, "checkout/1")
        nursery.start_soon(_scale_up_and_down, analytics, "spark")
        nursery.start_soon(keep_changing, juju, 0.5)
        yield


def _deploy(
    model: FakeModel, name: str, units: int, channel: str, version: str, port: str, message: str = "", charm: str = ""
) -> None:
    model.add_application(
        name,
        charm=f"ch:amd64/{charm or name}-{11 * len(name)}",
        channel=channel,
        workload_version=version,
        exposed=port == "443/tcp",
        defaults={"log-level": "info", "workers": 4},
        config={"workers": 2 * units},
    )
    for _ in range(units):
        model.add_unit(name, message=message, ports=[port])


def _add_shop(juju: FakeJuju) -> FakeModel:
    shop = juju.add_model("shop")
    _deploy(shop, "haproxy", 1, "2.8/stable", "2.8.5", "443/tcp", "Unit is ready")
    _deploy(shop, "storefront", 3, "latest/stable", "5.2.0", "8080/tcp", "Serving")
    _deploy(shop, "checkout", 2, "latest/stable", "1.14.3", "8080/tcp", "Taking orders")
    _deploy(shop, "mysql", 3, "8.0/stable", "8.0.41", "3306/tcp")
    shop.set_status("mysql/0", "active", "Primary")
    shop.add_application("telegraf", subordinate=True, workload_version="1.21.4")
    for unit in ("mysql/0", "mysql/1", "mysql/2"):
        shop.add_unit("telegraf", principal=unit, message=f"Monitoring {unit}", ports=["9103/tcp"])
    shop.add_relation("haproxy:reverseproxy", "storefront:website", interface="http")
    shop.add_relation("storefront:orders", "checkout:api", interface="http")
    shop.add_relation("checkout:database", "mysql:database", interface="mysql_client")
    shop.add_relation("mysql:database-peers", interface="mysql_peers")
    shop.add_relation("telegraf:juju-info", "mysql:juju-info")
    shop.add("annotation", "application-checkout", annotations={"team": "payments"})
    shop.add("remote-application", "prometheus", offer_url="admin/observability.prometheus")
    shop.add("block", "0", message="in production", tag=f"model-{shop.uuid}")
    return shop


def _add_analytics(juju: FakeJuju) -> FakeModel:
    model = juju.add_model("analytics")
    _deploy(model, "kafka", 3, "3/stable", "3.6.1", "9092/tcp")
    _deploy(model, "zookeeper", 1, "3/stable", "3.8.4", "2181/tcp")
    _deploy(model, "spark", 2, "3.4/stable", "3.4.2", "7077/tcp", "Ready")
    model.add_relation("kafka:zookeeper", "zookeeper:zookeeper")
    model.add_relation("spark:events", "kafka:kafka-client", interface="kafka_client")
    return model


def _add_observability(juju: FakeJuju) -> None:
    model = juju.add_model("observability", type="caas")
    _deploy(model, "prometheus", 1, "2/stable", "2.53.3", "9090/tcp", charm="prometheus-k8s")
    _deploy(model, "grafana", 1, "2/stable", "9.5.21", "3000/tcp", charm="grafana-k8s")
    _deploy(model, "loki", 1, "2/stable", "2.9.15", "3100/tcp", charm="loki-k8s")
    model.set_status("loki/0", "blocked", "Missing relation: object storage")
    model.add_relation("grafana:grafana-source", "prometheus:grafana-source", interface="grafana_datasource")
    counts = {"total_connected_count": 1, "active_connected_count": 1}
    model.add("offer", "prometheus", application_name="prometheus", charm_name="prometheus-k8s", **counts)


async def _fail_and_recover(model: FakeModel, unit: str) -> None:
    await trio.sleep(FIRST_FAILURE)
    while True:
        model.fail_hook(unit, "database-relation-changed")
        await trio.sleep(FAILURE_LASTS)
        model.set_status(unit, "active", "Taking orders")
        await trio.sleep(HEALTH_LASTS)


async def _scale_up_and_down(model: FakeModel, application: str) -> None:
    while True:
        await trio.sleep(12)
        unit = model.add_unit(application, status="waiting", message="waiting for machine", agent="allocating")
        await trio.sleep(4)
        model.set_agent_status(unit, "executing", "running install hook")
        model.set_status(unit, "maintenance", "installing charm software")
        await trio.sleep(4)
        model.set_agent_status(unit, "idle")
        model.set_status(unit, "active", "Ready")
        await trio.sleep(25)
        machine = model.get("unit", unit)["machine-id"]
        model.update("unit", unit, life="dying")
        await trio.sleep(2)
        model.remove("unit", unit)
        model.remove("machine", machine)

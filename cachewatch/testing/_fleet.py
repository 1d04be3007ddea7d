"""Seeded fleets that look like production ones, and the small, restless one behind `cachewatch serve --demo`."""

import contextlib
import itertools
import random
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import trio

from cachewatch.juju.protocol import Json
from cachewatch.tasks import open_background

from ._controller import FakeJuju
from ._model import FakeModel
from ._state import timestamp, wire_status

_Prelude = Callable[[FakeJuju], Awaitable[object]]


class _Charm(NamedTuple):
    name: str
    channel: str
    version: str
    ports: tuple[str, ...]
    # `{}` stands for a small number.
    messages: tuple[str, ...]


_CHARMS = (
    _Charm("postgresql", "14/stable", "14.15", ("5432/tcp",), ("", "", "Primary")),
    _Charm("haproxy", "2.8/stable", "2.8.5", ("80/tcp", "443/tcp"), ("", "Unit is ready")),
    _Charm("kafka", "3/stable", "3.6.1", ("9092-9094/tcp",), ("",)),
    _Charm("ceph-osd", "quincy/stable", "17.2.7", (), ("Unit is ready ({} OSD)",)),
    _Charm("nova-compute", "yoga/stable", "25.2.1", (), ("Unit is ready",)),
    _Charm("etcd", "1.31/stable", "3.4.22", ("2379/tcp",), ("Healthy with {} known peers",)),
    _Charm("vault", "1.8/stable", "1.8.8", ("8200/tcp",), ("Unit is ready (active: false, mlock: enabled)",)),
    _Charm("rabbitmq-server", "3.9/stable", "3.9.27", ("5672/tcp", "15672/tcp"), ("Unit is ready and clustered",)),
)
_SUBORDINATES = (
    _Charm("telegraf", "latest/stable", "1.21.4", ("9103/tcp",), ("Monitoring {principal}",)),
    _Charm("ntp", "latest/stable", "4.2", ("123/udp",), ("chrony: Ready",)),
    _Charm("nrpe", "latest/stable", "", ("icmp", "5666/tcp"), ("Ready",)),
)
_TROUBLES = (
    ("blocked", "Missing relation: certificates"),
    ("blocked", "Services not running that should be: {}"),
    ("waiting", "Waiting for peers"),
    ("maintenance", "Installing packages"),
    ("error", 'hook failed: "config-changed"'),
)
_HOOKS = ("update-status", "config-changed", "leader-settings-changed", "cluster-relation-changed")
_TEAMS = ("billing", "search", "identity", "analytics", "storage", "edge", "ci", "mail")
_STAGES = ("prod", "staging", "dev")
_EPOCH = datetime(2025, 6, 1, tzinfo=UTC)
# The demo's failing unit, in seconds.
FIRST_FAILURE, FAILURE_LASTS, HEALTH_LASTS = 5, 60, 30


def generate_fleet(
    juju: FakeJuju, *, models: int = 1, units: int = 100, units_per_application: int = 20, seed: int = 0
) -> list[FakeModel]:
    """Add `models` models with exactly `units` units among them, and entities of every other kind. Return the models.

    As in large deployments, most units are subordinates: a machine has one principal and up to three of them. About 3%
    of units are in trouble. The same `seed` gives the same fleet.
    """
    if models < 1 or units < 0 or units_per_application < 1:
        raise ValueError("models and units_per_application must be at least 1, and units at least 0")
    rng = random.Random(seed)
    taken = {model.name for model in juju.models}
    names = (name for name in _model_names() if name not in taken)
    added = [juju.add_model(next(names)) for _ in range(models)]
    for index, model in enumerate(added):
        share = units // models + (index < units % models)
        _Builder(model, juju.version, rng).build(share, units_per_application)
    return added


def _model_names() -> Iterator[str]:
    for number in itertools.count(1):
        for stage, team in itertools.product(_STAGES, _TEAMS):
            yield f"{team}-{stage}" + (f"-{number}" if number > 1 else "")


class _Builder:
    def __init__(self, model: FakeModel, version: str, rng: random.Random) -> None:
        self.model, self.version, self.rng = model, version, rng
        self.hosts = 0
        self.base = rng.choice(("ubuntu@20.04", "ubuntu@22.04", "ubuntu@22.04", "ubuntu@24.04"))

    def build(self, units: int, per_application: int) -> None:
        previous = ""
        for index in itertools.count():
            if units <= 0:
                break
            charm = _CHARMS[index % len(_CHARMS)]
            name = charm.name + (f"-z{index // len(_CHARMS)}" if index >= len(_CHARMS) else "")
            self.application(name, charm, subordinate=False)
            self.model.add_relation(f"{name}:cluster", interface=f"{charm.name}-peers")
            if previous:
                self.model.add_relation(f"{name}:backend", f"{previous}:service", interface="http")
            previous = name
            count = min(per_application, max(1, units // (1 + len(_SUBORDINATES))))
            principals = [self.unit(name, charm, machine=self.machine()) for _ in range(count)]
            units -= count
            for helper in _SUBORDINATES:
                if hosts := principals[:units]:
                    self.subordinate(name, helper, hosts)
                    units -= len(hosts)
        if previous:
            self.extras(_CHARMS[0].name)
        # A model's own record changes late, so its children come first in a snapshot.
        self.model.update("model", self.model.uuid, status=self.status("available"))

    def application(self, name: str, charm: _Charm, *, subordinate: bool) -> None:
        self.model.add_application(
            name,
            charm=f"ch:amd64/{charm.name}-{100 + 37 * len(charm.name)}",
            channel=charm.channel,
            base=self.base,
            defaults={"log-level": "info", "workers": 4, "debug": False, "admin-password": None},
            config={"workers": self.rng.randrange(2, 33), "admin-password": f"{self.rng.getrandbits(64):016x}"},
            constraints={} if subordinate else {"arch": "amd64", "mem": self.rng.choice((4096, 8192, 16384))},
            exposed="443/tcp" in charm.ports,
            subordinate=subordinate,
            workload_version=charm.version,
        )

    def subordinate(self, principal: str, charm: _Charm, hosts: list[str]) -> None:
        name = f"{principal}-{charm.name}"
        self.application(name, charm, subordinate=True)
        self.model.add_relation(f"{name}:juju-info", f"{principal}:juju-info")
        for host in hosts:
            self.unit(name, charm, principal=host)

    def machine(self) -> str:
        rng, hosts = self.rng, self.hosts
        host = str(rng.randrange(hosts)) if hosts and rng.random() < 0.3 else None
        self.hosts += host is None
        hardware = {
            "arch": "amd64",
            "mem": rng.choice((8192, 32768, 131072)),
            "cpu-cores": rng.choice((4, 16, 64)),
            "availability-zone": f"zone-{rng.randrange(1, 4)}",
        }
        return self.model.add_machine(
            host=host,
            base=self.base,
            agent_status=self.status("started", version=self.version),
            instance_status=self.status("running", "Container started" if host else "Deployed"),
            hardware_characteristics=hardware,
            **({} if host else {"instance_id": f"i-{rng.getrandbits(68):017x}"}),
        )

    def unit(self, application: str, charm: _Charm, *, machine: str | None = None, principal: str = "") -> str:
        rng = self.rng
        if rng.random() < 0.03:
            current, message = rng.choice(_TROUBLES)
            message = message.format(charm.name)
        else:
            current, message = "active", rng.choice(charm.messages).format(rng.randrange(3, 13), principal=principal)
        workload = self.status(current, message) | ({"data": {"hook": "config-changed"}} if current == "error" else {})
        busy = current != "error" and rng.random() < 0.02
        agent = ("executing", f"running {rng.choice(_HOOKS)} hook") if busy else ("idle", "")
        return self.model.add_unit(
            application,
            machine=machine,
            principal=principal,
            ports=charm.ports,
            workload_status=workload,
            agent_status=self.status(*agent, version=self.version),
        )

    def extras(self, application: str) -> None:
        model, rng, unit = self.model, self.rng, f"{application}/0"
        model.add("annotation", f"application-{application}", annotations={"gui-x": str(rng.randrange(900))})
        model.add("annotation", f"model-{model.uuid}", annotations={"team": model.name.partition("-")[0]})
        times = dict(zip(("enqueued", "started", "completed"), sorted(self.moment() for _ in range(3)), strict=True))
        model.add("action", "1", receiver=unit, name="create-backup", status="completed", **times)
        model.add("block", "0", message="in production", tag=f"model-{model.uuid}")
        model.add(
            "branch",
            "1",
            name="canary",
            created=int(_EPOCH.timestamp()),
            assigned_units={application: [unit]},
            charm_config={application: [{"type": 0, "key": "log-level", "new": "debug"}]},
        )
        model.add(
            "offer",
            "database",
            offer_uuid=str(uuid.UUID(int=rng.getrandbits(128), version=4)),
            application_name=application,
            charm_name=application,
            total_connected_count=1,
            active_connected_count=1,
        )
        model.add("remote-application", "loki", offer_url="admin/observability.loki", status=self.status("active"))

    def moment(self) -> str:
        moment = _EPOCH - timedelta(seconds=self.rng.random() * 90 * 86400)
        return timestamp(moment, self.rng.randrange(1000))

    def status(self, current: str, message: str = "", version: str = "") -> Json:
        return wire_status(current, message, self.moment(), version)


async def keep_changing(juju: FakeJuju, rate: float, seed: int = 0) -> None:
    """Have random units start and finish hooks, about `rate` changes a second, for ever."""
    rng = random.Random(seed)
    units = [(model, name) for model in juju.models for name in model.names("unit")]
    running: list[tuple[FakeModel, str]] = []
    start, made = trio.current_time(), 0
    while units:
        await trio.sleep(max(1 / rate, 0.01))
        due = int((trio.current_time() - start) * rate)
        # After a pause (a large snapshot, say) carry on at the same rate instead of catching up.
        for _ in range(min(due - made, int(rate) + 1)):
            finishing = len(running) > len(units) // 50
            model, name = running.pop(0) if finishing else rng.choice(units)
            with contextlib.suppress(KeyError, ValueError):  # the unit or its model has been removed
                if finishing:
                    model.set_agent_status(name, "idle")
                elif model.get("unit", name)["workload-status"]["current"] != "error":
                    model.set_agent_status(name, "executing", f"running {rng.choice(_HOOKS)} hook")
                    running.append((model, name))
        made = due


@contextlib.asynccontextmanager
async def open_demo(
    version: str = "3.6", *, clock: Callable[[], datetime] | None = None, prelude: _Prelude | None = None
) -> AsyncIterator[FakeJuju]:
    """Run the controller of `cachewatch serve --demo`, with the models `shop`, `analytics` and `observability`.

    The unit `checkout/1` of `shop` fails a hook after 5 seconds, recovers a minute later and fails again 30 seconds
    after that, over and over.

    Args:
        version: The release of Juju that it stands for.
        clock: Gives the time for its timestamps.
        prelude: Is awaited with the controller once the models are there, before anything changes by itself.
    """
    async with FakeJuju(version, name="demo", clock=clock) as juju, run_demo(juju, prelude):
        yield juju


@contextlib.asynccontextmanager
async def run_demo(juju: FakeJuju, prelude: _Prelude | None = None) -> AsyncIterator[None]:
    shop = _add_shop(juju)
    analytics = _add_analytics(juju)
    _add_observability(juju)
    if prelude is not None:
        await prelude(juju)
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

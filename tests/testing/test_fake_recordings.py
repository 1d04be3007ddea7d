"""The fake against what real controllers answered, so that it can't drift from them."""

import contextlib
import json
import re
from types import SimpleNamespace

import pytest

from cachewatch.testing import FakeJuju
from cachewatch.testing._juju_command import StatusFormatter
from tests.support.data import capture
from tests.support.juju.rpc import raw_client

pytestmark = pytest.mark.parametrize("version", ["2.9.52", "3.6.26", "4.0.14"])

# Times, what the recording's cloud and missing agents decided, and what the fake says that it doesn't know.
UNLIKE = {"since", "timestamp", "controller-timestamp", "version", "hardware", "endpoint-bindings", "constraints"}
UNLIKE |= {"hostname", "instance-id", "dns-name", "ip-addresses", "public-address", "cloud", "cloud-tag", "region"}
UNLIKE_IN_DELTAS = {"model-uuid", "controller-uuid", "offer-uuid", "cloud-region", "private-address", "addresses"}
UNLIKE_IN_DELTAS |= {"hardware-characteristics", "supported-containers", "supported-containers-known"}
CHARMS = {"db": "mysql-151", "web": "wordpress-20", "logs": "filebeat-7", "front": "nginx-k8s-33"}


def recorded(version, name):
    return [json.loads(line) for line in capture(f"controllers/{version}/{name}.jsonl").read_text().splitlines()]


def facts(value, ignored, path=""):
    """Each leaf by its path. Relations come in any order, and Go sends an empty map as null or as {}."""
    if path.endswith(".relations") and isinstance(value, list):
        value = {relation["key"]: relation for relation in value}
    if not isinstance(value, dict):
        return {} if value is None and path.endswith(".data") else {path: value}
    parts = [facts(inner, ignored, f"{path}.{key}") for key, inner in value.items() if key not in ignored]
    return {key: leaf for part in parts for key, leaf in part.items()}


def deploy(model, name, units, version, **options):
    url = f"ch:amd64/{'' if version >= '4' else 'jammy/'}{CHARMS[name]}"
    defaults = {"title": "hello", "workers": 2}
    model.add_application(name, charm=url, channel="8.0/stable", defaults=defaults, **options)
    message = "installing agent" if model.type == "caas" else "waiting for machine"
    for _ in range(units):
        address = {"private_address": ""} if model.type == "caas" else {}
        model.add_unit(name, status="waiting", message=message, agent="allocating", **address)


def start(shop, pods, version):
    for key in (
        shop.add_relation("web:db", "db:db", interface="mysql"),
        shop.add_relation("logs:host", "web:juju-info", interface="juju-info"),
    ):
        shop.set_relation_status(key, "joining" if version >= "4" else "joined")
    for principal in "web/0", "web/1":
        shop.add_unit("logs", principal=principal, charm_url="")
    for model in shop, pods:
        for unit in model.names("unit"):
            model.set_agent_status(unit, "idle"), model.set_status(unit, "active", "ready")
    for leader in "db/0", "web/1", "logs/0":
        shop.set_leader(leader)
    shop.set_workload_version("db", "8.0.36")
    if version < "4":
        span = {"from-port": 80, "to-port": 80, "protocol": "tcp"}
        shop.update("unit", "web/0", ports=[{"protocol": "tcp", "number": 80}], port_ranges=[span])
    pods.set_operator_status("front", "active")
    for number in 0, 1:
        pods.set_pod_status(f"front/{number}", "running", address=f"10.1.0.1{number}", ports=["80/TCP"])


def history(shop, pods, version):
    """Yields after each of the recording's steps."""
    deploy(shop, "db", 2, version), deploy(shop, "web", 2, version), deploy(shop, "logs", 0, version, subordinate=True)
    deploy(pods, "front", 2, version)
    yield
    yield start(shop, pods, version)
    yield shop.set_status("db/0", "active", "Primary"), shop.set_status("db/1", "active", "Replica")
    yield shop.set_status("db/0", "waiting", "for peers"), shop.set_status("db/1", "maintenance", "backing up")
    shop.set_status("db/0", "active", "ready"), shop.set_status("db/1", "active", "ready")
    shop.fail_hook("logs/0", "host-relation-changed")
    failed = shop.get("unit", "logs/0")["workload-status"]
    failed["data"] |= {"relation-id": 1, "remote-unit": "web/0"}
    yield shop.update("unit", "logs/0", workload_status=failed)
    shop.set_status("logs/0", "active", "ready"), shop.set_status("db/1", "blocked", "needs storage")
    yield shop.set_lost("db/1"), shop.set_lost("1")
    shop.set_lost("db/1", False), shop.set_lost("1", False), shop.set_status("db/1", "active", "ready")
    yield shop.set_agent_status("web/0", "failed", "resolver loop error")
    yield shop.set_agent_status("web/0", "idle"), shop.set_status("web", "blocked", "needs a certificate")
    shop.set_status("web", "active", "serving"), shop.update("application", "db", constraints={"mem": 8192})
    yield shop.update("application", "web", config={"title": "Shop"}, exposed=True)
    yield pods.set_pod_status("front/1", "blocked", "0/1 nodes are available: 1 Insufficient memory.")
    yield pods.set_pod_status("front/1", "error", "crash loop backoff")
    yield pods.set_pod_status("front/1", "running"), pods.set_operator_status("front", "waiting")
    yield pods.set_operator_status("front", "error", "cannot pull image")
    pods.set_operator_status("front", "active"), shop.remove("unit", "db/1"), shop.update("machine", "1", life="dying")
    yield shop.add("offer", "db", application_name="db", charm_name="mysql")


def apply(entities, deltas):
    for kind, verb, entity in deltas:
        name = next(entity[key] for key in ("name", "key", "id", "offer-name", "charm-url") if key in entity)
        entities[f"{kind} {name}"] = entity | {"config": None} if kind == "model" else entity
        if verb == "remove":
            del entities[f"{kind} {name}"]


def assert_alike(ours, theirs, step, ignored=UNLIKE):
    """Some answer of ours must match, since ties fall at random."""
    # The fake elects a leader at once. The recorded 2.9 gave its Kubernetes charm no real base.
    ignored = ignored | ({"leader"} if step["what"].startswith("Everything is deployed") else set())

    def kept(value):
        found = facts(value, ignored)
        return {key: leaf for key, leaf in found.items() if not re.search(r"front(/\d)?\.(base|series|os)", key)}

    candidates = [kept(each) for each in ours]
    expected = kept(theirs)
    assert expected == (expected if expected in candidates else candidates[0]), step["what"]


async def test_the_recorded_history_gives_the_recorded_deltas_and_status(version):
    steps = recorded(version, "history")
    async with FakeJuju(version) as fake, contextlib.AsyncExitStack() as stack:
        shop, pods = fake.add_model("test" if version >= "4" else "shop"), fake.add_model("pods", type="caas")
        clients = {model.name: await stack.enter_async_context(raw_client(fake, model)) for model in (shop, pods)}
        watcher, ours, theirs = await stack.enter_async_context(raw_client(fake)), {}, {}
        if version < "4":
            await watcher.watch()
        for step, _ in zip(steps, history(shop, pods, version), strict=False):
            for name, expected in step["fullstatus"].items():
                answers = [await clients[name.partition("/")[2]].call("Client.FullStatus") for _ in range(8)]
                assert_alike(answers, expected, step)
                printed = [StatusFormatter(answer, utc=True).format("lab") for answer in answers]
                assert_alike(printed, step["status"][name], step)
            if version < "4":
                apply(ours, await watcher.next())
                for reply in step["next"]:
                    apply(theirs, reply.get("response", reply)["deltas"])
                assert_alike([ours], theirs, step, UNLIKE | UNLIKE_IN_DELTAS)


def shape(reply):
    """The keys of a reply, down to those of its results."""
    response = reply["response"]
    (first, *_) = response.get("results") or response.get("Results") or [{}]
    keys = {*response, *first, *first.get("result", ())}
    unknown = {"endpoint-bindings", "default-series", "cloud-credential-tag", "cloud-credential-validity"}
    users = [(user["user"], user["access"], *user) for user in first.get("result", {}).get("users", ())]
    listed = [sorted(each["model"]) for each in response.get("user-models") or ()]
    return keys - unknown, first.get("error"), users, listed, reply.get("error"), reply.get("error-code")


async def test_the_recorded_requests_get_answers_of_the_recorded_shape(version):
    lines = recorded(version, "calls/read-only-user")
    uuid = lines[2]["reply"]["response"]["model-tag"].removeprefix("model-")
    async with FakeJuju(version, password="<removed>") as fake, contextlib.AsyncExitStack() as stack:
        fake.add_user("reader", "<removed>")
        shop = fake.add_model("shop", uuid=uuid)
        shop.grant("reader"), deploy(shop, "db", 1, version), deploy(shop, "web", 1, version)
        clients = {}
        for line in lines:
            if "revoked" in line.get("note", ""):
                shop.revoke("reader")
            elif "wrong password" in line.get("note", ""):
                fake.add_user("reader", "another")
            if "note" in line:
                continue
            request, expected = line["request"], line["reply"]
            if request["request"] == "Login":
                target = {"model not found": expected.get("error", "")[16:-1]}.get(expected.get("error-code"))
                on_model = "model-tag" in expected["response"] or expected.get("error") == "permission denied"
                target = target or (uuid if on_model else None)
                client = raw_client(fake, target and SimpleNamespace(uuid=target), login=False)
                client = await stack.enter_async_context(client)
            else:
                # The recording names no connection, but each numbers its requests in turn.
                client = clients.pop((request["type"] in ("Controller", "ModelManager"), request["request-id"]))
            await client.socket.send(json.dumps(request))
            reply = json.loads(await client.socket.recv())
            assert shape(reply) == shape(expected), request
            if "facades" in reply["response"]:
                assert all(each in expected["response"]["facades"] for each in reply["response"]["facades"])
                client.on_controller = "model-tag" not in reply["response"]
            if hasattr(client, "on_controller"):
                clients[client.on_controller, request["request-id"] + 1] = client

"""`cachewatch serve`, from its start to its end."""

import json
import signal
import socket
import subprocess

import pytest

from cachewatch.testing import FakeJuju
from tests.daemon.in_process import InProcessDaemon
from tests.support.daemon import Daemon
from tests.support.data import capture

KINDS = ("application", "unit", "machine", "relation", "annotation", "action")
# Counted by a script that shares no code with cachewatch: models, then each of KINDS.
CAPTURES = {
    "refresh-machine-2.9.22.jsonl": (1, 1, 3, 0, 0, 0, 0),
    "refresh-k8s-operator-2.9.22.jsonl": (1, 1, 1, 0, 0, 0, 0),
    "refresh-k8s-podspec-stateful-2.9.22.jsonl": (1, 1, 1, 0, 0, 0, 0),
    "refresh-k8s-podspec-stateless-2.9.22.jsonl": (1, 1, 4, 0, 0, 0, 0),
    "refresh-k8s-sidecar-2.9.22.jsonl": (1, 1, 1, 0, 0, 0, 0),
    "next-initial-gce-2018.json": (1, 2, 2, 2, 2, 2, 0),
    "fixture-action.jsonl": (1, 0, 0, 0, 0, 0, 1),
}


def application(name, **fields):
    return json.dumps(["application", "change", {"model-uuid": "m", "name": name, **fields}]) + "\n"


@pytest.fixture
def deltas(tmp_path):
    path = tmp_path / "deltas.jsonl"
    path.write_text(application("shop", config={"key": "s3cret"}))
    return path


@pytest.mark.parametrize("name", CAPTURES)
def test_each_capture_is_served_with_its_known_counts(name):
    with InProcessDaemon("--file", capture(f"deltas/{name}")) as daemon:
        daemon.wait_ready()
        pages = [daemon.entities(kind) for kind in KINDS]
        [source] = daemon.get("/v1/sources").json()["items"]
    models = {item["scope"] for page in pages for item in page["items"]}
    assert (len(models), *(page["total"] for page in pages)) == CAPTURES[name]
    assert source["feeds"][0]["undecodable"] == {}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_with_status_0_whatever_is_still_open(number):
    with Daemon("--file", "-", stdin=subprocess.PIPE) as daemon, daemon.process.stdin:
        host, _, port = daemon.url.removeprefix("http://").partition(":")
        with socket.create_connection((host, port)) as client:
            client.sendall(b"GET /liv")
            assert (daemon.get("/livez").status, daemon.get("/readyz").status) == (200, 503)
            assert daemon.stop(number) == 0
    assert "Traceback" not in daemon.log


def test_a_bad_line_is_reported_by_number_and_the_rest_is_served(deltas):
    deltas.write_text(application("a") + "{oops\n" + application("b"))
    with InProcessDaemon("--file", deltas) as daemon:
        daemon.wait_ready()
        daemon.wait_log("line 2")
        assert daemon.entities("application")["total"] == 2


def test_the_trace_level_logs_each_delta_redacted_as_json(deltas):
    with InProcessDaemon("--file", deltas, "--log-level", "trace", "--log-format", "json") as daemon:
        daemon.wait_ready()
        assert daemon.entities("application")["items"][0]["value"]["config"] == {"key": "<redacted>"}
    traced = [entry["message"] for entry in map(json.loads, daemon.lines) if entry["level"] == "trace"]
    assert any("shop" in message and "<redacted>" in message for message in traced)
    assert "s3cret" not in daemon.log


def test_the_demo_serves_a_fleet_that_changes():
    with Daemon("--demo") as daemon:
        daemon.wait_ready()
        first = daemon.entities("unit", scope="shop")
        assert first["items"][0]["scope_name"].endswith("/shop")
        daemon.wait_until(lambda: daemon.entities("unit")["revision"] != first["revision"])
        assert daemon.stop() == 0


@pytest.mark.parametrize(("wrong", "words"), [("password", "password"), ("ca", "certificate")])
async def test_a_wrong_password_or_ca_shows_in_the_log_and_the_probe(tmp_path, wrong, words):
    async with FakeJuju() as fake, FakeJuju() as other:
        (tmp_path / "ca.pem").write_text((other if wrong == "ca" else fake).ca_cert)
        config = tmp_path / "cachewatch.toml"
        config.write_text(
            f'[sources.prod]\ntype = "juju"\nendpoints = {json.dumps(list(fake.endpoints))}\n'
            'ca_cert_file = "ca.pem"\nuser = "admin"\npassword_env = "PASSWORD"\n'
        )
        password = "not-the-one" if wrong == "password" else fake.password
        async with Daemon(config, "--log-level", "trace", env={"PASSWORD": password}) as daemon:
            await daemon.aio.wait_log(f"prod.*{words}")
            await daemon.aio.wait_until(lambda: words in daemon.get("/readyz?verbose").text)
            assert (await daemon.aio.get("/readyz")).status == 503
    assert password not in daemon.log


async def test_a_controller_is_found_in_the_clients_files(tmp_path):
    async with FakeJuju() as fake:
        fake.add_model("shop").add_application("web", units=2)
        fake.write_client_files(tmp_path)
        async with InProcessDaemon("--juju", fake.name, env={"JUJU_DATA": str(tmp_path)}) as daemon:
            await daemon.aio.wait_ready()
            assert (await daemon.aio.entities("unit", scope=f"{fake.name}:admin/shop"))["total"] == 2

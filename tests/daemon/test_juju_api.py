"""`api_listen` and `cachewatch juju-data`."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
import yaml
from juju.controller import Controller

from cachewatch import ConfigError
from cachewatch.daemon import load_config
from tests.support.daemon import Daemon, free_ports, run_cli


def write(path, source, top=""):
    path.write_text(f'state_dir = "state"\n{top}\n[sources.prod]\n{source}\n')
    return path


def demo(address):
    return f'type = "demo"\napi_listen = {address!r}'


async def applications_by_model():
    controller, found = Controller(), {}
    await controller.connect("prod")
    try:
        for name in await controller.model_uuids():
            model = await controller.get_model(name)
            found[name] = set((await model.get_status()).applications)
            await model.disconnect()
    finally:
        await controller.disconnect()
    return found


def test_a_daemon_and_its_replica_serve_libjuju(tmp_path, monkeypatch):
    monkeypatch.setenv("JUJU_DATA", str(tmp_path / "juju"))
    (tmp_path / "token").write_text("secret\n")
    top = 'token_file = "token"'
    with Daemon(write(tmp_path / "a.toml", demo("127.0.0.1:0"), top), token="secret") as first:
        copied = f'[sources.up]\ntype = "upstream"\nurl = "{first.url}"\n{top}\napi_listen = "127.0.0.1:0"'
        (tmp_path / "b.toml").write_text(f'state_dir = "b"\n{top}\n{copied}')
        with Daemon(tmp_path / "b.toml", token="secret") as replica:
            for daemon in (first, replica):
                daemon.wait_ready()
                flags = "--server", daemon.url, "--token-file", tmp_path / "token"
                done = run_cli("juju-data", "prod", tmp_path / "juju", *flags)
                assert done.returncode == 0, done.stderr
                found = asyncio.run(applications_by_model())
                expected = {each["name"] for each in daemon.entities("application")["items"]}
                assert set().union(*found.values()) == expected != set()
                assert 'cachewatch_juju_api_calls_total{method="FullStatus",' in daemon.get("/metrics").text
            done = run_cli("juju-data", "prd", tmp_path / "juju", *flags)
            assert done.returncode != 0 and "prod" in done.stderr


def test_a_reload_moves_the_address_and_keeps_the_certificate(tmp_path):
    def written():
        assert run_cli("juju-data", "prod", tmp_path / "juju", "--server", daemon.url).returncode == 0
        return yaml.safe_load((tmp_path / "juju/controllers.yaml").read_text())["controllers"]["prod"]

    one, other = (f"127.0.0.1:{port}" for port in free_ports(2))
    config = write(tmp_path / "config.toml", demo(one))
    with Daemon(config) as daemon, socket.create_server(("127.0.0.1", 0)) as taken:
        before = written()
        write(config, demo(f"127.0.0.1:{taken.getsockname()[1]}"))
        assert "sources.prod.api_listen: cannot listen" in daemon.reload()
        assert written() == before
        write(config, demo(other))
        assert "no source changed" in daemon.reload()
        assert written() == before | {"api-endpoints": [other]}
        write(config, 'type = "demo"')
        daemon.reload()
        assert daemon.get("/v1/sources/prod/juju-api").status == 404


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (demo("0.0.0.0:17070"), "sources.prod.api_listen: .* is not a loopback address"),
        (demo("unix:/run/juju"), "sources.prod.api_listen: expected HOST:PORT"),
        (demo(17070), "sources.prod.api_listen: expected"),
        (demo("127.0.0.1:9470"), "already in use in this config"),
        ('type = "demo"\napi_listn = "127.0.0.1:1"', 'did you mean "?api_listen'),
        ('type = "kubernetes"\nresources = ["pods"]\napi_listen = "127.0.0.1:1"', "api_listen: unknown key"),
    ],
)
def test_a_bad_address_is_refused(tmp_path, source, problem):
    with pytest.raises(ConfigError, match=problem):
        load_config(write(tmp_path / "config.toml", source))


def test_check_names_the_address_of_each_source_that_a_replica_brings(tmp_path):
    source = 'type = "upstream"\nurl = "http://127.0.0.1:1"\napi_listen = {a = "[::1]:17070", b = "localhost:17071"}'
    printed = run_cli("check", write(tmp_path / "config.toml", source)).stdout.splitlines()
    assert printed[1:] == [
        "a is a read-only Juju controller on [::1]:17070",
        "b is a read-only Juju controller on localhost:17071",
    ]


def test_client_files_wait_for_a_daemon_that_is_starting(tmp_path):
    (port,) = free_ports(1)
    config = write(tmp_path / "a.toml", demo("127.0.0.1:0"))
    both = trustme.CA()
    (tmp_path / "both.pem").write_bytes(both.private_key_pem.bytes() + both.cert_pem.bytes())
    flags = "--server", f"127.0.0.1:{port}", "--ca-cert-file", tmp_path / "both.pem"
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(run_cli, "juju-data", "prod", tmp_path / "juju", *flags)
        with Daemon(config, listen=f"127.0.0.1:{port}"):
            assert (done := asking.result()).returncode == 0, done.stderr
    assert yaml.safe_load((tmp_path / "juju/models.yaml").read_text())["controllers"]["prod"]["models"]
    trusted = yaml.safe_load((tmp_path / "juju/controllers.yaml").read_text())["controllers"]["prod"]["ca-cert"]
    assert both.cert_pem.bytes().decode() in trusted and "KEY" not in trusted

"""Which daemon or upstream a command reads, and how it fails when it can't."""

import socket
from types import SimpleNamespace

import pytest
import trio
import trustme

from cachewatch import ConfigError, NotReady
from cachewatch.cli._client import DaemonClient, ServerFlags
from cachewatch.cli._origin import DaemonOrigin, SyncFailed
from tests.support.commands import Process, cli
from tests.support.daemon import Daemon
from tests.support.served import put, served
from tests.support.shop import open_shop


@pytest.fixture
def closed_port():
    """Bound, so that nothing else can take it, but not listening."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


async def test_the_default_daemon_is_used_if_it_listens():
    async with served([put("a")]) as it:
        assert (await cli("get", "item", "-o", "name", default_server=it.url)).stdout == "a\n"


@pytest.mark.parametrize("command", [("get", "item"), ("status",)])
async def test_a_command_that_only_asks_a_daemon_loads_no_more_than_it_needs(command):
    async with served([put("a")]) as it:
        with Process(*command, "--server", it.url, env={"PYTHONPROFILEIMPORTTIME": "1"}) as process:
            assert await process.end() == 0
    loaded = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    packages = {".".join(name.split(".")[: 2 if name.startswith("cachewatch.") else 1]) for name in loaded}
    assert "cachewatch.net" in packages
    ours = ("control", "juju", "kubernetes", "pipeline", "reading", "replication", "server", "store")
    others = ("anyio", "cel_expr_python", "h11", "httpcore2", "msgpack", "prometheus_client", "rich", "yaml")
    assert packages & {*(f"cachewatch.{name}" for name in ours), *others} == set()


async def test_without_a_daemon_the_current_controller_is_used_and_named(tmp_path, closed_port):
    async with open_shop(tmp_path) as it:
        result = await cli("get", "applications", "-m", "shop", "-o", "name", env=it.env, default_server=closed_port)
        named = await cli("status", env={**it.env, "CACHEWATCH_SERVER": closed_port}, code=4)
    assert result.stdout == "mysql\nweb\n"
    assert 'using Juju\'s current controller "prod"' in result.messages
    assert "connection refused" in named.messages


async def test_via_chooses_the_way_to_a_controller_and_needs_one(tmp_path):
    async with open_shop(tmp_path) as it:
        env = {**it.env, "PATH": str(tmp_path / "empty")}
        refused = await cli("get", "applications", "--juju", "prod", "--via", "cli", env=env, code=2)
        current = await cli("get", "applications", "-m", "shop", "-o", "name", "--via", "api", env=env)
        stray = await cli("get", "applications", "--demo", "--via", "cli", code=2)
    assert 'there is no command "juju"' in refused.messages
    assert current.stdout == "mysql\nweb\n"
    assert "it applies to --juju" in stray.messages


async def test_with_neither_it_says_how_to_get_one(closed_port):
    assert "serve --demo" in (await cli("status", default_server=closed_port, code=4)).messages


@pytest.mark.slow
async def test_a_wrong_password_ends_a_wait_long_before_its_timeout(tmp_path):
    async with open_shop(tmp_path) as it:
        accounts = it.env["JUJU_DATA"] / "accounts.yaml"
        accounts.write_text(accounts.read_text().replace(it.fake.password, "wrong"))
        result = await cli("wait", "settled", "-m", "shop", "--timeout", "1h", *it.alone, env=it.env, code=4)
    assert "password" in result.messages


@pytest.mark.slow
async def test_an_unreachable_controller_is_exit_4_with_the_cause(tmp_path):
    async with open_shop(tmp_path) as it:
        with it.fake.faults.outage():
            result = await cli("status", *it.alone, env=it.env, code=4)
    assert result.rows[1][:3] == ["prod", "controller", "starting"]
    assert it.fake.endpoints[0] in result.messages


async def test_a_token_and_a_ca_come_from_flags_or_the_environment(tmp_path):
    ca, token, ca_file, certificate = trustme.CA(), tmp_path / "token", tmp_path / "ca.pem", tmp_path / "server.pem"
    token.write_text("sesame\n")
    ca.cert_pem.write_to_path(ca_file)
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    async with served([put("a")], token_file=token, tls_cert_file=certificate, tls_key_file=certificate) as it:
        wait, env = ["wait", "any", "item"], {"CACHEWATCH_SERVER": it.url, "CACHEWATCH_CA_CERT_FILE": ca_file}
        await cli(*wait, "--server", it.url, "--token-file", token, "--ca-cert-file", ca_file)
        await cli(*wait, env={**env, "CACHEWATCH_TOKEN": "sesame"})
        assert "refused the token" in (await cli(*wait, env={**env, "CACHEWATCH_TOKEN": "barley"}, code=4)).messages
        assert "--ca-cert-file" in (await cli(*wait, "--server", it.url, code=4)).messages


async def test_a_daemon_on_a_unix_socket_is_reached(tmp_path_factory):
    async with served([put("a")], listen=f"unix:{tmp_path_factory.mktemp('s')}/s") as it:
        await cli("wait", "any", "item", "a", "--server", it.url)


@pytest.mark.parametrize("server", ["9471", ":9471"])
def test_a_port_alone_is_refused_and_not_taken_for_a_host(server):
    with pytest.raises(ConfigError, match=r"such as 127\.0\.0\.1:9471"):
        DaemonClient(ServerFlags(server))


@pytest.mark.parametrize("arguments", [["jobs", "show", "a"], ["pools", "tree"]], ids=" ".join)
async def test_a_daemon_without_jobs_is_told_from_a_missing_job(arguments):
    async with served([put("a")]) as it:
        assert "this daemon has no jobs" in (await cli(*arguments, "--server", it.url, code=1)).messages


async def test_a_daemon_whose_first_sync_keeps_failing_is_exit_4_with_the_cause(tmp_path):
    async with Daemon("--upstream", f"unix:{tmp_path}/absent") as daemon:
        assert "cannot sync " in (await cli("get", "units", "--server", daemon.url, code=4)).messages


class OlderDaemon:
    """Its `not_ready` names no feeds. The feed "slow" syncs after 30 s, and the feed "broken" never does."""

    def __init__(self, awaited):
        self.awaited = awaited

    async def get(self, path, **parameters):
        states = {"slow": "live" if trio.current_time() > 30 else "syncing", "broken": "starting"}
        if path != "/v1/sources" and states[self.awaited] != "live":
            raise NotReady("not ready")
        feeds = [
            {"name": name, "state": states[name], "error": error, "restarts": 5, "received": 0}
            for name, error in [("slow", None), ("broken", "refused")]
        ]
        return {"items": [{"name": "prod", "feeds": feeds}]}


async def test_an_older_daemon_is_given_up_on_only_when_the_awaited_feed_must_be_failing(autojump_clock):
    async def read(awaited):
        origin = DaemonOrigin(OlderDaemon(awaited))
        with trio.fail_after(60):
            return await origin.when_ready(lambda: origin.summaries(None), SimpleNamespace())

    assert await read("slow")
    with pytest.raises(SyncFailed, match="cannot sync prod/broken: refused") as raised:
        await read("broken")
    assert raised.value.exit_code == 4

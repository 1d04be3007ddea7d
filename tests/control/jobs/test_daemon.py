"""Jobs and pools through the config file, HTTP and the command line."""

import json
import re
import subprocess
import sys

import jsonschema
import pytest

from cachewatch import ConfigError
from cachewatch.daemon._config import load_config
from cachewatch.server._page_routes import description
from tests.support.commands import invoke
from tests.support.daemon import Daemon
from tests.support.docs import examples
from tests.support.waiting import PATIENCE

ACTIONS = """
[pools.ops]
resources.slots = { limit = 2 }
[actions.echo]
command = ["cat"]
pool = "ops"
[actions.hang]
command = ["sleep", "280"]
"""
PLUGIN = """
def setup(control):
    @control.handler("greet")
    def greet(job, context):
        return "hello \\x1b[2J" + job.subject
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("daemon")
    (directory / "greeting.py").write_text(PLUGIN)
    (directory / "config.toml").write_text('state_dir = "state"\nplugins = ["greeting:setup"]\n' + ACTIONS)
    with Daemon(directory / "config.toml") as daemon:
        daemon.wait_ready()
        daemon.state_dir = directory / "state"
        daemon.token = (daemon.state_dir / "token").read_text().strip()
        yield daemon


def write(daemon, method, path, body=None):
    return daemon.get(path, method=method, token=daemon.token, body=json.dumps(body))


def cli(daemon, *arguments, code=0):
    result = invoke(*arguments, "--server", daemon.url, "--state-dir", daemon.state_dir, code=code)
    return result.stdout + result.stderr


def test_in_the_demo_a_unit_going_into_error_runs_a_configured_command_once(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(
        '[actions.page]\ncommand = ["tee", "-a", "pages"]\n'
        '[[triggers]]\nkind = "unit"\nwhere = ["workload_status.current=error"]\naction = "page"\n'
    )
    with Daemon(config, "--demo", env={"XDG_STATE_HOME": str(tmp_path)}) as daemon:
        daemon.wait_until(lambda: daemon.get("/v1/jobs/history").json()["items"])
        # With no state directory the command line still finds the token. This job also shows that the queue is drained.
        arguments = ("jobs", "submit", "page", "by hand", "--wait", "--server", daemon.url)
        invoke(*arguments, env={"XDG_STATE_HOME": tmp_path})
        assert re.search(r'cachewatch_trigger_firings_total{action="page",.*} 1.0', daemon.get("/metrics").text)
    page, by_hand = map(json.loads, (tmp_path / "pages").read_text().splitlines())
    assert (page["name"], page["value"]["workload_status"]["current"], by_hand) == ("checkout/1", "error", None)


@pytest.mark.xdist_group("jobs_daemon")
def test_a_cancelled_job_is_retried_from_the_command_line(daemon):
    first = cli(daemon, "jobs", "submit", "hang", "retried").strip()
    assert "has not failed" in cli(daemon, "jobs", "retry", first, code=1)
    cli(daemon, "jobs", "cancel", first)
    daemon.wait_until(lambda: daemon.get(f"/v1/jobs/{first}").json()["finished_at"])
    second = cli(daemon, "jobs", "retry", first).strip()
    assert (second != first, daemon.get(f"/v1/jobs/{second}").json()["subject"]) == (True, "retried")
    cli(daemon, "jobs", "cancel", second)
    daemon.wait_until(lambda: daemon.get(f"/v1/jobs/{second}").json()["finished_at"])


def test_the_demo_shows_jobs_at_work():
    with Daemon("--demo") as daemon:
        daemon.wait_until(lambda: daemon.get("/v1/jobs/history", state="success").json()["items"])
        assert daemon.entities("job-history")["total"] > 0
        assert daemon.stop() == 0


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/v1/jobs"),
        ("POST", "/v1/jobs/a/cancel"),
        ("POST", "/v1/jobs/a/retry"),
        ("POST", "/v1/pools"),
        ("PATCH", "/v1/pools/default"),
        ("DELETE", "/v1/pools/default"),
    ],
)
@pytest.mark.xdist_group("jobs_daemon")
def test_writing_needs_the_token(daemon, method, path):
    assert [daemon.get(path, method=method, token=token, body="{}").status for token in (None, "wrong")] == [401, 401]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/jobs", [], "body"),
        ("/v1/jobs", {"action": "echo"}, "subject"),
        ("/v1/jobs", {"action": "rm", "subject": "a"}, "action"),
        ("/v1/jobs", {"action": "echo", "subject": "a", "command": ["true"]}, "command"),
        ("/v1/jobs", {"action": "echo", "subject": "a", "priority": 1.5}, "priority"),
        ("/v1/pools", {"path": "/a", "resources": {"slots": {"limit": "2"}}}, "resources.slots.limit"),
        ("/v1/pools", {"path": ["a"], "resources": {}}, "path"),
    ],
)
@pytest.mark.xdist_group("jobs_daemon")
def test_bad_input_names_its_field_and_changes_nothing(daemon, path, body, field):
    answer = write(daemon, "POST", path, body)
    assert (answer.status, answer.json()["error"]["message"].partition(":")[0]) == (400, field)
    assert daemon.get("/v1/jobs", subject="a").json()["items"] == []
    assert daemon.get("/v1/pools?path=/a").status == 404


@pytest.mark.xdist_group("jobs_daemon")
def test_answers_are_as_described(daemon):
    def check(answer, status, schema):
        assert answer.status == status, answer.text
        components = description()["components"]
        jsonschema.validate(answer.json(), {**components["schemas"][schema], "components": components})
        assert set(answer.json()) == set(components["schemas"][schema]["properties"])
        return answer.json()

    job = check(write(daemon, "POST", "/v1/jobs", {"action": "hang", "subject": "b"}), 201, "Job")
    check(write(daemon, "POST", "/v1/jobs", {"action": "hang", "subject": "b"}), 409, "Error")
    check(write(daemon, "DELETE", "/v1/pools/%2Fdefault"), 409, "Error")
    check(daemon.get("/v1/jobs/b-hang"), 200, "Job")
    check(write(daemon, "POST", f"/v1/jobs/{job['id']}/cancel"), 200, "Job")
    check(daemon.get("/v1/jobs/nothing"), 404, "Error")
    check(daemon.get("/v1/jobs", state="done"), 400, "Error")
    check(daemon.get("/v1/pools/root"), 200, "Pool")
    metrics = daemon.get("/metrics").text
    assert 'cachewatch_pool_operation_failures_total{operation="delete"} 1.0' in metrics
    assert 'cachewatch_pool_entitlement{pool="/ops",resource="slots"} 2.0' in metrics


@pytest.mark.xdist_group("jobs_daemon")
def test_the_jobs_commands(daemon):
    assert '{"n":1}' in cli(daemon, "jobs", "submit", "echo", "c", "--input", '{"n": 1}', "--wait")
    assert "hello \\x1b[2Jd" in cli(daemon, "jobs", "submit", "greet", "d", "--wait")
    id = cli(daemon, "jobs", "submit", "hang", "e").strip()
    assert id in cli(daemon, "jobs", "list")
    cli(daemon, "jobs", "cancel", "e-hang")
    daemon.wait_until(lambda: daemon.get("/v1/jobs/history", subject="e").json()["items"])
    assert json.loads(cli(daemon, "jobs", "show", id, "-o", "json"))["state"] == "cancelled"
    assert id in cli(daemon, "jobs", "history", "--state", "cancelled")
    assert 'did you mean "echo"' in cli(daemon, "jobs", "submit", "ecko", "f", code=2)


@pytest.mark.xdist_group("jobs_daemon")
def test_the_pools_commands(daemon):
    cli(daemon, "pools", "update", "/", "--capacity", "memory=64")
    cli(daemon, "pools", "create", "/backups", "--reservation", "1", "--limit", "memory=8", "--static", "slots")
    cli(daemon, "pools", "update", "/backups", "--limit", "3", "--name", "dumps")
    tree = cli(daemon, "pools", "tree")
    assert re.search(r"/dumps +slots +1,static +3 ", tree) and re.search(r"/dumps +memory +0 +8 ", tree)
    assert "resources.slots.limit" in cli(daemon, "pools", "update", "/dumps", "--limit", "99", code=2)
    for flags in (["--static", "slots", "--elastic", "slots"], ["--without", "memory", "--limit", "memory=1"]):
        assert "contradicts" in cli(daemon, "pools", "update", "/dumps", *flags, code=2)
    cli(daemon, "pools", "delete", "/dumps")
    assert daemon.get("/v1/pools?path=/dumps").status == 404


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[actions.a]\ncommand = "ls -l"', "actions.a.command: .* no shell"),
        ('[actions.a]\ncomand = ["ls"]', 'did you mean "command"'),
        ('[actions.a]\ncommand = ["ls"]\nwebhook = "http://127.0.0.1"', "either"),
        ('[actions.a]\nwebhook = "ftp://127.0.0.1"', "actions.a.webhook"),
        ('[actions.a]\ncommand = ["ls"]\nneeds = { slots = -1 }', r"needs\.slots"),
        (ACTIONS.replace('pool = "ops"', 'pool = "opps"'), 'actions.echo.pool: .*did you mean "/ops"'),
        (ACTIONS + "needs = { slots = 17 }", "actions.hang.needs: .*could never start"),
        (ACTIONS + '[[triggers]]\nkind = "unit"\naction = "eco"', r'triggers\[0\].action: .*"echo"'),
        (ACTIONS + '[[triggers]]\nkind = "unit"\naction = "echo"\nwhere = ["error"]', r"triggers\[0\].where"),
        (ACTIONS + '[[triggers]]\nkind = "unit"\naction = "echo"\nsource = "prod"', r"triggers\[0\].source"),
        ('[triggers]\nkind = "unit"', r"\[\[triggers\]\]"),
        ("[pools.a]\nresources.slots = { reservation = 17 }", "pools.a: .*reserve 17 of its 16"),
        ("[capacity]\nslots = nan", r"capacity\.slots"),
        ("[jobs]\nworkers = -1", r"jobs\.workers"),
        ('[store]\npath = "."', "store.path: .*is a directory"),
        ('[store]\ntype = "sqlight"', 'did you mean "sqlite"'),
        ('plugins = ["no_such_plugin:setup"]', r"plugins\[0\]: cannot load"),
    ],
)
def test_a_mistake_in_the_config_is_named(tmp_path, text, words):
    (tmp_path / "config.toml").write_text(text)
    path = sys.path.copy()
    with pytest.raises(ConfigError, match=words):
        load_config(tmp_path / "config.toml")
    sys.path[:] = path


def test_the_daemon_keeps_its_jobs_in_either_store(tmp_path, store_settings):
    table = {"type": "sqlite" if "path" in store_settings else "kubernetes", **store_settings}
    config = tmp_path / "config.toml"
    config.write_text(ACTIONS + "[store]\n" + "".join(f"{key} = {json.dumps(text)}\n" for key, text in table.items()))
    with Daemon(config) as first:
        invoke("jobs", "submit", "hang", "a", "--server", first.url)
        first.wait_until(lambda: first.get("/v1/jobs", state="working").json()["items"])
        assert first.stop() == 0
    with Daemon(config) as second:
        [job] = second.wait_until(lambda: second.get("/v1/jobs", state="working").json()["items"])
        assert (job["attempts"], job["worker"].rpartition(":")[2]) == (1, str(second.process.pid))


def test_the_manuals_example_runs(tmp_path):
    script = examples("jobs.md")[0]
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, timeout=PATIENCE
    )
    assert result.stdout == "success backed up mysql\n", result.stderr

"""What a daemon says of its reconcilers' queues and failing keys."""

import json
from datetime import timedelta

import jsonschema
import pytest
import trio

from cachewatch.control import Control, TerminalError, registry_of
from cachewatch.control.reconcile import _queue
from cachewatch.server._page_routes import description
from tests.support.commands import invoke
from tests.support.control.reconcilers import running
from tests.support.daemon import Daemon
from tests.support.hosts import settle, upstream
from tests.support.stores import InlineStore


def failing_with(errors):
    """A control whose reconciler raises `errors[name]`."""
    control = Control()

    @control.reconciler("host")
    async def check(key, context):
        if key.name in errors:
            raise errors[key.name]

    return control


def report(control, limit=20):
    [only] = registry_of(control).reconcilers.reports(control.cache, limit)
    return only


async def test_a_failing_key_shows_its_error_and_true_next_try_until_it_succeeds(autojump_clock):
    control = failing_with(errors := {"a": ValueError("no disk")})
    async with running(control, upstream(hosts="ab")):
        began = trio.current_time()
        await trio.sleep(100)
        [key] = (before := report(control)).failing_keys
        assert (before.state, before.failing, before.scheduled, before.waiting) == ("running", 1, 1, 0)
        assert (key.name, key.error, key.state) == ("a", "ValueError: no disk", "scheduled")
        due = began + (key.next_try - key.since) / timedelta(seconds=1)
        await trio.sleep_until(due - 0.1)
        assert report(control).failing_keys == [key]
        await trio.sleep(0.2)
        assert report(control).failing_keys[0].failures == key.failures + 1
        errors.clear()
        await trio.sleep(1000)
        assert (report(control).failing, report(control).failing_keys) == (0, [])


async def test_a_terminal_failure_has_no_next_try_and_goes_with_its_object(autojump_clock):
    control, source = failing_with({"a": TerminalError("bad spec")}), upstream(hosts="a")
    async with running(control, source):
        [key] = report(control).failing_keys
        assert (key.error, key.state, key.next_try) == ("bad spec", "terminal", None)
        source.remove("host", "a")
        await settle()
        assert report(control).failing == 0


async def test_an_object_that_cannot_be_decoded_shows_as_failing(autojump_clock):
    control, source = failing_with(errors := {"a": ValueError()}), upstream(hosts="a")
    async with running(control, source):
        errors.clear()
        source.corrupt("host", "a")
        await trio.sleep(5)
        assert report(control).failing_keys[0].error.startswith("it gets no pass: ")
        source.remove("host", "a")
        await trio.sleep(5)
        assert report(control).failing == 0


async def test_all_failing_keys_are_counted_and_only_some_errors_kept(autojump_clock, monkeypatch):
    monkeypatch.setattr(_queue, "MAX_ERRORS", 3)
    control = failing_with(dict.fromkeys("abcde", ValueError("x" * 5000)))
    async with running(control, upstream(hosts="abcde")):
        assert (report(control).failing, len(report(control).failing_keys)) == (5, 3)
        assert [len(key.error) for key in report(control, 2).failing_keys] == [1003, 1003]


async def test_keys_that_are_held_for_stale_data_say_which(autojump_clock):
    control, source = failing_with({"a": ValueError()}), upstream(hosts="a")
    async with running(control, source):
        with source.outage():
            await trio.sleep(5)
            held = report(control)
    assert (held.held, held.failing_keys[0].state, held.failing_keys[0].next_try) == (1, "held", None)
    assert [source.name in reason for reason in held.held_for] == [True]


async def test_a_process_that_does_not_run_them_says_why_and_gives_no_counts(autojump_clock):
    leader, standby, source = failing_with({}), failing_with({}), upstream(hosts="a")
    for control in (leader, standby):
        control.elect_leader()
    async with InlineStore() as store, running(leader, upstream(hosts="a"), store=store):
        with source.outage():
            async with running(standby, source, store=store):
                starting = report(standby)
        async with running(standby, upstream(hosts="a"), store=store):
            assert (report(leader).state, report(standby).state, report(standby).failing) == (
                "running",
                "standby",
                None,
            )
    assert (starting.state, starting.waiting) == ("starting", None)
    assert starting.reason.startswith(f"the cache has not synced: {source.name}")


PLUGIN = r"""
from cachewatch.control import TerminalError

def setup(control):
    @control.reconciler("model")
    async def audit(key, context):
        raise TerminalError("\x1b[2Jno owner") if key.scope == "1" else KeyError("quota")
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audit")
    (directory / "auditing.py").write_text(PLUGIN)
    deltas = [["model", "change", {"model-uuid": uuid, "name": f"m{uuid}"}] for uuid in "12"]
    (directory / "deltas.jsonl").write_text("".join(json.dumps(delta) + "\n" for delta in deltas))
    config = (
        'plugins = ["auditing:setup"]\nstate_dir = "state"\n[sources.saved]\ntype = "file"\npath = "deltas.jsonl"\n'
    )
    (directory / "cachewatch.toml").write_text(config)
    with Daemon(directory / "cachewatch.toml") as daemon:
        daemon.wait_until(lambda: daemon.get("/v1/reconcilers").json()["items"][0]["failing"] == 2)
        yield daemon


@pytest.mark.xdist_group("audit")
def test_the_command_prints_the_queue_and_the_keys(daemon):
    output = invoke("reconcilers", "--server", daemon.url).stdout
    assert output.splitlines()[1].split()[:3] == ["audit", "model", "running"]
    assert "on a change" in output and "KeyError: 'quota'" in output and "no owner" in output and "\x1b" not in output
    assert "... and 1 more of audit" in invoke("reconcilers", "audit", "--limit", "1", "--server", daemon.url).stdout
    [item] = json.loads(invoke("reconcilers", "-o", "json", "--server", daemon.url).stdout)["items"]
    schema = description()["components"]["schemas"]["Reconciler"]
    jsonschema.validate(item, schema)
    assert set(item) == set(schema["required"])


@pytest.mark.xdist_group("audit")
def test_a_wrong_name_or_limit_is_refused(daemon):
    assert 'did you mean "audit"' in daemon.get("/v1/reconcilers?name=audti").json()["error"]["message"]
    assert daemon.get("/v1/reconcilers?limit=1001").status == 400

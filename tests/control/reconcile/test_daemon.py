"""Reconcilers and their records in the daemon."""

from tests.support.commands import invoke
from tests.support.daemon import Daemon

PLUGIN = """
def setup(control):
    control.record_kind("note")

    @control.reconciler("note")
    async def shout(key, context):
        note = context.get(key)
        await context.set_status(note, {"loud": note.spec["text"].upper()})

    @shout.background
    async def seed():
        await control.store.create("note", "a", spec={"text": "hello"})
"""
SOURCE = '[sources.saved]\ntype = "file"\npath = "deltas.jsonl"\n'


def write_config(directory, tables):
    (directory / "shouting.py").write_text(PLUGIN)
    (directory / "deltas.jsonl").write_text('["model", "change", {"model-uuid": "1", "name": "shop"}]\n')
    (directory / "cachewatch.toml").write_text(f'plugins = ["shouting:setup"]\nstate_dir = "state"\n{SOURCE}{tables}')
    return directory / "cachewatch.toml"


def test_a_plugin_s_records_are_reconciled_on_sqlite_and_served(tmp_path):
    with Daemon(write_config(tmp_path, "[leader_election]\n")) as daemon:
        daemon.wait_ready()
        [item] = daemon.wait_until(lambda: daemon.entities("note", where="status.loud=HELLO")["items"])
        assert (item["source"], item["value"]["spec"]) == ("store", {"text": "hello"})
        assert 'cachewatch_reconciler_active{reconciler="shout"} 1.0' in daemon.get("/metrics").text


def test_a_lease_that_would_allow_two_leaders_is_a_config_error(tmp_path):
    result = invoke("serve", write_config(tmp_path, '[leader_election]\nlease = "5s"\n'), code=2)
    assert "leader_election.lease" in result.stderr and "renew_deadline" in result.stderr

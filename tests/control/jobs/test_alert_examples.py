"""examples/alerts, and the configs for Slack and Alertmanager, in a real daemon."""

import contextlib
import json
import runpy
import sqlite3
import subprocess
import threading
import time
from datetime import datetime
from pathlib import Path

import pytest
import trio

from cachewatch.testing import FakeJuju
from tests.support.control.hooks import Hook, serving
from tests.support.daemon import Daemon, fetch, free_ports
from tests.support.tools import find_tool, need_tool
from tests.support.waiting import PATIENCE, eventually

ROOT = Path(__file__).parents[3]
REAL_SOURCE = {'type = "demo"': 'type = "juju"\ncontroller = "prod"'}


@pytest.fixture
async def model(tmp_path, monkeypatch):
    monkeypatch.setenv("JUJU_DATA", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    async with FakeJuju(name="prod") as fake:
        model = fake.add_model("shop")
        model.add_application("web", units=2)
        fake.write_client_files(tmp_path)
        yield model


def copied(example, directory, changes):
    text = (ROOT / example).read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    (directory / "config.toml").write_text(text)
    return directory / "config.toml"


def jobs(daemon, path="", **filters):
    return daemon.get(f"/v1/jobs{path}", **filters).json().get("items", [])


async def soon(probe):
    return await trio.to_thread.run_sync(eventually, probe, abandon_on_cancel=True)


def recover(model):
    model.set_agent_status("web/1", "idle")
    model.set_status("web/1", "active")


async def test_one_page_and_one_recovery_come_through_an_outage_and_kills(tmp_path, model, monkeypatch):
    monkeypatch.setenv("PAGER_TOKEN", "t0ken-for-pages")
    [port], keys, killed = free_ports(1), [], threading.Event()
    config = copied("examples/alerts/alerts.toml", tmp_path, {":9480": f":{port}", 'lease = "10s"': 'lease = "4s"'})

    class Unreliable(runpy.run_path(ROOT / "examples/alerts/receiver.py")["Receiver"]):
        database = tmp_path / "pages.db"
        is_overloaded = True

        def take(self):
            if Unreliable.is_overloaded:
                Unreliable.is_overloaded = False
                return 503
            status = super().take()
            keys.append(self.headers["Idempotency-Key"])
            killed.wait(PATIENCE)  # the page is taken, and the daemon never hears of it
            return status

    async with Daemon(config) as first:  # nothing listens
        model.fail_hook("web/1", "install")
        await soon(lambda: any(job["retries"] for job in jobs(first)))
        await first.aio.kill()
    recover(model)  # while no daemon watches
    with serving(Unreliable, port):
        async with Daemon(config) as second:
            await soon(lambda: keys and jobs(second, action="recovery"))
            await second.aio.kill()
        killed.set()
        async with Daemon(config) as third:
            await soon(lambda: jobs(third, "/history", action="recovery"))
            waiting, ended = await trio.to_thread.run_sync(lambda: (jobs(third), jobs(third, "/history")))

    with contextlib.closing(sqlite3.connect(Unreliable.database)) as database:
        kept = [json.loads(body) for (body,) in database.execute("SELECT body FROM pages ORDER BY rowid")]
    assert kept == [
        {"event": "page", "model": "admin/shop", "unit": "web/1", "message": 'hook failed: "install"'},
        {"event": "recovery", "model": "admin/shop", "unit": "web/1"},
    ]
    recovery, page = ended
    assert (waiting, page["state"], recovery["state"], page["retries"] >= 2) == ([], "success", "success", True)
    assert (keys[:2], keys[-1]) == ([page["id"]] * 2, recovery["id"])
    assert "t0ken-for-pages" not in first.log + second.log + third.log + json.dumps(ended)


async def test_a_units_message_makes_no_markup_in_slack(tmp_path, model):
    with serving(Hook) as slack:
        (tmp_path / "slack-url").write_text(f"{slack.url}\n")
        async with Daemon(copied("config/slack.toml", tmp_path, REAL_SOURCE)):
            model.fail_hook("web/1", "<!channel> & <https://example.com|{name}>")
            await soon(lambda: slack.received)
            recover(model)
            await soon(lambda: len(slack.received) == 2)
    failed, recovered = (body["text"] for _, body in slack.received)
    assert failed.endswith(' failed: "&lt;!channel&gt; &amp; &lt;https://example.com|{name}&gt;"')
    assert recovered.endswith("web/1 in admin/shop is no longer in error")


@contextlib.contextmanager
def alertmanager(directory, port, receiver):
    program = find_tool("alertmanager") or need_tool("prometheus-alertmanager", "install Alertmanager")
    config = {
        "global": {"resolve_timeout": "1s"},
        "route": {"receiver": "pager", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"},
        "receivers": [{"name": "pager", "webhook_configs": [{"url": receiver}]}],
    }
    (directory / "alertmanager.yml").write_text(json.dumps(config))
    flags = ["--config.file=alertmanager.yml", "--storage.path=data", "--cluster.listen-address="]
    with subprocess.Popen([program, *flags, f"--web.listen-address=127.0.0.1:{port}"], cwd=directory) as process:
        try:
            yield
        finally:
            process.kill()


async def test_an_alert_fires_in_alertmanager_past_its_timeout_until_the_unit_recovers(tmp_path, model):
    [port], began = free_ports(1), time.time()
    config = copied("config/alertmanager.toml", tmp_path, REAL_SOURCE | {":9093": f":{port}"})

    def told(name):
        alerts = [alert for _, body in pager.received for alert in body["alerts"]]
        return [alert for alert in alerts if alert["labels"]["alertname"] == name]

    def send_an_alert_without_an_end():
        body, headers = '[{"labels": {"alertname": "Clock"}}]', {"Content-Type": "application/json"}
        return fetch(f"http://127.0.0.1:{port}", "/api/v2/alerts", method="POST", body=body, headers=headers)

    with serving(Hook) as pager, alertmanager(tmp_path, port, pager.url):
        async with Daemon(config):
            model.fail_hook("web/1", "install")
            await soon(lambda: told("JujuUnitFailed"))
            # Once this later alert has timed out, ours would have too.
            assert (await trio.to_thread.run_sync(send_an_alert_without_an_end)).status == 200
            active = lambda: fetch(f"http://127.0.0.1:{port}", "/api/v2/alerts").json()  # noqa: E731
            await soon(lambda: [alert["labels"]["alertname"] for alert in active()] == ["JujuUnitFailed"])
            recover(model)
            await soon(lambda: len(told("JujuUnitFailed")) == 2)
    firing, resolved = told("JujuUnitFailed")
    assert (firing["status"], resolved["status"], firing["labels"]["unit"]) == ("firing", "resolved", "web/1")
    assert began <= datetime.fromisoformat(firing["startsAt"]).timestamp() + 1 <= time.time() + 1
    assert firing["annotations"] == {"summary": 'web/1 has failed: hook failed: "install"'}

"""`--at`, `history` and `diff`, on the demo's past."""

import http.server
import json
import random
import re
import shlex
import threading
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.commands import invoke
from tests.support.daemon import Daemon, run_cli
from tests.support.docs import examples

pytestmark = pytest.mark.xdist_group("demo_past")


@pytest.fixture(scope="module")
def demo():
    with Daemon("--demo", env={"TZ": "UTC"}) as daemon:
        daemon.wait_ready()
        yield daemon


@pytest.fixture
def ask(demo):
    return lambda line, **options: invoke(*shlex.split(line), "--server", demo.url, **options)


def test_get_shows_the_incident_in_every_form_and_says_that_it_is_past(ask):
    for form in ("table", "wide", "json", "yaml", "name", "jsonpath={.items[*].name}", "custom-columns=N:.name"):
        answer = ask(f"get units --at 15m --where workload_status.current=error -o '{form}'")
        assert "checkout/0" in answer.stdout and "checkout/1" not in answer.stdout
        assert "as it was at" in answer.stderr and "STALE" not in answer.stderr
    assert "at" in json.loads(ask("get units --at 15m -o json").stdout)


def test_ages_are_as_of_that_moment(ask):
    moment = json.loads(ask("history unit checkout/0 --since 25m --until 15m -o json").stdout)["items"][0]["time"]
    later = datetime.fromisoformat(moment) + timedelta(seconds=200)
    for command in ("get unit checkout/0 --sort-by name", "status shop"):
        assert re.search(r"checkout/0.* 3m2\ds ", ask(f"{command} --at {later.isoformat()}").stdout)


def test_status_shows_the_fleet_and_a_model_as_they_were(ask):
    assert re.search(r"PAST(.|\n)*admin/shop +red .*checkout/0", ask("status --at 15m").stdout)
    assert re.search(r"PAST(.|\n)*checkout/0\*? +error", ask("status shop --at 15m").stdout)
    document = json.loads(ask("status shop --at 15m --format json").stdout)
    assert document["applications"]["checkout"]["units"]["checkout/0"]["workload-status"]["current"] == "error"
    assert document["model"]["controller"] == "demo"


def test_a_deleted_model_is_found_by_name(ask):
    assert "locust/1" in ask("status load-test --at 1h").stdout
    assert 'no model "load-test"' in ask("status load-test --at 15m", code=2).stderr
    assert re.search("removed +unit locust/0", ask("history -m load-test").stdout)


def test_a_moment_in_a_gap_is_stale_and_one_before_history_is_refused(ask):
    assert "STALE" in ask("get units --at 40m").stderr
    assert "STALE" in ask("status --at 40m").stdout
    assert "STALE" in ask("status shop --at 40m").stdout
    assert "STALE" in ask("diff --since 40m").stdout
    assert "--allow-stale" in ask("status shop --at 40m --format json", code=1).stderr
    assert re.search("--at: .*history begins", ask("get units --at 3h", code=2).stderr)


def test_history_has_the_gap_and_then_the_cause_before_its_effects(ask):
    assert re.search(
        r"GAP .*nothing was recorded(.|\n)*kafka/1(.|\n)*between \d(.|\n)*max-connections.*500 -> 5\b(.|\n)*checkout/0",
        ask("history --since 50m --until 15m").stdout,
    )


def test_a_limit_gives_the_latest_changes_oldest_first(ask):
    every = json.loads(ask("history -m shop --since 30m --until 5m -o json").stdout)["items"]
    latest = ask("history -m shop --until 5m --limit 3 -o json")
    assert json.loads(latest.stdout)["items"] == every[-3:]
    assert "the latest 3" in latest.stderr
    assert "no change" in ask("history machines -m shop --since 30m --until 5m").stderr


def test_a_misspelt_name_does_not_pass_for_a_quiet_one(ask):
    assert 'did you mean "shop"' in ask("diff -m shp --since 30m").stderr
    assert 'there is no unit "chekout/0"' in ask("history unit chekout/0").stderr
    assert "warning" not in ask("history unit haproxy/0 -m shop --since 30m --until 5m").stderr


def test_restarts_and_first_readings_take_a_line_each(ask):
    lines = ask("history -m shop --since 3h --until 25m").stdout
    assert len(re.findall("nothing was recorded|it was stale", lines)) == 1
    assert "there when history first looked" in lines and "in bookkeeping only" in lines
    assert len(lines.splitlines()) < 10


def test_diff_nets_changes_and_keeps_what_changed_back(ask):
    review = ask("diff -m shop --since 30m --until 5m").stdout
    assert re.search(r"changed +application mysql.*500 -> 400.*\d changes", review)
    assert re.search(r"reverted +unit checkout/0", review)


def test_a_time_of_day_is_the_clients_own(demo):
    moment = (datetime.now(UTC) - timedelta(minutes=15)).replace(microsecond=0)
    clock = f"{moment + timedelta(hours=5, minutes=30):%H:%M:%S}"
    answer = run_cli("get", "units", "--at", clock, "-o", "json", "--server", demo.url, env={"TZ": "IST-5:30"})
    assert datetime.fromisoformat(json.loads(answer.stdout)["at"]) == moment
    assert f"{clock} IST" in answer.stderr


def test_the_guides_commands_work(ask):
    for line in examples("history.md", "sh")[0].splitlines()[1:]:
        assert "checkout/0" in ask(line.removeprefix("cachewatch ").partition("#")[0]).stdout


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("get units --at 5m --juju prod", 2, "--juju reads the present"),
        ("get pods --at 5m --kube pods", 2, "--kube reads the present"),
        ("status --at 5m --file status.json", 2, "--file reads the present"),
        ("status --at 5m --watch", 2, "either --at or --watch"),
        ("get units --at 300", 2, "--at: '300' is not a usable time"),
        ("get units --at 5m", 4, "the daemon is unreachable"),
        ("diff", 2, "--since"),
    ],
)
def test_what_has_no_past_is_refused(line, code, message):
    assert message in invoke(*line.split(), code=code).stderr


@pytest.mark.parametrize(
    ("status", "body", "lines"),
    [
        (200, {"items": [], "stale": False}, ["get units --at 5m", "status --at 5m", "status shop --at 5m"]),
        (400, {"error": {"code": "bad_query", "message": "at: unknown parameter"}}, ["get units --at 5m"]),
        (404, {"error": {"code": "not_found", "message": "no route"}}, ["history", "diff --since 5m"]),
    ],
)
def test_an_older_daemon_cannot_pass_the_present_off_as_the_past(status, body, lines):
    class Older(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Older) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            for line in lines:
                answer = invoke(*line.split(), "--server", f"127.0.0.1:{server.server_port}", code=1)
                assert "keeps no history" in answer.stderr and not answer.stdout
        finally:
            server.shutdown()


def test_status_says_when_history_is_not_recorded(tmp_path):
    text = random.Random(1).randbytes(1_200_000).hex()
    huge = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "huge"}, "data": {"text": text}}
    (tmp_path / "saved.json").write_text(json.dumps(huge))
    (config := tmp_path / "config.toml").write_text(
        'history = { directory = "past", max_size = "1MiB" }\nsources.saved = { type = "file", path = "saved.json" }'
    )
    with Daemon(config) as daemon:
        daemon.wait_log("history has a gap")
        assert "HISTORY  not recording: cannot write history.db" in invoke("status", "--server", daemon.url).stdout

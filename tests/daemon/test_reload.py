import json

import pytest

from tests.daemon.in_process import InProcessDaemon


@pytest.fixture
def config(tmp_path):
    for name in "abc":
        write_application(tmp_path / f"{name}.jsonl", f"app-{name}")
    return tmp_path / "cachewatch.toml"


def write_application(path, name):
    path.write_text(json.dumps(["application", "change", {"model-uuid": "m", "name": name}]))


def sources(**files):
    return "".join(f'[sources.{name}]\ntype = "file"\npath = "{file}.jsonl"\n' for name, file in files.items())


def served(daemon):
    answer = daemon.get("/v1/entities/application", fresh="true")
    return answer.status == 200 and {item["source"]: item["name"] for item in answer.json()["items"]}


def test_a_reload_adds_removes_and_restarts_sources_and_leaves_the_rest_alone(config):
    config.write_text(sources(same="a", changed="b", removed="b"))
    with InProcessDaemon(config) as daemon:
        daemon.wait_ready()
        write_application(config.with_name("a.jsonl"), "seen-only-by-a-restart")
        config.write_text(sources(same="a", changed="c", added="c"))
        assert daemon.reload().endswith("removed removed, added added, restarted changed")
        assert daemon.wait_until(lambda: served(daemon)) == {"same": "app-a", "changed": "app-c", "added": "app-c"}
        assert 'source="removed"' not in daemon.get("/metrics").text


def test_a_bad_config_is_refused_whole_and_a_mended_one_is_taken(config):
    config.write_text(sources(one="a"))
    with InProcessDaemon(config) as daemon:
        daemon.wait_ready()
        for bad, words in [(sources(two="b", three="absent"), "sources.three.path"), ("[", "TOML"), ("", "no source")]:
            config.write_text(bad)
            line = daemon.reload()
            assert "refused" in line
            assert words in line
            assert served(daemon) == {"one": "app-a"}
        config.write_text(sources(one="a", two="b"))
        assert daemon.reload().endswith("added two")


def test_a_reload_changes_the_log_and_says_what_needs_a_restart(config):
    config.write_text(sources(one="a"))
    with InProcessDaemon(config) as daemon:
        config.write_text('log_format = "json"\nmax_connections = 5\n' + sources(one="a"))
        assert json.loads(daemon.reload())["message"] == "reloaded the config: no source changed"
        daemon.wait_log('only after a restart: max_connections"')


def test_every_reload_is_reported(config):
    config.write_text(sources(one="a"))
    with InProcessDaemon(config) as daemon:
        assert all(daemon.reload().endswith("no source changed") for _ in range(5))

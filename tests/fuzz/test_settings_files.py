"""The config file, kubeconfig, Juju's client files, and the indexes and records of collections."""

import contextlib
import json
import tomllib

import pytest
import yaml

from cachewatch import ConfigError, juju, kubernetes
from cachewatch.control.collections._decision import child_name, end_of, parse_index
from cachewatch.control.collections._sources import ReadFailed, parse_document
from cachewatch.daemon._config import load_config
from cachewatch.testing import FakeJuju
from tests.fuzz.mutation import damage_bytes, damage_data, damage_json, fuzzed
from tests.fuzz.samples import STATUS

CONFIG = """
listen = "127.0.0.1:9470"
probe_listen = "unix:probes"
token_file = "token"
allowed_hosts = ["cache.example"]
max_connections = 10
max_staleness = "5m"
state_dir = "state"
capacity = { slots = 8 }
store = { type = "sqlite", path = "store.db" }
jobs = { workers = 2, lease = 30, retention = "1d", max_history = 10 }
leader_election = { name = "ops", lease = 15, renew_deadline = 10, retry = 2 }
pools.builds = { resources = { slots = { limit = 2, reservation = 1, share = 2 } }, controller_limit = 50 }
actions.page = { command = ["./notify", ""], pool = "builds", timeout = 5, attempts = 3, needs = { slots = 1 } }
actions.post = { webhook = "http://127.0.0.1:1/hook", token_file = "token", ca_cert_file = "ca.pem", priority = 1 }
triggers = [{ kind = "unit", where = ["life=dead"], labels = "a=b", source = "prod", action = "page", for = "1m" }]
record_sources.web = { type = "http", url = "http://127.0.0.1:1/", suffix = ".json", kinds = ["site"], timeout = 5 }
collections.sites = { source = "web", kind = "site", index = "self", prune = true }

[sources]
saved = { type = "file", path = "status.json", follow = true, reveal = ["log-*"], restart_min = 0.1, restart_max = 1 }
main = { type = "upstream", url = ["http://127.0.0.1:1"], kinds = ["unit"], prefix = "a.", token_file = "token" }
known = { type = "juju", controller = "fake", juju_data = "juju", models = ["admin/shop"], status_interval = 60 }

[sources.prod]
type = "juju"
endpoints = ["127.0.0.1:1"]
ca_cert_file = "ca.pem"
user = "admin"
password_file = "token"
max_message_size = "1GiB"

[sources.cluster]
type = "kubernetes"
kubeconfig = "kubeconfig"
namespaces = ["shop"]
resources = ["pods", { name = "events", field_selector = "type=Warning", label_selector = "a", page_size = 5 }]
"""
PLUGIN = {"command": "bin/login", "args": ["--quiet"], "env": [{"name": "A", "value": "1"}], "provideClusterInfo": True}
CLUSTER = {"server": "https://127.0.0.1:1", "certificate-authority": "ca.pem", "proxy-url": "http://127.0.0.1:1"}
KUBECONFIG = {
    "current-context": "c",
    "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "shop"}}],
    "clusters": [{"name": "c", "cluster": CLUSTER | {"tls-server-name": "api", "extensions": [{"name": "x"}]}}],
    "users": [{"name": "u", "user": {"tokenFile": "token", "as": "bob", "as-groups": ["ops"], "exec": PLUGIN}}],
}
INDEX = {
    "entries": [{"key": "shop", "kind": "site", "expires_at": "2030-01-31T12:00:00Z"}, {"key": "B", "kind": "site"}],
    "ttl": 90,
    "created_at": "2030-01-31T12:00:00+01:00",
    "reserved": False,
    "ended_at": "",
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("HOME", "JUJU_DATA", "KUBECONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    fake = FakeJuju()
    fake.endpoints = ["127.0.0.1:1"]
    fake.write_client_files(tmp_path / "juju")
    files = {"token": "abc", "ca.pem": fake.ca_cert, "status.json": json.dumps(STATUS), "cachewatch.toml": CONFIG}
    for name, text in (files | {"kubeconfig": json.dumps(KUBECONFIG)}).items():
        (tmp_path / name).write_text(text)
    (tmp_path / "notify").touch(0o755)
    assert len(load_config(tmp_path / "cachewatch.toml").sources) == 5
    return tmp_path


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return "2030-01-31" if value is None else repr(value) if isinstance(value, float) else json.dumps(value)


def damage_yaml(chance, data):
    if chance.random() < 0.5:
        return yaml.dump(damage_data(chance, data)).encode()
    return damage_bytes(chance, yaml.dump(data, default_flow_style=chance.random() < 0.3).encode())


@fuzzed(120)
def test_a_damaged_config_loads_or_is_refused_by_name(home, chance):
    settings = damage_data(chance, tomllib.loads(CONFIG))
    text = "".join(f"{toml(key)} = {toml(value)}\n" for key, value in settings.items()).encode()
    (path := home / "cachewatch.toml").write_bytes(chance.choice([text, text, damage_bytes(chance, CONFIG.encode())]))
    try:
        assert load_config(path).control
    except ConfigError as error:
        assert "cachewatch.toml" in str(error)


@fuzzed(120)
def test_a_damaged_kubeconfig_loads_or_is_refused(home, chance):
    (home / "kubeconfig").write_bytes(chance.choice([damage_json, damage_yaml])(chance, KUBECONFIG))
    with contextlib.suppress(ConfigError):
        assert kubernetes.Source("cluster", resources=["pods"], kubeconfig=home / "kubeconfig").identity()


@pytest.mark.parametrize("name", ["controllers.yaml", "accounts.yaml"])
@fuzzed(60)
def test_a_damaged_client_file_loads_or_is_refused(home, name, chance):
    path = home / "juju" / name
    sound = path.read_bytes()
    path.write_bytes(damage_yaml(chance, yaml.safe_load(sound)))
    try:
        with contextlib.suppress(ConfigError):
            assert juju.Source("prod", controller="fake", juju_data=path.parent).identity()
    finally:
        path.write_bytes(sound)


@fuzzed(200)
def test_a_damaged_index_or_record_is_refused_or_can_be_stored(chance):
    is_json = chance.random() < 0.5
    try:
        data = parse_document((damage_json if is_json else damage_yaml)(chance, INDEX), "self", is_json=is_json)
    except ReadFailed:
        return
    json.dumps(data, allow_nan=False, ensure_ascii=False).encode()
    with contextlib.suppress(ValueError):
        assert all(map(child_name, parse_index(data, "site", 0).live))
    with contextlib.suppress(ValueError):
        assert isinstance(end_of(data, ephemeral=True), float)

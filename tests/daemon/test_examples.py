"""The files in config/ work with this release."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import trustme
import yaml
from prometheus_client.parser import text_string_to_metric_families

from cachewatch.daemon._config import load_config
from cachewatch.testing import FakeJuju
from tests.support.commands import invoke
from tests.support.daemon import Daemon
from tests.support.tools import need_tool

ROOT = Path(__file__).resolve().parents[2]
CONFIG = ROOT / "config"
DASHBOARD = json.loads((CONFIG / "grafana-dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]

KUBECONFIG = {
    "current-context": "example",
    "contexts": [{"name": "example", "context": {"cluster": "example", "user": "example"}}],
    "clusters": [{"name": "example", "cluster": {"server": "https://127.0.0.1:1"}}],
    "users": [{"name": "example", "user": {"token": "example"}}],
}


def write_files_named_in(table, directory):
    """Stand in for the files that an example expects beside it."""
    for key, value in table.items():
        if isinstance(value, dict):
            write_files_named_in(value, directory)
        elif key == "ca_cert_file":
            trustme.CA().cert_pem.write_to_path(directory / value)
        elif key == "kubeconfig":
            (directory / value).write_text(json.dumps(KUBECONFIG))
        elif key == "file":
            (directory / value).write_text("https://hooks.example.com/example")
        elif key == "path" or key.endswith("_file"):
            assert not Path(value).is_absolute()
            (directory / value).write_text("example")


@pytest.mark.parametrize("example", sorted(CONFIG.glob("*.toml")), ids=lambda path: path.name)
async def test_each_example_is_valid(example, tmp_path, monkeypatch):
    shutil.copytree(CONFIG, tmp_path, dirs_exist_ok=True)
    write_files_named_in(tomllib.loads(example.read_text()), tmp_path)
    write_files_named_in({"kubeconfig": "default-kubeconfig"}, tmp_path)
    async with FakeJuju(name="staging") as fake:
        fake.write_client_files(tmp_path)
    monkeypatch.setenv("JUJU_DATA", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "default-kubeconfig"))
    config = load_config(tmp_path / example.name)
    assert config.sources or config.control


def test_the_dashboard_asks_only_for_metrics_and_labels_that_are_served():
    with Daemon(CONFIG / "cachewatch.toml") as daemon:
        daemon.wait_ready()
        text = daemon.get("/metrics").text
    served = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            served.setdefault(sample.name, {"job", "instance"}).update(sample.labels)
    variables = [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    for query in QUERIES + variables:
        [name] = set(re.findall(r"\b(?:cachewatch|juju|process)_\w+(?=[{,])", query))
        if name.startswith("process_") and sys.platform != "linux":
            continue
        assert name in served, query
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert {*grouped, *re.findall(r"(\w+)(?:=~|!=|!~|=)\"", query)} <= served[name], query


def test_the_dashboards_queries_are_valid_promql(tmp_path):
    rules = [{"record": f"r{n}", "expr": query.replace("$__rate_interval", "5m")} for n, query in enumerate(QUERIES)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run([need_tool("promtool", "install Prometheus"), "check", "rules", tmp_path / "rules.yaml"], check=True)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "cachewatch.service"
    unit.write_text((CONFIG / unit.name).read_text().replace("/opt/cachewatch/bin/cachewatch", sys.executable))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert unit.name not in result.stderr


def test_the_unit_and_the_image_use_flags_and_files_that_exist():
    dockerfile = (CONFIG / "Dockerfile").read_text()
    for line in re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.MULTILINE):
        assert all((ROOT / name).exists() for name in line.split())
    unit_command = re.search(r"^ExecStart=\S+ (.*)", (CONFIG / "cachewatch.service").read_text(), re.MULTILINE)[1]
    for arguments in (json.loads(re.search(r"^CMD (.*)", dockerfile, re.MULTILINE)[1]), shlex.split(unit_command)):
        result = invoke(
            *(argument.replace("/etc/cachewatch", str(CONFIG / "absent")) for argument in arguments), code=2
        )
        assert "cannot read the config file" in result.stderr

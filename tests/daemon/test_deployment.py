"""config/deployment.yaml on a real API server."""

import subprocess
from pathlib import Path

import pytest
import yaml

from cachewatch.daemon._config import load_config
from tests.support.daemon import Daemon
from tests.support.kube_lab import HOW_TO_INSTALL
from tests.support.tools import need_tool

MANIFESTS = Path(__file__).resolve().parents[2] / "config" / "deployment.yaml"
OBJECTS = {each["kind"]: each for each in yaml.safe_load_all(MANIFESTS.read_text())}
POD = OBJECTS["Deployment"]["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]


@pytest.fixture
def kubectl(kube_lab, tmp_path):
    command = [need_tool("kubectl", HOW_TO_INSTALL), "--kubeconfig", kube_lab.kubeconfig, "--cache-dir", tmp_path]

    def kubectl(*arguments):
        result = subprocess.run([*command, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return kubectl


def mount_volumes(root):
    """Lay out the container's files under `root`, and return the path of its config."""
    contents = {"configMap": OBJECTS["ConfigMap"]["data"], "secret": {"tokens": "reader"}, "emptyDir": {}}
    volumes = {volume["name"]: next(contents[kind] for kind in contents if kind in volume) for volume in POD["volumes"]}
    for mount in CONTAINER["volumeMounts"]:
        directory = Path(f"{root}{mount['mountPath']}")
        directory.mkdir(parents=True)
        for name, text in volumes[mount["name"]].items():
            (directory / name).write_text(text.replace('"/', f'"{root}/'))
    return Path(f"{root}{CONTAINER['args'][1]}")


def test_the_manifests_apply_and_their_config_and_account_make_a_ready_daemon(kube_lab, kubectl, tmp_path, monkeypatch):
    # A Pod that breaks the namespace's security level would be a warning.
    kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", MANIFESTS)
    token = kubectl("-n", "cachewatch", "create", "token", POD["serviceAccountName"])
    monkeypatch.setenv("KUBECONFIG", str(kube_lab.write_kubeconfig(tmp_path / "kubeconfig", user={"token": token})))
    config = mount_volumes(tmp_path)
    [port] = CONTAINER["ports"]
    assert load_config(config).server.listen == f"0.0.0.0:{port['containerPort']}"

    with Daemon(config) as daemon:  # on loopback instead
        daemon.wait_ready()
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert CONTAINER[probe]["httpGet"]["port"] == port["name"]
            assert daemon.get(CONTAINER[probe]["httpGet"]["path"]).status == 200
        assert daemon.get("/v1/entities/deployments").status == 401

        def watched_label():
            [item] = daemon.entities("deployments", scope="cachewatch", token="reader")["items"]
            return item["value"]["metadata"].get("labels", {}).get("seen")

        kubectl("-n", "cachewatch", "label", "deployment", "cachewatch", "seen=yes")
        daemon.wait_until(watched_label)
        [source] = daemon.get("/v1/sources", token="reader").json()["items"]
    assert [feed["error"] for feed in source["feeds"]] == [None] * len(source["feeds"])

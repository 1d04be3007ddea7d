"""config/deployment.yaml and config/shards.yaml on a real API server."""

import contextlib
import subprocess
from pathlib import Path

import pytest
import yaml

from cachewatch.daemon._config import load_config
from tests.support.daemon import Daemon
from tests.support.kubernetes.lab import HOW_TO_INSTALL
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


def mount_volumes(root, pod=POD, files=OBJECTS["ConfigMap"]["data"]):
    """Lay out the container's files under `root`, and return the path of its config."""
    [container] = pod["containers"]
    contents = {"configMap": files, "secret": {"tokens": "reader"}, "emptyDir": {}}
    volumes = {volume["name"]: next(contents[kind] for kind in contents if kind in volume) for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        directory = Path(f"{root}{mount['mountPath']}")
        directory.mkdir(parents=True)
        for name, text in volumes[mount["name"]].items():
            (directory / name).write_text(text.replace('"/', f'"{root}/'))
    return Path(f"{root}{container['args'][1]}")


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


def test_the_stateful_set_makes_shards_that_its_replica_puts_together(kube_lab, kubectl, tmp_path):
    path = MANIFESTS.with_name("shards.yaml")
    objects = {each["kind"]: each for each in yaml.safe_load_all(path.read_text())}
    kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", MANIFESTS, "-f", path)
    spec, files = objects["StatefulSet"]["spec"], objects["ConfigMap"]["data"]
    pod = spec["template"]["spec"]
    token = kubectl("-n", "cachewatch", "create", "token", pod["serviceAccountName"])
    kubeconfig = kube_lab.write_kubeconfig(tmp_path / "kubeconfig", user={"token": token})
    ordinal, shard = pod["containers"][0]["env"]
    with contextlib.ExitStack() as stack:
        for number in range(spec["ordinals"]["start"], spec["ordinals"]["start"] + spec["replicas"]):
            value = shard["value"].replace(f"$({ordinal['name']})", str(number))  # as the kubelet does
            env = {"KUBECONFIG": str(kubeconfig), shard["name"]: value}
            daemon = stack.enter_context(Daemon(mount_volumes(tmp_path / str(number), pod, files), env=env))
            address = f"http://{objects['StatefulSet']['metadata']['name']}-{number}.{spec['serviceName']}:9470"
            files["whole.toml"] = files["whole.toml"].replace(address, daemon.url)
        assert "cachewatch-shard" not in files["whole.toml"]
        config = mount_volumes(tmp_path / "whole", objects["Deployment"]["spec"]["template"]["spec"], files)
        whole = stack.enter_context(Daemon(config, token="reader"))
        whole.wait_ready()
        whole.wait_until(lambda: whole.get("/v1/entities/services", fresh="true").status == 200)
        answer = whole.entities("services")
    assert {"kubernetes", "cachewatch-shard", "cachewatch-whole"} <= {item["name"] for item in answer["items"]}
    assert not answer["incomplete"]
    assert not answer.get("narrowed")

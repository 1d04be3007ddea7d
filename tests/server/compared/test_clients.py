"""Clients that others wrote give the same results from the daemon as from the API server."""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.kubernetes.lab import HOW_TO_INSTALL, make_pod
from tests.support.kubernetes.pair import WIDGET_GROUP, open_pair
from tests.support.tools import need_tool
from tests.support.waiting import PATIENCE, eventually

ROOT = Path(__file__).parents[3]
READY = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}


def kubectl(arguments, namespace):
    return [need_tool("kubectl", HOW_TO_INSTALL), *arguments.split(), "--namespace", namespace]


def python(name, namespace):
    interpreter = need_tool(str(ROOT / ".tools/peers/clients/bin/python"), "make clients")
    return [interpreter, "-I", ROOT / "tests/support/kubernetes/clients.py", name, namespace]


def client_go(streaming, namespace):
    program = need_tool(str(ROOT / ".tools/peers/informer"), "install Go, and run `make clients`")
    script = f'KUBE_FEATURE_WatchListClient={streaming} exec "$0" -kubeconfig "$KUBECONFIG" -events -namespace "$1"'
    return ["sh", "-c", script, program, namespace]


@contextlib.contextmanager
def started(command, side):
    """The command at one side. It has a home of its own there, and so its own cache of discovery."""
    (home := side.kubeconfig.with_suffix(".home")).mkdir(exist_ok=True)
    env = {"PATH": os.environ["PATH"], "HOME": home, "KUBECONFIG": side.kubeconfig}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, cwd=home, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def started_at_both(command, pair):
    with started(command, pair.real) as real, started(command, pair.ours) as ours:
        yield real, ours


def outcome(process):
    printed, complaints = process.communicate(timeout=PATIENCE)
    return without_ages(printed), complaints, process.returncode


def without_ages(text):
    return re.sub(r" +(\d+[ms])+\b *", " AGE ", re.sub(r"AGE +", "AGE ", text))


def next_line(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return line


def add_pod(lab, namespace, number):
    pod = make_pod(number)
    pod["metadata"] |= {"name": f"pod-{number}", "namespace": namespace}
    lab.create(f"/api/v1/namespaces/{namespace}/pods", pod)


@pytest.fixture(scope="module")
def shop(kube_lab, pair):
    """A namespace that no test changes."""
    namespace = kube_lab.namespace()
    core = f"/api/v1/namespaces/{namespace}"
    for number in range(5):
        add_pod(kube_lab, namespace, number)
    pod = kube_lab.patch(f"{core}/pods/pod-1/status", READY)
    about = {"kind": "Pod", "name": "pod-1", "namespace": namespace, "uid": pod["metadata"]["uid"]}
    template = {"metadata": {"labels": {"tier": "web"}}, "spec": pod["spec"]}
    others = {
        f"{core}/configmaps": {"data": {"greeting": "<hé & ho>"}},
        f"{core}/events": {"involvedObject": about, "reason": "Pulled", "message": "got the image", "type": "Normal"},
        f"/apis/apps/v1/namespaces/{namespace}/deployments": {
            "spec": {"selector": {"matchLabels": {"tier": "web"}}, "template": template}
        },
        f"/apis/{WIDGET_GROUP}/v1/namespaces/{namespace}/widgets": {
            "apiVersion": f"{WIDGET_GROUP}/v1",
            "kind": "Widget",
            "spec": {"size": 3},
        },
    }
    for path, body in others.items():
        kube_lab.create(path, {"metadata": {"name": "web"}, **body})
    for path in (f"{core}/pods", *others):
        pair.settle(path)
    return namespace


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("get pods", "pod-4"),
        ("get po -o wide --show-labels --chunk-size 2", "node-004"),
        ("get pods -l tier!=api --sort-by .spec.nodeName -L shard", "pod-3"),
        ("get pods -A --field-selector metadata.namespace={shop},status.phase=Running", "pod-1"),
        ("get pods,cm,deploy,wdg,events", "deployment.apps/web"),
        ("get deploy -o wide", "tier=web"),
        ("get pods,cm,wdg -o json", "greeting"),
        ("get pod pod-1 -o yaml --show-managed-fields", "kube-lab"),
        ("get namespace {shop}", "Active"),
        ("get pods -l tier=none", "No resources found"),
        ("get pod missing", "NotFound"),
        ("get pods --field-selector spec.priority=1", "not supported"),
        ("describe pod pod-1", "got the image"),
        ("describe configmap web", "<hé & ho>"),
        ("describe widgets", "Size"),
        ("wait pod/pod-1 --for condition=Ready", "condition met"),
        ("version", "Server Version"),
    ],
)
def test_kubectl_prints_the_same(pair, shop, arguments, shown):
    with started_at_both(kubectl(arguments.format(shop=shop), shop), pair) as processes:
        real, ours = map(outcome, processes)
    assert shown in real[0] + real[1]
    assert ours == real


@pytest.mark.parametrize("name", ["official_reader", "kr8s_reader"])
def test_a_library_reads_the_same(pair, shop, name):
    with started_at_both(python(name, shop), pair) as processes:
        real, ours = (json.loads(next_line(process)) for process in processes)
    assert len(real[0]) >= 4
    assert ours == real


@pytest.mark.parametrize(
    ("client", "variant"),
    [
        (kubectl, "get pods -w --output-watch-events --no-headers --show-labels"),
        (python, "official_watch"),
        (python, "official_informer"),
        (python, "kr8s_watch"),
        (python, "kopf_operator"),
        (client_go, "false"),
        (client_go, "true"),
    ],
)
def test_a_follower_sees_the_same_events(kube_lab, kube_namespace, pair, client, variant):
    def next_event(process):
        line = next_line(process)
        return without_ages(line).split() if client is kubectl else json.loads(line)

    def expect(event):
        real, ours = map(next_event, processes)
        assert real[0] == event
        assert ours == real

    pods = f"/api/v1/namespaces/{kube_namespace}/pods"
    add_pod(kube_lab, kube_namespace, 0)
    pair.settle(pods)
    with started_at_both(client(variant, kube_namespace), pair) as processes:
        expect("ADDED")
        add_pod(kube_lab, kube_namespace, 1)
        expect("ADDED")
        kube_lab.patch(f"{pods}/pod-1/status", READY)
        expect("MODIFIED")
        kube_lab.patch(f"{pods}/pod-0", {"metadata": {"finalizers": ["example.com/hold"]}})
        expect("MODIFIED")
        kube_lab.delete(f"{pods}/pod-0")
        expect("MODIFIED")
        kube_lab.patch(f"{pods}/pod-0", {"metadata": {"finalizers": None}})
        expect("DELETED")
        add_pod(kube_lab, kube_namespace, 0)
        expect("ADDED")


@pytest.mark.parametrize("goal", ["condition=Ready", "delete"])
def test_kubectl_waits_for_a_change(kube_lab, kube_namespace, pair, goal):
    pods = f"/api/v1/namespaces/{kube_namespace}/pods"
    add_pod(kube_lab, kube_namespace, 0)
    pair.settle(pods)
    with started_at_both(kubectl(f"wait pod/pod-0 --for {goal} --timeout 2m -v 6", kube_namespace), pair) as processes:
        for process in processes:
            assert any("watch=true" in line for line in process.stderr)
        kube_lab.delete(f"{pods}/pod-0") if goal == "delete" else kube_lab.patch(f"{pods}/pod-0/status", READY)
        assert [outcome(process)[::2] for process in processes] == [("pod/pod-0 condition met\n", 0)] * 2


def test_kubectl_reads_through_an_outage_and_is_warned(crash_lab, tmp_path):
    def get_pods(side):
        with started(kubectl("get pods", namespace), side) as process:
            return outcome(process)

    namespace = crash_lab.namespace()
    add_pod(crash_lab, namespace, 0)
    with open_pair(crash_lab, tmp_path, ["pods"]) as pair:
        before, *_ = get_pods(pair.real)
        crash_lab.stop_api()
        eventually(lambda: pair.ours.get("/api/v1/pods", limit=1).headers["Warning"])
        assert get_pods(pair.real)[2] == 1
        printed, warning, code = get_pods(pair.ours)  # its first request, so discovery survives too
    assert "pod-0" in printed
    assert (printed, code) == (before, 0)
    assert re.match("Warning: .*stale", warning)

"""Waits that must never pass: each blocks or is refused, and says why."""

import json

import pytest

from tests.support.commands import cli

MODEL = {"model-uuid": "2f0c1a52-7d3e-4b69-8a11-5c9e0d4b7f36"}
UNIT = {**MODEL, "application": "web", "workload-status": {"current": "active"}}
JUJU = [
    ["model", "change", {**MODEL, "name": "shop", "owner": "admin", "life": "alive", "config": {"name": "shop"}}],
    ["application", "change", {**MODEL, "name": "db", "charm-url": "ch:amd64/mysql-7"}],
    ["unit", "change", {**UNIT, "name": "web/0"}],
    ["unit", "change", {**UNIT, "name": "web/1", "subordinate": "oops"}],
]
CONDITIONS = [{"type": "Ready", "status": "False"}, {"type": "PodScheduled", "status": "True"}]
POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "web", "namespace": "default"},
    "spec": {"containers": [{"name": "app"}]},
    "status": {"phase": "Pending", "conditions": CONDITIONS},
}


@pytest.mark.parametrize(
    ("wait", "code", "cause"),
    [
        ("gone pods -n shop", 2, "only in default"),
        ("gone units -m bank", 2, "only in admin/shop"),
        ("gone unit web/1", 3, "web/1 in admin/shop could not be decoded"),
        ("all units --for workload_status.current=active", 3, "could not be decoded"),
        ("gone pods --where spec.containers[0].name=app", 3, "still exists"),
        ("all pods --for status.conditions.type=Ready --for status.conditions.status=True", 3, "condition=Ready"),
        ("all units --for workload_status.current!=eror", 2, 'did you mean "error"'),
        ("gone applications --where charm_name=mysql", 3, "application db"),
        ("all model --for config.name!=shop", 2, "redacted"),
    ],
)
@pytest.mark.slow
async def test_a_wait_does_not_pass_on_what_is_unknown(tmp_path, wait, code, cause):
    path = tmp_path / "saved.json"
    path.write_text(json.dumps(POD) if "pods" in wait else "".join(json.dumps(delta) + "\n" for delta in JUJU))
    ended = await cli("wait", *wait.split(), "--file", str(path), "--timeout", "2s", code=code)
    assert cause in " ".join(ended.stderr.split())

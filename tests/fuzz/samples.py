"""Valid input of each sort, small but with every kind of entity in it."""

import json

from cachewatch.juju.api._wire import KINDS
from cachewatch.testing import FakeJuju
from cachewatch.testing._fullstatus import full_status
from cachewatch.testing._juju_command import StatusFormatter
from tests.support.juju.fake import ticking_clock

_fake = FakeJuju(clock=ticking_clock())
_shop = _fake.add_model("shop")
_shop.add_application("web", exposed=True, config={"port": 80, "ratio": 0.5})
_shop.add_unit("web", message="prêt", ports=["80/tcp"])
_shop.add_machine(host="0")
_shop.add_application("log", subordinate=True)
_shop.add_unit("log", principal="web/0")
_shop.add_relation("log:info", "web:info")
_shop.fail_hook("log/0")
_shop.add("annotation", "application-web", annotations={"team": "payments"})
_shop.add("remote-application", "metrics", offer_url="admin/lab.metrics")
_shop.add("offer", "site", application_name="web", charm_name="web", total_connected_count=1, active_connected_count=1)
_shop.add("block", "0", message="in production", tag=f"model-{_shop.uuid}")
_shop.add("action", "1", name="backup", receiver="web/0", status="completed", results={"size": 1.5})
_shop.add("branch", "2", name="next", config={"web": [{"type": 1, "key": "port", "old": 80, "new": 81}]})

DELTAS = [[tag, "change", _shop.get(kind, name)] for tag, (_, kind, _) in KINDS.items() for name in _shop.names(kind)]
REMOVAL = ["machine", "remove", _shop.get("machine", "0/lxd/0")]
FULL_STATUS = json.loads(
    b"".join(full_status(_shop._own, _fake._state.release, admin=True, now="2025-06-01T12:00:00Z"))
)
STATUS = StatusFormatter(FULL_STATUS, utc=True).format("prod")

POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {
        "name": "web-0",
        "namespace": "shop",
        "uid": "uid-1",
        "resourceVersion": "7",
        "creationTimestamp": "2025-06-01T12:00:00Z",
        "labels": {"app": "web", "tier": "2"},
        "ownerReferences": [{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "web", "uid": "uid-2"}],
    },
    "spec": {"containers": [{"name": "web", "ports": [{"containerPort": 80}]}]},
    "status": {"phase": "Running"},
}
SECRET = {"kind": "Secret", "metadata": POD["metadata"], "data": {"password": "aHVudGVyMg=="}}

"""Serves each Website from a Deployment, and lists it in the namespace kube-public."""

import msgspec

from cachewatch import Key
from cachewatch.control import Condition, Context, Control
from cachewatch.kubernetes import Metadata

FINALIZER = "example.com/listing"


class Spec(msgspec.Struct):
    html: str
    replicas: int


class Website(msgspec.Struct, rename="camel"):
    metadata: Metadata
    spec: Spec
    api_version: str = "example.com/v1"
    kind: str = "Website"


def setup(control: Control) -> None:
    websites = control.reconciler(Website, name="websites")(reconcile)
    websites.owns("deployments")
    websites.owns("configmaps")


async def reconcile(key: Key[Website], context: Context) -> None:
    if (site := context.get(key)) is None:
        return
    listing = f"{key.scope}.{key.name}"
    if site.metadata.deletion_timestamp:
        if listed := context.get("configmaps", listing, scope="kube-public"):
            await context.delete(listed)
        await context.remove_finalizer(site, FINALIZER)
        return

    await context.add_finalizer(site, FINALIZER)
    await context.apply(config_map("kube-public", listing, {"website": key.name}))
    await context.apply(config_map(key.scope, key.name, {"index.html": site.spec.html}), owner=site)
    server = await context.apply(deployment(site), owner=site)

    ready, wanted = server.get("status", {}).get("readyReplicas", 0), site.spec.replicas
    reason = "Serving" if ready >= wanted else "Starting"
    await context.set_status(site, conditions=[Condition("Ready", ready >= wanted, reason, f"{ready} of {wanted}")])


def config_map(namespace: str, name: str, data: dict[str, str]) -> dict[str, object]:
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": namespace, "name": name}, "data": data}


def deployment(site: Website) -> dict[str, object]:
    name, labels = site.metadata.name, {"example.com/website": site.metadata.uid}
    mount = {"name": "html", "mountPath": "/usr/share/nginx/html"}
    pod = {
        "containers": [{"name": "nginx", "image": "nginx:1.28", "volumeMounts": [mount]}],
        "volumes": [{"name": "html", "configMap": {"name": name}}],
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"namespace": site.metadata.namespace, "name": name},
        "spec": {
            "replicas": site.spec.replicas,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }

"""The real server behind the calls of `FakeKubernetes`, and what the fake takes from it.

`python -m tests.support.kubernetes.real` writes the fake's `built_in.json` anew.
"""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import trio
import yaml

from cachewatch.kubernetes.api import Client, find_resource
from cachewatch.testing.kubernetes import ClusterCalls
from tests.support.kubernetes.lab import DEFINITIONS, KubeLab
from tests.support.waiting import PATIENCE

BUILT_IN = Path(__file__).parents[3] / "cachewatch/testing/kubernetes/built_in.json"
MODELLED = {
    "": "configmaps events namespaces nodes persistentvolumeclaims pods secrets serviceaccounts services",
    "apiextensions.k8s.io": "customresourcedefinitions",
    "apps": "daemonsets deployments replicasets statefulsets",
    "batch": "cronjobs jobs",
    "coordination.k8s.io": "leases",
    "networking.k8s.io": "ingresses networkpolicies",
    "policy": "poddisruptionbudgets",
    "rbac.authorization.k8s.io": "clusterrolebindings clusterroles rolebindings roles",
}
_KEPT = ("type", "format", "default", "required", "enum")
_MERGING = ("x-kubernetes-list-type", "x-kubernetes-list-map-keys", "x-kubernetes-map-type")


def served(kubeconfig):
    async def ask():
        async with Client(kubeconfig) as client:
            return (await client.discovery.served())[0]

    with ThreadPoolExecutor(1) as thread:  # the caller may be in Trio already
        return thread.submit(trio.run, ask).result()


class RealKubernetes(ClusterCalls):
    def __init__(self, lab, namespace):
        self.lab, self.namespace = lab, namespace
        self.kubeconfig = lab.directory / f"kubeconfig-{namespace}"
        config = yaml.safe_load(lab.kubeconfig.read_text())
        for each in config["contexts"]:
            each["context"]["namespace"] = namespace
        self.kubeconfig.write_text(json.dumps(config))
        self._resources = served(lab.kubeconfig)

    def request(self, method, path, body=None, content_type="application/json"):
        code, answer = self.lab.request(method, path, body, content_type)
        if code == 201 and answer["kind"] == "CustomResourceDefinition":
            self._await(answer["spec"])
        return code, answer

    def _await(self, spec):
        """The fake serves a new resource at once."""
        deadline, name = time.monotonic() + PATIENCE, f"{spec['names']['plural']}.{spec['group']}"
        while not (found := find_resource(name, self._resources)):
            assert time.monotonic() < deadline, f"{name} is never served"
            self._resources = served(self.lab.kubeconfig)
        self.lab.wait_for(found.path())

    def _served(self):
        return self._resources


def built_in(lab):
    """The server's own resources, and the structure of those that the fake models."""
    resources, schemas = [], {}
    custom = {each["metadata"]["name"] for each in lab.get(DEFINITIONS)["items"]}
    documents = {}

    def named(name, document):
        short = name.removeprefix("io.k8s.").removeprefix("api.").rpartition("pkg.")[2].removeprefix("apis.")
        if short not in schemas:
            is_open = short.endswith((".JSONSchemaProps", ".FieldsV1"))
            schemas[short] = (
                {"x-kubernetes-preserve-unknown-fields": True} if is_open else slim(document[name], document)
            )
        return short

    def slim(schema, document):
        kept = {key: schema[key] for key in (*_KEPT, *_MERGING) if key in schema}
        if reference := schema.get("allOf", [schema])[0].get("$ref"):
            kept["ref"] = named(reference.rpartition("/")[2], document)
        if "properties" in schema:
            kept["properties"] = {name: slim(each, document) for name, each in schema["properties"].items()}
        return kept | {key: slim(schema[key], document) for key in ("items", "additionalProperties") if key in schema}

    for each in served(lab.kubeconfig):
        entry = {"resource": json.loads(json.dumps(attrs.asdict(each)))}
        if each.plural in MODELLED.get(each.group, "").split():
            path = each.path().rpartition("/")[0]
            if path not in documents:
                documents[path] = lab.get(f"/openapi/v3{path}")["components"]["schemas"]
            kind = {"group": each.group, "version": each.version, "kind": each.kind}
            [name] = [n for n, s in documents[path].items() if kind in s.get("x-kubernetes-group-version-kind", ())]
            names = (other["name"].partition("/") for other in lab.get(path)["resources"])
            entry["schema"] = named(name, documents[path])
            entry["subresources"] = [sub for plural, _, sub in names if plural == each.plural and sub]
        if each.name not in custom:
            resources.append(entry)
    version = {key: lab.get("/version")[key] for key in ("major", "minor")}
    return {"version": version, "resources": resources, "schemas": dict(sorted(schemas.items()))}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, KubeLab(directory) as lab:
        text = json.dumps(built_in(lab), separators=(",", ":"))
    BUILT_IN.write_text(text.replace('{"resource":', '\n{"resource":').replace('}},"', '}},\n"') + "\n")

"""Seeded writes, queries and broken watches get the same answers from the daemon as from the API server."""

import itertools
import os
import random
import re

import pytest

from tests.support.kubernetes.lab import make_pod
from tests.support.kubernetes.pair import WIDGET_GROUP, open_pair

SEED = os.environ.get("CACHEWATCH_TEST_SEED", "0")
AGE = re.compile(r"^(\d+[ms])+$")
RESOURCES = {
    "pods": ("/api/v1", {"spec": make_pod(0)["spec"]}),
    "configmaps": ("/api/v1", {"data": {"text": "<é>"}}),
    "widgets": (f"/apis/{WIDGET_GROUP}/v1", {"apiVersion": f"{WIDGET_GROUP}/v1", "kind": "Widget"}),
}
NAMES = ["a", "a-1", "a.b", "a0", "b", "b-10", "b-9", "c"]
LABELS = {"tier": ["web", "api", "", None], "n": ["1", "3", "10", "x", None]}
# The object that ends a watch passes each of these.
LAST = {"name": "last", "labels": {"tier": "web", "n": "3"}}
WATCHED_LABELS = ["", "tier=web", "tier!=api", "tier in (web, api)", "tier notin (api,)", "n", "n>2", "n<10,tier"]
WATCHED_FIELDS = ["", "", "metadata.name!=a"]
POD_FIELDS = ["status.phase=Pending", "status.phase!=Running,spec.nodeName==node-000"]
OTHER_LABELS = ["!tier", "tier=", "tier==api,n!=1", "n>=1", "tier in web"]
OTHER_FIELDS = ["metadata.name=b", "spec.nodeName=", "spec.unknown=1", "metadata.name"]
BAD_OPTIONS = [{"resourceVersionMatch": "Exact"}, {"continue": "nonsense"}, {"limit": "many"}]
FORMS = ["", "", "Table", "PartialObjectMetadata"]


def accepting(form):
    return {"Accept": f"application/json;as={form};g=meta.k8s.io;v=v1"} if form else {}


def comparable(answer):
    """An answer without what two honest servers may differ in: ages, a list's version, and the words of a refusal."""
    if answer["kind"] == "Status":
        return answer if answer["code"] == 404 else (answer["code"], answer.get("reason"))
    if answer["kind"] == "Table":
        answer["columnDefinitions"] = [(each["name"], each["priority"]) for each in answer["columnDefinitions"] or ()]
        for row in answer["rows"] or ():
            row["cells"] = [AGE.sub("", cell) if isinstance(cell, str) else cell for cell in row["cells"]]
    if "name" not in answer["metadata"]:
        answer["metadata"] = {"continues": bool(answer["metadata"].get("continue"))}
    return {key: value or None for key, value in answer.items()}  # Go writes some empty lists as null


class Trial:
    """One resource in two namespaces. A label tells its objects from those of other tests."""

    def __init__(self, lab, pair, resource, seed):
        self.lab, self.pair, self.resource, self.random = lab, pair, resource, random.Random(f"{resource} {seed}")
        self.root, self.body = RESOURCES[resource]
        self.run = lab.namespace()
        # These two sort one way as names, and the other way as the API server's keys.
        self.namespaces = [self.run, f"{self.run}-b"]
        lab.create("/api/v1/namespaces", {"metadata": {"name": self.namespaces[1]}})
        self.existing, self.versions = set(), []

    def path(self, namespace=None):
        return f"{self.root}/namespaces/{namespace}/{self.resource}" if namespace else f"{self.root}/{self.resource}"

    def create(self, namespace, name, labels):
        labels = {key: value for key, value in labels.items() if value is not None} | {"run": self.run}
        made = self.lab.create(self.path(namespace), {"metadata": {"name": name, "labels": labels}, **self.body})
        self.versions.append(made["metadata"]["resourceVersion"])

    def write(self, count):
        choose = self.random.choice
        for _ in range(count):
            namespace, name = choose(self.namespaces), choose(NAMES)
            path, labels = f"{self.path(namespace)}/{name}", {key: choose(values) for key, values in LABELS.items()}
            action = choose(["label", "label", "status", "delete"])
            if path not in self.existing:
                self.create(namespace, name, labels)
                self.existing.add(path)
            elif action == "delete":
                self.lab.delete(path)
                self.existing.remove(path)
            elif action == "status" and self.resource == "pods":
                self.lab.patch(f"{path}/status", {"status": {"phase": choose(["Pending", "Running"])}})
            else:
                self.lab.patch(path, {"metadata": {"labels": labels}})

    def settle(self):
        self.pair.settle(self.path(), labelSelector=f"run={self.run}")

    def selection(self, labels, fields):
        namespace = self.random.choice([None, *self.namespaces])
        terms = [self.random.choice(labels), "" if namespace else f"run={self.run}"]
        fields = fields + POD_FIELDS * (self.resource == "pods")
        selectors = {"labelSelector": ",".join(filter(None, terms)), "fieldSelector": self.random.choice(fields)}
        return self.path(namespace), selectors

    def compare_get(self):
        path = f"{self.path(self.random.choice(self.namespaces))}/{self.random.choice(NAMES)}"
        headers, query = accepting(self.random.choice(FORMS)), self.random.choice([{}, {"resourceVersion": 0}])
        real, ours = (side.get(path, headers, **query) for side in self.pair.sides)
        assert (ours.status, comparable(ours.json())) == (real.status, comparable(real.json())), (path, headers, query)

    def compare_list(self):
        # Which of two mistakes a server names first is not compared.
        if self.random.random() < 0.1:
            (path, query), options = self.selection(WATCHED_LABELS, WATCHED_FIELDS), BAD_OPTIONS
        else:
            path, query = self.selection(WATCHED_LABELS * 2 + OTHER_LABELS, WATCHED_FIELDS * 4 + OTHER_FIELDS)
            version = {"resourceVersion": self.random.choice(self.versions)}
            matches = [version | {"resourceVersionMatch": match} for match in ("", "NotOlderThan", "Exact")]
            options = [{}, {"resourceVersion": 0}, *matches]
        query |= self.random.choice(options)
        form = self.random.choice(FORMS)
        headers = accepting(form.replace("Metadata", "MetadataList"))
        if form == "Table":
            query["includeObject"] = self.random.choice(["None", "Metadata", "Object"])
        real, ours = (side.get(path, headers, **query) for side in self.pair.sides)
        if ours.status == 410 and query.get("resourceVersionMatch") == "Exact":
            return  # a cache goes back less far
        assert (ours.status, comparable(ours.json())) == (real.status, comparable(real.json())), (path, headers, query)

    def compare_pages(self):
        """Later pages belong to the first, whatever is written meanwhile."""
        path, query = self.selection(["", "", *WATCHED_LABELS], WATCHED_FIELDS)
        query["limit"] = self.random.randint(1, 4)

        def items(side, page):
            assert len(page["items"]) <= query["limit"]
            yield from page["items"]
            if token := page["metadata"].get("continue"):
                following = side.get(path, **query, **{"continue": token}).json()
                assert following["metadata"].get("resourceVersion") == page["metadata"]["resourceVersion"], following
                yield from items(side, following)

        firsts = [side.get(path, **query).json() for side in self.pair.sides]
        self.write(3)
        self.settle()
        real, ours = (list(items(side, first)) for side, first in zip(self.pair.sides, firsts, strict=True))
        assert ours == real, (path, query)
        assert firsts[1]["metadata"].get("remainingItemCount") == firsts[0]["metadata"].get("remainingItemCount")

    def compare_watch(self):
        """A watch from a list's version, which hangs up every few events and resumes from the last."""
        path, query = self.selection(WATCHED_LABELS, WATCHED_FIELDS)
        form = self.random.choice(FORMS)
        lengths = [self.random.randint(1, 5) for _ in range(3)]

        def events(side, version):
            ends = 1 if "/namespaces/" in path else len(self.namespaces)
            for length in itertools.cycle(lengths):
                with side.watch(path, accepting(form), resourceVersion=version, **query) as stream:
                    for event in itertools.islice(stream, length):
                        assert event["type"] != "ERROR", event
                        value = event["object"]
                        metadata = (value["rows"][0]["object"] if form == "Table" else value)["metadata"]
                        version = metadata["resourceVersion"]
                        yield event["type"], metadata["name"], comparable(value)
                        if not (ends := ends - (metadata["name"] == LAST["name"])):
                            return

        starts = [side.get(path, **query).json()["metadata"]["resourceVersion"] for side in self.pair.sides]
        self.write(12)
        for namespace in self.namespaces:
            self.create(namespace, **LAST)
        real, ours = (list(events(side, start)) for side, start in zip(self.pair.sides, starts, strict=True))
        assert [event[:2] for event in ours] == [event[:2] for event in real], (path, form, query)
        assert ours == real, (path, form, query)
        for namespace in self.namespaces:
            self.lab.delete(f"{self.path(namespace)}/{LAST['name']}")
        self.settle()


@pytest.mark.parametrize("resource", RESOURCES)
@pytest.mark.parametrize(
    ("compare", "rounds", "repeats"),
    [(Trial.compare_get, 4, 5), (Trial.compare_list, 5, 20), (Trial.compare_pages, 8, 1), (Trial.compare_watch, 8, 1)],
)
def test_both_give_the_same_answers(kube_lab, pair, resource, compare, rounds, repeats):
    trial = Trial(kube_lab, pair, resource, SEED)
    trial.write(10)
    for _ in range(rounds):
        trial.write(4)
        trial.settle()
        for _ in range(repeats):
            compare(trial)


def test_both_agree_on_selecting_by_namespace_what_has_none(kube_lab, tmp_path):
    kube_lab.define("moons", WIDGET_GROUP, "Moon", namespaced=False)
    paths = [f"/apis/{WIDGET_GROUP}/v1/moons", "/api/v1/nodes", "/api/v1/persistentvolumes"]
    with open_pair(kube_lab, tmp_path, [f"moons.{WIDGET_GROUP}", "nodes", "pv"]) as pair:
        for side in pair.sides:
            assert [side.get(path, fieldSelector="metadata.namespace=a").status for path in paths] == [400, 400, 200]

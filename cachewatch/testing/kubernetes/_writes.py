"""One write, through the stages that the API server takes it: decode, track fields, prepare, validate and store."""

import copy
import itertools
import random
import uuid
from typing import Any

import attrs
import jsonpatch
import jsonpointer

from cachewatch.cache import at
from cachewatch.kubernetes.columns import selector_text
from cachewatch.server.kubernetes import Call, StatusError, not_found

from ._ownership import Manager, Ownership
from ._rules import complete, generation_of, rule_problems, selects
from ._schemas import decoded, schema_problems, undeclared
from ._storage import Storage, timestamp, with_metadata
from ._types import DEFINITIONS, Json, NotModelled, Type

MERGE, JSON_PATCH, APPLY = (f"application/{it}" for it in ("merge-patch+json", "json-patch+json", "apply-patch+yaml"))
_SERVERS_OWN = ("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds", "generation")
#: A PUT of these must name a version, as must that of any custom resource.
_CONDITIONAL = ("leases.coordination.k8s.io", "poddisruptionbudgets.policy", DEFINITIONS)
_DELETE_OPTIONS = {"apiVersion", "kind", "propagationPolicy", "preconditions", "gracePeriodSeconds"}
_EVICTED = {
    "type": "DisruptionTarget",
    "status": "True",
    "reason": "EvictionByEvictionAPI",
    "message": "Eviction API: evicting",
}
_CREATED_BY_PUT = ("Event", "Lease", "Service", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding")


class Supply:
    """Uids, generated names and numbers to allocate. They are the same in each run of a test."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self.number = itertools.count(2).__next__

    def uid(self) -> str:
        return str(uuid.UUID(int=self._random.getrandbits(128), version=4))

    def name(self, prefix: str) -> str:
        return prefix[:58] + "".join(self._random.choices("bcdfghjklmnpqrstvwxz2456789", k=5))


@attrs.define
class Target:
    """The object that a request names, or the collection in which it creates one. Each verb gives a status too."""

    storage: Storage
    supply: Supply
    type: Type
    call: Call

    @property
    def _namespace(self) -> str:
        return self.call.namespace if self.type.resource.namespaced else ""

    def _stored(self) -> Json | None:
        value = self.storage.tables[self.type.name].get((self._namespace, self.call.name))
        return value and value | {"apiVersion": self.call.api_version}

    def _existing(self) -> Json:
        if (value := self._stored()) is None:
            raise not_found(self.type.name, self.call.name)
        return value

    def get(self) -> Json:
        return self._scale(self._existing()) if self.call.subresource == "scale" else self._existing()

    def create(self, body: Json) -> tuple[int, Json]:
        new = self._decode(body)
        if "resourceVersion" in new["metadata"]:
            raise StatusError(500, "resourceVersion should not be set on objects to be created", reason="")
        return self._update(None, new)

    def update(self, body: Json) -> tuple[int, Json]:
        if self.call.subresource == "scale":
            return self._rescale(body)
        new, may_create = self._decode(body), not self.type.is_custom and self.type.resource.kind in _CREATED_BY_PUT
        old = self._stored() if may_create and not self.call.subresource else self._existing()
        if old and (uid := new["metadata"].get("uid")):
            self._check_preconditions(old, {"uid": uid})
        if old and "resourceVersion" not in new["metadata"] and (self.type.is_custom or self.type.name in _CONDITIONAL):
            problem = ("metadata.resourceVersion", "Invalid value: 0: must be specified for an update")
            self._refuse_invalid(self.call.name, [problem])
        return self._update(old, new)

    def patch(self, content_type: str, patch: Any) -> tuple[int, Json]:
        if content_type == APPLY and self.call.subresource != "scale":
            return self._apply(patch)
        if content_type not in (MERGE, JSON_PATCH):
            if self.type.is_custom and content_type != APPLY:
                raise StatusError(415, "the body of the request was in an unknown format")
            raise NotModelled(f"a patch of type {content_type}")
        if not isinstance(patch, dict if content_type == MERGE else list):
            raise StatusError(400, f"error decoding patch: it is not {content_type}")
        try:
            patched = (_merge_patched if content_type == MERGE else jsonpatch.apply_patch)(self.get(), patch)
        except (jsonpatch.JsonPatchException, jsonpointer.JsonPointerException, TypeError) as error:
            raise StatusError(422, f"the server rejected our request due to an error in our request: {error}") from None
        if self.call.subresource == "scale":
            return self._rescale(patched)
        return self._update(self._existing(), self._decode(patched, misfit=422))

    def delete(self, options: Json) -> tuple[int, Json]:
        old, propagation = self._existing(), options.get("propagationPolicy")
        if unknown := options.keys() - _DELETE_OPTIONS:
            raise NotModelled(f"the option {min(unknown)} of a deletion")
        if propagation not in (None, "Background", "Foreground", "Orphan"):
            self._refuse_invalid(self.call.name, [("propagationPolicy", "Unsupported value")])
        if self.type.name == "namespaces" and self.call.name in ("default", "kube-system", "kube-public"):
            raise StatusError(403, f'namespaces "{self.call.name}" is forbidden: this namespace may not be deleted')
        self._check_preconditions(old, options.get("preconditions") or {})
        left, stays = self.storage.delete(self.type.name, old, propagation, options.get("gracePeriodSeconds"))
        if stays or self.type.name in ("pods", "services", "serviceaccounts", "persistentvolumeclaims"):
            return 200, left
        return 200, _success(details={"name": self.call.name, "uid": old["metadata"]["uid"]})

    def evict(self, eviction: Json) -> tuple[int, Json]:
        if at(eviction, "metadata.name") != self.call.name:
            raise StatusError(400, "name in URL does not match name in Eviction object")
        pod, options = self._existing(), eviction.get("deleteOptions") or {}
        self._check_preconditions(pod, options.get("preconditions") or {})
        if "deletionTimestamp" not in pod["metadata"]:
            if pod["status"].get("phase") not in ("Pending", "Succeeded", "Failed"):
                self._spend_budget(pod)
            others = [each for each in at(pod, "status.conditions", ()) if each["type"] != _EVICTED["type"]]
            conditions = [*others, _EVICTED | {"lastProbeTime": None, "lastTransitionTime": timestamp()}]
            self.storage.put("pods", pod | {"status": pod["status"] | {"conditions": conditions}})
        self.delete(options | {"preconditions": None})
        return 201, _success(code=201)

    def _spend_budget(self, pod: Json) -> None:
        resource = "poddisruptionbudgets.policy"
        nearby = (
            each for (namespace, _), each in self.storage.tables[resource].items() if namespace == self._namespace
        )
        budgets = [each for each in nearby if "selector" in each["spec"] and selects(each["spec"]["selector"], pod)]
        if len(budgets) > 1:
            raise StatusError(
                500, "This pod has more than one PodDisruptionBudget, which eviction does not support.", reason=""
            )
        for budget in budgets:
            status = budget["status"]
            is_ready = any((it["type"], it["status"]) == ("Ready", "True") for it in at(pod, "status.conditions", ()))
            is_lenient = budget["spec"].get("unhealthyPodEvictionPolicy") == "AlwaysAllow"
            if not is_ready and (is_lenient or status["currentHealthy"] >= status["desiredHealthy"] > 0):
                return
            is_behind = status.get("observedGeneration", 0) < budget["metadata"]["generation"]
            if is_behind or status["disruptionsAllowed"] <= 0:
                message = "Cannot evict pod as it would violate the pod's disruption budget."
                causes = [{"reason": "DisruptionBudget"}]
                raise StatusError(429, message, causes=causes, retryAfterSeconds=10 * is_behind)
            disrupted = status.get("disruptedPods", {}) | {self.call.name: timestamp()}
            spent = {"disruptionsAllowed": status["disruptionsAllowed"] - 1, "disruptedPods": disrupted}
            self.storage.put(resource, budget | {"status": status | spent})

    def _refuse_invalid(self, name: str, problems: list[tuple[str, str]]) -> None:
        """Each problem is a field, and what is wrong with it."""
        if problems:
            said = ", ".join(f"{field}: {problem}" for field, problem in problems)
            causes = [{"field": field, "message": problem} for field, problem in problems]
            raise StatusError(422, f'{self.type.resource.kind} "{name}" is invalid: {said}', name=name, causes=causes)

    def _check_preconditions(self, old: Json, preconditions: Json) -> None:
        for field, value in preconditions.items():
            if value is not None and old["metadata"].get(field) != value:
                raise conflict(self.type.name, self.call.name, f"Precondition failed: {field} in precondition: {value}")

    def _scale(self, value: Json) -> Json:
        paths = self.type.subresources["scale"]
        fields = ("name", "namespace", "uid", "resourceVersion", "creationTimestamp")
        wanted = at(value, paths["specReplicasPath"][1:])
        if wanted is None and self.call.verb == "get":
            raise StatusError(500, f"the spec replicas field {paths['specReplicasPath']!r} does not exist")
        selector = (
            at(value, paths.get("labelSelectorPath", "")[1:])
            if self.type.is_custom
            else selector_text(value["spec"]["selector"])
        )
        return {
            "kind": "Scale",
            "apiVersion": "autoscaling/v1",
            "metadata": {name: item for name, item in value["metadata"].items() if name in fields},
            "spec": {"replicas": wanted} if wanted else {},
            "status": {"replicas": at(value, paths["statusReplicasPath"][1:], 0)}
            | ({"selector": selector} if selector else {}),
        }

    def _rescale(self, scale: Json) -> tuple[int, Json]:
        old, patch = self._existing(), at(scale, "spec.replicas", 0)
        if at(scale, "metadata.name") != self.call.name or type(patch) is not int:
            raise StatusError(400, "expected a Scale with the name in the URL, and a whole number of replicas")
        self._refuse_invalid(self.call.name, [("spec.replicas", "Invalid value: negative")] * (patch < 0))
        for name in reversed(self.type.subresources["scale"]["specReplicasPath"].split(".")[1:]):
            patch = {name: patch}
        new = with_metadata(_merge_patched(old, patch), resourceVersion=at(scale, "metadata.resourceVersion"))
        claims = bool(at(scale, "spec.replicas"))  # a Scale leaves 0 out, so then nobody owns the field
        return 200, self._scale(self._update(old, self._decode(new), claims=claims)[1])

    def _decode(self, body: Any, misfit: int = 400) -> Json:
        resource, head = self.type.resource, {"apiVersion": self.call.api_version, "kind": self.type.resource.kind}
        given = body if self.type.is_custom or not isinstance(body, dict) else head | body
        if not isinstance(given, dict) or any(given.get(name) != value for name, value in head.items()):
            raise StatusError(
                400, f"expected an object with apiVersion {resource.api_version} and kind {resource.kind}"
            )
        try:
            for path in undeclared(given, self.type.schema) if self.call.option("fieldValidation") == "Strict" else ():
                raise StatusError(400, f'strict decoding error: unknown field "{path[1:]}"')
            given = given | {"metadata": given.get("metadata") or {}}
            new: Json = decoded(given, self.type.schema, built_in=not self.type.is_custom)
        except StatusError as error:
            raise StatusError(misfit, str(error)) from None
        if resource.namespaced and new["metadata"].get("namespace", self._namespace) != self._namespace:
            raise StatusError(
                400, "the namespace of the provided object does not match the namespace sent on the request"
            )
        if self.call.verb != "create" and new["metadata"].get("name") != self.call.name:
            raise StatusError(400, f"the name of the object does not match the name on the URL ({self.call.name})")
        return with_metadata(new, namespace=self._namespace or None)

    def _ownership(self, old: Json | None, operation: str) -> Ownership:
        manager = Manager(self.call.option("fieldManager") or "cachewatch", operation, self.call.subresource)
        return Ownership(old, self.type, manager)

    def _update(self, old: Json | None, new: Json, *, claims: bool = True) -> tuple[int, Json]:
        entries, version = at(new, "metadata.managedFields"), at(new, "metadata.resourceVersion")
        is_current = old and version in (None, old["metadata"]["resourceVersion"])
        managed = old
        if old and entries == [{}] and not self.call.subresource:  # this clears them
            managed = with_metadata(old, managedFields=None)
        elif is_current and not self.call.subresource and entries not in (None, at(old, "metadata.managedFields")):
            raise NotModelled("a change to metadata.managedFields, other than clearing it")
        ownership = self._ownership(managed, "Update")
        ownership.update(new, claims=claims)
        return self._store(old, new, ownership)

    def _apply(self, wanted: Any) -> tuple[int, Json]:
        old = self._existing() if self.call.subresource else self._stored()
        if not self.call.option("fieldManager"):
            raise StatusError(
                422, 'PatchOptions "" is invalid: fieldManager: Required value: is required for apply patch'
            )
        if at(wanted, "kind") is None or at(wanted, "apiVersion") is None or at(wanted, "metadata.managedFields"):
            raise StatusError(
                400, "an applied object needs apiVersion and kind, and metadata.managedFields must be nil"
            )
        for path in undeclared(wanted, self.type.schema, typed=True):
            raise StatusError(
                500, f"failed to create typed patch object: {path}: not as the schema declares", reason=""
            )
        if old is None and (uid := at(wanted, "metadata.uid")):
            raise conflict(self.type.name, self.call.name, f"uid mismatch: no object has the uid {uid}")
        ownership = self._ownership(old, "Apply")
        merged = ownership.apply(wanted, force=bool(self.call.flag("force")))
        misfit = 400 if at(merged, "metadata.name") != self.call.name else 500
        return self._store(old, self._decode(merged, misfit), ownership)

    def _store(self, old: Json | None, new: Json, ownership: Ownership) -> tuple[int, Json]:
        type = self.type
        new = copy.deepcopy(self._as_created(new) if old is None else self._as_updated(old, new))
        complete(type, new, old, self.supply.number)
        entries = ownership.entries(self.call.api_version, timestamp())
        new = with_metadata(new, generation=generation_of(type, new, old), managedFields=None)
        name = new["metadata"]["name"]
        self._refuse_invalid(name, schema_problems(new, old, type.schema))
        self._refuse_invalid(name, list(rule_problems(type, new, old)))
        if old is None and (self._namespace, name) in self.storage.tables[type.name]:
            raise StatusError(409, f'{type.name} "{name}" already exists', reason="AlreadyExists", name=name)
        is_same = old and with_metadata(old, managedFields=None) == new
        if old and is_same and _timeless(entries) == _timeless(at(old, "metadata.managedFields", [])):
            return 200, old
        return 201 if old is None else 200, self.storage.put(type.name, with_metadata(new, managedFields=entries))

    def _as_created(self, new: Json) -> Json:
        metadata, tables = new["metadata"], self.storage.tables
        if self.type.resource.namespaced:
            if (namespace := tables["namespaces"].get(("", self._namespace))) is None:
                raise not_found("namespaces", self._namespace)
            if "deletionTimestamp" in namespace["metadata"]:
                message = f"unable to create new content in namespace {self._namespace} because it is being terminated"
                raise StatusError(403, message, causes=[{"reason": "NamespaceTerminating"}])
        if at(tables[DEFINITIONS].get(("", self.type.name)), "metadata.deletionTimestamp"):
            raise StatusError(403, "create not allowed while custom resource definition is terminating")
        if "name" not in metadata and "generateName" not in metadata:
            self._refuse_invalid("", [("metadata.name", "Required value: name or generateName is required")])
        if "status" in self.type.subresources and self.type.name != "nodes":
            new = {name: item for name, item in new.items() if name != "status"}
            new = decoded(new, self.type.schema, built_in=not self.type.is_custom)
        name = metadata.get("name") or self.supply.name(metadata["generateName"])
        fresh = {"name": name, "uid": self.supply.uid(), "creationTimestamp": timestamp(), "resourceVersion": None}
        return with_metadata(new, **dict.fromkeys(_SERVERS_OWN) | fresh)

    def _as_updated(self, old: Json, new: Json) -> Json:
        before, version = old["metadata"], old["metadata"]["resourceVersion"]
        if new["metadata"].get("resourceVersion", version) != version:
            why = "the object has been modified; please apply your changes to the latest version and try again"
            raise conflict(self.type.name, self.call.name, why)
        if "status" in self.type.subresources:
            rest, status = (old, new) if self.call.subresource == "status" else (new, old)
            given = new["metadata"]
            new = {name: item for name, item in rest.items() if name != "status"}
            new |= {"status": status["status"]} if "status" in status else {}
            differs = any(given.get(name) != before.get(name) for name in ("labels", "annotations", "finalizers"))
            if differs and rest is old and not self.type.is_custom:
                raise NotModelled("a change to metadata through the status of a built-in kind")
        kept = {name: before[name] for name in _SERVERS_OWN if name in before}
        return with_metadata(new, **kept, uid=new["metadata"].get("uid", before["uid"]), resourceVersion=version)


def conflict(resource: str, name: str, why: str) -> StatusError:
    return StatusError(409, f'Operation cannot be fulfilled on {resource} "{name}": {why}', name=name)


def _timeless(entries: list[Json]) -> list[Json]:
    return sorted(
        (each | {"time": ""} for each in entries),
        key=lambda it: (it["manager"], it["operation"], it.get("subresource", "")),
    )


def _merge_patched(value: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    value = value if isinstance(value, dict) else {}
    kept = {name: item for name, item in value.items() if name not in patch}
    return kept | {name: _merge_patched(value.get(name), item) for name, item in patch.items() if item is not None}


def _success(**fields: object) -> Json:
    return {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success", **fields}

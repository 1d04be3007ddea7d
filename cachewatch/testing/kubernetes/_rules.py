"""What the server adds to an object as it stores it, and what it refuses beyond the object's schema."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from cachewatch.cache import Requirement, at

from ._checks import DATA_KEY, QUALIFIED, SHORT, SUBDOMAIN, Problems, label_problems, misspelt, part_problems
from ._defaults import amount_of
from ._schemas import PRESERVES, schema_problems, undeclared
from ._types import DEFINITIONS, Json, NotModelled, Type

#: The finalizer of a PersistentVolumeClaim.
IN_USE = "kubernetes.io/pvc-protection"

_SEGMENT = r"(?!\.\.?\Z)[^/%]+"
_NAMES = {
    "Namespace": SHORT,
    "Service": f"(?=[a-z]){SHORT}",
    "StatefulSet": SHORT,
    "CronJob": rf"(?=.{{1,52}}\Z){SUBDOMAIN}",
    **dict.fromkeys(("Event", "PodDisruptionBudget", "Role", "RoleBinding"), _SEGMENT),
    **dict.fromkeys(("ClusterRole", "ClusterRoleBinding"), _SEGMENT),
}
_IMMUTABLE = {
    "ClusterRoleBinding": "roleRef",
    "CustomResourceDefinition": "spec.scope spec.names.kind",
    "DaemonSet": "spec.selector",
    "Deployment": "spec.selector",
    "Job": "spec.selector spec.completionMode spec.template.spec.containers spec.template.spec.initContainers"
    " spec.template.spec.volumes spec.template.spec.restartPolicy spec.template.spec.serviceAccountName",
    "PersistentVolumeClaim": "spec.accessModes spec.volumeMode spec.selector",
    "ReplicaSet": "spec.selector",
    "RoleBinding": "roleRef",
    "Secret": "type",
    "StatefulSet": "spec.selector spec.serviceName spec.volumeClaimTemplates spec.podManagementPolicy",
}
_CHANGEABLE_IN_POD = ("activeDeadlineSeconds", "tolerations", "terminationGracePeriodSeconds", "schedulingGates")
_WITH_GENERATION = re.compile(
    "CronJob|CustomResourceDefinition|DaemonSet|Deployment|Ingress|Job|NetworkPolicy|Pod|PodDisruptionBudget"
    "|ReplicaSet|StatefulSet"
)
_OPERATORS: Json = {"In": "in", "NotIn": "notin", "Exists": "exists", "DoesNotExist": "absent"}
_INT_OR_STRING, _LIST_TYPE, _KEYS = (f"x-kubernetes-{it}" for it in ("int-or-string", "list-type", "list-map-keys"))
_FORBIDDEN = ("$ref", "additionalItems", "definitions", "dependencies", "id", "patternProperties")
_KEYWORDS: dict[str, Any] = {
    name: cls
    for cls, names in {
        str: f"type title description format pattern {_LIST_TYPE} x-kubernetes-map-type",
        bool: f"nullable uniqueItems exclusiveMinimum exclusiveMaximum {PRESERVES} {_INT_OR_STRING}"
        " x-kubernetes-embedded-resource",
        int: "minLength maxLength minItems maxItems minProperties maxProperties",
        int | float: "minimum maximum multipleOf",
        list: f"required enum allOf anyOf oneOf {_KEYS} x-kubernetes-validations",
        dict: "properties items not externalDocs",
        dict | bool: "additionalProperties",
        object: f"default example {' '.join(_FORBIDDEN)}",
    }.items()
    for name in names.split()
}
_STRUCTURAL = ("type", "title", "description", "default", "nullable", "additionalProperties")
#: Look-arounds and back-references, which Go's expressions lack.
_BEYOND_GO = re.compile(r"(?<!\\)(\\\\)*(\(\?<?[=!]|\\[1-9](?!\d))")


def selector_terms(selector: Json) -> list[Requirement]:
    terms = [Requirement(key, "in", frozenset({value})) for key, value in selector.get("matchLabels", {}).items()]
    for each in selector.get("matchExpressions", ()):
        terms.append(Requirement(each["key"], _OPERATORS[each["operator"]], frozenset(each.get("values", ()))))
    return terms


def selects(selector: Json, value: Json) -> bool:
    return all(term.matches(at(value, "metadata.labels", {})) for term in selector_terms(selector))


def generation_of(type: Type, new: Json, old: Json | None) -> int | None:
    if old is None:
        return 1 if type.is_custom or _WITH_GENERATION.fullmatch(type.resource.kind) else None

    def counted(value: Json) -> object:
        if type.name == "deployments.apps":
            return value["spec"], value["metadata"].get("annotations")
        ignored = ("apiVersion", "metadata", "status" if "status" in type.subresources else "")
        return {name: item for name, item in value.items() if name not in ignored}

    generation: int | None = old["metadata"].get("generation")
    return generation and generation + (counted(new) != counted(old))


def complete(type: Type, new: Json, old: Json | None, allocate: Callable[[], int]) -> None:
    """What the server's admission and allocators add."""
    metadata, spec = new["metadata"], new.get("spec", {})
    match type.name:
        case "namespaces":
            spec["finalizers"] = ["kubernetes"]
            metadata.setdefault("labels", {})["kubernetes.io/metadata.name"] = metadata["name"]
        case "pods" if old is None:
            if "priorityClassName" in spec or "runtimeClassName" in spec:
                raise NotModelled("a Pod's priority class or runtime class")
            new["status"] = {"phase": "Pending", "qosClass": _quality(spec)}
            spec |= {"priority": 0, "preemptionPolicy": "PreemptLowerPriority"}
            for taint in ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"):
                given = spec.setdefault("tolerations", [])
                if not any(
                    it.get("key", taint) == taint and it.get("effect", "NoExecute") == "NoExecute" for it in given
                ):
                    given.append({"key": taint, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300})
        case "nodes" if old is None:
            unready = {"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}
            spec["taints"] = [*(each for each in spec.get("taints", ()) if each != unready), unready]
        case "persistentvolumeclaims" if old is None:
            metadata["finalizers"] = [*dict.fromkeys([*metadata.get("finalizers", ()), IN_USE])]
        case "daemonsets.apps":
            key = "deprecated.daemonset.template.generation"
            has_changed = spec["template"] != at(old, "spec.template")
            count = int(at(old, "metadata.annotations", {}).get(key, 0)) + has_changed
            metadata.setdefault("annotations", {})[key] = str(count)
        case "jobs.batch" if not spec["manualSelector"]:
            labels = spec["template"]["metadata"].setdefault("labels", {})
            if metadata.get("labels", {}) == labels:
                metadata["labels"] = labels
            for prefix in ("", "batch.kubernetes.io/"):
                labels |= {f"{prefix}controller-uid": metadata["uid"], f"{prefix}job-name": metadata["name"]}
            spec.setdefault("selector", {"matchLabels": {"batch.kubernetes.io/controller-uid": metadata["uid"]}})
        case "services" if spec["type"] != "ExternalName":
            _complete_service(spec, old, allocate)
        case name if name == DEFINITIONS:
            conditions = [{"type": each, "status": "True"} for each in ("NamesAccepted", "Established")]
            stored = [
                *at(old, "status.storedVersions", ()),
                *(v["name"] for v in spec.get("versions", ()) if v["storage"]),
            ]
            new["status"] = {
                "acceptedNames": spec["names"],
                "conditions": conditions,
                "storedVersions": [*dict.fromkeys(stored)],
            }


def _complete_service(spec: Json, old: Json | None, allocate: Callable[[], int]) -> None:
    _drop_what_the_type_lacks(spec, at(old, "spec", spec))
    is_bare = spec.get("clusterIP") == "None" and "selector" not in spec
    if not is_bare and (spec.get("ipFamilyPolicy") == "RequireDualStack" or "IPv6" in spec.get("ipFamilies", ())):
        raise NotModelled("a Service with IPv6")
    address = spec.get("clusterIP") or at(old, "spec.clusterIP") or "10.96.{}.{}".format(*divmod(allocate(), 256))
    policy = spec.setdefault("ipFamilyPolicy", "RequireDualStack" if is_bare else "SingleStack")
    families = ["IPv4", "IPv6"] if is_bare and policy != "SingleStack" else ["IPv4"]
    spec |= {"clusterIP": address, "clusterIPs": [address], "ipFamilies": families}
    if spec.get("allocateLoadBalancerNodePorts", spec["type"] == "NodePort"):
        held = {each.get("name"): each.get("nodePort") for each in at(old, "spec.ports", ())}
        for port in spec.get("ports", ()):
            port["nodePort"] = port.get("nodePort") or held.get(port.get("name")) or 30000 + allocate()


def _drop_what_the_type_lacks(spec: Json, before: Json) -> None:
    """Of a Service whose type changes, unless the same write changes that too."""
    if spec["type"] == before["type"]:
        return
    names = ["allocateLoadBalancerNodePorts", "loadBalancerClass"] if before["type"] == "LoadBalancer" else []
    if spec["type"] == "ClusterIP":
        names += [] if "externalIPs" in spec else ["externalTrafficPolicy"]
        held = {port.get("nodePort") for port in before.get("ports", ())}
        for port in spec.get("ports", ()):
            if port.get("nodePort") in held:
                port.pop("nodePort", None)
    for name in names:
        if spec.get(name) == before.get(name):
            spec.pop(name, None)


def _quality(spec: Json) -> str:
    containers = (*spec.get("containers", ()), *spec.get("initContainers", ()))
    pairs = [
        (at(it, f"resources.requests.{name}"), at(it, f"resources.limits.{name}"))
        for it in containers
        for name in ("cpu", "memory")
    ]
    if all(request and request == limit for request, limit in pairs):
        return "Guaranteed"
    return "Burstable" if any(map(any, pairs)) else "BestEffort"


def rule_problems(type: Type, new: Json, old: Json | None) -> Problems:
    kind = "" if type.is_custom else type.resource.kind
    yield from _metadata_problems(kind, new["metadata"], old["metadata"] if old else {})
    if not type.is_custom:
        # The rest takes the parts to be sound.
        yield from list(part_problems(new, type.schema)) or _kind_problems(kind, new)
        yield from _change_problems(kind, new, old) if old else ()


def _metadata_problems(kind: str, new: Json, old: Json) -> Problems:
    annotations = new.get("annotations", {})
    finalizers, owners = new.get("finalizers", ()), new.get("ownerReferences", ())
    yield from misspelt("metadata.name", _NAMES.get(kind, SUBDOMAIN), [new["name"]])
    yield from label_problems("metadata.labels", new.get("labels", {}))
    yield from misspelt("metadata.annotations", QUALIFIED, map(str.lower, annotations))
    standard = f"(?=.*/){QUALIFIED}|kubernetes|orphan|foregroundDeletion"
    is_core = kind in ("ConfigMap", "Namespace", "Node", "PersistentVolumeClaim", "Pod", "Secret", "Service")
    yield from misspelt("metadata.finalizers", standard if is_core else QUALIFIED, finalizers)
    if sum(len(f"{key}{value}".encode()) for key, value in annotations.items()) > 2**18:
        yield "metadata.annotations", "Too long: may not be more than 262144 bytes"
    if not all(owner[field] for owner in owners for field in ("apiVersion", "kind", "name", "uid")):
        yield "metadata.ownerReferences", "Invalid value: apiVersion, kind, name and uid must not be empty"
    if sum(owner.get("controller", False) for owner in owners) > 1:
        yield "metadata.ownerReferences", "Invalid value: Only one reference can have Controller set to true"
    if "deletionTimestamp" in old and set(finalizers) - set(old.get("finalizers", ())):
        yield "metadata.finalizers", "Forbidden: no new finalizers can be added if the object is being deleted"
    for field in ("uid", "deletionTimestamp") if old else ():
        if new.get(field) != old.get(field):
            yield f"metadata.{field}", "Invalid value: field is immutable"


def _kind_problems(kind: str, new: Json) -> Problems:
    spec = new.get("spec", {})
    if template := new if kind == "Pod" else spec.get("template") or at(spec, "jobTemplate.spec.template"):
        yield from _pod_problems(kind, template, spec.get("volumeClaimTemplates", []))
        if "selector" in spec and not (selector_terms(spec["selector"]) and selects(spec["selector"], template)):
            yield "spec.template.metadata.labels", "Invalid value: `selector` does not match template `labels`"
    match kind:
        case "ConfigMap" | "Secret":
            data = new.get("data", {}) | new.get("binaryData", {})
            yield from misspelt("data", DATA_KEY, data)
            size = sum(len(each.encode()) for each in data.values())
            if (size * 0.75 - 2 if kind == "Secret" else size) > 2**20:  # a Secret's is in base64, perhaps padded
                yield "data", "Too long: may not be more than 1048576 bytes"
        case "Event" if not new["eventTime"]:
            if (new["involvedObject"].get("namespace") or "default") != new["metadata"]["namespace"]:
                yield "involvedObject.namespace", "Invalid value: does not match event.namespace"
        case "CustomResourceDefinition":
            yield from _definition_problems(new)


def _pod_problems(kind: str, template: Json, claims: list[Json]) -> Problems:
    spec, where = template["spec"], "spec" if kind == "Pod" else "spec.template.spec"
    containers = [*spec.get("containers", ()), *spec.get("initContainers", ())]
    names = [each["name"] for each in containers]
    if len(set(names)) < len(names):
        yield f"{where}.containers.name", "Duplicate value"
    volumes = {each["name"] for each in spec.get("volumes", ())}
    volumes |= {at(each, "metadata.name") for each in claims}
    if "activeDeadlineSeconds" in spec and kind not in ("Pod", "Job", "CronJob"):
        yield f"{where}.activeDeadlineSeconds", f"Forbidden: it is not supported in a {kind}"
    for mount in (mount for each in containers for mount in each.get("volumeMounts", ())):
        if mount["name"] not in volumes:
            yield f"{where}.containers.volumeMounts.name", f"Not found: {mount['name']!r}"
    allowed = {"Pod": ".*", "Job": "Never|OnFailure", "CronJob": "Never|OnFailure"}.get(kind, "Always")
    yield from misspelt(f"{where}.restartPolicy", allowed, [spec["restartPolicy"]])


def _change_problems(kind: str, new: Json, old: Json) -> Problems:
    fields = _IMMUTABLE.get(kind, "").split() + (["immutable", "data", "binaryData"] if old.get("immutable") else [])
    if kind == "Service" and "ExternalName" not in (new["spec"]["type"], old["spec"]["type"]):
        fields.append("spec.clusterIP")
    if kind == "Job" and old["spec"]["completionMode"] != "Indexed":
        fields.append("spec.completions")
    if kind == "Job" and (not old["spec"]["suspend"] or at(old, "status.startTime")):
        fields.append("spec.template")
    if kind == "PersistentVolumeClaim":
        fields += [field for field in ("spec.storageClassName", "spec.volumeName") if at(old, field)]
        before, after = (amount_of(at(each, "spec.resources.requests.storage", 0)) for each in (old, new))
        if after != before and at(old, "status.phase") == "Bound":
            raise NotModelled("resizing a claim, which depends on its storage class")
        fields += ["spec.resources"] if after != before else []
    yield from ((field, "Invalid value: field is immutable") for field in fields if at(new, field) != at(old, field))

    def fixed(pod: Json) -> Json:
        spec = {name: item for name, item in pod["spec"].items() if name not in _CHANGEABLE_IN_POD}
        return spec | {n: [each | {"image": ""} for each in spec.get(n, ())] for n in ("containers", "initContainers")}

    if kind == "Pod" and fixed(new) != fixed(old):
        yield "spec", "Forbidden: pod updates may not change fields other than images, deadlines and tolerations"


def _definition_problems(definition: Json) -> Problems:
    """Mostly, JSON Schema that is not structural."""
    spec, names = definition["spec"], definition["spec"]["names"]
    if definition["metadata"]["name"] != f"{names['plural']}.{spec['group']}":
        yield "metadata.name", 'Invalid value: must be spec.names.plural+"."+spec.group'
    yield from misspelt("spec.scope", "Namespaced|Cluster", [spec["scope"]])
    yield from misspelt("spec.group", rf"(?=.*\.){SUBDOMAIN}", [spec["group"]])
    words = [names["plural"], names["singular"], names["kind"].lower(), *names.get("shortNames", ())]
    yield from misspelt("spec.names", f"(?=[a-z]){SHORT}", words)
    if sum(each["storage"] for each in spec["versions"]) != 1:
        yield "spec.versions", "Invalid value: must have exactly one version marked as storage version"
    for place, version in enumerate(spec["versions"]):
        where, schema = f"spec.versions[{place}]", version.get("schema", {}).get("openAPIV3Schema", {})
        yield from misspelt(f"{where}.name", f"(?=[a-z]){SHORT}", [version["name"]])
        for column in version.get("additionalPrinterColumns", ()):
            field = f"{where}.additionalPrinterColumns"
            yield from misspelt(f"{field}.type", "integer|number|string|boolean|date", [column["type"]])
            yield from misspelt(f"{field}.jsonPath", r"\..*", [column["jsonPath"]])
        parts = list(_schema_parts(schema, f"{where}.schema.openAPIV3Schema"))
        problems = [(f"{path}.{name}", text) for path, part in parts for name, text in _structure_problems(part)]
        yield from problems or (each for path, part in parts for each in _default_problems(part, f"{path}.default"))
        metadata = schema.get("properties", {}).get("metadata", {})
        if metadata.get("properties", {}).keys() - {"name", "generateName"}:
            yield f"{where}.schema", "Forbidden: of metadata, only name and generateName may be specified"


def _schema_parts(schema: Any, path: str) -> Iterator[tuple[str, Json]]:
    for name, value in schema.items() if isinstance(schema, dict) else [("", None)]:
        if not isinstance(value, _KEYWORDS.get(name, ())):
            raise NotModelled(f"{path}.{name} = {value!r:.80}, which a server refuses or drops")
    yield path, schema
    for name, inner in schema.get("properties", {}).items():
        yield from _schema_parts(inner, f"{path}.properties[{name}]")
    for name in ("items", "additionalProperties"):
        yield from _schema_parts(schema[name], f"{path}.{name}") if isinstance(schema.get(name), dict) else ()


def _structure_problems(schema: Json) -> Problems:
    items, list_type = schema.get("items", {}), schema.get(_LIST_TYPE)
    if "type" in schema or not (schema.get(_INT_OR_STRING) or schema.get(PRESERVES)):
        yield from misspelt("type", "array|boolean|integer|number|object|string", [schema.get("type", "")])
    if schema.get("type") == "array" and "items" not in schema:
        yield "items", "Required value: must be specified"
    yield from ((name, "Forbidden: it is not supported") for name in (*_FORBIDDEN, "uniqueItems") if schema.get(name))
    if schema.get("properties") and schema.get("additionalProperties", True) is not True:
        yield "additionalProperties", "Forbidden: additionalProperties and properties are mutual exclusive"
    if schema.get(PRESERVES) is False:
        yield PRESERVES, "Invalid value: must be true or undefined"
    if _BEYOND_GO.search(schema.get("pattern", "")):
        yield "pattern", "Invalid value: invalid or unsupported Perl syntax"
    for name in () if schema.get(_INT_OR_STRING) else ("allOf", "anyOf", "oneOf"):
        for field in (field for each in schema.get(name, ()) for field in _STRUCTURAL if each.get(field)):
            yield f"{name}.{field}", "Forbidden: must be empty to be structural"
    if (list_type == "map") != bool(schema.get(_KEYS)):
        yield _KEYS, f"Invalid value: must be given if, and only if, {_LIST_TYPE} is map"
    for key in schema.get(_KEYS, ()):
        if key not in items.get("required", ()) and "default" not in items.get("properties", {}).get(key, ()):
            yield _KEYS, f"Required value: {key} must have a default or be a required property"
    if list_type == "set" and items.get("type") == "object" and items.get("x-kubernetes-map-type") != "atomic":
        yield "items.x-kubernetes-map-type", "Invalid value: must be atomic as item of a set"


def _default_problems(schema: Json, path: str) -> Problems:
    if schema.get("default") is not None:
        yield from (
            (path, "Invalid value: must not have unknown fields") for _ in undeclared(schema["default"], schema)
        )
        try:
            yield from ((path, problem) for _, problem in schema_problems(schema["default"], None, schema))
        except NotModelled:
            return  # an object that gets the default will raise it

"""What the server refuses in the parts of built-in objects, by the name of each part's type, beyond their schemas."""

import base64
import ipaddress
import json
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from ._defaults import amount_of
from ._types import Json, NotModelled

#: Each is a field, and what is wrong with it.
Problems: TypeAlias = Iterator[tuple[str, str]]

_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_WORD = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
SUBDOMAIN = rf"(?=[^/]{{1,253}}(/|\Z)){_LABEL}(\.{_LABEL})*"
QUALIFIED = f"({SUBDOMAIN}/)?{_WORD}"
SHORT = rf"(?=.{{1,63}}\Z){_LABEL}"
DATA_KEY = r"(?!\.\.|\.\Z)[-._a-zA-Z0-9]{1,253}"
_VALUE = f"({_WORD})?"
_PORT_NAME = rf"(?=.{{1,15}}\Z)(?=.*[a-z])(?!.*--){_LABEL}"
_BELOW = r"(?!/)(?!(.*/)?\.\.(/|\Z)).*"
_PERCENT = r"0*(\d\d?|100)%"
_CRON_PART = r"([*?]|(\d+|[A-Za-z]{3})(-(\d+|[A-Za-z]{3}))?)(/0*[1-9]\d*)?"
_CRON = (
    rf"@(yearly|annually|monthly|weekly|daily|midnight|hourly|every \S+)|\s*({_CRON_PART}(,{_CRON_PART})*(\s+|\Z)){{5}}"
)
_FIELD_PATH = (
    r"metadata\.(name|namespace|uid|(labels|annotations)\['.+'\])|spec\.(nodeName|serviceAccountName)"
    r"|status\.(host|pod)IPs?"
)

_NATURAL, _POSITIVE, _PORT, _MODE = range(2**63), range(1, 2**63), range(1, 2**16), range(0o1000)
_ID, _WEIGHT = range(2**31), range(1, 101)

#: The numbers and the spellings that a field may have. In a list, each item must.
_ALLOWED: dict[str, range | str | tuple[range, str]] = {
    "ClientIPConfig.timeoutSeconds": range(1, 86401),
    "ConfigMapEnvSource.name SecretEnvSource.name ConfigMapKeySelector.name SecretKeySelector.name": SUBDOMAIN,
    "ConfigMapKeySelector.key SecretKeySelector.key": DATA_KEY,
    "ConfigMapVolumeSource.defaultMode SecretVolumeSource.defaultMode ProjectedVolumeSource.defaultMode": _MODE,
    "Container.name ServicePort.name Volume.name PodSpec.hostname PodSpec.subdomain": SHORT,
    "Container.restartPolicy": "Always|Never|OnFailure",
    "ContainerPort.containerPort ContainerPort.hostPort GRPCAction.port ServicePort.port": _PORT,
    "ContainerPort.name ServiceBackendPort.name": _PORT_NAME,
    "CronJobSpec.schedule": _CRON,
    "CronJobSpec.startingDeadlineSeconds CronJobSpec.successfulJobsHistoryLimit": _NATURAL,
    "CronJobSpec.failedJobsHistoryLimit JobSpec.ttlSecondsAfterFinished JobSpec.activeDeadlineSeconds": _NATURAL,
    "DaemonSetSpec.minReadySeconds DaemonSetSpec.revisionHistoryLimit": _NATURAL,
    "DeploymentSpec.replicas DeploymentSpec.minReadySeconds DeploymentSpec.revisionHistoryLimit": _NATURAL,
    "EnvVar.name EnvFromSource.prefix": "[ -<>-~]*",
    "HTTPGetAction.port TCPSocketAction.port ServicePort.targetPort NetworkPolicyPort.port": (_PORT, _PORT_NAME),
    "HTTPHeader.name": "[-A-Za-z0-9]+",
    "IngressRule.host IngressTLS.hosts": rf"|(?![\d.]+\Z)(\*\.)?{SUBDOMAIN}",
    "IngressServiceBackend.name": f"(?=[a-z]){SHORT}",
    "IngressSpec.ingressClassName PodSpec.serviceAccountName PodSpec.nodeName": SUBDOMAIN,
    "JobSpec.parallelism JobSpec.completions JobSpec.backoffLimit LeaseSpec.leaseTransitions": _NATURAL,
    "KeyToPath.mode DownwardAPIVolumeFile.mode DownwardAPIVolumeSource.defaultMode": _MODE,
    "KeyToPath.path DownwardAPIVolumeFile.path VolumeMount.subPath VolumeMount.subPathExpr": _BELOW,
    "LabelSelectorRequirement.key NodeSelectorRequirement.key Taint.key Toleration.key": QUALIFIED,
    "LabelSelectorRequirement.operator": "In|NotIn|Exists|DoesNotExist",
    "LabelSelectorRequirement.values Taint.value Toleration.value": _VALUE,
    "LeaseSpec.leaseDurationSeconds PodSpec.activeDeadlineSeconds TopologySpreadConstraint.maxSkew": _POSITIVE,
    "PersistentVolumeClaimSpec.accessModes": "ReadWriteOnce|ReadOnlyMany|ReadWriteMany|ReadWriteOncePod",
    "PersistentVolumeClaimSpec.storageClassName IngressTLS.secretName": f"|{SUBDOMAIN}",
    "PodAffinityTerm.topologyKey": QUALIFIED,
    "PodDisruptionBudgetSpec.minAvailable PodDisruptionBudgetSpec.maxUnavailable": (_NATURAL, _PERCENT),
    "PodSecurityContext.runAsUser PodSecurityContext.runAsGroup PodSecurityContext.fsGroup": _ID,
    "PodSecurityContext.supplementalGroups SecurityContext.runAsUser SecurityContext.runAsGroup": _ID,
    "PreferredSchedulingTerm.weight WeightedPodAffinityTerm.weight": _WEIGHT,
    "Probe.initialDelaySeconds Probe.timeoutSeconds Probe.periodSeconds Probe.failureThreshold": _NATURAL,
    "ReplicaSetSpec.replicas StatefulSetSpec.replicas StatefulSetSpec.minReadySeconds": _NATURAL,
    "RoleRef.kind": "Role|ClusterRole",
    "RollingUpdateDaemonSet.maxSurge RollingUpdateDaemonSet.maxUnavailable": (_NATURAL, _PERCENT),
    "RollingUpdateDeployment.maxSurge": (_NATURAL, r"\d+%"),
    "RollingUpdateDeployment.maxUnavailable": (_NATURAL, _PERCENT),
    "RollingUpdateStatefulSetStrategy.partition StatefulSetOrdinals.start": _NATURAL,
    "ServiceAccountTokenProjection.expirationSeconds": range(600, 2**32 + 1),
    "ServiceBackendPort.number NetworkPolicyPort.endPort": _PORT,
    "ServicePort.nodePort": range(30000, 32768),
    "ServiceSpec.externalName": rf"{SUBDOMAIN}\.?",
    "StatefulSetPersistentVolumeClaimRetentionPolicy.whenDeleted": "Retain|Delete",
    "StatefulSetPersistentVolumeClaimRetentionPolicy.whenScaled": "Retain|Delete",
    "StatefulSetSpec.serviceName": f"|{SHORT}",
    "Subject.kind": "ServiceAccount|User|Group",
}
_ALLOWED_IN = {field: allowed for fields, allowed in _ALLOWED.items() for field in fields.split()}
_LABEL_MAPS = ("LabelSelector.matchLabels", "PodSpec.nodeSelector", "ServiceSpec.selector")
#: Beyond what the schema requires.
_NEEDED = {
    "ConfigMapEnvSource": "name",
    "ConfigMapKeySelector": "name",
    "ConfigMapVolumeSource": "name",
    "Container": "image",
    "NodeSelector": "nodeSelectorTerms",
    "PersistentVolumeClaimSpec": "accessModes",
    "SecretEnvSource": "name",
    "SecretKeySelector": "name",
    "SecretVolumeSource": "secretName",
}
_MAY_BE_EMPTY = ("HTTPHeader.value", "Sysctl.value")
_EXACTLY_ONE = {
    "EnvFromSource": "configMapRef secretRef",
    "EnvVarSource": "configMapKeyRef fieldRef resourceFieldRef secretKeyRef",
    "IngressBackend": "resource service",
    "LifecycleHandler": "exec httpGet sleep tcpSocket",
    "Probe": "exec grpc httpGet tcpSocket",
    "ServiceBackendPort": "name number",
    "Volume": "configMap csi downwardAPI emptyDir ephemeral hostPath nfs persistentVolumeClaim projected secret",
}
#: Lists, and the fields in which no two of their items may agree.
_DISTINCT = {
    "Container": [("ports", "name"), ("volumeMounts", "mountPath")],
    "NodeSpec": [("taints", "key effect")],
    "PodSpec": [("volumes", "name"), ("topologySpreadConstraints", "topologyKey whenUnsatisfiable")],
    "ServiceSpec": [("ports", "name"), ("ports", "port protocol"), ("ports", "nodePort protocol")],
}
#: These have rules of their own, which are not here.
_NOT_MODELLED = {
    "Container": "restartPolicyRules volumeDevices",
    "EnvVarSource": "fileKeyRef",
    "JobSpec": "backoffLimitPerIndex maxFailedIndexes podFailurePolicy successPolicy",
    "PodSpec": "ephemeralContainers hostnameOverride overhead resourceClaims resources",
    "ResourceRequirements": "claims",
    "Volume": "awsElasticBlockStore azureDisk azureFile cephfs cinder fc flexVolume flocker gcePersistentDisk gitRepo"
    " glusterfs image iscsi photonPersistentDisk portworxVolume quobyte rbd scaleIO storageos vsphereVolume",
    "VolumeProjection": "clusterTrustBundle podCertificate",
}
_SECRET_KEYS = {
    "kubernetes.io/tls": ("tls.crt", "tls.key"),
    "kubernetes.io/ssh-auth": ("ssh-privatekey",),
    "kubernetes.io/dockercfg": (".dockercfg",),
    "kubernetes.io/dockerconfigjson": (".dockerconfigjson",),
}
_CRON_FIELDS = (range(60), range(24), range(1, 32), range(1, 13), range(7))


def misspelt(field: str, pattern: str, texts: Any) -> Problems:
    return ((field, f"Invalid value: {text!r:.300}") for text in texts if not re.fullmatch(pattern, text))


def label_problems(field: str, labels: Json) -> Problems:
    yield from misspelt(field, QUALIFIED, labels)
    yield from misspelt(field, _VALUE, labels.values())


def part_problems(value: Any, schema: Json, path: str = "") -> Problems:
    """Of a value that fits its schema, and of all that is in it."""
    if isinstance(value, list):
        for place, item in enumerate(value):
            yield from part_problems(item, schema.get("items", {}), f"{path}[{place}]")
    elif isinstance(value, dict) and "properties" in schema and path != "metadata":
        title, prefix = schema.get("title", ""), f"{path}." if path else ""
        for name in value.keys() & _NOT_MODELLED.get(title, "").split():
            raise NotModelled(f"the field {prefix}{name}")
        if not path.startswith("status"):
            yield from ((prefix + name, problem) for name, problem in _field_problems(title, value, schema))
        yield from ((prefix + name, f"Invalid value: {problem}") for name, problem in _joint_problems(title, value))
        for name, item in value.items():
            yield from part_problems(item, schema["properties"].get(name, {}), prefix + name)


def _field_problems(title: str, value: Json, schema: Json) -> Problems:
    for name in (*schema.get("required", ()), *_NEEDED.get(title, "").split()):
        if value.get(name, "") == "" and f"{title}.{name}" not in _MAY_BE_EMPTY:
            yield name, "Required value"
    for name, item in value.items():
        if f"{title}.{name}" in _LABEL_MAPS:
            yield from label_problems(name, item)
        if (allowed := _ALLOWED_IN.get(f"{title}.{name}")) is not None:
            numbers, pattern = allowed if isinstance(allowed, tuple) else (allowed, allowed)
            for each in item if isinstance(item, list) else [item]:
                if not (re.fullmatch(str(pattern), each) if isinstance(each, str) else each in numbers):
                    yield name, f"Invalid value: {each!r:.300}"
    if (choices := _EXACTLY_ONE.get(title, "").split()) and len(value.keys() & choices) != 1:
        yield choices[0], f"Invalid value: must have exactly one of {', '.join(choices)}"
    for name, fields in _DISTINCT.get(title, ()):
        keys = [tuple(map(each.get, fields.split())) for each in value.get(name, ())]
        if repeated := [key for place, key in enumerate(keys) if key[0] and key in keys[:place]]:
            yield name, f"Duplicate value: {repeated[0][0]!r}"


def _joint_problems(title: str, it: Json) -> Problems:
    """What takes more than one field to tell."""
    match title:
        case "ConfigMap" if it.get("data", {}).keys() & it.get("binaryData", {}).keys():
            yield "data", "duplicate of key present in binaryData"
        case "Container":
            for name in ("livenessProbe", "startupProbe"):
                if name in it and it[name]["successThreshold"] != 1:
                    yield f"{name}.successThreshold", "must be 1"
        case "CronJobSpec" if not it["schedule"].startswith("@"):
            for field, numbers in zip(it["schedule"].split(), _CRON_FIELDS, strict=False):
                if any(int(each) not in numbers for each in re.findall(r"(?<![/\d])\d+", field)):
                    yield "schedule", f"{field} is out of range"
        case "DeploymentSpec" if it["progressDeadlineSeconds"] <= it.get("minReadySeconds", 0):
            yield "progressDeadlineSeconds", "must be greater than minReadySeconds"
        case "DeploymentStatus" | "ReplicaSetStatus" | "StatefulSetStatus":
            for name in ("readyReplicas", "updatedReplicas", "availableReplicas", "currentReplicas"):
                if not 0 <= it.get(name, 0) <= it.get("replicas", 0):
                    yield name, "cannot be negative, or greater than status.replicas"
            if it.get("availableReplicas", 0) > it.get("readyReplicas", 0):
                yield "availableReplicas", "cannot be greater than readyReplicas"
        case "DeploymentStrategy" | "StatefulSetUpdateStrategy" if "rollingUpdate" in it:
            if it["type"] != "RollingUpdate":
                yield "rollingUpdate", f"may not be specified when strategy `type` is {it['type']!r}"
        case "EnvVar" if "valueFrom" in it and "value" in it:
            yield "valueFrom", "may not be specified when `value` is not empty"
        case "EnvVarSource" if "fieldRef" in it and not re.fullmatch(_FIELD_PATH, it["fieldRef"]["fieldPath"]):
            yield "fieldRef.fieldPath", "field label not supported"
        case "HTTPIngressPath" if it["pathType"] != "ImplementationSpecific":
            if not it.get("path", "").startswith("/") or re.search(r"//|/\.\.?(/|\Z)|%2[fF]", it["path"]):
                yield "path", "must be a plain, absolute path"
        case "IPBlock" if not all(map(_is_network, (it["cidr"], *it.get("except", ())))):
            yield "cidr", "must be a valid CIDR"
        case "IngressSpec" if not it.keys() & {"defaultBackend", "rules"}:
            yield "rules", "either `defaultBackend` or `rules` must be specified"
        case "JobSpec" if it.get("completionMode") == "Indexed" and "parallelism" in it and "completions" not in it:
            yield "completions", "must be given when completion mode is Indexed"
        case "LabelSelectorRequirement" | "NodeSelectorRequirement":
            if ("values" in it) == (it["operator"] in ("Exists", "DoesNotExist")):
                yield "values", f"does not suit the operator {it['operator']}"
        case "NetworkPolicyPeer" if not it or ("ipBlock" in it and len(it) > 1):
            yield "ipBlock", "must specify either it or selectors"
        case "PersistentVolumeClaimSpec" if amount_of(it["resources"].get("requests", {}).get("storage", 0)) <= 0:
            yield "resources.requests.storage", "must be greater than zero"
        case "PodDisruptionBudgetSpec" if "minAvailable" in it and "maxUnavailable" in it:
            yield "minAvailable", "minAvailable and maxUnavailable cannot be both set"
        case "PodSpec":
            for each in it.get("initContainers", ()):
                for name in each.keys() & {"lifecycle", "livenessProbe", "readinessProbe", "startupProbe"}:
                    if each.get("restartPolicy") != "Always":
                        yield f"initContainers.{name}", "may not be set without restartPolicy=Always"
            if any("restartPolicy" in each for each in it.get("containers", ())):
                raise NotModelled("the restartPolicy of a container that is not an init container")
            if it["dnsPolicy"] == "None" and not it.get("dnsConfig", {}).get("nameservers"):
                yield "dnsConfig", "must provide a nameserver when `dnsPolicy` is None"
        case "PodTemplateSpec":
            yield from label_problems("metadata.labels", it["metadata"].get("labels", {}))
            yield from misspelt(
                "metadata.annotations", QUALIFIED, map(str.lower, it["metadata"].get("annotations", ()))
            )
        case "PolicyRule" if "nonResourceURLs" not in it and not ("apiGroups" in it and "resources" in it):
            yield "resources", "resource rules must supply at least one api group and one resource"
        case "ResourceRequirements":
            requests, limits = it.get("requests", {}), it.get("limits", {})
            for name, amount in (*requests.items(), *limits.items()):
                if not re.fullmatch("cpu|memory|ephemeral-storage|hugepages-.+|.+/.+", name) or amount_of(amount) < 0:
                    yield name, "must be a standard or fully qualified resource, and not negative"
            for name in requests.keys() & limits.keys():
                if amount_of(requests[name]) > amount_of(limits[name]):
                    yield "requests", f"must be less than or equal to the {name} limit"
        case "Role" if any("nonResourceURLs" in each for each in it.get("rules", ())):
            yield "rules", "namespaced rules cannot apply to non-resource URLs"
        case "ClusterRoleBinding":
            if it["roleRef"]["kind"] != "ClusterRole":
                yield "roleRef.kind", 'must be "ClusterRole"'
            if any(each["kind"] == "ServiceAccount" and not each.get("namespace") for each in it.get("subjects", ())):
                yield "subjects.namespace", "must be given for a ServiceAccount"
        case "RollingUpdateDeployment" if all(each in (0, "0%") for each in it.values()):
            yield "maxUnavailable", "may not be 0 when `maxSurge` is 0"
        case "SeccompProfile" | "AppArmorProfile" if ("localhostProfile" in it) != (it["type"] == "Localhost"):
            yield "localhostProfile", "must be set if, and only if, the type is Localhost"
        case "Secret":
            data = it.get("data", {})
            for key in _SECRET_KEYS.get(it["type"], ()):
                if key not in data or (key.startswith(".docker") and not _is_json(data[key])):
                    yield f"data[{key}]", f"a Secret of type {it['type']} needs it"
            if it["type"] == "kubernetes.io/basic-auth" and not data.keys() & {"username", "password"}:
                yield "data[username]", "a username or a password is needed"
        case "SecurityContext" if it.get("privileged") and it.get("allowPrivilegeEscalation") is False:
            yield "privileged", "cannot set `allowPrivilegeEscalation` to false and `privileged` to true"
        case "ServiceSpec":
            yield from _service_problems(it)
        case "Subject" if it["kind"] == "ServiceAccount" and it.get("apiGroup"):
            yield "apiGroup", "must be empty for a ServiceAccount"
        case "Toleration":
            if ("value" in it) if it.get("operator") == "Exists" else ("key" not in it):
                yield "operator", "Exists takes no value, and Equal needs a key"
            if "tolerationSeconds" in it and it.get("effect") != "NoExecute":
                yield "effect", "must be 'NoExecute' when `tolerationSeconds` is set"


def _service_problems(spec: Json) -> Problems:
    ports, is_headless = spec.get("ports", ()), spec.get("clusterIP") == "None"
    if not ports and spec["type"] != "ExternalName" and not is_headless:
        yield "ports", "at least one is required"
    if len(ports) > 1 and not all("name" in port for port in ports):
        yield "ports", "each of several ports needs a name"
    if spec["type"] == "ExternalName" and "externalName" not in spec:
        yield "externalName", "is required for this type"
    if is_headless and spec["type"] != "ClusterIP":
        yield "clusterIP", f"may not be set to 'None' for {spec['type']} services"
    if spec["type"] == "ClusterIP" and any("nodePort" in port for port in ports):
        yield "ports.nodePort", "may not be used when `type` is 'ClusterIP'"
    if spec["type"] == "ClusterIP" and "externalTrafficPolicy" in spec and "externalIPs" not in spec:
        yield "externalTrafficPolicy", "may only be set for externally-accessible services"
    for name in spec.keys() & {"allocateLoadBalancerNodePorts", "loadBalancerClass", "loadBalancerSourceRanges"}:
        if spec["type"] != "LoadBalancer":
            yield name, "may only be used when `type` is 'LoadBalancer'"


def _is_network(text: str) -> bool:
    try:
        return "/" in text and bool(ipaddress.ip_network(text, strict=False))
    except ValueError:
        return False


def _is_json(encoded: str) -> bool:
    try:
        return isinstance(json.loads(base64.b64decode(encoded)), dict)
    except ValueError:
        return False

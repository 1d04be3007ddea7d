"""The defaults of built-in types that the server has in code, and not in their schemas."""

import base64
import copy
from fractions import Fraction
from typing import Any

from cachewatch.base import read_quantity
from cachewatch.server.kubernetes import StatusError

from ._types import Json

_RBAC = "rbac.authorization.k8s.io"
_CONTAINER = {"terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File"}
_MODE = {"defaultMode": 0o644}
_CONSTANT: dict[str, Json] = {
    "ConfigMapVolumeSource": _MODE,
    "Container": _CONTAINER,
    "CronJobSpec": {
        "concurrencyPolicy": "Allow",
        "suspend": False,
        "successfulJobsHistoryLimit": 3,
        "failedJobsHistoryLimit": 1,
    },
    "CustomResourceDefinitionSpec": {"conversion": {"strategy": "None"}},
    "DaemonSetSpec": {"revisionHistoryLimit": 10},
    "DaemonSetUpdateStrategy": {"type": "RollingUpdate"},
    "DeploymentSpec": {"replicas": 1, "revisionHistoryLimit": 10, "progressDeadlineSeconds": 600},
    "DeploymentStrategy": {"type": "RollingUpdate"},
    "DownwardAPIVolumeSource": _MODE,
    "Event": dict.fromkeys(("firstTimestamp", "lastTimestamp", "eventTime")),
    "HTTPGetAction": {"path": "/", "scheme": "HTTP"},
    "HostPathVolumeSource": {"type": ""},
    "NamespaceStatus": {"phase": "Active"},
    "ObjectFieldSelector": {"apiVersion": "v1"},
    "PersistentVolumeClaimSpec": {"volumeMode": "Filesystem"},
    "PersistentVolumeClaimStatus": {"phase": "Pending"},
    "PodCondition": dict.fromkeys(("lastProbeTime", "lastTransitionTime")),
    "PodSpec": {
        "dnsPolicy": "ClusterFirst",
        "restartPolicy": "Always",
        "schedulerName": "default-scheduler",
        "securityContext": {},
        "terminationGracePeriodSeconds": 30,
    },
    "Probe": {"timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3},
    "ProjectedVolumeSource": _MODE,
    "ReplicaSetSpec": {"replicas": 1},
    "ResourceFieldSelector": {"divisor": "0"},
    "Secret": {"type": "Opaque"},
    "SecretVolumeSource": _MODE,
    "ServiceAccountTokenProjection": {"expirationSeconds": 3600},
    "ServiceSpec": {"type": "ClusterIP", "sessionAffinity": "None"},
    "StatefulSetSpec": {
        "replicas": 1,
        "revisionHistoryLimit": 10,
        "podManagementPolicy": "OrderedReady",
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain", "whenScaled": "Retain"},
    },
}
#: The server leaves these out when they are false, 0 or empty. A schema doesn't say which fields are like that.
_NEVER_ZERO = {
    "Container": "stdin stdinOnce tty workingDir",
    "ContainerPort": "name hostPort hostIP",
    "DaemonSetSpec": "minReadySeconds",
    "DeploymentSpec": "paused minReadySeconds",
    "DeploymentStatus": "observedGeneration replicas updatedReplicas readyReplicas availableReplicas"
    " unavailableReplicas",
    "EnvFromSource": "prefix",
    "EnvVar": "value",
    "Event": "reason message count type action",
    "JobStatus": "active succeeded failed",
    "NodeSpec": "unschedulable",
    "ObjectReference": "apiVersion kind namespace name uid resourceVersion fieldPath",
    "PodSpec": "hostNetwork hostPID hostIPC nodeName serviceAccountName priorityClassName hostname subdomain",
    "Probe": "initialDelaySeconds timeoutSeconds periodSeconds successThreshold failureThreshold",
    "ReplicaSetSpec": "minReadySeconds",
    "ServicePort": "name nodePort targetPort",
    "ServiceBackendPort": "name number",
    "ServiceSpec": "publishNotReadyAddresses externalName",
    "StatefulSetSpec": "minReadySeconds",
    "StatefulSetStatus": "observedGeneration readyReplicas currentReplicas updatedReplicas",
    "Taint": "value",
    "Toleration": "key operator value effect",
    "VolumeMount": "readOnly subPath subPathExpr",
}


def fill_in(title: str, value: Json) -> None:
    """Complete a value of the named type, whose own fields are complete already."""
    for name in _NEVER_ZERO.get(title, "").split():
        if not value.get(name):
            value.pop(name, None)
    _set_defaults(value, _CONSTANT.get(title, {}))
    _set_defaults(value, _dependent(title, value))


def _set_defaults(value: Json, defaults: Json) -> None:
    for name, default in defaults.items():
        if isinstance(default, dict):
            _set_defaults(value.setdefault(name, {}), default)
        elif value.get(name, "") == "":
            value[name] = copy.deepcopy(default)


def _dependent(title: str, value: Json) -> Json:
    match title:
        case "Container":
            image, _, digest = value.get("image", "").partition("@")
            tag = image.rpartition("/")[2].partition(":")[2]
            is_latest = tag == "latest" or (image and not tag and not digest)
            return {"imagePullPolicy": "Always" if is_latest else "IfNotPresent"}
        case "CustomResourceDefinitionNames":
            return {"singular": value["kind"].lower(), "listKind": f"{value['kind']}List"}
        case "DaemonSetUpdateStrategy" if value["type"] == "RollingUpdate":
            return {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
        case "DeploymentStrategy" if value["type"] == "RollingUpdate":
            return {"rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"}}
        case "Job":
            spec, labels = value["spec"], value["spec"]["template"]["metadata"].get("labels")
            defaults = {"parallelism": 1, "completionMode": "NonIndexed", "suspend": False, "manualSelector": False}
            defaults["backoffLimit"] = 2**31 - 1 if "backoffLimitPerIndex" in spec else 6
            defaults["podReplacementPolicy"] = "Failed" if "podFailurePolicy" in spec else "TerminatingOrFailed"
            inherited = {"labels": labels} if labels and "labels" not in value["metadata"] else {}
            return {"metadata": inherited, "spec": defaults | ({} if "parallelism" in spec else {"completions": 1})}
        case "Namespace" if name := value["metadata"].get("name"):
            return {"metadata": {"labels": {"kubernetes.io/metadata.name": name}}}
        case "NetworkPolicyPort":
            return {"protocol": "TCP"}
        case "NetworkPolicySpec":
            return {"policyTypes": ["Ingress", "Egress"] if "egress" in value else ["Ingress"]}
        case "Pod":
            for container in (*value["spec"].get("containers", ()), *value["spec"].get("initContainers", ())):
                if limits := container["resources"].get("limits"):
                    _set_defaults(container["resources"], {"requests": limits})
            return {"spec": {"enableServiceLinks": True}}
        case "PodSpec" if account := value.get("serviceAccountName") or value.get("serviceAccount"):
            value["serviceAccount"] = value["serviceAccountName"] = account
        case "RoleRef":
            return {"apiGroup": _RBAC}
        case "Secret":
            for key, text in value.pop("stringData", {}).items():
                value.setdefault("data", {})[key] = base64.b64encode(text.encode()).decode()
        case "ServicePort":
            return {"targetPort": value["port"]}
        case "ServiceSpec" if value["type"] != "ExternalName":
            external = {} if value["type"] == "ClusterIP" else {"externalTrafficPolicy": "Cluster"}
            balanced = {"allocateLoadBalancerNodePorts": True} if value["type"] == "LoadBalancer" else {}
            sticky = {"sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 10800}}}
            return {"internalTrafficPolicy": "Cluster", **external, **balanced} | (
                sticky if value["sessionAffinity"] == "ClientIP" else {}
            )
        case "StatefulSetSpec":
            for claim in value.get("volumeClaimTemplates", ()):
                claim.update(apiVersion="v1", kind="PersistentVolumeClaim")
        case "StatefulSetUpdateStrategy" if "type" not in value:
            return {"type": "RollingUpdate", "rollingUpdate": {"partition": 0}}
        case "Subject" if value["kind"] in ("User", "Group"):
            return {"apiGroup": _RBAC}
        case "Volume" if list(value) == ["name"]:
            return {"emptyDir": {}}
    return {}


def amount_of(quantity: Any) -> Fraction:
    if (amount := read_quantity(str(quantity))) is None:
        raise StatusError(400, f"quantities must match the regular expression, and {quantity!r:.80} does not")
    return amount

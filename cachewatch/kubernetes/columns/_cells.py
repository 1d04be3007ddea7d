"""Cells of the built-in resources that are more than one field, written as the API server writes them."""

from collections.abc import Sequence
from typing import Any

from cachewatch.cache import Cell, Read, at, field, rough_duration, since, text_of, unix_time

from ._health import condition, is_deleted, items

NONE = "<none>"
UNKNOWN = "<unknown>"

_MOST_LISTED = 3
_ACCESS_MODES = {"ReadWriteOnce": "RWO", "ReadOnlyMany": "ROX", "ReadWriteMany": "RWX", "ReadWriteOncePod": "RWOP"}
_ROLE = "node-role.kubernetes.io/"
_OPERATORS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}


def _some(texts: Sequence[str], total: int | None = None) -> str:
    rest = (total or len(texts)) - _MOST_LISTED
    return ",".join(texts[:_MOST_LISTED]) + (f" + {rest} more..." if rest > 0 else "")


def labels(path: str) -> Read:
    return lambda data: text_of(dict(sorted((at(data, path) or {}).items()))) or NONE


def selector(path: str) -> Read:
    return lambda data: selector_text(at(data, path)) or NONE


def selector_text(selector: Any) -> str:
    """A LabelSelector as `-l` takes it."""
    terms = [(key, f"{key}={value}") for key, value in at(selector, "matchLabels", {}).items()]
    for each in items(selector, "matchExpressions"):
        values = ",".join(sorted(each.get("values", ())))
        terms.append((each["key"], _OPERATORS[each["operator"]].format(each["key"], values)))
    return ",".join(text for _, text in sorted(terms, key=lambda term: term[0]))


def each(path: str, key: str) -> Read:
    return lambda data: ",".join(item.get(key, "") for item in items(data, path))


def readiness_gates(pod: Any) -> str:
    gates = [bool(condition(pod, gate["conditionType"], "True")) for gate in items(pod, "spec.readinessGates")]
    return f"{sum(gates)}/{len(gates)}" if gates else NONE


def replicas(workload: Any) -> str:
    return f"{workload['status'].get('readyReplicas', 0)}/{workload['spec'].get('replicas', 0)}"


def completions(job: Any) -> str:
    wanted, parallel = job["spec"].get("completions"), job["spec"].get("parallelism", 0)
    goal = wanted if wanted is not None else f"1 of {parallel}" if parallel > 1 else 1
    return f"{at(job, 'status.succeeded') or 0}/{goal}"


def job_duration(job: Any) -> Cell:
    start, end = at(job, "status.startTime"), at(job, "status.completionTime")
    return "" if not start else rough_duration(unix_time(end) - unix_time(start)) if end else since(start)


def suspended(cron_job: Any) -> str:
    return str(cron_job["spec"].get("suspend", "<unset>"))


def balancers(data: Any) -> str:
    found = {field("ip", "hostname")(entry) for entry in items(data, "status.loadBalancer.ingress")}
    return ",".join(sorted(found - {""}))


def external_address(service: Any) -> str:
    spec = service["spec"]
    if spec.get("type") == "ExternalName":
        return str(spec["externalName"])
    if spec.get("type") == "LoadBalancer":
        return ",".join(filter(None, [balancers(service), *spec.get("externalIPs", ())])) or "<pending>"
    return ",".join(spec.get("externalIPs", ())) or NONE


def service_ports(service: Any) -> str:
    def text(port: Any) -> str:
        numbers = ":".join(str(port[key]) for key in ("port", "nodePort") if key in port)
        return f"{numbers}/{port.get('protocol', 'TCP')}"

    return ",".join(map(text, items(service, "spec.ports"))) or NONE


def hosts(ingress: Any) -> str:
    rules = items(ingress, "spec.rules")
    named = [rule["host"] for rule in rules if rule.get("host")]
    is_cut = sum(bool(rule.get("host")) for rule in rules[:-1]) >= _MOST_LISTED
    return _some(named, len(rules) if is_cut else None) or "*"


def endpoints(data: Any) -> str:
    def text(ip: str, port: Any) -> str:
        return ip if port is None else f"[{ip}]:{port['port']}" if ":" in ip else f"{ip}:{port['port']}"

    subsets = items(data, "subsets")
    found = [
        text(address["ip"], port)
        for subset in subsets
        for port in subset.get("ports") or [None]
        for address in items(subset, "addresses")
    ]
    return _some(found) if subsets else NONE


def slice_ports(data: Any) -> str:
    return _some([field("port", "name", default="*")(port) for port in items(data, "ports")]) or "<unset>"


def slice_addresses(data: Any) -> str:
    return _some([address for entry in items(data, "endpoints") for address in entry["addresses"]]) or "<unset>"


def roles(node: Any) -> str:
    found = at(node, "metadata.labels") or {}
    names = {key.removeprefix(_ROLE) for key in found if key.startswith(_ROLE)} | {found.get("kubernetes.io/role")}
    return ",".join(sorted(filter(None, names))) or NONE


def node_address(kind: str) -> Read:
    return lambda node: next((it["address"] for it in items(node, "status.addresses") if it["type"] == kind), NONE)


def volume_phase(data: Any) -> str:
    return "Terminating" if is_deleted(data) else field("status.phase")(data)


def access_modes(path: str) -> Read:
    return lambda data: ",".join(short for mode, short in _ACCESS_MODES.items() if mode in items(data, path))


def once_bound(read: Read) -> Read:
    return lambda claim: read(claim) if at(claim, "spec.volumeName") else ""


def storage_class(data: Any) -> str:
    annotations = at(data, "metadata.annotations") or {}
    return str(annotations.get("volume.beta.kubernetes.io/storage-class", field("spec.storageClassName")(data)))


def reference(path: str, owner: str) -> Read:
    return lambda data: f"{it.get(owner, '')}/{it.get('name', '')}" if (it := at(data, path)) else ""


def subjects(kind: str) -> Read:
    def text(subject: Any) -> str:
        return f"{subject.get('namespace', '')}/{subject['name']}" if kind == "ServiceAccount" else subject["name"]

    return lambda binding: ", ".join(text(it) for it in items(binding, "subjects") if it["kind"] == kind)


def event_subject(event: Any) -> str:
    kind, name = (field(f"involvedObject.{key}", f"regarding.{key}")(event) for key in ("kind", "name"))
    return kind.lower() + (f"/{name}" if name else "")


def event_source(event: Any) -> str:
    component = field("source.component", "deprecatedSource.component", "reportingComponent", "reportingController")
    instance = field("source.host", "deprecatedSource.host", "reportingInstance")(event)
    return component(event) + (f", {instance}" if instance else "")


def event_count(event: Any) -> int:
    return int(at(event, "series.count") or event.get("count") or event.get("deprecatedCount") or 1)


def scaling_targets(autoscaler: Any) -> str:
    metrics, current = items(autoscaler, "spec.metrics"), items(autoscaler, "status.currentMetrics")
    texts = [_target(metric, current[n] if n < len(current) else None) for n, metric in enumerate(metrics)]
    return ", ".join(texts[:2]) + (f" + {len(texts) - 2} more..." if len(texts) > 2 else "") or NONE


def _target(metric: Any, current: Any) -> str:
    source = metric["type"][0].lower() + metric["type"][1:]
    target = metric[source]["target"]
    measure = next((key for key in ("averageValue", "value") if key in target), "averageUtilization")
    unit = "%" if measure == "averageUtilization" else ""
    have, want = at(current, f"{source}.current.{measure}"), target.get(measure)
    text = f"{UNKNOWN if have is None else f'{have}{unit}'}/{'<auto>' if want is None else f'{want}{unit}'}"
    if source in ("resource", "containerResource"):
        return f"{metric[source]['name']}: {text}"
    return f"{text} (avg)" if source != "pods" and measure == "averageValue" else text

"""How an object is doing. A custom resource may have any shape, and a source may keep only metadata."""

from typing import Any

from cachewatch.cache import Health, Level, at, health


def items(data: Any, path: str) -> list[Any]:
    found = at(data, path)
    return found if isinstance(found, list) else []


def condition(data: Any, name: str, status: str | None = None) -> dict[str, Any] | None:
    """The condition of this type; with `status`, only if it has that one."""
    found = next((each for each in items(data, "status.conditions") if at(each, "type") == name), None)
    return found if found is None or status in (None, found.get("status")) else None


def is_deleted(data: Any) -> bool:
    return bool(at(data, "metadata.deletionTimestamp"))


def general_health(data: Any) -> Health:
    if is_deleted(data):
        return health("Terminating")
    for name in ("Failed", "Stalled"):
        if failed := condition(data, name, "True"):
            return health(name, failed.get("message"), "red")
    for name in ("Ready", "Available", "Complete", "Established"):
        if found := condition(data, name):
            if found.get("status") == "True":
                return health(name, level="green")
            return health(f"Not{name}", found.get("message") or found.get("reason"), "yellow")
    return health(at(data, "status.phase") or at(data, "status.state"), at(data, "status.message"))


def workload_health(workload: Any) -> Health:
    if is_deleted(workload) or "status" not in workload:
        return general_health(workload)
    if stuck := condition(workload, "ReplicaFailure", "True") or condition(workload, "Progressing", "False"):
        return health(stuck.get("reason") or "Stalled", stuck.get("message"), "red")
    status = workload["status"]
    wanted = status.get("desiredNumberScheduled", at(workload, "spec.replicas") or 0)
    ready = status.get("numberReady", status.get("readyReplicas", 0))
    return health(f"{ready}/{wanted} ready", level="yellow" if ready < wanted else "green")


def job_health(job: Any) -> Health:
    if condition(job, "Complete", "True"):
        return health("Complete", level="green")
    if failed := condition(job, "Failed", "True"):
        return health("Failed", failed.get("message"))
    if is_deleted(job) or "status" not in job:
        return general_health(job)
    if condition(job, "Suspended", "True"):
        return health("Suspended", level="plain")
    if failing := condition(job, "FailureTarget", "True"):
        return health("FailureTarget", failing.get("message"), "red")
    return health("SuccessCriteriaMet" if condition(job, "SuccessCriteriaMet", "True") else "Running", level="busy")


def node_health(node: Any) -> Health:
    ready = condition(node, "Ready")
    if ready is None:
        found = health("Unknown", level="unknown")
    else:
        found = health("Ready") if ready["status"] == "True" else health("NotReady", ready.get("message"), "red")
    if at(node, "spec.unschedulable"):
        return Health("red" if found.level == "red" else "yellow", f"{found.status},SchedulingDisabled", found.reason)
    return found


def event_health(event: Any) -> Health:
    level: Level = "yellow" if event.get("type") == "Warning" else "plain"
    return health(event.get("reason"), event.get("message") or event.get("note"), level)

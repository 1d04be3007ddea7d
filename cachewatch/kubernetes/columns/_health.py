"""How an object is doing; for a Pod, the status, readiness and restarts that kubectl works out from its containers.

A custom resource may have any shape, and a source may keep only metadata.
"""

from typing import Any

from cachewatch.cache import Cell, Health, Level, at, field, health, since

_STARTING = (None, "", "ContainerCreating", "PodInitializing")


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


def _sidecars(pod: Any) -> set[str]:
    return {each["name"] for each in items(pod, "spec.initContainers") if each.get("restartPolicy") == "Always"}


def _initialisation(pod: Any) -> tuple[list[Any], Any]:
    """The statuses of the init containers that the Pod has got past, and of the one that holds it up, if any."""
    statuses = items(pod, "status.initContainerStatuses")
    for position, each in enumerate(statuses):
        if at(each, "state.terminated.exitCode") != 0 and not (each.get("started") and each["name"] in _sidecars(pod)):
            return statuses[:position], each
    return statuses, None


def _main_containers(pod: Any, holding: Any) -> list[Any] | None:
    """None while the Pod is being initialised."""
    return items(pod, "status.containerStatuses") if not holding or condition(pod, "Initialized", "True") else None


def _trouble(container: Any) -> str | None:
    """Why it is not running."""
    if (ended := at(container, "state.terminated")) is None:
        return at(container, "state.waiting.reason") or None
    signal = ended.get("signal")
    return ended.get("reason") or (f"Signal:{signal}" if signal else f"ExitCode:{ended.get('exitCode', 0)}")


def _is_serving(container: Any) -> bool:
    return bool(container.get("ready")) and at(container, "state.running") is not None


def pod_ready(pod: Any) -> str:
    passed, holding = _initialisation(pod)
    count = sum(bool(each.get("ready")) and at(each, "state.terminated.exitCode") != 0 for each in passed)
    count += sum(map(_is_serving, _main_containers(pod, holding) or ()))
    return f"{count}/{len(pod['spec']['containers']) + len(_sidecars(pod))}"


def pod_restarts(pod: Any) -> Cell:
    passed, holding = _initialisation(pod)
    counted = [*passed, holding] if holding else passed
    if (main := _main_containers(pod, holding)) is not None:
        counted = [each for each in counted if each["name"] in _sidecars(pod)] + main
    count = sum(each.get("restartCount", 0) for each in counted)
    last = max((at(each, "lastState.terminated.finishedAt") or "" for each in counted), default="")
    return since(last, f"{count} ({{}} ago)") if count and last else str(count)


def pod_status(pod: Any) -> str:
    phase, reason = at(pod, "status.phase") or "", at(pod, "status.reason")
    if is_deleted(pod) and reason == "NodeLost":
        return "Unknown"
    if is_deleted(pod) and phase not in ("Succeeded", "Failed"):
        return "Terminating"
    word = reason or phase
    if at(condition(pod, "PodScheduled"), "reason") == "SchedulingGated":
        word = "SchedulingGated"
    passed, holding = _initialisation(pod)
    if holding:
        progress = f"{len(passed)}/{len(items(pod, 'spec.initContainers'))}"
        word = f"Init:{progress if _trouble(holding) in (None, 'PodInitializing') else _trouble(holding)}"
    main = _main_containers(pod, holding) or []
    word = next(filter(None, map(_trouble, main)), word)
    if word == "Completed" and any(map(_is_serving, main)):
        return "Running" if condition(pod, "Ready", "True") else "NotReady"
    return word


def pod_health(pod: Any) -> Health:
    word, phase, message = pod_status(pod), at(pod, "status.phase"), at(pod, "status.message")
    if word == "Terminating" or phase == "Succeeded":
        return health(word, level="busy" if word == "Terminating" else "green")
    for each in (*items(pod, "status.initContainerStatuses"), *items(pod, "status.containerStatuses")):
        if at(each, "state.waiting.reason") not in _STARTING or at(each, "state.terminated.exitCode"):
            said = field("state.waiting.message", "state.terminated.message", default=message or "")(each)
            return health(word, said or f"{each['name']}: {_trouble(each)}", "red")
    if phase in ("Failed", "Unknown") or at(pod, "status.reason") == "NodeLost":
        return health(word, message, "red")
    if unscheduled := condition(pod, "PodScheduled", "False"):
        return health(word, unscheduled.get("message") or unscheduled.get("reason"), "yellow")
    if phase == "Running" and not condition(pod, "Ready", "True"):
        return health(word, at(condition(pod, "Ready"), "message") or "it is not ready", "yellow")
    return health(word, message, "green" if phase == "Running" else "busy" if phase else "unknown")

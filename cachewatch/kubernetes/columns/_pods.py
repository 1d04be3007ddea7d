"""A Pod's status, readiness and restarts, which kubectl works out from its containers."""

from typing import Any

from cachewatch.cache import Cell, Health, at, field, health, since

from ._health import condition, is_deleted, items

_STARTING = (None, "", "ContainerCreating", "PodInitializing")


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


def ready(pod: Any) -> str:
    passed, holding = _initialisation(pod)
    count = sum(bool(each.get("ready")) and at(each, "state.terminated.exitCode") != 0 for each in passed)
    count += sum(map(_is_serving, _main_containers(pod, holding) or ()))
    return f"{count}/{len(pod['spec']['containers']) + len(_sidecars(pod))}"


def restarts(pod: Any) -> Cell:
    passed, holding = _initialisation(pod)
    counted = [*passed, holding] if holding else passed
    if (main := _main_containers(pod, holding)) is not None:
        counted = [each for each in counted if each["name"] in _sidecars(pod)] + main
    count = sum(each.get("restartCount", 0) for each in counted)
    last = max((at(each, "lastState.terminated.finishedAt") or "" for each in counted), default="")
    return since(last, f"{count} ({{}} ago)") if count and last else str(count)


def status(pod: Any) -> str:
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


def readiness_gates(pod: Any) -> str:
    gates = [bool(condition(pod, gate["conditionType"], "True")) for gate in items(pod, "spec.readinessGates")]
    return f"{sum(gates)}/{len(gates)}" if gates else "<none>"


def pod_health(pod: Any) -> Health:
    word, phase, message = status(pod), at(pod, "status.phase"), at(pod, "status.message")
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

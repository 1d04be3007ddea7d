"""The two ways in which the fake says no: as the real server would, or because it can't tell what that would do."""

from typing import Any, TypeAlias

from cachewatch.kubernetes.api import Resource
from cachewatch.server.kubernetes import StatusError

Json: TypeAlias = dict[str, Any]


class NotModelled(AssertionError):
    """`FakeKubernetes` was asked for something that it doesn't model. Test that part against a real server."""


class Refusal(StatusError):
    """For a code that has several reasons."""

    def __init__(self, code: int, reason: str, message: str, **details: Any) -> None:
        super().__init__(code, message, **details)
        self._reason = reason

    def status(self) -> Json:
        return super().status() | {"reason": self._reason}


def not_found(resource: str, name: str) -> StatusError:
    return StatusError(404, f'{resource} "{name}" not found', name=name)


def conflict(resource: str, name: str, why: str = "") -> StatusError:
    why = why or "the object has been modified; please apply your changes to the latest version and try again"
    return Refusal(409, "Conflict", f'Operation cannot be fulfilled on {resource} "{name}": {why}', name=name)


def refuse_invalid(resource: Resource, name: str, problems: list[tuple[str, str]]) -> None:
    """Each problem is a field, and what is wrong with it."""
    if problems:
        said = ", ".join(f"{field}: {problem}" for field, problem in problems)
        causes = [{"field": field, "message": problem} for field, problem in problems]
        raise StatusError(422, f'{resource.kind} "{name}" is invalid: {said}', name=name, causes=causes)

"""What is registered under an action's name."""

import time
from collections.abc import Callable, Mapping
from secrets import token_hex
from typing import Any, TypedDict, Unpack

import msgspec

from cachewatch._checks import check_flag, check_integer, check_name, check_takes, is_async
from cachewatch.cache import ConfigError, Duration, parse_duration
from cachewatch.store import InvalidRecord
from cachewatch.store._checks import checked_data

from .._amounts import check_amounts
from ..pools._admission import why_never
from ..pools._tree import DEFAULT_POOL, SLOTS, PoolError, Tree
from ._entry import Request
from ._job import job_name

MAX_SUBJECT_LENGTH = 1000
#: Bytes of JSON. A record must hold a job and those that follow it.
MAX_INPUT_SIZE = 256 * 1024
_MAX_PRIORITY = 10**9
_MAX_TIMEOUT = 1e9


class HandlerOptions(TypedDict, total=False):
    """The keyword arguments of `Control.handler`."""

    pool: str
    needs: Mapping[str, float]
    priority: int
    timeout: Duration
    attempts: int
    group: str
    controller: bool
    max_errors: int


class Handler:
    def __init__(self, action: str, function: Callable[..., Any], **options: Unpack[HandlerOptions]) -> None:
        if unknown := sorted(options.keys() - HandlerOptions.__annotations__.keys()):
            raise ConfigError(unknown[0], f"unknown option; expected {', '.join(HandlerOptions.__annotations__)}")
        self.action = check_name(action, "action")
        self.function = check_takes(function, "handler", "job", "context")
        self.is_async = is_async(function)
        self.pool = options.get("pool", DEFAULT_POOL)
        if not isinstance(self.pool, str) or not self.pool:
            raise ConfigError("pool", f'expected a path such as "/ops", got {self.pool!r:.80}')
        self.needs = check_amounts(options.get("needs", {SLOTS: 1}), "needs")
        if not any(self.needs.values()):
            raise ConfigError("needs", "expected more than 0 of some resource")
        self.priority = _check_priority(options.get("priority", 0))
        self.timeout = min(parse_duration(options.get("timeout", "20m"), "timeout"), _MAX_TIMEOUT)
        self.attempts = check_integer(options.get("attempts", 3), "attempts", 1, 1000)
        self.group = check_name(options.get("group", action), "group")
        self.controller = check_flag(options.get("controller", False), "controller")
        self.max_errors = check_integer(options["max_errors"], "max_errors", 1) if "max_errors" in options else None
        self._fits: tuple[Tree, str, str] | None = None

    def place(self, tree: Tree, pool: str | None = None) -> str:
        """The id of the pool that a job goes to. Raises `ConfigError` if it could never start there."""
        path = self.pool if pool is None else pool
        if self._fits is not None and self._fits[0] is tree and self._fits[1] == path:
            return self._fits[2]
        try:
            id = tree.lookup(f"/{path}" if isinstance(path, str) and path[:1] not in "/" else path, "pool").id
        except PoolError as error:
            raise ConfigError("pool", str(error)) from None
        if reason := why_never(tree, id, self.needs, self.controller):
            raise ConfigError("pool", f'a "{self.action}" job could never start: {reason}')
        self._fits = (tree, path, id)
        return id

    def request(self, subject: str, input: object, pool: str, priority: int | None) -> tuple[str, Request]:
        """A new job, and its name."""
        if not isinstance(subject, str) or not 0 < len(subject) <= MAX_SUBJECT_LENGTH or not subject.isprintable():
            raise ConfigError(
                "subject", f"expected 1 to {MAX_SUBJECT_LENGTH} printable characters, got {subject!r:.80}"
            )
        return job_name(subject, self.group), Request(
            id=token_hex(12),
            action=self.action,
            subject=subject,
            input=check_input(input),
            pool=pool,
            needs=self.needs,
            priority=self.priority if priority is None else _check_priority(priority),
            controller=self.controller,
            max_attempts=self.attempts,
            submitted_at=time.time(),
        )


def _check_priority(priority: object) -> int:
    return check_integer(priority, "priority", -_MAX_PRIORITY, _MAX_PRIORITY)


def check_input(input: object) -> Any:
    if input is None:
        return None
    try:
        plain = checked_data("", {"input": input})["input"]
        # As deep as it will lie in the record of a namesake.
        checked_data("", {"following": [{"input": plain}]})
        size = len(msgspec.json.encode(plain))
    except InvalidRecord as error:
        raise ConfigError("input", error.problem) from None
    except UnicodeEncodeError:
        raise ConfigError("input", "it holds text that is not valid Unicode") from None
    if size > MAX_INPUT_SIZE:
        raise ConfigError("input", f"expected at most {MAX_INPUT_SIZE} bytes as JSON, got {size}")
    return plain

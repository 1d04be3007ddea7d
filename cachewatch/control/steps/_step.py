"""One step, and the order of several."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal

import attrs

from cachewatch._checks import check_choice, check_name
from cachewatch.cache import ConfigError, Duration, parse_duration, some_of, suggest

#: Given the parent and the context. Returns a message if it changed something, else None.
Action = Callable[[Any, Any], Awaitable[str | None] | str | None]
Check = Callable[[Any, Any], Awaitable[bool] | bool]
Hook = Callable[[Any, Any], object]


def check_function(value: object, field: str) -> None:
    if value is not None and not callable(value):
        raise ConfigError(field, f"expected a function, got {value!r:.80}")


def _requirements(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise ConfigError("requires", f"expected a list of step names, got {names!r:.80}")
    return tuple(dict.fromkeys(check_name(name, "requires") for name in names))


def _time_limit(timeout: Duration) -> float:
    return parse_duration(timeout, "timeout")


@attrs.frozen
class Step:
    """One part of bringing a parent up, and of taking it down. Each function is given the parent and the context.

    `ensure` and `delete` run on every pass, and return a message only if they changed something. `ready` and `gone`
    say whether that has taken effect. With `requeue="always"`, later steps wait for the next pass after a change.
    """

    name: str
    ensure: Action | None = None
    requires: tuple[str, ...] = attrs.field(default=(), converter=_requirements, kw_only=True)
    ready: Check | None = attrs.field(default=None, kw_only=True)
    post_ready: Hook | None = attrs.field(default=None, kw_only=True)
    delete: Action | None = attrs.field(default=None, kw_only=True)
    gone: Check | None = attrs.field(default=None, kw_only=True)
    requeue: Literal["on-error", "always"] = attrs.field(default="on-error", kw_only=True)
    timeout: float = attrs.field(default=60.0, converter=_time_limit, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_name(self.name, "name")
        check_choice(self.requeue, "requeue", ("on-error", "always"))
        for field in ("ensure", "ready", "post_ready", "delete", "gone"):
            check_function(getattr(self, field), field)


def into_levels(steps: Sequence[Step]) -> list[list[Step]]:
    """Put each step one level past its deepest requirement. A level keeps the order of `steps`."""
    _check_names(steps)
    levels: list[list[Step]] = []
    left = {step.name: step for step in steps}
    while left:
        level = [step for step in left.values() if left.keys().isdisjoint(step.requires)]
        if not level:
            raise ConfigError("steps", f"they require each other in a cycle: {' -> '.join(_a_cycle(left))}")
        levels.append(level)
        for step in level:
            del left[step.name]
    return levels


def _check_names(steps: Sequence[Step]) -> None:
    names: set[str] = set()
    for step in steps:
        if not isinstance(step, Step):
            raise ConfigError("steps", f"expected Step objects, got {step!r:.80}")
        if step.name in names:
            raise ConfigError("steps", f'two are named "{step.name}"')
        names.add(step.name)
    for step in steps:
        for name in step.requires:
            if name not in names:
                hint = suggest(name, names) or f"; the steps are {some_of(sorted(names))}"
                raise ConfigError("steps", f'"{step.name}" requires the unknown step "{name}"{hint}')


def _a_cycle(stuck: dict[str, Step]) -> list[str]:
    """Every stuck step requires another stuck one, so a walk along requirements comes round."""
    path: list[str] = []
    name = next(iter(stuck))
    while name not in path:
        path.append(name)
        name = next(required for required in stuck[name].requires if required in stuck)
    return [*path[path.index(name) :], name]

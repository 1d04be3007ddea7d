"""kubectl's JSONPath templates: text with `{.paths}`, `{"literals"}` and `{range .path}...{end}`."""

import json
import re
from collections.abc import Iterator
from typing import TypeAlias

from ._paths import MAX_PATH_DEPTH, QUOTED, SEQUENCES, Path, Scanner, Step, as_text, unquote, values_at

_Part: TypeAlias = "str | Path | tuple[Path, list[_Part]]"

_WORD = re.compile(rf"range(?=[\s.}}])|(?:end|{QUOTED})(?=\s*+\}})", re.DOTALL)


class Template:
    """Making one raises `BadQuery` for the parameter."""

    def __init__(self, text: str, parameter: str = "jsonpath") -> None:
        scanner = Scanner(text, parameter)
        self._parts: list[_Part] = []
        ranges = [self._parts]
        while True:
            literal, brace, _ = scanner.rest.partition("{")
            ranges[-1].append(literal)
            if not brace:
                break  # as in kubectl, the last `{end}` may be left out
            scanner.position += len(literal) + 1
            word = match[0] if (match := scanner.match(_WORD)) else ""
            if word == "range":
                if len(ranges) > MAX_PATH_DEPTH:
                    scanner.refuse(f"at most {MAX_PATH_DEPTH} ranges within one another")
                body: list[_Part] = []
                ranges[-1].append((scanner.path(), body))
                ranges.append(body)
            elif word != "end":
                ranges[-1].append(unquote(word) if word else scanner.path())
            elif ranges.pop() is self._parts:
                scanner.refuse("{range ...} before the {end}")
            scanner.need("}")

    def paths(self) -> list[Path]:
        """Each that it reads, from the top of the data."""
        return list(_paths(self._parts, ()))

    def render(self, data: object) -> str:
        """Fill it in from plain data. What is absent prints nothing."""
        return "".join(_render(self._parts, data))


def _paths(parts: list[_Part], above: tuple[Step, ...]) -> Iterator[Path]:
    for part in parts:
        if not isinstance(part, str):
            path, body = (part, []) if isinstance(part, Path) else part
            yield Path(above + path.steps)
            yield from _paths(body, above + path.steps)


def _render(parts: list[_Part], data: object) -> Iterator[str]:
    for part in parts:
        if isinstance(part, str):
            yield part
        elif isinstance(part, Path):
            yield " ".join(map(_printed, values_at(data, part)))
        else:
            for item in values_at(data, part[0]):
                yield from _render(part[1], item)


def _printed(value: object) -> str:
    if isinstance(value, (dict, *SEQUENCES)):
        return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return as_text(value)

"""Label selectors, in the full syntax of Kubernetes."""

import re
from collections.abc import Mapping
from typing import Literal

import attrs

from cachewatch.base import BadQuery

_KEY = r"[A-Za-z0-9][A-Za-z0-9._/-]*+"
_VALUE = r"(?:[A-Za-z0-9][A-Za-z0-9._-]*+)?+"
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_REQUIREMENT = re.compile(
    rf"""\s*+(?:
        !\s*+(?P<absent>{_KEY})
      | (?P<key>{_KEY})(?:
            \s*+(?P<equality>==|!=|=)\s*+(?P<value>{_VALUE})
          | \s*+(?P<order>[<>])\s*+(?P<bound>[0-9]{{1,18}})
          | \s++(?P<membership>in|notin)\s*+\((?P<members>\s*+{_VALUE}\s*+(?:,\s*+{_VALUE}\s*+)*+)\)
        )?
    )\s*+(?:,(?=\s*+\S)|\Z)""",
    re.VERBOSE,
)


@attrs.frozen
class Requirement:
    key: str
    operator: Literal["in", "notin", "exists", "absent", "<", ">"]
    values: frozenset[str] = frozenset()
    bound: int = 0

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "in":
                return value in self.values
            case "notin":
                return value not in self.values
            case "exists":
                return value is not None
            case "absent":
                return value is None
        if not isinstance(value, str) or not _INTEGER.fullmatch(value):
            return False
        return int(value) < self.bound if self.operator == "<" else int(value) > self.bound


def parse_labels(selector: str | Mapping[str, str] | None) -> tuple[Requirement, ...]:
    """Parse a selector, or take a mapping as equalities. An empty one selects everything."""
    if isinstance(selector, Mapping):
        if not all(isinstance(part, str) for pair in selector.items() for part in pair):
            raise BadQuery("labels", f"expected keys and values that are text, got {selector!r:.80}")
        return tuple(Requirement(key, "in", frozenset({value})) for key, value in selector.items())
    if not isinstance(selector, str | None):
        raise BadQuery("labels", f"expected a selector or a mapping, got {selector!r:.80}")
    text = (selector or "").strip()
    requirements, position = [], 0
    while position < len(text):
        match = _REQUIREMENT.match(text, position)
        if not match:
            forms = "key=value, key!=value, key in (a,b), key notin (a,b), key, !key, key>1 or key<1"
            raise BadQuery("labels", f"expected {forms}, got {text[position:]!r:.200}")
        requirements.append(_requirement(match))
        position = match.end()
    return tuple(requirements)


def _requirement(match: re.Match[str]) -> Requirement:
    if match["absent"]:
        return Requirement(match["absent"], "absent")
    key = match["key"]
    if match["equality"]:
        return Requirement(key, "notin" if match["equality"] == "!=" else "in", frozenset({match["value"]}))
    if match["order"]:
        return Requirement(key, "<" if match["order"] == "<" else ">", bound=int(match["bound"]))
    if match["membership"]:
        members = frozenset(member.strip() for member in match["members"].split(","))
        return Requirement(key, "in" if match["membership"] == "in" else "notin", members)
    return Requirement(key, "exists")

"""YAML as Juju writes it, read with every scalar as text.

Juju's YAML says nothing that JSON could not, and a general loader would turn the password 0123 or the version 1.10
into a number, follow aliases into gigabytes, or overflow the C stack on deep nesting.
"""

from typing import Any

from cachewatch._text import yaml_hint

from ._pool import MAX_NESTING, TOO_DEEP

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})


def load_yaml(text: str, first_line: int = 1) -> Any:
    """Return the first document. Raises `ValueError` naming the line, but never quoting it: it may hold a password."""
    import yaml  # slow to import, and most sources never need it

    # The items of each open container; those of a mapping alternate between key and value.
    stack: list[list[Any]] = [[]]
    try:
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            problem = None
            if isinstance(event, yaml.ScalarEvent):
                stack[-1].append(None if not event.style and event.value in _NULLS else event.value)
            elif isinstance(event, yaml.CollectionStartEvent):
                stack.append([])
                problem = TOO_DEEP if len(stack) > MAX_NESTING else None
            elif isinstance(event, yaml.CollectionEndEvent):
                items = stack.pop()
                is_mapping = isinstance(event, yaml.MappingEndEvent)
                if is_mapping and any(isinstance(key, dict | list) for key in items[::2]):
                    problem = "expected a name; text that starts with { or [ needs quotes"
                elif is_mapping:
                    stack[-1].append(dict(zip(map(str, items[::2]), items[1::2], strict=True)))
                else:
                    stack[-1].append(items)
            elif isinstance(event, yaml.AliasEvent):
                problem = "YAML aliases are not supported"
            elif isinstance(event, yaml.DocumentEndEvent):
                break
            if problem:
                raise ValueError(f"line {(event.start_mark.line if event.start_mark else 0) + first_line}: {problem}")
    except yaml.MarkedYAMLError as error:
        above = error.problem_mark.line if error.problem_mark else 0
        hint = yaml_hint(text, above + 1)
        raise ValueError(f"line {above + first_line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise ValueError("not valid YAML: it holds control characters") from None
    return stack[0][0] if stack[0] else None

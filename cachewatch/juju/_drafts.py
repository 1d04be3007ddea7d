"""Cheap construction of frozen entities, for the kinds that come by the hundred thousand.

A frozen class sets each field through a function call. A draft is a subclass that takes plain assignment, which
is several times faster; once every field is filled in, `draft.__class__ = Unit` makes it the real, frozen thing.
"""

from collections.abc import Callable
from typing import Any

import attrs


def draft_of(cls: type) -> Any:
    plain = {name: getattr(object, name) for name in ("__init__", "__setattr__", "__delattr__")}
    return type(f"{cls.__name__}Draft", (cls,), {"__slots__": (), **plain})


def redrafter_of(cls: type) -> Callable[[Any], Any]:
    """Return a function that copies an instance into a draft."""
    assignments = "; ".join(f"new.{field.name} = old.{field.name}" for field in attrs.fields(cls))
    names = {"Draft": draft_of(cls)}
    exec(f"def redraft(old): new = Draft(); {assignments}; return new", names)
    return names["redraft"]  # type: ignore[no-any-return]

"""Cheap construction of frozen entities, for the kinds that come by the hundred thousand.

A frozen class sets each field through a function call. A draft has the same slots but takes plain assignment, which
is several times faster; once every field is filled in, `draft.__class__ = Unit` makes it the real, frozen thing.
"""

from typing import Any

import attrs


def draft_of(cls: type) -> Any:
    return type(f"{cls.__name__}Draft", (), {"__slots__": tuple(field.name for field in attrs.fields(cls))})

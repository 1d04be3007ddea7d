"""Why a call to a store failed."""

from cachewatch.cache import CachewatchError


class StoreError(CachewatchError):
    """Base of the store's errors. As itself, it needs a person: missing rights, a damaged or newer file."""


class NotFound(StoreError):
    """There is no record to update or delete."""


class AlreadyExists(StoreError):
    """The name is taken."""


class Conflict(StoreError):
    """The record has changed since it was read, or another of its name has replaced it. Nothing was written."""


class Unavailable(StoreError):
    """The store is locked or did not answer. A write may or may not have happened."""


class InvalidRecord(StoreError, ValueError):
    """Nothing was written. `field` names the part that is not valid, and `problem` says what was expected."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field} is not valid: {self.problem}"


def not_found(kind: str, name: str) -> NotFound:
    return NotFound(f'{kind} "{name}" does not exist')


def already_exists(kind: str, name: str) -> AlreadyExists:
    return AlreadyExists(f'{kind} "{name}" already exists')


def conflict(kind: str, name: str) -> Conflict:
    return Conflict(f'{kind} "{name}" has changed since it was read')

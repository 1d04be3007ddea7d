"""How a command ends."""

import enum
import sys

from cachewatch.base import BadQuery, CachewatchError, ConfigError, leaves, printable

# What users typed, by the library's name for a query's parameter. Some need no introduction.
_FLAGS = {
    "where": "--where",
    "expr": "--expr",
    "labels": "--selector",
    "status": "--status",
    "at": "--at",
    "since": "--since",
    "until": "--until",
    "source": "",
    "kind": "",
    "scope": "",
}


class ExitCode(enum.IntEnum):
    SUCCESS = 0
    FAILED = 1
    BAD_USAGE = 2
    TIMED_OUT = 3
    UNREACHABLE = 4


class CommandError(Exception):
    """Ends a command with one line on standard error and this exit code."""

    def __init__(self, message: str, exit_code: ExitCode = ExitCode.FAILED) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class BadUsage(CommandError):
    def __init__(self, message: str) -> None:
        super().__init__(message, ExitCode.BAD_USAGE)


def exit_for(raised: Exception) -> None:
    """End with a line and an exit code, unless the error is a bug, which keeps its traceback."""
    error = leaves(raised)[0]
    message = str(error)
    if isinstance(error, BadQuery) and (flag := _FLAGS.get(error.parameter)) is not None:
        message = f"{flag}: {error.problem}" if flag else error.problem
    if isinstance(error, CommandError):
        code = error.exit_code
    elif isinstance(error, ConfigError | BadQuery):
        code = ExitCode.BAD_USAGE
    elif isinstance(error, CachewatchError):
        code = ExitCode.TIMED_OUT if isinstance(error, TimeoutError) else ExitCode.FAILED
    else:
        return
    print(f"cachewatch: {printable(message)}", file=sys.stderr)
    sys.exit(code)

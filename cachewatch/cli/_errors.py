"""How a command ends."""

import enum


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

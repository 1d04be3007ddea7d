"""The handler that runs a program."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

import attrs
import msgspec
import trio

from cachewatch._processes import keep_tail, signal_group
from cachewatch.pipeline import Cache, engine_of

from ._context import MAX_MESSAGE_LENGTH, JobContext
from ._job import Job, JobFailed

#: Between SIGTERM and SIGKILL.
KILL_GRACE = 2
_KEPT_OUTPUT = MAX_MESSAGE_LENGTH - 200
_DRAIN_TIMEOUT = 1


@attrs.frozen
class Command:
    """No shell is involved, and nothing from a job reaches the arguments: it comes on standard input, as JSON."""

    arguments: Sequence[str]
    directory: Path

    async def __call__(self, job: Job, context: JobContext) -> str:
        process = await self._start(job, _environment_without_secrets(context.cache))
        output = bytearray()
        assert process.stdin is not None
        assert process.stdout is not None
        async with process.stdin, process.stdout, trio.open_nursery() as nursery:
            draining = trio.CancelScope(shield=True)  # a full pipe must not keep it from obeying SIGTERM
            nursery.start_soon(_drain, process.stdout, output, draining)
            nursery.start_soon(_feed, process.stdin, msgspec.json.encode(job.input) + b"\n")
            try:
                await process.wait()
            finally:
                with trio.CancelScope(shield=True):
                    await _end_group(process)
                draining.relative_deadline = _DRAIN_TIMEOUT  # a process that left the group may hold the pipe
                nursery.cancel_scope.cancel()
        text = output.decode(errors="replace").strip()
        if process.returncode:
            raise JobFailed(f"{Path(self.arguments[0]).name:.100} {_describe(process.returncode)}: {text}".rstrip(": "))
        return text

    async def _start(self, job: Job, environment: dict[str, str]) -> trio.Process:
        about = {
            "CACHEWATCH_JOB_ID": job.id,
            "CACHEWATCH_JOB_NAME": job.name,
            "CACHEWATCH_JOB_ACTION": job.action,
            "CACHEWATCH_JOB_SUBJECT": job.subject,
            "CACHEWATCH_JOB_ATTEMPT": job.attempts,
        }
        try:
            return await trio.lowlevel.open_process(
                list(self.arguments),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=self.directory,
                env=environment | {name: str(value) for name, value in about.items()},
                start_new_session=True,
            )
        except OSError as error:
            raise JobFailed(f"cannot run {self.arguments[0]}: {error.strerror}") from error


def _environment_without_secrets(cache: Cache) -> dict[str, str]:
    """What a command prints is shown to every reader of the daemon."""
    secret = {name for source in engine_of(cache).sources for name in source._secret_variables}
    return {name: value for name, value in os.environ.items() if name not in secret}


async def _feed(stdin: trio.abc.SendStream, data: bytes) -> None:
    with contextlib.suppress(trio.BrokenResourceError):  # it need not read its input
        await stdin.send_all(data)
    await stdin.aclose()


async def _drain(stdout: trio.abc.ReceiveStream, output: bytearray, scope: trio.CancelScope) -> None:
    with scope:
        await keep_tail(stdout, output, _KEPT_OUTPUT)


async def _end_group(process: trio.Process) -> None:
    """Leave nothing of the job running, since its room in the pool is about to be given to another."""
    if process.returncode is None:
        signal_group(process, signal.SIGTERM)
        with trio.move_on_after(KILL_GRACE):
            await process.wait()
    signal_group(process, signal.SIGKILL)
    await process.wait()


def _describe(status: int) -> str:
    return f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"

"""The handler that runs a program, under a guard that ends it if this process dies or stalls."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import attrs
import msgspec
import trio

from cachewatch.reading import engine_of
from cachewatch.tasks import keep_tail

from ._handlers import MAX_MESSAGE_LENGTH, Deadlines, JobContext, check_not_stopped
from ._job import Job, JobFailed
from ._templates import Field

_GUARD = Path(__file__).with_name("_guard.py")
_KEPT_OUTPUT = MAX_MESSAGE_LENGTH - 200
_DRAIN_TIMEOUT = 1


@attrs.frozen
class Command:
    """No shell is involved. A field is one whole argument, and the job's input comes on standard input, as JSON."""

    arguments: Sequence[str | Field]
    directory: Path
    #: Those that webhooks read. What a command prints is shown to every reader of the daemon.
    secret_variables: Collection[str] = ()

    async def __call__(self, job: Job, context: JobContext) -> str:
        arguments, output, report = self._arguments(job), bytearray(), bytearray()
        ours, theirs = socket.socketpair()
        async with trio.SocketStream(trio.socket.from_stdlib_socket(ours)) as link:
            with theirs:
                guard = await self._start(theirs.fileno(), self._environment(job, context))
            assert guard.stdin is not None
            assert guard.stdout is not None
            async with guard.stdin, guard.stdout, trio.open_nursery() as nursery:
                draining = trio.CancelScope(shield=True)  # a full pipe must not keep it from obeying SIGTERM
                nursery.start_soon(_drain, guard.stdout, output, draining)
                nursery.start_soon(_feed, guard.stdin, msgspec.json.encode(job.input) + b"\n")
                try:
                    async with trio.open_nursery() as telling:
                        telling.start_soon(_instruct, link, arguments, context.__deadlines__)
                        await guard.wait()
                        telling.cancel_scope.cancel()
                finally:
                    # Its room in the pool is given to another only once nothing is left of it.
                    with trio.CancelScope(shield=True):
                        with contextlib.suppress(trio.BrokenResourceError):
                            await link.send_eof()
                        await guard.wait()
                        with contextlib.suppress(trio.BrokenResourceError):
                            await keep_tail(link, report, 4096)
                    ending = _ending(report)
                    draining.relative_deadline = _DRAIN_TIMEOUT  # a process that left the group may hold the pipe
                    nursery.cancel_scope.cancel()
        if "error" in ending:
            raise JobFailed(f"cannot run {arguments[0]}: {ending['error']}")
        text = output.decode(errors="replace").strip()
        if ending.get("stopped"):
            check_not_stopped(context)
            how = "was stopped, as its time ran out"
        elif (status := ending.get("status")) is None:
            how = "lost its guard, and was killed"
        elif status:
            how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        else:
            return text
        raise JobFailed(f"{Path(arguments[0]).name:.100} {how}: {text}".rstrip(": "))

    def _arguments(self, job: Job) -> list[str]:
        arguments, last_written = [], ""
        for each in self.arguments:
            if isinstance(each, str):
                text = last_written = each
            elif (text := each.text(job)) is None:  # type: ignore[assignment]
                raise JobFailed(f"the job has no {each.path.text}", final=True)
            elif "\0" in text:
                raise JobFailed(f"{each.path.text} holds a NUL, which no argument can", final=True)
            elif text.startswith("-") and last_written != "--":
                problem = 'starts with "-", and could pass for an option; to allow that, put "--" just before it'
                raise JobFailed(f"{each.path.text} {problem}", final=True)
            arguments.append(text)
        return arguments

    def _environment(self, job: Job, context: JobContext) -> dict[str, str]:
        sources = engine_of(context.cache).sources
        secret = {*self.secret_variables, *(name for source in sources for name in source.__secret_variables__)}
        return {name: value for name, value in os.environ.items() if name not in secret} | {
            "CACHEWATCH_JOB_ID": job.id,
            "CACHEWATCH_JOB_NAME": job.name,
            "CACHEWATCH_JOB_ACTION": job.action,
            "CACHEWATCH_JOB_SUBJECT": job.subject,
            "CACHEWATCH_JOB_ATTEMPT": str(job.attempts),
        }

    async def _start(self, link: int, environment: dict[str, str]) -> trio.Process:
        try:
            return await trio.lowlevel.open_process(
                [sys.executable, "-I", "-S", _GUARD, str(link)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[link],
                cwd=self.directory,
                env=environment,
                start_new_session=True,  # what stops or kills our own group must not reach it
            )
        except OSError as error:
            raise JobFailed(f"cannot run {self.arguments[0]}: {error.strerror}") from error


async def _instruct(guard: trio.SocketStream, arguments: Sequence[str], deadlines: Deadlines) -> None:
    with contextlib.suppress(trio.BrokenResourceError):
        await guard.send_all(json.dumps(arguments).encode() + b"\n")
        while True:
            offset = time.monotonic() - trio.current_time()  # in this order, a pause between them shortens the run
            times = [deadlines.ends_at + offset, deadlines.gone_by + offset]
            await guard.send_all(json.dumps(times).encode() + b"\n")
            await deadlines.changed.wait()


def _ending(report: bytearray) -> dict[str, Any]:
    """What the guard has told. If it was killed itself, the command's group is ended here."""
    told = {key: value for line in report.splitlines() for key, value in json.loads(line).items()}
    if "pid" in told and "status" not in told:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(told["pid"], signal.SIGKILL)
    return told


async def _feed(stdin: trio.abc.SendStream, data: bytes) -> None:
    with contextlib.suppress(trio.BrokenResourceError):  # it need not read its input
        await stdin.send_all(data)
    await stdin.aclose()


async def _drain(stdout: trio.abc.ReceiveStream, output: bytearray, scope: trio.CancelScope) -> None:
    with scope:
        await keep_tail(stdout, output, _KEPT_OUTPUT)

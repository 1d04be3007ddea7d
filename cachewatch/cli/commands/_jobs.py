"""`cachewatch jobs`. It asks a running daemon."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click
import msgspec

from cachewatch.base import ConfigError, decode_text, format_duration
from cachewatch.tasks import Backoff

from .._client import ServerFlags, control_flags, open_control_client
from .._errors import CommandError
from .._flags import Flag, answer_flag
from .._terminal import (
    Line,
    Styled,
    in_trio,
    json_text,
    note,
    run_command,
    seconds_until,
    show,
    styled_status,
    table,
    whole_seconds,
)

_job_argument = click.argument("key", metavar="JOB", help="A job's id, or its name.")
_action_flag = click.option("--action", metavar="NAME", help="Only jobs of this action.")
_subject_flag = click.option("--subject", metavar="TEXT", help="Only jobs with exactly this subject.")
_wait_flag = click.option("--wait", is_flag=True, help="Wait for its end, and fail if it does.")


def _limit_flag(default: int) -> Flag:
    help = "The most jobs to show."
    return click.option("--limit", metavar="N", type=click.IntRange(1), default=default, show_default=True, help=help)


@click.group()
def jobs() -> None:
    """Submit, follow, cancel and retry the jobs of a running daemon.

    \b
    Examples:
      cachewatch jobs list --state working
      cachewatch jobs submit inspect mysql --wait
    """


@jobs.command("submit")
@click.argument("action", help="One of the daemon's actions.")
@click.argument("subject", help="What the job is about, such as a unit.")
@click.option("--input", metavar="JSON", help="The job's input; also @FILE, or -.")
@click.option("--again", is_flag=True, help="If it is running, run it once more afterwards.")
@click.option("--priority", metavar="N", type=int, help="Higher ones start first.")
@click.option("--pool", metavar="PATH", help="Another pool than the action's.")
@_wait_flag
@answer_flag
@control_flags
def _submit(input: str | None, wait: bool, form: str, server: ServerFlags, **fields: Any) -> None:
    """Queue a job, and print its id.

    \b
    Examples:
      cachewatch jobs submit inspect mysql --wait
      cachewatch jobs submit page checkout/1 --input '{"severity": "high"}'
    """
    body = {key: value for key, value in (fields | {"input": _read_input(input)}).items() if value is not None}
    run_command(functools.partial(_send, "/v1/jobs", body, wait, form, server), is_verdict=wait)


@jobs.command("retry")
@_job_argument
@_wait_flag
@answer_flag
@control_flags
def _retry(key: str, wait: bool, form: str, server: ServerFlags) -> None:
    """Run a failed or cancelled job again, and print its new id.

    A job that waits for a retry keeps its id, and is due at once.
    """
    run_command(functools.partial(_send, f"/v1/jobs/{_segment(key)}/retry", None, wait, form, server), is_verdict=wait)


async def _send(path: str, body: object, wait: bool, form: str, server: ServerFlags) -> None:
    async with open_control_client(server, writes=True) as client:
        job = await client.request("POST", path, json=body)
        pause = Backoff(0.05, 1)
        while wait and job["finished_at"] is None:
            await pause.sleep()
            job = await client.get(f"/v1/jobs/{job['id']}")
    show(form, job, _details(job) if wait else [[job["id"]]])
    if job["state"] in ("error", "cancelled"):
        raise CommandError(f"the job ended as {job['state']}")


@jobs.command("list")
@_action_flag
@_subject_flag
@click.option("--state", metavar="WORD", help="pending or working.")
@click.option("--pool", metavar="PATH", help="Only jobs in or under this pool.")
@_limit_flag(1000)
@answer_flag
@control_flags
@in_trio
async def _list(**flags: Any) -> None:
    """List the jobs that run, then those that wait."""
    await _show_many("/v1/jobs", **flags)


@jobs.command("history")
@_action_flag
@_subject_flag
@click.option("--state", metavar="WORD", help="success, warning, error or cancelled.")
@_limit_flag(100)
@answer_flag
@control_flags
@in_trio
async def _history(**flags: Any) -> None:
    """List finished jobs, latest first."""
    await _show_many("/v1/jobs/history", **flags)


@jobs.command("show")
@_job_argument
@answer_flag
@control_flags
@in_trio
async def _show(key: str, form: str, server: ServerFlags) -> None:
    """Show one job, finished or not."""
    async with open_control_client(server) as client:
        job = await client.get(f"/v1/jobs/{_segment(key)}")
    show(form, job, _details(job))


@jobs.command("cancel")
@_job_argument
@answer_flag
@control_flags
@in_trio
async def _cancel(key: str, form: str, server: ServerFlags) -> None:
    """Cancel a job that waits or runs."""
    async with open_control_client(server, writes=True) as client:
        job = await client.request("POST", f"/v1/jobs/{_segment(key)}/cancel")
    show(form, job, [[f"{job['id']} is {'being stopped' if job['state'] == 'working' else 'cancelled'}"]])


async def _show_many(path: str, form: str, server: ServerFlags, **filters: Any) -> None:
    async with open_control_client(server) as client:
        page = await client.get(path, **filters)
    headings = ["id", "action", "subject", "trigger", "pool", "state", "age", "message"]
    show(form, page, table(headings, map(_row, page["items"])) if page["items"] else [])
    if page["more"]:
        note("there are more; raise --limit")
    elif not page["items"] and form == "table":
        note("no jobs")


def _read_input(text: str | None) -> Any:
    """JSON, given as it is, as `@FILE`, or as `-` for standard input."""
    if text is None:
        return None
    try:
        if text == "-" or text.startswith("@"):
            text = decode_text(sys.stdin.buffer.read() if text == "-" else Path(text[1:]).read_bytes())
        return msgspec.json.decode(text)
    except OSError as error:
        raise ConfigError("--input", f"cannot read {text[1:]}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError("--input", f"expected JSON, @FILE or -: {error}") from error


def _segment(text: str) -> str:
    """Text as one part of a URL's path."""
    if not text.strip("."):
        raise CommandError(f"expected a name, got {text!r}")
    return quote(text, safe="", errors="replace")


def _row(job: Any) -> Line:
    age = -seconds_until(job["finished_at"] or job["submitted_at"])
    progress = f"{job['progress']:.0f}% " if job["state"] == "working" and job["progress"] else ""
    if job.get("retry_at"):
        progress = f"retry {job['retries']} in {whole_seconds(seconds_until(job['retry_at']))}: "
    message = progress + job["message"].rpartition("\n")[2][:100]
    state = styled_status(job["state"])
    about = [job["action"], job["subject"], job.get("trigger") or ""]
    return [job["id"], *about, job["pool"], state, format_duration(max(age, 1)), message]


def _details(job: Any) -> Iterator[Line]:
    for field, value in job.items():
        if field == "input" and value is not None:
            texts = [json_text(value)]
        elif field == "entity" and value is not None:
            texts = [", ".join(f"{part} {text}" for part, text in value.items() if text)]
        elif isinstance(value, dict):
            texts = [", ".join(f"{amount:g} {kind}" for kind, amount in value.items())]
        else:
            texts = value if isinstance(value, list) else str(value).split("\n") if value else []
        for number, text in enumerate(texts):
            yield [
                Styled(f"{'' if number else field + ':':18}", "bold"),
                styled_status(text) if field == "state" else text,
            ]

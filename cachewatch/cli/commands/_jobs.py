"""The `jobs` commands."""

import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import trio

from cachewatch.base import ConfigError, decode_text, format_duration
from cachewatch.tasks import Backoff

from .._asking import segment, show
from .._client import DaemonClient
from .._errors import CommandError
from .._options import Form
from .._terminal import Line, Span, json_text, note, status_span, table


def read_input(text: str | None) -> Any:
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


async def submit(fields: dict[str, Any], wait: bool, form: Form, client: DaemonClient) -> None:
    job = await client.request("POST", "/v1/jobs", json={k: v for k, v in fields.items() if v is not None})
    pause = Backoff(0.05, 1)
    while wait and job["finished_at"] is None:
        await trio.sleep(pause.next_delay())
        job = await client.get(f"/v1/jobs/{job['id']}")
    show(form, job, lambda: _details(job) if wait else [[job["id"]]])
    if job["state"] in ("error", "cancelled"):
        raise CommandError(f"the job ended as {job['state']}")


async def show_one(key: str, form: Form, client: DaemonClient) -> None:
    job = await client.get(f"/v1/jobs/{segment(key)}")
    show(form, job, lambda: _details(job))


async def cancel(key: str, form: Form, client: DaemonClient) -> None:
    job = await client.request("POST", f"/v1/jobs/{segment(key)}/cancel")
    show(form, job, lambda: [[f"{job['id']} is {'being stopped' if job['state'] == 'working' else 'cancelled'}"]])


async def show_many(path: str, filters: dict[str, Any], form: Form, client: DaemonClient) -> None:
    page = await client.get(path, **filters)
    headings = ["id", "action", "subject", "pool", "state", "age", "message"]
    show(form, page, lambda: table(headings, map(_row, page["items"])) if page["items"] else [])
    if page["more"]:
        note("there are more; raise --limit")
    elif not page["items"] and form is Form.TABLE:
        note("no jobs")


def _row(job: Any) -> Line:
    age = (datetime.now(UTC) - datetime.fromisoformat(job["finished_at"] or job["submitted_at"])).total_seconds()
    progress = f"{job['progress']:.0f}% " if job["state"] == "working" and job["progress"] else ""
    message = progress + job["message"].rpartition("\n")[2][:100]
    state = status_span(job["state"])
    return [job["id"], job["action"], job["subject"], job["pool"], state, format_duration(max(age, 1)), message]


def _details(job: Any) -> Iterator[Line]:
    for field, value in job.items():
        if field == "input" and value is not None:
            texts = [json_text(value).strip()]
        elif isinstance(value, dict):
            texts = [", ".join(f"{amount:g} {kind}" for kind, amount in value.items())]
        else:
            texts = value if isinstance(value, list) else str(value).split("\n") if value else []
        for number, text in enumerate(texts):
            yield [Span(f"{'' if number else field + ':':18}", "bold"), status_span(text) if field == "state" else text]

"""`cachewatch reconcilers`. It asks a running daemon."""

from collections.abc import Iterator, Sequence
from typing import Any

import click

from .._client import ServerFlags, control_flags, open_control_client
from .._flags import answer_flag
from .._terminal import Line, Styled, banner, in_trio, seconds_until, separated, show, table, whole_seconds

_COUNTS = ("waiting", "running", "scheduled", "held", "failing")
_NEXT_TRY = {"running": "running", "waiting": "queued", "held": "once live", "terminal": "on a change"}


@click.command()
@click.argument("name", required=False, help="Only this reconciler.")
@click.option(
    "--limit", type=click.IntRange(0, 1000), default=20, metavar="N", help="How many failing keys to show for each."
)
@answer_flag
@control_flags
@in_trio
async def reconcilers(name: str | None, limit: int, form: str, server: ServerFlags) -> None:
    """Show a running daemon's reconcilers, and their failing keys.

    Keys wait for a worker, run, are scheduled for a retry or a requeue, or are held until their data is live. Those
    that have failed longest come first, each with its last error and its next try. Only the leader knows them.

    \b
    Examples:
      cachewatch reconcilers
      cachewatch reconcilers websites --limit 100 -o json
    """
    async with open_control_client(server) as client:
        answer = await client.get("/v1/reconcilers", name=name, limit=limit)
    items = answer["items"]
    lines = separated([[*_banners(items)], [*_queues(items)], [*_failing_keys(items)]])
    show(form, answer, lines if items else [["This daemon has no reconcilers."]])


def _banners(items: Sequence[Any]) -> Iterator[Line]:
    for state, reason in {each["state"]: each["reason"] for each in items if each["reason"]}.items():
        yield banner(state.upper(), reason)
    for each in items:
        for reason in each["held_for"]:
            yield banner("HELD", f"keys of {each['name']} wait for live data: {reason}")


def _queues(items: Sequence[Any]) -> Iterator[Line]:
    def count(each: Any, field: str) -> str | Styled:
        text = "" if each[field] is None else str(each[field])
        return Styled(text, "red") if each[field] and field in ("held", "failing") else text

    rows = [[each["name"], each["kind"], each["state"], *(count(each, field) for field in _COUNTS)] for each in items]
    return table(["reconciler", "kind", "state", *_COUNTS], rows)


def _failing_keys(items: Sequence[Any]) -> Iterator[Line]:
    if rows := [[each["name"], *_cells(key)] for each in items for key in each["failing_keys"]]:
        yield from table(["reconciler", "key", "failures", "for", "next try", "error"], rows)
    for each in items:
        if (more := (each["failing"] or 0) - len(each["failing_keys"])) > 0:
            yield [Styled(f"... and {more} more of {each['name']}", "dim")]


def _cells(key: Any) -> list[str]:
    next_try = _NEXT_TRY.get(key["state"]) or f"in {whole_seconds(seconds_until(key['next_try']))}"
    place = "/".join(filter(None, (key["source"], key["scope"], key["name"])))
    return [place, str(key["failures"]), whole_seconds(-seconds_until(key["since"])), next_try, key["error"]]

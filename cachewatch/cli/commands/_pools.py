"""`cachewatch pools`. It asks a running daemon."""

import contextlib
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import click

from cachewatch.base import ConfigError

from .._client import DaemonClient, ServerFlags, control_flags, open_control_client
from .._flags import answer_flag, flag_group
from .._terminal import Line, in_trio, show, table

#: By kind of resource, then field.
Terms = dict[str, dict[str, Any]]

_DEFAULT_KIND = "slots"
_AMOUNT = "[KIND=]N"

_path_argument = click.argument("path", help="The pool's path, such as /ops/repairs.")
_amount_flags = flag_group(
    "amounts",
    dict,
    reservation=click.option("--reservation", metavar=_AMOUNT, multiple=True, help="What it gets before any sharing."),
    limit=click.option("--limit", metavar=_AMOUNT, multiple=True, help="The most it gets; or none."),
    share=click.option("--share", metavar=_AMOUNT, multiple=True, help="Its weight among its siblings."),
)
_static_flag = click.option("--static", metavar="KIND", multiple=True, help="Never lend this reservation out.")
_controller_flag = click.option(
    "--controller-limit", metavar="PERCENT", help="The part of the reservation for controller jobs; or none."
)


@click.group()
def pools() -> None:
    """Show and change the pools that govern a running daemon's jobs.

    \b
    Examples:
      cachewatch pools tree
      cachewatch pools create /backups --limit 2
    """


@pools.command("tree")
@answer_flag
@control_flags
@in_trio
async def _tree(form: str, server: ServerFlags) -> None:
    """Show every pool, with its terms and its use."""
    async with open_control_client(server) as client:
        answer = await client.get("/v1/pools")
    show(form, answer, _table(answer["items"]))


@pools.command("create")
@_path_argument
@_amount_flags
@_static_flag
@_controller_flag
@answer_flag
@control_flags
@in_trio
async def _create(
    path: str, amounts: Any, static: Sequence[str], controller_limit: str | None, form: str, server: ServerFlags
) -> None:
    """Add a pool. KIND is slots unless it is given, and each option may be repeated for other kinds.

    \b
    Example:
      cachewatch pools create /backups --reservation 1 --limit 2
    """
    terms = _read_terms(dict.fromkeys(static, True), **amounts) or {_DEFAULT_KIND: {}}
    body = {"path": _absolute(path), "resources": terms, **_read_controller_limit(controller_limit)}
    async with open_control_client(server, writes=True) as client:
        pool = await client.request("POST", "/v1/pools", json=body)
    show(form, pool, _table([pool]))


@pools.command("update")
@_path_argument
@click.option("--name", metavar="NAME", help="Rename it.")
@_amount_flags
@_static_flag
@click.option("--elastic", metavar="KIND", multiple=True, help="Lend this reservation out.")
@click.option("--without", metavar="KIND", multiple=True, help="Take this kind away.")
@_controller_flag
@click.option("--capacity", metavar=_AMOUNT, multiple=True, help="For /: what all pools share.")
@click.option("--force", is_flag=True, help="Allow amounts that don't fit the parent's.")
@answer_flag
@control_flags
@in_trio
async def _update(
    path: str, static: Sequence[str], elastic: Sequence[str], form: str, server: ServerFlags, **flags: Any
) -> None:
    """Change a pool. What no option names stays as it is.

    \b
    Examples:
      cachewatch pools update /backups --limit 3
      cachewatch pools update / --capacity slots=32 --capacity memory=64
    """
    _refuse_both("elastic", elastic, static)
    terms = _read_terms(dict.fromkeys(static, True) | dict.fromkeys(elastic, False), **flags["amounts"])
    capacity, without = _read_amounts("capacity", flags["capacity"]), flags["without"]
    _refuse_both("without", without, {*terms, *capacity})
    body = {"name": flags["name"], "force": flags["force"], **_read_controller_limit(flags["controller_limit"])}
    async with open_control_client(server, writes=True) as client:
        pool = await _find(path, client)
        body |= _resources_after(pool, terms, capacity, without)
        body["version"] = pool["version"]  # so that what no flag names is still as it was read
        pool = await client.request("PATCH", f"/v1/pools/{pool['id']}", json=body)
    show(form, pool, _table([pool]))


@pools.command("delete")
@_path_argument
@control_flags
@in_trio
async def _delete(path: str, server: ServerFlags) -> None:
    """Remove a pool that has no jobs and no pools under it."""
    async with open_control_client(server, writes=True) as client:
        await client.request("DELETE", f"/v1/pools/{(await _find(path, client))['id']}")


def _resources_after(pool: Any, terms: Terms, capacity: dict[str, Any], without: Sequence[str]) -> dict[str, Any]:
    """The fields of an update that hold amounts."""
    if missing := sorted(set(without) - pool["resources"].keys()):
        raise ConfigError("--without", f'{pool["path"]} has no "{missing[0]}"')
    kept = {kind: old for kind, old in pool["resources"].items() if kind not in without}
    if pool["parent"] is not None:
        resources = kept | {kind: kept.get(kind, {}) | new for kind, new in terms.items()}
        return {"resources": resources} | ({"capacity": capacity} if capacity else {})  # the daemon refuses that
    if terms:
        raise ConfigError("path", "the root has only a --capacity")
    return {"capacity": {kind: old["limit"] for kind, old in kept.items()} | capacity}


def _read_amounts(flag: str, values: Sequence[str]) -> dict[str, float | None]:
    """Each value is `[KIND=]NUMBER`; a limit may also be `none`."""
    amounts: dict[str, float | None] = {}
    for value in values:
        kind, _, text = value.rpartition("=")
        problem = ConfigError(f"--{flag}", f"expected [KIND=]NUMBER, as in slots=4, got {value!r:.80}")
        amounts[kind or _DEFAULT_KIND] = None if (flag, text) == ("limit", "none") else _finite(text, problem)
    return amounts


def _read_terms(static: Mapping[str, bool], **flags: Sequence[str]) -> Terms:
    terms: Terms = {kind: {"static": value} for kind, value in static.items()}
    for field, values in flags.items():
        for kind, amount in _read_amounts(field, values).items():
            terms.setdefault(kind, {})[field] = amount
    return terms


def _refuse_both(flag: str, kinds: Iterable[str], others: Container[str]) -> None:
    for kind in kinds:
        if kind in others:
            raise ConfigError(f"--{flag}", f'another option contradicts it for "{kind}"')


def _read_controller_limit(text: str | None) -> dict[str, Any]:
    """The field to send, if the flag was given."""
    if text is None:
        return {}
    problem = ConfigError("--controller-limit", f'expected a percentage or "none", got {text!r:.80}')
    return {"controller_limit": None if text == "none" else _finite(text.removesuffix("%"), problem)}


def _finite(text: str, problem: ConfigError) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise problem


async def _find(path: str, client: DaemonClient) -> Any:
    return (await client.get("/v1/pools", path=_absolute(path)))["items"][0]


def _absolute(path: str) -> str:
    if not path:
        raise ConfigError("path", 'expected a path such as "/ops"')
    return path if path.startswith("/") else f"/{path}"


def _table(pools: Sequence[Any]) -> Iterator[Line]:
    headings = ["pool", "resource", "reservation", "limit", "share", "entitlement", "allocation", "demand"]
    return table(headings, [row for pool in pools for row in _rows(pool)])


def _rows(pool: Any) -> Iterator[Line]:
    if not pool["resources"]:
        yield [pool["path"], *[""] * 7]
    for kind, terms in pool["resources"].items():
        reservation = _number(terms["reservation"]) + (",static" if terms["static"] else "")
        use = (_number(pool[field].get(kind, 0)) for field in ("entitlement", "allocation", "demand"))
        yield [pool["path"], kind, reservation, _number(terms["limit"]), _number(terms["share"]), *use]


def _number(amount: float | None) -> str:
    return "" if amount is None else f"{amount:.2f}".rstrip("0").rstrip(".")

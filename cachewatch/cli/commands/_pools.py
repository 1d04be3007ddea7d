"""The `pools` commands."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from cachewatch.base import ConfigError

from .._asking import show
from .._client import DaemonClient
from .._options import Form
from .._terminal import Line, table

#: By kind of resource, then field.
Terms = dict[str, dict[str, Any]]

_DEFAULT_KIND = "slots"


def read_amounts(flag: str, values: Sequence[str] | None) -> dict[str, float | None]:
    """Each value is `[KIND=]NUMBER`; a limit may also be `none`."""
    amounts: dict[str, float | None] = {}
    for value in values or ():
        kind, _, text = value.rpartition("=")
        try:
            amount = None if (flag, text) == ("limit", "none") else float(text)
        except ValueError:
            amount = math.nan
        if amount is not None and not math.isfinite(amount):
            raise ConfigError(f"--{flag}", f"expected [KIND=]NUMBER, as in slots=4, got {value!r:.80}")
        amounts[kind or _DEFAULT_KIND] = amount
    return amounts


def read_terms(static: Mapping[str, bool], **flags: Sequence[str] | None) -> Terms:
    terms: Terms = {kind: {"static": value} for kind, value in static.items()}
    for field, values in flags.items():
        for kind, amount in read_amounts(field, values).items():
            terms.setdefault(kind, {})[field] = amount
    return terms


def refuse_both(flag: str, kinds: Iterable[str], others: Container[str]) -> None:
    for kind in kinds:
        if kind in others:
            raise ConfigError(f"--{flag}", f'another option contradicts it for "{kind}"')


def read_percentage(text: str) -> float | None:
    try:
        percentage = None if text == "none" else float(text.removesuffix("%"))
    except ValueError:
        percentage = math.nan
    if percentage is not None and not math.isfinite(percentage):
        raise ConfigError("--controller-limit", f'expected a percentage or "none", got {text!r:.80}')
    return percentage


async def tree(form: Form, client: DaemonClient) -> None:
    answer = await client.get("/v1/pools")
    show(form, answer, lambda: _table(answer["items"]))


async def create(path: str, terms: Terms, fields: dict[str, Any], form: Form, client: DaemonClient) -> None:
    body = {"path": _absolute(path), "resources": terms or {_DEFAULT_KIND: {}}, **fields}
    pool = await client.request("POST", "/v1/pools", json=body)
    show(form, pool, lambda: _table([pool]))


async def update(path: str, terms: Terms, fields: dict[str, Any], form: Form, client: DaemonClient) -> None:
    """Change only what the flags name. The version makes sure that the rest is still as it was read."""
    pool = await _find(path, client)
    without, body = fields.pop("without"), {**fields, "version": pool["version"]}
    refuse_both("without", without, {*terms, *fields.get("capacity", ())})
    kept = {kind: old for kind, old in pool["resources"].items() if kind not in without}
    if missing := sorted(set(without) - pool["resources"].keys()):
        raise ConfigError("--without", f'{pool["path"]} has no "{missing[0]}"')
    if pool["parent"] is None:
        if terms:
            raise ConfigError("path", "the root has only a --capacity")
        body["capacity"] = {kind: old["limit"] for kind, old in kept.items()} | fields.get("capacity", {})
    else:
        body["resources"] = kept | {kind: kept.get(kind, {}) | new for kind, new in terms.items()}
    pool = await client.request("PATCH", f"/v1/pools/{pool['id']}", json=body)
    show(form, pool, lambda: _table([pool]))


async def delete(path: str, client: DaemonClient) -> None:
    await client.request("DELETE", f"/v1/pools/{(await _find(path, client))['id']}")


async def _find(path: str, client: DaemonClient) -> Any:
    return (await client.get("/v1/pools", path=_absolute(path)))["items"][0]


def _absolute(path: str) -> str:
    if not path:
        raise ConfigError("path", 'expected a path such as "/ops"')
    return path if path.startswith("/") else f"/{path}"


def _table(pools: Sequence[Any]) -> list[Line]:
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

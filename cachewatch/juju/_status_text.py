"""The values that status writes as text: times, ports, constraints, hardware and charm URLs."""

import re
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from ._values import Constraints, Hardware, Port, PortRange
from ._wire import Time

T = TypeVar("T")

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_LOCAL_TIME = re.compile(rf"(\d\d?) ({'|'.join(_MONTHS)}) (\d{{4}}) (\S+)")
_PORTS = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?/(\w+)")
_MAX_PORTS = 3 * 65536
_PAIR = re.compile(r'(?<!\S)([\w-]+)=("[^"]*"|(?:\\ |\S)*)')
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)([MGTP]?)")
_decode_time = msgspec.json.Decoder(Time).decode


def parse_time(text: str) -> datetime:
    """Take RFC 3339, or the command's `27 Mar 2024 07:57:06+01:00`. It is rounded just as a delta's time is."""
    stamp = text
    if text[4:5] != "-" and (found := _LOCAL_TIME.fullmatch(text)):
        stamp = f"{found[3]}-{_MONTHS.index(found[2]) + 1:02}-{found[1]:0>2}T{found[4]}"
    try:
        time: datetime = _decode_time(f'"{stamp}"')
        return time.astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(f"`since` is not a time as Juju writes it: {text!r:.60}") from None


def parse_ports(opened: tuple[str, ...]) -> tuple[tuple[PortRange, ...], tuple[Port, ...]]:
    """Return the ranges in texts such as `80/tcp`, `1-9/udp` and `icmp`, and every port in them."""
    ranges = tuple(map(_parse_port_range, opened))
    if sum(each.to_port - each.from_port + 1 for each in ranges) > _MAX_PORTS:
        raise ValueError("more open ports than there are ports")
    return ranges, tuple(
        Port(each.protocol, number) for each in ranges for number in range(each.from_port, each.to_port + 1)
    )


def _parse_port_range(text: str) -> PortRange:
    if text == "icmp":
        return PortRange(-1, -1, "icmp")
    if not (found := _PORTS.fullmatch(text)) or int(found[2] or found[1]) < int(found[1]):
        raise ValueError(f"not a port or a range of ports: {text!r:.60}")
    return PortRange(int(found[1]), int(found[2] or found[1]), found[3])


def parse_constraints(text: str) -> Constraints:
    return _parse_pairs(text, Constraints, {})


def parse_hardware(text: str) -> Hardware:
    return _parse_pairs(text, Hardware, {"cores": "cpu_cores"})


def _parse_pairs(text: str, cls: type[T], renamed: dict[str, str]) -> T:
    fields: dict[str, Any] = {}
    for key, quoted in _PAIR.findall(text):
        value = quoted.strip('"').replace("\\ ", " ")
        if key in ("tags", "spaces", "zones"):
            value = value.split(",") if value else []
        elif key in ("mem", "root-disk") and (size := _SIZE.fullmatch(value)):
            value = round(float(size[1]) * 1024 ** "MGTP".index(size[2] or "M"))
        elif not value:
            continue
        fields[renamed.get(key, key.replace("-", "_"))] = value
    return msgspec.convert(fields, cls, strict=False)


def parse_charm_url(url: str) -> tuple[str, int | None]:
    """Return the name and revision in `ch:amd64/jammy/mysql-151`."""
    last = url.rpartition(":")[2].rpartition("/")[2]
    name, _, revision = last.rpartition("-")
    return (name, int(revision)) if name and revision.isdecimal() and len(revision) < 10 else (last, None)

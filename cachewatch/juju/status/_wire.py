"""Status as `Client.FullStatus` and as `juju status` write it. Where the two differ, a class has both forms.

Every entity is `Raw` in its parent, so that it is decoded, or found unchanged, or found bad, by itself.
"""

import re
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET, Raw, UnsetType

from cachewatch.juju.api import ABSENT, Name, Time, Wire
from cachewatch.juju.model import Constraints, Hardware, Port, PortRange

Children = dict[str, Raw] | None

T = TypeVar("T")
MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_LOCAL_TIME = re.compile(rf"(\d\d?) ({'|'.join(MONTHS)}) (\d{{4}}) (\S+)")
_PORTS = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?/(\w+)")
_MAX_PORTS = 3 * 65536
_QUOTED = r'"(?:[^"\\]|\\.)*+"?'
_PAIR = re.compile(rf"(?<!\S)([\w-]+)=((?:{_QUOTED}|\\ |\S)*+)")
_ITEM = re.compile(rf"{_QUOTED}|[^,]+")
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)([MGTP]?)")
_decode_time = msgspec.json.Decoder(Time).decode


class Fallible(Wire):
    """Juju puts an error in place of what it could not read itself."""

    err: Any = None
    status_error: str | None = None


class Status(Fallible):
    status: str = ""
    current: str = ""
    info: str = ""
    message: str = ""
    since: str | None = None
    version: str = ""
    life: str = ""
    reason: str = ""
    data: Raw = ABSENT


class Base(Wire):
    name: str = ""
    channel: str = ""


class Model(Wire):
    name: Name
    type: str | None = None
    cloud: str | None = None
    cloud_tag: str | None = None
    region: str = ""
    version: str | None = None
    model_status: Status | None = None
    sla: str | None = None
    controller: str = ""
    available_version: str = ""
    upgrade_available: str = ""


class NetworkInterface(Wire, omit_defaults=True, kw_only=True):
    """What Juju always prints is UNSET by default, so that it is written back whatever its value."""

    ip_addresses: tuple[str, ...] | UnsetType | None = UNSET
    mac_address: str | UnsetType = UNSET
    gateway: str = ""
    dns_nameservers: tuple[str, ...] | None = None
    space: str = ""
    is_up: bool | UnsetType = UNSET


class LxdProfile(Wire):
    config: dict[str, str] | None = None
    description: str = ""
    devices: dict[str, dict[str, str] | None] | None = None


class RemoteEndpoint(Wire):
    name: str = ""
    interface: str = ""
    role: str = ""


class Machine(Fallible):
    agent_status: Status | None = None
    juju_status: Status | None = None
    instance_status: Status | None = None
    machine_status: Status | None = None
    modification_status: Status | None = None
    instance_id: str = ""
    hostname: str = ""
    dns_name: str = ""
    ip_addresses: tuple[str, ...] | None = None
    base: Base | None = None
    series: str | None = None
    hardware: str = ""
    constraints: str = ""
    jobs: tuple[str, ...] | None = None
    has_vote: bool | None = None
    wants_vote: bool | None = None
    display_name: str = ""
    network_interfaces: dict[str, NetworkInterface] | None = None
    lxd_profiles: dict[str, LxdProfile] | None = None
    controller_member_status: str = ""
    primary_controller_machine: bool | None = None
    ha_primary: bool | None = None
    cluster_role: str | None = None
    controller_cluster_role: str | None = None
    containers: Children = None


class Application(Fallible):
    charm: str = ""
    charm_name: str | None = None
    charm_rev: int | None = None
    charm_channel: str = ""
    can_upgrade_to: str = ""
    base: Base | None = None
    series: str | None = None
    exposed: bool | None = None
    life: str = ""
    status: Status | None = None
    application_status: Status | None = None
    workload_version: str = ""
    version: str = ""
    subordinate_to: tuple[str, ...] | None = None
    scale: int = 0
    api_scale: int = msgspec.field(default=0, name="int")
    public_address: str = ""
    address: str = ""
    os: str = ""
    charm_origin: str = ""
    charm_version: str = ""
    charm_profile: str = ""
    provider_id: str = ""
    endpoint_bindings: dict[str, str] | None = None
    relations: Raw = ABSENT
    units: Children = None


class Unit(Fallible):
    agent_status: Status | None = None
    juju_status: Status | None = None
    workload_status: Status | None = None
    workload_version: str | None = None
    machine: str = ""
    public_address: str = ""
    address: str | None = None
    provider_id: str = ""
    opened_ports: tuple[str, ...] | None = None
    open_ports: tuple[str, ...] | None = None
    leader: bool = False
    charm: str = ""
    upgrading_from: str = ""
    subordinates: Children = None


class Parent(Wire):
    """The least of a machine, application or unit: enough to go on to its children when it is bad itself."""

    machine: Any = None
    containers: Children = None
    units: Children = None
    subordinates: Children = None


class RemoteApplication(Fallible):
    offer_url: str = ""
    url: str = ""
    life: str = ""
    status: Status | None = None
    application_status: Status | None = None
    endpoints: list[RemoteEndpoint] | dict[str, RemoteEndpoint] | None = None
    relations: dict[str, list[str] | None] | None = None


class Offer(Fallible):
    application_name: str = ""
    application: str = ""
    charm: str = ""
    total_connected_count: int = 0
    active_connected_count: int = 0
    endpoints: dict[str, RemoteEndpoint] | None = None


class Endpoint(Wire):
    application: str
    name: str
    role: str | None = None


class Relation(Wire):
    key: Name
    id: int | None = None
    interface: str | None = None
    scope: str | None = None
    endpoints: list[Endpoint] | None = None
    status: Status | None = None


class Related(Wire, omit_defaults=True):
    """The far end of a relation, in the output of Juju 3 and later. Earlier, it is just a name."""

    related_application: str
    interface: str | None = None
    scope: str | None = None


RelatedByEndpoint = dict[str, list[str | Related] | None] | None


class HasRelations(Wire):
    relations: Raw = ABSENT


class Document(Wire):
    """`machines` and `applications` must be there: without them, a stray object would read as an empty model."""

    model: Model
    machines: Children
    applications: Children
    remote_applications: Children = None
    application_endpoints: Children = None
    offers: Children = None
    relations: list[Raw] | None = None


class Decoders(dict[Any, Any]):
    """Lenient ones take numbers and booleans written as text, as they come from YAML."""

    def __init__(self, *, lenient: bool) -> None:
        self._strict = not lenient

    def __missing__(self, shape: Any) -> Any:
        decode = self[shape] = msgspec.json.Decoder(shape, strict=self._strict).decode
        return decode

    def or_none(self, shape: Any, text: bytes | Raw) -> Any:
        """For text whose fault, if it has one, is reported elsewhere."""
        try:
            return self[shape](text)
        except (ValueError, RecursionError):
            return None


STRICT, LENIENT = Decoders(lenient=False), Decoders(lenient=True)


def parse_time(text: str) -> datetime:
    """Take RFC 3339, or the command's `27 Mar 2024 07:57:06+01:00`. It is rounded just as a delta's time is."""
    stamp = text
    if text[4:5] != "-" and (found := _LOCAL_TIME.fullmatch(text)):
        stamp = f"{found[3]}-{MONTHS.index(found[2]) + 1:02}-{found[1]:0>2}T{found[4]}"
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
    return PortRange(int(found[1]), int(found[2] or found[1]), found[3].lower())


def parse_constraints(text: str) -> Constraints:
    return _parse_pairs(text, Constraints, {})


def parse_hardware(text: str) -> Hardware:
    return _parse_pairs(text, Hardware, {"cores": "cpu_cores"})


def _parse_pairs(text: str, cls: type[T], renamed: dict[str, str]) -> T:
    fields: dict[str, Any] = {}
    for key, value in _PAIR.findall(text):
        if key in ("tags", "spaces", "zones"):
            value = [_unquoted(item) for item in _ITEM.findall(value)]
        elif key in ("mem", "root-disk") and (size := _SIZE.fullmatch(value)):
            value = round(float(size[1]) * 1024 ** "MGTP".index(size[2] or "M"))
        elif not (value := _unquoted(value)):
            continue
        fields[renamed.get(key, key.replace("-", "_"))] = value
    return msgspec.convert(fields, cls, strict=False)


def _unquoted(text: str) -> str:
    """Hardware quotes a value, or each of a list. Constraints put a backslash before a space."""
    try:
        return msgspec.json.decode(text, type=str)
    except ValueError:
        return text.replace("\\ ", " ")

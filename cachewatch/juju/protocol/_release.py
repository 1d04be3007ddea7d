"""What differs between releases of Juju: the facades' versions, and the keys of deltas."""

import re
from typing import Any

import attrs

from cachewatch.juju.model import series_of

Json = dict[str, Any]


_LATEST_PATCH = {(2, 9): 52, (3, 5): 7, (3, 6): 8, (4, 0): 1}
_FACADES = ("AllModelWatcher", "AllWatcher", "Controller", "Client", "ModelManager", "ModelConfig", "Application")
# The first release of each era, then the lowest and highest version of each facade above.
_ERAS: tuple[tuple[tuple[int, ...], tuple[tuple[int, int] | None, ...]], ...] = (
    ((4, 0, 0), (None, None, (12, 14), (8, 8), (10, 11), (3, 4), (19, 22))),
    ((3, 6, 0), ((4, 4), (3, 3), (11, 12), (6, 8), (9, 10), (3, 3), (15, 22))),
    ((3, 0, 0), ((4, 4), (3, 3), (11, 11), (6, 7), (9, 10), (3, 3), (15, 19))),
    ((2, 9, 35), ((2, 4), (1, 3), (3, 11), (1, 6), (2, 9), (1, 3), (1, 15))),
    ((2, 9, 0), ((2, 2), (1, 1), (3, 9), (1, 3), (2, 9), (1, 2), (1, 13))),
)
#: The rest of what Juju 3.6 offers to users' clients.
OTHER_FACADES = {
    **{name: [1] for name in ("CredentialManager", "ImageMetadataManager", "KeyManager", "ModelUpgrader", "Payloads")},
    "Action": [7],
    "Annotations": [2],
    "ApplicationOffers": [4, 5],
    "Backups": [3],
    "Block": [2],
    "Bundle": [6],
    "Charms": [5, 6, 7],
    "Cloud": [7],
    "HighAvailability": [2],
    "MachineManager": [9, 10],
    "ModelGeneration": [4],
    "Resources": [3],
    "SSHClient": [4, 5],
    "SecretBackends": [1],
    "Secrets": [1, 2],
    "Spaces": [6],
    "Storage": [6, 7],
    "Subnets": [5],
    "UserManager": [3],
}


@attrs.frozen
class Release:
    number: tuple[int, int, int]

    @classmethod
    def parse(cls, text: str) -> "Release":
        match = re.fullmatch(r"(\d+)\.(\d+)(?:\.(\d+))?", text)
        if not match or (int(match[1]), int(match[2])) < (2, 9):
            raise ValueError(f"version must be 2.9 or later and look like 3.6 or 2.9.22, not {text!r}")
        major, minor = int(match[1]), int(match[2])
        return cls((major, minor, int(match[3] or _LATEST_PATCH.get((major, minor), 0))))

    def __str__(self) -> str:
        return ".".join(map(str, self.number))

    @property
    def major(self) -> int:
        return self.number[0]

    @property
    def facades(self) -> dict[str, list[int]]:
        spans = next(spans for first, spans in _ERAS if self.number >= first)
        found = {name: list(range(span[0], span[1] + 1)) for name, span in zip(_FACADES, spans, strict=True) if span}
        return found | {"Pinger": [1]}

    @property
    def checks_client_version(self) -> bool:
        return self.number < ((2, 9, 47) if self.major == 2 else (3, 1, 8))

    @property
    def has_base(self) -> bool:
        return self.number >= (2, 9, 35)

    def kinds_to_adapt(self) -> set[str]:
        """Kinds whose stored form is not what this release sends."""
        kinds = {"action"} if self.has_base else set()
        if self.number < (3, 2, 0):
            kinds |= {"model"}
        if self.major == 2:
            kinds |= {"unit", "machine", "remoteApplication"}
        return kinds

    def adapt(self, kind: str, entity: Json) -> Json:
        dropped: tuple[str, ...] = ()
        if kind == "action":
            dropped = ("parameters", "results")
        elif kind == "model":
            dropped = ("type", "cloud", "cloud-region", "version")
        elif kind == "remoteApplication":
            entity = entity if self.has_base else entity | {"offer-uuid": ""}
        else:
            entity = entity | {"series": series_of(entity["base"], "")}
            dropped = () if self.has_base else ("base",)
        return {key: value for key, value in entity.items() if key not in dropped}

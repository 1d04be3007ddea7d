"""Red, yellow or green, for each model."""

import hashlib
from collections.abc import Generator
from typing import Literal

import attrs
import msgspec

from cachewatch._json import encode_json
from cachewatch.cache import BadQuery, FrozenDict, State
from cachewatch.juju._entities import Annotation, Application, Machine, Model, Relation, Unit
from cachewatch.juju._model_data import ModelData, assess_models, models_in, select_models, walk
from cachewatch.juju._tallies import CONTAINER_COUNT, MACHINE_TROUBLES, UNIT_TROUBLES, SummaryMessage, colour
from cachewatch.juju._values import EMPTY
from cachewatch.pipeline import Listing, listing

_NOT_HASHED = ("source", "controller", "stale")


@attrs.frozen(kw_only=True)
class Summary:
    """A model at a glance. One that is `removed` has only its source and UUID."""

    source: str
    uuid: str
    removed: bool = False
    stale: bool = False
    controller: str = ""
    owner: str | None = None
    name: str = ""
    admins: tuple[str, ...] | None = None
    status: Literal["red", "yellow", "green"] | None = None
    messages: tuple[SummaryMessage, ...] = ()
    annotations: FrozenDict[str, str] | None = None
    cloud: str | None = None
    region: str | None = None
    credential: str | None = None
    machine_count: int = 0
    container_count: int = 0
    application_count: int = 0
    unit_count: int = 0
    relation_count: int = 0

    @property
    def hash(self) -> str:
        """SHA-256, in hex, of all but `source`, `controller` and `stale`."""
        fields = attrs.asdict(self, recurse=False, filter=lambda field, _: field.name not in _NOT_HASHED)
        return hashlib.sha256(encode_json(msgspec.to_builtins(fields, order="sorted"))).hexdigest()


def summarise(data: ModelData, stale: bool) -> Summary:
    model = data.model
    machines, units = data.tally(MACHINE_TROUBLES), data.tally(UNIT_TROUBLES)
    containers, permissions = data.tally(CONTAINER_COUNT), model.user_permissions
    return Summary(
        source=data.source.name,
        uuid=data.uuid,
        stale=stale,
        controller=data.controller_name(),
        owner=model.owner,
        name=model.name,
        admins=None if permissions is None else tuple(sorted(u for u, may in permissions.items() if may == "admin")),
        status=colour(machines, units),
        messages=machines.messages + units.messages,  # still sorted, since only a machine's name starts with a digit
        annotations=annotations_of(data, model),
        cloud=model.cloud,
        region=model.cloud_region,
        credential=model.cloud_credential,
        machine_count=len(data.rows(Machine)) - containers,
        container_count=containers,
        application_count=len(data.rows(Application)),
        unit_count=len(data.rows(Unit)),
        relation_count=len(data.rows(Relation)),
    )


def annotations_of(data: ModelData, entity: Model | Application | Unit | Machine) -> FrozenDict[str, str] | None:
    match entity:
        case Model():
            tag = f"model-{entity.model_uuid}"
        case Application():
            tag = f"application-{entity.name}"
        case Unit():
            tag = f"unit-{entity.name}"
        case Machine():
            tag = f"machine-{entity.id}"
        case _:
            raise BadQuery("entity", f"expected a model, application, unit or machine, got {entity!r:.80}")
    if "annotation" in data.source.tables and (found := data.get(Annotation, tag.replace("/", "-"))):
        return found.annotations
    if entity.annotations is not None:
        return entity.annotations
    # Status, which has no annotations, is known by having no config either.
    return None if data.model.config is None else EMPTY


def may_see(user: str | None, model: Model) -> bool:
    return user is None or any(name.lower() == user.lower() for name in model.user_permissions or ())


def check_user(user: str | None, models: list[ModelData]) -> None:
    """Refuse to say that a user has no models, when no one's are known."""
    if user is not None and models and all(data.model.user_permissions is None for data in models):
        raise BadQuery("user", "no source tells who may see a model; Juju's client API does not")


def read_summaries(
    state: State, source: str | None, scope: str | None, user: str | None, fresh: bool
) -> Generator[None, None, Listing[Summary]]:
    """In order of source and UUID. It yields between slices of work."""
    freshness, revision = assess_models(state, source, scope, fresh=fresh), state.revision
    models = models_in(select_models(state, source, scope))
    check_user(user, models)
    summaries: list[Summary] = []

    def read(data: ModelData, stale: bool) -> None:
        if may_see(user, data.model):
            summaries.append(summarise(data, stale))

    yield from walk(state, models, read)
    late = assess_models(state, source, scope, fresh=fresh)  # a feed may have failed between two slices
    found = listing(summaries, freshness, revision)
    found.stale |= late.stale or any(summary.stale for summary in summaries)
    return found

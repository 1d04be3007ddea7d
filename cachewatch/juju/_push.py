"""Juju data that a program hands over itself."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import attrs
import msgspec

from cachewatch import pipeline
from cachewatch.cache import Bad, Closed, NotReady, Op, Put, Remove

from ._discovery import controller_put
from ._entities import Branch, Model, ModelEntity
from ._kinds import NAMING, make_kinds
from ._pool import TOO_DEEP, Pool, frozen_config, frozen_json
from ._translator import DeltaTranslator
from ._values import Config

# These travel with a batch, so that they take effect in its turn.
_SNAPSHOT_START = object()
_CONTROLLER = object()


@attrs.frozen
class _Removal:
    entity: ModelEntity


class PushSource(pipeline.PushSource):
    """Takes batches of deltas (`[kind, verb, entity]`, decoded or as JSON) and of entities such as `Unit`.

    Entities may have the fields that only Juju's internal feed knows.
    """

    def __init__(
        self,
        name: str,
        *,
        controller_config: Mapping[str, Any] | None = None,
        **options: Unpack[pipeline.SourceOptions],
    ) -> None:
        super().__init__(name, make_kinds(), **options)
        self._kind_of = {kind.cls: kind for kind in self.kinds}
        self._translator = DeltaTranslator(Pool())
        self._config = None if controller_config is None else _checked_config(controller_config)
        self._has_snapshot = False

    async def snapshot(self, batch: Iterable[Any]) -> None:
        """Give the complete state of the models. The controller config goes in with it."""
        self._has_snapshot = True
        await super().snapshot(itertools.chain([_SNAPSHOT_START], batch))

    async def remove(self, *entities: ModelEntity) -> None:
        """Remove entities, as one batch. A model takes its children along."""
        await self.push([_Removal(entity) for entity in entities])

    async def set_controller_config(self, config: Mapping[str, Any]) -> None:
        """Replace the controller config. While a snapshot is due, it is kept for that one."""
        self._config = _checked_config(config)
        if self._has_snapshot:
            try:
                await self.push([_CONTROLLER])
            except (NotReady, Closed):
                return

    def translate(self, delta: Any) -> Op | list[Op]:
        if delta is _SNAPSHOT_START:
            self._translator.forget_removals()
        if delta is _SNAPSHOT_START or delta is _CONTROLLER:
            return [] if self._config is None else [controller_put(self._config)]
        if isinstance(delta, _Removal):
            return self._translate_entity(delta.entity, removed=True)
        if type(delta) in NAMING:
            return self._translate_entity(delta, removed=isinstance(delta, Branch) and delta.completed is not None)
        if isinstance(delta, list | tuple):
            delta = msgspec.json.encode(delta)
        if isinstance(delta, str | bytes):
            return self._translator.translate(delta.encode() if isinstance(delta, str) else delta)
        return Bad(f"expected a delta or an entity of a model, got a {type(delta).__name__}")

    def _translate_entity(self, entity: Any, *, removed: bool) -> Op:
        kind, name_field = NAMING[type(entity)]
        name, scope = str(getattr(entity, name_field)), str(entity.model_uuid)
        if removed:
            since = entity.status.since if isinstance(entity, Model) else None
            return self._translator.screen(Remove(kind, name, scope), since)
        try:
            # The round trip checks each field's type, and leaves nothing that the caller could still change.
            value = self._kind_of[type(entity)].decode(frozen_json(msgspec.to_builtins(entity)))
        except (TypeError, ValueError, RecursionError) as error:
            return Bad(TOO_DEEP if isinstance(error, RecursionError) else str(error), kind, name, scope)
        return self._translator.screen(Put(kind, name, value, scope))


def _checked_config(config: Mapping[str, Any]) -> Config:
    return frozen_config(msgspec.to_builtins(dict(config), str_keys=True))

"""The actors that keep a cache live: watcher, translator and controller, under a supervisor, before a gate."""

from ._engine import AppliedBatch, Engine
from ._files import TICK, Input, Signature, cannot_read, signature_of, until_changed
from ._gate import Gate, ReadinessRule
from ._push import PushSource
from ._source import Feed, Sink, Source, SourceOptions, is_source_name
from ._watcher import attempt_of

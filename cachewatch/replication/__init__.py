"""A cache across the process boundary: the watch stream, its follower, and snapshots on disk.

This is an inner layer. Programs use `cachewatch.UpstreamSource` and `open_cache(state_dir=...)`.
"""

from ._catalog import Rebuild
from ._codec import JSON_LINES, MSGPACK
from ._publisher import Publisher
from ._recording import Recording, is_recording
from ._upstream import Upstream
from ._warm_start import WarmStart

__all__ = ["JSON_LINES", "MSGPACK", "Publisher", "Rebuild", "Recording", "Upstream", "WarmStart", "is_recording"]

"""A cache across the process boundary: the watch stream, its follower, and snapshots on disk.

Programs use `cachewatch.UpstreamSource` and `open_cache(state_dir=...)`.
"""

from ._describe import Decoder, Redactor, feed_frame, kept_key, kind_frame, set_coverage
from ._follower import Catalog, Rebuild
from ._frames import JSON_LINES, MSGPACK, FeedFrame, Fingerprints, KindFrame, new_packer, unpack_extension
from ._publisher import Publisher
from ._sharing import Encodings
from ._sources import Recording, Upstream, is_recording
from ._warm_start import WarmStart, take_lock

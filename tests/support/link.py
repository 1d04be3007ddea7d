"""A replica joined to its upstream in memory: the real stream and follower, in virtual time."""

import contextlib

import trio

from cachewatch import Feed, FeedError, NotReady, Source, open_cache
from cachewatch.cache import Query
from cachewatch.reading import engine_of
from cachewatch.replication import Publisher
from cachewatch.replication._carried import LINK_NAME
from cachewatch.replication._follower import Catalog, Follower
from cachewatch.replication._frames import STREAM_FRAMES, FrameTypes, MsgpackReader
from cachewatch.tasks import open_background


@contextlib.asynccontextmanager
async def publishing(*sources, links=(), **options):
    """A cache with a `publisher`, to which these links connect while it runs."""
    async with open_cache(*sources, **options) as cache, open_background() as nursery:
        cache.publisher = Publisher(engine_of(cache))
        nursery.start_soon(cache.publisher.run)
        for link in links:
            link.publisher = cache.publisher
        try:
            yield cache
        finally:
            for link in links:
                link.publisher = None
                link.cut()


class MemoryLink(Source):
    def __init__(self, name="link", classes=(), query=None, prefix="", **options):
        super().__init__(name, **{"idle_timeout": 30, "reveal": ["*"], **options})
        self.catalog, self.query, self.prefix = Catalog({}, classes), query or Query(), prefix
        self.__classes__, self.publisher = classes, None
        self.frames = []  # the types of all that arrived
        self.stall_before, self.go_on = None, trio.Event()  # a type of frame, which then waits for the event
        self._connection = trio.CancelScope()
        self._flowing = trio.Event()
        self._flowing.set()

    def cut(self):
        self._connection.cancel()

    @contextlib.contextmanager
    def stall(self):
        self._flowing = flowing = trio.Event()
        try:
            yield
        finally:
            flowing.set()

    def restore_kind(self, name, origin, details):
        return self.catalog.rebuild(name, origin, details)

    def feeds(self):
        feed = Feed()
        feed.name, feed.watch = LINK_NAME, self.watch
        return [feed]

    async def watch(self, sink):
        if (publisher := self.publisher) is None:
            raise FeedError("connection refused")
        reader, follower = MsgpackReader(FrameTypes(STREAM_FRAMES)), Follower(sink, self.catalog, self.prefix)

        async def deliver(data):
            await self._flowing.wait()
            frames = list(reader.feed(data))
            types = [frame.__struct_config__.tag for frame in frames]
            self.frames += types
            if self.stall_before in types:
                position = types.index(self.stall_before)
                await follower.take(frames[:position])
                await self.go_on.wait()
                del frames[:position]
            await follower.take(frames)

        with trio.CancelScope() as self._connection:
            try:
                stream = publisher.open(self.query, since=sink.version, heartbeat=self.idle_timeout / 3, binary=True)
            except NotReady as error:
                raise FeedError(str(error)) from error
            await publisher.serve(stream, deliver)
        raise FeedError("connection reset")

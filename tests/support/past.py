"""A cache with history, whose upstream and wall clock a test drives."""

import contextlib
from datetime import UTC, datetime, timedelta

import attrs

import cachewatch
from cachewatch import Kind, PushSource, Put, Remove
from cachewatch.tasks import WALL_CLOCK
from tests.support.waiting import until

START = datetime(2020, 3, 1, 3, tzinfo=UTC)


def minute(number):
    return START + timedelta(minutes=number)


@attrs.frozen
class Pod:
    phase: str = "Running"
    labels: dict[str, str] = attrs.Factory(dict)
    started: str = "2020-03-01T03:00:00Z"
    beat: int = 0
    password: str = ""


class PodKind(Kind):
    noise = ("beat",)

    def redact(self, value, hide):
        return attrs.evolve(value, password=hide("password", value.password)) if value.password else value


class SiteKind(Kind):
    owns_scope = True

    def scope_name(self, value):
        return value["name"]


KINDS = (SiteKind("site", dict), PodKind("pod", Pod, indexes={"phase": "phase"}, parent="site", aliases=["pods"]))


def pod(name, phase="Running", scope="a", **fields):
    return Put("pod", name, Pod(phase, **fields), scope)


def gone(name, scope="a"):
    return Remove("pod", name, scope)


def site(scope, name=None):
    """Without a name, it goes."""
    return Put("site", "site", {"name": name}, scope) if name else Remove("site", "site", scope)


class Story:
    def __init__(self, directory):
        self.directory, self.minute = directory, 0

    @contextlib.asynccontextmanager
    async def run(self, *snapshot, kinds=KINDS, history=True, others=()):
        self.source = PushSource("up", kinds, restart_min=0.001, restart_max=0.001)
        with self.clock():
            options = {"state_dir": self.directory, "history": history}
            async with cachewatch.open_cache(self.source, *others, **options) as self.cache:
                await self.source.snapshot(snapshot)
                await self.written()
                yield self.cache

    @contextlib.contextmanager
    def clock(self):
        token = WALL_CLOCK.set(lambda: minute(self.minute).timestamp())
        try:
            yield
        finally:
            WALL_CLOCK.reset(token)

    async def written(self):
        past = cachewatch.reading.past_of(self.cache)
        assert await past.in_thread(cachewatch.reading.engine_of(self.cache).history.flush, 60)

    async def at(self, number, *ops):
        self.minute = number
        await self.source.push(ops)
        await self.written()

    async def outage(self, start, end, *snapshot):
        self.minute = start
        await self.source.fail("connection lost")
        await self.written()
        self.minute = end
        await self.source.snapshot(snapshot)
        await self.written()

    async def trimmed(self, number):
        await until(lambda: cachewatch.reading.past_of(self.cache).begins() > minute(number - 4).timestamp())

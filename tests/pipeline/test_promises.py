"""A state machine that throws faults at the real pipeline and checks it against a plain dict."""

import queue
import threading
from contextlib import ExitStack
from itertools import pairwise

import pytest
import trio
import trio.testing
from hypothesis import HealthCheck, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from cachewatch import Key, NotReady, Put, Removed, Stale, open_cache
from cachewatch.pipeline import _translator
from cachewatch.reading import _watch
from tests.support.hosts import Host, drain, feed_of, follow, settle, upstream

IDLE, CAP = 6, 1
NAMES, SCOPES = st.sampled_from("abcde"), st.sampled_from(["", "x"])


@pytest.fixture(autouse=True)
def tiny_buffers(monkeypatch):
    monkeypatch.setattr(_watch, "BUFFER", 2)
    monkeypatch.setattr(_translator, "SLICE", 2)


class Loop:
    """Trio in a thread, on a clock that moves only while a step sleeps. Hypothesis itself is synchronous."""

    def __init__(self, main):
        self._steps, self._results = queue.Queue(), queue.Queue()
        self.clock = trio.testing.MockClock(autojump_threshold=0)
        self._thread = threading.Thread(target=trio.run, args=(main, self._serve), kwargs={"clock": self.clock})
        self._thread.start()

    async def _serve(self):
        while step := self._steps.get():  # blocks the loop: nothing happens between steps
            try:
                await step()
                await settle()
                self._results.put(None)
            except BaseException as error:
                self._results.put(error)

    def run(self, step):
        self._steps.put(step)
        if error := self._results.get():
            raise error

    def do(self, action, *args, **kwargs):
        async def step():
            action(*args, **kwargs)

        self.run(step)

    def close(self):
        self._steps.put(None)
        self._thread.join()


class Promises(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.truth, self.bad, self.ever = {}, set(), {}
        self.mirrors = {"quick": {}, "slow": {}, "filtered": {}}
        self.fault, self.fault_since = None, None
        self.source = upstream(page_size=3, idle_timeout=IDLE, restart_max=CAP)
        self.loop = Loop(self._main)
        self.loop.do(self._begin, self.source.outage())  # so that even the first snapshot can be tampered with

    async def _main(self, serve):
        async with (
            open_cache(self.source, upstream("bystander", "a")) as self.cache,
            self.cache.watch(Host, source="lab") as quick,
            self.cache.watch(Host, source="lab") as slow,
            self.cache.watch(Host, source="lab", where="load=1") as filtered,
        ):
            self.watches = {"quick": quick, "slow": slow, "filtered": filtered}
            await serve()

    def _begin(self, fault):
        self.fault, self.fault_since = ExitStack(), trio.current_time()
        self.fault.enter_context(fault)

    def teardown(self):
        try:
            self.recover()
            self.slow_reader_catches_up()
        finally:
            self.loop.close()

    def held(self):
        return dict(self.cache.items(Host, source="lab"))

    def is_ready(self):
        try:
            self.held()
        except NotReady:
            return False
        return True

    @rule(batch=st.lists(st.tuples(NAMES, SCOPES, st.sampled_from([0, 1, 2, "new uid", "gone", "bad"])), min_size=1))
    def change(self, batch):
        def apply():
            for name, scope, what in batch:
                key = Key("lab", "host", scope, name)
                self.bad.discard(key)
                if what == "gone":
                    self.truth.pop(key, None)
                    self.source.remove("host", name, scope)
                elif what == "bad":
                    self.bad.add(key)
                    self.source.corrupt("host", name, scope)
                else:
                    uid = self.truth.get(key, Host()).uid
                    self.truth[key] = Host(uid=uid + 1) if what == "new uid" else Host(load=what, uid=uid)
                    self.source.put("host", name, self.truth[key], scope)
                self.ever.setdefault(key, []).append(self.truth.get(key))

        self.loop.do(apply)

    @rule()
    def unknown_kind(self):
        self.loop.do(self.source.send, [Put("tractor", "t", object())])

    @rule()
    def drop_connection(self):
        self.loop.do(self.source.fail)

    @rule(after=st.integers(0, 6))
    def cut_a_snapshot(self, after):
        self.loop.do(self.source.cut_next_snapshot, after=after)
        self.drop_connection()

    @precondition(lambda self: self.fault is None)
    @rule(kind=st.sampled_from(["outage", "stall"]))
    def lose_the_upstream(self, kind):
        self.loop.do(self._begin, getattr(self.source, kind)())

    @rule(seconds=st.sampled_from([0.01, 0.5, IDLE + 1]))
    def time_passes(self, seconds):
        before = self.held() if self.is_ready() else None
        self.loop.run(lambda: trio.sleep(seconds))
        if self.fault is not None and before is not None:
            assert self.held() == before  # an outage removes nothing
            if self.loop.clock.current_time() - self.fault_since > IDLE:
                assert self.cache.list(Host, source="lab").stale
                with pytest.raises(Stale):
                    self.cache.get(Host, "a", scope="", source="lab", fresh=True)

    @rule()
    def recover(self):
        if self.fault is not None:
            self.loop.do(self.fault.close)
            self.fault = None
        self.loop.run(lambda: trio.sleep(CAP * 70))  # each scripted failure that is still queued costs one attempt
        assert feed_of(self.cache, "lab").state == "live"
        assert self.cache.readiness()

    @rule()
    def slow_reader_catches_up(self):
        self.read("slow")

    def read(self, reader):
        async def step():
            for change in await drain(self.watches[reader]):
                follow(self.mirrors[reader], change)
                if isinstance(change, Removed) and reader != "filtered":
                    later = self.ever[change.key][self.ever[change.key].index(change.value) :]
                    assert any(value is None or value.uid != change.value.uid for value in later), "a false deletion"

        self.loop.run(step)
        if self.is_ready():
            wanted = {key: host for key, host in self.held().items() if reader != "filtered" or host.load == 1}
            assert self.mirrors[reader] == wanted

    @invariant()
    def readers_see_what_the_cache_holds(self):
        self.read("quick")
        self.read("filtered")

    @invariant()
    def live_means_equal(self):
        feed = feed_of(self.cache, "lab")
        if feed.state == "live" and self.fault is None:
            held = self.held()
            assert {key: held[key] for key in held.keys() - self.bad} == {
                key: self.truth[key] for key in self.truth.keys() - self.bad
            }
            assert len(feed.undecodable) == len(self.bad)
        if feed.state != "syncing":
            assert self.is_ready() == (feed.state != "starting")
        assert feed.state == "live" or not self.is_ready() or self.cache.list(Host, source="lab").stale

    @invariant()
    def others_are_untouched(self):
        assert self.cache.list(Host, source="bystander", fresh=True) == [Host()]

    @invariant()
    def it_never_hammers(self):
        assert all(later - earlier >= 0.008 for earlier, later in pairwise(self.source.attempts))


TestPromises = pytest.mark.slow(Promises.TestCase)
TestPromises.settings = settings(
    max_examples=60,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

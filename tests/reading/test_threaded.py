import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import cachewatch
from cachewatch import Closed, ConfigError, PushSource, Put, SourceStopped, WaitTimeout, any_of
from cachewatch.reading import engine_of
from tests.support.daemon import fetch
from tests.support.hosts import KINDS, Host, names, story, upstream
from tests.support.waiting import eventually


@pytest.fixture
def source():
    return PushSource("pushed", KINDS)


@pytest.fixture
def handle(source):
    threads = set(threading.enumerate())
    with cachewatch.start(source) as handle:
        handle.submit(lambda _: source.snapshot([Put("host", "a", Host())])).result()
        yield handle
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name == "cachewatch"]


def push(handle, source, *ops):
    return handle.submit(lambda _: source.push(ops))


def test_a_plain_program_reads_waits_and_watches(handle, source):
    handle.ready(timeout=60)
    assert (names(handle), bool(handle.readiness())) == (["a"], True)
    with handle.watch(Host) as changes:
        assert story([next(changes)]) == ["Added a"]
        assert changes.next(timeout=0) is None
        push(handle, source, Put("host", "a", Host(1)))
        assert handle.wait_for(any_of(Host, "load=1")) == [Host(1)]
        assert story([next(changes)]) == ["Updated a"]
    with pytest.raises(WaitTimeout, match="host a: load is 1"):
        handle.wait_for(any_of(Host, "load=2"), timeout=0)


def test_another_thread_can_end_a_watch_and_a_wait(handle):
    with ThreadPoolExecutor() as pool, handle.watch(Host, name="never") as changes:
        reading = pool.submit(list, changes)
        waiting = handle.submit(lambda cache: cache.wait_for(lambda _: False))
        eventually(lambda: len(engine_of(handle).listeners) == 2)
        changes.close()
        assert (reading.result(), waiting.cancel()) == ([], True)
        eventually(lambda: not engine_of(handle).listeners)


def test_an_asyncio_program_waits_watches_and_cancels(handle, source):
    async def main():
        await handle.ready_async()
        async with handle.watch(Host) as changes:
            assert story([await anext(changes)]) == ["Added a"]
            for pending in (anext(changes), handle.wait_for_async(lambda _: False)):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(pending, 0.01)
            push(handle, source, Put("host", "b", Host(1)))
            assert await handle.wait_for_async(any_of(Host, "load=1")) == [Host(1)]
            assert story([await anext(changes)]) == ["Added b"]

    asyncio.run(main())
    eventually(lambda: not engine_of(handle).listeners)


def test_threads_read_consistently_while_the_cache_changes(handle, source):
    def read(_):
        return {len({host.load for host in handle.list(Host, where="role=db")}) for _ in range(300)}

    with ThreadPoolExecutor(3) as pool:
        readers = pool.map(read, range(3))
        for load in range(100):
            push(handle, source, *(Put("host", f"n{n}", Host(load, "db")) for n in range(load))).result()
        assert set().union(*readers) <= {0, 1}


def test_closing_ends_whatever_waits(handle):
    with ThreadPoolExecutor() as pool, handle.watch(Host, name="never") as changes:
        blocked = [pool.submit(handle.wait_for, lambda _: False), pool.submit(list, changes)]
        handle.close()
        assert [type(future.exception()) for future in blocked] == [Closed, Closed]
    with pytest.raises(Closed):
        handle.ready()
    assert handle.list(Host).stale


def test_errors_reach_the_callers_thread(source):
    with pytest.raises(ConfigError, match="max_staleness"):
        cachewatch.start(upstream(), max_staleness="never")
    handle = cachewatch.start(source)
    handle.submit(lambda _: source.stop("enough"))
    with pytest.raises(Closed, match="enough"):
        handle.ready()
    with pytest.raises(SourceStopped):
        handle.close()


def test_an_embedder_can_start_the_http_server(handle):
    with handle.serve(listen="127.0.0.1:0") as server:
        assert fetch(server.url, "/v1/entities/host").json()["total"] == 1
        with pytest.raises(ConfigError, match="listen"):
            handle.serve(listen=server.url.removeprefix("http://")).__enter__()
    with pytest.raises(ConnectionError):
        fetch(server.url, "/livez")


def test_whatever_finds_the_cache_ended_is_told_why(source):
    handle = cachewatch.start(source)
    handle.submit(lambda _: source.snapshot([])).result()
    with handle.watch(Host) as changes:
        handle.submit(lambda _: source.stop("maintenance"))
        with pytest.raises(Closed, match="maintenance"):
            next(changes)
    with pytest.raises(cachewatch.Stale, match="maintenance"):
        handle.list(Host, fresh=True)
    with pytest.raises(SourceStopped):
        handle.close()


def test_a_cancelled_future_counts_as_done_for_those_who_wait_on_it(handle):
    future = handle.submit(lambda cache: cache.wait_for(any_of(Host, name="never")))
    assert future.cancel()
    assert wait([future], timeout=60).done == {future}

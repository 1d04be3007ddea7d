"""The page's answers are shared, paced, bounded and abandoned."""

import json

import pytest
import trio

import cachewatch
from cachewatch.base import BadQuery
from cachewatch.server._routing import Parameters, Request, Served
from cachewatch.server._settings import Settings
from cachewatch.server.views import VIEWS, Answers, _answers, _overview
from tests.support.browser import TASK, Task


class Desk:
    """One view, `slow`, which takes `cost` seconds and gives the cache's revision."""

    def __init__(self, cache, source, nursery):
        self.source, self.made, self.cost = source, 0, 0.0
        self.answers = Answers(Served(cache, None, Settings(), nursery), {**VIEWS, "slow": self.slow})

    async def slow(self, look):
        await trio.sleep(self.cost)
        self.made += 1
        if look.text("fail"):
            raise BadQuery("fail", "as asked") if look.text("fail") == "politely" else KeyError("a secret")
        return {"revision": look.state.revision, "padding": "x" * look.query.integer("size", 0)}

    async def change(self, name="a", state="done"):
        await self.source.push([cachewatch.Put("task", name, Task(state))])

    async def ask(self, query="", view="slow", has=""):
        request = Request("GET", "", Parameters(query), [(b"page-has", has.encode())], None, {"view": view})
        response, pieces = await self.answers.handle(request), []

        async def send(piece):
            pieces.append(piece)

        await (response.stream(send) if response.stream else send(response.body))
        return json.loads(b"".join(pieces))


@pytest.fixture
async def desk(nursery):
    source = cachewatch.PushSource("work", [TASK])
    async with cachewatch.open_cache(source) as cache:
        await source.snapshot([])
        yield Desk(cache, source, nursery)


async def test_many_tabs_share_one_answer_and_are_not_sent_what_they_have(desk, autojump_clock):
    desk.cost = 2
    async with trio.open_nursery() as tabs:
        for _ in range(50):
            tabs.start_soon(desk.ask)
    first = await desk.ask()
    assert desk.made == 1
    assert "data" not in await desk.ask(has=first["version"])
    await desk.change()
    await trio.sleep(1)
    assert (await desk.ask(has=first["version"]))["data"]["revision"] > first["data"]["revision"]


async def test_costly_views_take_a_fifth_of_the_time_together_and_say_how_old_they_are(desk, autojump_clock):
    desk.cost, oldest = 0.5, 0

    async def follow(number):
        nonlocal oldest
        while True:
            oldest = max(oldest, (await desk.ask(f"tab={number}"))["behind"])
            await desk.change(state=str(trio.current_time()))
            await trio.sleep(1)

    with trio.move_on_after(300):
        async with trio.open_nursery() as tabs:
            for number in range(4):
                tabs.start_soon(follow, number)
    assert 0.15 < desk.made * desk.cost / 300 < 0.22
    assert 9 < oldest < 12


async def test_a_tab_that_leaves_stops_the_work_and_the_next_takes_it_up(desk, autojump_clock):
    desk.cost = 10
    async with trio.open_nursery() as tabs:
        with trio.move_on_after(1):
            await desk.ask()
        await trio.sleep(20)
        assert desk.made == 0
        tabs.start_soon(desk.ask)
    assert desk.made == 1


async def test_failures_are_told_without_their_insides(desk, autojump_clock, caplog):
    assert (await desk.ask("fail=politely"))["error"]["parameter"] == "fail"
    answer = await desk.ask("fail=badly")
    assert answer["error"]["code"] == "internal"
    assert "a secret" in caplog.text
    assert "a secret" not in str(answer)
    caplog.clear()


async def test_without_history_what_a_finder_first_brings_is_not_taken_for_new(nursery):
    class Finder(cachewatch.Feed):
        name, kinds, discovers, required = "finder", ("task",), True, False

        async def watch(self, sink):
            await go.wait()
            await sink.snapshot([cachewatch.Put("task", "a", Task("done"))])
            await trio.sleep_forever()

    class Finding(cachewatch.Source):
        kinds = (TASK,)

        def feeds(self):
            return [Finder()]

    go = trio.Event()
    async with cachewatch.open_cache(Finding("work")) as cache:
        log = Served(cache, None, Settings(), nursery).publisher.log
        log.keeps_tail = True
        await trio.testing.wait_all_tasks_blocked()
        log.start()
        go.set()
        await cache.wait_for(cachewatch.any_of("task"))
        assert [entry.is_first_sight for entry in log.read(log.first, 100) if entry.change] == [True]


async def test_answers_are_bounded_alone_and_together(desk, autojump_clock):
    assert "too much" in (await desk.ask("size=5000000"))["error"]["message"]
    for number in range(12):
        await desk.ask(f"size=3000000&tab={number}")
    assert 0 < sum(len(each.body) for each in desk.answers._kept.values()) <= _answers._KEPT_SIZE


async def test_an_overview_that_runs_out_of_time_says_so_and_goes_on(desk, autojump_clock, monkeypatch):
    monkeypatch.setattr(_overview, "_PATIENCE", 1e-12)  # enough for one entity
    for name, state in zip("abc", ("done", "done", "failed"), strict=True):
        await desk.change(name, state)
    answers = [(await desk.ask(view="overview"))["data"] for _ in range(3)]
    tiles = [answer["others"][0]["tiles"][0] for answer in answers]
    assert [(tile["level"], tile["doubt"]) for tile in tiles] == [*[("unknown", "checking")] * 2, ("red", None)]
    assert [answer["unfinished"] for answer in answers] == [True, True, False]

    for name in "abc":
        await desk.change(name, "blocked")
    await trio.sleep(1)
    assert (await desk.ask(view="overview"))["data"]["others"][0]["tiles"][0]["level"] == "yellow"

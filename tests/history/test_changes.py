"""`cache.history`, and the net difference between two moments."""

import pytest

from cachewatch import Bad, BadQuery, History, Kind, PushSource, Put
from cachewatch.cache import Query
from cachewatch.history import _changes, _net
from cachewatch.reading import past_of
from tests.support.past import Pod, Story, gone, minute, pod, site


@pytest.fixture
def story(tmp_path):
    return Story(tmp_path)


def told(changes):
    return [f"{change.type} {change.key.name}" for change in changes]


def net(cache, since, until=None, limit=100, **filters):
    return past_of(cache).net(Query(**filters), minute(since), until and minute(until), limit)


async def test_changes_have_their_times_and_both_values(story):
    async with story.run(pod("web")) as cache:
        await story.at(10, pod("web", "Failed"), pod("db"))
        await story.at(20, gone("web"))
        changes = cache.history("pods", "web")
        assert [(each.type, each.old, each.new, each.time, each.after) for each in changes] == [
            ("found", None, Pod(), minute(0), None),
            ("updated", Pod(), Pod("Failed"), minute(10), None),
            ("removed", Pod("Failed"), None, minute(20), None),
        ]
        assert (changes.since, changes.until, changes.next) == (minute(0), minute(20), None)
        assert changes.gaps == changes.incomplete == changes.narrowed == ()
        assert told(cache.history(since="15m", until=minute(10))) == ["updated web", "added db"]
        assert told(cache.history(since=minute(10))) == ["removed web"]
        assert cache.history(since="1d").incomplete == ("history begins at 2020-03-01T03:00:00Z",)


async def test_a_change_is_selected_by_its_old_or_its_new_value(story):
    async with story.run(pod("web"), pod("db", labels={"app": "db"})) as cache:
        for number, phase in enumerate(("Failed", "Pending", "Running"), 1):
            await story.at(number * 40, pod("web", phase))
        assert [each.new.phase for each in cache.history(Pod, where="phase=Failed")] == ["Failed", "Pending"]
        assert told(cache.history("pod", labels="app")) == ["found db"]
        late = cache.history("pod", expr='now - timestamp(started) > duration("1h")')
        assert [each.time for each in late] == [minute(80), minute(120)]


async def test_gaps_are_those_of_the_selection_and_a_resync_gives_two_times(story):
    other = PushSource("other", [Kind("note", dict)])
    async with story.run(pod("web"), others=[other]) as cache:
        await other.snapshot([Put("note", "one", {})])
        await story.outage(10, 20, pod("web", "Failed"))
        await story.at(30)
        [change] = changes = cache.history("pod", since=minute(15))
        assert change.after <= minute(10) < change.time == minute(20)
        [gap] = changes.gaps
        assert (gap.start, gap.end, gap.feed[:3], gap.reason) == (minute(10), minute(20), "up/", "connection lost")
        assert cache.history("note").gaps == cache.history(since=minute(21)).gaps == ()
        assert [each.end for each in cache.history(until=minute(15)).gaps] == [None]
        assert (net(cache, 15).stale_since, net(cache, 15).stale_until) == (True, False)
        assert (net(cache, 5, 15).stale_since, net(cache, 5, 15).stale_until) == (False, True)
    story.minute = 50
    async with story.run(pod("web", "Failed")) as cache:
        changes = cache.history("pod", since=minute(25))
        [gap] = changes.gaps
        assert (changes, gap.start.replace(microsecond=0), gap.end, gap.feed) == ([], minute(30), minute(50), None)
        assert told(cache.history("note")) == ["found one", "forgotten one"]
        await story.at(60, Bad("garbled", "pod", "web", "a"))
        assert "could not be decoded" in cache.history("pod", since="5m").incomplete[0]


async def test_a_name_stands_for_every_scope_that_had_it(story):
    async with story.run(site("1", "ann/shop"), pod("first", scope="1"), pod("other")) as cache:
        await story.at(10, site("1"))
        await story.at(20, site("2", "ann/shop"), pod("second", scope="2"))
        changes = cache.history("pod", scope="shop")
        assert told(changes) == ["found first", "removed first", "added second"]
        assert {each.scope_name for each in changes} == {"ann/shop"}
        assert told(cache.history("pod", scope="2")) == ["added second"]
        await story.at(30, site("3", "bob/shop"))
        assert cache.history("pod", scope="up:ann/shop") == changes
        with pytest.raises(BadQuery, match="may be up:ann/shop, up:bob/shop"):
            cache.history("pod", scope="shop")


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("filters", [{}, {"name": "p1"}, {"scope": "b"}, {"where": "beat=3"}])
async def test_pages_miss_and_repeat_nothing_while_changes_go_on(story, monkeypatch, filters, newest_first):
    async with story.run() as cache:
        for number in range(1, 6):
            await story.at(number, *(pod(f"p{n}", scope=scope, beat=number) for n in range(3) for scope in "ab"))
        whole, paged, token = cache.history("pod", **filters), [], None
        monkeypatch.setattr(_changes, "_MOST_EXAMINED", 5)
        for number in range(6, 30):
            page = cache.history("pod", limit=4, newest_first=newest_first, page=token, **filters)
            assert len(page) <= 4
            paged += page
            if (token := page.next) is None:
                break
            await story.at(number, pod("p1", scope="b", beat=3, phase=str(number)))
        assert len(whole) > 4
        assert paged == (whole[::-1] if newest_first else whole)


async def test_answers_are_bounded_in_bytes(story, monkeypatch):
    monkeypatch.setattr(_changes, "PAGE_SIZE", 2500)
    monkeypatch.setattr(_net, "PAGE_SIZE", 2500)
    async with story.run() as cache:
        await story.at(1, *(pod(f"p{n}", "x" * 1000) for n in range(5)))
        first = cache.history()
        assert (len(first), len(cache.history(page=first.next))) == (3, 2)
        assert (net(cache, 0).omitted, net(cache, 0).counts) == (2, {"added": 5})


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"since": "1m", "until": "2m"}, "since: .* is later than the end"),
        ({"until": "1d"}, "until: .* before history begins"),
        ({"since": "90"}, "since: .*bare number"),
        ({"page": "ünknown"}, "page: expected the token"),
        ({"limit": 0}, "limit: "),
        ({"name": "\ud800"}, "surrogate"),
        ({"kind": "pud"}, 'did you mean "pod"'),
        ({"source": "down"}, "unknown source"),
    ],
)
async def test_bad_questions_are_refused(story, given, cause):
    async with story.run(pod("web")) as cache:
        await story.at(10)
        with pytest.raises(BadQuery, match=cause):
            cache.history(**given)


async def test_the_net_difference_hides_nothing_that_happened_between(story):
    names = ("beating", "changed", "flapped", "removed", "replaced", "still")
    async with story.run(*map(pod, names)) as cache:
        await story.at(10, pod("beating", beat=1), pod("changed", "Pending"), pod("flapped", "Failed"), pod("job"))
        await story.at(20, gone("replaced"), gone("removed"), pod("job", "Succeeded"), pod("added", "Pending"))
        await story.at(30, pod("changed", "Failed"), pod("flapped", beat=1), gone("job"), pod("replaced"), pod("added"))
        found = net(cache, 5)
        assert [(each.key.name, each.type, each.count, each.old, each.new, each.between) for each in found.entries] == [
            ("beating", "touched", 1, Pod(), Pod(beat=1), None),
            ("changed", "changed", 2, Pod(), Pod("Failed"), None),
            ("flapped", "reverted", 2, Pod(), Pod(beat=1), Pod("Failed")),
            ("job", "transient", 3, None, None, Pod("Succeeded")),
            ("replaced", "replaced", 2, Pod(), Pod(), None),
            ("removed", "removed", 1, Pod(), None, None),
            ("added", "added", 2, None, Pod(), None),
        ]
        assert (found.entries[1].first, found.entries[1].last, found.omitted) == (minute(10), minute(30), 0)
        few = net(cache, 5, limit=2)
        assert (told(few.entries), few.omitted, few.counts) == (
            ["changed changed", "reverted flapped"],
            5,
            found.counts,
        )
        assert told(net(cache, 5, kinds="pod", where="phase=Failed").entries) == told(few.entries)
        assert told(net(cache, 15, 25, name="job").entries) == ["changed job"]
        with pytest.raises(BadQuery, match=r"since: .* before history begins"):
            net(cache, -1)


async def test_a_secret_that_changed_is_a_difference(story):
    async with story.run(pod("web", password="one")) as cache:
        await story.at(10, pod("web", password="two"))
        [entry] = net(cache, 5).entries
        assert (entry.type, entry.new.password) == ("changed", "<redacted>")


async def test_a_kind_that_was_left_out_for_a_while_is_not_taken_for_quiet(story):
    async with story.run(pod("web")):
        await story.at(10, pod("web", "Failed"))
    story.minute = 20
    async with story.run(pod("web"), history=History(kinds=["!pod"])) as cache:
        await story.at(30, pod("web", "Pending"))
        assert told(cache.history("pod", until=minute(15))) == ["found web", "updated web"]
        last = cache.history("pod").gaps[-1]
        assert (last.start, last.end, last.reason) == (minute(20), None, "pod of up was not watched, or not kept")
        with pytest.raises(BadQuery, match="history leaves out pod"):
            cache.history("pod", since=minute(25))


async def test_a_source_that_was_not_watched_is_not_taken_for_quiet(story):
    other = PushSource("other", [Kind("note", dict)])
    for number, others in ((0, []), (10, [other]), (20, [])):
        story.minute = number
        async with story.run(others=others) as cache:
            for each in others:
                await each.snapshot([])
            await story.at(number + 10)
    gaps = [(gap.start, gap.end) for gap in cache.history("note").gaps if gap.feed == "other"]
    assert [tuple(each and each.replace(microsecond=0) for each in gap) for gap in gaps] == [
        (minute(0), minute(10)),
        (minute(20), None),
    ]
    assert net(cache, 25, kinds="note").stale_since
    assert not net(cache, 15, 16, kinds="note").gaps


async def test_a_scope_that_was_not_watched_is_not_taken_for_quiet(story):
    class Scoped(PushSource):
        def feeds(self):
            [feed] = super().feeds()
            feed.name = feed.scope = self.scope
            return [feed]

    for number, scope in ((0, "a"), (10, "b")):
        story.minute = number
        (other := Scoped("other", [Kind("note", dict)])).scope = scope
        async with story.run(others=[other]) as cache:
            await other.snapshot([Put("note", "one", {}, scope)])
            await story.at(number + 10)
    assert cache.history("note", scope="a").gaps[-1].reason == "a of other was not watched, or not kept"
    with pytest.raises(BadQuery, match="is not watched"):
        cache.history("note", scope="a", since=minute(15))


async def test_a_renamed_scope_is_found_by_each_of_its_names(story):
    async with story.run(site("1", "ann/blog"), pod("web", scope="1")) as cache:
        await story.at(10, site("1", "ann/news"))
        await story.at(20, pod("web", "Failed", scope="1"))
        for name in ("blog", "ann/blog", "news"):
            assert told(cache.history("pod", scope=name)) == ["found web", "updated web"]
        await story.at(30, site("2", "ann/blog"), pod("other", scope="2"))
        assert [each.phase for each in cache.at(minute(5)).list("pod", scope="blog")] == ["Running"]
        assert cache.at(minute(5)).get("pod", "web", scope="blog")


async def test_names_that_share_a_tag_are_told_apart(story, monkeypatch):
    monkeypatch.setattr("zlib.crc32", lambda data: 7)
    names = ["a", "b\0c", "é"]
    async with story.run(*(pod(name, name) for name in names)) as cache:
        await story.at(10, gone("a"), pod("é", "Failed"))
        assert [cache.at(minute(5)).get("pod", name, scope="a").phase for name in names] == names
        assert [len(cache.history("pod", name)) for name in names] == [2, 1, 2]
        assert [each.type for each in net(cache, 5, name="é").entries] == ["changed"]

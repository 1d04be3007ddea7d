import pytest

from cachewatch import Remove
from tests.support.commands import Command, cli
from tests.support.served import put, served
from tests.support.shop import open_shop
from tests.support.waiting import PATIENCE


@pytest.mark.parametrize(("way", "version"), [("daemon", "3.6"), ("alone", "4.0")])
async def test_settled_shows_what_blocks_it_and_ends_once_that_is_mended(tmp_path, way, version):
    async with open_shop(tmp_path, version) as it:
        arguments = ["mysql=3", "-m", "shop", "--quiet-for", "200ms", *getattr(it, way)]
        with Command("wait", "settled", *arguments, env=it.env, terminal=True) as wait:
            await wait.shows("application mysql has 2 units, not 3")
            it.shop.add_unit("mysql")
            assert await wait.end() == 0
    assert "mysql in shop has settled" in wait.stdout.splitlines()[-1]


async def test_by_itself_it_reads_only_the_model_named(tmp_path):
    async with open_shop(tmp_path, "4.0") as it:
        result = await cli("record", "-", "-m", "shop", "--duration", "0", *it.alone, env=it.env)
        with it.fake.faults.fail("FullStatus", "broken", model=it.lab):
            await cli("wait", "settled", "-m", "prod:admin/shop", "--quiet-for", "0", *it.alone, env=it.env)
    assert '"feed":"admin/shop"' in result.stdout
    assert it.lab.uuid not in result.stdout


async def test_a_failed_hook_ends_the_wait_unless_told_otherwise(tmp_path):
    async with open_shop(tmp_path) as it:
        it.shop.fail_hook("mysql/1")
        await it.cache.wait_for(lambda r: r.list("unit", where="workload_status.current=error"), timeout=PATIENCE)
        arguments = ["wait", "settled", "-m", "shop", "--quiet-for", "0", *it.daemon]
        assert "unit mysql/1 failed" in (await cli(*arguments, code=1)).messages
        with Command(*arguments, "--no-fail-fast") as wait:
            await wait.shows("unit mysql/1 failed", "stderr")
            it.shop.set_status("mysql/1", "active")
            assert await wait.end() == 0


@pytest.mark.parametrize("way", ["daemon", "alone"])
async def test_a_misspelt_model_shows_in_the_progress(tmp_path, way):
    async with open_shop(tmp_path) as it:
        with Command("wait", "all", "units", "-m", "shpo", *getattr(it, way), env=it.env, terminal=True) as wait:
            await wait.shows('there is no model "shpo"; did you mean "shop"')


async def test_nothing_being_left_in_a_misspelt_model_comes_with_a_warning(tmp_path):
    async with open_shop(tmp_path) as it:
        assert 'did you mean "shop"' in (await cli("wait", "gone", "units", "-m", "shpo", *it.daemon)).messages


async def test_a_timeout_is_exit_3_and_says_what_it_waited_for():
    async with served() as it:
        result = await cli("wait", "any", "item", "--timeout", "1s", "--server", it.url, code=3)
    assert result.messages.startswith("cachewatch: timed out after 1s, waiting until at least 1 item exists\n  ")


@pytest.mark.parametrize(
    ("arguments", "blocker", "cure"),
    [
        (["all", "item", "--for", "colour=red"], "item b in top: colour is blue", put("b")),
        (["any", "item", "--for", "colour=green"], "0 of 1 wanted", put("b", "green")),
        (["at-least", "3", "item"], "2 of 3 wanted", put("c")),
        (["all", "item", "--for-expr", 'colour == "red"'], "item b in top: colour is blue", put("b")),
        (["all", "item", "c", "--for", "create"], 'there is no item "c"', put("c")),
        (["all", "item", "b", "--for", "delete"], "still exists", Remove("item", "b", "top")),
        (["gone", "item", "b"], "item b in top still exists", Remove("item", "b", "top")),
    ],
    ids=["all", "any", "at-least", "expr", "create", "delete", "gone"],
)
async def test_each_wait_holds_until_its_condition_does(arguments, blocker, cure):
    async with served([put("a"), put("b", "blue")]) as it:
        with Command("wait", *arguments, "--server", it.url, terminal=True) as wait:
            await wait.shows(blocker)
            await it.source.push([cure])
            assert await wait.end() == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["settled", "mysql=two", "-m", "shop"], "APP=UNITS"),
        (["settled", "-m", "shop", "--status", "activ"], 'did you mean "active"'),
        (["gone", "units", "--timeout", "soon"], "--timeout: expected a duration"),
        (["gone", "units", "-m", ""], "--model is empty"),
        (["all", "units", "--for", "active"], "--for: expected path=value"),
        (["all", "units", "--for-expr", "life =="], "--for-expr: "),
        (["any", "units", "--for", "delete"], "`wait gone`"),
    ],
)
async def test_bad_usage_is_refused_before_anything_is_contacted(arguments, words):
    assert words in (await cli("wait", *arguments, code=2)).messages


async def test_a_misspelt_field_is_refused_while_there_is_nothing_to_test(tmp_path):
    async with open_shop(tmp_path) as it:
        result = await cli("wait", "any", "unit", "x/0", "--for", "lief=alive", *it.daemon, code=2)
    assert '--for: unknown field "lief"; did you mean "life"?' in result.messages


@pytest.mark.parametrize("kind", ["application", "pod", "units"])
async def test_the_habit_of_starting_with_the_kind_is_answered(kind):
    assert f"`wait all {kind}`" in (await cli("wait", kind, "mysql", code=2)).messages


@pytest.mark.parametrize("flag", ["--where", "--for"])
async def test_clauses_joined_by_a_comma_are_pointed_out(flag):
    async with served([put("a")]) as it:
        result = await cli("wait", "any", "item", flag, "colour!=blue,size=1", "--server", it.url)
    assert f"repeat {flag}" in result.messages


@pytest.mark.parametrize(("first", "hint"), [("pod/web", "pod web"), ("--for=condition=Ready", "KIND [NAME]")])
async def test_kubectls_order_is_answered(first, hint):
    assert f"`wait all {hint}`" in (await cli("wait", first, code=2)).messages


async def test_a_misspelt_application_shows_its_nearest(tmp_path):
    async with open_shop(tmp_path) as it:
        with Command("wait", "settled", "mysq", "-m", "shop", *it.daemon, terminal=True) as wait:
            await wait.shows('there is no application "mysq"; did you mean "mysql"')

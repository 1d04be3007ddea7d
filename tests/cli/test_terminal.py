import json
import os
import subprocess

import pytest
import trio
import yaml

from cachewatch.cli._terminal import json_text, table, yaml_text
from tests.support.commands import Command, cli
from tests.support.daemon import COMMAND, run_cli
from tests.support.served import put, served
from tests.support.shop import open_shop
from tests.support.waiting import PATIENCE

HOSTILE = "a\x1b]0;title\x07\x9b31m\u202e\x85\x7f\n[red]é"


def is_safe(text):
    return text.replace("\n", "").isprintable()


def test_documents_keep_control_characters_as_data_only():
    data = {HOSTILE: [HOSTILE, "\U000e0001"]}
    assert is_safe(json_text(data, indent=2) + yaml_text(data))
    assert json.loads(json_text(data)) == yaml.safe_load(yaml_text(data)) == data


def test_a_document_can_name_a_file_whose_name_is_not_utf_8():
    document = {"reasons": [os.fsdecode(b"caf\xe9.json")]}
    assert json.loads(json_text(document)) == yaml.safe_load(yaml_text(document)) == {"reasons": ["caf?.json"]}


def test_columns_line_up_under_wide_characters():
    lines = table(["name", "state"], [["日本語", "x"], ["", "y"]])
    texts = ["".join(getattr(piece, "text", piece) for piece in line) for line in lines]
    assert texts == ["NAME    STATE", "日本語  x", "-       y"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["get", "units"],
        ["status", "shop"],
        ["status", "--watch"],
        ["watch", "units"],
        ["wait", "settled", "-m", "shop"],
        ["record", "-"],
    ],
    ids=" ".join,
)
async def test_control_characters_from_upstream_never_reach_the_terminal(tmp_path, arguments):
    async with open_shop(tmp_path) as it:
        it.shop.set_status("web/0", "blocked", HOSTILE)
        await it.cache.wait_for(lambda r: r.list("unit", where="workload_status.current=blocked"))
        with Command(*arguments, *it.daemon, terminal=True) as command:
            await command.shows(r"\[red\]é")
    assert not any(text in command.stdout for text in ("\x1b]", "\x07", "\x9b", "\u202e", "\x85", "\x7f"))


async def test_colour_is_for_terminals_without_no_color():
    async with served([put("a")]) as it:
        arguments = ["get", "item", "--server", it.url]
        assert "\x1b[" in (await cli(*arguments, terminal=True)).stdout.splitlines()[-2]
        assert "\x1b[1m" not in (await cli(*arguments, terminal=True, env={"NO_COLOR": "1"})).stdout
        assert is_safe((await cli(*arguments)).stdout)


async def test_a_long_first_sync_shows_its_progress(tmp_path):
    async with open_shop(tmp_path) as it:
        with (
            it.fake.faults.stall("Login") as stall,
            Command("get", "units", *it.alone, env=it.env, terminal=True) as get,
        ):
            await get.shows(r"(?s)Syncing.*prod/controller is starting")
            stall.clear()
            assert await get.end() == 0
    assert "mysql/0" in get.stdout


@pytest.mark.parametrize("arguments", [["get", "item"], ["watch", "--changes-only"], ["record", "-"]], ids=" ".join)
async def test_a_closed_pipe_is_a_quiet_end(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    async with served([put("a")]) as it:
        with trio.fail_after(PATIENCE):
            command = [*COMMAND, *arguments, "--server", it.url]
            result = await trio.run_process(command, stdout=writing, capture_stderr=True, stdin=subprocess.DEVNULL)
    os.close(writing)
    assert [line for line in result.stderr.splitlines() if b"Syncing" not in line] == []


@pytest.mark.parametrize("redirection", [">&-", "2>&-"])
async def test_a_closed_output_changes_no_verdict(redirection):
    async with served([put("a")]) as it:
        for arguments in (["get", "item"], ["wait", "any", "item"]):
            with trio.fail_after(PATIENCE):
                await trio.run_process(
                    ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, *arguments, "--server", it.url]
                )


def test_ctrl_c_while_it_is_still_loading_is_a_quiet_end(tmp_path):
    (tmp_path / "click.py").write_text("raise KeyboardInterrupt")
    result = run_cli("--version", env={"PYTHONPATH": str(tmp_path)})
    assert (result.returncode, result.stderr) == (130, "")

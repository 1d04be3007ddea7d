import re
import socket

import pytest
import trio

import cachewatch
from cachewatch.cli.commands import COMMANDS
from tests.support.commands import invoke
from tests.support.daemon import run_cli
from tests.support.served import put, served


def imported_by(*arguments, code=0):
    result = run_cli(*arguments, env={"PYTHONVERBOSE": "1"})
    assert result.returncode == code
    return {line.split("'")[1] for line in result.stderr.splitlines() if line.startswith("import '")}


def assert_refused(arguments, *words):
    result = invoke(*arguments, code=2)
    [line] = result.stderr.splitlines()
    assert result.stdout == ""
    assert all(word in line for word in words), line


@pytest.fixture
def config(tmp_path):
    (tmp_path / "deltas.jsonl").write_text("")
    path = tmp_path / "cachewatch.toml"
    path.write_text('[sources.saved]\ntype = "file"\npath = "deltas.jsonl"\n')
    return path


def test_version():
    assert invoke("--version").stdout == f"cachewatch {cachewatch.__version__}\n"


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["serve", "--help"]], ids=" ".join)
def test_help_does_not_import_the_engine(arguments):
    modules = imported_by(*arguments)
    assert "cachewatch.cli.commands" in modules
    assert not modules & {"trio", "msgspec", "cachewatch.cache", "cachewatch.pipeline", "rich.console"}


@pytest.mark.parametrize(("arguments", "code"), [(["get", "item"], 0), (["status"], 0), (["jobs", "list"], 1)])
async def test_a_command_that_only_asks_a_daemon_does_not_import_the_engine(arguments, code):
    async with served([put("a")]) as it:
        modules = await trio.to_thread.run_sync(lambda: imported_by(*arguments, "--server", it.url, code=code))
    assert "cachewatch.net" in modules
    assert not modules & {"cachewatch.pipeline", "cachewatch.server", "cachewatch.juju", "rich.console"}


@pytest.mark.parametrize("command", [*COMMANDS, "wait settled", "wait at-least"])
def test_help_has_the_summary_and_examples(command):
    text = invoke(*command.split(), "--help").stdout
    assert f"  cachewatch {command} " in text.partition("Example")[2]
    assert COMMANDS.get(command, "") in text


def test_the_commands_are_listed_and_a_misspelt_one_gets_its_nearest():
    assert re.findall(r"(?m)^  ([\w-]+)  ", invoke("--help").stdout.partition("Commands:")[2]) == list(COMMANDS)
    assert "'get'" in invoke("gte", code=2).stderr


def test_only_the_source_types_in_use_are_imported(config):
    modules = imported_by("check", config)
    assert "cachewatch.juju.files" in modules
    assert not modules & {f"cachewatch.{name}" for name in ("testing", "kubernetes", "store", "control")}


def test_check_says_what_would_be_served(config):
    assert invoke("check", config).stdout == f"{config} is valid: it serves saved (file) on 127.0.0.1:9470\n"


@pytest.mark.parametrize("command", ["check", "serve"])
def test_a_bad_config_is_one_safe_line_and_exit_code_2(config, command):
    config.write_text(config.read_text() + '"folow\\u001b" = true\n')
    assert_refused([command, config], str(config), 'sources.saved."folow\\u001b"', '"follow"')


def test_missing_files_and_bad_flags_are_named(config, tmp_path):
    assert_refused(["serve", tmp_path / "absent.toml"], "absent.toml", "No such file")
    assert_refused(["serve", "--file", tmp_path / "absent.json"], "--file", "absent.json", "No such file")
    assert_refused(["serve", config, "--listen", "9470"], "--listen", "HOST:PORT")
    assert_refused(["serve"], "--demo")


def test_a_taken_port_is_named(config):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert_refused(["serve", config, "--listen", address], "--listen", address, "another program")

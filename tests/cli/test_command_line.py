import socket

import pytest

import cachewatch
from tests.support.daemon import run_cli


def imported_by(*arguments):
    result = run_cli(*arguments, env={"PYTHONVERBOSE": "1"})
    assert result.returncode == 0
    return {line.split("'")[1] for line in result.stderr.splitlines() if line.startswith("import '")}


def assert_refused(result, *words):
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert all(word in line for word in words), line


@pytest.fixture
def config(tmp_path):
    (tmp_path / "deltas.jsonl").write_text("")
    path = tmp_path / "cachewatch.toml"
    path.write_text('[sources.saved]\ntype = "file"\npath = "deltas.jsonl"\n')
    return path


def test_version():
    assert run_cli("--version").stdout == f"cachewatch {cachewatch.__version__}\n"


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["serve", "--help"]], ids=" ".join)
def test_help_does_not_import_the_engine(arguments):
    modules = imported_by(*arguments)
    assert "cachewatch.cli._commands.serve" in modules
    assert not modules & {"trio", "msgspec", "cachewatch.cache", "cachewatch.pipeline", "rich.console"}


def test_only_the_source_types_in_use_are_imported(config):
    modules = imported_by("check", config)
    assert "cachewatch.juju.files" in modules
    assert not modules & {f"cachewatch.{name}" for name in ("testing", "kubernetes", "store", "control")}


def test_check_says_what_would_be_served(config):
    assert run_cli("check", config).stdout == f"{config} is valid: it serves saved (file) on 127.0.0.1:9470\n"


@pytest.mark.parametrize("command", ["check", "serve"])
def test_a_bad_config_is_one_safe_line_and_exit_code_2(config, command):
    config.write_text(config.read_text() + '"folow\\u001b" = true\n')
    assert_refused(run_cli(command, config), str(config), 'sources.saved."folow\\u001b"', '"follow"')


def test_missing_files_and_bad_flags_are_named(config, tmp_path):
    assert_refused(run_cli("serve", tmp_path / "absent.toml"), "absent.toml", "No such file")
    assert_refused(run_cli("serve", "--file", tmp_path / "absent.json"), "--file", "absent.json", "No such file")
    assert_refused(run_cli("serve", config, "--listen", "9470"), "--listen", "HOST:PORT")
    assert_refused(run_cli("serve"), "--demo")


def test_a_taken_port_is_named(config):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert_refused(run_cli("serve", config, "--listen", address), "--listen", address, "another program")

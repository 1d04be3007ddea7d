import os
import subprocess

import pytest
import shellingham

from cachewatch.cli import _selector
from tests.support.commands import cli, invoke
from tests.support.daemon import COMMAND
from tests.support.shop import open_shop
from tests.support.waiting import PATIENCE


def use_shell(monkeypatch, name):
    monkeypatch.setattr(shellingham, "detect_shell", lambda: (name, name))


@pytest.mark.parametrize(("request_", "prefix"), [("bash_complete", "plain,"), ("complete_bash", "")])
async def test_the_shell_completes_commands_kinds_and_the_daemons_models(tmp_path, monkeypatch, request_, prefix):
    monkeypatch.setattr(_selector, "_COMPLETION_PATIENCE", PATIENCE)

    async def completed(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": len(line.split()) - 1, "_CACHEWATCH_COMPLETE": request_}
        return (await cli(env=words, default_server=it.url)).stdout.split()

    async with open_shop(tmp_path) as it:
        assert await completed("cachewatch rec") == [f"{prefix}record", f"{prefix}reconcilers"]
        assert await completed("cachewatch get ap") == [f"{prefix}application"]
        assert await completed("cachewatch wait settled -m s") == [f"{prefix}shop"]


@pytest.mark.parametrize(
    ("shell", "line", "more", "answer", "code"),
    [
        ("zsh", "get ap", {}, "compadd -- application\n", 0),
        ("zsh", "check ", {}, "_files\n", 0),
        ("fish", "get ap", {"_TYPER_COMPLETE_FISH_ACTION": "get-args"}, "application\n", 0),
        ("fish", "get ap", {"_TYPER_COMPLETE_FISH_ACTION": "is-args"}, "", 0),
        ("fish", "check ", {"_TYPER_COMPLETE_FISH_ACTION": "is-args"}, "", 1),
        ("powershell", "get ap", {"_TYPER_COMPLETE_WORD_TO_COMPLETE": "ap"}, "application::: \n", 0),
    ],
)
def test_the_scripts_that_the_first_release_installed_are_answered(shell, line, more, answer, code):
    env = {"_CACHEWATCH_COMPLETE": f"complete_{shell}", "_TYPER_COMPLETE_ARGS": f"cachewatch {line}", **more}
    assert invoke(env=env, code=code).stdout == answer


def test_bash_completes_once_it_is_installed(tmp_path, monkeypatch):
    use_shell(monkeypatch, "bash")
    (tmp_path / ".bashrc").write_bytes(b"# caf\xe9")
    for _ in range(2):
        invoke("--install-completion", env={"HOME": tmp_path})
    kept, added = (tmp_path / ".bashrc").read_bytes().splitlines()
    assert (kept, added[:6]) == (b"# caf\xe9", b"source")
    (tmp_path / "cachewatch").write_text(f'#!/bin/sh\nexec {" ".join(COMMAND)} "$@"\n')
    (tmp_path / "cachewatch").chmod(0o755)
    script = (
        ". ~/.bashrc; COMP_WORDS=(cachewatch rec) COMP_CWORD=1; _cachewatch_completion ~/cachewatch; echo $COMPREPLY"
    )
    done = subprocess.run(["bash", "-c", script], env={**os.environ, "HOME": str(tmp_path)}, capture_output=True)
    assert done.stdout == b"record\n"


@pytest.mark.parametrize(("shell", "word"), [("zsh", "zsh"), ("fish", "fish"), ("pwsh", "powershell")])
def test_each_shell_is_shown_the_script_that_is_installed(tmp_path, monkeypatch, shell, word):
    use_shell(monkeypatch, shell)
    script = invoke("--show-completion").stdout
    invoke("--install-completion", env={"HOME": tmp_path})
    assert f"{word}_complete" in script
    assert [path.read_text() + "\n" for path in tmp_path.rglob("*cachewatch*")] == [script]


def test_another_shell_is_refused(monkeypatch):
    use_shell(monkeypatch, "tcsh")
    assert "tcsh" in invoke("--show-completion", code=1).stderr

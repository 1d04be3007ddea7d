"""Shell completion: showing and installing Click's scripts, and answering those that release 0.1 installed."""

import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

import click
from click.shell_completion import ShellComplete, get_completion_class, split_arg_string

_PROGRAM = "cachewatch"
_VARIABLE = "_CACHEWATCH_COMPLETE"
#: By shell: where in the home directory its script goes, and the line that makes a start-up file load it.
_PLACES = {
    "bash": (".bash_completions/cachewatch.sh", ".bashrc", "source '{}'"),
    "zsh": (".zfunc/_cachewatch", ".zshrc", "fpath+=~/.zfunc; autoload -Uz compinit; compinit"),
    "fish": (".config/fish/completions/cachewatch.fish", None, ""),
    "powershell": (".config/powershell/cachewatch.ps1", ".config/powershell/profile.ps1", ". '{}'"),
}


def completion_flags(command: Callable[..., None]) -> Callable[..., None]:
    command = _flag("--show-completion", _show, "Print the completion script for this shell.")(command)
    return _flag("--install-completion", _install, "Set this shell up to complete commands.")(command)


def _flag(name: str, act: Callable[[str, str], None], help: str) -> Callable[..., Callable[..., None]]:
    def callback(context: click.Context, _: click.Parameter, given: bool) -> None:
        if not given or context.resilient_parsing:
            return
        shell = _current_shell()
        if (completion := get_completion_class(shell)) is None:
            raise click.ClickException(f"completion is for {', '.join(_PLACES)}, and this shell is {shell}")
        act(shell, completion(context.command, {}, _PROGRAM, _VARIABLE).source())
        context.exit()

    return click.option(name, is_flag=True, is_eager=True, expose_value=False, callback=callback, help=help)


def _current_shell() -> str:
    import shellingham

    try:
        name: str = shellingham.detect_shell()[0]
    except shellingham.ShellDetectionFailure:
        return "unknown"
    return "powershell" if name == "pwsh" else name


def _show(shell: str, script: str) -> None:
    click.echo(script)


def _install(shell: str, script: str) -> None:
    place, start_up, line = _PLACES[shell]
    path = Path.home() / place
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(script)
        if start_up:
            with (Path.home() / start_up).open("a+b") as file:
                file.seek(0)
                if (loading := os.fsencode(line.format(path))) not in file.read():
                    file.write(b"\n" + loading + b"\n")
    except OSError as error:
        raise click.ClickException(f"cannot write {error.filename}: {error.strerror}") from error
    click.echo(f"{shell} completion is installed in {path}, and works from the next terminal on")


def answer_older_script(root: click.Command) -> None:
    """Such a script asks with `complete_SHELL`, where Click's say `SHELL_complete`. If one asks, answer and exit."""
    request, _, shell = os.environ.get(_VARIABLE, "").partition("_")
    if request != "complete":
        return
    line = os.environ.get("COMP_WORDS" if shell == "bash" else "_TYPER_COMPLETE_ARGS", "")
    words = split_arg_string(line)
    if shell == "bash":
        position = int(os.environ["COMP_CWORD"])
    else:
        position = len(words) - bool(os.environ.get("_TYPER_COMPLETE_WORD_TO_COMPLETE", not line.endswith(" ")))
    found = ShellComplete(root, {}, _PROGRAM, _VARIABLE).get_completions(words[1:position], [*words, ""][position])
    values = [item.value for item in found if item.type == "plain"]
    if shell == "zsh":
        print(shlex.join(["compadd", "--", *values]) if values else "_files")
    elif os.environ.get("_TYPER_COMPLETE_FISH_ACTION") == "is-args":
        sys.exit(not values)
    else:
        sys.stdout.writelines(f"{value}\n" if shell in ("bash", "fish") else f"{value}::: \n" for value in values)
    sys.exit(0)

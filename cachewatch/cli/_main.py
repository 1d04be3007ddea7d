"""The root command. It loads only the command that is run, and sets shells up to complete them."""

import gc
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import ShellComplete, get_completion_class, split_arg_string

import cachewatch

from .commands import COMMANDS, load_command

_PROGRAM = "cachewatch"
_VARIABLE = "_CACHEWATCH_COMPLETE"
#: By shell: where in the home directory its script goes, and the line that makes a start-up file load it.
_SCRIPT_PLACES = {
    "bash": (".bash_completions/cachewatch.sh", ".bashrc", "source '{}'"),
    "zsh": (".zfunc/_cachewatch", ".zshrc", "fpath+=~/.zfunc; autoload -Uz compinit; compinit"),
    "fish": (".config/fish/completions/cachewatch.fish", None, ""),
    "powershell": (".config/powershell/cachewatch.ps1", ".config/powershell/profile.ps1", ". '{}'"),
}


def _completion_flags(command: Callable[..., None]) -> Callable[..., None]:
    command = _completion_flag("--show-completion", _show, "Print the completion script for this shell.")(command)
    return _completion_flag("--install-completion", _install, "Set this shell up to complete commands.")(command)


def _completion_flag(name: str, act: Callable[[str, str], None], help: str) -> Callable[..., Callable[..., None]]:
    def callback(context: click.Context, _: click.Parameter, given: bool) -> None:
        if not given or context.resilient_parsing:
            return
        shell = _current_shell()
        if (completion := get_completion_class(shell)) is None:
            raise click.ClickException(f"completion is for {', '.join(_SCRIPT_PLACES)}, and this shell is {shell}")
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
    place, start_up, line = _SCRIPT_PLACES[shell]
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


def _answer_older_script(root: click.Command) -> None:
    """Release 0.1's ask with `complete_SHELL`, where Click's say `SHELL_complete`. If one asks, answer and exit."""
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


class _Root(click.Group):
    """Its own commands are names and summaries, which is all that its help and the completion of a name need."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, _, rest = super().resolve_command(ctx, args)
        command = name and load_command(name)
        if not gc.isenabled():  # see `main`
            gc.freeze()
            gc.enable()
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # Click would say "Aborted!" and exit with 1
            sys.exit(130)


@click.group(
    cls=_Root,
    commands=[click.Command(name, short_help=summary) for name, summary in COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(cachewatch.__version__, message="%(prog)s %(version)s")
@_completion_flags
def root() -> None:
    """Keep a live copy of Juju, Kubernetes or any feed of deltas, and serve it.

    Try it with: cachewatch serve --demo
    """


def run() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # after `>&-` or `2>&-`
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115 - open until the process ends
    _answer_older_script(root)
    try:
        root(prog_name="cachewatch")
    except Exception as error:
        from ._errors import exit_for  # `--help` is quicker without it

        exit_for(error)
        raise

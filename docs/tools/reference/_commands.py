"""The commands, from Click."""

import inspect
import textwrap

import click

from cachewatch.cli._main import root
from cachewatch.cli.commands import load_command

from ._page import Page, code, plain


def page() -> Page:
    result = Page(
        "commands",
        "Commands",
        "Every command and flag, as `--help` has them. [The command line](../command-line.md) is the guide.",
    )
    _add(result, click.Context(root, info_name="cachewatch", **root.context_settings))
    return result


def _add(result: Page, context: click.Context) -> None:
    command, path = context.command, context.command_path
    names = [each.info_name for each in _lineage(context)]
    result.add(
        f"{'#' * max(2, len(names))} {' '.join(names[1:] or names)}",
        f"```text\n{' '.join([*names, *command.collect_usage_pieces(context)])}\n```",
        *_paragraphs(result.described(path, command.help)),
    )
    options = command.get_params(context) if command is root else command.params
    result.table(
        ["Flag", "Meaning"], [_row(result, context, each) for each in options if isinstance(each, click.Option)]
    )
    result.add(*_paragraphs(command.epilog or ""))
    for name, child in getattr(command, "commands", {}).items():
        _add(result, click.Context(load_command(name) if command is root else child, context, name))


def _lineage(context: click.Context | None) -> list[click.Context]:
    return [*_lineage(context.parent), context] if context else []


def _row(result: Page, context: click.Context, option: click.Option) -> list[str]:
    text = plain(result.described(f"{context.command_path} {option.opts[-1]}", option.help))
    flags = ", ".join(map(code, [*option.opts, *option.secondary_opts]))
    if not option.is_flag:
        flags += f" `{option.make_metavar(context)}`"
    extra = option.get_help_extra(context)
    if "default" in extra:
        text += f" Default: `{extra['default']}`."
    if option.envvar:
        text += f" Variable: `{option.envvar}`."
    return [flags, text + " Required." * option.required]


def _paragraphs(text: str) -> list[str]:
    """Click leaves a paragraph that starts with \\b as it is written."""
    return [
        f"```text\n{textwrap.dedent(each[2:])}\n```" if each.startswith("\b\n") else plain(each)
        for each in inspect.cleandoc(text).split("\n\n")
    ]

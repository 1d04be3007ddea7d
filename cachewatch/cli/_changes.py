"""A change and its differences, as lines on a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from cachewatch.cache import Difference

from ._origin import Document
from ._terminal import Line, Styled, json_text, styled_status

_LONGEST_VALUE = 160
#: Differences share the line of their change while they take no more than this.
_ONE_LINE = 160
_INDENT = "    "
_STYLES = {
    "exists": "dim",
    "added": "green",
    "entered": "green",
    "updated": "cyan",
    "removed": "red",
    "left": "yellow",
    "forgotten": "yellow",
    "stale": "bold reverse red",
    "gap": "bold reverse red",
    "live": "bold green",
}
_SIGNS = {"-": "red", "+": "green"}


def lead(when: str, word: str) -> list[str | Styled]:
    """How a line starts: the time, if any, and what happened."""
    shown = Styled(word.upper() if word in ("stale", "gap", "live") else word, _STYLES.get(word, "yellow"))
    return [Styled(when, "dim"), " " * bool(when), shown, " " * max(10 - len(word), 1)]


def change_lines(
    when: str,
    word: str,
    entity: Document,
    differences: Sequence[Difference] = (),
    *,
    cells: Mapping[str, str] | None = None,
    with_source: bool = False,
    with_scope: bool = True,
    note: str = "",
) -> list[Line]:
    """`entity` is as it is served. `cells` describe one that has come or gone."""
    line = [*lead(when, word), f"{entity['kind']} ", Styled(entity["name"], "bold")]
    place = [entity["source"] * with_source, entity["scope_name"] * (with_scope and entity["kind"] != "model")]
    if any(place):
        line.append(f" in {':'.join(filter(None, place))}")
    below: list[Line] = []
    if word == "forgotten":
        line.append(Styled("  (no feed can see it any more; it may still exist)", "dim"))
    elif differences and differences[0].noise:
        paths = ", ".join(dict.fromkeys(each.path for each in differences[:3]))
        line.append(Styled(f"  only bookkeeping: {paths}{', ...' * (len(differences) > 3)}", "dim"))
    elif differences:
        below = [each for difference in differences for each in _difference_lines(difference)]
        width = sum(len(piece if isinstance(piece, str) else piece.text) for each in below for piece in each)
        if width <= _ONE_LINE and len(below) == len(differences):
            line += [piece for position, each in enumerate(below) for piece in (", " if position else "  ", *each)]
            below = []
    elif cells and word != "updated":
        for position, (heading, text) in enumerate(cells.items()):
            line += [Styled(f"{' ' if position else '  '}{heading.lower()}=", "dim"), _shown(text)]
    if note:
        line.append(Styled(f"  ({note})", "red" if note == "stale" else "yellow"))
    return [line, *([_INDENT, *each] for each in below)]


def _difference_lines(difference: Difference) -> list[Line]:
    if difference.how == "more":
        return [[Styled("and more", "dim")]]
    line: list[str | Styled] = [Styled(f"{difference.path or 'value'}:", "dim")]
    if difference.secret:
        line.append(" may have changed (redacted)" if difference.doubt else " changed (redacted)")
    elif difference.how == "added":
        line += [Styled(" added ", "green"), _shown(difference.new)]
    elif difference.how == "removed":
        line += [Styled(" removed ", "red"), _shown(difference.old)]
    elif not difference.excerpt:
        line += [" reordered " if difference.how == "reordered" else " ", _shown(difference.old)]
        line += [" -> ", _shown(difference.new)]
    if difference.doubt and not difference.secret:
        line.append(Styled(f" ({difference.doubt})", "yellow"))
    excerpt = (
        [Styled(f"{each.number or '':>6} ", "dim"), Styled(f"{each.sign} {each.text}", _SIGNS.get(each.sign, "dim"))]
        for each in difference.excerpt
    )
    return [line, *excerpt]


def _shown(value: Any) -> Styled:
    bare = isinstance(value, str) and value and not any(char in value for char in ' ",\n')
    text = value if bare else json_text(value)
    if len(text) > _LONGEST_VALUE:
        return Styled(text[: _LONGEST_VALUE - 3] + "...")
    return styled_status(text) if bare else Styled(text)

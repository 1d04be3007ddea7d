"""A page of Markdown, which notes what it found no description of."""

import re
from collections.abc import Iterable, Sequence


class Page:
    def __init__(self, name: str, title: str, introduction: str) -> None:
        self.path = f"reference/{name}.md"
        self.title = title
        self.undescribed: list[str] = []
        self._blocks = [f"# {title}", introduction]

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, self._blocks)) + "\n"

    def add(self, *blocks: str) -> None:
        self._blocks += blocks

    def described(self, name: str, description: str | None) -> str:
        if not description:
            self.undescribed.append(f"{self.title}: {name}")
        return description or ""

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Columns with nothing in them are left out."""
        rows = list(rows)
        used = [number for number in range(len(header)) if any(row[number] for row in rows)]
        lines = [[_cell(row[number]) for number in used] for row in (header, ["---"] * len(header), *rows)]
        self.add("\n".join(f"| {' | '.join(line)} |" for line in lines) if used else "")


def code(text: object) -> str:
    return f"`{text}`" if text else ""


def plain(text: str) -> str:
    """Text that was written for a terminal, with its flags as code."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [
        re.sub(r"(?<![\w-])--?[a-z][\w-]*", r"`\g<0>`", re.sub(r"[*\[]", r"\\\g<0>", part)) for part in parts[::2]
    ]
    return "".join(parts)


def _cell(text: str) -> str:
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    parts[::2] = [part.replace("|", r"\|").replace("<", "&lt;") for part in parts[::2]]
    return "".join(parts)

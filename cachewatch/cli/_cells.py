"""The rows that kinds give, as text in colour."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, TypeAlias

from cachewatch.cache import cell_text

from ._terminal import COLOURS, Styled, styled_status

Cell: TypeAlias = str | Styled


def shown_cells(
    columns: Sequence[Mapping[str, Any]], row: Mapping[str, Any], *, wide: bool = False, at: datetime | None = None
) -> dict[str, Cell]:
    """By heading. A status that sums the entity up has the colour of its health."""

    def styled(column: Mapping[str, Any], text: str) -> Cell:
        if column["format"] != "status":
            return text
        if row["level"] == "unknown":
            return Styled(text, "dim")
        return Styled(text, COLOURS.get(row["level"], "")) if text == row["status"] else styled_status(text)

    pairs = zip(columns, row["cells"], strict=True)
    return {
        column["name"]: styled(column, cell_text(cell, at)) for column, cell in pairs if wide or not column["priority"]
    }


def model_colour(summary: Mapping[str, Any]) -> Styled:
    return Styled(f"{summary['status']} (stale)", "dim") if summary["stale"] else styled_status(summary["status"])

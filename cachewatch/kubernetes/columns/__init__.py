"""The columns that kubectl shows for each resource, and the health of its objects."""

from ._cells import selector_text as selector_text
from ._health import items as items
from ._tables import (
    BUILT_IN as BUILT_IN,
    CREATED as CREATED,
    LAST_SEEN as LAST_SEEN,
    PrinterColumn as PrinterColumn,
    columns_of as columns_of,
)

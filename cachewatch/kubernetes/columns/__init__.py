"""The columns that kubectl shows for each resource, and the health of its objects."""

from ._built_in import LAST_SEEN as LAST_SEEN
from ._cells import selector_text as selector_text
from ._custom import (
    Definition as Definition,
    PrinterColumn as PrinterColumn,
    columns_of as columns_of,
    learn_definition as learn_definition,
)
from ._health import items as items

"""The columns that kubectl shows for each resource, and the health of its objects."""

from ._custom import PrinterColumn as PrinterColumn, columns_of as columns_of, learn_columns as learn_columns

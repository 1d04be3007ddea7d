"""The fields of one value: paths to them, tests on them, and the columns that show them. It knows no table."""

from ._clauses import Clause, Test, Unknown, Verdict, parse_goal, parse_where, same_item_tests
from ._columns import (
    Cell,
    Column,
    Columns,
    FieldColumn,
    Health,
    Level,
    Read,
    age,
    at,
    cell_text,
    columns_named,
    field,
    health,
    level_of,
    natural_order,
    rough_duration,
    since,
    text_of,
    unix_time,
    unreadable,
    usual_health,
)
from ._expression import CelTest, Expression, cel_program, parse_expr
from ._paths import LazyView, Path, Template, as_text, field_names, flat, is_position, parse_path, texts_at, values_at
from ._schemas import Claim, Learnt, Node, Schema, Schemas, check_annotation

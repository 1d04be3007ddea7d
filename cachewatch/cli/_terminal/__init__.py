"""How commands behave on a terminal and in a pipe. All that is printed here has its control characters spelt out."""

from .documents import json_text, printable_json, yaml_text
from .lines import Line, Span, status_span, table, table_lines
from .output import Output, note, warn
from .progress import Progress
from .running import run_command

__all__ = [
    "Line",
    "Output",
    "Progress",
    "Span",
    "json_text",
    "note",
    "printable_json",
    "run_command",
    "status_span",
    "table",
    "table_lines",
    "warn",
    "yaml_text",
]

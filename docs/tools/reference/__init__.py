"""The reference pages, written from the code. What counts as public is decided in `tests/support/surface.py`."""

from . import _commands, _config, _http, _python
from ._page import Page


def pages() -> list[Page]:
    return [*_python.pages(), _commands.page(), _config.page(), _http.routes_page(), _http.metrics_page()]

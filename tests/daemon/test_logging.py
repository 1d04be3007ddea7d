import io
import json
import logging

import pytest

from cachewatch.daemon._logging import FloodHandler, JSONFormatter, TextFormatter

HOSTILE = "é\x1b[2J\nERROR forged\u202e\x9b"


class Log:
    def __init__(self, formatter):
        self.now = 0
        self.stream = io.StringIO()
        self.handler = FloodHandler(self.stream, lambda: self.now)
        self.handler.setFormatter(formatter)
        self.logger = logging.Logger("test")
        self.logger.addHandler(self.handler)

    @property
    def lines(self):
        return self.stream.getvalue().splitlines()


@pytest.fixture
def log():
    return Log(TextFormatter())


def test_upstream_text_stays_on_its_line_and_cannot_drive_the_terminal(log):
    log.logger.warning("unit %s", HOSTILE, exc_info=ValueError(HOSTILE))
    first, *traceback = log.lines
    assert first.endswith("WARNING unit é\\x1b[2J\\nERROR forged\\u202e\\x9b")
    assert traceback
    assert all(line.startswith("    ") and line.isprintable() for line in traceback)


def test_json_lines_keep_the_text_and_escape_it():
    log = Log(JSONFormatter())
    log.logger.error("unit %s", HOSTILE, exc_info=ValueError("cause"))
    [line] = log.lines
    entry = json.loads(line)
    assert line.isascii()
    assert (entry["level"], entry["message"], entry["exception"]) == ("error", f"unit {HOSTILE}", "ValueError: cause")


def test_a_flood_is_cut_short_counted_and_hides_nothing_else(log):
    for number in range(1000):
        log.logger.warning("bad item %d", number)
        log.logger.warning("connection refused")
    log.logger.warning("something else")
    assert len(log.lines) == 30 + 3 + 1
    log.now = 60
    log.handler.end_window_if_due()
    assert log.lines[-2].endswith("left out 997 similar lines; the last: connection refused")
    assert log.lines[-1].endswith("left out 970 similar lines; the last: bad item 999")


def test_trace_lines_all_pass(log):
    for _ in range(100):
        log.logger.log(5, "delta")
    assert len(log.lines) == 100

import time
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote_plus

import pytest

from cachewatch import BadQuery
from cachewatch.base import format_time, parse_time


@pytest.fixture(autouse=True)
def central_europe():
    """In 2026 its clocks skip from 02:00 to 03:00 on 29 March, and go back from 03:00 to 02:00 on 25 October."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def parsed(value, now="2026-12-25T11:00:00Z"):
    return format_time(parse_time(value, datetime.fromisoformat(now).timestamp(), "at"))


@pytest.mark.parametrize(
    ("value", "meant"),
    [
        ("2026-12-25T02:50:00Z", "25T02:50:00"),
        (" 2026-12-25t02:50:00.250000000z\n", "25T02:50:00.250"),
        ("2026-12-25 02:50:00 +0530", "24T21:20:00"),
        ("2026-12-25T02:50:00-02:00", "25T04:50:00"),
        (unquote_plus("2026-12-25T02:50:00+02:00"), "25T00:50:00"),
        ("2026-12-24T23:59:60Z", "25T00:00:00"),
        ("2026-12-25 02:50", "25T01:50:00"),
        ("03:00", "25T02:00:00"),
        ("3:00", "25T02:00:00"),
        ("12:00", "25T11:00:00"),
        ("12:01", "24T11:01:00"),
        ("11:30 UTC", "24T11:30:00"),
        ("00:30+14:00", "25T10:30:00"),
        ("90m", "25T09:30:00"),
        ("1d 2h ago", "24T09:00:00"),
        ("now", "25T11:00:00"),
        ("0s", "25T11:00:00"),
        ("2026-12-25T11:00:00.5Z", "25T11:00:00"),
        (timedelta(hours=2), "25T09:00:00"),
        (datetime(2026, 12, 25, 3, tzinfo=UTC), "25T03:00:00"),
    ],
)
def test_the_ways_to_write_a_time(value, meant):
    assert parsed(value) == f"2026-12-{meant}Z"


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("90", "bare number"),
        (1798196400, "bare number"),
        ("2026-12-24", "whole day"),
        ("3M", "minutes or months"),
        ("2026-12-25T13:00:00Z", "2h in the future"),
        (timedelta(minutes=-5), "5m in the future"),
        (datetime.fromisoformat("2026-12-25T03:00"), "no zone"),
        ("02:50 03:10", "%2B"),
        ("25:00", "hour must be"),
        ("2026-02-30T01:00Z", "day"),
        ("2026-12-20T01:00+24:00", "less than 24 hours"),
        ("0001-01-01T00:00", "not a usable time"),
        ("12/11/2026", "expected a time"),
        ("90 ago", "expected a time"),
        ("", "expected a time"),
        (None, "expected a time"),
        ("2026-03-29 02:30", "no such time on 2026-03-29"),
        ("2026-10-25 02:30", r"say 2026-10-25T02:30:00\+02:00 or 2026-10-25T02:30:00\+01:00"),
    ],
)
def test_a_time_that_is_unclear_is_refused_with_the_cause(value, cause):
    with pytest.raises(BadQuery, match=f"^at: .*{cause}"):
        parsed(value)


def test_a_time_of_day_when_the_clocks_change():
    assert parsed("02:30", now="2026-10-25T00:45:00Z") == "2026-10-25T00:30:00Z"  # it has come only once so far
    assert parsed("02:30", now="2026-03-29T00:15:00Z") == "2026-03-28T01:30:00Z"
    assert parsed("12:00", now="2026-03-29T08:00:00Z") == "2026-03-28T11:00:00Z"
    with pytest.raises(BadQuery, match="came twice"):
        parsed("02:30", now="2026-10-25T09:00:00Z")
    with pytest.raises(BadQuery, match="no such time"):
        parsed("02:30", now="2026-03-29T09:00:00Z")

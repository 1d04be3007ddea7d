from datetime import timedelta

import pytest

from cachewatch import ConfigError
from cachewatch.base import format_duration, parse_duration


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("250ms", 0.25), ("1h30m", 5400), (" 1.5 s ", 1.5), ("2d", 172800), ("7", 7), (3, 3), (timedelta(minutes=1), 60)],
)
def test_durations_are_read(value, seconds):
    assert parse_duration(value, "delay") == seconds


@pytest.mark.parametrize("value", ["", "5 minutes", "-1s", "1,5s", "0s", 0, -1, True, None, float("nan"), 10**400])
def test_anything_else_names_the_setting(value):
    with pytest.raises(ConfigError, match="delay is not valid: expected a duration"):
        parse_duration(value, "delay")


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.25, "250ms"), (1.5, "1.5s"), (59.99, "1m"), (3661, "1h1m"), (90000, "1d1h")]
)
def test_durations_are_printed(seconds, text):
    assert format_duration(seconds) == text

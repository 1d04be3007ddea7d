"""Past moments as people write them: in RFC 3339, as a time of day, or as an age."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone
from typing import TypeAlias

from ._errors import BadQuery, ConfigError
from ._settings import format_duration, parse_duration

#: A datetime with a zone, an age, or text.
When: TypeAlias = datetime | timedelta | str

_FORMS = 'a time such as "2026-12-25T03:00:00Z" or "03:00", or an age such as "90m"'
#: So many seconds ahead still mean now, since the asker's clock is not ours.
_SKEW = 1.0
_DAY = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_CLOCK = re.compile(
    rf"""(?:(?P<day>{_DAY})[t\ ])?
    (?P<hour>[0-9]{{1,2}}):(?P<minute>[0-9]{{2}})(?::(?P<second>[0-5][0-9]|60)(?P<fraction>\.[0-9]{{1,12}})?)?
    (?:\ ?(?P<utc>z|utc)|\ ?(?P<sign>[-+\ ])(?P<hours>[0-9]{{2}})(?::?(?P<minutes>[0-5][0-9]))?)?""",
    re.VERBOSE,
)


def parse_time(value: object, now: float, parameter: str = "time") -> float:
    """The Unix time of a past moment. Raises `BadQuery` for one that is ambiguous or yet to come.

    Text without a zone is in this process's own, and a time of day means its latest occurrence.
    """
    try:
        moment = _read(value, now)
    except (ValueError, OverflowError) as error:
        raise BadQuery(parameter, f"{str(value)!r:.80} is not a usable time: {error}") from None
    if moment > now + _SKEW:
        raise BadQuery(parameter, f"{str(value)!r:.80} is {format_duration(moment - now)} in the future")
    return min(max(moment, 0.0), now)


def format_time(moment: float) -> str:
    """In RFC 3339. A whole second has no fraction, which is how Kubernetes writes its times."""
    text = datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")
    return text.removesuffix("+00:00").removesuffix(".000") + "Z"


def _read(value: object, now: float) -> float:
    if isinstance(value, timedelta):
        return now - value.total_seconds()
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise ValueError("it has no zone; give it a tzinfo, or call its astimezone()")
        return value.timestamp()
    text = str(value).strip().lower()
    if re.fullmatch(r"[-+]?[0-9]+(\.[0-9]+)?", text):
        raise ValueError(f"a bare number could be an age, an hour or a Unix time; expected {_FORMS}")
    if re.fullmatch(_DAY, text):
        raise ValueError(f'it is a whole day; add a time, as in "{text}T00:00"')
    if found := _CLOCK.fullmatch(text):
        return _read_clock(found, now)
    if text == "now":
        return now
    if re.fullmatch(r"[0-9]+M", str(value).strip()):
        raise ValueError('"M" could be minutes or months; write "m" for minutes, or give days, as in "30d"')
    age = text.removesuffix(" ago")
    try:
        return now - parse_duration(age if age[-1:].isalpha() else None, allow_zero=True)
    except ConfigError:
        raise ValueError(f"expected {_FORMS}") from None


def _read_clock(found: re.Match[str], now: float) -> float:
    zone = UTC if found["utc"] else None
    if found["sign"]:
        # The "+" of an offset arrives as a space if it was not escaped in a URL.
        if found["sign"] == " " and not found["day"]:
            raise ValueError('it could be two times; in a URL, write the "+" of an offset as "%2B"')
        offset = timedelta(hours=int(found["hours"]), minutes=int(found["minutes"] or 0))
        if offset >= timedelta(days=1):
            raise ValueError("an offset is less than 24 hours")
        zone = timezone(-offset if found["sign"] == "-" else offset)
    clock = time(int(found["hour"]), int(found["minute"]), tzinfo=zone)
    seconds = float((found["second"] or "0") + (found["fraction"] or ""))  # apart, since 60 is a leap second

    def readings(day: date) -> list[float]:
        """By the offsets before and after a change of the clocks. They are equal if there is none."""
        return [datetime.combine(day, clock.replace(fold=fold)).timestamp() + seconds for fold in (0, 1)]

    day = date.fromisoformat(found["day"]) if found["day"] else datetime.fromtimestamp(now, zone).date()
    if not found["day"] and min(readings(day)) > now + _SKEW:
        day -= timedelta(days=1)
    first, second = readings(day)
    if first > second:
        raise ValueError(f"there was no such time on {day}, when the clocks went forward")
    if first < second <= now:
        both = " or ".join(datetime.fromtimestamp(each, UTC).astimezone().isoformat() for each in (first, second))
        raise ValueError(f"it came twice on {day}, when the clocks went back; say {both}")
    return first

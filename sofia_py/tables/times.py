"""Parse dates, times of day, durations and periods (months, quarters, half-years and ISO weeks)."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from itertools import product
from math import nan

import numpy as np

from sofia_py.rows.schema import HOUR, SECONDS_PER_DAY, WEEKDAY
from sofia_py.runtime.jit.array_types import Array, Doubles, Ints

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
WEEKDAY_PREFIX_PATTERN = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? "
SECONDS_PER_UNIT = {"d": SECONDS_PER_DAY, "h": 3600, "m": 60, "s": 1} | {
    word + plural: seconds
    for seconds, words in {SECONDS_PER_DAY: "day", 3600: "hr hour", 60: "min minute", 1: "sec second"}.items()
    for word in words.split()
    for plural in ("", "s")
}

_MONTH = rf"(?:{'|'.join(MONTHS)})[a-z]*\.?"
DATE_LIKE_PATTERN = re.compile(
    rf"(?i)(?:\d\d?([-/.])\d\d?\1\d\d(?:\d\d)?|\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?\.?[- ]{_MONTH}[- ]\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})(?:[T ,].*)?"
)
_YEAR, _DAY_OR_MONTH, _TIME = "(?P<year>[0-9]{4})", "[0-9]{1,2}", "(?:(?:T|:|,? )(?P<time>.+))?"
# Also matches month-first dates, with the two groups swapped.
YEAR_LAST_PATTERN = re.compile(rf"(?P<day>{_DAY_OR_MONTH})([-/.])(?P<month>{_DAY_OR_MONTH})\2{_YEAR}{_TIME}")
_UNAMBIGUOUS_DATE_PATTERNS = [
    re.compile(rf"(?i)(?:{WEEKDAY_PREFIX_PATTERN})?{date}")
    for date in (
        rf"{_YEAR}([-/.])(?P<month>{_DAY_OR_MONTH})\2(?P<day>{_DAY_OR_MONTH}){_TIME}",
        rf"(?P<day>{_DAY_OR_MONTH})\.?[-/ ]?(?P<month>{_MONTH}),?[-/ ]?{_YEAR}{_TIME}",
        rf"(?P<month>{_MONTH}) (?P<day>{_DAY_OR_MONTH}),? {_YEAR}{_TIME}",
        rf"(?P<month>{_MONTH}) (?P<day>{_DAY_OR_MONTH}) (?P<time>\d+:.+) {_YEAR}",
        rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)(?:T| (?=\d+:))(?P<time>.+)",
    )
]
_CLOCK_PATTERN = re.compile(
    r"(?ai)(?:(?P<days>-?\d{1,9}) days?,? \+?|(?P<minus>-))?(?P<hours>\d{1,6})[:h](?P<minutes>[0-5]\d)"
    r"(?::(?P<seconds>[0-5]\d))?(?P<fraction>[.,]\d+)?(?: ?(?P<half>[ap])\.?m\.?)?"
    r"(?(seconds)(?:Z| UTC|(?P<zone>[-+]\d\d):?(?P<zone_minutes>\d\d)?)?)"  # 9:00-10:00 is a range.
)
ZONED_CLOCK_PATTERN = r"\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm])? ?(?:Z|UTC|GMT|[-+]\d\d)"
_DURATION_PART = rf"(\d{{1,9}}(?:\.\d+)?) ?({'|'.join(sorted(SECONDS_PER_UNIT, key=len, reverse=True))})"
# Matches 1h 30m and PT1H30M.
_DURATION_PATTERN = re.compile(rf"(?ai)(?:{_DURATION_PART},? ?){{2,}}|P(?:\d{{1,9}}D)?T(?:{_DURATION_PART})+")

_PERIOD_YEAR, _SEPARATOR = r"(?P<year>(?:1[6-9]|2[01])\d\d)", "(?:[-/. ]|, )?"
_MONTH_NAME = (
    r"(?P<name>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|(?:nov|dec)(?:ember)?)\.?"
)
_PERIOD_PART = r"(?P<letter>[qhmw])(?P<number>\d\d?)"
_PERIOD_PATTERNS = [
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        rf"{_PERIOD_YEAR}[-/](?P<month>\d\d)",
        rf"(?P<month>\d\d?)[-/]{_PERIOD_YEAR}",
        rf"{_PERIOD_YEAR}{_SEPARATOR}(?:{_MONTH_NAME}|{_PERIOD_PART})",
        rf"(?:{_MONTH_NAME}|(?=[qh]){_PERIOD_PART}){_SEPARATOR}{_PERIOD_YEAR}",
        rf"(?P<number>\d)(?P<letter>[qh]){_SEPARATOR}{_PERIOD_YEAR}",
        rf"{_PERIOD_YEAR}-(?P<month>\d\d)-(?P<day>\d\d)/\d{{4}}-\d\d-\d\d",  # pandas' format for a week.
    )
]
_MONTHS_PER_PERIOD = {"m": 1, "q": 3, "h": 6}
_WEEKDAYS = "sun", "mon", "tue", "wed", "thu", "fri", "sat"
_NUMPY_UNITS = {"d": "D", "h": "h", "min": "m", "t": "m", "s": "s", "ms": "ms", "us": "us", "ns": "ns"}


def parse_period(text: str) -> float:
    """Return the days from 1970 to the start of the period, or NaN if `text` is not a period."""
    if match := next(filter(None, (pattern.fullmatch(text.lower()) for pattern in _PERIOD_PATTERNS)), None):
        with suppress(ValueError):
            parts = {name: part for name, part in match.groupdict().items() if part}
            return (_get_period_start(parts) - date(1970, 1, 1)).days
    return nan


def _get_period_start(parts: dict[str, str]) -> date:
    year = int(parts["year"])
    if "name" in parts:
        return date(year, MONTHS.index(parts["name"][:3]) + 1, 1)
    if "month" in parts:
        return date(year, int(parts["month"]), int(parts.get("day", 1)))
    if parts["letter"] == "w":
        return date.fromisocalendar(year, int(parts["number"]), 1)
    return date(year, (int(parts["number"]) - 1) * _MONTHS_PER_PERIOD[parts["letter"]] + 1, 1)


def is_season(text: str) -> bool:
    """Return whether `text` may be a season or a school year, such as 2010-11."""
    match = re.fullmatch(r"(\d{4})[-/](\d\d)", text)
    return bool(match and (int(match[1]) + 1) % 100 == int(match[2]))


def convert_period_ordinals(ordinals: Ints, frequency: str) -> Array | None:
    """Return the datetime64 starts of pandas period `ordinals`, or None if `frequency` is unsupported."""
    unit, _, end = frequency.lower().lstrip("0123456789").partition("-")
    if unit in ("m", "q", "y", "a"):  # A financial year that ends in March started in the calendar year before.
        months = ordinals * _MONTHS_PER_PERIOD.get(unit, 12) + MONTHS.index(end or "dec") - 11
        return months.astype("M8[M]").astype("M8[s]")
    if unit == "w":
        return (7 * ordinals - 10 + _WEEKDAYS.index(end or "sun")).astype("M8[D]").astype("M8[s]")
    if unit == "b":
        return np.busday_offset(np.zeros(1, "M8[D]"), ordinals).astype("M8[s]")
    return ordinals.astype(f"M8[{_NUMPY_UNITS[unit]}]").astype("M8[us]") if unit in _NUMPY_UNITS else None


def parse_time(text: str) -> tuple[float, bool] | None:
    """Return the seconds of a time of day or duration, and whether it may also be minutes:seconds; None if neither."""
    if match := _CLOCK_PATTERN.fullmatch(text):
        hours, fraction = int(match["hours"]), float((match["fraction"] or "0").replace(",", "."))
        if match["half"]:
            hours = hours % 12 + 12 * (match["half"] in "pP")
        seconds = 3600 * hours + 60 * int(match["minutes"]) + int(match["seconds"] or 0)
        if match["fraction"] and not match["seconds"]:  # Only seconds have a fraction.
            seconds //= 60
        if zone := match["zone"]:
            zone_seconds = 3600 * int(zone) + 60 * int(zone[0] + (match["zone_minutes"] or "0"))
            seconds = (seconds - zone_seconds) % SECONDS_PER_DAY
        is_short = ":" in text and not any(match[part] for part in ("days", "seconds", "fraction", "half"))
        sign = -1 if match["minus"] else 1
        return int(match["days"] or 0) * SECONDS_PER_DAY + (seconds + fraction) * sign, is_short
    if _DURATION_PATTERN.fullmatch(text):
        parts = re.findall(_DURATION_PART, text.lower())
        return sum(float(count) * SECONDS_PER_UNIT[unit] for count, unit in parts), False
    return None


def parse_date(text: str, formats: Sequence[str], day_first: bool | None) -> float | None:
    """Return the days since 1970, or None if `text` is not a date. A time without an offset is in UTC."""
    timestamp = next(filter(None, (_parse_with_format(text, date_format) for date_format in formats)), None)
    if not timestamp and len(text) >= len("1/2/2024"):
        with suppress(ValueError):
            timestamp = _parse_common_date(text, None if formats else day_first)
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp() / SECONDS_PER_DAY if timestamp else None


def _parse_with_format(text: str, date_format: str) -> datetime | None:
    with suppress(ValueError, re.error):
        return datetime.strptime(text, date_format)
    return None


def _parse_common_date(text: str, day_first: bool | None) -> datetime | None:
    patterns = _UNAMBIGUOUS_DATE_PATTERNS if day_first is None else [*_UNAMBIGUOUS_DATE_PATTERNS, YEAR_LAST_PATTERN]
    if not (match := next(filter(None, (pattern.fullmatch(text) for pattern in patterns)), None)):
        return None
    day, month, time = match["day"], match["month"], match["time"] or "00"
    if match.re is YEAR_LAST_PATTERN and not day_first:
        day, month = month, day
    if not month.isdigit():
        month = MONTHS.index(month[:3].lower()) + 1
    if time.upper().endswith(("AM", "PM")):
        clock = ("%I%p", "%I:%M%p", "%I:%M:%S%p")[min(time.count(":"), 2)]
        time = f"{datetime.strptime(time.replace(' ', ''), clock):%T}"
    time = re.sub("^(?=[0-9]:)", "0", time).replace(" UTC", "Z").replace(" GMT", "Z")
    return datetime.fromisoformat(f"{match['year']}-{month:0>2}-{day:0>2}T{time}")


def detect_day_first(cells: Iterable[str]) -> bool | None:
    """Return whether dates such as 22/02/2024 have the day first, or None if they show neither order or both."""
    dates = [match for cell in cells if (match := YEAR_LAST_PATTERN.fullmatch(cell.strip()))]
    first, second = (any(int(date[part]) > 12 for date in dates) for part in ("day", "month"))
    return first if first != second else None


def select_date_formats(formats: Sequence[str], texts: Sequence[str]) -> list[str]:
    """Return the formats that parse the most `texts`, or [] if none parses any."""
    counts = [sum(bool(_parse_with_format(text, date_format)) for text in texts) for date_format in formats]
    return [date_format for date_format, count in zip(formats, counts) if count == max(counts) > 0]


def suggest_date_formats(example: str, others: Sequence[str]) -> list[str]:
    """Return up to two strptime formats that parse `example` and the most `others`."""
    orders = "dmY", "mdY", "dmy", "mdy", "dby", "dBy", "ymd", "Ymd"
    clocks = "%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%H.%M", "%I:%M %p", "%I:%M:%S %p", "%I:%M%p"
    times = ["", *(gap + clock for gap in (" ", ", ", "T") for clock in clocks)]
    # strptime compiles each format to a regular expression, so first exclude those with the wrong separators.
    times = [time for time in times if time.count(":") == example.count(":")]
    marks = [mark for mark in "/.- " if mark in example]
    zone = "".join(re.findall(" [A-Z]{3,4}$", example))  # strptime knows few zone names, so match it literally.
    formats = [mark.join(f"%{c}" for c in order) + time + zone for order, mark, time in product(orders, marks, times)]
    return select_date_formats(select_date_formats([*formats, "%H.%M.%S"], [example]), [example, *others])[:2]


def parse_compact_dates(numbers: Doubles) -> Doubles:
    """Return the days since 1970 of dates such as 202402, 20240222 and 202402221530; NaN for other numbers."""
    is_integral = (numbers > 0) & (numbers < 1e14) & (numbers == np.rint(numbers))
    digits = np.where(is_integral, numbers, 0).astype(np.int64)
    digits = np.where(digits < 10**6, 100 * digits + 1, digits)  # A month starts on its first day.
    padding = 100 ** (3 - np.searchsorted([10**8, 10**10, 10**12], digits, "right"))  # Pads to 14 digits.
    date, clock = np.divmod(digits * padding, 10**6)
    (year, month, day), (hour, minute, second) = ((n // 10000, n // 100 % 100, n % 100) for n in (date, clock))
    months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1).astype("m8[D]")
    is_plausible = (year >= 1900) & (year < 2200) | (date == 9999_12_31)  # Databases' sentinel for "never".
    is_date = is_plausible & (month >= 1) & (month <= 12) & (days.astype("M8[M]") == months)
    is_time = (hour < 24) & (minute < 60) & (second < 60)
    seconds = days.astype(np.int64) * SECONDS_PER_DAY + 3600 * hour + 60 * minute + second
    return np.where(is_date & is_time, seconds / SECONDS_PER_DAY, np.nan)


def are_compact_periods(numbers: Doubles) -> bool:
    """Return whether all integers may be a year and a week, as in 202152, or a year and a quarter, as in 20214."""
    base, max_period = (100, 53) if numbers[0] > 1e5 else (10, 4)
    years, periods = np.divmod(numbers, base)
    return bool(((years >= 1900) & (years < 2200) & (periods >= 1) & (periods <= max_period)).all())


def compute_cycle_feature(name: str, seconds: Doubles) -> Doubles:
    """Return the hour, weekday (Monday is 0) or day of the year, as `name` selects, for `seconds` since 1970."""
    days = np.floor(seconds / SECONDS_PER_DAY)
    if name == HOUR:
        return seconds % SECONDS_PER_DAY / 3600
    if name == WEEKDAY:
        return (days + 3) % 7  # 1970 began on a Thursday.
    dates = np.clip(np.nan_to_num(days), -1e9, 1e9).astype(np.int64).astype("M8[D]")
    return days - dates.astype("M8[Y]").astype("M8[D]").astype(np.int64) + 1


def are_month_starts(days: Doubles) -> bool:
    """Return whether all `days` since 1970 are the first of a month."""
    parts = (np.clip(part, -1e9, 1e9) for part in (days[:64], days))  # The first 64 usually give an early exit.
    return all(
        (part == part.astype(np.int64).astype("M8[D]").astype("M8[M]").astype("M8[D]").view(np.int64)).all()
        for part in parts
    )


def has_time_zone(text: str) -> bool | None:
    """Return whether the time of day in `text` has a time zone, or None if there is no time of day."""
    return bool(re.search(ZONED_CLOCK_PATTERN, text)) if ":" in text else None

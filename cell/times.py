"""Times as people write and read them."""

import re
from datetime import UTC, date, datetime, timedelta

from .errors import CellError
from .records import MAX_TIME_NS

When = str | date | datetime | None


def time_range_ns(since: When, until: When) -> tuple[int, int]:
    """Times are local unless they say otherwise, and a day named as `until` is included."""
    since_ns = 0 if since is None else parse_time(since)
    until_ns = MAX_TIME_NS if until is None else parse_time(until, is_end=True)
    if since_ns > until_ns:
        raise CellError(f"The range starts at {since}, which is after its end, {until}.")
    return since_ns, until_ns


def local_time(time_ns: int) -> str:
    return f"{datetime.fromtimestamp(time_ns // 10**9):%Y-%m-%d %H:%M:%S}"


def parse_time(when: str | date | datetime, is_end: bool = False) -> int:
    text = str(when).strip()
    try:
        if ago := re.fullmatch(r"(\d+(?:\.\d+)?) ?([mhdw])", text.lower()):
            unit = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}[ago[2]]
            moment = datetime.now(UTC) - timedelta(**{unit: float(ago[1])})
        else:
            moment = datetime.fromisoformat(text)
            if is_end and len(text) <= len("2027-01-02"):
                moment += timedelta(days=1, microseconds=-1)
        return min(max(round(moment.timestamp() * 10**6) * 1000, 0), MAX_TIME_NS)
    except (ValueError, OverflowError):
        raise CellError(
            f"{text[:60]!r} is not a time. Write 2027-01-02, '2027-01-02 14:30', or a while ago: 90m, 8h, 7d, 2w."
        ) from None

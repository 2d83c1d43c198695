"""Dates and times as people write them, read as days since 1970."""

import re
from collections.abc import Sequence

import polars as pl

from vega.datasets.tables.cells import Cells, for_each_value, is_most
from vega.errors import SettingError

SERIAL_OF_1970 = 25_569  # a spreadsheet counts its days from the end of 1899
# The parts of a date, each with its middle and its usual distance from that.
PARTS = {"weekday": (3, 2), "day": (16, 8), "month": (6.5, 4), "hour": (12, 8)}
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"^\d{4}[-./]\d\d?[-./]\d\d?([ T]\d\d?:\d\d.*)?$"
    rf"|^(\d\d?[-./]\d\d?[-./]|\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )(\d\d|\d{{4}})( \d\d?:\d\d.*)?$"
)
_UNAMBIGUOUS = [
    *(f"%Y{mark}%m{mark}%d" for mark in "-/."),
    *(form + year for form in ("%d %B ", "%d-%B-", "%B %d, ", "%B %d ") for year in ("%Y", "%y")),
]
_ORDERS = ("%d/%m/%Y", "%m/%d/%Y", "%y/%m/%d")
_TIMES = [
    *(gap + time + zone for zone in ("", "%#z") for gap in " T" for time in ("%H:%M:%S%.f", "%H:%M")),
    *(" %I:%M %p", " %I:%M:%S %p", " %H:%M:%S%.f %#z", " %H:%M:%S%.f UTC"),
]
_DOUBTFUL_YEARS = (2040, 2069)  # a year of two digits is put here, and more likely means a century before
_SAMPLED = 50
_BY_KEYS = "give the dates' form, as in `date_format: '%d/%m/%Y'`, or list the column under `ignore`"


def are_dates(cells: Cells, date_format: str | None) -> bool:
    """Tell from its first cells whether a column holds dates."""
    if cells.raw.dtype != pl.String:
        return cells.raw.dtype in (pl.Date, pl.Datetime)
    if cells.is_plain:
        return fits_format(cells, date_format)
    first = cells.text.drop_nulls().head(_SAMPLED)
    return fits_format(cells, date_format) or is_most(int(first.str.contains(_DATE).sum()), len(first))


def fits_format(cells: Cells, date_format: str | None) -> bool:
    """Tell whether a column's first cells are written in this format."""
    if not date_format:
        return False
    first = cells.text.drop_nulls().head(_SAMPLED)
    return is_most(_in_format(first, date_format).count(), len(first))


def read_days(cells: Cells, date_format: str | None) -> tuple[pl.Series, str | None]:
    """Return a column's dates as days since 1970, and the format that fixes the order of day and month, if needed.

    Without `date_format`, that order is the only one under which every cell is a date.
    """
    if cells.raw.dtype in (pl.Date, pl.Datetime):
        return _as_days(cells.raw), date_format
    text = cells.text
    dates = _read(text, [*_alike(date_format), *_UNAMBIGUOUS])
    if not date_format and dates.count() < text.count():
        readings = {order: _read(text, [*_alike(order), *_UNAMBIGUOUS]) for order in _ORDERS}
        order = max(readings, key=lambda order: readings[order].count())
        dates = readings[order]
        rivals = [other for other in readings.values() if other is not dates and other.count() == text.count()]
        for rival in rivals:
            cells.refuse(rival != dates, "may begin with the day or the month; write it as 2024-01-31", _BY_KEYS)
        date_format = None if rivals else order
    unread = dates.is_null() & text.is_not_null()
    cells.refuse(unread, "is not a date like the others; write it as 2024-01-31", _BY_KEYS)
    if "%y" not in (date_format or "") and (doubtful := dates.dt.year().is_between(*_DOUBTFUL_YEARS)).any():
        reason = "does not say its century; write the year in full"
        cells.refuse(doubtful & ~text.str.contains(r"\d{4}"), reason, "write %y in `date_format` for 1970 to 2069")
    return _as_days(dates), date_format


def date_part(days: pl.Series, part: str) -> pl.Series:
    """Return one of the `PARTS` of each date: the weekday from 0 for Monday, the day, the month, or the hour."""
    if part == "hour":
        return (days * 86_400_000).round() % 86_400_000 / 3_600_000
    dates = days.floor().cast(pl.Int32).cast(pl.Date).dt
    return {"weekday": dates.weekday() - 1, "day": dates.day(), "month": dates.month()}[part].cast(pl.Float64)


def _as_days(dates: pl.Series) -> pl.Series:
    return dates.cast(pl.Datetime("ms")).cast(pl.Int64) / 86_400_000


def _alike(date_format: str | None) -> list[str]:
    """Return a date format and its variants, which differ in the separator or the length of the year."""
    if not date_format:
        return []
    if not (parts := re.match(r"(%[dmy])[-./](%[dm])[-./](%[dYy])", date_format)):
        return [date_format]
    first, second, last = parts.groups()
    endings = ["%d"] if last == "%d" else ["%Y", "%y"]
    return [date_format, *(mark.join([first, second, ending]) for ending in endings for mark in "/.-")]


def _read(text: pl.Series, formats: Sequence[str]) -> pl.Series:
    """Read each cell by a format that fits it, with or without a time. Reading stops at a cell that none fits."""

    def read_values(values: pl.Series) -> pl.Series:
        values = values.str.replace(r"(?i)\b(sep)t\b", "${1}")
        dates = _in_format(values.clear(len(values)), "%Y-%m-%d")
        while dates.has_nulls():
            cell = values.filter(dates.is_null()).head(1)
            times = ["", *_TIMES] if ":" in cell.item() else [""]
            with_times = (form + time for form in formats for time in (times if "%M" not in form else [""]))
            if not (fitting := next((form for form in with_times if _in_format(cell, form).count()), None)):
                break
            dates = dates.fill_null(_in_format(values, fitting))
        return dates

    return for_each_value(text, read_values)


def _in_format(text: pl.Series, date_format: str) -> pl.Series:
    try:
        dates = text.str.to_datetime(date_format, time_unit="us", time_zone="UTC", strict=False, cache=False)
    except pl.exceptions.PolarsError as error:
        raise SettingError("date_format", f"'{date_format}' cannot be used: {error}") from error
    return pl.select(pl.when(dates.dt.year() >= 1000).then(dates)).to_series()  # %Y also takes a year of two digits

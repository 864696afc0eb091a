"""Reading a column's cells as moments, in seconds since 1970. Day and month are never guessed."""

import numpy as np
import polars as pl

from runner.data.tables.cells import Missing, is_missing
from runner.data.tables.sheet import Sheet, first
from runner.errors import ConfigError

ORDERS = ("day_first", "month_first")
PLAIN = "plain"  # the order of dates that leave no doubt, such as 2024-01-02 and 2 Jan 2024
DAY = 86400
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_OPEN = r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
_DATE = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|(?:19|20)\d\d-(?:0\d|1[012])|{_OPEN}"
    rf"|\d\d?[- ]{_MONTH}[- ](?:\d\d)?\d\d|{_MONTH} \d\d?,? \d{{4}}"
)
_TIME = r"(?<h>[01]?\d|2[0-4]):(?<m>[0-5]\d)(?::(?<s>\d\d(?:\.\d+)?))? ?(?<half>[ap]m)?"
_MOMENT = rf"(?i)^(?<day>{_DATE})(?:[T ,]+{_TIME} ?(?:Z|UTC|(?<zh>[+-]\d\d):?(?<zm>\d\d)?)?)?$"
_DOTTED_TIME = r"^(?:[01]?\d|2[0-4])[-.][0-5]\d[-.][0-5]\d$"
_USUAL = {10: "%Y-%m-%d", 19: "%Y-%m-%d %H:%M:%S"}  # By their length. These are read far faster.


def is_dates(cells: pl.Series, missing: Missing = ()) -> bool:
    """Whether a column is meant as dates. One that mostly is counts too, so that a typo is reported."""
    if cells.dtype != pl.String:
        return False
    cells = cells.filter(cells != "")
    some = cells.gather_every(len(cells) // 1000 + 1)
    some = some.filter(~is_missing(some, missing))
    return 2 * some.str.contains(_MOMENT).sum() > len(some) and not _are_times(some)


def _are_times(cells: pl.Series) -> bool:
    """Whether cells such as 18.00.00 are times of day: they could all be, and too many for typos cannot be dates."""
    times = cells.filter(cells.str.contains(_DOTTED_TIME))
    if len(times) < 0.95 * len(cells):
        return False
    parts = times.str.extract_groups(_MOMENT).struct.unnest()
    return all(_seconds(parts, order).null_count() > len(cells) / 10 for order in ORDERS)


def read_dates(sheet: Sheet, name: str, order: str | None, missing: Missing = ()) -> tuple[np.ndarray, str]:
    """The seconds, with NaN for missing cells, and the order of day and month: the given one, or as the cells show."""
    cells = sheet.text(name)
    absent = is_missing(cells, missing)
    if usual := _USUAL.get(len(cells[0])):
        moments = cells.str.to_datetime(usual, time_unit="ms", strict=False)
        if (absent | (moments.is_not_null() & cells.str.contains(r"^\d{4}"))).all():
            return (moments.dt.epoch("ms") // 1000).cast(pl.Float64).set(absent, None).to_numpy(), PLAIN
    parts = cells.set(absent, None).str.extract_groups(_MOMENT).struct.unnest()
    is_open = parts["day"].str.contains(f"^(?:{_OPEN})$").any()
    read = {
        each: _seconds(parts, each) for each in ([PLAIN] if not is_open else [order] if order in ORDERS else ORDERS)
    }
    best = min(read, key=lambda each: read[each].null_count())
    if (index := first(~absent & read[best].is_null())) is not None:
        how = "" if best == PLAIN else f" with the {best.replace('_', ' ')}"
        raise ConfigError(
            f'{sheet.where(index, name)}: "{cells[index]}" is not a date{how}. Write it like 2024-01-31 or '
            "2024-01-31 14:30, or list it in data.missing. A new run can have the column in data.categorical or "
            "data.drop."
        )
    if len(read) > 1 and len({seconds.null_count() for seconds in read.values()}) == 1:
        if (index := first(read["day_first"] != read["month_first"])) is not None:
            raise ConfigError(
                f'{sheet.where(index, name)}: in "{cells[index]}", is the day or the month first? '
                "Set data.dates=day_first or data.dates=month_first."
            )
        return read[best].to_numpy(), PLAIN  # 01/01/2024 shows no order.
    return read[best].to_numpy(), best


def periods(seconds: np.ndarray) -> list[int]:
    """Which cycles (day, week, year) to encode: those that the dates span twice, with several dates in each."""
    steps = np.diff(np.sort(seconds))
    steps = steps[steps > 0]
    cycles = (DAY, 7 * DAY, 31556952)
    return [cycle for cycle in cycles if len(steps) and steps.sum() >= 2 * cycle and steps.min() <= cycle / 2]


def _seconds(parts: pl.DataFrame, order: str) -> pl.Series:
    day = pl.col("day").str.replace_all(r"[-/., ]+", "-")
    lead = "%m-%d" if order == "month_first" else "%d-%m"
    forms = {
        r"^\d{4}-\d+-": (day, "%Y-%m-%d"),
        r"^\d{4}-\d+$": (day + "-1", "%Y-%m-%d"),
        r"^\d\d?-\d+-\d{4}$": (day, f"{lead}-%Y"),
        r"^\d\d?-\d+-\d\d$": (day, f"{lead}-%y"),
        r"^\d+-\D+-\d{4}$": (day, "%d-%B-%Y"),
        r"^\d+-\D+-\d\d$": (day, "%d-%B-%y"),
        r"^\D": (day, "%B-%d-%Y"),
    }
    date = pl.coalesce(
        pl.when(day.str.contains(shape)).then(text).str.to_date(form, strict=False)
        for shape, (text, form) in forms.items()
    )
    h, m, s, zh, zm = (pl.col(name).cast(pl.Float64, strict=False).fill_null(0) for name in ("h", "m", "s", "zh", "zm"))
    half = pl.col("half").str.to_lowercase()
    hours = pl.when(half.is_null()).then(h).otherwise(h % 12 + 12 * (half == "pm").cast(pl.Int8))
    zone = zh * 3600 + pl.when(pl.col("zh").str.starts_with("-")).then(-zm).otherwise(zm) * 60
    return parts.lazy().select(date.cast(pl.Float64) * DAY + hours * 3600 + m * 60 + s - zone).collect().to_series()

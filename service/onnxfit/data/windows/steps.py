"""Tells a series' regular steps from its gaps. Months of any length, weekends and changes of the clock are regular."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxfit.data.lazy import Array
from onnxfit.data.windows.times import DAY, HOUR, Times

_STEPS_SAMPLED = 2**16
_LONGEST_REGULAR = 1.5  # of the usual step, which allows for a logger's jitter and for months
_SHORT, _MOST_SHORT = 0.6, 0.05  # times are irregular if more than this share of their steps is so much shorter
_GAP_IF_IRREGULAR = 20  # times the median step
_MOST_DAYS_CLOSED, _RARELY_OPEN = 2, 0.05
# One for each common rule of daylight saving. In local time, all of North America follows New York's.
_ZONES = ("Europe/Berlin", "America/New_York", "Europe/London", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland")
_SUNDAY = 6


@dataclass(frozen=True)
class Steps:
    """The steps from each row to the next, for rows that are sorted by their series and their time."""

    times: Times
    sizes: Array  # NaN where a series ends
    usual: float
    are_regular: bool

    @classmethod
    def of(cls, times: Times, series: Array) -> "Steps":
        sizes = np.diff(times.values)
        sizes[series[1:] != series[:-1]] = np.nan
        # Random places, since even ones could all fall on the same weekday or hour.
        sample = sizes
        if len(sizes) > _STEPS_SAMPLED:
            sample = sizes[np.random.default_rng(0).integers(len(sizes), size=_STEPS_SAMPLED)]
        sample = sample[sample > 0]
        if not len(sample):
            return cls(times, sizes, 1.0, are_regular=True)
        usual = float(np.quantile(sample, 0.25, method="lower"))  # it holds even if most steps are gaps
        if np.mean(sample < _SHORT * usual) > _MOST_SHORT:
            return cls(times, sizes, float(np.median(sample)), are_regular=False)
        return cls(times, sizes, usual, are_regular=True)

    def repeats(self) -> Array:
        """The places of the rows that have the same time as the next."""
        return np.flatnonzero(self.sizes == 0)

    def gaps(self, most_absent: int = 0) -> Array:
        """The places of the rows after which more than so many steps are absent."""
        longest = self.usual * (most_absent + (_LONGEST_REGULAR if self.are_regular else _GAP_IF_IRREGULAR))
        places = np.flatnonzero(self.sizes > longest)
        if len(places) and self.times.are_dates and self.usual < _LONGEST_REGULAR * DAY:
            return places[self.sizes[places] - DAY * self._days_closed(places) > longest]
        return places

    def may_follow_a_local_clock(self) -> bool:
        """Whether an hour is absent or repeated on some Sunday night, which is when clocks change."""
        if not self.times.are_dates or self.usual > HOUR:
            return False
        odd = self.times.values[np.flatnonzero((self.sizes == 0) | (self.sizes == self.usual + HOUR))]
        return bool(((_weekdays(odd // DAY) == _SUNDAY) & (odd % DAY < 4 * HOUR)).any())

    def _days_closed(self, places: Array) -> Array | int:
        """Count the days between each of these rows and the next that fall on a weekend which the table leaves out."""
        seconds = self.times.values
        # Local midnights move by an hour in UTC, so daily rows are put at noon.
        shift = DAY / 2 - seconds[0] % DAY if self.usual > DAY / 2 else 0
        sample = seconds[np.random.default_rng(0).integers(len(seconds), size=_STEPS_SAMPLED)]
        counts = np.bincount(_weekdays((sample + shift) // DAY), minlength=7)
        is_closed = counts < _RARELY_OPEN * counts.max()
        if not 0 < is_closed.sum() <= _MOST_DAYS_CLOSED:
            return 0
        before, after = (((seconds[each] + shift) // DAY).astype("datetime64[D]") for each in (places, places + 1))
        return np.busday_count(before + 1, after, weekmask=is_closed).clip(0)


def in_each_zone(steps: Steps) -> Iterator[Times]:
    """Convert local times to UTC, for each zone whose clocks could have shown them all.

    Of two rows with the same time in the hour that repeats, the first is taken for the earlier.
    """
    local = pa.array((steps.times.values * 1e6).round().astype(np.int64), pa.timestamp("us"))
    is_second = np.r_[False, steps.sizes == 0]
    for zone in _ZONES:
        try:
            earlier, later = (pc.assume_timezone(local, zone, ambiguous=which) for which in ("earliest", "latest"))
        except pa.ArrowInvalid:  # a row is at a time that this zone skipped
            continue
        chosen = pc.if_else(is_second, later, earlier)
        yield Times(chosen.cast(pa.int64()).to_numpy() / 1e6, are_dates=True)


def _weekdays(days: Array) -> Array:
    """Number days since 1970 from Monday, as 0."""
    return (days.astype(np.int64) + 3) % 7

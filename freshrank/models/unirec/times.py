"""The two views of time: the intervals between clicks, and their places in the calendar."""

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.kernels.columns import Array, distinct_and_places
from freshrank.models.nn.tensors import rows_of
from freshrank.models.unirec.inputs import Sequences

GAP_BINS = 32
FIELDS = ("year", "month", "day", "weekday", "day of year", "week", "hour")
_FIELD_SPAN = 512  # above any field's value
MOST_CODES = _FIELD_SPAN + 12 + 31 + 7 + 366 + 53 + 24  # the values of all the fields
_UNITS, _HARMONICS = 16, 3


def gap_bins(times_s: Array, present: Array) -> Array:
    """Each click's time since the one before, a bin for each doubling; 0 where there is none."""
    gaps = np.rint(times_s[:, :-1] - times_s[:, 1:]).clip(min=0)
    bins = np.zeros(times_s.shape, np.int64)
    bins[:, :-1] = np.where(present[:, 1:], np.minimum(1 + np.log2(1 + gaps), GAP_BINS - 1), 0)
    return bins


def calendar_fields(hours: Array) -> Array:
    """A row of FIELDS for each hour since the epoch: in UTC, from 0, the year from 2000."""
    day = (hours // 24).astype("datetime64[D]")
    month, year = day.astype("datetime64[M]"), day.astype("datetime64[Y]")
    of_year = (day - year).astype(np.int64)
    return np.column_stack(
        [
            (year.astype(np.int64) - 30) % _FIELD_SPAN,
            month.astype(np.int64) % 12,
            (day - month).astype(np.int64),
            (hours // 24 + 3) % 7,
            of_year,
            of_year // 7,
            hours % 24,
        ]
    )


def dated_hours(sequences: Sequences) -> tuple[Array, Array]:
    """Which clicks are seen by the calendar, and their hours since the epoch."""
    dated = sequences.present & sequences.by_calendar[:, None]
    return dated, np.rint(sequences.times_s[dated]).astype(np.int64) // 3600


def calendar_codes(hours: Array) -> tuple[Array, Array]:
    """The distinct pairs of a field and a value, and for each hour the places of its FIELDS."""
    codes = calendar_fields(hours) + _FIELD_SPAN * np.arange(len(FIELDS))
    distinct, places = distinct_and_places(codes.ravel())
    return distinct, places.reshape(codes.shape)


def time_rows(sequences: Sequences) -> tuple[Array, Array]:
    """Each click's row in the table of `TimeViews`, and the distinct hours that it must hold."""
    rows = gap_bins(sequences.times_s, sequences.present)
    dated, hours = dated_hours(sequences)
    distinct, places = distinct_and_places(hours)
    rows[dated] = GAP_BINS + places
    return rows, distinct


def harmonics(values: Array) -> Array:
    """kx, along a new last axis."""
    return (values[..., None] * np.arange(1, _HARMONICS + 1)).astype(np.float32)


class Calendar(nn.Module):
    """Each field gives b + Σ_k a_k·sin(kx/10^ρ) + a′_k·cos(kx/10^ρ); a linear layer joins them."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.rho = nn.Parameter(torch.linspace(0, 8, _UNITS).repeat(len(FIELDS), 1))
        self.amplitudes = nn.Parameter(0.3 * torch.randn(len(FIELDS), 2 * _HARMONICS, _UNITS))
        self.bias = nn.Parameter(torch.zeros(len(FIELDS), _UNITS))
        self.join = nn.Parameter(0.01 * torch.randn(len(FIELDS) * _UNITS, size))

    def forward(self, codes: Tensor, hours: Tensor) -> Tensor:
        """From `calendar_codes`: many hours share each value, whose waves are computed once."""
        field, multiples = codes // _FIELD_SPAN, torch.arange(_HARMONICS, device=codes.device) + 1
        kx = (codes % _FIELD_SPAN)[:, None] * multiples
        angles = kx[:, :, None] * rows_of(10**-self.rho, field)[:, None]
        waves = torch.cat([angles.sin(), angles.cos()], 1) * rows_of(self.amplitudes, field)
        values = waves.sum(1) + rows_of(self.bias, field)
        return rows_of(values, hours).flatten(1) @ self.join


class TimeViews(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.gaps = nn.Parameter(0.02 * torch.randn(GAP_BINS - 1, size))
        self.calendar = Calendar(size)

    def forward(self, codes: Tensor, hours: Tensor) -> Tensor:
        """A table of zeros, then a vector for each bin of gaps, then one for each hour."""
        gaps = nn.functional.pad(self.gaps, (0, 0, 1, 0))
        return torch.cat([gaps, self.calendar(codes, hours)]) if len(hours) else gaps

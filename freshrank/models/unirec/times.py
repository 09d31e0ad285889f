"""The two views of time: the intervals between clicks, and their dates."""

from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.kernels.columns import Array
from freshrank.kernels.key_index import numbered
from freshrank.models.nn.tensors import Column, rows_of
from freshrank.models.unirec.inputs import Sequences

GAP_BINS = 32
FIELDS = ("year", "month", "day", "weekday", "day of year", "week", "hour")
_FIELD_SPAN = 512  # above any field's value
MOST_CODES = _FIELD_SPAN + 12 + 31 + 7 + 366 + 53 + 24  # the values of all the fields
HARMONICS = 3
_UNITS = 16


class Dates(NamedTuple, Generic[Column]):
    """Some hours, by their codes: the distinct pairs of one of FIELDS and a value x."""

    fields: Column  # [codes]
    multiples: Column  # [codes, HARMONICS, 1] float32: x, 2x, ...
    hours: Column  # [hours, len(FIELDS)] codes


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


def dates_of(hours: Array) -> Dates[Array]:
    """Many hours share each code, whose waves are then computed once."""
    if not len(hours):  # which spares a lone uniform user some thirty calls
        return Dates(hours, np.zeros((0, HARMONICS, 1), np.float32), hours.reshape(0, len(FIELDS)))
    codes = calendar_fields(hours) + _FIELD_SPAN * np.arange(len(FIELDS))
    numbers, firsts = numbered(codes.ravel())
    fields, values = np.divmod(codes.take(firsts), _FIELD_SPAN)
    multiples = values[:, None, None] * np.arange(1, HARMONICS + 1)[:, None]
    return Dates(fields, multiples.astype(np.float32), numbers.reshape(codes.shape))


def time_rows(sequences: Sequences) -> tuple[Array, Array]:
    """Each click's row in the table of `TimeViews`, and the distinct hours that it must hold."""
    rows = gap_bins(sequences.times_s, sequences.present)
    dated = sequences.present & sequences.by_calendar[:, None]
    hours = np.rint(sequences.times_s[dated]).astype(np.int64) // 3600
    numbers, firsts = numbered(hours)
    rows[dated] = GAP_BINS + numbers
    return rows, hours[firsts]


class Calendar(nn.Module):
    """The embedding of a date.

    Each field gives b + Σ_k a_k·sin(kx/10^ρ) + a′_k·cos(kx/10^ρ), and a linear layer joins them.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.rho = nn.Parameter(torch.linspace(0, 8, _UNITS).repeat(len(FIELDS), 1))
        self.amplitudes = nn.Parameter(0.3 * torch.randn(len(FIELDS), 2 * HARMONICS, _UNITS))
        self.bias = nn.Parameter(torch.zeros(len(FIELDS), _UNITS))
        self.join = nn.Parameter(0.01 * torch.randn(len(FIELDS) * _UNITS, size))

    def forward(self, dates: Dates[Tensor]) -> Tensor:
        """[hours, size]."""
        fields, multiples, hours = dates
        angles = multiples * (10**-self.rho).index_select(0, fields)[:, None]
        waves = torch.cat([angles.sin(), angles.cos()], 1) * self.amplitudes.index_select(0, fields)
        values = waves.sum(1) + self.bias.index_select(0, fields)
        return rows_of(values, hours).flatten(1).mm(self.join)


class TimeViews(nn.Module):
    """The embeddings of time, by the gap before a click or by its date."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.gaps = nn.Parameter(0.02 * torch.randn(GAP_BINS - 1, size))
        self.calendar = Calendar(size)

    def forward(self, dates: Dates[Tensor]) -> Tensor:
        """A table of zeros, then a vector for each bin of gaps, then one for each hour."""
        gaps = nn.functional.pad(self.gaps, (0, 0, 1, 0))
        return torch.cat([gaps, self.calendar(dates)]) if len(dates.hours) else gaps

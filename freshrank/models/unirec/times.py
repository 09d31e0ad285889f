"""The two views of time: the intervals between clicks, and their places in the calendar."""

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.columns import Array, distinct_and_places
from freshrank.models.unirec.inputs import Sequences
from freshrank.models.unirec.pooling import Lookup

GAP_BINS = 32
FIELDS = ("year", "month", "day", "weekday", "day of year", "week", "hour")
_FIELD_SPAN = 512  # above any field's value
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

    def forward(self, hours: Array) -> Tensor:
        device = self.rho.device
        # Many hours share each field's value, so the waves are computed once for each value.
        codes = calendar_fields(hours) + _FIELD_SPAN * np.arange(len(FIELDS))
        distinct, inverse = distinct_and_places(codes.ravel())
        field = torch.as_tensor(distinct // _FIELD_SPAN, device=device)
        kx = harmonics(distinct % _FIELD_SPAN)
        rates = (10**-self.rho).index_select(0, field)
        angles = torch.as_tensor(kx, device=device)[:, :, None] * rates[:, None]
        waves = torch.cat([angles.sin(), angles.cos()], 1) * self.amplitudes.index_select(0, field)
        values = waves.sum(1) + self.bias.index_select(0, field)
        values = values.index_select(0, torch.as_tensor(inverse, device=device))
        return values.view(len(hours), -1) @ self.join


class TimeViews(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.gaps = nn.Parameter(0.02 * torch.randn(GAP_BINS - 1, size))
        self.calendar = Calendar(size)

    def forward(self, sequences: Sequences) -> Lookup:
        """A vector for each click, in its row's view."""
        rows = gap_bins(sequences.times_s, sequences.present)
        table = nn.functional.pad(self.gaps, (0, 0, 1, 0))
        dated, hours = dated_hours(sequences)
        if len(hours):
            distinct, inverse = distinct_and_places(hours)
            rows[dated] = GAP_BINS + inverse
            table = torch.cat([table, self.calendar(distinct)])
        return Lookup(table, rows)

"""Where the marks of a line chart go, in SVG's coordinates. The page's template draws them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Point = tuple[float, float]
Curves = Mapping[str, Sequence[Point]]

_STEPS = 5  # about this many between an axis's ends
_LEAST_SPAN = 0.001


class Frame(NamedTuple):
    """The plot's edges within the picture; the rest is for the axes' text."""

    width: int = 440
    height: int = 310
    left: int = 66
    right: int = 406
    top: int = 22
    bottom: int = 260


FRAME = Frame()


@dataclass(frozen=True)
class Axis:
    """One axis of a chart: its ticks, and the pixels that it spans."""

    title: str
    values: list[float]  # of the ticks, from end to end
    decimals: int
    pixels: tuple[int, int]

    @staticmethod
    def covering(
        title: str, values: Sequence[float], pixels: tuple[int, int], least_step: float = 0
    ) -> "Axis":
        """Ticks at multiples of 1, 2 or 5 times a power of ten."""
        low, high = min(values, default=0), max(values, default=1)
        rough = max(max(high - low, _LEAST_SPAN) / _STEPS, least_step)
        power = 10 ** math.floor(math.log10(rough))
        step = min((power * n for n in (1, 2, 5, 10)), key=lambda s: abs(math.log(s / rough)))
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        decimals = max(-math.floor(math.log10(step)), 0)
        return Axis(title, [n * step for n in range(first, last + 1)], decimals, pixels)

    def pixel_of(self, value: float) -> float:
        share = (value - self.values[0]) / (self.values[-1] - self.values[0])
        return round(self.pixels[0] + share * (self.pixels[1] - self.pixels[0]), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(self.pixel_of(value), f"{value:,.{self.decimals}f}") for value in self.values]


class Guide(NamedTuple):
    """A straight line to read the curves against, with its text at the end."""

    text: str
    start: Point
    end: Point


class Chart(NamedTuple):
    """A line for each contender, in pixels."""

    title: str
    x: Axis
    y: Axis
    lines: dict[str, list[Point]]
    guide: Guide | None


def learning_chart(figure: str, curves: Curves, rows: int, frozen_at: int | None) -> Chart:
    heights = [y for curve in curves.values() for _, y in curve]
    unit, title = (1, "rows shown") if rows < 500_000 else (10**6, "millions of rows shown")
    curves = {name: [(at / unit, y) for at, y in curve] for name, curve in curves.items()}
    x = Axis.covering(title, [0, rows / unit], (FRAME.left, FRAME.right), least_step=1 / unit)
    y = Axis.covering(figure, heights, (FRAME.bottom, FRAME.top))
    guide = None
    if frozen_at is not None:
        at = x.pixel_of(frozen_at / unit)
        guide = Guide("frozen from here", (at, FRAME.bottom), (at, FRAME.top))
    return Chart(f"Along the log: {figure}", x, y, _in_pixels(curves, x, y), guide)


def calibration_chart(curves: Curves, *, is_numeric: bool = False) -> Chart:
    across = "mean predicted" if is_numeric else "mean predicted probability"
    values = [0, *(value for curve in curves.values() for point in curve for value in point)]
    x = Axis.covering(across, values, (FRAME.left, FRAME.right))
    y = Axis.covering(
        "observed mean" if is_numeric else "observed rate", values, (FRAME.bottom, FRAME.top)
    )
    guide = Guide("perfect", (FRAME.left, FRAME.bottom), (FRAME.right, FRAME.top))
    return Chart(
        "Calibration: each tenth of the predictions", x, y, _in_pixels(curves, x, y), guide
    )


def _in_pixels(curves: Curves, x: Axis, y: Axis) -> dict[str, list[Point]]:
    return {
        name: [(x.pixel_of(a), y.pixel_of(b)) for a, b in curve] for name, curve in curves.items()
    }

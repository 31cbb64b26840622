"""Plots as coordinates for inline SVG.

Marks lie in a square of `SPAN` units that the page stretches, and labels at percentages of it, so that text
keeps its size on any screen.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

SPAN = 1000
MOST_TICKS = 6


def short(value: float) -> str:
    """0.003, 20, 5k, 12M."""
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{letter}"
    return f"{value + 0:g}"


def as_percent(share: float) -> str:
    return f"{100 * share:g}%"


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    log: bool = False
    label: Callable[[float], str] = short

    @classmethod
    def around(cls, title: str, values: np.ndarray, log: bool = False, **details: Callable) -> "Axis":
        """One that holds `values`, and if it is linear, zero."""
        if log:
            return cls(title, float(values.min()) / 1.25, float(values.max()) * 1.25, True, **details)
        low, high = min(float(values.min()), 0), max(float(values.max()), 0)
        return cls(title, 1.05 * low, 1.05 * high if high > low else 1, False, **details)

    def place(self, values: np.ndarray | Sequence[float] | float) -> np.ndarray:
        """From 0 to 1. What lies outside goes to the edge."""
        scale: Callable = np.log if self.log else np.asarray
        inside = np.clip(values, self.low, self.high)
        return (scale(inside) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def ticks(self) -> list[tuple[float, str]]:
        """Round values, each as its percentage along the axis and its label."""
        values = _log_ticks(self.low, self.high) if self.log else _linear_ticks(self.low, self.high)
        return [(round(100 * float(self.place(value)), 2), self.label(value)) for value in values]


def _linear_ticks(low: float, high: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10((high - low) / MOST_TICKS))
    step = next(unit * size for size in (1, 2, 5, 10, 20) if (high - low) / (unit * size) < MOST_TICKS)
    return [step * index for index in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for factors in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        values = [value for d in decades for f in factors if low <= (value := f * 10.0**d) <= high]
        if len(values) <= MOST_TICKS + 1:
            break
    return values[:: math.ceil(len(values) / (MOST_TICKS + 1)) or 1]


@dataclass(frozen=True)
class Mark:
    shape: str  # dots, line, rule or band
    tone: str  # a CSS class
    path: str
    legend: str = ""


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    marks: Sequence[Mark] = ()

    def dots(self, x: np.ndarray, y: np.ndarray, tone: str, legend: str = "") -> "Plot":
        points = dict.fromkeys(self._points(x, y))
        return self._with(Mark("dots", tone, "".join(f"M{point}h0" for point in points), legend))

    def line(self, x: np.ndarray, y: np.ndarray, tone: str, legend: str = "") -> "Plot":
        return self._with(Mark("line", tone, f"M{' '.join(self._points(x, y))}h0", legend))

    def band(self, x: np.ndarray, low: np.ndarray, high: np.ndarray, tone: str, legend: str = "") -> "Plot":
        points = [*self._points(x, low), *self._points(x, high)[::-1]]
        return self._with(Mark("band", tone, f"M{' '.join(points)}z", legend))

    def rule(self, x: float | None = None, y: float | None = None, legend: str = "") -> "Plot":
        """A dashed line across the plot, at one `x` or at one `y`."""
        ends = [(axis.low, axis.high) if at is None else (at, at) for axis, at in ((self.x, x), (self.y, y))]
        return self._with(Mark("rule", "ink", f"M{' '.join(self._points(*np.array(ends)))}", legend))

    def _with(self, mark: Mark) -> "Plot":
        return Plot(self.x, self.y, [*self.marks, mark])

    def _points(self, x: np.ndarray, y: np.ndarray) -> list[str]:
        across, down = SPAN * self.x.place(x), SPAN * (1 - self.y.place(y))
        return [f"{a:.0f},{b:.0f}" for a, b in zip(across.tolist(), down.tolist(), strict=True)]

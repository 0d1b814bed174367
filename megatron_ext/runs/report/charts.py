"""Scale curves to the report's SVG coordinates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray

# The plot's edges in a 400 x 200 view. The left one moves to make room for long labels.
LEFT = 52
RIGHT = 382
TOP = 10
BOTTOM = 176
_CHARACTER_WIDTH = 7.7  # of a digit in the widest of the usual fonts
_MOST_POINTS = 400  # longer curves are averaged in runs of steps
_MOST_DOTS = 24  # a curve with more points is only a line
_FAR_APART = 100  # if one curve peaks this many times higher than another, the axis is logarithmic

# A style is a colour and a dash pattern, as classes of the page. On a run's page a colour has one meaning, and
# the other curves, such as each file's, take the remaining colours in turn.
_MEANINGS = {"": "c0", "training": "c0", "validation": "c1", "chosen": "c2", "rejected": "c3"}
_OTHER_COLOURS = (4, 5, 6, 7)
_RUN_COLOURS = (0, 1, 2, 4, 6, 5, 3, 7)  # the first ones are the easiest to tell apart
_DASHES = 4

Point = tuple[float, float]
Curve = NDArray[np.float64]  # [points, 2]: step and value


@dataclass(frozen=True)
class Line:
    points: list[Point]
    style: str

    @property
    def dots(self) -> list[Point]:
        return self.points if len(self.points) <= _MOST_DOTS else []


@dataclass(frozen=True)
class Chart:
    lines: dict[str, Line]  # by label
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    best: float | None  # where the best step is
    edges: tuple[int, int, int, int]  # left, right, top and bottom
    is_logarithmic: bool


def _style(number: int, colours: tuple[int, ...]) -> str:
    turn, place = divmod(number, len(colours))
    return f"c{colours[place]} d{turn % _DASHES}"


def run_style(number: int) -> str:
    """Return the style of a run in every chart of a comparison."""
    return _style(number, _RUN_COLOURS)


def _ticks(low: float, high: float, smallest_gap: float = 0.0) -> list[float]:
    """Return two to six round numbers that span [low, high]."""
    if high - low <= 1e-6 * abs(high):
        room = abs(high) / 10 or 1
        low = low - room if low else 0  # a count or a share that stays at 0 has no negative values
        high = high + room if high != 1 else 1
    power = 10 ** math.floor(math.log10((high - low) / 4))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 4)
    gap = max(gap, smallest_gap)
    return [gap * n for n in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def _label(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value):
            return f"{value / size:.8g}{suffix}"
    return np.format_float_positional(value, 8, fractional=False, trim="-")


def _labels(ticks: list[float]) -> list[str]:
    """Label one axis in one notation, with the digits that tell its ticks apart."""
    sizes = [abs(tick) for tick in ticks if tick]
    if 0.01 <= max(sizes) < 1e9 and min(sizes) >= 1e-3:
        return [_label(tick) for tick in ticks]
    return [
        np.format_float_scientific(float(f"{tick:.8g}"), trim="-", exp_digits=1).replace("+", "")
        if tick
        else "0"
        for tick in ticks
    ]


def _averaged(curve: Curve) -> Curve:
    starts = np.linspace(0, len(curve), min(len(curve), _MOST_POINTS) + 1).astype(int)
    return np.add.reduceat(curve, starts[:-1]) / np.diff(starts)[:, None]


def chart(
    curves: Mapping[str, Curve],
    best_step: int | None = None,
    styles: Mapping[str, str] = _MEANINGS,
    *,
    in_percent: bool = False,
) -> Chart:
    """Return the points and ticks that draw labelled curves in one plot, with a mark at `best_step`.

    With `in_percent`, the curves' steps are percentages of their runs.
    """
    drawn = {label: _averaged(curve) for label, curve in curves.items()}
    peaks = [points[:, 1].max() for points in drawn.values()]
    lowest = min(points[:, 1].min() for points in drawn.values())
    is_logarithmic = bool(lowest > 0 and max(peaks) > _FAR_APART * min(peaks))  # as when one run has diverged
    if is_logarithmic:
        drawn = {label: np.c_[points[:, 0], np.log10(points[:, 1])] for label, points in drawn.items()}
        ys = _ticks(math.log10(lowest), math.log10(max(peaks)), 1)
        y_labels = _labels([10.0**power for power in ys])
    else:
        ys = _ticks(lowest, max(peaks))
        y_labels = _labels(ys)
    left = max(LEFT, math.ceil(_CHARACTER_WIDTH * max(map(len, y_labels))) + 8)

    last_step = 100 if in_percent else max(1.0, *(curve[-1, 0] for curve in curves.values()))
    xs = [tick for tick in _ticks(0, last_step, 1) if tick <= last_step]
    x_labels = [f"{tick:g}%" for tick in xs] if in_percent else ["step 0", *map(_label, xs[1:])]

    def x(steps: NDArray[np.float64] | list[float]) -> list[float]:
        return np.interp(steps, (0, last_step), (left, RIGHT)).round(1).tolist()

    def y(values: NDArray[np.float64] | list[float]) -> list[float]:
        return np.interp(values, (ys[0], ys[-1]), (BOTTOM, TOP)).round(1).tolist()

    others = (_style(number, _OTHER_COLOURS) for number in count())
    lines = {
        label: Line(
            list(zip(x(points[:, 0]), y(points[:, 1]), strict=True)), styles.get(label) or next(others)
        )
        for label, points in drawn.items()
    }
    return Chart(
        lines,
        list(zip(x(xs), x_labels, strict=True)),
        list(zip(y(ys), y_labels, strict=True)),
        None if best_step is None or best_step > last_step else x([best_step])[0],
        (left, RIGHT, TOP, BOTTOM),
        is_logarithmic,
    )

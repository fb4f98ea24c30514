"""HTML and SVG elements, charts and tables.

Every string is escaped unless it is `Markup`. User-supplied text goes in HTML, where it can wrap, and never in SVG.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from sofia_py.evaluation.scores import format_to_resolution
from sofia_py.runtime.errors import escape_unprintable
from sofia_py.runtime.jit.array_types import Array

_WIDTH, _RIGHT_MARGIN, _TOP_MARGIN, _BOTTOM_MARGIN = 340, 14, 8, 22  # In pixels, sized for a phone.
_DIGIT_WIDTH = 7  # An upper bound, in pixels.
_MAX_POINTS = 2000


class Markup(str):
    """A string of HTML that is already escaped."""


def render_element(name: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    """Return an HTML or SVG element. In attribute names, "_" becomes "-", and a trailing one is dropped (`class_`)."""
    start_tag = name
    for key, value in attributes.items():
        start_tag += f' {key.rstrip("_").replace("_", "-")}="{escape(escape_unprintable(str(value)))}"'
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    content = "".join(part if isinstance(part, Markup) else escape(escape_unprintable(part)) for part in parts)
    return Markup(f"<{start_tag}>{content}</{name}>")


@dataclass(frozen=True)
class AxisScale:
    low: float
    high: float
    format_tick: Callable[[float], str] | None = None  # Returns a tick's label. The default is the number.
    tick_values: tuple[float, ...] = ()  # Overrides the ticks at round numbers.

    @staticmethod
    def from_values(*values: Array, format_tick: Callable[[float], str] | None = None) -> AxisScale:
        """Return a scale that covers all `values`, with a 3% margin."""
        low, high = min(float(array.min()) for array in values), max(float(array.max()) for array in values)
        margin = max(0.03 * (high - low), 1e-9 * abs(high)) if high > low else 0.03 * (abs(high) or 1)
        return AxisScale(low - margin, high + margin, format_tick)

    def normalise_values(self, values: Array | float) -> Array:
        """Return `values` mapped linearly, so that `low` is 0 and `high` is 1."""
        return (np.asarray(values, np.float64) - self.low) / (self.high - self.low)

    def compute_ticks(self, max_intervals: int = 5) -> list[tuple[float, str]]:
        """Return (value, label) for each tick, with enough digits to distinguish the labels."""
        span = self.high - self.low
        visible = [tick for tick in self.tick_values if self.low <= tick <= self.high]
        if self.format_tick and len(visible) > 1:
            return [(tick, self.format_tick(tick)) for tick in visible[:: math.ceil(len(visible) / 4)]]
        power = 10 ** math.floor(math.log10(span / max_intervals))
        step = next(factor * power for factor in (1, 2, 5, 10) if (max_intervals + 0.001) * factor * power >= span)
        digits = max(12, 2 + int(math.log10(max(-self.low, self.high) / step)))
        ticks = [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)]
        return [(tick, self.format_tick(tick) if self.format_tick else f"{tick:,.{digits}g}") for tick in ticks]


UNIT_SCALE = AxisScale(0, 1)


class Plot:
    """An SVG line or scatter plot. Each `add_` method returns the plot, and `style` holds CSS classes."""

    def __init__(self, x_scale: AxisScale, y_scale: AxisScale, height: int = 260) -> None:
        self.x_scale, self.y_scale, self.height = x_scale, y_scale, height
        self.left_margin = 10 + _DIGIT_WIDTH * max([3, *(len(text) for _, text in y_scale.compute_ticks())])
        self.width = _WIDTH - _RIGHT_MARGIN - self.left_margin
        self.elements: list[Markup] = []

    def add_line(self, x: Array, y: Array, style: str = "") -> Plot:
        points = " ".join(dict.fromkeys(self._format_points(x, y)))
        self.elements.append(render_element("polyline", points=points, class_=f"line {style}"))
        return self

    def add_points(self, x: Array, y: Array, style: str = "") -> Plot:
        stride = len(x) // _MAX_POINTS + 1
        path = "".join(f"M{point}h0" for point in self._format_points(x[::stride], y[::stride]))
        self.elements.append(render_element("path", d=path, class_=f"dots {style}"))
        return self

    def add_diagonal(self) -> Plot:
        ends = np.array([self.x_scale.low, self.x_scale.high])
        return self.add_line(ends, ends, "guide")

    def _format_points(self, x: Array, y: Array) -> list[str]:
        x = self.left_margin + self.x_scale.normalise_values(x) * self.width
        y = _TOP_MARGIN + (1 - self.y_scale.normalise_values(y)) * self.height
        return [f"{left:.1f},{top:.1f}" for left, top in zip(x.tolist(), y.tolist())]

    def render_figure(self, x_name: str, y_name: str) -> Markup:
        """Return the plot as a figure with grid lines, tick labels and axis titles."""
        parts, next_free_x = [], 0.0
        for tick, text in self.y_scale.compute_ticks():
            y = round(_TOP_MARGIN + float(1 - self.y_scale.normalise_values(tick)) * self.height, 1)
            parts.append(render_element("path", d=f"M{self.left_margin},{y}h{self.width}", class_="rule"))
            parts.append(render_element("text", text, x=self.left_margin - 6, y=y + 4, class_="end"))
        for tick, text in self.x_scale.compute_ticks():
            x = round(self.left_margin + float(self.x_scale.normalise_values(tick)) * self.width, 1)
            half_width = _DIGIT_WIDTH * len(text) / 2
            parts.append(render_element("path", d=f"M{x},{_TOP_MARGIN}v{self.height}", class_="rule"))
            if next_free_x <= x - half_width and x + half_width <= _WIDTH:
                parts.append(render_element("text", text, x=x, y=_TOP_MARGIN + self.height + 16))
                next_free_x = x + half_width + _DIGIT_WIDTH
        view_box = f"0 0 {_WIDTH} {_TOP_MARGIN + self.height + _BOTTOM_MARGIN}"
        label = f"{y_name} against {x_name}"
        svg = render_element("svg", parts, self.elements, viewBox=view_box, role="img", aria_label=label)
        y_title = render_element("p", isolate_text(y_name), class_="up")
        x_title = render_element("p", isolate_text(x_name), class_="across")
        return render_element("figure", y_title, svg, x_title)


def isolate_text(text: str) -> Markup:
    """Return `text` in a `bdi` element, so that right-to-left text cannot reorder its neighbours."""
    return render_element("bdi", text)


def render_legend(names: Sequence[str]) -> Markup:
    """Return a legend in which name i has the colour of CSS class `c<i>`."""
    keys = (render_element("span", isolate_text(name), " ", class_=f"key c{i}") for i, name in enumerate(names))
    return render_element("p", keys)


def render_table(
    headings: Sequence[str], rows: Sequence[tuple[str, Sequence[str]]], shades: Array | None = None
) -> Markup:
    """Return a table of (title, cells) `rows`. `shades` gives each cell's background intensity, from 0 to 1."""

    def render_cell(i: int, j: int, text: str) -> Markup:
        if shades is None:
            value, sign, error = text.partition("±")
            return render_element("td", value, render_element("span", sign + error, class_="error") if sign else "")
        shade = shades[i, j]
        return render_element("td", text, style=f"--shade:{shade:.2f}", class_="dark" if shade > 0.6 else "")

    head = render_element("tr", render_element("th"), (render_element("th", isolate_text(text)) for text in headings))
    body = []
    for i, (title, texts) in enumerate(rows):
        cells = [render_cell(i, j, text) for j, text in enumerate(texts)]
        body.append(render_element("tr", render_element("th", isolate_text(title)), cells))
    table = render_element("table", head, body, class_="grid" if shades is None else "grid shaded")
    return render_element("div", table, class_="scroll")


def render_bar_chart(names: Sequence[str], values: Array, axis: AxisScale, start: float = 0.0) -> Markup:
    """Return a horizontal bar chart in which each bar extends from `start` to its value."""

    def render_row(text: str, value: float) -> Markup:
        left, right = np.sort(axis.normalise_values(np.array([start, value])))
        style = f"margin-left:{left:.1%};width:{right - left:.1%}"
        bar = render_element("td", render_element("div", style=style, class_="less" if value < start else ""))
        label = render_element("td", format_to_resolution(value, axis.high - axis.low))
        return render_element("tr", render_element("th", isolate_text(text)), bar, label)

    return render_element("table", map(render_row, names, np.asarray(values).tolist()), class_="bars")


def render_key_value_table(pairs: dict[str, str]) -> Markup:
    """Return a two-column table of `pairs`."""
    rows = (render_element("tr", render_element("th", key), render_element("td", text)) for key, text in pairs.items())
    return render_element("table", rows, class_="facts")


def render_card(title: str, caption: str, *content: Markup) -> Markup:
    """Return a section with a heading, a caption unless it is empty, and `content`."""
    heading = render_element("h3", isolate_text(title))
    return render_element("section", heading, render_element("p", caption) if caption else "", content)

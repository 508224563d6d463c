"""Plot the metrics by step, as inline SVG. The page's style sheet sets the colours and fonts."""

import math
from dataclasses import dataclass
from xml.etree import ElementTree

import leather
from markupsafe import Markup

from harness.report.sources import Run
from harness.runfolder.metrics import Figures

WIDTH, HEIGHT = 520, 250
MAX_POINTS = 1000
MAX_OTHER_PLOTS = 12
_DRAWN = ("step", "loss", "learning_rate", "tokens", "seconds", "grad_norm")

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Plot:
    title: str
    svg: Markup


@dataclass(frozen=True)
class _Scale(leather.Scale):
    """A linear scale with an exact range. leather's own scale would widen the range to fit its own ticks."""

    low: float
    high: float

    def contains(self, value: float) -> bool:
        return self.low <= value <= self.high

    def project(self, value: float, start: float, end: float) -> float:
        return round(start + (value - self.low) / (self.high - self.low) * (end - start), 1)


def draw_plots(run: Run) -> list[Plot]:
    series = {
        "Loss" + ", with evaluations as dots" * bool(run.evaluations): (
            _column(run.steps, "loss"),
            _column(run.evaluations, "eval_loss"),
        ),
        "Learning rate": (_column(run.steps, "learning_rate"), []),
        "Tokens a second": (run.speeds, []),
        "Gradient norm": (_column(run.steps, "grad_norm"), []),
    }
    # Whatever else the objective or a script reports. An evaluation's figure joins the curve of the same name.
    rows = run.steps + run.evaluations
    others = dict.fromkeys(name.removeprefix("eval_") for row in rows for name in row)
    for name in [name for name in others if name not in _DRAWN][:MAX_OTHER_PLOTS]:
        dots = sorted({*_column(rows, f"eval_{name}")})
        series[name + ", with evaluations as dots" * bool(dots)] = (sorted({*_column(rows, name)}), dots)
    return [Plot(title, _draw(thin(line), thin(dots))) for title, (line, dots) in series.items() if line or dots]


def thin(points: Points) -> Points:
    """Reduce a series to about MAX_POINTS. Keep the lowest and highest point of each interval, so that spikes stay."""
    if len(points) <= MAX_POINTS:
        return points
    size = math.ceil(2 * len(points) / MAX_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    extremes = {pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)}
    return sorted({points[0], *extremes, points[-1]})


def _column(rows: list[Figures], name: str) -> Points:
    return [(row["step"], row[name]) for row in rows if name in row]


def _draw(line: Points, dots: Points) -> Markup:
    steps, values = zip(*line, *dots, strict=True)
    x_ticks, y_ticks = _ticks(0, max(*steps, 4)), _ticks(min(0, *values), max(0, *values))
    chart = leather.Chart()
    chart.set_x_scale(_Scale(x_ticks[0], x_ticks[-1]))
    chart.set_y_scale(_Scale(y_ticks[0], y_ticks[-1]))
    chart.add_x_axis(x_ticks, _label)
    chart.add_y_axis(y_ticks, _label)
    if len(line) > 1:
        chart.add_line([(float(x), float(y)) for x, y in line])
    if dots or len(line) == 1:
        chart.add_dots([(float(x), float(y)) for x, y in dots + line * (len(line) == 1)], radius=4)
    drawing = chart.to_svg_group(WIDTH, HEIGHT)
    # A legend would only repeat the caption.
    margins = drawing[1]
    margins.remove(margins[0])
    svg = ElementTree.Element("svg", viewBox=f"16 16 {WIDTH - 16} {HEIGHT - 30}", role="img")
    svg.append(drawing)
    return Markup(ElementTree.tostring(svg, encoding="unicode"))


def _ticks(low: float, high: float) -> list[float]:
    """Return round tick values that cover the range, even if `low` equals `high`."""
    rough = (high - low if high - low > 1e-300 else 1) / 6
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / gap)
    ticks = [index * gap for index in range(first, max(math.ceil(high / gap - 1e-9), first + 1) + 1)]
    return [min(ticks[0], low), *ticks[1:-1], max(ticks[-1], high)]


def _label(value: float, _index: int, _count: int) -> str:
    if 1000 <= abs(value) < 1e9:
        return f"{value / 1e6:g}M" if abs(value) >= 1e6 else f"{value / 1e3:g}k"
    return f"{value:.1e}".replace(".0e", "e").replace("e-0", "e-") if 0 < abs(value) < 1e-3 else f"{value:.3g}"

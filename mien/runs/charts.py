"""The report's line charts, drawn by Matplotlib as inline SVG."""

import io
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from mien.tasks.base import Chart, Line

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#8c6d31")
_HIDDEN_COLUMNS = ("epoch", "seconds", "rolled_back")
_MAX_MARKED_POINT_COUNT = 15
_SVG_OPTIONS: Any = {"svg.fonttype": "none", "svg.hashsalt": "mien"}  # for reproducible files


def list_line_names(chart: Chart) -> list[str]:
    """Return the distinct line names. Their order determines their colors.

    Args:
        chart: The chart.

    Returns:
        The names, in the order of first appearance.
    """
    return list(dict.fromkeys(line.name for line in chart.lines))


def render_svg(chart: Chart) -> str:
    """Return the content of an <svg> element. It holds only numbers, and no user's text.

    Args:
        chart: The chart to draw.

    Returns:
        The markup, without the enclosing <svg> tags.
    """
    from matplotlib import rc_context

    axes, names = _get_axes(), list_line_names(chart)
    for artist in list(axes.lines):
        artist.remove()
    if chart.has_diagonal:
        axes.plot([0, 1], [0, 1], "--", color="#999999", linewidth=0.8)
    for epoch in chart.markers:
        axes.axvline(epoch, color="#cc0000", linestyle="--", linewidth=0.8, gid="rollback")
    for name, x_values, y_values, is_scatter in chart.lines:
        style: Any = {"marker": "." if len(x_values) <= _MAX_MARKED_POINT_COUNT else ""}
        if is_scatter:
            style = {"marker": ".", "linestyle": "", "alpha": 0.5, "markeredgewidth": 0}
        axes.plot(x_values, y_values, color=COLORS[names.index(name) % len(COLORS)], **style)
    axes.locator_params("x", integer=chart.x_label == "epoch", min_n_ticks=1)
    axes.set(xlim=(0, 1), ylim=(0, 1))  # for a chart with no finite value
    axes.relim()
    axes.autoscale()
    if chart.has_unit_axes:
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    with rc_context(_SVG_OPTIONS):
        axes.figure.canvas.print_svg(text := io.StringIO(), metadata={"Date": None})
    return re.sub(r"(?s)\A.*</metadata>|<style.*?</style>|</svg>\s*\Z", "", text.getvalue())


@cache
def _get_axes() -> Any:
    """One figure serves every chart, since creating axes and ticks takes most of the time."""
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    figure = FigureCanvasSVG(Figure((5, 3), dpi=72, frameon=False)).figure
    axes = figure.add_axes((0.16, 0.1, 0.81, 0.85), frame_on=False)
    axes.grid(color="#e4e6ea")
    axes.tick_params(length=0, labelcolor="#555555")
    axes.locator_params(nbins=5, steps=[1, 2, 5, 10])
    axes.ticklabel_format(useOffset=False, useMathText=False)
    return axes


def create_training_charts(folds: Sequence[list[dict[str, str]]]) -> list[Chart]:
    """Return a chart for each quantity in the `folds`' metrics.csv, with a line for each fold.

    Args:
        folds: The rows of each fold's metrics.csv.

    Returns:
        The charts, with markers at the epochs that were rolled back.
    """
    epochs = (row for rows in folds for row in rows)
    rollbacks = sorted({float(row["epoch"]) for row in epochs if row.get("rolled_back") == "1"})
    lines: dict[str, list[Line]] = {}
    for rows in filter(None, folds):
        for column in (name for name in rows[0] if name not in _HIDDEN_COLUMNS):
            split, _, title = column.partition("_")
            split, title = (split, title) if split in ("train", "val") else ("", column)
            title = "learning rate" if title == "lr" else title.replace("_", " ")
            values = [float(row[column].replace(",", ".") or "nan") for row in rows]
            line = Line(split, [float(row["epoch"]) for row in rows], values)
            lines.setdefault(title.capitalize(), []).append(line)
    return [Chart(title, "epoch", series, markers=rollbacks) for title, series in lines.items()]


def create_sweep_charts(sweep: dict[str, Any], metric: str, title: str) -> list[Chart]:
    """Return a chart of `metric` against the setting, if `sweep` varies a single number.

    Args:
        sweep: A sweep's table in a study's results.
        metric: The key of the metric to plot.
        title: The chart's title.

    Returns:
        One chart, or none.
    """
    points = [point for point in sweep["runs"] if "not_run" not in point]
    try:
        [key] = points[0]["settings"]
        points.sort(key=lambda point: float(point["settings"][key]))  # YAML reads 1e-3 as text
    except (TypeError, ValueError):
        return []
    settings = [float(point["settings"][key]) for point in points]
    lines = [Line("val", settings, [point[metric]["value"] for point in points])]
    if (column := f"train_{metric}") in points[0]:
        lines.insert(0, Line("train, last epoch", settings, [point[column] for point in points]))
    return [Chart(title, key, lines)]

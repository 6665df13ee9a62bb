"""Results and comparisons as text, for the terminal, Markdown, CSV and the report."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from mien.io.csv_files import escape_cell
from mien.metrics.intervals import Interval
from mien.tasks import TASKS
from mien.tasks.base import CORRELATION_RANGE, Metric

_AGREEMENT = {
    "alpha": Metric("Krippendorff's alpha", True, CORRELATION_RANGE),
    "icc": Metric("ICC", True, CORRELATION_RANGE),
}


def format_conditions(results: dict[str, Any], split: str) -> str:
    """Return the protocol, split and grouping, which accompany a score wherever it is shown.

    Args:
        results: The content of a run's results.json.
        split: An evaluated split.

    Returns:
        Text such as `default protocol, official split, ungrouped`.
    """
    metrics = results[split]
    origin = "whole set" if metrics["split"] == "whole" else f"{metrics['split']} split"
    if "folds" in results:
        repeats = f" drawn {results['repeats']} times" if results["repeats"] > 1 else ""
        origin = f"{results['folds']} folds{repeats}"
    grouping = metrics["grouping"].replace("inferred", "grouped by inference")
    suffix = " as given" if grouping in ("grouped", "partly grouped") else ""
    suffix += f", {metrics['labels']} boxes" if "labels" in metrics else ""
    return f"{results['protocol']} protocol, {origin}, {grouping}{suffix}"


def format_interval(estimate: dict[str, float | None], metric: Metric) -> str:
    """Return text such as `65.4 (63.8-66.9)` for a rate, or `0.823 (0.791 to 0.850)`.

    Args:
        estimate: The numbers `value`, `low` and `high`, each of which can be None.
        metric: Their metric.

    Returns:
        The text, or `n/a` without a value.
    """
    value, low, high = (metric.format_value(estimate[key]).rstrip("%") for key in Interval._fields)
    has_bounds = None not in (estimate[key] for key in Interval._fields)
    return f"{value} ({low}{'-' if metric.is_rate else ' to '}{high})" if has_bounds else value


def format_scores(scores: dict[str, Any], metrics: dict[str, Metric]) -> str:
    """Describe some scores in one line, with the interval of the first if it has one.

    Args:
        scores: The values by key, and perhaps their bounds under `intervals`.
        metrics: The metrics to show, where they are defined.

    Returns:
        Text such as `accuracy 65.40% (95% interval 63.8% to 66.9%), AUC 91.20%`.
    """
    keys = [key for key in metrics if scores[key] is not None]
    parts = [f"{metrics[key].label} {metrics[key].format_value(scores[key], 2)}" for key in keys]
    if keys and None not in (bounds := scores.get("intervals", {}).get(keys[0], [None])):
        parts[0] += " (95% interval {} to {})".format(*map(metrics[keys[0]].format_value, bounds))
    return ", ".join(parts) or "n/a"


def list_target_scores(scores: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """List the metrics of each target.

    Args:
        scores: One split of results.json.

    Returns:
        Each target's name and metrics, followed by those of an ordinal scale's sum.
    """
    total = [("sum", scores["sum"])] if "sum" in scores else []
    return [*scores.get("per_target", {}).items(), *total]


def format_agreement(raters: dict[str, Any]) -> list[str]:
    """Describe inter-rater agreement.

    Args:
        raters: The result of `summarize_ratings`.

    Returns:
        A line for each target.
    """
    lines = []
    for target, row in raters.items():
        line = f"{target}: {row['raters']} raters agree at {format_scores(row, _AGREEMENT)}"
        if "model" in row:
            line += f"; the model agrees with them at {format_scores(row['model'], _AGREEMENT)}"
        lines.append(f"{line} (n={row['n']})")
    return lines


def create_rows(comparison: dict[str, Any], first_header: str = "model") -> list[list[str]]:
    """Return a header and a row per model. The conditions get a column only if they differ.

    Args:
        comparison: The result of `compare_models`.
        first_header: The heading of the name column.

    Returns:
        The cells of each row.
    """
    metrics = TASKS[comparison["task"]].metrics
    rows = [[first_header, "seeds", *(metric.label for metric in metrics.values()), "conditions"]]
    for run in comparison["runs"]:
        cells = [format_interval(run[k], metrics[k]) if k in run else "not run" for k in metrics]
        rows.append([run["name"], str(run.get("seeds", 0)), *cells, run.get("conditions", "")])
    return rows if len(_list_conditions(comparison)) > 1 else [row[:-1] for row in rows]


def format_caption(comparison: dict[str, Any]) -> str:
    """Return the sentence above a comparison's table.

    Args:
        comparison: The result of `compare_models`.

    Returns:
        The split, the sample and group counts, and any shared conditions.
    """
    split = "Test" if comparison["split"] == "test" else "Validation"
    conditions = _list_conditions(comparison)
    rates = [metric.is_rate for metric in TASKS[comparison["task"]].metrics.values()]
    unit = " in percent" if all(rates) else ", rates in percent" if any(rates) else ""
    return (
        f"{split} scores{unit}, with 95% intervals: {comparison['n']} samples, resampled as "
        f"{comparison['groups']} groups{f'; {conditions[0]}' if len(conditions) == 1 else ''}."
    )


def list_remarks(comparison: dict[str, Any]) -> list[str]:
    """Return the verdict of each paired test, and the reason for each model that was not run.

    Args:
        comparison: The result of `compare_models`.

    Returns:
        The verdicts, followed by the reasons.
    """
    missing = [run for run in comparison["runs"] if "not_run" in run]
    verdicts = [test["verdict"] for test in comparison["comparisons"]]
    return verdicts + [f"{run['name']}: not run; {run['not_run']}" for run in missing]


def format_markdown(comparison: dict[str, Any], first_header: str = "model") -> str:
    """Return a comparison's caption, table and remarks.

    Args:
        comparison: The result of `compare_models`.
        first_header: The heading of the name column.

    Returns:
        The Markdown text, with a final newline.
    """
    rows = [list(map(_escape_markdown, row)) for row in create_rows(comparison, first_header)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    table = "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
    remarks = "\n".join(f"- {_escape_markdown(remark)}" for remark in list_remarks(comparison))
    return "\n\n".join(filter(None, (format_caption(comparison), table, remarks))) + "\n"


def format_comparisons_csv(comparisons: Sequence[dict[str, Any]]) -> str:
    """Return a row for each model of each comparison, with scores as fractions.

    Args:
        comparisons: Results of `compare_models`.

    Returns:
        The CSV text, with a header.
    """
    rows = []
    for comparison in comparisons:
        shared = {key: comparison[key] for key in ("split", "n", "groups")}
        for run in comparison["runs"]:
            row = {"model": run["name"], **shared, "seeds": run.get("seeds", 0)}
            for name in TASKS[comparison["task"]].metrics:
                columns = {name: "value", f"{name}_low": "low", f"{name}_high": "high"}
                row |= {column: run.get(name, {}).get(key) for column, key in columns.items()}
            rows.append(row | {"conditions": run.get("conditions", "not run")})
    return format_csv(rows)


def format_csv(rows: Sequence[dict[str, Any]], escape: Callable[[str], str] = escape_cell) -> str:
    """Return `rows` as CSV, with a column for each key that any of them has.

    Args:
        rows: The cells by column name. A missing cell or None is written as an empty cell.
        escape: The function that is applied to each string cell.

    Returns:
        The CSV text, with a header.
    """
    columns = list({name: None for row in rows for name in row})
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(escape, columns))
    for cells in (map(row.get, columns) for row in rows):
        writer.writerow([escape(cell) if isinstance(cell, str) else cell for cell in cells])
    return text.getvalue()


def _list_conditions(comparison: dict[str, Any]) -> list[str]:
    return list({run["conditions"]: None for run in comparison["runs"] if "conditions" in run})


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*|\[\]]|<(?! )|&(?=#?\w+;))", r"\\\1", " ".join(text.split()))

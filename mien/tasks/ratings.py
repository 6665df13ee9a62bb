"""Agreement among raters, and between a model and the raters."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mien.metrics.agreement import compute_agreement
from mien.metrics.predictions import RATINGS_COLUMN
from mien.tasks.base import Task


def summarize_ratings(
    task: Task[Any], samples: Sequence[Any], predicted: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Measure the agreement on each target.

    A model is scored as one more rater: each of its predictions is paired with each rating.

    Args:
        task: The task, which determines the level of measurement.
        samples: Objects whose `metadata` may have ratings by target and rater, as JSON.
        predicted: A model's prediction for each sample, by target.

    Returns:
        By target, the rater and sample counts, `alpha` and `icc`, and the same two under
        `model`. Empty if no sample has several ratings.
    """
    rows = [json.loads(dict(sample.metadata).get(RATINGS_COLUMN) or "{}") for sample in samples]
    summary: dict[str, Any] = {}
    for target in dict.fromkeys(name for row in rows for name in row):
        units = [list(row.get(target, {}).values()) for row in rows]
        if not (count := sum(len(unit) > 1 for unit in units)):
            continue
        raters = {rater for row in rows for rater in row.get(target, ())}
        summary[target] = {"raters": len(raters), "n": count}
        summary[target] |= compute_agreement(units, task.rating_scale)
        if predicted:
            shared = (pair for pair in zip(predicted[target], units, strict=True) if pair[1][1:])
            pairs = [(prediction, rating) for prediction, unit in shared for rating in unit]
            summary[target]["model"] = compute_agreement(pairs, task.rating_scale)
    return summary

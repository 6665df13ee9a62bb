"""Merging the manifest rows in which several raters describe one sample."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from mien.data.table import Sample
from mien.errors import MienError
from mien.metrics.predictions import RATINGS_COLUMN
from mien.tasks import DISTRIBUTION, TargetTask


def merge_raters(rows: Mapping[str, tuple[Sample, str]], task: TargetTask | None) -> Sample:
    """Combine the rows of one sample.

    Args:
        rows: Each row's sample and location for error messages, by rater.
        task: The task that defines the consensus of `targets`, if the rows have those.

    Returns:
        The sample with its consensus or votes, and the ratings in its metadata. It keeps the
        other metadata on which all rows agree.

    Raises:
        MienError: If the rows differ in their group, split or box.
    """
    samples = {rater: rows[rater][0] for rater in sorted(rows)}
    first = next(iter(samples.values()))
    for sample, location in rows.values():
        for field in ("group", "split", "subject_box"):
            if (value := getattr(sample, field)) != (expected := getattr(first, field)):
                problem = f"the {field} of {first.id} is '{value}', but '{expected}' in another row"
                raise MienError(f"{location}: {problem}")
    ratings: dict[str, dict[str, Any]] = {}
    for rater, sample in samples.items():
        values = (sample.targets or {}) if task else {"label": sample.label}
        for name, value in values.items():
            ratings.setdefault(name, {})[rater] = value
    if task is None:
        votes = Counter(ratings["label"].values())
        first = first._replace(label=max(sorted(votes), key=votes.__getitem__), votes=dict(votes))
    else:
        merged = {name: task.merge_ratings(list(row.values())) for name, row in ratings.items()}
        first = first._replace(targets={k: v for k, v in merged.items() if v is not None})
    if task is DISTRIBUTION:  # raters agree or not on their top class
        counts = {rater: Counter(sample.targets) for rater, sample in samples.items()}
        top_classes = {rater: row.most_common(1)[0][0] for rater, row in counts.items() if +row}
        ratings = {"label": top_classes}
    shared = set(first.metadata).intersection(*(sample.metadata for sample in samples.values()))
    metadata = [(name, value if (name, value) in shared else "") for name, value in first.metadata]
    metadata.append((RATINGS_COLUMN, json.dumps(ratings, ensure_ascii=False)))
    return first._replace(metadata=tuple(metadata))

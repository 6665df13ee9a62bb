"""Turning a table's labels, votes or target columns into the targets of a task."""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from mien.data.table import Sample, SampleTable
from mien.errors import MienError
from mien.io.numbers import parse_numbers
from mien.tasks import DISTRIBUTION, MULTILABEL, TargetTask

TARGET_STRATUM = "labelled"  # the `label` of every sample with targets, as splits are unstratified
_NUMBER = re.compile(r"[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_LABEL_SEPARATOR = re.compile(r"\s*[;,|]\s*")
_MISSING_LABELS = ("", "na", "n/a", "nan", "-", "?")
_MAX_INTEGER_CLASS_COUNT, _MIN_CLASS_SIZE = 20, 5

log = logging.getLogger(__name__)


def check_labels_categorical(table: SampleTable) -> None:
    """Refuse labels that look like measurements, which would train as unordered classes.

    Args:
        table: Samples that were read with no `data.task`.

    Raises:
        MienError: If the labels are fractional numbers, or many integers that each occur rarely.
    """
    numbers = list(filter(_NUMBER.fullmatch, table.classes))
    if 2 * len(numbers) <= len(table.classes):
        return
    values = [float(text.replace(",", ".").replace("\u2212", "-")) for text in numbers]
    sizes = Counter(table.get_column("label").tolist()).values()
    is_sparse = len(numbers) > _MAX_INTEGER_CLASS_COUNT and median(sizes) < _MIN_CLASS_SIZE
    if is_sparse or not all(value.is_integer() for value in values):
        raise MienError(
            f"{table.source}: its labels look continuous, with {len(numbers)} values from "
            f"{min(values):g} to {max(values):g}; add --data.task regression, "
            "or --data.task classification if they are classes"
        )


def parse_targets(
    task: TargetTask, columns: Mapping[str, Mapping[str, str]]
) -> list[dict[str, float]]:
    """Parse target columns.

    Args:
        task: The task, which determines the valid values.
        columns: By target, each row's text by its location for error messages.

    Returns:
        Each row's targets, without the missing ones.

    Raises:
        MienError: If a cell is ambiguous, or invalid for `task`.
    """
    rows: dict[str, dict[str, float]] = {}
    for name, cells in columns.items():
        values = parse_numbers(name, cells, allow_booleans=task is MULTILABEL)
        for (location, text), value in zip(cells.items(), values, strict=True):
            if value is not None and not task.is_valid_value(value):
                raise MienError(f"{location}: {name} is '{text}', expected {task.expected_value}")
            rows.setdefault(location, {}).update({} if value is None else {name: value})
    # One missing count leaves every fraction unknown.
    return [
        {} if task is DISTRIBUTION and len(row) < len(columns) else row for row in rows.values()
    ]


def parse_label_targets(task: TargetTask, labels: Mapping[str, str]) -> list[dict[str, float]]:
    """Derive targets from a column of labels.

    Args:
        task: The task. A label is a number, one vote, or for `multilabel` a list of classes.
        labels: Each row's label, by its location for error messages.

    Returns:
        Each row's targets, which are none if its label is missing.

    Raises:
        MienError: If a label is invalid for `task`.
    """
    if task not in (MULTILABEL, DISTRIBUTION):
        return parse_targets(task, {"label": labels})
    rows = []
    for text in labels.values():
        names = _LABEL_SEPARATOR.split(text) if task is MULTILABEL else [text]
        rows.append({name for name in names if name.lower() not in _MISSING_LABELS})
    classes = sorted(set().union(*rows))
    return [{name: float(name in row) for name in classes if row} for row in rows]


def apply_task(table: SampleTable, task: TargetTask, target_names: Sequence[str]) -> SampleTable:
    """Give every sample its targets, and name the model's outputs.

    Args:
        table: Samples with `targets`, or else with labels or votes to derive them from.
        task: The task.
        target_names: The targets to use; by default all.

    Returns:
        The table. A sample without a usable target has an empty label.

    Raises:
        MienError: If a target is unknown or invalid.
    """
    samples = table.samples
    if all(sample.targets is None for sample in samples):
        samples = _derive_targets(table, task)
    available = list({name: None for sample in samples for name in sample.targets or ()})
    names = list(target_names or available)
    rows = [{name: (s.targets or {}).get(name, math.nan) for name in names} for s in samples]
    rows = [{k: float(value) for k, value in row.items() if not math.isnan(value)} for row in rows]
    if unknown := [name for name in names if not any(name in row for row in rows)]:
        raise MienError(f"{table.source}: has no value for the target '{unknown[0]}'")
    if task is DISTRIBUTION:
        rows = [row if len(row) == len(names) and any(row.values()) else {} for row in rows]
    if not any(rows):
        raise MienError(f"{table.source}: no sample has usable targets")
    if (count := rows.count({})) and table.has_user_classes:
        log.info("%s: excluding %d samples with missing targets or no votes", table.source, count)
    values = {name: [row[name] for row in rows if name in row] for name in names}
    try:
        outputs = task.name_outputs(values)
    except ValueError as error:
        raise MienError(f"{table.source}: {error} (data.task {task.name})") from error
    samples = [
        sample._replace(label=TARGET_STRATUM if row else "", targets=row)
        for sample, row in zip(samples, rows, strict=True)
    ]
    return replace(table, samples=samples, task=task.name, output_names=outputs)


def _derive_targets(table: SampleTable, task: TargetTask) -> list[Sample]:
    samples = table.samples
    labels = {f"{table.source}, {sample.id}": sample.label for sample in samples}
    merged: dict[str, Sample] = {}
    for sample, row in zip(samples, parse_label_targets(task, labels), strict=True):
        if task is DISTRIBUTION and row and sample.votes:
            row = {name: float(sample.votes.get(name, 0)) for name in row}
        # The IAPS reader lists an image once for each of its labels, as PATH#LABEL.
        sample_id = sample.id.removesuffix(f"#{sample.label}") if task is MULTILABEL else sample.id
        if previous := merged.get(sample_id):
            row = {name: max(value, (previous.targets or row)[name]) for name, value in row.items()}
        merged[sample_id] = sample._replace(id=sample_id, targets=row)
    return list(merged.values())

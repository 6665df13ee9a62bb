"""splits.csv: each sample's split and cluster, stored so that a run never infers them again."""

import csv
import io
from dataclasses import replace
from pathlib import Path

import numpy as np

from mien.data.prepared import PreparedDataset
from mien.data.source import DataSource
from mien.data.splits import find_crossing_groups
from mien.errors import MienError
from mien.io.csv_files import escape_cell, read_records
from mien.io.files import write_text

_COLUMNS = ("id", "split", "cluster", "inferred")


def write_split_file(path: Path, data: PreparedDataset) -> None:
    """Write split assignments.

    Args:
        path: The run's splits.csv.
        data: The split dataset.
    """
    clusters = np.unique(data.cluster_ids, return_inverse=True)[1]
    inferred = int(data.rule.has_inferred_groups)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(_COLUMNS)
    for sample, split, cluster in zip(data.table.samples, data.splits, clusters, strict=True):
        writer.writerow([escape_cell(sample.id), split, cluster, inferred])
    write_text(path, text.getvalue())


def restore_split(
    path: Path, source: DataSource, fingerprint: dict[str, str]
) -> PreparedDataset | None:
    """Split a dataset as a run did. Rows match by position, since ids depend on data.root.

    Args:
        path: The run's splits.csv.
        source: The data.
        fingerprint: That of the run's model.

    Returns:
        The dataset, or None if there is no such file or this is not the run's data.

    Raises:
        MienError: If the file was edited, or a subject that is now named crosses its splits.
    """
    if not path.is_file() or source.fingerprint != fingerprint["data"]:
        return None
    table, rows = source.table, [row for _, row in read_records(path, _COLUMNS)]
    if len(rows) != len(table.samples):
        raise MienError(f"{path}: has {len(rows)} rows, expected {len(table.samples)}")
    splits = np.array([row["split"] for row in rows], "<U5")
    if source.rule.protocol == "default" and (crossing := find_crossing_groups(table, splits)):
        raise MienError(
            f"{path}: puts '{min(crossing)}' of {table.source} in several splits; "
            "train a new run, which will keep each named subject in one"
        )
    clusters = np.unique([row["cluster"] for row in rows], return_inverse=True)[1]
    rule = replace(source.rule, has_inferred_groups=rows[0]["inferred"] == "1")
    data = PreparedDataset(table, source.decoded, clusters, splits, rule)
    if data.fingerprint != fingerprint:
        raise MienError(f"{path}: has been edited; it is not the split of its model")
    return data

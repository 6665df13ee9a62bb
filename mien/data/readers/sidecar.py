"""Subjects and splits from a sidecar manifest: a CSV file next to the class directories."""

from dataclasses import replace
from itertools import islice
from pathlib import Path, PureWindowsPath

from mien.data.readers.class_directories import SampleKind
from mien.data.readers.layout import Layout
from mien.data.readers.manifest import read_manifest
from mien.data.table import SampleTable
from mien.errors import MienError
from mien.io.csv_files import read_rows
from mien.io.directories import list_children

_PROBE_ROW_COUNT = 30
_PREDICT_HEADER = ["source", "frame", "time"]


def add_manifest_metadata(
    table: SampleTable, root: Path, kind: SampleKind, layout: Layout
) -> SampleTable:
    """Add the groups, splits and boxes of a sidecar manifest to the samples.

    Args:
        table: The samples that were read from class directories.
        root: The dataset's directory. It and `table.source` are searched for the manifest.
        kind: The sample type.
        layout: The column options for the manifest.

    Returns:
        The updated table, or `table` if no manifest states groups or splits.

    Raises:
        MienError: If there are several manifests, or one is invalid or contradicts the directories.
    """
    names = {sample.path.name for sample in table.samples}
    files = (path for directory in {root, table.source} for path in list_children(directory))
    if not (csv_paths := sorted(path for path in files if _is_manifest(path, names))):
        return table
    source, option = csv_paths[0], "--data.detect_layout false"
    hint = f"to use it, add --data.dataset manifest --data.root {source}; "
    hint += f"to use the class directories alone, add {option}"
    if len(csv_paths) > 1:
        raise MienError(f"{source}: lists these {kind.name}s, as {csv_paths[1].name} does; {hint}")
    try:
        manifest = read_manifest(source, kind, replace(layout, task=None))
        rows = {row.path: row for row in manifest.samples}
    except MienError as error:
        error.add_note(f"to ignore that file, add {option}")
        raise
    if not any(row.group or row.split for row in rows.values()):
        return table
    samples = []
    for sample in table.samples:
        row = rows.get(sample.path)
        has_other_split = row and row.split and sample.split not in ("", row.split)
        if row is None or row.label != sample.label or has_other_split:
            raise MienError(f"{source}: omits or contradicts {sample.id}; {hint}")
        group, split = row.group or sample.group, row.split or sample.split
        sample = sample._replace(subject_box=row.subject_box, metadata=row.metadata)
        samples.append(sample._replace(group=group, split=split))
    return replace(table, samples=samples)


def _is_manifest(path: Path, names: set[str]) -> bool:
    """Return whether `path` is a CSV file, other than predictions, that lists one of `names`."""
    if path.suffix.lower() not in (".csv", ".tsv") or not path.is_file():
        return False
    for delimiter in ",;\t":
        rows = [row for _, row in islice(read_rows(path, delimiter, "replace"), _PROBE_ROW_COUNT)]
        if rows and rows[0][:3] == _PREDICT_HEADER:
            return False
        if any(PureWindowsPath(cell).name in names for row in rows for cell in row):
            return True
    return False

"""Prediction results as plain values, identical in Python and in JSON."""

from collections.abc import Iterator
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from mien.serialization.metadata import ModelMetadata
from mien.tasks import DETECTION, TASKS

TIME_RESOLUTION = 1e-6  # seconds, as records are rounded
BOX_COLUMNS = ("x1", "y1", "x2", "y2")
_FACE_COLUMNS = ("score", "track")


class Face(TypedDict):
    """One detected face. With no classifier, it has only the first three fields.

    Attributes:
        box: x1, y1, x2, y2 in pixels of the upright source.
        score: The detector's confidence, or 1 for a whole image.
        track: The track ID, from 1 in each video. None for an image.
        label: The most probable class, for classification and distributions.
        labels: The labels at or above their thresholds, for a multilabel model.
        probabilities: The probability of each class or label, or of each item's levels.
        values: Each target's value or level, for regression and ordinal models.
        intervals: Each regression target's 90% prediction interval, or None if it has none.
    """

    box: list[float]
    score: float
    track: int | None
    label: NotRequired[str]
    labels: NotRequired[list[str]]
    probabilities: NotRequired[dict[str, Any]]
    values: NotRequired[dict[str, float]]
    intervals: NotRequired[dict[str, list[float] | None]]


class Record(TypedDict):
    """The result for one image or analyzed frame.

    Attributes:
        source: The input path, or None for an in-memory image.
        frame: The frame index, from 0.
        time: Seconds since the first frame.
        clock: The local date and time of a live frame, in ISO 8601. Other records lack it.
        faces: The faces in the image or frame.
        error: Why the input could not be read. If present, the only other key is `source`.
    """

    source: str | None
    frame: NotRequired[int | None]
    time: NotRequired[float | None]
    clock: NotRequired[str]
    faces: NotRequired[list[Face]]
    error: NotRequired[str]


def create_face(
    metadata: ModelMetadata, track: int | None, box: np.ndarray, output: np.ndarray
) -> Face:
    """Convert a detection and a model's output for it to JSON-serializable values.

    Args:
        metadata: The model's metadata.
        track: The track ID, or None for an image.
        box: x1, y1, x2, y2 and the confidence.
        output: The model's output for this face.

    Returns:
        An entry for a record's `faces`.
    """
    task = TASKS[metadata.task]
    face = DETECTION.format_prediction(box, []) | {"track": track}
    if task is not DETECTION:
        face |= task.format_prediction(output, metadata.classes, metadata.postprocessor)
    return cast(Face, face)


def list_columns(metadata: ModelMetadata, *, is_live: bool = False) -> list[str]:
    """List the columns of the CSV output and of `Predictor.dataframe`.

    Args:
        metadata: The model's metadata.
        is_live: Whether the records have a `clock`.

    Returns:
        The column names, in order.
    """
    face = create_face(metadata, None, np.zeros(5), np.zeros(len(metadata.classes)))
    task_columns = TASKS[metadata.task].flatten_prediction(face)
    time_columns = ["time", "clock"] if is_live else ["time"]
    return ["source", "frame", *time_columns, *BOX_COLUMNS, *_FACE_COLUMNS, *task_columns, "error"]


def flatten_record(record: Record, metadata: ModelMetadata) -> Iterator[dict[str, Any]]:
    """Convert a record to table rows.

    Args:
        record: The record to convert.
        metadata: The model's metadata.

    Yields:
        One row per face, or a single row if there is no face. Keys are column names.
    """
    shared_columns = {key: value for key, value in record.items() if key != "faces"}
    if not record.get("faces"):
        yield shared_columns
    for face in record.get("faces", []):
        row = shared_columns | dict(zip(BOX_COLUMNS, face["box"], strict=True))
        row |= {key: face.get(key) for key in _FACE_COLUMNS}
        yield row | TASKS[metadata.task].flatten_prediction(face)

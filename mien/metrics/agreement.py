"""Inter-rater agreement. A unit is one sample's ratings, and raters may skip samples."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from mien.metrics.intervals import convert_to_json

Scale = Literal["nominal", "ordinal", "interval"]
Units = Sequence[Sequence[Any]]


@np.errstate(invalid="ignore", divide="ignore")
def compute_agreement(units: Units, scale: Scale) -> dict[str, float | None]:
    """Compute Krippendorff's alpha and, unless the scale is nominal, the one-way ICC(1,1).

    Args:
        units: The ratings of each sample. A sample with fewer than two is ignored.
        scale: The level of measurement.

    Returns:
        `alpha` and `icc`, each None if it is undefined.
    """
    units = [unit for unit in units if len(unit) > 1]
    if len(units) < 2:
        return {"alpha": None, "icc": None}
    sizes = np.array(list(map(len, units)))
    values = np.concatenate(units)
    _, _, inverse, counts = np.unique_all(values)
    # Each of Krippendorff's distances is a squared Euclidean one, between these coordinates.
    coordinates = {
        "nominal": lambda: np.eye(len(counts))[inverse],
        "ordinal": lambda: (counts.cumsum() - counts / 2)[inverse, None],
        "interval": lambda: values[:, None].astype(float),
    }
    count = len(values)
    within, total = _sum_squares(coordinates[scale](), sizes)
    alpha = 1 - (within * sizes / (sizes - 1)).sum() / count / (total / (count - 1))
    if scale == "nominal":
        return {"alpha": convert_to_json(alpha), "icc": None}
    within, total = _sum_squares(coordinates["interval"](), sizes)
    between_mean_square = (total - within.sum()) / (len(sizes) - 1)
    within_mean_square = within.sum() / (count - len(sizes))
    rater_count = (count - (sizes**2).sum() / count) / (len(sizes) - 1)
    denominator = between_mean_square + (rater_count - 1) * within_mean_square
    icc = (between_mean_square - within_mean_square) / denominator
    return {"alpha": convert_to_json(alpha), "icc": convert_to_json(icc)}


def _sum_squares(coordinates: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the sum of squares within each unit, and that about the grand mean."""
    centered, starts = coordinates - coordinates.mean(axis=0), sizes.cumsum() - sizes
    squares = np.add.reduceat((centered**2).sum(axis=1), starts)
    return squares - (np.add.reduceat(centered, starts) ** 2).sum(axis=1) / sizes, squares.sum()

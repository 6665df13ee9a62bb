"""Image pyramid scans for each detector architecture, with networks in torch or ONNX Runtime.

Images are floats from 0 to 255, shaped (batch, height, width, channels). Boxes are rows of
x1, y1, x2, y2 and a confidence, and may have a roll too.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mien.ops.boxes import apply_nms, compute_iou, compute_sizes

ArrayFunction = Callable[..., np.ndarray]
_Graphs = Mapping[str, ArrayFunction]
_Config = Mapping[str, Any]

MIN_CANDIDATE_CONFIDENCE = 0.05
_DENSE_SCALE_DIVISOR, _CASCADE_SCALE_FACTOR = 3, 0.709  # between pyramid levels
_PNET_WINDOW_SIZE = 12  # pixels
_MAX_PROPOSALS = 500  # per image and level; bounds the run time of a poorly trained P-Net


def downscale_images(images: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Compute one pyramid level by adaptive average pooling.

    Args:
        images: A batch of images.
        scale: The scale factor. Each dimension is rounded to whole pixels.

    Returns:
        The downscaled images, and the four factors that map box corners back to `images`.
    """
    level = images
    for axis in (1, 2):
        level = _pool_axis(level, axis, max(1, round(level.shape[axis] * scale)))
    return level, np.divide(images.shape[2:0:-1] * 2, level.shape[2:0:-1] * 2, dtype=np.float32)


def _pool_axis(values: np.ndarray, axis: int, output_size: int) -> np.ndarray:
    """Apply torch's adaptive average pooling, with which stored detectors were tuned."""
    if output_size == values.shape[axis]:
        return values
    edges = np.arange(output_size + 1) * values.shape[axis]
    starts, ends = edges[:-1] // output_size, -(-edges[1:] // output_size)
    indices = starts + np.arange(max(ends - starts))[:, None]
    weights = ((indices < ends) / (ends - starts)).astype(np.float32)
    weights = weights.reshape(*weights.shape, *[1] * (values.ndim - 1 - axis))
    total = values.take(indices[0], axis) * weights[0]
    for index, weight in zip(indices[1:], weights[1:], strict=True):
        total += values.take(index, axis, mode="clip") * weight
    return total


def pad_to_stride(images: np.ndarray) -> np.ndarray:
    """Pad `images` to a multiple of every stride, as backbones treat a remainder differently."""
    count, height, width, channels = images.shape
    padded = np.full((count, height + -height % 32, width + -width % 32, channels), 127.5, "f4")
    padded[:, :height, :width] = images
    return padded


def find_dense_candidates(graphs: _Graphs, image: np.ndarray, config: _Config) -> np.ndarray:
    """Run a single-stage detector over an image pyramid.

    Args:
        graphs: The network, as `scan`.
        image: A batch of one image.
        config: `largest` is the maximum face size in pixels that one pass detects. Larger faces
            are detected at coarser levels.

    Returns:
        Candidate boxes, before NMS.
    """
    max_size, candidates, scale = config["largest"], [], 1.0
    while True:
        level, corner_scales = downscale_images(image, scale)
        [boxes] = graphs["scan"](pad_to_stride(level))
        boxes = boxes[boxes[:, 4] >= MIN_CANDIDATE_CONFIDENCE]
        sizes, is_last_level = compute_sizes(boxes), min(level.shape[1:3]) <= max_size
        is_large_enough = (scale == 1) | (sizes >= 0.7 * max_size / _DENSE_SCALE_DIVISOR)
        boxes[:, :4] *= corner_scales
        candidates.append(boxes[(is_last_level | (sizes <= max_size)) & is_large_enough])
        if is_last_level:
            return np.concatenate(candidates)
        scale /= _DENSE_SCALE_DIVISOR


def propose_windows(
    scan: ArrayFunction, images: np.ndarray, min_face_size: int, threshold: float
) -> list[np.ndarray]:
    """Run P-Net over an image pyramid.

    Args:
        scan: P-Net. Its rows are a box, a confidence and the corners of a square window.
        images: A batch of images.
        min_face_size: The smallest face to detect, in pixels.
        threshold: The minimum P-Net confidence.

    Returns:
        For each image, the square windows for R-Net, shaped (count, 4).
    """
    proposals = [[np.zeros((0, 9), np.float32)] for _ in images]
    scale = _PNET_WINDOW_SIZE / min_face_size
    while min(images.shape[1:3]) * scale >= _PNET_WINDOW_SIZE:
        for levels, boxes in zip(proposals, scan(*downscale_images(images, scale)), strict=True):
            boxes = boxes[boxes[:, 4] >= threshold]
            top_indices = np.argsort(-boxes[:, 4], kind="stable")[:_MAX_PROPOSALS]
            levels.append(_apply_iou_nms(boxes[top_indices], 0.5))
        scale *= _CASCADE_SCALE_FACTOR
    return [_apply_iou_nms(np.concatenate(levels), 0.7)[:, 5:] for levels in proposals]


def _apply_iou_nms(boxes: np.ndarray, max_iou: float) -> np.ndarray:
    return apply_nms(boxes, lambda best, rest: compute_iou(best, rest)[0] > max_iou, len(boxes))


def find_cascade_candidates(graphs: _Graphs, image: np.ndarray, config: _Config) -> np.ndarray:
    """Run a two-stage detector: P-Net proposes windows, and R-Net scores them.

    Args:
        graphs: P-Net as `scan`, and R-Net as `refine`.
        image: A batch of one image.
        config: `smallest` is the minimum face size in pixels, and `gate` is P-Net's threshold.

    Returns:
        Candidate boxes, before the final NMS.
    """
    [windows] = propose_windows(graphs["scan"], image, config["smallest"], config["gate"])
    return graphs["refine"](image, windows) if len(windows) else np.zeros((0, 5), np.float32)


def scan_windows(graphs: _Graphs, windows: np.ndarray, config: _Config) -> np.ndarray:
    """Run a detector on small windows that each have about one face, at a size that it detects.

    Args:
        graphs: The detector's networks.
        windows: A batch of images whose size is a multiple of 32.
        config: The detector's scan parameters.

    Returns:
        Candidate boxes shaped (windows, count, values), padded with zeros.
    """
    if config["model"] == "dense":
        return graphs["scan"](windows)
    candidates = [find_cascade_candidates(graphs, window[None], config) for window in windows]
    count = max(1, *map(len, candidates))
    return np.stack([np.pad(boxes, [(0, count - len(boxes)), (0, 0)]) for boxes in candidates])


CANDIDATE_FINDERS = {"dense": find_dense_candidates, "smtcnn": find_cascade_candidates}

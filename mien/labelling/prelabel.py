"""`mien prelabel`: images with boxes that a model proposes, in one COCO file."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from mien.data.recordings.frames import create_unique_stems, write_frames
from mien.errors import MienError
from mien.inference.loading import load_face_detector
from mien.io.containers import is_video
from mien.io.directories import log_skipped_files, walk_directory
from mien.io.files import create_directory_atomic, write_text
from mien.io.images import is_image, read_image, read_stored_geometry
from mien.labelling.prompt_detector import PromptDetector
from mien.ops.boxes import compute_areas, remove_duplicate_boxes

ANNOTATIONS_NAME = "annotations.json"
_THRESHOLD_FACTOR = 0.3  # times the median of a prompt's best score per image
_MIN_THRESHOLD = 0.02  # below it, OWL-ViT's boxes are noise
_MIN_RELATIVE_SCORE = 0.3  # of the best score in the same image


class Proposals(NamedTuple):
    """The counts of what was written, and the threshold of each prompt."""

    image_count: int
    box_count: int
    skipped_count: int
    thresholds: dict[str, float]


def prelabel_images(
    sources: Sequence[Path],
    output_directory: Path,
    prompts: Sequence[str],
    model: str,
    *,
    frame_count: int,
    threshold: float | None,
    tile_rows: int | None,
) -> Proposals:
    """Write images and their proposed boxes. The directory is created atomically.

    An image with no confident box is left out, since it may show a face that the model missed.

    Args:
        sources: Images, videos, or directories of both.
        output_directory: The directory to create.
        prompts: What to find. With none, `model` is one of mien's detectors.
        model: The detector.
        frame_count: The number of frames to take from all videos together.
        threshold: The minimum score. By default it adapts to each prompt, or is the detector's.
        tile_rows: As for `PromptDetector`.

    Raises:
        MienError: If an input is missing or unreadable, or the model finds nothing.
    """
    images, videos = _find_inputs(sources)
    with create_directory_atomic(output_directory) as directory:
        detect_boxes = _load_detector(model, prompts, threshold, tile_rows)
        paths = _copy_images(images, directory)
        paths += write_frames(videos, directory, frame_count) if videos else []
        progress = tqdm(paths, desc="Detecting", leave=False, disable=None)
        candidates = [detect_boxes(read_image(path)) for path in progress]
        thresholds = np.full(len(prompts) or 1, threshold or 0.0)
        if is_adaptive := bool(prompts) and threshold is None:
            thresholds = choose_thresholds(candidates, len(prompts))
        selected = {}
        for path, boxes in zip(paths, candidates, strict=True):
            if len(boxes := select_boxes(boxes, thresholds, is_adaptive)):
                selected[path] = boxes
            else:
                path.unlink()
        if not selected:
            raise MienError(
                f"{model} finds nothing in {sources[0]}; try another --prompt or --tiles"
            )
        dataset = _format_coco(selected, list(prompts) or ["face"], model)
        write_text(directory / ANNOTATIONS_NAME, json.dumps(dataset, indent=1))
    counts = len(selected), len(dataset["annotations"]), len(paths) - len(selected)
    return Proposals(*counts, dict(zip(prompts, thresholds.tolist(), strict=False)))


def choose_thresholds(candidates: Sequence[np.ndarray], prompt_count: int) -> np.ndarray:
    """Adapt a threshold to each prompt, since scores differ tenfold from one to another.

    Args:
        candidates: Each image's rows of four corners, a score and a prompt index.
        prompt_count: The number of prompts.

    Returns:
        A fraction of each prompt's typical score in the images where it scores highest.
    """
    best = np.reshape([boxes[boxes[:, 4].argmax()] for boxes in candidates if len(boxes)], (-1, 6))
    best = best[best[:, 4] >= _MIN_THRESHOLD]
    scores = (best[best[:, 5] == index, 4] for index in range(prompt_count))
    medians = [np.median(values) if len(values) else best[:, 4].max(initial=0) for values in scores]
    return np.maximum(_MIN_THRESHOLD, _THRESHOLD_FACTOR * np.array(medians))


def select_boxes(candidates: np.ndarray, thresholds: np.ndarray, is_adaptive: bool) -> np.ndarray:
    """Apply each prompt's threshold and NMS; if `is_adaptive`, one relative to the image too."""
    scores = candidates[:, 4]
    is_kept = (scores >= thresholds[candidates[:, 5].astype(int)]) & (
        compute_areas(candidates) >= 4
    )
    is_kept &= scores >= is_adaptive * _MIN_RELATIVE_SCORE * scores.max(initial=0)
    return remove_duplicate_boxes(candidates[is_kept])


def _load_detector(
    model: str, prompts: Sequence[str], threshold: float | None, tile_rows: int | None
) -> Callable[[Image.Image], np.ndarray]:
    if prompts:
        return PromptDetector(model, prompts, tile_rows).detect
    detector = load_face_detector(model)
    detector = detector.replace_config(threshold=threshold or detector.threshold)
    return lambda image: detector.find_faces(image, None) * [1, 1, 1, 1, 1, 0]


def _find_inputs(sources: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the images and the videos."""
    inputs: dict[Path, Path] = {}
    for source in sources:
        if not source.exists():
            raise MienError(f"{source}: no such file or directory")
        entries = walk_directory(source)[1:] if source.is_dir() else [source]
        paths = [path for path in entries if path.is_file() and (is_image(path) or is_video(path))]
        if not paths:
            raise MienError(f"{source}: expected images or videos")
        log_skipped_files(source, entries, paths, "image or video")
        inputs |= {path.resolve(): path for path in paths}
    images = list(filter(is_image, inputs.values()))
    return images, [path for path in inputs.values() if not is_image(path)]


def _copy_images(images: list[Path], directory: Path) -> list[Path]:
    """Copy images, converting those that an editor could not open or might show unrotated."""
    targets = []
    for path, stem in zip(images, create_unique_stems(images), strict=True):
        image = read_image(path)  # so that an error names the original, before any detection
        if path.suffix.lower() in (".jpg", ".jpeg") and read_stored_geometry(path)[1] == 1:
            shutil.copyfile(path, directory / f"{stem}.jpg")
        else:
            image.save(directory / f"{stem}.jpg", quality=95)
        targets.append(directory / f"{stem}.jpg")
    return targets


def _format_coco(
    boxes_by_path: dict[Path, np.ndarray], names: list[str], model: str
) -> dict[str, Any]:
    images, annotations = [], list[dict[str, Any]]()
    for image_id, (path, boxes) in enumerate(boxes_by_path.items(), 1):
        width, height = read_stored_geometry(path)[0]
        images.append({"id": image_id, "file_name": path.name, "width": width, "height": height})
        for x1, y1, x2, y2, score, index in boxes.tolist():
            bbox = [round(value, 1) for value in (x1, y1, x2 - x1, y2 - y1)]
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(index) + 1}
            fields = {"bbox": bbox, "area": round(bbox[2] * bbox[3], 1), "score": round(score, 4)}
            annotations.append(ids | fields | {"iscrowd": 0, "segmentation": []})
    return {
        "info": {"description": f"Model-labelled by {Path(model).name}"},
        "licenses": [],
        "categories": [{"id": i, "name": n, "supercategory": ""} for i, n in enumerate(names, 1)],
        "images": images,
        "annotations": annotations,
    }

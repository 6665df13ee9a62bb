"""A detector as `predict` runs it, against YuNet: accuracy, rotated faces and false positives."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from pans import MIN_BOX_SIZE, format_detection_metrics
from PIL import Image
from yunet import YuNet

from mien.data.readers.boxes import read_boxes
from mien.data.table import Sample
from mien.inference.loading import load_face_detector
from mien.io.images import read_image
from mien.ops.boxes import compute_centers, compute_iou

type Detect = Callable[[Image.Image], np.ndarray]


def measure_rotated_recall(detect: Detect, samples: Sequence[Sample], degrees: float) -> str:
    """Rotate the images in alternating directions, and match at IoU 0.3 to the moved boxes."""
    is_found, roll_errors = [], []
    for index, sample in enumerate(samples):
        image, boxes = read_image(sample.path), sample.required_boxes[:, :4]
        angle = np.radians(degrees) * (-1) ** index
        rotated = image.rotate(
            -np.degrees(angle), Image.Resampling.BILINEAR, True, fillcolor="gray"
        )
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).min(axis=1) >= MIN_BOX_SIZE]
        matrix = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        centers = compute_centers(boxes)
        moved = (centers - np.divide(image.size, 2)) @ matrix + np.divide(rotated.size, 2)
        detections = detect(rotated)
        for overlaps in compute_iou(boxes + np.tile(moved - centers, 2), detections):
            is_found.append(overlaps.max(initial=0) >= 0.3)
            if is_found[-1] and detections.shape[1] > 5:
                roll_errors.append(abs(np.degrees(detections[overlaps.argmax(), 5] - angle)))
    roll = f", median roll error {np.median(roll_errors):.0f} degrees" if roll_errors else ""
    return f"recall {np.mean(is_found):.3f}{roll}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("boxes", type=Path, help="images with Pascal VOC files")
    parser.add_argument("negatives", type=Path, help="JPEG files with no human face")
    parser.add_argument("--detector", type=Path, default=Path("faces"))
    parser.add_argument("--yunet", help="yunet_n_dynamic.onnx")
    options = parser.parse_args()
    samples, detector = read_boxes(options.boxes).samples, load_face_detector(options.detector)
    detectors: dict[str, Detect] = {"mien": lambda image: detector.find_faces(image, None)}
    if options.yunet:
        yunet = YuNet(options.yunet)
        detectors["YuNet"] = lambda image: yunet.detect(np.asarray(image)[..., ::-1])
    for name, detect in detectors.items():
        detections = [detect(read_image(sample.path)) for sample in samples]
        true_boxes = [sample.required_boxes for sample in samples]
        print(f"{name}: {format_detection_metrics(detections, true_boxes, 1, min_iou=0.5)}")
        for degrees in (30, 45):
            print(f"  at {degrees} degrees: {measure_rotated_recall(detect, samples, degrees)}")
        paths = sorted(options.negatives.glob("*.jpg"))
        names = [path.name for path in paths if len(detect(read_image(path)))]
        print(f"  a face in {len(names)} of {len(paths)} negatives: {' '.join(names)}", flush=True)


if __name__ == "__main__":
    main()

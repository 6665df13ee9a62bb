"""How `predict` frames faces in video, against FER2013's framing, by MTCNN's landmarks.

Requires `pip install --no-deps facenet-pytorch`.
"""

import argparse
from pathlib import Path

import numpy as np
from facenet_pytorch import MTCNN
from PIL import Image, ImageOps

from mien import Predictor
from mien.data.readers.fer2013 import read_fer2013
from mien.detection.cropping import crop_square
from mien.detection.framing import DEFAULT_MARGIN
from mien.inference.face_analysis import UPWARD_SHIFT
from mien.io.containers import is_video
from mien.io.directories import walk_directory
from mien.io.video import FrameRange, open_video

_CROP_SIZE, _PADDING = 96, 32
_STATISTIC_NAMES = ("center x", "eyes y", "mouth y", "interocular distance")


def format_framing(faces: list[Image.Image]) -> str:
    """Return medians and quartiles of the landmarks, as fractions of the crop size."""
    mtcnn, rows = MTCNN(min_face_size=48), []
    for face in faces:
        padded = ImageOps.expand(face.convert("L").resize((_CROP_SIZE, _CROP_SIZE)), _PADDING, 128)
        if (detections := mtcnn.detect(padded.convert("RGB"), landmarks=True)[2]) is not None:
            landmarks = (detections[0].astype(float) - _PADDING) / _CROP_SIZE
            eye_distance = np.linalg.norm(landmarks[0] - landmarks[1])
            rows.append(
                [
                    landmarks[:, 0].mean(),
                    landmarks[:2, 1].mean(),
                    landmarks[3:, 1].mean(),
                    eye_distance,
                ]
            )
    quartiles = zip(_STATISTIC_NAMES, np.quantile(rows, [0.5, 0.25, 0.75], axis=0).T, strict=True)
    cells = ("{} {:.2f} ({:.2f}-{:.2f})".format(name, *values) for name, values in quartiles)
    return f"{len(rows)} faces: {', '.join(cells)}"


def crop_video_faces(directory: Path) -> list[Image.Image]:
    """Crop the faces in every 30th frame of the first 1.5 s of each video, as `predict` does."""
    predictor, faces = Predictor(), []
    for path in filter(is_video, walk_directory(directory)):
        records = predictor.stream(path, every=30, end=1.5)
        with open_video(path) as video:
            for record, (_, frame) in zip(
                records, video.read_indexed_frames(FrameRange(0, 1.5, 30)), strict=True
            ):
                faces += [
                    crop_square(
                        frame.to_image(), np.array(face["box"]), DEFAULT_MARGIN, UPWARD_SHIFT
                    )
                    for face in record["faces"]
                ]
    return faces


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fer2013", type=Path)
    parser.add_argument("videos", type=Path, nargs="+", help="directories of videos")
    options = parser.parse_args()
    images = (sample.image for sample in read_fer2013(options.fer2013).samples[:500])
    print("FER2013,", format_framing([Image.fromarray(np.asarray(image)) for image in images]))
    for directory in options.videos:
        print(f"{directory.name},", format_framing(crop_video_faces(directory)))


if __name__ == "__main__":
    main()

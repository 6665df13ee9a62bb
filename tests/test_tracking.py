"""One track per subject: crossings, occlusions, cuts, and frames that do not change."""

import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from mien import Predictor
from mien.data.synthetic_pigs import Pig, draw_pen
from mien.detection.subjects import SubjectRegistry
from mien.io.video import open_video
from mien.io.video_writer import write_video
from mien.ops.boxes import compute_centers, compute_iou

PORTRAIT_PATH = Path(__file__).parents[1] / "docs/astronaut.jpg"
PIG_SUBJECTS = (3, 4)  # the seeds of two different skin colors


@pytest.fixture(scope="module")
def pig_predictor(detector):
    return Predictor(detector=detector)


@pytest.fixture(scope="module")
def actors():
    """One frame of each of ten people, all before the same background."""
    if not os.environ.get("MIEN_TEST_DATA"):
        pytest.skip("MIEN_TEST_DATA does not name a directory of real data")
    portraits = []
    for path in sorted(Path(os.environ["MIEN_TEST_DATA"]).glob("emotion-clips/anger/??-01-*.mp4")):
        with open_video(path) as video:
            portraits.append(next(video.read_frames(1.2)).to_image())
    return portraits


@pytest.fixture(params=["file", "memory"])
def predict_frames(request, tmp_path):
    """Return a function that predicts on frames at 25 FPS, as a video file or in memory."""

    def predict(predictor, frames):
        if request.param == "memory":
            return list(predictor.stream(frames, fps=25))
        timed_frames = ((index / 25, frame) for index, frame in enumerate(frames))
        write_video(tmp_path / "a.mp4", timed_frames, Fraction(25))
        return list(predictor.stream(tmp_path / "a.mp4"))

    return predict


def list_track_ids(records):
    return [[face["track"] for face in record["faces"]] for record in records]


def collect_tracks_by_subject(records, positions):
    """Assign each face to the subject at its x, in the frames where the subjects are apart."""
    tracks = [set() for _ in positions[0]]
    for record, xs in zip(records, positions, strict=True):
        if np.ptp(xs) > 60:
            for face in record["faces"]:
                x, _ = compute_centers(np.array(face["box"]))
                tracks[np.abs(np.subtract(xs, x)).argmin()].add(face["track"])
    return tracks


@pytest.mark.parametrize("step", [3, 8])
def test_crossing_animals_keep_their_tracks(pig_predictor, predict_frames, step):
    positions = [(x, 300 - x) for x in range(30, 270, step)]
    scenes = [
        [Pig(s, x, 60, 22) for s, x in zip(PIG_SUBJECTS, xs, strict=True)] for xs in positions
    ]
    records = predict_frames(pig_predictor, [draw_pen(scene, 0, (300, 120)) for scene in scenes])
    assert sorted(map(list, collect_tracks_by_subject(records, positions))) == [[1], [2]]


def test_returning_animal_gets_its_track_again(pig_predictor, predict_frames):
    scenes = [[Pig(3, 40, 50, 22)]] * 5 + [[]] * 60 + [[Pig(3, 120, 70, 22)]] * 10
    records = predict_frames(pig_predictor, [draw_pen(scene, 0) for scene in scenes])
    assert list_track_ids(records[:5] + records[-5:]) == [[1]] * 10


def test_identical_animals_are_not_matched_by_appearance(pig_predictor, predict_frames):
    both, one = [Pig(3, 40, 60, 22), Pig(3, 120, 60, 22)], [Pig(3, 80, 60, 22)]
    frames = [draw_pen(scene, 0) for scene in [both] * 5 + [[]] * 40 + [one] * 10]
    assert list_track_ids(predict_frames(pig_predictor, frames))[-1] == [3]


def test_each_person_after_a_cut_has_a_track_of_their_own(actors, predict_frames):
    order = [*range(10), 2, 8, 0]
    records = predict_frames(Predictor(), [actors[index] for index in order for _ in range(8)])
    assert list_track_ids(records[7::8]) == [[index + 1] for index in order]


@pytest.mark.parametrize("step", [10, 20])
def test_crossing_people_keep_their_tracks(actors, predict_frames, step):
    ImageDraw.Draw(mask := Image.new("L", (110, 140))).ellipse((0, 0, 110, 140), fill=255)
    positions, frames = [(x, 640 - x) for x in range(70, 570, step)], []
    for xs in positions:
        frames.append(Image.new("RGB", (640, 240), "silver"))
        for actor, x in zip((actors[1], actors[5]), xs, strict=True):
            frames[-1].paste(actor.resize(mask.size, box=(105, 45, 265, 245)), (x - 55, 50), mask)
    records = predict_frames(Predictor(), frames)
    assert sorted(map(list, collect_tracks_by_subject(records, positions))) == [[1], [2]]
    assert {track for tracks in list_track_ids(records) for track in tracks} == {1, 2}


def test_unchanged_frames_give_unchanged_faces():
    records = list(Predictor().stream([Image.open(PORTRAIT_PATH)] * 30))
    assert len(records[0]["faces"]) == 1
    assert all(record["faces"] == records[0]["faces"] for record in records)


def test_box_does_not_drift_under_sensor_noise():
    pixels, rng = np.asarray(Image.open(PORTRAIT_PATH)), np.random.default_rng(0)
    frames = (np.uint8((pixels + rng.normal(0, 6, pixels.shape)).clip(0, 255)) for _ in range(40))
    boxes = np.array([record["faces"][0]["box"] for record in Predictor().stream(frames)])
    assert compute_iou(boxes[:1], boxes).min() > 0.7


def test_resolution_change_keeps_one_track_in_one_scale(tmp_path):
    image = Image.open(PORTRAIT_PATH).resize((384, 384))
    with (path := tmp_path / "a.h264").open("wb") as file:
        for size in (384, 192):
            with av.open(file, "w", "h264") as container:
                stream = container.add_stream("libx264", 25, width=size, height=size)
                for _ in range(6):
                    container.mux(stream.encode(av.VideoFrame.from_image(image)))
                container.mux(stream.encode())
    records = list(Predictor().stream(path))
    boxes = np.array([record["faces"][0]["box"] for record in records])
    assert list_track_ids(records) == [[1]] * 12 and compute_iou(boxes[:1], boxes).min() > 0.7


def test_appearance_is_not_matched_across_files(tmp_path):
    portrait, other = Image.open(PORTRAIT_PATH), ImageOps.pad(Image.open(PORTRAIT_PATH), (700, 300))
    write_video(tmp_path / "a.mp4", [(0, portrait)], Fraction(25))
    write_video(tmp_path / "b.mp4", [(0, other)], Fraction(25))
    predictor = Predictor()
    assert list(predictor.stream(tmp_path))[1:] == list(predictor.stream(tmp_path / "b.mp4"))


def test_registry_forgets_the_longest_absent_subjects():
    registry, descriptors = SubjectRegistry(), np.eye(300)
    subjects = [registry.create_subject(time, row) for time, row in enumerate(descriptors)]
    first, last = (registry.create_subject(400, descriptors[index]) for index in (0, 299))
    assert registry.reidentify(first, 400) is first
    assert registry.reidentify(last, 400) is subjects[299]

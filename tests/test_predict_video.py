"""`predict` and Predictor on video."""

import signal
import time
from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
import pytest
from helpers import read_csv, read_predictions, run_fit, run_mien, start_interpreter, wait_for_exit

from mien import Predictor
from mien.data.synthetic_pigs import FRAME_SIZE, Pig, draw_pen, write_recordings
from mien.io.video import open_video
from mien.io.video_writer import write_video
from mien.ops.boxes import compute_iou
from mien.pretrained import DEFAULT_MODEL

TS_PACKET_SIZE = 188  # bytes


@pytest.fixture(scope="module")
def pig_predictor(detector):
    return Predictor(DEFAULT_MODEL, detector)


@pytest.fixture(scope="module")
def clip_project(detector, tmp_path_factory):
    """A directory with recordings, their clips, and a clip model trained with `detector`."""
    directory = tmp_path_factory.mktemp("clip_project")
    run_mien(
        "clips", write_recordings(directory / "days") / "spans.csv", "--output", directory / "clips"
    )
    options = ("--data.dataset", "manifest", "--data.detector", detector, "--trainer.max_epochs", 3)
    run = run_fit(directory / "clips", directory / "run", *options, config="demo/ma_lstm")
    run_mien("test", "--ckpt_path", run)
    return directory


def create_pig(y_offset, column):
    return Pig(column, 40 + 80 * column, 35 + y_offset, 20, 0.5, 0.5)


def write_pig_video(path, scenes, times=None):
    times = np.arange(len(scenes)) / 25 if times is None else times
    images = (draw_pen(scene, 0) for scene in scenes)
    write_video(path, zip(times, images, strict=True), Fraction(25))
    return path


def get_track_ids(records):
    return [[face["track"] for face in record["faces"]] for record in records]


def test_tracks_persist_over_short_gap_and_start_on_first_frame(pig_predictor, tmp_path):
    visible_pigs = [[0] * (not 12 <= i < 18) + [1] * (i >= 7) for i in range(40)]
    scenes = [
        [create_pig(i // 2, column) for column in columns] for i, columns in enumerate(visible_pigs)
    ]
    records = list(pig_predictor.stream(write_pig_video(tmp_path / "a.mp4", scenes)))
    assert [record["frame"] for record in records] == list(range(40))
    assert get_track_ids(records) == [
        [column + 1 for column in columns] for columns in visible_pigs
    ]
    for record, scene in zip(records, scenes, strict=True):
        boxes = np.array([face["box"] for face in record["faces"]])
        assert compute_iou(boxes, np.array([pig.box for pig in scene])).diagonal().min() > 0.5


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_selected_frames_keep_source_indices_and_times(tmp_path, suffix):
    times = np.r_[0, np.random.default_rng(0).choice([0.02, 0.04, 0.1], 299).cumsum()]
    video = write_pig_video(
        tmp_path / f"a.{suffix}", [[create_pig(i % 40, 0)] for i in range(300)], times
    )
    predictor = Predictor(detector="none")
    records = list(predictor.stream(video, start=times[270] - 0.01, end=times[290], every=7))
    assert [record["frame"] for record in records] == [270, 277, 284]
    assert [record["time"] for record in records] == pytest.approx(times[270:290:7], abs=1e-3)
    assert records[0] == list(predictor.stream(video, every=270))[1]
    assert "has no frame from 999" in next(predictor.stream(video, start=999))["error"]


def test_rotated_video_has_upright_boxes(pig_predictor, tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, width=FRAME_SIZE[1], height=FRAME_SIZE[0])
        stream.set_display_rotation(90)
        rotated = np.rot90(draw_pen([create_pig(0, 1)], 0), -1).copy()
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(rotated)), *stream.encode()])
    [record] = pig_predictor.stream(tmp_path / "a.mp4")
    actual, expected = record["faces"][0]["box"], create_pig(0, 1).box
    assert compute_iou(np.array([actual]), np.array([expected])) > 0.5


def test_truncated_video_keeps_decodable_frames(pig_predictor, tmp_path):
    video = write_pig_video(tmp_path / "a.mkv", [[create_pig(i % 40, 0)] for i in range(100)])
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    *records, error_record = pig_predictor.stream(video)
    with av.open(video) as container:
        assert len(records) == len(list(container.decode(video=0))) > 20
    assert "truncated" in error_record["error"]


def test_prediction_continues_after_packet_loss(pig_predictor, tmp_path):
    with av.open(video := tmp_path / "a.ts", "w") as container:
        stream = container.add_stream(
            "libx264", 25, width=FRAME_SIZE[0], height=FRAME_SIZE[1], options={"g": "10"}
        )
        for i in range(60):
            container.mux(stream.encode(av.VideoFrame.from_image(draw_pen([create_pig(i, 0)], i))))
        container.mux(stream.encode())
    content = video.read_bytes()
    offset = len(content) // TS_PACKET_SIZE // 3 * TS_PACKET_SIZE
    video.write_bytes(content[:offset] + content[offset + 3 * TS_PACKET_SIZE :])
    *records, error_record = pig_predictor.stream(video)
    assert records[-1]["time"] == pytest.approx(59 / 25) and "corrupt" in error_record["error"]


def test_whole_averages_probabilities_per_track(pig_predictor, tmp_path):
    video = write_pig_video(
        tmp_path / "a.mp4", [[create_pig(i, 0), create_pig(i, 1)] for i in range(9)]
    )
    means = pig_predictor.dataframe(video).groupby("track")["p_neutral"].mean().to_dict()
    [record] = pig_predictor.stream(video, whole=True)
    actual = {face["track"]: face["probabilities"]["neutral"] for face in record["faces"]}
    assert actual == pytest.approx(means, abs=1e-5)


def test_whole_clip_reproduces_run_predictions(clip_project):
    predictor = Predictor(clip_project / "run")
    rows, expected = read_predictions(clip_project / "run", "test")
    for row, probabilities in zip(rows, expected, strict=True):
        [record] = predictor.stream(clip_project / "clips" / row["id"], whole=True)
        actual = np.array([list(face["probabilities"].values()) for face in record["faces"]])
        assert np.abs(actual - probabilities).max(axis=1).min() < 1e-4


def test_window_length_equals_training_clip_duration(clip_project):
    predictor, video = Predictor(clip_project / "run", "none"), clip_project / "days/day0.mp4"
    records = list(predictor.stream(video))
    window_ends = [a for a, b in pairwise(records) if a["faces"] != b["faces"]]
    with open_video(video) as reader:
        assert len(records) == len(list(reader.read_frames()))
        duration = 2 - 1 / reader.frame_rate
    assert window_ends[0]["time"] == pytest.approx(duration) and len(window_ends) > 10
    for record in window_ends[::5]:
        start, end = max(0, record["time"] - duration), record["time"] + 0.01
        [clip] = predictor.stream(video, start=start, end=end, whole=True)
        assert clip["faces"] == record["faces"]
    assert set(Predictor(clip_project / "run").dataframe(video, end=1)["track"]) == {1, 2}


def test_clip_model_on_in_memory_frames_uses_the_preceding_window(clip_project):
    predictor, video = Predictor(clip_project / "run", "none"), clip_project / "days/day0.mp4"
    with open_video(video) as reader:
        frames = [frame.to_image() for frame in reader.read_interval(0, 4)]
    records = list(predictor.stream(frames, fps=10))
    changed = [b for a, b in pairwise(records) if a["faces"] != b["faces"]]
    assert [record["frame"] for record in changed] == list(range(5, 40, 5))
    [clip] = predictor.stream(video, start=1.6, end=3.51, whole=True)
    assert changed[-1]["faces"] == clip["faces"]


def test_annotated_video_and_timeline_match_records(detector, tmp_path):
    video = write_pig_video(
        tmp_path / "$a$.mkv", [[create_pig(i, 0)] * (i < 16) for i in range(30)]
    )
    outputs = (
        "--annotate",
        tmp_path / "annotated",
        "--timeline",
        tmp_path / "t.png",
        "--smooth",
        0,
    )
    outputs += ("--summary", tmp_path / "s.csv", "--bin", 0.5)
    outputs += ("--output", tmp_path / "p.csv")
    run_mien("predict", video, "--model=ferplus", "--detector", detector, "--every", 2, *outputs)
    with open_video(tmp_path / "annotated/$a$.mp4") as reader:
        times = [frame.time for frame in reader.read_frames()]
    assert times == pytest.approx(np.arange(15) * 0.08)
    episodes = read_csv(tmp_path / "t.csv")
    assert (float(episodes[0]["start"]), float(episodes[-1]["end"])) == (0, 0.64)
    for row in filter(lambda row: row["label"], read_csv(tmp_path / "p.csv")):
        [enclosing] = [
            episode
            for episode in episodes
            if float(episode["start"]) <= float(row["time"]) < float(episode["end"])
        ]
        assert (enclosing["track"], enclosing["label"]) == (row["track"], row["label"])
    assert [row["seconds_visible"] for row in read_csv(tmp_path / "s.csv")] == ["0.5", "0.14"]
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("signal_number", "exit_status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)],
)
def test_signal_preserves_written_records(tmp_path, signal_number, exit_status):
    video, output = write_pig_video(tmp_path / "a.mp4", [[]] * 20), tmp_path / "p.csv"
    options = ("--detector", "none", "--output", output, "--timeline", tmp_path / "t.png")
    process = start_interpreter("predict", *[video] * 500, *options)
    while process.poll() is None and not (output.exists() and output.stat().st_size > 3000):
        time.sleep(0.05)
    process.send_signal(signal_number)
    assert "Traceback" not in wait_for_exit(process, exit_status)[1]
    assert 10 < len(rows := read_csv(output)) < 10_000 and float(rows[-1]["p_surprise"]) >= 0
    assert (tmp_path / "t.png").exists() == (signal_number != signal.SIGKILL)

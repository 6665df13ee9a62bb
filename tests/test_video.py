"""Clip decoding, face tracking, and the `frames` and `clips` commands."""

import subprocess
import sys
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from helpers import read_csv, run_mien
from PIL import Image

from mien.data.readers.class_directories import CLIPS
from mien.data.readers.manifest import read_manifest
from mien.detection.association import interpolate_track, link_tracks, rank_tracks
from mien.detection.cropping import crop_square
from mien.errors import MienError
from mien.io.clips import read_clip
from mien.io.video import open_video, parse_seconds
from mien.io.video_writer import write_video


def draw_frame_number(number, size=(96, 32)):
    """Draw `number` + 1 in binary, so that only the frame for -1 is blank."""
    bits = ((number + 1) >> np.arange(12) & 1).astype(np.uint8) * 255
    return Image.fromarray(bits[None]).resize(size, Image.Resampling.NEAREST).convert("RGB")


def read_frame_number(image):
    """Decode the `number` that `draw_frame_number` drew in `image`."""
    return int((np.asarray(image.convert("L").resize((12, 1)))[0] > 127) @ 2 ** np.arange(12)) - 1


def write_counter_video(path, times, frame_rate=25, **options):
    """Write numbered frames at `times`: timestamps in seconds, or a frame count."""
    path.parent.mkdir(parents=True, exist_ok=True)
    times = np.arange(times) / frame_rate if isinstance(times, int) else times
    frames = ((time, draw_frame_number(index, **options)) for index, time in enumerate(times))
    write_video(path, frames, Fraction(frame_rate))
    return path


def encode_counter_video(path, codec, frame_count=75, rotation=0, pixel_aspect_ratio=1, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 25, width=96, height=32)
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect_ratio)
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_image(draw_frame_number(number))))
        container.mux(stream.encode())
    return path


def read_clip_indices(path, frame_count=16):
    return [read_frame_number(frame) for frame in read_clip(path, frame_count).frames]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.avi", "libx264"),
        ("a.avi", "mjpeg"),
        ("a.ts", "libx264"),
    ],
)
def test_frame_sampling_and_seeking_are_exact_in_every_container(tmp_path, name, codec):
    path = encode_counter_video(tmp_path / name, codec)
    assert read_clip_indices(path) == [0, 4, 9, 14, 19, 24, 29, 34, 39, 44, 49, 54, 59, 64, 69, 74]
    with open_video(path) as reader:
        for start, expected in ((2, 50), (0.4, 10), (0, 0), (2.9, 73)):
            assert read_frame_number(next(reader.read_frames(start)).to_image()) == expected


@pytest.mark.parametrize("frame_count", [1, 2, 5, 16, 17, 31, 46, 200])
def test_video_and_frame_directory_give_same_frames(tmp_path, frame_count):
    (tmp_path / "frames").mkdir()
    for number in range(frame_count):
        draw_frame_number(number).save(tmp_path / f"frames/f{number}.png")
    expected = [index * (frame_count - 1) // 15 for index in range(16)]
    assert read_clip_indices(tmp_path / "frames") == expected
    path = write_counter_video(tmp_path / "a.mkv", frame_count, frame_rate=Fraction(30000, 1001))
    assert read_clip_indices(path) == expected


def test_variable_frame_rate_is_sampled_uniformly_in_time(tmp_path):
    times = np.r_[np.arange(40) / 40, 1 + np.arange(5) / 2]
    path = write_counter_video(tmp_path / "a.mp4", times)
    assert read_clip_indices(path, 7) == [0, 20, 40, 41, 42, 43, 44]


@pytest.mark.parametrize("degrees", [90, -90, 180])
def test_rotated_video_matches_opencv(tmp_path, degrees):
    path = encode_counter_video(tmp_path / "a.mp4", "libx264", 6, rotation=degrees)
    capture = cv2.VideoCapture(str(path))
    expected = [capture.read()[1] for _ in range(6)][-1]
    actual = np.asarray(read_clip(path, 2).frames[-1])
    assert actual.shape == expected.shape and np.abs(actual - expected.astype(int)).mean() < 3
    assert actual.shape[:2] == ((32, 96) if degrees == 180 else (96, 32))


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {}),
        ("a.mp4", "mpeg4", {"movflags": "faststart"}),
        ("a.mkv", "mjpeg", {}),
        ("a.avi", "mjpeg", {}),
    ],
)
@pytest.mark.parametrize("size_fraction", [0, 0.55, 0.7])
def test_truncation_error_names_file(tmp_path, name, codec, options, size_fraction):
    content = (path := encode_counter_video(tmp_path / name, codec, 150, **options)).read_bytes()
    path.write_bytes(content[: int(size_fraction * len(content))])
    with pytest.raises(MienError, match=f"{name}: .*truncated"):
        read_clip(path, 16)


def test_clip_longer_than_limit_is_rejected(tmp_path):
    with pytest.raises(MienError, match="duration is 200 s, expected at most 120 s"):
        read_clip(write_counter_video(tmp_path / "a.mp4", 200, frame_rate=1), 16)


def create_detections(*faces):
    """Return a 20x20 detection for every (x, confidence) pair in `faces`."""
    return np.array([[x, 0, x + 20, 20, confidence] for x, confidence in faces]).reshape(-1, 5)


def test_occluded_track_does_not_switch_to_higher_confidence_neighbor():
    frames = [create_detections((2 * i, 0.6), (2 * i + 18, 0.9)) for i in range(8)]
    frames[3:5] = [create_detections((2 * i + 18, 0.9)) for i in (3, 4)]
    tracks = link_tracks([create_detections(), *frames])
    subject_track = rank_tracks(tracks, create_detections((0, 0))[:, :4])[0]
    assert interpolate_track(subject_track, 9)[:, 0].tolist() == [0, *range(0, 16, 2)]
    default_track = rank_tracks(tracks, None)[0]
    assert interpolate_track(default_track, 9)[1:, 0].tolist() == list(range(18, 34, 2))
    assert rank_tracks(tracks, create_detections((90, 0))[:, :4]) == rank_tracks([], None) == []


@pytest.mark.parametrize("seed", range(10))
def test_tracks_keep_identity_under_random_motion(seed):
    rng = np.random.default_rng(seed)
    trajectories = np.arange(4) * 45 + rng.uniform(-2, 2, (16, 4)).cumsum(axis=0)
    frames = [
        create_detections(*((xs[i], i) for i in rng.permutation(4)[:3])) for xs in trajectories
    ]
    # The confidence column contains the identity of the face.
    identities = [{box[4] for box in track.values()} for track in link_tracks(frames)]
    assert sorted(map(tuple, identities)) == [(0,), (1,), (2,), (3,)]


def test_square_crop_has_box_area_plus_margin():
    image = Image.new("L", (100, 100))
    image.paste(255, (40, 10, 60, 90))
    crop = crop_square(image, np.array([40, 10, 60, 90]), 0.5)
    assert crop.size == (60, 60) and crop.getbbox() == (20, 0, 40, 60)


def test_parse_seconds_accepts_only_unambiguous_times():
    texts = ("75", "75.5", "75,5", "0:01:15", "01:01:15.25", "26:00:00", ".5")
    assert [parse_seconds(text, "") for text in texts] == [75, 75.5, 75.5, 75, 3675.25, 93600, 0.5]
    for text in ("1:15", "0:75:00", "0:00:75", "-3", "nan", "1,200", "12:00:05 AM", "01:15.5"):
        with pytest.raises(MienError, match=text):
            parse_seconds(text, "")


def test_clips_command_writes_exact_frames_of_spans(tmp_path):
    write_counter_video(tmp_path / "cam 1/day.mp4", 3000)
    write_counter_video(tmp_path / "cam 2/day.mkv", 100, size=(97, 33))
    (tmp_path / "spans.csv").write_text(
        "\ufeffVideo;Start;End;Label;Pig;Box;Notes\r\n"
        "cam 1\\day.mp4;0:01:40;0:01:42,4;=calm;7;10,2,40,30;asleep\r\n"
        "cam 2/day.mkv;3;4;fear;8;;\r\ncam 1/day.mp4;0;1;fear;7;;\r\n"
    )
    run_mien("clips", tmp_path / "spans.csv", "--output", tmp_path / "clips")
    samples = read_manifest(tmp_path / "clips", CLIPS).samples
    assert [(sample.label, sample.group, sample.subject_box) for sample in samples] == [
        ("=calm", "7", (10, 2, 40, 30)),
        ("fear", "8", None),
        ("fear", "7", None),
    ]
    assert read_csv(tmp_path / "clips/manifest.csv")[0]["label"] == "'=calm"
    expected_ranges = (range(2500, 2560), range(75, 100), range(25))
    for sample, expected in zip(samples, expected_ranges, strict=True):
        with open_video(sample.image) as clip:
            assert [read_frame_number(frame.to_image()) for frame in clip.read_frames()] == list(
                expected
            )
    with pytest.raises(MienError, match="already exists"):
        run_mien("clips", tmp_path / "spans.csv", "--output", tmp_path / "clips")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a.mp4,3,6,calm,p,", r"ends at 6 s, but .*a.mp4 at 4.0 s"),
        ("a.mp4,3,2,calm,p,", "this one lasts -1 s"),
        ("b.mp4,1,2,calm,p,", "there is no file"),
        ("a.mp4,0,1,fear,q,", "already on line 2"),
        ("a.mp4,1,2,Calm,p,", "spelt 'calm'"),
        ("a.mp4,1,2,calm,,", "the group is empty"),
        ("a.mp4,1,2,calm,p,50 10 20 20", "left, top, right and bottom"),
        ("a.mp4,1,2,calm,p,500 10 600 20", "outside the frame of 96x32"),
        ("a.mp4,1.01,1.02,calm,p,", "last from 0.1 to 120 s"),
        ("gap.mp4,3,8,calm,p,", "has no frame in this span"),
        ("gap.mp4,1,11,calm,p,", "has no frames from 2.0 s to 10.0 s"),
    ],
)
def test_invalid_span_error_names_line_and_writes_nothing(tmp_path, row, message):
    write_counter_video(tmp_path / "a.mp4", 100)
    write_counter_video(tmp_path / "gap.mp4", np.r_[0:50, 250:300] / 25)
    (tmp_path / "s.csv").write_text(f"video,start,end,label,group,box\na.mp4,0,1,calm,p,\n{row}\n")
    with pytest.raises(MienError, match=f"s.csv, line 3: .*{message}"):
        run_mien("clips", tmp_path / "s.csv", "--output", tmp_path / "clips")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mp4", "gap.mp4", "s.csv"]


def test_frames_command_skips_duplicate_and_blank_frames(tmp_path, capsys):
    for camera, numbers in (("a", [5] * 90 + [-1] * 20 + [1000] * 10), ("b", [5] * 30 + [77] * 10)):
        (tmp_path / camera).mkdir()
        frames = ((time, draw_frame_number(number)) for time, number in enumerate(numbers))
        write_video(tmp_path / camera / "day.1.mp4", frames, Fraction(1))
    sources = (tmp_path / "a", tmp_path / "b/day.1.mp4")
    run_mien("frames", *sources, "--count", 10, "--output", tmp_path / "f")
    files = list((tmp_path / "f").iterdir())
    assert sorted(read_frame_number(Image.open(file)) for file in files) == [5, 5, 77, 1000]
    assert all(file.name.count(".") == 1 for file in files)
    assert "4 frames" in capsys.readouterr().out


def test_recording_modules_do_not_import_torch():
    modules = "mien.data.recordings.cutting, mien.data.recordings.frames"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_occluded_track_is_not_reassigned_to_another_face():
    frames = [create_detections((0, 0.9), (80, 0.9))] * 8
    frames += [create_detections()] * 4 + [create_detections((12, 0.9))] * 4
    subject_track = rank_tracks(link_tracks(frames), create_detections((0, 0))[:, :4])[0]
    assert list(subject_track) == list(range(8))


def test_long_track_outranks_spurious_detection_in_subject_box():
    tracks = link_tracks([create_detections((60, 0.6)), *[create_detections((0, 0.9))] * 15])
    assert len(rank_tracks(tracks, np.array([[0, 0, 90, 50]]))[0]) == 15


def test_pixel_aspect_ratio_is_applied(tmp_path):
    path = encode_counter_video(tmp_path / "a.mp4", "libx264", 6, pixel_aspect_ratio=2)
    [frame, _] = read_clip(path, 2).frames
    assert frame.size == (192, 32)


def test_timestamp_reset_is_rejected(tmp_path):
    part = encode_counter_video(tmp_path / "part.ts", "libx264", 150).read_bytes()
    (tmp_path / "joined.ts").write_bytes(2 * part)
    with pytest.raises(MienError, match=r"joined\.ts: timestamps reset after 6 s"):
        read_clip(tmp_path / "joined.ts", 16)


def test_frames_command_reads_truncated_recording(tmp_path, caplog):
    content = (path := encode_counter_video(tmp_path / "a.mkv", "mjpeg", 500)).read_bytes()
    path.write_bytes(content[: len(content) // 2])
    run_mien("frames", path, "--count", 5, "--output", tmp_path / "f")
    assert len(list((tmp_path / "f").iterdir())) == 5 and "a.mkv: truncated" in caplog.text


def test_clip_excludes_leading_and_trailing_blank_frames(tmp_path):
    frames = [draw_frame_number(number) for number in [-1] * 9 + list(range(7)) + [-1] * 3]
    write_video(tmp_path / "a.mp4", enumerate(frames), Fraction(1))
    (tmp_path / "frames").mkdir()
    for index, frame in enumerate(frames):
        frame.save(tmp_path / f"frames/{index}.png")
    for name in ("a.mp4", "frames"):
        assert read_clip_indices(tmp_path / name, 4) == [0, 2, 4, 6]
    assert read_clip(tmp_path / "a.mp4", 4).duration == 6

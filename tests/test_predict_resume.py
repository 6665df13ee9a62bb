"""`predict --resume`, a full disk, and the end times of the timeline."""

import os
from fractions import Fraction
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from helpers import read_csv, run_mien
from test_faults import limit_file_size

from mien.data.synthetic import draw_face
from mien.errors import MienError, format_error
from mien.io.video import open_video
from mien.io.video_writer import write_video


def write_face_video(path, frame_count, frame_rate=10):
    frames = ((i / frame_rate, draw_face(i // 6, "happiness", size=64)) for i in range(frame_count))
    write_video(Path(path), frames, Fraction(frame_rate))


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for name in ("a.png", "a.tif", 'c,"\n.png', os.fsdecode(b"f\xff.png")):
        draw_face(len(name), "fear", size=64).save(Path("in", name))
    for name in ("b.mp4", "d.mkv"):
        write_face_video(Path("in", name), 8)
    return "in"


def read_tree(directory):
    """Return file contents by path. Videos are decoded, since x264 is nondeterministic."""
    contents = {}
    for path in filter(Path.is_file, Path(directory).rglob("*")):
        content = path.read_bytes()
        if path.suffix == ".mp4":
            with open_video(path) as video:
                content = [np.mean(frame.to_image()) for frame in video.read_frames()]
        contents[path.relative_to(directory)] = content
    return contents


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_resume_from_any_byte_offset_gives_same_file(inputs, name):
    command = ("predict", inputs, "--every", 2, "--output", name, "--resume")
    run_mien(*command)
    expected = Path(name).read_bytes()
    line_end, quoted_newline = expected.index(b"\n") + 1, expected.find(b'"\n.png') + 2
    lengths = np.random.default_rng(0).integers(len(expected), size=6).tolist()
    for length in (0, 5, line_end, quoted_newline, *lengths, len(expected)):
        Path(name).write_bytes(expected[:length])
        run_mien(*command)
        assert Path(name).read_bytes() == expected


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_resume_completes_timeline_and_annotations(inputs, name):
    def run_predict(directory, *options):
        outputs = ("--output", f"{directory}/{name}", "--annotate", f"{directory}/annotated")
        outputs += ("--timeline", f"{directory}/timeline.png")
        run_mien("predict", inputs, *outputs, *options)

    run_predict("expected")
    run_predict("resumed")
    content = (output := Path("resumed", name)).read_bytes()
    output.write_bytes(content[: content.rindex(b"d.mkv")])
    for missing in ("annotated/a.jpg", "annotated/b.mp4", "annotated/d.mp4", "timeline.csv"):
        Path("resumed", missing).unlink()
    run_predict("resumed", "--resume")
    assert read_tree("resumed") == {
        path: pytest.approx(content, abs=0.5) for path, content in read_tree("expected").items()
    }


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("in/a.png", "in/b.mp4", "--every", 2), "records differ"),
        (("in/a.png", "in/b.mp4", "--end", 0.2), "records differ"),
        (("in/a.png", "in/b.mp4", "--margin", 0.5), "records differ"),
        (("in/b.mp4",), "has records of in/a.png, expected in/b.mp4"),
        (("in/a.png",), "expected no more"),
    ],
)
def test_resume_rejects_different_command(inputs, name, arguments, message):
    outputs = ("--output", f"out/{name}", "--annotate", "out/annotated", "--timeline", "out/t.png")
    run_mien("predict", "in/a.png", "in/b.mp4", *outputs)
    expected = read_tree("out")
    with pytest.raises(MienError, match=message):
        run_mien("predict", *arguments, *outputs, "--resume")
    assert read_tree("out") == expected


def test_resume_after_image_validates_earlier_videos(inputs):
    run_mien(*(command := ("predict", "in/b.mp4", "in/a.png", "--output", "out.csv")))
    with pytest.raises(MienError, match="records differ"):
        run_mien(*command, "--every", 2, "--resume")


def test_interrupted_backfill_leaves_no_partial_video(inputs, monkeypatch):
    def interrupt_after_one_frame(image, *_):
        if next(call_counter):
            raise KeyboardInterrupt
        return image

    call_counter = count()
    run_mien(*(command := ("predict", "in/b.mp4", "in/a.png", "--output", "out.csv")))
    monkeypatch.setattr(
        "mien.inference.writers.annotation.draw_annotations", interrupt_after_one_frame
    )
    with pytest.raises(KeyboardInterrupt):
        run_mien(*command, "--annotate", "annotated", "--resume")
    assert not list(Path("annotated").iterdir())


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize("content", ["my notes", "my notes\n", "[1]\n"])
def test_resume_rejects_unrelated_file(inputs, name, content):
    Path(name).write_text(content)
    with pytest.raises(MienError, match=name):
        run_mien("predict", inputs, "--output", name, "--resume")
    assert Path(name).read_text() == content


def test_full_disk_error_names_output_and_keeps_complete_records(inputs):
    run_mien("predict", inputs, "--output", "expected.jsonl")
    with pytest.raises(OSError) as exc_info, limit_file_size(2000):
        run_mien("predict", inputs, "--output", "out.jsonl")
    assert format_error(exc_info.value).startswith(
        "out.jsonl: File too large; to continue out.jsonl"
    )
    assert Path("out.jsonl").read_text().endswith("}\n")
    run_mien("predict", inputs, "--output", "out.jsonl", "--resume")
    assert Path("out.jsonl").read_bytes() == Path("expected.jsonl").read_bytes()


@pytest.mark.parametrize("name", ["a.png", "b.mp4"])
def test_full_disk_error_names_and_removes_annotated_file(inputs, name):
    with pytest.raises(OSError) as exc_info, limit_file_size(1000):
        run_mien("predict", f"in/{name}", "--annotate", "annotated")
    assert format_error(exc_info.value).startswith(f"annotated/{name}: File too large")
    assert not list(Path("annotated").iterdir())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("--every", 24), 56 / 12),
        (("--every", 99), 56 / 12),
        (("--every", 1), 56 / 12),
        (("--every", 24, "--end", 2.5), 2.5),
    ],
)
def test_timeline_ends_at_video_end(tmp_path, options, expected):
    write_face_video(video := tmp_path / "a.mp4", 56, frame_rate=12)
    run_mien(
        "predict", video, video, "--detector", "none", "--timeline", tmp_path / "t.csv", *options
    )
    durations = [float(row["end"]) - float(row["start"]) for row in read_csv(tmp_path / "t.csv")]
    assert sum(durations) == pytest.approx(2 * expected, abs=1e-3)

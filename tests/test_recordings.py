"""From recordings to a result per animal: `frames`, `prelabel`, `clips` and `--subjects`."""

import json
import os
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from helpers import read_csv, read_results, run_fit, run_mien
from PIL import Image, ImageFilter

from mien import MienError, Predictor
from mien.data.readers.boxes import read_boxes
from mien.data.readers.class_directories import CLIPS
from mien.data.readers.manifest import read_manifest
from mien.data.synthetic_pigs import Pig, draw_pen, write_recordings
from mien.io.video import open_video
from mien.io.video_writer import write_video
from mien.labelling.prelabel import choose_thresholds, select_boxes
from mien.labelling.prompt_detector import list_tiles
from mien.ops.boxes import compute_iou

OLD_BORIS_HEADER = "Observation id,Media file,Total length,Subject,Behavior,Behavior type"
NEW_BORIS_HEADER = "Observation id,Source,Media duration (s),Time offset (s),Subject,Behavior"


@pytest.fixture(scope="module")
def days(build_once):
    """Three recordings of 12 s, each with one pig in either half."""
    return build_once("days", lambda directory: write_recordings(directory, 3))


def write_frames(path, frames):
    write_video(path, ((index / 10, frame) for index, frame in enumerate(frames)), Fraction(10))
    return path


def test_frames_are_balanced_across_recordings(tmp_path):
    for name, count in (("long", 200), ("short", 20)):
        write_frames(tmp_path / f"{name}.mp4", (draw_pen([], seed) for seed in range(count)))
    write_frames(tmp_path / "static.mp4", [draw_pen([], 0)] * 40)
    run_mien("frames", tmp_path, "--count", 13, "--output", tmp_path / "out")
    names = Counter(path.name.split("_")[0] for path in (tmp_path / "out").iterdir())
    assert names == {"long": 6, "short": 6, "static": 1}


def test_prelabel_with_a_detector_gives_model_labelled_data(detector, days, tmp_path, capsys):
    run_mien("prelabel", days, "--model", detector, "--count", 12, "--output", tmp_path / "boxes")
    samples = read_boxes(tmp_path / "boxes").samples
    assert Counter(sample.group for sample in samples) == {"day0": 4, "day1": 4, "day2": 4}
    assert [len(sample.boxes) for sample in samples] == [2] * 12
    run = run_fit(tmp_path / "boxes", tmp_path / "run", config="demo/detector")
    assert read_results(run)["val"]["labels"] == "model-labelled"
    assert "model-labelled boxes)" in capsys.readouterr().out
    assert "model-labelled" in (run / "report.html").read_text()


def test_prompt_finds_real_heads(tmp_path):
    if not os.environ.get("MIEN_TEST_DATA"):
        pytest.skip("MIEN_TEST_DATA does not name a directory of real data")
    samples = read_boxes(Path(os.environ["MIEN_TEST_DATA"], "pet-heads")).samples
    expected = {sample.id: sample for sample in (samples[0], samples[-1])}
    prompts = "--prompt", "cat head", "--prompt", "dog head", "--tiles", 0
    run_mien("prelabel", *(s.path for s in expected.values()), *prompts, "--output", tmp_path / "a")
    actual = read_boxes(tmp_path / "a").samples
    assert len(actual) == 2
    assert all(compute_iou(s.boxes, expected[s.id].boxes).min() > 0.5 for s in actual)


def test_thresholds_adapt_to_each_prompt():
    def create_candidates(*pairs):
        return np.array([[50 * i, 0, 50 * i + 40, 40, *pair] for i, pair in enumerate(pairs)])

    images = [[(0.8, 0), (0.1, 0)], [(0.6, 0), (0.5, 0)], [(0.1, 1), (0.09, 0)], [(0.01, 1)]]
    candidates = [create_candidates(*pairs) for pairs in images]
    thresholds = choose_thresholds(candidates, 2)
    assert thresholds == pytest.approx([0.21, 0.03])
    assert [len(select_boxes(boxes, thresholds, True)) for boxes in candidates] == [1, 2, 1, 0]


@pytest.mark.parametrize("size", [(1920, 1080), (854, 480), (1000, 3000), (4000, 3000)])
def test_tiles_cover_the_image(size):
    covered = Image.new("1", size)
    for left, top, right, bottom in list_tiles(size, None):
        assert abs(right - left - bottom + top) <= 1 and right <= size[0] and bottom <= size[1]
        covered.paste(1, (left, top, right, bottom))
    assert np.asarray(covered).all() and not list_tiles((640, 480), None)


def test_a_users_detector_gives_only_boxes_and_tracks(detector, days, tmp_path):
    for predictor in (Predictor(detector), Predictor(detector=detector)):
        [record] = predictor.stream(days / "day0.mp4", end=0.05)
        assert [list(face) for face in record["faces"]] == [["box", "score", "track"]] * 2
    outputs = "--output", tmp_path / "p.csv", "--annotate", tmp_path / "a", "--end", 1
    for _ in range(2):
        run_mien("predict", days / "day0.mp4", "--model", detector, *outputs, "--resume")
    assert list(read_csv(tmp_path / "p.csv")[0])[-3:] == ["score", "track", "error"]
    assert (
        "label"
        in Predictor("ferplus", detector).predict(draw_pen([Pig(0, 50, 50, 22)], 0))["faces"][0]
    )


def test_clips_follow_tracks_and_spread_over_recordings(detector, days, tmp_path):
    run_mien("clips", days, "--detector", detector, "--count", 12, "--output", tmp_path / "clips")
    rows, predictor = read_csv(tmp_path / "clips/manifest.csv"), Predictor(detector)
    counts = Counter((row["group"], row["track"]) for row in rows)
    assert counts == {(f"day{day}", track): 2 for day in range(3) for track in "12"}
    for row in rows[::5]:
        start = float(row["start"])
        for source, column, time in (
            (tmp_path / "clips" / row["path"], "box", 0),
            (row["source"], "source_box", start),
        ):
            faces = next(predictor.stream(source, start=time))["faces"]
            box = np.array([row[column].split()], float)
            assert compute_iou(box, np.array([face["box"] for face in faces])).max() > 0.7
        assert float(row["end"]) - start == 2


def test_clips_skip_interrupted_and_blurred_faces(detector, tmp_path):
    face = draw_pen([Pig(0, 80, 60, 24)], 0)
    frames = [face] * 8 + [draw_pen([], 0)] * 4 + [face] * 8
    frames += [face.filter(ImageFilter.GaussianBlur(1.5))] * 20 + [face] * 20
    video = write_frames(tmp_path / "a.mp4", frames)
    for count, expected in ((1, [4]), (3, [2, 4])):
        output = tmp_path / str(count)
        run_mien("clips", video, "--detector", detector, "--count", count, "--output", output)
        assert [float(row["start"]) for row in read_csv(output / "manifest.csv")] == expected


def test_clips_prefer_what_the_model_is_least_sure_of(detector, tmp_path):
    faces = [draw_pen([Pig(0, 80, 60, 24, *pose)], 0) for pose in ((0, 0), (1, 1), (0, 0.4))]
    video = write_frames(tmp_path / "a.mp4", (face for face in faces for _ in range(20)))
    table = Predictor("ferplus", detector).dataframe(video)
    purity = (table.filter(like="p_").groupby(table["frame"] // 20).mean() ** 2).sum(axis=1)
    options = "--detector", detector, "--model", "ferplus", "--count", 1
    run_mien("clips", video, *options, "--output", tmp_path / "clips")
    [row] = read_csv(tmp_path / "clips/manifest.csv")
    assert purity[float(row["start"]) // 2] < purity.min() + 0.05


def cut_spans(days, tmp_path, *lines):
    for path in days.glob("*.mp4"):
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "events.csv").write_text("\n".join(lines))
    run_mien("clips", tmp_path / "events.csv", "--output", tmp_path / "clips")
    return read_csv(tmp_path / "clips/manifest.csv")


@pytest.mark.parametrize(
    "lines",
    [
        [
            f"{OLD_BORIS_HEADER},Start (s),Stop (s),Diet",
            "o1,day0.mp4,24.000,pig1,calm,STATE,1.800,3.125,=a",
            "o1,day0.mp4,24.000,pig1,bark,POINT,4.000,4.000,=a",
            "o1,day0.mp4,24.000,No focal subject,calm,STATE,5.000,6.000,=a",
            "o1,day0.mp4,24.000,pig1,alert,STATE,11.000,13.000,=a",
            "o1,day1.mp4,24.000,pig2,calm,STATE,14.000,15.500,=a",
        ],
        [
            f"{NEW_BORIS_HEADER},Start (s),Stop (s),Diet",
            *(
                f"o1,Player #1:C:\\day0.mp4;C:\\day1.mp4,12.000;12.000,100,{event},=a"
                for event in (
                    "pig1,calm,101.800,103.125",
                    "pig1,alert,111.000,113.000",
                    "pig2,calm,114.000,115.500",
                )
            ),
        ],
    ],
)
def test_boris_times_run_on_across_media_files(days, tmp_path, lines):
    rows = cut_spans(days, tmp_path, *lines)
    assert [
        (Path(r["source"]).stem, r["start"], r["end"], r["group"], r["label"]) for r in rows
    ] == [
        ("day0", "1.8", "3.125", "pig1", "calm"),
        ("day0", "11.0", "12.0", "pig1", "alert"),
        ("day1", "0.0", "1.0", "pig1", "alert"),
        ("day1", "2.0", "3.5", "pig2", "calm"),
    ]
    assert dict(read_manifest(tmp_path / "clips", CLIPS).samples[0].metadata)["diet"] == "=a"
    with open_video(tmp_path / "clips" / rows[-1]["path"]) as clip:
        assert len(list(clip.read_frames())) == 15


def test_boris_export_that_omits_a_media_file_is_refused(days, tmp_path):
    lines = f"{OLD_BORIS_HEADER},Start (s),Stop (s)", "o1,day1.mp4,24.000,pig1,calm,STATE,13,14"
    with pytest.raises(MienError, match="start times are unknown"):
        cut_spans(days, tmp_path, *lines)


def test_boris_media_with_one_name_in_two_directories_is_refused(days, tmp_path):
    rows = (f"o{n},C:/pen{n}/day0.mp4,12.0,pig{n},calm,STATE,{n},{n + 1}" for n in (1, 2))
    with pytest.raises(MienError, match="matches both"):
        cut_spans(days, tmp_path, f"{OLD_BORIS_HEADER},Start (s),Stop (s)", *rows)


def test_raters_of_one_span_share_its_clip(days, tmp_path):
    lines = ["video,start,end,label,group,rater", "day0.mp4,0,2,calm,p1,ann"]
    cut_spans(days, tmp_path, *lines, "day0.mp4,0,2,alert,p1,bob", "day0.mp4,2,3,alert,p1,ann")
    votes = [sample.votes for sample in read_manifest(tmp_path / "clips", CLIPS).samples]
    assert votes == [{"calm": 1, "alert": 1}, {"alert": 1}]


def test_one_raters_overlapping_labels_are_refused(days, tmp_path):
    lines = ["video,start,end,label,group", "day0.mp4,0,5,calm,p1", "day0.mp4,1,2,alert,p2"]
    with pytest.raises(MienError, match="line 4: 'alert' overlaps 'calm' on line 2"):
        cut_spans(days, tmp_path, *lines, "day0.mp4,4,6,alert,p1")


def summarize_subjects(detector, days, tmp_path, text):
    (tmp_path / "subjects.csv").write_text(text)
    options = "--summary", tmp_path / "s.csv", "--bin", 1, "--subjects", tmp_path / "subjects.csv"
    videos = days / "day0.mp4", days / "day1.mp4"
    run_mien("predict", *videos, "--model", detector, "--end", 2, *options)
    return read_csv(tmp_path / "s.csv")


def test_subjects_are_named_by_region_or_track(detector, days, tmp_path, capsys):
    text = "subject,source,track,region,clock\nleft,day0.mp4,,0 0 80 120,2027-01-31 23:59:59\n"
    text += "absent,day0.mp4,9,,\n=two,day1.mp4,2,,\nelsewhere,day7.mp4,1,,"
    rows = summarize_subjects(detector, days, tmp_path, text)
    first = json.loads(capsys.readouterr().out.splitlines()[0])
    right_track = str(max(first["faces"], key=lambda face: face["box"][0])["track"])
    assert [(r["subject"], r["track"], r["seconds_visible"]) for r in rows[::2]] == [
        ("", right_track, "1.0"),
        ("absent", "", "0.0"),
        ("left", "", "1.0"),
        ("", "1", "1.0"),
        ("'=two", "", "1.0"),
    ]
    assert [row["clock"] for row in rows[5:7]] == ["2027-02-01T00:00:00.000", ""]


def test_two_faces_never_count_as_one_subject(detector, days, tmp_path, caplog):
    rows = summarize_subjects(detector, days, tmp_path, "subject,region\nboth,0 0 160 120")
    assert {row["seconds_visible"] for row in rows if row["subject"]} == {"0.0"}
    assert "80 faces stay unnamed" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("subject,track\na,1", "needs its source"),
        ("subject,source,track\na,day0.mp4,1\nb,day0.mp4,1", "same faces as line 2"),
        ("subject,source,clock\na,day0.mp4,01/02/2027 14:00", "write the date and time like"),
        ("subject,source\na,day7.mp4", "no row has a source among the inputs"),
        ("subject,video,track\na,day0.mp4,1", "has the column 'video'"),
    ],
)
def test_invalid_subject_file_is_refused(detector, days, tmp_path, text, message):
    with pytest.raises(MienError, match=message):
        summarize_subjects(detector, days, tmp_path, text)

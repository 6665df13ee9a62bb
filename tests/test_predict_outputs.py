"""Smoothed timelines, summaries and captions, from records with known values."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from helpers import read_csv

from mien.inference.records import create_face
from mien.inference.writers.captions import place_caption
from mien.inference.writers.summary import Summary
from mien.inference.writers.timeline import Timeline
from mien.io.images import Preprocessing
from mien.io.video import ALL_FRAMES
from mien.ops.boxes import compute_iou
from mien.serialization.metadata import ModelMetadata

CLOCK = "2027-01-31T14:00:00+01:00"
OUTPUTS = {"a": [1, 0], "b": [0, 1], "+": [1, 1], "0": [0, 0]}


def create_metadata(task="classification"):
    thresholds = [0.5, 0.5] if task in ("multilabel", "regression") else None
    return ModelMetadata(task, ["a", "b"], Preprocessing(48, True), target_parameters=thresholds)


def add_frames(aggregator, metadata, letters, times=None):
    """Add a live frame per letter, at 10 FPS by default. A space is a frame with no face."""
    for number, letter in enumerate(letters):
        outputs = [np.array(OUTPUTS[letter], float)] if letter != " " else []
        faces = [create_face(metadata, 1, np.ones(5), output) for output in outputs]
        time = times[number] if times else round(number / 10, 6)
        aggregator.add_record(
            {"source": "=camera", "frame": number, "time": time, "clock": CLOCK, "faces": faces}
        )
    aggregator.close()


@pytest.fixture
def list_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(Timeline, "_draw_chart", lambda *_: None)

    def list_episodes(letters, min_seconds, task="classification"):
        metadata = create_metadata(task)
        add_frames(
            Timeline(tmp_path / "t.csv", min_seconds, metadata, ALL_FRAMES), metadata, letters
        )
        rows = read_csv(tmp_path / "t.csv")
        return [(row["label"], float(row["start"]), float(row["end"])) for row in rows]

    return list_episodes


@pytest.mark.parametrize(
    ("letters", "min_seconds", "expected"),
    [
        ("baaaabaaaabbabbbbb", 0.3, [("a", 0, 1), ("b", 1, 1.8)]),
        ("aaaa  aaaa    aa", 0.3, [("a", 0, 1), ("a", 1.4, 1.6)]),
        ("abb", 0.5, [("b", 0, 0.3)]),
        ("aab a", 0, [("a", 0, 0.2), ("b", 0.2, 0.3), ("a", 0.4, 0.5)]),
    ],
)
def test_episodes_ignore_flicker_and_keep_change_times(
    list_episodes, letters, min_seconds, expected
):
    assert list_episodes(letters, min_seconds) == expected


def test_multilabel_episodes_are_smoothed_per_label(list_episodes):
    expected = [("a", 0, 1.2), ("b", 0.7, 1.2)]
    assert list_episodes("aa+a0aa+++++0000", 0.3, "multilabel") == expected


@pytest.mark.parametrize("seed", range(10))
def test_episodes_cover_the_track_and_have_the_minimum_length(list_episodes, seed):
    rng = np.random.default_rng(seed)
    letters = np.repeat(rng.choice(["a", "b"], 40), rng.integers(1, 7, 40))
    episodes = list_episodes(letters, 0.5)
    assert (episodes[0][1], episodes[-1][2]) == (0, len(letters) / 10)
    assert all(
        first[2] == second[1] and first[0] != second[0] for first, second in pairwise(episodes)
    )
    assert min(end - start for _, start, end in episodes) > 0.499


def read_summary(tmp_path, letters, bin_seconds, task="classification", times=None):
    metadata = create_metadata(task)
    add_frames(
        Summary(tmp_path / "s.csv", bin_seconds, metadata, ALL_FRAMES), metadata, letters, times
    )
    rows = read_csv(tmp_path / "s.csv")
    assert all(row.pop("clock").startswith("2027-01-31T14:00:00") for row in rows)
    assert {row.pop("source") for row in rows} == {"'=camera"}
    return list(rows[0])[4:], [list(map(float, row.values())) for row in rows]


def test_summary_splits_frames_at_bin_limits(tmp_path):
    columns, rows = read_summary(tmp_path, "aab  b", 0.25)
    assert columns == ["fraction_a", "fraction_b"]
    assert rows == [
        [1, 0, 0.25, 0.25, 0.8, 0.2],
        [1, 0.25, 0.5, 0.05, 0, 1],
        [1, 0.5, 0.6, 0.1, 0, 1],
    ]


def test_summary_weights_values_by_duration(tmp_path):
    columns, rows = read_summary(tmp_path, "ab ", None, "regression", [0, 0.3, 0.4])
    assert (columns, rows) == (["mean_a", "mean_b"], [[1, 0, 0.5, 0.4, 0.75, 0.25]])


def test_lost_connection_is_not_visible_time(tmp_path):
    _, [row] = read_summary(tmp_path, "aaaa", None, times=[0, 2, 60, 62])
    assert row[3] == 8


@pytest.mark.parametrize("seed", range(10))
def test_captions_cover_no_face_and_no_caption(seed):
    cells = np.random.default_rng(seed).permutation(np.mgrid[:8, :6].reshape(2, -1).T)[:12]
    boxes = obstacles = np.hstack([cells * 50, cells * 50 + 35])
    for box in boxes:
        corners = place_caption((70, 14), box, obstacles, (400, 300))
        assert (corners >= 0).all() and (corners[2:] <= (400, 300)).all()
        obstacles = np.vstack([obstacles, corners])
    assert not any(compute_iou(a[None], b[None]) for a, b in combinations(obstacles, 2))


def test_whole_image_caption_is_in_its_corner():
    box = np.array([0, 0, 200, 100])
    assert place_caption((70, 14), box, box[None], (200, 100)).tolist() == [0, 0, 70, 14]

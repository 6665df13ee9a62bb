"""The labels of each track over time, as episodes in a CSV file and as a chart."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from mien.errors import MienError, check_option
from mien.inference.records import Face
from mien.inference.writers.annotation import get_label_color
from mien.inference.writers.durations import FrameAggregator
from mien.inference.writers.episodes import LabelSmoother, Span
from mien.inference.writers.record_file import encode_csv, is_csv
from mien.io.files import open_atomic
from mien.io.video import FrameRange
from mien.serialization.metadata import ModelMetadata
from mien.tasks import REGRESSION, TASKS

_SUFFIXES = (".png", ".svg", ".pdf", ".csv")
_MAX_CHART_TRACKS = 60  # the longest are drawn


@dataclass(slots=True)
class Episode:
    """A period in which one track has one label. Fields are CSV columns, with times in seconds."""

    source: str
    track: int
    label: str
    start: float
    end: float


class Timeline(FrameAggregator):
    """Collects episodes from records, and writes them as a chart and a CSV file.

    Args:
        path: The chart or the CSV file. The other has the same stem.
        min_seconds: The minimum length of an episode. 0 disables smoothing.
        metadata: The model's metadata.
        frame_range: The analyzed frames of each video.

    Raises:
        MienError: If the suffix of `path` is not supported, or the model predicts no labels.
    """

    def __init__(
        self, path: Path, min_seconds: float, metadata: ModelMetadata, frame_range: FrameRange
    ) -> None:
        super().__init__(frame_range)
        expected = f"a file that ends in {' or '.join(_SUFFIXES)}"
        check_option(path.suffix.lower() in _SUFFIXES, "--timeline", expected, path)
        self._task, self._classes = TASKS[metadata.task], metadata.classes
        if self._task is REGRESSION:
            advice = "--summary F.csv has each track's values over time"
            raise MienError(f"--timeline shows labels, which a regression model lacks; {advice}")
        self._row_names: dict[str, str] = {}  # by label
        self.chart_path = path.with_suffix(".png") if is_csv(path) else path
        self.csv_path = path if is_csv(path) else path.with_suffix(".csv")
        self._min_seconds = min_seconds
        self._episodes: list[Episode] = []
        self._source, self._source_index = "", 0  # the index of its first episode
        self._smoothers: dict[int, dict[str, LabelSmoother]] = {}  # by track and row name
        self._visible_spans: dict[int, tuple[float, float]] = {}  # by track

    def add_frame(self, source: str, start: float, end: float, faces: list[Face]) -> None:
        self._source = source
        for track, (_, last_end) in list(self._visible_spans.items()):
            if start - last_end > self._min_seconds:  # a shorter gap is bridged
                self._finish_track(track)
        for face in faces:
            track, labels = face["track"] or 0, self._task.list_labels(face)
            first_start, last_end = self._visible_spans.get(track, (start, start))
            self._visible_spans[track] = first_start, end
            smoothers = self._smoothers.setdefault(track, {})
            for row_name in labels.keys() - smoothers.keys():
                smoothers[row_name] = LabelSmoother(self._min_seconds, first_start)
                if last_end > first_start:  # a multilabel model's label was absent until now
                    list(smoothers[row_name].add_frame(None, first_start, last_end))
            for row_name, smoother in smoothers.items():
                for span in smoother.add_frame(labels.get(row_name), start, end):
                    self._add_episode(track, row_name, span)

    def finish_source(self) -> None:
        for track in list(self._visible_spans):
            self._finish_track(track)
        episodes = self._episodes[self._source_index :]
        episodes.sort(key=lambda episode: (episode.start, episode.track, episode.label))
        self._episodes[self._source_index :], self._source_index = episodes, len(self._episodes)

    def write_files(self) -> None:
        header = [field.name for field in fields(Episode)]
        with open_atomic(self.csv_path) as file:
            file.write(encode_csv([header, *map(astuple, self._episodes)]))
        with warnings.catch_warnings(action="ignore"):  # about glyphs that the font lacks
            self._draw_chart(self._classes)

    def _finish_track(self, track: int) -> None:
        del self._visible_spans[track]
        for row_name, smoother in self._smoothers.pop(track).items():
            self._add_episode(track, row_name, smoother.finish())

    def _add_episode(self, track: int, row_name: str, span: Span) -> None:
        label, start, end = span
        if label is not None:
            self._episodes.append(Episode(self._source, track, label, start, end))
            self._row_names[label] = row_name

    def _draw_chart(self, classes: Sequence[str]) -> None:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch

        tracks: dict[tuple[str, int, str], list[Episode]] = defaultdict(list)
        for episode in self._episodes:
            tracks[episode.source, episode.track, self._row_names[episode.label]].append(episode)
        by_duration = sorted(tracks, key=lambda key: sum(e.end - e.start for e in tracks[key]))
        keys = sorted(by_duration[-_MAX_CHART_TRACKS:])
        with rc_context({"text.parse_math": False}):
            figure = Figure((10, 1.8 + 0.3 * len(keys)), layout="constrained")
            axes = figure.subplots()
            for row, key in enumerate(keys):
                spans = [(episode.start, episode.end - episode.start) for episode in tracks[key]]
                colors = [get_label_color(episode.label, classes) for episode in tracks[key]]
                axes.broken_barh(spans, (row - 0.4, 0.8), facecolors=colors)
            axes.set_yticks(range(len(keys)), [_format_track_name(*key) for key in keys])
            axes.set(xlabel="seconds", ylim=(max(1, len(keys)) - 0.5, -0.5))
            if len(keys) < len(tracks):
                axes.set_title(f"The longest {len(keys)} of {len(tracks)} tracks")
            patches = [Patch(color=get_label_color(name, classes)) for name in classes]
            figure.legend(patches, classes, loc="outside upper center", ncols=8, frameon=False)
            with open_atomic(self.chart_path) as file:
                figure.savefig(file, format=self.chart_path.suffix[1:].lower())


def _format_track_name(source: str, track: int, row_name: str) -> str:
    file_name = Path(source).name.encode(errors="replace").decode()[-40:]
    return ", ".join(filter(None, (file_name, f"track {track}", row_name)))

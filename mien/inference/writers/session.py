"""Coordination of all outputs of one `predict` command."""

import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import BinaryIO

from mien.errors import MienError, check_option
from mien.inference.records import Record
from mien.inference.writers.annotation import Annotator
from mien.inference.writers.durations import FrameAggregator
from mien.inference.writers.record_file import PreviousOutput, RecordWriter
from mien.inference.writers.timeline import Timeline
from mien.io.files import check_output_path
from mien.io.video import FrameRange
from mien.serialization.metadata import ModelMetadata

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutputOptions:
    """The values of the `predict` options with the same names, and whether input is live."""

    output: Path | None
    annotate: Path | None
    timeline: Path | None
    smooth: float
    summary: Path | None
    bin: float | None
    subjects: Path | None
    clock: str | None
    overwrite: bool
    resume: bool
    is_live: bool


class OutputSession(ExitStack):
    """Writes records to every requested output. All are validated before any is opened.

    Args:
        options: The requested outputs.
        roots: The paths on the command line.
        inputs: The files that `roots` expand to.
        metadata: The model's metadata.
        frame_range: The analyzed frames of each video.

    Attributes:
        remaining_inputs: The inputs from the resume point on, or all of them.

    Raises:
        MienError: If an output path is invalid, or the output file cannot be resumed.
    """

    def __init__(
        self,
        options: OutputOptions,
        roots: Sequence[Path],
        inputs: Sequence[Path],
        metadata: ModelMetadata,
        frame_range: FrameRange,
    ) -> None:
        super().__init__()
        self._options, self._metadata, directory = options, metadata, options.annotate
        self._aggregators: list[FrameAggregator] = []
        self._files = [options.output] if options.output else []
        if options.timeline:
            timeline = Timeline(options.timeline, options.smooth, metadata, frame_range)
            self._aggregators.append(timeline)
            self._files += [timeline.chart_path, timeline.csv_path]
        if options.summary:
            self._aggregators.append(_create_summary(options, inputs, metadata, frame_range))
            self._files.append(options.summary)
        self._annotator = Annotator(directory, roots, metadata, frame_range) if directory else None
        self._previous, self.remaining_inputs = None, inputs
        if options.resume and options.output and options.output.is_file():
            self._previous = PreviousOutput(options.output, inputs, metadata, frame_range)
            self.remaining_inputs = inputs[self._previous.resume_point.input_index :]
        self._prepare_output_paths([*inputs, *filter(None, [options.subjects])])
        self._has_error_records = self._are_renderers_open = False

    @property
    def has_failures(self) -> bool:
        """Whether any input could not be read or annotated."""
        return self._has_error_records or bool(self._annotator and self._annotator.failed_sources)

    def open(self) -> None:
        """Open the output file. On resume, the other outputs wait until it has been verified."""
        path, previous = self._options.output, self._previous
        file: BinaryIO = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
        if path:
            file = self.enter_context(path.open("r+b" if previous else "wb", buffering=0))
        resume_offset = previous.resume_point.byte_offset if previous else None
        arguments = self._metadata, resume_offset, self._options.is_live
        self._writer = RecordWriter(file, path or Path("stdout"), *arguments)
        if not previous:
            self._open_renderers()

    def write_record(self, record: Record) -> None:
        """Write a record to every output.

        Args:
            record: The next record of `remaining_inputs`.

        Raises:
            MienError: If it differs from the record that a resumed file has at this position.
        """
        self._writer.write_record(record)
        if self._are_renderers_open:
            self._render_record(record, keep_existing=False)
        elif not self._writer.is_verifying:
            self._open_renderers()

    def check_complete(self) -> None:
        """Finish verifying a resumed file after the last record, and render what is pending.

        Raises:
            MienError: If the file has more records than were predicted.
        """
        self._writer.check_complete()
        if not self._are_renderers_open:
            self._open_renderers()

    def _open_renderers(self) -> None:
        """Start the other outputs, and replay the records already in the file."""
        self._are_renderers_open = True
        for aggregator in self._aggregators:
            self.callback(aggregator.close)
        if self._annotator:
            self.enter_context(self._annotator)
        for record, is_finished in self._previous.read_records() if self._previous else ():
            if is_finished and "error" in record:
                log.error("mien: %s: %s (before --resume)", record["source"], record["error"])
            self._render_record(record, keep_existing=is_finished)

    def _render_record(self, record: Record, *, keep_existing: bool) -> None:
        self._has_error_records |= "error" in record
        for aggregator in self._aggregators:
            aggregator.add_record(record)
        if self._annotator:
            self._annotator.write_record(record, keep_existing=keep_existing)

    def _prepare_output_paths(self, inputs: Sequence[Path]) -> None:
        files, directory = self._files, self._options.annotate
        directories = [directory] if directory else []
        for first, second in combinations(files, 2):
            if first.resolve() == second.resolve():
                raise MienError(
                    f"{first}: two of --output, --timeline and --summary would write it"
                )
        overwrite = self._options.overwrite or self._previous is not None
        for target in files + directories:
            if target.exists():
                _check_not_input(target, inputs)
            check_output_path(target, overwrite=overwrite, directory=target == directory)
        for parent in [file.parent for file in files] + directories:
            parent.mkdir(parents=True, exist_ok=True)


def _create_summary(
    options: OutputOptions, inputs: Sequence[Path], metadata: ModelMetadata, frame_range: FrameRange
) -> FrameAggregator:
    # Imported here, since the manifest reader would add 20 ms to every start.
    from mien.inference.writers.subjects import SubjectNames, parse_clock
    from mien.inference.writers.summary import Summary

    assert options.summary
    names = SubjectNames(options.subjects, inputs) if options.subjects else None
    clocks = dict(names.clocks) if names else {}
    if options.clock:
        check_option(len(inputs) == 1, "the number of inputs with --clock", "1", len(inputs))
        if clocks:
            raise MienError(f"{options.subjects}: has a clock already, so --clock is ambiguous")
        clocks[str(inputs[0])] = parse_clock(options.clock, "--clock")
    return Summary(options.summary, options.bin, metadata, frame_range, names, clocks)


def _check_not_input(target: Path, inputs: Sequence[Path]) -> None:
    """Protect every input from being overwritten, including both a symlink and its target."""
    resolved = target.resolve()
    for path in inputs:
        if any(part.resolve().is_relative_to(resolved) for part in (path, path.parent)):
            raise MienError(f"{target}: is or holds the input {path}; choose another output")

"""The `predict` command."""

import logging
import os
import re
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from mien.cli.console import ArgumentParser
from mien.errors import MienError, check_option
from mien.pretrained import DEFAULT_MODEL

_DEFAULT_SMOOTH = 0.5  # seconds
_PREDICTOR_OPTIONS = ("smallest", "margin", "threshold", "region", "device")
_INCOMPATIBLE_OPTIONS = {
    "whole": ("annotate", "timeline", "summary"),
    **dict.fromkeys(("camera", "stream"), ("annotate", "clock", "resume", "start", "whole")),
}
_REQUIRED_OPTIONS = {"smooth": "timeline", **dict.fromkeys(("bin", "clock", "subjects"), "summary")}

log = logging.getLogger(__name__)


def _parse_arguments(parser: ArgumentParser, arguments: list[str]) -> Namespace:
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="an image, a video or a directory")
    add("--camera", type=int, metavar="N", help="analyze this camera, from 0, until stopped")
    add("--stream", metavar="URL", help="analyze this network stream until stopped")
    text = (
        f"a run, a checkpoint or an ONNX file; default: {DEFAULT_MODEL}, or none with your detector"
    )
    add("--model", help=text)
    add("--detector", default="auto", help="a run, a file, faces or none; default: the model's own")
    add("--device", default="cpu", help="cpu, cuda or cuda:N; default: cpu")
    add("--output", type=Path, metavar="F", help="a .jsonl or .csv file; default: JSONL on stdout")
    add("--annotate", type=Path, metavar="DIR", help="write copies with boxes and labels")
    add("--timeline", type=Path, metavar="F.png", help="draw each track over time, and write F.csv")
    text = f"the shortest episode of --timeline; default: {_DEFAULT_SMOOTH} s"
    add("--smooth", metavar="TIME", help=text)
    add("--summary", type=Path, metavar="F.csv", help="write one row per track and time bin")
    add("--bin", metavar="TIME", help="the bin length of --summary; default: each whole video")
    text = "subject IDs for --summary: rows of subject, and source and track, or region"
    add("--subjects", type=Path, metavar="F.csv", help=text)
    add("--clock", metavar="DATETIME", help="when the video starts, for clock times in --summary")
    parser.add_flag("--overwrite", "replace outputs that exist")
    parser.add_flag("--resume", "continue the --output of an interrupted command")
    text = "the frame stride: analyze one frame in N"
    add("--every", type=int, default=1, metavar="N", help=text)
    add("--start", metavar="TIME", help="in seconds or h:mm:ss")
    add("--end", metavar="TIME", help="default: the end of each video")
    parser.add_flag("--whole", "one record for each video, with a label for each track")
    add("--region", metavar="X1,Y1,X2,Y2", help="analyze only this rectangle, in pixels")
    add("--smallest", type=int, metavar="PIXELS", help="the minimum face size; default: 20 or more")
    text = "the minimum confidence of a detection; default: the detector's"
    add("--threshold", type=float, metavar="FRACTION", help=text)
    add("--margin", type=float, metavar="FRACTION", help="the crop margin; default: as in training")
    parser.add_import_option()
    options = parser.parse_intermixed_args(arguments)
    values = (*options.paths, options.model, options.detector)
    if any(re.match(r"\s*[a-zA-Z][\w+.-]+://", value or "") for value in values):
        parser.error("an input or a model is a URL; only --stream takes one")  # no password shown
    options.paths = list(map(Path, options.paths))
    options.live = options.stream if options.camera is None else options.camera
    if bool(options.paths) + (options.camera is not None) + (options.stream is not None) != 1:
        parser.error("give one of PATH, --camera and --stream")
    for name, incompatible_names in _INCOMPATIBLE_OPTIONS.items():
        if getattr(options, name) is not None and getattr(options, name) is not False:
            for other in filter(vars(options).get, incompatible_names):
                parser.error(f"--{other} does not work with --{name}")
    for name, required_name in _REQUIRED_OPTIONS.items():
        if getattr(options, name) and not getattr(options, required_name):
            parser.error(f"--{name} needs --{required_name}")
    if options.resume and (options.overwrite or not options.output):
        parser.error("--resume needs the --output file to continue, and no --overwrite")
    is_valid = not options.output or options.output.suffix.lower() in (".jsonl", ".csv")
    check_option(is_valid, "--output", "a file that ends in .jsonl or .csv", options.output)
    if options.region is not None:
        is_valid = bool(re.fullmatch(r"(\s*[0-9]+\s*,){3}\s*[0-9]+\s*", options.region))
        check_option(is_valid, "--region", "four integers, x1,y1,x2,y2", options.region)
        options.region = tuple(map(int, options.region.split(",")))
    return options


def run_predict(parser: ArgumentParser, arguments: list[str]) -> None:
    """Detect the faces in images, videos and live input, and classify their expressions."""
    options = _parse_arguments(parser, arguments)

    from mien.inference.predictor import Predictor
    from mien.inference.writers.session import OutputOptions, OutputSession
    from mien.io.video import FrameRange, parse_seconds

    times = {"start": 0.0, "end": float("inf"), "smooth": _DEFAULT_SMOOTH, "bin": None}
    for name, default in times.items():
        text = getattr(options, name)
        setattr(options, name, parse_seconds(text, f"--{name}") if text else default)
    frame_range = FrameRange(options.start, options.end, options.every)
    keywords = {name: getattr(options, name) for name in _PREDICTOR_OPTIONS}
    predictor = Predictor(options.model, options.detector, **keywords)
    inputs, options.is_live = predictor.list_inputs(*options.paths), options.live is not None
    if options.paths and not any(map(os.path.lexists, options.paths)):  # before replacing outputs
        raise MienError(f"{options.paths[0]}: no such file or directory")
    targets = OutputOptions(*(getattr(options, field.name) for field in fields(OutputOptions)))
    outputs = OutputSession(targets, options.paths, inputs, predictor.metadata, frame_range)
    if options.is_live:
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            signal.signal(signal.SIGHUP, signal.default_int_handler)  # a closed terminal stops it
        records = predictor.stream_live(options.live, every=options.every, end=options.end)
    else:
        remaining = outputs.remaining_inputs
        records = predictor.stream(*remaining, **vars(frame_range), whole=options.whole)
    if sys.stderr.isatty() and (options.output or not sys.stdout.isatty()):
        from tqdm import tqdm

        records = tqdm(records, unit=" records", leave=False)
    try:
        with outputs:
            outputs.open()
            with suppress(*[KeyboardInterrupt] * options.is_live):  # which is how live input ends
                for record in records:
                    outputs.write_record(record)
                    if "error" in record:
                        log.error("mien: %s: %s", record["source"], record["error"])
            outputs.check_complete()
    except (KeyboardInterrupt, OSError) as error:
        if not options.is_live:
            error.add_note(_get_resume_advice(options))
        raise
    if outputs.has_failures:
        raise SystemExit(1)


def _get_resume_advice(options: Namespace) -> str:
    if not options.output:
        return "only a command with --output can be continued, by --resume"
    replaced = " in place of --overwrite" if options.overwrite else ""
    return f"to continue {options.output}, repeat the command with --resume{replaced}"

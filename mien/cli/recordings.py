"""The commands for long recordings: `frames`, `prelabel` and `clips`."""

from pathlib import Path

from mien.cli.console import ArgumentParser
from mien.errors import check_option

_MAX_FRAME_COUNT, _MAX_CLIP_COUNT = 5000, 20_000
_PROMPT_MODEL = "google/owlvit-base-patch32"


def run_frames(parser: ArgumentParser, arguments: list[str]) -> None:
    """Extract diverse frames from recordings, to draw boxes on."""
    add = parser.add_argument
    add("videos", nargs="+", type=Path, metavar="VIDEO", help="a video, or a directory of them")
    add("--output", type=Path, required=True, metavar="DIR", help="a new directory")
    add("--count", type=int, default=200, help="the number of frames in all; default: 200")
    options = parser.parse_intermixed_args(arguments)
    count = options.count
    check_option(0 < count <= _MAX_FRAME_COUNT, "--count", f"from 1 to {_MAX_FRAME_COUNT}", count)

    from mien.data.recordings.frames import extract_frames

    frame_count = extract_frames(options.videos, options.output, count)
    note = " (no others differ from these)" if frame_count < count else ""
    print(f"{frame_count} frames in {options.output}{note}")


def run_prelabel(parser: ArgumentParser, arguments: list[str]) -> None:
    """Propose boxes from a text prompt or a detector, as training data for a detector."""
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="an image, a video or a directory")
    add(
        "--prompt", action="append", default=[], help="what to find, such as 'pig head'; repeatable"
    )
    text = f"with --prompt, a hub name or directory (default: {_PROMPT_MODEL}); or else a detector"
    add("--model", help=text)
    add("--output", type=Path, required=True, metavar="DIR", help="a new directory")
    add("--count", type=int, default=100, help="the number of video frames in all; default: 100")
    text = "the minimum score; default: adapted to each prompt, or the detector's"
    add("--threshold", type=float, metavar="FRACTION", help=text)
    text = "also scan N rows of tiles, for small objects; default: by the image size"
    add("--tiles", type=int, metavar="N", help=text)
    options = parser.parse_intermixed_args(arguments)
    count, threshold, tiles = options.count, options.threshold, options.tiles
    check_option(0 < count <= _MAX_FRAME_COUNT, "--count", f"from 1 to {_MAX_FRAME_COUNT}", count)
    is_valid = threshold is None or 0.01 <= threshold <= 1
    check_option(is_valid, "--threshold", "from 0.01 to 1", threshold)
    check_option(tiles is None or 0 <= tiles <= 6, "--tiles", "from 0 to 6", tiles)
    prompts = list(dict.fromkeys(filter(None, map(str.strip, options.prompt))))
    if not (prompts or (options.model and tiles is None)):
        parser.error("give a --prompt, or else a detector as --model and no --tiles")

    from mien.labelling.prelabel import prelabel_images

    settings = {"frame_count": count, "threshold": threshold, "tile_rows": tiles}
    model = options.model or _PROMPT_MODEL
    result = prelabel_images(options.paths, options.output, prompts, model, **settings)
    for prompt, value in result.thresholds.items():
        print(f"threshold for '{prompt}': {value:.3f}")
    print(f"{result.skipped_count} images had no confident box, and were left out")
    print(f"{result.box_count} model-labelled boxes in {result.image_count} images")


def run_clips(parser: ArgumentParser, arguments: list[str]) -> None:
    """Cut clips from long recordings: along tracks, or the labelled spans of a CSV file."""
    add = parser.add_argument
    text = "videos or directories; or one file of video,start,end,label,group, or from BORIS"
    add("paths", nargs="+", type=Path, metavar="PATH", help=text)
    add("--output", type=Path, required=True, metavar="DIR", help="a new directory")
    add("--detector", help="for videos: a detector's run or file, or faces")
    add("--model", help="for videos: prefer the clips with this model's highest uncertainty")
    add("--count", type=int, help="for videos: the number of clips in all; default: 200")
    add("--seconds", type=float, help="for videos: the length of a clip; default: 2")
    parser.add_import_option()
    options = parser.parse_intermixed_args(arguments)
    if options.detector or options.model:
        count = 200 if options.count is None else options.count
        seconds = 2 if options.seconds is None else options.seconds
        check_option(0 < count <= _MAX_CLIP_COUNT, "--count", f"from 1 to {_MAX_CLIP_COUNT}", count)
        check_option(0.5 <= seconds <= 120, "--seconds", "from 0.5 to 120", seconds)

        from mien.inference.predictor import Predictor
        from mien.labelling.track_clips import cut_track_clips

        predictor = Predictor(options.model or options.detector, options.detector or "auto")
        clip_count = cut_track_clips(options.paths, options.output, predictor, count, seconds)
    else:
        from mien.data.recordings.cutting import cut_clips
        from mien.io.containers import is_video

        path, *others = options.paths
        if others or options.count or options.seconds or path.is_dir() or is_video(path):
            parser.error("give videos with a --detector, or else one file of labelled spans")
        clip_count = cut_clips(path, options.output)
    print(f"{clip_count} clips, listed in {options.output / 'manifest.csv'}")

"""The commands that work on stored files: `ensemble`, `compare`, `report`, `export` and `cache`."""

import json
from collections import Counter
from pathlib import Path

from mien.cli.console import ArgumentParser, print_results
from mien.errors import check_option
from mien.io.cache_directory import get_cache_directory
from mien.io.files import check_output_path
from mien.serialization.paths import resolve_checkpoint


def run_ensemble(parser: ArgumentParser, arguments: list[str]) -> None:
    """Make a run whose model averages the probabilities of finished runs."""
    parser.add_argument("members", nargs="+", type=Path, metavar="RUN", help="runs on one split")
    parser.add_argument("--run_dir", type=Path, help="default: checkpoints/ensemble-<time>")
    parser.add_import_option()
    options = parser.parse_args(arguments)

    from mien.experiments.ensemble import write_ensemble
    from mien.runs.directory import RunDirectory, create_run_path

    run = RunDirectory(options.run_dir or create_run_path("ensemble"))
    names = [str(path.resolve()) for path in options.members]
    with run.lock(is_new=True):
        results = write_ensemble(list(map(RunDirectory, options.members)), names, run)
    print_results(results | {"run_directory": run.path}, "val", "test")


def run_compare(parser: ArgumentParser, arguments: list[str]) -> None:
    """Compare runs, with confidence intervals and paired tests against the first."""
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run, or a study's directory of seeds")
    add("--split", choices=("val", "test"), help="default: test, if all runs were scored on it")
    add("--metric", help="the metric of the verdicts; default: the task's first")
    parser.add_flag("--json", "print everything as JSON")
    options = parser.parse_intermixed_args(arguments)

    from mien.experiments.comparison import compare_runs
    from mien.runs.tables import format_markdown

    table = compare_runs(options.runs, options.split, options.metric)
    print(json.dumps(table, indent=1) if options.json else format_markdown(table).rstrip())


def run_report(parser: ArgumentParser, arguments: list[str]) -> None:
    """Write the report.html of a run or a study again."""
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's or a study's directory")
    parser.add_argument("--by", metavar="COLUMN", help="break a run's metrics down by this column")
    options = parser.parse_args(arguments)

    from mien.runs.directory import RunDirectory
    from mien.runs.results import RunSummary
    from mien.runs.study_summary import write_study_summary
    from mien.runs.tables import format_scores, list_target_scores

    run = RunDirectory(options.run)
    if options.by:
        summary = RunSummary.read(run)
        by_split = {split: summary.score_by(options.by, split) for split in summary.predictions}
        summary.write_report(run, (options.by, by_split))
        for split, by_value in by_split.items():
            print(f"{split} by {options.by}:")
            for value, scores in by_value.items():
                targets = [(f"  {name}", part) for name, part in list_target_scores(scores)]
                for name, part in [(value, scores), *targets]:
                    print(f"  {name}: {format_scores(part, summary.task.metrics)} (n={part['n']})")
    elif "study" in (results := run.read_results()):
        write_study_summary(run, results)
    else:
        RunSummary.read(run).write_report(run)
    print(run.report)


def run_export(parser: ArgumentParser, arguments: list[str]) -> None:
    """Write a model as one ONNX file, which `predict` runs without torch."""
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run, a checkpoint or a bundled model")
    add("--output", type=Path, required=True, metavar="F.onnx", help="the file to write")
    parser.add_flag("--overwrite", "replace it if it exists")
    text = "quantize it for speed; needs the run's data, or --data.root and the like"
    parser.add_flag("--int8", text)
    parser.add_import_option()
    options, overrides = parser.parse_known_args(arguments)
    if overrides and not options.int8:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    output = options.output
    check_option(output.suffix.lower() == ".onnx", "--output", "a file that ends in .onnx", output)
    check_option(options.run.suffix.lower() != ".onnx", "RUN", "a run or a checkpoint", options.run)
    check_output_path(output, overwrite=options.overwrite)

    if options.int8:
        from mien.training.int8_export import export_int8

        count, fp32, int8 = export_int8(options.run, output, overrides, options.allow_import)
        print(f"fp32 and int8, on {count} validation samples:")
        for name, score in fp32.scores.items():
            change = int8.scores[name] - score
            print(f"  {name}: {score:.4f} and {int8.scores[name]:.4f} ({change:+.4f})")
        print(f"  ms per sample: {fp32.milliseconds:.2f} and {int8.milliseconds:.2f}")
    else:
        from mien.serialization.onnx_export import export_model

        export_model(resolve_checkpoint(options.run), output)
    print(f"{output}: {output.stat().st_size / 1e6:.2f} MB")


def run_cache(parser: ArgumentParser, arguments: list[str]) -> None:
    """Show or clear the cache of decoded images and features."""
    parser.add_flag("--clear", "delete it; runs rebuild what they need")
    options = parser.parse_args(arguments)

    from mien.io.cache import list_cache_entries, remove_cache_entry

    sizes: Counter[str] = Counter()
    for entry in list_cache_entries():
        size = sum(file.stat().st_size for file in entry.glob("*"))
        if not options.clear or remove_cache_entry(entry):
            sizes[entry.name.partition("-")[0]] += size
    total_label = f"{'removed from' if options.clear else 'in'} {get_cache_directory()}"
    for label, size in (*sizes.most_common(), (total_label, sizes.total())):
        print(f"{size / 1e6:10.1f} MB  {label}")

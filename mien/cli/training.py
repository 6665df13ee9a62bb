"""The commands that take a config: `fit`, `validate`, `test`, `crossval` and `study`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import mien
from mien.cli.console import ArgumentParser, print_results
from mien.errors import check_option


def run_fit(parser: ArgumentParser, arguments: list[str]) -> None:
    """Train a model from a config, and score its best epoch on validation data."""
    add = parser.add_argument
    add("--run_dir", type=Path, metavar="RUN", help="default: checkpoints/<config>-<time>")
    add("--resume", type=Path, metavar="RUN", help="continue an interrupted run")
    add("--init_from", metavar="RUN", help="start from the weights of a run or of ferplus")
    options, overrides = _parse_arguments(parser, arguments)
    if not (options.config or options.resume):
        parser.error("fit needs --config or --resume")
    has_own_settings = options.config or options.init_from
    if options.resume and (has_own_settings or options.run_dir not in (None, options.resume)):
        parser.error("--resume takes no --config, --init_from or --run_dir: the run has its own")
    kwargs: Any = {"wandb": _get_wandb_options(options), "relaunch": True}
    if options.resume:
        kwargs["allow_import"] = options.allow_import
        results = mien.resume_training(options.resume, overrides, **kwargs)
    else:
        overrides += [f"--init_from={options.init_from}"] if options.init_from else []
        results = mien.train_model(options.config, overrides, options.run_dir, **kwargs)
    print_results(results, "val")


def run_validate(parser: ArgumentParser, arguments: list[str]) -> None:
    """Score a checkpoint on validation data."""
    _run_evaluation(parser, arguments, "val")


def run_test(parser: ArgumentParser, arguments: list[str]) -> None:
    """Score a checkpoint on test data."""
    _run_evaluation(parser, arguments, "test")


def _run_evaluation(parser: ArgumentParser, arguments: list[str], split: str) -> None:
    add = parser.add_argument
    add("--ckpt_path", type=Path, metavar="RUN/best.ckpt", help="the model to score")
    add("--run_dir", type=Path, metavar="RUN", help="a new directory; needed with other data")
    options, overrides = _parse_arguments(parser, arguments)
    if options.help:  # `audit` takes the same settings, and prints them
        from mien.training.api import audit_config

        audit_config(options.config, overrides, None)
    if not options.ckpt_path:
        parser.error(f"{parser.prog.split()[1]} needs --ckpt_path RUN/best.ckpt")
    kwargs: Any = {"split": split, "config": options.config, "allow_import": options.allow_import}
    kwargs["wandb"] = _get_wandb_options(options)
    results = mien.evaluate_checkpoint(options.ckpt_path, overrides, options.run_dir, **kwargs)
    print_results(results, split)


def run_crossval(parser: ArgumentParser, arguments: list[str]) -> None:
    """Cross-validate: train a run for each fold, and pool their predictions."""
    options, overrides = _parse_experiment_arguments(parser, arguments, "the config's, or 5")
    if not options.config:
        parser.error("crossval needs --config")
    kwargs = {"jobs": options.jobs, "wandb": _get_wandb_options(options)}
    print_results(mien.cross_validate(options.config, overrides, options.run_dir, **kwargs), "test")


def run_study(parser: ArgumentParser, arguments: list[str]) -> None:
    """Run a study's variants, seeds, sweeps and ensembles into one table."""
    parser.usage = "mien study STUDY --data.root DIR [options]"
    text = "train only the models that match this glob pattern"
    parser.add_argument("--only", action="append", default=[], metavar="NAME", help=text)
    # argparse could mistake the value of a setting, which it does not know, for this argument.
    name = arguments.pop(0) if arguments and not arguments[0].startswith("-") else None
    options, overrides = _parse_experiment_arguments(parser, arguments, "the study's, or one split")
    if name is None:
        parser.error("study needs its file first, as in `mien study cnn_sift/study`")

    from mien.experiments import jobs, study, study_file
    from mien.runs.directory import create_run_path
    from mien.runs.study_summary import format_study
    from mien.serialization.config_file import find_config
    from mien.training.overrides import convert_to_arguments
    from mien.training.trainers import configure_process

    content = study_file.read_study(find_config(name), list(map(find_config, options.config)))
    directory = options.run_dir or create_run_path(content.path.stem)
    with configure_process():
        runner = jobs.JobRunner(directory, options.jobs, _get_wandb_options(options))
        overrides = convert_to_arguments(overrides)
        if results := study.StudyRunner(content, runner, overrides, options.only).run():
            print(f"{format_study(results)}\nstudy directory: {directory}")
    runner.check_failures()


def _parse_experiment_arguments(
    parser: ArgumentParser, arguments: list[str], default_folds: str
) -> tuple[Namespace, list[str]]:
    add = parser.add_argument
    add("--run_dir", type=Path, metavar="DIR", help="give the same one again to resume")
    add("--folds", metavar="K", help=f"`groups` leaves out each in turn; default: {default_folds}")
    add("--repeats", type=int, metavar="N", help="draw the folds N times")
    add("--jobs", type=int, default=1, metavar="N", help="parallel runs, sharing GPUs or cores")
    add("--init_from", metavar="RUN", help="start each run from the weights of this one")
    options, overrides = _parse_arguments(parser, arguments)
    is_valid = options.folds in (None, "groups") or options.folds.isdecimal()
    check_option(is_valid, "--folds", "a number or `groups`", options.folds)
    settings = {"data.folds": options.folds, "data.repeats": options.repeats}
    settings["init_from"] = options.init_from
    return options, overrides + [f"--{k}={v}" for k, v in settings.items() if v is not None]


def _parse_arguments(parser: ArgumentParser, arguments: list[str]) -> tuple[Namespace, list[str]]:
    add = parser.add_argument
    add("--wandb", choices=("offline", "online"), help="log to Weights & Biases")
    add("--wandb_project", metavar="NAME", help="default: mien")
    add("--wandb_entity", metavar="NAME", help="default: your W&B default")
    add("--wandb_name", metavar="NAME", help="of the run or group; default: the directory's")
    parser.add_flag("--wandb_pictures", "also log images of the most confident errors")
    return parser.parse_with_settings(arguments)


def _get_wandb_options(options: Namespace) -> Any:
    names = options.wandb_project, options.wandb_entity, options.wandb_name
    return mien.WandbOptions(options.wandb, *names, options.wandb_pictures)

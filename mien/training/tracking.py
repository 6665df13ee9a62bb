"""Weights & Biases. Nothing is uploaded unless the mode is "online"."""

import logging
import os
import re
import shlex
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from pytorch_lightning.loggers import WandbLogger

from mien.errors import MienError, check_option
from mien.runs.directory import RunDirectory
from mien.serialization.config_file import Config
from mien.serialization.gallery import Gallery
from mien.serialization.json_file import read_json, write_json
from mien.tasks import TASKS

_NAME_FIELDS = ("project", "entity", "name")
_IDENTITY_FIELDS = ("id", *_NAME_FIELDS, "group", "job_type", "tags")
_TIMEOUT_SECONDS = 60  # to start a run, and to finish uploading it
_UNREACHABLE = re.compile("deadline exceeded|timed out", re.IGNORECASE)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WandbOptions:
    """Whether and where a run is logged to Weights & Biases.

    Args:
        mode: "offline" or "online". With None, only a run that was logged before is, offline.
        project: The project; by default `mien`.
        entity: The user or team; by default W&B's default.
        name: The run's name, or an experiment's group; by default the directory's name.
        log_images: Whether to log thumbnails of the most confident errors.
        identity: The id and group that an experiment assigns to one of its runs.
    """

    mode: Literal["offline", "online"] | None = None
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    log_images: bool = False
    identity: dict[str, Any] | None = None

    def check(self, run: RunDirectory) -> None:
        """Validate the options before `run` is created.

        Args:
            run: The run to log.

        Raises:
            MienError: If they contradict each other or its wandb.json, or W&B refuses them.
        """
        is_valid = self.mode in (None, "offline", "online")
        check_option(is_valid, "--wandb", "offline or online", self.mode)
        given = {name: value for name in _NAME_FIELDS if (value := getattr(self, name))}
        if self.log_images and not self.mode:
            raise MienError("--wandb_pictures needs --wandb offline or --wandb online")
        if run.wandb.exists() and not given.items() <= read_json(run.wandb).items():
            raise MienError(f"{run.wandb}: this run keeps the W&B project, entity and name it has")
        if given and not (self.mode or run.wandb.exists()):
            raise MienError(f"--wandb_{next(iter(given))} needs --wandb offline or --wandb online")
        if self.mode:
            import wandb

            try:
                wandb.Settings(project=self.project)
                if self.mode == "online":
                    wandb.login(verify=False)  # an outage must not stop the run
            except wandb.Error as error:
                raise MienError(f"--wandb {self.mode}: {error}") from error

    def create_identity(self, run: RunDirectory) -> dict[str, Any]:
        """Return the content of the wandb.json of `run`.

        Args:
            run: A run that has no wandb.json yet.

        Returns:
            Its W&B id, project, entity, name and mode.
        """
        return self.identity or {
            "id": uuid.uuid4().hex[:12],
            "project": self.project or os.environ.get("WANDB_PROJECT", "mien"),
            "entity": self.entity,
            "name": self.name or run.path.resolve().name,
            "mode": self.mode,
        }

    def assign_group(self, run: RunDirectory, experiment_directory: Path, variant: str) -> Self:
        """Return the options for one run of an experiment, whose runs share a W&B group.

        Args:
            run: The run.
            experiment_directory: The directory of its cross-validation or study.
            variant: Its model's name in a study; otherwise empty.

        Returns:
            A copy with the run's `identity`.
        """
        group = self.name or experiment_directory.resolve().name
        name = Path(group, run.path.relative_to(experiment_directory)).as_posix()
        is_fold = run.path.name.startswith("fold_")
        kind = "pooled" if run.list_folds() else "fold" if is_fold else "run"
        fields = {"name": name, "group": group, "job_type": (variant or kind)[:64], "tags": [kind]}
        identity = self.create_identity(run) | fields
        return replace(self, project=None, entity=None, name=None, identity=identity)


NO_TRACKING = WandbOptions()


@contextmanager
def track_run(options: WandbOptions, run: RunDirectory, config: Config) -> Iterator[Any]:
    """Start or continue the W&B run of `run`, and log its results at the end. For rank 0 only.

    Args:
        options: The command's options.
        run: The run, whose wandb.json identifies its W&B run.
        config: Its settings.

    Yields:
        A `WandbLogger`, or None if the run is not tracked.
    """
    identity = read_json(run.wandb)
    if not (identity or options.mode):
        yield None
        return
    if identity.get("mode") == "online" and not options.mode:
        log.info("W&B: recording offline; --wandb online would upload, as the run did before")
    identity = identity or options.create_identity(run)
    experiment = _start_run(identity, options.mode or "offline", run, config)
    if experiment.sweep_id:  # its agent decides these
        identity |= {key: getattr(experiment, key) for key in ("id", "project", "entity")}
    exit_code = 1
    try:
        write_json(run.wandb, identity)
        experiment.define_metric("*", step_metric="epoch")
        yield WandbLogger(experiment=experiment)
        _log_results(experiment, run, options.log_images)
        exit_code = 0
    finally:
        try:
            experiment.finish(exit_code)
        except TimeoutError:
            _log_sync_command(experiment)


def _start_run(identity: dict[str, Any], mode: str, run: RunDirectory, config: Config) -> Any:
    """Start a W&B run, offline if the server does not answer."""
    import wandb

    settings = wandb.Settings(
        console="off",
        quiet=True,
        init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", _TIMEOUT_SECONDS)),
        finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", _TIMEOUT_SECONDS)),
        finish_timeout_raises=True,
    )
    options: Any = {key: identity.get(key) for key in _IDENTITY_FIELDS}
    options |= {"mode": mode, "resume": "allow" if mode == "online" else None, "settings": settings}
    try:
        directory = run.path.absolute()  # a shared W&B service has its own working directory
        return wandb.init(dir=directory, config=config, allow_val_change=True, **options)
    except wandb.Error as error:
        wandb.teardown()  # releases the run's id and its files
        if mode == "offline" or not _UNREACHABLE.search(str(error)):
            raise MienError(f"--wandb {mode}: {error}") from error
    experiment = _start_run(identity, "offline", run, config)
    _log_sync_command(experiment)
    return experiment


def _log_sync_command(experiment: Any) -> None:
    log.warning(
        "W&B: the server did not answer in time, so the record is on disk; "
        "upload it later with `wandb sync --include-online %s`",
        shlex.quote(experiment.settings.sync_dir),
    )


def _log_results(experiment: Any, run: RunDirectory, log_images: bool) -> None:
    """Every model uses the same keys, so that runs line up in W&B's panels."""
    import wandb

    task = TASKS[(results := run.read_results())["task"]]
    thumbnails = Gallery.read(run.gallery).decode_thumbnails() if log_images else {}
    summary = {name: results[name] for name in ("protocol", task.postprocessor_name)}
    for split, predictions in run.read_predictions().items():
        metrics, rows = results[split], task.format_rows(predictions, split)
        for key in ("n", "split", "grouping", *task.metrics):
            summary[f"{split}/{key}"] = metrics[key]
        for key, value in metrics.get("baseline", {}).items():
            summary[f"{split}/baseline/{key}"] = value
        for target, scores in metrics.get("per_target", {}).items():
            summary |= {f"{split}/{key}/{target}": scores[key] for key in scores["intervals"]}
        for row in rows:
            del row["split"]
            if log_images:
                thumbnail = thumbnails.get(row["id"])
                row["picture"] = None if thumbnail is None else wandb.Image(thumbnail)
        cells: Any = [list(row.values()) for row in rows]
        panels: Any = {"predictions": wandb.Table(list(rows[0]), cells)}
        if "confusion" in metrics:
            summary[f"{split}/calibration_error"] = metrics["calibration_error"]["after"]
            panels["confusion"] = wandb.plot.confusion_matrix(
                y_true=predictions.y_true.tolist(),
                preds=predictions.y_pred.tolist(),
                class_names=predictions.classes,
                title=f"{split}/confusion",
            )
        experiment.log({f"{split}/{name}": panel for name, panel in panels.items()})
    experiment.summary.update(summary)

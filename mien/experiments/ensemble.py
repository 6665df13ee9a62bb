"""Joining finished runs into one whose model averages their probabilities."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mien.errors import MienError
from mien.io.files import write_text
from mien.models.architectures.ensemble import Ensemble
from mien.runs.directory import EVALUATED_SPLITS, RunDirectory
from mien.runs.results import add_results
from mien.serialization.config_file import Config, select_evaluation_config
from mien.serialization.gallery import Gallery
from mien.serialization.model import Model
from mien.serialization.paths import SHARED_BACKBONE_NAME
from mien.tasks import TASKS, Task


def write_ensemble(
    members: Sequence[RunDirectory], names: list[str], run: RunDirectory, has_model: bool = True
) -> dict[str, Any]:
    """Write an ensemble's run, evaluated on the splits that all its members were evaluated on.

    Args:
        members: Finished runs on one split.
        names: Their names in the ensemble's config.
        run: The locked directory to write.
        has_model: Whether to write best.ckpt, besides the results.

    Returns:
        The content of results.json.

    Raises:
        MienError: If the members differ in data, classes or preprocessing, or are detectors.
    """
    results = [member.read_finished_results() for member in members]
    for member, result in zip(members, results, strict=True):
        task, path = TASKS[result["task"]], member.path
        if not task.supports_ensembles:
            raise MienError(f"{path}: is a {task.name} run, whose outputs cannot be averaged")
        descriptions = {"task": "task", "classes": "classes", "fingerprint": "data or split"}
        for key, description in descriptions.items():
            if result[key] != results[0][key]:
                raise MienError(f"{path}: differs from {members[0].path} in its {description}")
    predictions = [member.read_predictions() for member in members]
    splits = [split for split in EVALUATED_SPLITS if all(split in part for part in predictions)]
    if not splits:
        raise MienError(f"{run.path}: its members share no scored split; run `validate` on each")
    means = {s: _average_outputs(task, [part[s] for part in predictions], members) for s in splits}
    postprocessors = {"": task.default_postprocessor}
    if "val" in means:
        folds = means["val"].group_by("fold").items()
        postprocessors = {name: task.fit_postprocessor(fold) for name, fold in folds}
    by_split = {split: task.apply_postprocessors(means[split], postprocessors) for split in splits}
    config = {"members": names, **select_evaluation_config(members[0].read_config())}
    fields = merge_run_metadata(results, splits) | {"seed": [item["seed"] for item in results]}
    ensemble_results = write_derived_run(run, members, config, fields, by_split, has_model)
    if members[0].splits.exists():
        write_text(run.splits, members[0].splits.read_text("utf-8"))
    return ensemble_results


def merge_run_metadata(results: Sequence[dict[str, Any]], splits: Sequence[str]) -> dict[str, Any]:
    """Return the fields of results.json that a run takes from its members' `results`.

    Args:
        results: Each member's results.json.
        splits: The splits whose descriptions to keep.

    Returns:
        The first member's fields, the total training time, and all backbones.
    """
    keys = results[0].keys() & {"task", "protocol", "fingerprint", "folds", "repeats", *splits}
    seconds = round(sum(result["training_seconds"] or 0 for result in results), 2)
    backbones = dict.fromkeys(result["backbone"] for result in results if result.get("backbone"))
    totals = {"training_seconds": seconds, "backbone": " + ".join(backbones) or None}
    return {key: results[0][key] for key in sorted(keys)} | totals


def write_derived_run(
    run: RunDirectory,
    members: Sequence[RunDirectory],
    config: Config,
    run_metadata: dict[str, Any],
    by_split: Mapping[str, Any],
    has_model: bool,
) -> dict[str, Any]:
    """Write the run of an ensemble or of pooled folds, and return its results.

    Args:
        run: The locked directory to write.
        members: The runs that it is derived from.
        config: The content of its config.yaml.
        run_metadata: Fields of its results.json.
        by_split: Its predictions on each split.
        has_model: Whether to write the members' ensemble as best.ckpt.

    Returns:
        The content of results.json.

    Raises:
        MienError: If the members' models differ in preprocessing or cropping.
    """
    name = (task := TASKS[run_metadata["task"]]).postprocessor_name
    postprocessors = dict(next(iter(by_split.values())).postprocessors)
    run_metadata = run_metadata | {name: task.merge_postprocessors(list(postprocessors.values()))}
    if "" not in postprocessors:
        run_metadata[f"fold_{name}s"] = postprocessors
    model = _create_ensemble_model(members, run_metadata[name]) if has_model else None
    run.write_config(config)
    if model:
        model.save(run.best)
        for digest in model.network.get_frozen_weights():  # folds now find it in best.ckpt
            (run.path / SHARED_BACKBONE_NAME.format(digest)).unlink(missing_ok=True)
    gallery = Gallery.merge(Gallery.read(member.gallery) for member in members)
    return add_results(run, run_metadata, by_split, gallery)


def _create_ensemble_model(members: Sequence[RunDirectory], postprocessor: Any) -> Model:
    first, *_ = models = [Model.load(member.best, mmap=True) for member in members]
    for member, model in zip(members, models, strict=True):
        prefix = f"{member.path}: differs from {members[0].path} in its"
        if model.metadata.preprocessing != first.metadata.preprocessing:
            raise MienError(f"{prefix} image size, colour or crop")
        if len({cropper and cropper.digest for cropper in (model.cropper, first.cropper)}) > 1:
            raise MienError(f"{prefix} detector or margin")
    return Model(
        Ensemble([model.network for model in models]),
        first.metadata.replace_postprocessor(postprocessor),
        first.training_record.merge(*(model.training_record for model in models)),
        first.detector,
    )


def _average_outputs(task: Task[Any], parts: list[Any], members: Sequence[RunDirectory]) -> Any:
    for part, member in zip(parts, members, strict=True):
        if not np.array_equal(part.get_column("label"), parts[0].get_column("label")):
            raise MienError(f"{member.predictions}: its rows differ from {members[0].predictions}")
    outputs = np.mean([task.apply_postprocessors(part, {}).outputs for part in parts], axis=0)
    samples = [sample._replace(anomaly=None) for sample in parts[0].samples]
    return task.predictions_type(parts[0].classes, samples, outputs)

"""Preparing a DataModule's data for a trained model."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mien.data.leakage import check_data_leakage
from mien.data.prepared import PreparedDataset
from mien.data.source import DataSource, prepare_dataset
from mien.data.split_file import restore_split
from mien.data.vocabulary import match_class
from mien.detection.cropping import FaceCropper
from mien.detection.framing import DEFAULT_MARGIN
from mien.errors import MienError, check_option
from mien.serialization.model import Model

if TYPE_CHECKING:
    from mien.datamodules.base import ImageDataModule

CROPPING_DEFAULTS = {"detector": "auto", "margin": DEFAULT_MARGIN}


def adapt_to_model[D: "ImageDataModule"](
    datamodule: D,
    model: Model,
    split: str,
    model_name: object = "the model",
    split_path: Path | None = None,
    cropping_overrides: list[str] | None = None,
) -> D:
    """Prepare data as `model` needs it. Data that it was not trained on is not split further.

    Args:
        datamodule: The data's options. It is left unchanged.
        model: The trained model.
        split: The split to evaluate on.
        model_name: The model's name in error messages.
        split_path: The splits.csv of the model's run.
        cropping_overrides: Which of `detector` and `margin` replace the model's own; by default
            those that are not at their defaults.

    Returns:
        A copy of `datamodule` with the prepared data.

    Raises:
        MienError: If the data has a class that the model lacks, or the model was trained on it.
    """
    changed = [key for key, value in CROPPING_DEFAULTS.items() if getattr(datamodule, key) != value]
    overrides = changed if cropping_overrides is None else cropping_overrides
    classes, record = model.metadata.classes, model.training_record
    task = model.metadata.task
    check_option(datamodule.task.name == task, "data.task", task, datamodule.task.name)
    source = replace(datamodule.uncropped_source, preprocessing=model.metadata.preprocessing)
    source = replace(source, is_evaluation_only=True)
    source = _select_cropping(datamodule, source, model, overrides)
    if source.fingerprint != record.fingerprint["data"]:
        source = source.drop_training_options()
    table, rule = source.table, source.rule
    if table.task and (unknown := [name for name in table.classes if name not in classes]):
        outputs = ", ".join(classes)
        raise MienError(f"{table.source}: the model has no output '{unknown[0]}', only {outputs}")
    if unknown := [name for name in table.classes if not match_class(name, classes)]:
        raise MienError(
            f"{table.source}: the model has no class '{unknown[0]}', only {', '.join(classes)}; "
            "rename it, or leave it out with --data.exclude"
        )
    is_training_data = source.fingerprint == record.fingerprint["data"]
    if is_training_data and not (rule.folds and rule.fold is None):
        data = restore_split(split_path, source, record.fingerprint) if split_path else None
        data = data or prepare_dataset(source)
    else:
        splits = rule.assign_evaluation_splits(table, split, ignore_given=is_training_data)
        rule = replace(rule, folds=None, fold=None, repeats=1)
        data = PreparedDataset(table, source.decoded, source.grouping.ids, splits, rule)
    if split not in data.splits:
        raise MienError(f"{table.source}: this run set no {split} data aside")
    check_data_leakage(data, split, record, model_name, match_altered=source.finds_related_images)
    return datamodule.replace_data(source, data)


def _select_cropping(
    datamodule: "ImageDataModule", source: DataSource, model: Model, overrides: list[str]
) -> DataSource:
    """Prefer the detector inside the model, since the file that it came from may have changed."""

    def is_other_data() -> bool:
        return source.fingerprint != model.training_record.fingerprint["data"]

    if "detector" in overrides:
        return datamodule.add_cropper(source)
    if model.cropper and datamodule.detector != "none":
        if source.raw_table.framing == "tight" and is_other_data():
            return source
        margin = datamodule.margin if "margin" in overrides else model.cropper.margin
        return replace(source, cropper=FaceCropper(model.cropper.detector, margin))
    if datamodule.detector == "auto":
        framing = model.metadata.framing
        takes_crops = framing is None or framing.is_face_crop
        if not (takes_crops and source.raw_table.framing and is_other_data()):
            return source
    return datamodule.add_cropper(source)

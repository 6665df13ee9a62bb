"""The current format numbers, and the migrations from every earlier format."""

import re
from pathlib import Path
from typing import Any

from mien.errors import MienError

CHECKPOINT_FORMAT, ONNX_FORMAT, RUN_FORMAT, CONFIG_FORMAT = 6, 4, 5, 1
_OLD_CLASS_PATH = re.compile(r"(?<![\w./])callbacks\.(loss_spike\.LossSpike|gamma_schedule\.Gamma)")
_DETECTOR_NETWORKS = ("dense", "smtcnn")
_FULL_CONFIG_KEYS = {"exclude", "group_pattern", "split_seed", "num_workers"}


def migrate_metadata(metadata: dict[str, Any], path: Path, *, is_onnx: bool) -> dict[str, Any]:
    """Add the fields that a checkpoint or an ONNX file of an earlier format lacks.

    Args:
        metadata: The checkpoint, or the ONNX file's metadata.
        path: The model file.
        is_onnx: False for a checkpoint. The two have separate format numbers.

    Returns:
        `metadata` in the current format.

    Raises:
        MienError: If its format is newer than this version of mien.
    """
    if _is_current(metadata["format"], ONNX_FORMAT if is_onnx else CHECKPOINT_FORMAT, path):
        return metadata
    task = "detection" if metadata["model"] in _DETECTOR_NETWORKS else "classification"
    defaults: dict[str, Any] = {"task": task, "temperature": 1.0, "scenes": False}
    defaults |= dict.fromkeys(("duration", "margin", "framing", "cropping", "target_parameters"))
    if is_onnx and task == "detection":
        preprocessing = metadata["detector"]["preprocessing"]
        return defaults | metadata | {"classes": ["face"], "preprocessing": preprocessing}
    if not is_onnx:
        defaults |= {"origin": [], "trained_embeddings": None, "hyper_parameters": {}}
        defaults["margin"] = (metadata.get("cropping") or {}).get("margin")
        defaults["scenes"] = "scenes" not in metadata and _is_scene_model(metadata, path)
    return defaults | metadata


def _is_scene_model(checkpoint: dict[str, Any], path: Path) -> bool:
    """Infer `scenes` from the run's config, or else from ImageEmotionDataModule's defaults."""
    if (config_path := path.with_name("config.yaml")).is_file():
        return b"datamodule: image_emotion" in config_path.read_bytes()
    preprocessing = checkpoint["preprocessing"]
    is_large_image = preprocessing["size"] >= 224 and preprocessing.get("frames", 1) == 1
    return is_large_image and not checkpoint.get("cropping")


def migrate_config(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """Migrate a config to the current format.

    Args:
        config: One file's settings. Without a `format` key they are of format 0.
        path: The config file.

    Returns:
        The settings, without `format`.

    Raises:
        MienError: If its format is newer than this version of mien.
    """
    config = dict(config)
    if _is_current(config.pop("format", 0), CONFIG_FORMAT, path):
        return config
    data = config.get("data", {})
    if path.name == "config.yaml" and data.keys() >= _FULL_CONFIG_KEYS:  # written by a run
        defaults: dict[str, Any] = {"copies": "identical", "detect_layout": False}
        if data.get("dataset") in ("ckplus", "jaffe"):
            defaults["detector"] = "none"
        if config.get("datamodule") != "face_boxes":
            defaults["task"] = "classification"  # even for labels that look continuous
        config["data"] = defaults | data
    return migrate_class_paths(config)


def migrate_class_paths(value: Any) -> Any:
    """Return `value` with the prefix `mien.` added to the class paths of mien's own callbacks.

    Args:
        value: A config, or any value in one.

    Returns:
        A copy with the current class paths.
    """
    if isinstance(value, dict):
        return {key: migrate_class_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(migrate_class_paths, value))
    return _OLD_CLASS_PATH.sub(r"mien.\g<0>", value) if isinstance(value, str) else value


def migrate_results(results: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the content of the results.json at `path` in the current format.

    Args:
        results: The stored results of a run or a study.
        path: Their file, for error messages.

    Returns:
        The results, with the task of the run and of each table.

    Raises:
        MienError: If its format is newer than this version of mien.
    """
    if not results or _is_current(results.get("format", 1), RUN_FORMAT, path):
        return results
    if results.get("format", 1) == 4:  # format 5 adds only `labels`, for model-labelled boxes
        return results
    for table in (*results.get("tables", ()), *results.get("sweeps", {}).values()):
        table["task"] = "classification"
    return results | {"task": "detection" if "threshold" in results else "classification"}


def _is_current(stored_format: object, current_format: int, path: Path) -> bool:
    if not isinstance(stored_format, int) or stored_format > current_format:
        raise MienError(f"{path}: has format {stored_format}, which needs a newer mien")
    return stored_format == current_format

"""Resolving a model's name, which is a run directory, a file or a bundled model, to a file."""

from pathlib import Path

from mien.pretrained import BUNDLED_MODELS

BEST_CHECKPOINT_NAME, FROZEN_CHECKPOINT_NAME = "best.ckpt", "frozen.ckpt"
SHARED_BACKBONE_NAME = "backbone-{}.ckpt"  # by digest, in the parent directory of folds


def resolve_checkpoint(path: Path) -> Path:
    """Return the best checkpoint of a run, the file itself, or else the bundled model so named.

    Args:
        path: A run directory, a file, or a bundled model's name.

    Returns:
        The model's file, which need not exist.
    """
    file = path / BEST_CHECKPOINT_NAME if path.is_dir() else path
    return file if file.is_file() else BUNDLED_MODELS.get(str(path), file)


def resolve_model_name(name: str) -> str:
    """Return a name that denotes the same model from any working directory.

    Args:
        name: A path, or a bundled model's name.

    Returns:
        An absolute path, or the bundled model's name.
    """
    path = Path(name).expanduser()
    return name if resolve_checkpoint(path) == BUNDLED_MODELS.get(name) else str(path.absolute())

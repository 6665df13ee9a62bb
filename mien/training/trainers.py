"""Creating Lightning Trainers with mien's defaults, and running them."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar, TQDMProgressBar
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.distributed import DistError

from mien.errors import Interrupted, MienError, check_option, describe_cause
from mien.runtime.hardware import select_precision, tune_process
from mien.runtime.processes import preload_worker_modules
from mien.serialization.checkpoint_file import read_checkpoint, write_checkpoint
from mien.serialization.paths import FROZEN_CHECKPOINT_NAME
from mien.training.launchers import detect_launcher

_PRECISIONS = ("bf16-mixed", "16-mixed", "32-true")
# gloo raises a plain RuntimeError for these
_PEER_LOST = re.compile("Connection (closed|reset)|Broken pipe|Timed out|remote process exited")
_IGNORED_WARNINGS = (
    ".*does not have many workers",  # a batch is gathered in one step, which workers would slow
    ".*LeafSpec",  # Lightning's own use of a deprecated torch class
    ".*`srun` command is available",
    ".*in eval mode at the start of training",  # a pretrained backbone's batch norms, on purpose
    ".*args parameter is intended to run from within Python",
)


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes atomically and never unpickles. Lightning's own may do neither."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if (path := Path(path)).with_name(FROZEN_CHECKPOINT_NAME).exists():
            checkpoint = checkpoint | {"frozen": {}}
        path.parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(checkpoint, path)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class _ProgressBars(TQDMProgressBar):
    def on_exception(self, *_: Any, **__: Any) -> None:
        for split in ("val", "test", "train"):  # an open bar would overwrite the error message
            with suppress(TypeError):  # for a bar that was never created
                getattr(self, f"{split}_progress_bar").close()


@contextmanager
def configure_process() -> Iterator[None]:
    """Tune the process for training, and silence Lightning's notices, until the block ends."""
    loggers = map(logging.getLogger, ("pytorch_lightning", "lightning_fabric"))
    levels = {logger: logger.level for logger in loggers}
    tune_process()
    preload_worker_modules()
    try:
        with warnings.catch_warnings():
            for logger in levels:
                logger.setLevel(logging.WARNING)
            for message in _IGNORED_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        torch.set_flush_denormal(False)
        for logger, level in levels.items():
            logger.setLevel(level)


def convert_to_list(value: Any) -> list[Any]:
    """Return a Trainer argument that may be None, one item or a list, as a list.

    Args:
        value: The argument.

    Returns:
        `value` itself if it is a list, and otherwise a new list.
    """
    return value if isinstance(value, list) else [value] if value else []


def create_trainer(options: dict[str, Any]) -> Trainer:
    """Create a Trainer from `options`, with any launcher's process layout.

    Args:
        options: Keyword arguments of `Trainer`.

    Returns:
        The Trainer, with mien's progress bars and checkpoint I/O.

    Raises:
        MienError: If Lightning refuses them, or the precision or strategy is unsupported.
    """
    layout, environment = detect_launcher()
    callbacks, plugins = (convert_to_list(options.get(key)) for key in ("callbacks", "plugins"))
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if options["enable_progress_bar"] is not False and not has_bar:
        callbacks = [*callbacks, _ProgressBars(refresh_rate=1 if sys.stderr.isatty() else 50)]
    fixed_options: dict[str, Any] = {
        "callbacks": callbacks,
        "plugins": [*plugins, *convert_to_list(environment), SafeCheckpointIO()],
        "precision": options["precision"] or select_precision(options["accelerator"]),
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "use_distributed_sampler": False,
    }
    try:
        trainer = Trainer(**options | layout | fixed_options)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise MienError(f"trainer: {error}") from error
    precision, strategy = trainer.precision, trainer.strategy
    check_option(precision in _PRECISIONS, "trainer.precision", " or ".join(_PRECISIONS), precision)
    # Ranks must rerun the command and hold entire models, which spawning and sharding do not.
    is_relaunching = isinstance(strategy, DDPStrategy) and strategy._start_method == "popen"
    is_supported = is_relaunching or isinstance(strategy, SingleDeviceStrategy)
    check_option(is_supported, "trainer.strategy", "auto or ddp", options.get("strategy"))
    return trainer


@contextmanager
def translate_trainer_errors(trainer: Trainer, advice: str) -> Iterator[None]:
    """Wrap a call of `trainer`: progress bars go to stderr, and its errors become one line.

    Args:
        trainer: The Trainer.
        advice: How to continue after an interruption.

    Raises:
        MienError: For a misconfiguration or a distributed failure; `Interrupted` for a stop.
    """

    def report_once(error: MienError) -> BaseException:  # for an error that all ranks have
        return error if trainer.is_global_zero else SystemExit(1)

    try:
        with redirect_stdout(sys.stderr):
            yield
    except OSError as error:
        error.add_note(advice)
        raise
    except SystemExit as error:  # Lightning would answer SIGTERM with exit status 0
        raise report_once(Interrupted(f"interrupted; {advice}")) from error
    except (MienError, MisconfigurationException) as error:
        raise report_once(MienError(str(error))) from error
    except RuntimeError as error:
        cause = describe_cause(error, max_length=600)
        if trainer.world_size > 1 and _PEER_LOST.search(str(error)):
            message = f"another process of this run died or stopped answering ({cause}); {advice}"
            raise report_once(Interrupted(message)) from error
        if str(error).startswith("Early stopping conditioned on"):
            raise report_once(MienError(f"trainer.callbacks: {cause}")) from error
        if isinstance(error, DistError | torch.OutOfMemoryError) or "NCCL" in str(error):
            # Other ranks may not have this error, so each reports its own.
            raise MienError(f"rank {trainer.global_rank}: {cause}") from error
        raise

"""Applying a config's `optimizer` and `lr_scheduler` to any module, as LightningCLI does."""

from typing import Any

from pytorch_lightning import LightningModule
from pytorch_lightning.cli import LRSchedulerCallable, OptimizerCallable
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from mien.errors import MienError


def override_optimizers(
    module: LightningModule,
    create_optimizer: OptimizerCallable | None,
    create_scheduler: LRSchedulerCallable | None,
) -> None:
    """Replace `module.configure_optimizers`, if either factory is given.

    Args:
        module: The module to change.
        create_optimizer: Maps parameters to an optimizer; by default the module's own is used.
        create_scheduler: Maps that optimizer to a scheduler, which steps after each epoch.

    Raises:
        MienError: If the module runs its optimizers itself.
    """
    if not (create_optimizer or create_scheduler):
        return
    name, configure_own = type(module).__name__, module.configure_optimizers
    if not module.automatic_optimization:
        reason = f"{name} runs its own optimizers"
        raise MienError(f"{reason}, so optimizer and lr_scheduler must be null")

    def configure_optimizers() -> Any:
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        optimizer = create_optimizer(parameters) if create_optimizer else configure_own()
        if not create_scheduler:
            return optimizer
        if not isinstance(optimizer, Optimizer):
            method = f"{name}.configure_optimizers"
            raise MienError(f"lr_scheduler needs {method} to return one optimizer")
        options: dict[str, Any] = {"scheduler": (scheduler := create_scheduler(optimizer))}
        if isinstance(scheduler, ReduceLROnPlateau):
            default = "val_accuracy" if scheduler.mode == "max" else "val_loss"
            options["monitor"] = getattr(scheduler, "monitor", default)
        return {"optimizer": optimizer, "lr_scheduler": options}

    module.configure_optimizers = configure_optimizers  # type: ignore[method-assign]

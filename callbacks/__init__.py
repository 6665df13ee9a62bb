"""Lightning callbacks."""

from mien.callbacks.gamma_schedule import GammaSchedule
from mien.callbacks.loss_spike import LossSpike

__all__ = ["GammaSchedule", "LossSpike"]

"""A small residual network, trained by Muon to minimize time to accuracy."""

from typing import Any

from mien.errors import check_option
from mien.io.images import Preprocessing
from mien.lightning_modules.classifier import ConfigurableLossModule
from mien.models.architectures.residual import Layout, ResidualNetwork
from mien.models.optimizers import Muon, check_optimizer_options


class Fast(ConfigurableLossModule):
    """A residual network for 48x48 faces."""

    def __init__(
        self,
        stem: int = 32,
        widths: tuple[int, ...] = (64, 128, 256),
        layout: Layout = "coarse",
        muon: bool = True,
        adam_lr: float = 0.003,
        momentum: float = 0.9,
        weight_decay: float = 0.05,
        **kwargs: Any,
    ) -> None:
        """`lr` is Muon's learning rate, for every convolution after the stem.

        Args:
            stem: The channel count of the first convolution.
            widths: The channel count of each stage.
            layout: `fine` pools later than `coarse`, for more accuracy at 2.3 times the FLOPs.
            muon: Whether to use Muon, instead of Adam for every parameter.
            adam_lr: Adam's learning rate, for the stem, the batch norms and the head.
            momentum: Muon's momentum.
            weight_decay: Muon's weight decay.
        """
        super().__init__(**kwargs)
        self.check_minimum(1, "stem", "widths")
        check_option(adam_lr > 0, "model.adam_lr", "above 0", adam_lr)
        check_optimizer_options(momentum, weight_decay)
        self._muon_options = momentum, weight_decay

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> ResidualNetwork:
        options = self.select_init_args("stem", "widths", "layout")
        return ResidualNetwork(class_count, preprocessing, **options)

    def configure_optimizers(self) -> Muon:
        _, *filters = (weight for weight in self.network.parameters() if weight.dim() == 4)
        return self.create_muon(filters if self.init_args.muon else [], *self._muon_options)

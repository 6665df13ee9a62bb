"""torchvision's GoogLeNet (Szegedy et al. 2015), trained from scratch."""

from torch import Tensor, nn

from mien.errors import check_option
from mien.io.images import Preprocessing
from mien.models.layers import scale_to_signed_range
from mien.models.network import Network

_MIN_SIZE = 64  # below it, the last batch norms get one value per channel from a single image


class GoogLeNet(Network):
    """GoogLeNet with its two auxiliary heads. Grayscale input is repeated to three channels."""

    name = "googlenet"
    class_layers = ("head", "trunk.aux1.fc2", "trunk.aux2.fc2")

    def __init__(self, class_count: int, preprocessing: Preprocessing) -> None:
        from torchvision import models

        super().__init__()
        size = preprocessing.size
        check_option(size >= _MIN_SIZE, "data.size", f"at least {_MIN_SIZE} for GoogLeNet", size)
        self.trunk = models.GoogLeNet(class_count, init_weights=False)
        self.head, self.trunk.fc = self.trunk.fc, nn.Identity()

    def compute_all_logits(self, images: Tensor) -> list[Tensor]:
        """Return the main logits, followed in training mode by those of the auxiliary heads."""
        outputs = self.trunk(scale_to_signed_range(images).expand(-1, 3, -1, -1))
        pooled, *auxiliary_logits = outputs if self.training else [outputs]
        return [self.head(pooled), *auxiliary_logits]

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        return self.compute_all_logits(images)[0]

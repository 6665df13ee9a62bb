"""A member or baseline of CNN-SIFT-AVG (Lin, Bai, Li and Li 2020). `ensemble` joins members."""

from typing import Any, Literal

import torch

from mien.errors import check_option
from mien.io.images import Preprocessing
from mien.lightning_modules.classifier import ConfigurableLossModule
from mien.models.architectures.cnn_sift import NEGATIVE_SLOPE, CnnSiftNetwork


class CnnSift(ConfigurableLossModule):
    """A CNN with an optional bag of SIFT keypoints. The defaults are member C2."""

    def __init__(
        self,
        dropout: tuple[float, float, float] = (0.1, 0.1, 0.4),
        codebook_size: int = 0,
        widths: tuple[int, int, int] = (64, 128, 256),
        hidden: int = 2048,
        sift_hidden: int = 4096,
        dense_dropout: float = 0.5,
        sift_penalty: float = 0.01,
        convs: tuple[int, int, int] = (2, 2, 2),
        dense_layers: int = 1,
        leak: float = NEGATIVE_SLOPE,
        init: Literal["uniform", "normal"] = "uniform",
        optimizer: Literal["adam", "sgd"] = "adam",
        **kwargs: Any,
    ) -> None:
        """`kwargs` are those of `ConfigurableLossModule`.

        Args:
            dropout: The dropout rate after each of the three convolutional stages.
            codebook_size: The number of SIFT k-means centers; 0 gives a C member, without SIFT.
            widths: The channel count of the three stages.
            hidden: The width of the layer before the head.
            sift_hidden: The width of the layer that reads the SIFT histogram.
            dense_dropout: The dropout rate after those two layers.
            sift_penalty: The L2 penalty on the weights of the SIFT layer.
            convs: The number of convolutions in each stage.
            dense_layers: The number of `hidden`-wide layers.
            leak: The negative slope of the leaky ReLU; 0 gives a ReLU.
            init: The weight initialization: PyTorch's uniform one, or He's normal one.
            optimizer: Adam, or SGD with momentum 0.9.
        """
        super().__init__(**kwargs)
        for name in ("dropout", "dense_dropout"):
            for rate in dropout if name == "dropout" else [dense_dropout]:
                check_option(0 <= rate < 1, f"model.{name}", "at least 0 and below 1", rate)
        self.check_minimum(1, "widths", "convs", "dense_layers", "hidden", "sift_hidden")
        self.check_minimum(0, "leak", "codebook_size", "sift_penalty")

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> CnnSiftNetwork:
        options = self.select_init_args("dropout", "codebook_size", "widths", "hidden", "convs")
        options |= self.select_init_args("sift_hidden", "dense_dropout", "dense_layers", "leak")
        network = CnnSiftNetwork(class_count, preprocessing, **options)
        if self.init_args.init == "normal":
            for layer in (*network.trunk, *network.dense):
                if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
                    torch.nn.init.kaiming_normal_(layer.weight)
        return network

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parameters = dict(self.named_parameters())
        has_sift = self.network.feature_count > 0
        penalized = [parameters.pop("network.bag.linear.weight")] if has_sift else []
        # Weight decay adds the penalty's gradient, and keeps the penalty out of the logged loss.
        groups: list[dict[str, Any]] = [
            {"params": list(parameters.values())},
            {"params": penalized, "weight_decay": 2 * self.init_args.sift_penalty},
        ]
        if self.init_args.optimizer == "sgd":
            return torch.optim.SGD(groups, self.lr, momentum=0.9)
        return torch.optim.Adam(groups, self.lr, fused=self.can_fuse_optimizer)

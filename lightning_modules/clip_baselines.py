"""The baselines of MA-LSTM: LBP-TOP, HOG-TOP, ELRCN and STC-NLSTM."""

from typing import Any, Literal

import torch

from mien.data.augmentation import Warp
from mien.data.prepared import PreparedDataset
from mien.datamodules import ImageDataModule
from mien.errors import MienError, check_option
from mien.io.images import Preprocessing
from mien.lightning_modules.classifier import ConfigurableLossModule
from mien.models.architectures.elrcn import Elrcn
from mien.models.architectures.stc_nlstm import StcNlstm
from mien.models.architectures.svm import Descriptor, TopSvm
from mien.models.optimizers import OptimizerConfig
from mien.serialization.model import Model


class _PrecomputedFeatureModule(ConfigurableLossModule):
    modality = "clips"

    def configure_from_datamodule(self, datamodule: ImageDataModule) -> None:
        view = self.init_args.test_view
        check_option(view == "plain", "model.test_view", "plain for this model", view)
        if datamodule.transforms or datamodule.warp != Warp():
            raise MienError("this model takes no augmentation; unset data.warp and data.transforms")
        self._train_count = len(datamodule.data.get_indices("train"))


class SvmBaseline(_PrecomputedFeatureModule):
    """One-vs-rest SVMs, which scikit-learn fits before the first epoch. That only measures them."""

    def __init__(
        self, descriptor: Descriptor = "lbp", degree: int = 2, cost: float = 1.0, **kwargs: Any
    ) -> None:
        """`kwargs` are those of `ConfigurableLossModule`.

        Args:
            descriptor: LBP-TOP or HOG-TOP.
            degree: The degree of the polynomial kernel; 1 is linear.
            cost: The SVM's regularization parameter C.
        """
        super().__init__(**kwargs)
        check_option(1 <= degree <= 5, "model.degree", "from 1 to 5", degree)
        check_option(cost > 0, "model.cost", "above 0", cost)

    def configure_from_source(self, source: Model, source_name: object) -> None:
        raise MienError(f"{source_name}: an SVM cannot start from another model")

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> TopSvm:
        options = self.select_init_args("descriptor", "degree")
        return TopSvm(class_count, preprocessing, **options, clips=self._train_count)

    def initialize_network(self, network: Any, data: PreparedDataset) -> None:
        features = network.compute_features(data.decoded.pixels)[data.get_indices("train")]
        targets = self.task.encode_targets(data.get_samples("train"), data.table.classes)
        cost, is_balanced = self.init_args.cost, self.init_args.class_weights
        network.fit_classifiers(torch.tensor(features), targets, cost, balanced=is_balanced)

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), lr=0)


class ElrcnBaseline(_PrecomputedFeatureModule):
    """VGG-16 on optical-flow features and an LSTM, trained by Adam."""

    def __init__(
        self, width: int = 64, dense: int = 4096, hidden: int = 3000, **kwargs: Any
    ) -> None:
        """`kwargs` are those of `ConfigurableLossModule`.

        Args:
            width: The channel count of VGG-16's first stage.
            dense: The units of its fully connected layers.
            hidden: The LSTM's hidden size.
        """
        super().__init__(**kwargs)
        self.check_minimum(1, "width", "dense", "hidden")

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> Elrcn:
        sizes = self.select_init_args("width", "dense", "hidden")
        return Elrcn(class_count, preprocessing, **sizes)

    def configure_optimizers(self) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameters(), self.lr, fused=self.can_fuse_optimizer)


class StcNlstmBaseline(ConfigurableLossModule):
    """A 3D CNN with a nested LSTM."""

    modality = "clips"

    def __init__(
        self,
        widths: tuple[int, ...] = (32, 64, 128, 256),
        hidden: int = 128,
        optimizer: Literal["sgd", "adamw"] = "sgd",
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        **kwargs: Any,
    ) -> None:
        """`kwargs` are those of `ConfigurableLossModule`.

        Args:
            widths: The channel count of each block.
            hidden: The hidden size of every LSTM.
            optimizer: The optimizer.
            momentum: SGD's momentum.
            weight_decay: The weight decay.
        """
        super().__init__(**kwargs)
        self.check_minimum(1, "widths", "hidden")
        self.optimizer_config = OptimizerConfig(optimizer, momentum, weight_decay)

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> StcNlstm:
        return StcNlstm(class_count, preprocessing, **self.select_init_args("widths", "hidden"))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer_config(self.parameters(), self.lr, fused=self.can_fuse_optimizer)

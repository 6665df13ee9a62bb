"""Training face detectors: the paper's SMTCNN cascade, and a stronger one-stage network."""

import logging
from typing import Any, Literal

import torch
from torch import Tensor

from mien.data.patches import PatchBatch
from mien.errors import check_option
from mien.io.images import Preprocessing
from mien.lightning_modules.base import BaseModule
from mien.lightning_modules.detection_evaluator import DetectionEvaluator
from mien.lightning_modules.metrics import MaskedMeans
from mien.models.architectures.dense import DenseDetector
from mien.models.architectures.smtcnn import Smtcnn
from mien.models.backbones import BackboneFeatureMaps, create_backbone, describe_feature_maps
from mien.models.losses import detection
from mien.models.optimizers import Muon, OptimizerConfig
from mien.serialization.model import Model

log = logging.getLogger(__name__)


class DetectorModule(BaseModule, DetectionEvaluator):
    """A detector, whose confidence threshold is chosen on validation data after training."""

    modality, epoch_metric_names = "boxes", ("loss",)

    def __init__(self, least_precision: float = 0.0, **kwargs: Any) -> None:
        """`kwargs` are those of `BaseModule`.

        Args:
            least_precision: The minimum validation precision at the chosen threshold.
        """
        super().__init__(**kwargs)
        is_valid = 0 <= least_precision <= 1
        check_option(is_valid, "model.least_precision", "from 0 to 1", least_precision)
        self.postprocessor_options = {"min_precision": least_precision}

    def configure_from_datamodule(self, datamodule: Any) -> None:
        self.patch_size, self.min_face_size = datamodule.patch_size, datamodule.min_face_size

    def compute_batch_loss(self, batch: PatchBatch) -> Tensor:
        """Compute the detector's loss.

        Args:
            batch: Patches with their boxes.

        Returns:
            The mean loss.
        """
        raise NotImplementedError

    def _run_step(self, batch: PatchBatch, metrics: MaskedMeans) -> Tensor:
        loss = self.compute_batch_loss(batch)
        metrics.update(batch.weights > 0, loss.detach().expand(len(batch.weights)))
        return loss * batch.weights.sum()

    def training_step(self, batch: PatchBatch, batch_idx: int) -> Tensor:
        return self._run_step(batch, self.train_metrics)

    def validation_step(self, batch: Any, batch_idx: int = 0) -> None:
        if self.trainer.state.fn == "fit":
            self._run_step(batch, self.val_metrics)
        else:
            self.test_step(batch)


class Cascade(DetectorModule):
    """P-Net trains on random windows, and then R-Net on P-Net's proposals."""

    network: Smtcnn

    def __init__(
        self,
        pnet_epochs: int = 30,
        crops: int = 16,
        optimizer: Literal["sgd", "adamw"] = "sgd",
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        keep: Literal["last"] = "last",
        **kwargs: Any,
    ) -> None:
        """`kwargs` are those of `DetectorModule`.

        Args:
            pnet_epochs: The first epochs, which train P-Net; at most half of the run.
            crops: The number of windows that a step samples per patch.
            optimizer: The optimizer.
            momentum: SGD's momentum.
            weight_decay: The weight decay.
            keep: The last epoch is kept, since the two stages' losses are not comparable.
        """
        super().__init__(keep=keep, **kwargs)
        self.check_minimum(1, "pnet_epochs", "crops")
        self.pnet_epochs, self.window_count = pnet_epochs, crops
        self.optimizer_config = OptimizerConfig(optimizer, momentum, weight_decay)

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> Smtcnn:
        return Smtcnn(class_count, preprocessing, smallest=self.min_face_size)

    @property
    def _rnet_start_epoch(self) -> int:
        max_epochs = self.trainer.max_epochs or -1
        return min(self.pnet_epochs, max_epochs // 2) if max_epochs > 0 else self.pnet_epochs

    @property
    def _is_rnet_stage(self) -> bool:
        return self.current_epoch >= self._rnet_start_epoch

    @property
    def _inactive_parameters(self) -> list[Tensor]:
        return list((self.network.pnet if self._is_rnet_stage else self.network.rnet).parameters())

    def on_fit_start(self) -> None:
        max_epochs = self.trainer.max_epochs
        check_option(max_epochs != 1, "trainer.max_epochs", "at least 2 for two stages", max_epochs)

    def on_train_end(self) -> None:
        if self.current_epoch <= self._rnet_start_epoch and self.trainer.is_global_zero:
            log.warning(
                "The run ended before R-Net was trained, so this detector is not usable yet"
            )

    def get_stage_epochs(self, epoch: int) -> range:
        start, stop = self._rnet_start_epoch, super().get_stage_epochs(epoch).stop
        return range(start, stop) if epoch >= start else range(start)

    def compute_batch_loss(self, batch: PatchBatch) -> Tensor:
        count, is_rnet = self.window_count, self._is_rnet_stage
        with torch.no_grad():
            near_boxes = detection.sample_windows_near_boxes(batch.boxes, count)
            uniform = detection.sample_random_windows(batch.images, 1 if is_rnet else count)
            candidates = [near_boxes, uniform]
            if is_rnet:
                candidates.append(self.network.generate_proposals(batch.images))
            image_indices, windows = map(torch.cat, zip(*candidates, strict=True))
            kinds, offsets = detection.label_windows(image_indices, windows, batch.boxes)
            rows = detection.sample_balanced_windows(kinds, count * len(batch.images))
        inputs = batch.images, image_indices[rows], windows[rows]
        outputs = self.network.classify_windows(*inputs, refine=is_rnet)
        unused = sum(weight.sum() for weight in self._inactive_parameters)  # DDP waits for them all
        return detection.compute_cascade_loss(outputs, kinds[rows], offsets[rows]) + 0 * unused

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        for weight in self._inactive_parameters:
            weight.grad = None  # or momentum and weight decay would still change it

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer_config(self.parameters(), self.lr, fused=self.can_fuse_optimizer)


class Dense(DetectorModule):
    """A one-stage, anchor-free detector."""

    network: DenseDetector

    def __init__(
        self,
        backbone: str | None = None,
        weights: str | None = None,
        width: int = 48,
        adam_lr: float = 0.003,
        compact: bool = False,
        roll: bool = False,
        **kwargs: Any,
    ) -> None:
        """`lr` is Muon's learning rate, for the convolutions that are trained from scratch.

        Args:
            backbone: A convolutional timm model; by default a small network, from scratch.
            weights: A file of the backbone's weights, instead of a download.
            width: The channel count of the feature pyramid.
            adam_lr: Adam's learning rate, for a pretrained backbone, the norms and the last layer.
            compact: Whether the small network has 40% of the multiply-adds. Not for a `backbone`.
            roll: Whether to learn each face's rotation from `data.warp.rotate`, so that `predict`
                can level its crops. The faces in the training images must be mostly upright.
        """
        super().__init__(**kwargs)
        self.check_minimum(1, "width")
        check_option(adam_lr > 0, "model.adam_lr", "above 0", adam_lr)
        self._source_arguments: dict[str, Any] = {}

    def configure_from_source(self, source: Model, source_name: object) -> None:
        if isinstance(source.network, DenseDetector):
            self._source_arguments = source.network.arguments

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> DenseDetector:
        arguments = self.select_init_args("width", "compact", "roll")
        arguments |= {"backbone": None, **self._source_arguments}
        arguments |= {"largest": round(0.8 * self.patch_size), "smallest": self.min_face_size}
        if self._source_arguments or not self.init_args.backbone:
            return DenseDetector(class_count, preprocessing, **arguments)
        backbone = create_backbone(self.init_args.backbone, self.init_args.weights)
        arguments["backbone"] = describe_feature_maps(backbone, self.patch_size, 3)
        network = DenseDetector(class_count, preprocessing, **arguments)
        assert isinstance(network.trunk, BackboneFeatureMaps)
        network.trunk.body.load_state_dict(backbone.weights)
        return network

    def set_model(self, model: Model) -> None:
        super().set_model(model)
        blank = torch.zeros(1, model.metadata.preprocessing.shape[2], 64, 64)
        self.freeze_unused_parameters(lambda: self.network(blank)[1])

    def compute_batch_loss(self, batch: PatchBatch) -> Tensor:
        cells, logits, boxes = self.network(batch.images)
        return detection.compute_dense_loss(cells, logits, boxes, batch.boxes, batch.rolls)

    def configure_optimizers(self) -> Muon:
        weights, skipped = self.network.named_parameters(), ("trunk.body.", "output.")
        eligible = (weight for name, weight in weights if not name.startswith(skipped))
        filters = [weight for weight in eligible if weight.dim() == 4 and weight.shape[1] > 3]
        return self.create_muon(filters, momentum=0.9, weight_decay=0.05)

"""Expression in clips by MA-LSTM (Wen et al. 2021)."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mien.data.sampling import Batch, MappedArray
from mien.datamodules.base import get_run_seed
from mien.errors import MienError, check_option
from mien.io.cache import get_array_path
from mien.io.images import Preprocessing, get_middle_frame
from mien.lightning_modules.classifier import ConfigurableLossModule
from mien.models.architectures.frame_encoders import TimmEncoder
from mien.models.architectures.ma_lstm import Attention, MaLstmNetwork, MotionHead
from mien.models.architectures.residual import ResidualNetwork
from mien.models.backbones import create_backbone, describe_feature_maps
from mien.models.layers import split_frames
from mien.models.losses.grouping import compute_grouping_loss, find_peaks
from mien.models.optimizers import OptimizerConfig
from mien.serialization.model import Model

_GROUPING_STEP_COUNT, _GROUPING_LR = 100, 1e-3
_MAX_STATISTICS_CLIP_COUNT = 1000


class MaLstm(ConfigurableLossModule):
    """Channel-grouping attention on each frame, and then an LSTM."""

    modality = "clips"
    network: MaLstmNetwork

    def __init__(
        self,
        backbone: str = "paper",
        weights: str | None = None,
        widths: tuple[int, int, int, int] = (64, 128, 256, 512),
        backbone_lr: float = 1.0,
        attention: bool = True,
        regions: int = 3,
        hidden: int = 128,
        motion: bool = False,
        plain_epochs: int = 5,
        grouping_weight: float = 0.1,
        optimizer: Literal["sgd", "adamw"] = "sgd",
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        **kwargs: Any,
    ) -> None:
        """With `init_from`, the frame encoder is that model's, whatever `backbone` says.

        Args:
            backbone: `paper` for the paper's residual network, or the name of a timm model.
            weights: A file of a timm model's weights, instead of a download.
            widths: The channel count of the paper's four stages.
            backbone_lr: The backbone's learning rate, as a fraction of `lr`; 0 freezes it.
            attention: Whether to use the attention module.
            regions: The number of attention masks.
            hidden: The LSTM's hidden size.
            motion: Whether to add logits from the features' temporal variation.
            plain_epochs: The epochs on cross-entropy alone, after which channels are grouped.
            grouping_weight: The weight of the grouping loss from then on.
            optimizer: The optimizer.
            momentum: SGD's momentum.
            weight_decay: The weight decay.
        """
        super().__init__(**kwargs)
        self.check_minimum(1, "widths", "regions", "hidden")
        self.check_minimum(0, "backbone_lr", "plain_epochs", "grouping_weight")
        self.optimizer_config = OptimizerConfig(optimizer, momentum, weight_decay)
        self._arguments: dict[str, Any] = {
            "encoder": {"kind": "paper", "widths": list(widths)},
            "pretrained": False,
            "regions": regions if attention else 0,
            "hidden": hidden,
            "motion": motion,
        }

    def configure_from_source(self, source: Model, source_name: object) -> None:
        if isinstance(source.network, ResidualNetwork):
            encoder = {"kind": "residual", **source.network.arguments}
        elif isinstance(source.network, MaLstmNetwork):
            encoder = source.network.arguments["encoder"]
        else:
            reason = "MA-LSTM starts only from its own kind, or a `fast` model"
            raise MienError(f"{source_name}: {reason}")
        self._arguments |= {"encoder": encoder, "pretrained": True}

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> MaLstmNetwork:
        arguments, backbone = self._arguments, None
        if self.init_args.backbone != "paper" and not arguments["pretrained"]:
            backbone = create_backbone(self.init_args.backbone, self.init_args.weights)
            encoder = {"kind": "timm", **describe_feature_maps(backbone, preprocessing.size, 1)}
            arguments = arguments | {"encoder": encoder, "pretrained": True}
        network = MaLstmNetwork(class_count, preprocessing, **arguments)
        if backbone and isinstance(network.encoder, TimmEncoder):
            network.encoder.trunk.body.load_state_dict(backbone.weights)
        regions, width = arguments["regions"], network.encoder.width
        check_option(regions <= width, "model.regions", f"at most the {width} channels", regions)
        return network

    def set_model(self, model: Model) -> None:
        super().set_model(model)
        self.network.encoder.trunk.requires_grad_(self.init_args.backbone_lr > 0)
        _, size, channel_count = model.metadata.preprocessing.shape
        blank = torch.zeros(1, channel_count, 2 * size, size)
        self.freeze_unused_parameters(lambda: self.network.compute_logits_and_masks(blank)[0])

    def compute_outputs(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        logits, masks = self.network.compute_logits_and_masks(batch.images)
        if masks is None or self.current_epoch < self.init_args.plain_epochs:
            return logits, 0.0
        grouping_losses = compute_grouping_loss(masks).view(len(logits), -1).mean(dim=1)
        return logits, self.init_args.grouping_weight * grouping_losses

    def on_train_epoch_start(self) -> None:
        # Both depend on the weights alone, so a resumed run computes the same.
        motion, attention = self.network.motion, self.network.attention
        if motion and not motion.scale.any():
            self._fit_on_rank_zero(motion, self._standardize_motion)
        if attention and self.current_epoch == self.init_args.plain_epochs:
            self._fit_on_rank_zero(attention, self._group_channels)
        super().on_train_epoch_start()

    def _fit_on_rank_zero(self, submodule: Any, fit: Callable[[Any], None]) -> None:
        if self.trainer.is_global_zero:
            fit(submodule)
        weights = {name: value.cpu() for name, value in submodule.state_dict().items()}
        submodule.load_state_dict(self.trainer.strategy.broadcast(weights))

    def _standardize_motion(self, motion: MotionHead) -> None:
        statistics = self._collect_statistics(motion.compute_statistics, use_all_frames=True)
        motion.fit_standardization(torch.cat(statistics))

    def _group_channels(self, attention: Attention) -> None:
        """Cluster the channels by their peak positions, and fit each region to its cluster."""
        from sklearn.cluster import KMeans

        statistics = self._collect_statistics(lambda maps, _: (maps.mean((2, 3)), find_peaks(maps)))
        pooled, peaks = map(torch.cat, zip(*statistics, strict=True))
        positions = peaks.transpose(0, 1).flatten(1).cpu().numpy()
        region_count = len(attention.groupings)
        with warnings.catch_warnings(action="ignore"):  # about fewer distinct channels than regions
            kmeans = KMeans(region_count, n_init=10, random_state=get_run_seed()).fit(positions)
        targets = pooled.new_tensor(kmeans.labels_ == np.arange(region_count)[:, None])
        optimizer = torch.optim.Adam(attention.groupings.parameters(), _GROUPING_LR)
        for _ in range(_GROUPING_STEP_COUNT):
            (attention.compute_memberships(pooled) - targets).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    @torch.no_grad()
    def _collect_statistics(self, compute: Callable[..., Any], use_all_frames: bool = False) -> Any:
        """List `compute(feature_maps, clip_count)` for batches of clips, or of middle frames."""
        data, results = self.datamodule.data, []
        indices = np.random.default_rng(get_run_seed()).permutation(data.get_indices("train"))
        clips = MappedArray(get_array_path(data.decoded.pixels))
        self.network.eval()
        sampled = torch.tensor(indices[:_MAX_STATISTICS_CLIP_COUNT])
        for chunk in sampled.split(self.datamodule.batch_size):
            pixels = clips[chunk]
            pixels = pixels if use_all_frames else torch.tensor(get_middle_frame(pixels.numpy()))
            frames = split_frames(pixels.to(self.device).permute(0, 3, 1, 2).float())
            with self.trainer.precision_plugin.forward_context():
                maps = self.network.encoder.compute_feature_maps(frames)
            results.append(compute(maps.float(), len(chunk)))
        self.network.train()
        return results

    def configure_optimizers(self) -> torch.optim.Optimizer:
        head: list[Tensor] = []
        trunk: list[Tensor] = []
        for name, weight in self.named_parameters():
            if weight.requires_grad:
                (trunk if name.startswith("network.encoder.trunk.") else head).append(weight)
        groups = [{"params": head}, {"params": trunk, "lr": self.lr * self.init_args.backbone_lr}]
        return self.optimizer_config(groups, self.lr, fused=self.can_fuse_optimizer)

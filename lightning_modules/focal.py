"""Image emotion by a pretrained network and the improved focal loss (Fu, Tang and Xiao 2020)."""

import logging
from functools import partial
from typing import Any

import torch

from mien.errors import MienError, check_option
from mien.io.images import Preprocessing
from mien.lightning_modules.classifier import ConfigurableLossModule
from mien.models import backbones
from mien.models.architectures.pretrained import PretrainedNetwork
from mien.models.optimizers import check_optimizer_options
from mien.models.prompts import TEXT_ENCODERS, compute_prompt_weights
from mien.serialization.model import Model
from mien.tasks import ORDINAL, REGRESSION

log = logging.getLogger(__name__)


class Focal(ConfigurableLossModule):
    """A linear probe on a pretrained backbone, or full fine-tuning, by SGD or AdamW."""

    network: PretrainedNetwork

    def __init__(
        self,
        backbone: str = "resnet50.a1_in1k",
        weights: str | None = None,
        finetune: bool = False,
        standardise: bool = False,
        prompts: list[str] | None = None,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        adamw: bool = False,
        backbone_lr: float | None = None,
        **kwargs: Any,
    ) -> None:
        """`kwargs`, which include the loss options, are those of `ConfigurableLossModule`.

        Args:
            backbone: `alexnet`, the name of a timm model, or `hf-hub:OWNER/NAME`.
            weights: A file of the backbone's weights, instead of a download.
            finetune: Whether the backbone is trained too.
            standardise: Whether to standardize a frozen backbone's features.
            prompts: For CLIP, templates with {} for a class name, for zero-shot initialization.
            momentum: SGD's momentum.
            weight_decay: The weight decay, which biases and norms are exempt from.
            adamw: Whether to use AdamW instead of SGD.
            backbone_lr: The learning rate of a fine-tuned backbone; by default `lr`.
        """
        super().__init__(**kwargs)
        check_optimizer_options(momentum, weight_decay)
        is_valid = backbone_lr is None or (finetune and backbone_lr > 0)
        check_option(is_valid, "model.backbone_lr", "above 0, with model.finetune", backbone_lr)
        self.backbone = backbones.strip_hub_prefix(backbone)
        if finetune and (standardise or prompts):
            raise MienError("model.finetune needs --model.standardise false and --model.prompts []")
        for prompt in prompts or ():
            expected = f"one of {', '.join(TEXT_ENCODERS)} for model.prompts"
            check_option(self.backbone in TEXT_ENCODERS, "model.backbone", expected, backbone)
            check_option(standardise, "model.standardise", "true for model.prompts", "false")
            check_option("{}" in prompt, "each of model.prompts", "a sentence with {}", prompt)
        self._source_backbone: backbones.Backbone | None = None
        self._is_new = False  # a restored network is standardized already

    def configure_from_source(self, source: Model, source_name: object) -> None:
        if not isinstance(source.network, PretrainedNetwork):
            return
        self._source_backbone = source.network.backbone
        actual = self._source_backbone.architecture
        names = (self.backbone, backbones.select_activation_variant(self.backbone))
        if "/" not in self.backbone and actual not in (name.partition(".")[0] for name in names):
            raise MienError(f"{source_name}: its backbone is {actual}, not {self.backbone}")
        log.info("The weights of %s come from %s, whatever the config names", actual, source_name)

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> PretrainedNetwork:
        weights, finetune = self.init_args.weights, self.init_args.finetune
        backbone = self._source_backbone or backbones.create_backbone(self.backbone, weights)
        self._is_new = True
        return PretrainedNetwork.from_backbone(
            backbone, class_count, preprocessing, finetune=finetune
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._is_new = False

    def on_fit_start(self) -> None:
        if not (self.init_args.standardise and self._is_new):
            return
        self._is_new = False
        classes, prior = self.model.metadata.classes, None
        to_tensor = partial(torch.tensor, device=self.device)
        if (prompts := self.init_args.prompts) and self.task not in (REGRESSION, ORDINAL):
            encoder = self.backbone, self.init_args.weights, self.network.backbone
            prior = to_tensor(compute_prompt_weights(*encoder, prompts, classes))
        is_trained = to_tensor([name in self.transferred_classes for name in classes])
        indices = self.datamodule.data.get_indices("train")
        features = self.datamodule.get_features(self.network)[indices]
        self.network.fit_standardization(to_tensor(features), prior, is_trained)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        options, groups = self.init_args, []
        parts: Any = [(self.network, self.lr)]
        if options.backbone_lr:
            parts = [(self.network.head, self.lr), (self.network.body, options.backbone_lr)]
        for submodule, lr in parts:
            decayed = [weight for weight in submodule.parameters() if weight.ndim > 1]
            exempt = [weight for weight in submodule.parameters() if weight.ndim <= 1]
            groups += [{"params": decayed, "lr": lr, "weight_decay": options.weight_decay}]
            groups += [{"params": exempt, "lr": lr, "weight_decay": 0}]
        if options.adamw:
            return torch.optim.AdamW(groups, self.lr, fused=self.can_fuse_optimizer)
        return torch.optim.SGD(groups, self.lr, options.momentum)

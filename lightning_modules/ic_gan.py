"""IC-GAN, an encoder-decoder-encoder GAN with a classifier of its code, and its baselines."""

import logging
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mien.data.prepared import PreparedDataset
from mien.data.sampling import Batch
from mien.errors import check_option
from mien.io.images import Preprocessing
from mien.lightning_modules.classifier import ConfigurableLossModule
from mien.lightning_modules.metrics import MaskedMeans
from mien.models.architectures import dbn, googlenet, ic_gan
from mien.models.architectures.ic_gan import EncoderNetwork, IcGanNetwork
from mien.models.losses import ic_gan as losses

_BETAS = (0.5, 0.999)  # the paper's, which its baselines use too
_AUXILIARY_WEIGHT = 0.3
_TERMS = ("adversarial", "reconstruction", "latent", "class")
_COLLAPSE_THRESHOLD = 1e-5  # the loss at which GANomaly reinitializes its discriminator

log = logging.getLogger(__name__)


class _AdamModule(ConfigurableLossModule):
    def _create_adam(self, parameters: Iterable[Tensor]) -> torch.optim.Adam:
        return torch.optim.Adam(parameters, self.lr, _BETAS, fused=self.can_fuse_optimizer)

    def configure_optimizers(self) -> Any:
        return self._create_adam(self.parameters())


class EncoderBaseline(_AdamModule):
    """IC-GAN's encoder and classifier, without the GAN."""

    def __init__(self, latent: int = 100, width: int = 64, **kwargs: Any) -> None:
        """`kwargs` are those of `ConfigurableLossModule`.

        Args:
            latent: The dimension of the latent code z.
            width: The channel count of the first convolution, which each later one doubles.
        """
        super().__init__(**kwargs)
        self.check_minimum(1, "latent", "width")

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> EncoderNetwork:
        sizes = self.select_init_args("latent", "width")
        return EncoderNetwork(class_count, preprocessing, **sizes)


class IcGan(EncoderBaseline):
    """Each batch updates the discriminator, and then the generator on the sum of four losses."""

    network: IcGanNetwork

    def __init__(
        self,
        adversarial_weight: float = 1.0,
        reconstruction_weight: float = 50.0,
        latent_weight: float = 1.0,
        class_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        """`kwargs` are those of `EncoderBaseline`.

        Args:
            adversarial_weight: The weight of the feature-matching loss between x and x'.
            reconstruction_weight: The weight of the L1 loss between x and its reconstruction x'.
            latent_weight: The weight of the loss between their latent codes.
            class_weight: The weight of the classification loss.
        """
        super().__init__(**kwargs)
        self.loss_weights = (adversarial_weight, reconstruction_weight, latent_weight, class_weight)
        for term, weight in zip(_TERMS, self.loss_weights, strict=True):
            check_option(0 <= weight < math.inf, f"model.{term}_weight", "at least 0", weight)
        self.automatic_optimization = False
        names = (*_TERMS, "total", "discriminator")
        self.term_metrics = MaskedMeans(tuple(f"train_{name}_loss" for name in names))

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> IcGanNetwork:
        return IcGanNetwork(class_count, preprocessing, **self.select_init_args("latent", "width"))

    def configure_optimizers(self) -> Any:
        parameters = self.named_parameters()
        generator = [weight for name, weight in parameters if ".discriminator." not in name]
        return list(map(self._create_adam, (generator, self.network.discriminator.parameters())))

    def on_train_start(self) -> None:
        super().on_train_start()
        self.network.anomaly_range.copy_(torch.tensor(ic_gan.UNFITTED_RANGE))  # if transferred

    def training_step(self, batch: Batch, batch_idx: int) -> Any:
        self.batch_idx, discriminator = batch_idx, self.network.discriminator
        generator_optimizer, discriminator_optimizer = self.trainer.optimizers
        output = self.network.run_generator(batch.images)
        scores = discriminator(output.images), discriminator(output.reconstructions.detach())
        discriminator_loss = losses.compute_discriminator_loss(*scores)
        with self._prepare_step(discriminator_optimizer, discriminator_loss, batch):
            # Through the strategy, so that global_step counts each batch once
            self.trainer.strategy.optimizer_step(discriminator_optimizer, lambda: None)

        logits = self.network.head(output.code).float()
        self.update_metrics(self.train_metrics, logits, batch)
        class_loss = self.compute_loss(logits, batch).expand(len(logits))
        terms = [*self._compute_generator_losses(output), class_loss]
        pairs = zip(self.loss_weights, terms, strict=True)
        total = torch.stack([weight * term for weight, term in pairs]).sum(dim=0)
        with self._prepare_step(generator_optimizer, total, batch):
            self.optimizers()[0].step()  # type: ignore[index]
        values = (value.detach() for value in (*terms, total, discriminator_loss))
        self.term_metrics.update(batch.weights > 0, *values)

    def _prepare_step(self, optimizer: Any, sample_losses: Tensor, batch: Batch) -> Any:
        optimizer.zero_grad()
        self.manual_backward((sample_losses * batch.weights).sum())
        # Autocast would keep using its half-precision copies of the weights from before the step.
        torch.clear_autocast_cache()
        return self.apply_schedule(optimizer, self.current_epoch, self.batch_idx)

    def _compute_generator_losses(self, output: ic_gan.GeneratorOutput) -> list[Tensor]:
        images, code, reconstructions, reconstruction_code = output
        extractor = self.network.discriminator[0].requires_grad_(False)
        adversarial = losses.compute_matching_loss(extractor(images), extractor(reconstructions))
        extractor.requires_grad_(True)
        reconstruction = losses.compute_reconstruction_loss(images, reconstructions)
        latent = losses.compute_matching_loss(code, reconstruction_code)
        return [adversarial, reconstruction, latent]

    def log_epoch_metrics(self) -> None:
        super().log_epoch_metrics()
        if not self.term_metrics.update_called:
            return
        means = self.term_metrics.compute()
        self.term_metrics.reset()
        loss = float(means["train_discriminator_loss"])
        has_failed = not _COLLAPSE_THRESHOLD <= loss < math.inf
        self.log_epoch_values(means | {"discriminator_failed": float(has_failed)})
        if has_failed and self.trainer.is_global_zero:
            failure = "collapsed" if loss < _COLLAPSE_THRESHOLD else "diverged"
            epoch = self.current_epoch + 1
            log.warning("The discriminator %s in epoch %d: its loss is %.2g", failure, epoch, loss)


class DbnBaseline(_AdamModule):
    """A deep belief network: RBMs pretrained by contrastive divergence, and then fine-tuned."""

    def __init__(
        self,
        widths: tuple[int, ...] = (1024, 512, 256),
        rbm_epochs: int = 10,
        rbm_lr: float = 0.01,
        **kwargs: Any,
    ) -> None:
        """`kwargs` are those of `ConfigurableLossModule`.

        Args:
            widths: The hidden units of each RBM.
            rbm_epochs: The number of pretraining epochs for each RBM.
            rbm_lr: The learning rate of pretraining.
        """
        super().__init__(**kwargs)
        self.check_minimum(1, "widths")
        self.check_minimum(0, "rbm_epochs")
        check_option(rbm_lr > 0, "model.rbm_lr", "above 0", rbm_lr)

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> dbn.Dbn:
        return dbn.Dbn(class_count, preprocessing, widths=self.init_args.widths)

    def initialize_network(self, network: Any, data: PreparedDataset) -> None:
        epoch_count, lr = self.init_args.rbm_epochs, self.init_args.rbm_lr
        network.pretrain_rbms(data.decoded.pixels, data.get_indices("train"), epoch_count, lr)


class GoogLeNetBaseline(_AdamModule):
    """GoogLeNet from random weights, with its two auxiliary losses."""

    network: googlenet.GoogLeNet

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> googlenet.GoogLeNet:
        return googlenet.GoogLeNet(class_count, preprocessing)

    def compute_outputs(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        logits, *auxiliary = self.network.compute_all_logits(batch.images)
        head = self.network.output_head
        losses = (head.compute_loss(output.float(), batch.targets) for output in auxiliary)
        return logits, _AUXILIARY_WEIGHT * sum(losses)

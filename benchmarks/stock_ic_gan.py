"""IC-GAN following Lightning's GAN guide: toggled optimizers, a per-sample DataLoader, fp32.

Usage: stock_ic_gan.py ROOT TIMING.json SIZE WIDTH STEPS. The layers are mien's. It starts from
decoded pixels and does not augment, which biases the comparison in its favor.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from stopwatch import Stopwatch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from mien.datamodules import IntraClassDataModule
from mien.models.architectures.ic_gan import IcGanNetwork
from mien.tasks import CLASSIFICATION


class StockIcGan(LightningModule):
    """Alternates a discriminator step and a generator step."""

    def __init__(self, network: IcGanNetwork) -> None:
        super().__init__()
        self.network, self.automatic_optimization = network, False

    def training_step(self, batch: tuple[Tensor, Tensor]) -> None:
        (faces, labels), network = batch, self.network
        optimizers: Any = self.optimizers()
        self.toggle_optimizer(optimizers[1])
        real_logits = network.discriminator(faces)
        fake_logits = network.discriminator(network.decoder(network.encoder(faces)).detach())
        loss = functional.binary_cross_entropy_with_logits(
            real_logits, torch.ones_like(real_logits)
        )
        loss += functional.binary_cross_entropy_with_logits(
            fake_logits, torch.zeros_like(fake_logits)
        )
        self._step_optimizer(optimizers[1], loss)

        self.toggle_optimizer(optimizers[0])
        code, feature_extractor = network.encoder(faces), network.discriminator[0]
        reconstructions = network.decoder(code)
        loss = functional.mse_loss(feature_extractor(faces), feature_extractor(reconstructions))
        loss += 50 * functional.l1_loss(reconstructions, faces)
        loss += functional.mse_loss(code, network.second_encoder(reconstructions))
        self._step_optimizer(
            optimizers[0], loss + functional.cross_entropy(network.head(code), labels)
        )

    def _step_optimizer(self, optimizer: Any, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.untoggle_optimizer(optimizer)

    def configure_optimizers(self) -> Any:
        named_parameters = self.network.named_parameters()
        generator_parameters = [
            weight for name, weight in named_parameters if not name.startswith("discriminator.")
        ]
        parameter_groups = generator_parameters, self.network.discriminator.parameters()
        return [torch.optim.Adam(parameters, 2e-4, (0.5, 0.999)) for parameters in parameter_groups]


def main(root: str, timing_path: str, size: str, width: str, step_count: str) -> None:
    datamodule = IntraClassDataModule(int(size), True, root=root, dataset="fer2013", cap=4500)
    data, indices = datamodule.data, datamodule.data.get_indices("train")[: 64 * int(step_count)]
    faces = torch.tensor(data.decoded.pixels[indices]).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    targets = CLASSIFICATION.encode_targets(data.table.samples, data.table.classes)
    labels = torch.tensor(targets[indices].argmax(axis=1))
    network = IcGanNetwork(7, datamodule.source.preprocessing, latent=100, width=int(width))
    trainer = Trainer(
        max_epochs=1,
        devices=1,
        callbacks=[Stopwatch(timing_path)],
        default_root_dir=Path(timing_path).parent,
        enable_checkpointing=False,
    )
    trainer.fit(StockIcGan(network), DataLoader(TensorDataset(faces, labels), 64, shuffle=True))


if __name__ == "__main__":
    main(*sys.argv[1:])

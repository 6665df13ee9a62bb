"""IC-GAN's networks, with the layer sizes of GANomaly (Akcay et al. 2018), which it is based on."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mien.errors import check_option
from mien.io.images import Preprocessing
from mien.models.layers import convert_to_batch, scale_to_signed_range
from mien.models.network import Network

_SIZES = (8, 16, 32, 64, 128, 256, 512)
_NEGATIVE_SLOPE = 0.2
_BATCH_SIZE = 32
UNFITTED_RANGE = (1.0, 0.0)  # the value of `anomaly_range` until training has ended


def _create_encoder(widths: list[int], out_features: int, slope: float) -> nn.Sequential:
    """Each width after the first halves the resolution, down to 4x4."""
    layers: list[nn.Module] = []
    for in_channels, width in pairwise(widths):
        norms = [nn.BatchNorm2d(width)] if layers else []
        activation = nn.LeakyReLU(slope, inplace=True) if slope else nn.ReLU(inplace=True)
        layers += [nn.Conv2d(in_channels, width, 4, 2, 1, bias=False), *norms, activation]
    projection = nn.Sequential(nn.Conv2d(widths[-1], out_features, 4, bias=False), nn.Flatten())
    return nn.Sequential(nn.Sequential(*layers), projection).apply(_initialize_weights)


def _create_decoder(widths: list[int], latent_size: int) -> nn.Sequential:
    layers: list[nn.Module] = [nn.ConvTranspose2d(latent_size, widths[-1], 4, bias=False)]
    for in_channels, width in pairwise(reversed(widths)):
        layers += [nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True)]
        layers.append(nn.ConvTranspose2d(in_channels, width, 4, 2, 1, bias=False))
    decoder = nn.Sequential(nn.Unflatten(1, (latent_size, 1, 1)), *layers, nn.Tanh())
    return decoder.apply(_initialize_weights)


def _initialize_weights(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.BatchNorm2d):
        nn.init.normal_(layer.weight, 1.0 if isinstance(layer, nn.BatchNorm2d) else 0.0, 0.02)


def compute_anomaly_scores(code: Tensor, reconstruction_code: Tensor) -> Tensor:
    """Return the paper's A(x): the L1 distance between the two latent codes of each sample."""
    return (code - reconstruction_code).abs().sum(dim=1)


def rescale_scores(scores: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Map `low` to 0 and `high` to 1, without clipping. An empty range gives zeros."""
    return torch.where(high > low, (scores - low) / (high - low), 0)


class GeneratorOutput(NamedTuple):
    """The tensors of one generator pass, with the paper's symbols.

    Attributes:
        images: x, the input scaled to the range -1 to 1.
        code: z, the latent code of x.
        reconstructions: x', the decoder's output.
        reconstruction_code: z', the second encoder's latent code of x'.
    """

    images: Tensor
    code: Tensor
    reconstructions: Tensor
    reconstruction_code: Tensor


class EncoderNetwork(Network):
    """IC-GAN's classification path: the encoder and a linear head.

    Args:
        class_count: The number of classes.
        preprocessing: The input size, a power of two from 8 to 512, and the color mode.
        latent: The length of the latent code.
        width: The channel count of the first convolution. Each later one doubles it.
    """

    name = "ic_gan_encoder"

    def __init__(
        self, class_count: int, preprocessing: Preprocessing, *, latent: int, width: int
    ) -> None:
        super().__init__(latent=latent, width=width)
        size, _, channels = preprocessing.shape
        check_option(size in _SIZES, "data.size", "a power of two from 8 to 512 for IC-GAN", size)
        self.widths = [channels, *(width * 2**stage for stage in range(_SIZES.index(size) + 1))]
        self.encoder = _create_encoder(self.widths, latent, _NEGATIVE_SLOPE)
        self.head = nn.Linear(latent, class_count)

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        return self.head(self.encoder(scale_to_signed_range(images)))


class IcGanNetwork(EncoderNetwork):
    """An `EncoderNetwork` with a decoder, a second encoder and a discriminator.

    It takes the arguments of `EncoderNetwork`.

    Attributes:
        anomaly_range: The minimum and maximum anomaly score of the validation split.
    """

    name = "ic_gan"
    anomaly_range: Tensor

    def __init__(self, class_count: int, preprocessing: Preprocessing, **arguments: int) -> None:
        super().__init__(class_count, preprocessing, **arguments)
        self.decoder = _create_decoder(self.widths, arguments["latent"])
        self.second_encoder = _create_encoder(self.widths, arguments["latent"], slope=0)
        self.discriminator = _create_encoder(self.widths, 1, _NEGATIVE_SLOPE)
        self.register_buffer("anomaly_range", torch.tensor(UNFITTED_RANGE))

    def run_generator(self, images: Tensor) -> GeneratorOutput:
        """Encode, decode and re-encode a batch with values from 0 to 255."""
        scaled = scale_to_signed_range(images)
        code = self.encoder(scaled)
        reconstructions = self.decoder(code)
        return GeneratorOutput(scaled, code, reconstructions, self.second_encoder(reconstructions))

    def _compute_raw_scores(self, images: Tensor) -> Tensor:
        output = self.run_generator(images)
        return compute_anomaly_scores(output.code, output.reconstruction_code)

    def score_anomalies(self, images: Tensor) -> Tensor | None:
        low, high = self.anomaly_range
        return rescale_scores(self._compute_raw_scores(images), low, high) if low <= high else None

    @torch.no_grad()
    def fit_anomaly_range(self, images: np.ndarray, validation_indices: np.ndarray) -> None:
        chunks = np.array_split(validation_indices, len(validation_indices) // _BATCH_SIZE + 1)
        batches = (convert_to_batch(images[indices], self.device) for indices in chunks)
        scores = torch.cat([self._compute_raw_scores(batch) for batch in batches])
        self.anomaly_range = torch.stack(scores.aminmax())

    @torch.no_grad()
    def draw_figures(self, images: np.ndarray) -> dict[str, np.ndarray]:
        output = self.run_generator(convert_to_batch(images, self.device))
        rows = torch.stack([output.images, output.reconstructions]).permute(0, 3, 1, 4, 2)
        grid = ((rows.flatten(2, 3).flatten(0, 1) + 1) * 127.5).round().byte().cpu().numpy()
        zoom = max(1, 128 // images.shape[2])
        return {"Faces, and below them their reconstructions": grid.repeat(zoom, 0).repeat(zoom, 1)}

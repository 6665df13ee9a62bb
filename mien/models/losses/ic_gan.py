"""IC-GAN's losses. Each function returns one value per sample."""

from torch import Tensor
from torch.nn.functional import softplus


def compute_reconstruction_loss(images: Tensor, reconstructions: Tensor) -> Tensor:
    """Return the mean absolute error between `images` and `reconstructions` (eq. 5)."""
    return _average_per_sample((images - reconstructions).abs())


def compute_matching_loss(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean squared error of discriminator features (eq. 6) or latent codes (eq. 7)."""
    return _average_per_sample((first.float() - second.float()).square())


def compute_discriminator_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    """Return the binary cross-entropy on real and reconstructed images (eq. 4)."""
    return _average_per_sample(softplus(-real_logits.float()) + softplus(fake_logits.float()))


def _average_per_sample(values: Tensor) -> Tensor:
    return values.mean(dim=tuple(range(1, values.dim())))

"""ELRCN's spatial variant (Khor et al. 2018): VGG-16 on enriched frames, then an LSTM."""

import numpy as np
from torch import Tensor, nn

from mien.errors import check_option
from mien.features.clips import compute_clip_features
from mien.features.flow import compute_flow_features
from mien.features.specs import FeatureSpec
from mien.io.images import Preprocessing
from mien.models.architectures.residual import create_conv_block
from mien.models.network import Network

_STAGES = ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))  # (width scale, convolution count)
_INPUT_CHANNELS = 5


class Elrcn(Network):
    """ELRCN with batch normalization, without which VGG-16 hardly trains from scratch.

    Args:
        class_count: The number of classes.
        preprocessing: The frame size and count. Must be grayscale.
        width: The channel count of the first VGG stage.
        dense: The width of the fully connected VGG layers.
        hidden: The hidden size of the LSTM.
    """

    name = "elrcn"
    needs_images = False

    def __init__(
        self, class_count: int, preprocessing: Preprocessing, *, width: int, dense: int, hidden: int
    ) -> None:
        super().__init__(width=width, dense=dense, hidden=hidden)
        size, channels = preprocessing.size, _INPUT_CHANNELS
        check_option(preprocessing.grey, "data.grey", "true for this model", "false")
        check_option(size >= 32, "data.size", "at least 32", size)
        self._feature_shape = (preprocessing.frames - 1, channels, size, size)
        self.trunk = nn.Sequential()
        for scale, conv_count in _STAGES:
            for remaining in reversed(range(conv_count)):
                self.trunk.append(create_conv_block(channels, scale * width, pool=remaining == 0))
                channels = scale * width
        self.trunk.extend([nn.Flatten(), nn.Linear(channels * (size // 32) ** 2, dense), nn.ReLU()])
        self.trunk.extend([nn.Linear(dense, dense), nn.ReLU()])
        self.lstm = nn.LSTM(dense, hidden, batch_first=True)
        self.summary = nn.Sequential(nn.Linear(hidden, 128), nn.ReLU())
        self.head = nn.Linear(128, class_count)

    def compute_features(self, images: np.ndarray) -> np.ndarray:
        return compute_clip_features(compute_flow_features, images, self.feature_count, np.float16)

    def get_feature_specs(self) -> list[FeatureSpec]:
        return [FeatureSpec("flow", int(np.prod(self._feature_shape)))]

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        embeddings = self.trunk(features.reshape(-1, *self._feature_shape[1:]))
        outputs, _ = self.lstm(embeddings.unflatten(0, (features.shape[0], -1)))
        return self.head(self.summary(outputs[:, -1]))

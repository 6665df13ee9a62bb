"""One-vs-rest polynomial SVMs on LBP-TOP or HOG-TOP descriptors."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from mien.errors import check_option
from mien.features.clips import compute_clip_features
from mien.features.specs import FeatureSpec
from mien.features.top import GRID_SIZE, LBP_RADIUS, compute_hog_top, compute_lbp_top
from mien.io.images import Preprocessing
from mien.models.network import Network
from mien.models.output_heads import RegressionHead

Descriptor = Literal["lbp", "hog"]
_DESCRIPTORS = {"lbp": (compute_lbp_top, 11328), "hog": (compute_hog_top, 1323)}


class TopSvm(Network):
    """Kernel SVMs as a network. `head` holds the dual coefficients, one column per training clip.

    Args:
        class_count: The number of classes.
        preprocessing: The frame size and count. Must be grayscale.
        descriptor: "lbp" for LBP-TOP, or "hog" for HOG-TOP.
        degree: The degree of the polynomial kernel.
        clips: The number of training clips.
    """

    name = "top_svm"
    needs_images = False
    support: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(
        self,
        class_count: int,
        preprocessing: Preprocessing,
        *,
        descriptor: Descriptor,
        degree: int,
        clips: int,
    ) -> None:
        super().__init__(descriptor=descriptor, degree=degree, clips=clips)
        frames, size, min_size = (
            preprocessing.frames,
            preprocessing.size,
            2 * LBP_RADIUS + GRID_SIZE,
        )
        check_option(preprocessing.grey, "data.grey", "true for this model", "false")
        check_option(
            frames > 2 * LBP_RADIUS, "data.frames", f"at least {2 * LBP_RADIUS + 1}", frames
        )
        check_option(size >= min_size, "data.size", f"at least {min_size}", size)
        self._compute_descriptor, feature_count = _DESCRIPTORS[descriptor]
        self.register_buffer("support", torch.zeros(clips, feature_count))
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(()))
        self.head = nn.Linear(clips, class_count)

    def compute_features(self, images: np.ndarray) -> np.ndarray:
        return compute_clip_features(self._compute_descriptor, images, self.feature_count)

    def get_feature_specs(self) -> list[FeatureSpec]:
        return [FeatureSpec(self.arguments["descriptor"], len(self.centre))]

    def _compute_kernel(self, features: Tensor) -> Tensor:
        products = (features - self.centre) / self.scale @ self.support.T
        return (products + 1) ** self.arguments["degree"]

    @torch.no_grad()
    def fit_classifiers(
        self, features: Tensor, targets: np.ndarray, cost: float, *, balanced: bool
    ) -> None:
        """Fit one SVM per output with scikit-learn, and copy the solutions into `head`.

        Args:
            features: The training descriptors. They are centered and scaled to an RMS norm of 1,
                at which a `cost` of 1 is reasonable.
            targets: The task's encoded targets of each training clip.
            cost: The SVM's regularization parameter C.
            balanced: Whether to weight classes by their inverse frequency.
        """
        from sklearn.svm import SVC, SVR

        self.centre.copy_(features.mean(dim=0))
        self.scale.copy_((features - self.centre).square().sum(dim=1).mean().sqrt().clamp_min(1e-9))
        self.support.copy_((features - self.centre) / self.scale)
        self.head.weight.zero_()
        kernel = self._compute_kernel(features).numpy()
        self.head.bias.zero_()
        is_regression = isinstance(self.output_head, RegressionHead)
        for index, column in enumerate(self.output_head.separate_targets(targets).T):
            rows = np.flatnonzero(~np.isnan(column))
            if len(np.unique(column[rows])) < 2:
                continue
            svm = SVC(C=cost, kernel="precomputed", class_weight="balanced" if balanced else None)
            svm = SVR(C=cost, kernel="precomputed") if is_regression else svm
            svm.fit(kernel[np.ix_(rows, rows)], column[rows])
            self.head.weight[index, rows[svm.support_]] = torch.tensor(svm.dual_coef_[0]).float()
            self.head.bias[index] = svm.intercept_[0]

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.head(self._compute_kernel(features))

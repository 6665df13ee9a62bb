"""One LightningModule per paper, with its baselines. A config's `module` names one of these."""

from mien.lightning_modules.base import BaseModule
from mien.lightning_modules.classifier import (
    Classifier,
    ConfigurableLossModule as ConfigurableLossModule,
)
from mien.lightning_modules.clip_baselines import ElrcnBaseline, StcNlstmBaseline, SvmBaseline
from mien.lightning_modules.cnn_sift import CnnSift
from mien.lightning_modules.fast import Fast
from mien.lightning_modules.focal import Focal
from mien.lightning_modules.ic_gan import DbnBaseline, EncoderBaseline, GoogLeNetBaseline, IcGan
from mien.lightning_modules.ma_lstm import MaLstm
from mien.lightning_modules.smtcnn import Cascade, Dense

MODULES: dict[str, type[BaseModule]] = {
    "classifier": Classifier,
    "cnn_sift": CnnSift,
    "fast": Fast,
    "focal": Focal,
    "ic_gan": IcGan,
    "ic_gan_encoder": EncoderBaseline,
    "dbn": DbnBaseline,
    "googlenet": GoogLeNetBaseline,
    "ma_lstm": MaLstm,
    "top_svm": SvmBaseline,
    "elrcn": ElrcnBaseline,
    "stc_nlstm": StcNlstmBaseline,
    "smtcnn": Cascade,
    "dense": Dense,
}

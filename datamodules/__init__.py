"""One DataModule per paper. A config's `datamodule` names one of these, or a class path."""

from mien.datamodules.base import ImageDataModule
from mien.datamodules.expression import ExpressionDataModule
from mien.datamodules.face_boxes import FaceBoxesDataModule
from mien.datamodules.image_emotion import ImageEmotionDataModule
from mien.datamodules.intra_class import IntraClassDataModule
from mien.datamodules.pig_clips import PigClipsDataModule

DATAMODULES: dict[str, type[ImageDataModule]] = {
    "expression": ExpressionDataModule,
    "image_emotion": ImageEmotionDataModule,
    "intra_class": IntraClassDataModule,
    "pig_clips": PigClipsDataModule,
    "face_boxes": FaceBoxesDataModule,
}

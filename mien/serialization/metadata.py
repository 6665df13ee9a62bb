"""The description of a model that checkpoints, ONNX files and `Predictor` share."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from mien.detection.framing import Framing
from mien.io.images import Preprocessing
from mien.tasks import TASKS


@dataclass(frozen=True)
class ModelMetadata:
    """What is needed to prepare a model's input and to interpret its output.

    Args:
        task: The name of its task.
        classes: The class names, in the order of its outputs.
        preprocessing: How an image becomes its input.
        temperature: The calibration temperature, which exported graphs already apply.
        scenes: Whether it classifies entire images instead of faces.
        duration: The median length of its training clips, in seconds.
        margin: The crop margin around the boxes of its own face detector, if it has one.
        framing: The framing of its training images, if no detector cropped them.
        target_parameters: Each target's threshold or interval half-width, if the task has those.
    """

    task: str
    classes: list[str]
    preprocessing: Preprocessing
    temperature: float = 1.0
    scenes: bool = False
    duration: float | None = None
    margin: float | None = None
    framing: Framing | None = None
    target_parameters: list[float | None] | None = None

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`, ignoring other keys.

        Args:
            stored: A checkpoint or an ONNX file's metadata, in the current format.

        Returns:
            The validated metadata.

        Raises:
            KeyError: If a field is missing.
            ValueError: If the task is unknown or a number is not finite.
        """
        if stored["task"] not in TASKS:
            raise ValueError(f"task is {stored['task']!r}, expected one of {', '.join(TASKS)}")
        numbers = {name: stored[name] for name in ("temperature", "duration", "margin")}
        for name, value in numbers.items():
            if value is not None and not math.isfinite(value):
                raise ValueError(f"{name} is {value}, expected a finite number")
        fields: dict[str, Any] = numbers | {"scenes": bool(stored["scenes"])}
        fields["framing"] = Framing.from_dict(stored["framing"])
        classes = list(map(str, stored["classes"]))
        if (values := stored["target_parameters"]) is not None:
            if len(values) != len(classes) or not all(map(math.isfinite, filter(None, values))):
                raise ValueError(f"target_parameters is {values}, expected a number per output")
            fields["target_parameters"] = list(values)
        return cls(stored["task"], classes, Preprocessing(**stored["preprocessing"]), **fields)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain values, which JSON and `weights_only` loading accept.

        Returns:
            A nested dict.
        """
        return asdict(self)

    @property
    def _postprocessor_field(self) -> str:
        is_temperature = TASKS[self.task].postprocessor_name == "temperature"
        return "temperature" if is_temperature else "target_parameters"

    @property
    def postprocessor(self) -> Any:
        """What the task has fitted to validation data. A detector's network holds its own."""
        return getattr(self, self._postprocessor_field)

    def replace_postprocessor(self, value: Any) -> Self:
        """Set `postprocessor`.

        Args:
            value: The result of the task's `fit_postprocessor`.

        Returns:
            A copy.
        """
        return replace(self, **{self._postprocessor_field: value})

    @property
    def takes_clips(self) -> bool:
        """Whether an input is several frames."""
        return self.preprocessing.frames > 1

    @property
    def takes_face_crops(self) -> bool:
        """Whether the model needs a face detector, if it has none of its own."""
        is_face_crop = self.framing is None or self.framing.is_face_crop
        return is_face_crop and not (self.scenes or self.takes_clips)

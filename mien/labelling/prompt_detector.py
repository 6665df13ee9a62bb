"""An open-vocabulary detector from the model hub, which finds what a text prompt describes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from mien.errors import MienError, describe_cause

_MIN_SCORE, _MAX_BOX_COUNT = 0.005, 100  # per tile
_TILE_OVERLAP = 0.2  # of the tile size
_EDGE_FRACTION = 0.01  # of the tile size; a box this near an inner edge is truncated
_DEFAULT_TILE_SIZE = 768  # pixels: OWL-ViT's input
_MAX_UNTILED_ASPECT_RATIO = 1.55


class PromptDetector:
    """Runs a zero-shot object detection model of transformers. No code from the model is run.

    Args:
        name: A hub repository or a local directory, with safetensors weights.
        prompts: Descriptions of the objects, such as "pig head".
        tile_rows: The number of square tiles along an image's shorter edge, or 0 for none. By
            default, as many as keep the detail of a large or wide image.

    Raises:
        MienError: If transformers is not installed, or the model cannot be loaded.
    """

    def __init__(self, name: str, prompts: Sequence[str], tile_rows: int | None) -> None:
        try:
            import transformers
        except ModuleNotFoundError as error:
            advice = "`pip install '.[prelabel]'` in mien's checkout adds it"
            raise MienError(f"--prompt needs transformers; {advice}") from error
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        source = str(Path(name).expanduser())
        try:
            self._processor = transformers.AutoProcessor.from_pretrained(
                source, trust_remote_code=False
            )
            self._model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(
                source, trust_remote_code=False, use_safetensors=True, dtype="float32"
            )
        except Exception as error:  # hubs and file readers share no exception type
            cause = describe_cause(error)
            raise MienError(f"{name}: cannot load it as a zero-shot detector ({cause})") from error
        self._prompts, self._tile_rows = list(prompts), tile_rows

    def detect(self, image: Image.Image) -> np.ndarray:
        """Return rows of x1, y1, x2, y2, a score and a prompt index; no NMS is applied."""
        candidates = [self._detect_in_tile(image)]
        for tile in list_tiles(image.size, self._tile_rows):
            boxes, corners = self._detect_in_tile(image.crop(tile)), np.array(tile)
            boxes[:, :4] += np.tile(corners[:2], 2)
            is_inner_edge = corners != [0, 0, *image.size]
            is_near_edge = np.abs(boxes[:, :4] - corners) < _EDGE_FRACTION * (tile[2] - tile[0])
            candidates.append(boxes[~(is_inner_edge & is_near_edge).any(axis=1)])
        return np.concatenate(candidates)

    def _detect_in_tile(self, image: Image.Image) -> np.ndarray:
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
        inputs = self._processor(
            text=[self._prompts], images=image, return_tensors="pt", truncation=True
        )
        with torch.inference_mode():
            outputs = self._model.to(device)(**inputs.to(device))
        [result] = self._processor.post_process_grounded_object_detection(
            outputs, threshold=_MIN_SCORE, target_sizes=[image.size[::-1]]
        )
        columns = (result[key].cpu().numpy() for key in ("boxes", "scores", "labels"))
        boxes = np.column_stack(list(columns))
        boxes[:, :4] = boxes[:, :4].clip(0, image.size * 2)
        return boxes[np.argsort(-boxes[:, 4])[:_MAX_BOX_COUNT]]


def list_tiles(size: tuple[int, int], row_count: int | None) -> list[tuple[int, int, int, int]]:
    """Cover an image with overlapping squares.

    Args:
        size: The image's width and height.
        row_count: As `PromptDetector`'s `tile_rows`.

    Returns:
        The corners of each tile.
    """
    if row_count is None:
        row_count = min(3, -(-min(size) // _DEFAULT_TILE_SIZE))
        if row_count == 1 and max(size) <= _MAX_UNTILED_ASPECT_RATIO * min(size):
            return []
    if not row_count:
        return []
    tile_size = min(size) / (1 + (row_count - 1) * (1 - _TILE_OVERLAP))
    gaps = np.subtract(size, tile_size)
    counts = 1 + np.ceil(gaps / (tile_size * (1 - _TILE_OVERLAP)) - 1e-6).astype(int).clip(max=15)
    xs, ys = (np.linspace(0, gap, count) for gap, count in zip(gaps, counts, strict=True))
    return [
        (round(x), round(y), round(x + tile_size), round(y + tile_size)) for y in ys for x in xs
    ]

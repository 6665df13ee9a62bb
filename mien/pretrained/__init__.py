"""The models that come with mien. Each has a card beside it."""

from pathlib import Path

BUNDLED_MODELS = {file.stem: file for file in Path(__file__).parent.glob("*.ckpt")}
DEFAULT_MODEL = "ferplus_small"
EMBEDDER_PATH = Path(__file__).with_name("embedder.onnx")

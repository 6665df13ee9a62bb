"""Zero-shot classifier weights from CLIP's text encoder."""

from pathlib import Path

import numpy as np
import torch

from mien.errors import MienError, describe_cause
from mien.io.cache import hash_content, load_cached_array
from mien.models.backbones import Backbone

# timm name to OpenCLIP name. timm has only the image encoders; OpenCLIP has the text encoders too.
TEXT_ENCODERS = {
    f"vit_{size}_patch{patch}_clip{suffix}_224.openai": f"ViT-{size[0].upper()}-{patch}-quickgelu"
    for size, patch in (("base", 32), ("base", 16), ("large", 14))
    for suffix in ("_quickgelu", "")
}


def compute_prompt_weights(
    name: str, weights_path: str | None, backbone: Backbone, prompts: list[str], classes: list[str]
) -> np.ndarray:
    """Compute linear weights that score image features by their similarity to each class's text.

    Args:
        name: A key of `TEXT_ENCODERS`.
        weights_path: An OpenCLIP checkpoint to read instead of downloading one.
        backbone: The image encoder, whose digest is part of the cache key.
        prompts: Templates with "{}" for the class name. Their embeddings are averaged.
        classes: The class names.

    Returns:
        An array of shape (classes, backbone width).

    Raises:
        MienError: If the text encoder cannot be loaded.
    """
    labels = [label.replace("_", " ") for label in classes]
    texts = [[prompt.replace("{}", label) for label in labels] for prompt in prompts]

    @torch.no_grad()
    def encode_texts() -> np.ndarray:
        from open_clip import create_model, tokenize

        source = str(Path(weights_path).expanduser()) if weights_path else "openai"
        try:
            with torch.random.fork_rng(devices=[]):
                clip = create_model(TEXT_ENCODERS[name], pretrained=source).eval()
        except Exception as error:  # hubs and file readers share no exception type
            message = f"{weights_path or name}: cannot load the text encoder"
            hint = "pass a full OpenCLIP checkpoint as --model.weights, or set --model.prompts []"
            raise MienError(f"{message} ({describe_cause(error)}); {hint}") from error
        embeddings = [clip.encode_text(tokenize(batch), normalize=True) for batch in texts]
        class_embeddings = torch.nn.functional.normalize(torch.stack(embeddings).mean(dim=0))
        return (class_embeddings @ clip.visual.proj.T).numpy()

    return load_cached_array("prompts", hash_content(backbone.digest, texts), encode_texts)

"""Write the images that show no person as negative examples for the `faces` detector.

CLIP decides which images show a person, so the result is model-labelled. A face detector would
discard exactly the hard negatives. One image in four goes to `test`, and the rest to `train`.
"""

import argparse
import shutil
import zlib
from pathlib import Path

import open_clip
import torch

from mien.io.images import read_image

PERSON_SUBJECTS = (
    "a person", "a woman", "a man", "a child", "a baby", "a crowd of people", "a human face",
    "a close-up of human eyes", "a doll", "a statue of a person", "a drawing of a person",
)  # fmt: skip
OTHER_SUBJECTS = (
    "a landscape", "a building", "an abstract painting", "a texture", "an object", "food",
    "a flower", "an animal", "a dog", "a cat", "an insect", "a vehicle", "an empty room", "the sky",
)  # fmt: skip
MAX_PERSON_PROBABILITY = 0.25
TEST_STRIDE = 4


@torch.no_grad()
def select_images_without_people(paths: list[Path]) -> list[Path]:
    """Return the `paths` whose zero-shot probability of showing a person is low."""
    clip, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    prompts = [f"a photo of {subject}." for subject in PERSON_SUBJECTS + OTHER_SUBJECTS]
    text_embeddings = clip.eval().encode_text(open_clip.tokenize(prompts), normalize=True)
    selected = []
    for start in range(0, len(paths), 32):
        batch = paths[start : start + 32]
        # Resized, since CLIP's center crop would hide a person near an edge.
        images = torch.stack([preprocess(read_image(path).resize((224, 224))) for path in batch])
        logits = 100 * clip.encode_image(images, normalize=True) @ text_embeddings.T
        probabilities = logits.softmax(dim=1)[:, : len(PERSON_SUBJECTS)].sum(dim=1).tolist()
        pairs = zip(batch, probabilities, strict=True)
        selected += [path for path, probability in pairs if probability < MAX_PERSON_PROBABILITY]
    return selected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="directories of JPEG files")
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    for directory in options.directories:
        for path in select_images_without_people(sorted(directory.rglob("*.jpg"))):
            split = "train" if zlib.crc32(path.name.encode()) % TEST_STRIDE else "test"
            target = options.output / split / f"{directory.name}_{path.name}"
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
            target.with_suffix(".xml").write_text("<annotation/>\n")


if __name__ == "__main__":
    main()

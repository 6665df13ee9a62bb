"""Synthetic faces and scenes in the layouts of the real data sets, for the demo and the tests.

Scores on this data say nothing about real images.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mien.data.readers import ckplus, fer2013, ferplus, jaffe, multipie

# Mouth curve, mouth opening, mouth tilt, eye opening, brow slant
_EXPRESSIONS = {
    "anger": (0, 0, 0, 2, 7),
    "contempt": (0, 0, 8, 3, 0),
    "disgust": (-8, 5, 0, 1, 4),
    "fear": (-4, 7, 0, 7, -7),
    "happiness": (10, 2, 0, 3, 0),
    "neutral": (0, 0, 0, 4, 0),
    "sadness": (-10, 0, 0, 3, -6),
    "surprise": (0, 14, 0, 7, 0),
}
_POSITIVE_CLASSES = ("amusement", "awe", "contentment", "excitement")
MIKELS_CLASSES = tuple(sorted([*_POSITIVE_CLASSES, "anger", "disgust", "fear", "sadness"]))
_KAGGLE_NAMES = {"anger": "angry", "happiness": "happy", "sadness": "sad"}
_USAGES = ("Training",) * 4 + ("PublicTest", "PrivateTest")
_JAFFE_SUBJECTS = ("KA", "KL", "KM", "KR", "MK", "NA", "NM", "TM", "UY", "YM")


def draw_face(subject: int, emotion: str, variant: int = 0, size: int = 48) -> Image.Image:
    """Draw a schematic face.

    Args:
        subject: The seed of the head shape, the background and the shading.
        emotion: The expression, which is one of the eight FER+ classes.
        variant: The seed of the position jitter and the pixel noise.
        size: The width and height in pixels.

    Returns:
        A grayscale image.
    """
    subject_rng = np.random.default_rng(subject)
    rng = np.random.default_rng([subject, list(_EXPRESSIONS).index(emotion), variant])
    curve, opening, tilt, eye_opening, slant = _EXPRESSIONS[emotion]
    x, y = 48 + rng.uniform(-2, 2, 2)
    width, height, eye_offset = subject_rng.uniform((34, 40, 14), (42, 46, 18))
    # Without their own backgrounds, two subjects would be detected as duplicates.
    image = Image.fromarray(subject_rng.integers(20, 160, (8, 8), np.uint8)).resize((96, 96))
    draw = ImageDraw.Draw(image)
    skin_color = int(subject_rng.integers(170, 230))
    draw.ellipse((x - width, y - height, x + width, y + height), skin_color)
    for sign in (-1, 1):
        eye_x = x + sign * eye_offset
        draw.ellipse((eye_x - 6, y - 8 - eye_opening, eye_x + 6, y - 8 + eye_opening), 20)
        draw.line((eye_x - sign * 9, y - 23 + slant, eye_x + sign * 9, y - 23 - slant), 20, 4)
    t = np.linspace(-1, 1, 9)
    mouth_y, gap = y + 22 + curve * (0.5 - t**2) + tilt * t, 2 + opening * (1 - t**2)
    upper, lower = ([*zip(x + 18 * t, lip, strict=True)] for lip in (mouth_y - gap, mouth_y + gap))
    draw.polygon(upper + lower[::-1], 20)
    pixels = np.asarray(image.resize((size, size))) + rng.normal(0, 5, (size, size))
    # Without their own shading, two subjects with one expression would be grouped as related.
    shading = Image.fromarray(subject_rng.uniform(-50, 50, (8, 8)).astype(np.float32))
    pixels += np.asarray(shading.resize((size, size)))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def draw_scene(emotion: str, seed: int) -> Image.Image:
    """Draw low-frequency noise with a tint that encodes the class.

    Args:
        emotion: One of `MIKELS_CLASSES`.
        seed: The seed of the noise.

    Returns:
        An RGB image of 80x60 pixels.
    """
    tint = 110 * (MIKELS_CLASSES.index(emotion) >> np.arange(3) & 1)
    pixels = np.random.default_rng(seed).integers(140, size=(8, 8, 3)) + tint
    return Image.fromarray(pixels.astype(np.uint8)).resize((80, 60))


def write_artphoto(directory: Path, emotions: Sequence[str] = MIKELS_CLASSES) -> Path:
    """Write 12 scenes per class in the ArtPhoto layout.

    Args:
        directory: The output directory.
        emotions: The classes to write.

    Returns:
        `directory`.
    """
    for index, (emotion, _) in enumerate(product(emotions, range(12))):
        name = "sad" if emotion == "sadness" else emotion
        save_image(draw_scene(emotion, index), directory / f"{name}_{index:04}.jpg")
    return mark_synthetic(directory)


def write_fi(directory: Path) -> Path:
    """Write 12 scenes per class in the FI layout.

    Args:
        directory: The output directory.

    Returns:
        `directory`.
    """
    for seed, (emotion, index) in enumerate(product(MIKELS_CLASSES, range(12)), 1000):
        path = directory / "emotion_dataset" / emotion / f"{emotion}_{index:04}.jpg"
        save_image(draw_scene(emotion, seed), path)
    return mark_synthetic(directory)


def write_fer2013(directory: Path, subject_count: int = 12) -> Path:
    """Write `fer2013.csv`, and its FER+ votes in `fer2013new.csv`.

    Args:
        directory: The output directory.
        subject_count: The number of subjects.

    Returns:
        `directory`.
    """
    image_lines = ["emotion,pixels,Usage"]
    vote_lines = ["Usage,Image name," + ",".join((*ferplus.CLASSES, "unknown", "NF"))]
    for index, (usage, emotion, face) in enumerate(_generate_fer_samples(subject_count)):
        pixels = " ".join(map(str, face.tobytes()))
        image_lines.append(f"{fer2013.CLASSES.index(emotion)},{pixels},{usage}")
        vote_lines.append(f"{usage},fer{index:07}.png,{_format_votes(emotion)}")
    write_lines(directory / "fer2013.csv", image_lines)
    write_lines(directory / "fer2013new.csv", vote_lines)
    return mark_synthetic(directory)


def write_fer2013_directories(directory: Path, subject_count: int = 12) -> Path:
    """Write FER2013 in the Kaggle layout, `<split>/<class>/<usage>_<index>.jpg`.

    Args:
        directory: The output directory.
        subject_count: The number of subjects.

    Returns:
        `directory`.
    """
    for index, (usage, emotion, face) in enumerate(_generate_fer_samples(subject_count)):
        root = directory / ("train" if usage == "Training" else "test")
        save_image(face, root / _KAGGLE_NAMES.get(emotion, emotion) / f"{usage}_{index}.jpg")
    return mark_synthetic(directory)


def write_ferplus_directories(directory: Path, subject_count: int = 12) -> Path:
    """Write FER+ as one directory per split, each with its images and a `label.csv`.

    Args:
        directory: The output directory.
        subject_count: The number of subjects.

    Returns:
        `directory`.
    """
    for name, split_usage in zip(ferplus.SPLIT_DIRECTORIES, dict.fromkeys(_USAGES), strict=True):
        lines = []
        for index, (usage, emotion, face) in enumerate(_generate_fer_samples(subject_count)):
            if usage == split_usage:
                save_image(face, directory / name / f"fer{index:07}.png")
                lines.append(f'fer{index:07}.png,"(0, 0, 48, 48)",{_format_votes(emotion)}')
        write_lines(directory / name / "label.csv", lines)
    return mark_synthetic(directory)


def write_ckplus(directory: Path, subject_count: int = 8) -> Path:
    """Write the original CK+ layout, with sequences of three frames from neutral to peak.

    Args:
        directory: The output directory.
        subject_count: The number of subjects. Each has one unlabelled sequence.

    Returns:
        `directory`.
    """
    for subject, (code, emotion) in product(range(subject_count), enumerate(ckplus.CLASSES)):
        sequence = Path(f"S{subject + 5:03}", f"{code + 1:03}")
        for frame, expression in enumerate(("neutral", emotion, emotion), 1):
            stem = f"{'_'.join(sequence.parts)}_{frame:08}"
            canvas = Image.new("L", (128, 96), 90)
            canvas.paste(draw_face(subject, expression, 10 * code + frame, 96), (16, 0))
            save_image(canvas, directory / "cohn-kanade-images" / sequence / f"{stem}.png")
        if code:
            write_lines(directory / f"Emotion/{sequence}/{stem}_emotion.txt", [f"   {code:.7e}"])
    return mark_synthetic(directory)


def write_ckplus48(directory: Path, subject_count: int = 8) -> Path:
    """Write the CK+48 layout, with three peak frames per subject and class.

    Args:
        directory: The output directory.
        subject_count: The number of subjects.

    Returns:
        `directory`.
    """
    for subject, frame in product(range(subject_count), range(15, 18)):
        for code, emotion in enumerate(ckplus.CLASSES[1:], 1):
            name = f"S{subject + 5:03}_{code:03}_{frame:08}.png"
            label = "happy" if emotion == "happiness" else emotion
            save_image(draw_face(subject, emotion, frame), directory / "CK+48" / label / name)
    return mark_synthetic(directory)


def write_jaffe(directory: Path) -> Path:
    """Write the JAFFE layout, with two images per class for each of ten subjects.

    Args:
        directory: The output directory.

    Returns:
        `directory`.
    """
    images = product(enumerate(_JAFFE_SUBJECTS), jaffe.CLASS_BY_CODE.items(), (1, 2))
    for number, ((subject, initials), (code, emotion), variant) in enumerate(images, 1):
        face = draw_face(subject, emotion, variant, 256)
        save_image(face, directory / f"{initials}.{code}{variant}.{number}.tiff")
    return mark_synthetic(directory)


def write_multipie(directory: Path, subject_count: int = 6) -> Path:
    """Write the Multi-PIE layout, with every session and two cameras.

    Args:
        directory: The output directory.
        subject_count: The number of subjects.

    Returns:
        `directory`.
    """
    subjects, substitutes = range(1, subject_count + 1), {"squint": "anger", "scream": "fear"}
    for subject, session, camera in product(subjects, multipie.EXPRESSIONS, ("05_1", "14_0")):
        root, camera_id = directory / f"data/session{session}/multiview", camera.replace("_", "")
        for recording, emotion in enumerate(multipie.EXPRESSIONS[session], 1):
            name = f"{subject:03}_{session}_{recording:02}_{camera_id}_07.png"
            variant = int(session + camera_id) + recording
            face = draw_face(100 + subject, substitutes.get(emotion, emotion), variant, 96)
            save_image(face, root / f"{subject:03}/{recording:02}/{camera}/{name}")
    return mark_synthetic(directory)


def write_class_directories(
    directory: Path,
    subjects: Sequence[int] = range(10),
    emotions: Sequence[str] = ("happiness", "sadness", "surprise"),
    *,
    manifest: bool = True,
) -> Path:
    """Write three faces per subject and class, as `<class>/p<subject>_<variant>.png`.

    Args:
        directory: The output directory.
        subjects: The subject seeds for `draw_face`.
        emotions: The classes to write.
        manifest: Whether to also list the images in `manifest.csv`.

    Returns:
        `directory`.
    """
    lines = ["path,label,group"]
    for emotion, subject, variant in product(emotions, subjects, range(3)):
        name = f"{emotion}/p{subject}_{variant}.png"
        save_image(draw_face(subject, emotion, variant, 64), directory / name)
        lines.append(f"{name},{emotion},p{subject}")
    if manifest:
        write_lines(directory / "manifest.csv", lines)
    return mark_synthetic(directory)


def _generate_fer_samples(subject_count: int) -> Iterator[tuple[str, str, Image.Image]]:
    for index, emotion in product(range(subject_count), fer2013.CLASSES):
        yield _USAGES[index * len(_USAGES) // subject_count], emotion, draw_face(index, emotion)


def _format_votes(emotion: str) -> str:
    votes = Counter({emotion: 8}) + Counter(neutral=2)
    return ",".join(str(votes[name]) for name in ferplus.VOTE_COLUMNS)


def save_image(image: Image.Image, path: Path) -> None:
    """Save an image, creating its parent directories.

    Args:
        image: The image to save.
        path: The output file, whose suffix selects the format.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_lines(path: Path, lines: list[str]) -> None:
    """Write a UTF-8 text file, creating its parent directories.

    Args:
        path: The output file.
        lines: The lines, without line endings.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", "utf-8")


def mark_synthetic(directory: Path) -> Path:
    """Write `SYNTHETIC.txt`, which states that the images are synthetic.

    Args:
        directory: The root of the data set.

    Returns:
        `directory`.
    """
    notice = "Synthetic images drawn by mien. They show no real person."
    write_lines(directory / "SYNTHETIC.txt", [notice])
    return directory

"""Canonical class and split names, and the aliases that datasets use for them."""

import re
from collections.abc import Sequence

from mien.errors import MienError

_EMOTION_ALIASES = {
    "angry": "anger",
    "disgusted": "disgust",
    "fearful": "fear",
    "happy": "happiness",
    "sad": "sadness",
    "surprised": "surprise",
}
_OTHER_EMOTIONS = ("amusement", "awe", "contempt", "contentment", "excitement", "neutral")

# Both map every accepted lowercase spelling, including the canonical one, to the canonical name.
EMOTIONS = {name: name for name in (*_EMOTION_ALIASES.values(), *_OTHER_EMOTIONS)}
EMOTIONS |= _EMOTION_ALIASES
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "publictest"), "val"),
    **dict.fromkeys(("test", "testing", "privatetest"), "test"),
}


def match_class(label: str, classes: Sequence[str]) -> str | None:
    """Find the class that a label refers to, allowing for aliases and letter case.

    Args:
        label: The label to look up.
        classes: The class names to choose from.

    Returns:
        `label` or its canonical name if that is in `classes`, or else its only alias in `classes`.
        None if there is no unique match.
    """
    if label in classes:
        return label
    if (emotion := EMOTIONS.get(label.lower(), label.lower())) in classes:
        return emotion
    matches = [name for name in classes if EMOTIONS.get(name.lower(), name.lower()) == emotion]
    return matches[0] if len(matches) == 1 else None


def parse_emotion(name: str, location: object) -> str:
    """Convert an emotion name to its canonical form.

    Args:
        name: A key of `EMOTIONS`, in any letter case.
        location: The file or line that contains `name`, for the error message.

    Returns:
        The canonical name.

    Raises:
        MienError: If `name` is not a known emotion.
    """
    if name.lower() not in EMOTIONS:
        hint = "for custom classes use --data.dataset folder"
        raise MienError(f"{location}: '{name}' is not a class of this data set; {hint}")
    return EMOTIONS[name.lower()]


def parse_split(name: str, location: object) -> str:
    """Convert a split name to its canonical form.

    Args:
        name: A key of `SPLITS`, in any letter case.
        location: The file or line that contains `name`, for the error message.

    Returns:
        "train", "val" or "test".

    Raises:
        MienError: If `name` is not a known split.
    """
    if name.lower() not in SPLITS:
        raise MienError(f"{location}: the split must be train, val or test, not '{name}'")
    return SPLITS[name.lower()]


def get_directory_split(name: str) -> str:
    """Return the split that the first word of a name like `test_set` or `TestSet` states, or ""."""
    return SPLITS.get(re.split("[^A-Za-z]|(?<=[a-z])(?=[A-Z])", name)[0].lower(), "")

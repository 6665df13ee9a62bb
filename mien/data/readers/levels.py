"""Detection of the directory levels that state the classes, the subjects and the splits."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from mien.data.readers.layout import SUBJECT_TERMS
from mien.data.vocabulary import EMOTIONS, get_directory_split
from mien.errors import MienError

SUBJECT_NAME = re.compile(rf"({SUBJECT_TERMS})[ _-]?\d+[a-z]?", re.IGNORECASE)
SUBJECT_DIRECTORY = re.compile(rf"({SUBJECT_TERMS}|sub|id|p|s)[ _-]?\d+[a-z]?", re.IGNORECASE)
# One subject is usually in several recordings, so these are not groups; see path_metadata.py.
RECORDING_DIRECTORY = re.compile(r"(recording|video|clip|take)[ _-]?\d+", re.IGNORECASE)
_SESSION_DIRECTORY = re.compile(
    r"(mon|tues|wednes|thurs|fri|satur|sun)day|\d{4}[._-]?\d\d[._-]?\d\d"
    r"|(day|week|session|visit|pen)[ _-]?\d+",
    re.IGNORECASE,
)


def detect_levels(
    root: Path, directories: Sequence[tuple[str, ...]], *, needs_groups: bool
) -> list[str]:
    """Detect the role of each directory level from the directory names.

    Args:
        root: The dataset's directory, for messages.
        directories: The path parts, relative to `root`, of each directory that contains samples.
        needs_groups: Whether a level may get the role `group`.

    Returns:
        One of `LEVEL_ROLES` for each level, outermost first.

    Raises:
        MienError: If the names do not determine whether a level is the class or the subject.
    """
    levels = list(zip_longest(*directories, fillvalue=""))
    kinds = [_classify_level(levels, index) for index in range(len(levels))]
    roles = ["split" if kind == "split" else "ignore" for kind in kinds]
    candidates = _find_indices(kinds, "emotion", "unknown")
    groups = _find_indices(kinds, "subject") + _find_indices(kinds, "session")
    numbered = groups + _find_indices(kinds, "recording")
    if not candidates and len(numbered) == 1:  # the only level, so these are the classes
        candidates, groups = numbered, []
    has_subjects = any(all(map(SUBJECT_NAME.fullmatch, set(level))) for level in levels)
    if "emotion" in kinds and (has_subjects or not needs_groups):  # no other level is a subject
        candidates = _find_indices(kinds, "emotion")
    elif not needs_groups:  # the outer level, unless an inner one has fewer names
        counts = [len(set(level) - {""}) for level in levels]
        smaller = [index for index in candidates if counts[index] < counts[candidates[0]]]
        candidates = smaller + candidates[:1]
    if len(candidates) != 1 or roles.count("split") > 1:
        raise _create_ambiguity_error(root, max(directories, key=len), roles, kinds)
    roles[candidates[0]] = "label"
    if groups and needs_groups:
        roles[groups[0]] = "group"
    return roles


def _find_indices(kinds: list[str], *targets: str) -> list[int]:
    return [index for index, kind in enumerate(kinds) if kind in targets]


def _classify_level(levels: Sequence[tuple[str, ...]], index: int) -> str:
    """Return emotion, split, subject, session, recording, redundant or unknown."""
    names = set(levels[index])
    splits = set(map(get_directory_split, names))
    child_count = len(set(zip(*levels[: index + 1], strict=True)))
    # Archives unpack into calm/calm, and some tools write calm/images.
    is_redundant = child_count == (len(set(zip(*levels[:index], strict=True))) or 1)
    if is_redundant and index and "" not in names and 1 < len(names) < len(set(levels[index - 1])):
        is_redundant = False  # as in pig1/calm, pig2/calm, pig3/alert
    if len(names) > 1 and all(name.lower() in EMOTIONS for name in names):
        return "redundant" if index and is_redundant and names >= {*levels[0]} else "emotion"
    if is_redundant and (index or (len(levels) > 1 and not all(splits))):
        return "redundant"
    if all(splits) and ("train" in splits or index < len(levels) - 1):
        return "split"
    if all(map(SUBJECT_DIRECTORY.fullmatch, names)):
        return "subject"
    if all(map(_SESSION_DIRECTORY.fullmatch, names)):
        return "session"
    return "recording" if all(map(RECORDING_DIRECTORY.fullmatch, names)) else "unknown"


def _create_ambiguity_error(
    root: Path, example: tuple[str, ...], roles: list[str], kinds: list[str]
) -> MienError:
    if len(ambiguous := _find_indices(kinds, "emotion", "unknown")) < 2:
        ambiguous = _find_indices(kinds, "emotion", "unknown", "subject", "session", "recording")
    outer, inner = [*ambiguous, *range(len(example)), 0][:2]

    def format_option(outer_role: str, inner_role: str) -> str:
        changes = {inner: inner_role, outer: outer_role}
        return f"'[{', '.join(changes.get(index, role) for index, role in enumerate(roles))}]'"

    return MienError(
        f"{root}: cannot tell what the directories in {Path(*example)} mean; add --data.levels "
        f"{format_option('label', 'group')} if '{example[outer]}' is a class and "
        f"'{example[inner]}' a subject, {format_option('group', 'label')} for the reverse, or "
        f"{format_option('label', 'ignore')} if '{example[inner]}' is neither; "
        "a level may also be the split"
    )

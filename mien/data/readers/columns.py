"""Detection of the CSV columns that contain the subjects and the splits."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from mien.data.readers.layout import SUBJECT_TERMS, Layout
from mien.data.vocabulary import SPLITS
from mien.errors import MienError

Rows = Sequence[Mapping[str, str]]

RATER_HEADER = re.compile(r"(rater|annotator|coder|scorer|observer)[ _-]?(id|name)?")
_STANDARD_HEADERS = {
    "split": re.compile(r"split|usage|subset|partition"),  # first, as its header could be `group`
    "group": re.compile(r"(group|person|subject|participant|actor|animal|pig)[ _-]?(id)?"),
}
_SUBJECT_HEADER = re.compile(
    rf"(({SUBJECT_TERMS})[\W_]*(id|no|nr|num|number|name|code|tag)?|ear[\W_]*tag)[\W_]*"
)
_SPLIT_TERM = re.compile(r"(?<![a-z])(split|set|train(ing)?|valid(ation)?|test|holdout)(?![a-z])")
_ATTRIBUTE_TERM = re.compile(
    r"(?<![a-z])(age|sex|gender|breed|width|height|valence|arousal|intensity|confidence|score"
    r"|rater|annotator|notes?|comments?|licen[cs]e|frame)(?![a-z])"
)

log = logging.getLogger(__name__)


def resolve_columns(
    csv_path: Path, rows: Rows, known_columns: Mapping[str, str], layout: Layout
) -> dict[str, str]:
    """Map each column role to its header, detecting the group and split columns.

    Args:
        csv_path: The CSV file, for messages.
        rows: The file's rows, as cells by lowercase header. Must not be empty.
        known_columns: The header of each role that needs no detection.
        layout: The user's column options, which override `known_columns`.

    Returns:
        The header of each role in `known_columns`, and of `group` and `split` if present.

    Raises:
        MienError: If a column is missing, several columns fit one role, or an unused column might
            be the subject or the split.
    """
    headers = list(filter(None, rows[0]))
    user_columns = {role: header.lower() for role, header in layout.columns.items() if header}
    columns = {**known_columns, **user_columns}
    for role, header in columns.items():
        if header not in headers:
            raise MienError(f"{csv_path}: has no column '{header}' (data.columns.{role})")
    unused = [header for header in headers if header not in columns.values()]
    unset_roles = [role for role in _STANDARD_HEADERS if role not in layout.columns]
    for role in unset_roles:
        if len(matches := _match_headers(role, unused, rows, layout)) > 1:
            raise MienError(
                f"{csv_path}: rename either '{matches[0]}' or '{matches[1]}' to '{role}', "
                f"or choose with --data.columns.{role}"
            )
        if matches:
            columns[role] = matches[0]
            unused.remove(matches[0])
    if layout.detect and "split" in unset_roles and "split" not in columns:
        candidates = [name for name in unused if _may_be_split(name, rows)]
        _reject_candidates(csv_path, "split", candidates)
    if layout.detect and "group" in unset_roles:
        if "group" in columns:
            _check_subjects_nested(csv_path, columns["group"], unused, rows)
        elif layout.needs_groups:
            label = columns.get("label") or columns["path"]
            candidates = [name for name in unused if _may_be_subject(name, rows, label)]
            _reject_candidates(csv_path, "group", candidates)
    if unused:
        log.info("%s: not training on the columns %s", csv_path, ", ".join(unused))
    return columns


def _match_headers(role: str, headers: list[str], rows: Rows, layout: Layout) -> list[str]:
    if role in headers:
        return [role]
    matches = list(filter(_STANDARD_HEADERS[role].fullmatch, headers))
    if matches or not layout.detect:
        return matches
    if role == "group":
        return list(filter(_SUBJECT_HEADER.fullmatch, headers))
    values = {header: {row[header].lower() for row in rows} - {""} for header in headers}
    return [header for header in headers if values[header] and values[header] <= SPLITS.keys()]


def _reject_candidates(csv_path: Path, role: str, candidates: list[str]) -> None:
    if candidates:
        meaning, option = "subject" if role == "group" else "split", f"--data.columns.{role}"
        raise MienError(
            f"{csv_path}: the column '{candidates[0]}' might be the {meaning}; "
            f"add {option} '{candidates[0]}' if it is, or {option} null if no column is"
        )


def _check_subjects_nested(csv_path: Path, group: str, headers: list[str], rows: Rows) -> None:
    """Reject a subject column that crosses the `group` column, which may be a treatment arm."""
    for header in (name for name in headers if name == "name" or _SUBJECT_HEADER.fullmatch(name)):
        pairs = {(row[header], row[group]) for row in rows if row[header]}
        if len(pairs) > len(dict(pairs)) > 1:
            problem = f"either '{group}' or '{header}' might be the subject"
            raise MienError(f"{csv_path}: {problem}; choose with --data.columns.group")


def _may_be_split(header: str, rows: Rows) -> bool:
    """Return whether the column's header or any of its values suggests a split."""
    has_split_value = any(row[header].lower() in ("train", "test", "tr", "te") for row in rows)
    return has_split_value or bool(_SPLIT_TERM.search(header))


def _may_be_subject(header: str, rows: Rows, label_header: str) -> bool:
    """Return whether the column repeats values and is not an attribute, measurement or label."""
    values = [row[header] for row in rows if row[header]]
    distinct_count = len(set(values))
    is_measurement = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", value) for value in values)
    pair_count = len({(row[header], row[label_header]) for row in rows})
    is_label = pair_count == distinct_count == len({row[label_header] for row in rows})
    is_repeated = 3 * len(values) > len(rows) and 1 < distinct_count < len(values)
    return is_repeated and not (is_measurement or is_label or _ATTRIBUTE_TERM.search(header))

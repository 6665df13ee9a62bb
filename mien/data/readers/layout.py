"""The options that state where a user's dataset stores its labels, subjects and splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mien.errors import check_option
from mien.tasks import TargetTask

LEVEL_ROLES = ("label", "group", "split", "ignore")
COLUMN_ROLES = ("path", "label", "group", "split", "rater")
SUBJECT_TERMS = (
    "actor|animal|boar|calf|cat|child|cow|dog|horse|identity|individual|mouse|participant|patient"
    "|person|pig|piglet|rat|sheep|sow|speaker|subj|subject|user|volunteer"
)


@dataclass(frozen=True)
class Layout:
    """The roles of a dataset's directory levels and CSV columns.

    Attributes:
        levels: The role of each directory level, outermost first.
        columns: The CSV header of each role. None states that there is no group or split column.
        detect: Whether to detect the roles that `levels` and `columns` do not state.
        needs_groups: False if another option defines the groups or states that there are none.
        task: The task that parses `targets`.
        targets: The CSV headers of numeric targets, which replace the label.

    Raises:
        MienError: If a role is unknown, repeated, or required and missing.
    """

    levels: Sequence[str] = ()
    columns: Mapping[str, str | None] = field(default_factory=dict)
    detect: bool = True
    needs_groups: bool = True
    task: TargetTask | None = None
    targets: Sequence[str] = ()

    def __post_init__(self) -> None:
        for role in self.levels:
            check_option(role in LEVEL_ROLES, "each of data.levels", " or ".join(LEVEL_ROLES), role)
        label_count, *other_counts = map(self.levels.count, ("label", "group", "split"))
        is_valid = not self.levels or (label_count == 1 and max(other_counts) <= 1)
        expected = "a list with one label, and at most one group and one split"
        check_option(is_valid, "data.levels", expected, list(self.levels))
        expected = " or ".join(COLUMN_ROLES)
        for role, header in self.columns.items():
            check_option(role in COLUMN_ROLES, "a key of data.columns", expected, role)
            if role in ("path", "label"):
                check_option(bool(header), f"data.columns.{role}", "set", header)
        headers = [header.lower() for header in self.targets]
        is_valid = all(headers) and len(set(headers)) == len(headers)
        check_option(is_valid, "data.targets", "a list of distinct columns", list(self.targets))


DEFAULT_LAYOUT = Layout()

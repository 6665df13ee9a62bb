"""Each rater's answers and remaining questions. Every change is on disk before it takes effect."""

import hashlib
import threading
import unicodedata
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from mien.data.readers.answers import AnimalNames
from mien.errors import MienError, check_option
from mien.io.answers import (
    ANIMAL_ITEM,
    BOX_ITEM,
    CANNOT_SCORE,
    Answer,
    append_answers,
    read_answers,
)
from mien.io.images import is_image
from mien.labelling.questions import Question
from mien.labelling.scheme import Item

_MAX_NAME_LENGTH = 60
_MAX_STEP_LENGTH = 20  # the boxes in one grid of a review


def normalize_name(text: str, role: str, known: Sequence[str]) -> str:
    """Return the name `text`, in the spelling of any of `known` that differs only in letter case.

    Raises:
        MienError: If it is empty, too long or unprintable. The message calls it `role`.
    """
    name = " ".join(unicodedata.normalize("NFC", text).split())
    is_valid = 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()
    check_option(is_valid, role, f"1 to {_MAX_NAME_LENGTH} characters", repr(name[:100]))
    return next((other for other in known if other.casefold() == name.casefold()), name)


class RaterProgress:
    """One rater's state. The page knows a question only by its position in this rater's order.

    Args:
        name: The rater.
        path: The answer file.
        questions: The samples or boxes to annotate.
        items: What is asked about each question.

    Attributes:
        lock: Held for each request, in case the rater has two pages open.
    """

    def __init__(
        self, name: str, path: Path, questions: Sequence[Question], items: Sequence[Item]
    ) -> None:
        def compute_sort_key(question: Question) -> bytes:
            return hashlib.sha256(f"{name}\0{question.key}".encode(errors="replace")).digest()

        self.name, self.lock, self._path = name, threading.Lock(), path
        self.questions = sorted(questions, key=compute_sort_key)
        self._items = {item.name: item for item in items}
        self._positions = {question.key: question.track_position for question in questions}
        self._answers: dict[tuple[str, str], Answer] = {}  # by key and item, oldest first
        self._animals = AnimalNames([])
        self._unanswered_counts = dict.fromkeys(self._positions, len(items))
        self._apply_answers([a for a in read_answers(path).values() if a.rater == name])

    def describe_state(self, count: int) -> dict[str, Any]:
        """Return the progress, and the next `count` unfinished questions with their answers."""
        pairs = list(enumerate(self.questions))
        pending = list(islice((p for p in pairs if self._unanswered_counts[p[1].key]), count))
        if not pending and self._animals.list_names():  # training refuses a partial naming
            pending = list(islice((p for p in pairs if self._needs_name(p[1])), count))
        return {
            "rater": self.name,
            "total": len(self.questions),
            "done": list(self._unanswered_counts.values()).count(0),
            "animals": self._animals.list_names(),
            "queue": [self._describe_question(*pair) for pair in pending],
        }

    def get_question(self, position: object) -> Question:
        """Return the question at `position`, or raise `MienError` if there is none."""
        is_valid = isinstance(position, int) and 0 <= position < len(self.questions)
        check_option(is_valid, "position", f"below {len(self.questions)}", position)
        assert isinstance(position, int)
        return self.questions[position]

    def save_answers(self, entries: Sequence[Mapping[str, Any]]) -> None:
        """Store answers, each with a `position`, an `item` and a `value`.

        Raises:
            MienError: If one is invalid. None is stored then.
        """
        rows = []
        for entry in entries:
            key, item = self.get_question(entry["position"]).key, str(entry["item"])
            value = str(entry["value"])
            if item == ANIMAL_ITEM:
                value = normalize_name(value, "the animal's name", self._animals.list_names())
            elif item not in self._items or not self._items[item].accepts(value):
                raise MienError(f"'{value}' is not an answer to '{item}'")
            rows.append((key, item, value))
        self._store_rows(rows)

    def undo_last_step(self) -> None:
        """Withdraw the latest answer or grid of boxes, even from before a restart."""
        answers = list(self._answers.values())
        step = answers[-(_MAX_STEP_LENGTH if BOX_ITEM in self._items else 1) :]
        self._store_rows([(a.path, a.item, "") for a in step if a.time == step[-1].time])

    def _needs_name(self, question: Question) -> bool:
        is_scored = any(
            self._answers[question.key, item].value != CANNOT_SCORE for item in self._items
        )
        return is_scored and not self._animals.get_name(question.track_position)

    def _store_rows(self, rows: list[tuple[str, str, str]]) -> None:
        time = datetime.now().astimezone().isoformat(timespec="microseconds")
        if answers := [Answer(self.name, *row, time) for row in rows]:
            append_answers(self._path, answers)
            self._apply_answers(answers)

    def _apply_answers(self, answers: list[Answer]) -> None:
        for answer in (answer for answer in answers if answer.path in self._positions):
            previous = self._answers.pop((answer.path, answer.item), None)
            if answer.value:
                self._answers[answer.path, answer.item] = answer
            if answer.item in self._items:
                self._unanswered_counts[answer.path] += bool(previous) - bool(answer.value)
        if any(answer.item == ANIMAL_ITEM for answer in answers):
            names = (answer for answer in self._answers.values() if answer.item == ANIMAL_ITEM)
            self._animals = AnimalNames((self._positions[a.path], a.value) for a in names)

    def _describe_question(self, position: int, question: Question) -> dict[str, Any]:
        answers = (self._answers.get((question.key, item)) for item in self._items)
        return {
            "position": position,
            "isClip": not is_image(question.file),
            "animal": self._animals.get_name(question.track_position),
            "answers": {answer.item: answer.value for answer in answers if answer},
        }

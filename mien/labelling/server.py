"""The web application of `mien label`. It is meant for loopback only."""

import io
import secrets
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, request, send_file
from PIL import Image, ImageDraw

from mien.errors import MienError, format_error
from mien.io.answers import ACCEPTED, ANIMAL_ITEM, ANSWERS_NAME, BOX_ITEM, REJECTED, read_answers
from mien.io.images import is_image, read_image
from mien.labelling.progress import RaterProgress, normalize_name
from mien.labelling.questions import Question, is_inside
from mien.labelling.scheme import Choice, Item

REVIEW_ITEM = Item(BOX_ITEM, "", [Choice("", value, "") for value in (ACCEPTED, REJECTED)])
_QUEUE_LENGTH, _REVIEW_QUEUE_LENGTH = 4, 40  # the page preloads all but the first, or the first 20
_MAX_IMAGE_SIZE, _REVIEW_IMAGE_SIZE = 1600, 320  # pixels
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_app(
    directory: Path, questions: Sequence[Question], items: Sequence[Item], token: str
) -> Flask:
    """Create the application.

    Args:
        directory: Holds the media and the answer file. Nothing outside it is served.
        questions: The samples or boxes to annotate.
        items: What is asked about each question; `[REVIEW_ITEM]` for a review of boxes.
        token: The first segment of every URL. A cookie would reach other local ports too.

    Raises:
        MienError: If the stored answers do not fit `items`.
    """
    answer_path, is_review = directory / ANSWERS_NAME, list(items) == [REVIEW_ITEM]
    known_names = _check_stored_answers(answer_path, items)
    app = Flask(__name__, static_url_path=f"/{token}/static")
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=10**5)
    raters: dict[str, RaterProgress] = {}
    raters_lock = threading.Lock()

    def get_progress() -> RaterProgress:
        with raters_lock:
            name = normalize_name(request.args["rater"], "your name", [*known_names, *raters])
            if name not in raters:
                raters[name] = RaterProgress(name, answer_path, questions, items)
            return raters[name]

    @app.before_request
    def check_token() -> None:
        if not secrets.compare_digest(request.path.split("/")[1].encode(), token.encode()):
            abort(403, "Open the address that `mien label` printed.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(MienError)
    @app.errorhandler(OSError)
    def report_error(error: Exception) -> tuple[dict[str, str], int]:
        return {"error": format_error(error)}, 400 if isinstance(error, MienError) else 500

    @app.get(f"/{token}/")
    def send_page() -> Response:
        return app.send_static_file("index.html")

    @app.get(f"/{token}/scheme")
    def send_scheme() -> dict[str, Any]:
        fields = [
            item._asdict() | {"choices": [c._asdict() for c in item.choices]} for item in items
        ]
        return {"isReview": is_review, "items": fields}

    @app.post(f"/{token}/<any(state, answers, undo):action>")
    def update_state(action: str) -> dict[str, Any]:
        progress, entries = get_progress(), request.get_json()
        with progress.lock:
            if action == "answers":
                if not _is_entry_list(entries):
                    abort(400)
                progress.save_answers(entries)
            elif action == "undo":
                progress.undo_last_step()
            return progress.describe_state(_REVIEW_QUEUE_LENGTH if is_review else _QUEUE_LENGTH)

    @app.get(f"/{token}/media/<int:position>")
    def send_media(position: int) -> Response:
        question = get_progress().get_question(position)
        if not is_inside(question.file, directory):
            abort(404)
        if is_image(question.file):
            return Response(_encode_image(question), mimetype="image/jpeg")
        name = f"clip{question.file.suffix}"  # the real name could unblind the rater
        response = send_file(question.file.absolute(), download_name=name, etag=False)
        del response.headers["Last-Modified"]
        return response

    return app


def _is_entry_list(entries: object) -> bool:
    keys = {"position", "item", "value"}
    return isinstance(entries, list) and all(isinstance(e, dict) and {*e} == keys for e in entries)


def _check_stored_answers(path: Path, items: Sequence[Item]) -> list[str]:
    """Return the names of the raters in the answer file."""
    answers, by_name = read_answers(path), {item.name: item for item in items}
    for line, (_, _, name, value, _) in answers.items():
        if name != ANIMAL_ITEM and not (name in by_name and by_name[name].accepts(value)):
            problem = f"'{value}' for '{name}' is not in this scheme"
            raise MienError(f"{path}, line {line}: {problem}; use the scheme that it was scored by")
    return list({answer.rater for answer in answers.values()})


def _encode_image(question: Question) -> bytes:
    """Encode any format as a JPEG without metadata, or a proposed box with its surroundings."""
    image = read_image(question.file)
    if question.box:
        x1, y1, x2, y2 = question.box.corners
        size = max(2, round(1.5 * max(abs(x2 - x1), abs(y2 - y1))))
        left, top = round((x1 + x2 - size) / 2), round((y1 + y2 - size) / 2)
        scale, image = _REVIEW_IMAGE_SIZE / size, image.crop((left, top, left + size, top + size))
        image = image.resize((_REVIEW_IMAGE_SIZE,) * 2, Image.Resampling.BICUBIC)
        xs, ys = sorted((x1 - left, x2 - left)), sorted((y1 - top, y2 - top))
        corners = [value * scale for value in (xs[0], ys[0], xs[1], ys[1])]
        ImageDraw.Draw(image).rectangle(corners, outline="yellow", width=4)
    image.thumbnail((_MAX_IMAGE_SIZE,) * 2)
    image.save(buffer := io.BytesIO(), "JPEG", quality=92)
    return buffer.getvalue()

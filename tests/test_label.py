"""`mien label`: its server, its page in a real browser, and training on its answers."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from urllib.parse import urlencode

import numpy as np
import pytest
from helpers import read_results, run_fit, run_mien, start_interpreter
from playwright.sync_api import expect, sync_playwright

from mien import MienError
from mien.data.readers.boxes import read_boxes
from mien.data.readers.class_directories import CLIPS
from mien.data.readers.layout import Layout
from mien.data.readers.manifest import read_manifest
from mien.data.synthetic import draw_face
from mien.io.answers import Answer, append_answers, read_answers
from mien.io.video_writer import write_video
from mien.labelling.questions import list_samples
from mien.labelling.scheme import BUNDLED_SCHEMES, read_scheme
from mien.labelling.server import create_app

MARKUP = "<img src=x onerror=document.title='run'>"


def write_clips(directory, count):
    """Write links to one clip. Each pair of clips is one track, and `secret` would unblind."""
    directory.mkdir()
    frames = [(index / 10, draw_face(0, "fear", index, 96).convert("RGB")) for index in range(5)]
    write_video(directory / "secret0.mp4", frames, Fraction(10))
    for index in range(1, count):
        os.link(directory / "secret0.mp4", directory / f"secret{index}.mp4")
    rows = (f"secret{i}.mp4,day{i % 2},secret.mp4,{i // 2 + 1},{i},secret\n" for i in range(count))
    (directory / "manifest.csv").write_text(
        "path,group,source,track,start,observer\n" + "".join(rows)
    )
    return directory


@pytest.fixture
def clips(tmp_path):
    return write_clips(tmp_path / "clips", 6)


def create_client(directory, scheme="pig_emotions"):
    items = read_scheme(BUNDLED_SCHEMES[scheme]).items
    return create_app(directory, list_samples(directory), items, "token").test_client()


def post(client, action, rater="ann", *entries):
    fields = [dict(zip(("position", "item", "value"), entry, strict=True)) for entry in entries]
    return client.post(f"/token/{action}", query_string={"rater": rater}, json=fields)


def list_values(directory):
    return [answer.value for answer in read_answers(directory / "answers.csv").values()]


@contextmanager
def serve(*arguments):
    process = start_interpreter("label", *arguments)
    try:
        line = process.stdout.readline()
        assert line.startswith("Open http://127.0.0.1:"), process.stderr.read()
        yield line.split()[1]
    finally:
        process.kill()
        process.communicate()


@pytest.fixture
def page():
    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    flags = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable, args=flags).new_page()
        errors, urls = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        expect.set_options(timeout=30_000)
        yield page
        assert not errors and all(url.startswith("http://127.0.0.1:") for url in urls)


def press_key(page, key, expected_count=None):
    with page.expect_response(lambda response: response.request.method == "POST"):
        page.keyboard.press(key)
    if expected_count:
        expect(page.locator("#count")).to_have_text(expected_count)


def test_page_scores_by_keyboard_and_survives_reload_and_kill(page, clips):
    with serve(clips, "--scheme", "pig_emotions") as url:
        page.goto(url)
        page.fill("#name", MARKUP)
        press_key(page, "Enter", "0 of 6")
        page.wait_for_function("() => document.querySelector('#stage video').currentTime > 0")
        for key, count in (("2", 1), ("x", 2), ("4", 3), ("u", 2)):
            press_key(page, key, f"{count} of 6")
        page.keyboard.press("n")
        page.fill("#name", "=pig 7")
        press_key(page, "Enter")
        page.reload()
        expect(page.locator("#actions")).to_contain_text("animal: =pig 7")
        expect(page.locator("#rater")).to_have_text(MARKUP)
        assert page.title() == "mien label" and "secret" not in page.content()
    page.keyboard.press("1")
    expect(page.locator("#error")).to_contain_text("Not saved")
    assert list_values(clips) == ["fear", "cannot score", "=pig 7"]
    assert "'=pig 7" in (clips / "answers.csv").read_text()
    with serve(clips) as url:
        assert "#" not in page.url
        page.goto(f"{url}#{urlencode({'rater': MARKUP})}")
        expect(page.locator("#count")).to_have_text("2 of 6")
        for count in range(3, 7):
            press_key(page, "1", f"{count} of 6")
        for name in ("b", "c"):  # the other two tracks
            expect(page.locator("#panel")).to_contain_text("name its animal")
            page.keyboard.type(f"n{name}")
            press_key(page, "Enter")
        expect(page.locator("#finished")).to_be_visible()


def test_page_takes_one_key_per_slider_with_ten_thousand_clips(page, tmp_path):
    clips = write_clips(tmp_path / "clips", 10_000)
    scheme = {"sliders": {"valence": {"low": MARKUP}, "arousal": {"min": -1, "max": 1}}}
    (tmp_path / "s.yaml").write_text(json.dumps(scheme))
    with serve(clips, "--scheme", tmp_path / "s.yaml") as url:
        page.goto(f"{url}#rater=ann")
        expect(page.locator(".current")).to_contain_text(MARKUP)
        press_key(page, "7")
        expect(page.locator(".current h2")).to_have_text("arousal")
        press_key(page, "3", "1 of 10000")
        page.locator(".current input").click()  # at its center
        expect(page.locator(".current h2")).to_have_text("arousal")
        page.locator(".current button").first.dblclick(delay=100)
        expect(page.locator("#count")).to_have_text("2 of 10000")
    assert list(map(float, list_values(clips))) == pytest.approx([7, -0.5, 5, -1], abs=0.1)


def test_review_rejects_boxes_for_the_reader(page, tmp_path):
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(3)]
    for index in range(3):
        draw_face(index, "fear", size=96).save(tmp_path / f"{index}.png")
    boxes = [
        {"image_id": i, "category_id": 1, "bbox": [9, 9, 50, 50], "score": 1} for i in range(3)
    ]
    dataset = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "head"}]}
    (tmp_path / "annotations.json").write_text(json.dumps(dataset))
    with serve(tmp_path, "--review") as url:
        page.goto(f"{url}#rater=ann")
        page.wait_for_function("() => document.querySelector('.grid img')?.naturalWidth")
        press_key(page, "Enter", "3 of 3")
        press_key(page, "u", "0 of 3")
        page.keyboard.press("2")
        press_key(page, "Enter", "3 of 3")
    answers = list(read_answers(tmp_path / "answers.csv").values())
    assert [answer.value for answer in answers] == ["accepted", "rejected", "accepted"]
    expected = sorted(answer.path.partition("#")[0] for answer in answers[::2])
    assert [sample.id for sample in read_boxes(tmp_path).samples] == expected


def test_requests_need_the_token_and_a_local_host(clips):
    client = create_client(clips)
    for path in ("/", "/wrong/", "/wrong/media/0?rater=a", "/static/page.js", "/tokené/"):
        assert client.get(path).status_code == 403
    assert client.get("/token/", headers={"Host": "pages.test"}).status_code == 400
    assert client.post("/token/undo?rater=a", data="[]").status_code == 415
    assert client.get("/token/static/../server.py").status_code == 404
    assert "default-src 'self'" in client.get("/token/").headers["Content-Security-Policy"]


def test_files_outside_the_directory_are_not_served(clips, tmp_path):
    client = create_client(clips)
    shutil.copy(clips / "secret0.mp4", tmp_path / "private.mp4")
    for path in clips.glob("*.mp4"):
        path.unlink()
        path.symlink_to(tmp_path / "private.mp4")
    assert client.get("/token/media/0?rater=a").status_code == 404
    (clips / "manifest.csv").write_text("path\n../private.mp4\n")
    with pytest.raises(MienError, match="expected a file inside"):
        list_samples(clips)


def test_raters_are_blind_and_have_their_own_order(tmp_path):
    clips = write_clips(tmp_path / "clips", 20)
    client = create_client(clips)
    post(
        client, "answers", "ann", (0, "animal", "pig 7"), *((i, "label", "fear") for i in range(20))
    )
    state, media = post(client, "state", "bob"), client.get("/token/media/0?rater=bob")
    assert not any(word in f"{state.text}{media.headers}" for word in ("secret", "fear", "pig 7"))
    post(client, "answers", "bob", *((index, "label", "calm") for index in range(20)))
    paths = [a.path for a in read_answers(clips / "answers.csv").values() if a.item == "label"]
    assert paths[:20] != paths[20:] and sorted(paths[:20]) == sorted(paths[20:])
    assert post(client, "state", " ANN ").json["done"] == 20


@pytest.mark.parametrize("entry", [(0, "label", "joy"), (6, "label", "fear"), (0, "animal", " ")])
def test_invalid_answer_stores_nothing(clips, entry):
    response = post(create_client(clips), "answers", "ann", (1, "label", "fear"), entry)
    assert response.status_code == 400 and not list_values(clips)


def test_simultaneous_raters_on_two_servers_lose_nothing(tmp_path):
    clips = write_clips(tmp_path / "clips", 30)

    def answer_all(rater):
        client = create_client(clips)
        for index in range(30):
            post(client, "answers", rater, (index, "label", "calm"))

    with ThreadPoolExecutor() as pool:
        list(pool.map(answer_all, ["ann", "bob", "cy"]))
    assert len(list_values(clips)) == 90


def test_truncated_row_is_ignored(tmp_path):
    append_answers(path := tmp_path / "answers.csv", [Answer("ann", "a", "label", "fear", "1")])
    with path.open("a") as file:
        file.write("ann,a,label,ca")
    append_answers(path, [Answer("ann", "b", "label", "calm", "2")])
    assert list_values(tmp_path) == ["fear", "calm"]


def test_answers_survive_a_spreadsheet_that_sorts_rows_and_reorders_columns(clips):
    client, path = create_client(clips), clips / "answers.csv"
    post(client, "answers", "ann", (0, "label", "fear"))
    post(client, "undo")
    post(client, "answers", "ann", (0, "label", "calm"))
    header, *rows = (";".join(line.split(",")[::-1]) for line in path.read_text().splitlines())
    path.write_text("\r\n".join([header, *rows[::-1]]), "utf-8-sig", newline="")
    post(client, "answers", "ann", (1, "label", "happy"))
    assert list_values(clips) == ["calm", "happy"]


def add_answers(directory, *rows):
    answers = (
        Answer(rater, f"secret{i}.mp4", *cells, str(time.time())) for rater, i, *cells in rows
    )
    append_answers(directory / "answers.csv", answers)


def test_manifest_reader_merges_raters_and_names_whole_tracks(clips):
    add_answers(clips, ("ann", 0, "label", "fear"), ("bob", 0, "label", "calm"))
    add_answers(clips, ("ann", 1, "label", "cannot score"), ("ann", 2, "label", "happy"))
    samples = read_manifest(clips, CLIPS).samples
    assert [(s.id, s.group, s.votes) for s in samples] == [
        ("secret0.mp4", "day0", {"fear": 1, "calm": 1}),
        ("secret2.mp4", "day0", {"happy": 1}),
    ]
    add_answers(clips, ("ann", 1, "animal", "Pig A"))
    with pytest.raises(MienError, match=r"the animal in secret2\.mp4 has no name"):
        read_manifest(clips, CLIPS)
    assert len(read_manifest(clips, CLIPS, Layout(columns={"group": "group"})).samples) == 2
    add_answers(clips, ("bob", 3, "animal", "Pig B"))
    assert [sample.group for sample in read_manifest(clips, CLIPS).samples] == ["Pig A", "Pig B"]
    add_answers(clips, ("bob", 0, "animal", "Pig C"))
    assert read_manifest(clips, CLIPS).samples[0].group == "Pig C"
    add_answers(clips, ("bob", 1, "animal", "Pig B"))
    with pytest.raises(MienError, match="'Pig B', but 'Pig A' for another rater"):
        read_manifest(clips, CLIPS)


def test_fit_reads_ordinal_answers_about_images(tmp_path):
    (root := tmp_path / "images").mkdir()
    for index in range(24):
        draw_face(index, "fear").save(root / f"{index}.png")
    client, rng = create_client(root, "grimace"), np.random.default_rng(0)
    for item in ("ears", "cheeks", "eyes"):
        post(client, "answers", "ann", *((i, item, str(rng.integers(2))) for i in range(24)))
    options = "--data.dataset", "manifest", "--data.copies", "identical"
    with pytest.raises(MienError, match=r"--data.targets '\[ears,cheeks,eyes\]'"):
        run_fit(root, tmp_path / "run", *options)
    options += "--data.task", "ordinal", "--data.targets", "[ears,cheeks,eyes]"
    results = read_results(run_fit(root, tmp_path / "run", *options))
    assert list(results["val"]["per_target"]) == ["ears", "cheeks", "eyes"]
    with pytest.raises(MienError, match="not in this scheme"):
        run_mien("label", root, "--scheme", "pig_emotions")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("classes: [a]", "2 to 20 classes"),
        ("classes: {a: b, a: c}", "repeats a key"),
        ("classes: [a, A]", "two spellings"),
        ("classes: [a, b]\nsliders: [c]", "exactly one of"),
        ("items: {ears: [flat]}", "needs `levels`"),
        ("items: {group: [a, b]}", "cannot be a name"),
        ("sliders: {pain: {min: 5, max: 1}}", "min below its max"),
        ("classes: [a, b", "s.yaml: "),
    ],
)
def test_invalid_scheme_is_refused(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(MienError, match=message):
        read_scheme(tmp_path / "s.yaml")

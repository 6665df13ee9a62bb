"""The manual's commands and code work, and its links resolve."""

import re
import runpy
import shlex
import sys
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import pytest
import skimage.data
from helpers import CLI_PATH, read_results, run_mien
from PIL import Image

import mien
from mien.cli.demo import answer_from_spans
from mien.cli.main import COMMANDS
from mien.data import synthetic, synthetic_pigs
from mien.errors import MienError
from mien.io.video_writer import write_video

ROOT = CLI_PATH.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("mien/*/*.md"))]
# These pages' commands run in order. The others need large or licensed data, and stop at it.
TUTORIALS = ("README.md", "predict.md", "recordings.md", "extending.md")
SHORT_RUN = ("--trainer.max_epochs=1", "--trainer.limit_train_batches=2")
SUBSTITUTES = {  # for networks that need a download or many minutes
    "cnn_sift/c2": "demo/cnn",
    "smtcnn/animals": "demo/detector",
    "ma_lstm/animals": "demo/ma_lstm",
}


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def find_commands(page):
    text = "".join(find_code_blocks(page, "sh")).replace("\\\n", " ")
    for name, value in re.findall(r'^(\w+)="(.*)"$', text, re.MULTILINE):
        text = text.replace(f"${name}", value)
    for line in re.findall(r"^(?:mien|python cli.py) (.*)", text, re.MULTILINE):
        yield shlex.split(re.sub(r" \[(--.*?)\]", r" \1", line), comments=True)


@pytest.fixture
def working_directory(tmp_path, monkeypatch, fer, trained_runs):
    """It has every file that the tutorials name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("FER2013_DIR").symlink_to(fer), Path("RUN").symlink_to(trained_runs / "cnn")
    synthetic.write_class_directories(Path("MY_FACES"), range(4), manifest=False)
    (photo := Image.fromarray(skimage.data.astronaut())).save("photo.jpg")
    Path("MY_PHOTOS").mkdir(), photo.save("MY_PHOTOS/a.png")
    write_video(Path("video.mp4"), ((index / 10, photo) for index in range(25)), Fraction(10))
    recordings = synthetic_pigs.write_recordings(Path("recordings"), spans_per_class=1)
    spans = (recordings / "spans.csv").read_text()
    Path("spans.csv").write_text(spans.replace("\nday", "\nrecordings/day"))
    guide = ROOT / "docs/recordings.md"
    Path("subjects.csv").write_text(find_code_blocks(guide, "csv")[0])


@pytest.mark.parametrize("page", [p for p in PAGES if p.name in TUTORIALS], ids=lambda p: p.name)
def test_tutorial_runs(page, working_directory, detector, capsys):
    for block in find_code_blocks(page, "(?:python|yaml)"):
        if match := re.match(r"# (\w+\.(py|yaml))\n", block):
            Path(match[1]).write_text(block)
    for command, *arguments in find_commands(page):
        arguments = [SUBSTITUTES.get(argument, argument) for argument in arguments]
        if command in ("fit", "crossval"):
            arguments += [*SHORT_RUN, "--folds=2"] if command == "crossval" else SHORT_RUN
        if command == "prelabel":  # instead of downloading a model
            arguments = [arguments[0], f"--model={detector}", "--count=12", *arguments[-2:]]
        if command == "label":  # tests/test_label.py drives the page
            if "--scheme" in arguments:
                answer_from_spans(Path(arguments[0]), Path("spans.csv"))
            continue
        if "--detector" in arguments or "--data.detector" in arguments:
            arguments = [str(detector) if token == "detector" else token for token in arguments]
        run_mien(command, *arguments)
        options = dict(pairwise(arguments))
        outputs = [options[name] for name in options.keys() & {"--output", "--run_dir"}]
        assert all(Path(name).exists() for name in outputs)
        assert capsys.readouterr().out or outputs
    if page.name == "predict.md":
        [code] = find_code_blocks(page, "python")
        exec(code, {})
        assert capsys.readouterr().out.startswith("['happiness']\n0.0 1\n0.5 1\n")


def test_python_api_page_runs_and_names_every_export(working_directory, capsys):
    [code] = find_code_blocks(page := ROOT / "docs/python-api.md", "python")
    exec(code, {})
    assert capsys.readouterr().out.startswith(f"{read_results(Path('run'))['val']['accuracy']} [")
    manual = page.read_text() + (ROOT / "docs/extending.md").read_text()
    names = {name for names in mien._EXPORTS.values() for name in names} - {"Face", "Record"}
    assert all(name in manual and getattr(mien, name).__doc__ for name in names)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in TUTORIALS], ids=lambda p: p.name
)
def test_other_commands_stop_only_at_missing_data(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = r"directory \(data.root\)|no such checkpoint|not a finished run|wandb login"
    for command in find_commands(page):
        if command[0] != "cache":
            with pytest.raises(MienError, match=expected):
                run_mien(*["cnn_sift/c2" if token == "C" else token for token in command])


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^#)]*)#?(.*?)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_options_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/generate_options.py"))
    assert script["generate_page"]() == script["OUTPUT_PATH"].read_text()


def test_help_and_the_manual_name_every_command(capsys):
    run_mien("--help")
    output, manual = capsys.readouterr().out, (ROOT / "docs/runs.md").read_text()
    for name in COMMANDS:
        assert re.search(rf"^  {name} +\w.{{20}}", output, re.MULTILINE) and f"`{name}" in manual

"""Isolation from the home directory, the host process, and untrusted imports."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml
from helpers import CLI_PATH, create_fit_arguments, read_curve, run_mien
from PIL import Image

from mien import MienError, Predictor

HOST_PROGRAM = """
import sys
from PIL import Image
from mien import Predictor
limit = Image.MAX_IMAGE_PIXELS
assert Predictor().predict(sys.argv[1])["faces"]
assert Image.MAX_IMAGE_PIXELS == limit, "the decompression-bomb limit changed"
assert sys.float_info.min / float(len(sys.argv)) > 0, "flush-to-zero is on"
"""


def test_predict_and_fit_write_only_the_cache_into_home(faces, tmp_path):
    (home_directory := tmp_path / "home").mkdir()
    # CI's environment variables are excluded too, since they disable some telemetry.
    environment = {"HOME": str(home_directory), "PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1"}
    output_options = ("--annotate", tmp_path / "annotated", "--timeline", tmp_path / "timeline.png")
    augmentation_options = ("--data.dataset", "folder", "--data.transforms", "[Blur]")
    for command in (
        ("predict", faces / "sadness/p0_0.png", *output_options),
        create_fit_arguments(faces, tmp_path / "run", *augmentation_options),
    ):
        subprocess.run([sys.executable, CLI_PATH, *map(str, command)], env=environment, check=True)
    assert [path.name for path in home_directory.iterdir()] == [".cache"]
    assert [path.name for path in home_directory.glob(".cache/*")] == ["mien"]


def test_predictor_does_not_change_its_host_process():
    photo_path = CLI_PATH.parent / "docs/astronaut.jpg"
    subprocess.run([sys.executable, "-c", HOST_PROGRAM, photo_path], check=True)


def test_predictor_respects_the_host_pixel_limit(tmp_path, monkeypatch):
    Image.new("L", (100, 100)).save(tmp_path / "large.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(MienError, match=r"large\.png: .*PIL\.Image\.MAX_IMAGE_PIXELS"):
        Predictor().predict(tmp_path / "large.png")


@pytest.fixture
def copy_run(trained_runs, tmp_path, monkeypatch):
    """Return a function that copies a run with other trainer settings. `custom` is importable."""
    source = "from pytorch_lightning import Callback\nclass Hook(Callback): pass\n"
    (tmp_path / "custom.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def copy_with_settings(trainer_settings):
        run = shutil.copytree(trained_runs / "cnn", tmp_path / "run")
        config = yaml.safe_load((run / "config.yaml").read_text())
        config["trainer"] |= trainer_settings
        (run / "config.yaml").write_text(yaml.safe_dump(config))
        return run

    yield copy_with_settings
    sys.modules.pop("custom", None)


@pytest.mark.parametrize(
    "settings",
    [
        {"callbacks": [{"class_path": "custom.Hook"}]},
        {"callbacks": "custom.Hook"},
        {"callbacks": json.dumps([{"class_path": "custom.Hook"}])},
        {"logger": {"class_path": "custom.Hook"}},
        {"callbacks": {"class_path": "LambdaCallback", "init_args": {"setup": "custom.Hook"}}},
    ],
)
def test_resume_rejects_classes_named_only_in_the_stored_config(copy_run, settings):
    with pytest.raises(MienError, match=r"config\.yaml: .* add --allow_import custom\.Hook$"):
        run_mien("fit", "--resume", copy_run(settings))
    assert "custom" not in sys.modules


@pytest.mark.parametrize(
    ("option", "is_imported"),
    [
        ("--allow_import=custom.Hook", True),
        ("--trainer.callbacks=custom.Hook", True),
        ("--trainer.callbacks+=custom.Hook", True),
        ('--trainer.callbacks+={"class_path": "custom.Hook"}', True),
        ("--trainer.callbacks=[]", False),
    ],
)
def test_resume_imports_classes_named_on_the_command_line(copy_run, option, is_imported):
    run = copy_run({"callbacks": [{"class_path": "custom.Hook"}]})
    run_mien("fit", "--resume", run, "--trainer.max_epochs", 13, option)
    assert len(read_curve(run, "epoch")) == 13 and ("custom" in sys.modules) == is_imported
    assert (run / "config.yaml").read_text().count("custom.Hook") == is_imported

"""Every bundled config trains on CUDA, resumes and predicts. Data and backbones are synthetic."""

from itertools import product

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import (
    read_curve,
    read_predictions,
    read_results,
    run_mien,
    start_command,
    wait_for_exit,
)

from mien import Predictor
from mien.data import synthetic
from mien.data.readers import fer2013
from mien.data.synthetic import draw_face
from mien.serialization.config_file import BUNDLED_CONFIGS, find_config, read_config

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")

CONFIGS = [
    path.relative_to(BUNDLED_CONFIGS).with_suffix("").as_posix()
    for path in sorted(BUNDLED_CONFIGS.glob("*/*.yaml"))
    if not path.stem.startswith(("study", "sweep", "base"))
]
DATASET_WRITERS = {
    "artphoto": synthetic.write_artphoto,
    "ckplus": synthetic.write_ckplus,
    "fer2013": synthetic.write_fer2013,
    "ferplus": synthetic.write_fer2013,
    "fi": synthetic.write_fi,
    "folder": synthetic.write_class_directories,
    "jaffe": synthetic.write_jaffe,
}
SHORT_TRAINING_OPTIONS = (
    "--trainer.max_epochs=1",
    "--trainer.max_steps=-1",
    "--trainer.limit_train_batches=2",
    "--trainer.enable_progress_bar=false",
)


def write_clips(root):
    for emotion, subject, index in product(("fear", "happiness"), range(6), range(4)):
        path = root / emotion / f"p{subject}" / f"{index}.png"
        synthetic.save_image(draw_face(subject, emotion, index, 96), path)


def write_sources(root):
    synthetic.write_fer2013(root / "fer2013", subject_count=30)
    synthetic.write_multipie(root / "multipie")
    synthetic.write_jaffe(root / "jaffe")
    for emotion, subject in product(fer2013.CLASSES, range(10)):
        for source, offset in (("studio", 200), ("web", 300)):
            path = root / source / emotion / f"{subject}-0.png"
            synthetic.save_image(draw_face(offset + subject, emotion, size=64), path)


def create_data_arguments(config, root):
    """Write data in the layout that `config` reads, and return the options that select it."""
    data, arguments = config.get("data", {}), ["--data.root", root]
    if config["datamodule"] == "pig_clips":
        write_clips(root)
        detector = data.get("detector", "none")
        return [*arguments, "--data.group_pattern", r"/(p\d+)", "--data.detector", detector]
    if "sources" in data:
        write_sources(root)
        # Group inference merges the synthetic `web` images into too few groups to split.
        return [*arguments, "--data.folds=null", "--data.copies=near"]
    dataset = data["dataset"].replace("iaps", "artphoto")
    DATASET_WRITERS[dataset](root)
    return [*arguments, "--data.dataset", dataset]


def create_weight_arguments(config, path):
    backbone = config.get("model", {}).get("backbone")
    if config["module"] == "focal":
        backbone = backbone or "resnet50"
    if not backbone:
        return []
    is_alexnet = backbone == "alexnet"
    network = torchvision.models.alexnet() if is_alexnet else timm.create_model(backbone)
    torch.save(network.state_dict(), path)
    return ["--model.weights", path, *["--model.prompts=[]"] * ("prompts" in config["model"])]


@pytest.mark.parametrize("name", CONFIGS)
def test_config_trains_resumes_and_predicts(name, boxed_pigs, tmp_path):
    config, run = read_config(find_config(name)), tmp_path / "run"
    is_detector = config["datamodule"] == "face_boxes"
    arguments = [
        *SHORT_TRAINING_OPTIONS,
        *create_weight_arguments(config, tmp_path / "weights.pth"),
    ]
    if is_detector:
        arguments += ["--data.root", boxed_pigs]
    else:
        arguments += create_data_arguments(config, tmp_path / "data")
    if config["module"] == "smtcnn":
        arguments.append("--trainer.max_epochs=2")  # one epoch each for P-Net and R-Net
    if config["module"] == "elrcn":
        arguments.append("--data.frames=3")  # TV-L1 optical flow runs on one CPU core
    if config.get("init_from", "ferplus") != "ferplus":
        run_mien("fit", "-c", "focal/resnet50", *arguments, "--run_dir", tmp_path / "source")
        arguments += ["--init_from", tmp_path / "source"]
    run_mien("fit", "-c", name, *arguments, "--run_dir", run)
    # MA-LSTM's attention starts in its third epoch.
    run_mien("fit", "--resume", run, "--trainer.max_epochs=3")
    assert read_curve(run, "epoch") == [1, 2, 3]
    assert np.isfinite(read_curve(run, "train_loss")).all()
    assert read_results(run)["precision"] == "bf16-mixed"

    if is_detector:
        assert "faces" in Predictor(detector=run, device="cuda").predict(boxed_pigs / "pen_000.jpg")
        return
    input_path = tmp_path / "data/fear/p0"
    if config["datamodule"] != "pig_clips":
        draw_face(0, "fear").save(input_path := tmp_path / "face.png")
    [record] = Predictor(run, "none").stream(input_path)
    assert sum(record["faces"][0]["probabilities"].values()) == pytest.approx(1, abs=1e-3)
    [gpu_record] = Predictor(run, "none", device="cuda").stream(input_path)
    expected = pytest.approx(record["faces"][0]["probabilities"], abs=1e-2)
    assert gpu_record["faces"][0]["probabilities"] == expected
    gpu_probabilities = read_predictions(run, "val")[1]
    run_mien("validate", "--ckpt_path", run, "--trainer.accelerator=cpu")
    np.testing.assert_allclose(gpu_probabilities, read_predictions(run, "val")[1], atol=2e-3)


@pytest.mark.parametrize("name", ["demo/cnn_sift", "demo/ic_gan", "fast/best", "demo/detector"])
def test_nccl_process_group_trains_and_evaluates(name, fer, boxed_pigs, tmp_path):
    root, run = boxed_pigs if "detector" in name else fer, tmp_path / "run"
    command = ("fit", "-c", name, "--data.root", root, "--run_dir", run, *SHORT_TRAINING_OPTIONS)
    output = wait_for_exit(
        start_command(*command, "--trainer.strategy=ddp", env={"NCCL_DEBUG": "VERSION"})
    )
    assert "NCCL version" in "".join(output) and read_results(run)["val"]["n"] > 0


@pytest.mark.parametrize("name", ["demo/cnn", "demo/ic_gan", "fast/quick"])
def test_fp16_training_stays_finite(name, fer, tmp_path):
    command = ("fit", "-c", name, "--data.root", fer, "--run_dir", tmp_path / "run")
    run_mien(*command, *SHORT_TRAINING_OPTIONS, "--trainer.precision=16-mixed")
    assert np.isfinite(read_curve(tmp_path / "run", "val_loss")).all()
    assert read_results(tmp_path / "run")["precision"] == "16-mixed"

"""Invalid input gives a one-line error that names it, before a run directory is created."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import create_fit_arguments, run_fit, run_mien, start_command, wait_for_exit

from mien.errors import MienError
from mien.serialization.config_file import read_config
from mien.serialization.model import Model
from mien.training.config_parser import ConfigParser

CLASS_DIRECTORY_OPTIONS = ("--data.dataset", "folder")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--data.root", "missing"), "missing: no such file or directory"),
        (("--trainer.max_epoch", 3), "--trainer.max_epoch: .* did you mean --trainer.max_epochs"),
        (("--model.lr", "fast"), "model.lr: expected float, got fast$"),
        (("--model.lr", -1), "model.lr must be above 0"),
        (("--model.dropout", "[0, 2, 0]"), "model.dropout must be"),
        (("--data.dataset", "fer"), "data.dataset must be one of"),
        (("--data.dataset", "jaffe"), "contains no JAFFE images"),
        (("--data.batch_size", 0), "data.batch_size must be"),
        (("--data.size", 4), "data.size must be at least 8"),
        (("--data.warp.scale", 2), "data.warp.scale must be"),
        (("--data.exclude", "glum"), "no class 'glum'"),
        (("--data.group_pattern", "(x)"), "finds no group in '0'"),
        (("--data.group_pattern", "(x"), "group_pattern .* not valid"),
        (("--data.transforms", "[Blurr]"), "no transform 'Blurr'"),
        (("--data.transforms", "[{Blur: {limit: 3}}]"), "data.transforms: .*limit"),
        (("--data.transforms", "[Normalize]"), "Normalize must return uint8"),
        (("--trainer.callbacks.factr", 0.5), "trainer.callbacks: .*'factr'"),
        (("--trainer.callbacks.factor", 5), "factor must be"),
        (("--trainer.accelerator", "abacus"), "abacus"),
        (("--trainer.max_epochs", 0), "trainer.max_epochs must be"),
        (("--trainer.precision", "bf16-true"), "trainer.precision must be"),
        (("--trainer.strategy", "ddp_spawn"), "trainer.strategy must be"),
        (("--trainer.limit_val_batches", 0.1), "limit_val_batches"),
        (("--trainer.accumulate_grad_batches", 0), "accumulate_grad_batches must be"),
        (("--trainer.callbacks", "missing.Callback"), "No module named 'missing'$"),
        (
            ("--data.transforms", "[{OneOf: {transforms: [Blur, Blur, ToFloat]}}]"),
            "ToFloat must return uint8",
        ),
        (("--wandb", "offline", "--wandb_project", "me/faces"), "me/faces"),
        (("--wandb", "on"), "--wandb"),
        (("--wandb_project", "faces"), "needs --wandb"),
        (("--init_from", "missing"), "missing: no such checkpoint"),
        (("--config", "cnn_sift/c9"), "c9: no such config"),
    ],
)
def test_invalid_option_is_rejected(fer, tmp_path, options, message):
    with pytest.raises(MienError, match=message):
        run_fit(fer, tmp_path / "run", *options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: demo/cnn\nmodel:\n  lrr: 1", "user.yaml: .*'lrr'"),
        (
            "base: demo/cnn\nmodel: {lr: 1}\nmodel: {hidden: 1}",
            "user.yaml, line 3: 'model' is set twice",
        ),
        ("model:\n\tlr: 1", "user.yaml, line 2"),
        ("base: user.yaml", "user.yaml: is its own base"),
        ("", "user.yaml: not a config"),
        ("model: {lr: 1}", "user.yaml: (data)?module must be a class path or one of"),
    ],
)
def test_invalid_config_is_rejected(fer, tmp_path, text, message):
    (tmp_path / "user.yaml").write_text(text)
    with pytest.raises(MienError, match=message):
        run_fit(fer, tmp_path / "run", config=tmp_path / "user.yaml")


def test_config_accepts_bom_crlf_and_scientific_notation(tmp_path):
    (tmp_path / "user.yaml").write_bytes(
        "\ufeffbase: cnn_sift/s1\r\nmodel:\r\n  lr: 1e-3\r\n".encode()
    )
    model = ConfigParser(read_config(tmp_path / "user.yaml"), "", []).config.model
    assert (model.lr, model.codebook_size) == (0.001, 256)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: (root / "fear").mkdir(), "fear: this class has no images"),
        (lambda root: (root / "sadness/p3_1.png").write_text("<html>"), "p3_1.png: not an image"),
        (lambda root: os.truncate(root / "sadness/p3_1.png", 0), "p3_1.png: not an image"),
        (lambda root: os.truncate(root / "sadness/p3_1.png", 300), "p3_1.png: cannot read"),
        (
            lambda root: (root / "sadness/p3_1.png").rename(root / "a.png"),
            "a.png: .* no class directory",
        ),
    ],
)
def test_corrupt_class_directories_are_rejected(faces, tmp_path, corrupt, message):
    corrupt(faces)
    with pytest.raises(MienError, match=message):
        run_fit(faces, tmp_path / "run", *CLASS_DIRECTORY_OPTIONS)
    assert not (tmp_path / "run").exists()


def test_commands_do_not_overwrite_an_existing_run(fer, trained_runs):
    existing_run, other_run = trained_runs / "cnn", trained_runs / "cnn_sift"
    contents = {path: path.read_bytes() for path in existing_run.iterdir()}
    for command in (
        create_fit_arguments(fer, existing_run),
        ("test", "--ckpt_path", other_run, "--run_dir", existing_run),
        ("test", "--ckpt_path", existing_run / "last.ckpt"),
        ("ensemble", other_run, "--run_dir", existing_run),
        ("demo", "--run_dir", existing_run),
    ):
        with pytest.raises(MienError, match="--run_dir"):
            run_mien(*command)
    assert {path: path.read_bytes() for path in existing_run.iterdir()} == contents


@pytest.mark.parametrize("option", ["--trainer.limit_test_batches", "--data.size"])
def test_evaluation_rejects_training_options(trained_runs, option):
    with pytest.raises(MienError, match=f"{option} does not apply"):
        run_mien("test", "--ckpt_path", trained_runs / "cnn", option, 96)


def flip_middle_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def update_checkpoint(path, **fields):
    torch.save(torch.load(path) | fields, path)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: os.truncate(path, 5000), "truncated"),
        (lambda path: os.truncate(path, 0), "truncated"),
        (flip_middle_bit, "damaged"),
        (lambda path: torch.save({"state_dict": {}}, path), "not a checkpoint written by mien"),
        (lambda path: update_checkpoint(path, format=99), "newer mien"),
        (lambda path: update_checkpoint(path, model="os.system"), "no network called 'os.system'"),
        (
            lambda path: update_checkpoint(path, classes=["a"]),
            r"state_dict key .* has shape \(7, \d+\), expected \(1, \d+\)",
        ),
    ],
)
def test_corrupt_checkpoint_is_rejected(fer, trained_runs, tmp_path, corrupt, message):
    run = shutil.copytree(trained_runs / "cnn", tmp_path / "run")
    corrupt(run / "best.ckpt")
    corrupt(run / "last.ckpt")
    for command in (
        ("test", "--ckpt_path", run / "best.ckpt"),
        ("fit", "--resume", run),
        create_fit_arguments(fer, tmp_path / "new", "--init_from", run),
        ("ensemble", run, "--run_dir", tmp_path / "new"),
    ):
        with pytest.raises(MienError, match=rf"(best|last)\.ckpt: .*{message}"):
            run_mien(*command)


def test_loading_an_untrusted_run_executes_no_code(trained_runs, tmp_path, monkeypatch):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    run = shutil.copytree(trained_runs / "cnn", tmp_path / "run")
    (tmp_path / "payload.py").write_text(f"import os; os.mkdir({str(tmp_path / 'executed')!r})")
    monkeypatch.syspath_prepend(tmp_path)
    config = (run / "config.yaml").read_text()
    for old, new in (
        ("mien.callbacks.loss_spike.LossSpike", "payload.X"),
        ("transforms: null", "transforms: [{class_path: payload.X}]"),
    ):
        assert old in config
        config = config.replace(old, new)
    (run / "config.yaml").write_text(config)
    update_checkpoint(run / "best.ckpt", hyper_parameters={"_class_path": "payload.X"})
    run_mien("test", "--ckpt_path", run)
    update_checkpoint(run / "best.ckpt", extra=Payload())
    with pytest.raises(MienError, match="never loads"):
        Model.load(run / "best.ckpt")
    assert not (tmp_path / "executed").exists()


def test_cli_error_is_one_line_with_exit_status_1(faces, tmp_path):
    (faces / "sadness/p3_1.png").write_text("not an image")
    processes = {
        "p3_1.png": start_command(
            *create_fit_arguments(
                faces, tmp_path / "a", *CLASS_DIRECTORY_OPTIONS, "--trainer.devices", 2
            )
        ),
        "--modle.lr": start_command(*create_fit_arguments(faces, tmp_path / "b", "--modle.lr", 1)),
        "fitt": start_command("fitt"),
    }
    for expected_text, process in processes.items():
        stdout, stderr = wait_for_exit(process, 1)
        assert not stdout and len(stderr.splitlines()) == 1 and expected_text in stderr


def test_help_does_not_import_torch():
    script = (
        "import sys, cli\n"
        "sys.argv[1:] = ['fit', '--help']\n"
        "try: cli.main()\n"
        "finally: print('torch' in sys.modules)"
    )
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "--resume" in stdout and stdout.endswith("False\n")


def test_class_names_are_not_parsed_as_numbers_or_booleans(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "datamodule: intra_class\n"
        "data: {labels: {no: 010, 08: null}, exclude: [no], batch_size: 010}"
    )
    config = read_config(tmp_path / "a.yaml")
    assert config["data"] == {
        "labels": {"no": "010", "08": None},
        "exclude": ["no"],
        "batch_size": 10,
    }
    arguments = ["--data.exclude", "[010, no]", "--data.root", r"a\b", "--data.detector", "None"]
    data = ConfigParser(config, "", arguments).to_dict()["data"]
    assert (data["exclude"], data["root"][-4:], data["detector"]) == (["010", "no"], "/a/b", "none")
    assert data["labels"] == config["data"]["labels"]

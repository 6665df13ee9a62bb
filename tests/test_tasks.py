"""The tasks with numeric targets, through every command. All data is synthetic."""

import csv
import json

import numpy as np
import openpyxl
import pytest
import torch
import wandb
import yaml
from helpers import (
    assert_same_weights,
    read_csv,
    read_results,
    run_mien,
    start_command,
    wait_for_exit,
)
from PIL import Image
from stored_data import write_pattern_clips, write_patterns
from test_lightning_contract import DATA_OPTIONS, MODULE_OPTIONS, create_trainer

import mien
from mien import MienError, Predictor
from mien.data.synthetic_pigs import Pig, draw_pen
from mien.datamodules import DATAMODULES, ExpressionDataModule
from mien.io.video_writer import write_video
from mien.lightning_modules import MODULES
from mien.models.backbones import create_backbone, create_encoder
from mien.tasks import TASKS

TARGETS = {
    "regression": ["top", "bottom"],
    "ordinal": ["top_level", "bottom_level"],
    "multilabel": ["top_on", "bottom_on"],
    "distribution": ["top_votes", "bottom_votes"],
}
SETTINGS = {"data.dataset": "manifest", "data.size": 48, "data.batch_size": 16, "data.warp": {}}
SETTINGS |= {"data.val_fraction": 0.2, "data.copies": "identical", "trainer.max_epochs": 8}
SETTINGS |= {"model.network": "user_code.TinyNet", "model.lr": 0.01}
SETTINGS |= {"trainer.enable_progress_bar": False, "trainer.precision": "32-true"}
CONFIG = {"module": "classifier", "datamodule": "image_emotion"}


def write_rows(path, rows, **options):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)
    return path


def create_target_cells(top, bottom):
    cells = {}
    for name, value in (("top", top), ("bottom", bottom)):
        cells |= {name: round(100 + 8 * value, 2), f"{name}_level": int(3 * value)}
        cells |= {f"{name}_on": int(value > 0.5), f"{name}_votes": 1 + int(9 * value)}
    return cells


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Images whose targets follow the brightness of their two halves."""
    root, rng, rows = tmp_path_factory.mktemp("halves"), np.random.default_rng(0), []
    for index, values in enumerate(rng.random((120, 2))):
        pixels = np.repeat(200 * values, 16)[:, None] + rng.integers(0, 50, (32, 32))
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"{index:03}.png")
        row = {"path": f"{index:03}.png", "group": f"pig{index // 4}", "Treatment": "AB"[index % 2]}
        row |= {"source": "=1+1"} | create_target_cells(*values)
        if index % 10 == 0:
            row |= {"top": "NA", "top_level": "", "top_on": "n/a"}
        rows.append(row)
    write_rows(root / "manifest.csv", rows)
    return root


def create_overrides(root, task):
    return SETTINGS | {"data.root": root, "data.task": task, "data.targets": TARGETS[task]}


def read_table(path, task=None, targets=None, **options):
    options = {"dataset": "manifest", "task": task, "targets": targets} | options
    return ExpressionDataModule(root=path, **options).uncropped_source.raw_table


@pytest.mark.parametrize("task", TARGETS)
def test_task_trains_reports_exports_and_predicts(task, root, tmp_path, capsys):
    run, definition = tmp_path / "run", TASKS[task]
    mien.train_model(CONFIG, create_overrides(root, task), run, wandb=mien.WandbOptions("offline"))
    wandb.teardown()  # or later tests' processes would share its service
    (run / "wandb.json").unlink()
    run_mien("test", "--ckpt_path", run, "--allow_import", "user_code.TinyNet")
    assert f"baseline ({definition.baseline_name}): " in capsys.readouterr().out
    scores, key = read_results(run)["test"], definition.primary_metric
    sign = 1 if definition.metrics[key].higher_is_better else -1
    assert sign * scores[key] > sign * scores["baseline"][key]
    assert scores["intervals"].keys() == definition.metrics.keys()
    lone = tmp_path / "lone.ckpt"
    lone.write_bytes((run / "best.ckpt").read_bytes())
    data = {"data.root": root, "data.dataset": "manifest", "data.val_fraction": 0.2}
    other = mien.evaluate_checkpoint(lone, data | {"data.copies": "identical"}, tmp_path / "other")
    assert other["test"][key] == pytest.approx(scores[key])

    rows = [row for row in read_csv(run / "predictions.csv") if row["split"] == "test"]
    assert {row["manifest_source"] for row in rows} == {"'=1+1"}
    run_mien("report", run, "--by", "Treatment")
    count = sum(row["treatment"] == "A" for row in rows)
    assert f"(n={count})" in capsys.readouterr().out.partition("test by Treatment:\n  A: ")[2]
    assert "By Treatment" in (run / "report.html").read_text()

    run_mien("export", run, "--output", tmp_path / "model.onnx")
    paths = [root / row["id"] for row in rows]
    for model in (run, tmp_path / "model.onnx"):
        table = Predictor(model).dataframe(*paths)
        columns = [name for name in table if name.startswith(("p_", "predicted_", "low_", "high_"))]
        expected = [[float(row[name]) for name in columns] for row in rows]
        assert len(columns) > 1
        np.testing.assert_allclose(table[columns].astype(float), expected, atol=1e-3)
    [face] = Predictor(run).predict(paths[0])["faces"]
    fields = {"regression": "values intervals", "ordinal": "values probabilities"}
    fields |= {"multilabel": "labels probabilities", "distribution": "label probabilities"}
    assert list(face) == ["box", "score", "track", *fields[task].split()]

    frames = [(index / 10, Image.open(path).convert("RGB")) for index, path in enumerate(paths[:6])]
    write_video(video := tmp_path / "video.mp4", frames, 10)
    for name in ("records.csv", "records.jsonl"):
        options = ["--output", output := tmp_path / name, "--annotate", tmp_path / f"{name}.seen"]
        options += [] if task == "regression" else ["--timeline", tmp_path / f"{name}.png"]
        command = ("predict", paths[0], video, "--model", tmp_path / "model.onnx", *options)
        run_mien(*command)
        content = output.read_bytes()
        output.write_bytes(content[: len(content) // 2])
        run_mien(*command, "--resume")
        assert output.read_bytes() == content
    [record] = Predictor(run).stream(video, whole=True)
    means = Predictor(run).dataframe(video, whole=True)[columns[-1]]
    assert means[0] == pytest.approx(Predictor(run).dataframe(video)[columns[-1]].mean(), abs=1e-4)
    assert len(record["faces"]) == 1


@pytest.mark.parametrize("task", TARGETS)
def test_task_runs_in_a_study_with_folds_and_an_ensemble(task, root, tmp_path, capsys):
    settings = create_overrides(str(root), task) | {"data.folds": 2, "trainer.max_epochs": 2}
    variants = {"slow": {"model.lr": 1e-4}, "fast": {}}
    study = CONFIG | settings | {"variants": variants, "ensembles": {"both": list(variants)}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    run_mien("study", tmp_path / "study.yaml", "--run_dir", tmp_path / "study")
    runs = [tmp_path / "study" / name / "seed_0" for name in (*variants, "both")]
    capsys.readouterr()
    run_mien("compare", *runs, "--json")
    comparison, key = json.loads(capsys.readouterr().out), TASKS[task].primary_metric
    scores = [read_results(run)["test"][key] for run in runs]
    assert comparison["n"] == 120
    assert comparison["comparisons"][0][key]["value"] == pytest.approx(scores[1] - scores[0])
    assert Predictor(runs[1]).predict(root / "000.png")["faces"]
    if task == "regression":
        slow, fast, both = (
            np.array([float(row["predicted_top"]) for row in read_csv(run / "predictions.csv")])
            for run in runs
        )
        np.testing.assert_allclose(both, (slow + fast) / 2, atol=1e-4)


def test_two_devices_train_the_same_regression_model_as_one(root, tmp_path):
    config = CONFIG | create_overrides(str(root), "regression") | {"trainer.max_epochs": 2}
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    options = ("fit", "--config", path, "--trainer.accelerator=cpu", "--run_dir")
    process = start_command(*options, tmp_path / "two", "--trainer.devices=2")
    run_mien(*options, tmp_path / "one")
    wait_for_exit(process)
    assert_same_weights(tmp_path / "one/best.ckpt", tmp_path / "two/best.ckpt", 1e-3)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        (name, list(TARGETS)[index % 3])
        for index, name in enumerate(MODULE_OPTIONS)
        if MODULE_OPTIONS[name][0] != "face_boxes"
    ]
    + [("top_svm", "regression"), ("top_svm", "multilabel"), ("top_svm", "distribution")],
)
def test_every_classifier_takes_numeric_targets(name, task, root, tmp_path):
    data_name, options = MODULE_OPTIONS[name]
    rows = [row | {"path": str(root / row["path"])} for row in read_csv(root / "manifest.csv")[:32]]
    if data_name == "pig_clips":
        write_pattern_clips(tmp_path)
        rows = [row | {"path": f"clip{i}", "group": i // 2} for i, row in enumerate(rows[:16])]
    write_rows(tmp_path / "manifest.csv", rows)
    if name == "focal":
        torch.save(create_encoder("test_resnet").state_dict(), tmp_path / "weights.pt")
        options = options | {"weights": str(tmp_path / "weights.pt")}
    data = DATA_OPTIONS[data_name][1] | {"root": tmp_path, "dataset": "manifest", "batch_size": 8}
    data |= {"task": task, "targets": TARGETS[task], "copies": "identical"}
    module, trainer = MODULES[name](**options, keep="val_accuracy"), create_trainer(max_epochs=1)
    trainer.fit(module, datamodule=DATAMODULES[data_name](**data))
    assert np.isfinite(float(trainer.callback_metrics["val_loss"]))
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    loaded = MODULES[name].load_from_checkpoint(tmp_path / "model.ckpt")
    for item in (module, loaded):
        create_trainer().test(item, datamodule=DATAMODULES[data_name](**data), verbose=False)
    np.testing.assert_array_equal(loaded.predictions.outputs, module.predictions.outputs)


def test_folds_share_a_frozen_backbone_and_adamw_has_two_learning_rates(root, tmp_path):
    torch.save(create_encoder("test_resnet").state_dict(), weights := tmp_path / "weights.pt")
    overrides = create_overrides(root, "regression") | {"model.weights": weights}
    overrides |= {"model.backbone": "test_resnet", "trainer.max_epochs": 1}
    del overrides["model.network"], overrides["model.lr"]
    frozen = overrides | {"model.prompts": [], "data.folds": 3}
    mien.cross_validate("focal/clip", frozen, run := tmp_path / "folds")
    size = sum(path.stat().st_size for path in run.rglob("*.ckpt"))
    assert weights.stat().st_size < size < 2 * weights.stat().st_size
    assert Predictor(run / "fold_1").predict(root / "000.png")["faces"][0]["values"]

    del overrides["data.size"]
    mien.train_model("focal/finetune", overrides | {"model.warmup": 0}, tmp_path / "tuned")
    [state] = torch.load(tmp_path / "tuned/last.ckpt", weights_only=True)["optimizer_states"]
    assert [group["lr"] for group in state["param_groups"]] == [3e-3, 3e-3, 5e-4, 5e-4]
    assert "exp_avg" in state["state"][0]
    assert read_results(tmp_path / "tuned")["backbone"] == "test_resnet"
    assert Predictor(tmp_path / "tuned").metadata.preprocessing.size == 160


def test_spreadsheet_forms_give_the_same_targets(root, tmp_path):
    rows = [row | {"path": str(root / row["path"])} for row in read_csv(root / "manifest.csv")]
    expected = [s.targets for s in read_table(root, "regression", ["top", "bottom"]).samples]
    assert expected[0].keys() == {"bottom"}
    with_commas = [row | {"top": row["top"].replace(".", ",")} for row in rows]
    paths = [write_rows(tmp_path / "commas.csv", with_commas, delimiter=";")]
    workbook = openpyxl.Workbook()
    workbook.active.append(["Scores of March"])
    workbook.active.append([name.upper() for name in rows[0]])
    for row in rows:
        cells = row | {"source": "", "bottom": float(row["bottom"])}
        workbook.active.append(list((cells | {"top": row["top"].replace("NA", "")}).values()))
    workbook.save(tmp_path / "manifest.xlsx")
    for path in (*paths, tmp_path / "manifest.xlsx"):
        samples = read_table(path, "regression", ["top", "bottom"]).samples
        assert [sample.targets for sample in samples] == expected
    workbook.active.cell(3, list(rows[0]).index("top") + 1, "=1+1")
    workbook.save(tmp_path / "formula.xlsx")
    with pytest.raises(MienError, match="formulas have no saved results"):
        read_table(tmp_path / "formula.xlsx", "regression", ["top"])


@pytest.mark.parametrize(
    ("task", "cells", "message"),
    [
        ("regression", ["1", "high"], "line 3: label is 'high', expected a number"),
        ("regression", ["1,234", "2"], "could separate decimals or thousands"),
        ("distribution", ["1.200", "2"], "write 1.2000 or 1200"),
        ("regression", ["inf", "2"], "expected a number"),
        ("regression", ["NA", ""], "no value for the target 'label'"),
        ("ordinal", ["1", "1.5"], "expected an integer level"),
        ("ordinal", ["0", "99"], "write a missing value as NA"),
        ("multilabel", ["1", "2"], "expected 0 or 1"),
        ("distribution", ["1", "-1"], "expected a count of at least 0"),
    ],
)
def test_invalid_target_is_refused(task, cells, message, root, tmp_path):
    rows = [{"path": root / f"00{i}.png", "label": cell} for i, cell in enumerate(cells)]
    with pytest.raises(MienError, match=message):
        read_table(write_rows(tmp_path / "manifest.csv", rows), task, ["label"])


def test_continuous_labels_need_a_task_but_class_ids_do_not(root, tmp_path):
    def write_labels(labels):
        rows = [{"path": root / f"{i:03}.png", "label": label} for i, label in enumerate(labels)]
        return write_rows(tmp_path / "manifest.csv", rows)

    assert read_table(write_labels([0, 1, "2.0"] * 5)).classes == ["0", "1", "2.0"]
    with pytest.raises(MienError, match="look continuous"):
        read_table(write_labels(range(60)))
    with pytest.raises(MienError, match=r"look continuous.*--data.task regression"):
        read_table(path := write_labels([1, "2,5", "NA"]))
    assert [sample.targets for sample in read_table(path, "regression").samples] == [
        {"label": 1},
        {"label": 2.5},
        {},
    ]
    assert len(read_table(path, "classification").classes) == 3


def test_raters_are_merged_and_their_agreement_is_reported(root, tmp_path, capsys):
    rows, rng = [], np.random.default_rng(0)
    for row in read_csv(root / "manifest.csv"):
        for rater in ("r1", "r2", "r3"):
            level = np.clip(int(row["bottom_level"]) + (rng.random() < 0.2), 0, 2)
            cells = {"rater": rater, "level": level, "label": "abc"[level], "treatment": "A"}
            rows.append({"path": root / row["path"], "group": row["group"]} | cells)
    path = write_rows(tmp_path / "manifest.csv", rows)
    levels = np.array([row["level"] for row in rows]).reshape(-1, 3)
    for task, reduce in (("ordinal", np.median), ("regression", np.mean)):
        samples = read_table(path, task, ["level"]).samples
        assert [sample.targets["level"] for sample in samples] == list(reduce(levels, axis=1))
    counts = [dict(zip("abc", np.bincount(row, minlength=3), strict=True)) for row in levels]
    assert [sample.targets for sample in read_table(path, "distribution").samples] == counts

    options = ["--data.dataset=manifest", "--data.root", path, "--data.copies=identical"]
    run_mien("audit", *options, "--data.task=ordinal", "--data.targets=[level]")
    assert "level: 3 raters agree at Krippendorff's alpha 0.8" in capsys.readouterr().out
    for task, target in (("ordinal", "level"), ("classification", "label")):
        overrides = SETTINGS | {"data.root": path, "data.task": task}
        overrides["data.targets"] = ["level"] if task == "ordinal" else None
        agreement = mien.train_model(CONFIG, overrides, tmp_path / task)["val"]["raters"][target]
        assert agreement["alpha"] > 0.5 and agreement["model"]["alpha"] > 0.2
        run_mien("report", tmp_path / task)
        assert "the model agrees with them" in (tmp_path / task / "report.html").read_text()

    with pytest.raises(MienError, match="already on line 2, by r1"):
        read_table(write_rows(path, [rows[0], rows[1], rows[0]]))
    with pytest.raises(MienError, match="in another row"):
        read_table(write_rows(path, [rows[0], rows[1] | {"group": "other"}]))


def test_classification_baseline_is_the_largest_class(fer, trained_runs):
    scores = read_results(trained_runs / "cnn")["val"]
    largest = max(row["n"] for row in scores["per_class"].values())
    assert scores["baseline"]["accuracy"] == pytest.approx(largest / scores["n"])


def test_model_refuses_data_of_another_task(root, trained_runs, tmp_path):
    data = {"data.root": write_patterns(tmp_path), "data.task": "distribution"}
    with pytest.raises(MienError, match=r"data\.task must be classification"):
        mien.evaluate_checkpoint(trained_runs / "cnn", data, tmp_path / "run")


def test_grimace_scale_on_synthetic_pigs_with_hidden_ears(tmp_path):
    rows = []
    for index, (ears, mouth) in enumerate(np.random.default_rng(0).integers(0, 3, (240, 2))):
        pig = Pig(index // 8, 24, 26, 18, ears / 2, mouth / 2)
        draw_pen([pig], index, (48, 48)).save(tmp_path / f"{index}.png")
        cells = {"ears": "NA" if index % 5 == 0 else ears, "mouth": mouth}
        rows.append({"path": f"{index}.png", "animal": pig.subject} | cells)
    overrides = SETTINGS | {"data.root": write_rows(tmp_path / "manifest.csv", rows)}
    overrides |= {"data.task": "ordinal", "data.targets": ["ears", "mouth"]}
    overrides["trainer.max_epochs"] = 20
    scores = mien.train_model(CONFIG, overrides, tmp_path / "run")["val"]
    assert scores["sum"]["n"] == scores["per_target"]["ears"]["n"] < scores["n"]
    assert scores["sum"]["qwk"] > 0.7 and scores["baseline"]["qwk"] == 0
    assert "Confusion matrix of ears" in (tmp_path / "run/report.html").read_text()


def test_hub_repository_gives_its_own_normalization(tmp_path, monkeypatch):
    config = {"mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6)}
    monkeypatch.setattr(
        "timm.models.load_model_config_from_hf", lambda _: (config, "test_resnet", {})
    )
    torch.save(create_encoder("test_resnet").state_dict(), tmp_path / "weights.pt")
    backbone = create_backbone("hf-hub:owner/pigs", tmp_path / "weights.pt")
    assert (backbone.architecture, backbone.mean) == ("test_resnet", [0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    ("task", "labels", "expected"),
    [
        ("regression", ["3", "4,5", "12", "NA"], {"label": 6.5}),
        ("ordinal", ["3", "4", "12", ""], {"label": 4}),
        ("multilabel", ["pain; fear", "pain", "calm", "NA"], {"calm": 0, "fear": 0, "pain": 1}),
        ("distribution", ["pain", "pain", "calm", "NA"], {"calm": 1, "pain": 2}),
    ],
)
def test_raters_labels_become_targets_under_any_path_spelling(
    task, labels, expected, root, tmp_path
):
    paths = [root / "000.png", root / ".." / root.name / "000.png"] * 2
    rows = [{"path": paths[i], "rater": i, "label": label} for i, label in enumerate(labels)]
    [sample] = read_table(write_rows(tmp_path / "manifest.csv", rows), task).samples
    assert sample.targets == expected


def test_incomplete_distribution_of_one_rater_is_ignored(root, tmp_path):
    rows = [{"path": root / "000.png", "rater": "A", "a": 1, "b": 1}]
    rows.append(rows[0] | {"rater": "B", "a": 8, "b": "NA"})
    table = read_table(write_rows(tmp_path / "manifest.csv", rows), "distribution", ["a", "b"])
    assert table.samples[0].targets == {"a": 1, "b": 1}

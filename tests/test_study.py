import json
import shutil

import numpy as np
import pytest
import yaml
from helpers import read_csv, read_predictions, read_results, run_fit, run_mien

from mien.errors import MienError
from mien.experiments.study_file import read_study
from mien.serialization.config_file import BUNDLED_CONFIGS, find_config
from mien.training.config_parser import ConfigParser

STUDY = """
base: demo/cnn
seeds: [0, 10]
trainer: {max_epochs: 2, accelerator: cpu}
variants:
  plain:
  with SIFT: {base: demo/cnn_sift, seed_everything: 1}
sweeps:
  rate: {model.lr: [1e-6, 0.004], trainer.max_epochs: [6]}
ensembles:
  all: [plain, with SIFT, rate]
"""


def run_study(root, directory, text=STUDY, *options):
    (path := directory / "study.yaml").write_text(text)
    run_mien("study", path, "--data.root", root, "--run_dir", directory / "out", *options)
    return directory / "out"


def read_config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.fixture(scope="module")
def finished_study(fer, tmp_path_factory):
    return run_study(fer, tmp_path_factory.mktemp("study"))


def test_variant_matches_the_equivalent_fit(finished_study, fer, tmp_path):
    fit_run = run_fit(fer, tmp_path / "run", "--seed_everything", 11, config="demo/cnn_sift")
    variant_run = finished_study / "with SIFT/seed_10"
    assert (read_predictions(fit_run, "val")[1] == read_predictions(variant_run, "val")[1]).all()


def test_table_averages_seeds_per_model(finished_study):
    rows = [row for row in read_csv(finished_study / "table.csv") if row["split"] == "test"]
    assert [row["model"] for row in rows] == ["plain", "with SIFT", "rate", "all"]
    for row, directories in zip(
        rows, read_results(finished_study)["folders"].values(), strict=True
    ):
        accuracies = [
            read_results(finished_study / directory)["test"]["accuracy"]
            for directory in directories
        ]
        assert len(accuracies) == 2 and float(row["accuracy"]) == pytest.approx(np.mean(accuracies))
        assert f"| {100 * np.mean(accuracies):.1f} (" in (finished_study / "table.md").read_text()


def test_sweep_ranks_on_validation_and_tests_only_the_best_point(finished_study):
    points = {
        path.name: read_results(path / "seed_0") for path in (finished_study / "rate").iterdir()
    }
    assert points["0.004_6"]["val"]["accuracy"] > points["1e-6_6"]["val"]["accuracy"]
    assert [name for name, results in points.items() if "test" in results] == ["0.004_6"]
    assert read_config(finished_study / "all/seed_10")["members"][2] == "../../rate/0.004_6/seed_10"


def test_moved_study_trains_new_variants_and_rejects_changes(finished_study, fer, tmp_path):
    output_directory = shutil.copytree(finished_study, tmp_path / "out")
    before = {path: path.stat().st_mtime_ns for path in output_directory.glob("**/best.ckpt")}
    run_study(fer, tmp_path, STUDY.replace("  plain:", "  plain:\n  wide: {model: {hidden: 80}}"))
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in before.items())
    assert len(list(output_directory.glob("**/best.ckpt"))) == len(before) + 2
    with pytest.raises(MienError, match=r"was run with model\.hidden 64, not 9"):
        run_study(fer, tmp_path, STUDY, "--model.hidden", 9)


def test_ensemble_is_updated_with_the_new_best_sweep_point(fer, tmp_path):
    text = STUDY.replace("[0, 10]", "[0]")
    run_study(fer, tmp_path, text.replace(", 0.004", ""))
    members = read_config(run_study(fer, tmp_path, text) / "all/seed_0")["members"]
    assert members[2].endswith("0.004_6/seed_0")


def test_compare_accepts_model_directories_and_seed_directories(finished_study, capsys):
    def run_compare(*runs):
        run_mien("compare", *runs, "--json")
        return json.loads(capsys.readouterr().out)

    expected = read_results(finished_study)["tables"][0]["comparisons"][0]["accuracy"]["p"]
    directories = finished_study / "plain", finished_study / "with SIFT"
    for runs in (
        directories,
        [run for directory in directories for run in sorted(directory.iterdir())],
    ):
        comparison = run_compare(*runs)
        assert [run["seeds"] for run in comparison["runs"]] == [2, 2]
        assert comparison["comparisons"][0]["accuracy"]["p"] == expected
    assert len(run_compare(*directories[0].iterdir())["runs"]) == 2
    assert run_compare(directories[0], finished_study / "rate")["split"] == "test"
    assert run_compare(*(finished_study / "rate").iterdir())["split"] == "val"
    with pytest.raises(MienError, match="has no test scores"):
        run_compare(*(finished_study / "rate").iterdir(), "--split", "test")


def test_failed_or_excluded_models_are_marked_not_run(fer, tmp_path):
    text = STUDY.replace("[0, 10]", "[0]").replace(
        "  plain:", "  tiny: {data: {size: 4}}\n  plain:"
    )
    with pytest.raises(MienError, match=r"tiny/seed_0 failed: data\.size must be at least 8"):
        run_study(fer, tmp_path, text, "--only", "tiny", "--only", "p*")
    markdown = (tmp_path / "out/table.md").read_text()
    assert "tiny: not run; data.size" in markdown and "all: not run; left out by --only" in markdown
    evaluated_models = [
        row["model"] for row in read_csv(tmp_path / "out/table.csv") if row["accuracy"]
    ]
    assert evaluated_models == ["plain", "plain"]


def test_all_models_of_a_study_use_the_same_folds(faces, tmp_path):
    options = ("--data.dataset", "manifest", "--folds", 2)
    output_directory = run_study(faces, tmp_path, STUDY.replace("[0, 10]", "[0]"), *options)
    runs = [
        output_directory / directories[0]
        for directories in read_results(output_directory)["folders"].values()
    ]
    folds = [[(row["id"], row["fold"]) for row in read_predictions(run, "test")[0]] for run in runs]
    assert (
        len(folds) == 4
        and len(folds[0]) == 90
        and all(assignments == folds[0] for assignments in folds)
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("plain:\n", "plain: {data: {val_size: 20}}\n", "'with SIFT' holds out other samples"),
        ("plain:\n", "plain: {data: {train_size: 50}}\n", "trains on other samples"),
        ("plain:\n", "plain: {model: {rate: 1}}\n", "variant 'plain': .*rate"),
        ("plain:\n", "plain: c1.yaml\n", "'plain' must hold settings"),
        ("plain:\n", "plain:\n  ../up:\n", "cannot name a directory"),
        ("plain:\n", "plain:\n  Rate:\n", "two models are called"),
        ("plain:\n", "plain: {seeds: [1]}\n", "variant 'plain': .*seeds"),
        ("plain:\n", "plain:\n  off:\n", "put it in quotes"),
        ("plain:\n", "plain: {init_from: nope}\n", "no such checkpoint"),
        ("model.lr", "model.rate", "there is no setting model.rate"),
        ("1e-6", "-1", "model.lr must be above 0"),
        ("1e-6", "0.004", "is there twice"),
        ("[6]", "6", "needs a list of values"),
        ("[plain,", "[plane,", "'plane' is not one of"),
        ("[0, 10]", "3", "seeds must be a list"),
        ("seeds:", "contrasts: {x: {plain: 1}}\nseeds:", "sum to 0"),
        ("seeds:", "seed:", "seed"),
    ],
)
def test_invalid_study_is_rejected_before_training(fer, tmp_path, old, new, message):
    with pytest.raises(MienError, match=message):
        run_study(fer, tmp_path, STUDY.replace(old, new))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "path", sorted(BUNDLED_CONFIGS.glob("*/study*.yaml")), ids=lambda path: path.stem
)
def test_bundled_studies_have_distinct_variants(path):
    study = read_study(path)
    configs = [*study.variants.values(), *(sweep.config for sweep in study.sweeps.values())]
    resolved_configs = [
        ConfigParser(config, path, []).to_dict() | {"seed_everything": 0} for config in configs
    ]
    assert len({repr(config) for config in resolved_configs[: len(study.variants)]}) == len(
        study.variants
    )


def test_ckplus_study_keeps_variant_specific_settings():
    variants = read_study(find_config("cnn_sift/study_ckplus")).variants
    data_configs = [config["data"] for config in variants.values()]
    assert {(data["dataset"], data["folds"]) for data in data_configs} == {("ckplus", 10)}
    assert variants["S3"]["model"]["codebook_size"] == 1024
    assert variants["S3"]["data"]["batch_size"] == 32
    assert variants["Subnet3"]["data"]["batch_size"] == 100

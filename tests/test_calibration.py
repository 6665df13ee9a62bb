"""Temperature scaling and the expected calibration error."""

import shutil

import numpy as np
import pytest
from helpers import read_predictions, read_results, read_uncalibrated, run_mien
from scipy.special import softmax

from mien.metrics.calibration import compute_calibration_error
from mien.metrics.predictions import ClassPredictions, ScoredSample
from mien.serialization.model import Model
from mien.tasks import CLASSIFICATION


def fit_temperature(y_true, probabilities):
    samples = [ScoredSample(str(index), "", "abc"[label]) for index, label in enumerate(y_true)]
    predictions = ClassPredictions(list("abc"), samples, np.array(probabilities, np.float32))
    return CLASSIFICATION.fit_postprocessor(predictions)


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_fit_recovers_known_temperature(temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (20_000, 3))
    y_true = rng.multinomial(1, softmax(logits, axis=1)).argmax(axis=1)
    actual = fit_temperature(y_true, softmax(logits * temperature, axis=1))
    assert actual == pytest.approx(temperature, rel=0.03)


def test_prior_bounds_temperature_on_few_correct_samples():
    assert 0.4 < fit_temperature([0] * 5, [[0.8, 0.1, 0.1]] * 5) < 1


def test_calibration_error_matches_worked_example():
    probabilities = np.array([[0.9, 0.05, 0.05]] * 4 + [[0.5, 0.3, 0.2]], np.float32)
    # Four samples with confidence 0.9 and accuracy 0.5; one with confidence 0.5 and accuracy 1
    error = compute_calibration_error(probabilities, np.array([0, 0, 1, 1, 0]))
    assert error == pytest.approx(0.8 * 0.4 + 0.2 * 0.5)


def test_checkpoint_stores_temperature_fitted_on_validation_split(trained_runs, tmp_path):
    run = shutil.copytree(trained_runs / "cnn", tmp_path / "run")
    rows, calibrated = read_predictions(run, "val")
    temperature = read_results(run)["temperature"]
    assert Model.load(run / "best.ckpt").metadata.temperature == temperature != 1
    y_true = [read_results(run)["classes"].index(row["label"]) for row in rows]

    def compute_log_likelihood(probabilities):
        return np.log(probabilities[np.arange(len(y_true)), y_true]).sum()

    uncalibrated = read_uncalibrated(run, "val")
    assert compute_log_likelihood(calibrated) > compute_log_likelihood(uncalibrated)
    for command in (("validate", "--ckpt_path"), ("test", "--ckpt_path"), ("fit", "--resume")):
        run_mien(*command, run)
        np.testing.assert_allclose(read_predictions(run, "val")[1], calibrated, atol=1e-5)
    assert read_results(run)["temperature"] == temperature and "test" in read_results(run)

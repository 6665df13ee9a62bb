"""Every module and DataModule works with a stock Trainer, without mien's commands."""

import numpy as np
import pytest
import torch
from helpers import read_predictions, read_results
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from sklearn.metrics import accuracy_score
from stored_data import write_pattern_boxes, write_pattern_clips, write_patterns

import mien
from mien import MienError
from mien.datamodules import DATAMODULES, ExpressionDataModule
from mien.lightning_modules import MODULES, BaseModule, Classifier, CnnSift, Dense, Fast
from mien.models.backbones import create_encoder

DATA_OPTIONS = {
    "expression": (write_patterns, {"dataset": "fer2013", "size": 32}),
    "image_emotion": (write_patterns, {"dataset": "fer2013", "size": 32}),
    "intra_class": (write_patterns, {"dataset": "fer2013", "size": 64}),
    "pig_clips": (
        write_pattern_clips,
        {"dataset": "manifest", "detector": "none", "size": 32, "grey": True, "frames": 7},
    ),
    "face_boxes": (write_pattern_boxes, {"size": 64, "scene": 64, "scenes": 1, "smallest": 16}),
}
MODULE_OPTIONS = {
    "classifier": ("expression", {"network": "LinearNet"}),
    "cnn_sift": ("expression", {"widths": (2, 2, 2), "hidden": 4, "codebook_size": 4}),
    "fast": ("expression", {"stem": 2, "widths": (2,), "test_view": "mirror", "distil": 0.5}),
    "focal": ("image_emotion", {"backbone": "test_resnet", "standardise": True, "gamma": 1.0}),
    "ic_gan": ("intra_class", {"width": 2, "latent": 4}),
    "ic_gan_encoder": ("intra_class", {"width": 2, "latent": 4}),
    "dbn": ("intra_class", {"widths": (4,), "rbm_epochs": 1}),
    "googlenet": ("intra_class", {}),
    "ma_lstm": ("pig_clips", {"widths": (8, 8, 8, 8), "hidden": 4, "plain_epochs": 1}),
    "top_svm": ("pig_clips", {"descriptor": "hog"}),
    "elrcn": ("pig_clips", {"width": 2, "dense": 4, "hidden": 4}),
    "stc_nlstm": ("pig_clips", {"widths": (2,), "hidden": 4}),
    "smtcnn": ("face_boxes", {"crops": 4}),
    "dense": ("face_boxes", {"width": 8}),
}


@mien.register_network
class LinearNet(torch.nn.Sequential):
    def __init__(self, class_count):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(32 * 32, class_count))


def create_datamodule(name, root, **options):
    write_data, defaults = DATA_OPTIONS[name]
    if not root.exists():
        root.mkdir()
        write_data(root)
    shared = {"root": root, "batch_size": 4, "copies": "identical"}
    return DATAMODULES[name](**shared | defaults | options)


def create_trainer(**options):
    defaults = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(**defaults | quiet | options)


def test_every_module_and_datamodule_is_covered():
    assert MODULE_OPTIONS.keys() == MODULES.keys() and DATA_OPTIONS.keys() == DATAMODULES.keys()


@pytest.mark.parametrize("name", MODULE_OPTIONS)
def test_module_fits_saves_loads_tests_and_predicts(name, tmp_path):
    data_name, options = MODULE_OPTIONS[name]
    if name == "focal":
        torch.save(create_encoder("test_resnet").state_dict(), tmp_path / "weights.pt")
        options = options | {"weights": str(tmp_path / "weights.pt")}
    module = MODULES[name](lr=0.002, **options)
    trainer = create_trainer(max_epochs=2)
    trainer.fit(module, datamodule=create_datamodule(data_name, tmp_path / "data"))
    assert np.isfinite(float(trainer.callback_metrics["val_loss"]))
    trainer.save_checkpoint(tmp_path / "model.ckpt")

    loaded = MODULES[name].load_from_checkpoint(tmp_path / "model.ckpt")
    assert loaded.hparams == module.hparams and loaded.hparams.lr == 0.002
    assert all(loaded.hparams[key] == value for key, value in options.items() if key != "network")
    datamodule = create_datamodule(data_name, tmp_path / "data")
    [metrics] = create_trainer().test(loaded, datamodule=datamodule, verbose=False)
    assert metrics.keys() == {f"test_{key}" for key in module.task.metrics}
    assert create_trainer().test(module, datamodule=datamodule, verbose=False) == [metrics]
    [val_metrics] = create_trainer().validate(loaded, datamodule=datamodule, verbose=False)
    assert val_metrics.keys() == {f"val_{key}" for key in module.task.metrics}

    batches = create_trainer().predict(loaded, datamodule=datamodule)
    samples = datamodule.data.get_samples("test")
    assert sum(map(len, batches)) == len(samples)
    if data_name == "face_boxes":
        assert [boxes.shape[1] for boxes in loaded(torch.zeros(2, 3, 64, 64))] == [5, 5]
        return
    classes, probabilities = loaded.model.metadata.classes, torch.cat(batches)
    y_pred = [classes[index] for index in probabilities.argmax(dim=1)]
    assert metrics["test_accuracy"] == accuracy_score([sample.label for sample in samples], y_pred)
    images = torch.cat([batch.images for batch in datamodule.test_dataloader()])
    views = [images, images.flip(3)] if "test_view" in options else [images]
    expected = torch.stack([loaded.eval()(view).softmax(dim=1) for view in views]).mean(dim=0)
    torch.testing.assert_close(probabilities, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", DATA_OPTIONS)
def test_datamodule_loads_disjoint_splits_without_a_trainer(name, tmp_path):
    datamodule = create_datamodule(name, tmp_path / "data")
    datamodule.prepare_data()
    datamodule.setup("fit")
    assert datamodule.hparams.batch_size == 4
    train_count = sum(len(batch.images) for batch in datamodule.train_dataloader())
    val, test, predict = (
        [
            index
            for batch in getattr(datamodule, f"{stage}_dataloader")()
            for index in batch.indices.tolist()
        ]
        for stage in ("val", "test", "predict")
    )
    assert test == predict and len({*val, *test}) == len(val) + len(test)
    assert train_count + len(val) + len(test) == (16 if name in ("pig_clips", "face_boxes") else 20)


def test_stock_trainer_reproduces_a_runs_validation_results(fer, trained_runs):
    run = trained_runs / "cnn_sift"
    module = CnnSift.load_from_checkpoint(run / "best.ckpt")
    # The model's own image size applies, not the DataModule's.
    datamodule = ExpressionDataModule(size=20, root=fer, dataset="fer2013")
    [metrics] = create_trainer().validate(module, datamodule=datamodule, verbose=False)
    assert metrics["val_accuracy"] == pytest.approx(read_results(run)["val"]["accuracy"])
    np.testing.assert_allclose(
        module.predictions.outputs, read_predictions(run, "val")[1], atol=1e-5
    )
    assert datamodule.source.preprocessing.size == 20

    fresh = CnnSift()
    create_trainer().validate(
        fresh, datamodule=datamodule, ckpt_path=run / "best.ckpt", verbose=False
    )
    np.testing.assert_array_equal(fresh.predictions.outputs, module.predictions.outputs)


@pytest.mark.parametrize("use_loader", [False, True])
def test_stock_trainer_refuses_training_data(use_loader, fer, trained_runs, tmp_path):
    text = (fer / "fer2013.csv").read_text()
    (tmp_path / "fer2013.csv").write_text(text.replace("Training", "PrivateTest", 20))
    datamodule = ExpressionDataModule(root=tmp_path, dataset="fer2013")
    inputs = (
        {"dataloaders": datamodule.test_dataloader()} if use_loader else {"datamodule": datamodule}
    )
    with pytest.raises(MienError, match="was trained on"):
        create_trainer().test(CnnSift.load_from_checkpoint(trained_runs / "cnn"), **inputs)


def test_stock_resume_equals_uninterrupted_training(tmp_path):
    def train(epoch_count, ckpt_path=None):
        torch.manual_seed(0)
        module = Fast(stem=2, widths=(2,))
        checkpoint = ModelCheckpoint(tmp_path / f"epochs{epoch_count}", "last")
        trainer = create_trainer(
            max_epochs=epoch_count, enable_checkpointing=True, callbacks=checkpoint
        )
        trainer.fit(
            module,
            datamodule=create_datamodule("expression", tmp_path / "data"),
            ckpt_path=ckpt_path,
        )
        return module.state_dict()

    train(1)
    torch.testing.assert_close(train(3, tmp_path / "epochs1/last.ckpt"), train(3), rtol=0, atol=0)


def test_fitting_a_loaded_module_on_other_data_remembers_both(fer, trained_runs, tmp_path):
    module = CnnSift.load_from_checkpoint(trained_runs / "cnn")
    old_digests = module.model.training_record.digests
    create_trainer(max_epochs=1).fit(
        module, datamodule=create_datamodule("expression", tmp_path / "data", size=48)
    )
    assert module.model.metadata.classes == ["anger", "disgust"]
    assert module.model.metadata.temperature == 1
    assert set(old_digests) < set(module.model.training_record.digests)


def test_load_from_checkpoint_checks_the_file_and_the_class(trained_runs, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "executed").touch, ()

    torch.save({"format": 5, "hyper_parameters": Payload()}, tmp_path / "hostile.ckpt")
    with pytest.raises(MienError, match="contains pickled Python objects"):
        CnnSift.load_from_checkpoint(tmp_path / "hostile.ckpt", weights_only=False)
    assert not (tmp_path / "executed").exists()
    with pytest.raises(MienError, match="not a checkpoint of Fast"):
        Fast.load_from_checkpoint(trained_runs / "cnn")
    with pytest.raises(MienError, match="task must be detection, not classification"):
        Dense.load_from_checkpoint(trained_runs / "cnn")
    assert BaseModule.load_from_checkpoint(trained_runs / "cnn")(
        torch.zeros(1, 1, 48, 48)
    ).shape == (1, 7)


def test_released_checkpoint_keeps_its_test_view():
    assert Fast.load_from_checkpoint("ferplus").network.test_view == "mirror"


def test_forward_without_a_network_says_how_to_get_one():
    with pytest.raises(MienError, match=r"no network yet.*load_from_checkpoint"):
        CnnSift()(torch.zeros(1, 1, 48, 48))


def test_trainer_that_has_fitted_refuses_the_training_loader(tmp_path):
    module, trainer = Fast(stem=2, widths=(2,)), create_trainer(max_epochs=1)
    datamodule = create_datamodule("expression", tmp_path / "data")
    trainer.fit(module, datamodule=datamodule)
    with pytest.raises(MienError, match="was trained on"):
        trainer.test(module, dataloaders=datamodule.train_dataloader())


def test_evaluation_does_not_waive_the_group_check_for_later_training(tmp_path):
    module = MODULES["stc_nlstm"](widths=(2,), hidden=4)
    module.build(create_datamodule("pig_clips", tmp_path / "data"))
    options = {"columns": {"group": None}, "detect_layout": False}
    datamodule = create_datamodule("pig_clips", tmp_path / "data", **options)
    with pytest.raises(MienError):
        create_trainer().test(module, datamodule=datamodule, verbose=False)
    with pytest.raises(MienError, match="names no people or animals"):
        _ = datamodule.data


class NoKeywordsModule(BaseModule):
    def __init__(self, width=3):
        super().__init__(lr=0.1)

    def create_network(self, class_count, preprocessing):
        return LinearNet(class_count)


class FixedRateModule(BaseModule):
    create_network = NoKeywordsModule.create_network

    def __init__(self, **kwargs):
        super().__init__(lr=0.1, **kwargs)


@pytest.mark.parametrize("module_class", [NoKeywordsModule, FixedRateModule])
def test_subclass_that_fixes_base_arguments_saves_and_loads(module_class, tmp_path):
    trainer = create_trainer(max_epochs=1)
    trainer.fit(module_class(), datamodule=create_datamodule("expression", tmp_path / "data"))
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    assert module_class.load_from_checkpoint(tmp_path / "model.ckpt").lr == 0.1


def test_network_receives_the_argument_that_a_subclass_passes_on(tmp_path):
    class WideModule(Fast):
        def __init__(self, stem=2, **kwargs):
            super().__init__(stem=2 * stem, **kwargs)

    module = WideModule(widths=(2,))
    module.build(create_datamodule("expression", tmp_path / "data"))
    assert module.network.arguments["stem"] == 4


def test_load_from_checkpoint_applies_an_override():
    assert Fast.load_from_checkpoint("ferplus", test_view="plain").network.test_view == "plain"


def test_subclass_that_assigns_model_is_told_about_create_network(tmp_path):
    class AssigningModule(BaseModule):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.model = LinearNet(2)

    datamodule = create_datamodule("expression", tmp_path / "data")
    with pytest.raises(MienError, match="return that network from create_network"):
        create_trainer(max_epochs=1).fit(AssigningModule(), datamodule=datamodule)


def test_mixed_datamodule_refuses_a_reader_that_it_would_ignore():
    class OwnReader(DATAMODULES["intra_class"]):
        def read_samples(self, root):
            raise NotImplementedError

    with pytest.raises(MienError, match="register_dataset"):
        OwnReader()


class GainNet(LinearNet):
    def __init__(self, class_count, gain=3.0):
        super().__init__(class_count)
        self.gain = gain

    def forward(self, images):
        return self.gain * super().forward(images)


def save_untrained(module, directory):
    module.build(create_datamodule("expression", directory / "data"))
    module.model.save(directory / "model.ckpt")
    return directory / "model.ckpt"


def test_checkpoint_stores_the_default_arguments_of_a_users_network(tmp_path, monkeypatch):
    path = save_untrained(Classifier(network=GainNet), tmp_path)
    monkeypatch.setattr(GainNet.__init__, "__defaults__", (10.0,))
    assert Classifier.load_from_checkpoint(path).network.module.gain == 3.0


def test_override_on_load_reaches_the_network_or_raises(tmp_path):
    class GainModule(BaseModule):
        def __init__(self, gain=3.0, **kwargs):
            super().__init__(**kwargs)
            self.gain = gain

        def create_network(self, class_count, preprocessing):
            return GainNet(class_count, self.gain)

    path = save_untrained(GainModule(), tmp_path)
    assert GainModule.load_from_checkpoint(path, gain=9.0).network.module.gain == 9.0
    with pytest.raises(MienError, match="has shape"):
        Fast.load_from_checkpoint("ferplus", stem=4)


def test_network_with_state_outside_its_state_dict_is_refused(tmp_path):
    def create_random_net(class_count):
        return GainNet(class_count, torch.randn(class_count))

    with pytest.raises(MienError, match="other outputs once saved and loaded"):
        save_untrained(Classifier(network=create_random_net), tmp_path)


def test_network_with_a_lazy_layer_loads(tmp_path):
    def create_lazy_net(class_count):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(class_count))

    module, images = Classifier(network=create_lazy_net), torch.rand(1, 1, 32, 32)
    loaded = Classifier.load_from_checkpoint(save_untrained(module, tmp_path))
    torch.testing.assert_close(loaded(images), module(images))

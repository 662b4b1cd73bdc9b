"""Scoring and fine-tuning of imported weights."""

import json

import jax
import numpy as np
import pytest

from jaxrobust import InputError, load_model
from jaxrobust.data import Dataset, Preprocessing, load_dataset
from jaxrobust.data.class_names import load_imagenet_ids
from jaxrobust.experiments import training
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.evaluating import evaluate
from jaxrobust.models import Architecture, Model
from jaxrobust.training import fine_tuning
from tests.helpers import make_small_config, write_image_directory, write_weights
from tests.unit.models.checkpoint_files import make_state_dict, write_checkpoint
from tests.unit.models.helpers import CIFAR_NORMALISATION, write_timm_model

IMAGENET_IDS = load_imagenet_ids()


@pytest.fixture
def mnist_config(tmp_path, rng):
    """Scores TSS's MNIST network, with random weights, on two classes that differ in brightness."""
    labels = np.arange(32) % 2
    images = rng.random((32, 28, 28, 1)) * 0.4 + 0.6 * labels[:, None, None, None]
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    config = make_small_config(tmp_path / "data.npz", defense="none", threat__rotation=0)
    config.model.run = str(write_weights(tmp_path / "weights.safetensors", "mnist", "1."))
    config.weights.update(mean=0.5, std=0.5)
    return config


def test_evaluate_rejects_model_mean_that_differs_from_weights(mnist_config, tmp_path):
    mnist_config.model.mean = 0.1
    mnist_config.weights.update(mean="", std="")
    with pytest.raises(InputError, match=r"model\.mean.*weights\.mean"):
        evaluate(mnist_config, tmp_path / "run")


def test_evaluate_predicts_labels_of_imported_model(mnist_config, tmp_path):
    mnist_config.model.mean = 0.1  # weights.mean takes precedence.
    images = load_dataset(mnist_config.data.test).images[:6]
    expected = load_model(mnist_config.model.run, mean=0.5, std=0.5)(images).argmax(1).tolist()
    rows = evaluate(mnist_config, tmp_path / "run")
    assert [row["label"]["mean"][0][0] for row in rows] == expected


def test_evaluate_rejects_resume_in_another_dtype(mnist_config, tmp_path):
    evaluate(mnist_config, tmp_path / "run")
    mnist_config.model.dtype = "bfloat16"
    with pytest.raises(InputError, match="dtype was None and is now bfloat16"):
        evaluate(mnist_config, tmp_path / "run")


def test_evaluate_requires_weights_key_only_for_new_run(mnist_config, tmp_path):
    plain = make_state_dict("mnist")
    path = write_checkpoint(tmp_path / "checkpoint.pt", {"state_dict": plain})
    mnist_config.model.run = str(path)
    expected = evaluate(mnist_config, tmp_path / "run")
    write_checkpoint(path, {"state_dict": plain, "ema": make_state_dict("mnist", scale=0.5)})
    assert evaluate(mnist_config, tmp_path / "run") == expected
    with pytest.raises(InputError, match="'state_dict', 'ema'"):
        evaluate(mnist_config, tmp_path / "new")
    mnist_config.weights.key = "ema"
    with pytest.raises(InputError, match="checkpoint was"):
        evaluate(mnist_config, tmp_path / "run")


def test_train_fine_tunes_in_bfloat16_and_stores_float32(mnist_config, tmp_path):
    mnist_config.train.update(start=mnist_config.model.run, epochs=3, copies=1, batch_size=8)
    mnist_config.model.update(run="", name="", dtype="bfloat16")
    model = training.train(mnist_config, tmp_path / "run")
    data = load_dataset(mnist_config.data.test)
    np.testing.assert_array_equal(model(data.images).argmax(1), data.labels)
    stored_weights = jax.tree.leaves(load_model(tmp_path / "run"))
    assert {array.dtype.name for array in stored_weights} == {"float32"}


@pytest.mark.parametrize(
    ("model_names", "data_names", "class_count", "expected_names", "keeps_head"),
    [
        (IMAGENET_IDS, IMAGENET_IDS[5:8], 0, IMAGENET_IDS, True),
        (IMAGENET_IDS, IMAGENET_IDS[5:8], 3, IMAGENET_IDS[5:8], False),
        (("cat", "dog"), ("bus", "car"), 0, ("bus", "car"), False),
        (None, ("cat", "dog"), 0, ("cat", "dog"), True),
        (None, ("10", "8", "9"), 0, ("8", "9", "10"), False),
    ],
    ids=["subset", "explicit_class_count", "other_names", "no_names", "numbers"],
)
def test_fine_tuning_resets_head_only_if_classes_differ(
    model_names, data_names, class_count, expected_names, keeps_head
):
    initial_class_count = len(model_names) if model_names else 2
    initial = Architecture("mnist", initial_class_count, (8, 8, 1), class_names=model_names)
    ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, "f4"), initial.get_variable_shapes())
    initial_model = Model(initial, ones)
    data = Dataset(np.zeros((1, 8, 8, 1)), np.zeros(1), np.zeros(1), class_names=data_names)
    config = parse_config(make_small_config("", model__name="", model__classes=class_count))
    architecture = training.make_architecture(config, data, initial_model)
    params = fine_tuning.adapt_variables(initial_model, architecture)["params"]
    assert architecture.class_names == expected_names
    assert params["Dense_1"]["kernel"].all()
    np.testing.assert_array_equal(params["Dense_2"]["bias"], [keeps_head] * len(expected_names))


def test_evaluate_uses_label_names_and_preprocessing_of_timm_config(tmp_path, rng):
    images = np.uint8(rng.integers(256, size=(3, 12, 16, 3)))
    root = write_image_directory(tmp_path / "data", images, "abc")
    path = write_timm_model(tmp_path / "model", label_names=list("jihgfedcba"))
    config = make_small_config(root, defense="none", data__size=8, model__run=str(path))

    def check_run(name, preprocessing):
        assert [row["true_label"] for row in evaluate(config, tmp_path / name)] == [9, 8, 7]
        data = load_dataset(root, size=8, preprocessing=preprocessing)
        expected = data.remap_labels(np.array([9, 8, 7])).compute_fingerprint()
        record = json.loads((tmp_path / name / "evaluate.json").read_text())
        assert record["settings"]["data"]["contents"] == expected

    check_run("timm", Preprocessing(1.0, "bicubic"))
    config.data.update(crop_fraction=0.875, interpolation="bilinear")
    check_run("default", Preprocessing())
    with pytest.raises(InputError, match=r"data\.contents was"):
        evaluate(config, tmp_path / "timm")
    config.data.update(crop_fraction=0.0, interpolation="")
    check_run("default", Preprocessing())  # A run that has rows keeps its preprocessing.


def test_evaluate_resumes_run_that_recorded_usual_normalisation(tmp_path):
    np.savez(tmp_path / "data.npz", images=np.zeros((2, 8, 8, 3), "u1"), labels=[0, 1])
    path = write_weights(tmp_path / "weights.safetensors", "resnet20", "1.")
    config = make_small_config(tmp_path / "data.npz", defense="none", model__run=str(path))
    config.weights.update(CIFAR_NORMALISATION)
    expected = evaluate(config, tmp_path / "run")
    config.weights.update(mean="", std="")
    assert evaluate(config, tmp_path / "run") == expected
    with pytest.raises(InputError, match="no normalisation metadata"):
        evaluate(config, tmp_path / "new")

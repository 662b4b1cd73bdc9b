"""Training from a config, end to end."""

import itertools
from unittest import mock

import jax
import numpy as np
import pytest
from scipy import stats

from jaxrobust import InputError, Smoothing, load_model, predict
from jaxrobust.data import load_dataset
from jaxrobust.data.pipeline import Batch, iterate_training_batches
from jaxrobust.experiments import training
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.training import make_augmentation, train
from jaxrobust.training import loop
from tests.helpers import make_small_config


def sample_copies(config, images, key):
    augmentation = make_augmentation(parse_config(config), images.shape[1:])
    batch = Batch(images, *np.arange(3 * len(images)).reshape(3, -1))
    return np.asarray(jax.jit(augmentation)(key, batch))


@pytest.mark.numerical
def test_train_blur_replaces_blur_of_smoothing(small_data, key):
    config = make_small_config(small_data, threat__rotation=0, train__blur="uniform:9")
    config.smoothing.update(pixel=0.0, disc=False, blur=1)
    cosine = np.cos(np.linspace(0, np.pi, 9, dtype="f4"))[None, :, None].repeat(9, 0)
    amplitudes = sample_copies(config, np.repeat(cosine[None], 200, 0), key)[:, 0, 0, 0, 0]
    variances = -2 * np.log(amplitudes) / (np.pi / 8) ** 2
    assert stats.kstest(variances, stats.uniform(0, 9).cdf).pvalue > 0.001


@pytest.mark.numerical
def test_augmix_changes_all_copies_but_first(small_data, key):
    config = make_small_config(small_data, defense="none", threat__rotation=0)
    config.train.update(augmix=12.0, copies=3)
    images = load_dataset(small_data).images[:4] / np.float32(255)
    copies = sample_copies(config, images, key)
    np.testing.assert_array_equal(copies[:, 0], images)
    assert (abs(copies[:, 1] - copies[:, 2]).max((1, 2, 3)) > 1e-3).all()
    assert 0 <= copies.min() <= copies.max() <= 1 + 1e-6


def test_trained_model_classifies_training_data(small_data, tmp_path, key):
    model = train(make_small_config(small_data), tmp_path)
    data = load_dataset(small_data)
    smoothing = Smoothing(pixel=0.12, disc=True)
    result = predict(model, data.images, key=key, defense=smoothing, samples=20)
    assert (result.label == data.labels).mean() > 0.9


def test_interrupted_run_resumes_to_identical_weights(small_data, tmp_path, monkeypatch):
    """With a ResNet, so that batch statistics are restored too."""
    config = make_small_config(
        small_data, model__name="resnet7_slim", train__epochs=2, train__checkpoint_seconds=0.0
    )
    train(config, tmp_path / "uninterrupted")
    expected = load_model(tmp_path / "uninterrupted", fold=False)
    assert abs(expected.variables["batch_stats"]["ConvNorm_0"]["BatchNorm_0"]["mean"]).max() > 0
    start_steps = []

    def interrupt_after_four_batches(data, batch_size, seed, start_step, **_):
        start_steps.append(start_step)
        yield from itertools.islice(iterate_training_batches(data, batch_size, seed, start_step), 4)
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "iterate_training_batches", interrupt_after_four_batches)
    with pytest.raises(KeyboardInterrupt):
        train(config, tmp_path / "interrupted")
    with pytest.raises(InputError, match="not finished"):
        load_model(tmp_path / "interrupted")
    train(config, tmp_path / "interrupted")
    assert start_steps == [0, 4]
    actual = load_model(tmp_path / "interrupted", fold=False)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_diverged_run_stores_no_model(small_data, tmp_path):
    config = make_small_config(small_data, train__optimizer="sgd", train__learning_rate=1e12)
    config.defense = "none"
    config.threat.rotation = 0
    with pytest.raises(InputError, match="diverged"):
        train(config, tmp_path)
    with pytest.raises(InputError, match="not finished"):
        load_model(tmp_path)


def test_train_warns_before_first_step_if_certify_rejects_config(small_data, tmp_path, monkeypatch):
    config = make_small_config(small_data)
    config.threat.update(brightness=0.1, clip=False)
    monkeypatch.setattr(training, "run_training", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.warns(match="certify will.*brightness noise"), pytest.raises(KeyboardInterrupt):
        train(config, tmp_path)

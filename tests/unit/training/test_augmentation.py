import itertools

import jax
import numpy as np
import pytest
from scipy import stats

from jaxrobust import Smoothing, Threat, saturating_brightness
from jaxrobust.data import Dataset
from jaxrobust.data.pipeline import Batch, iterate_training_batches
from jaxrobust.training.augmentation import Augmentation

pytestmark = pytest.mark.numerical

DOT_IMAGE = np.zeros((21, 21, 1), np.float32)
DOT_IMAGE[9:12, 15:18] = 1  # 6 px to the right of the centre.


def make_augmentation(threat=None, defense=None, **options):
    defaults = {"margin": 1.0, "min_rotation": 0, "min_scaling": 0, "shift": 0, "flip": False}
    options = defaults | {"copies": 1, "augmix": False} | options
    return Augmentation.from_threat(threat or Threat(), defense, **options)


def sample_copies(augmentation, key, image=DOT_IMAGE):
    batch = Batch(np.repeat(image[None], 300, 0), *np.arange(900).reshape(3, -1))
    return np.asarray(jax.jit(augmentation)(key, batch))


def sample_dot_positions(augmentation, key):
    """Returns each copy's centroid as x + iy, in pixels from the centre."""
    weights = sample_copies(augmentation, key).reshape(300, -1)
    rows, columns = np.indices((21, 21)).reshape(2, -1) - 10
    return weights @ (columns - 1j * rows) / weights.sum(1)


def test_from_threat_widens_ranges_by_margin_and_minimum():
    threat = Threat(rotation=(-2, 10), scaling=0.6)
    augmentation = make_augmentation(threat, margin=2.0, min_rotation=5)
    assert augmentation.rotation == (-5, 20)
    assert augmentation.scaling == (-0.99, 1.2)


def test_rotation_is_uniform_in_range(key):
    positions = sample_dot_positions(make_augmentation(Threat(rotation=(-20, 40))), key)
    assert stats.kstest(np.angle(positions, deg=True), stats.uniform(-20, 60).cdf).pvalue > 0.001


def test_scaling_spans_range(key):
    factors = sample_dot_positions(make_augmentation(Threat(scaling=0.3)), key).real / 6
    assert (factors.min(), factors.max()) == pytest.approx((0.7, 1.3), abs=0.04)


def test_shift_and_flip_produce_all_positions(key):
    positions = sample_dot_positions(make_augmentation(shift=1, flip=True), key)
    expected = {complex(x, y) for x in (-7, -6, -5, 5, 6, 7) for y in (-1, 0, 1)}
    assert set(positions.round()) == expected


def test_translation_spans_range_without_defense(key):
    positions = sample_dot_positions(make_augmentation(Threat(translation=2)), key)
    assert set(positions.real.round()) == {4, 5, 6, 7, 8}


def test_saturating_brightness_is_uniform_and_clipped(key):
    copies = sample_copies(make_augmentation(Threat(path=saturating_brightness((0, 0.3)))), key)
    assert (copies[:, 0, 10, 16] == 1).all()
    assert stats.kstest(copies[:, 0, 0, 0, 0], stats.uniform(0, 0.3).cdf).pvalue > 0.001


def test_noise_is_distinct_across_copies_and_epochs_and_equal_after_resume(key):
    data = Dataset(np.zeros((10, 4, 4, 1), np.uint8), np.zeros(10, int), np.arange(10))
    augment = jax.jit(make_augmentation(defense=Smoothing(pixel=1), copies=2))
    batches = list(itertools.islice(iterate_training_batches(data, 4, seed=0), 5))
    ids_by_epoch = np.concatenate([batch.ids for batch in batches]).reshape(2, 10)
    assert (np.sort(ids_by_epoch) == np.arange(10)).all()
    assert (ids_by_epoch[0] != ids_by_epoch[1]).any()
    copies = np.stack([augment(key, batch) for batch in batches])
    assert len(np.unique(copies.reshape(-1, 16), axis=0)) == 40
    resumed_batch = next(iterate_training_batches(data, 4, seed=0, start_step=2))
    np.testing.assert_array_equal(augment(key, resumed_batch), copies[2])

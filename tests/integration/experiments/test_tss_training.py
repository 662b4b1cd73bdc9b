"""The trainers of TSS's configs."""

import jax
import numpy as np

from jaxrobust.configs import get_config, list_config_names
from jaxrobust.configs.tss import PUBLISHED
from jaxrobust.data import Dataset, load_dataset
from jaxrobust.data.pipeline import iterate_training_batches
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.training import make_augmentation, make_classifier_trainer
from tests.unit.experiments.helpers import IMAGE_SHAPES, make_brightness_config


def test_make_classifier_trainer_accepts_every_tss_config():
    for name in list_config_names():
        config = parse_config(get_config(name))
        if config.published in PUBLISHED:
            images = np.zeros((2, *IMAGE_SHAPES[name.split("_")[0]]), np.uint8)
            make_classifier_trainer(config, Dataset(images, np.arange(2), np.arange(2)))


def test_augmix_config_keeps_first_copy_clean(small_data, key):
    data = load_dataset(small_data)
    config = make_brightness_config(small_data, defense="none", train__augmix=12.0, train__copies=3)
    augmentation = make_augmentation(parse_config(config), data.image_shape)
    batch = next(iterate_training_batches(data, 4, 0))
    copies = np.asarray(jax.jit(augmentation)(key, batch))
    np.testing.assert_array_equal(copies[:, 0], batch.images)
    assert (abs(copies[:, 1] - copies[:, 2]).max((1, 2, 3)) > 1e-3).all()
    assert 0 <= copies.min() <= copies.max() <= 1 + 1e-6

r"""Trains a surrogate network for each transform of the barrage, for BaRT's BPDA attack.

    jaxrobust train --config=surrogates --workdir=runs/surrogates \
        --config.data.train=cifar10_train.npz

Expected result: a table of each surrogate's error on held-out images, which should be no larger
than the identity's. docs/measurements.md has it after 500 steps. The 100 epochs have not been run.
"""

from ml_collections import ConfigDict

from jaxrobust.configs.base import make_base_config


def get_config() -> ConfigDict:
    config = make_base_config()
    config.data.holdout = 1000
    config.surrogate.transforms = "all"
    config.train.update(epochs=100, learning_rate=0.01, weight_decay=0.0)
    return config

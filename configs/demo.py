"""Trains on 4,500 embedded digits, certifies 50 others against rotation by ±50°, and attacks them.

    jaxrobust demo

Expected result: about 45 of the 50 digits are certified, in about three minutes on two cores.
"""

from ml_collections import ConfigDict

from jaxrobust.configs.base import make_base_config


def get_config() -> ConfigDict:
    config = make_base_config()
    config.data.update(train="digits:train", test="digits:test", limit=50)
    config.threat.rotation = 50
    config.smoothing.disc = True
    config.train.update(epochs=8, learning_rate=2e-3)
    config.attack.update(steps=20, eot_samples=5, samples=100, repeats=1)
    return config

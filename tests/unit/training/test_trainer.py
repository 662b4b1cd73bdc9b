import jax
import numpy as np
import pytest

from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.datasets import load_training_data
from jaxrobust.experiments.training import make_classifier_trainer
from tests.helpers import make_small_config


def test_sgd_learning_rate_decays_tenfold_every_30_epochs(small_data):
    config = make_small_config(small_data, train__optimizer="sgd", train__epochs=90)
    config.train.update(learning_rate=0.1, weight_decay=0.01, batch_size=48)
    config = parse_config(config)
    optimizer = make_classifier_trainer(config, load_training_data(config)).make_optimizer()
    compute_update = jax.jit(optimizer.update)
    weight = np.float32(2)
    velocity = 0
    state = optimizer.init(weight)
    for step in range(65):
        update, state = compute_update(np.float32(1), state, weight)
        velocity = 0.9 * velocity + 1 + 0.01 * 2
        assert update == pytest.approx(-(0.1 ** (1 + step // 30)) * velocity, 1e-4)

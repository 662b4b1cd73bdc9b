"""Models that are not a fixed function of one image are rejected."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from jaxrobust import InputError, predict
from jaxrobust.models import Architecture
from jaxrobust.runtime.backend import use_profile
from jaxrobust.sampling.model_checks import choose_logit_tolerance
from tests.reference.random_models import make_random_model
from tests.unit.sampling.helpers import BLANK, flatten_images


@pytest.mark.parametrize(
    ("profile", "dtype", "precision", "expected"),
    [
        ("cpu", "float32", None, 0.003),
        ("cpu", "bfloat16", None, 0.03),
        ("gpu", "float32", None, 0.01),
        ("gpu", "float32", "highest", 0.003),
        ("tpu", "float32", None, 0.03),
    ],
)
def test_logit_tolerance_depends_on_narrowest_format(profile, dtype, precision, expected):
    @jax.jit
    def compute_logits(x):
        return jnp.dot(x.astype(dtype), jnp.eye(2, dtype=dtype), precision=precision).astype("f4")

    with use_profile(profile):
        jaxpr = jax.make_jaxpr(compute_logits)(np.ones((2, 2), "f4"))
        assert choose_logit_tolerance(jaxpr) == expected


def classify_with_row_dependent_error(images, dtype):
    rounding = 1 + 2**-7 * (jnp.arange(len(images)) % 2)[:, None]
    return flatten_images(images).astype(dtype).astype("f4") * rounding


def test_independence_check_allows_rounding_error_of_bfloat16_network(key):
    predict(
        lambda x: classify_with_row_dependent_error(x, "bfloat16"), BLANK, key=key, chunk_size=4
    )


def test_independence_check_rejects_same_error_in_float32_network(key):
    with use_profile("cpu"), pytest.raises(InputError, match="rest of the batch"):
        predict(lambda x: classify_with_row_dependent_error(x, "f4"), BLANK, key=key, chunk_size=4)


@pytest.mark.parametrize("chunk_size", [1, 2, 64])
def test_independence_check_rejects_scaling_by_batch_maximum(chunk_size, key):
    with pytest.raises(InputError, match="depend on the rest of the batch"):
        predict(lambda x: flatten_images(x / x.max()), BLANK, key=key, chunk_size=chunk_size)


def test_independence_check_rejects_bfloat16_network_in_training_mode(key):
    architecture = Architecture("resnet7_slim", 10, (8, 8, 1), dtype="bfloat16")
    variables = make_random_model(architecture).variables

    def classify_images(images):
        return architecture.apply(variables, images, train=True)[0]

    with pytest.raises(InputError, match="training mode"):
        predict(classify_images, np.zeros((1, 8, 8, 1)), key=key, chunk_size=16)


class StatefulNetwork(nn.Module):
    @nn.compact
    def __call__(self, images, dropout=False, statistics=False):
        x = flatten_images(nn.BatchNorm(use_running_average=not statistics)(images))
        return nn.Dense(4)(nn.Dropout(0.1, deterministic=not dropout)(x))


@pytest.fixture(scope="module")
def apply_network():
    network = StatefulNetwork()
    return Partial(network.apply, jax.jit(network.init)(jax.random.key(0), BLANK))


def apply_with_dropout(apply_network, images):
    return apply_network(images, dropout=True, rngs={"dropout": jax.random.key(0)})


# Each takes the network's apply function, a NumPy generator and the images.
TRAINING_MODE_MODELS = {
    "dropout_without_key": lambda f, _, x: f(x, dropout=True),
    "dropout": lambda f, _, x: apply_with_dropout(f, x),
    "dropout_with_masked_logit": lambda f, _, x: apply_with_dropout(f, x).at[:, 0].set(-1e9),
    "immutable_statistics": lambda f, _, x: f(x, statistics=True),
    "batch_statistics": lambda f, _, x: f(x, statistics=True, mutable=["batch_stats"])[0],
    "centered_logits": lambda f, _, x: f(x) - f(x).mean(0),
    "host_noise": lambda f, rng, x: f(x) + rng.normal(size=4),
    "host_noise_in_loop": lambda f, rng, x: jax.lax.map(lambda row: row * rng.normal(), f(x)),
    "host_seed": lambda f, rng, x: f(x) + jax.random.normal(jax.random.key(rng.integers(999)), 4),
}


@pytest.mark.parametrize("name", TRAINING_MODE_MODELS)
def test_predict_rejects_model_in_training_mode(name, apply_network, key, rng):
    with pytest.raises(InputError, match="training mode"):
        predict(lambda x: TRAINING_MODE_MODELS[name](apply_network, rng, x), BLANK, key=key)


def test_predict_rejects_pytree_model_with_host_noise(apply_network, key, rng):
    model = Partial(lambda f, x: f(x) + rng.normal(size=4), apply_network)
    with pytest.raises(InputError, match="not deterministic"):
        predict(model, BLANK, key=key)


def test_predict_accepts_stateful_network_in_inference_mode(apply_network, key):
    assert predict(apply_network, BLANK, key=key).label.shape == (1,)

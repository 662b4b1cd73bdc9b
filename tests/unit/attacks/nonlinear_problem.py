"""A small nonlinear classifier with a random defense, and oracles for its gradients."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxrobust import Threat
from jaxrobust.attacks import AttackStream, EoT, Loss, Medoid, Task, Victim
from jaxrobust.sampling.gradient import SampleChunk

_RNG = np.random.default_rng(0)
WEIGHTS = _RNG.normal(size=(8, 5)).astype(np.float32)
IMAGES = _RNG.uniform(0.3, 0.7, (3, 2, 4, 1)).astype(np.float32)
LABELS = np.array([0, 3, 4])
LINF = Threat(linf=0.1)
_STEP = 2
_SAMPLE_COUNT = 7


def compute_logits(images):
    return 3 * jnp.sin(3 * images.reshape(len(images), -1)) @ WEIGHTS


@jax.vmap
def scale_pixels_randomly(key, image):
    return image * jax.random.uniform(key, image.shape, minval=0.2, maxval=2)


def make_task(threat=LINF):
    return Task.pose(jax.random.key(1), IMAGES, LABELS, threat=threat)


def derive_defense_keys(task, sample_count, step):
    image_keys = task.stream(AttackStream.DEFENSE, step)
    return SampleChunk(jnp.arange(sample_count), None).derive_keys(image_keys)


def compute_reference_loss(formula, logits):
    """The textbook formula, for logits with a leading image axis."""
    one_hot = jax.nn.one_hot(LABELS, 5).reshape(3, *[1] * (logits.ndim - 2), 5)
    if formula == "ce":
        return -(jax.nn.log_softmax(logits) * one_hot).sum(-1)
    margin = (logits - 1e9 * one_hot).max(-1) - (logits * one_hot).sum(-1)
    if formula == "linear":
        return margin
    ascending = jnp.sort(logits)
    return margin / (ascending[..., -1] - ascending[..., -3])


@jax.jit
def compute_cross_entropy_gradient(images, keys=None):
    def compute_loss(images):
        defended = images if keys is None else scale_pixels_randomly(keys, images)
        return compute_reference_loss("ce", compute_logits(defended)).sum()

    return jax.grad(compute_loss)(images)


@jax.jit
def compute_reference_estimates(task):
    """Returns the gradient and the value by (formula, average), from all samples at once."""
    keys = derive_defense_keys(task, _SAMPLE_COUNT, _STEP)

    def compute_all_logits(images):
        return jax.vmap(lambda x: compute_logits(scale_pixels_randomly(x, images)), 1, 1)(keys)

    def compute_objective(logits, formula, average):
        if average == "loss":
            return compute_reference_loss(formula, logits).mean(1)
        if average == "logits":
            return compute_reference_loss(formula, logits.mean(1))
        return compute_reference_loss(formula, jnp.log(jax.nn.softmax(logits).mean(1)))

    logits, pull_back = jax.vjp(compute_all_logits, IMAGES)
    compute_cotangent = jax.grad(lambda *arguments: compute_objective(*arguments).sum())
    return {
        (formula, average): (
            pull_back(compute_cotangent(logits, formula, average))[0],
            compute_objective(logits, formula, average),
        )
        for formula in ("ce", "linear", "dlr")
        for average in ("loss", "logits", "softmax")
    }


def compile_estimator(estimator, device_count, chunk_size):
    """Returns a function of a task and a loss, with the samples sharded over `device_count`."""
    axis_name = "samples" if device_count > 1 else None
    victim = Victim(compute_logits, scale_pixels_randomly, chunk_size, axis_name)
    return jax.jit(
        jax.shard_map(
            lambda task, loss: estimator(victim, task, loss, task.ball.centres, _STEP),
            mesh=Mesh(np.array(jax.devices()[:device_count]), ("samples",)),
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec(),
            check_vma=False,
        )
    )


def assert_eot_matches_reference(device_count, chunk_size):
    """Compares every named loss, and requires one compilation for all of them."""
    task = make_task()
    compute_estimate = compile_estimator(EoT(_SAMPLE_COUNT), device_count, chunk_size)
    for (formula, average), (gradient, value) in compute_reference_estimates(task).items():
        actual = compute_estimate(task, Loss(formula, average))
        np.testing.assert_allclose(actual.gradient, gradient, rtol=2e-3, atol=2e-4)
        np.testing.assert_allclose(actual.loss, value, rtol=1e-4, atol=1e-5)
    assert compute_estimate._cache_size() == 1


def assert_medoid_matches_reference(device_count, chunk_size):
    task = make_task()
    keys = derive_defense_keys(task, _SAMPLE_COUNT, _STEP)
    gradients = np.asarray(jax.vmap(compute_cross_entropy_gradient, (None, 1), 1)(IMAGES, keys))
    distance_sums = np.square(gradients[:, :, None] - gradients[:, None]).sum((2, 3, 4, 5))
    expected = gradients[np.arange(3), distance_sums.argmin(1)]
    actual = compile_estimator(Medoid(_SAMPLE_COUNT), device_count, chunk_size)(task, Loss())
    np.testing.assert_allclose(actual.gradient, expected, rtol=1e-3, atol=1e-4)


def assert_trees_close(actual, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=2e-5), actual, expected)

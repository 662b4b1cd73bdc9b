"""Barrages of mock transforms, which compile quickly, and a reference implementation of chains."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust import Barrage, Transform
from jaxrobust.defenses.barrage.registry import get_builtin_transforms
from jaxrobust.defenses.surrogate import Surrogate, SurrogateArchitecture, sample_parameter_vectors
from jaxrobust.runtime.backend import use_profile

BUILTIN_GROUPS = sorted({transform.group for transform in get_builtin_transforms()})
IMAGE_SHAPE = (4, 5, 3)


def sample_gain(key, image_shape):
    return {"gain": jax.random.uniform(key, (), jnp.float32, 0.5, 1)}


def square_image(image, gain):
    return gain * image * image


def invert_image(image, gain):
    return 1 - gain * image


def roll_image(image, found):
    return jnp.roll(image, found, axis=1)


SCALE = Transform("scale", lambda image, gain: 1.5 * gain * image, sample_gain, group="linear")
INVERT = Transform("invert", invert_image, sample_gain, host=invert_image, group="linear")
SQUARE = Transform("square", square_image, sample_gain, host=square_image)
ROLL = Transform("roll", roll_image, search=jnp.argmax)
MOCK_TRANSFORMS = (SCALE, INVERT, SQUARE, ROLL)


def make_mock_barrage(k=(0, 3), extra=MOCK_TRANSFORMS, **options):
    return Barrage(k, without=BUILTIN_GROUPS, extra=extra, **options)


def make_batch(image_count=12):
    """Returns fixed keys and images."""
    images = np.random.default_rng(0).random((image_count, *IMAGE_SHAPE), np.float32)
    return jax.random.split(jax.random.key(0), image_count), images


@contextlib.contextmanager
def use_executor(executor):
    """Yields the `Barrage.backend` for "device", "host" or "scheduled" (device, as on a GPU)."""
    with use_profile("gpu" if executor == "scheduled" else "cpu"):
        yield "host" if executor == "host" else "device"


def compute_outputs_and_gradients(defense, keys, images):
    outputs, pull_back = jax.vjp(lambda images: defense(keys, images), images)
    return outputs, pull_back(jnp.cos(3 * outputs))[0]


def make_reference_defense(barrage):
    """Returns the definition of `barrage`, with no routing and no custom derivative."""

    def apply_transform(transform, key, image):
        parameters = transform.draw(key, IMAGE_SHAPE)
        if transform.search:
            parameters["found"] = transform.search(image)
        return jnp.clip(transform.device(image, **parameters), 0, 1)

    branches = [functools.partial(apply_transform, transform) for transform in barrage.members()]

    def apply_chain(key, chain, image):
        def apply_position(image, position):
            parameter_key = jax.random.fold_in(key, position + 1)
            output = jax.lax.switch(chain[position], branches, parameter_key, image)
            return jnp.where(chain[position] >= 0, output, image), None

        return jax.lax.scan(apply_position, image, jnp.arange(len(chain)))[0]

    return lambda keys, images: jax.vmap(apply_chain)(keys, barrage.chains(keys), images)


@functools.cache
def compute_reference_results(extra=MOCK_TRANSFORMS, image_count=12):
    """Returns the reference outputs and gradients of `make_mock_barrage` on `make_batch`."""
    defense = make_reference_defense(make_mock_barrage(extra=extra))
    compute_results = functools.partial(compute_outputs_and_gradients, defense)
    return jax.jit(compute_results)(*make_batch(image_count))


def compute_wrapped_results(barrage, wrapper):
    """Returns the outputs and gradients on `make_batch` under the JAX transformation `wrapper`."""
    compute_results = functools.partial(compute_outputs_and_gradients, barrage)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "batch")
    batch_spec = jax.P("batch")
    sharded = jax.shard_map(compute_results, mesh=mesh, in_specs=batch_spec, out_specs=batch_spec)
    wrapped, batch_shape = {
        "eager": (compute_results, (12,)),
        "jit": (functools.partial(jax.jit(compute_outputs_and_gradients), barrage), (12,)),
        "vmap": (jax.vmap(compute_results), (3, 4)),
        "nested_vmap": (jax.vmap(jax.vmap(compute_results)), (2, 3, 2)),
        "pmap": (jax.pmap(compute_results), (2, 6)),
        "shard_map": (jax.jit(sharded), (12,)),
    }[wrapper]
    keys, images = make_batch()
    return wrapped(keys.reshape(batch_shape), images.reshape(*batch_shape, *IMAGE_SHAPE))


def assert_results_close(actual_results, expected_results):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        np.testing.assert_allclose(np.reshape(actual, expected.shape), expected, atol=1e-5)


def make_linear_surrogate(transform, factor):
    """Returns a surrogate of `transform` that multiplies the image by `factor`."""
    architecture = SurrogateArchitecture(IMAGE_SHAPE, True, (), residual=True)
    shapes = jax.eval_shape(
        lambda key: architecture.init(key, sample_parameter_vectors(transform, IMAGE_SHAPE)),
        jax.random.key(0),
    )
    variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    variables["span"] += 1
    variables["params"]["Conv_0"]["kernel"][1, 1, :3] = (factor - 1) * np.eye(3)
    return Surrogate(architecture, {"batch_stats": {}, **variables})


def assert_gradient_modes_differ_only_in_gradient(backend):
    halve = Transform("halve", lambda image: image / 2)
    square = Transform("square", jnp.square, host=np.square)
    surrogates = {
        "halve": make_linear_surrogate(halve, 0.25),
        "square": make_linear_surrogate(square, 0.75),
    }
    keys, _ = make_batch(8)
    images = np.full((8, *IMAGE_SHAPE), 0.8, np.float32)
    barrages = {
        mode: make_mock_barrage(
            2, (halve, square), backend=backend, gradient=mode, surrogates=surrogates
        )
        for mode in ("exact", "bpda", "combo", "identity")
    }
    is_halved_first = np.asarray(barrages["exact"].chains(keys))[:, 0] == 0
    assert 0 < is_halved_first.sum() < 8
    expected_gradients = {
        "exact": np.where(is_halved_first, 0.4, 0.8),
        "bpda": 0.25 * 0.75,
        "combo": 0.5 * 0.75,
        "identity": 1,
    }

    @jax.jit
    def run_both_passes(barrage, keys, images):
        outputs, pull_back = jax.vjp(lambda images: barrage(keys, images), images)
        return outputs, pull_back(jnp.ones_like(images))[0].mean((1, 2, 3))

    expected_outputs = barrages["exact"](keys, images)
    for mode, barrage in barrages.items():
        outputs, gradients = run_both_passes(barrage, keys, images)
        np.testing.assert_array_equal(outputs, expected_outputs)
        np.testing.assert_allclose(gradients, expected_gradients[mode], 1e-5)


def assert_gradient_holds_search_constant(backend):
    dim = Transform(
        "dim",
        lambda image, found: image * found,
        host=lambda image: image * image.mean(),
        search=jnp.mean,
    )
    barrage = make_mock_barrage(1, dim, backend=backend)
    keys, images = make_batch()
    gradients = jax.jit(jax.grad(lambda images: barrage(keys, images).sum()))(images)
    expected = np.broadcast_to(images.mean((1, 2, 3), keepdims=True), images.shape)
    np.testing.assert_allclose(gradients, expected, atol=1e-6)

"""The barrage, as a chain and for each transform, against the scikit-image pipeline."""

import os
from collections.abc import Callable

import jax
import numpy as np

from benchmarks.timing import Comparison, format_target, time_call
from jaxrobust import Barrage, Transform
from jaxrobust.defenses.barrage.host_callbacks import convert_keys_to_bits
from jaxrobust.runtime import sharding
from tests.reference import skimage_barrage
from tests.reference.photographs import load_photographs

Chain = list[tuple[str, dict]]  # The name and the parameters of each transform.


def benchmark_barrage(image_size: int, batch_size: int, min_speedup: float) -> Comparison:
    """Times k = 5 on `batch_size` images for each CPU device, or 16 times as many elsewhere.

    The pipeline runs on one core, and its time is divided by the number of cores, as if it scaled
    perfectly. Both implementations get the same images, chains and parameters.
    """
    mesh = sharding.make_local_mesh()
    pipeline_image_count = mesh.size * batch_size
    image_count = pipeline_image_count * (1 if jax.default_backend() == "cpu" else 16)
    shape = (image_size, image_size, 3)
    images = load_photographs(shape)[np.arange(image_count) % 4]
    device_images = jax.device_put(images, sharding.make_batch_sharding(mesh))
    all_keys = jax.random.split(jax.random.key(0), 200 * image_count)
    barrage = Barrage(5)
    single_transform_barrage = Barrage(1)
    first_arguments = barrage, (all_keys[:image_count], device_images)
    core_count = os.process_cpu_count()

    def compute_gradient(defense: Barrage, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        outputs, pull_back = jax.vjp(lambda images: defense(batch[0], images), batch[1])
        return pull_back(outputs)[0]

    def time_compilation(function: Callable) -> tuple[float, Callable]:
        program = jax.jit(sharding.shard_over_batch(function, mesh))
        return time_call(lambda: program.lower(*first_arguments).compile())

    gradient_compile_seconds, gradient_program = time_compilation(compute_gradient)
    forward_compile_seconds, forward_program = time_compilation(lambda f, batch: f(*batch))
    programs = forward_program, gradient_program

    def time_batch(defense: Barrage, keys: jax.Array) -> np.ndarray:
        """Returns the seconds per image of the pipeline, our forward pass, and both our passes."""
        chains = sample_chains(defense, keys[:pipeline_image_count], shape)
        pipeline = time_call(lambda: _run_pipeline(images[:pipeline_image_count], chains))[0]
        ours = [time_call(lambda f=f: f(defense, (keys, device_images)))[0] for f in programs]
        return np.array(
            [pipeline / pipeline_image_count / core_count, *np.divide(ours, image_count)]
        )

    def time_eight_batches(keys: jax.Array) -> np.ndarray:
        batches = keys[: 8 * image_count].reshape(8, image_count)
        return np.mean([time_batch(barrage, batch) for batch in batches], axis=0)

    # The first call of each implementation has set-up costs.
    transform_indices = np.asarray(single_transform_barrage.chains(all_keys))[:, 0]
    warm_up_keys = all_keys[np.unique(transform_indices, return_index=True)[1]]
    _run_pipeline(images[[0] * 25], sample_chains(single_transform_barrage, warm_up_keys, shape))
    jax.block_until_ready([program(*first_arguments) for program in programs])

    names = [transform.name for transform in barrage.members()]
    has_seams = (np.asarray(barrage.chains(all_keys)) == names.index("seam_carving")).any(1)
    baseline, seconds, gradient_seconds = time_eight_batches(all_keys)
    seamless_speedup = np.divide(*time_eight_batches(all_keys[np.flatnonzero(~has_seams)])[:2])
    notes = [
        f"baseline: {1e3 * baseline * core_count:.2f} ms on one core, divided by {core_count} "
        f"cores; ours with the gradient takes {gradient_seconds:.3g}",
        format_target(
            f"at least {min_speedup} times faster, also without seam carving, whose baseline is "
            f"our own NumPy loop ({seamless_speedup:.1f})",
            min(baseline / seconds, seamless_speedup) >= min_speedup,
        ),
        format_target(
            f"compiles with its gradient in under 60 s ({gradient_compile_seconds:.0f}; "
            f"then forward alone {forward_compile_seconds:.0f})",
            gradient_compile_seconds < 60,
        ),
        f"{'microseconds per image':<24}{'library':>10}{'forward':>10}{'speed-up':>10}{'both':>10}",
    ]
    for index, name in enumerate(names):
        keys = all_keys[np.resize(np.flatnonzero(transform_indices == index), image_count)]
        library, forward, both = 1e6 * time_batch(single_transform_barrage, keys)
        notes.append(
            f"{name:<24}{library:>10,.0f}{forward:>10,.0f}{library / forward:>9.1f}x{both:>10,.0f}"
        )
    return Comparison(f"barrage, k = 5, per {image_size} px image", seconds, baseline, None, notes)


def sample_chains(barrage: Barrage, keys: jax.Array, shape: tuple[int, ...]) -> list[Chain]:
    """Returns the chain that `barrage` samples for each key, on images of HWC `shape`."""
    transforms = barrage.members()
    chains = []
    for key, indices in zip(keys, np.asarray(barrage.chains(keys)), strict=True):
        chain = []
        for position, index in enumerate(indices[indices >= 0], 1):
            parameters = _sample_parameters(transforms[index], shape, key, position)
            chain.append((transforms[index].name, jax.device_get(parameters)))
        chains.append(chain)
    return chains


@jax.jit(static_argnums=(0, 1))
def _sample_parameters(
    transform: Transform, shape: tuple[int, ...], key: jax.Array, position: int
) -> dict:
    return convert_keys_to_bits(transform.parameters(jax.random.fold_in(key, position), shape))


def _run_pipeline(images: np.ndarray, chains: list[Chain]) -> None:
    for image, chain in zip(images, chains, strict=True):
        for name, parameters in chain:
            image = skimage_barrage.apply_transform(name, image, parameters)

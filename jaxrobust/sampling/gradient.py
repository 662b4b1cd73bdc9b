"""Runs programs that reduce over an image's samples, such as a gradient, on all devices.

`ForwardExecutor` returns a readout of every sample, so the scheduler can pack samples in any order.
A gradient is summed over an image's samples on the devices. `GradientExecutor` therefore takes a
fixed block of images at a time, and `SampleChunks` iterates over their samples within the program.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxrobust.interfaces import Classifier, Defense, get_defense_properties
from jaxrobust.runtime.batching import (
    ceil_div,
    iterate_padded_indices,
    round_up_to_power_of_two,
    take_rows,
)
from jaxrobust.runtime.compilation import (
    combine_identities,
    compile_cached,
    convert_floats_to_arrays,
    jit_program,
    partition_arrays,
)
from jaxrobust.runtime.cpu_kernels import choose_ynnpack_fusions
from jaxrobust.runtime.memory import retry_with_smaller_chunks
from jaxrobust.runtime.sharding import SAMPLE_AXIS, make_local_mesh, put_replicated, put_sharded
from jaxrobust.runtime.tracing import fingerprint_gradient
from jaxrobust.sampling.network import TracedNetwork, choose_gradient_chunk_size
from jaxrobust.validation import check_count

_MAX_PADDED_RATIO = 1.05  # Of the padded number of samples to the requested number.
_BLOCK_SIZE_BITS = 5  # The significant bits of a large block's size, for at most 6% of padding.


class GradientLayout(NamedTuple):
    """The assignment of a block's images and samples to a 2-D mesh of devices.

    Attributes:
        batch_axis_size: The number of groups of devices, each with different images.
        sample_axis_size: The number of devices in a group, which divide the samples among them.
        images_per_device: The number of images in a group.
    """

    batch_axis_size: int
    sample_axis_size: int
    images_per_device: int

    @classmethod
    def from_counts(
        cls, image_count: int, sample_count: int, chunk_size: int, device_count: int
    ) -> Self:
        """Returns the layout for `sample_count` samples of each of `image_count` images.

        The samples are sharded if there are too few images for the devices, or if that makes them
        fit in one chunk of `chunk_size` samples on each device. The number of images is rounded
        up, so that similar batch sizes use the same compilation.
        """
        sizes = [x for x in range(1, min(device_count, sample_count) + 1) if device_count % x == 0]
        sizes = [x for x in sizes if device_count <= x * image_count] or sizes[-1:]
        sample_axis_size = next((x for x in sizes if sample_count <= x * chunk_size), sizes[0])
        batch_axis_size = device_count // sample_axis_size

        _, samples_per_chunk = split_evenly(ceil_div(sample_count, sample_axis_size), chunk_size)
        max_images = chunk_size // samples_per_chunk
        total_images = ceil_div(image_count, batch_axis_size)
        if 2 * total_images <= max_images:
            images_per_device = round_up_to_power_of_two(total_images)
        else:  # Nearly equal blocks keep the padding small.
            equal_size = ceil_div(total_images, ceil_div(total_images, max_images))
            unit = 1 << max(equal_size.bit_length() - _BLOCK_SIZE_BITS, 0)
            images_per_device = min(unit * ceil_div(equal_size, unit), max_images)
        return cls(batch_axis_size, sample_axis_size, images_per_device)

    @property
    def block_size(self) -> int:
        """The number of images on all devices together."""
        return self.batch_axis_size * self.images_per_device


@dataclasses.dataclass(frozen=True)
class ProgramContext:
    """The static inputs of a gradient program.

    Attributes:
        combine: Maps `Block.arrays` to the model and the defense.
        chunk_size: The maximum number of samples on one device at a time.
        mesh: The 2-D mesh of the layout.
        ynnpack_fusions: The result of `choose_ynnpack_fusions` for the network.
    """

    combine: Callable[[Any], tuple[Classifier, Defense | None]]
    chunk_size: int
    mesh: Mesh
    ynnpack_fusions: str

    @property
    def sample_axis_name(self) -> str | None:
        """The mesh axis that shards the samples, or None if they are not sharded."""
        return SAMPLE_AXIS if self.mesh.shape[SAMPLE_AXIS] > 1 else None

    def jit_function(self, function: Callable, **jit_options: Any) -> Any:
        """Returns `jax.jit(function, **jit_options)`, with the compiler options of the network."""
        return jit_program(function, self.mesh, ynnpack_fusions=self.ynnpack_fusions, **jit_options)


class Block[Batch](NamedTuple):
    """The images that the devices process together.

    Attributes:
        batch: Their rows of the batch, sharded over the devices.
        indices: Their indices in the batch. The last block repeats its last index as padding.
        arrays: The arrays of the model and the defense, replicated on the devices.
        context: The static inputs of a program for this block.
    """

    batch: Batch
    indices: np.ndarray
    arrays: Any
    context: ProgramContext


class GradientExecutor:
    """A classifier with its defense, for programs that process one block of images at a time.

    Args:
        model: The classifier.
        defense: The defense, or None.
        identity: The `identity` of a `ForwardExecutor` for the same model and defense. If it is
            None, other executors do not reuse this one's compilations.
        shape: The NHWC shape of all the images. It determines the layout of every batch.
        chunk_size: The maximum number of samples on one device at a time, or None for the default.
    """

    def __init__(
        self,
        model: Classifier,
        defense: Defense | None,
        identity: Hashable,
        shape: tuple[int, ...],
        chunk_size: int | None,
    ) -> None:
        network = TracedNetwork(model, defense, shape[1:])
        self._ynnpack_fusions = choose_ynnpack_fusions(network.jaxpr)
        if chunk_size is None:
            chunk_size = network.choose_gradient_chunk_size()
        self._chunk_size = check_count("chunk_size", chunk_size, high=2**20)
        self._image_count = shape[0]
        self._arrays, self._combine = partition_arrays((model, convert_floats_to_arrays(defense)))
        if identity is not None:
            identity = combine_identities(identity, self._fingerprint_gradient(shape[1:]))
        self._identity = identity
        self._programs: dict[Hashable, Any] = {}
        self._device_arrays: dict[Mesh, Any] = {}

    def choose_layout(self, sample_count: int) -> GradientLayout:
        """Returns the layout for `sample_count` samples of each image."""
        return GradientLayout.from_counts(
            self._image_count, sample_count, self._chunk_size, jax.local_device_count()
        )

    def compile_program[Program](
        self,
        build: Callable[..., Program],
        context: ProgramContext,
        *arguments: Any,
        has_custom_code: bool = False,
    ) -> Program:
        """Returns `build(context, *arguments)`, cached. `build` must be a module-level function.

        With `has_custom_code`, the program traces user-defined code that no fingerprint covers, so
        only this executor reuses it.
        """
        key = build, context, has_custom_code, *arguments
        if key not in self._programs:
            identity = None if has_custom_code else self._identity
            self._programs[key] = compile_cached(build, context, *arguments, identity=identity)
        return self._programs[key]

    def map_blocks[Batch, Result](
        self, function: Callable[[Block[Batch]], Result], batch: Batch, sample_count: int
    ) -> Result:
        """Returns the results of `function` for each block of `batch`, concatenated on the host.

        After an out-of-memory error, this and all later calls use smaller chunks.

        Args:
            function: Returns a pytree of arrays with a row for each image of its block.
            batch: A pytree of scalars and of arrays with a row for each image.
            sample_count: The number of samples of each image, which selects the layout.
        """
        image_count = next(len(x) for x in jax.tree.leaves(batch) if np.ndim(x))
        layout = self.choose_layout(sample_count)
        used_size = layout.images_per_device * ceil_div(sample_count, layout.sample_axis_size)
        initial_size = min(used_size, self._chunk_size)

        def run_blocks(chunk_size: int) -> Result:
            if chunk_size < initial_size:
                self._chunk_size = chunk_size
            layout = self.choose_layout(sample_count)
            results = [
                jax.device_get(function(self._make_block(batch, indices, layout)))
                for indices in iterate_padded_indices(image_count, layout.block_size)
            ]
            return jax.tree.map(lambda *blocks: np.concatenate(blocks)[:image_count], *results)

        return retry_with_smaller_chunks(run_blocks, initial_size)

    def _make_block[Batch](
        self, batch: Batch, indices: np.ndarray, layout: GradientLayout
    ) -> Block[Batch]:
        mesh = make_local_mesh(layout.sample_axis_size)
        if mesh not in self._device_arrays:
            self._device_arrays[mesh] = put_replicated(self._arrays, mesh)
        context = ProgramContext(self._combine, self._chunk_size, mesh, self._ynnpack_fusions)
        rows = put_sharded(take_rows(batch, indices), mesh)
        return Block(rows, indices, self._device_arrays[mesh], context)

    def _fingerprint_gradient(self, image_shape: tuple[int, ...]) -> Hashable:
        """Returns a hash of the custom derivative rules, which the forward trace does not show."""

        def compute_logits(arrays: Any, images: jax.Array) -> jax.Array:
            model, defense = self._combine(arrays)
            if get_defense_properties(defense).has_custom_code:
                images = defense(jax.random.split(jax.random.key(0), len(images)), images)
            return model(images)

        images = jax.ShapeDtypeStruct((2, *image_shape), np.float32)
        return fingerprint_gradient(compute_logits, self._arrays, images)


def split_evenly(count: int, max_size: int) -> tuple[int, int]:
    """Returns the number and the size of equal chunks of at most `max_size` that cover `count`.

    The number is the smallest for which the padding is at most 5% of `count`.
    """
    chunk_count = ceil_div(count, max_size)
    while (size := ceil_div(count, chunk_count)) * chunk_count > _MAX_PADDED_RATIO * count:
        chunk_count += 1
    return chunk_count, size


class SampleChunk(NamedTuple):
    """The same sample indices of every image. `is_valid` is False for those that are padding."""

    indices: jax.Array
    is_valid: jax.Array

    def derive_keys(self, image_keys: jax.Array) -> jax.Array:
        """Returns the key of each sample, with shape (images, samples)."""
        derive_image_keys = jax.vmap(jax.random.fold_in, (None, 0))
        return jax.vmap(derive_image_keys, (0, None))(image_keys, self.indices)


class SampleChunks:
    """Reductions over each image's samples within a traced program, one chunk at a time.

    Args:
        shape: The NHWC shape of the images on one device.
        sample_count: The number of samples of each image, over all devices.
        chunk_size: The maximum number of samples of all images in a chunk, or None for the default.
            A chunk holds at least one sample of each image.
        axis_name: The mesh axis that shards the samples, if any.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        sample_count: int,
        chunk_size: int | None,
        axis_name: str | None,
    ) -> None:
        self._sample_count = sample_count
        self._axis_name = axis_name
        device_count = jax.lax.axis_size(axis_name) if axis_name else 1
        max_samples = max((chunk_size or choose_gradient_chunk_size(shape[1:])) // shape[0], 1)
        self._chunk_count, self._samples_per_chunk = split_evenly(
            ceil_div(sample_count, device_count), max_samples
        )

    @property
    def is_single_chunk(self) -> bool:
        return self._chunk_count == 1

    def cache_single_chunk[Tree](
        self, function: Callable[[SampleChunk], Tree]
    ) -> Callable[[SampleChunk], Tree]:
        """Returns `function`, evaluated once for all later calls if there is only one chunk."""
        if not self.is_single_chunk:
            return function
        result = function(self._make_chunk(0))
        return lambda _: result

    def compute_mean[Tree](self, function: Callable[[SampleChunk], Tree]) -> Tree:
        """Returns the sample mean of `function`, whose arrays start with (images, samples)."""

        def sum_chunk(chunk: SampleChunk) -> Tree:
            def sum_samples(values: jax.Array) -> jax.Array:
                is_valid = chunk.is_valid.reshape(-1, *[1] * (values.ndim - 2))
                return jnp.where(is_valid, values / self._sample_count, 0).sum(1)

            return jax.tree.map(sum_samples, function(chunk))

        total = self._reduce_chunks(sum_chunk, functools.partial(jax.tree.map, jnp.add))
        return jax.lax.psum(total, self._axis_name) if self._axis_name else total

    def get_mean_shapes[Tree](self, function: Callable[[SampleChunk], Tree]) -> Tree:
        """Returns the shapes and dtypes of `compute_mean(function)`."""
        return jax.eval_shape(
            lambda: jax.tree.map(lambda x: x[:, 0], function(self._make_chunk(0)))
        )

    def select_min_cost(
        self, function: Callable[[SampleChunk], tuple[jax.Array, jax.Array]]
    ) -> jax.Array:
        """Returns each image's value at its first sample of minimum cost.

        Args:
            function: Returns costs of shape (images, samples), and values with those leading axes.
        """

        def select_minimum(costs: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
            indices = jnp.arange(len(costs)), costs.argmin(1)
            return costs[indices], values[indices]

        def select_in_chunk(chunk: SampleChunk) -> tuple[jax.Array, jax.Array]:
            costs, values = function(chunk)
            return select_minimum(jnp.where(chunk.is_valid, costs, jnp.inf), values)

        def merge_minima(*minima: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return select_minimum(*(jnp.stack(arrays, 1) for arrays in zip(*minima, strict=True)))

        minimum = self._reduce_chunks(select_in_chunk, merge_minima)
        if self._axis_name:
            minimum = select_minimum(*jax.lax.all_gather(minimum, self._axis_name, axis=1))
        return minimum[1]

    def _make_chunk(self, chunk_index: ArrayLike) -> SampleChunk:
        device_index = jax.lax.axis_index(self._axis_name) if self._axis_name else 0
        first_index = (device_index * self._chunk_count + chunk_index) * self._samples_per_chunk
        indices = first_index + jnp.arange(self._samples_per_chunk)
        return SampleChunk(indices, indices < self._sample_count)

    def _reduce_chunks[Tree](
        self, process_chunk: Callable[[SampleChunk], Tree], merge: Callable[[Tree, Tree], Tree]
    ) -> Tree:
        if self.is_single_chunk:
            return process_chunk(self._make_chunk(0))
        process_chunk = jax.jit(process_chunk)  # One trace gives the shapes and the loop's body.

        def accumulate_chunk(chunk_index: jax.Array, total: Tree) -> Tree:
            result = process_chunk(self._make_chunk(chunk_index))
            select_merged = functools.partial(jnp.where, chunk_index > 0)
            return jax.tree.map(select_merged, merge(total, result), result)

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(process_chunk, self._make_chunk(0)))
        return jax.lax.fori_loop(0, self._chunk_count, accumulate_chunk, zeros)

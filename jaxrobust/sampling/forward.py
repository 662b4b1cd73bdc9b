"""The compiled forward pass of a chunk of samples: render, defend and classify, on all devices."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.errors import InputError
from jaxrobust.interfaces import Classifier, Defense
from jaxrobust.runtime import sharding
from jaxrobust.runtime.backend import get_profile
from jaxrobust.runtime.batching import ceil_div, round_up_to_power_of_two
from jaxrobust.runtime.compilation import (
    ArrayCombiner,
    combine_identities,
    compile_cached,
    convert_floats_to_arrays,
    jit_program,
    partition_arrays,
    shard_program,
)
from jaxrobust.runtime.cpu_kernels import choose_ynnpack_fusions
from jaxrobust.runtime.memory import retry_with_smaller_chunks
from jaxrobust.runtime.rng import RngStream, derive_sample_key, make_root_key
from jaxrobust.runtime.tracing import fingerprint_forward
from jaxrobust.sampling.aggregation import compute_votes
from jaxrobust.sampling.model_checks import (
    choose_logit_tolerance,
    require_logits,
    require_same_logits,
)
from jaxrobust.sampling.network import TracedNetwork
from jaxrobust.validation import check_count

Render = Callable[[jax.Array, jax.Array], jax.Array]  # (HWC image, parameter vector) -> HWC image.
Readout = Callable[[jax.Array], jax.Array]  # A batch's logits -> the values to copy to the host.

SLOT_COLUMN, STREAM_COLUMN, IMAGE_ID_COLUMN, STEP_COLUMN, SAMPLE_INDEX_COLUMN = range(5)
_COLUMN_COUNT = 5

_SMALL_TRANSFER_VALUES = 2**17  # The time to send this many values to a device is negligible.
_TRIM_RATIOS = (16, 4)  # Of all image slots to those that are sent. Each compiles a padding.


class ForwardChunk(NamedTuple):
    """The input of one forward pass. Each device gets an equal shard of each array.

    Attributes:
        images: float32 with shape (devices * slot_count, height, width, channels). A device's slots
            hold only the images that its samples need.
        samples: int32 with shape (total_size, 5). A row holds the slot of the sample's image on its
            device, then the counters of `derive_sample_key`. The `*_COLUMN` constants index it.
        parameters: float32 with shape (total_size, parameters), for the render function.
    """

    images: np.ndarray
    samples: np.ndarray
    parameters: np.ndarray


@dataclasses.dataclass(frozen=True)
class ForwardProgram:
    """The function that one device applies to its shard of a chunk.

    Attributes:
        combine: Returns (classifier, defense, render), given their arrays.
        readout: Reduces the logits.
    """

    combine: ArrayCombiner
    readout: Readout

    def __call__(
        self, key_and_arrays: tuple[jax.Array, list[Any]], shard: ForwardChunk
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the readouts and the logits, with a row for each sample of `shard`."""
        key, arrays = key_and_arrays
        classifier, defense, render = self.combine(arrays)
        images = shard.images[shard.samples[:, SLOT_COLUMN]]
        if render is not None:
            images = jax.vmap(render)(images, shard.parameters)
        if defense is not None:
            keys = jax.vmap(lambda row: derive_sample_key(key, *row[STREAM_COLUMN:]))(shard.samples)
            images = defense(keys, images)
        logits = classifier(images)
        require_logits(logits, len(images))
        return self.readout(logits), logits


class ForwardExecutor:
    """A classifier and its defense, compiled for chunks of one size. `scheduler` fills the chunks.

    The constructor compiles and runs the program, and halves the chunk until it fits in the
    device's memory.

    Args:
        classifier: Maps NHWC images to logits.
        defense: Applied to each sample before `classifier`, or None.
        key: The key that all sample keys derive from.
        image_shape: (height, width, channels).
        typical_request_size: The usual number of samples in a `SampleRequest`. It sets the number
            of image slots.
        chunk_size: The samples in one device's shard of a chunk, or None to choose it.
        readout: Reduces the logits on the device.
        render: Applied to each sample's image before `defense`, or None.
        neutral_parameters: The parameter vector at which `render` is the identity.
        sample_count: The approximate total number of samples, if known, so that a small job gets a
            small default chunk.

    Attributes:
        total_size: The samples in a chunk, over all devices.
        per_device_size: The samples in one device's shard.
        slot_count: The number of images that one device's shard can hold.
        class_count: The number of logits.
        identity: Equal for executors that compute the same from their arrays; None if unknown.
    """

    def __init__(
        self,
        classifier: Classifier,
        defense: Defense | None,
        key: jax.Array,
        image_shape: tuple[int, ...],
        *,
        typical_request_size: int,
        chunk_size: int | None,
        readout: Readout = compute_votes,
        render: Render | None = None,
        neutral_parameters: tuple[float, ...] = (),
        sample_count: int | None = None,
    ) -> None:
        if not callable(classifier):
            raise InputError(f"model must be callable, got {type(classifier).__name__}.")
        if defense is not None and not callable(defense):
            raise InputError(f"defense must be callable, got {type(defense).__name__}.")
        self.image_shape = image_shape
        self._mesh = sharding.make_local_mesh()
        self._neutral_parameters = np.array(neutral_parameters, np.float32)
        self._typical_request_size = typical_request_size
        self._trims_transfers = get_profile().trims_image_transfers
        key = make_root_key(key)
        network = TracedNetwork(classifier, defense, image_shape)
        if chunk_size is None:
            per_device_count = sample_count and ceil_div(sample_count, self._mesh.size)
            chunk_size = network.choose_forward_chunk_size(per_device_count)
        chunk_size = check_count("chunk_size", chunk_size, high=2**20)
        arrays, combine = partition_arrays((classifier, convert_floats_to_arrays(defense), render))
        self._program = ForwardProgram(combine, readout)
        self._key_and_arrays = sharding.put_replicated((key, arrays), self._mesh)
        self._ynnpack_fusions = choose_ynnpack_fusions(network.jaxpr)
        self._logit_tolerance = choose_logit_tolerance(network.jaxpr)
        retry_with_smaller_chunks(
            functools.partial(self._compile_program, (key, arrays)), chunk_size
        )

    def _compile_program(
        self, key_and_arrays: tuple[jax.Array, list[Any]], chunk_size: int
    ) -> None:
        """Compiles the program for `chunk_size` samples on each device, and runs it."""
        self.per_device_size = chunk_size
        self.total_size = self._mesh.size * chunk_size
        self.slot_count = self._choose_slot_count(chunk_size)
        shard = self._make_padding(1, chunk_size)
        fingerprint, (_, logits) = fingerprint_forward(self._program, key_and_arrays, shard)
        self.class_count: int = logits.shape[1]
        # A callable can capture weights that change between calls, so its id is not enough.
        self.identity: Hashable = combine_identities(self._program, fingerprint)
        self._run_chunk = compile_cached(
            _build_program, self._program, self._mesh, self._ynnpack_fusions, identity=fingerprint
        )
        self._check_batch_independence()

    def _choose_slot_count(self, chunk_size: int) -> int:
        needed_count = 2 * chunk_size // self._typical_request_size
        small_transfer_count = _SMALL_TRANSFER_VALUES // math.prod(self.image_shape)
        # Rounded, so that similar jobs reuse one compilation.
        slot_count = round_up_to_power_of_two(max(needed_count, small_transfer_count, 4))
        return min(slot_count, max(chunk_size, 2))

    def with_defense(self, defense: Defense | None) -> Self:
        """Returns a copy that uses `defense`, which may differ from this one's only in arrays."""
        key, arrays = self._key_and_arrays
        classifier, _, render = self._program.combine(arrays)
        arrays, _ = partition_arrays((classifier, convert_floats_to_arrays(defense), render))
        executor = copy.copy(self)
        executor._key_and_arrays = sharding.put_replicated((key, arrays), self._mesh)
        return executor

    def make_padding_chunk(self) -> ForwardChunk:
        """Returns a chunk whose rows are all padding, for the caller to fill in."""
        return self._make_padding(self._mesh.size, self.per_device_size)

    def __call__(self, chunk: ForwardChunk) -> tuple[jax.Array, jax.Array]:
        """Dispatches `chunk`, and returns its readouts and logits without waiting for them."""
        if self._trims_transfers:
            chunk = chunk._replace(images=self._upload_images(chunk))
        return self._run_chunk(self._key_and_arrays, chunk)

    def _upload_images(self, chunk: ForwardChunk) -> Any:
        """Returns `chunk.images` on the devices, without sending the bulk of the unused slots."""
        batch_sharding = sharding.make_batch_sharding(self._mesh)
        if chunk.images.size > self._mesh.size * 2 * _SMALL_TRANSFER_VALUES:
            used_count = chunk.samples[:, SLOT_COLUMN].max() + 1
            for sent_count in (self.slot_count // ratio for ratio in _TRIM_RATIOS):
                if used_count <= sent_count:
                    by_device = chunk.images.reshape(-1, self.slot_count, *self.image_shape)
                    trimmed = by_device[:, :sent_count].reshape(-1, *self.image_shape)
                    uploaded = jax.device_put(trimmed, batch_sharding)
                    return _pad_slots(uploaded, self.slot_count, self._mesh)
        return jax.device_put(chunk.images, batch_sharding)

    def _make_padding(self, shard_count: int, shard_size: int) -> ForwardChunk:
        return ForwardChunk(
            np.zeros((shard_count * self.slot_count, *self.image_shape), np.float32),
            np.zeros((shard_count * shard_size, _COLUMN_COUNT), np.int32),
            np.tile(self._neutral_parameters, (shard_count * shard_size, 1)),
        )

    def _check_batch_independence(self) -> None:
        """Raises InputError if a sample's logits depend on its row or on the other images."""
        probe, *noise_images = np.random.default_rng(0).random((4, *self.image_shape), np.float32)
        probe = 0.25 + 0.35 * probe  # So that the other images set the batch's minimum and maximum.
        bright_images = [image**0.25 for image in noise_images[1:]] + noise_images[:1]
        require_same_logits(
            self._classify_probe(probe, 0, [np.zeros_like(probe)]),
            self._classify_probe(probe, -1, bright_images[: self.slot_count - 1]),
            self._logit_tolerance,
        )

    def _classify_probe(
        self, probe: np.ndarray, probe_index: int, other_images: list[np.ndarray]
    ) -> np.ndarray:
        """Returns the logits of `probe`, at row `probe_index` of a chunk of `other_images`."""
        # The probe's shard needs a second row, even at chunk_size=1.
        chunk = self._make_padding(self._mesh.size, max(self.per_device_size, 2))
        slots_by_device = chunk.images.reshape(-1, self.slot_count, *self.image_shape)
        slots_by_device[:, : 1 + len(other_images)] = [probe, *other_images]
        rows = np.arange(len(chunk.samples))
        chunk.samples[:, SLOT_COLUMN] = 1 + rows % len(other_images)
        chunk.samples[:, STREAM_COLUMN] = RngStream.PROBE
        chunk.samples[:, SAMPLE_INDEX_COLUMN] = 1 + rows[probe_index] + rows
        chunk.samples[probe_index, [SLOT_COLUMN, SAMPLE_INDEX_COLUMN]] = 0
        _, logits = self(chunk)
        return np.asarray(logits)[probe_index]


def _build_program(program: ForwardProgram, mesh: Mesh, ynnpack_fusions: str) -> Callable:
    return jit_program(shard_program(program, mesh), mesh, ynnpack_fusions=ynnpack_fusions)


@jax.jit(static_argnums=(1, 2))
def _pad_slots(images: jax.Array, slot_count: int, mesh: Mesh) -> jax.Array:
    """Returns `images` with zeros appended to each device's shard, up to `slot_count` images."""

    def pad_shard(_: None, shard: jax.Array) -> jax.Array:
        return jnp.pad(shard, [(0, slot_count - len(shard)), (0, 0), (0, 0), (0, 0)])

    padded = sharding.shard_over_batch(pad_shard, mesh)(None, images)
    return jax.lax.with_sharding_constraint(padded, sharding.make_batch_sharding(mesh))

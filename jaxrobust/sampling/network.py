"""The traced network of a job, and the default chunk sizes that it implies."""

import contextlib
import functools
import math
from typing import Any

import jax
import numpy as np

from jaxrobust.interfaces import Classifier, Defense, get_defense_properties
from jaxrobust.runtime import memory
from jaxrobust.runtime.backend import ChunkLimits, get_profile
from jaxrobust.runtime.batching import round_down_to_power_of_two
from jaxrobust.runtime.rng import KEY_IMPLEMENTATION
from jaxrobust.runtime.tracing import (
    NO_GRADIENT_ERRORS,
    make_probe_gradient,
    translate_trace_errors,
)
from jaxrobust.validation import reject_torch_module

_TRACED_SAMPLE_COUNT = 2
_MEMORY_FRACTION = 0.6  # The rest is for convolution workspaces, queued chunks and fragmentation.
# Image-sized buffers for each sample, outside the network: rendering, a barrage, an attack's state.
_FORWARD_IMAGE_BUFFERS = 12
_GRADIENT_IMAGE_BUFFERS = 36
_SMALL_JOB_RATIO = 4  # Between the chunk sizes of small jobs. Each size is another compilation.


class TracedNetwork:
    """A classifier with its defense, traced for a small batch. Nothing is compiled.

    A defense that is slow to trace, such as a barrage, is omitted.
    """

    def __init__(
        self, classifier: Classifier, defense: Defense | None, image_shape: tuple[int, ...]
    ) -> None:
        reject_torch_module(classifier)
        self._classifier = classifier
        self._defense = None if get_defense_properties(defense).is_slow_to_trace else defense
        self._image_shape = image_shape

    @functools.cached_property
    def jaxpr(self) -> Any:
        """The forward pass, as a function of the images alone."""
        return self._trace_function(self._compute_logits)

    def choose_forward_chunk_size(self, sample_count: int | None = None) -> int:
        """Returns the samples for each device, a power of two.

        Args:
            sample_count: About how many samples each device gets in total, if known.
        """
        profile = get_profile()
        limit = _limit_by_pixels(profile.forward_chunk, self._image_shape)
        if profile.limits_chunks_by_memory:
            limit = min(limit, self._limit_by_memory(self.jaxpr, _FORWARD_IMAGE_BUFFERS))
        size = round_down_to_power_of_two(limit)
        if sample_count is not None:
            while size // _SMALL_JOB_RATIO >= max(sample_count, profile.min_small_job_chunk_size):
                size //= _SMALL_JOB_RATIO
        return size

    def choose_gradient_chunk_size(self) -> int:
        """Returns the samples for each device in a pass that keeps its activations."""
        limit = choose_gradient_chunk_size(self._image_shape)
        if not get_profile().limits_chunks_by_memory:
            return limit
        jaxpr = self.jaxpr
        with contextlib.suppress(*NO_GRADIENT_ERRORS):  # SPSA needs no gradient.
            jaxpr = self._trace_function(make_probe_gradient(self._compute_logits))
        memory_limit = self._limit_by_memory(jaxpr, _GRADIENT_IMAGE_BUFFERS)
        return _round_gradient_chunk_size(min(limit, memory_limit))

    def _compute_logits(self, images: jax.Array) -> jax.Array:
        if self._defense is not None:
            keys = jax.random.split(jax.random.key(0, impl=KEY_IMPLEMENTATION), len(images))
            images = self._defense(keys, images)
        return self._classifier(images)

    def _trace_function(self, function: Any) -> Any:
        images = jax.ShapeDtypeStruct((_TRACED_SAMPLE_COUNT, *self._image_shape), np.float32)
        with translate_trace_errors():
            return jax.make_jaxpr(function)(images)

    def _limit_by_memory(self, jaxpr: Any, image_buffers: int) -> int:
        weight_bytes = sum(map(memory.count_bytes, self.jaxpr.consts))
        available_bytes = _MEMORY_FRACTION * (memory.get_memory_limit() - weight_bytes)
        image_bytes = np.dtype(np.float32).itemsize * math.prod(self._image_shape)
        activation_bytes = memory.estimate_peak_bytes(jaxpr) / _TRACED_SAMPLE_COUNT
        return max(int(available_bytes / (activation_bytes + image_buffers * image_bytes)), 1)


def choose_gradient_chunk_size(image_shape: tuple[int, ...]) -> int:
    """Returns the profile's gradient chunk size for these images, whatever the model."""
    return _round_gradient_chunk_size(_limit_by_pixels(get_profile().gradient_chunk, image_shape))


def _limit_by_pixels(limits: ChunkLimits, image_shape: tuple[int, ...]) -> int:
    return min(max(limits.pixels // math.prod(image_shape[:2]), 2), limits.samples)


def _round_gradient_chunk_size(limit: int) -> int:
    """Rounds down to 2ⁿ or 5·2ⁿ. The usual 10 or 20 samples of an image divide the latter."""
    size = round_down_to_power_of_two(limit)
    return size * 5 // 4 if size * 5 // 4 <= limit else size

"""Non-local means (Buades, Coll and Morel, 2005), as scikit-image computes it in `fast_mode`.

Each padded plane is flattened, so that a shift is one offset and every window is contiguous. The
weight between two pixels is symmetric, so only the shifts with a positive offset are visited.
"""

import dataclasses
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrobust.ops.mapping import map_rows
from jaxrobust.ops.pallas import patch_means as kernel
from jaxrobust.ops.pallas.verification import KernelCheck
from jaxrobust.runtime.backend import get_profile
from jaxrobust.runtime.batching import ceil_div
from jaxrobust.runtime.sharding import match_varying_axes
from jaxrobust.transforms.constants import NOISE_FLOOR
from jaxrobust.transforms.validation import resolve_static_bound, validate_image
from jaxrobust.transforms.wavelet_denoising import estimate_noise_std

_MAX_DISTANCE = 5  # Patches at a greater distance have weight 0.
_SHIFTS_PER_STEP = 24


@dataclasses.dataclass(frozen=True)
class _FlatLayout:
    """The static sizes of a flattened, padded plane."""

    row_stride: int
    max_patch_radius: int
    max_search_radius: int

    @property
    def max_patch_offset(self) -> int:
        return self.max_patch_radius * (self.row_stride + 1)

    @property
    def max_shift_offset(self) -> int:
        return self.max_search_radius * (self.row_stride + 1)

    @property
    def first_pixel_offset(self) -> int:
        return self.max_patch_offset + self.max_shift_offset


class _FilterSettings(NamedTuple):
    """The filter's traced scalars."""

    distance_unit: jax.Array  # The sum of squared differences that makes a distance of 1.
    patch_radius: jax.Array  # A patch spans the offsets from 1 − this to this, on both axes.
    search_radius: jax.Array

    @property
    def shift_count(self) -> jax.Array:
        return 2 * self.search_radius * (self.search_radius + 1)


def nonlocal_means(
    image: jax.Array,
    strength: ArrayLike,
    patch: ArrayLike,
    reach: ArrayLike,
    joint: ArrayLike,
    *,
    max_patch: int | None = None,
    max_reach: int | None = None,
) -> jax.Array:
    """Averages each pixel with its neighbours, weighted by exp(−D), or by 0 where D > 5.

    D is the squared difference of the two pixels' patches divided by C·h²·patch², where
    h = strength·σ and σ is the noise estimate of the C channels. An image without noise is returned
    unchanged. The border is mirrored, and the gradient holds h constant.

    Args:
        image: One HWC image.
        strength: The bandwidth h, as a multiple of σ.
        patch: The patch size in pixels. An even size is increased by 1, and the minimum is 3.
        reach: The search radius: the largest shift along each axis, in pixels.
        joint: Whether all channels use the same weights. If not, each is denoised independently.
        max_patch: A static upper bound on `patch`, required if that is traced.
        max_reach: A static upper bound on `reach`, required if that is traced.
    """
    image = validate_image(image)
    height, width, channel_count = image.shape
    max_patch_radius = max(int(resolve_static_bound("max_patch", max_patch, patch)) // 2, 1)
    max_search_radius = int(resolve_static_bound("max_reach", max_reach, reach))
    border = max_patch_radius + max_search_radius
    layout = _FlatLayout(width + 2 * border, max_patch_radius, max_search_radius)
    # Under `shard_map`, all that a batched branch reads must vary over the same mesh axes.
    zero = match_varying_axes(jnp.int32(0), image, strength, patch, reach, joint)
    image = image + zero
    strength = lax.stop_gradient(jnp.asarray(strength, jnp.float32)) + zero
    patch_radius = jnp.clip(jnp.asarray(patch, jnp.int32) // 2, 1, max_patch_radius + zero)
    search_radius = jnp.clip(jnp.asarray(reach, jnp.int32), 0, max_search_radius + zero)
    joint = (jnp.asarray(joint, bool) | (channel_count == 1)) & (zero == 0)
    uses_kernel = max_patch_radius <= kernel.MAX_PATCH_RADIUS and _KERNEL.is_enabled(
        image.shape, max_patch_radius, max_search_radius
    )

    def denoise_jointly(
        padded: jax.Array, noise_std: jax.Array, is_selected: jax.Array = joint
    ) -> jax.Array:
        """Under vmap both branches run, so the one that is not selected gets no shifts."""
        bandwidth = strength * noise_std.mean()
        is_active = (bandwidth > NOISE_FLOOR) & (noise_std > 0).all() & is_selected
        unit = len(padded) * (jnp.where(is_active, bandwidth, 1) * (2 * patch_radius + 1)) ** 2
        settings = _FilterSettings(unit, patch_radius, jnp.where(is_active, search_radius, 0))
        if uses_kernel:
            limits = kernel.PatchLimits(max_patch_radius, max_search_radius, _MAX_DISTANCE)
            return kernel.average_similar_pixels(limits, padded, *settings)
        means = _average_similar_pixels(layout, padded.reshape(len(padded), -1), settings)
        means = jnp.pad(means, ((0, 0), (0, 2 * border)))
        return means.reshape(len(means), height, -1)[..., :width]

    def denoise_separately(padded: jax.Array, noise_std: jax.Array) -> jax.Array:
        def denoise_plane(plane: jax.Array, std: jax.Array) -> jax.Array:
            return denoise_jointly(plane, std, ~joint)[0]

        return map_rows(denoise_plane, padded[:, None], noise_std[:, None])

    padded = jnp.pad(jnp.moveaxis(image, 2, 0), ((0, 0), *[(border, border)] * 2), "reflect")
    noise_std = estimate_noise_std(image)
    if channel_count > 1:
        planes = lax.cond(joint, denoise_jointly, denoise_separately, padded, noise_std)
    else:
        planes = denoise_jointly(padded, noise_std)
    return jnp.moveaxis(planes, 0, 2)


def _slice_window(values: jax.Array, start: ArrayLike, size: int) -> jax.Array:
    last_axis = values.ndim - 1
    return lax.dynamic_slice_in_dim(values, start, size, last_axis, allow_negative_indices=False)


def _get_shift_offset(
    layout: _FlatLayout, settings: _FilterSettings, index: jax.Array
) -> jax.Array:
    """Returns the offset of shift number `index + 1` after (0, 0), in row-major order."""
    radius = settings.search_radius
    row, column = jnp.divmod(index + radius + 1, 2 * radius + 1)
    return row * layout.row_stride + column - radius


def _sum_over_shifts[Sums](
    layout: _FlatLayout,
    settings: _FilterSettings,
    add_terms: Callable[[jax.Array, Sums], Sums],
    initial_sums: Sums,
) -> Sums:
    """Applies `add_terms(offset, sums)` for each shift: singly on a CPU, elsewhere in batches."""

    def add_shift(index: jax.Array, sums: Sums) -> Sums:
        return add_terms(_get_shift_offset(layout, settings, index), sums)

    def add_shift_batch(step: jax.Array, sums: Sums) -> Sums:
        indices = step * batch_size + jnp.arange(batch_size)
        terms = jax.vmap(add_shift, (0, None))(indices, jax.tree.map(jnp.zeros_like, sums))
        is_valid = indices < settings.shift_count
        return jax.tree.map(lambda x, y: x + jnp.where(is_valid, y.T, 0).T.sum(0), sums, terms)

    if not get_profile().batches_transforms:
        return lax.fori_loop(0, settings.shift_count, add_shift, initial_sums)
    max_shift_count = 2 * layout.max_search_radius * (layout.max_search_radius + 1)
    batch_size = min(max_shift_count, _SHIFTS_PER_STEP) or 1
    step_count = ceil_div(settings.shift_count, batch_size)
    return lax.fori_loop(0, step_count, add_shift_batch, initial_sums)


def _sum_over_patches(
    layout: _FlatLayout, settings: _FilterSettings, values: jax.Array, sign: int = 1
) -> jax.Array:
    """Sums `values` over a patch's offsets times `sign`, and divides by the distance unit.

    The result is shorter than `values` by `max_patch_offset` at each end.
    """
    for stride in (sign * layout.row_stride, sign):
        center = layout.max_patch_radius * abs(stride)
        size = len(values) - 2 * center
        read_window = partial(_slice_window, _materialize_values(values, settings), size=size)
        pairs = (
            read_window(center - stride * k) + read_window(center + stride * (k + 1))
            for k in range(layout.max_patch_radius)
        )
        values = reduce(jnp.add, ((k < settings.patch_radius) * x for k, x in enumerate(pairs)))
    return values * (1 / settings.distance_unit)


def _materialize_values(values: jax.Array, settings: _FilterSettings) -> jax.Array:
    """Appends a zero, so that XLA stores `values` instead of recomputing them for each read."""
    start = jnp.minimum(settings.search_radius, 0)  # Always 0, which the compiler cannot infer.
    return lax.dynamic_update_slice(jnp.zeros_like(values, shape=len(values) + 1), values, (start,))


def _compute_weights(
    layout: _FlatLayout, settings: _FilterSettings, planes: jax.Array, offset: jax.Array, size: int
) -> jax.Array:
    """Returns the weights between `size` pixels from `max_patch_offset` and those `offset` on."""
    size += 2 * layout.max_patch_offset
    squares = reduce(jnp.add, ((x[:size] - _slice_window(x, offset, size)) ** 2 for x in planes))
    distances = _sum_over_patches(layout, settings, squares)
    weights = jnp.exp(jnp.where(distances > _MAX_DISTANCE, -jnp.inf, -distances))
    # Otherwise XLA would also split this over CPU threads, in code that is not vectorised.
    return _materialize_values(weights, settings)[:-1]


def _compute_means(
    layout: _FlatLayout, planes: jax.Array, settings: _FilterSettings
) -> tuple[jax.Array, tuple]:
    """Returns the means from the image's first pixel to its last, and the VJP's residuals."""
    start = layout.first_pixel_offset
    size = planes.shape[1] - 2 * start
    pixels = _slice_window(planes, start, size)

    def add_terms(offset: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        weights = _compute_weights(layout, settings, planes, offset, size + layout.max_shift_offset)
        next_weights, previous_weights = (
            _slice_window(weights, layout.max_shift_offset - lag, size) for lag in (0, offset)
        )
        next_pixels, previous_pixels = (
            _slice_window(planes, start + shift, size) for shift in (offset, -offset)
        )
        change = next_weights * (next_pixels - pixels)
        change += previous_weights * (previous_pixels - pixels)
        return sums[0] + change, sums[1] + (next_weights + previous_weights)

    initial_sums: tuple[jax.Array, ...] = jnp.zeros_like(pixels), jnp.ones_like(pixels[0])
    total_change, total_weight = _sum_over_shifts(layout, settings, add_terms, initial_sums)
    means = pixels + total_change / total_weight
    return means, (planes, settings, means, total_weight)


def _transpose_means(
    layout: _FlatLayout, residuals: tuple, cotangent: jax.Array
) -> tuple[jax.Array, None]:
    """Computes the VJP through each pair's values and weight. `d_x` is the cotangent of x."""
    planes, settings, means, total_weight = residuals
    length = planes.shape[1]
    padding = layout.first_pixel_offset + layout.max_patch_offset
    planes = jnp.pad(planes, ((0, 0), (padding, padding)))
    d_sums, means = (
        jnp.pad(x, ((0, 0), (padding + layout.first_pixel_offset,) * 2))
        for x in (cotangent / total_weight, means)
    )
    size = length + layout.max_shift_offset + 2 * layout.max_patch_offset

    def add_terms(offset: jax.Array, gradient: jax.Array) -> jax.Array:
        weights = _compute_weights(layout, settings, planes, offset, size)
        read_first, read_second = (
            partial(_slice_window, start=layout.max_patch_offset + shift, size=size)
            for shift in (0, offset)
        )
        d_weights = sum(
            read_first(d_sum) * (read_second(plane) - read_first(mean))
            + read_second(d_sum) * (read_first(plane) - read_second(mean))
            for plane, mean, d_sum in zip(planes, means, d_sums, strict=True)
        )
        d_squares = _sum_over_patches(layout, settings, -weights * d_weights, -1)
        read_window = partial(_slice_window, size=length)
        for shift, lag in ((offset, 0), (-offset, offset)):
            difference = read_window(planes, padding) - read_window(planes, padding + shift)
            gradient += 2 * read_window(d_squares, layout.max_shift_offset - lag) * difference
            weight = read_window(weights, layout.first_pixel_offset - lag)
            gradient += weight * read_window(d_sums, padding + shift)
        return gradient

    initial_gradient = _slice_window(d_sums, padding, length)  # A pixel's weight for itself is 1.
    return _sum_over_shifts(layout, settings, add_terms, initial_gradient), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _average_similar_pixels(
    layout: _FlatLayout, planes: jax.Array, settings: _FilterSettings
) -> jax.Array:
    return _compute_means(layout, planes, settings)[0]


_average_similar_pixels.defvjp(_compute_means, _transpose_means)


def _probe_means(image: jax.Array, patch_radius: int, search_radius: int) -> jax.Array:
    """Denoises with joint channels and with separate ones, which are different kernels."""
    denoise_image = partial(nonlocal_means, image, 1, 2 * patch_radius + 1, search_radius)
    return lax.map(denoise_image, jnp.array([True, False]))


_KERNEL = KernelCheck("non-local means", _probe_means, 5e-3)  # A distance may cross the maximum.

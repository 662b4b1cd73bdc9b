"""Makes the transformed, defended copies of each training image."""

import dataclasses
from typing import Self

import dm_pix
import jax
import jax.numpy as jnp

from jaxrobust.data.pipeline import Batch
from jaxrobust.interfaces import Defense
from jaxrobust.runtime.rng import RngStream, derive_sample_key
from jaxrobust.threats.application import apply_threat
from jaxrobust.threats.parametric import saturating_brightness
from jaxrobust.threats.threat import Threat
from jaxrobust.training.augmix import apply_augmix

type Interval = tuple[float, float]  # (low, high).

_MIN_SCALING = -0.99  # The zoom factor must stay positive.
# Folded into a copy's key. The angle, the zoom factor and the defense use its `split` into three.
_SATURATION_KEY, _TRANSLATION_KEY, _BRIGHTNESS_KEY, _CONTRAST_KEY = range(3, 7)


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Shifts and flips each image, then samples a transformation and a defense for each copy.

    Each parameter is uniform in its range.

    Attributes:
        shift: The maximum shift in pixels, as a random crop of the zero-padded image.
        flip: Whether to mirror half of the images.
        copies: The number of copies of each image.
        rotation: The range of the angle, in degrees.
        scaling: The range of the zoom factor, minus 1.
        defense: Applied last, or None.
        saturation: The range of a `saturating_brightness` change before the warps, or None.
        translation: For a model to certify by enumeration, the maximum shift along each axis in
            pixels, and whether it wraps.
        augmix: Whether to apply AugMix to all copies but the first.
        brightness: The range of a brightness change after the warps, which is clipped. None without
            such a threat; with `clip=False` the smoothing's noise covers it.
        contrast: Likewise, the range of a contrast factor, minus 1.
    """

    shift: int
    flip: bool
    copies: int
    rotation: Interval
    scaling: Interval
    defense: Defense | None
    saturation: Interval | None = None
    translation: tuple[float, bool] | None = None
    augmix: bool = False
    brightness: Interval | None = None
    contrast: Interval | None = None

    @classmethod
    def from_threat(
        cls,
        threat: Threat,
        defense: Defense | None,
        *,
        margin: float,
        min_rotation: float,
        min_scaling: float,
        shift: int,
        flip: bool,
        copies: int,
        augmix: bool,
    ) -> Self:
        """Returns the augmentation that trains a model for `threat`.

        Args:
            threat: Its ranges are sampled, except those that only the smoothing's noise covers. A
                path must be `saturating_brightness`.
            defense: As the attribute.
            margin: The factor that widens the ranges of `threat`.
            min_rotation: The rotation range includes plus and minus this angle, in degrees.
            min_scaling: The scaling range includes plus and minus this value.
            shift: As the attribute.
            flip: As the attribute.
            copies: As the attribute.
            augmix: As the attribute.
        """

        def widen_range(component: str, min_radius: float = 0) -> Interval:
            low, high = threat.range(component)
            return min(margin * low, 0 - min_radius), max(margin * high, min_radius)

        def widen_clipped_range(component: str) -> Interval | None:
            is_sampled = threat.clips_transformation and component in threat.parts
            return widen_range(component) if is_sampled else None

        low_scaling, high_scaling = widen_range("scaling", min_scaling)
        is_enumerated = defense is None and threat.parts == ("translation",)
        return cls(
            shift=shift,
            flip=flip,
            copies=copies,
            rotation=widen_range("rotation", min_rotation),
            scaling=(max(low_scaling, _MIN_SCALING), high_scaling),
            defense=defense,
            saturation=widen_range("path") if threat.path else None,
            translation=(margin * threat.translation, threat.wraps) if is_enumerated else None,
            augmix=augmix,
            brightness=widen_clipped_range("brightness"),
            contrast=widen_clipped_range("contrast"),
        )

    def __call__(self, key: jax.Array, batch: Batch) -> jax.Array:
        """Returns `make_copies` of `shift_and_flip` of `batch`, for the root key `key`."""
        return self.make_copies(key, self.shift_and_flip(key, batch))

    def shift_and_flip(self, key: jax.Array, batch: Batch) -> Batch:
        """Returns `batch` with each image randomly shifted and flipped."""
        images = jnp.asarray(batch.images)
        keys = batch.derive_keys(key, RngStream.AUGMENT)
        return batch._replace(images=jax.vmap(self._shift_and_flip_image)(keys, images))

    def make_copies(self, key: jax.Array, batch: Batch) -> jax.Array:
        """Returns the defended copies, with shape (images, copies, height, width, channels)."""
        images, _, ids, epochs = map(jnp.asarray, batch)
        return jax.vmap(self._copy_image, (None, 0, 0, 0))(key, images, ids, epochs)

    def _shift_and_flip_image(self, key: jax.Array, image: jax.Array) -> jax.Array:
        crop_key, flip_key = jax.random.split(key)
        if self.shift:
            padded = jnp.pad(image, [(self.shift, self.shift)] * 2 + [(0, 0)])
            image = dm_pix.random_crop(crop_key, padded, image.shape)
        return dm_pix.random_flip_left_right(flip_key, image) if self.flip else image

    def _copy_image(
        self, key: jax.Array, image: jax.Array, image_id: jax.Array, epoch: jax.Array
    ) -> jax.Array:
        def derive_copy_keys(stream: RngStream, first_copy: int) -> jax.Array:
            derive_keys = jax.vmap(derive_sample_key, (None, None, None, None, 0))
            return derive_keys(key, stream, image_id, epoch, jnp.arange(first_copy, self.copies))

        copy_keys = derive_copy_keys(RngStream.TRAIN, 0)
        copies, defense_keys = jax.vmap(self._transform_copy, (0, None))(copy_keys, image)
        if self.augmix:
            mixed = jax.vmap(apply_augmix)(derive_copy_keys(RngStream.MIX, 1), copies[1:])
            copies = copies.at[1:].set(mixed)
        return copies if self.defense is None else self.defense(defense_keys, copies)

    def _transform_copy(self, key: jax.Array, image: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the randomly transformed HWC `image`, and the key for its defense."""
        angle_key, factor_key, defense_key = jax.random.split(key, 3)

        def sample_parameter(
            index: int, limits: Interval, shape: tuple[int, ...] = ()
        ) -> jax.Array:
            return _sample_uniform(jax.random.fold_in(key, index), limits, shape)

        parameters = {}
        wrap = False
        if self.saturation:
            parameters["path"] = sample_parameter(_SATURATION_KEY, self.saturation)
        if any(self.rotation):
            parameters["rotation"] = _sample_uniform(angle_key, self.rotation)
        if any(self.scaling):
            parameters["scaling"] = 1 + _sample_uniform(factor_key, self.scaling)
        if self.translation:
            max_shift, wrap = self.translation
            limits = (-max_shift, max_shift)
            parameters["translation"] = sample_parameter(_TRANSLATION_KEY, limits, (2,))
        changes_lighting = bool(self.brightness or self.contrast)
        if changes_lighting:
            parameters["brightness"] = sample_parameter(_BRIGHTNESS_KEY, self.brightness or (0, 0))
            parameters["contrast"] = 1 + sample_parameter(_CONTRAST_KEY, self.contrast or (0, 0))
        path_transform = saturating_brightness(1).transform if self.saturation else None
        transformed = apply_threat(
            image, parameters, path_transform=path_transform, wrap=wrap, clip=changes_lighting
        )
        return transformed, defense_key


def _sample_uniform(key: jax.Array, limits: Interval, shape: tuple[int, ...] = ()) -> jax.Array:
    return jax.random.uniform(key, shape, jnp.float32, *limits)

"""The random transformation that turns a classifier into a smoothed classifier."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrobust.defenses.distributions import (
    Distribution,
    Exponential,
    FoldedGaussian,
    Gaussian,
    Laplace,
    Uniform,
)
from jaxrobust.errors import InputError
from jaxrobust.interfaces import DefenseProperties
from jaxrobust.ops import elementary
from jaxrobust.runtime.backend import get_profile
from jaxrobust.runtime.rng import make_per_image_keys
from jaxrobust.runtime.validated_pytrees import register_validated_dataclass
from jaxrobust.transforms import disc_mask, relight, spectral_blur, translate
from jaxrobust.validation import check_layout, check_number, convert_to_float

# The distributions that each component accepts, with its default first. A component's index is
# folded into its PRNG key, so the order is frozen.
DISTRIBUTIONS: dict[str, tuple[type[Distribution], ...]] = {
    "pixel": (Gaussian,),
    "brightness": (Gaussian, Uniform, Laplace),
    "contrast": (Gaussian, Uniform, Laplace),
    "translation": (Gaussian,),
    "blur": (Exponential, Uniform, FoldedGaussian),
}
# Within these, no sample overflows, and float32 still resolves a shift to a fraction of a pixel.
_MAX_SCALES = {"pixel": 1e6, "brightness": 1e6, "contrast": 4.0, "translation": 1e4, "blur": 1e9}


@register_validated_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Smoothing:
    """The random transformation of TSS (Li, Weber et al., CCS 2021). Nothing is clipped.

    It blurs and shifts the image x, and returns eᵏ·(x + b) + ε. The smoothed classifier returns the
    model's most probable class for that result. For each component, a number is the scale of its
    default distribution, 0 disables it, and a distribution object selects another family. The
    scales are pytree leaves, so changing them does not recompile.

    Attributes:
        pixel: The standard deviation of ε in pixel units. ε is Gaussian, and independent for each
            pixel and channel.
        brightness: The distribution of b in pixel units: Gaussian, `Uniform` or `Laplace`.
        contrast: The distribution of k: Gaussian, `Uniform` or `Laplace`.
        translation: The standard deviation of a Gaussian shift along each axis, in pixels. The
            shift is rounded, and wraps around.
        blur: The distribution of a `spectral_blur`'s variance in square pixels: exponential,
            `Uniform` or `FoldedGaussian`. The blur wraps around if there is a translation, and is
            mirrored otherwise.
        disc: Whether to apply a circular mask after the noise, which sets the pixels outside the
            inscribed circle to 0. A rotation certificate then holds for any values in the corners.
    """

    pixel: float = 0.0
    brightness: float | Distribution = 0.0
    contrast: float | Distribution = 0.0
    translation: float = 0.0
    blur: float | Distribution = 0.0
    disc: bool = False

    defense_properties: ClassVar[DefenseProperties] = DefenseProperties(
        aggregation_rule="vote",
        preserves_shape=True,
        has_custom_code=False,
        list_alternative_gradients=lambda _: (),
    )

    def __post_init__(self) -> None:
        for name in DISTRIBUTIONS:
            object.__setattr__(self, name, _check_component(name, getattr(self, name)))
        if self.disc not in (True, False):
            raise InputError(f"Smoothing's disc must be True or False, got {self.disc!r}.")

    @property
    def laws(self) -> dict[str, Distribution]:
        """The distribution of each enabled component, by name."""
        distributions = {}
        for name in DISTRIBUTIONS:
            value = getattr(self, name)
            if type(value) is not float or value:  # A traced scale counts as enabled.
                distributions[name] = _convert_to_distribution(name, value)
        return distributions

    def scaled(self, factor: float) -> Self:
        """Returns a copy in which every scale is multiplied by `factor`."""
        distributions: dict[str, Any] = {
            name: type(distribution)(factor * distribution.scale)
            for name, distribution in self.laws.items()
        }
        return type(self)(**distributions, disc=self.disc)

    def __call__(self, keys: jax.Array, images: ArrayLike) -> jax.Array:
        """Returns one float32 sample of each image.

        Args:
            keys: One PRNG key for each image, or a single key to split.
            images: NHWC, as uint8 or as floats in pixel units.
        """
        images = convert_to_float(jnp.asarray(images))
        check_layout(images.shape)
        return jax.vmap(self._perturb_image)(make_per_image_keys(keys, len(images)), images)

    def __repr__(self) -> str:
        arguments = [f"{name}={getattr(self, name)}" for name in self.laws]
        if self.disc:
            arguments.append("disc=True")
        return f"Smoothing({', '.join(arguments)})"

    def partition_fields(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the pytree's traced fields, which are the enabled components, and the rest."""
        enabled = {name: getattr(self, name) for name in self.laws}
        disabled = {name: 0.0 for name in DISTRIBUTIONS if name not in enabled}
        return enabled, disabled | {"disc": self.disc}

    def _perturb_image(self, key: jax.Array, image: jax.Array) -> jax.Array:
        distributions = self.laws

        def sample_component(name: str, shape: tuple[int, ...] = ()) -> ArrayLike:
            component_key = jax.random.fold_in(key, list(DISTRIBUTIONS).index(name))
            if name not in distributions:
                return jnp.float32(0)
            return distributions[name].sample(component_key, shape)

        if blur := distributions.get("blur"):
            variance = sample_component("blur")
            variance += blur.scale / 2 if isinstance(blur, Uniform) else 0
            image = spectral_blur(image, variance, wrap="translation" in distributions)
        if "translation" in distributions:
            image = translate(image, sample_component("translation", (2,)))
        brightness = sample_component("brightness")
        image = relight(image, brightness, elementary.compute_exp(sample_component("contrast")))
        if "pixel" in distributions and not get_profile().batches_transforms:
            # The same values as for `image.shape`, in a loop that a CPU vectorises.
            flat_noise = sample_component("pixel", (image.size,))
            image += jax.lax.optimization_barrier(flat_noise).reshape(image.shape)
        else:
            image += sample_component("pixel", image.shape)
        return jnp.where(disc_mask(image.shape), image, 0) if self.disc else image


def _check_component(name: str, value: Any) -> float | Distribution:
    """Returns `value` in canonical form: a float if it is 0 or has the default distribution."""
    distribution = _convert_to_distribution(name, value)
    family = type(distribution)
    if family not in DISTRIBUTIONS[name]:
        family_names = " or ".join(x.__name__ for x in DISTRIBUTIONS[name])
        raise InputError(
            f"Smoothing's {name} must be a number or {family_names}, got {distribution}."
        )
    scale = check_number(f"Smoothing's {name}", distribution.scale)
    check_number(f"Smoothing's {name}", scale, 0, _MAX_SCALES[name])
    return scale if family is DISTRIBUTIONS[name][0] or not scale else family(scale)


def _convert_to_distribution(name: str, value: Any) -> Distribution:
    return value if isinstance(value, Distribution) else DISTRIBUTIONS[name][0](value)

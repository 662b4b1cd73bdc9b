"""One transform of a barrage: an image function and the sampler of its parameters."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.interfaces import ImageShape
from jaxrobust.ops.gradients import clip_pixels
from jaxrobust.runtime.tracing import fingerprint_forward, fingerprint_gradient

Parameters = dict[str, Any]  # The keyword arguments of a transform's implementation.

_MAX_HOST_OUTPUT = 16  # A larger pixel value means that the output is scaled to [0, 255].


def _sample_no_parameters(key: jax.Array, image_shape: ImageShape) -> Parameters:
    return {}


@dataclasses.dataclass(frozen=True)
class Transform:
    """A random transform for a `Barrage`, with a `device` implementation, a `host` one, or both.

    Attributes:
        name: An identifier, by which `Barrage.without` and the surrogates refer to it.
        device: A JAX function `(image, **parameters) -> image` of one float32 HWC image.
        draw: The parameter sampler: a JAX function `(key, image_shape) -> parameters`, which
            returns a dict of arrays.
        host: The same function as `device`, on NumPy arrays. It is called from several threads.
        group: A chain holds at most one transform of each group. The default is `name`.
        needs_colour: Whether to omit it for images with one channel.
        smooth: Whether the gradient of `device` is reliable. The gradient mode "combo" uses a
            surrogate where it is not. The default is True unless `host` is given.
        search: An expensive step of `device` that the gradient holds constant, as a function
            `(image, **parameters) -> array`. `device` receives that array as `found=`, and the
            backward pass does not repeat the search.
    """

    name: str
    device: Callable[..., jax.Array] | None = None
    draw: Callable[[jax.Array, ImageShape], Parameters] = _sample_no_parameters
    _: dataclasses.KW_ONLY
    host: Callable[..., np.ndarray] | None = None
    group: str = ""
    needs_colour: bool = False
    smooth: bool | None = None
    search: Callable[..., jax.Array] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise InputError(
                f"A Transform's name must be an identifier such as 'fog', got {self.name!r}."
            )
        implementations = [x for x in (self.device, self.host) if x is not None]
        if not implementations or not all(map(callable, [*implementations, self.draw])):
            raise InputError(
                f"The transform {self.name} needs a function for device= or host=, and a function "
                "for draw=."
            )
        if self.search is not None and not (callable(self.search) and self.device):
            raise InputError(
                f"search= of the transform {self.name} must be a function, and requires device=."
            )
        object.__setattr__(self, "group", self.group or self.name)
        if self.smooth is None:
            object.__setattr__(self, "smooth", self.host is None)

    def parameters(self, key: jax.Array, shape: ImageShape) -> Parameters:
        """Returns the parameters sampled with `key` for an image of the HWC `shape`."""
        parameters = self.draw(key, shape)
        if not isinstance(parameters, dict):
            raise InputError(
                f"draw= of the transform {self.name} must return a dict of keyword arguments, got "
                f"{type(parameters).__name__}."
            )
        return parameters

    def find(self, image: jax.Array, parameters: Parameters) -> jax.Array:
        """Returns the result of `search` for one HWC `image`, with no gradient."""
        assert self.search is not None
        return jnp.asarray(self.search(jax.lax.stop_gradient(image), **parameters))

    def on_device(
        self, image: jax.Array, parameters: Parameters, found: jax.Array | None = None
    ) -> jax.Array:
        """Returns the result of `device`, clipped to [0, 1].

        Args:
            image: One float32 HWC image.
            parameters: A result of the method `parameters`.
            found: The result of `find` for the same arguments. None runs the search, if any.
        """
        return clip_pixels(self.apply_unclipped(image, parameters, found))

    def apply_unclipped(
        self, image: jax.Array, parameters: Parameters, search_result: jax.Array | None = None
    ) -> jax.Array:
        """Returns the float32 result of `on_device` before it is clipped."""
        if self.device is None:
            raise InputError(
                f"The transform {self.name} has no device implementation, and so no exact "
                "gradient. Pass device=, or use gradient='combo' with a surrogate."
            )
        if self.search:
            if search_result is None:
                search_result = self.find(image, parameters)
            parameters = parameters | {"found": search_result}
        output = self.device(image, **parameters)
        self._check_output(output, image.shape)
        return jnp.asarray(output, jnp.float32)

    def on_host(self, image: np.ndarray, parameters: Parameters) -> np.ndarray:
        """Returns the result of `host` for a copy of one HWC `image`, clipped to [0, 1]."""
        assert self.host is not None
        output = self.host(image.copy(), **parameters)
        self._check_output(output, image.shape)
        if output.max() > _MAX_HOST_OUTPUT:
            raise InputError(
                f"{self.name} returned the pixel value {output.max():g}. Divide its result by 255."
            )
        return np.clip(output, 0, 1)

    def _check_output(self, output: Any, image_shape: ImageShape) -> None:
        if np.shape(output) != image_shape or np.dtype(output.dtype).kind in "iu":
            dtype = getattr(output, "dtype", type(output).__name__)
            raise InputError(
                f"{self.name} must return floats in [0, 1] of shape {image_shape}, got {dtype} of "
                f"shape {np.shape(output)}."
            )


@dataclasses.dataclass(frozen=True)
class _FingerprintedTransform(Transform):
    identity: Hashable = dataclasses.field(default=None, kw_only=True)


def fingerprint_transform(transform: Transform, image_shape: ImageShape) -> Transform:
    """Returns a copy that equals an earlier one only if it computes the same for `image_shape`.

    A transform is a static argument of `jit`, which does not compare the values that it captures.
    """

    def sample_and_apply(key: jax.Array, image: jax.Array) -> jax.Array:
        parameters = transform.parameters(key, image_shape)
        return transform.on_device(image, parameters) if transform.device else image

    key = jax.eval_shape(lambda: jax.random.key(0))
    image = jax.ShapeDtypeStruct(image_shape, jnp.float32)
    fingerprints = (
        fingerprint_forward(sample_and_apply, key, image)[0],
        fingerprint_gradient(sample_and_apply, key, image),
    )
    identity = fingerprints if all(fingerprints) else object()
    return _FingerprintedTransform(**vars(transform), identity=identity)


def is_prng_key(parameter: Any) -> bool:
    """Returns whether `parameter` is a typed PRNG key, such as that of a transform's noise."""
    return jax.dtypes.issubdtype(jax.typeof(parameter).dtype, jax.dtypes.prng_key)

"""A network that approximates one transform, so that BPDA can use the network's gradient."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrobust.defenses.barrage.transform import Parameters, Transform, is_prng_key
from jaxrobust.interfaces import ImageShape
from jaxrobust.ops.gradients import straight_through

Variables = Mapping[str, Any]

_PARAMETER_SAMPLE_COUNT = 256


class _SurrogateNetwork(nn.Module):
    """BaRT's surrogate: every convolution after the first also receives the network's input.

    The input has the image's channels, two coordinate planes, and a plane for each parameter.
    """

    widths: tuple[int, ...]
    residual: bool

    @nn.compact
    def __call__(self, images: jax.Array, parameter_vectors: jax.Array, train: bool) -> jax.Array:
        image_count, height, width, channels = images.shape
        axes = (jnp.arange(size, dtype=jnp.float32) * 2 / size - 1 for size in (height, width))
        coordinates = jnp.stack(jnp.meshgrid(*axes, indexing="ij"), axis=-1)
        planes = (
            jnp.broadcast_to(values, (image_count, height, width, values.shape[-1]))
            for values in (coordinates, parameter_vectors[:, None, None])
        )
        inputs = jnp.concatenate([images, *planes], axis=-1)

        def apply_norm_and_relu(features: jax.Array) -> jax.Array:
            return nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(features))

        features = inputs
        for layer_width in self.widths:
            hidden = apply_norm_and_relu(nn.Conv(layer_width, (5, 5), use_bias=False)(features))
            features = jnp.concatenate([hidden, inputs], axis=-1)
        if self.residual:
            return images + nn.Conv(channels, (3, 3), kernel_init=nn.initializers.zeros)(features)
        return apply_norm_and_relu(nn.Conv(channels, (3, 3), use_bias=False)(features))


@dataclasses.dataclass(frozen=True)
class SurrogateArchitecture:
    """The static description of a surrogate, with `init` and `apply` as in Flax.

    Attributes:
        image_shape: The (height, width, channels) that it is trained on and accepts.
        scale_filters: The `Barrage.scale_filters` that it is trained for.
        widths: The channel counts of the hidden layers.
        residual: Whether it learns the change to the image, and so starts as the identity. If not,
            it is the paper's network, which learns the full output.
    """

    image_shape: ImageShape
    scale_filters: bool
    widths: tuple[int, ...]
    residual: bool

    def init(self, key: jax.Array, parameter_vectors: jax.Array) -> Variables:
        """Returns the initial variables.

        Args:
            key: The PRNG key of the weights.
            parameter_vectors: A result of `sample_parameter_vectors`. The variables "low" and
                "span" scale each of its columns to [0, 1]. Both names are checkpoint keys.
        """
        span = jnp.ptp(parameter_vectors, axis=0)
        ranges = {"low": parameter_vectors.min(0), "span": jnp.where(span > 0, span, 1)}
        images = jnp.zeros((1, *self.image_shape), jnp.float32)
        network = _SurrogateNetwork(self.widths, self.residual)
        return {**network.init(key, images, parameter_vectors[:1], False), **ranges}

    def apply(
        self, variables: Variables, images: jax.Array, parameters: Parameters, *, train: bool
    ) -> tuple[jax.Array, Variables]:
        """Returns the unclipped NHWC outputs and, if `train`, the new batch statistics.

        Args:
            variables: A result of `init`, or its trained values.
            images: Float32 NHWC images.
            parameters: The transform's parameters, each with a leading axis over the images.
            train: Whether to normalise with the statistics of this batch.
        """
        parameter_vectors = jax.vmap(_flatten_parameters, axis_size=len(images))(parameters)
        return _SurrogateNetwork(self.widths, self.residual).apply(
            {name: variables[name] for name in ("params", "batch_stats")},
            images,
            (parameter_vectors - variables["low"]) / variables["span"],
            train,
            mutable=["batch_stats"] if train else [],
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Surrogate:
    """A trained approximation of one transform, with frozen batch statistics. It is a pytree."""

    architecture: SurrogateArchitecture = dataclasses.field(metadata={"static": True})
    variables: Variables = dataclasses.field(repr=False)

    def __call__(self, image: jax.Array, parameters: Parameters) -> jax.Array:
        """Returns the approximate transform of one HWC `image` at `parameters`, in [0, 1]."""
        batch = jax.tree.map(lambda x: jnp.asarray(x)[None], (image, parameters))
        outputs, _ = self.architecture.apply(self.variables, *batch, train=False)
        output = outputs[0]
        # An overshoot beyond 0 or 1 is the network's error, and must not zero the gradient.
        return straight_through(jnp.clip(output, 0, 1), output)


def sample_parameter_vectors(transform: Transform, image_shape: ImageShape) -> jax.Array:
    """Returns a fixed sample of a surrogate's parameter inputs, with shape (256, parameters)."""
    keys = jax.random.split(jax.random.key(0), _PARAMETER_SAMPLE_COUNT)
    return jax.vmap(lambda key: _flatten_parameters(transform.parameters(key, image_shape)))(keys)


def _flatten_parameters(parameters: Parameters) -> jax.Array:
    """Returns a 1 followed by the scalar and vector parameters, in the order of their sorted names.

    PRNG keys and per-pixel arrays are omitted. Trained surrogates depend on the order.
    """
    leaves = [x for x in jax.tree.leaves(parameters) if jnp.ndim(x) < 2 and not is_prng_key(x)]
    return jnp.hstack([1.0, *leaves], dtype=jnp.float32)

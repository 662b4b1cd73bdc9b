"""`Architecture`, a network with its input normalisation, and `Model`, which adds the weights."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any, Self

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrobust.data.preprocessing import DEFAULT_PREPROCESSING, Preprocessing
from jaxrobust.errors import InputError, check_choice
from jaxrobust.models.networks import NETWORKS, NetworkSpec, fold_batch_norm
from jaxrobust.plugins import import_callable, is_import_reference
from jaxrobust.validation import check_count, check_number, convert_to_float

Variables = Mapping[str, Any]  # Flax collections: "params", and "batch_stats" for a ResNet.


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A model without its weights.

    Attributes:
        name: A key of `NETWORKS`, or the `FILE.py:NAME` of a `NetworkSpec.constructor`.
        classes: The number of logits.
        image_shape: The (H, W, C) of the images that it is trained on.
        mean: Subtracted by the first layer, in pixel units; one value, or one for each channel.
        std: The first layer's divisor, in the same layout.
        dtype: "float32" or "bfloat16", for the layers between the first layer and the head.
        class_names: The name of each logit, if known.
        spec: The network's constructor and properties, looked up by `name`. An importer that
            builds a network passes it, with a `name` that is neither in `NETWORKS` nor an import
            reference. Equality includes it, so edited code does not reuse a compiled program.
    """

    name: str
    classes: int
    image_shape: tuple[int, ...]
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)
    dtype: str = "float32"
    class_names: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
    spec: NetworkSpec = dataclasses.field(default=None, repr=False, kw_only=True)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        object.__setattr__(self, "spec", _resolve_spec(self.name, self.spec))
        check_choice("The model's dtype", self.dtype, ("float32", "bfloat16"))
        check_count("The number of classes", self.classes, 2, 100_000)
        object.__setattr__(self, "image_shape", tuple(self.image_shape))
        object.__setattr__(self, "class_names", self.class_names and tuple(self.class_names))
        if min(self.image_shape[:2]) < self.spec.min_image_size:
            raise InputError(
                f"The {self.name} network needs a height and width of at least "
                f"{self.spec.min_image_size} px, got image_shape={self.image_shape}."
            )
        channel_count = self.image_shape[-1]
        for name, minimum in (("mean", 0), ("std", 1e-6)):
            values = _check_channel_values(name, getattr(self, name), minimum, channel_count)
            object.__setattr__(self, name, values)

    @property
    def network(self) -> nn.Module:
        return self.spec.constructor(self.classes)

    def init(self, key: jax.Array) -> Variables:
        """Returns randomly initialised variables."""
        return self.network.init(key, jnp.zeros((1, *self.image_shape), jnp.float32), train=False)

    def get_variable_shapes(self) -> Variables:
        """Returns the result of `init` as a tree of `jax.ShapeDtypeStruct`, computing nothing."""
        return jax.eval_shape(self.init, jax.random.key(0))

    def apply(
        self, variables: Variables, images: ArrayLike, *, train: bool, key: jax.Array | None = None
    ) -> tuple[jax.Array, Variables]:
        """Normalises `images` and runs the network.

        Args:
            variables: The weights.
            images: Shape (N, H, W, C), floats in pixel units.
            train: Whether to use and update the batch statistics, and apply any dropout.
            key: For a network with dropout.

        Returns:
            The (N, classes) logits in at least float32, and the updated collections.
        """
        mean = jnp.asarray(self.mean, jnp.float32)
        std = jnp.asarray(self.std, jnp.float32)
        mutable = ["batch_stats"] if train else []
        inputs = ((images - mean) / std).astype(self.dtype)
        logits, updates = self.network.apply(
            self.cast_variables(variables), inputs, train=train, mutable=mutable, rngs=key
        )
        return logits.astype(jnp.promote_types(logits.dtype, jnp.float32)), updates

    def cast_variables(self, variables: Variables) -> Variables:
        """Returns `variables` with "params" in `dtype`, except the head, whose logits would tie."""
        params = variables["params"]
        head_name = self.spec.head_name or _infer_head_name(params)
        backbone = {name: layer for name, layer in params.items() if name != head_name}
        backbone = jax.tree.map(lambda array: array.astype(self.dtype), backbone)
        return {**variables, "params": {**params, **backbone}}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A classifier in inference mode. It is a pytree, so new weights do not recompile.

    Attributes:
        architecture: The network, its normalisation and its class names.
        variables: The weights, which are the pytree's leaves.
        preprocessing: The resize and crop of image files that it expects, for `load_dataset`.
    """

    architecture: Architecture = dataclasses.field(metadata={"static": True})
    variables: Variables = dataclasses.field(repr=False)
    preprocessing: Preprocessing = dataclasses.field(
        default=DEFAULT_PREPROCESSING, repr=False, metadata={"static": True}
    )

    def __call__(self, images: ArrayLike) -> jax.Array:
        """Returns the (N, classes) logits of (N, H, W, C) images: uint8, or in pixel units."""
        images = jnp.asarray(images)
        try:
            return _logits(self, images)
        except flax.errors.ScopeParamShapeError as error:
            raise InputError(
                f"This model was trained on NHWC images of shape {self.architecture.image_shape} "
                f"and cannot take a batch of shape {images.shape}."
            ) from error

    def prepare_for_inference(self, dtype: str = "float32", fold: bool = True) -> Self:
        """Returns the same classifier with its weights on the default device.

        Args:
            dtype: The new `Architecture.dtype`.
            fold: Whether to merge batch normalisation into the convolutions, if the network can.
        """
        architecture = dataclasses.replace(self.architecture, dtype=dtype)
        variables = self.variables
        if fold and architecture.spec.can_fold and "batch_stats" in variables:
            variables = {"params": fold_batch_norm(variables["params"], variables["batch_stats"])}
        # Arrays copied from the host are uncommitted, so users may jit them for any device.
        variables = architecture.cast_variables(jax.device_get(variables))
        return type(self)(architecture, jax.device_put(variables), self.preprocessing)

    def fingerprint(self) -> str:
        """Returns a hash of the weights, the normalisation and any ONNX graph. Runs store it."""
        digest = hashlib.sha256(self.architecture.spec.fingerprint_salt)
        for array in (self.architecture.mean, self.architecture.std, *jax.tree.leaves(self)):
            digest.update(np.asarray(array).tobytes())
        return digest.hexdigest()[:16]


# This function's name is in the stored trace digest of any user-defined code that calls a `Model`.
@jax.jit
def _logits(model: Model, images: jax.Array) -> jax.Array:
    return model.architecture.apply(model.variables, convert_to_float(images), train=False)[0]


def _resolve_spec(name: str, importer_spec: NetworkSpec | None) -> NetworkSpec:
    """Returns the spec of `name`, or `importer_spec` if `name` identifies no network."""
    if is_import_reference(name):
        return NetworkSpec(import_callable(name))
    if importer_spec is not None and name not in NETWORKS:
        return importer_spec
    return NETWORKS[check_choice("The model's name", name, NETWORKS)]


def _check_channel_values(
    name: str, values: Any, minimum: float, channel_count: int
) -> tuple[float, ...]:
    """Returns `values` as 1 or `channel_count` floats in [minimum, 1]."""
    if not isinstance(values, tuple | list):
        values = np.ravel(values).tolist()
    numbers = tuple(check_number(f"The model's {name}", value, minimum, 1) for value in values)
    if len(numbers) not in (1, channel_count):
        raise InputError(
            f"The model's {name} has {len(numbers)} values, "
            f"but the images have {channel_count} channel(s)."
        )
    return numbers


def _infer_head_name(params: Mapping[str, Any]) -> str:
    """Returns the head of a network that declares none; see `NetworkSpec.head_name`."""
    if "head" in params:
        return "head"
    return f"Dense_{sum(name.startswith('Dense_') for name in params) - 1}"

"""Loads user-defined classifiers and defenses, and computes the identity of user-defined code."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.defenses import Transform
from jaxrobust.errors import InputError
from jaxrobust.interfaces import Classifier, Defense
from jaxrobust.models import Architecture
from jaxrobust.models.model import Variables
from jaxrobust.plugins import import_callable
from jaxrobust.runs.code_identity import CodeIdentity
from jaxrobust.runs.digests import hash_json
from jaxrobust.runtime.compilation import jit_program, partition_arrays
from jaxrobust.runtime.fingerprint import fingerprint_jaxpr
from jaxrobust.runtime.jaxprs import iterate_equations, open_jaxpr
from jaxrobust.runtime.tracing import NO_GRADIENT_ERRORS, make_probe_gradient, trace_function

_OPAQUE_PRIMITIVES = ("pallas_call", "ffi_call")  # A trace digest does not fully cover these.
_PROBE_RANGES = ((0.0, 1.0), (0.0, 0.4), (0.6, 1.0), (0.4, 0.6))  # One for each batch of 2 images.


def identify_function(
    function: Callable, image_shape: tuple[int, ...], roots: Sequence[Any]
) -> tuple[CodeIdentity, Any]:
    """Returns the identity of a function of images and of its gradient, and its output's shape.

    Args:
        function: Takes a batch of 2 images.
        image_shape: (height, width, channels).
        roots: The user's functions that define it.
    """
    batches = _make_probe_batches(image_shape)
    digest = hashlib.sha256()

    def update_digest(traced_function: Callable) -> Any:
        """Adds the bytes that format 1 hashed, and returns the shape of the output."""
        trace_digest, callbacks, output_shape = trace_function(traced_function, batches[0])
        digest.update(trace_digest.encode())
        if callbacks != ():
            (outputs,) = _run_batches(traced_function, batches[:1])
            digest.update(np.asarray(outputs, jnp.bfloat16).tobytes())
        return output_shape

    output_shape = update_digest(function)
    with contextlib.suppress(*NO_GRADIENT_ERRORS):
        update_digest(make_probe_gradient(function))
    is_opaque = _is_opaque(function, batches[0])
    identity = CodeIdentity(
        digest.hexdigest()[:16], is_opaque, roots, lambda: _run_batches(function, batches)
    )
    return identity, output_shape


def identify_parametric(
    function: Callable[[Variables, jax.Array], Any],
    architecture: Architecture,
    trace_digest: str,
    roots: Sequence[Any],
) -> CodeIdentity:
    """Returns the identity of a function of a network's variables, whatever their values.

    Args:
        function: Takes the variables and a batch of 2 images.
        architecture: Determines the shapes of both.
        trace_digest: The hash of the function's trace.
        roots: The user's functions that define it.
    """
    shapes = architecture.get_variable_shapes()
    images = _make_probe_batches(architecture.image_shape)[0]

    def compute_outputs() -> Any:
        return _jit_probe(lambda *inputs: function(*inputs))(_make_probe_variables(shapes), images)

    return CodeIdentity(trace_digest, _is_opaque(function, shapes, images), roots, compute_outputs)


def identify_network(architecture: Architecture) -> CodeIdentity:
    """Returns the identity of a user-defined network in inference mode, whatever its weights."""

    def apply_network(variables: Variables, images: jax.Array) -> Any:
        return architecture.apply(variables, images, train=False)

    images = jax.ShapeDtypeStruct((2, *architecture.image_shape), np.float32)
    digest = trace_function(apply_network, architecture.get_variable_shapes(), images)[0]
    roots = [import_callable(architecture.name)]
    return identify_parametric(apply_network, architecture, digest, roots)


def identify_transform(transform: Transform, image_shape: tuple[int, ...]) -> CodeIdentity:
    """Returns the identity of a user-defined transform of images with `image_shape`."""
    if transform.needs_colour:
        image_shape = (*image_shape[:2], 3)
    batches = _make_probe_batches(image_shape)

    def sample_parameters() -> Any:
        return jax.vmap(lambda key: transform.parameters(key, image_shape))(_make_probe_keys())

    def apply_on_device(images: jax.Array) -> jax.Array:
        if transform.device is None:
            return images
        return jax.vmap(transform.on_device)(images, sample_parameters())

    def compute_outputs() -> Any:
        parameters = jax.device_get(_jit_probe(sample_parameters)())
        host_outputs = []
        if transform.host:
            first_parameters = jax.tree.map(lambda leaf: leaf[0], parameters)
            host_outputs = [transform.on_host(batch[0], first_parameters) for batch in batches]
        return [parameters, host_outputs, device_identity.compute_outputs()]

    options = [transform.name, transform.group, transform.needs_colour, transform.smooth]
    roots = [transform.device, transform.draw, transform.host, transform.search, options]
    device_identity = identify_function(apply_on_device, image_shape, roots)[0]
    digest = hash_json(
        [device_identity.trace_digest, trace_function(sample_parameters)[0], options]
    )
    is_opaque = device_identity.is_opaque or bool(transform.host) or _is_opaque(sample_parameters)
    return CodeIdentity(digest, is_opaque, roots, compute_outputs, is_in_format_1=False)


def load_custom_classifier(name: str) -> Classifier:
    """Imports the function that `name` references as "FILE.py:NAME", and returns its result."""
    make_classifier = import_callable(name)
    try:
        classifier = make_classifier()
    except TypeError as error:
        raise InputError(
            f"{name} must take no arguments, and return the classifier: {error}"
        ) from error
    if not callable(classifier):
        raise InputError(f"{name} must return a classifier, got {type(classifier).__name__}.")
    return classifier


@dataclasses.dataclass(frozen=True)
class CustomDefense:
    """A user-defined defense in a stored run. Instances are equal if their code is.

    It declares no `DefenseProperties`, since others than the defaults would change stored samples.

    Attributes:
        name: Its "FILE.py:NAME".
        digest: The hash of its trace.
        function: The imported function of one key per image and a batch of images.
        identity: What the run's settings store for it.
    """

    name: str
    digest: str
    function: Defense
    identity: CodeIdentity = dataclasses.field(compare=False)

    @classmethod
    def from_reference(cls, name: str, image_shape: tuple[int, ...]) -> Self:
        """Imports "FILE.py:NAME" and traces it for images of shape (height, width, channels)."""
        function = import_callable(name)
        keys = _make_probe_keys()
        try:
            identity, _ = identify_function(
                lambda images: function(keys, images), image_shape, [function]
            )
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{name} must take a key for each image and a batch of images, as jax.vmap of a "
                f"(key, image) function does. It raised: {' '.join(str(error).split())[:300]}"
            ) from error
        return cls(name, identity.trace_digest, function, identity)

    def __call__(self, keys: jax.Array, images: jax.Array) -> jax.Array:
        return self.function(keys, images)


def _is_opaque(function: Callable, *arguments: Any) -> bool:
    """Returns whether the digest of the function's trace omits some of what it computes."""
    jaxpr = jax.make_jaxpr(lambda *inputs: function(*inputs))(*arguments)
    fingerprint = fingerprint_jaxpr(jaxpr)
    primitives = {equation.primitive.name for equation in iterate_equations(open_jaxpr(jaxpr))}
    is_complete = fingerprint.details is not None and primitives.isdisjoint(_OPAQUE_PRIMITIVES)
    return bool(fingerprint.callbacks) or not is_complete


def _run_batches(function: Callable, batches: Sequence[np.ndarray]) -> list[Any]:
    arrays, combine = partition_arrays((function,))
    compiled = _jit_probe(lambda arrays, images: combine(arrays)[0](images))
    return [compiled(arrays, images) for images in batches]


def _jit_probe(function: Callable) -> Callable:
    return jit_program(function, Mesh(np.array(jax.local_devices()[:1]), "probe"), runs_once=True)


def _make_probe_batches(image_shape: tuple[int, ...]) -> list[np.ndarray]:
    random = np.random.RandomState(0)  # Its stream is the same in every version of NumPy.
    return [np.float32(random.uniform(low, high, (2, *image_shape))) for low, high in _PROBE_RANGES]


def _make_probe_keys() -> jax.Array:
    return jax.random.split(jax.random.key(0), 2)


def _make_probe_variables(shapes: Variables) -> Variables:
    """Returns fixed weights that depend on no initializer. Vectors may be variances, so are > 0."""
    random = np.random.RandomState(0)

    def sample_leaf(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if leaf.ndim < 2:
            return random.uniform(0.5, 1, leaf.shape).astype(leaf.dtype)
        scale = 1 / math.sqrt(math.prod(leaf.shape[:-1]) or 1)
        return random.normal(0, scale, leaf.shape).astype(leaf.dtype)

    return jax.tree.map(sample_leaf, shapes)

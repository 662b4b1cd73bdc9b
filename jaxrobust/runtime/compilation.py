"""Compiles top-level programs with the backend profile's passes and options, and caches them.

A program that calls user-defined functions is built in three steps:

1. `partition_arrays` takes the arrays out of the functions. They become arguments, so that new
   weights do not recompile.
2. `runtime.tracing` fingerprints what the functions compute now, captured values included.
3. `compile_cached` builds the program, unless it has one with that fingerprint.
"""

import dataclasses
import functools
import os
import platform
import warnings
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrobust.runtime.backend import CompilerOptions, get_compiler_profile, get_profile
from jaxrobust.runtime.cpu_convolutions import rewrite_convolutions
from jaxrobust.runtime.sharding import shard_over_batch

# For each builder, so that small programs do not evict a network. An entry keeps its model alive.
_MAX_CACHED_PROGRAMS = 16
_MAX_CACHED_BUILDERS = 16
_ARRAY_TYPES = (jax.Array, np.ndarray, np.number)
_YNNPACK_OPTION = "xla_cpu_experimental_ynn_fusion_type"


def compile_cached[Program](
    build: Callable[..., Program], *arguments: Hashable, identity: Hashable
) -> Program:
    """Returns `build(*arguments)`, reusing the result of an equal call under the same profile.

    Args:
        build: A module-level function that returns a jitted function, or an object that holds some.
            It must jit a new function object on each call, or JAX's own cache could serve a stale
            trace.
        *arguments: The arguments of `build`, which are compared by equality.
        identity: What the user-defined functions among `arguments` compute, as a result of
            `runtime.tracing`, or () if there are none. With None, which means unknown, the program
            is neither looked up nor stored.
    """
    if identity is None:
        return build(*arguments)
    return _get_program_cache(build)(get_profile(), identity, arguments)


def combine_identities(*identities: Hashable) -> Hashable:
    """Returns one identity for `compile_cached`, which is None if any of `identities` is."""
    return None if any(identity is None for identity in identities) else identities


@functools.lru_cache(maxsize=_MAX_CACHED_BUILDERS)
def _get_program_cache(build: Callable) -> Callable:
    @functools.lru_cache(maxsize=_MAX_CACHED_PROGRAMS)
    def build_program(_profile: Hashable, _identity: Hashable, arguments: tuple) -> Any:
        return build(*arguments)

    return build_program


@dataclasses.dataclass(frozen=True)
class ArrayCombiner:
    """A pytree without its arrays. Calling it with arrays returns the complete pytree.

    Two are equal if they have the same structure and the same other leaves. A leaf can capture
    mutable state, so equality does not show that two compute the same.

    Attributes:
        structure: The structure of the pytree.
        static_leaves: The leaves, with None for each array. This keeps their ids from being reused.
        leaf_keys: The value or the id of each of `static_leaves`.
    """

    structure: Any
    static_leaves: list[Any] = dataclasses.field(compare=False)
    leaf_keys: tuple[Hashable, ...]

    def __call__(self, arrays: list[Any]) -> Any:
        leaves = [
            static_leaf if array is None else array
            for array, static_leaf in zip(arrays, self.static_leaves, strict=True)
        ]
        return jax.tree.unflatten(self.structure, leaves)


def partition_arrays(tree: Any) -> tuple[list[Any], ArrayCombiner]:
    """Returns `(arrays, combine)`, such that `combine(arrays)` is `tree`.

    `arrays` has an entry for each leaf of `tree`, which is None unless the leaf is an array.
    """
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf if isinstance(leaf, _ARRAY_TYPES) else None for leaf in leaves]
    static_leaves = [None if isinstance(leaf, _ARRAY_TYPES) else leaf for leaf in leaves]
    leaf_keys = tuple(
        leaf if isinstance(leaf, int | float | str | MethodType) else id(leaf)
        for leaf in static_leaves
    )
    return arrays, ArrayCombiner(structure, static_leaves, leaf_keys)


def convert_floats_to_arrays[Tree](tree: Tree) -> Tree:
    """Returns `tree` with float32 for its floats, so that a new noise level does not recompile."""
    return jax.tree.map(lambda leaf: np.float32(leaf) if isinstance(leaf, float) else leaf, tree)


def apply_passes[**Arguments, Result](
    function: Callable[Arguments, Result], mesh: Mesh
) -> Callable[Arguments, Result]:
    """Returns `function`, which one device of `mesh` runs, with that device's jaxpr passes."""
    if get_compiler_profile(_get_device(mesh).platform).rewrites_convolutions:
        return rewrite_convolutions(function)
    return function


def shard_program[Replicated, Batch, Output](
    function: Callable[[Replicated, Batch], Output], mesh: Mesh
) -> Callable[[Replicated, Batch], Output]:
    """Returns `shard_over_batch(function, mesh)`, with the devices' jaxpr passes."""
    # The new lambda keeps JAX from reusing the trace of an equal `function`.
    return shard_over_batch(apply_passes(lambda *inputs: function(*inputs), mesh), mesh)


def jit_program(
    function: Callable,
    mesh: Mesh,
    *,
    ynnpack_fusions: str | None = None,
    runs_once: bool = False,
    **jit_options: Any,
) -> Any:
    """Returns `jax.jit(function)` with the compiler options for the devices of `mesh`.

    The result cannot be traced within another program.

    Args:
        function: A top-level program.
        mesh: The devices that will run it.
        ynnpack_fusions: A result of `choose_ynnpack_fusions`, or None for XLA's default. It
            applies to an x86 CPU, unless XLA_FLAGS sets the option.
        runs_once: Whether compile time matters more than run time.
        **jit_options: Passed to `jax.jit`.
    """
    device = _get_device(mesh)
    profile = get_compiler_profile(device.platform)
    requested = profile.run_once_compiler_options if runs_once else profile.compiler_options
    options = dict(_filter_supported_options(requested, device))
    if ynnpack_fusions is not None and _can_set_ynnpack_fusions(ynnpack_fusions, device):
        options[_YNNPACK_OPTION] = ynnpack_fusions
    return jax.jit(function, compiler_options=options, **jit_options)


def _filter_supported_options(options: CompilerOptions, device: Any) -> CompilerOptions:
    supported = tuple(option for option in options if _is_supported(*option, device))
    if unsupported := [option for option in options if option not in supported]:
        message = f"XLA in JAX {jax.__version__} rejects the compiler options {dict(unsupported)}."
        warnings.warn(f"{message} Compiling without them.", stacklevel=3)
    return supported


def _can_set_ynnpack_fusions(fusions: str, device: Any) -> bool:
    return (
        device.platform == "cpu"
        and platform.machine() in ("x86_64", "AMD64")
        and _YNNPACK_OPTION not in os.environ.get("XLA_FLAGS", "")
        and _is_supported(_YNNPACK_OPTION, fusions, device)
    )


@functools.cache
def _is_supported(name: str, value: Hashable, device: Any) -> bool:
    """Returns whether XLA accepts the option. Any release may drop one."""
    sharding = NamedSharding(Mesh([device], "device"), PartitionSpec())
    scalar = jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding)
    try:
        jax.jit(jnp.negative).lower(scalar).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _get_device(mesh: Mesh) -> Any:
    """Returns a device of `mesh` that this process can compile for."""
    process_index = jax.process_index()
    return next(device for device in mesh.devices.flat if device.process_index == process_index)

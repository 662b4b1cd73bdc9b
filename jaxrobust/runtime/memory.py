"""Device memory: its size, a program's need of it, and recovery when it runs out."""

import itertools
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxrobust.errors import InputError
from jaxrobust.runtime.jaxprs import list_inner_jaxprs, open_jaxpr

# For devices that report no limit. A CPU's memory is shared with the host and the other devices.
_ASSUMED_CPU_BYTES = 2**29
_ASSUMED_ACCELERATOR_BYTES = 2**33

_CALL_PRIMITIVES = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
_OUT_OF_MEMORY = re.compile(
    r"out[ _]of[ _]memory|failed to allocate|ALLOC_FAILED|RESOURCE_EXHAUSTED(?!.*shared memory)",
    re.IGNORECASE,
)


def get_memory_limit() -> int:
    """Returns the bytes that the smallest local device may allocate, whatever is in use now."""

    def get_device_limit(device: Any) -> int:
        assumed = _ASSUMED_CPU_BYTES if device.platform == "cpu" else _ASSUMED_ACCELERATOR_BYTES
        return (device.memory_stats() or {}).get("bytes_limit") or assumed

    return min(map(get_device_limit, jax.local_devices()))


def count_bytes(array: Any) -> int:
    """Returns the size of an array or an abstract value, or 0 for a token."""
    return math.prod(array.shape) * array.dtype.itemsize if hasattr(array, "dtype") else 0


def estimate_peak_bytes(jaxpr: Any) -> int:
    """Returns the peak size of the live intermediate values of `jaxpr`, if nothing is fused.

    Only values that depend on its inputs count, so that constants and weights do not.
    """
    jaxpr = open_jaxpr(jaxpr)
    return _analyze_liveness(jaxpr, [True] * len(jaxpr.invars))[0]


def _analyze_liveness(jaxpr: Any, input_flags: list[bool]) -> tuple[int, list[bool]]:
    """Returns the peak bytes that depend on the flagged inputs, and which outputs do."""
    last_uses = {id(x): index for index, equation in enumerate(jaxpr.eqns) for x in equation.invars}
    last_uses |= {id(x): len(jaxpr.eqns) for x in jaxpr.outvars}
    # The caller owns the inputs, so they have no size here.
    live = {id(x): 0 for x in itertools.compress(jaxpr.invars, input_flags)}
    peak = total = 0
    for index, equation in enumerate(jaxpr.eqns):
        flags = [id(x) in live for x in equation.invars]
        if not any(flags):
            continue
        inner_peak, output_flags = _analyze_equation(equation, flags)
        outputs = {
            id(x): count_bytes(x.aval) for x in itertools.compress(equation.outvars, output_flags)
        }
        peak = max(peak, total + max(inner_peak, sum(outputs.values())))
        live |= outputs
        total += sum(outputs.values())
        for variable in (*equation.invars, *equation.outvars):
            if last_uses.get(id(variable), index) == index:
                total -= live.pop(id(variable), 0)
    return peak, [id(x) in live for x in jaxpr.outvars]


def _analyze_equation(equation: Any, input_flags: list[bool]) -> tuple[int, list[bool]]:
    inner_jaxprs = list_inner_jaxprs(equation)
    if equation.primitive.name in _CALL_PRIMITIVES:
        return _analyze_liveness(inner_jaxprs[0], input_flags)
    peak = max(map(estimate_peak_bytes, inner_jaxprs), default=0)
    return peak, [True] * len(equation.outvars)


def retry_with_smaller_chunks[Result](run: Callable[[int], Result], chunk_size: int) -> Result:
    """Returns `run(chunk_size)`, halving `chunk_size` after each out-of-memory error.

    `run` must compile its program and wait for the results, since either can raise the error.

    Raises:
        InputError: If a chunk of one sample does not fit.
    """
    while True:
        try:
            return run(chunk_size)
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either.
            if isinstance(error, InputError) or not _OUT_OF_MEMORY.search(str(error)):
                raise
            if chunk_size == 1:
                raise InputError(
                    "The device ran out of memory at chunk_size=1: one sample of the model and the "
                    "defense does not fit. Free the device's memory, or use smaller images or a "
                    f"16-bit model. XLA reported: {str(error).splitlines()[0]}"
                ) from error
        # Outside the handler, so that the traceback no longer holds the failed attempt's buffers.
        warnings.warn(
            f"The device ran out of memory at chunk_size={chunk_size}. Retrying with "
            f"chunk_size={chunk_size // 2}; pass that to skip this attempt.",
            stacklevel=2,
        )
        chunk_size //= 2

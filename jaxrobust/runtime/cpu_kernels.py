"""Chooses between XLA's two sets of kernels on an x86 CPU, from a network's jaxpr.

YNNPACK, which XLA prefers, takes up to 40% longer than Eigen over a convolution. Its reductions are
several times faster than XLA's own, which matters for a network that pools a large feature map.
The choice involves no timing, so every launch rounds in the same way.
"""

import math
from typing import Any

from jaxrobust.runtime.jaxprs import iterate_equations

NO_FUSIONS = ""
REDUCTION_FUSIONS = "LIBRARY_FUSION_TYPE_REDUCE"

# Without YNNPACK, reducing a value takes about as long as 200 multiply-adds. So at this ratio, the
# reductions add a tenth to the time of the products.
_MAX_MULTIPLY_ADDS_PER_REDUCED_VALUE = 2000
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")


def choose_ynnpack_fusions(jaxpr: Any) -> str:
    """Returns the operations that YNNPACK should run in a program that holds this network."""
    equations = list(iterate_equations(jaxpr))
    reduced_values = sum(
        x.invars[0].aval.size for x in equations if x.primitive.name in _REDUCTIONS
    )
    multiply_adds = sum(map(_count_multiply_adds, equations))
    if 0 < multiply_adds < _MAX_MULTIPLY_ADDS_PER_REDUCED_VALUE * reduced_values:
        return REDUCTION_FUSIONS
    return NO_FUSIONS


def _count_multiply_adds(equation: Any) -> int:
    if equation.primitive.name == "conv_general_dilated":
        summed_axes = equation.params["dimension_numbers"].rhs_spec[1:]
    elif equation.primitive.name == "dot_general":
        summed_axes = equation.params["dimension_numbers"][0][1]
    else:
        return 0
    weight_shape = equation.invars[1].aval.shape
    return equation.outvars[0].aval.size * math.prod(weight_shape[axis] for axis in summed_axes)

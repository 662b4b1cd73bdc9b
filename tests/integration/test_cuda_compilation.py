"""Compiles the main programs for an H100. It needs the `cuda13` extra, and no GPU."""

import importlib.util

import jax
import numpy as np
import pytest

from benchmarks.cuda import hlo
from benchmarks.cuda.compilation import compile_program
from benchmarks.cuda.cost_model import model_cost
from benchmarks.cuda.programs import Programs
from benchmarks.cuda.trip_counts import record_steps
from jaxrobust.models import Architecture

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="no CUDA plugin"),
]


def test_hlo_costs_equal_analytic_values():
    def multiply_repeatedly(matrix, count):
        return jax.lax.fori_loop(0, count, lambda _, x: x @ matrix, matrix)

    matrix = np.zeros((512, 512), np.float32)
    static = compile_program(lambda x: multiply_repeatedly(x, 5), matrix)
    kernels = [(x, n) for x, n in hlo.walk_nodes(static.nodes) if isinstance(x, hlo.Kernel)]
    assert sum(kernel.flop_count * count for kernel, count in kernels) == 5 * 2 * 512**3
    assert static.dynamic_loop_count == 0
    assert compile_program(multiply_repeatedly, matrix, 5).dynamic_loop_count == 1
    (gather,) = compile_program(lambda x, rows: x[rows], matrix, np.arange(8)).nodes
    assert gather.byte_count == 2 * 8 * 512 * 4 + 8 * 4


def test_barrage_gradient_has_few_kernels_and_no_host_loop_in_transforms():
    shape = (224, 224, 3)
    function, arguments = Programs(
        Architecture("resnet50", 1000, shape), 64
    ).make_barrage_gradient()
    program = compile_program(function, *arguments)
    assert program.kernel_count <= 1000
    assert program.dynamic_loop_count == 2
    # A copy of the history in any branch would exceed this many times over.
    assert model_cost(program.nodes, record_steps(64, shape), 224).byte_count < 64 * 300e6


@pytest.mark.parametrize(
    ("name", "expected_loop_count"),
    [
        ("certify_resolvable", 0),
        ("certify_rotation", 0),
        ("attack_smoothing", 0),
        ("train_smoothing", 0),
    ],
)
def test_program_compiles_with_no_other_host_loop(name, expected_loop_count):
    programs = Programs(Architecture("resnet7_slim", 10, (32, 32, 3)), 64)
    function, arguments = getattr(programs, f"make_{name}")()
    assert compile_program(function, *arguments).dynamic_loop_count == expected_loop_count

import jax
import numpy as np

from jaxrobust.models import Architecture
from jaxrobust.runtime import cpu_kernels


def test_ynnpack_runs_reductions_for_network_that_pools_large_map():
    def classify_images(images):
        for channels in (3, 32, 32):
            kernel = np.zeros((32, channels, 3, 3), "f4")
            images = jax.lax.conv(images, kernel, (1, 1), "SAME")
        return images.mean((2, 3))

    jaxpr = jax.make_jaxpr(classify_images)(np.zeros((2, 3, 32, 32), "f4"))
    assert cpu_kernels.choose_ynnpack_fusions(jaxpr) == cpu_kernels.REDUCTION_FUSIONS


def test_ynnpack_runs_nothing_for_resnet():
    architecture = Architecture("resnet20", 10, (32, 32, 3))
    trace = jax.make_jaxpr(lambda *inputs: architecture.apply(*inputs, train=False))
    jaxpr = trace(architecture.get_variable_shapes(), np.zeros((2, 32, 32, 3), "f4"))
    assert cpu_kernels.choose_ynnpack_fusions(jaxpr) == cpu_kernels.NO_FUSIONS

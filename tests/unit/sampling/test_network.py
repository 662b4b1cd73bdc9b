"""Default chunk sizes."""

import jax
import numpy as np
import pytest

from jaxrobust import Barrage
from jaxrobust.models import Architecture, Model
from jaxrobust.runtime import memory
from jaxrobust.runtime.backend import use_profile
from jaxrobust.sampling.network import TracedNetwork

H100_BYTES = 60 * 2**30  # JAX's default limit is 75% of the memory.


def make_network(architecture):
    shapes = architecture.get_variable_shapes()
    variables = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return TracedNetwork(Model(architecture, variables), Barrage(5), architecture.image_shape)


@pytest.fixture(scope="module")
def resnet():
    return make_network(Architecture("resnet50", 1000, (224, 224, 3), dtype="bfloat16"))


@pytest.fixture(scope="module")
def mnist():
    return make_network(Architecture("mnist", 10, (28, 28, 1)))


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: H100_BYTES)
    with use_profile("gpu"):
        yield


def get_chunk_sizes(network):
    return network.choose_forward_chunk_size(), network.choose_gradient_chunk_size()


def test_cpu_chunk_sizes_depend_on_image_size(resnet, mnist):
    with use_profile("cpu"):
        assert get_chunk_sizes(resnet) == (2, 2)
        assert get_chunk_sizes(mnist) == (64, 20)


@pytest.mark.usefixtures("h100")
def test_gpu_chunk_sizes_depend_on_model(resnet, mnist):
    assert get_chunk_sizes(resnet) == (512, 640)
    assert get_chunk_sizes(mnist) == (8192, 8192)


def test_gpu_chunk_sizes_are_small_if_device_reports_no_memory_limit(resnet):
    if jax.default_backend() != "cpu":
        pytest.skip("An accelerator reports its memory.")
    with use_profile("gpu"):
        assert max(get_chunk_sizes(resnet)) <= 16


@pytest.mark.usefixtures("h100")
def test_forward_chunk_size_shrinks_for_small_job(mnist):
    sizes = [mnist.choose_forward_chunk_size(count) for count in (1, 100, 600, 10**6)]
    assert sizes == [32, 128, 2048, 8192]

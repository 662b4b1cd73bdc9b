import gc
import os
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest

# Compiling is most of the tests' time. An empty XLA_FLAGS runs them fully optimised.
FAST_COMPILE_FLAGS = "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 13):  # XLA aborts at a flag that it has dropped.
    FAST_COMPILE_FLAGS += (
        " --xla_cpu_use_new_xtile_lowering=false --xla_llvm_disable_expensive_passes"
    )
os.environ.setdefault("XLA_FLAGS", FAST_COMPILE_FLAGS)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 50, 1000)

# Two devices, so that every test also exercises sharding. test_cli.py tries one and eight.
# JAX_PLATFORMS=cuda,cpu runs them on a GPU instead.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 2)

INTEGRATION_DIRECTORY = Path(__file__).parent / "integration"


def pytest_itemcollected(item):
    if item.path.is_relative_to(INTEGRATION_DIRECTORY):
        item.add_marker("slow")


def pytest_configure(config):
    """The workers and the commands that they launch share a cache, which is not the user's."""
    if cache_directory := os.environ.get("JAXROBUST_TEST_CACHE"):  # Kept between runs.
        os.environ["XDG_CACHE_HOME"] = cache_directory
    elif not hasattr(config, "workerinput"):
        directory = tempfile.TemporaryDirectory()
        config.add_cleanup(directory.cleanup)
        os.environ["XDG_CACHE_HOME"] = directory.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    jax.config.update("jax_compilation_cache_dir", f"{os.environ['XDG_CACHE_HOME']}/jaxrobust")
    jax.config.update("jax_compilation_cache_max_size", 2**31)  # This turns on its lock.


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    """A file of 8 px images in three classes that a network learns in a few steps."""
    rng = np.random.default_rng(0)
    labels = np.arange(48) % 3
    images = 30 + 90 * labels[:, None, None, None] + rng.integers(0, 30, (48, 8, 8, 1))
    path = tmp_path_factory.mktemp("data") / "small.npz"
    np.savez(path, images=images.astype(np.uint8), labels=labels)
    return path

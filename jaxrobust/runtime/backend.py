"""The backend profile: every choice that differs between a CPU and an accelerator.

Code reads a field of `get_profile()`, and never tests the platform to choose a size or an
algorithm. Tests and benchmarks can therefore run an accelerator's code path on a CPU, with
`use_profile` or the environment variable JAXROBUST_PROFILE.
"""

import contextlib
import dataclasses
import os
from typing import NamedTuple

import jax

from jaxrobust.errors import check_choice

PROFILE_VARIABLE = "JAXROBUST_PROFILE"

type CompilerOptions = tuple[tuple[str, bool | int | float | str], ...]  # XLA's names and values.


class ChunkLimits(NamedTuple):
    """Upper bounds on one device's default chunk."""

    samples: int
    pixels: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackendProfile:
    """Sizes, algorithms and compiler options for one kind of device. None changes a sample.

    Attributes:
        name: Its key in `PROFILES`.
        compiler_options: For the programs that hold a network: forward, attack and training.
            This and the next two fields follow the real devices; see `get_compiler_profile`.
        run_once_compiler_options: For a program that runs once, such as weight initialisation.
        rewrites_convolutions: Whether programs go through `runtime.cpu_convolutions`.
        default_product_format: The format to which the device rounds the float32 operands of a
            product or convolution at JAX's default precision.
        forward_chunk: A CPU is fastest while the activations fit its caches. An accelerator needs
            enough work to amortise its launches.
        gradient_chunk: The limits for a pass that keeps its activations.
        limits_chunks_by_memory: Whether default chunks also follow the model's activations and
            the device's memory.
        min_small_job_chunk_size: The default chunk shrinks to fit a small job, but not below this.
        trims_image_transfers: Whether a chunk's unused image slots are created on the device.
        attack_segment_steps: The attack steps in one call of the compiled loop. With 0, the host
            dispatches each step, and the update rules compile apart from the model.
        merges_eot_passes: Whether EoT's two passes over several chunks share one call site of the
            model. That saves a compilation of it, but the first pass then stores activations.
        queued_training_steps: How many steps training dispatches before it reads their metrics.
        batches_transforms: Whether a barrage applies a transform to a tile of several images at
            once, by algorithms with few kernels and no branches. If not, it takes one image at a
            time, by algorithms that minimise the arithmetic.
        uses_pallas_kernels: Whether the transforms' data-dependent loops run in `ops.pallas`
            kernels. A CPU emulates them.
        uses_fft: Whether a spectral filter uses XLA's FFT. If not, it uses matrix products, whose
            precision can be set. That of a TPU's FFT is undocumented and cannot.
        has_accurate_elementary_functions: Whether float32 division, exp, log and powers are
            accurate to a few ULPs by default.
        render_block_values: The number of pixel values that the arc-length bound renders at once.
    """

    name: str
    compiler_options: CompilerOptions
    run_once_compiler_options: CompilerOptions
    rewrites_convolutions: bool
    default_product_format: str
    forward_chunk: ChunkLimits
    gradient_chunk: ChunkLimits
    limits_chunks_by_memory: bool
    min_small_job_chunk_size: int
    trims_image_transfers: bool
    attack_segment_steps: int
    merges_eot_passes: bool
    queued_training_steps: int
    batches_transforms: bool
    uses_pallas_kernels: bool
    uses_fft: bool = True
    has_accurate_elementary_functions: bool = True
    render_block_values: int


_CPU = BackendProfile(
    name="cpu",
    compiler_options=(),
    run_once_compiler_options=(("xla_backend_optimization_level", 1),),  # Four times faster.
    rewrites_convolutions=True,
    default_product_format="float32",
    forward_chunk=ChunkLimits(samples=128, pixels=2**16),
    gradient_chunk=ChunkLimits(samples=20, pixels=2**16),
    limits_chunks_by_memory=False,
    min_small_job_chunk_size=128,
    trims_image_transfers=False,
    attack_segment_steps=0,
    merges_eot_passes=False,
    queued_training_steps=1,
    batches_transforms=False,
    uses_pallas_kernels=False,
    render_block_values=2**18,
)
_GPU = BackendProfile(
    name="gpu",
    compiler_options=(),
    run_once_compiler_options=(),
    rewrites_convolutions=False,
    default_product_format="tensorfloat32",
    forward_chunk=ChunkLimits(samples=8192, pixels=2**25),
    gradient_chunk=ChunkLimits(samples=8192, pixels=2**25),
    limits_chunks_by_memory=True,
    min_small_job_chunk_size=32,
    trims_image_transfers=True,
    attack_segment_steps=16,
    merges_eot_passes=True,
    queued_training_steps=4,
    batches_transforms=True,
    uses_pallas_kernels=True,
    render_block_values=2**24,
)
_TPU = dataclasses.replace(
    _GPU,
    name="tpu",
    default_product_format="bfloat16",
    compiler_options=(),
    uses_pallas_kernels=False,
    uses_fft=False,
    has_accurate_elementary_functions=False,
)
PROFILES = {profile.name: profile for profile in (_CPU, _GPU, _TPU)}

# A user context is part of the key of JAX's tracing caches, so `jit` traces again when it changes.
_forced_profile = jax.make_user_context(None)


def get_profile() -> BackendProfile:
    """Returns the profile of `use_profile`, else of JAXROBUST_PROFILE, else of JAX's backend.

    A backend that is neither a CPU nor a GPU gets the TPU's profile, which needs only XLA.
    """
    if _forced_profile.value is not None:
        return _forced_profile.value
    if name := os.environ.get(PROFILE_VARIABLE):
        check_choice(PROFILE_VARIABLE, name, PROFILES)
        return PROFILES[name]
    return PROFILES.get(jax.default_backend(), _TPU)


def get_compiler_profile(platform: str) -> BackendProfile:
    """Returns the profile whose compiler options and passes suit devices of `platform`.

    That is `get_profile()`, unless it is another platform's: a CPU that runs the GPU's algorithms
    still has a CPU's compiler.
    """
    profile = get_profile()
    native = PROFILES.get("gpu" if platform in ("cuda", "rocm") else platform, _TPU)
    return profile if profile.name == native.name else native


def use_profile(profile: BackendProfile | str) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which this thread uses `profile`, or the one of that name."""
    if isinstance(profile, str):
        check_choice("profile", profile, PROFILES)
        profile = PROFILES[profile]
    return _forced_profile(profile)

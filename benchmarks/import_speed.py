"""Times imported models. Once their exports are cached, it needs no PyTorch.

python -m benchmarks.import_speed [--h100]
"""

import functools
import sys
import time
from collections.abc import Callable

import jax
import numpy as np
from absl import app, flags

from benchmarks.cuda.compilation import compile_program
from benchmarks.timing import format_target, measure_interleaved, time_call
from jaxrobust import load_model
from jaxrobust.models import Model
from jaxrobust.runtime import sharding
from jaxrobust.runtime.compilation import jit_program, shard_program
from jaxrobust.runtime.cpu_kernels import choose_ynnpack_fusions

_VIT = flags.DEFINE_string("vit", "hf://google/vit-base-patch16-224", "A ViT-B.")
_IMPORTED = flags.DEFINE_string("imported", "hf://microsoft/resnet-50", "An exported ResNet-50.")
_NATIVE = flags.DEFINE_string("native", "timm/resnet50.tv_in1k", "A built-in ResNet-50.")
_H100 = flags.DEFINE_bool("h100", False, "Whether to compile the ViT. It needs the cuda13 extra.")

_BATCH_SIZE = 4


def compute_logits(model: Model, images: jax.Array) -> jax.Array:
    return model(images)


def compute_gradient(model: Model, images: jax.Array) -> jax.Array:
    return jax.grad(lambda x: jax.nn.logsumexp(model(x), 1).sum())(images)


def make_cpu_timer(function: Callable, model: Model) -> Callable[[], float]:
    """Returns a timer of CPU seconds per image, for `function` as the library would compile it."""
    mesh = sharding.make_local_mesh()
    shape = (_BATCH_SIZE * mesh.size, *model.architecture.image_shape)
    images = np.random.default_rng(0).random(shape, np.float32)
    fusions = choose_ynnpack_fusions(jax.make_jaxpr(model)(images))
    program = jit_program(shard_program(function, mesh), mesh, ynnpack_fusions=fusions)
    program(model, images).block_until_ready()

    def measure_seconds() -> float:
        start = time.process_time()
        program(model, images).block_until_ready()
        return (time.process_time() - start) / len(images)

    return measure_seconds


def main(_: list[str]) -> None:
    start = time.process_time()
    seconds, vit = time_call(functools.partial(load_model, _VIT.value))
    print(
        f"Loading the ViT: {time.process_time() - start:.1f} CPU s, {seconds:.1f} s of wall time. "
        f"PyTorch was imported: {'torch' in sys.modules}."
    )
    models = [load_model(_IMPORTED.value), load_model(_NATIVE.value)]
    for function in (compute_logits, compute_gradient):
        imported, native = measure_interleaved(*(make_cpu_timer(function, x) for x in models))
        print(f"{function.__name__}: {imported:.3f} CPU s per image imported, {native:.3f} native.")
        print(
            format_target(f"{imported / native:.2f} times, at most 1.2", imported <= 1.2 * native)
        )
    if _H100.value:
        images = np.zeros((64, *vit.architecture.image_shape), np.float32)
        program = compile_program(compute_logits, vit.prepare_for_inference("bfloat16"), images)
        print(
            f"The ViT's bfloat16 logits compile for an H100 in {program.cpu_seconds:.0f} CPU s, "
            f"to {program.kernel_count} kernels."
        )


if __name__ == "__main__":
    app.run(main)

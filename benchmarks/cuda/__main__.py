"""Compiles each public path for an H100, with no GPU, and prints its size and a modelled time.

usage: JAX_PLATFORMS=cpu python -m benchmarks.cuda [--samples=64,256] [--size=224] [PROGRAM ...]

Kernels and loops are those of the compiled program. Launches, host waits and bytes are those of
one run, with the trip counts of a real batch. The time is a model, and no measurement.
"""

import warnings

from absl import app, flags, logging

from benchmarks.cuda.compilation import compile_program
from benchmarks.cuda.cost_model import model_cost
from benchmarks.cuda.programs import PROGRAM_NAMES, Programs
from benchmarks.cuda.trip_counts import record_steps
from benchmarks.timing import ARCHITECTURES

_SAMPLES = flags.DEFINE_list("samples", ["256"], "The passes of the network in one program.")
_SIZE = flags.DEFINE_enum(
    "size", "224", [str(size) for size in ARCHITECTURES], "The image size in pixels."
)
_COLUMNS = (
    "samples",
    "kernels",
    "loops",
    "launches",
    "waits",
    "GB",
    "temp MiB",
    "CPU-s",
    "model ms",
)


def main(arguments: list[str]) -> None:
    if unknown := set(arguments[1:]) - set(PROGRAM_NAMES):
        raise app.UsageError(f"Unknown programs {sorted(unknown)}. Choose from {PROGRAM_NAMES}.")
    logging.set_verbosity(logging.ERROR)
    warnings.simplefilter("ignore")
    architecture = ARCHITECTURES[int(_SIZE.value)]
    print(f"{architecture.name} in bfloat16 at {_SIZE.value} px. The last column is a MODEL.")
    print(" " * 20 + "".join(f"{name:>10}" for name in _COLUMNS))
    for sample_count in map(int, _SAMPLES.value):
        programs = Programs(architecture, sample_count)
        passes = record_steps(sample_count, architecture.image_shape)
        for name in arguments[1:] or PROGRAM_NAMES:
            function, inputs = getattr(programs, f"make_{name}")()
            program = compile_program(function, *inputs)
            cost = model_cost(program.nodes, passes, int(_SIZE.value))
            counts = sample_count, program.kernel_count, program.dynamic_loop_count
            cells = [f"{count:,}" for count in (*counts, cost.launch_count, cost.host_wait_count)]
            cells += [f"{cost.byte_count / 1e9:.1f}", f"{program.temporary_bytes / 2**20:,.0f}"]
            cells += [f"{program.cpu_seconds:.0f}", f"{cost.seconds * 1e3:.1f}"]
            print(f"{name:<20}" + "".join(f"{cell:>10}" for cell in cells), flush=True)


if __name__ == "__main__":
    app.run(main)

"""The time and the peak memory of an EoT gradient through a barrage of five transforms."""

import multiprocessing
import resource
from collections.abc import Callable

import jax
import numpy as np

from benchmarks.timing import Comparison, format_target, measure_gradient_floor, time_call
from jaxrobust import Barrage, Threat, attack
from jaxrobust.attacks import Attack, EoT, Loss, Task
from jaxrobust.attacks.executor import AttackExecutor
from jaxrobust.configs import get_config
from jaxrobust.defenses.surrogate import Surrogate, SurrogateArchitecture, sample_parameter_vectors
from jaxrobust.models import Architecture, Model
from tests.reference.photographs import load_photographs
from tests.reference.random_models import make_random_model, make_random_variables


def make_attack_timer(
    model: Model, defense: Barrage, images: np.ndarray, threat: Threat
) -> tuple[float, Callable[[Attack], float]]:
    """Returns the seconds of a first step, and a function that times an attack per sample."""
    task = Task.pose(jax.random.key(0), images, np.zeros(len(images), int), threat=threat)
    executor = AttackExecutor(model, defense, None, images.shape, None)
    first_step_seconds = time_call(lambda: executor.run(Attack(steps=1), task))[0]

    def measure_per_sample(attack: Attack) -> float:
        sample_count = len(images) * attack.steps * attack.estimator.samples
        return time_call(lambda: executor.run(attack, task))[0] / sample_count

    return first_step_seconds, measure_per_sample


def benchmark_eot_gradient(architecture: Architecture) -> Comparison:
    """Times PGD steps with 10 samples, against host transforms with a surrogate for each.

    The weights are random, which does not change the work.
    """
    model = make_random_model(architecture)
    shape = architecture.image_shape
    is_cpu = jax.default_backend() == "cpu"
    images_per_device = 1 + 2**11 // shape[0] ** 2 if is_cpu else 2**19 // shape[0] ** 2
    images = load_photographs(shape)[np.arange(jax.local_device_count() * images_per_device) % 4]
    threat = Threat(linf=16 / 255)
    steps = 6 if shape[0] > 100 else 40

    first_step_seconds, measure = make_attack_timer(model, Barrage(5), images, threat)
    floor = measure_gradient_floor(model)
    seconds = measure(Attack(Loss("ce", "loss"), steps=steps))
    mean_logits_seconds = measure(Attack(Loss("ce", "logits"), steps=steps))
    floor = min(floor, measure_gradient_floor(model))
    host_barrage = Barrage(5, backend="host", gradient="bpda", surrogates=_make_surrogates(shape))
    baseline = make_attack_timer(model, host_barrage, images, threat)[1](Attack(steps=steps // 6))
    notes = [
        f"the first step takes {first_step_seconds:.0f} s with compilation; a loss of the mean "
        f"logits takes {mean_logits_seconds:.3g} ({mean_logits_seconds / floor:.2f} of the floor)",
        format_target("at most 1.4 times the floor", seconds <= 1.4 * floor),
        format_target("at least 5 times faster than the paper's method", baseline >= 5 * seconds),
    ]
    name = f"EoT gradient, {architecture.name}, {shape[0]} px, per sample"
    return Comparison(name, seconds, baseline, floor, notes)


def benchmark_eot_peak_memory() -> str:
    """Measures an attack on one image with 100 and with 1,000 samples, each in its own process."""
    arguments = [(sample_count, jax.local_device_count()) for sample_count in (100, 1000)]
    # A spawned process would inherit this one's peak.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        small_peak, large_peak = pool.starmap(_measure_peak_bytes, arguments, 1)
    ratio = large_peak / small_peak
    return (
        f"peak memory with 100 EoT samples {small_peak / 2**20:,.0f} MiB, "
        f"with 1,000 {large_peak / 2**20:,.0f} MiB"
        f"\n    {format_target(f'within 1.2 times ({ratio:.2f})', ratio <= 1.2)}"
    )


def _measure_peak_bytes(sample_count: int, device_count: int) -> int:
    jax.config.update("jax_num_cpu_devices", device_count)
    shape = (32, 32, 3)
    attack(
        make_random_model(Architecture("resnet20", 10, shape)),
        load_photographs(shape)[:1],
        [0],
        key=jax.random.key(0),
        threat=Threat(linf=8 / 255),
        defense=Barrage(5),
        attacks=Attack(Loss("linear", "logits"), EoT(sample_count), steps=2),
        checks=False,
    )
    device_bytes = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return device_bytes or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _make_surrogates(shape: tuple[int, ...]) -> dict[str, Surrogate]:
    widths = get_config("surrogates").surrogate.widths
    network = SurrogateArchitecture(shape, True, widths, residual=False)
    surrogates = {}
    for transform in Barrage().members():
        shapes = jax.eval_shape(
            lambda x=transform: network.init(jax.random.key(0), sample_parameter_vectors(x, shape))
        )
        surrogates[transform.name] = Surrogate(network, make_random_variables(shapes))
    return surrogates

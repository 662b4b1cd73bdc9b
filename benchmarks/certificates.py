"""The path test and its length bound, against the TSS paper's procedure."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import cbook
from PIL import Image, ImageOps

from benchmarks.timing import Comparison, format_target, measure_forward_floor, time_call
from jaxrobust import Anchors, Smoothing, Threat, certify, transforms
from jaxrobust.certification.geometric.anchors import make_anchor_intervals
from jaxrobust.certification.geometric.arc_length import ArcLengthBound
from jaxrobust.certification.geometric.lipschitz import AnchorIntervals, bound_anchor_distances
from jaxrobust.certification.geometric.warps import Rotation
from jaxrobust.data import Dataset
from jaxrobust.models import Model
from jaxrobust.validation import convert_to_float


def benchmark_path_method(
    model: Model, data: Dataset, threat: Threat, baseline_images: int
) -> Comparison:
    """The path test on all of `data`, and the anchors at the paper's settings on its start.

    With no `baseline_images`, the anchors cover the easiest tenth of one image's range, at the
    paper's spacing, and their cost is multiplied by ten.
    """
    smoothing = Smoothing(pixel=0.12, disc=bool(threat.rotation))

    def run_certify(subset: Dataset, **options: object) -> tuple[float, np.ndarray, np.ndarray]:
        options = {"key": jax.random.key(0), "threat": threat, "smoothing": smoothing, **options}
        seconds, result = time_call(
            lambda: certify(model, subset.images, subset.labels, ids=subset.ids, **options)
        )
        return seconds / len(subset), result.forward_passes, result.certified_correct

    baseline_data = data[: baseline_images or 1]
    first_call_seconds = run_certify(data[:1])[0]
    initial_floor = measure_forward_floor(model)
    seconds, passes, correct = run_certify(data)
    floor = min(initial_floor, measure_forward_floor(model)) * passes.mean()
    path_seconds, path_passes, path_correct = run_certify(baseline_data)
    range_fraction = 1 if baseline_images else 0.1
    reduced_threat = Threat(
        rotation=range_fraction * threat.rotation, scaling=range_fraction * threat.scaling
    )
    anchor_results = run_certify(baseline_data, method="anchors", threat=reduced_threat)
    anchor_seconds, anchor_passes = (cost / range_fraction for cost in anchor_results[:2])
    pass_ratio = anchor_passes.sum() / path_passes.sum()
    notes = [
        f"{correct.sum()} of {len(data)} certified and correct, {passes.mean():,.0f} passes each; "
        f"the first image took {first_call_seconds:.1f} s with compilation",
        f"on the first {len(baseline_data)}: anchors certify {anchor_results[2].sum()} with "
        f"{anchor_passes.mean():,.0f} passes and {anchor_seconds:.1f} s each"
        f"{'' if baseline_images else ' (ten times a tenth of the range)'}, the path test "
        f"{path_correct.sum()} with {path_passes.mean():,.0f} and {path_seconds:.2f} s",
        format_target(f"at least 50 times fewer passes ({pass_ratio:.0f})", pass_ratio >= 50),
        format_target("within 1.3 times the floor", seconds <= 1.3 * floor),
    ]
    return Comparison(f"certify {threat}, per digit", seconds, anchor_seconds, floor, notes)


def benchmark_sequential_test(model: Model, data: Dataset) -> Comparison:
    """The sequential test of an ℓ₂ ball, against the papers' 100,000 samples for each image."""
    options = {
        "key": jax.random.key(0),
        "threat": Threat(l2=0.12),
        "smoothing": Smoothing(pixel=0.12),
    }
    run = functools.partial(certify, model, **options)
    first_call_seconds, _ = time_call(lambda: run(data.images[:1]))
    seconds, result = time_call(lambda: run(data.images, data.labels))
    fixed, _ = time_call(lambda: run(data.images[:1], method="fixed", max_draws=20_000))
    passes = result.forward_passes.mean()
    notes = [
        f"{result.certified_correct.sum()} of {len(data)} certified and correct, {passes:,.0f} "
        f"passes each; the first image took {first_call_seconds:.1f} s with compilation",
        "baseline: five times 20,000 fixed samples of one image",
        format_target(
            f"at least 50 times fewer passes ({100_100 / passes:.0f})", 50 * passes <= 100_100
        ),
    ]
    floor = measure_forward_floor(model) * passes
    return Comparison(
        f"certify {options['threat']}, per digit", seconds / len(data), 5 * fixed, floor, notes
    )


def benchmark_arc_length(photo: str | None) -> Comparison:
    """Bounds the path of a 224 px photograph over ±30°. The floor renders it once per segment."""
    source = photo or cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    with Image.open(source) as file:
        image = convert_to_float(np.asarray(ImageOps.fit(file.convert("RGB"), (224, 224))))
    warp = Rotation(-30, 30)

    def compute_arc_lengths() -> list:
        return ArcLengthBound(warp, image.shape, disc=True).start_batch(image[None])[0]()

    first_call_seconds, (arc,) = time_call(compute_arc_lengths)
    seconds, _ = time_call(compute_arc_lengths)
    angles = np.linspace(-30, 30, 4 * len(arc.parameters), dtype=np.float32)
    true_length = float(_compute_polygon_length(image, angles))
    floor = time_call(lambda: _compute_polygon_length(image, angles))[0] / 4

    count, subinterval_count, _ = Anchors().resolve(warp, image.shape)
    intervals = make_anchor_intervals(warp, image.shape, count)
    sample = AnchorIntervals(*(column[::1000] for column in intervals))
    bound = functools.partial(bound_anchor_distances, warp, image, sample, subinterval_count, True)
    bound()
    baseline = time_call(bound)[0] * len(intervals.low) / len(sample.low)
    ratio = arc.length[-1] / true_length
    notes = [
        f"baseline: the two-level bound, extrapolated from {len(sample.low)} of its "
        f"{len(intervals.low):,} intervals",
        format_target(
            f"under 20 s with compilation ({first_call_seconds:.1f})", first_call_seconds < 20
        ),
        format_target(f"within 1.15 of the true length ({ratio:.3f})", 1 <= ratio <= 1.15),
    ]
    return Comparison("bound a 224 px path over ±30°", seconds, baseline, floor, notes)


@jax.jit
def _compute_polygon_length(image: jax.Array, angles: jax.Array) -> jax.Array:
    """The length of the polygon through the rotated images, a lower bound on the true length."""

    def add_chord(previous: jax.Array, angle: jax.Array) -> tuple[jax.Array, jax.Array]:
        current = transforms.rotate(image, angle, disc=True)
        return current, jnp.linalg.norm(current - previous)

    return jax.lax.scan(add_chord, transforms.rotate(image, angles[0], disc=True), angles[1:])[
        1
    ].sum()

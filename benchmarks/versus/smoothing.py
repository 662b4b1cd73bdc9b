"""ℓ₂ certification beside ART's randomized smoothing, on the same weights, images and cores."""

import functools

import jax
import numpy as np
import torch
from absl import app, flags, logging
from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing
from scipy import stats

from benchmarks.timing import ARCHITECTURES, format_target, measure_interleaved, time_call
from benchmarks.versus.networks import TorchNetwork, convert_to_torch
from jaxrobust import Smoothing, Threat, certify, load_model
from jaxrobust.data import load_dataset
from jaxrobust.models import Model
from jaxrobust.sampling.statistics import format_accuracy
from tests.reference.random_models import make_random_model

_RUN = flags.DEFINE_string("run", None, "A run of the MNIST network, trained under --sigma.")
_DATA = flags.DEFINE_string("data", None, "Its test images, of which every 20th is taken.")
_SIGMA = flags.DEFINE_float("sigma", 0.25, "The noise.")
_RADIUS = flags.DEFINE_float("radius", 0.5, "The radius to certify.")

_ALPHA, _PEER_SAMPLES, _SCREENING_SAMPLES = 0.001, 100_000, 2000


def _make_art_certifier(model: Model, image: np.ndarray):
    """ART's radii as a function of images and samples, at the batch size that suits it best."""
    architecture = model.architecture
    smoothed = PyTorchRandomizedSmoothing(
        TorchNetwork(model),
        torch.nn.CrossEntropyLoss(),
        convert_to_torch(image).shape[1:],
        architecture.classes,
        sample_size=100,
        scale=_SIGMA.value,
        alpha=_ALPHA,
        device_type="cpu",
    )

    def run(images: np.ndarray, sample_count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        return smoothed.certify(convert_to_torch(images).numpy(), sample_count, size)

    sizes = [max(2**x // image[0, ..., 0].size, 1) for x in (15, 16, 17, 18, 19)]
    batch = convert_to_torch(image.repeat(2 * sizes[-1], 0)).numpy()
    probe = functools.partial(smoothed._predict_classifier, batch, training_mode=False)
    seconds = {x: min(time_call(lambda x=x: probe(x))[0] for _ in range(2)) for x in sizes}
    return functools.partial(run, size=min(seconds, key=seconds.__getitem__))


def _run_certify(model: Model, images: np.ndarray, labels=None, radius: float = 0.01, **options):
    threat = Threat(l2=radius)
    smoothing = Smoothing(pixel=_SIGMA.value)
    options |= {"key": jax.random.key(0), "alpha": _ALPHA}
    return certify(model, images, labels, threat=threat, smoothing=smoothing, **options)


def compare_fixed_samples(architecture) -> str:
    """Times a few seconds of samples on random weights, alternating the two libraries."""
    model = make_random_model(architecture).prepare_for_inference()
    image = np.random.default_rng(0).random((1, *architecture.image_shape), np.float32)
    sample_count = max(
        2**24 // image[0, ..., 0].size // (8 if architecture.name == "resnet50" else 1), 20
    )
    theirs = functools.partial(_make_art_certifier(model, image), image, sample_count)
    ours = functools.partial(_run_certify, model, image, method="fixed", max_draws=sample_count)
    first = time_call(ours)[0]
    seconds = measure_interleaved(
        lambda: time_call(ours)[0], lambda: time_call(theirs)[0], round_count=3
    )
    return (
        f"{image.shape[1]} px, {sample_count + 100:,} samples: ours {seconds[0]:.2f} s "
        f"({first:.1f} with compilation), ART {seconds[1]:.2f} s; "
        + format_target(
            f"at least as fast ({seconds[1] / seconds[0]:.2f})", seconds[0] <= seconds[1]
        )
    )


def compare_given_radius(model: Model, images: np.ndarray, labels: np.ndarray) -> str:
    """ART would take hours on all images, so it gets only those that we did not certify.

    Counting all the others as its successes bounds its accuracy from above. An image whose vote
    rate is too low in a short run, at significance 1e-6, is excluded from the long run.
    """
    art = _make_art_certifier(model, images[:1])
    radius = _RADIUS.value
    seconds, result = time_call(lambda: _run_certify(model, images, labels, radius))
    theirs = time_call(lambda: art(images[:1], _PEER_SAMPLES))[0]
    uncertified = np.flatnonzero(~result.certified_correct)
    votes = _run_certify(
        model,
        images[uncertified],
        method="fixed",
        max_draws=_SCREENING_SAMPLES,
        ids=len(images) + uncertified,
    )
    predictions, successes, _ = np.transpose(votes.votes.counts)
    p_values = stats.binom.cdf(successes, _SCREENING_SAMPLES, stats.norm.cdf(radius / _SIGMA.value))
    candidates = uncertified[(predictions == labels[uncertified]) & (p_values > 1e-6)]
    predictions, radii = (
        art(images[candidates], _PEER_SAMPLES) if len(candidates) else (labels[:0], np.zeros(0))
    )
    gain = 100 * np.sum((predictions == labels[candidates]) & (radii >= radius)) / len(images)
    ratio = theirs * len(images) / seconds
    lines = [
        f"radius {radius}: ours certifies {format_accuracy(result.certified_correct)} in "
        f"{seconds / len(images):.3f} s and {result.forward_passes.mean():,.0f} passes an image, "
        f"with compilation; ART takes {theirs:.1f} s, and was also run on {len(candidates)} more",
        format_target(f"at least 20 times faster ({ratio:.0f})", ratio >= 20),
        format_target(f"ART certifies at most 0.4 points more ({gain:.1f})", gain <= 0.4),
    ]
    return "\n    ".join(lines)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    jax.config.update("jax_num_cpu_devices", torch.get_num_threads())
    if _RUN.value:
        data = load_dataset(_DATA.value)[::20]
        print(
            compare_given_radius(load_model(_RUN.value), data.images / np.float32(255), data.labels)
        )
    for architecture in ARCHITECTURES.values():
        print(compare_fixed_samples(architecture), flush=True)


if __name__ == "__main__":
    app.run(main)

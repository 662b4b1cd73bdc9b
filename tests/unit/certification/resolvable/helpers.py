"""The worst-case classifier of a resolvable threat, on an image that reveals the parameters."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrobust import Smoothing, Threat, certify
from jaxrobust.certification.resolvable.bounds import make_resolvable_problem

# A black channel, a white one and a wave, from which all four parameters can be recovered.
PROBE_WIDTH = 32
_OMEGA = 2 * np.pi / PROBE_WIDTH
_WAVE = 0.5 + 0.5 * np.cos(_OMEGA * np.arange(PROBE_WIDTH))
PROBE_IMAGE = np.stack([0 * _WAVE, 0 * _WAVE + 1, _WAVE], -1)[None].astype(np.float32)
_COMPONENTS = ("blur", "translation", "contrast", "brightness")


def make_unclipped_problem(threat_fields, smoothing_fields, alpha=0.001):
    threat = Threat(**threat_fields, clip=False)
    return make_resolvable_problem(threat, Smoothing(**smoothing_fields), alpha)


def recover_parameters(images):
    """Returns the blur, shift, log contrast and brightness that turn PROBE_IMAGE into `images`."""
    black, white, wave = jnp.moveaxis(images[:, 0], -1, 0)
    factor = (white - black).mean(1)
    peak = jnp.fft.fft(wave)[:, 1] / factor / (PROBE_WIDTH / 4)
    blur = -2 * jnp.log(abs(peak)) / _OMEGA**2
    shift = jnp.round(jnp.angle(peak) / _OMEGA)
    return blur, shift, jnp.log(factor), black.mean(1) / factor


def _compute_score(weights, blur, shift, log_contrast, brightness):
    features = blur, shift, log_contrast, brightness, brightness**2
    return sum(weight * x for weight, x in zip(weights, features, strict=True))


def _classify_by_score(weights, min_blur, threshold, images):
    parameters = recover_parameters(images)
    is_wrong = (parameters[0] >= min_blur) & (_compute_score(weights, *parameters) > threshold)
    return jnp.stack([is_wrong, ~is_wrong], 1).astype(float)


def make_score_classifier(weights, min_blur, threshold):
    """Returns a classifier that predicts 0 if the blur and the weighted score are high, else 1."""
    return jax.tree_util.Partial(
        _classify_by_score, *map(np.float32, (weights, min_blur, threshold))
    )


def _make_worst_case_classifier(threat, smoothing, rng):
    """Returns the Neyman-Pearson classifier, and its failure rate on the clean image.

    It is wrong on half of the samples of the strongest attack, and on the fewest clean ones.
    """
    uniform_start = 0 if threat.blur else -0.5
    samplers = {
        "gaussian": rng.standard_normal,
        "exponential": rng.standard_exponential,
        "laplace": lambda count: rng.laplace(size=count),
        "uniform": lambda count: rng.random(count) + uniform_start,
        "folded_gaussian": lambda count: abs(rng.standard_normal(count)),
    }
    clean = np.zeros((4, 400_000))
    variances = np.full(4, np.inf)
    for row, component in enumerate(_COMPONENTS):
        if distribution := smoothing.laws.get(component):
            clean[row] = distribution.scale * samplers[distribution.name](clean.shape[1])
            variances[row] = distribution.scale**2
    clean[1] = clean[1].round()
    blur, shift, contrast, brightness = (threat.range(name)[1] for name in _COMPONENTS)
    _, shift_variance, contrast_variance, brightness_variance = variances
    factor = 1 + contrast
    log_contrast = math.log1p(contrast)
    attacked = clean / [[1], [1], [1], [factor]] + [[blur], [shift], [log_contrast], [brightness]]
    # The score is the log likelihood ratio. For a blur alone, any increasing function will do.
    weights = np.float32(
        [
            1 if threat.parts == ("blur",) else 0,
            shift / shift_variance,
            log_contrast / contrast_variance,
            brightness * factor**2 / brightness_variance,
            (1 - factor**2) / (2 * brightness_variance),
        ]
    )
    threshold = np.quantile(_compute_score(weights, *attacked), 0.5) - 1e-4
    min_blur = blur or -1
    failure_rate = np.mean((clean[0] >= min_blur) & (_compute_score(weights, *clean) > threshold))
    return make_score_classifier(weights, min_blur, threshold), failure_rate


def assert_worst_case_is_rarely_certified(threat_fields, smoothing_fields, key, rng):
    """Checks both resolvable methods where every certificate is false, and on a smaller threat."""
    alpha = 0.2
    problem = make_unclipped_problem(threat_fields, smoothing_fields, alpha)
    threat = problem.threat
    model, failure_rate = _make_worst_case_classifier(threat, problem.smoothing, rng)
    # Rounding a shift to integers makes the Gaussian bound slightly loose.
    min_ratio = 0.75 if threat.parts == ("translation",) else 0.97
    assert min_ratio < problem.compute_tolerance() / failure_rate < 1.015

    copies = np.repeat(PROBE_IMAGE[None], 150, 0)
    options = {"key": key, "smoothing": problem.smoothing, "alpha": alpha, "max_draws": 500}
    options["chunk_size"] = 1024  # So that the three calls use one compilation.
    assert certify(model, copies, threat=threat, **options).certified.mean() <= alpha
    fixed = certify(model, copies, threat=threat, method="fixed", **options)
    assert fixed.certified.sum() <= stats.binom.ppf(0.999, len(copies), alpha)
    successes = np.array([count.successes for count in fixed.votes.counts])
    assert 1 - successes.mean() / 500 == pytest.approx(failure_rate, abs=0.006)

    sizes = {name: np.multiply(getattr(threat, name), 0.4).tolist() for name in threat.parts}
    sizes["translation"] = math.ceil(threat.translation / 3)
    smaller_threat = Threat(**sizes, padding=threat.padding, clip=False)
    assert certify(model, copies[:20], threat=smaller_threat, **options).certified.mean() >= 0.9

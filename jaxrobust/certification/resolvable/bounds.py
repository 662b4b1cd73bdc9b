"""Neyman-Pearson bounds for threats that only shift the smoothing distribution's parameters."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
from scipy import optimize, special

from jaxrobust.certification.clipping import make_error_with_clip_hint, make_saturating_path
from jaxrobust.certification.resolvable import contrast_bound
from jaxrobust.certification.result import get_primary_component
from jaxrobust.defenses import Smoothing
from jaxrobust.defenses.distributions import Gaussian
from jaxrobust.errors import InputError
from jaxrobust.threats.threat import Threat, check_translation

# For each resolvable component of a threat, the field of `Smoothing` whose distribution it shifts.
NOISE_BY_COMPONENT = {
    "l2": "pixel",
    "blur": "blur",
    "translation": "translation",
    "brightness": "brightness",
    "contrast": "contrast",
}

_ROUNDING_FACTOR = 1 + 1e-6  # The device rounds every scale to float32.
_RELATIVE_SIZES = 1.01 ** np.arange(-463, 464)  # From 0.01 to 100 times the noise's scale.


@dataclasses.dataclass(frozen=True)
class ResolvableProblem:
    """A resolvable threat and a smoothing that covers it. `make_resolvable_problem` checks them."""

    threat: Threat
    smoothing: Smoothing
    alpha: float

    @property
    def primary_component(self) -> str:
        return get_primary_component(self.threat)

    def compute_tolerance(self, max_size: float = math.inf) -> float:
        """Returns the clean failure rate below which a class keeps its majority under all attacks.

        Args:
            max_size: Limits the primary component to this distance from the identity.
        """
        low, high = self.threat.range(self.primary_component)
        return _compute_tolerance(self, max(low, -max_size), min(high, max_size), True)

    def compute_radius(self, failure_rate: float) -> float:
        """Returns the largest size of the primary component whose tolerance exceeds `failure_rate`.

        The other components have their full size. The result may lie outside the threat's range.
        """

        def compute_slack(size: float, use_joint_bound: bool = False) -> float:
            return _compute_tolerance(self, -size, size, use_joint_bound) - failure_rate

        max_size = 0.99 if self.primary_component == "contrast" else math.inf
        scale = self.smoothing.laws[NOISE_BY_COMPONENT[self.primary_component]].scale
        size = _find_last_positive(compute_slack, scale, max_size)
        if not (self.threat.contrast and self.smoothing.brightness):
            return size
        # The joint bound is slow, so all images use its cached values on one grid.
        grid = np.minimum(scale * _RELATIVE_SIZES, max_size).tolist()
        count = bisect.bisect(grid, False, key=lambda x: compute_slack(x, True) <= 0)
        return max(size, grid[count - 1]) if count else size


def is_resolvable(threat: Threat) -> bool:
    """Returns whether `threat` is a combination of components that these bounds can cover."""
    components = set(threat.parts)
    allowed = {"l2", "brightness"} if threat.l2 else set(NOISE_BY_COMPONENT)
    return bool(components) and components <= allowed and not make_saturating_path(threat)


def make_resolvable_problem(
    threat: Threat, smoothing: Smoothing | None, alpha: float
) -> ResolvableProblem:
    """Returns the problem for a `threat` whose components are keys of `NOISE_BY_COMPONENT`.

    Raises:
        InputError: Unless smoothing an attacked image equals smoothing the clean image with
            shifted parameters.
    """
    assert smoothing is not None
    distributions = smoothing.laws
    if threat.translation and not threat.wraps:
        raise InputError(
            "Black padding loses pixels, so smoothing cannot certify it. "
            'Pass smoothing=None to evaluate every shift, or use padding="wrap".'
        )
    check_translation(threat)
    if threat.clips_transformation:
        raise make_error_with_clip_hint(
            f"There is no certificate from votes on the clean image for {threat}, because it "
            "clips the attacked image. Pixel noise, such as Smoothing(pixel=0.12), certifies "
            "one of clipped brightness and contrast, without blur or translation.",
            threat,
        )
    for component in threat.parts:
        if (noise := NOISE_BY_COMPONENT[component]) not in distributions:
            raise InputError(
                f"Certifying {threat} needs {noise} noise, such as "
                f"Smoothing({noise}={max(map(abs, threat.range(component))):g})."
            )
    if threat.blur and threat.wraps != ("translation" in distributions):
        raise InputError(
            f"The blurs of {threat} and {smoothing} differ at the image's edges. A smoothing's "
            'wraps if it has a translation, and a threat\'s also if padding="wrap".'
        )
    if threat.l2 and set(distributions) - {"pixel", "brightness"}:
        raise InputError(f"l2 is certified with pixel and brightness noise alone: {smoothing}.")
    if threat.contrast and not isinstance(smoothing.brightness, float):
        raise InputError(f"With contrast, any brightness noise must be Gaussian: {smoothing}.")
    return ResolvableProblem(threat, smoothing, alpha)


def _find_last_positive(function: Callable[[float], float], start: float, limit: float) -> float:
    """Returns a point just below the root of a decreasing `function` on [0, `limit`].

    The search starts at `start`. The result is 0 if `function` has no positive value.
    """
    if function(0) <= 0:
        return 0.0
    upper = min(start, limit)
    while function(upper) > 0:
        if upper == limit:
            return limit
        upper = min(2 * upper, limit)
    point = optimize.brentq(function, 0, upper, xtol=1e-300, rtol=1e-9)
    step = 1e-9
    while function(point) <= 0:
        point *= max(1 - step, 0)
        step *= 2
    return point


@functools.lru_cache(maxsize=2**14)
def _compute_tolerance(
    problem: ResolvableProblem, low: float, high: float, use_joint_bound: bool
) -> float:
    """Returns the minimum clean probability of an event that has probability ½ under some attack.

    The components are independent, so going from the attacked distribution to the clean one takes
    a step for each, and all the Gaussian ones take one step together.

    Args:
        problem: The threat and smoothing.
        low: The minimum of the primary component, as a change from the identity.
        high: Its maximum.
        use_joint_bound: Whether to also compute the slow, tighter bound for contrast.
    """
    distributions = problem.smoothing.laws
    threat = problem.threat
    ranges = {component: threat.range(component) for component in threat.parts}
    ranges[problem.primary_component] = low, high
    if threat.contrast:
        min_change, max_change = ranges["contrast"]
        ranges["contrast"] = math.log1p(min_change), math.log1p(max_change)
    shift_ranges = {
        NOISE_BY_COMPONENT[component]: (_ROUNDING_FACTOR * lower, _ROUNDING_FACTOR * upper)
        for component, (lower, upper) in ranges.items()
    }
    gaussian_shifts = {}  # In standard deviations.
    other_shifts = {}
    for noise, (lower, upper) in shift_ranges.items():
        if isinstance(distributions[noise], Gaussian):
            gaussian_shifts[noise] = max(-lower, upper) / distributions[noise].scale
        else:
            other_shifts[noise] = max(-lower, upper)

    if (gaussian_shifts | other_shifts).get("contrast") and "brightness" in distributions:
        is_contrast_gaussian = gaussian_shifts.pop("contrast", None) is not None
        brightness_shift = gaussian_shifts.pop("brightness", 0.0)
        attacks = contrast_bound.ContrastAttacks(
            *shift_ranges["contrast"],
            brightness_shift=brightness_shift,
            shift_per_contrast=1 / distributions["contrast"].scale if is_contrast_gaussian else 0,
            other_shift=math.hypot(*gaussian_shifts.values()),
        )
        probability = contrast_bound.compute_two_step_bound(attacks)
        if use_joint_bound:
            probability = max(probability, contrast_bound.compute_joint_bound(attacks))
    else:
        probability = float(special.ndtr(-math.hypot(*gaussian_shifts.values())))
    for noise, shift in other_shifts.items():
        probability = distributions[noise].compute_min_probability(probability, shift)
    return probability

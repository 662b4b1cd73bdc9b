"""The table of certification methods, and the choice of a method for a threat."""

from jaxrobust.certification.base import CertificationMethod, Request
from jaxrobust.certification.clipping import make_error_with_clip_hint
from jaxrobust.certification.enumeration import EnumerationMethod
from jaxrobust.certification.geometric.anchors import AnchorMethod, Anchors
from jaxrobust.certification.geometric.path_method import PathMethod
from jaxrobust.certification.resolvable.fixed_sample import FixedSampleMethod
from jaxrobust.certification.resolvable.sequential import SequentialMethod
from jaxrobust.defenses import Smoothing
from jaxrobust.errors import InputError, check_choice
from jaxrobust.threats.threat import Threat
from jaxrobust.validation import check_alpha

# The default for a threat is the first method that supports it, so add new methods at the end.
# Runs store these names.
METHODS: dict[str, type[CertificationMethod]] = {
    "sequential": SequentialMethod,
    "fixed": FixedSampleMethod,
    "enumerate": EnumerationMethod,
    "path": PathMethod,
    "anchors": AnchorMethod,
}

_SUPPORTED_THREATS = (
    "certify takes one of rotation, scaling and a path, alone or with brightness and l2; "
    "brightness, alone or with l2; contrast, alone or clipped with l2; l2; a translation; or with "
    "clip=False, any of blur, translation, brightness and contrast."
)


def make_method(
    threat: Threat,
    smoothing: Smoothing | None,
    alpha: float,
    image_shape: tuple[int, ...],
    method: str | Anchors | None = None,
    max_draws: int | None = None,
) -> CertificationMethod:
    """Returns the method for these arguments of `certify`, validated but not yet compiled.

    Args:
        threat: The attacks to cover.
        smoothing: The noise of the smoothed classifier, or None to certify the model itself.
        alpha: The permitted probability of a false statement about one image.
        image_shape: (height, width, channels).
        method: A key of `METHODS`, an `Anchors`, or None for the threat's default method.
        max_draws: The sample budget, or None for the method's default.

    Raises:
        InputError: If the arguments cannot give a certificate. The message names a valid choice.
    """
    if not isinstance(threat, Threat):
        raise InputError(f"threat must be a Threat(...), got {threat!r}.")
    if smoothing is not None and type(smoothing) is not Smoothing:
        raise InputError(f"Certificates need smoothing=Smoothing(...), got {smoothing!r}.")
    alpha = check_alpha(alpha)
    supported_names = _list_supported_methods(threat, smoothing)
    options = None
    if isinstance(method, Anchors):
        options = method
        method = "anchors"
    name = supported_names[0] if method is None else check_choice("method", method, METHODS)
    if name not in supported_names:
        raise make_error_with_clip_hint(
            f"For {threat} with {smoothing or 'no smoothing'}, the method must be "
            f"{' or '.join(supported_names)}, got {name!r}.",
            threat,
        )
    return METHODS[name](Request(threat, smoothing, alpha, image_shape, name, max_draws, options))


def _list_supported_methods(threat: Threat, smoothing: Smoothing | None) -> list[str]:
    """Returns the names of the applicable methods in table order, or raises InputError if none."""
    names = [name for name, method in METHODS.items() if method.supports(threat)]
    if not names:
        message = f"There is no certificate for {threat}: {_SUPPORTED_THREATS}"
        if threat.linf:
            message += " An L∞ budget ε lies within l2=ε·√(height·width·channels)."
        raise InputError(message)
    if smoothing is None:
        names = [name for name in names if not METHODS[name].requires_smoothing]
    if not names:
        raise InputError(
            f"{threat} needs smoothing=Smoothing(...). Only a translation can be certified with "
            "smoothing=None, by enumeration."
        )
    return names

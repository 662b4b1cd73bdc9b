"""Reduces a clipped change of brightness or contrast to a `Path`, and explains the alternative."""

from jaxrobust.certification.result import Span
from jaxrobust.errors import InputError
from jaxrobust.threats.parametric import Path, make_saturating_contrast, saturating_brightness
from jaxrobust.threats.threat import Threat

_RESOLVABLE_TRANSFORMATIONS = ("blur", "translation", "brightness", "contrast")


def make_saturating_path(threat: Threat) -> Path | None:
    """Returns the path of a threat whose only transformation is clipped brightness or contrast."""
    components = set(threat.parts) - {"l2"}
    if not threat.clips_transformation or components not in ({"brightness"}, {"contrast"}):
        return None
    span = Span.from_threat(threat)
    if threat.brightness:
        return saturating_brightness((span.low, span.high))
    return make_saturating_contrast(span.low, span.high)


def make_error_with_clip_hint(message: str, threat: Threat) -> InputError:
    """Returns an InputError with `message`, which also suggests `clip=False` if that would help."""
    components = [name for name in _RESOLVABLE_TRANSFORMATIONS if name in threat.parts]
    if not (threat.clips_transformation and components) or (threat.contrast and threat.l2):
        return InputError(message)
    scales = [f"{name}={max(map(abs, threat.range(name))):g}" for name in components]
    if len(components) < len(threat.parts):
        scales.insert(0, "pixel=0.12")
    return InputError(
        f"{message} For TSS's certificate, which is about images that are not clipped to [0, 1], "
        f"pass clip=False and use Smoothing({', '.join(scales)}).",
        parameter="clip",
    )

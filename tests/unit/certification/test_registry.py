import numpy as np
import pytest

from jaxrobust import InputError, Laplace, Path, Smoothing, Status, Threat, Uniform, certify
from jaxrobust.certification.registry import METHODS, make_method
from tests.reference import oracles
from tests.unit.certification.toy_method import HoeffdingMethod

SHAPE = (4, 4, 1)
FADE_PATH = Path(lambda image, t: image * t, lambda image, *_: image, 0.5, 1, 1)


@pytest.mark.parametrize(
    ("threat", "smoothing", "expected"),
    [
        (Threat(l2=0.1), Smoothing(pixel=1), "sequential"),
        (Threat(translation=1), Smoothing(translation=1), "sequential"),
        (Threat(translation=1), None, "enumerate"),
        (Threat(brightness=0.1, clip=False), Smoothing(brightness=1), "sequential"),
        (Threat(brightness=0.1), Smoothing(pixel=1), "path"),
        (Threat(rotation=5, l2=0.1), Smoothing(pixel=1), "path"),
        (Threat(path=FADE_PATH), Smoothing(pixel=1), "path"),
    ],
    ids=str,
)
def test_make_method_chooses_default_for_threat(threat, smoothing, expected):
    method = make_method(threat, smoothing, 0.001, SHAPE)
    assert method.request.method == expected
    assert type(method) is METHODS[expected]


@pytest.mark.parametrize(
    ("threat_fields", "noise", "options", "message"),
    [
        ({"blur": 1}, {"pixel": 1}, {}, r"needs blur noise, such as Smoothing\(blur=1\)"),
        ({"blur": 1}, {"blur": 1, "translation": 1}, {}, "differ at the image's edges"),
        ({"blur": 1, "padding": "wrap"}, {"blur": 1}, {}, "differ at the image's edges"),
        ({"translation": 1, "padding": "black"}, {"translation": 1}, {}, "smoothing=None"),
        ({"l2": 1}, {"pixel": 1, "contrast": 1}, {}, "pixel and brightness noise alone"),
        ({"l2": 1, "blur": 1}, {"pixel": 1, "blur": 1}, {}, "no certificate"),
        ({"contrast": 0.1}, {"contrast": 1, "brightness": Laplace(1)}, {}, "must be Gaussian"),
        ({"rotation": 1}, {"pixel": 1, "contrast": 1}, {}, "brightness noise alone"),
        ({"rotation": 1}, {"pixel": 1, "brightness": Uniform(1)}, {}, "Gaussian pixel and"),
        ({"rotation": 1}, {"pixel": 1}, {"method": "fixed"}, "must be path or anchors"),
        ({"path": FADE_PATH}, {"pixel": 1}, {"method": "anchors"}, "must be path,"),
        ({"blur": 1}, {"blur": 1}, {"method": "path"}, "must be sequential or fixed"),
        ({"blur": 1}, None, {}, "Only a translation"),
        ({"translation": 1}, None, {"method": "fixed"}, "no smoothing, the method must be enum"),
        ({"translation": 1}, {"pixel": 1}, {"method": "enumerate"}, "takes smoothing=None"),
        ({"translation": 0.9}, None, {}, "contains no shift"),
        ({"translation": 0.9}, {"translation": 2}, {}, "contains no shift"),
        ({"blur": 36}, {"blur": Uniform(35)}, {}, "billions of samples"),
        ({"blur": 36}, {"blur": 10}, {"max_draws": 502}, "at least 503"),
        ({"blur": 36}, {"blur": 10}, {"max_draws": 10, "method": "fixed"}, "at least 503"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_make_method_raises_input_error_without_proof(threat_fields, noise, options, message):
    threat = Threat(**threat_fields, clip=False)
    smoothing = Smoothing(**noise) if noise else None
    with pytest.raises(InputError, match=message):
        make_method(threat, smoothing, 0.001, SHAPE, **options)


@pytest.mark.parametrize(
    ("threat", "method", "expected_radius"),
    [(Threat(l2=1), "hoeffding", 0.5), (Threat(linf=0.25), None, 0.125)],
    ids=["by_name", "default_for_new_threat"],
)
def test_certify_runs_newly_registered_method(threat, method, expected_radius, key, monkeypatch):
    """The decision boundary is at a distance of 0.5 in ℓ₂, and of 0.125 in L∞."""
    monkeypatch.setitem(METHODS, "hoeffding", HoeffdingMethod)
    model = oracles.make_linear_classifier(np.full(SHAPE, 0.25), -0.5)
    options = {"key": key, "smoothing": Smoothing(pixel=0.5), "chunk_size": 256}
    images = np.zeros((1, *SHAPE), np.float32)
    result = certify(model, images, threat=threat, method=method, **options)
    assert (result.label[0], result.status[0]) == (1, Status.LOW_VOTES)
    assert 0.6 * expected_radius < result.radius[0] < expected_radius
    assert result.forward_passes[0] == 1100

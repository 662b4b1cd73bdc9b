import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node

from jaxrobust import InputError, load_model
from jaxrobust.models.importers.onnx.operators import OPERATORS
from jaxrobust.models.loading import import_model
from jaxrobust.runtime.jaxprs import iterate_equations
from tests.unit.models.importers.onnx.helpers import (
    IMAGE_SHAPE,
    NO_NORMALISATION,
    WEIGHTS,
    compute_expected_logits,
    write_classifier,
    write_graph,
)

POOLING_NODES = [make_node("GlobalAveragePool", ["features"], ["y"])]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def images(rng):
    return rng.random((4, *IMAGE_SHAPE), np.float32)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 3},
        {"batch_size": "N", "nhwc": True},
        {"last": "Softmax"},
        {"save_as_external_data": True, "size_threshold": 100},
    ],
    ids=str,
)
def test_load_model_reproduces_logits_at_another_batch_size(path, images, options):
    write_classifier(path, **options)
    model = load_model(path, mean=0.25, std=0.5)
    assert model.architecture.image_shape == IMAGE_SHAPE
    expected = compute_expected_logits((images - 0.25) / 0.5)
    np.testing.assert_allclose(model(images), expected, atol=1e-4)


def test_gradient_matches_finite_difference(path, images, rng):
    model = load_model(write_classifier(path, 3), **NO_NORMALISATION)
    gradient = jax.jit(jax.grad(lambda model, x: model(x).sum(), argnums=1))(model, images)
    step = 1e-5 * rng.normal(size=images.shape)
    change = compute_expected_logits(images + step) - compute_expected_logits(images - step)
    assert np.vdot(np.asarray(gradient), step) == pytest.approx(change.sum() / 2, rel=1e-3)


def test_weights_are_leaves_with_declared_shapes(path):
    model = load_model(write_classifier(path), **NO_NORMALISATION)
    assert sum(x.size for x in jax.tree.leaves(model)) == sum(x.size for x in WEIGHTS.values())
    declared = model.architecture.get_variable_shapes()
    assert jax.tree.map(np.shape, declared) == jax.tree.map(np.shape, model.variables)


def test_bfloat16_applies_to_all_layers_except_head(path, images):
    model = load_model(write_classifier(path), dtype="bfloat16", **NO_NORMALISATION)
    dtypes = {
        equation.primitive.name: equation.outvars[0].aval.dtype
        for equation in iterate_equations(jax.make_jaxpr(model)(images))
    }
    assert dtypes["conv_general_dilated"] == dtypes["tanh"] == "bfloat16"
    assert dtypes["dot_general"] == "float32"
    np.testing.assert_allclose(model(images), compute_expected_logits(images), atol=0.1)


def test_fingerprint_and_equality_cover_graph(path):
    first, second, other = (
        load_model(write_classifier(path, activation=name), **NO_NORMALISATION)
        for name in ("Tanh", "Tanh", "Relu")
    )
    assert first.fingerprint() == second.fingerprint() != other.fingerprint()
    assert first.architecture == second.architecture != other.architecture


def test_load_model_requires_image_shape_for_dynamic_size(path, images):
    write_classifier(path, size=("H", "W"))
    with pytest.raises(InputError, match="Pass image_shape"):
        load_model(path, **NO_NORMALISATION)
    model = load_model(path, image_shape=IMAGE_SHAPE, **NO_NORMALISATION)
    np.testing.assert_allclose(model(images), compute_expected_logits(images), atol=1e-4)
    with pytest.raises(InputError, match=r"image_shape=\(6, 5, 3\), got \(5, 6, 3\)"):
        model(images.transpose(0, 2, 1, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "does not state the normalisation"),
        ({"image_shape": (8, 8, 3)}, "neither NCHW nor NHWC"),
        ({"image_shape": (8, 8)}, "image_shape must be"),
    ],
)
def test_load_model_rejects_invalid_arguments(path, options, message):
    with pytest.raises(InputError, match=message):
        load_model(write_classifier(path), **options)


def test_import_model_rejects_fine_tuning(path):
    with pytest.raises(InputError, match="Only a built-in network can be fine-tuned"):
        import_model(write_classifier(path), (0, 1), fine_tuning=True)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (make_node("Det", ["x"], ["features"]), "unsupported ONNX operators: Det"),
        (make_node("Relu", ["x"], ["features"], domain="custom"), r"operators: custom\.Relu"),
        (make_node("Relu", ["x"], ["features"], slope=1.0), "Relu node.*attribute slope"),
        (make_node("Gelu", ["x"], ["features"], approximate="x"), "Gelu node.*approximate='x'"),
        (make_node("Tile", ["x", "x"], ["features"]), "input 1 determines a shape"),
        (make_node("Relu", ["absent"], ["features"]), "Relu node.*'absent'"),
        (make_node("Softmax", ["x"], ["features"], axis=0), "rest of the batch"),
    ],
)
def test_load_model_names_cause_of_rejection(path, node, message):
    write_graph(path, [node, *POOLING_NODES], [2, 3, 4, 4], {})
    with pytest.raises(InputError, match=message):
        load_model(path, **NO_NORMALISATION)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ("y", "flat")}, "one output, but it has 2"),
        ({"outputs": ("features",)}, r"shape \(1, 4, 6, 5\)"),
        ({"opset": 6}, "opset 6"),
        ({"batch_size": 2**30}, "exceeds"),
    ],
)
def test_load_model_rejects_invalid_graph(path, options, message):
    with pytest.raises(InputError, match=message):
        load_model(write_classifier(path, **options), **NO_NORMALISATION)


@pytest.mark.parametrize("contents", [b"", b"version https://git-lfs.github.com/spec/v1"])
def test_load_model_rejects_corrupt_file(path, contents):
    path.write_bytes(contents)
    with pytest.raises(InputError, match="not a valid ONNX file"):
        load_model(path, **NO_NORMALISATION)


@pytest.mark.parametrize("kind", ["relative", "absolute", "symlink"])
def test_load_model_rejects_external_data_outside_directory(tmp_path, kind):
    options = {"save_as_external_data": True, "size_threshold": 100, "location": "data"}
    path = write_classifier(tmp_path / "model.onnx", **options)
    model = onnx.load(path, load_external_data=False)
    directory = tmp_path / "inner"
    directory.mkdir()
    (directory / "link").symlink_to(tmp_path / "data")
    location = {"relative": "../data", "absolute": str(tmp_path / "data"), "symlink": "link"}[kind]
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = location
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="not a valid ONNX file"):
        load_model(directory / "model.onnx", **NO_NORMALISATION)


def test_load_model_rejects_import_that_differs_from_onnx_runtime(path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Softsign", OPERATORS["Tanh"])
    write_classifier(path, activation="Softsign")
    for _ in range(2):  # A failed check is not cached.
        with pytest.raises(InputError, match="outputs differ from its source's"):
            load_model(path, **NO_NORMALISATION)


def test_second_load_skips_check(path, monkeypatch):
    expected = load_model(write_classifier(path), **NO_NORMALISATION).fingerprint()
    monkeypatch.delattr(onnxruntime, "InferenceSession")
    assert load_model(path, **NO_NORMALISATION).fingerprint() == expected

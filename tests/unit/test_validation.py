"""Invalid arguments of the public functions raise an InputError that names the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import Anchors, InputError, Smoothing, Threat, certify, predict
from jaxrobust.data import load_dataset
from jaxrobust.validation import derive_ids
from tests.reference.oracles import make_linear_classifier

IMAGES = np.random.default_rng(0).random((2, 6, 6, 3), np.float32)
MODEL = make_linear_classifier(np.ones((6, 6, 3)), 20)
NOISE = Smoothing(pixel=0.5)


def call_certify(**changes):
    arguments = {"model": MODEL, "images": IMAGES, "key": jax.random.key(0), "smoothing": NOISE}
    return certify(**arguments | {"threat": Threat(rotation=5)} | changes)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.linspace(-2.4, 2.7, 216).reshape(IMAGES.shape), r"-2.4 to 2.7.*first layer"),
        (IMAGES * 255, "Divide by 255"),
        ((IMAGES * 255).astype(int), "uint8"),
        (IMAGES * np.nan, "NaN"),
        (IMAGES.transpose(0, 3, 1, 2), r"NHWC.*transpose\(0, 2, 3, 1\)"),
        (IMAGES[..., 0], r"NHWC.*\[\.\.\., None\]"),
        (IMAGES[0], r"NHWC.*image\[None\]"),
        (np.zeros((2, 6, 6, 4)), "alpha channel"),
        (IMAGES[:0], "no images"),
        ([IMAGES[0], IMAGES[0, 1:]], "same size"),
    ],
)
def test_certify_and_predict_reject_invalid_images(images, message, key):
    with pytest.raises(InputError, match=message):
        call_certify(images=images)
    with pytest.raises(InputError, match=message):
        predict(MODEL, images, key=key)


def test_derive_ids_ignores_dtype_memory_layout_and_order():
    images = np.uint8(255 * IMAGES)
    expected = derive_ids(images)
    assert expected.dtype == np.int32
    assert expected.min() >= 0
    np.testing.assert_array_equal(derive_ids(np.asfortranarray(images / 255)), expected)
    np.testing.assert_array_equal(derive_ids(images[::-1]), expected[::-1])


def test_derive_ids_resolves_collisions_and_wraps_around(monkeypatch):
    checksums = iter([2**32 - 1, 0, 2**31 - 1, 1, 0])
    monkeypatch.setattr("zlib.crc32", lambda _: next(checksums))
    assert derive_ids(np.zeros((5, 2, 2, 1))).tolist() == [2**31 - 1, 0, 1, 2, 3]


@pytest.mark.numerical
def test_predict_returns_same_scores_for_uint8_float64_and_jax_arrays(key):
    stored = (IMAGES * 255).astype(np.uint8)
    model = make_linear_classifier(np.ones((6, 6, 3)), 54)
    expected = predict(model, stored / 255, key=key).scores
    for images in (stored, jnp.asarray(stored), list(stored / 255)):
        actual = predict(model, images, key=key).scores
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": [0, 2]}, "Label 2 is outside the model's 2 classes"),
        ({"labels": [0, -1]}, "between 0 and"),
        ({"labels": [0]}, "2 images but 1 labels"),
        ({"labels": [0.5, 1]}, "must be integers"),
        ({"labels": ["cat", "dog"]}, "must be integers"),
        ({"labels": np.eye(2)}, "one-hot"),
        ({"ids": [3, 3]}, "the same noise"),
        ({"key": 0}, r"jax.random.key\(0\)"),
        ({"alpha": 0.999}, "use 0.001"),
        ({"alpha": 0}, "between 1e-15 and 0.5"),
        ({"method": "anchor"}, "one of sequential, fixed"),
        ({"method": Anchors(count=10**9)}, "count must be between"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"threat": 30}, "must be a Threat"),
        ({"smoothing": lambda keys, images: images}, "need smoothing=Smoothing"),
        ({"threat": Threat()}, "certify takes one of rotation"),
        ({"threat": Threat(rotation=5, scaling=0.1)}, "alone or with brightness and l2"),
        ({"threat": Threat(rotation=5, contrast=0.1)}, "no certificate"),
        ({"threat": Threat(scaling=0.1, blur=1)}, "no certificate"),
        ({"threat": Threat(scaling=0.1, translation=1)}, "no certificate"),
        ({"threat": Threat(rotation=5, linf=0.01)}, "lies within l2"),
        (
            {"threat": Threat(rotation=5, brightness=0.2, clip=False)},
            r"Smoothing\(pixel=0.5, brightness=0.2\)",
        ),
        ({"smoothing": Smoothing(brightness=0.2)}, "needs pixel noise"),
        ({"threat": Threat(rotation=5, l2=100)}, "would need billions"),
        (
            {"threat": Threat(rotation=5, l2=100), "method": "anchors"},
            "each anchor would need billions",
        ),
        ({"images": np.zeros((1, 2, 4096, 1), np.uint8)}, "up to 2048 px"),
        ({"model": lambda images: np.asarray(images)[:, 0, 0]}, "pure_callback"),
        ({"model": lambda x: MODEL(x - x.mean(0)), "chunk_size": 1}, "training mode"),
        ({"model": "runs/rotation"}, "must be callable"),
        ({"model": lambda images: images.sum(axis=(1, 2, 3))}, "must return logits"),
        ({"model": lambda images: (MODEL(images), {})}, "must return logits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_certify_rejects_invalid_arguments(changes, message):
    with pytest.raises(InputError, match=message):
        call_certify(**changes)


def test_dataset_fingerprint_depends_on_contents_but_not_on_npz_layout(tmp_path):
    stored = (IMAGES * 255).astype(np.uint8)
    labels = np.array([1, 0])
    np.savez(tmp_path / "clean.npz", images=stored, labels=labels)
    np.savez_compressed(
        tmp_path / "other one.npz",
        images=np.asfortranarray(stored),
        labels=np.float32(labels)[:, None],
        names=["cat", "dog"],
    )
    clean, other = (load_dataset(tmp_path / name) for name in ("clean.npz", "other one.npz"))
    assert clean.compute_fingerprint() == other.compute_fingerprint()
    assert clean.compute_fingerprint() != clean[::-1].compute_fingerprint()


def test_load_dataset_rejects_unreadable_files(tmp_path):
    np.savez(tmp_path / "names.npz", x=IMAGES, y=[0, 1])
    np.savez(tmp_path / "pickle.npz", images=np.array([{}, {}]), labels=[0, 1])
    np.savez(tmp_path / "range.npz", images=IMAGES * 255, labels=[0, 1])
    np.save(tmp_path / "single.npy", IMAGES)
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "range.npz").read_bytes()[:500])
    for name, message in {
        "names.npz": r"images and labels, but has \['x', 'y'\]",
        "pickle.npz": "allow_pickle=False",
        "range.npz": "Divide by 255",
        "single.npy": "not a zip",
        "truncated.npz": "not a zip",
        "missing.npz": "Pass an .npz",
    }.items():
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            load_dataset(tmp_path / name)

import numpy as np
import pytest

from jaxrobust import InputError, load_model
from jaxrobust.data import load_dataset
from jaxrobust.models.importers.bundled import BUNDLED_DIRECTORY
from tests.reference.oracles import make_disc_mask, rotate_image


def test_bundled_mnist_model_classifies_rotated_noisy_digits(rng):
    data = load_dataset("digits:test")[:50]
    rotated = np.stack([rotate_image(image / 255, 40) for image in data.images])
    noisy = (rotated + rng.normal(0, 0.25, rotated.shape)) * make_disc_mask(rotated[0])
    assert np.mean(load_model("mnist_rotation")(noisy).argmax(1) == data.labels) >= 0.9


def test_training_run_takes_precedence_over_bundled_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mnist_rotation").mkdir()
    (tmp_path / "mnist_rotation/train.json").write_text("{")
    with pytest.raises(InputError, match=r"train\.json"):
        load_model("mnist_rotation")


def test_bundled_model_rejects_normalisation():
    with pytest.raises(InputError, match="takes no mean"):
        load_model("mnist_rotation", mean=0, std=1)


def test_bundled_models_total_under_8_mb():
    assert 0 < sum(path.stat().st_size for path in BUNDLED_DIRECTORY.iterdir()) < 8e6

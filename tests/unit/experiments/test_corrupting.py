"""`evaluate` on benchmarks of common corruptions."""

import numpy as np
import pytest

from jaxrobust import InputError, load_results
from jaxrobust.cli.commands import execute_command
from jaxrobust.data import load_dataset
from jaxrobust.data.corruptions import STANDARD_CORRUPTIONS
from jaxrobust.experiments import corrupting
from jaxrobust.reporting.outcomes import compute_correct_fraction
from tests.helpers import write_image_directory
from tests.unit.experiments.helpers import make_brightness_config


@pytest.fixture
def config(small_data, tmp_path):
    """Names files like CIFAR-10-C's. At severity 5, "fog" gives an image of the next class."""
    data = load_dataset(small_data)
    directory = tmp_path / "CIFAR-10-C"
    directory.mkdir()
    np.save(directory / "labels.npy", np.tile(data.labels, 5).astype("u1"))
    for name in STANDARD_CORRUPTIONS:
        severity_5 = np.roll(data.images, -1, 0) if name == "fog" else data.images
        np.save(directory / f"{name}.npy", np.concatenate([data.images] * 4 + [severity_5]))
    config = make_brightness_config(small_data, data__every=4)
    config.corruptions.update(folder=str(tmp_path), names="snow,fog", samples=30)
    return config


def test_evaluate_stores_prediction_for_each_corruption(config, tmp_path):
    rows = corrupting.evaluate(config, tmp_path / "run")
    assert rows == load_results(tmp_path / "run")
    assert [row["id"] for row in rows] == [0, 4, 8, 12, 16, 20]
    for row in rows:
        assert row["label"] == {"snow": row["id"] % 3, "fog": (row["id"] + 1) % 3}
    summary = execute_command("evaluate", config, str(tmp_path / "run"))
    assert ["mean", "50.0%"] in [line.split()[:2] for line in summary.splitlines()]


def test_evaluate_uses_and_records_severity(config, tmp_path):
    config.corruptions.severity = 4
    rows = corrupting.evaluate(config, tmp_path / "run")
    assert all(compute_correct_fraction(row) == 1 for row in rows)
    config.corruptions.severity = 5
    with pytest.raises(InputError, match="severity was 4"):
        corrupting.evaluate(config, tmp_path / "run")


def test_evaluate_raises_for_missing_corruption(config, tmp_path):
    config.corruptions.names = "fog,spatter"
    with pytest.raises(InputError, match="lacks the corruptions spatter"):
        corrupting.evaluate(config, tmp_path / "run")


def test_evaluate_warns_only_if_every_corruption_is_near_chance(config, tmp_path, recwarn):
    config.data.limit = 12
    config.corruptions.names = "fog,snow"
    corrupting.evaluate(config, tmp_path / "both")
    assert not any("near chance" in str(warning.message) for warning in recwarn)
    config.corruptions.names = "fog"
    with pytest.warns(UserWarning, match="only 0% of 12 .* near chance"):
        corrupting.evaluate(config, tmp_path / "fog")


def test_evaluate_raises_for_class_directories_that_model_lacks(small_data, tmp_path):
    write_image_directory(tmp_path / "fog/5", np.zeros((2, 8, 8, 1), np.uint8), ["n01", "n02"])
    config = make_brightness_config(small_data)
    config.corruptions.update(folder=str(tmp_path), names="fog")
    with pytest.raises(InputError, match=r"3 classes have no names, .* dataset's 2 classes"):
        corrupting.evaluate(config, tmp_path / "run")

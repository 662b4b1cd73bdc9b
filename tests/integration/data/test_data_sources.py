"""Training and scoring on image directories and TFDS."""

import numpy as np
import pytest
from PIL import Image

from jaxrobust import InputError, load_model
from jaxrobust.data import load_dataset
from jaxrobust.experiments.certifying import certify
from jaxrobust.experiments.evaluating import evaluate
from jaxrobust.experiments.training import train
from tests.helpers import make_small_config, write_image_directory
from tests.unit.data.helpers import block_network, write_tfds


def write_named_images(root, small_data, excluded_name=None):
    data = load_dataset(small_data)
    names = np.array(["dark", "grey", "bright"])[data.labels]
    is_included = names != excluded_name
    return write_image_directory(root, data.images[is_included], names[is_included])


@pytest.fixture(scope="module")
def trained_run(small_data, tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    directory = write_named_images(root / "images", small_data)
    train(make_small_config(directory, data__grey=True, data__holdout=0.125), root / "run")
    return root / "run"


@pytest.fixture
def subset_config(small_data, trained_run, tmp_path):
    """Scores `trained_run` on a directory without its class 1."""
    directory = write_named_images(tmp_path / "subset", small_data, excluded_name="dark")
    return make_small_config(directory, data__grey=True, data__limit=0, model__run=str(trained_run))


def test_train_stores_directory_names_as_class_names(trained_run):
    assert load_model(trained_run).architecture.class_names == ("bright", "dark", "grey")


def test_evaluate_keeps_training_labels_for_subset_of_classes(subset_config, tmp_path):
    rows = evaluate(subset_config, tmp_path / "run")
    assert [row["true_label"] for row in rows] == [0] * 16 + [2] * 16
    assert np.mean([row["rank"]["mean"][0][-1] == 1 for row in rows]) > 0.9
    subset_config.data.limit = 2
    assert [row["true_label"] for row in evaluate(subset_config, tmp_path / "run")] == [0, 2]


def test_evaluate_resumes_after_corrupt_file_is_repaired(subset_config, tmp_path):
    path = max(tmp_path.glob("subset/*/*"))
    contents = path.read_bytes()
    path.write_bytes(contents[:60])
    with pytest.raises(InputError, match=path.name):
        evaluate(subset_config, tmp_path / "run")
    path.write_bytes(contents)
    assert len(evaluate(subset_config, tmp_path / "run")) == 32


def test_evaluate_rejects_resume_after_image_is_replaced(subset_config, tmp_path):
    evaluate(subset_config, tmp_path / "run")
    Image.new("L", (8, 8)).save(max(tmp_path.glob("subset/*/*")))
    with pytest.raises(InputError, match=r"data\.contents was"):
        evaluate(subset_config, tmp_path / "run")


def test_evaluate_warns_about_accuracy_for_permuted_class_names(subset_config, tmp_path):
    (tmp_path / "names.txt").write_text("grey\ndark\nbright")
    subset_config.data.classes = str(tmp_path / "names.txt")
    with pytest.warns(UserWarning, match="near chance"):
        evaluate(subset_config, tmp_path / "run")


def test_train_and_certify_read_tfds_without_network(small_data, tmp_path, monkeypatch):
    block_network(monkeypatch)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    write_tfds(tmp_path / "shades/1.0.0", load_dataset(small_data))
    config = make_small_config("tfds:shades", data__every=5)
    train(config, tmp_path / "run")
    with pytest.warns(UserWarning, match="TFDS shuffled"):
        rows = certify(config, tmp_path / "run")
    assert [row["id"] for row in rows] == list(range(0, 30, 5))
    assert all(row["certified_correct"] for row in rows)

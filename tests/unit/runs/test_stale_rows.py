"""Stored rows count only for the settings, model, code and image that produced them."""

import shutil

import numpy as np
import pytest
from PIL import Image

from jaxrobust import InputError, Transform, load_results
from jaxrobust.experiments import corrupting
from jaxrobust.experiments.certifying import certify
from jaxrobust.experiments.evaluating import evaluate
from tests.unit.runs.helpers import count_stored_lines, make_threshold_config

ALL_GROUPS = "precision,jpeg,swirl,noise,fft,resize,colour_space,contrast,grey,denoise"


def write_image(path, color):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4), color).save(path)  # Every BMP of one shape has the same size.


def count_certified_correct(rows):
    return sum(row["certified_correct"] for row in rows)


def test_certify_ignores_rows_of_overwritten_copy(tmp_path):
    config = make_threshold_config(tmp_path)
    assert count_certified_correct(certify(config, tmp_path / "local")) == 4
    next(tmp_path.glob("local/certify/*")).rename(tmp_path / "local/certify/0.jsonl")
    config.threat.l2 = 0.25
    config.data.limit = 2
    certify(config, tmp_path / "remote")
    shutil.copytree(tmp_path / "remote", tmp_path / "local", dirs_exist_ok=True)
    assert load_results(tmp_path / "local") == load_results(tmp_path / "remote")
    config.data.limit = 0
    rows = certify(config, tmp_path / "local")
    assert (len(rows), count_certified_correct(rows)) == (4, 0)
    assert count_stored_lines(tmp_path / "local") == 8


def test_certify_raises_after_callback_is_edited(tmp_path):
    """Both thresholds give the same outputs on every probe image."""

    def certify_with_threshold(threshold):
        config = make_threshold_config(tmp_path, threshold, "load_callback_model", 0.97)
        certify(config, tmp_path / "run")

    certify_with_threshold(0.95)
    certify_with_threshold(0.95)
    with pytest.raises(InputError, match="checkpoint was"):
        certify_with_threshold(0.99)
    assert count_stored_lines(tmp_path) == 4


@pytest.mark.parametrize("backend", ["device", "host"])
def test_evaluate_raises_after_value_captured_by_transform_changes(tmp_path, backend):
    config = make_threshold_config(tmp_path, defense="barrage", evaluate__k=1)
    config.barrage.update(without=ALL_GROUPS, backend=backend)
    parameters = {"gain": 0.99}
    extra = [Transform("gain", **{backend: lambda image: parameters["gain"] * image})]
    assert evaluate(config, tmp_path / "run", extra) == evaluate(config, tmp_path / "run", extra)
    parameters["gain"] = 0.989999
    with pytest.raises(InputError, match=r"barrage\.code\.gain was"):
        evaluate(config, tmp_path / "run", extra)


def test_evaluate_recomputes_only_replaced_image(tmp_path):
    config = make_threshold_config(tmp_path, data__test=str(tmp_path / "data"))
    paths = [tmp_path / f"data/{index // 101}/{index:03}.bmp" for index in range(202)]
    for index, path in enumerate(paths):
        write_image(path, "white" if index > 100 else "black")
    evaluate(config, tmp_path / "run")
    for color, expected_label in (("white", 1), ("black", 0)):
        write_image(paths[1], color)  # The data set's fingerprint samples every third image.
        with pytest.warns(UserWarning, match="ids 1 have changed"):
            rows = evaluate(config, tmp_path / "run")
        assert rows[1]["label"]["mean"] == [[expected_label]]
        assert rows == load_results(tmp_path / "run")
    assert count_stored_lines(tmp_path) == 204


def test_corruptions_recompute_replaced_image(tmp_path):
    config = make_threshold_config(tmp_path)
    config.corruptions.update(folder=str(tmp_path), names="fog")
    images = np.full((15, 4, 4, 1), 255, np.uint8)
    np.save(tmp_path / "labels.npy", np.ones(15, int))
    np.save(tmp_path / "fog.npy", images)
    corrupting.evaluate(config, tmp_path / "run")
    images[-1] = 0
    np.save(tmp_path / "fog.npy", images)
    with pytest.warns(UserWarning, match="ids 2 have changed"):
        rows = corrupting.evaluate(config, tmp_path / "run")
    assert [row["label"]["fog"] for row in rows] == [1, 1, 0]


def test_certify_raises_for_custom_defense(tmp_path):
    config = make_threshold_config(tmp_path, defense=f"{tmp_path}/model.py:invert_images")
    with pytest.raises(InputError, match="certify cannot apply defense="):
        certify(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()

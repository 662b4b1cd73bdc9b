"""The rows and images that the scoring commands store, and their summary."""

import numpy as np

from jaxrobust import Smoothing, Threat
from jaxrobust.attacks.scoring import ImageResult
from jaxrobust.reporting.summaries import summarize_certification
from jaxrobust.runs.adversarial_images import (
    create_attack_directory,
    load_adversarial_images,
    save_adversarial_images,
)
from jaxrobust.runs.results import RowWriter, read_rows


def test_read_rows_merges_files_of_concurrent_writers(tmp_path):
    writers = [RowWriter(tmp_path), RowWriter(tmp_path)]
    for image_id in (3, 0, 2, 1):
        writers[image_id % 2].write({"id": image_id})
    writers[0].write({"id": 1})
    assert read_rows(tmp_path) == [{"id": image_id} for image_id in range(4)]


def test_top1_and_top5_images_are_both_stored(tmp_path, rng):
    images = rng.random((2, 2, 4, 4, 1), np.float32)
    images[1, 1] = images[1, 0]
    create_attack_directory(tmp_path, {})
    for index, name in enumerate(("annealed_top5", "pgd")):
        row = {"id": index, "true_label": 0, "chosen": "pgd", "chosen_top5": name}
        save_adversarial_images(tmp_path, ImageResult(*images[index], row))
        RowWriter(tmp_path).write(row)
    for column, directory in enumerate((tmp_path, tmp_path / "top5")):
        np.testing.assert_array_equal(load_adversarial_images(directory).images, images[:, column])


def test_certified_accuracy_counts_abstentions_in_denominator():
    certified = {"true_label": 1, "label": 1, "status": "certified", "radius": 10}
    certified |= {"forward_passes": 9, "certified": True, "certified_correct": True}
    uncertified = certified | {"certified": False, "certified_correct": False}
    rows = [
        certified,
        certified | {"label": 2, "certified_correct": False},
        uncertified | {"status": "low_votes", "radius": 7.49},
        uncertified | {"status": "abstained", "label": None, "radius": 0},
    ]
    summary = summarize_certification(rows, Threat(rotation=10), Smoothing(pixel=0.12), 0.001)
    lines = summary.splitlines()
    assert "25.0% (1 of 4; 95% interval 0.6% to 80.6%)" in lines[1]
    assert ["1 of 4" in line for line in lines[2:5]] == [True, False, False]

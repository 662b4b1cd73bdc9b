"""The numbered directories of the stage "attack"."""

import numpy as np
import pytest

from jaxrobust import InputError
from jaxrobust.attacks.scoring import ImageResult
from jaxrobust.runs.adversarial_images import (
    assign_directories,
    contains_adversarial_images,
    create_attack_directory,
    load_adversarial_images,
    save_adversarial_images,
)
from jaxrobust.runs.results import RowWriter


def store_result(directory, image_id):
    """Stores a black image against top-1 and a white one against top-5."""
    row = {"id": image_id, "true_label": 1, "chosen": "pgd", "chosen_top5": "pgd_top5"}
    image = np.zeros((2, 2, 1), np.float32)
    create_attack_directory(directory, {"budget": 0.1})
    save_adversarial_images(directory, ImageResult(image, image + 1, row))
    RowWriter(directory).write(row)


def test_assign_directories_reuses_stored_settings_and_numbers_new_ones(tmp_path):
    create_attack_directory(tmp_path / "2", {"budget": 0.1, "steps": None})
    settings = [{"budget": 0.2}, {"budget": 0.1}, {"budget": 0.3}, {"budget": 0.2}]
    assert assign_directories(tmp_path, settings) == ["3", "2", "4", "3"]


def test_contains_adversarial_images_accepts_parent_and_child(tmp_path):
    store_result(tmp_path / "attack/1", 0)
    names = ["attack", "attack/1", "attack/1/top5", "."]
    actual = [contains_adversarial_images(str(tmp_path / name)) for name in names]
    assert actual == [True, True, True, False]


def test_load_adversarial_images_raises_without_rows(tmp_path):
    create_attack_directory(tmp_path / "attack/1", {})
    with pytest.raises(InputError, match="holds no attacked images"):
        load_adversarial_images(tmp_path / "attack/1")


def test_images_are_saved_after_copy_dropped_empty_subdirectory(tmp_path):
    """Object stores and git keep no empty directory, and `top5` is often empty."""
    directory = tmp_path / "attack/1"
    create_attack_directory(directory, {"budget": 0.1})
    (directory / "top5").rmdir()
    store_result(directory, 0)
    assert load_adversarial_images(directory / "top5").images.min() == 1

"""The images that commands select from data that is ordered by class or oddly laid out."""

import warnings

import numpy as np
import pytest

from jaxrobust import InputError
from jaxrobust.experiments import datasets, selection
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.evaluating import evaluate
from jaxrobust.experiments.training import train
from jaxrobust.reporting.measurements import read_run
from tests.helpers import make_small_config, write_image_directory
from tests.unit.data.helpers import write_files

MODEL_SOURCE = """
import flax.linen as nn

class Network(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, *, train):
        return nn.Dense(self.classes)(x.mean((1, 2)))

def load_model():
    return lambda x: x[:, 0, :4, 0]
"""
pytestmark = pytest.mark.filterwarnings("ignore:.*near chance")


def make_config(directory, source, **changes):
    path = directory / "model.py"
    path.write_text(MODEL_SOURCE)
    config = make_small_config(
        source, defense="none", threat__rotation=0, train__epochs=1, **changes
    )
    config.model.update(name=f"{path}:Network", run=f"{path}:load_model")
    return config


def make_array_config(directory, labels, **changes):
    np.savez(directory / "data.npz", images=np.zeros((len(labels), 4, 4, 1), "u1"), labels=labels)
    return make_config(directory, directory / "data.npz", **changes)


def test_commands_reject_nested_directories_unless_classes_are_listed(tmp_path):
    names = " ".join(f"{name}/{year}/1.png" for name in "abcd" for year in (2023, 2024))
    config = make_config(tmp_path, write_files(tmp_path / "data", names))
    for command in (train, evaluate):
        with pytest.raises(InputError, match=r"one level down.*data\.classes"):
            command(config, tmp_path / "run")
    (tmp_path / "names.txt").write_text("a\nb\nc\nd")
    config.data.classes = str(tmp_path / "names.txt")
    assert len(evaluate(config, tmp_path / "run")) == 6
    config.data.classes = ""  # A run that has rows resumes.
    assert len(evaluate(config, tmp_path / "run")) == 6


@pytest.mark.parametrize(
    ("labels", "holdout", "expected_counts"),
    [
        (np.arange(100) // 10, 0.1, [1] * 10),
        (np.append(np.arange(40) % 2, 2), 38, [19, 19]),
    ],
)
def test_holdout_keeps_every_class_in_training(tmp_path, labels, holdout, expected_counts):
    config = make_array_config(tmp_path, labels, data__holdout=holdout)
    data, held_out = datasets.split_data(parse_config(config))
    assert set(data.labels) == set(labels)
    assert np.bincount(held_out.labels).tolist() == expected_counts


def test_holdout_is_balanced_for_image_directory(tmp_path):
    root = write_image_directory(tmp_path, np.zeros((48, 2, 2, 3), "u1"), np.arange(48) % 3)
    _, held_out = datasets.split_data(parse_config(make_small_config(root, data__holdout=0.125)))
    assert np.bincount(held_out.labels).tolist() == [2, 2, 2]


def test_holdout_is_last_images_of_shuffled_data(tmp_path, rng):
    config = make_array_config(tmp_path, rng.integers(4, size=100), data__holdout=10)
    _, held_out = datasets.split_data(parse_config(config))
    assert held_out.ids.tolist() == list(range(90, 100))


def test_train_resumes_run_that_held_out_last_images(tmp_path, monkeypatch):
    config = make_array_config(tmp_path, np.arange(40) // 10, data__holdout=5)
    with monkeypatch.context() as patch:  # The behaviour of release 0.2.0.
        patch.setattr(datasets, "_is_tail_biased", lambda *_: False)
        expected = train(config, tmp_path / "run").fingerprint()
    assert train(config, tmp_path / "run").fingerprint() == expected


def test_limit_samples_every_class_and_can_be_raised(tmp_path):
    config = make_array_config(tmp_path, np.arange(40) // 10)
    workdir = tmp_path / "run"

    def count_missing_rows():
        return next(read_run(workdir, "run", [])).missing_row_count

    for limit in (4, 12, 4):
        config.data.limit = limit
        labels = [row["true_label"] for row in evaluate(config, workdir)]
        assert np.bincount(labels).tolist() == [limit // 4] * 4
        assert count_missing_rows() == 0
    rows_file = max((workdir / "evaluate").glob("*.jsonl"), key=lambda path: path.stat().st_size)
    rows_file.write_text("".join(rows_file.read_text().splitlines(keepends=True)[:-3]))
    assert count_missing_rows() == 3


def test_limit_resumes_run_that_began_with_first_images(tmp_path, monkeypatch):
    config = make_array_config(tmp_path, np.arange(40) // 10, data__limit=3)
    with monkeypatch.context() as patch:  # The selection of release 0.2.0.
        patch.setattr(selection, "is_ordered_by_class", lambda _: False)
        with warnings.catch_warnings(action="ignore"):
            evaluate(config, tmp_path / "run")
    config.data.limit = 5
    with pytest.warns(UserWarning, match="ordered by class"):
        assert [row["id"] for row in evaluate(config, tmp_path / "run")] == [0, 1, 2, 3, 4]

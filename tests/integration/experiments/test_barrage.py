"""Training and evaluation with a barrage of a few cheap transforms, and its surrogates."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import (
    Barrage,
    InputError,
    Transform,
    load_model,
    load_results,
    load_surrogates,
    predict,
)
from jaxrobust.data import load_dataset
from jaxrobust.data.pipeline import iterate_training_batches
from jaxrobust.experiments import surrogates
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.evaluating import evaluate
from jaxrobust.experiments.training import make_augmentation, train
from jaxrobust.reporting.summaries import summarize_evaluation, summarize_surrogates
from tests.unit.experiments.helpers import ALL_BUT_THREE_GROUPS, make_barrage_config

EXCLUDED_GROUPS = ALL_BUT_THREE_GROUPS.split(",")


def dim_image(image, factor):
    return factor * image


DIM = Transform(
    "dim",
    draw=lambda key, _: {"factor": jax.random.uniform(key, (), "f4", 0.2, 0.6)},
    host=dim_image,
)


@pytest.fixture(scope="module")
def trained_run(small_data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained")
    train(make_barrage_config(small_data), workdir)
    return workdir


@pytest.fixture(scope="module")
def evaluated_rows(small_data, trained_run):
    """The rows of a run that was resumed after five images."""
    first_rows = evaluate(make_barrage_config(small_data, data__limit=5), trained_run)
    rows = evaluate(make_barrage_config(small_data), trained_run)
    assert rows[:5] == first_rows
    return rows


def test_training_samples_k_for_each_image_and_epoch(small_data, key):
    data = load_dataset(small_data)
    config = parse_config(make_barrage_config(small_data, train__flip=False))
    batch = next(iterate_training_batches(data[:1], 400, seed=0))
    copies = np.asarray(jax.jit(make_augmentation(config, data.image_shape))(key, batch))[:, 0]
    assert 0.19 < (copies == batch.images).all((1, 2, 3)).mean() < 0.33
    assert len(np.unique(copies, axis=0)) > 200


def test_train_raises_for_changed_k(small_data, trained_run):
    with pytest.raises(InputError, match=r"barrage\.k was \[0, 3\]"):
        train(make_barrage_config(small_data, train__k=2), trained_run)


def test_fine_tuning_starts_from_and_records_named_weights(small_data, trained_run, tmp_path):
    config = make_barrage_config(small_data, defense="none")
    config.train.update(start=str(trained_run), learning_rate=0.0)
    jax.tree.map(np.testing.assert_array_equal, train(config, tmp_path), load_model(trained_run))
    config.train.start = ""
    with pytest.raises(InputError, match="start was"):
        train(config, tmp_path)


def test_fine_tuning_raises_for_other_network(small_data, trained_run, tmp_path):
    config = make_barrage_config(small_data, model__name="resnet20", train__start=str(trained_run))
    with pytest.raises(InputError, match="name was mnist and is now resnet20"):
        train(config, tmp_path)


def test_evaluate_stores_row_for_each_image(evaluated_rows, trained_run):
    assert evaluated_rows == load_results(trained_run) == load_results(trained_run, "evaluate")
    assert [row["id"] for row in evaluated_rows] == list(range(48))
    assert evaluated_rows[0]["k"] == [0, 3]
    assert evaluated_rows[0]["samples"] == [1, 4]


@pytest.mark.parametrize(
    ("rule", "k", "samples"), [("mean", 0, 4), ("mean", 3, 1), ("mean", 3, 4), ("vote", 3, 4)]
)
def test_evaluate_agrees_with_predict(
    evaluated_rows, small_data, trained_run, key, rule, k, samples
):
    data = load_dataset(small_data)
    options = {"defense": Barrage(k, without=EXCLUDED_GROUPS), "rule": rule, "samples": samples}
    expected = predict(
        load_model(trained_run), data.images, key=key, ids=data.ids, chunk_size=8, **options
    )
    actual = [row["label"][rule][k > 0][samples > 1] for row in evaluated_rows]
    assert actual == expected.label.tolist()


def test_evaluation_summary_has_one_line_for_k_0(evaluated_rows, small_data, trained_run):
    data = load_dataset(small_data)
    accuracy = np.mean(load_model(trained_run)(data.images).argmax(1) == data.labels)
    lines = summarize_evaluation(evaluated_rows, trained_run).splitlines()
    assert len(lines) == 2 + 4
    assert lines[2].split()[:4] == ["0", "1", "mean", f"{accuracy:.1%}"]


@pytest.mark.usefixtures("evaluated_rows")
def test_evaluate_raises_for_changed_samples(small_data, trained_run):
    with pytest.raises(InputError, match="samples was"):
        evaluate(make_barrage_config(small_data, evaluate__samples=2), trained_run)


def test_surrogate_learns_host_transform_and_its_gradient(tmp_path, rng, key):
    images = rng.random((264, 6, 6, 1), np.float32)
    np.savez(tmp_path / "data.npz", images=images, labels=np.zeros(264, int))
    config = make_barrage_config(tmp_path / "data.npz", "surrogates", train__epochs=20)
    config.surrogate.update(transforms="combo", widths=8)
    errors = surrogates.train(config, tmp_path, [DIM])
    assert list(errors) == ["dim"]
    assert errors["dim"]["identity"] == pytest.approx(np.sqrt(0.373 / 3), rel=0.25)
    assert errors["dim"]["surrogate"] < errors["dim"]["identity"] / 10
    assert json.loads((tmp_path / "surrogates/dim/held_out.json").read_text()) == errors["dim"]
    assert "8 held-out" in summarize_surrogates(errors)

    without = [*EXCLUDED_GROUPS, "precision", "swirl", "zoom"]
    stored = load_surrogates(tmp_path)
    barrage = Barrage(1, without=without, extra=DIM, gradient="combo", surrogates=stored)
    outputs, pullback = jax.vjp(lambda batch: barrage(key, batch), images[:16])
    factors = outputs.mean((1, 2, 3)) / images[:16].mean((1, 2, 3))
    gradients = pullback(jnp.ones_like(outputs))[0].mean((1, 2, 3))
    assert gradients.mean() == pytest.approx(float(factors.mean()), abs=0.05)
    assert np.corrcoef(gradients, factors)[0, 1] > 0.9


def test_surrogate_run_accepts_new_transforms_only_with_same_settings(small_data, tmp_path):
    config = make_barrage_config(small_data, "surrogates", train__epochs=1)
    config.surrogate.update(widths=(2, 2), residual=False)
    for name in ("swirl", "precision"):
        config.surrogate.transforms = name
        surrogates.train(config, tmp_path)
    assert set(load_surrogates(tmp_path)) == {"swirl", "precision"}
    config.surrogate.update(transforms="zoom,swirl", widths=3)
    with pytest.raises(InputError, match="widths was"):
        surrogates.train(config, tmp_path)
    assert not (tmp_path / "surrogates" / "zoom").exists()


def test_surrogate_training_raises_for_excluded_transform(small_data, tmp_path):
    config = make_barrage_config(small_data, "surrogates", surrogate__transforms="hsv")
    with pytest.raises(InputError, match="all, combo, precision, swirl, zoom"):
        surrogates.train(config, tmp_path)


def test_load_surrogates_raises_for_empty_directory(tmp_path):
    with pytest.raises(InputError, match="no finished surrogates"):
        load_surrogates(tmp_path)

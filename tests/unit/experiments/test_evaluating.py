"""`evaluate` on a run directory."""

import jax.numpy as jnp
import pytest

from jaxrobust import InputError, Smoothing, Transform, load_results, predict
from jaxrobust.data import load_dataset
from jaxrobust.experiments.evaluating import evaluate
from tests.unit.experiments.helpers import NEAREST_MEAN_MODEL, make_barrage_config
from tests.unit.experiments.nearest_mean import load_classifier


def make_evaluation_config(data, **changes):
    return make_barrage_config(data, **{"model__run": NEAREST_MEAN_MODEL} | changes)


def test_evaluate_agrees_with_predict_for_each_ensemble_size(small_data, tmp_path, key):
    config = make_evaluation_config(small_data, defense="smoothing", smoothing__pixel=1.0)
    rows = evaluate(config, tmp_path)
    assert rows == load_results(tmp_path)
    assert rows[0]["k"] == [None]
    data = load_dataset(small_data)
    options = {"key": key, "defense": Smoothing(pixel=1.0), "rule": "mean", "ids": data.ids}
    for index, samples in enumerate(rows[0]["samples"]):
        expected = predict(load_classifier(), data.images, samples=samples, chunk_size=8, **options)
        assert [row["label"]["mean"][0][index] for row in rows] == expected.label.tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evaluate__k": (0, 4)}, "3 groups.*evaluate.k"),
        ({"evaluate__k": ()}, "evaluate.k"),
        ({"evaluate__samples": 0}, "evaluate.samples"),
        ({"evaluate__samples": (1, 10_001)}, "evaluate.samples"),
        ({"defense": "bart"}, "smoothing, barrage, none"),
        ({"barrage__without": "jpg"}, "jpeg"),
    ],
)
def test_evaluate_raises_for_invalid_config(small_data, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        evaluate(make_evaluation_config(small_data, **changes), tmp_path)


def test_evaluate_applies_and_records_custom_transform(small_data, tmp_path):
    config = make_evaluation_config(small_data, evaluate__k=1, data__limit=6)
    config.barrage.without += ",precision,swirl,zoom"
    rows = evaluate(config, tmp_path, [Transform("black", jnp.zeros_like)])
    assert {row["label"]["mean"][0][0] for row in rows} == {0}
    with pytest.raises(InputError, match="extra was"):
        evaluate(config, tmp_path, [Transform("white", jnp.ones_like)])


def test_evaluate_stores_no_rank_for_nan_logits(small_data, tmp_path):
    model = NEAREST_MEAN_MODEL.replace("load_classifier", "load_nan_classifier")
    config = make_evaluation_config(small_data, model__run=model, defense="none", data__limit=12)
    with pytest.warns(UserWarning, match="near chance"):
        rows = evaluate(config, tmp_path)
    assert not any(row["rank"]["mean"][0][0] for row in rows)

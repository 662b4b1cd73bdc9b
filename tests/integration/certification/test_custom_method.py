"""A newly registered method is available to `certify.method` in a config."""

from jaxrobust.certification.registry import METHODS
from jaxrobust.experiments.certifying import certify
from jaxrobust.runs.directory import require_record
from tests.helpers import make_small_config
from tests.unit.certification.toy_method import HoeffdingMethod

MODEL_SOURCE = """
import jax.numpy as jnp

def make_classifier():
    return lambda images: -abs(images.mean((1, 2, 3))[:, None] - (45 + 90 * jnp.arange(3)) / 255)
"""


def test_certify_command_runs_newly_registered_method(small_data, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "hoeffding", HoeffdingMethod)
    model_file = tmp_path / "model.py"
    model_file.write_text(MODEL_SOURCE)
    config = make_small_config(small_data, model__run=f"{model_file}:make_classifier")
    config.threat.update(rotation=0, l2=0.1, linf=0)
    config.smoothing.update(disc=False)
    config.certify.update(method="hoeffding", max_draws=300)
    rows = certify(config, tmp_path / "run")
    assert [(row["certified_correct"], row["forward_passes"]) for row in rows] == [(True, 400)] * 6
    assert require_record(tmp_path / "run", "certify")["settings"]["method"] == "hoeffding"

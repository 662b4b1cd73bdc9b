import csv

import numpy as np
import pytest

from jaxrobust import InputError
from jaxrobust.cli.commands import execute_command
from jaxrobust.cli.configuration import resolve_config
from jaxrobust.configs import get_config
from jaxrobust.experiments.certifying import certify
from jaxrobust.experiments.reporting import report
from jaxrobust.models.denoising.loading import load_denoiser
from tests.helpers import FIXTURES

DENOISER = FIXTURES / "diffusers" / "flat"
# It predicts 1 only if every pixel is in [0, 1], which holds for noisy images only once denoised.
MODEL_SOURCE = """
import jax

def load():
    return lambda images: jax.nn.one_hot(((images >= 0) & (images <= 1)).all((1, 2, 3)) * 1, 2)
"""


@pytest.fixture
def config(tmp_path):
    np.savez(tmp_path / "data.npz", images=np.zeros((2, 8, 12, 3), "u1"), labels=[1, 1])
    (tmp_path / "model.py").write_text(MODEL_SOURCE)
    config = get_config("denoised")
    config.data.update(test=str(tmp_path / "data.npz"), every=1)
    config.model.update(run=f"{tmp_path}/model.py:load", denoiser=str(DENOISER))
    return config


def test_certify_applies_and_records_denoiser(config, tmp_path):
    rows = certify(config, tmp_path / "run")
    assert [row["certified_correct"] for row in rows] == [True, True]
    overrides = [f"--config.model.run={config.model.run}"]
    recorded = resolve_config("certify", None, str(tmp_path / "run"), overrides)
    assert certify(recorded, tmp_path / "run") == rows

    config.model.denoiser = ""
    with pytest.raises(InputError, match="denoiser"):
        certify(config, tmp_path / "run")
    assert not any(row["certified_correct"] for row in certify(config, tmp_path / "plain"))


@pytest.mark.parametrize("attack_denoiser", [str(DENOISER), ""], ids=["same", "none"])
def test_attack_summary_shows_certificates_only_for_same_denoiser(
    config, tmp_path, attack_denoiser
):
    certify(config, tmp_path / "run")
    config.model.denoiser = attack_denoiser
    config.attack.update(names="fgsm", eot_samples=1, samples=20, checks=False, repeats=1)
    summary = execute_command("attack", config, str(tmp_path / "run"))
    assert ("certified" in summary.lower()) == bool(attack_denoiser)


def test_report_names_denoiser(config, tmp_path):
    certify(config, tmp_path / "run")
    report([tmp_path / "run"], tmp_path / "report")
    (row,) = csv.DictReader((tmp_path / "report/certify.csv").read_text("utf-8-sig").splitlines())
    assert row["denoiser"] == DENOISER.name


def test_denoiser_fingerprint_depends_on_weights_and_dtype():
    fingerprints = [
        load_denoiser(DENOISER).fingerprint(),
        load_denoiser(DENOISER).fingerprint(),
        load_denoiser(DENOISER, "bfloat16").fingerprint(),
        load_denoiser(DENOISER.with_name("pipeline")).fingerprint(),
    ]
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 3

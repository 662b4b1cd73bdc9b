"""Attack sweeps on a run directory, and adversarial training."""

import json

import jax
import numpy as np
import pytest
from scipy import special

import jaxrobust
from jaxrobust import InputError, Threat, load_results
from jaxrobust.data import load_dataset
from jaxrobust.data.pipeline import iterate_training_batches
from jaxrobust.experiments.attacking import PLOT, attack
from jaxrobust.experiments.certifying import certify
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.evaluating import evaluate
from jaxrobust.experiments.training import make_classifier_trainer, train
from jaxrobust.reporting.summaries import summarize_attacks
from jaxrobust.runs.adversarial_images import load_adversarial_images
from tests.unit.experiments.helpers import (
    ALL_BUT_PRECISION,
    make_brightness_config,
    make_pgd_config,
)

IMAGE_COUNT = 12


@pytest.fixture(scope="module")
def trained_run(small_data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained")
    train(make_pgd_config(small_data), workdir)
    return str(workdir)


@pytest.fixture(scope="module")
def barrage_sweep(small_data, trained_run, tmp_path_factory):
    """The directory and the rows of a sweep over two barrage lengths and two budgets."""
    workdir = tmp_path_factory.mktemp("sweep")
    config = make_pgd_config(small_data, defense="barrage", model__run=trained_run)
    config.attack.update(k=(0, 1), eot_samples=2, samples=1, repeats=1)
    return workdir, attack(config, workdir)


def remove_launch_details(rows):
    """Returns `rows` without their timings and directories."""
    return [
        row | {"folder": None, "attacks": [run | {"seconds": 0} for run in row["attacks"].values()]}
        for row in rows
    ]


def test_sweep_stores_plots_and_summarizes_each_setting(barrage_sweep):
    workdir, rows = barrage_sweep
    assert rows == load_results(workdir)
    settings = [(row["setting"]["k"], row["setting"]["budget"]) for row in rows[::IMAGE_COUNT]]
    assert settings == [(0, 8 / 255), (0, 0.3), (1, 8 / 255), (1, 0.3)]
    accuracies = np.reshape([row["top1"] for row in rows], (-1, IMAGE_COUNT)).mean(1)
    assert accuracies[0] > accuracies[-1]
    assert (workdir / PLOT).stat().st_size > 10_000
    summary = summarize_attacks(rows, workdir)
    assert any("linf=8/255" in line and "barrage of 1" in line for line in summary.splitlines())


def test_stored_images_equal_result_of_library_call(barrage_sweep, small_data, trained_run, key):
    workdir, rows = barrage_sweep
    data = load_dataset(small_data)[::4]
    expected = jaxrobust.attack(
        jaxrobust.load_model(trained_run),
        data.images,
        data.labels,
        key=key,
        threat=Threat(linf=0.3),
        defense=jaxrobust.Barrage(1, without=ALL_BUT_PRECISION.split(",")),
        attacks="pgd",
        steps=5,
        eot_samples=2,
        samples=1,
        repeats=1,
        ids=data.ids,
    )
    actual = load_adversarial_images(workdir / rows[-1]["folder"])
    np.testing.assert_array_equal(actual.images, expected.images)


def test_evaluate_scores_stored_images_like_attack(barrage_sweep, trained_run, tmp_path):
    workdir, rows = barrage_sweep
    config = make_pgd_config(
        workdir / rows[-1]["folder"], defense="barrage", model__run=trained_run
    )
    actual = [(row["id"], row["rank"]["mean"] == [[1]]) for row in evaluate(config, tmp_path)]
    assert actual == [(row["id"], row["top1"]) for row in rows[-IMAGE_COUNT:]]


def test_attack_resumes_truncated_run_and_adds_settings(small_data, trained_run, tmp_path):
    config = make_pgd_config(small_data, model__run=trained_run, attack__targeted=True)
    expected_rows = attack(config, tmp_path / "complete")
    config.threat.linf = 0.3
    attack(config, tmp_path / "truncated")
    (path,) = tmp_path.glob("truncated/attack/1/*.jsonl")
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:5]) + lines[5][:30])
    (path.parent / f"images/{json.loads(lines[5])['id']}.npy").write_bytes(b"truncated")
    assert len(load_adversarial_images(path.parent)) == 5

    config.threat.linf = "8/255,0.3"
    rows = attack(config, tmp_path / "truncated")
    assert [row["folder"] for row in rows[::IMAGE_COUNT]] == ["attack/2", "attack/1"]
    assert remove_launch_details(rows) == remove_launch_details(expected_rows)
    expected_images = load_adversarial_images(tmp_path / "complete/attack/2").images
    np.testing.assert_array_equal(load_adversarial_images(path.parent).images, expected_images)


def test_attack_reuses_workdir_after_image_shape_error(small_data, trained_run, tmp_path):
    np.savez(tmp_path / "large.npz", images=np.zeros((2, 16, 16, 1)), labels=[0, 1])
    config = make_pgd_config(tmp_path / "large.npz", model__run=trained_run, threat__linf=0.3)
    with pytest.raises(InputError, match="cannot take"):
        attack(config, tmp_path)
    config.data.test = str(small_data)
    assert len(attack(config, tmp_path)) == IMAGE_COUNT


def test_summary_compares_attack_with_certificates_of_same_threat_only(small_data, tmp_path):
    config = make_brightness_config(small_data, attack__names="grid")
    certify(config, tmp_path)
    assert "Of 6 certified, 0 " in summarize_attacks(attack(config, tmp_path), tmp_path)
    config.threat.brightness = 0.9
    assert "certified" not in summarize_attacks(attack(config, tmp_path), tmp_path)


def test_unclipped_images_are_evaluated_but_not_certified(small_data, tmp_path):
    config = make_brightness_config(small_data, attack__names="grid", threat__brightness=0.9)
    assert not any(row["top1"] for row in attack(config, tmp_path))
    config.data.test = str(tmp_path / "attack/1")
    config.evaluate.samples = 1
    assert not any(row["rank"]["mean"] == [[1]] for row in evaluate(config, tmp_path / "transfer"))
    with pytest.raises(InputError, match=r"must lie in \[0, 1\]"):
        certify(config, tmp_path / "transfer")


@pytest.mark.parametrize("defense", ["none", "smoothing"])
def test_training_examples_are_attacked_within_budget(small_data, trained_run, key, defense):
    config = make_pgd_config(small_data, defense=defense, threat__linf=0.1, smoothing__pixel=1e-4)
    config.train.update(attack="pgd", attack_steps=3, copies=2, ensemble=True, flip=False)
    data = load_dataset(small_data)
    model = jaxrobust.load_model(trained_run)
    batch = next(iterate_training_batches(data[:6], 12, seed=0))
    trainer = make_classifier_trainer(parse_config(config), data)
    copies, labels = jax.jit(trainer.make_examples)(key, model.variables, batch)
    assert 0.099 < abs(copies - batch.images[:, None]).max() < 0.101
    is_true_class = np.eye(3, dtype=bool)[labels]

    def compute_log_odds(images):  # The probability itself rounds to 1.
        logits = np.asarray(model(images))
        return logits[is_true_class] - special.logsumexp(logits, axis=1, b=~is_true_class)

    assert (compute_log_odds(copies[:, 0]) < compute_log_odds(batch.images) - 0.1).all()


def test_adversarial_training_ignores_non_robust_feature(tmp_path, rng):
    """One pixel gives the class with 15% errors. The others give it exactly, but within 0.1."""
    labels = np.arange(256) % 2
    images = 0.5 + 0.05 * (2.0 * labels - 1)[:, None, None, None] + np.zeros((256, 4, 4, 1))
    images[:, 0, 0, 0] = labels ^ (rng.random(256) < 0.15)
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    accuracies = {}
    for name in ("", "pgd"):
        config = make_pgd_config(tmp_path / "data.npz", threat__linf=0.1)
        config.train.update(attack=name, attack_steps=2, flip=False, epochs=3, batch_size=32)
        train(config, tmp_path / f"run{name}")
        accuracies[name] = np.mean([row["top1"] for row in attack(config, tmp_path / f"run{name}")])
    assert accuracies[""] < 0.2
    assert accuracies["pgd"] > 0.7

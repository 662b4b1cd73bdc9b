"""Configs that name a user-defined network, classifier, defense or optimiser."""

import numpy as np
import pytest

from jaxrobust import InputError, load_model
from jaxrobust.cli.commands import execute_command
from jaxrobust.experiments.evaluating import evaluate
from jaxrobust.experiments.training import train
from jaxrobust.runs.custom_code import CustomDefense, identify_function, load_custom_classifier
from tests.helpers import make_small_config, read_examples
from tests.unit.experiments.helpers import NEAREST_MEAN_MODEL

DOCUMENTED_CODE = read_examples("models.md", "python")[-1]
CODE_WITH_CALLBACK_AND_VJP = """
import jax
import numpy as np

def load_classifier():
    def classify_on_host(images):
        return np.float32(np.asarray(images).mean((1, 2)) * [1, 2, 3])
    return lambda x: jax.pure_callback(classify_on_host, jax.ShapeDtypeStruct((len(x), 3), "f4"), x)

@jax.custom_gradient
def round_images(images):
    return images.round(), lambda cotangent: 1.0 * cotangent

def apply_defense(keys, images):
    return round_images(images)

def perturb_one_image(key, image):
    return image + jax.random.uniform(key)
"""
IMAGE_SHAPE = (4, 4, 1)


@pytest.fixture
def code_path(tmp_path):
    path = tmp_path / "custom.py"
    path.write_text(DOCUMENTED_CODE)
    return path


def test_run_with_custom_network_defense_and_optimizer_is_tied_to_code(
    small_data, code_path, tmp_path
):
    network = f"{code_path}:Network"
    config = make_small_config(
        small_data, model__name=network, defense=f"{code_path}:fog", threat__rotation=0
    )
    config.train.update(optimizer="optax:lion", learning_rate=0.1, epochs=20, consistency=0.0)
    workdir = tmp_path / "run"
    model = train(config, workdir)
    assert all(row["rank"]["mean"][0][0] == 1 for row in evaluate(config, workdir))

    with pytest.raises(InputError, match="not imported automatically"):
        load_model(workdir)
    images = np.zeros((1, 8, 8, 1), "f4")
    np.testing.assert_array_equal(load_model(workdir, network=network)(images), model(images))

    for old, new in (("tanh", "relu"), ("0.01", "0.02")):
        code_path.write_text(DOCUMENTED_CODE.replace(old, new))
        for run_stage in (train, evaluate):
            with pytest.raises(InputError, match=r"code was|no longer the network"):
                run_stage(config, workdir)


def test_attack_runs_on_custom_classifier_and_defense(small_data, code_path, tmp_path):
    config = make_small_config(
        small_data, model__run=NEAREST_MEAN_MODEL, defense=f"{code_path}:fog"
    )
    config.threat.update(rotation=0, linf="0.1,0.25")
    config.attack.update(names="fgsm", checks=False, samples=2)
    summary = execute_command("attack", config, str(tmp_path / "run"))
    assert config.defense in summary
    accuracies = [line.split()[3] for line in summary.splitlines() if "best of all" in line]
    assert accuracies == ["100.0%", "0.0%"]


def test_digest_changes_with_callback_and_backward_rule(code_path):
    def compute_digests(code):
        code_path.write_text(code)
        classifier = load_custom_classifier(f"{code_path}:load_classifier")
        identity, _ = identify_function(classifier, IMAGE_SHAPE, [])
        defense = CustomDefense.from_reference(f"{code_path}:apply_defense", IMAGE_SHAPE)
        return np.array([identity.trace_digest, defense.identity.trace_digest])

    original = compute_digests(CODE_WITH_CALLBACK_AND_VJP)
    assert (compute_digests(CODE_WITH_CALLBACK_AND_VJP + "# A comment") == original).all()
    edited_code = CODE_WITH_CALLBACK_AND_VJP.replace("2, 3]", "2, 4]").replace("1.0 *", "-1.0 *")
    assert (compute_digests(edited_code) != original).all()


def test_load_custom_classifier_raises_for_function_with_arguments(code_path):
    code_path.write_text(CODE_WITH_CALLBACK_AND_VJP)
    with pytest.raises(InputError, match="must take no arguments"):
        load_custom_classifier(f"{code_path}:round_images")


def test_custom_defense_raises_for_unbatched_function(code_path):
    code_path.write_text(CODE_WITH_CALLBACK_AND_VJP)
    with pytest.raises(InputError, match=r"jax\.vmap"):
        CustomDefense.from_reference(f"{code_path}:perturb_one_image", IMAGE_SHAPE)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ("optax:adamm", "Did you mean adam"),
        ("optix:adam", "No module named 'optix'"),
        ("nowhere.py:adam", r"nowhere\.py"),
        ("optax:adam", "weight_decay"),
        ("adam_w", "Did you mean adamw"),
    ],
)
def test_train_raises_for_invalid_optimizer(optimizer, message, small_data, tmp_path):
    with pytest.raises(InputError, match=message):
        train(make_small_config(small_data, train__optimizer=optimizer), tmp_path)

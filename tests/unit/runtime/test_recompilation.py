"""New values reuse a compilation, and a changed callable never gets a stale one."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.tree_util import Partial

from jaxrobust import (
    Barrage,
    Smoothing,
    Threat,
    Transform,
    attack,
    certify,
    predict,
    saturating_brightness,
)
from jaxrobust.attacks import Attack, Info, Loss, advance_state, make_initial_state
from jaxrobust.defenses.barrage.registry import get_builtin_transforms
from tests.reference.oracles import make_linear_classifier
from tests.unit.sampling.helpers import BLANK, UNIT_NOISE, UNIT_WEIGHTS, flatten_images

GRAY = BLANK + 0.5


def classify_linear(weights, images):
    return flatten_images(images) @ weights


def list_compilations(caplog):
    return re.findall(r"Compiling \S+", caplog.text)


def call_predict(size, model, images, _labels, **options):
    return predict(model, images, defense=Smoothing(pixel=size), samples=20, **options)


def make_certify_call(make_threat, make_smoothing=lambda size: Smoothing(pixel=size)):
    def call_certify(size, *inputs, **options):
        return certify(*inputs, threat=make_threat(size), smoothing=make_smoothing(size), **options)

    return call_certify


def make_attack_call(make_threat, **attack_options):
    def call_attack(size, *inputs, **options):
        options |= {"samples": 16, "repeats": 1, "eot_samples": 4, **attack_options}
        steps = 2 if size < 0.3 else 3
        defense = Smoothing(pixel=size)
        return attack(*inputs, threat=make_threat(size), defense=defense, steps=steps, **options)

    return call_attack


# Each takes a size, which sets the threat and the noise, then (model, images, labels).
ENTRY_POINTS = {
    "predict": call_predict,
    "l2": make_certify_call(lambda x: Threat(l2=x), lambda x: Smoothing(pixel=2 * x)),
    "blur": make_certify_call(
        lambda x: Threat(blur=x, clip=False), lambda x: Smoothing(blur=4 * x)
    ),
    "enumerate": make_certify_call(lambda x: Threat(translation=7 * x), lambda _: None),
    "rotation": make_certify_call(lambda x: Threat(rotation=10 * x)),
    "path": make_certify_call(lambda x: Threat(path=saturating_brightness(x))),
}
# The device layout of an attack depends on the image count, so only these compile for a new count.
ATTACK_ENTRY_POINTS = {
    "path_search": make_attack_call(lambda x: Threat(path=saturating_brightness(x)), attempts=10),
    "pgd": make_attack_call(lambda x: Threat(linf=x / 4), attacks="pgd", targets="random"),
    "search": make_attack_call(lambda x: Threat(rotation=10 * x, l2=x), attempts=10),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        name if name == "predict" else pytest.param(name, marks=pytest.mark.slow)
        for name in ENTRY_POINTS | ATTACK_ENTRY_POINTS
    ],
)
def test_entry_point_reuses_compilation_for_new_weights_images_and_budgets(name, rng, caplog):
    def call_entry_point(size, image_count):
        model = Partial(classify_linear, np.float32(rng.normal(size=(16, 3))))
        images = rng.random((image_count, 4, 4, 1), "f4")
        labels = np.zeros(image_count, int)
        key = jax.random.key(round(100 * size))
        (ENTRY_POINTS | ATTACK_ENTRY_POINTS)[name](
            size, model, images, labels, key=key, chunk_size=16
        )

    image_counts = (16, 16) if name in ATTACK_ENTRY_POINTS else (11, 1)
    call_entry_point(0.2, 16)
    with jax.log_compiles():
        call_entry_point(0.3, image_counts[0])
        call_entry_point(0.25, image_counts[1])
    assert not list_compilations(caplog)


def test_barrage_reuses_trace_for_new_k(key):
    groups = {transform.group for transform in get_builtin_transforms()}
    options = {"without": sorted(groups), "extra": [Transform("invert", lambda x: 1 - x)]}
    traces = []

    @jax.jit
    def apply_barrage(barrage):
        traces.append(barrage)
        return barrage(key, BLANK)

    np.testing.assert_array_equal(apply_barrage(Barrage(0, **options)), BLANK)
    np.testing.assert_array_equal(apply_barrage(Barrage(1, **options)), 1 - BLANK)
    assert len(traces) == 1


@pytest.mark.parametrize("wrapper", ["function", "pytree", "inner_jit"])
def test_certify_recompiles_only_after_captured_weights_change(wrapper, key, caplog):
    state = {}

    def classify_images(images):
        return state["model"](images)

    model = classify_images
    if wrapper == "pytree":
        model = Partial(lambda scale, images: scale * classify_images(images), 2.0)
    options = {"key": key, "threat": Threat(l2=0.1), "smoothing": UNIT_NOISE}
    for offset, label in ((-3, 1), (3, 0)):
        current = make_linear_classifier(UNIT_WEIGHTS, offset)
        state["model"] = jax.jit(lambda x, f=current: f(x)) if wrapper == "inner_jit" else current
        with jax.log_compiles():
            assert certify(model, BLANK, **options).label[0] == label
        assert list_compilations(caplog)
        caplog.clear()
    with jax.log_compiles():
        certify(model, BLANK, **options)
    assert not list_compilations(caplog)


def test_predict_recompiles_after_host_callback_changes(key):
    state = {}

    def classify_on_host(images):
        return jax.pure_callback(state["host"], jnp.zeros((len(images), 2)), images)

    for label in (0, 1):
        state["host"] = lambda images, c=label: np.eye(2, dtype=np.float32)[[c] * len(images)]
        assert predict(classify_on_host, BLANK, key=key).label[0] == label


def test_predict_recompiles_after_python_scalar_of_model_changes(key):
    def classify_images(sign, images):
        return make_linear_classifier(UNIT_WEIGHTS, 1 if sign > 0 else -1)(images)

    assert predict(Partial(classify_images, 1.0), BLANK, key=key).label[0] == 0
    assert predict(Partial(classify_images, -1.0), BLANK, key=key).label[0] == 1


def test_certify_recompiles_after_pallas_index_map_changes(key):
    def copy_block(source, target):
        target[...] = source[...]

    def classify_images(images):
        mean = images.mean((1, 2, 3))
        logits = jnp.stack([0 * mean, mean], 1)
        source = pl.BlockSpec((len(images), 1), lambda i: (0, 1 - i if is_swapped else i))
        target = pl.BlockSpec((len(images), 1), lambda i: (0, i))
        options = {"grid": (2,), "interpret": True, "in_specs": [source], "out_specs": target}
        return pl.pallas_call(copy_block, out_shape=logits, **options)(logits)

    options = {"key": key, "threat": Threat(l2=0.05), "smoothing": Smoothing(pixel=0.1)}
    for is_swapped, label in ((False, 1), (True, 0)):  # noqa: B007
        assert certify(classify_images, GRAY, **options).label[0] == label


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_attack_recompiles_after_backward_rule_changes(key):
    state = {}
    weights = np.float32(np.tile([1, -1], (16, 1)))

    def classify_images(images):
        shift = jax.custom_vjp(lambda x: x - 0.45)
        shift.defvjp(lambda x: (x - 0.45, None), lambda _, cotangent: (state["sign"] * cotangent,))
        return classify_linear(weights, shift(images))

    options = {"key": key, "threat": Threat(linf=0.1), "attacks": "pgd", "checks": False}
    for sign, top1 in ((-1, 1), (1, 0)):
        state["sign"] = sign
        assert attack(classify_images, GRAY, [0], **options).rows[0]["top1"] == top1


@pytest.mark.parametrize("component", ["method", "formula"])
def test_attack_recompiles_after_value_read_by_custom_attack_changes(component, key):
    state = {}

    @dataclasses.dataclass(frozen=True)
    class ConstantShift:
        steps: int = 1
        samples = 1

        def init(self, task):
            return make_initial_state(task.ball.centres, self.steps)

        def step(self, victim, task, attack_state):
            images = attack_state.images - 0.1 * state["sign"]
            return advance_state(attack_state, images), Info(jnp.zeros(len(images)))

    def compute_signed_margin(logits, label):
        return state["sign"] * (logits[1 - label] - logits[label])

    def classify_images(images):
        return classify_linear(np.float32(np.tile([1, -1], (16, 1))), images - 0.45)

    method = ConstantShift() if component == "method" else Attack(Loss(compute_signed_margin))
    options = {"key": key, "threat": Threat(linf=0.1), "attacks": method, "checks": False}
    for sign, top1 in ((-1, 1), (1, 0)):
        state["sign"] = sign
        assert attack(classify_images, GRAY, [0], **options).rows[0]["top1"] == top1

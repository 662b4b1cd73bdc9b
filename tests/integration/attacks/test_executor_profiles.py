"""The compiled loop over attack steps, against steps that the host dispatches one by one."""

import dataclasses
import itertools
import re

import jax
import pytest

from jaxrobust import Threat, attack
from jaxrobust.attacks import Ascent, Attack, EoT, Loss
from jaxrobust.attacks.executor import AttackExecutor
from jaxrobust.attacks.registry import GRADIENT_ATTACKS
from jaxrobust.runtime.backend import PROFILES, use_profile
from tests.unit.attacks.nonlinear_problem import (
    IMAGES,
    LABELS,
    assert_trees_close,
    compute_logits,
    make_task,
    scale_pixels_randomly,
)
from tests.unit.attacks.toy_attacks import RandomSearch

SHORT_SEGMENT_PROFILE = dataclasses.replace(PROFILES["gpu"], attack_segment_steps=3)


def make_executor(chunk_size):
    return AttackExecutor(compute_logits, scale_pixels_randomly, None, IMAGES.shape, chunk_size)


def test_one_compiled_loop_matches_host_steps_for_every_rule_loss_and_step_count(caplog):
    updates = [*dict.fromkeys(x.update for x in GRADIENT_ATTACKS.values()), Ascent(0.123)]
    losses = itertools.cycle([Loss("ce"), Loss("linear", "logits")])
    attacks = [Attack(next(losses), EoT(2), x, steps=4 + i % 7) for i, x in enumerate(updates)]
    task = make_task(Threat(l2=0.3))
    with use_profile("cpu"):
        executor = make_executor(2)
        expected = [executor.run(x, task) for x in attacks]
    with use_profile(SHORT_SEGMENT_PROFILE), jax.log_compiles():
        executor = make_executor(2)
        assert_trees_close([executor.run(x, task) for x in attacks], expected)
    assert len(re.findall(r"Compiling \S*(?:_run_segment|estimate)", caplog.text)) == 1


@pytest.mark.filterwarnings("ignore")
def test_parameter_and_l2_ascents_use_one_compiled_loop(key, caplog):
    options = {"key": key, "threat": Threat(brightness=0.2, l2=0.1), "attacks": "pgd"}
    options |= {"attempts": 20, "steps": 4, "chunk_size": 8}
    with use_profile("cpu"):
        expected = attack(compute_logits, IMAGES, LABELS, **options)
    with use_profile(SHORT_SEGMENT_PROFILE), jax.log_compiles():
        actual = attack(compute_logits, IMAGES, LABELS, **options)
    assert_trees_close(actual.images, expected.images)
    assert len(re.findall(r"Compiling \S*_run_segment", caplog.text)) == 1


def test_custom_method_is_independent_of_segments_and_blocks():
    with use_profile("cpu"):
        expected = make_executor(8).run(RandomSearch(steps=7), make_task())
    with use_profile(SHORT_SEGMENT_PROFILE):
        actual = make_executor(1).run(RandomSearch(steps=7), make_task())
    assert_trees_close(actual, expected)


def test_executor_returns_same_result_after_out_of_memory_error(monkeypatch):
    pgd = Attack(estimator=EoT(4), steps=2)
    expected = make_executor(20).run(pgd, make_task())
    run_block = AttackExecutor._run_ascent_block

    def run_small_block(executor, spec, block):
        if block.context.chunk_size > 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return run_block(executor, spec, block)

    monkeypatch.setattr(AttackExecutor, "_run_ascent_block", run_small_block)
    with pytest.warns(UserWarning, match="out of memory"):
        assert_trees_close(make_executor(20).run(pgd, make_task()), expected)

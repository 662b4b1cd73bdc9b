"""The loop of an accelerator's profile. The integration tests compare it with host dispatch."""

import dataclasses

from jaxrobust.attacks import Ascent, Attack, EoT
from jaxrobust.attacks.ascent import PixelStep
from jaxrobust.attacks.compiled_loop import CompiledLoop
from jaxrobust.attacks.executor import AttackExecutor
from jaxrobust.runtime.backend import PROFILES, use_profile
from tests.unit.attacks.nonlinear_problem import IMAGES, compute_logits, make_task


def test_executor_dispatches_one_call_per_segment(monkeypatch):
    step_counts = []
    run_segment = CompiledLoop.run_segment

    def record_call(*arguments):
        step_counts.append(arguments[-1])
        return run_segment(*arguments)

    monkeypatch.setattr(CompiledLoop, "run_segment", record_call)
    with use_profile(dataclasses.replace(PROFILES["gpu"], attack_segment_steps=3)):
        rules = (PixelStep(Ascent()),)
        executor = AttackExecutor(compute_logits, None, None, IMAGES.shape, 8, rules)
        output = executor.run(Attack(estimator=EoT(1), steps=7), make_task())
    assert step_counts == [3, 3, 1]
    assert output.trace.loss.shape == (3, 7)

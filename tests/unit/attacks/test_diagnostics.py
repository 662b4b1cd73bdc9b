"""The checks, on synthetic rows. The integration tests trigger them with real attacks."""

import numpy as np
import pytest

from jaxrobust.attacks import Info
from jaxrobust.attacks.diagnostics import list_failed_checks, summarize_trace


def make_row(successes=None, **record):
    successes = {"pgd": 0.5, "noise": 0, "one_step": 0, "half_length": 0.5} | (successes or {})
    record = {"loss": [0, 1, 1], "zero": 0, "not_finite": 0, "steps": 10} | record
    scores = {name: {"success": success} for name, success in successes.items()}
    return {"success": 0.5, "scores": scores, "attacks": {"pgd": record}}


def test_summarize_trace_returns_loss_windows_and_gradient_fractions():
    steps = np.arange(20.0)[None]
    assert summarize_trace(Info(steps, steps < 5, np.full((1, 20), 0.5))) == [
        {"loss": [0, 16.5, 18.5], "zero": 0.25, "not_finite": 0.5}
    ]


def test_checks_pass_for_converged_attack():
    assert list_failed_checks([make_row()] * 30) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"zero": 0.2}, "Gradients were zero"),
        ({"not_finite": 0.01}, "Gradients were not finite"),
        ({"successes": {"noise": 1}}, "Random noise succeeds more often"),
        ({"successes": {"one_step": 1}}, "One step succeeds more often"),
        ({"successes": {"half_length": 0}}, "has not converged"),
        ({"loss": [1, 0, 0]}, "The loss of pgd fell"),
        ({"loss": [0, 0.9, 1]}, "still rising"),
    ],
)
def test_checks_report_each_failure(changes, expected):
    (message,) = list_failed_checks([make_row(**changes)] * 30)
    assert expected in message


def test_checks_rarely_fail_for_random_scores(rng):
    def make_random_row():
        row = make_row({x: rng.random() for x in ("pgd", "noise", "one_step")}, loss=rng.random(3))
        del row["scores"]["half_length"]
        return row

    trials = ([make_random_row() for _ in range(30)] for _ in range(300))
    assert np.mean([len(list_failed_checks(rows)) for rows in trials]) < 0.15

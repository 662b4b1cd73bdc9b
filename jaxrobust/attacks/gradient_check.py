"""Compares the gradient at each clean image with finite differences at the scale of the budget."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.attacks.ascent import finish_ascent_step
from jaxrobust.attacks.base import Info, State, make_initial_state
from jaxrobust.attacks.estimators import Estimate, Estimator
from jaxrobust.attacks.executor import AscentSpec, AttackExecutor
from jaxrobust.attacks.losses import Loss
from jaxrobust.attacks.scoring import CandidateScorer, LabeledBatch
from jaxrobust.attacks.task import AttackStream, Task
from jaxrobust.sampling.gradient import Block

_DIRECTION_COUNT = 16
_DIRECTIONS_PER_BATCH = 4
# An unrelated gradient exceeds this with probability 2%: its standard deviation is 1 / √16.
_MIN_COSINE_SIMILARITY = 0.5


def detect_misleading_gradients(
    executor: AttackExecutor,
    scorer: CandidateScorer,
    estimator: Estimator,
    batch: LabeledBatch,
    task: Task,
) -> np.ndarray:
    """Returns, for each image, whether its gradient fails to predict the change of its margin.

    The changes are between opposite random perturbations of the full budget. The model and the
    defense must be deterministic. Neither is compiled again.

    Args:
        executor: Computes the gradients.
        scorer: Computes the margins.
        estimator: One that `executor` has already compiled.
        batch: The clean images.
        task: The same images, with their budget and keys.
    """
    spec = AscentSpec(
        estimator,
        Loss("linear"),
        _store_gradient,
        steps=1,
        make_state=lambda block: make_initial_state(block.batch.ball.centres, 1),
        get_output=lambda state: state.images,
    )
    gradients = executor.run_ascent(spec, task)[0].astype(float)

    def sample_pair(index: int, block: Block[Task]) -> tuple[jax.Array, jax.Array]:
        return _sample_opposite_points(block.batch, np.int32(index))

    predicted: list[np.ndarray | jax.Array] = []
    observed = []
    for indices in itertools.batched(range(_DIRECTION_COUNT), _DIRECTIONS_PER_BATCH, strict=True):
        pairs = [
            executor.map_blocks(functools.partial(sample_pair, index), task, estimator.samples)
            for index in indices
        ]
        predicted += [(gradients * (plus - minus)).sum((1, 2, 3)) for plus, minus in pairs]
        margins = scorer.compute_logit_margins(
            batch, [np.asarray(x) for pair in pairs for x in pair]
        )
        observed += list(np.nan_to_num(margins, posinf=1e30, neginf=-1e30).T)
    differences = np.subtract(observed[::2], observed[1::2])
    norm_products = np.linalg.norm(predicted, axis=0) * np.linalg.norm(differences, axis=0)
    return np.multiply(predicted, differences).sum(0) <= _MIN_COSINE_SIMILARITY * norm_products


@jax.jit
def _store_gradient(task: Task, state: State, estimate: Estimate) -> tuple[State, Info]:
    return finish_ascent_step(state, estimate, estimate.gradient, None)


@jax.jit
def _sample_opposite_points(task: Task, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    ball = task.ball
    normal = jax.vmap(lambda key: jax.random.normal(key, ball.centres.shape[1:], jnp.float32))(
        task.stream(AttackStream.GRADIENT_CHECK, index)
    )
    offsets = ball.radius * ball.direction(normal)
    return ball.project(ball.centres + offsets), ball.project(ball.centres - offsets)

"""The candidates for an L∞ or L₂ threat: attacks with restarts, and baselines."""

import dataclasses
from collections.abc import Collection, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.attacks.ascent import Attack
from jaxrobust.attacks.base import AttackMethod
from jaxrobust.attacks.constraints import enforce_budget, get_norm_and_radius
from jaxrobust.attacks.diagnostics import ResultRow, summarize_trace
from jaxrobust.attacks.executor import AttackExecutor, AttackOutput
from jaxrobust.attacks.gradient_check import detect_misleading_gradients
from jaxrobust.attacks.options import AttackOptions
from jaxrobust.attacks.registry import GRADIENT_ATTACKS, HALF_LENGTH, NOISE, ONE_STEP
from jaxrobust.attacks.scoring import Candidate, CandidateScorer, LabeledBatch
from jaxrobust.attacks.task import AttackStream, Task
from jaxrobust.interfaces import Classifier
from jaxrobust.runtime.batching import derive_image_keys
from jaxrobust.runtime.rng import RngStream, make_root_key
from jaxrobust.validation import convert_to_float


class PixelAttacker:
    """The `Attacker` for a ball in pixel space. `shape` is the NHWC shape of all the images."""

    def __init__(
        self,
        model: Classifier,
        options: AttackOptions,
        key: jax.Array,
        shape: tuple[int, ...],
        scorer: CandidateScorer,
    ) -> None:
        self.attacks = options.pixel_attacks
        self._options = options
        self._key = make_root_key(key)
        self._scorer = scorer
        self._executor = AttackExecutor(
            model, options.defense, scorer.identity, shape, options.chunk_size
        )
        self._subset_executor = self._executor.make_subset_executor()

    @property
    def block_size(self) -> int:
        layouts = (self._executor.choose_layout(x.samples) for x in self.attacks.values())
        return max(layout.block_size for layout in layouts)

    def prepare_images(self, images: np.ndarray) -> np.ndarray:
        return convert_to_float(images).clip(0, 1)

    def run_attack(self, attack: AttackMethod, batch: LabeledBatch) -> Candidate:
        """Returns each image's best result over the restarts, and the mean of their diagnostics."""
        restarts = 1 if attack is self._options.fallback else self._options.restarts
        attacks_top5 = isinstance(attack, Attack) and attack.loss.formula == "top5"
        candidates: list[np.ndarray] = []
        summaries = []
        for restart in range(restarts):
            output = self._run_within_budget(attack, self._make_task(batch, restart))
            candidates.append(output.images)
            if self._options.defense is None:  # Otherwise the maximum is often sampling noise.
                candidates.append(output.best)
            selection = self._scorer.select_candidates(batch, candidates)
            indices = selection.top5 if attacks_top5 else selection.top1
            candidates = [np.stack(candidates)[indices, np.arange(len(indices))]]
            summaries.append(summarize_trace(output.trace))
        means = jax.tree.map(lambda *values: float(f"{np.mean(values):.6g}"), *summaries)
        cost = {"steps": attack.steps, "draws": restarts * attack.steps * attack.samples}
        return Candidate(candidates[0], [summary | cost for summary in means])

    def make_baselines(self, batch: LabeledBatch, names: Collection[str]) -> dict[str, Candidate]:
        if not self._options.checks:
            return {}
        task = self._make_task(batch, restart=0)
        baselines = {
            name: Candidate(self._run_within_budget(attack, task).images)
            for name, attack in _make_shortened_attacks(self.attacks[x] for x in names).items()
        }
        sample_count = next(iter(self.attacks.values())).samples
        noisy_images = self._executor.map_blocks(lambda x: _add_noise(x.batch), task, sample_count)
        return baselines | {NOISE: Candidate(noisy_images)}

    def detect_misleading_gradients(self, batch: LabeledBatch) -> np.ndarray:
        """Returns whether the first default attack's gradient contradicts finite differences."""
        attack = next(x for x in self.attacks.values() if isinstance(x, Attack))
        task = self._make_task(batch, restart=0)
        return detect_misleading_gradients(
            self._executor, self._scorer, attack.estimator, batch, task
        )

    def annotate_row(self, row: ResultRow) -> None:
        """Adds nothing."""

    def _run_within_budget(self, attack: AttackMethod, task: Task) -> AttackOutput:
        """Runs `attack` once. No attack is trusted to return finite images within the budget."""
        # An `Attack` keeps the full block size, at which its estimator may already be compiled.
        is_for_subset = bool(self._options.follow_ups) and not isinstance(attack, Attack)
        executor = self._subset_executor if is_for_subset else self._executor
        images, best, trace = executor.run(attack, task)
        return AttackOutput(
            enforce_budget(task.ball, images), enforce_budget(task.ball, best), trace
        )

    def _make_task(self, batch: LabeledBatch, restart: int) -> Task:
        # All attacks use the same key for an image, which reduces the variance of comparisons.
        keys = derive_image_keys(self._key, RngStream.ATTACK, batch.ids, restart)
        return batch.make_task(keys, *get_norm_and_radius(self._options.threat))


def _make_shortened_attacks(attacks: Iterable[AttackMethod]) -> dict[str, Attack]:
    """Returns the baselines that repeat the first multi-step `Attack` with fewer steps."""
    multi_step_attacks = [attack for attack in attacks if attack.steps > 1]
    first = next((attack for attack in multi_step_attacks if isinstance(attack, Attack)), None)
    if first is None:
        return {}
    fgsm = dataclasses.replace(GRADIENT_ATTACKS["fgsm"], loss=first.loss, estimator=first.estimator)
    baselines = {ONE_STEP: fgsm}
    # The check compares this baseline with the first multi-step attack of any kind.
    if first is multi_step_attacks[0] and getattr(first.update, "anneals", False):
        baselines[HALF_LENGTH] = dataclasses.replace(first, steps=first.steps // 2)
    return baselines


@jax.jit
def _add_noise(task: Task) -> jax.Array:
    """Returns the task's images with a random perturbation of the full budget."""
    ball = task.ball
    normal = jax.vmap(lambda key: jax.random.normal(key, ball.centres.shape[1:], jnp.float32))(
        task.stream(AttackStream.NOISE)
    )
    return ball.project(ball.centres + ball.radius * ball.direction(normal))

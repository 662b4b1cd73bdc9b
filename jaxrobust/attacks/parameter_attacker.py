"""The candidates for a threat that transforms the image: a parameter search, then an L₂ ascent."""

import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.attacks.ascent import ParameterStep, PixelStep, StepRule
from jaxrobust.attacks.base import Info, State, make_initial_state
from jaxrobust.attacks.constraints import ParameterBox
from jaxrobust.attacks.diagnostics import AttackRecord, ResultRow, has_unusable_gradients
from jaxrobust.attacks.estimators import EoT, Estimator, MissingGradientError
from jaxrobust.attacks.executor import AscentSpec, AttackExecutor
from jaxrobust.attacks.losses import Loss
from jaxrobust.attacks.options import AttackOptions
from jaxrobust.attacks.parameter_search import (
    SEARCHES,
    ParameterSearch,
    SearchObjective,
    make_grid,
    run_random_plus,
)
from jaxrobust.attacks.registry import FALLBACK, GRADIENT_ATTACKS
from jaxrobust.attacks.scoring import Candidate, CandidateScorer, LabeledBatch
from jaxrobust.attacks.task import Task
from jaxrobust.attacks.updates import LinearDecay
from jaxrobust.interfaces import Classifier
from jaxrobust.runtime.batching import derive_image_keys, iterate_padded_indices, map_in_batches
from jaxrobust.runtime.rng import RngStream, make_root_key
from jaxrobust.sampling.forward import ForwardExecutor
from jaxrobust.sampling.gradient import Block
from jaxrobust.sampling.scheduler import Job, run_jobs
from jaxrobust.threats.parameter_space import ParameterSpace
from jaxrobust.validation import convert_to_float

_MAX_BLOCK_IMAGES = 64
_MAX_BLOCK_VALUES = 2**25
_RENDER_BATCH_SIZE = 8
# The `step` in the derivation of each stage's keys. Stored runs depend on these values.
_PARAMETER_ASCENT_STAGE, _L2_ASCENT_STAGE, _SEARCH_STAGE = range(3)


class ParameterAttacker:
    """The `Attacker` for a threat's parameters. `shape` is the NHWC shape of all the images."""

    def __init__(
        self,
        model: Classifier,
        options: AttackOptions,
        key: jax.Array,
        shape: tuple[int, ...],
        scorer: CandidateScorer,
    ) -> None:
        image_count, image_shape = shape[0], shape[1:]
        self.attacks = options.parameter_searches
        self.block_size = min(
            max(_MAX_BLOCK_VALUES // math.prod(image_shape), 1), _MAX_BLOCK_IMAGES
        )
        self._options = options
        self._key = make_root_key(key)
        self._space = space = ParameterSpace(options.threat, image_shape)
        self._forward_executor = ForwardExecutor(
            model,
            options.defense,
            key,
            image_shape,
            typical_request_size=16,
            sample_count=image_count * max(x.attempts * x.samples for x in self.attacks.values()),
            chunk_size=options.chunk_size,
            readout=_convert_to_float32,
            render=space.render_image,
            neutral_parameters=tuple(space.identity),
        )

        self._l2_step = PixelStep(LinearDecay(), options.threat.clip)
        self._parameter_step = ParameterStep(
            LinearDecay(divisor=100), space.render_batch, len(space.axis_names)
        )
        rules: tuple[StepRule, ...] = (self._l2_step,)
        start_count = 1
        if "pgd" in self.attacks:  # The other searches accept a transformation with no gradient.
            rules += (self._parameter_step,)
            start_count = self.attacks["pgd"].attempts
        ascent_shape = (image_count * start_count, *image_shape)
        self._attack_executor = AttackExecutor(
            model, options.defense, scorer.identity, ascent_shape, options.chunk_size, rules
        )

    def prepare_images(self, images: np.ndarray) -> np.ndarray:
        return convert_to_float(images)

    def run_attack(self, search: ParameterSearch, batch: LabeledBatch) -> Candidate:
        """Returns each image at the best point of `search`, perturbed within any L₂ budget."""
        points, sample_counts = self._search_points(search, batch)
        images = map_in_batches(self._space.render_batch, _RENDER_BATCH_SIZE, batch.images, points)
        records: list[AttackRecord] = [
            {"parameters": self._space.describe_point(point), "draws": sample_count}
            for point, sample_count in zip(points, sample_counts, strict=True)
        ]
        if self._options.threat.l2:
            images = self._add_l2_perturbation(search, batch._replace(images=images), records)
        return Candidate(images, records)

    def make_baselines(self, batch: LabeledBatch, names: Collection[str]) -> dict[str, Candidate]:
        return {}

    def annotate_row(self, row: ResultRow) -> None:
        """Adds the parameters of the selected candidate."""
        if record := row["attacks"].get(row["chosen"]):
            row["parameters"] = record["parameters"]
        else:
            row["parameters"] = self._space.describe_point(self._space.identity)

    def _search_points(
        self, search: ParameterSearch, batch: LabeledBatch
    ) -> tuple[np.ndarray, Sequence[int]]:
        """Returns the best points, with shape (images, axes), and each image's sample count."""
        keys = derive_image_keys(
            self._key, RngStream.ATTACK, batch.ids, _SEARCH_STAGE, SEARCHES.index(search.name)
        )
        rngs = [np.random.RandomState(seed) for seed in np.asarray(jax.random.key_data(keys))]
        pgd_points = self._run_pgd(search, batch, rngs) if search.name == "pgd" else None

        def make_job(index: int, _: np.ndarray) -> Job[tuple[np.ndarray, int]]:
            objective = SearchObjective(
                self._space,
                self._forward_executor.class_count,
                batch.labels[index],
                None if batch.targets is None else batch.targets[index],
                search.samples,
                top_k=5 if search.attacks_top5 else 1,
            )
            if pgd_points is not None:
                points = pgd_points[index]
                objective.total_samples = search.attempts * search.steps * search.samples
            elif search.name == "random_plus":
                points = yield from run_random_plus(objective, rngs[index], search.attempts)
            elif search.name == "random":
                points = self._space.sample_points(rngs[index], search.attempts)
            else:
                points = make_grid(self._space, search.attempts)
            is_random = self._options.defense is not None
            best_point = yield from objective.select_best_point(points, is_random)
            return best_point, objective.total_samples

        results = dict(run_jobs(self._forward_executor, batch.images, batch.ids, make_job))
        points, sample_counts = zip(*(results[index] for index in sorted(results)), strict=True)
        return np.stack(points), sample_counts

    def _run_pgd(
        self, search: ParameterSearch, batch: LabeledBatch, rngs: list[np.random.RandomState]
    ) -> np.ndarray:
        """Returns the last point of the ascent from each start, as (images, starts, axes)."""
        starts = np.concatenate([self._space.sample_points(rng, search.attempts) for rng in rngs])
        image_indices, start_indices = np.divmod(np.arange(len(starts)), search.attempts)
        block_size = self._attack_executor.choose_layout(search.samples).block_size
        last_points = []
        # One block at a time, because a task holds a copy of the image for each start.
        for indices in iterate_padded_indices(len(starts), block_size):
            block = batch.take_rows(image_indices[indices])
            task = self._make_task(block, _PARAMETER_ASCENT_STAGE, start_indices[indices])
            points = self._space.project_points(starts[indices])
            last_points.append(self._run_parameter_ascent(search, task, points))
        return np.concatenate(last_points)[: len(starts)].reshape(len(rngs), search.attempts, -1)

    def _run_parameter_ascent(
        self, search: ParameterSearch, task: Task, points: np.ndarray
    ) -> np.ndarray:
        """Returns the last point of the ascent from each of `points`."""
        box = ParameterBox(jnp.float32(self._space.low), jnp.float32(self._space.high))

        def make_state(block: Block[Task]) -> State:
            return self._parameter_step.init(block.batch, box, points[block.indices], search.steps)

        spec = AscentSpec(
            EoT(search.samples),
            Loss("linear"),
            self._parameter_step,
            search.steps,
            make_state,
            get_output=lambda state: state.memory.points,
        )
        return self._attack_executor.run_ascent(spec, task)[0]

    def _add_l2_perturbation(
        self, search: ParameterSearch, batch: LabeledBatch, records: list[AttackRecord]
    ) -> np.ndarray:
        """Returns the perturbed images, and adds the cost and the diagnostics to `records`.

        An image with no usable gradient is attacked again, with the fallback's estimator.
        """
        loss = Loss("top5" if search.attacks_top5 else "linear")
        try:
            images, trace = self._run_l2_ascent(batch, loss, EoT(search.samples), search.steps)
            fractions = np.stack([trace.stuck, trace.faults], 1).mean(2).tolist()
        except MissingGradientError:
            if self._options.attacks is not None:
                raise
            images = batch.images.copy()
            fractions = [[1.0, 0.0]] * len(images)  # It is recorded as a zero gradient.
        for record, (zero_fraction, nonfinite_fraction) in zip(records, fractions, strict=True):
            record["draws"] += search.steps * search.samples
            record.update(zero=zero_fraction, not_finite=nonfinite_fraction)
        if (indices := np.flatnonzero(list(map(has_unusable_gradients, records)))).size:
            fallback = GRADIENT_ATTACKS[FALLBACK]
            images[indices], _ = self._run_l2_ascent(
                batch.take_rows(indices), loss, fallback.estimator, fallback.steps
            )
            for index in indices:
                records[index]["draws"] += fallback.steps * fallback.samples
        return images

    def _run_l2_ascent(
        self, batch: LabeledBatch, loss: Loss, estimator: Estimator, steps: int
    ) -> tuple[np.ndarray, Info]:
        """Returns the images after an ascent within the L₂ budget, and its trace."""
        spec = AscentSpec(
            estimator,
            loss,
            self._l2_step,
            steps,
            make_state=lambda block: make_initial_state(block.batch.ball.centres, steps),
            get_output=lambda state: state.images,
        )
        return self._attack_executor.run_ascent(spec, self._make_task(batch, _L2_ASCENT_STAGE, 0))

    def _make_task(self, batch: LabeledBatch, stage: int, start_indices: np.ndarray | int) -> Task:
        keys = derive_image_keys(self._key, RngStream.ATTACK, batch.ids, stage, start_indices)
        return batch.make_task(keys, "l2", self._options.threat.l2)


def _convert_to_float32(logits: jax.Array) -> jax.Array:
    return logits.astype(jnp.float32)

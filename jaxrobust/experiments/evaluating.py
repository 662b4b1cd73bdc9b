"""`jaxrobust evaluate`: accuracy without an attack, for each barrage length and ensemble size."""

import functools
from collections.abc import Iterator, Sequence

from ml_collections import ConfigDict

from jaxrobust.data import Dataset
from jaxrobust.defenses import Transform
from jaxrobust.experiments.config import ExperimentConfig, parse_config
from jaxrobust.experiments.datasets import load_evaluation_data
from jaxrobust.experiments.factories import make_evaluated_defenses
from jaxrobust.experiments.resumable import ScoringRun
from jaxrobust.runs.directory import PathLike
from jaxrobust.runs.encoding import encode_defense
from jaxrobust.runs.rows import EvaluateRow
from jaxrobust.sampling.ensemble import MAX_RANKED_SAMPLES, RULES
from jaxrobust.sampling.forward import ForwardExecutor
from jaxrobust.sampling.prediction import make_ranking_executor, rank_ensembles
from jaxrobust.validation import check_count


def evaluate(
    config: ConfigDict, workdir: PathLike, extra: Sequence[Transform] = ()
) -> list[EvaluateRow]:
    """Classifies the config's test images, skipping those that have a row in `workdir`.

    An ensemble of size n uses the first n samples of `predict` with the same seed.

    Args:
        config: The config. The model is `model.run`, or else the one trained in `workdir`.
        workdir: The run directory.
        extra: User-defined transforms to add to a barrage.

    Returns:
        A row for each test image, in order of id.
    """
    parsed = parse_config(config)
    data = load_evaluation_data(parsed, unclipped=parsed.defense != "barrage")
    run = ScoringRun(parsed, workdir, "evaluate", data)
    image_shape = run.data.image_shape
    defenses = make_evaluated_defenses(parsed, image_shape, extra)
    *_, longest_defense = defenses.values()
    ensemble_sizes = _list_ensemble_sizes(parsed)
    executor = make_ranking_executor(
        run.model, longest_defense, parsed.root_key, image_shape, parsed.evaluate.chunk_size
    )
    executors = {k: executor.with_defense(defense) for k, defense in defenses.items()}
    settings = {"seed": parsed.seed, "k": list(defenses), "samples": ensemble_sizes}
    with run.open_stage(settings | encode_defense(longest_defense, image_shape)) as stage:
        run.warn_if_near_chance(next(iter(executors.values())))
        return run.compute_missing_rows(
            stage,
            functools.partial(_compute_rows, executors, ensemble_sizes),
            score_row=lambda row: row["rank"]["mean"][-1][-1] == 1,
            score_label="correct at the largest k and ensemble",
        )


def _list_ensemble_sizes(config: ExperimentConfig) -> list[int]:
    """Returns the distinct `evaluate.samples` in rising order, or [1] if there is no defense."""
    sizes = sorted(set(config.evaluate.samples))
    check_count("evaluate.samples", sizes[-1], high=MAX_RANKED_SAMPLES)
    return [1] if config.defense == "none" else sizes


def _compute_rows(
    executors: dict[int | None, ForwardExecutor], ensemble_sizes: list[int], data: Dataset
) -> Iterator[EvaluateRow]:
    """Yields each image's row. Each batch fills complete chunks, and is classified at every k."""
    batch_size = next(iter(executors.values())).total_size
    single_samples = [1] * len(ensemble_sizes)  # At k = 0 all samples are equal.
    for start in range(0, len(data), batch_size):
        batch = data[start : start + batch_size].load_into_memory()
        results = [
            rank_ensembles(
                executor,
                batch.images,
                batch.ids,
                batch.labels,
                single_samples if k == 0 else ensemble_sizes,
            )
            for k, executor in executors.items()
        ]
        for index, image_id in enumerate(batch.ids.tolist()):
            yield {
                "id": image_id,
                "true_label": int(batch.labels[index]),
                "k": list(executors),
                "samples": ensemble_sizes,
                "label": {
                    rule: [result.labels[rule][index] for result in results] for rule in RULES
                },
                "rank": {rule: [result.ranks[rule][index] for result in results] for rule in RULES},
            }

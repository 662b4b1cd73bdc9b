"""`jaxrobust evaluate` on a benchmark of common corruptions."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from ml_collections import ConfigDict

from jaxrobust.data.corruptions import STANDARD_CORRUPTIONS, CorruptedDataset, load_corruptions
from jaxrobust.defenses import Transform
from jaxrobust.experiments.config import ExperimentConfig, parse_config
from jaxrobust.experiments.datasets import select_strided_images
from jaxrobust.experiments.factories import make_defense
from jaxrobust.experiments.resumable import ScoringRun
from jaxrobust.reporting.outcomes import compute_correct_fraction
from jaxrobust.runs.directory import PathLike
from jaxrobust.runs.encoding import encode_defense
from jaxrobust.runs.rows import CorruptionsRow
from jaxrobust.runs.schema import Json
from jaxrobust.runtime.batching import ceil_div
from jaxrobust.sampling import ABSTAIN, Prediction, predict
from jaxrobust.sampling.ensemble import Ensemble
from jaxrobust.sampling.forward import ForwardExecutor

# The limits of a batch of images in host memory.
_MAX_BATCH_VALUES = 2**26
_MAX_BATCH_SIZE = 1000


def evaluate(
    config: ConfigDict, workdir: PathLike, extra: Sequence[Transform] = ()
) -> list[CorruptionsRow]:
    """Runs `predict` on each corruption of each test image that has no row in `workdir`.

    Args:
        config: The config. The model is `model.run`, or else the one trained in `workdir`.
        workdir: The run directory.
        extra: User-defined transforms to add to a barrage.

    Returns:
        A row for each test image, in order of id.
    """
    parsed = parse_config(config)
    names = list(dict.fromkeys(parsed.corruptions.names or STANDARD_CORRUPTIONS))
    data = _load_corrupted_data(parsed, names)
    run = ScoringRun(parsed, workdir, "corruptions", data)
    defense = make_defense(parsed, parsed.train.k, data.image_shape, extra)
    samples = parsed.corruptions.samples
    alpha = parsed.certify.alpha
    ensemble = Ensemble.from_defense(defense, samples, None, alpha)
    predict_batch = functools.partial(
        predict, run.model, key=parsed.root_key, defense=defense, samples=samples, alpha=alpha
    )
    settings = encode_defense(defense, data.image_shape) | _encode_settings(parsed, ensemble, names)
    with run.open_stage(settings) as stage:
        executor = ForwardExecutor(
            run.model,
            defense,
            parsed.root_key,
            data.image_shape,
            typical_request_size=ensemble.samples,
            chunk_size=None,
        )
        run.warn_if_near_chance(executor, lambda subset: map(subset.read_images, names))
        return run.compute_missing_rows(
            stage,
            functools.partial(_compute_rows, predict_batch, names),
            score_row=compute_correct_fraction,
            score_label="correct on average",
        )


def _load_corrupted_data(config: ExperimentConfig, names: list[str]) -> CorruptedDataset:
    """Returns the images that `data.first` and `data.every` select, with the named corruptions."""
    options = config.corruptions
    data = load_corruptions(options.folder or ".", names, options.severity)
    return select_strided_images(config, data)


def _encode_settings(config: ExperimentConfig, ensemble: Ensemble, names: list[str]) -> Json:
    """Returns the settings that determine the rows, apart from the model, defense and data."""
    settings: Json = {
        "seed": config.seed,
        "samples": ensemble.samples,
        "alpha": config.certify.alpha,
    }
    if ensemble.max_samples:
        settings["max_samples"] = ensemble.max_samples
    return settings | {"corruptions": names, "severity": config.corruptions.severity}


def _compute_rows(
    predict_batch: Callable[..., Prediction], names: list[str], data: CorruptedDataset
) -> Iterator[CorruptionsRow]:
    """Yields each image's row. Only one corruption of one batch is in memory at a time."""
    if not len(data):
        return  # An empty dataset has no `image_shape`.
    batch_size = min(ceil_div(_MAX_BATCH_VALUES, math.prod(data.image_shape)), _MAX_BATCH_SIZE)
    for start in range(0, len(data), batch_size):
        batch = data[start : start + batch_size]
        labels = {
            name: predict_batch(batch.read_images(name), ids=batch.ids).label.tolist()
            for name in names
        }
        for index, image_id in enumerate(batch.ids.tolist()):
            yield {
                "id": image_id,
                "true_label": int(batch.labels[index]),
                "label": {name: _encode_label(labels[name][index]) for name in names},
            }


def _encode_label(label: int) -> int | None:
    return None if label == ABSTAIN else label

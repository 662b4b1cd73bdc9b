"""`jaxrobust attack`: attacks the test images under each setting of a sweep, and stores them."""

import functools
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
from ml_collections import ConfigDict

from jaxrobust.attacks.options import AttackOptions
from jaxrobust.attacks.scoring import LabeledBatch
from jaxrobust.attacks.suite import make_attack_suite
from jaxrobust.data import Dataset
from jaxrobust.defenses import Transform
from jaxrobust.errors import InputError
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.datasets import load_evaluation_data
from jaxrobust.experiments.resumable import ScoringRun
from jaxrobust.experiments.sweeps import plan_sweep, restore_recorded_defaults
from jaxrobust.runs.adversarial_images import (
    assign_directories,
    contains_adversarial_images,
    create_attack_directory,
    save_adversarial_images,
)
from jaxrobust.runs.directory import PathLike, resolve_workdir
from jaxrobust.runs.results import attach_setting
from jaxrobust.runs.rows import AttackRow
from jaxrobust.runs.schema import Json
from jaxrobust.runtime import distributed

PLOT = "attack.png"


def attack(
    config: ConfigDict, workdir: PathLike, extra: Sequence[Transform] = ()
) -> list[AttackRow]:
    """Attacks the config's test images under each setting, skipping those that have a row.

    A sweep over numbers is also plotted, as `PLOT` in `workdir`.

    Args:
        config: The config. The model is `model.run`, or else the one trained in `workdir`.
        workdir: The run directory.
        extra: User-defined transforms to add to a barrage.

    Returns:
        A row for each setting and test image, in that order.
    """
    parsed = parse_config(config)
    data = load_evaluation_data(parsed)
    if parsed.data.test and contains_adversarial_images(parsed.data.test):
        raise InputError(
            f"data.test={parsed.data.test} contains adversarial images. Use `evaluate`, or set "
            "data.test to clean images."
        )
    points = plan_sweep(parsed, data[:1].load_into_memory().images, extra)
    run = ScoringRun(parsed, workdir, "attack", data)
    points = restore_recorded_defaults(points, resolve_workdir(workdir))
    key = parsed.root_key
    rows = []
    with run.open_stage({}, [point.setting for point in points]) as stage:
        names = distributed.run_on_primary(
            lambda: assign_directories(stage.directory, stage.variants)
        )
        # `stage.variants` has the same settings as `points`, with ids in place of code.
        for name, setting, point in zip(names, stage.variants, points, strict=True):
            directory = stage.directory / name
            setting_rows = run.compute_missing_rows(
                stage,
                functools.partial(_compute_rows, run, key, point.options, directory, setting),
                score_row=operator.itemgetter("success"),
                score_label="successful attacks",
                variant=(directory, setting),
            )
            rows += attach_setting(setting_rows, directory, setting)
        if len(points) > 1:
            from jaxrobust.reporting.plots import plot_sweep  # Matplotlib is slow to import.

            distributed.run_on_primary(lambda: plot_sweep(rows, stage.directory.parent / PLOT))
    return rows


def _compute_rows(
    run: ScoringRun,
    key: jax.Array,
    options: AttackOptions,
    directory: Path,
    setting: Json,
    data: Dataset,
) -> Iterator[Json]:
    """Attacks `data`, and yields each image's row once its images are stored in `directory`."""
    if not len(data):
        return
    # All of this host's images count, so that a resumed run keeps its order of summation.
    image_count = len(run.data[distributed.get_local_slice()])
    suite = make_attack_suite(run.model, options, key, image_count)
    run.warn_if_near_chance(suite.forward_executor)
    targets = suite.sample_targets(data.labels, data.ids) if options.targeted else None
    for result in suite.run(LabeledBatch(data.images, data.labels, targets, data.ids)):
        # Created only now, so that a launch that fails earlier leaves no output to conflict with.
        create_attack_directory(directory, setting)
        save_adversarial_images(directory, result)
        yield result.row

"""`jaxrobust train` for BPDA surrogates. Each has a separate run directory, `surrogates/NAME`."""

from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from jaxrobust.data import Dataset
from jaxrobust.defenses import Transform
from jaxrobust.defenses.surrogate import SurrogateArchitecture
from jaxrobust.errors import InputError, check_choice
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.datasets import split_data
from jaxrobust.experiments.factories import make_barrage
from jaxrobust.experiments.training import make_loop_options, make_schedule_fields
from jaxrobust.runs.atomic_writes import write_json
from jaxrobust.runs.directory import PathLike, has_output, resolve_workdir
from jaxrobust.runs.loading import load_surrogate
from jaxrobust.runs.rows import SurrogateErrors
from jaxrobust.runtime import distributed
from jaxrobust.training.loop import LoopOptions, run_training
from jaxrobust.training.objectives import SurrogateTrainer


def train(
    config: ConfigDict, workdir: PathLike, extra: Sequence[Transform] = ()
) -> dict[str, SurrogateErrors]:
    """Trains the surrogates that `workdir` lacks.

    Args:
        config: The experiment's config.
        workdir: The directory that holds `surrogates/NAME` for each transform.
        extra: User-defined transforms, which `config.surrogate.transforms` can then name.

    Returns:
        By transform name, the root mean square error of the `surrogate` and of the `identity` on
        the held-out `images`, in pixel units.
    """
    parsed = parse_config(config)
    workdir = resolve_workdir(workdir)
    data, held_out = split_data(parsed, workdir)
    if not len(held_out):
        raise InputError("Surrogates are scored on held-out images, so set data.holdout above 0.")
    options = parsed.surrogate
    barrage = make_barrage(parsed, 0, extra)
    transforms = _select_transforms(options.transforms, barrage.members(data.image_shape[2]))
    architecture = SurrogateArchitecture(
        data.image_shape, barrage.scale_filters, options.widths, options.residual
    )
    schedule_fields = make_schedule_fields(parsed, len(data))
    loop_options = make_loop_options(parsed)
    directories = {name: workdir / "surrogates" / name for name in transforms}
    errors = {}
    # Runs that have started come first, so that changed settings are rejected before any training.
    for name in sorted(transforms, key=lambda name: not has_output(directories[name], "train")):
        trainer = SurrogateTrainer(
            **schedule_fields,
            architecture=architecture,
            transform=transforms[name],
            backend=barrage.backend,
        )
        errors[name] = _train_surrogate(trainer, data, held_out, directories[name], loop_options)
    return {name: errors[name] for name in transforms}


def _select_transforms(
    names: Sequence[str] | None, available: Sequence[Transform]
) -> dict[str, Transform]:
    """Returns the transforms that `names` select, by name. "combo" selects the non-smooth ones."""
    groups = {
        "all": list(available),
        "combo": [transform for transform in available if not transform.smooth],
    }
    groups |= {transform.name: [transform] for transform in available}
    return {
        transform.name: transform
        for name in names or [""]
        for transform in groups[check_choice("A name in surrogate.transforms", name, groups)]
    }


def _train_surrogate(
    trainer: SurrogateTrainer,
    data: Dataset,
    held_out: Dataset,
    directory: Path,
    options: LoopOptions,
) -> SurrogateErrors:
    """Trains one surrogate in `directory`, and stores and returns its held-out errors."""
    run_training(trainer, data, directory, options, label=trainer.transform.name)
    errors = trainer.compute_held_out_errors(load_surrogate(directory), held_out)
    distributed.run_on_primary(lambda: write_json(directory / "held_out.json", errors))
    return errors

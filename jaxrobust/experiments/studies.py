"""A study: one config at several multiples of its smoothing noise and of its threat."""

import copy
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from jaxrobust.experiments.config import ExperimentConfig, parse_config
from jaxrobust.experiments.factories import make_smoothing, make_threat
from jaxrobust.runs.directory import PathLike, read_record, resolve_workdir
from jaxrobust.runs.encoding import encode_defense, encode_threat
from jaxrobust.runs.stages import open_stage


class StudyRun(NamedTuple):
    """An ordinary run within a study: the arguments of `train`, `certify` or another call."""

    name: str
    config: ConfigDict
    workdir: Path


def is_study(config: ExperimentConfig) -> bool:
    """Returns whether `config.study` has a factor other than 1."""
    return config.study.noise != (1,) or config.study.threat != (1,)


def plan(config: ConfigDict, workdir: PathLike, *, training: bool) -> list[StudyRun]:
    """Records the study in `workdir`, and returns its runs.

    Each noise factor has a separate model, which is trained for the config's threat and scored
    against each multiple of it. If `model.run` is set, that model is scored with every noise. A
    model that was trained in `workdir` itself is used for the noise factor 1.

    Args:
        config: The config, with the factors in `study.noise` and `study.threat`.
        workdir: The run directory. The runs are in its subdirectory `study`.
        training: Whether to return the runs to train, and not the runs to score.
    """
    parsed = parse_config(config)
    workdir = resolve_workdir(workdir)
    runs = []
    for noise_factor in parsed.study.noise:
        name = f"noise_{noise_factor:g}"
        training_config = _scale_noise(config, noise_factor)
        training_directory = workdir / "study" / name
        if training:
            runs.append(StudyRun(name, training_config, training_directory))
            continue
        reuses_model = (
            noise_factor == 1
            and read_record(workdir, "train")
            and not read_record(training_directory, "train")
        )
        model_source = parsed.model.run or str(workdir if reuses_model else training_directory)
        for threat_factor in parsed.study.threat:
            scoring_name = f"{name}_threat_{threat_factor:g}"
            scoring_config = _scale_threat(training_config, threat_factor)
            scoring_config.model.run = model_source
            runs.append(StudyRun(scoring_name, scoring_config, workdir / "study" / scoring_name))
    if training or not read_record(workdir, "study"):
        with open_stage(workdir, "study", {}, parsed.encoded):
            pass
    return runs


def _scale_noise(config: ConfigDict, factor: float) -> ConfigDict:
    """Returns a copy of `config` that is not a study, with its smoothing scaled by `factor`."""
    smoothing = make_smoothing(parse_config(config)).scaled(factor)
    scaled = copy.deepcopy(config)
    scaled.study.update(noise=1, threat=1)
    scaled.smoothing.update(encode_defense(smoothing)["smoothing"])
    return scaled


def _scale_threat(config: ConfigDict, factor: float) -> ConfigDict:
    """Returns a copy of `config` with each component of its threat scaled by `factor`."""
    scaled = copy.deepcopy(config)
    for name, value in encode_threat(make_threat(parse_config(config))).items():
        if isinstance(value, tuple):
            scaled.threat[name] = tuple(round(factor * end, 12) for end in value)
        elif isinstance(value, float):
            scaled.threat[name] = round(factor * value, 12)
    make_threat(parse_config(scaled))  # Raises InputError if a component exceeds its limits.
    return scaled

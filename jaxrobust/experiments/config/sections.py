"""One frozen dataclass for each section of a config, with the config's own field names.

`jaxrobust.configs.base` holds the defaults, and docs/command.md describes the fields. A field
without a parser is validated by the library call that receives it.
"""

# The calls in the class bodies return dataclass fields, and not shared default values.
# ruff: noqa: RUF009

import dataclasses
import json
import os
from pathlib import Path

import jax
from ml_collections import ConfigDict

from jaxrobust.configs.base import make_base_config
from jaxrobust.defenses.distributions import Distribution
from jaxrobust.experiments.config.parsers import (
    ConfigSection,
    declare_field,
    declare_optional,
    parse_budgets,
    parse_counts,
    parse_distribution,
    parse_factors,
    parse_names,
    parse_range,
    parse_section,
    parse_statistic,
)
from jaxrobust.runs.paths import PATH_FIELDS
from jaxrobust.runs.schema import Json
from jaxrobust.validation import check_count, check_number

type ChannelValues = float | tuple[float, ...]  # One value for all channels, or one for each.
type ThreatRange = float | tuple[float, float]  # A symmetric range, or (low, high).


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(ConfigSection):
    """The data sources, their preprocessing, and the subsets to use."""

    train: str | None = declare_optional()
    test: str | None = declare_optional()
    train_split: str
    test_split: str
    size: int | None = declare_optional()
    grey: bool
    classes: str | None = declare_optional()
    crop_fraction: float | None = declare_optional()
    interpolation: str | None = declare_optional()
    holdout: float = declare_field(check_number)
    first: int = declare_field(check_count, low=0)
    every: int = declare_field(check_count)
    limit: int | None = declare_optional(check_count, low=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(ConfigSection):
    """The network to train, or the source of the model to score."""

    name: str | None = declare_optional()
    classes: int | None = declare_optional()
    mean: ChannelValues
    std: ChannelValues
    dtype: str
    run: str | None = declare_optional()
    denoiser: str | None = declare_optional()


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightsConfig(ConfigSection):
    """The normalisation that a weights file was trained with, and the key of its state dict."""

    mean: ChannelValues | None = declare_field(parse_statistic)
    std: ChannelValues | None = declare_field(parse_statistic)
    key: str | None = declare_optional()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThreatConfig(ConfigSection):
    """The arguments of `Threat`. `l2` and `linf` list the budgets of an attack sweep."""

    rotation: ThreatRange = declare_field(parse_range)
    scaling: ThreatRange = declare_field(parse_range)
    brightness: ThreatRange = declare_field(parse_range)
    contrast: ThreatRange = declare_field(parse_range)
    translation: float = declare_field(parse_range)
    blur: float = declare_field(parse_range)
    l2: tuple[float, ...] | None = declare_optional(parse_budgets)
    linf: tuple[float, ...] | None = declare_optional(parse_budgets)
    padding: str | None = declare_optional()
    saturating_brightness: ThreatRange | None = declare_optional(parse_range)
    clip: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class BarrageConfig(ConfigSection):
    """The arguments of `Barrage` that all commands use."""

    without: tuple[str, ...] = declare_field(parse_names)
    backend: str
    scale_filters: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmoothingConfig(ConfigSection):
    """The arguments of `Smoothing`."""

    pixel: float
    brightness: float | Distribution = declare_field(parse_distribution)
    contrast: float | Distribution = declare_field(parse_distribution)
    translation: float | Distribution = declare_field(parse_distribution)
    blur: float | Distribution = declare_field(parse_distribution)
    disc: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(ConfigSection):
    """The schedule, loss and augmentation of training. `k` is a length or a range of lengths."""

    start: str | None = declare_optional()
    k: int | tuple[int, int]
    epochs: int = declare_field(check_count)
    batch_size: int = declare_field(check_count, high=2**20)
    optimizer: str
    learning_rate: float = declare_field(check_number)
    weight_decay: float = declare_field(check_number)
    copies: int = declare_field(check_count, high=1024)
    consistency: float = declare_field(check_number)
    entropy: float = declare_field(check_number)
    ensemble: bool
    attack: str | None = declare_optional()
    attack_steps: int = declare_field(check_count)
    margin: float = declare_field(check_number)
    blur: float | Distribution | None = declare_optional(parse_distribution)
    shift: int = declare_field(check_count, low=0)
    turn: float = declare_field(check_number, high=180)
    zoom: float = declare_field(check_number, high=0.99)
    augmix: float = declare_field(check_number)
    flip: bool
    crop: bool
    checkpoint_seconds: float = declare_field(check_number)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SurrogateConfig(ConfigSection):
    """The BPDA surrogates to train. If `transforms` is None, `train` trains a classifier."""

    transforms: tuple[str, ...] | None = declare_optional(parse_names)
    widths: tuple[int, ...] = declare_field(parse_counts, high=4096)
    residual: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateConfig(ConfigSection):
    """The barrage lengths and ensemble sizes that `evaluate` scores."""

    k: tuple[int, ...] = declare_field(parse_counts, low=0)
    samples: tuple[int, ...] = declare_field(parse_counts)
    chunk_size: int | None = declare_optional()


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttackConfig(ConfigSection):
    """The options of `attack`. Every tuple except `names` is an axis of the sweep."""

    names: tuple[str, ...] | None = declare_optional(parse_names)
    k: tuple[int, ...] = declare_field(parse_counts, low=0)
    alone: tuple[str, ...] | None = declare_optional(parse_names)
    gradient: tuple[str, ...] = declare_field(parse_names)
    surrogates: str | None = declare_optional()
    steps: tuple[int, ...] | None = declare_optional(parse_counts)
    eot_samples: tuple[int, ...] | None = declare_optional(parse_counts)
    attempts: int | None = declare_optional()
    restarts: int
    targeted: bool
    samples: tuple[int, ...] | None = declare_optional(parse_counts)
    rule: str | None = declare_optional()
    repeats: int | None = declare_optional()
    checks: bool
    chunk_size: int | None = declare_optional(check_count, low=0, high=2**20)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CertifyConfig(ConfigSection):
    """The options of `certify`. `attack` and the corruption benchmark use `alpha` too."""

    alpha: float
    method: str | None = declare_optional()
    max_draws: int | None = declare_optional()
    chunk_size: int | None = declare_optional()


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnchorsConfig(ConfigSection):
    """The arguments of `Anchors`."""

    count: int | None = declare_optional()
    parts: int | None = declare_optional()
    batch: int | None = declare_optional()


@dataclasses.dataclass(frozen=True, kw_only=True)
class CorruptionsConfig(ConfigSection):
    """The corruption benchmark, which `evaluate` scores if the directory `folder` is set."""

    folder: str | None = declare_optional()
    names: tuple[str, ...] | None = declare_optional(parse_names)
    severity: int
    samples: int | None = declare_optional()


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyConfig(ConfigSection):
    """The factors by which a study multiplies the smoothing and the threat."""

    noise: tuple[float, ...] = declare_field(parse_factors)
    threat: tuple[float, ...] = declare_field(parse_factors)


def _declare_section[Section: ConfigSection](
    section_class: type[Section], *, reject_unknown: bool = False
) -> Section:
    return declare_field(parse_section, section_class=section_class, reject_unknown=reject_unknown)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExperimentConfig(ConfigSection):
    """A parsed config.

    Attributes:
        defense: "smoothing", "barrage", "none" or an import reference.
        encoded: The unparsed config as JSON values, which a stage's record stores.
    """

    seed: int = declare_field(check_count, low=0)
    published: str | None = declare_optional()
    data: DataConfig = _declare_section(DataConfig)
    model: ModelConfig = _declare_section(ModelConfig)
    weights: WeightsConfig = _declare_section(WeightsConfig)
    threat: ThreatConfig = _declare_section(ThreatConfig, reject_unknown=True)
    defense: str
    barrage: BarrageConfig = _declare_section(BarrageConfig, reject_unknown=True)
    smoothing: SmoothingConfig = _declare_section(SmoothingConfig, reject_unknown=True)
    train: TrainConfig = _declare_section(TrainConfig)
    surrogate: SurrogateConfig = _declare_section(SurrogateConfig)
    evaluate: EvaluateConfig = _declare_section(EvaluateConfig)
    attack: AttackConfig = _declare_section(AttackConfig)
    certify: CertifyConfig = _declare_section(CertifyConfig)
    anchors: AnchorsConfig = _declare_section(AnchorsConfig, reject_unknown=True)
    corruptions: CorruptionsConfig = _declare_section(CorruptionsConfig)
    study: StudyConfig = _declare_section(StudyConfig)
    encoded: Json

    @property
    def root_key(self) -> jax.Array:
        """The key of `seed`, from which every sample of the run is derived."""
        return jax.random.key(self.seed, impl="threefry2x32")


def parse_config(config: ConfigDict) -> ExperimentConfig:
    """Returns the typed form of `config`. An invalid field raises InputError when it is read."""
    return _parse_values(config.to_dict(), _encode_config(config))


def parse_recorded_config(encoded: Json) -> ExperimentConfig:
    """Returns the typed form of the config in a stage's record, like `parse_config`."""
    return _parse_values(encoded, encoded)


def _parse_values(values: Json, encoded: Json) -> ExperimentConfig:
    """Parses nested `values`, with the default for each field that they lack."""
    complete = make_base_config().to_dict()
    for name, value in values.items():
        complete[name] = complete.get(name, {}) | value if isinstance(value, dict) else value
    return parse_section("", complete | {"encoded": encoded}, ExperimentConfig)


def _encode_config(config: ConfigDict) -> Json:
    """Returns `config` as JSON values, with absolute paths for the files that exist."""
    values = json.loads(config.to_json_best_effort())
    for section, name in PATH_FIELDS:
        if (path := values[section].get(name)) and Path(path).expanduser().exists():
            values[section][name] = os.path.abspath(Path(path).expanduser())
    return values

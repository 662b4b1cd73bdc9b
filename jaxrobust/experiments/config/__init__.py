"""The typed form of a config. Each documented call starts with `parse_config`."""

from jaxrobust.experiments.config.sections import (
    ExperimentConfig,
    parse_config,
    parse_recorded_config,
)

__all__ = ["ExperimentConfig", "parse_config", "parse_recorded_config"]

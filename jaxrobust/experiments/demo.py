"""`jaxrobust demo`: trains on the embedded digits, then certifies, plots and attacks."""

import copy

from ml_collections import ConfigDict

from jaxrobust.configs.base import make_base_config
from jaxrobust.errors import InputError
from jaxrobust.experiments.attacking import attack
from jaxrobust.experiments.certifying import certify
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.datasets import load_evaluation_data
from jaxrobust.experiments.factories import make_certification_method
from jaxrobust.experiments.sweeps import plan_sweep
from jaxrobust.experiments.training import train
from jaxrobust.reporting.galleries import plot_certified_ranges
from jaxrobust.runs.directory import PathLike, resolve_workdir
from jaxrobust.runs.rows import CertifyRow
from jaxrobust.runtime import distributed

PICTURE = "certified.png"

_DEFAULT_LINF_BUDGET = 0.1


def demo(config: ConfigDict, workdir: PathLike) -> list[CertifyRow]:
    """Trains a model, certifies it, and plots the certified ranges as `PICTURE` in `workdir`.

    It then attacks the smoothed model in pixel space, which the certificates do not cover.

    Args:
        config: The config, with a rotation or a scaling. `threat.linf` is the attack's budget.
        workdir: The run directory.

    Returns:
        The rows of `certify`.
    """
    certify_config, attack_config = _split_threat(config)
    # Both stages are validated before any training.
    parsed = parse_config(certify_config)
    data = load_evaluation_data(parsed)
    threat = make_certification_method(parsed, data.image_shape).request.threat
    if not (threat.rotation or threat.scaling):
        raise InputError(
            "The demo plots threat.rotation or threat.scaling, but both are 0. "
            "Use train and certify instead."
        )
    plan_sweep(parse_config(attack_config), data[:1].load_into_memory().images)

    train(certify_config, workdir)
    rows = certify(certify_config, workdir)
    figure_path = resolve_workdir(workdir) / PICTURE
    distributed.run_on_primary(lambda: plot_certified_ranges(data, rows, threat, figure_path))
    attack(attack_config, workdir)
    return rows


def _split_threat(config: ConfigDict) -> tuple[ConfigDict, ConfigDict]:
    """Returns two copies of `config`: one without the L∞ budget, and one with only that."""
    certify_config = copy.deepcopy(config)
    certify_config.threat.linf = 0
    attack_config = copy.deepcopy(config)
    budget = config.threat.linf or _DEFAULT_LINF_BUDGET
    attack_config.threat.update(make_base_config().threat.to_dict(), linf=budget)
    return certify_config, attack_config

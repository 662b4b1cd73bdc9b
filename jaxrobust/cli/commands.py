"""Maps each subcommand to its library call, and formats the result for a terminal.

Each function imports only the modules that it needs, so that the command starts sooner.
"""

from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from jaxrobust.experiments import studies
from jaxrobust.experiments.config import ExperimentConfig, parse_config
from jaxrobust.experiments.factories import make_certified_smoothing, make_smoothing, make_threat
from jaxrobust.reporting import summaries
from jaxrobust.runs.results import load_results
from jaxrobust.runs.rows import CertifyRow


def execute_command(command: str, config: ConfigDict, workdir: str) -> str:
    """Runs "demo", "train", "evaluate", "certify" or "attack", and returns the text to print."""
    if command == "demo" or not studies.is_study(parse_config(config)):
        return _COMMANDS[command](config, workdir)
    runs = studies.plan(config, workdir, training=command == "train")
    if command == "certify":
        return _certify_study(runs)
    return "\n\n".join(_COMMANDS[command](run.config, str(run.workdir)) for run in runs)


def _execute_train(config: ConfigDict, workdir: str) -> str:
    from jaxrobust.experiments import surrogates, training

    if parse_config(config).surrogate.transforms is not None:
        return summaries.summarize_surrogates(surrogates.train(config, workdir))
    training.train(config, workdir)
    return f"The trained model is in {workdir}."


def _execute_evaluate(config: ConfigDict, workdir: str) -> str:
    from jaxrobust.experiments import corrupting, evaluating

    corruptions = parse_config(config).corruptions
    if corruptions.folder:
        rows = corrupting.evaluate(config, workdir)
        return summaries.summarize_corruptions(rows, corruptions.severity)
    return summaries.summarize_evaluation(evaluating.evaluate(config, workdir), workdir)


def _execute_certify(config: ConfigDict, workdir: str) -> str:
    from jaxrobust.experiments.certifying import certify

    return _summarize_certificates(parse_config(config), certify(config, workdir))


def _execute_attack(config: ConfigDict, workdir: str) -> str:
    from jaxrobust.experiments.attacking import attack

    return summaries.summarize_attacks(attack(config, workdir), workdir)


def _execute_demo(config: ConfigDict, workdir: str) -> str:
    from jaxrobust.experiments.demo import PICTURE, demo

    certify_summary = _summarize_certificates(parse_config(config), demo(config, workdir))
    attack_summary = summaries.summarize_attacks(load_results(workdir, "attack"), workdir)
    return f"{certify_summary}\nPlot: {Path(workdir) / PICTURE}\n\n{attack_summary}"


def _certify_study(runs: Sequence[studies.StudyRun]) -> str:
    from jaxrobust.experiments.certifying import certify

    results = []
    for run in runs:
        rows = certify(run.config, run.workdir)
        parsed = parse_config(run.config)
        results.append((make_threat(parsed), make_smoothing(parsed), rows))
    return summaries.summarize_study(results)


def _summarize_certificates(config: ExperimentConfig, rows: list[CertifyRow]) -> str:
    threat = make_threat(config, linf=0)  # The demo's `threat.linf` is only for its attack.
    smoothing = make_certified_smoothing(config)
    return summaries.summarize_certification(rows, threat, smoothing, config.certify.alpha)


_COMMANDS = {
    "demo": _execute_demo,
    "train": _execute_train,
    "evaluate": _execute_evaluate,
    "certify": _execute_certify,
    "attack": _execute_attack,
}

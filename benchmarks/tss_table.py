"""Trains, certifies and attacks rows of TSS's table, and prints them beside the published figures.

Every stage resumes, so a stopped run continues. Seconds include compilation, and are recorded only
for a certification that ran from its first image to its last.
"""

import json
import time
from pathlib import Path

import jax
import numpy as np
from absl import app, flags, logging
from ml_collections import ConfigDict

import jaxrobust
from jaxrobust.certification.resolvable.bounds import ResolvableProblem
from jaxrobust.configs import get_config, list_config_names
from jaxrobust.configs.tss import PUBLISHED
from jaxrobust.data import Dataset
from jaxrobust.experiments import attacking, certifying, training
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.datasets import load_evaluation_data
from jaxrobust.experiments.factories import make_certification_method, make_threat
from jaxrobust.runs.directory import has_output
from jaxrobust.runs.schema import Json
from jaxrobust.sampling.statistics import compute_lower_bound, format_accuracy

_WORKDIR = flags.DEFINE_string("workdir", None, "The directory of the runs.", required=True)
_TRAIN = flags.DEFINE_string("train", None, "The training data.", required=True)
_TEST = flags.DEFINE_string("test", None, "The test data.", required=True)
_ROWS = flags.DEFINE_list("rows", [x for x in PUBLISHED if x.startswith("mnist")], "The configs.")
_ATTACK = flags.DEFINE_bool("attack", True, "Whether to attack.")

# Far less than the defaults, so that two cores can complete the table.
_ATTACKS = {"names": "random,random_plus,pgd,grid", "attempts": 40, "eot_samples": 2}
_ATTACKS |= {"samples": 100, "repeats": 1}
_SCREENING_SAMPLES, _SCREENING_LEVEL = 2000, 1e-6


def run_row(name: str) -> str:
    config = _get_config_with_data(name)
    workdir = Path(_WORKDIR.value) / name
    trained = workdir.with_name(name.removesuffix("_l2"))
    training.train(_get_config_with_data(trained.name), trained)
    config.model.run = str(trained)

    notes_file = workdir / "table.json"
    notes = json.loads(notes_file.read_text()) if notes_file.exists() else {}
    is_uninterrupted = not has_output(workdir, "certify")
    start = time.perf_counter()
    rows = certifying.certify(config, workdir)
    if is_uninterrupted:
        notes["seconds"] = round((time.perf_counter() - start) / len(rows), 3)
    if "fixed" not in notes:
        notes["fixed"] = _count_fixed_sample_gains(name, config, rows)
    notes_file.write_text(json.dumps(notes))

    certified = np.array([row["certified_correct"] for row in rows])
    cells = [name, PUBLISHED[name], format_accuracy(certified)]
    if _ATTACK.value:
        config.attack.update(_ATTACKS)
        if make_threat(parse_config(config)).parts == ("translation",):
            config.attack.names = config.attack.names.replace(",pgd", "")
        attacked = attacking.attack(config, workdir)
        correct, abstained = (np.array([row[x] for row in attacked]) for x in ("top1", "abstained"))
        violated = certified & (correct + abstained < 1)
        cells += [format_accuracy(correct), violated.sum(), (certified & (abstained > 0)).sum()]
    passes = np.mean([row["forward_passes"] for row in rows])
    cells += [f"{passes:,.0f}", notes.get("seconds"), notes["fixed"]]
    return " | ".join(map(str, cells))


def _get_config_with_data(name: str) -> ConfigDict:
    config = get_config(name)
    config.data.update(train=_TRAIN.value, test=_TEST.value)
    return config


def _count_fixed_sample_gains(name: str, config: ConfigDict, rows: list[Json]) -> int | None:
    """Returns how many more images the fixed-sample test certifies at the published budget."""
    parsed = parse_config(config)
    data = load_evaluation_data(parsed)
    problem = getattr(make_certification_method(parsed, data.image_shape), "problem", None)
    if not isinstance(problem, ResolvableProblem):
        return None
    model = jaxrobust.load_model(config.model.run)
    uncertified = [not x["certified"] for x in rows]
    options = {"key": jax.random.key(1), "threat": problem.threat, "smoothing": problem.smoothing}

    def certify_fixed(subset: Dataset, sample_count: int) -> jaxrobust.Certificates:
        return jaxrobust.certify(
            model,
            subset.images,
            subset.labels,
            ids=subset.ids,
            method="fixed",
            max_draws=sample_count,
            **options,
        )

    if not len(data := data[np.array(uncertified)]):
        return 0
    votes = certify_fixed(data, _SCREENING_SAMPLES).votes
    assert votes
    label, successes, sample_count = np.transpose(votes.counts)
    failures = compute_lower_bound(sample_count - successes, sample_count, _SCREENING_LEVEL)
    if not len(data := data[(label == data.labels) & (failures < problem.compute_tolerance())]):
        return 0
    paper_config = get_config(f"{name}_paper" if f"{name}_paper" in list_config_names() else name)
    return int(
        np.sum(certify_fixed(data, paper_config.certify.max_draws or 100_000).certified_correct)
    )


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    attacked = ["attacked", "certified but wrong", "certified but abstained"] * _ATTACK.value
    costs = ["passes", "seconds", "more with fixed samples"]
    print(" | ".join(["config", "published", "certified", *attacked, *costs]))
    for name in _ROWS.value:
        print(run_row(name), flush=True)


if __name__ == "__main__":
    app.run(main)

"""Writes runs with synthetic rows, so that every reported number is known."""

import json

import numpy as np

from jaxrobust.configs import get_config
from jaxrobust.experiments.reporting import find_tss_experiment
from jaxrobust.reporting.aggregation import group_measurements
from jaxrobust.reporting.measurements import find_runs, read_run
from jaxrobust.runs.digests import hash_format_1_setting

TSS_MNIST_FINGERPRINT = "9d4a67aaac877787"


def write_record(
    workdir,
    stage,
    config_name,
    settings,
    *,
    seed=0,
    learning_rate=0.1,
    image_count=500,
    image_size=28,
    **about,
):
    """Writes a record of format 1, whose rows need no digest."""
    (workdir / stage).mkdir(parents=True)
    record = {
        "format": 1,
        "settings": {
            **settings,
            "checkpoint": f"{seed}/{learning_rate}",
            "data": {"images": image_count, "contents": "0"},
        },
        "config": get_config(config_name).to_dict(),
        "about": {
            "kind": "arrays",
            "source": TSS_MNIST_FINGERPRINT,
            "training": {"seed": seed, "learning_rate": learning_rate},
            "image_shape": [image_size, image_size, 1],
            **about,
        },
    }
    (workdir / f"{stage}.json").write_text(json.dumps(record))


def write_rows(directory, rows):
    (directory / "1.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_certify_run(workdir, correct_count, row_count=500, brightness=0.5, **options):
    """Certifies `correct_count` images, and 10 more with an incorrect label. The rest reach 0.2."""
    settings = {
        "seed": 0,
        "alpha": 0.001,
        "threat": {"brightness": brightness},
        "smoothing": {"brightness": 0.6},
    }
    write_record(workdir, "certify", "mnist_brightness", settings, **options)
    rows = [
        {
            "id": 20 * index,
            "true_label": 1,
            "label": 0 if correct_count <= index < correct_count + 10 else 1,
            "radius": brightness if index < correct_count + 10 else 0.2,
            "certified_correct": index < correct_count,
        }
        for index in range(row_count)
    ]
    write_rows(workdir / "certify", rows)


def write_attack_run(workdir, points, unstarted_count=0):
    """Writes a setting for each (k, levels) in `points`. k - levels / 4 of 10 images are robust."""
    settings = [
        {
            "seed": 0,
            "norm": "linf",
            "budget": levels / 255,
            "k": k,
            "gradient": "bpda",
            "barrage": {"k": k, "without": []},
            "attacks": {"pgd": [40, 10 if k else 1]},
            "samples": 1,
            "default": False,
            "targeted": False,
            "ensemble": {"samples": 1},
        }
        for k, levels in points
    ]
    planned = [*map(hash_format_1_setting, settings), *map(str, range(unstarted_count))]
    options = {"image_count": 10, "image_size": 224, "planned": planned}
    write_record(workdir, "attack", "imagenet_table1", {}, **options)
    for number, (setting, (k, levels)) in enumerate(zip(settings, points, strict=True), 1):
        directory = workdir / f"attack/{number}"
        (directory / "images").mkdir(parents=True)
        (directory / "setting.json").write_text(json.dumps(setting))
        write_rows(directory, [_make_attack_row(index, k - levels // 4) for index in range(10)])
        for index in range(10):
            np.save(directory / f"images/{index}.npy", np.zeros((4, 4, 1)))


def read_groups(root, warnings=None):
    """Returns the groups of the runs below `root`, as `report` does."""
    warnings = [] if warnings is None else warnings
    return group_measurements(
        measurement
        for workdir, name in find_runs([root]).items()
        for measurement in read_run(workdir, name, warnings, find_tss_experiment)
    )


def _make_attack_row(image_id, robust_count):
    scores = {"top1": float(image_id < robust_count), "top5": 1.0}
    return scores | {
        "id": image_id,
        "true_label": 0,
        "target": None,
        "chosen": "",
        "chosen_top5": "",
        "attacks": {},
        "scores": {"pgd": scores, "clean": {"top1": 1.0, "top5": 1.0}},
        "parameters": {},  # Skips the checks that need an attack's trace.
    }

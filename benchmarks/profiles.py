"""Runs the same jobs under the CPU's and the GPU's profile, on this machine, and compares them.

usage: python -m benchmarks.profiles [MODEL]

MODEL is anything that `load_model` takes, for 224 px. The images are scikit-image's photographs.
"""

import sys
import warnings

import jax
import numpy as np

from jaxrobust import Barrage, Smoothing, Threat, attack, certify, load_model
from jaxrobust.runtime.backend import use_profile
from tests.reference.photographs import load_photographs

_CHUNK_SIZE = 16


def _attack_with_barrage(model, images: np.ndarray):
    return attack(
        model,
        images,
        np.asarray(model(images)).argmax(1),
        key=jax.random.key(0),
        threat=Threat(linf=2 / 255),
        defense=Barrage(5),
        attacks="pgd",
        steps=3,
        eot_samples=4,
        samples=1,
        repeats=8,
        checks=False,
        ids=np.arange(len(images)),
        chunk_size=_CHUNK_SIZE,
    )


def _certify_rotation(model, images: np.ndarray):
    options = {"threat": Threat(rotation=0.2), "smoothing": Smoothing(pixel=0.12, disc=True)}
    options |= {"key": jax.random.key(0), "ids": np.arange(len(images))}
    return certify(model, images, max_draws=1500, chunk_size=_CHUNK_SIZE, **options)


def main(source: str = "timm/resnet18.a1_in1k") -> None:
    warnings.simplefilter("ignore")
    model = load_model(source)
    images = load_photographs((224, 224, 3))
    attacked = []
    for profile in ("cpu", "gpu"):
        with use_profile(profile):
            certificates = _certify_rotation(model, images)
            for field in ("label", "certified", "radius", "forward_passes"):
                print(f"{profile}: {field} {getattr(certificates, field).tolist()}", flush=True)
            result = _attack_with_barrage(model, images)
        for name in ("clean", "pgd"):
            scores = [row["scores"][name]["top1"] for row in result.rows]
            print(f"{profile}: top-1 of {name} {scores}", flush=True)
        attacked.append(result.images)
    print(f"{np.isclose(*attacked, atol=1e-6).mean():.1%} of the attacked values are equal.")


if __name__ == "__main__":
    main(*sys.argv[1:])

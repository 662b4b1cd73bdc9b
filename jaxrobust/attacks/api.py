"""`attack`: the robust accuracy of a classifier, with or without a random defense."""

import warnings

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxrobust.attacks.options import AttackOptions
from jaxrobust.attacks.registry import AttackSelection
from jaxrobust.attacks.result import AttackResult
from jaxrobust.attacks.scoring import LabeledBatch
from jaxrobust.attacks.suite import AttackSuite, make_attack_suite
from jaxrobust.errors import InputError, check_choice
from jaxrobust.interfaces import Classifier, Defense
from jaxrobust.threats.threat import Threat
from jaxrobust.validation import check_ids, check_images, check_labels


def attack(
    model: Classifier,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    key: jax.Array,
    threat: Threat,
    defense: Defense | None = None,
    attacks: AttackSelection | None = None,
    attempts: int | None = None,
    steps: int | None = None,
    eot_samples: int | None = None,
    restarts: int = 1,
    targets: ArrayLike | str | None = None,
    samples: int | None = None,
    rule: str | None = None,
    alpha: float = 0.001,
    repeats: int | None = None,
    checks: bool = True,
    ids: ArrayLike | None = None,
    chunk_size: int | None = None,
) -> AttackResult:
    """Attacks each image, selects its strongest candidate, and scores that on new samples.

    The candidates are the results of the attacks and their restarts, the baselines, and the clean
    image. Selection and scoring use independent samples of the defense, so a misclassification by
    chance during selection does not count as a success. Each failed check also issues a warning.

    Args:
        model: Maps NHWC images in pixel units to logits, each image independently.
        images: NHWC, as uint8 or as floats in [0, 1].
        labels: The true classes, with shape (images,).
        key: A JAX random key.
        threat: `Threat(linf=...)` or `Threat(l2=...)`, in pixel units. Or any of the
            transformations, whose parameters are then searched, with or without `l2`.
        defense: A `Barrage`, a `Smoothing`, or any `(keys, images) -> images` with one key for
            each image.
        attacks: One or more names from `jaxrobust.attacks.ATTACKS`, an `Attack` or other
            `AttackMethod`, or a dict of them. The default is the strongest that were measured.
            Images that remain correct then get a multi-targeted attack if the defense is
            deterministic, and straight-through gradients, Square or SPSA if their gradient is
            unusable. For transformations, names from `SEARCHES`; by default all.
        attempts: For transformations, the number of points that a search evaluates: by default
            100, or 1,000 with no defense. Random+ and PGD start from a tenth as many.
        steps: Replaces each attack's number of steps, except FGSM's. Within the default, Square
            takes 50 queries for each.
        eot_samples: Replaces the number of samples of the defense for one EoT gradient or one
            point of a search. With no defense there is one.
        restarts: The number of runs of each attack, with independent starts and samples.
        targets: An incorrect class for each image, or "random". If None, any misclassification
            is a success.
        samples: The number of samples in one prediction, as in `predict`; at most 10,000. Pass 1
            to score a single barrage, as the BaRT paper does.
        rule: As in `predict`.
        alpha: As in `predict`. An abstention counts as incorrect.
        repeats: The number of predictions of each candidate. The default is about 200 / samples,
            up to 40.
        checks: Whether to run the baselines: random noise, one step, and half the steps.
        ids: Distinct integers that select each image's samples. The default is a checksum of its
            pixels, so calls in a loop use independent samples for different images.
        chunk_size: The number of samples that a device processes at once. It affects only speed,
            memory and the order in which gradients are summed.

    Returns:
        Each image's strongest candidate and its scores.
    """
    images = check_images(images)
    labels = check_labels(labels, len(images))
    ids = check_ids(ids, images)
    options = AttackOptions(
        images=images,
        threat=threat,
        defense=defense,
        attacks=attacks,
        attempts=attempts,
        steps=steps,
        eot_samples=eot_samples,
        restarts=restarts,
        targeted=targets is not None,
        samples=samples,
        rule=rule,
        alpha=alpha,
        repeats=repeats,
        checks=checks,
        chunk_size=chunk_size,
    )
    suite = make_attack_suite(model, options, key, len(images))
    check_labels(labels, len(images), suite.class_count)
    batch = LabeledBatch(images, labels, _resolve_targets(suite, targets, labels, ids), ids)
    result = AttackResult(np.empty(images.shape, "f4"), np.empty(images.shape, "f4"), [])
    for index, image_result in enumerate(suite.run(batch)):
        result.images[index] = image_result.image
        result.top5_images[index] = image_result.top5_image
        result.rows.append(image_result.row)
    for failed_check in result.doubts:
        warnings.warn(failed_check, stacklevel=2)
    return result


def _resolve_targets(
    suite: AttackSuite, targets: ArrayLike | str | None, labels: np.ndarray, ids: np.ndarray
) -> np.ndarray | None:
    """Returns each image's target class, or None for an untargeted attack."""
    if targets is None:
        return None
    if isinstance(targets, str):
        check_choice("targets", targets, ["random"])
        return suite.sample_targets(labels, ids)
    classes = check_labels(targets, len(labels), suite.class_count, name="targets")
    if (indices := np.flatnonzero(classes == labels)).size:
        raise InputError(
            f"targets must differ from labels, but both are {labels[indices[0]]} for image "
            f"{indices[0]}.",
            parameter="targets",
        )
    return classes

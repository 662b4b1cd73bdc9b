"""`certify`: validates its arguments, and runs the chosen method on every image."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from jaxrobust.certification.base import CertificationMethod
from jaxrobust.certification.certificates import Certificates, Votes, stack_certificates
from jaxrobust.certification.geometric.anchors import Anchors
from jaxrobust.certification.registry import make_method
from jaxrobust.certification.result import Certificate
from jaxrobust.defenses import Smoothing
from jaxrobust.interfaces import Classifier
from jaxrobust.sampling.forward import ForwardExecutor
from jaxrobust.threats.threat import Threat
from jaxrobust.validation import check_ids, check_images, check_labels


def certify(
    model: Classifier,
    images: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    key: jax.Array,
    threat: Threat,
    smoothing: Smoothing | None,
    alpha: float = 0.001,
    method: str | Anchors | None = None,
    max_draws: int | None = None,
    ids: ArrayLike | None = None,
    chunk_size: int | None = None,
    progress: bool = False,
) -> Certificates:
    """Proves that the smoothed classifier keeps its prediction under every attack in the threat.

    A certificate states that, for every attack, `model` gives the attacked image one and the same
    class with probability above ½ under the smoothing noise. For each image, the probability of a
    false statement is at most `alpha`. Certifying an image again with another key adds to it.

    Args:
        model: Maps NHWC images in pixel units to logits, each image independently. For a pytree,
            such as `jax.tree_util.Partial(apply, weights)`, new weights do not recompile.
        images: NHWC, as uint8 or as floats in [0, 1].
        labels: (N,) true classes. They are used only for `certified_correct`.
        key: A JAX random key.
        threat: Rotation, scaling or a `Path`, alone or with brightness and ℓ₂; brightness
            or contrast, alone or with ℓ₂; ℓ₂; or a translation. With `clip=False`, any of blur,
            translation, brightness and contrast, but not contrast with ℓ₂.
        smoothing: The noise that defines the smoothed classifier. None certifies `model` itself
            against a translation, by evaluating every shift.
        alpha: The permitted probability of a false statement about one image.
        method: The default stops as soon as it has decided whether the threat is covered: "path"
            for a rotation, scaling, `Path`, or clipped brightness or contrast, and otherwise
            "sequential". "fixed" takes all `max_draws` samples, for the largest radius and for
            `votes`. "enumerate" evaluates every shift. "anchors" or an `Anchors` is the TSS
            paper's procedure for rotation and scaling.
        max_draws: The maximum number of samples of an image after its class is selected, by
            default 100,000. For "path" the default is 50 times the minimum cost of the image's
            path, limited to between 20,000 and 2,000,000. For "anchors" it is the maximum for one
            anchor, by default 10,000.
        ids: (N,) distinct integers that select each image's noise. The default is a checksum of
            its pixels, so calls in a loop use independent samples for different images.
        chunk_size: The samples that a device processes at once. It affects only speed and memory.
        progress: Whether to show a progress bar.

    Returns:
        The label, status and radius of each image, in the order of `images`.
    """
    images = check_images(images)
    ids = check_ids(ids, images)
    labels = None if labels is None else check_labels(labels, len(images))
    chosen_method = make_method(threat, smoothing, alpha, images.shape[1:], method, max_draws)
    certifier = Certifier(model, chosen_method, key, chunk_size, len(images))
    if labels is not None:
        check_labels(labels, len(images), certifier.class_count)
    stream = certifier.run(images, ids)
    by_index = dict(iter(tqdm(stream, "certify", len(images), unit="image", disable=not progress)))
    entries = [by_index[index] for index in range(len(images))]
    result = stack_certificates(entries, labels)
    if smoothing and (counts := [entry.votes for entry in entries if entry.votes]):
        return dataclasses.replace(result, votes=Votes(counts, labels, smoothing, float(alpha)))
    return result


class Certifier:
    """A method compiled for a model, for callers that store certificates as they are completed.

    Args:
        model: Maps NHWC images in pixel units to logits.
        method: A result of `make_method`.
        key: A JAX random key.
        chunk_size: The samples that a device processes at once, or None for the default.
        image_count: The number of images, if known, so that a small job gets a small chunk.

    Attributes:
        executor: The compiled program that renders, smooths and classifies samples.
        class_count: The number of logits.
    """

    def __init__(
        self,
        model: Classifier,
        method: CertificationMethod,
        key: jax.Array,
        chunk_size: int | None = None,
        image_count: int | None = None,
    ) -> None:
        make_executor = functools.partial(
            ForwardExecutor,
            model,
            key=key,
            image_shape=method.request.image_shape,
            chunk_size=chunk_size,
        )
        self._method = method
        self.executor = method.prepare(make_executor, image_count)
        self.class_count = self.executor.class_count

    def run(self, images: np.ndarray, ids: np.ndarray) -> Iterator[tuple[int, Certificate]]:
        """Yields the index and certificate of each of the NHWC `images`, in order of completion."""
        return self._method.run(self.executor, images, ids)

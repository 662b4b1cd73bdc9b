"""Linear classifiers with any number of classes, and their exact robust images."""

from typing import NamedTuple

import numpy as np

from jaxrobust import Threat

IMAGE_SHAPE = (6, 6, 1)


def compute_linear_logits(weights, images):
    return (images.reshape(len(images), -1) - 0.5) @ weights


class MulticlassProblem(NamedTuple):
    """`weights` has the shape (pixels, classes). No perturbation below 0.2 leaves [0, 1]."""

    weights: np.ndarray
    images: np.ndarray

    @classmethod
    def from_seed(cls, seed, class_count, image_count=40):
        rng = np.random.default_rng(seed)
        weights = rng.normal(size=(np.prod(IMAGE_SHAPE), class_count)).astype(np.float32)
        return cls(weights, rng.uniform(0.2, 0.8, (image_count, *IMAGE_SHAPE)).astype(np.float32))

    def compute_labels(self, preprocess=np.asarray):
        return compute_linear_logits(self.weights, preprocess(self.images)).argmax(1)

    def compute_max_margins(self, threat: Threat, preprocess=np.asarray):
        """Returns each image's largest margin within `threat`, which is negative if it is robust.

        Under L∞, `preprocess` may be any nondecreasing function of each pixel.
        """
        labels = self.compute_labels(preprocess)
        margins = np.full(len(labels), -np.inf)
        for target, target_weights in enumerate(self.weights.T):
            gradients = target_weights - self.weights.T[labels]
            steps = threat.linf * np.sign(gradients)
            if threat.l2:
                steps = threat.l2 * gradients / (np.linalg.norm(gradients, axis=1)[:, None] + 1e-30)
            optima = preprocess(np.float32(self.images + steps.reshape(self.images.shape)))
            logits = compute_linear_logits(self.weights, optima)
            target_margins = logits[:, target] - logits[np.arange(len(labels)), labels]
            margins = np.maximum(margins, np.where(labels == target, -np.inf, target_margins))
        return margins

"""The attack inside adversarial training."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxrobust.attacks import Ball, Loss, Task, Victim
from jaxrobust.attacks.registry import GRADIENT_ATTACKS, resize_attack
from jaxrobust.data.pipeline import Batch
from jaxrobust.interfaces import Classifier, Defense
from jaxrobust.runtime.rng import RngStream


@dataclasses.dataclass(frozen=True)
class Adversary:
    """Replaces training images with adversarial examples.

    Attributes:
        attack: A name in `GRADIENT_ATTACKS`.
        steps: The number of attack steps.
        samples: The samples of the defense for each gradient.
        ensemble: Whether the attack's loss is that of the mean softmax, as the training loss is.
        norm: "l2" or "linf".
        radius: The budget in that norm, in pixel units.
    """

    attack: str
    steps: int
    samples: int
    ensemble: bool
    norm: str
    radius: float

    def __call__(
        self, model: Classifier, defense: Defense | None, key: jax.Array, batch: Batch
    ) -> jax.Array:
        """Returns adversarial examples with the shape of `batch.images`.

        Args:
            model: The classifier in inference mode.
            defense: The training defense, or None.
            key: The root key. Each image and epoch gets independent samples.
            batch: The images to attack, with their labels.
        """
        attack = resize_attack(GRADIENT_ATTACKS[self.attack], self.steps, self.samples)
        if self.ensemble:
            attack = dataclasses.replace(attack, loss=Loss(attack.loss.formula, "softmax"))
        images = jnp.asarray(batch.images)
        labels = jnp.asarray(batch.labels)
        keys = batch.derive_keys(key, RngStream.TRAIN_ATTACK)
        task = Task(Ball(images.clip(0, 1), self.radius, self.norm), labels, keys)
        return attack.run(Victim(model, defense, len(images) * self.samples), task)

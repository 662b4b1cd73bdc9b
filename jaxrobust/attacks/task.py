"""The inputs of an attack: the images with their budget, and the model with its defense."""

import dataclasses
import enum
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrobust.attacks.constraints import Ball
from jaxrobust.attacks.losses import compute_margin
from jaxrobust.interfaces import Classifier, Defense
from jaxrobust.runtime.rng import make_per_image_keys
from jaxrobust.threats.threat import Threat


class AttackStream(enum.IntEnum):
    """The independent random streams of an image's key. Stored runs depend on these values.

    START is for the starting point, DEFENSE for the defense's samples, CHAIN for a barrage's shared
    chain, DIRECTION for random search directions, NOISE for the noise baseline, and GRADIENT_CHECK
    for the finite differences that test a gradient.
    """

    START = 0
    DEFENSE = 1
    CHAIN = 2
    DIRECTION = 3
    NOISE = 4
    GRADIENT_CHECK = 5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A batch of images to attack. All of an attack's randomness for an image comes from its key.

    Attributes:
        ball: The images and the perturbation budget.
        labels: Each image's true class, or its target if `targeted`, with shape (images,).
        keys: One random key for each image.
        targeted: Whether the attack must produce `labels`, and not avoid them.
    """

    ball: Ball
    labels: jax.Array
    keys: jax.Array
    targeted: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def pose(
        cls,
        keys: jax.Array,
        images: ArrayLike,
        labels: ArrayLike,
        *,
        threat: Threat,
        targeted: bool = False,
    ) -> Self:
        """Returns the task of attacking NHWC `images` within an L∞ or L₂ `threat`.

        `keys` is one key for each image, or a single key to split.
        """
        ball = Ball.around(images, threat)
        image_keys = make_per_image_keys(keys, len(ball.centres))
        return cls(ball, jnp.asarray(labels), image_keys, targeted)

    def stream(self, stream: int, step: ArrayLike = 0) -> jax.Array:
        """Returns each image's key for one `AttackStream` and one step."""

        def derive_key(key: jax.Array) -> jax.Array:
            return jax.random.fold_in(jax.random.fold_in(key, stream), step)

        return jax.vmap(derive_key)(self.keys)

    def compute_progress(self, logits: jax.Array) -> jax.Array:
        """Returns each image's logit margin, signed so that it is positive for a success.

        Args:
            logits: With shape (images, classes).
        """
        return jax.vmap(compute_margin)(logits, self.labels) * (-1 if self.targeted else 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Victim:
    """A classifier with its defense, and the layout of the defense's samples.

    Attributes:
        chunk_size: The maximum number of samples that pass through the model at once. At least one
            sample of each image does.
        axis_name: Under `shard_map`, a mesh axis whose devices all hold the same images and divide
            the samples among them.
    """

    model: Classifier
    defense: Defense | None = None
    chunk_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    axis_name: str | None = dataclasses.field(default=None, metadata={"static": True})

    def compute_logits(self, keys: jax.Array, images: jax.Array) -> jax.Array:
        """Returns the logits of one sample of the defense, with shape (images, classes).

        Args:
            keys: One for each image, such as `task.stream(AttackStream.DEFENSE, step)`.
            images: NHWC.
        """
        return self.model(images if self.defense is None else self.defense(keys, images))

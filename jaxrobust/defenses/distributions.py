"""The distributions of smoothing parameters, and how far a shift can change a probability.

An attack adds δ to the parameter, which turns its distribution P₀ into P₁. By the Neyman-Pearson
lemma, of all sets with a given probability under P₁, the one with the minimum probability under P₀
holds the points where P₁/P₀ is greatest.
"""

import abc
import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from scipy import special

from jaxrobust.ops import elementary


@dataclasses.dataclass(frozen=True)
class Distribution(abc.ABC):
    """A distribution of one real number. Each subclass is a pytree whose only leaf is `scale`.

    Attributes:
        scale: The scale parameter, in the units of the number.
        name: The name of the family in stored settings.
    """

    scale: float

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        # Not `register_dataclass`: its tree structures compare equal for different classes with
        # the same fields, so they would not distinguish two families.
        jax.tree_util.register_pytree_node(
            cls, lambda node: ((node.scale,), cls), lambda family, leaves: family(*leaves)
        )

    @abc.abstractmethod
    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Returns independent float32 samples of the given `shape`."""

    @abc.abstractmethod
    def compute_min_probability(self, probability: float, shift: float) -> float:
        """Returns the minimum probability under P₀ of a set that has `probability` under P₁.

        Args:
            probability: At most ½.
            shift: |δ|, in the units of `scale`. The result decreases as it grows.
        """


class Gaussian(Distribution):
    """The normal distribution with mean 0 and standard deviation `scale`."""

    name = "gaussian"

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        return self.scale * jax.random.normal(key, shape, jnp.float32)

    def compute_min_probability(self, probability: float, shift: float) -> float:
        return float(special.ndtr(special.ndtri(probability) - shift / self.scale))


class FoldedGaussian(Distribution):
    """The absolute value of a Gaussian with standard deviation `scale`."""

    name = "folded_gaussian"

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        return abs(Gaussian(self.scale).sample(key, shape))

    def compute_min_probability(self, probability: float, shift: float) -> float:
        return 2 * Gaussian(self.scale).compute_min_probability(probability / 2, shift)


class Exponential(Distribution):
    """The exponential distribution with mean `scale`."""

    name = "exponential"

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        return self.scale * -elementary.compute_log1p(-jax.random.uniform(key, shape, jnp.float32))

    def compute_min_probability(self, probability: float, shift: float) -> float:
        return probability * math.exp(-shift / self.scale)


class Laplace(Distribution):
    """The distribution with a density proportional to exp(−|t| / scale)."""

    name = "laplace"

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        uniform = jax.random.uniform(key, shape, jnp.float32, -1 + 2.0**-24, 1)
        return self.scale * jnp.sign(uniform) * elementary.compute_log1p(-abs(uniform))

    def compute_min_probability(self, probability: float, shift: float) -> float:
        # Half of P₁ lies in the exponential tail beyond the shift, and `probability` is at most ½.
        return Exponential(self.scale).compute_min_probability(probability, shift)


class Uniform(Distribution):
    """Uniform on an interval of width `scale`, which starts at 0 for blur and is else centred."""

    name = "uniform"

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        return self.scale * jax.random.uniform(key, shape, jnp.float32, -0.5, 0.5)

    def compute_min_probability(self, probability: float, shift: float) -> float:
        return max(probability - shift / self.scale, 0.0)

"""Backward-pass differentiable approximation (Athalye, Carlini and Wagner, ICML 2018)."""

import dataclasses
from collections.abc import Callable

import jax

from jaxrobust.errors import InputError
from jaxrobust.interfaces import Defense, DefenseProperties, get_defense_properties
from jaxrobust.ops.gradients import straight_through


def bpda(defense: Defense, surrogate: Defense | None = None) -> Defense:
    """Returns a defense with the values of `defense` and the gradient of `surrogate`.

    The result is scored as `defense` is, and several results can be composed.

    Args:
        defense: A function `(keys, images) -> images`. It is never differentiated, so it may round
            or call the host.
        surrogate: A differentiable function that gets the same keys and images and returns the
            same shape. None is the identity.
    """
    return _BpdaDefense(defense, surrogate)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _BpdaDefense:
    defense: Defense
    surrogate: Defense | None

    def __call__(self, keys: jax.Array, images: jax.Array) -> jax.Array:
        outputs = self.defense(keys, jax.lax.stop_gradient(images))
        approximations = images if self.surrogate is None else self.surrogate(keys, images)
        if approximations.shape != outputs.shape:
            raise InputError(
                f"defense returns shape {outputs.shape}, but its surrogate returns shape "
                f"{approximations.shape}. Pass bpda a surrogate with the defense's output shape."
            )
        return straight_through(outputs, approximations.astype(outputs.dtype))

    @property
    def defense_properties(self) -> DefenseProperties:
        """The properties of `defense` that do not concern its gradient, which is replaced."""
        forward = get_defense_properties(self.defense)
        backward = get_defense_properties(self.surrogate)
        return DefenseProperties(
            aggregation_rule=forward.aggregation_rule,
            abstains=forward.abstains,
            requires_unit_range=forward.requires_unit_range or backward.requires_unit_range,
            preserves_shape=forward.preserves_shape,
            has_custom_code=forward.has_custom_code or backward.has_custom_code,
            is_slow_to_trace=forward.is_slow_to_trace and not backward.has_custom_code,
            check_for_scoring=forward.check_for_scoring,
            share_chain=self._make_chain_key_setter(forward, backward),
        )

    def _make_chain_key_setter(
        self, forward: DefenseProperties, backward: DefenseProperties
    ) -> Callable[[jax.Array], Defense] | None:
        """Returns the function that shares one chain in both passes, if both can share it.

        A surrogate that cannot might derive each image's chain from its key, and would then give
        the gradient of another chain than the forward pass ran.
        """
        set_forward_key = forward.share_chain
        set_backward_key = backward.share_chain
        if set_forward_key is None:
            return None
        if self.surrogate is None:
            return lambda key: bpda(set_forward_key(key))
        if set_backward_key is None:
            return None
        return lambda key: bpda(set_forward_key(key), set_backward_key(key))

import jax
import numpy as np
import pytest
from scipy import special

from jaxrobust import InputError
from jaxrobust.attacks import Loss


@pytest.mark.numerical
def test_cross_entropy_gradient_is_accurate_for_confident_prediction():
    margins = np.float32([1, 30, 80])
    compute_gradient = jax.grad(lambda logits: Loss().terms(logits, 0, False).loss)
    actual = jax.jit(jax.vmap(compute_gradient))(np.stack([margins, 0 * margins], 1))
    np.testing.assert_allclose(actual, np.outer(special.expit(-margins), [-1, 1]), rtol=1e-4)


def test_named_losses_have_equal_pytree_structure():
    assert jax.tree.structure(Loss("ce")) == jax.tree.structure(Loss("top5", "softmax"))


@pytest.mark.parametrize("parameter", ["formula", "average"])
def test_loss_raises_input_error_for_unknown_name(parameter):
    with pytest.raises(InputError, match=f"{parameter} must be one of"):
        Loss(**{parameter: "hinge"})

"""The chains that a barrage samples, and the arguments that it accepts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrobust import Barrage, InputError, Transform, predict
from tests.unit.defenses.helpers import (
    BUILTIN_GROUPS,
    IMAGE_SHAPE,
    SCALE,
    SQUARE,
    make_batch,
    make_linear_surrogate,
    make_mock_barrage,
)


def is_jointly_uniform(*columns):
    """Returns whether all combinations of the columns' values are equally frequent."""
    counts = stats.contingency.crosstab(*columns).count
    return stats.chisquare(counts.ravel()).pvalue > 1e-4


def sample_chains(barrage, count):
    sample = jax.jit(lambda key: barrage.chains(jax.random.split(key, count)))
    return np.asarray(sample(jax.random.key(0)))


def test_chains_have_the_frequencies_of_the_paper():
    barrage = Barrage(k=5)
    chains = sample_chains(barrage, 70_000)
    assert (chains[:, :5] >= 0).all()
    assert (chains[:, 5:] == -1).all()
    groups = np.array([BUILTIN_GROUPS.index(transform.group) for transform in barrage.members()])
    chain_groups = groups[chains[:, :5]]
    assert (np.diff(np.sort(chain_groups), axis=1) > 0).all()
    for column in chains[:, :5].T:
        expected_counts = len(column) / 10 / np.bincount(groups)[groups]
        assert stats.chisquare(np.bincount(column), expected_counts).pvalue > 1e-4
    assert is_jointly_uniform(chain_groups[:, 0], (chain_groups[:, 1] - chain_groups[:, 0]) % 10)
    assert is_jointly_uniform(chain_groups[0::2, 2], chain_groups[1::2, 2])  # Adjacent images.


def test_chain_length_is_uniform_and_independent_of_transforms_for_range_of_k():
    chains = sample_chains(Barrage((1, 5), without=BUILTIN_GROUPS[5:]), 20_000)
    lengths = (chains >= 0).sum(1)
    assert set(lengths) == {1, 2, 3, 4, 5}
    assert is_jointly_uniform(lengths)
    counts = stats.contingency.crosstab(lengths, chains[:, 0]).count
    assert stats.chi2_contingency(counts).pvalue > 1e-4


def test_chains_are_equal_with_chain_key(key):
    assert len(np.unique(sample_chains(make_mock_barrage(3), 12), axis=0)) > 1
    assert len(np.unique(sample_chains(make_mock_barrage(3, chain_key=key), 12), axis=0)) == 1


def test_barrage_samples_independent_parameters_with_traced_chain_key(key):
    keys, images = make_batch()
    barrage = make_mock_barrage(1, SQUARE)
    apply_barrage = jax.jit(lambda key, images: barrage.share_chain(key)(keys, images))
    assert len(np.unique(apply_barrage(key, images[:1].repeat(12, axis=0)), axis=0)) == 12


def test_transform_list_omits_color_transforms_for_one_channel():
    assert len(Barrage().members(channels=1)) == 17


def test_transform_list_omits_names_and_groups_in_without():
    names = {transform.name for transform in Barrage(without=["seam_carving", "grey"]).members()}
    assert len(names) == 20
    assert not names & {"seam_carving", "grey_mix"}


def test_barrage_returns_input_for_k_of_zero():
    keys, images = make_batch()
    np.testing.assert_array_equal(make_mock_barrage(0, SQUARE)(keys, images), images)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 11}, "10 groups"),
        ({"k": 10, "without": "jpeg"}, "9 groups"),
        ({"k": -1}, "k must"),
        ({"k": 2.5}, "k must"),
        ({"k": (3, 1)}, "low, high"),
        ({"k": (1, 2, 3)}, "pair"),
        ({"k": 0, "without": BUILTIN_GROUPS}, "0 groups"),
        ({"without": "seams"}, "seam_carving"),
        ({"extra": [np.square]}, "Transform"),
        ({"extra": [Transform("jpeg", jnp.square)]}, "Two transforms"),
        ({"backend": "gpu"}, "device, host"),
        ({"surrogates": "runs/surrogates"}, "load_surrogates"),
    ],
)
def test_barrage_raises_input_error_for_invalid_option(options, message):
    with pytest.raises(InputError, match=message):
        Barrage(**options)


def test_barrage_names_missing_surrogates_and_their_parameter():
    with pytest.raises(InputError, match=r"not given: jpeg, seam_carving.*\.train\(") as error:
        Barrage(gradient="combo")
    assert error.value.parameter == "surrogates"


def test_barrage_raises_input_error_for_surrogate_of_other_image_shape(key):
    surrogates = {"square": make_linear_surrogate(SQUARE, 1)}
    barrage = make_mock_barrage(1, SQUARE, gradient="bpda", surrogates=surrogates)
    with pytest.raises(InputError, match=r"trained for images of shape \(4, 5, 3\)"):
        barrage(key, np.zeros((1, 3, 5, 3), np.float32))


def test_barrage_raises_input_error_for_surrogate_of_other_scale_filters():
    surrogates = {"square": make_linear_surrogate(SQUARE, 1)}
    with pytest.raises(InputError, match="trained for scale_filters=True"):
        make_mock_barrage(1, SQUARE, gradient="bpda", surrogates=surrogates, scale_filters=False)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.full((2, *IMAGE_SHAPE), 200.0), "Divide by 255"),
        (np.zeros((2, 3, 4, 5)), "NHWC"),
    ],
    ids=["range", "layout"],
)
def test_barrage_raises_input_error_for_invalid_images(images, message, key):
    with pytest.raises(InputError, match=message):
        make_mock_barrage()(key, images)


@pytest.mark.parametrize(
    ("options", "images", "message"),
    [
        ({"k": 9}, np.zeros((1, 4, 5, 1)), "8 groups of transforms for grey"),
        ({"chain_key": np.uint32([0, 0])}, np.zeros((1, *IMAGE_SHAPE)), "chain_key must be None"),
        ({}, np.full((1, *IMAGE_SHAPE), 1.25), "must lie in"),
    ],
    ids=["k", "chain_key", "range"],
)
def test_predict_raises_input_error_if_barrage_cannot_be_scored(options, images, message, key):
    with pytest.raises(InputError, match=message):
        predict(jnp.ravel, images, key=key, defense=Barrage(**options), unclipped=True)


def test_barrage_returns_nan_for_traced_k_above_group_count(key):
    barrage = make_mock_barrage(2, [SCALE, Transform("tint", jnp.square, needs_colour=True)])
    grey_images = np.zeros((2, 4, 5, 1), np.float32)
    assert np.isnan(jax.jit(lambda barrage: barrage(key, grey_images))(barrage)).all()

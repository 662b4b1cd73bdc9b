import jax
import numpy as np
import pytest

from jaxrobust import Smoothing
from jaxrobust.models import Architecture, Model
from tests.reference.random_models import make_random_model


@pytest.mark.parametrize(
    ("name", "class_count", "image_shape", "expected"),
    [  # The TSS authors' networks and torchvision's. The integration tests have the larger ones.
        ("mnist", 10, (28, 28, 1), 1_974_762),
        ("resnet20", 10, (32, 32, 3), 272_474),
        ("resnet18", 1000, (224, 224, 3), 11_689_512),
    ],
)
def test_network_has_published_parameter_count(name, class_count, image_shape, expected):
    params = Architecture(name, class_count, image_shape).get_variable_shapes()["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == expected


@pytest.mark.parametrize("name", ["mnist", "resnet7", "resnet20"])
def test_declared_head_has_one_output_for_each_class(name):
    architecture = Architecture(name, 7, (8, 8, 3))
    head = architecture.get_variable_shapes()["params"][architecture.spec.head_name]
    assert head["bias"].shape == (7,)


def test_fingerprints_differ_for_networks_with_same_variables():
    architectures = [
        Architecture(name, 10, (32, 32, 3))
        for name in ("resnet18_cifar", "resnet18_cifar_max_pool")
    ]
    assert len({Model(architecture, {}).fingerprint() for architecture in architectures}) == 2


@pytest.mark.parametrize(("name", "disc"), [("resnet7_level", False), ("resnet7_level_disc", True)])
def test_mean_subtracting_network_is_invariant_to_brightness(name, disc, key, rng):
    model = make_random_model(Architecture(name, 3, (8, 8, 1)))
    images = np.float32(rng.random((4, 8, 8, 1)))
    expected = model(Smoothing(brightness=0, disc=disc)(key, images))
    actual = model(Smoothing(brightness=2, disc=disc)(key, images))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert np.ptp(expected, axis=0).min() > 1e-3
